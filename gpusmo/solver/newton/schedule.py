"""When a problem switches from SMO to Newton's method, and for how long.

A problem starts a phase once its remaining SMO iterations are expected to cost more than the phase.
If the phase exceeds its budget SMO resumes, and another phase may start after several times as many
iterations. So neither method can waste more than a fixed multiple of the time that the other needs.

The constants were set on the workload group "conditioning".
"""

from copy import copy
from functools import partial
from typing import NamedTuple

import numpy as np

from gpusmo.backend.cost_model import estimate_remaining_iterations
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.qp import zero_tube
from gpusmo.qp.problem import Problems, Status
from gpusmo.solver.incumbent import IncumbentTracker
from gpusmo.solver.matrix_manager import KernelMatrixManager
from gpusmo.solver.newton.budget import PhaseBudget
from gpusmo.solver.newton.float64_kernel import Float64Kernel
from gpusmo.solver.newton.lockstep import Coroutine, run_in_lockstep
from gpusmo.solver.newton.phase import NewtonPhase, PhaseResult
from gpusmo.solver.newton.selection import select_problems
from gpusmo.solver.operations import KktStats
from gpusmo.solver.state import SolverState
from gpusmo.solver.stopping import StoppingRule
from gpusmo.solver.workspace import Workspace

_MEMORY_FRACTION = 0.5  # of the batch's budget, in addition to the kernel rows that SMO holds
_FLOAT64_ITERATION_COST = 2  # of an SMO iteration, relative to float32

# A *check* compares the costs of the two methods. The first comes once SMO has spent this fraction
# of the cheapest possible phase.
_FIRST_CHECK_FRACTION = 0.2
# The factor by which the iteration count grows from one check to the next.
_MIN_CHECK_GROWTH = 1.4
_MAX_CHECK_GROWTH = 4
# An outer iteration that ends after this fraction of `next_check_iteration` serves as the check, so
# that few of them are cut short.
_EARLY_CHECK_FRACTION = 0.5
_RETRY_GROWTH = 3  # of the iteration count, from one phase of a problem to the next

# A phase's budget, relative to its expected cost. One that is cut short loses its last proximal
# step, and SMO then seldom does better.
_BUDGET_FACTOR = 30
# If SMO has left the KKT gap this many times above tol, a phase may need a far larger budget: on
# 3,000 wide sparse rows with one column of salaries, 50 free variables grow to 2,400.
_LARGE_KKT_GAP_RATIO = 1000
_LARGE_GAP_BUDGET_FACTOR = 1000


class PhaseStart(NamedTuple):
    """The state in which SMO has left one problem."""

    problem_index: int
    coef: np.ndarray  # on the host
    kkt_gap: float
    iteration_count: int
    status: Status


class NewtonSchedule:
    """Starts and runs the Newton phases of a batch. Arrays have an entry for each problem.

    Outside `run_phases` it reads only the shape and tol of the problems, which stay on the device.
    """

    def __init__(
        self,
        state: SolverState,
        matrix_manager: KernelMatrixManager,
        batch: BatchSamples,
        workspace: Workspace,
        rule: StoppingRule,
        incumbents: IncumbentTracker,
    ) -> None:
        self._state = state
        self._matrix_manager = matrix_manager
        self._batch = batch
        self._limits = workspace.limits
        self._rule = rule
        self._incumbents = incumbents
        self._backend = state.backend
        self._tol = state.problems.tol
        self._mode = "never" if workspace.is_active_set else state.backend.strategy.newton
        self._memory_bytes = int(_MEMORY_FRACTION * workspace.memory_bytes)
        self._problem_shape = state.samples.shape
        self._kernel = Float64Kernel(batch, self._memory_bytes, self._problem_shape)

        # The iteration count at which an outer iteration must end for `select_due_problems`.
        self.next_check_iteration = np.full(len(self._tol), self._get_first_check_iteration())
        self._earliest_check_iteration = _EARLY_CHECK_FRACTION * self.next_check_iteration
        self._retry_iteration = np.zeros(len(self._tol))  # before which no further phase starts

    def _get_first_check_iteration(self) -> float:
        if self._mode == "never":
            return np.inf
        if self._mode == "always":
            return 1.0
        min_seconds = self._kernel.estimate_phase_cost(0, 0).total_seconds
        return np.ceil(_FIRST_CHECK_FRACTION * min_seconds / self._estimate_iteration_seconds(1))

    def select_due_problems(self, stats: KktStats, status: np.ndarray) -> np.ndarray:
        """Return a mask, by row of `stats`, of the running problems that should start a phase."""
        ids = self._state.ids
        is_running = status == Status.RUNNING
        needs_check = is_running & (stats.iteration_count >= self._earliest_check_iteration[ids])
        if self._mode == "always" or not needs_check.any():
            return needs_check

        decades = np.log10(np.maximum(1, stats.kkt_gap / self._tol[ids]))
        remaining_iterations = estimate_remaining_iterations(
            stats.iteration_count, stats.support_count, decades
        )
        iteration_seconds = self._estimate_iteration_seconds(1)
        smo_seconds = np.where(is_running, remaining_iterations * iteration_seconds, 0.0)
        concurrency = iteration_seconds / self._estimate_iteration_seconds(int(is_running.sum()))
        free_counts = self._get_max_free_counts(stats)
        phase_cost = self._kernel.estimate_phase_cost(free_counts, stats.support_count)
        is_allowed = stats.iteration_count >= self._retry_iteration[ids]
        due_rows = select_problems(
            smo_seconds, concurrency, phase_cost, is_allowed, self._kernel.max_concurrent_phases
        )
        is_due = np.zeros(len(ids), bool)
        is_due[due_rows] = True

        # `smo_seconds` grows at most with the square of the iteration count, unless the KKT gap
        # increases. So a problem that is far from a phase is checked less often.
        growth = np.sqrt(phase_cost.total_seconds / np.maximum(smo_seconds, iteration_seconds))
        growth = growth.clip(_MIN_CHECK_GROWTH, _MAX_CHECK_GROWTH)
        self._postpone_checks(ids[~is_due], stats.iteration_count[~is_due], growth[~is_due])
        return is_due

    def _postpone_checks(
        self, problem_indices: np.ndarray, iteration_counts: np.ndarray, growth: np.ndarray
    ) -> None:
        next_iteration = np.maximum(
            self.next_check_iteration[problem_indices], np.ceil(growth * iteration_counts)
        )
        self.next_check_iteration[problem_indices] = next_iteration
        self._earliest_check_iteration[problem_indices] = np.maximum(
            _EARLY_CHECK_FRACTION * next_iteration, _MIN_CHECK_GROWTH * iteration_counts
        )

    def _estimate_iteration_seconds(self, problem_count: int) -> float:
        """Estimate the time per problem of one SMO iteration on `problem_count` problems."""
        working_set_size = self._matrix_manager.working_set.size
        if not working_set_size:
            variable_count = self._state.coef.shape[1]
            working_set_size = min(variable_count, 2 * self._backend.tuning.entering_count)
        seconds = self._backend.estimate_pair_step_seconds(problem_count, working_set_size)
        is_float64 = self._matrix_manager.matrix.dtype == self._backend.xp.float64
        return _FLOAT64_ITERATION_COST * seconds if is_float64 else seconds

    def _get_max_free_counts(self, stats: KktStats) -> np.ndarray:
        # A working set retains all free variables, so its statistics bound their number.
        if self._matrix_manager.working_set.indices.outer_iteration:
            return stats.retained_count
        return np.full(len(stats.retained_count), float(self._state.count_max_free()))

    def run_phases(self, problems: Problems, starts: list[PhaseStart]) -> list[PhaseResult | None]:
        """Return a result for each of `starts`, or None if its problem is unchanged.

        `problems` is on the host. A stalled problem need not come from `select_due_problems`.
        """
        results: list[PhaseResult | None] = [None] * len(starts)
        if self._mode == "never":
            return results
        # The widest boxes need the most accurate factor, which the others can then reuse.
        box_norms = [
            np.linalg.norm(problems.upper[problem_index] - problems.lower[problem_index])
            for problem_index in (start.problem_index for start in starts)
        ]
        pending = [
            index
            for index in np.argsort(box_norms, kind="stable")[::-1]
            if starts[index].status in (Status.RUNNING, Status.STALLED)
        ]
        iteration_seconds = self._estimate_iteration_seconds(len(starts))
        while pending:
            group_size = self._kernel.max_concurrent_phases
            group, pending = pending[:group_size], pending[group_size:]
            for index in group:
                self._schedule_retry(starts[index])
            try:
                group_results = run_in_lockstep(
                    [self._run_phase(problems, starts[index], iteration_seconds) for index in group]
                )
            except MemoryError:  # SMO resumes, and later phases get a smaller memory budget
                self._memory_bytes //= 2
                self._kernel = Float64Kernel(self._batch, self._memory_bytes, self._problem_shape)
                continue
            for index, result in zip(group, group_results, strict=True):
                results[index] = result
        return results

    def _schedule_retry(self, start: PhaseStart) -> None:
        """Set the iteration at which the problem is next checked if this phase does not end it."""
        iteration = np.ceil(_RETRY_GROWTH * (start.iteration_count + 1))
        self._retry_iteration[start.problem_index] = iteration
        self._earliest_check_iteration[start.problem_index] = iteration
        self.next_check_iteration[start.problem_index] = iteration

    def _run_phase(
        self, problems: Problems, start: PhaseStart, iteration_seconds: float
    ) -> Coroutine[PhaseResult | None]:
        budget = self._create_budget(problems, start, iteration_seconds)
        is_nu_svr = problems.group_count == problems.variables_per_sample == 2
        if is_nu_svr:
            result = yield from self._run_zero_tube_phase(problems, start, budget)
            if result is not None:
                return None if result.status == Status.RUNNING else result
        is_inseparable = partial(self._rule.is_inseparable, start.problem_index)
        phase = NewtonPhase(problems, start.problem_index, self._kernel, budget, is_inseparable)
        is_stalled = start.status == Status.STALLED
        return (yield from phase.solve_problem(start.coef, self._incumbents, is_stalled))

    def _run_zero_tube_phase(
        self, problems: Problems, start: PhaseStart, budget: PhaseBudget
    ) -> Coroutine[PhaseResult | None]:
        """Solve nu-SVR as SVR with epsilon = 0; see `gpusmo.qp.zero_tube`.

        Return None once sum |b| reaches its bound, since the tube then has a positive width.
        """
        problem_index = start.problem_index
        coef = zero_tube.merge_variables(start.coef)
        l1_bound = float(zero_tube.compute_l1_bound(problems.initial_coef[problem_index]))
        if np.abs(coef).sum() >= l1_bound:
            return None
        is_stalled = start.status == Status.STALLED
        if is_stalled:  # b is lost in the rounding of the cancelling parts, so restart from zero
            coef = np.zeros_like(coef)

        def reaches_bound(_squared_norm: float, coef_l1_norm: float) -> bool:
            return coef_l1_norm >= l1_bound

        relaxed = zero_tube.remove_tube(problems)
        incumbents = IncumbentTracker(lambda: relaxed)
        # Only the iterations are charged to `budget`, so that an ordinary phase can follow.
        phase = NewtonPhase(relaxed, problem_index, self._kernel, copy(budget), reaches_bound)
        result = yield from phase.solve_problem(coef, incumbents, is_stalled)
        budget.iteration_count = result.iteration_count
        iterate = result.iterate
        if np.abs(iterate.coef).sum() >= l1_bound:
            return None
        if result.status != Status.RUNNING:
            self._incumbents.reset_problems(problem_index)
        if result.status != Status.SOLVED:
            iterate = incumbents.update_incumbent(problem_index, iterate)
        iterate = iterate._replace(coef=zero_tube.split_variables(iterate.coef))
        return result._replace(iterate=iterate)

    def _create_budget(
        self, problems: Problems, start: PhaseStart, iteration_seconds: float
    ) -> PhaseBudget:
        kernel, limits, problem_index = self._kernel, self._limits, start.problem_index
        lower, upper = problems.lower[problem_index], problems.upper[problem_index]
        free_count = int(np.count_nonzero((start.coef > lower) & (start.coef < upper)))
        phase_cost = kernel.estimate_phase_cost(free_count, int(np.count_nonzero(start.coef)))
        smo_seconds = start.iteration_count * iteration_seconds
        expected_seconds = float(max(smo_seconds, phase_cost.total_seconds))

        # A convex problem that fits one working set is certain to converge, given enough time.
        has_large_budget = (
            start.kkt_gap > _LARGE_KKT_GAP_RATIO * self._tol[problem_index]
            and self._batch.evaluator.kernel.is_positive_definite
            and kernel.get_working_set_size(free_count) == kernel.sample_count
        )
        budget_factor = _LARGE_GAP_BUDGET_FACTOR if has_large_budget else _BUDGET_FACTOR
        return PhaseBudget(
            self._backend,
            remaining_seconds=budget_factor * expected_seconds,
            expected_seconds=expected_seconds,
            max_iterations=(
                limits.max_iter - start.iteration_count if limits.max_iter >= 0 else np.inf
            ),
            deadline=limits.deadline,
        )
