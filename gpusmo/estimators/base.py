"""The base class of the estimators. `Estimator._fit` shows the sequence of a fit."""

from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from gpusmo.estimators import diagnostics
from gpusmo.estimators.feature_padding import match_feature_count
from gpusmo.estimators.fitted_state import FittedState
from gpusmo.estimators.parameters import check_parameters, get_kernel_class, takes_kernel_matrix
from gpusmo.estimators.pickling import VersionedEstimator
from gpusmo.estimators.targets import TrainingTargets
from gpusmo.estimators.task import DualSpec, TrainingTask
from gpusmo.estimators.validation import check_kernel_matrix, check_rows
from gpusmo.model.model import Model
from gpusmo.model.outputs import Output
from gpusmo.training.assembly import assemble_stack, select_model
from gpusmo.training.calibration import fit_sigmoids
from gpusmo.training.executor import open_executor
from gpusmo.training.kernel_spec import KernelSpec
from gpusmo.training.progress import Progress
from gpusmo.training.resources import Resources
from gpusmo.training.results import FitResult


def store_parameters(estimator: BaseEstimator, arguments: dict[str, Any]) -> None:
    """Store `arguments`, a constructor's `locals()`, unchanged, as scikit-learn requires."""
    estimator.__dict__.update((name, value) for name, value in arguments.items() if name != "self")


def make_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view, since a change to `array` would affect only some predictions."""
    view = array.view()
    view.flags.writeable = False
    return view


def _get_shape(samples: Any) -> tuple[int, ...]:
    """Return the shape of `samples`, which for a callable kernel may be any collection."""
    return tuple(samples.shape) if hasattr(samples, "shape") else (len(samples),)


class Estimator(VersionedEstimator, metaclass=ABCMeta):
    """A subclass specifies its dual problem and validates its targets.

    The rest of the package relies on `create_training_task`, `get_fitted_state` and
    `set_fitted_state`, and on nothing private. Those three are internal, and may change in any
    release.
    """

    kernel: str | Callable[[Any, Any], Any]
    degree: int
    gamma: float | str
    coef0: float
    tol: float
    cache_size: float | None
    verbose: bool | int
    max_iter: int
    max_time: float | None
    device: str
    n_jobs: int | None
    n_features_in_: int
    _has_open_width = False  # see `feature_padding`

    # Fitting

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Self:
        """Run a whole fit. The `fit` method of every estimator calls this."""
        # 1. Validate the parameters and the data.
        task = self.create_training_task(X, y, sample_weight)

        # 2. Describe the dual problems: one for each class pair or target, and calibration fold.
        problem_set = task.build_problem_set([task.targets])
        model_indices = range(problem_set.model_count)

        # 3. Open an executor, which holds the data on a CPU, a GPU or a Dask cluster.
        data = task.compute_solver_input()
        shardable_count = len(problem_set) if task.is_shardable else 0
        with (
            Progress(task.resources.verbose) as progress,
            open_executor(
                data, task.resources, shardable_problem_count=shardable_count
            ) as executor,
        ):
            # 4. Solve the problems in batches. For each, `BatchSolver.solve_batch` in
            # `training.batches` runs the solver, and refines nu-SVC and one-class solutions.
            kernel = task.kernel_spec.create_kernel(executor)
            reporter = progress.create_reporter(len(problem_set))
            (result,) = executor.solve([(kernel, problem_set)], reporter)

            # 5. Assemble the model from the dual coefficients and the support vectors.
            model = assemble_stack(kernel, problem_set, result, model_indices)
            if not task.targets.is_multi_target:
                model = select_model(model, 0)
            model = replace(model, vectors=executor.read_vectors(model))
            device = executor.device

        # 6. Calibrate the probabilities, if the problem set has calibration folds.
        model = replace(model, sigmoids=fit_sigmoids(problem_set, result.held_out, model_indices))

        # 7. Store the fitted state, and warn if the model is unreliable.
        info = result.info.select_problems(problem_set.get_model_mask(model_indices))
        state = task.build_fitted_state(FitResult(model, info, device), task.targets)
        self.set_fitted_state(self._finalize_state(state, task.targets))
        diagnostics.warn_if_unconverged(info, self.tol)
        diagnostics.warn_if_identity_kernel(info, kernel, len(problem_set.row_indices))
        return self

    def create_training_task(self, X: Any, y: Any, sample_weight: Any) -> TrainingTask:
        """Discard the previous fit, validate all input, and store the features of `X`."""
        check_parameters(self)
        # No attribute of the previous data may remain, even if this fit fails.
        for name in ("_state", "_has_open_width", "n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
        rows = self._validate_training_rows(X)
        shape = _get_shape(rows)
        kernel_name = get_kernel_class(self.kernel).name
        return TrainingTask(
            rows=rows,
            shape=shape,
            targets=self._validate_targets(y, sample_weight, shape[0]),
            dual=self._get_dual_spec(),
            tol=self.tol,
            kernel_spec=KernelSpec(kernel_name, self.gamma, self.degree, self.coef0),
            kernel_function=self.kernel if callable(self.kernel) else None,
            resources=self._get_resources(),
        )

    def get_fitted_state(self) -> FittedState:
        """Return the state that the fit produced, or raise `NotFittedError`."""
        if self._state is None:
            name = type(self).__name__
            raise NotFittedError(f"This {name} instance is not fitted yet. Call 'fit' first.")
        return self._state

    def set_fitted_state(self, state: FittedState) -> None:
        """Store `state`. The caller must set `n_features_in_` and `feature_names_in_` first."""
        self._state = state

    @abstractmethod
    def _get_dual_spec(self) -> DualSpec:
        """Return the dual problem that the parameters define."""

    @abstractmethod
    def _validate_targets(self, y: Any, sample_weight: Any, row_count: int) -> TrainingTargets:
        """Validate `y` and `sample_weight` for `row_count` rows."""

    def _finalize_state(self, state: FittedState, targets: TrainingTargets) -> FittedState:
        """Return the state to store. An override warns if `targets` make the model constant."""
        return state

    def _validate_training_rows(self, X: Any) -> Any:
        if callable(self.kernel):
            if len(shape := _get_shape(X)) == 2:
                self.n_features_in_ = shape[1]
            return X
        X = check_rows(self, X, reset=True)
        if not takes_kernel_matrix(self.kernel):
            return X
        if sparse.issparse(X):
            raise TypeError("Sparse precomputed kernels are not supported. Pass X.toarray().")
        return check_kernel_matrix(X, (len(X), len(X)))

    def _get_resources(self) -> Resources:
        return Resources(
            device=self.device,
            n_jobs=self.n_jobs,
            cache_size=self.cache_size,
            max_iter=self.max_iter,
            max_time=self.max_time,
            verbose=bool(self.verbose),
        )

    # Prediction

    def _predict_output(self, X: Any, output: Output) -> Any:
        estimator = self
        if self._has_open_width:
            estimator, X = match_feature_count(self, X)
        return estimator.get_fitted_state().compute_output(
            X, output, estimator._prepare_prediction_input, estimator._get_resources()
        )

    def _prepare_prediction_input(self, X: Any) -> Any:
        """Return the validated `X`, or for a callable kernel its kernel matrix."""
        if not callable(self.kernel):
            return check_rows(self, X, reset=False)
        state = self.get_fitted_state()
        matrix = self.kernel(X, state.training_rows)
        return check_kernel_matrix(matrix, (_get_shape(X)[0], state.shape[0]))

    # The protocols of scikit-learn

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = takes_kernel_matrix(self.kernel)
        tags.input_tags.sparse = not tags.input_tags.pairwise
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    # Fitted attributes, in scikit-learn's layouts and signs

    @property
    def support_(self) -> np.ndarray:
        return make_read_only(self._model.support)

    @property
    def support_vectors_(self) -> Any:
        return self._format_matrix(self._model.vectors)

    @property
    def n_support_(self) -> np.ndarray:
        return make_read_only(self._model.counts)

    @property
    def dual_coef_(self) -> Any:
        return self._format_matrix(self._sign * self._model.dual_coef)

    @property
    def intercept_(self) -> np.ndarray:
        return make_read_only(self._sign * self._model.intercept)

    @property
    def coef_(self) -> Any:
        if not get_kernel_class(self.kernel).is_linear:
            raise AttributeError("coef_ is only available when using a linear kernel")
        return self._format_matrix(self._sign * self._model.compute_weight_vectors())

    @property
    def kkt_gap_(self) -> np.ndarray:
        return make_read_only(self.get_fitted_state().kkt_gap)

    @property
    def dual_objective_(self) -> np.ndarray:
        return make_read_only(self.get_fitted_state().dual_objective)

    @property
    def n_iter_(self) -> Any:
        return int(self.get_fitted_state().iterations[0])

    @property
    def fit_status_(self) -> int:
        return int(not self.get_fitted_state().converged)

    @property
    def device_(self) -> str:
        return self.get_fitted_state().device

    @property
    def shape_fit_(self) -> tuple[int, ...]:
        return self.get_fitted_state().shape

    @property
    def _model(self) -> Model:
        return self.get_fitted_state().model

    @property
    def _sign(self) -> float:
        """-1 for two classes: scikit-learn's positive class is the second, LIBSVM's the first."""
        return -1.0 if len(self._model.counts) == 2 else 1.0

    def _format_matrix(self, values: Any) -> Any:
        """Return `values` in float64 and read-only, and sparse if the training data was."""
        if not sparse.issparse(self._model.vectors):
            return make_read_only(values.astype(np.float64, copy=False))
        uses_sparse_arrays = get_config().get("sparse_interface") == "sparray"
        matrix_class = sparse.csr_array if uses_sparse_arrays else sparse.csr_matrix
        matrix = matrix_class(values, dtype=np.float64, copy=True)
        matrix.sum_duplicates()  # which SciPy would otherwise try later, in place
        matrix.data.flags.writeable = False
        return matrix
