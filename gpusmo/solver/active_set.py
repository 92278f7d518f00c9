"""Active sets, for kernel rows that exceed the cache or are not worth storing.

A full-length row must then be recomputed each time its variable changes. So the samples near the
margin, the *active set*, are solved as a subproblem with short rows, and only the net change gets a
full-length update. With the current coefficients b0 and gradient G, the subproblem in d = b - b0 is

    minimise    1/2 d . K d + G . d
    subject to  lower - b0 <= d <= upper - b0, and each group's sum of d equal to 0.

This is chunking (Osuna, Freund and Girosi 1997), with SMO as the inner solver.
"""

from dataclasses import replace

import numpy as np

from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.matrix import DType
from gpusmo.qp.problem import Problems
from gpusmo.solver.operations import KktStats
from gpusmo.solver.state import HostState
from gpusmo.solver.subproblem_selection import compute_priorities
from gpusmo.solver.workspace import Workspace

# The size of an active set [scale-600k, mnist-60k-200mb]:
_SAMPLE_FRACTION = 1 / 8  # of all samples,
_SAMPLES_PER_FREE = 3  # or this many for each free sample, if that is more,
_MEMORY_FRACTION = 0.3  # as far as their copy fits in this fraction of the memory budget,
_MIN_SAMPLE_COUNT = 64  # which is taken to hold at least this many.


def compute_active_count(
    batch: BatchSamples, memory_bytes: int, dtype: DType, free_count: int
) -> int:
    """Return the number of samples in an active set around `free_count` free samples."""
    evaluator = batch.evaluator
    values_per_row = evaluator.get_product_strategy(dtype).values_per_row
    row_bytes = values_per_row * evaluator.backend.get_itemsize(dtype)
    row_bytes += evaluator.gathered_row_bytes
    max_count = max(_MIN_SAMPLE_COUNT, _MEMORY_FRACTION * memory_bytes // max(1, row_bytes))
    return int(min(max(_SAMPLE_FRACTION * len(batch), _SAMPLES_PER_FREE * free_count), max_count))


class ActiveSet:
    """One subproblem. `problems`, `batch` and `workspace` are the arguments for `solve`."""

    def __init__(
        self,
        full_problems: Problems,
        batch: BatchSamples,
        workspace: Workspace,
        state: HostState,
        stats: KktStats,
        dtype: DType,
        tol: np.ndarray,
        max_iter: int,
    ) -> None:
        """`full_problems` is on the host. `max_iter` includes all earlier iterations."""
        self._initial_coef = state.coef
        self._lower = full_problems.lower[state.ids]
        self._upper = full_problems.upper[state.ids]
        active_samples = self._select_samples(
            full_problems, batch, workspace.memory_bytes, state, stats, dtype
        )
        self._variables, samples = _find_active_variables(
            full_problems, state.ids, active_samples, len(batch)
        )
        linear = self._take_active(full_problems.compute_gradient(state.Kb, state.ids))
        lower = self._take_active(self._lower - state.coef)
        upper = self._take_active(self._upper - state.coef)
        group = self._take_active(full_problems.group[state.ids])
        self.problems = Problems(
            samples, linear, lower, upper, np.zeros_like(lower), group, full_problems.group_count,
            tol,
        )  # fmt: skip
        self.batch = batch.select_samples(active_samples)
        self.workspace = Workspace(
            int((1 - _MEMORY_FRACTION) * workspace.memory_bytes),
            replace(workspace.limits, max_iter=max_iter),
            workspace.arena,
            is_active_set=True,
        )

    def merge_solution(self, delta_coef: np.ndarray) -> np.ndarray:
        """Return all coefficients after `delta_coef`. One that reaches a bound is exactly on it."""
        lower = self._take_active(self._lower)
        upper = self._take_active(self._upper)
        active_coef = self._take_active(self._initial_coef) + delta_coef
        active_coef = np.where(delta_coef <= self.problems.lower, lower, active_coef)
        active_coef = np.where(delta_coef >= self.problems.upper, upper, active_coef)
        coef = self._initial_coef.copy()
        np.put_along_axis(coef, self._variables, active_coef.clip(lower, upper), axis=1)
        return coef

    def _select_samples(
        self,
        problems: Problems,
        batch: BatchSamples,
        memory_bytes: int,
        state: HostState,
        stats: KktStats,
        dtype: DType,
    ) -> np.ndarray:
        """Return the active samples in ascending order. All problems share them."""
        samples = problems.samples[state.ids]
        slack = np.full(len(batch) + 1, np.inf)  # the last entry serves the padding sample -1
        slack_by_problem = problems.compute_kkt_slack(
            state.ids, state.coef, state.Kb, stats.thresholds
        )
        np.minimum.at(slack, samples, slack_by_problem.min(axis=1))

        is_free = (state.coef > self._lower) & (state.coef < self._upper)
        free_samples = np.unique(samples[problems.sum_by_sample(is_free) > 0])
        active_count = compute_active_count(batch, memory_bytes, dtype, len(free_samples))
        active_count = min(active_count, len(batch) // 2)
        required = np.take_along_axis(samples, stats.gradient_argmax % samples.shape[1], axis=1)
        rng = np.random.default_rng(np.count_nonzero(state.coef) + np.count_nonzero(slack < 0))
        priorities = compute_priorities(slack, free_samples, 3 * active_count // 4, required, rng)
        return np.sort(np.argpartition(priorities[:-1], active_count)[:active_count])

    def _take_active(self, array: np.ndarray) -> np.ndarray:
        return np.take_along_axis(array, self._variables, axis=1)


def _find_active_variables(
    problems: Problems, ids: np.ndarray, active_samples: np.ndarray, sample_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the variables of `active_samples` in each problem, and their renumbered samples.

    Each row ends with at least one padding column, as `Problems` requires.
    """
    active_indices = np.full(sample_count + 1, -1)
    active_indices[active_samples] = np.arange(len(active_samples))
    renumbered = active_indices[problems.samples[ids]]
    is_active = renumbered >= 0
    column_count = renumbered.shape[1]
    columns = np.argsort(~is_active, axis=1, kind="stable")[:, : is_active.sum(axis=1).max() + 1]
    columns = np.where(np.take_along_axis(is_active, columns, axis=1), columns, column_count - 1)
    variables = np.hstack(
        [columns + index * column_count for index in range(problems.variables_per_sample)]
    )
    return variables, np.take_along_axis(renumbered, columns, axis=1)
