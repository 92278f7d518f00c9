"""What the textbooks omit: limits, progress reports, and the detection of non-convergence.

With C=inf, |w| / sum(a) bounds the margin, where |w|^2 = sum_ij a_i a_j y_i y_j K_ij.
"""

import time
from collections.abc import Callable, Iterator
from itertools import chain
from math import inf, isfinite

import numpy as np

from gpusmo.backend import Backend
from gpusmo.qp.problem import Status
from gpusmo.solver import Workspace
from gpusmo.textbook.dual import DualProblem, UnboundedError

# Convergence checks for each e-fold increase in attempts, which keeps a long fit's history short.
_CHECKS_PER_E_FOLD = 64


def get_max_attempts_without_progress(multiplier_count: int) -> int:
    """Return the number of attempts within which the KKT gap must halve, or the fit has stalled."""
    return 100_000 + 500 * multiplier_count


def run_until_stopped(
    attempts: Iterator[None],
    dual: DualProblem,
    backend: Backend,
    workspace: Workspace,
    is_inseparable: Callable[[float, float], bool],
    problem_index: int,
) -> Status:
    """Advance the algorithm `attempts` until it ends or a stopping criterion holds.

    Return the status that applies if the KKT gap then exceeds tol. `is_inseparable` takes |w|^2 and
    sum(a). `problem_index` is the index of `dual` in its batch.
    """
    limits = workspace.limits
    max_attempts_without_progress = get_max_attempts_without_progress(len(dual))
    is_hard_margin = np.isinf(dual.C).any()
    reference_kkt_gap = inf
    last_progress_attempt = 0
    next_check_attempt = 0
    try:
        for attempt, _ in enumerate(chain([None], attempts)):
            backend.raise_if_cancelled()
            if 0 <= limits.max_iter <= dual.iteration_count:
                return Status.MAX_ITER
            # A usable model needs one step.
            if dual.iteration_count and time.monotonic() > limits.deadline:
                return Status.MAX_TIME
            if attempt < next_check_attempt:
                continue
            next_check_attempt = attempt + 4 + attempt // _CHECKS_PER_E_FOLD
            if not isfinite(dual.errors.sum()):
                raise ValueError("The solution overflows. Scale the features, or lower C.")
            kkt_gap = dual.compute_kkt_gap()
            if kkt_gap < reference_kkt_gap / 2:
                reference_kkt_gap = kkt_gap
                last_progress_attempt = attempt
            is_stalled = attempt - last_progress_attempt > max_attempts_without_progress
            if kkt_gap <= dual.tol or is_stalled:
                break
            report_progress(
                workspace, problem_index, dual.iteration_count, kkt_gap, is_finished=False
            )
            if is_hard_margin and dual.iteration_count:
                _check_hard_margin(dual, is_inseparable)
    except UnboundedError:
        return Status.INSEPARABLE
    return Status.STALLED


def report_progress(
    workspace: Workspace,
    problem_index: int,
    iteration_count: int,
    kkt_gap: float,
    is_finished: bool,
) -> None:
    workspace.report_progress(int(is_finished), kkt_gap)
    if workspace.trace:
        workspace.trace(np.array([problem_index]), np.array([iteration_count]), np.array([kkt_gap]))


def _check_hard_margin(dual: DualProblem, is_inseparable: Callable[[float, float], bool]) -> None:
    """Raise `UnboundedError` if the classes overlap. Otherwise rescale `dual` if that helps."""
    coef_l1_norm = dual.alpha.sum()
    squared_norm = (dual.y * dual.alpha) @ (dual.errors + dual.y - dual.threshold)
    if is_inseparable(squared_norm, coef_l1_norm):
        raise UnboundedError
    # Where classes overlap, pair steps increase the multipliers linearly, and the test above would
    # take millions of them. Scaling by the optimal factor, sum(a) / |w|^2, makes that geometric.
    if coef_l1_norm > 2 * squared_norm:
        dual.scale_function(coef_l1_norm / squared_norm)
