"""Entries of K b in float64, with a bound on the rounding error that each may still have.

The bounds are those of `gpusmo.kernels.rounding`, where z is the argument of the kernel function.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gpusmo.backend import Array, ceil_div
from gpusmo.gram.evaluator import KernelEvaluator
from gpusmo.kernels import rounding
from gpusmo.kernels.large_range import compute_norm_limit
from gpusmo.kernels.operand import Operand, select_rows
from gpusmo.kernels.product_strategy import ProductStrategy
from gpusmo.kernels.tiles import Tiler, create_product_strategy, split_range
from gpusmo.kernels.weighted_sums import compute_weighted_sums

_ITEMSIZE = 8
_UNIT_ROUNDOFF = rounding.get_unit_roundoff(_ITEMSIZE)
_MAX_SMOOTH_NORM = 1e14  # up to which the error of z is too small to change the slope of tanh
_MIN_COLUMNS_PER_TERM = 4  # from which skipping zeros is faster than BLAS in float64
_DOT_ROUNDOFFS = 4  # of sum |x_k w_k|, in the product of a row with w
_MIN_SAMPLES_PER_THREAD = 64


def compute_exact_product(
    evaluator: KernelEvaluator,
    support: np.ndarray,
    coef: np.ndarray,
    samples: np.ndarray,
    accuracy: float,
    scratch_bytes: int,
    norm: float | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Implement `KernelEvaluator.compute_exact_product` for data on one device."""
    support_rows = evaluator.order[support]
    sample_rows = evaluator.order[samples]
    if not len(support):
        return np.zeros(len(samples)), np.zeros(len(samples))
    if evaluator.kernel.is_linear:
        return _compute_linear_product(evaluator, support_rows, coef, sample_rows)
    if evaluator.kernel.is_precomputed:
        return _compute_precomputed_product(evaluator, support_rows, coef, sample_rows)
    product = _TiledProduct(evaluator, support_rows, coef, sample_rows, accuracy, scratch_bytes)
    return product.values, product.compute_error_bounds(norm)


class _SupportTile(NamedTuple):
    operand: Operand
    weights: Array  # three rows: b, |b| sqrt(error of z), and |b|


class _TiledProduct:
    """The `values` of `K[sample_rows, support_rows] @ coef`, and what their error bounds need."""

    def __init__(
        self,
        evaluator: KernelEvaluator,
        support_rows: np.ndarray,
        coef: np.ndarray,
        sample_rows: np.ndarray,
        accuracy: float,
        scratch_bytes: int,
    ) -> None:
        kernel = evaluator.kernel
        coef_l1_norm = np.abs(coef).sum()
        self._evaluator = evaluator
        self._backend = evaluator.backend
        self._sample_rows = sample_rows
        self._strategy = _select_strategy(evaluator, support_rows, coef_l1_norm, accuracy)
        self._tiler = Tiler(self._backend, self._strategy, scratch_bytes)

        max_sum = evaluator.largest_value * coef_l1_norm
        self._sums_exactly = rounding.estimate_summation_error(len(coef)) * max_sum > accuracy
        if self._sums_exactly:  # within each tile; in a random order, the tiles' sums stay small
            permutation = np.random.default_rng(0).permutation(len(coef))
            support_rows = support_rows[permutation]
            coef = coef[permutation]
        self._support_rows = support_rows
        self._coef = coef

        # The default bound assumes the steepest slope that rows of these norms can have. Where that
        # is too coarse, the actual slopes are measured.
        sensitivity = kernel.compute_sensitivity(evaluator.norms).max()
        worst_case_error = rounding.compute_worst_case_error(
            sensitivity, np.abs(coef).sum(), 1, _UNIT_ROUNDOFF
        )
        self._measures_slopes = (
            kernel.has_slope
            and worst_case_error > accuracy
            and (kernel.is_positive_definite or evaluator.norms.max() < _MAX_SMOOTH_NORM)
        )

        self.values = np.zeros(len(sample_rows))
        self._error_terms = np.zeros(len(sample_rows))
        self._z_errors = np.zeros(len(sample_rows))
        self._measured_sums = np.zeros((2, len(sample_rows)))  # of weighted slopes, and of |b K|
        self._support_profile = rounding.RoundingProfile(
            np.empty(len(coef)), np.empty(len(coef), np.int64), np.empty(len(coef), np.int64)
        )
        self._accumulate_values(scratch_bytes)

    def compute_error_bounds(self, norm: float | None) -> np.ndarray:
        """Return the bound for each of `values`. `norm` is sqrt(coef . K coef), if it is known."""
        kernel = self._evaluator.kernel
        coef = self._coef
        if norm is None:
            values_by_row = np.zeros(self._evaluator.data.shape[0])
            values_by_row[self._sample_rows] = self.values
            norm = abs(coef @ values_by_row[self._support_rows]) ** 0.5
        coefficients = rounding.SparseCoefficients(
            np.zeros(len(coef), int), np.arange(len(coef)), coef, 1
        )
        bound = rounding.RoundingErrorBound.from_coefficients(
            kernel, coefficients, self._support_profile, np.array([norm])
        )
        if self._sums_exactly:
            bound = replace(bound, summation_error=0.0)
        errors = bound.evaluate_rows(self._error_terms, _UNIT_ROUNDOFF)[0]
        if not self._measures_slopes:
            return errors
        slope_sums, magnitude_sums = self._measured_sums
        slope_errors = rounding.compute_slope_error_bound(
            kernel, self._z_errors, slope_sums, magnitude_sums, bound.summation_error
        )
        return np.fmin(errors, slope_errors)

    def _accumulate_values(self, scratch_bytes: int) -> None:
        tiler = self._tiler
        sample_count = len(self._sample_rows)
        samples_per_thread = ceil_div(sample_count, self._backend.thread_count)
        samples_per_tile = min(
            tiler.get_column_count(tiler.rows_per_tile),
            max(_MIN_SAMPLES_PER_THREAD, samples_per_thread),
        )
        sample_ranges = split_range(sample_count, samples_per_tile)
        # The support vectors are prepared a chunk at a time, to bound their copy.
        vectors_in_budget = scratch_bytes // (32 * self._strategy.terms_per_value + 1)
        chunk_size = max(tiler.rows_per_tile, vectors_in_budget)
        for start, stop in split_range(len(self._coef), chunk_size):
            support_tiles = self._prepare_support_tiles(slice(start, stop))
            self._backend.map(partial(self._add_tiles, support_tiles), sample_ranges)

    def _prepare_rows(self, rows: np.ndarray) -> tuple[Operand, np.ndarray]:
        """Return `rows` of the data as a float64 operand, and their norms on the host."""
        backend = self._backend
        _, operand, norms = self._strategy.prepare_rows(
            backend, self._evaluator.data, backend.xp.float64, rows
        )
        return operand, backend.to_host(norms)

    def _prepare_support_tiles(self, chunk: slice) -> list[_SupportTile]:
        """Return the tiles of a `chunk` of the support vectors, and store its rounding profile."""
        operand, norms = self._prepare_rows(self._support_rows[chunk])
        profile = rounding.compute_rounding_profile(
            self._backend, self._strategy, operand, norms, _ITEMSIZE
        )
        for field, chunk_field in zip(self._support_profile, profile, strict=True):
            field[chunk] = chunk_field
        coef = self._coef[chunk]
        slope_weights = np.abs(coef) * np.sqrt(self._strategy.compute_z_errors(operand, norms))
        weights = self._backend.asarray(np.stack([coef, slope_weights, np.abs(coef)]))
        return [
            _SupportTile(
                self._tiler.make_left_operand(operand.slice_rows(start, stop)),
                weights[:, start:stop],
            )
            for start, stop in split_range(len(coef), self._tiler.rows_per_tile)
        ]

    def _add_tiles(self, support_tiles: list[_SupportTile], sample_range: tuple[int, int]) -> None:
        """Add the contribution of `support_tiles` to the samples in `sample_range`."""
        backend = self._backend
        samples = slice(*sample_range)
        operand, norms = self._prepare_rows(self._sample_rows[samples])
        right = self._tiler.make_right_operand(operand)
        total: Array | float = 0.0
        for left, weights in support_tiles:
            tile = self._tiler.compute_tile(left, right)
            if self._sums_exactly:
                total = total + compute_weighted_sums(backend.xp, weights[:1, :], tile)
            else:
                total = total + weights[:1, :] @ tile
            if self._measures_slopes:
                slope_sums = weights[1, :] @ self._evaluator.kernel.compute_slope(backend, tile)
                sums = backend.xp.stack([slope_sums, weights[2, :] @ abs(tile)])
                self._measured_sums[:, samples] += backend.to_host(sums)
        self.values[samples] += backend.to_host(backend.asarray(total))[0]
        self._error_terms[samples] = rounding.compute_error_terms(
            backend, self._strategy, operand, norms, _ITEMSIZE
        )
        self._z_errors[samples] = self._strategy.compute_z_errors(operand, norms)


def _select_strategy(
    evaluator: KernelEvaluator, support_rows: np.ndarray, coef_l1_norm: float, accuracy: float
) -> ProductStrategy:
    """Return a float64 product strategy that can reach `accuracy`."""
    backend = evaluator.backend
    strategy = evaluator.get_product_strategy(backend.xp.float64)
    norm_limit = compute_norm_limit(coef_l1_norm, accuracy)
    if evaluator.kernel.is_radial and evaluator.norms.max() > norm_limit:
        support_vectors = select_rows(backend, evaluator.data, support_rows)
        strategy = create_product_strategy(backend, evaluator.kernel, support_vectors, norm_limit)
    if _MIN_COLUMNS_PER_TERM * strategy.terms_per_value < strategy.column_count:
        return strategy
    return strategy.get_unpacked_strategy()


def _compute_linear_product(
    evaluator: KernelEvaluator, support_rows: np.ndarray, coef: np.ndarray, sample_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute X w, with w = X^T b summed so that cancellation loses no digits."""
    backend = evaluator.backend
    xp = backend.xp
    data = evaluator.data
    support_vectors = select_rows(backend, data, support_rows)
    if sparse.issparse(data):
        w = compute_weighted_sums(np, coef[None], support_vectors)[0]
        X = data[sample_rows]
        return X @ w, _DOT_ROUNDOFFS * _UNIT_ROUNDOFF * (abs(X) @ np.abs(w))

    weights = backend.asarray(coef[None])
    w = compute_weighted_sums(xp, weights, support_vectors, backend.chunk_values // 4)[0, :]
    chunks = []
    for start, stop in split_range(len(sample_rows), max(1, backend.chunk_values // data.shape[1])):
        X = xp.astype(select_rows(backend, data, sample_rows[start:stop]), xp.float64, copy=False)
        chunks.append(xp.stack([X @ w, xp.abs(X) @ xp.abs(w)]))
    values, magnitudes = backend.to_host(xp.concat(chunks, axis=1))
    return values, _DOT_ROUNDOFFS * _UNIT_ROUNDOFF * magnitudes


def _compute_precomputed_product(
    evaluator: KernelEvaluator, support_rows: np.ndarray, coef: np.ndarray, sample_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sum the user's kernel values exactly. The values themselves are exact by definition."""
    backend = evaluator.backend
    weights = backend.asarray(coef[None])
    rows = backend.asarray(support_rows[:, None])
    chunks = []
    for start, stop in split_range(len(sample_rows), max(1, backend.chunk_values // len(coef))):
        block = evaluator.data[rows, backend.asarray(sample_rows[None, start:stop])]
        chunks.append(backend.to_host(compute_weighted_sums(backend.xp, weights, block))[0])
    values = np.concatenate(chunks)
    return values, _DOT_ROUNDOFFS * _UNIT_ROUNDOFF * np.abs(values)
