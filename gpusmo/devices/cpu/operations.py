"""The solver's operations as Numba loops. `gpusmo.solver.array_operations` specifies them."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from types import ModuleType

import numpy as np

from gpusmo.backend import Array, Backend, EnteringVariables
from gpusmo.devices.cpu.loop_selection import load_numba_module, loop_selector
from gpusmo.devices.cpu.numpy_operations import NumPyOperations, StepLimitError
from gpusmo.solver.operations import (
    STATS_COLUMNS,
    CoefficientUpdate,
    KktStats,
    SelectionParameters,
    SubproblemCriteria,
    WorkingSetIndices,
)
from gpusmo.solver.state import SolverState

type RangeRunner = Callable[[Callable[[int, int], None], int, int], None]
_READS_PER_VARIABLE = 12  # in computing the KKT statistics, or in selecting a working set
_NUMPY_OPERATION_COUNT = 60  # in the reference version of either


class CpuOperations(NumPyOperations):
    """Distributes the problems among threads with `CpuBackend.run_in_ranges`.

    Until `loop_selector` switches to the compiled loops, the reference versions run instead.
    """

    def __init__(self, backend: Backend, run_in_ranges: RangeRunner) -> None:
        super().__init__(backend)
        self._run_in_ranges = run_in_ranges

    @cached_property
    def _loops(self) -> ModuleType:
        return load_numba_module("operations")

    def compute_kkt_stats(self, state: SolverState, indices: WorkingSetIndices) -> KktStats:
        if loop_selector.should_use_numpy(_NUMPY_OPERATION_COUNT, state.coef.size):
            return super().compute_kkt_stats(state, indices)
        stats_buffer = np.empty((len(state.ids), STATS_COLUMNS + 4 * state.group_count))
        arguments = (
            state.iteration_count,
            indices.priority,
            indices.outer_iteration,
            stats_buffer,
        )
        value_count = _READS_PER_VARIABLE * state.coef.size
        self._run_loop(self._loops.compute_kkt_stats, state, arguments, value_count)
        return KktStats.from_buffer(stats_buffer)

    def select_working_set(
        self, state: SolverState, indices: WorkingSetIndices, selection: SelectionParameters
    ) -> EnteringVariables:
        if loop_selector.should_use_numpy(_NUMPY_OPERATION_COUNT, state.coef.size):
            return super().select_working_set(state, indices, selection)
        entering_count = 2 * state.group_count * selection.count_per_direction
        slots, samples = np.empty((2, len(state.ids), entering_count), np.int64)
        slot_samples, entering_indices = np.empty((2, *indices.priority.shape), np.int64)
        entering = EnteringVariables(slots, samples, slot_samples, entering_indices)
        arguments = (
            state.samples,
            indices.array,
            selection.count_per_direction,
            selection.stride,
            indices.outer_iteration,
            selection.required_variables,
            *entering,
        )
        value_count = _READS_PER_VARIABLE * state.coef.size // selection.stride
        self._run_loop(self._loops.select_working_set, state, arguments, value_count)
        return entering

    def solve_subproblem(
        self,
        state: SolverState,
        indices: WorkingSetIndices,
        block: Array,
        criteria: SubproblemCriteria,
    ) -> CoefficientUpdate:
        if not loop_selector.is_compiled and block.dtype == np.float64:
            with suppress(StepLimitError):
                return super().solve_subproblem(state, indices, block, criteria)
        problem_count, size = shape = indices.priority.shape
        update = CoefficientUpdate(np.empty(shape, np.int64), np.empty(shape))
        arguments = (
            state.samples,
            state.squared_update_sum,
            state.iteration_count,
            indices.array,
            indices.outer_iteration,
            block,
            *criteria,
            *update,
        )
        self._run_loop(self._loops.solve_subproblem, state, arguments, 4 * problem_count * size**2)
        return update

    def _run_loop(
        self, loop: Callable[..., None], state: SolverState, arguments: tuple, value_count: int
    ) -> None:
        """Call `loop` with the arrays of `state`, the `arguments`, and a range of problems."""
        arrays = state.linear, state.Kb, state.coef, state.lower, state.upper, state.group
        self._run_in_ranges(
            lambda start, stop: loop(*arrays, state.group_count, *arguments, start, stop),
            len(state.ids),
            value_count,
        )
