"""The variables of the current subproblem, and the square block of kernel values among them.

A variable keeps its slot for as long as it is retained, so each outer iteration writes only the
rows and columns of the entering variables. This module decides how many enter, and grows the block.

Two kinds of working set need no selection. A small problem has all its variables in it. And where
the full matrix is in memory, that serves as the block for the first outer iterations, with one
variable of every sample in the working set.

Code that runs in every outer iteration reduces short arrays as lists, which holds the GIL for less
time than a NumPy reduction.

Names in brackets are the workloads of `bench/` on which a constant was set.
"""

from math import isqrt

import numpy as np

from gpusmo.backend import Array, EnteringVariables
from gpusmo.backend.cost_model import TYPICAL_OUTER_ITERATIONS, estimate_entering_count
from gpusmo.backend.memory_model import MAX_WORKING_SET_SIZE
from gpusmo.gram.arena import can_allocate
from gpusmo.gram.matrix import KernelMatrix
from gpusmo.solver.operations import (
    FREE_PRIORITY,
    KktStats,
    SelectionParameters,
    SubproblemCriteria,
    WorkingSetIndices,
)
from gpusmo.solver.state import SolverState
from gpusmo.solver.stopping import IterationLimits

_MIN_SIZE = 16

# With a fused matrix, every updated variable costs a full row in each outer iteration. So this
# fraction of the samples enters: more in a large problem [table-200k], fewer in a small one
# [letters-26].
_FUSED_ENTERING_FRACTION = 1 / 32
_MIN_ENTERING_PER_RETAINED = 0.3  # [mnist-60k-even, free-50k]
_MAX_ENTERING_PER_UPDATED = 3  # for each of the last entering variables that changed [mnist-60k]

# Replaces `Tuning.candidates_per_entering` where only the largest violations are worth a kernel
# row [fashion-60k].
_GREEDY_CANDIDATES_PER_ENTERING = 16
# With more support vectors than this for each retained variable, many have gone straight to a
# bound. The largest violators are then outliers, whose updates cancel [a9a, mnist-60k-even].
_MAX_GREEDY_SUPPORT_RATIO = 1.3

# The full matrix serves as the block for at most this many outer iterations. A problem that
# exhausts the iteration limit of one is faster on a smaller working set [search-110-points], unless
# `_FULL_BLOCK_MIN_FREE_FRACTION` of its variables are free [sparse-svr-4k].
_FULL_BLOCK_MAX_OUTER_ITERATIONS = 8
_FULL_BLOCK_MIN_FREE_FRACTION = 0.25
# Such problems spend their time in pair steps, which are faster on a small working set. Several of
# them share the cost of more outer iterations, so up to this many times fewer variables enter.
_MAX_ENTERING_REDUCTION = 3


class WorkingSet:
    """The `indices` of each running problem's working set, and its `block` of kernel values."""

    def __init__(
        self,
        state: SolverState,
        matrix: KernelMatrix,
        memory_bytes: int,
        allows_full_block: bool = True,
    ) -> None:
        """`memory_bytes` is the budget for the blocks of all problems."""
        self._state = state
        self._matrix = matrix
        self._backend = state.backend
        self._tuning = state.backend.tuning
        self._itemsize = state.backend.get_itemsize(matrix.dtype)
        problem_count, sample_count = state.samples.shape
        variable_count = state.coef.shape[1]

        # While a block grows, the old and the new one both exist.
        size_in_budget = isqrt(memory_bytes // (2 * problem_count * self._itemsize))
        max_row_length = self._tuning.max_block_row_bytes // self._itemsize
        self._max_size = max(_MIN_SIZE, min(size_in_budget, max_row_length, MAX_WORKING_SET_SIZE))
        self.block: Array  # (problems, capacity, capacity), or one matrix for all problems
        self.entering_count = 1  # in the latest outer iteration
        self._has_rejected_full_block = not allows_full_block
        # The iteration count at which each problem's latest subproblem had to end.
        self._iteration_limit = np.zeros(problem_count)

        is_automatic = state.backend.strategy.working_set == "auto"
        max_small_size = min(self._max_size, self._tuning.small_problem_size)
        self._is_small_problem = is_automatic and variable_count <= max_small_size
        self._uses_full_matrix = (
            is_automatic
            and allows_full_block
            and matrix.padded_values is not None
            and matrix.padded_values.shape[-1] == sample_count <= max_row_length
            and (sample_count == variable_count or not self._is_small_problem)
            and self._are_samples_in_order()
        )
        if self._is_small_problem:
            self._reset_indices(variable_count)
        else:
            self._reset_indices(sample_count if self._uses_full_matrix else 0)

    @property
    def size(self) -> int:
        """The number of slots in each problem's working set."""
        return self.indices.array.shape[2]

    @property
    def has_all_variables(self) -> bool:
        return self._is_small_problem or (
            self._uses_full_matrix and self._state.problems.variables_per_sample == 1
        )

    def allows_full_block(self, stats: KktStats) -> bool:
        """Return False if the problems have proved too slow with the full matrix as their block."""
        if self._uses_full_matrix and not self._is_small_problem:
            return self._suits_full_block(stats)
        return not self._has_rejected_full_block

    def begin_outer_iteration(self, stats: KktStats) -> SelectionParameters | None:
        """Make slots for the entering variables, and return how to select them.

        Returns None if every sample is in the working set already.
        """
        if self._uses_full_matrix and not self._is_small_problem:
            self._update_full_block(stats)
        self.indices.outer_iteration += 1
        if self._is_small_problem or self._uses_full_matrix:
            return None

        # `stats` may describe an earlier, larger working set.
        retained_count = min(int(max(stats.retained_count.tolist())), self.size)
        direction_count = 2 * self._state.group_count
        requested_count = self._choose_entering_count(stats, retained_count)
        count_per_direction = max(1, requested_count // direction_count)
        self.entering_count = count_per_direction * direction_count
        self._grow_block(min(self._max_size, retained_count + self.entering_count))

        padding_variable = self._state.coef.shape[1] - 1
        required = np.where(stats.gradient_max > -np.inf, stats.gradient_argmax, padding_variable)
        stride = self._choose_stride(stats, retained_count)
        return SelectionParameters(count_per_direction, stride, required)

    def compute_criteria(self, stats: KktStats, limits: IterationLimits) -> SubproblemCriteria:
        """Return when each problem's next subproblem ends, within `limits`."""
        backend = self._backend
        problem_count = len(stats.kkt_gap)
        max_count = backend.get_pair_step_limit(problem_count, self.size)
        if self._uses_full_matrix and not self._is_small_problem:
            # One iteration for each variable, or as many as cost the outer iterations they replace.
            saved_seconds = TYPICAL_OUTER_ITERATIONS * self._tuning.outer_iteration_seconds
            seconds = problem_count * backend.estimate_pair_step_seconds(problem_count, self.size)
            max_count = min(max_count, max(self.size, int(saved_seconds / seconds)))
        remaining_count = limits.max_iteration_count - stats.iteration_count
        max_iterations = np.minimum(np.maximum(remaining_count, 1), max_count).astype(np.int64)
        self._iteration_limit = stats.iteration_count + max_iterations

        ratio = 0.0 if self.has_all_variables else self._tuning.inner_tolerance_ratio
        tolerance = np.maximum(ratio * stats.kkt_gap, limits.min_kkt_gap)
        return SubproblemCriteria(stats.thresholds, tolerance, max_iterations)

    def retain_rows(self, rows: np.ndarray) -> None:
        """Keep only the problems in `rows`. Only the blocks whose row changes are copied."""
        backend = self._backend
        problem_count = self.indices.array.shape[1]
        self._iteration_limit = self._iteration_limit[rows]
        flat_rows = backend.asarray(np.stack([rows, rows + problem_count]))
        flat_array = backend.xp.reshape(self.indices.array, (2 * problem_count, self.size))
        self.indices.array = backend.take(flat_array, flat_rows)
        if self._uses_full_matrix:
            if self.block.shape[0] > 1:  # of a stack, whose matrices must not be overwritten
                self.block = backend.take(self.block, backend.asarray(rows))
            return
        destinations = np.flatnonzero(rows != np.arange(len(rows)))
        if self.size and len(destinations):
            moved_blocks = backend.take(self.block, backend.asarray(rows[destinations]))
            backend.put(self.block, backend.asarray(destinations), moved_blocks)
        self.block = self.block[: len(rows), ...]

    def _choose_entering_count(self, stats: KktStats, retained_count: int) -> int:
        tuning = self._tuning
        problem_count, variable_count = self._state.coef.shape
        base_count = max(tuning.entering_count, tuning.batch_entering_count // problem_count)
        if self._has_rejected_full_block and not tuning.solves_in_parallel:
            base_count //= min(problem_count, _MAX_ENTERING_REDUCTION)
        if self._matrix.is_fused:
            sample_count = self._state.Kb.shape[1]
            min_count, max_count = tuning.fused_entering_range
            count = min(max(_FUSED_ENTERING_FRACTION * sample_count, min_count), max_count)
        else:
            count = estimate_entering_count(base_count, variable_count)
        count = max(min(count, variable_count // 4), _MIN_ENTERING_PER_RETAINED * retained_count)
        if self.indices.outer_iteration > 1:
            updated_count = max(stats.updated_count.tolist())
            count = min(count, _MAX_ENTERING_PER_UPDATED * updated_count + base_count // 8)
        return int(min(count, self._max_size // 2))

    def _choose_stride(self, stats: KktStats, retained_count: int) -> int:
        """Return the stride at which the selection samples the variables.

        Where violators are many, the largest are extremes whose updates cancel, and a subsample
        makes more progress. Each entering variable is then the largest of only a few candidates.
        """
        if self._tuning.solves_in_parallel:  # a row costs little beside an outer iteration
            is_greedy = stats.support_count.max() <= _MAX_GREEDY_SUPPORT_RATIO * retained_count
        else:
            is_greedy = self._matrix.row_cost_exceeds_storage
        candidate_count = self.entering_count * (
            _GREEDY_CANDIDATES_PER_ENTERING if is_greedy else self._tuning.candidates_per_entering
        )
        return max(1, int(min(stats.violator_count.tolist())) // candidate_count)

    def _are_samples_in_order(self) -> bool:
        """Return whether column c is sample c of the problem's matrix, in every problem."""
        samples = self._state.samples[:, :-1]
        values = self._matrix.padded_values
        if values is not None and values.ndim == 3:
            if values.shape[0] != samples.shape[0]:
                return False
            samples = samples - values.shape[1] * self._backend.arange(values.shape[0])[:, None]
        return bool(self._backend.xp.all(samples == self._backend.arange(samples.shape[1])))

    def _reset_indices(self, size: int) -> None:
        """Make the first `size` variables the working set."""
        backend = self._backend
        state = self._state
        problem_count = len(state.ids)
        array = np.full((2, problem_count, size), -1)
        array[0] = np.arange(size)
        self.indices = WorkingSetIndices(backend.asarray(array))
        if self._uses_full_matrix:
            values = self._matrix.padded_values
            assert values is not None
            self.block = values if values.ndim == 3 else values[None, ...]
            return
        self.block = backend.zeros((problem_count, size, size), self._matrix.dtype)
        if size:
            xp = backend.xp
            samples = xp.concat([state.samples] * state.problems.variables_per_sample, axis=1)
            flat_indices = xp.reshape(backend.arange(problem_count * size), (problem_count, size))
            entering = EnteringVariables(self.indices.variables, samples, samples, flat_indices)
            self._matrix.fill_block(self.block, entering)

    def _update_full_block(self, stats: KktStats) -> None:
        """Prepare another outer iteration on the full matrix, or else empty the working set."""
        if not self._suits_full_block(stats):
            self._uses_full_matrix = False
            self._has_rejected_full_block = True
            self._reset_indices(0)
        elif not self.has_all_variables:  # each sample's slot goes to its larger violator
            host = self._state.read_rows()
            slack = self._state.host_problems.compute_kkt_slack(
                host.ids, host.coef, host.Kb, stats.thresholds
            )
            variables = slack.argmin(axis=1) * self.size + np.arange(self.size)
            self.indices.variables[...] = self._backend.asarray(variables)

    def _suits_full_block(self, stats: KktStats) -> bool:
        completed_count = self.indices.outer_iteration
        if completed_count == _FULL_BLOCK_MAX_OUTER_ITERATIONS:
            return False
        if not (completed_count and (stats.iteration_count >= self._iteration_limit).any()):
            return True
        is_free = self._backend.to_host(self.indices.priority) >= FREE_PRIORITY
        return int(is_free.sum(axis=1).max()) > _FULL_BLOCK_MIN_FREE_FRACTION * self.size

    def _grow_block(self, size: int) -> None:
        """Grow the working set to `size` slots, unless a usable one exists and memory is short."""
        backend = self._backend
        _, problem_count, old_size = self.indices.array.shape
        if size <= old_size:
            return
        is_usable = old_size >= 2 * self.entering_count
        if is_usable and not can_allocate(backend, problem_count * size**2 * self._itemsize):
            self._max_size = old_size
            return
        array = backend.asarray(np.full((2, problem_count, size), -1))
        array[:, :, :old_size] = self.indices.array
        self.indices.array = array
        if size > self.block.shape[1]:
            # Spare capacity is not written, but may be copied when a problem leaves the batch.
            growth = 4 if problem_count == 1 else 1.5
            capacity = max(size, min(self._max_size, int(size * growth)))
            capacity |= 16  # a power of two would map a whole column to one set of the CPU cache
            self.block = backend.grow_blocks(self.block, old_size, capacity)
