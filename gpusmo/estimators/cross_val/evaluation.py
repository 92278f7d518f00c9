"""Fits the folds of a chunk, each in the fastest of three ways that applies to it.

1. `compute_fold_values` solves thousands of small folds together, and gives decision values only.
2. `evaluate_models` solves the folds of one permutation as a search with a single candidate does.
3. `fit_fold` is an ordinary fit, with its errors and warnings.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning
from sklearn.utils import _safe_indexing as take_rows  # public, in spite of its name
from sklearn.utils import get_tags

from gpusmo.backend import cost_model, memory_model
from gpusmo.devices import to_numpy
from gpusmo.estimators.cross_val.chunks import FoldChunk
from gpusmo.estimators.cross_val.job import CrossValidationJob
from gpusmo.estimators.cross_val.preprocessing import generate_fold_data
from gpusmo.estimators.cross_val.splits import PermutedFold
from gpusmo.estimators.search.candidates import group_by_key
from gpusmo.estimators.search.cross_validation import cross_validate
from gpusmo.estimators.search.scoring import get_split_scores
from gpusmo.qp.formulations import Formulation
from gpusmo.training.folds.fold_solver import FoldData, FoldSettings, FoldValues, solve_folds

# (a fold, its fitted estimator or pipeline, its test rows) -> a score or predictions
type FoldCallback = Callable[[PermutedFold, Any, Any], Any]


def compute_fold_values(job: CrossValidationJob, chunk: FoldChunk) -> FoldValues | None:
    """Return the decision values of those folds that full kernel matrices solve, if any."""
    task = job.task
    dual = task.dual
    if not (
        task.solver == "batched"
        and np.isfinite(dual.C)
        and cost_model.prefers_full_fold_matrices(job.row_count, len(chunk.folds))
    ):
        return None
    settings = FoldSettings(
        formulation=Formulation(dual.svm_type, task.tol),
        cost=dual.C,
        epsilon=dual.epsilon,
        nu=dual.nu,
        class_count=task.targets.class_count,
        kernel_spec=task.kernel_spec,
        resources=task.resources,
    )
    decision_values = np.zeros((*chunk.problems.test_indices.shape, settings.function_count))
    values = FoldValues(decision_values, np.zeros(len(chunk.folds), bool))
    # The other two ways need less memory, and find which folds have invalid data.
    with suppress(MemoryError, ValueError):
        for datasets in _generate_datasets(job, chunk):
            solve_folds(settings, chunk.problems, datasets, values)
    return values if values.is_solved.any() else None


def _generate_datasets(job: CrossValidationJob, chunk: FoldChunk) -> Iterator[list[FoldData]]:
    """Yield the data of the regular folds, as much at a time as memory allows."""
    if job.preprocessor is None:
        if chunk.is_regular.any():
            data = to_numpy(job.task.compute_solver_input())
            yield [FoldData(data, np.flatnonzero(chunk.is_regular))]
        return
    datasets: list[FoldData] = []
    value_count = 0
    for dataset in generate_fold_data(job, chunk):
        datasets.append(dataset)
        value_count += job.row_count**2 + (0 if dataset.transform else dataset.data.size)
        if value_count >= memory_model.MAX_FOLD_DATA_VALUES:
            yield datasets
            datasets = []
            value_count = 0
    if datasets:
        yield datasets


def evaluate_models(
    job: CrossValidationJob, chunk: FoldChunk, fold_indices: list[int], callback: FoldCallback
) -> dict[int, Any]:
    """Return the results of `callback` by fold index, for those of `fold_indices` that it fits.

    The folds of a pipeline have different data, so that they would gain nothing.
    """
    if job.preprocessor is not None:
        return {}
    results: dict[int, Any] = {}
    regular_indices = [index for index in fold_indices if chunk.is_regular[index]]
    for group in group_by_key(regular_indices, lambda index: chunk.folds[index].permutation_index):
        recorder = _ResultRecorder({index: chunk.folds[index] for index in group}, callback)
        results |= recorder.fit_folds(job)
    return results


class _ResultRecorder:
    """The scorer of a search on `folds`, which are of one permutation."""

    def __init__(self, folds: dict[int, PermutedFold], callback: FoldCallback) -> None:
        self._folds = folds
        self._callback = callback
        self._results: list[Any] = []

    def fit_folds(self, job: CrossValidationJob) -> dict[int, Any]:
        folds = list(self._folds.values())
        y = np.asarray(job.y)[folds[0].permutation]
        splits = [(fold.train_indices, fold.test_indices) for fold in folds]
        sample_weight = job.task.targets.sample_weight
        # A fold that fails here fails again in its ordinary fit, which reports the cause.
        with warnings.catch_warnings(action="ignore", category=FitFailedWarning):
            try:
                results = cross_validate(
                    job.estimator, [{}], job.X, y, splits, self, sample_weight=sample_weight
                )
            except ValueError:
                return {}
        positions = np.concatenate(get_split_scores(results, "position"))
        return {
            fold_index: self._results[int(position)]
            for fold_index, position in zip(self._folds, positions, strict=True)
            if not np.isnan(position)
        }

    def __call__(self, model: Any, X_test: Any, test_indices: np.ndarray) -> dict[str, float]:
        fold = next(iter(self._folds.values()))._replace(test_indices=test_indices)
        self._results.append(self._callback(fold, model, X_test))
        return {"position": len(self._results) - 1}


def fit_fold(job: CrossValidationJob, fold: PermutedFold) -> tuple[Any, Any]:
    """Return a clone of the caller's model that is fitted on `fold`, and the fold's test rows."""
    train = fold.train_indices
    X_train = take_rows(job.X, train)
    X_test = take_rows(job.X, fold.test_indices)
    if get_tags(job.estimator).input_tags.pairwise:
        X_train = take_rows(X_train, train, axis=1)
        X_test = take_rows(X_test, train, axis=1)
    model = clone(job.model)
    fit_params = {name: values[train] for name, values in job.fit_params.items()}
    model.fit(X_train, take_rows(job.y, fold.permutation[train]), **fit_params)
    return model, X_test
