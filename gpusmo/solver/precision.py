"""Verifying that the KKT gap is within `tol` for the true kernel, and not only the rounded one.

The solver's K b is a sum of updates from rounded kernel values. `gpusmo.kernels.rounding` gives
each sample a statistical bound e on that error. A problem is solved only when, in every group,

    max (G + e) over I_low  -  min (G - e) over I_up  <=  tol.

Where that fails, these remedies are tried in order:

1. If the bounds are small, the solver lowers its tolerance by a *safety margin* that covers them.
2. Otherwise K b is recomputed in float64 for the samples whose bound could matter. From then on,
   those samples carry only the error of later updates.
3. If that does not suffice, the batch continues with float64 kernel values.
"""

from typing import NamedTuple

import numpy as np

from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.matrix import DType
from gpusmo.kernels import rounding
from gpusmo.qp.problem import Status
from gpusmo.solver.operations import KktStats
from gpusmo.solver.state import HostState, SolverState

# The next five are in units of tol.
_MAX_SAFETY_MARGIN = 0.55  # subproblems aim for 0.4 tol in any case
# Where most support vectors are free, as for text, more iterations cost far less than recomputing.
_MAX_EXTENDED_SAFETY_MARGIN = 0.9
_RECOMPUTATION_ACCURACY = 0.02
_MAX_RECOMPUTED_SLACK = 4  # a sample this close to violating is recomputed, since it may move
# With a median bound above this, errors are about ten tol, and float32 may never converge.
_MAX_FLOAT32_ERROR = 100

_SAFETY_FACTOR = 1.05  # of a safety margin, over the error that it covers
# Beyond so many recomputed samples for each support vector, the extended safety margin applies.
_MAX_RECOMPUTED_PER_SUPPORT = 0.4
_MAX_RECOMPUTATIONS = 3  # of one problem, in each precision


class Verification(NamedTuple):
    """The state of some problems once rounding error is taken into account."""

    status: np.ndarray
    kkt_gap: np.ndarray  # including the error bound
    Kb: np.ndarray
    is_recomputed: np.ndarray  # if so, `Kb` differs from the solver's and the problem continues


class _Checkpoint(NamedTuple):
    """One problem when part of its K b was last recomputed. The arrays are by sample."""

    coef: np.ndarray
    Kb: np.ndarray
    squared_update_sum: np.ndarray
    error_bounds: np.ndarray
    recomputation_count: int


class PrecisionGuard:
    """Bounds each problem's rounding error. `ids` arguments are problem indices in the batch."""

    def __init__(
        self, state: SolverState, batch: BatchSamples, scratch_bytes: int, dtype: DType
    ) -> None:
        self._state = state
        self._evaluator = batch.evaluator
        self._samples = batch.samples
        self._tol = state.problems.tol
        self._scratch_bytes = scratch_bytes
        # The worst-case error from which each problem is verified even while it is running.
        self._next_check_error = _MAX_FLOAT32_ERROR * self._tol
        self.reset_precision(dtype)

    def reset_precision(self, dtype: DType) -> None:
        """Start again with kernel values in `dtype`. Precomputed ones count as exact."""
        backend = self._evaluator.backend
        self._dtype = backend.xp.float64 if self._evaluator.kernel.is_precomputed else dtype
        self._is_float32 = self._dtype == backend.xp.float32
        self._unit_roundoff = rounding.get_unit_roundoff(backend.get_itemsize(self._dtype))
        error_terms = self._evaluator.get_error_terms(self._dtype)[self._samples]
        # The last entry is the maximum, and also serves the padding sample -1.
        self._error_terms = np.concatenate([error_terms, error_terms.max(keepdims=True)])
        self._checkpoints: dict[int, _Checkpoint] = {}
        self._safety_margin = np.zeros(len(self._tol))
        self._max_coef_l1_norm = np.zeros(len(self._tol))

    def get_tolerance(self, ids: np.ndarray) -> np.ndarray:
        """Return the computed KKT gap at which each of `ids` should stop."""
        return self._tol[ids] - self._safety_margin[ids]

    def track_error_growth(self, ids: np.ndarray, stats: KktStats) -> np.ndarray:
        """Record `stats`, and return which of `ids` need verification even if they are running.

        Float32 may never converge. So a problem is verified when its worst-case rounding error
        first exceeds 100 tol, and again whenever that has grown tenfold.
        """
        self._max_coef_l1_norm[ids] = np.maximum(self._max_coef_l1_norm[ids], stats.coef_l1_norm)
        return self._has_error_grown(ids)

    def compute_gap_bounds(self, rows: np.ndarray, stats: KktStats) -> np.ndarray:
        """Return bounds on the true KKT gaps of the state's `rows`, whose statistics are `stats`.

        Every sample gets the error bound of the one with the largest error term. That needs only
        the coefficients that have changed, whereas `verify_convergence` needs all variables.
        """
        state = self._state
        ids = state.ids[rows]
        gap_bounds = stats.kkt_gap + self._compute_worst_case_error(ids)
        has_checkpoint = np.isin(ids, list(self._checkpoints)) if self._checkpoints else False
        (undecided,) = (~((gap_bounds <= self._tol[ids]) | has_checkpoint)).nonzero()
        if not len(undecided):
            return gap_bounds

        samples, coef, squared_update_sum = (
            state.select_rows(array, rows[undecided])
            for array in (state.samples, state.coef, state.squared_update_sum)
        )
        coef = state.problems.sum_by_sample(coef)
        squared_update_sum = state.problems.sum_by_sample(squared_update_sum)
        entry_rows, entries = state.backend.read_entries(
            (squared_update_sum > 0) | (coef != 0), [samples, coef, squared_update_sum]
        )
        if len(entry_rows):
            bound = self._create_error_bound(entry_rows, entries, stats.squared_norm[undecided])
            errors = 2 * bound.evaluate_rows(self._error_terms[-1:], self._unit_roundoff)[:, 0]
            gap_bounds[undecided] = np.fmin(
                gap_bounds[undecided], stats.kkt_gap[undecided] + errors
            )
        return gap_bounds

    def lower_tolerance(self, ids: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Lower the tolerance of `ids` by their `errors`, where those are small. Returns where."""
        safety_margin = _SAFETY_FACTOR * errors
        is_small = safety_margin <= _MAX_SAFETY_MARGIN * self._tol[ids]
        self._safety_margin[ids[is_small]] = safety_margin[is_small]
        return is_small

    def verify_convergence(
        self, host: HostState, stats: KktStats, status: np.ndarray
    ) -> Verification | None:
        """Correct the stopping rule's `status` for rounding error. None means: use float64."""
        # A stall, or an apparent lack of any margin, may be due to rounding error.
        if self._is_float32 and (status >= Status.STALLED).any():
            return None
        ids = host.ids
        tol = self._tol[ids]
        has_grown = self._has_error_grown(ids)
        worst_case_error = self._compute_worst_case_error(ids)
        self._next_check_error[ids[has_grown]] = 10 * worst_case_error[has_grown]
        gap_bounds = stats.kkt_gap + worst_case_error
        result = Verification(status.copy(), gap_bounds, host.Kb.copy(), np.zeros(len(ids), bool))
        rows = np.flatnonzero(has_grown | ((status != Status.RUNNING) & ~(gap_bounds <= tol)))
        if not len(rows):
            return result

        # The worst case is too coarse for `rows`, so each of their samples gets its own bound.
        problems, problem_rows = self._state.read_problems(ids[rows])
        samples = problems.samples[problem_rows]
        error_bounds = self._compute_error_bounds(host.select_rows(rows), samples)
        tight_gaps = problems.compute_kkt_gap(
            problem_rows, host.coef[rows], host.Kb[rows], error_bounds
        )
        gap_bounds[rows] = np.minimum(gap_bounds[rows], tight_gaps)
        is_unverified = (status == Status.SOLVED) & ~(gap_bounds <= tol)

        for index in np.flatnonzero((has_grown | is_unverified)[rows]):
            row = rows[index]
            errors = error_bounds[index]
            row_state = host.select_rows(rows[index : index + 1])
            slack = problems.compute_kkt_slack(
                problem_rows[[index]], row_state.coef, row_state.Kb, stats.thresholds[[row]]
            )[0].min(axis=0)
            can_change = np.isfinite(slack)
            median_error = np.median(errors[can_change]) if can_change.any() else 0
            if self._is_float32 and not median_error <= _MAX_FLOAT32_ERROR * tol[row]:
                return None
            if not is_unverified[row]:
                continue

            # The conditions are negated so that NaN counts as close to violating.
            margin = 2 * errors[~(slack - errors >= tol[row] / 2)].max(initial=0)
            margin = _SAFETY_FACTOR * max(margin, tight_gaps[index] - stats.kkt_gap[row])
            needs_float64 = ~(slack >= errors + _MAX_RECOMPUTED_SLACK * tol[row] + 2 * median_error)
            max_count = _MAX_RECOMPUTED_PER_SUPPORT * stats.support_count[row]
            is_extended = np.count_nonzero(needs_float64) > max_count
            max_margin = _MAX_EXTENDED_SAFETY_MARGIN if is_extended else _MAX_SAFETY_MARGIN
            recomputation_count = self._get_recomputation_count(ids[row])
            if margin <= max_margin * tol[row]:  # remedy 1
                self._safety_margin[ids[row]] = margin
                result.status[row] = Status.RUNNING
            elif recomputation_count < _MAX_RECOMPUTATIONS:  # remedy 2
                if is_extended and not recomputation_count:  # often a few outliers suffice
                    needs_float64 &= ~(errors <= 0.4 * _MAX_EXTENDED_SAFETY_MARGIN * tol[row])
                result.Kb[row] = self._recompute_gradient(
                    row_state, samples[index], errors, needs_float64
                )
                result.status[row] = Status.RUNNING
                result.is_recomputed[row] = True
            elif self._is_float32:  # remedy 3
                return None
            else:
                result.status[row] = Status.STALLED
        return result

    def _compute_worst_case_error(self, ids: np.ndarray) -> np.ndarray:
        """Return a cheap bound on what rounding may add to the KKT gap of each of `ids`."""
        return 2 * rounding.compute_worst_case_error(
            self._error_terms[-1],
            self._max_coef_l1_norm[ids],
            len(self._samples),
            self._unit_roundoff,
        )

    def _has_error_grown(self, ids: np.ndarray) -> np.ndarray:
        if not self._is_float32:
            return np.zeros(len(ids), bool)
        return self._compute_worst_case_error(ids) > self._next_check_error[ids]

    def _get_recomputation_count(self, problem_index: int) -> int:
        checkpoint = self._checkpoints.get(problem_index)
        return checkpoint.recomputation_count if checkpoint else 0

    def _compute_error_bounds(self, host: HostState, samples: np.ndarray) -> np.ndarray:
        """Return each sample's bound at its checkpoint, plus that of the updates since."""
        sum_by_sample = self._state.problems.sum_by_sample
        delta_coef = sum_by_sample(host.coef).copy()
        squared_update_sum = sum_by_sample(host.squared_update_sum).copy()
        delta_Kb = host.Kb.copy()
        checkpoint_bounds = np.zeros_like(host.Kb)
        for row, problem_index in enumerate(host.ids):
            if checkpoint := self._checkpoints.get(problem_index):
                delta_coef[row] -= checkpoint.coef
                delta_Kb[row] -= checkpoint.Kb
                squared_update_sum[row] -= checkpoint.squared_update_sum
                checkpoint_bounds[row] = checkpoint.error_bounds
        is_updated = (squared_update_sum > 0) | (delta_coef != 0)
        if not is_updated.any():
            return checkpoint_bounds
        entries = [samples[is_updated], delta_coef[is_updated], squared_update_sum[is_updated]]
        squared_norms = np.vecdot(delta_coef, delta_Kb)
        bound = self._create_error_bound(is_updated.nonzero()[0], entries, squared_norms)
        update_bounds = bound.evaluate_rows(self._error_terms[samples], self._unit_roundoff)
        return checkpoint_bounds + update_bounds

    def _create_error_bound(
        self, entry_rows: np.ndarray, entries: list[np.ndarray], squared_norms: np.ndarray
    ) -> rounding.RoundingErrorBound:
        """Return the error bound of some updates, which have one of `squared_norms` per problem.

        For each updated sample, `entry_rows` has its problem's row, and `entries` has the sample,
        its net change and its sum of squared updates.
        """
        samples, delta_coef, squared_update_sum = entries
        # A recomputed kernel row may round differently, so opposite updates do not cancel.
        magnitudes = np.maximum(np.abs(delta_coef), np.sqrt(squared_update_sum))
        is_used = np.zeros(len(self._samples), bool)
        is_used[samples] = True
        vector_indices = (np.cumsum(is_used) - 1)[samples]
        coef = rounding.SparseCoefficients(
            entry_rows, vector_indices, np.copysign(magnitudes, delta_coef), len(squared_norms)
        )
        profile = self._evaluator.describe_samples(self._samples[is_used], self._dtype)
        norms = np.sqrt(np.abs(squared_norms))
        kernel = self._evaluator.kernel
        return rounding.RoundingErrorBound.from_coefficients(kernel, coef, profile, norms)

    def _recompute_gradient(
        self,
        row_state: HostState,
        samples: np.ndarray,
        error_bounds: np.ndarray,
        needs_float64: np.ndarray,
    ) -> np.ndarray:
        """Return one problem's K b, recomputed where `needs_float64`, and store a checkpoint."""
        (problem_index,) = row_state.ids
        (coef,) = self._state.problems.sum_by_sample(row_state.coef)
        (squared_update_sum,) = self._state.problems.sum_by_sample(row_state.squared_update_sum)
        Kb = row_state.Kb[0].copy()
        error_bounds = error_bounds.copy()
        samples = self._samples[samples]
        Kb[needs_float64], error_bounds[needs_float64] = self._evaluator.compute_exact_product(
            samples[coef != 0],
            coef[coef != 0],
            samples[needs_float64],
            _RECOMPUTATION_ACCURACY * self._tol[problem_index],
            self._scratch_bytes,
            abs(coef @ Kb) ** 0.5,
        )
        recomputation_count = self._get_recomputation_count(problem_index) + 1
        self._checkpoints[problem_index] = _Checkpoint(
            coef, Kb, squared_update_sum, error_bounds, recomputation_count
        )
        self._safety_margin[problem_index] = 0
        return Kb
