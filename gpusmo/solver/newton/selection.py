"""Selects the problems of a batch that Newton's method is expected to finish sooner than SMO.

On a CPU the SMO times of the problems add up. A GPU runs them in parallel and takes as long as the
slowest, so moving one problem to Newton's method saves nothing while a similar one remains.
"""

import numpy as np

from gpusmo.backend.cost_model import PhaseCost

# The estimates of similar problems differ by about this factor. Without it the slowest one would
# start a phase alone, and the others one check later, each with its own launches.
_ESTIMATE_UNCERTAINTY = 2


def select_problems(
    smo_seconds: np.ndarray,
    smo_concurrency: float,
    phase_cost: PhaseCost,
    is_allowed: np.ndarray,
    max_concurrent_phases: int,
) -> np.ndarray:
    """Return the indices of the problems whose phases minimise the batch's expected time.

    `smo_seconds` is the time that each problem's remaining SMO iterations would take alone, and the
    device runs `smo_concurrency` problems at once. Of the problems for which a phase `is_allowed`,
    those with the largest `smo_seconds` are selected first.
    """
    candidates = np.flatnonzero(is_allowed & (smo_seconds > phase_cost.per_problem_seconds))
    if not len(candidates):
        return candidates
    candidates = candidates[np.argsort(-smo_seconds[candidates], kind="stable")]
    per_problem_seconds, shared_seconds = np.broadcast_arrays(*phase_cost)
    other_seconds = np.delete(smo_seconds, candidates)

    # Entry k of these arrays is for starting the first k candidates' phases.
    candidate_seconds = np.append(smo_seconds[candidates], 0.0)
    max_seconds = np.maximum(candidate_seconds, other_seconds.max(initial=0.0))
    max_seconds = np.minimum(_ESTIMATE_UNCERTAINTY * max_seconds, max_seconds[0])
    total_seconds = np.cumsum(candidate_seconds[::-1])[::-1] + other_seconds.sum()
    batch_seconds = np.maximum(max_seconds, total_seconds / smo_concurrency)

    # The first phase of each group in lock step pays the shared cost.
    is_first_in_group = np.arange(len(candidates)) % max_concurrent_phases == 0
    group_seconds = np.where(is_first_in_group, shared_seconds[candidates], 0.0)
    batch_seconds[1:] += np.cumsum(per_problem_seconds[candidates] + group_seconds)
    return candidates[: batch_seconds.argmin()]
