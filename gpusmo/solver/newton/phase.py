"""One problem's Newton phase: evaluate the KKT gap in float64, select a working set, solve it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpusmo.qp.problem import Problems, Status
from gpusmo.solver.incumbent import IncumbentTracker, Iterate
from gpusmo.solver.newton.box import Box
from gpusmo.solver.newton.budget import PhaseBudget
from gpusmo.solver.newton.float64_kernel import Float64Kernel
from gpusmo.solver.newton.lockstep import Coroutine
from gpusmo.solver.newton.proximal import ProximalIterate, choose_initial_sigma, find_next_iterate
from gpusmo.solver.newton.systems import NewtonSystem
from gpusmo.solver.newton.ulp_refinement import find_ulp_offsets
from gpusmo.solver.subproblem_selection import compute_priorities

_TOLERANCE_FRACTION = 0.8  # of tol minus the rounding error bound: a working set's target
_PRODUCT_ACCURACY = 0.02  # of tol, for K b
_MAX_PROXIMAL_STEPS = 60  # on one working set
_WORKING_SET_GROWTH = 1.3  # from one working set to the next
_SIGMA_RESTART_FRACTION = 0.1  # of the last sigma, for a small correction after an evaluation
_MAX_COEF_GROWTH = 10  # between two evaluations, once the rounding error matters

# The low-rank factor.
_FACTOR_ACCURACY = 0.1  # of tol: what its error may add to a gradient
_TRUNCATED_FACTOR_ACCURACY = 10  # of the KKT gap: the same, for a truncated factor
_TRUNCATED_TOLERANCE_FRACTION = 0.02  # of the KKT gap: the target on a truncated factor
# Its time limit: of the phase's expected cost if one working set holds all samples, and of the
# reserve of a final phase.
_FACTOR_SECONDS_FRACTION = 0.25
_FINAL_FACTOR_SECONDS_FRACTION = 0.1

# A KKT gap within this many times the gradient's rounding error is at the limit of float64. Each
# attempt then has different rounding errors, so several are made.
_PRECISION_LIMIT_RATIO = 30
_MAX_ATTEMPTS_AT_LIMIT = 6
# ULP refinement adjusts the first number of free variables, for the gradients of the second.
_ULP_VARIABLE_COUNT = 32
_ULP_GRADIENT_COUNT = 256
# A final phase's reserve pays for steps with no free variables, and steps with half of them free.
_RESERVED_SMALL_STEPS = 1000
_RESERVED_LARGE_STEPS = 30


class PhaseResult(NamedTuple):
    iterate: Iterate
    status: Status  # RUNNING if SMO should resume
    iteration_count: int


class _Evaluation(NamedTuple):
    """The state of a problem, from K b in float64."""

    iterate: Iterate
    gradient: np.ndarray
    objective: float
    error_bound: float  # the part of the iterate's KKT gap that bounds rounding errors
    resolution: float  # the KKT gap that rounding the free coefficients may cause


class NewtonPhase:
    """Vectors omit the fixed variables (lower == upper), and are sorted by group."""

    def __init__(
        self,
        problems: Problems,
        problem_index: int,
        kernel: Float64Kernel,
        budget: PhaseBudget,
        is_unbounded: Callable[[float, float], bool],
    ) -> None:
        """Take `problems` on the host.

        If `is_unbounded(b . K b, sum |b|)` becomes true, the phase ends with INSEPARABLE.
        """
        self._problems = problems
        self._problem_index = problem_index
        self._kernel = kernel
        self._budget = budget
        self._is_unbounded = is_unbounded
        self._tol = float(problems.tol[problem_index])

        lower, upper = problems.lower[problem_index], problems.upper[problem_index]
        variables = np.flatnonzero(upper > lower)
        variables = variables[np.argsort(problems.group[problem_index, variables], kind="stable")]
        self._variables = variables
        self._samples = problems.samples[problem_index, variables % problems.samples.shape[1]]
        self._sample_count = np.count_nonzero(np.bincount(self._samples))
        self._group = problems.group[problem_index, variables]
        self._linear = problems.linear[problem_index, variables]
        self._box = Box.from_arrays(lower[variables], upper[variables], self._group)
        self._target_range = float(np.ptp(self._linear)) or np.inf
        self._sigma = 0.0  # for the next working set; 0 means that it is chosen afresh

    def solve_problem(
        self, initial_coef: np.ndarray, incumbents: IncumbentTracker, is_stalled: bool
    ) -> Coroutine[PhaseResult]:
        """Run the phase from `initial_coef`.

        It is *final*, so that SMO does not resume, if SMO `is_stalled` or float64 is at its limit.
        """
        kernel, budget = self._kernel, self._budget
        coef = initial_coef[self._variables]
        working_set_size = int(kernel.get_working_set_size(len(self._box.find_free(coef))))
        reserve_seconds = self._estimate_reserve_seconds(working_set_size)
        factor_seconds = budget.expected_seconds  # 0 once a low-rank factor has been attempted
        if working_set_size >= self._sample_count:
            factor_seconds *= _FACTOR_SECONDS_FRACTION
        low_rank_system = None
        is_final = False
        has_changed = True
        can_refine_ulps = False
        min_kkt_gap = np.inf
        attempt_count = 0
        evaluation = reliable_evaluation = yield from self._evaluate_coef(coef)
        while True:
            kkt_gap = evaluation.iterate.kkt_gap
            is_resolvable = evaluation.error_bound < self._tol
            rounding_error = evaluation.error_bound + evaluation.resolution
            is_at_limit = kkt_gap <= _PRECISION_LIMIT_RATIO * rounding_error
            if not is_final and (is_stalled or is_at_limit or not is_resolvable):
                is_final = True
                incumbents.reset_problems(self._problem_index)  # SMO's K b was inaccurate
                factor_seconds = _FINAL_FACTOR_SECONDS_FRACTION * reserve_seconds
                budget.remaining_seconds = max(budget.remaining_seconds, reserve_seconds)
            if not is_resolvable:
                budget.remaining_seconds = min(budget.remaining_seconds, reserve_seconds)
            # If the rounding error exceeds the targets' range, the primal objective is noise too.
            if evaluation.error_bound <= self._target_range:
                reliable_evaluation = evaluation
            incumbents.update_incumbent(self._problem_index, reliable_evaluation.iterate)
            if is_at_limit and kkt_gap > min_kkt_gap / 2:
                attempt_count += 1
            min_kkt_gap = min(min_kkt_gap, kkt_gap)

            status = self._check_convergence(coef, evaluation) or budget.check_limits()
            if status is not None or attempt_count == _MAX_ATTEMPTS_AT_LIMIT or not has_changed:
                if status in (None, Status.RUNNING):
                    status = Status.STALLED if is_final else Status.RUNNING
                if status == Status.STALLED:
                    evaluation = reliable_evaluation
                return PhaseResult(evaluation.iterate, status, budget.iteration_count)

            if low_rank_system is None and factor_seconds:
                low_rank_system, is_truncated = self._create_low_rank_system(
                    kkt_gap, working_set_size, factor_seconds
                )
                factor_seconds = 0.0
                if low_rank_system is not None and is_truncated:
                    evaluation = yield from self._solve_truncated(coef, evaluation, low_rank_system)
                    low_rank_system = None
                    continue
            is_coarse = evaluation.resolution > self._tol / 10
            if can_refine_ulps and is_at_limit and is_resolvable and is_coarse:
                self._refine_ulps(coef, evaluation.gradient)
                can_refine_ulps = False
            else:
                has_changed = yield from self._solve_working_set(
                    coef, evaluation, working_set_size, low_rank_system
                )
                can_refine_ulps = has_changed
                working_set_size = min(
                    int(_WORKING_SET_GROWTH * working_set_size), kernel.max_working_set_size
                )
            if has_changed:
                previous_objective = evaluation.objective
                evaluation = yield from self._evaluate_coef(coef)
                # The factor's error can exceed the remaining decrease; its solutions then cycle.
                if not is_at_limit and evaluation.objective >= previous_objective:
                    low_rank_system = None

    def _estimate_reserve_seconds(self, working_set_size: int) -> float:
        """Return the minimum budget of a final phase."""
        small_seconds = self._kernel.estimate_step_seconds(working_set_size, 0)
        large_seconds = self._kernel.estimate_step_seconds(working_set_size, working_set_size // 2)
        return _RESERVED_SMALL_STEPS * small_seconds + _RESERVED_LARGE_STEPS * large_seconds

    def _evaluate_coef(self, coef: np.ndarray) -> Coroutine[_Evaluation]:
        box, kernel, samples = self._box, self._kernel, self._samples
        weights = np.bincount(samples, coef, kernel.sample_count)
        Kb, Kb_errors = yield from kernel.compute_product(weights, _PRODUCT_ACCURACY * self._tol)
        support_count = int(np.count_nonzero(coef))
        self._budget.remaining_seconds -= kernel.estimate_product_seconds(support_count)
        gradient = self._linear + Kb[samples]
        kkt_gap = box.compute_kkt_gap(coef, gradient, Kb_errors[samples])

        free_indices = box.find_free(coef)
        free_samples = samples[free_indices]
        free_weights = np.bincount(free_samples, np.abs(coef[free_indices]), kernel.sample_count)
        return _Evaluation(
            self._create_iterate(coef, Kb, kkt_gap),
            gradient,
            objective=float(coef @ (gradient + self._linear)) / 2,
            error_bound=kkt_gap - box.compute_kkt_gap(coef, gradient),
            resolution=kernel.estimate_rounding_error(free_weights)[free_samples].max(initial=0.0),
        )

    def _create_iterate(self, coef: np.ndarray, Kb: np.ndarray, kkt_gap: float) -> Iterate:
        """Convert `coef`, and `Kb` by sample of the batch, to the layout of `Problems`."""
        full_coef = self._problems.lower[self._problem_index].copy()
        full_coef[self._variables] = coef
        samples = self._problems.samples[self._problem_index]
        return Iterate(full_coef, np.where(samples < 0, 0.0, Kb[samples]), kkt_gap)

    def _check_convergence(self, coef: np.ndarray, evaluation: _Evaluation) -> Status | None:
        if evaluation.iterate.kkt_gap <= self._tol:
            return Status.SOLVED
        return Status.INSEPARABLE if self._is_diverging(coef, evaluation.gradient) else None

    def _is_diverging(self, coef: np.ndarray, gradient: np.ndarray) -> bool:
        return self._is_unbounded(coef @ (gradient - self._linear), np.abs(coef).sum())

    def _create_low_rank_system(
        self, kkt_gap: float, working_set_size: int, max_seconds: float
    ) -> tuple[NewtonSystem | None, bool]:
        box_norm = float(np.linalg.norm(self._box.upper - self._box.lower))
        accuracy = _FACTOR_ACCURACY * self._tol / box_norm
        # A truncated factor is useful only if one working set cannot hold all samples.
        max_truncation_error = 0.0
        if working_set_size < self._sample_count:
            max_truncation_error = _TRUNCATED_FACTOR_ACCURACY * kkt_gap / box_norm
        return self._kernel.create_low_rank_system(
            self._samples, accuracy, max_truncation_error, max_seconds
        )

    def _solve_truncated(
        self, coef: np.ndarray, evaluation: _Evaluation, system: NewtonSystem
    ) -> Coroutine[_Evaluation]:
        """Solve on a truncated factor, and update `coef` if that lowers the true objective.

        An accurate enough factor saves the first few working sets.
        """
        trial_coef = coef.copy()
        tolerance = _TRUNCATED_TOLERANCE_FRACTION * evaluation.iterate.kkt_gap
        if (yield from self._solve_working_set(trial_coef, evaluation, 0, system, tolerance)):
            trial_evaluation = yield from self._evaluate_coef(trial_coef)
            if trial_evaluation.objective < evaluation.objective:
                coef[:] = trial_coef
                return trial_evaluation
        self._sigma = 0.0
        return evaluation

    def _solve_working_set(
        self,
        coef: np.ndarray,
        evaluation: _Evaluation,
        working_set_size: int,
        full_system: NewtonSystem | None,
        min_tolerance: float = 0.0,
    ) -> Coroutine[bool]:
        """Update `coef` on `working_set_size` samples, or on all if `full_system` is not None.

        Return whether `coef` has changed.
        """
        box, budget = self._box, self._budget
        gradient, error_bound = evaluation.gradient, evaluation.error_bound
        tolerance = _TOLERANCE_FRACTION * max(self._tol - error_bound, error_bound / 4)
        tolerance = max(min_tolerance, tolerance)
        if box.compute_kkt_gap(coef, gradient) <= tolerance:
            return False
        if full_system is None:
            indices = self._select_working_set(coef, gradient, working_set_size)
            budget.remaining_seconds -= self._kernel.estimate_matrix_seconds(working_set_size)
            system = self._kernel.create_system(self._samples[indices])
        else:
            indices = np.arange(len(coef))
            system = full_system
        has_all_variables = len(indices) == len(coef)
        sub_box = Box.from_arrays(box.lower[indices], box.upper[indices], self._group[indices])

        coef_scale = self._compute_coef_scale(coef)
        # The KKT gap overestimates later gradients if a few directions of high curvature cause it.
        violation_scale = min(evaluation.iterate.kkt_gap, self._target_range)
        sigma = self._sigma
        if not sigma:
            sigma = choose_initial_sigma(box, coef, gradient, coef_scale, violation_scale)
        iterate = ProximalIterate(coef[indices], gradient[indices], sigma)
        has_changed = False
        for _ in range(_MAX_PROXIMAL_STEPS):
            next_iterate = yield from find_next_iterate(system, sub_box, iterate, tolerance, budget)
            if next_iterate is None:
                break
            iterate = next_iterate
            coef[indices] = iterate.coef
            has_changed = True
            self._sigma = _SIGMA_RESTART_FRACTION * iterate.sigma if has_all_variables else 0.0
            if has_all_variables and self._is_diverging(coef, iterate.gradient):
                break
            # The rounding error grows with b and can make later iterates worse, so the caller
            # evaluates intermediate ones as candidates for the incumbent.
            growth = self._compute_coef_scale(coef) / coef_scale
            if growth > _MAX_COEF_GROWTH and growth * error_bound > self._tol:
                self._sigma = iterate.sigma
                break
        return has_changed

    def _compute_coef_scale(self, coef: np.ndarray) -> float:
        """Return the largest |b| of any sample, or of any variable if those all cancel."""
        max_coef = np.abs(np.bincount(self._samples, coef)).max() or np.abs(coef).max()
        return float(max_coef) or float(np.ptp(self._linear)) / self._kernel.max_value

    def _select_working_set(
        self, coef: np.ndarray, gradient: np.ndarray, working_set_size: int
    ) -> np.ndarray:
        """Return the variables of the `working_set_size` samples that have priority."""
        if working_set_size >= self._sample_count:
            return np.arange(len(coef))
        box = self._box
        reduced_gradient = box.subtract_thresholds(coef, gradient)
        upper_slack = np.where(coef < box.upper, reduced_gradient, np.inf)
        lower_slack = np.where(coef > box.lower, -reduced_gradient, np.inf)
        max_violators = [
            group.start + slack[group].argmin()
            for group in box.groups
            for slack in (upper_slack, lower_slack)
        ]
        priorities = compute_priorities(
            np.minimum(upper_slack, lower_slack),
            box.find_free(coef),
            working_set_size // 2,
            np.array(max_violators),
            np.random.default_rng(self._budget.iteration_count),
        )
        sample_priorities = np.full(self._kernel.sample_count, np.inf)
        np.minimum.at(sample_priorities, self._samples, priorities)
        order = np.argpartition(sample_priorities, working_set_size - 1)
        is_selected = np.zeros(self._kernel.sample_count, bool)
        is_selected[order[:working_set_size]] = True
        return np.flatnonzero(is_selected[self._samples])

    def _refine_ulps(self, coef: np.ndarray, gradient: np.ndarray) -> None:
        """Adjust the last bits of some free entries of `coef`; see `ulp_refinement`."""
        rng = np.random.default_rng(self._budget.iteration_count)
        free_indices = rng.permutation(self._box.find_free(coef))[:_ULP_GRADIENT_COUNT]
        adjusted_indices = free_indices[:_ULP_VARIABLE_COUNT]
        ulps = np.spacing(np.abs(coef[adjusted_indices]))
        K = self._kernel.compute_host_block(
            self._samples[free_indices], self._samples[adjusted_indices]
        )
        augmented = np.column_stack([K * ulps, gradient[free_indices]])
        free_groups = self._group[free_indices]
        for group in np.unique(free_groups):  # only differences within a group matter
            in_group = free_groups == group
            augmented[in_group] -= augmented[in_group].mean(axis=0)
        accuracy = _TOLERANCE_FRACTION * self._tol
        offsets = find_ulp_offsets(augmented[:, :-1], augmented[:, -1], accuracy)
        coef[adjusted_indices] += ulps * offsets
        coef[:] = self._box.clip_values(coef)
