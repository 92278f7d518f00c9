"""Cross-validates one estimator over grids of parameters.

Candidates that differ only in C, epsilon, nu and class weights have the same kernel values, and so
do folds with the same preprocessed data. Their problems are solved together, as one `KernelGroup`.
Each resulting model is then scored as a fitted estimator.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import FitFailedWarning
from sklearn.utils import _safe_indexing as take_rows  # public, in spite of its name
from sklearn.utils.validation import validate_data

from gpusmo.devices import convert_like, select_backend, to_numpy
from gpusmo.estimators import diagnostics
from gpusmo.estimators.base import Estimator
from gpusmo.estimators.fitted_state import FittedState
from gpusmo.estimators.parameters import ParameterError, get_kernel_class, takes_kernel_matrix
from gpusmo.estimators.search.candidates import (
    Candidate,
    ParameterGrid,
    RelativeGamma,
    expand_grids,
    group_by_key,
)
from gpusmo.estimators.search.folds import (
    Fold,
    FoldGroup,
    Split,
    build_pipeline,
    clone_preprocessor,
    preprocess_folds,
)
from gpusmo.estimators.search.scoring import build_cv_results
from gpusmo.estimators.targets import TrainingTargets
from gpusmo.estimators.task import TrainingTask
from gpusmo.estimators.validation import check_nu_feasible, check_sample_weight
from gpusmo.kernels.formula import Kernel
from gpusmo.model.outputs import Output
from gpusmo.training.executor import Executor, open_executor
from gpusmo.training.progress import Progress
from gpusmo.training.resources import Resources
from gpusmo.training.results import SolutionInfo
from gpusmo.training.search import CandidateResult, KernelGroup, solve_kernel_groups

# (fitted model, X_test, the indices of those rows in the search's data) -> scores by metric name
FoldScorer = Callable[[Any, Any, np.ndarray], dict[str, float]]

_MIN_TIME_LIMIT_SECONDS = 1e-9  # after the deadline; each model still gets one outer iteration
_PATH_PARAMETERS = "C", "epsilon", "nu"  # they differ between the problems of one `ProblemSet`
_MIN_NU = float(np.finfo(np.float64).tiny)  # which is feasible for any classes


@dataclass(frozen=True, eq=False, kw_only=True)
class CachedFittedState(FittedState):
    """A candidate's model, with the decision values already computed for its fold's test rows.

    A scorer may call any method of the estimator on any matrix, so `X_test` is recognised by
    identity, and other input is evaluated as usual.
    """

    X_test: Any
    decision_values: np.ndarray

    def compute_output(
        self, X: Any, output: Output, check: Callable[[Any], Any], resources: Resources
    ) -> Any:
        if X is not self.X_test:
            return super().compute_output(X, output, check, resources)
        convert = output.create_converter(select_backend("cpu", 1, 0, 0, None), self.model)
        with np.errstate(all="ignore"):  # as in any prediction: a probability may be 0
            return convert_like(convert(self.decision_values.copy()), X)


class _RegularizationPath(NamedTuple):
    """Candidates that differ only in C, epsilon and nu, with the last varying fastest."""

    candidates: list[Candidate]
    estimator: Estimator  # with all their other parameters except gamma
    task: TrainingTask

    def get_values(self, name: str) -> list[float] | None:
        """Return the values of the parameter `name` in grid order, or None if it is not in one."""
        values = {
            candidate.value_indices[name]: candidate.params[name]
            for candidate in self.candidates
            if name in candidate.params
        }
        return list(values.values()) or None


class _PathSplit(NamedTuple):
    """A regularization path on one fold. A `KernelGroup` has one or more."""

    path: _RegularizationPath
    fold: Fold
    targets: TrainingTargets  # with zero weight outside the fold's training rows


def cross_validate(
    estimator: Estimator,
    grids: list[ParameterGrid],
    X: Any,
    y: np.ndarray,
    splits: list[Split],
    scorer: FoldScorer,
    *,
    preprocessor: Any = None,
    sample_weight: Any = None,
) -> dict[str, Any]:
    """Fit and score every candidate of `grids` on each of `splits`, and return `cv_results_`.

    `estimator` is any of the five single-target estimators. `y` needs an entry for each row even
    for a one-class SVM, which ignores its values. With a `preprocessor`, `scorer` gets a pipeline
    and untransformed rows.
    """
    candidates = expand_grids(grids, estimator)
    candidate_groups = group_by_key(candidates, Candidate.make_preprocessor_key)
    preprocessors = [
        clone_preprocessor(preprocessor, group[0].preprocessor_params) for group in candidate_groups
    ]
    if takes_kernel_matrix(estimator.kernel) and any(preprocessors):
        raise ParameterError("A search with kernel='precomputed' takes no preprocessor.")
    sample_weight = check_sample_weight(sample_weight, len(y))
    with Progress(bool(estimator.verbose)) as progress:
        shape = len(candidates), len(splits)
        validator = _CrossValidator(estimator, y, sample_weight, scorer, shape, progress)
        for group, group_preprocessor in zip(candidate_groups, preprocessors, strict=True):
            for fold_group in preprocess_folds(group_preprocessor, X, y, splits):
                validator.evaluate_candidates(group, fold_group)
    return validator.collect_results(candidates)


class _CrossValidator:
    """Accumulates scores and times, in arrays of `shape`: (candidate count, fold count)."""

    def __init__(
        self,
        estimator: Estimator,
        y: np.ndarray,
        sample_weight: np.ndarray,
        scorer: FoldScorer,
        shape: tuple[int, int],
        progress: Progress,
    ) -> None:
        self._estimator = estimator
        self._y = y
        self._sample_weight = sample_weight
        self._progress = progress
        # An executor disables NumPy's warnings, and the scorer needs the caller's settings.
        self._scorer = np.errstate(**np.geterr())(scorer)
        self._scores: dict[str, np.ndarray] = defaultdict(partial(np.full, shape, np.nan))
        self._times = {"fit_time": np.zeros(shape), "score_time": np.zeros(shape)}
        self._infos_by_tol: dict[float, list[SolutionInfo]] = defaultdict(list)
        self._errors_by_fold: dict[int, ValueError] = {}
        self._infeasible_errors: dict[float, ValueError] = {}  # the first for each value of nu
        self._total_model_count = shape[0] * shape[1]
        self._finished_model_count = 0
        self._remaining_seconds = estimator.max_time

    def evaluate_candidates(self, candidates: list[Candidate], fold_group: FoldGroup) -> None:
        """Fit and score `candidates` on the folds of `fold_group`."""
        # An executor has one input and one `Resources`. A callable kernel changes the input, and
        # `max_iter` and `solver` change the resources.
        for paths in group_by_key(
            self._create_paths(candidates, fold_group),
            lambda path: (id(path.task.kernel_function), path.task.resources),
        ):
            start_time = perf_counter()
            task = paths[0].task
            candidate_count = sum(len(path.candidates) for path in paths)
            model_count = candidate_count * len(fold_group.folds)
            resources = self._apply_time_limit(task.resources, model_count)
            with open_executor(task.compute_solver_input(), resources, candidate_count) as executor:
                self._evaluate_paths(paths, fold_group, executor, model_count)
            self._finished_model_count += model_count
            if self._remaining_seconds is not None:
                self._remaining_seconds -= perf_counter() - start_time
        result_indices = [candidate.result_index for candidate in candidates]
        for fold in fold_group.folds:
            seconds = fold.preprocessing_seconds / len(candidates)
            self._times["fit_time"][result_indices, fold.fold_index] += seconds

    def collect_results(self, candidates: list[Candidate]) -> dict[str, Any]:
        """Return `cv_results_`. Warn of failed fits, or raise if no fit succeeded."""
        if self._errors_by_fold and not self._infos_by_tol:
            raise self._errors_by_fold[min(self._errors_by_fold)]
        if self._infeasible_errors and not self._infos_by_tol:
            raise self._infeasible_errors[min(self._infeasible_errors)]
        for nu, error in sorted(self._infeasible_errors.items()):
            message = f"Candidates with nu={nu:g} score NaN on at least one split. {error}"
            diagnostics.warn_user(message, FitFailedWarning)
        for fold_index, error in sorted(self._errors_by_fold.items()):
            diagnostics.warn_user(
                f"The score of split {fold_index} is NaN, since its fit failed. {error}",
                FitFailedWarning,
            )
        for tol, infos in self._infos_by_tol.items():
            info = SolutionInfo(*map(np.concatenate, zip(*infos, strict=True)))
            if not self._scores:
                diagnostics.raise_if_unusable(info)
            diagnostics.warn_if_unconverged(info, tol)
        params = [candidate.params for candidate in candidates]
        return build_cv_results(params, self._scores, self._times)

    def _apply_time_limit(self, resources: Resources, model_count: int) -> Resources:
        """Return `resources` with the part of the remaining time that `model_count` models get."""
        if self._remaining_seconds is None:
            return resources
        fraction = model_count / (self._total_model_count - self._finished_model_count)
        max_time = max(_MIN_TIME_LIMIT_SECONDS, fraction * self._remaining_seconds)
        return replace(resources, max_time=max_time)

    def _create_paths(
        self, candidates: list[Candidate], fold_group: FoldGroup
    ) -> Iterator[_RegularizationPath]:
        y = self._y[fold_group.row_indices]
        sample_weight = self._sample_weight[fold_group.row_indices]
        # Validation may copy the rows. Tasks share one copy, except that a callable kernel's rows
        # are not validated.
        shared_rows: dict[bool, Any] = {}
        for group in group_by_key(
            candidates, lambda item: item.make_key(*_PATH_PARAMETERS, "gamma")
        ):
            params = {k: v for k, v in group[0].estimator_params.items() if k != "gamma"}
            if "nu" in params:  # each value is checked on each fold, by `_is_feasible`
                params["nu"] = _MIN_NU
            estimator = copy(self._estimator).set_params(**params)
            task = estimator.create_training_task(fold_group.X, y, sample_weight)
            is_validated = task.kernel_function is None
            task = replace(task, rows=shared_rows.setdefault(is_validated, task.rows))
            if (preprocessor := fold_group.folds[0].preprocessor) is not None:
                # Record the feature names, which stacking the rows has dropped.
                validate_data(estimator, preprocessor.X_test_transformed, skip_check_array=True)
            for path_candidates in group_by_key(
                group, lambda item: item.make_key(*_PATH_PARAMETERS)
            ):
                yield _RegularizationPath(path_candidates, estimator, task)

    def _evaluate_paths(
        self,
        paths: list[_RegularizationPath],
        fold_group: FoldGroup,
        executor: Executor,
        model_count: int,
    ) -> None:
        groups_with_splits = list(self._create_kernel_groups(paths, fold_group, executor))
        if not groups_with_splits:
            return
        groups, splits_by_group = zip(*groups_with_splits, strict=True)
        # Progress is extrapolated as if every model of the search had as many problems as these.
        problems_per_model = sum(len(group.problem_set) for group in groups) / model_count
        reporter = self._progress.create_reporter(
            round(problems_per_model * self._total_model_count),
            round(problems_per_model * self._finished_model_count),
        )
        X_host = to_numpy(fold_group.X)  # scikit-learn's scorers work on the host
        for result in solve_kernel_groups(executor, list(groups), reporter):
            start_time = perf_counter()
            split = splits_by_group[result.group_index][result.split_index]
            candidate = split.path.candidates[result.setting_index]
            if not self._is_feasible(candidate, split):
                continue
            scores = self._score_model(result, candidate, split, X_host, fold_group.row_indices)
            index = candidate.result_index, split.fold.fold_index
            for metric, score in scores.items():
                self._scores[metric][index] = score
            self._times["fit_time"][index] = result.fit_seconds
            self._times["score_time"][index] = result.score_seconds + perf_counter() - start_time
            self._infos_by_tol[split.path.task.tol].append(result.fit_result.info)

    def _create_kernel_groups(
        self, paths: list[_RegularizationPath], fold_group: FoldGroup, executor: Executor
    ) -> Iterator[tuple[KernelGroup, list[_PathSplit]]]:
        for kernel_paths in group_by_key(
            paths, lambda path: path.candidates[0].make_key(*_PATH_PARAMETERS, "class_weight")
        ):
            path = kernel_paths[0]
            task = path.task
            gamma = _resolve_gamma(kernel_paths, fold_group.folds[0], executor)
            splits = list(self._create_splits(kernel_paths, fold_group.folds))
            if not splits:
                continue
            # Each split needs its own inner folds, and `refine_boundary` takes a single problem.
            if task.calibrates or task.dual.svm_type == "one-class":
                split_groups = [[split] for split in splits]
            elif gamma == "scale":  # whose value differs between folds
                split_groups = group_by_key(splits, lambda split: split.fold.fold_index)
            else:
                split_groups = [splits]
            for group in split_groups:
                problem_set = task.build_problem_set(
                    [split.targets for split in group],
                    path.get_values("C"),
                    path.get_values("epsilon"),
                    path.get_values("nu"),
                )
                kernel = _create_kernel(task, gamma, executor, group[0].fold.train_indices)
                test_indices = [split.fold.test_indices for split in group]
                yield KernelGroup(kernel, problem_set, test_indices, len(path.candidates)), group

    def _create_splits(
        self, paths: list[_RegularizationPath], folds: list[Fold]
    ) -> Iterator[_PathSplit]:
        """Yield each of `paths` on each of `folds` where it can be fitted. The others score NaN."""
        for fold, path in product(folds, paths):
            try:
                targets = path.task.targets.restrict_to_fold(fold.train_indices)
            except ValueError as error:
                self._errors_by_fold[fold.fold_index] = error
            else:
                yield _PathSplit(path, fold, targets)

    def _is_feasible(self, candidate: Candidate, split: _PathSplit) -> bool:
        """Return whether the classes of `split` allow the candidate's nu, and record why not.

        An infeasible problem has been solved with its largest feasible nu, and is discarded.
        """
        if split.path.task.dual.svm_type != "nu-svc" or "nu" not in candidate.params:
            return True
        nu = candidate.params["nu"]
        try:
            check_nu_feasible(nu, split.targets.values, split.targets.weight)
        except ValueError as error:
            self._infeasible_errors.setdefault(nu, error.with_traceback(None))
            return False
        return True

    def _score_model(
        self,
        result: CandidateResult,
        candidate: Candidate,
        split: _PathSplit,
        X_host: Any,
        row_indices: np.ndarray,
    ) -> dict[str, float]:
        """Return the scores of `result` on its test rows; none if the model is unusable."""
        try:
            state = split.path.task.build_fitted_state(result.fit_result, split.targets)
        except ValueError as error:
            message = f"The score of {candidate.params} is NaN. {error}"
            diagnostics.warn_user(message, FitFailedWarning)
            return {}
        model = copy(split.path.estimator)
        for name, value in candidate.estimator_params.items():
            setattr(model, name, value)
        preprocessor = split.fold.preprocessor
        test_indices = split.fold.test_indices
        if preprocessor is None:
            X_test = take_rows(X_host, test_indices)
        else:
            X_test = preprocessor.X_test_transformed
        model.set_fitted_state(
            CachedFittedState(**vars(state), X_test=X_test, decision_values=result.decision_values)
        )
        if preprocessor is None:
            return self._scorer(model, X_test, row_indices[test_indices])
        pipeline = build_pipeline(preprocessor, model)
        return self._scorer(pipeline, preprocessor.X_test, row_indices[test_indices])


def _resolve_gamma(paths: list[_RegularizationPath], fold: Fold, executor: Executor) -> float | str:
    """Return the gamma that `paths` have in common.

    A `RelativeGamma` is replaced in their candidates by its value on `fold`, the first that they
    are fitted on, so that later folds use the same value.
    """
    task = paths[0].task
    gamma = paths[0].candidates[0].params.get("gamma", task.kernel_spec.gamma)
    if isinstance(gamma, RelativeGamma):
        row_indices = None if fold.preprocessor is None else fold.train_indices
        gamma = gamma.factor * _create_kernel(task, "scale", executor, row_indices).gamma
        for path in paths:
            for candidate in path.candidates:
                candidate.params["gamma"] = gamma
    uses_gamma = "gamma" in get_kernel_class(paths[0].estimator.kernel).parameters
    return gamma if uses_gamma else "auto"


def _create_kernel(
    task: TrainingTask, gamma: float | str, executor: Executor, row_indices: np.ndarray | None
) -> Kernel:
    """Return the kernel of `task` with `gamma`, for which "scale" refers to `row_indices`."""
    return replace(task.kernel_spec, gamma=gamma).create_kernel(executor, row_indices)
