"""The stopping criteria: the tolerance, the user's limits, stalls and inseparable classes."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpusmo.backend import ceil_div
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.qp.problem import Problems, Status
from gpusmo.solver.operations import KktStats

# A problem has stalled after this many consecutive outer iterations that neither lower the
# objective nor halve the KKT gap,
_MAX_OUTER_ITERATIONS_WITHOUT_PROGRESS = 8
# or after this many pair steps, plus `_EXTRA_ITERATIONS_PER_VARIABLE` for each variable, that do
# not halve the KKT gap.
_MAX_ITERATIONS_WITHOUT_HALVING = 8_000_000
_EXTRA_ITERATIONS_PER_VARIABLE = 500
_MIN_RELATIVE_MARGIN = 1e-5  # as a fraction of the data's radius in feature space
_RADIUS_SAMPLE_COUNT = 64


@dataclass(frozen=True)
class Limits:
    """The user's limits on a fit."""

    max_iter: int = -1  # pair steps for each problem
    deadline: float = np.inf  # on `time.monotonic`


class IterationLimits(NamedTuple):
    """How far each running problem may go before its next convergence check."""

    min_kkt_gap: np.ndarray
    max_iteration_count: np.ndarray  # including all earlier iterations


class StoppingRule:
    """Tracks each problem's progress. `ids` arguments are problem indices in the batch."""

    def __init__(self, problems: Problems, batch: BatchSamples, limits: Limits) -> None:
        backend = batch.evaluator.backend
        self._limits = limits
        self._is_hard_margin = np.isinf(backend.to_host(backend.xp.max(problems.upper, axis=1)))
        self._has_hard_margin = bool(self._is_hard_margin.any())
        self._radius = _estimate_radius(batch) if self._has_hard_margin else 0.0
        self._max_iterations_without_halving = (
            _MAX_ITERATIONS_WITHOUT_HALVING
            + _EXTRA_ITERATIONS_PER_VARIABLE * problems.linear.shape[1]
        )
        self._best_objective = np.full(len(problems), np.inf)
        self._best_kkt_gap = np.full(len(problems), np.inf)  # when it last halved
        self._last_halving_iteration = np.zeros(len(problems))
        self._no_progress_count = np.zeros(len(problems))  # of consecutive outer iterations

    @property
    def may_stop_early(self) -> bool:
        return self._limits.max_iter >= 0 or self._limits.deadline < np.inf

    def reset_progress(self, ids: np.ndarray) -> None:
        """Discard the history of `ids`, which is not comparable once K b has been recomputed."""
        self._best_objective[ids] = np.inf
        self._best_kkt_gap[ids] = np.inf
        self._no_progress_count[ids] = 0

    def compute_status(self, ids: np.ndarray, stats: KktStats, tol: np.ndarray) -> np.ndarray:
        """Return the `Status` of each problem in `ids` from `stats`, ignoring rounding error."""
        if np.count_nonzero(np.isfinite(stats.objective)) < len(ids):
            raise ValueError("The solution overflows. Scale the features, or lower C.")
        is_stalled = self._update_progress(ids, stats)

        # Later assignments take precedence.
        status = np.where(is_stalled, Status.STALLED.value, Status.RUNNING.value)
        if self._limits.max_iter >= 0:
            status[stats.iteration_count >= self._limits.max_iter] = Status.MAX_ITER
        if time.monotonic() > self._limits.deadline:
            # Every problem gets one outer iteration, which makes a usable model.
            status[stats.iteration_count > 0] = Status.MAX_TIME
        if self._has_hard_margin:
            is_inseparable = self.is_inseparable(ids, stats.squared_norm, stats.coef_l1_norm)
            status[is_inseparable] = Status.INSEPARABLE
        status[stats.kkt_gap <= tol] = Status.SOLVED.value
        return status

    def is_inseparable(
        self,
        ids: np.ndarray | int,
        squared_norm: np.ndarray | float,
        coef_l1_norm: np.ndarray | float,
    ) -> Any:
        """Return whether each of `ids`, or one index, is a hard-margin problem with no margin.

        sqrt(b . K b) / sum |b| is an upper bound on the margin of any solution.
        """
        is_negligible = squared_norm <= (_MIN_RELATIVE_MARGIN * self._radius * coef_l1_norm) ** 2
        return self._is_hard_margin[ids] & is_negligible & (coef_l1_norm > 0)

    def _update_progress(self, ids: np.ndarray, stats: KktStats) -> np.ndarray:
        """Record `stats`, and return which of `ids` have stalled."""
        has_halved = stats.kkt_gap < self._best_kkt_gap[ids] / 2
        best_objective = self._best_objective[ids]
        has_progressed = has_halved | (stats.objective < best_objective)
        no_progress_count = np.where(has_progressed, 0, self._no_progress_count[ids] + 1)
        self._no_progress_count[ids] = no_progress_count
        self._best_objective[ids] = np.minimum(stats.objective, best_objective)
        if len(halved_ids := ids[has_halved]):
            self._best_kkt_gap[halved_ids] = stats.kkt_gap[has_halved]
            self._last_halving_iteration[halved_ids] = stats.iteration_count[has_halved]

        since_halving = stats.iteration_count - self._last_halving_iteration[ids]
        is_slow = since_halving > self._max_iterations_without_halving
        return is_slow | (no_progress_count >= _MAX_OUTER_ITERATIONS_WITHOUT_PROGRESS)


def _estimate_radius(batch: BatchSamples) -> float:
    """Return half the diameter, in feature space, of evenly spaced samples of `batch`."""
    backend = batch.evaluator.backend
    samples = np.arange(0, len(batch), ceil_div(len(batch), _RADIUS_SAMPLE_COUNT))
    subset = batch.select_samples(samples)
    matrix = subset.evaluator.create_uncached_matrix(subset, backend.xp.float64, 0)
    values = backend.to_host(matrix.compute_rows(np.arange(len(samples)))).astype(np.float64)
    squared_distances = values.diagonal() + values.diagonal()[:, None] - 2 * values
    return float(np.sqrt(squared_distances.max()) / 2)
