"""The KKT gap within a subproblem, for the paths that `record_gaps` collects.

Where all variables are in the working set, one outer iteration solves most problems, so the solver
sees only the first and the last KKT gap. The first subproblem is therefore also solved on copies of
the state, with an increasing iteration limit. The copies are discarded, so recording does not
change the model. Pausing a single copy would give other iterates, since the over-relaxation depends
on earlier iterations of the same call.
"""

from copy import copy
from dataclasses import replace

from gpusmo.backend import Array
from gpusmo.solver.matrix_manager import KernelMatrixManager
from gpusmo.solver.operations import (
    CoefficientUpdate,
    SolverOperations,
    SubproblemCriteria,
    WorkingSetIndices,
)
from gpusmo.solver.state import SolverState
from gpusmo.solver.workspace import TraceCallback

_LIMIT_GROWTH = 0.2  # of the iteration limit, from one copy to the next


class TracingOperations:
    """`SolverOperations` that also report intermediate KKT gaps to `trace`."""

    def __init__(
        self, operations: SolverOperations, manager: KernelMatrixManager, trace: TraceCallback
    ) -> None:
        self._operations = operations
        self._manager = manager
        self._trace = trace
        self.compute_kkt_stats = operations.compute_kkt_stats
        self.select_working_set = operations.select_working_set
        self.update_gradient = operations.update_gradient

    def solve_subproblem(
        self,
        state: SolverState,
        indices: WorkingSetIndices,
        block: Array,
        criteria: SubproblemCriteria,
    ) -> CoefficientUpdate:
        if self._manager.working_set.has_all_variables and indices.outer_iteration == 1:
            self._trace_subproblem(state, indices, block, criteria)
        return self._operations.solve_subproblem(state, indices, block, criteria)

    def _trace_subproblem(
        self,
        state: SolverState,
        indices: WorkingSetIndices,
        block: Array,
        criteria: SubproblemCriteria,
    ) -> None:
        operations = self._operations
        xp = state.backend.xp
        stats = operations.compute_kkt_stats(state, indices)
        limit = 0
        while limit < criteria.max_iterations.max() and (stats.kkt_gap > criteria.tolerance).any():
            limit += 1 + int(_LIMIT_GROWTH * limit)
            state_copy = copy(state)
            state_copy.coef = xp.asarray(state.coef, copy=True)
            state_copy.Kb = xp.asarray(state.Kb, copy=True)
            state_copy.iteration_count = xp.asarray(state.iteration_count, copy=True)
            state_copy.squared_update_sum = xp.asarray(state.squared_update_sum, copy=True)
            indices_copy = replace(indices, array=xp.asarray(indices.array, copy=True))

            limited = criteria._replace(max_iterations=criteria.max_iterations.clip(max=limit))
            update = operations.solve_subproblem(state_copy, indices_copy, block, limited)
            operations.update_gradient(state_copy, self._manager.matrix, update)
            stats = operations.compute_kkt_stats(state_copy, indices_copy)
            self._trace(state.ids, stats.iteration_count, stats.kkt_gap)
