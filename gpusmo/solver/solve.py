"""Sequential minimal optimisation (Platt 1998) of a batch of problems that share a kernel matrix.

`gpusmo.qp.problem` states the quadratic program. One SMO *iteration*, or *pair step*, optimises two
variables, which changes the gradient of all others. So that this work is done in matrix products,
the iterations run within a *working set* of some hundreds of variables (Joachims 1999; Wen et al.
2018). Each *outer iteration* has four steps:

1. Compute each problem's KKT gap, the maximal violation of the KKT conditions, over all variables.
2. Select violators into the working set, and add their kernel values to its square block.
3. Solve the subproblem on that block alone, until its KKT gap is a fraction of the initial one.
   A working set that holds all variables is solved to the final tolerance.
4. Update the gradient of all variables, from the kernel rows of those that changed.

`array_operations` has the reference code of the four steps. An outer iteration synchronises with
the device once for the statistics of step 1 and, with a row cache, once for the rows of step 4.
"""

import numpy as np

from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.matrix import DType
from gpusmo.qp.problem import Problems, Solution
from gpusmo.solver.active_set import ActiveSet
from gpusmo.solver.convergence import ConvergenceMonitor
from gpusmo.solver.iteration_trace import TracingOperations
from gpusmo.solver.matrix_manager import KernelMatrixManager
from gpusmo.solver.operations import KktStats, SolverOperations
from gpusmo.solver.operations_factory import create_solver_operations
from gpusmo.solver.state import SolverState
from gpusmo.solver.stopping import IterationLimits
from gpusmo.solver.workspace import Workspace


def solve(
    problems: Problems,
    batch: BatchSamples,
    workspace: Workspace,
    initial_iteration_count: np.ndarray | None = None,
    dtype: DType | None = None,
) -> Solution:
    """Solve each problem to its `tol`, unless one of `workspace.limits` stops it first.

    `problems` may be on the host or on the device. `initial_iteration_count` has the iterations
    already spent on their initial coefficients. `dtype` is the first precision of kernel values.
    """
    backend = batch.evaluator.backend
    if initial_iteration_count is None:
        initial_iteration_count = np.zeros(len(problems))
    state = SolverState(backend, problems, initial_iteration_count)
    manager = KernelMatrixManager(state, batch, workspace, dtype)
    monitor = ConvergenceMonitor(state, manager, batch, workspace)
    operations = create_solver_operations(backend)
    if workspace.trace:
        operations = TracingOperations(operations, manager, workspace.trace)

    while not monitor.is_finished:
        all_stats = operations.compute_kkt_stats(state, manager.working_set.indices)  # step 1
        stats = monitor.check_convergence(all_stats)  # finished problems leave the batch
        if stats is None:  # none is left, or the check has changed the state
            continue
        manager.update_strategy(stats)
        limits = monitor.get_iteration_limits()
        if manager.uses_active_sets:
            _solve_active_set(state, manager, batch, workspace, stats, limits)
        else:
            _optimize_working_set(state, manager, operations, stats, limits)  # steps 2 to 4
    return monitor.solution


def _optimize_working_set(
    state: SolverState,
    manager: KernelMatrixManager,
    operations: SolverOperations,
    stats: KktStats,
    limits: IterationLimits,
) -> None:
    """Select a working set, solve its subproblem and update the gradient."""
    working_set = manager.working_set
    if selection := working_set.begin_outer_iteration(stats):  # unless it holds every sample
        entering = operations.select_working_set(state, working_set.indices, selection)
        manager.matrix.fill_block(working_set.block, entering)
    criteria = working_set.compute_criteria(stats, limits)
    update = operations.solve_subproblem(state, working_set.indices, working_set.block, criteria)
    operations.update_gradient(state, manager.matrix, update)


def _solve_active_set(
    state: SolverState,
    manager: KernelMatrixManager,
    batch: BatchSamples,
    workspace: Workspace,
    stats: KktStats,
    limits: IterationLimits,
) -> None:
    """Do steps 2 to 4 on a far larger subproblem, which a recursive call solves."""
    dtype = manager.matrix.dtype
    host_state = state.read_rows()
    tol = np.maximum(manager.active_set_tolerance_ratio * stats.kkt_gap, limits.min_kkt_gap)
    max_count = limits.max_iteration_count.max()
    max_iter = int(max_count) if max_count < np.inf else -1
    active = ActiveSet(
        state.host_problems, batch, workspace, host_state, stats, dtype, tol, max_iter
    )
    solution = solve(active.problems, active.batch, active.workspace, stats.iteration_count, dtype)
    coef = active.merge_solution(state.backend.to_host(solution.coef))
    state.set_coefficients(manager.matrix, host_state, coef)
    state.iteration_count = state.backend.asarray(solution.iteration_count)
