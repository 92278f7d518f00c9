"""The solver's operations as CUDA kernels. solver_state.cu has the notation.

| Operation            | Kernels                                      | File             |
| `compute_kkt_stats`  | `reduce_kkt_partial`, `reduce_kkt_final`     | kkt_reduction.cu |
| `select_working_set` | `evict_from_working_set`, `select_violators` | working_set.cu   |
| `solve_subproblem`   | `solve_subproblem`                           | subproblem.cu    |
"""

import numpy as np
from numpy import int32

from gpusmo.backend import Array, EnteringVariables, ceil_div
from gpusmo.devices.cuda.launch import WARP_SIZE, choose_thread_count, launch_kernel
from gpusmo.solver.array_operations import ArrayOperations
from gpusmo.solver.operations import (
    MIN_CURVATURE,
    OVER_RELAXATION,
    STATS_COLUMNS,
    CoefficientUpdate,
    KktStats,
    SelectionParameters,
    SubproblemCriteria,
    WorkingSetIndices,
)
from gpusmo.solver.state import SolverState

# These must match the `.cu` files.
_MAX_REDUCTION_THREADS = 128
_MAX_SELECTION_THREADS = 256
_PARTITIONS_PER_BLOCK = 4
_THREADS_PER_SLOT = 8
_VIOLATOR_COUNT_COLUMN = 5  # `reduce_kkt_final` writes it as an integer
_KKT_STATS_DOUBLES = 16  # the size of a `KktStats`
_BOUNDED_COEF_DOUBLES = 3  # the size of a `BoundedCoef`
_BOUND_FLAG_BYTES = 4  # of each thread

_VARIABLES_PER_THREAD = 8  # so that the block-wide reduction is a small part of a kernel's time
_MAX_REDUCTION_BLOCKS = 1024  # for one problem; they fill the largest GPU
# An item is a slot of the working set that a thread owns. An SMO iteration is fastest with two
# items for each thread, unless the larger thread blocks make problems wait for a multiprocessor.
_MAX_TWO_ITEM_SLOTS = 1024
_MAX_TWO_ITEM_PROBLEMS = 128
_MAX_FOUR_ITEM_ROW_BYTES = 1 << 14  # the launch bounds allow no more threads


def choose_subproblem_launch_shape(
    problem_count: int, working_set_size: int, itemsize: int
) -> tuple[int, int]:
    """Return the block size and `ITEMS_PER_THREAD` for the kernel `solve_subproblem`."""
    if working_set_size <= _MAX_TWO_ITEM_SLOTS and problem_count <= _MAX_TWO_ITEM_PROBLEMS:
        items_per_thread = 2
    elif working_set_size * itemsize <= _MAX_FOUR_ITEM_ROW_BYTES:
        items_per_thread = 4
    else:
        items_per_thread = 8
    return choose_thread_count(ceil_div(working_set_size, items_per_thread), 1024), items_per_thread


def _get_state_arguments(state: SolverState) -> tuple:
    """Return the arguments for `SOLVER_STATE` in solver_state.cu."""
    arrays = state.linear, state.Kb, state.coef, state.lower, state.upper, state.group
    return *arrays, state.samples, int32(state.group_count), state.coef.shape[1], state.Kb.shape[1]


class CudaOperations(ArrayOperations):
    def compute_kkt_stats(self, state: SolverState, working_set: WorkingSetIndices) -> KktStats:
        backend = self._backend
        problem_count, variable_count = state.coef.shape
        threads_per_problem = ceil_div(variable_count, _VARIABLES_PER_THREAD)
        thread_count = WARP_SIZE if threads_per_problem <= 2 * WARP_SIZE else _MAX_REDUCTION_THREADS
        blocks_per_problem = min(ceil_div(threads_per_problem, thread_count), _MAX_REDUCTION_BLOCKS)
        block_count = problem_count * blocks_per_problem
        partial_stats = backend.empty((block_count, _KKT_STATS_DOUBLES), np.float64)
        stats = backend.empty((problem_count, STATS_COLUMNS + 4 * state.group_count), np.float64)
        state_arguments = _get_state_arguments(state)
        priorities = working_set.priority
        launch_kernel(
            "reduce_kkt_partial", (), block_count, thread_count,
            *state_arguments, priorities, priorities.shape[1], working_set.outer_iteration,
            int32(blocks_per_problem), partial_stats, stats,
        )  # fmt: skip
        launch_kernel(
            "reduce_kkt_final", (), block_count, thread_count,
            *state_arguments, state.iteration_count, int32(blocks_per_problem), partial_stats,
            stats,
        )  # fmt: skip
        host_stats = backend.to_host(stats)
        host_stats[:, _VIOLATOR_COUNT_COLUMN] = host_stats[:, _VIOLATOR_COUNT_COLUMN].view(np.int64)
        return KktStats.from_buffer(host_stats)

    def select_working_set(
        self, state: SolverState, working_set: WorkingSetIndices, selection: SelectionParameters
    ) -> EnteringVariables:
        backend = self._backend
        priorities = working_set.priority
        problem_count, slot_count = priorities.shape
        partition_count = selection.count_per_direction
        entering_count = 2 * state.group_count * partition_count
        entering_slots, entering_samples = backend.empty(
            (2, problem_count, entering_count), np.int64
        )
        slot_samples, entering_indices = backend.empty((2, problem_count, slot_count), np.int64)
        in_working_set = backend.zeros(state.coef.shape, np.int8)
        arguments = *_get_state_arguments(state), working_set.variables, priorities, slot_count

        thread_count = choose_thread_count(_THREADS_PER_SLOT * slot_count, _MAX_SELECTION_THREADS)
        blocks_per_problem = ceil_div(_THREADS_PER_SLOT * slot_count, thread_count)
        launch_kernel(
            "evict_from_working_set", (), problem_count * blocks_per_problem, thread_count,
            *arguments, entering_count, int32(blocks_per_problem), in_working_set, entering_slots,
            slot_samples, entering_indices,
        )  # fmt: skip

        examined_per_partition = ceil_div(state.coef.shape[1], partition_count * selection.stride)
        threads_per_partition = ceil_div(examined_per_partition, _VARIABLES_PER_THREAD)
        thread_count = choose_thread_count(
            _PARTITIONS_PER_BLOCK * threads_per_partition, _MAX_SELECTION_THREADS
        )
        blocks_per_group = ceil_div(partition_count, _PARTITIONS_PER_BLOCK)
        block_count = problem_count * state.group_count * blocks_per_group
        launch_kernel(
            "select_violators", (), block_count, thread_count,
            *arguments, int32(partition_count), selection.stride, working_set.outer_iteration,
            backend.asarray(selection.required_variables), int32(blocks_per_group), in_working_set,
            entering_slots, entering_samples, slot_samples,
        )  # fmt: skip
        return EnteringVariables(entering_slots, entering_samples, slot_samples, entering_indices)

    def solve_subproblem(
        self,
        state: SolverState,
        working_set: WorkingSetIndices,
        kernel_tile: Array,
        criteria: SubproblemCriteria,
    ) -> CoefficientUpdate:
        backend = self._backend
        priorities = working_set.priority
        problem_count, slot_count = priorities.shape
        dtype = kernel_tile.dtype
        updated_samples = backend.empty(priorities.shape, np.int64)
        delta_coef = backend.empty(priorities.shape, np.float64)
        criteria_rows = backend.asarray(np.column_stack(criteria))
        coef_scratch = backend.empty((problem_count, slot_count, _BOUNDED_COEF_DOUBLES), np.float64)
        thread_count, items_per_thread = choose_subproblem_launch_shape(
            problem_count, slot_count, dtype.itemsize
        )
        launch_kernel(
            "solve_subproblem", (dtype, items_per_thread), problem_count, thread_count,
            *_get_state_arguments(state), state.squared_update_sum, state.iteration_count,
            working_set.variables, priorities, int32(slot_count), working_set.outer_iteration,
            kernel_tile, int32(len(kernel_tile)), kernel_tile.shape[1], criteria_rows,
            dtype.type(MIN_CURVATURE), dtype.type(OVER_RELAXATION), coef_scratch, updated_samples,
            delta_coef,
            shared_bytes=thread_count * (items_per_thread * dtype.itemsize + _BOUND_FLAG_BYTES),
        )  # fmt: skip
        return CoefficientUpdate(updated_samples, delta_coef)
