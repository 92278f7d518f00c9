"""A statistical bound on the rounding error of f_i = sum_j b_j K_ij, for every row i.

The bound is not a proof. It models rounding errors as independent random variables, and allows 8
times an estimate of their standard deviation. The largest ratio observed was 5, on near-duplicate
rows at C=1e4; `tests/kernels/test_rounding.py` has the adversarial inputs. Whatever relies on it,
such as `kkt_gap_`, holds with high probability and not with certainty.

Let u be the unit roundoff of the kernel values. Each row has an *error term* p
(`Kernel.compute_error_terms`) such that the error of K_ij is at most about u (p_i + p_j); for RBF
it is also proportional to K_ij. The sums are in float64. The error of f_i then has two parts:

- Errors that are independent from one j to the next. Their variances add, to a standard deviation
  below u sqrt(sum_j b_j^2 (p_i + p_j)^2). Rows that round alike are correlated, so their
  coefficients are added before they are squared.
- The rounding of row i itself, which is the same for all j. It changes f as a displacement of the
  row would, so it is proportional to the norm |w| = sqrt(b . K b) of the function.

A row's bound is a multiple of both. Where it could change a result, the row is computed in float64.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpusmo.backend import Backend
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.operand import Operand
from gpusmo.kernels.product_strategy import ProductStrategy

_STANDARD_DEVIATIONS = 8.0  # of the independent errors
_CORRELATED_ROUNDINGS = 4.0  # roundings of one kernel value that can all have the same sign
# Points closer than the square root of float32's resolution have the same kernel values.
_POSITION_BUCKET_WIDTH = 4e-3
_NORM_BUCKET_WIDTH = 2.0**-20  # a few units in the last place of a norm
# For a function with no coefficients, since callers divide by its fraction of the envelope.
_MIN_ENVELOPE_FRACTION = 1e-30
# By itemsize. Beyond this squared norm or its inverse, products overflow or underflow.
_NORM_LIMITS = {4: 1e30, 8: 1e290}
_PROJECTION_COUNT = 2  # random projections that, with the norm, give a position bucket
# These combine several integer keys into one.
_HASH_MULTIPLIERS = np.random.default_rng(0).integers(1 << 62, size=2 + _PROJECTION_COUNT)


def get_unit_roundoff(itemsize: int) -> float:
    return 2.0**-24 if itemsize == 4 else 2.0**-53


class RoundingProfile(NamedTuple):
    """The inputs of `RoundingErrorBound` that depend on the data, by support vector.

    Equal and nearly equal vectors have the same *position bucket*, the hash of a grid cell in some
    projections. Vectors at the same distance from the centre have the same *norm bucket*, as many
    do in indicator data.
    """

    error_terms: np.ndarray  # p
    position_buckets: np.ndarray
    norm_buckets: np.ndarray


def compute_error_terms(
    backend: Backend, strategy: ProductStrategy, operand: Operand, norms: np.ndarray, itemsize: int
) -> np.ndarray:
    """Return p for rows with the squared `norms`, and kernel values of `itemsize` bytes."""
    exp_error = backend.exp_error if itemsize == 4 else 1.0
    norm_limit = _NORM_LIMITS[itemsize]
    z_errors = strategy.compute_z_errors(operand, norms)
    z_errors = np.where(norms < norm_limit, z_errors + 1 / norm_limit, np.inf)
    return strategy.kernel.compute_error_terms(z_errors, norms, exp_error)


def compute_buckets(
    backend: Backend, strategy: ProductStrategy, operand: Operand, norms: np.ndarray
) -> np.ndarray:
    """Return the position buckets and the norm buckets, stacked, of rows with squared `norms`."""
    directions = _get_random_directions(operand.values.shape[1], strategy.feature_count)
    projections = strategy.project_rows(backend, operand.values, directions)
    log_norms = np.log1p(norms)
    positions = np.column_stack([log_norms, projections / np.sqrt(1 + norms)[:, None]])
    grid_positions = np.round(positions / _POSITION_BUCKET_WIDTH).astype(np.int64)
    norm_buckets = np.round(log_norms / _NORM_BUCKET_WIDTH).astype(np.int64)
    return np.stack([grid_positions @ _HASH_MULTIPLIERS[1:], norm_buckets])


def compute_rounding_profile(
    backend: Backend, strategy: ProductStrategy, operand: Operand, norms: np.ndarray, itemsize: int
) -> RoundingProfile:
    error_terms = compute_error_terms(backend, strategy, operand, norms, itemsize)
    return RoundingProfile(error_terms, *compute_buckets(backend, strategy, operand, norms))


@lru_cache(maxsize=1)
def _get_random_directions(column_count: int, feature_count: int) -> np.ndarray:
    """Return fixed random directions within the first `feature_count` columns."""
    directions = np.zeros((column_count, _PROJECTION_COUNT), np.float32)
    np.random.default_rng(0).standard_normal(dtype=np.float32, out=directions[:feature_count])
    return directions


class SparseCoefficients(NamedTuple):
    """The nonzero coefficients of several decision functions, in coordinate format."""

    function_indices: np.ndarray
    vector_indices: np.ndarray
    values: np.ndarray
    function_count: int

    def sum_by_function(self, terms: np.ndarray) -> np.ndarray:
        """Sum `terms`, which has an entry for each coefficient, over each function."""
        return np.bincount(self.function_indices, terms, self.function_count)


@dataclass(frozen=True)
class RoundingErrorBound:
    """The statistical bound of this module. Arrays have an entry for each decision function."""

    kernel: Kernel
    coef_l2_norm: np.ndarray  # sqrt(sum_j b_j^2)
    weighted_l2_norm: np.ndarray  # sqrt(sum_j (b_j p_j)^2)
    coef_l1_norm: np.ndarray  # sum_j |b_j|
    weighted_l1_norm: np.ndarray  # sum_j |b_j| p_j
    function_norm: np.ndarray  # |w|; NaN if unknown
    summation_error: float  # of the float64 sums, as a fraction of sum_j |b_j K_ij|

    @classmethod
    def from_coefficients(
        cls,
        kernel: Kernel,
        coef: SparseCoefficients,
        profile: RoundingProfile,
        function_norm: np.ndarray,
    ) -> "RoundingErrorBound":
        error_terms = profile.error_terms[coef.vector_indices]
        magnitudes = np.abs(coef.values)
        variances = compute_variances(coef, profile)
        max_term_count = int(np.bincount(coef.function_indices).max(initial=0))
        return cls(
            kernel,
            coef_l2_norm=np.sqrt(coef.sum_by_function(variances)),
            weighted_l2_norm=np.sqrt(coef.sum_by_function(variances * error_terms**2)),
            coef_l1_norm=coef.sum_by_function(magnitudes),
            weighted_l1_norm=coef.sum_by_function(magnitudes * error_terms),
            function_norm=np.broadcast_to(
                function_norm if kernel.is_positive_definite else np.nan, coef.function_count
            ),
            summation_error=estimate_summation_error(max_term_count),
        )

    def compute_envelope(self) -> tuple["RoundingErrorBound", np.ndarray]:
        """Return one bound that covers all functions, and the fraction of it that each needs."""
        norms = np.stack(
            [
                self.coef_l2_norm,
                self.weighted_l2_norm,
                self.coef_l1_norm,
                self.weighted_l1_norm,
                self.function_norm,
            ]
        )
        max_norms = norms.max(axis=1, keepdims=True)
        fractions = np.fmax.reduce(norms / max_norms, axis=0, initial=_MIN_ENVELOPE_FRACTION)
        l2_norm, weighted_l2_norm, l1_norm, weighted_l1_norm, function_norm = max_norms
        envelope = RoundingErrorBound(
            self.kernel,
            l2_norm,
            weighted_l2_norm,
            l1_norm,
            weighted_l1_norm,
            function_norm,
            self.summation_error,
        )
        return envelope, fractions

    def evaluate_rows(
        self, error_terms: np.ndarray, unit_roundoff: float, measured_sums: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the bounds for rows with these `error_terms`, shaped (functions, rows).

        They assume the largest possible kernel values. For RBF, `measured_sums` may tighten them
        with each row's sums over j of (b_j K_ij)^2 and (b_j p_j K_ij)^2.
        """
        kernel = self.kernel

        def combine_norms(norm: np.ndarray, weighted_norm: np.ndarray) -> np.ndarray:
            return kernel.combine_error_terms(error_terms * norm[:, None], weighted_norm[:, None])

        deviation = combine_norms(self.coef_l2_norm, self.weighted_l2_norm)
        if measured_sums is not None:
            measured = error_terms * np.sqrt(measured_sums[0]) + np.sqrt(measured_sums[1])
            deviation = np.fmin(deviation, measured)
        same_sign_error = combine_norms(self.coef_l1_norm, self.weighted_l1_norm)
        displacement = _CORRELATED_ROUNDINGS * kernel.compute_displacement(error_terms)
        row_error = np.fmin(
            displacement * self.function_norm[:, None],
            kernel.row_rounding_fraction * same_sign_error,
        )
        roundoffs = np.minimum(
            _STANDARD_DEVIATIONS * deviation + row_error, _CORRELATED_ROUNDINGS * same_sign_error
        )
        return unit_roundoff * roundoffs + self.summation_error * same_sign_error


def estimate_summation_error(term_count: int) -> float:
    """Return four standard deviations of a float64 sum whose terms come in runs of one sign."""
    return get_unit_roundoff(8) * np.sqrt(term_count) / 2


def compute_worst_case_error(
    max_error_term: Any, coef_l1_norm: Any, vector_count: int, unit_roundoff: float
) -> Any:
    """Return the bound if all kernel values err in the same direction. Arrays broadcast."""
    relative_error = _CORRELATED_ROUNDINGS * unit_roundoff + estimate_summation_error(vector_count)
    return relative_error * 2 * max_error_term * coef_l1_norm


def compute_slope_error_bound(
    kernel: Kernel,
    z_errors: np.ndarray,
    slope_sums: np.ndarray,
    magnitude_sums: np.ndarray,
    summation_error: float,
) -> np.ndarray:
    """Return each row's bound in float64 from its measured kernel values, if z is a dot product.

    With e the `z_errors`, `slope_sums` is sum_j |b_j K'_ij| sqrt(e_j), and `magnitude_sums` is
    sum_j |b_j K_ij|.
    """
    roundoffs = 2 * np.sqrt(z_errors) * slope_sums + (1 + kernel.degree) * magnitude_sums
    value_error = _CORRELATED_ROUNDINGS * get_unit_roundoff(8) * roundoffs
    return value_error + summation_error * magnitude_sums


def compute_variances(coef: SparseCoefficients, profile: RoundingProfile) -> np.ndarray:
    """Return the squared coefficients, increased where rounding errors are correlated.

    Each is |b| times the sum of |b| in its position bucket, so that a bucket sums to (sum |b|)^2.
    Kernel values repeat within a norm bucket, so the signed sums of those buckets give a lower
    limit on the total. A hash collision only increases the bound.
    """

    def sum_by_bucket(buckets: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """Return, for each coefficient, the sum of `terms` over its function and bucket."""
        keys = buckets[coef.vector_indices] + _HASH_MULTIPLIERS[0] * coef.function_indices
        _, key_indices = np.unique(keys, return_inverse=True)
        return np.bincount(key_indices, terms)[key_indices]

    magnitudes = np.abs(coef.values)
    position_variances = magnitudes * sum_by_bucket(profile.position_buckets, magnitudes)
    norm_variances = coef.values * sum_by_bucket(profile.norm_buckets, coef.values)
    ratios = coef.sum_by_function(norm_variances) / coef.sum_by_function(position_variances)
    return position_variances * np.fmax(1, ratios)[coef.function_indices]
