"""Solves folds in batches on full kernel matrices, and returns their test rows' decision values.

Folds with the same data and gamma share one matrix. The others get one each, in a `KernelStack`.
Only pair steps are taken. A fold that they do not solve, or whose kernel values are not accurate
enough for `tol`, is reported as unsolved, and the caller gives it an ordinary fit.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from gpusmo.backend import Array, Backend, ceil_div, memory_model
from gpusmo.gram.arena import Arena
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.matrix import DType
from gpusmo.gram.stack import KernelStack, StackEvaluator
from gpusmo.qp.formulations import Formulation, ProblemInputs
from gpusmo.qp.problem import Problems, Solution, Status
from gpusmo.solver import Limits, Workspace, solve
from gpusmo.training.folds.fold_problems import FoldProblems, sum_by_class
from gpusmo.training.folds.kernel_source import KernelSource, compute_fold_gammas
from gpusmo.training.kernel_spec import KernelSpec
from gpusmo.training.margin import refine_margins
from gpusmo.training.resources import ResourceEstimate, Resources, set_chunk_size

_MAX_PAIR_STEPS = 100_000  # by then an ordinary fit, which can take Newton steps, is faster
_MAX_ERROR_FRACTION = 2 / 3  # of `tol`: what the rounding of kernel values may add to the KKT gap
_MIN_SHARING_FOLDS = (
    16  # with fewer folds on one matrix, copies cost less than a batch of their own
)


class FoldData(NamedTuple):
    """Data in host memory, and the folds that use it."""

    data: Any
    fold_indices: np.ndarray
    transform: Callable[[Any], Any] | None = None  # applied to `data`, on a worker thread


class FoldValues(NamedTuple):
    decision_values: np.ndarray  # (folds, test rows, functions), in the signs of `Model`
    is_solved: np.ndarray  # (folds,)


@dataclass(frozen=True)
class FoldSettings:
    """What all folds have in common."""

    formulation: Formulation
    cost: float
    epsilon: float
    nu: float
    class_count: int  # 1 for regression
    kernel_spec: KernelSpec
    resources: Resources

    @property
    def function_count(self) -> int:
        return max(1, self.class_count * (self.class_count - 1) // 2)


class _Matrix(NamedTuple):
    """One kernel matrix, and the folds that use it."""

    source: KernelSource
    gamma: float
    fold_indices: list[int]


def solve_folds(
    settings: FoldSettings, folds: FoldProblems, datasets: list[FoldData], values: FoldValues
) -> None:
    """Solve those of `folds` that `datasets` name, and write their rows of `values`."""
    estimate = ResourceEstimate.for_fit(
        datasets[0].data, sum(len(dataset.fold_indices) for dataset in datasets)
    )
    solve_on_backend = partial(_solve_on_backend, settings, folds, datasets, values)
    settings.resources.run_on_backend(estimate, solve_on_backend)


def _solve_on_backend(
    settings: FoldSettings,
    folds: FoldProblems,
    datasets: list[FoldData],
    values: FoldValues,
    backend: Backend,
) -> None:
    _FoldSolver(backend, settings, folds, values).solve_datasets(datasets)


class _FoldSolver:
    def __init__(
        self, backend: Backend, settings: FoldSettings, folds: FoldProblems, values: FoldValues
    ) -> None:
        self._backend = backend
        self._settings = settings
        self._folds = folds
        self._values = values
        self._row_count = folds.targets.shape[1]
        self._thread_bytes = settings.resources.get_cache_budget(backend) // backend.thread_count
        self._arenas: dict[int, Arena] = {}  # by thread ID
        self._dtype: DType = backend.xp.float64
        self._rounding_error = 0.0  # a bound on what kernel values add to any KKT gap

        weights = folds.weights
        self._sample_count = self._row_count  # in the largest problem
        total_weight = weights.sum(axis=1).max()
        if (class_count := settings.class_count) > 2:
            class_sizes = sum_by_class(folds.targets, class_count, weights > 0)
            self._sample_count = int(np.sort(class_sizes)[:, -2:].sum(axis=1).max())
            class_totals = sum_by_class(folds.targets, class_count, weights)
            total_weight = np.sort(class_totals)[:, -2:].sum(axis=1).max()
        # A KKT gap is the difference of two gradients, and the boxes bound the sum of |b|.
        self._error_factor = 2 * settings.cost * total_weight
        self._max_value_error = _MAX_ERROR_FRACTION * settings.formulation.tol / self._error_factor

    def solve_datasets(self, datasets: list[FoldData]) -> None:
        backend = self._backend
        backend.load_loops()
        set_chunk_size(backend, self._thread_bytes * backend.thread_count)
        matrices = [item for items in backend.map(self._list_matrices, datasets) for item in items]
        if not matrices:
            return
        value_error = max(matrix.source.float32_error for matrix in matrices)
        # Nu-SVC may lower its `tol` without limit, to resolve a thin margin.
        if value_error <= self._max_value_error and not self._refines_margins:
            self._dtype = backend.xp.float32
        else:
            value_error = max(matrix.source.float64_error for matrix in matrices)
        self._rounding_error = self._error_factor * value_error
        backend.map(self._solve_batch, self._plan_batches(matrices))

    @property
    def _refines_margins(self) -> bool:
        return self._settings.formulation.svm_type == "nu-svc"

    def _list_matrices(self, dataset: FoldData) -> list[_Matrix]:
        """Return a matrix for each gamma among the folds of `dataset`, if accurate enough."""
        data, fold_indices, transform = dataset
        if transform is not None:
            data = transform(data)
        spec = self._settings.kernel_spec
        gammas = compute_fold_gammas(spec, data, self._folds.train_counts[fold_indices])
        kernel = spec.create_kernel_with_gamma(float(gammas.max()))
        scratch_bytes = memory_model.get_scratch_bytes(self._thread_bytes)
        source = KernelSource(self._backend, kernel, data, np.ptp(gammas) == 0, scratch_bytes)
        if not source.float64_error <= self._max_value_error:
            return []
        folds_by_gamma: dict[float, list[int]] = {}
        for gamma, fold_index in zip(gammas.tolist(), fold_indices.tolist(), strict=True):
            folds_by_gamma.setdefault(gamma, []).append(fold_index)
        return [_Matrix(source, *item) for item in folds_by_gamma.items()]

    def _plan_batches(self, matrices: list[_Matrix]) -> list[list[_Matrix]]:
        """Return batches that have either one matrix, or one for each of their folds."""
        batches = []
        stacked = []
        for matrix in matrices:
            if len(matrix.fold_indices) < _MIN_SHARING_FOLDS:
                stacked += [matrix._replace(fold_indices=[index]) for index in matrix.fold_indices]
            else:
                parts = self._split_folds(matrix.fold_indices, is_stacked=False)
                batches += [[matrix._replace(fold_indices=part)] for part in parts]
        return batches + self._split_folds(stacked, is_stacked=True)

    def _split_folds[Item](self, items: list[Item], is_stacked: bool) -> list[list[Item]]:
        """Split `items`, of which each is one fold, into equal batches; none if none fits."""
        backend = self._backend
        settings = self._settings
        max_count = memory_model.compute_max_batch_folds(
            backend.tuning,
            self._thread_bytes,
            matrix_values=self._row_count**2 if is_stacked else 0,
            problem_count=settings.function_count,
            variable_count=settings.formulation.variables_per_sample * self._sample_count,
            needs_blocks=settings.class_count != 2,
            itemsize=backend.get_itemsize(self._dtype),
        )
        batch_count = ceil_div(len(items), max_count) if max_count else 0
        return [items[index::batch_count] for index in range(batch_count)]

    def _solve_batch(self, matrices: list[_Matrix]) -> None:
        backend = self._backend
        settings = self._settings
        fold_indices = np.concatenate([matrix.fold_indices for matrix in matrices])
        folds = self._folds.select_folds(fold_indices)
        stack = self._build_stack(matrices)

        # The samples of a problem are the rows of its matrix within the stack.
        first_samples = np.arange(len(fold_indices)) % len(matrices) * (self._row_count + 1)
        first_samples = first_samples.repeat(settings.function_count)[:, None]
        row_indices, targets, weights = folds.build_inputs(settings.class_count)
        ones = np.ones(first_samples.shape)
        inputs = ProblemInputs(
            samples=backend.asarray(np.where(row_indices < 0, -1, first_samples + row_indices)),
            target=backend.asarray(targets),
            weight=backend.asarray(weights),
            cost=backend.asarray(settings.cost * ones),
            epsilon=backend.asarray(settings.epsilon * ones),
            nu=settings.nu * ones,
        )
        formulation = settings.formulation
        formulation = replace(formulation, tol=formulation.tol - self._rounding_error)
        problems = formulation.build_problems(backend, inputs)
        largest_value = max(matrix.source.largest_value for matrix in matrices)
        problems, solution = self._solve_problems(problems, stack, largest_value)

        test_indices = folds.test_indices.repeat(settings.function_count, axis=0)
        test_samples = np.where(test_indices < 0, -1, first_samples + test_indices)
        products = self._multiply_by_stack(stack, problems, solution, backend.asarray(test_samples))
        intercept, scale = formulation.compute_decision_functions(backend, problems, solution)
        values = products * scale[:, None] + intercept[:, None]
        shape = len(fold_indices), settings.function_count
        self._values.decision_values[fold_indices] = values.reshape(*shape, -1).mT
        is_solved = solution.status == Status.SOLVED
        self._values.is_solved[fold_indices] = is_solved.reshape(shape).all(axis=1)

    def _build_stack(self, matrices: list[_Matrix]) -> KernelStack:
        backend = self._backend
        stride = self._row_count + 1
        arena = self._arenas.setdefault(threading.get_ident(), Arena())
        buffer = arena.allocate_matrix(backend, len(matrices) * stride, stride, self._dtype)
        values = backend.xp.reshape(buffer, (-1, stride, stride))
        start = 0
        for source, group in groupby(matrices, key=lambda matrix: matrix.source):
            gammas = np.array([matrix.gamma for matrix in group])
            source.write_matrices(gammas, values[start : start + len(gammas), ...])
            start += len(gammas)
        return KernelStack(backend, values)

    def _solve_problems(
        self, problems: Problems, stack: KernelStack, largest_value: float
    ) -> tuple[Problems, Solution]:
        backend = self._backend
        evaluator = StackEvaluator(backend, stack, largest_value)
        batch = BatchSamples(evaluator, [(0, len(evaluator.order))])
        max_iter = self._settings.resources.max_iter
        limits = Limits(_MAX_PAIR_STEPS if max_iter < 0 else min(max_iter, _MAX_PAIR_STEPS), np.inf)
        # Like an active set, the batch takes only pair steps.
        workspace = Workspace(self._thread_bytes, limits, Arena(), is_active_set=True)
        solution = solve(problems, batch, workspace)
        if not self._refines_margins:
            return problems, solution
        problems = problems.map_arrays(backend.to_host)
        solution = solution.map_arrays(backend.to_host)
        problems, solution = refine_margins(problems, solution, batch, workspace)
        return problems.map_arrays(backend.asarray), solution.map_arrays(backend.asarray)

    def _multiply_by_stack(
        self, stack: KernelStack, problems: Problems, solution: Solution, samples: Array
    ) -> np.ndarray:
        """Return each problem's K b at its row of `samples`, on the host."""
        backend = self._backend
        coef = problems.sum_by_sample(solution.coef)
        products = backend.zeros(samples.shape, backend.xp.float64)
        support = backend.xp.where(coef != 0, problems.samples, -1)
        stack.add_product(products, support, coef, samples)
        return backend.to_host(products)
