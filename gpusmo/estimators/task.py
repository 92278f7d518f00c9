"""The validated parameters and data of a fit, from which its `ProblemSet` is built.

`Estimator._fit` solves a task once. A search solves it for many folds and parameter values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils import check_random_state

from gpusmo.estimators import diagnostics
from gpusmo.estimators.fitted_state import FittedState
from gpusmo.estimators.targets import TrainingTargets
from gpusmo.estimators.validation import check_kernel_matrix
from gpusmo.kernels.formula import KERNELS
from gpusmo.qp.formulations import Formulation
from gpusmo.qp.problem import Status
from gpusmo.training.calibration import make_calibration_weights
from gpusmo.training.kernel_spec import KernelSpec
from gpusmo.training.problem_set import ProblemSet, Variants
from gpusmo.training.resources import Resources
from gpusmo.training.results import FitResult


class DualSpec(NamedTuple):
    """A dual problem of `gpusmo.qp.formulations`. Each `svm_type` uses only some constants."""

    svm_type: str
    C: float = 1.0
    epsilon: float = 0.0
    nu: float = 0.5


@dataclass(frozen=True, kw_only=True)
class TrainingTask:
    """Creating one is cheap: no kernel value is computed before `compute_solver_input`."""

    rows: Any  # the validated X; for a callable kernel, any collection that it accepts
    shape: tuple[int, ...]
    targets: TrainingTargets
    dual: DualSpec
    tol: float
    kernel_spec: KernelSpec
    kernel_function: Callable[[Any, Any], Any] | None  # if set, `kernel_spec` is "precomputed"
    resources: Resources
    calibrates: bool = False  # whether to fit probabilities, on folds within the training rows
    solver: str = "batched"
    random_state: int | np.random.RandomState | None = None

    @property
    def is_shardable(self) -> bool:
        """Whether the solver can work on data that is split into shards."""
        return self.solver == "batched" and not KERNELS[self.kernel_spec.name].is_precomputed

    def select_solver(self, solver: str) -> Self:
        """Return a copy that uses `solver`, on a device that supports it."""
        if solver == "batched":
            return self
        if (device := self.resources.device) not in ("auto", "cpu"):
            raise ValueError(
                f"solver={solver!r} runs on the CPU only, but device={device!r}. "
                "Use solver='batched' on a GPU."
            )
        return replace(self, solver=solver, resources=replace(self.resources, device="cpu"))

    def compute_solver_input(self) -> Any:
        """Return `rows`, or for a callable kernel compute their kernel matrix."""
        if self.kernel_function is None:
            return self.rows
        row_count = self.shape[0]
        matrix = self.kernel_function(self.rows, self.rows)
        return check_kernel_matrix(matrix, (row_count, row_count))

    def build_problem_set(
        self,
        folds: Sequence[TrainingTargets],
        costs: list[float] | None = None,
        epsilons: list[float] | None = None,
        nus: list[float] | None = None,
    ) -> ProblemSet:
        """Return the problems for every fold, C, epsilon and nu, with the last varying fastest.

        The lists default to the values of `dual`. A task that calibrates takes one fold.
        """
        dual = self.dual
        targets = self.targets
        weights = np.array([fold.weight for fold in folds])
        calibration_weight = None
        if self.calibrates:
            (fold,) = folds
            weights = self._add_calibration_folds(targets.values, weights[0])
            calibration_weight = fold.sample_weight
        variants = Variants.from_grid(
            len(weights), costs or [dual.C], epsilons or [dual.epsilon], nus or [dual.nu]
        )
        formulation = Formulation(dual.svm_type, self.tol)
        if targets.is_multi_target:
            problem_set = ProblemSet.from_multiple_targets(
                formulation, targets.values, weights, variants, calibration_weight
            )
            problem_set = replace(problem_set, has_exclusive_targets=targets.classes is not None)
        else:
            class_count = targets.class_count
            problem_set = ProblemSet.from_single_target(
                formulation, targets.values, class_count, weights, variants, calibration_weight
            )
        if self.solver == "batched":
            return problem_set
        seed = check_random_state(self.random_state).randint(2**31)
        return replace(problem_set, solver=self.solver, seed=seed)

    def _add_calibration_folds(self, labels: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return `weight`, followed on a new first axis by the weights of the calibration folds.

        Each of several targets gets the same folds as in a fit of that target alone.
        """
        if labels.ndim == 1:
            return make_calibration_weights(labels, weight, check_random_state(self.random_state))
        weights_by_target = [
            self._add_calibration_folds(target_labels, target_weight)
            for target_labels, target_weight in zip(labels, weight, strict=True)
        ]
        return np.stack(weights_by_target, axis=1)

    def build_fitted_state(self, result: FitResult, fold: TrainingTargets) -> FittedState:
        """Return the state for `result` on `fold`, or raise `ValueError` if it is unusable."""
        info = result.info
        diagnostics.raise_if_unusable(info)
        return FittedState(
            model=result.model,
            shape=self.shape,
            device=result.device,
            converged=bool((info.status == Status.SOLVED).all()),
            kkt_gap=info.kkt_gap,
            dual_objective=info.objective,
            iterations=info.iteration_count,
            classes=fold.classes,
            class_weights=fold.class_weights,
            training_rows=None if self.kernel_function is None else self.rows,
        )
