"""Proximal steps on the dual, each solved by semismooth Newton.

From coefficients b, a proximal step minimises f(x) + |x - b|^2 / (2 sigma) over the feasible set.
Its minimiser is x = clip(u), with u = b - sigma (G(w) - threshold), at the function w = x. That
equation is the gradient of a convex, piecewise quadratic function of w, so Newton steps with an
exact line search solve it. They involve only the variables that clip(u) leaves free, and the others
are exactly on their bounds. A growing sigma makes the proximal steps converge superlinearly.

Niu, Wang, Tang, Wang and Chen, "A sparse semismooth Newton based augmented Lagrangian method for
large-scale support vector machines", arXiv:1910.01312.

u is updated incrementally and never recomputed, since sigma would magnify the rounding error of G.
"""

from typing import NamedTuple

import numpy as np

from gpusmo.solver.newton.box import Box, find_step_length
from gpusmo.solver.newton.budget import PhaseBudget
from gpusmo.solver.newton.lockstep import Coroutine
from gpusmo.solver.newton.systems import NewtonSystem

# These were set on unscaled tables and on RBF at C up to 2^17, and none is critical.
# The initial sigma moves a typical violator by a multiple of the largest coefficient. A small one
# leaves all violators free, and a large one needs more Newton steps. So the multiple is the number
# of violators per free variable, within these limits.
_MIN_INITIAL_MULTIPLE = 1
_MAX_INITIAL_MULTIPLE = 20
_RESIDUAL_TOLERANCE = 0.2  # at which a proximal step ends, relative to the gradient of its penalty
_MAX_NEWTON_STEPS = 150  # for one proximal step
_MAX_STALLED_STEPS = 2  # consecutive Newton steps whose residual is only rounding error
# Sigma grows by the first factor whose limit exceeds the Newton steps of the last proximal step.
_SIGMA_GROWTH_BY_STEP_LIMIT = (12, 6), (40, 2), (np.inf, 1)
# After the k-th consecutive proximal step that does not lower the objective, sigma is multiplied by
# the k-th power of this.
_SIGMA_BACKOFF = 0.1
_MAX_FAILURES = 4


class ProximalIterate(NamedTuple):
    coef: np.ndarray
    gradient: np.ndarray
    sigma: float  # for the next proximal step


def choose_initial_sigma(
    box: Box, coef: np.ndarray, gradient: np.ndarray, coef_scale: float, violation_scale: float
) -> float:
    """Return sigma for coefficients up to `coef_scale` and violations near `violation_scale`."""
    reduced_gradient = box.subtract_thresholds(coef, gradient)
    is_violator = np.where(reduced_gradient < 0, coef < box.upper, coef > box.lower)
    violators_per_free = np.count_nonzero(is_violator) / max(1, len(box.find_free(coef)))
    multiple = np.clip(violators_per_free, _MIN_INITIAL_MULTIPLE, _MAX_INITIAL_MULTIPLE)
    return float(multiple * coef_scale / violation_scale)


def find_next_iterate(
    system: NewtonSystem, box: Box, start: ProximalIterate, tolerance: float, budget: PhaseBudget
) -> Coroutine[ProximalIterate | None]:
    """Return a feasible iterate with a lower objective than `start`.

    Return None if the KKT gap is within `tolerance` already, or if no such iterate is found.
    """
    coef, gradient, sigma = start
    if box.compute_kkt_gap(coef, gradient) <= tolerance:
        return None
    gradient = box.subtract_thresholds(coef, gradient)
    for failure_count in range(1, _MAX_FAILURES + 1):
        previous_count = budget.iteration_count
        centre = ProximalIterate(coef, gradient, sigma)
        iterate = yield from _take_proximal_step(system, box, centre, tolerance, budget)
        # This product is twice the change of the quadratic objective.
        if iterate is not None and (iterate.coef - coef) @ (iterate.gradient + gradient) < 0:
            step_count = budget.iteration_count - previous_count
            return iterate._replace(sigma=_get_sigma_growth(step_count) * sigma)
        if budget.check_limits() is not None:
            break
        sigma = _SIGMA_BACKOFF**failure_count * float(system.get_step_sizes(sigma).max())
    return None


def _get_sigma_growth(step_count: int) -> int:
    return next(growth for limit, growth in _SIGMA_GROWTH_BY_STEP_LIMIT if step_count < limit)


def _take_proximal_step(
    system: NewtonSystem, box: Box, centre: ProximalIterate, tolerance: float, budget: PhaseBudget
) -> Coroutine[ProximalIterate | None]:
    """Return None if `budget` runs out or the steps break down, as on an indefinite kernel."""
    sigma = system.get_step_sizes(centre.sigma)
    coef = centre.coef
    unclipped = centre.coef.copy()  # u
    membership = np.zeros((len(coef), len(box.groups)))
    for group_index, group in enumerate(box.groups):
        membership[group, group_index] = 1.0
    system.reset_mismatch()
    free_indices = box.find_free(coef)
    residual = np.inf
    stalled_count = 0
    for step_index in range(_MAX_NEWTON_STEPS):
        budget.remaining_seconds -= system.estimate_step_seconds(len(free_indices))
        if budget.check_limits() is not None:
            return None
        budget.iteration_count += 1

        # The first step assumes that the free variables stay free, and has no line search.
        is_first = step_index == 0
        gradient_offset = centre.gradient if is_first else None
        direction = yield from system.compute_direction(
            free_indices, membership, sigma, gradient_offset
        )
        shift = -sigma * direction.values
        if not np.isfinite(shift).all():
            return None
        step_length = 1.0
        if not is_first:
            if not direction.decrement > 0:
                break
            step_length = find_step_length(
                unclipped, shift, box.lower, box.upper, -direction.values,
                direction.decrement, max(direction.curvature, 0.0),
            )  # fmt: skip
        unclipped += step_length * shift
        previous_coef = coef
        coef = box.project_point(unclipped, sigma, centre.coef)
        yield from system.apply_step(step_length, coef - previous_coef)

        previous_free_indices, previous_residual = free_indices, residual
        free_indices = box.find_free(coef)
        residual = max(np.ptp(system.residual[group]) for group in box.groups) / 2
        # A step that leaves the free set unchanged is exact, so its residual is rounding error.
        if residual > previous_residual / 2 and np.array_equal(free_indices, previous_free_indices):
            stalled_count += 1
        else:
            stalled_count = 0
        if stalled_count == _MAX_STALLED_STEPS:
            break
        max_penalty_gradient = np.abs((coef - centre.coef) / sigma).max()
        if residual <= _RESIDUAL_TOLERANCE * max(max_penalty_gradient, tolerance):
            break
    # After a long step, the projection's shift can be lost to rounding.
    if not box.preserves_sums(coef, centre.coef):
        return None
    return ProximalIterate(coef, system.residual + (centre.coef - unclipped) / sigma, centre.sigma)
