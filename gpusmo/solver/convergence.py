"""The convergence check of each outer iteration.

The `StoppingRule` says which problems may be finished, and the `PrecisionGuard` verifies that
despite rounding error. Problems on which pair steps converge slowly start a Newton phase. Finished
problems leave the batch. In most outer iterations none of this is due, and only `KktStats` is read.
"""

import numpy as np

from gpusmo.gram.evaluator import BatchSamples
from gpusmo.qp.problem import Solution, Status
from gpusmo.solver.incumbent import IncumbentTracker, Iterate
from gpusmo.solver.matrix_manager import KernelMatrixManager
from gpusmo.solver.newton import NewtonSchedule, PhaseStart
from gpusmo.solver.operations import KktStats
from gpusmo.solver.precision import PrecisionGuard
from gpusmo.solver.state import SolverState
from gpusmo.solver.stopping import IterationLimits, StoppingRule
from gpusmo.solver.workspace import Workspace

# Subproblems aim for this fraction of tol, which saves a last outer iteration [mnist-10k].
_FINAL_TOLERANCE_RATIO = 0.4
_INCUMBENT_CHECK_GROWTH = 1.25  # of the iteration count, between two updates of the incumbent
_EARLY_STOPS = Status.MAX_ITER, Status.MAX_TIME, Status.STALLED


class ConvergenceMonitor:
    """Decides when each problem is finished, and writes its row of `solution`."""

    def __init__(
        self,
        state: SolverState,
        manager: KernelMatrixManager,
        batch: BatchSamples,
        workspace: Workspace,
    ) -> None:
        problems = state.problems
        self.solution = Solution.allocate(state.backend, problems)
        self.is_finished = False
        self._needs_float64 = False
        self._state = state
        self._manager = manager
        self._workspace = workspace
        self._is_reported = np.zeros(len(problems), bool)  # as finished
        self._rule = StoppingRule(problems, batch, workspace.limits)
        self._incumbents = IncumbentTracker(lambda: state.host_problems)
        scratch_bytes = workspace.memory_bytes // 8
        self._guard = PrecisionGuard(state, batch, scratch_bytes, manager.matrix.dtype)
        self._newton = NewtonSchedule(
            state, manager, batch, workspace, self._rule, self._incumbents
        )
        # Under a limit, the incumbent is tracked once there have been as many iterations as
        # variables. Until then the last iterate is the best.
        tracks_incumbents = self._rule.may_stop_early and not workspace.is_active_set
        first_check = problems.linear.shape[1] if tracks_incumbents else np.inf
        self._next_incumbent_check = np.full(len(problems), first_check)

    def get_iteration_limits(self) -> IterationLimits:
        ids = self._state.ids
        max_iter = self._workspace.limits.max_iter
        max_count = self._newton.next_check_iteration[ids]
        if max_iter >= 0:
            max_count = np.minimum(max_count, self._next_incumbent_check[ids]).clip(max=max_iter)
        return IterationLimits(_FINAL_TOLERANCE_RATIO * self._guard.get_tolerance(ids), max_count)

    def check_convergence(self, stats: KktStats) -> KktStats | None:
        """Remove finished problems from the batch, and return the `stats` of the others.

        Returns None if no problem is left, or if the state has changed so that `stats` is stale.
        """
        ids = self._state.ids
        self._state.backend.raise_if_cancelled()
        status = self._rule.compute_status(ids, stats, self._guard.get_tolerance(ids))
        starts_phase = self._newton.select_due_problems(stats, status)
        needs_host_check = (
            (status != Status.RUNNING.value)
            | starts_phase
            | (stats.iteration_count >= self._next_incumbent_check[ids])
            | self._guard.track_error_growth(ids, stats)
        )

        if not (np.count_nonzero(needs_host_check) or self._workspace.trace):  # the usual case
            self._workspace.report_progress(0, max(stats.kkt_gap.tolist()))
            return stats

        is_solved = status == Status.SOLVED
        defers_verification = self._can_defer_verification(status)
        if defers_verification:
            self._rule.reset_progress(ids[is_solved])
            needs_host_check &= ~is_solved
        elif len(rows := np.flatnonzero(is_solved)):
            needs_host_check[rows] = ~self._verify_on_device(rows, stats.select_rows(rows))

        is_stale = False
        if len(rows := np.flatnonzero(needs_host_check)):
            is_stale = self._check_on_host(
                rows, stats.select_rows(rows), status[rows], starts_phase[rows]
            )

        has_ended = self.solution.status[ids] != Status.RUNNING
        self._report_progress(stats, has_ended | is_solved if defers_verification else has_ended)
        if trace := self._workspace.trace:
            ended = ids[has_ended]
            trace(ids, stats.iteration_count, stats.kkt_gap)
            trace(ended, self.solution.iteration_count[ended], self.solution.kkt_gap[ended])

        running_rows = np.flatnonzero(~has_ended)
        self.is_finished = not len(running_rows)
        if 0 < len(running_rows) < len(ids):
            running_rows = _order_for_compaction(running_rows)
            self._state.retain_rows(running_rows)
            self._manager.working_set.retain_rows(running_rows)
            stats = stats.select_rows(running_rows)
        if self._needs_float64:  # only now, so that finished problems' K b is not recomputed
            self._switch_to_float64(stats)
        return None if is_stale or self.is_finished else stats

    def _report_progress(self, stats: KktStats, is_done: np.ndarray) -> None:
        ids = self._state.ids
        finished_count = int((is_done & ~self._is_reported[ids]).sum())
        self._workspace.report_progress(finished_count, float(stats.kkt_gap.max()))
        self._is_reported[ids] |= is_done

    def _can_defer_verification(self, status: np.ndarray) -> bool:
        """Return whether solved problems stay in the batch, so that all are verified at once."""
        idle_count = np.count_nonzero(status == Status.SOLVED) * self._state.coef.shape[1]
        return (
            0 < idle_count <= self._state.backend.tuning.max_idle_variables
            and bool((status == Status.RUNNING).any())
            and not (self._rule.may_stop_early or self._manager.uses_active_sets)
        )

    def _verify_on_device(self, rows: np.ndarray, stats: KktStats) -> np.ndarray:
        """Check the KKT gaps of solved `rows` without copying their state to the host.

        Returns which are decided: either finished, or continuing with a lower tolerance.
        """
        state = self._state
        ids = state.ids[rows]
        gap_bounds = self._guard.compute_gap_bounds(rows, stats)
        is_verified = gap_bounds <= state.problems.tol[ids]
        if is_verified.any():
            verified_rows = rows[is_verified]
            verified = Solution(
                state.select_rows(state.coef, verified_rows),
                state.select_rows(state.Kb, verified_rows),
                gap_bounds[is_verified],
                stats.objective[is_verified],
                stats.iteration_count[is_verified],
                np.full(len(verified_rows), Status.SOLVED),
            )
            self._store_solution(ids[is_verified], verified)
        is_decided = is_verified.copy()
        if not state.backend.is_host:  # one more outer iteration costs a GPU less than a host check
            errors = (gap_bounds - stats.kkt_gap)[~is_verified]
            is_decided[~is_verified] = self._guard.lower_tolerance(ids[~is_verified], errors)
        return is_decided

    def _check_on_host(
        self, rows: np.ndarray, stats: KktStats, status: np.ndarray, starts_phase: np.ndarray
    ) -> bool:
        """Copy `rows` to the host, verify them, run Newton phases and write them to the solution.

        Returns whether the state of any running problem has changed.
        """
        host = self._state.read_rows(rows)
        verification = self._guard.verify_convergence(host, stats, status)
        if verification is None:
            self._needs_float64 = True
            return True
        ids = host.ids
        is_changed = verification.is_recomputed
        current = Solution(
            host.coef,
            verification.Kb,
            verification.kkt_gap,
            stats.objective,
            stats.iteration_count.astype(np.int64),
            verification.status,
        )

        is_check_due = stats.iteration_count >= self._next_incumbent_check[ids]
        is_check_due &= (current.status != Status.SOLVED) & ~is_changed
        for row in np.flatnonzero(is_check_due).tolist():
            next_check = _INCUMBENT_CHECK_GROWTH * current.iteration_count[row]
            self._next_incumbent_check[ids[row]] = next_check
            self._update_incumbent(current, row, ids[row])

        starts_phase = (starts_phase | (current.status == Status.STALLED)) & ~is_changed
        if starts_phase.any():
            is_changed |= self._run_newton_phases(current, ids, stats, starts_phase)

        if not self._workspace.is_active_set:
            for row in np.flatnonzero(np.isin(current.status, _EARLY_STOPS)).tolist():
                incumbent = self._update_incumbent(current, row, ids[row])
                self._write_iterate(current, row, ids[row], incumbent)
        self._store_solution(ids, current)

        is_changed &= current.status == Status.RUNNING
        for row in np.flatnonzero(is_changed).tolist():
            self._state.overwrite_row(
                int(rows[row]), current.coef[row], current.Kb[row], current.iteration_count[row]
            )
        self._rule.reset_progress(ids[is_changed])
        return bool(is_changed.any())

    def _run_newton_phases(
        self, current: Solution, ids: np.ndarray, stats: KktStats, starts_phase: np.ndarray
    ) -> np.ndarray:
        """Update the rows `starts_phase` of `current` by Newton steps. Returns which changed."""
        rows = np.flatnonzero(starts_phase).tolist()
        starts = [
            PhaseStart(
                ids[row],
                current.coef[row],
                stats.kkt_gap[row],
                stats.iteration_count[row],
                current.status[row],
            )
            for row in rows
        ]
        results = self._newton.run_phases(self._state.host_problems, starts)
        is_changed = np.zeros(len(ids), bool)
        for row, result in zip(rows, results, strict=True):
            if result is not None:
                self._write_iterate(current, row, ids[row], result.iterate)
                current.iteration_count[row] += result.iteration_count
                current.status[row] = result.status
                is_changed[row] = True
        return is_changed

    def _update_incumbent(self, current: Solution, row: int, problem_index: int) -> Iterate:
        """Return the problem's incumbent, after comparing it with `row` of `current`."""
        iterate = Iterate(current.coef[row].copy(), current.Kb[row].copy(), current.kkt_gap[row])
        return self._incumbents.update_incumbent(problem_index, iterate)

    def _write_iterate(
        self, current: Solution, row: int, problem_index: int, iterate: Iterate
    ) -> None:
        current.coef[row] = iterate.coef
        current.Kb[row] = iterate.Kb
        current.kkt_gap[row] = iterate.kkt_gap
        current.objective[row] = self._state.host_problems.compute_dual_objective(
            problem_index, iterate.coef, iterate.Kb
        )

    def _store_solution(self, ids: np.ndarray, part: Solution) -> None:
        """Write `part`, from the host or the device, into the rows `ids` of `solution`."""
        backend = self._state.backend
        indices = backend.asarray(ids)
        part = part.map_arrays(backend.asarray)
        backend.put(self.solution.coef, indices, part.coef)
        backend.put(self.solution.Kb, indices, part.Kb)
        self.solution.kkt_gap[ids] = part.kkt_gap
        self.solution.objective[ids] = part.objective
        self.solution.iteration_count[ids] = part.iteration_count
        self.solution.status[ids] = part.status

    def _switch_to_float64(self, stats: KktStats) -> None:
        state = self._state
        float64 = state.backend.xp.float64
        self._needs_float64 = False
        self._manager.switch_to_float64(stats)
        state.recompute_gradient(self._manager.matrix)
        self._guard.reset_precision(float64)
        self._rule.reset_progress(state.ids)
        self._incumbents.reset_problems(*state.ids)


def _order_for_compaction(rows: np.ndarray) -> np.ndarray:
    """Reorder the ascending `rows` so that few of them move, since each move copies a block.

    A row below `len(rows)` keeps its index, and the later ones fill the vacated indices.
    """
    order = np.arange(len(rows))
    order[~np.isin(order, rows)] = rows[rows >= len(rows)]
    return order
