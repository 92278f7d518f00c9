"""Decision values in mixed precision.

A row is computed in float32 if the bound on its rounding error is below `Model.accuracy`, and
otherwise in float64. `gpusmo.kernels.rounding` derives the bound.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpusmo.backend import Array, Backend
from gpusmo.kernels import rounding
from gpusmo.kernels.large_range import compute_norm_limit
from gpusmo.kernels.operand import Operand, select_rows
from gpusmo.kernels.product_strategy import PreparedRows, ProductStrategy
from gpusmo.kernels.tiles import Tiler, create_product_strategy, split_range
from gpusmo.model.model import Model
from gpusmo.model.summation import ClassSummation, KernelTiles, Summation

# Float32 is not tried if the median row's error bound exceeds the accuracy by this factor, since
# refining the bound from kernel values seldom lowers it by more [svr-30k]. A sign is often certain
# despite a larger bound.
_MAX_ERROR_RATIO_FOR_VALUES = 16
_MAX_ERROR_RATIO_FOR_SIGNS = 100
# The bound is refined if it is too large for over this fraction of the rows. That adds a quarter
# to the cost of a row of few features, where float64 would quadruple it [low-dim-100k].
_MIN_FRACTION_TO_REFINE = 0.05
_MAX_FIRST_ORDER_TERM = 1e5  # up to this error term, a float32 RBF value is within a few percent
_UNLIMITED_BYTES = 1 << 62

type _VectorTiles = list[tuple[int, Operand]]  # left operands, each with its first vector's index


class _Float32Vectors(NamedTuple):
    """The support vectors in float32, and the rounding error that this causes."""

    tiles: _VectorTiles
    error_bound: rounding.RoundingErrorBound  # an envelope of all functions' bounds
    bound_fractions: Array  # each function's bound, as a fraction of that envelope
    # Shape (2, vectors): b^2 and (b p)^2, each the maximum over the functions, where b is the
    # vector's coefficient and p its error term.
    variance_weights: Array


def create_prediction_strategy(
    backend: Backend, models: list[Model], reference: Any
) -> ProductStrategy:
    """Return a strategy for `models` of one kernel, whose vectors are rows of `reference`."""

    def compute_model_limit(model: Model) -> float:
        # No function has coefficients in more than one row of each vector.
        largest_coef = np.abs(model.dual_coef).max(axis=tuple(range(model.dual_coef.ndim - 1)))
        return compute_norm_limit(largest_coef.sum(), model.accuracy)

    norm_limit = min(map(compute_model_limit, models))
    return create_product_strategy(backend, models[0].kernel, reference, norm_limit)


class MixedPrecisionEvaluator:
    """Computes a model's decision values on one device, and caches its prepared support vectors.

    The `rows` of its methods are raw samples: a device array or a SciPy CSR matrix.
    """

    def __init__(
        self,
        backend: Backend,
        model: Model,
        summation: Summation,
        strategy: ProductStrategy | None,
    ) -> None:
        self._model = replace(model)  # the original is the key of a weak dictionary
        self._summation = summation
        self._lock = threading.RLock()
        self._float64_tiles: _VectorTiles = []
        self._float32_vectors: dict[ProductStrategy, _Float32Vectors] = {}
        self._fastest_strategies: dict[ProductStrategy, ProductStrategy] = {}  # by their origin
        if strategy is None:
            strategy = create_prediction_strategy(backend, [model], self._upload_vectors(backend))
        self.strategy = strategy
        self._streaming_strategy = strategy.get_streaming_strategy()
        self.float64_strategy = strategy.get_unpacked_strategy()
        self.vectors_per_tile = Tiler(backend, strategy, _UNLIMITED_BYTES).rows_per_tile

    def can_fuse(self, backend: Backend, row_count: int) -> bool:
        """Return whether `row_count` rows are summed in the fused loop, which stores no tile."""
        return (
            row_count >= backend.tuning.fused_prediction_rows
            and self._model.intercept.size == 1
            and self._model.kernel.is_gaussian
            and self.strategy.is_fusable(backend)
        )

    def evaluate_in_float64(self, backend: Backend, rows: Any) -> Array:
        """Return the decision values of `rows`, from float64 kernel values."""
        xp = backend.xp
        prepared = self.float64_strategy.prepare_rows(backend, rows, xp.float64)
        values = self._compute_values(backend, self._get_float64_tiles(backend), prepared)
        if not np.isfinite(float(xp.sum(values))):
            raise ValueError(
                f"The {self._model.kernel.name} kernel overflows on these rows. "
                "Scale them as the training data was scaled."
            )
        return values

    def evaluate_in_mixed_precision(
        self, backend: Backend, rows: Any, signs_only: bool, is_streaming: bool
    ) -> Array:
        """Return the decision values of `rows`, from float32 kernel values where they suffice.

        With `signs_only`, a value whose sign is certain may be less accurate. With `is_streaming`,
        `rows` is one of many chunks.
        """
        strategy = self._streaming_strategy if is_streaming else self.strategy
        with self._lock:
            if strategy not in self._fastest_strategies:
                fastest = self._cache_float32_vectors(backend, strategy.prepare_fastest_rows)
                self._fastest_strategies[strategy] = fastest
        # Rows that the fastest strategy cannot represent come back with its fallback.
        prepared = self._fastest_strategies[strategy].prepare_fastest_rows(backend, rows)
        with self._lock:
            if prepared.strategy not in self._float32_vectors:
                prepare = partial(prepared.strategy.prepare_rows, dtype=backend.xp.float32)
                self._cache_float32_vectors(backend, prepare)
        values, float64_indices = self._evaluate_in_float32(backend, prepared, signs_only)
        if values is None or len(float64_indices) == rows.shape[0]:
            return self.evaluate_in_float64(backend, rows)
        if len(float64_indices):
            float64_rows = select_rows(backend, rows, float64_indices)
            float64_values = self.evaluate_in_float64(backend, float64_rows)
            backend.put(values, backend.asarray(float64_indices), float64_values)
        return values

    def _evaluate_in_float32(
        self, backend: Backend, prepared: PreparedRows, signs_only: bool
    ) -> tuple[Array | None, np.ndarray]:
        """Return the values, and the indices of the rows that need float64.

        The values are None if all rows need it.
        """
        xp = backend.xp
        accuracy = self._model.accuracy
        vectors = self._float32_vectors[prepared.strategy]
        norms = backend.to_host(prepared.norms).astype(np.float64)
        row_count = len(norms)
        unit_roundoff = rounding.get_unit_roundoff(4)
        error_terms = rounding.compute_error_terms(
            backend, prepared.strategy, prepared.operand, norms, 4
        )
        bounds = vectors.error_bound.evaluate_rows(error_terms, unit_roundoff)[0]
        max_error_ratio = _MAX_ERROR_RATIO_FOR_SIGNS if signs_only else _MAX_ERROR_RATIO_FOR_VALUES
        if 2 * np.count_nonzero(bounds <= max_error_ratio * accuracy) < row_count:
            return None, np.arange(row_count)

        inaccurate_count = row_count - np.count_nonzero(bounds <= accuracy)
        if (
            inaccurate_count > _MIN_FRACTION_TO_REFINE * row_count
            and not signs_only
            and self._model.kernel.is_gaussian
        ):
            values, variances = self._compute_values_and_variances(backend, vectors, prepared)
            variances = np.where(error_terms < _MAX_FIRST_ORDER_TERM, variances, np.inf)
            bounds = vectors.error_bound.evaluate_rows(error_terms, unit_roundoff, variances)[0]
        else:
            values = self._compute_values(backend, vectors.tiles, prepared)
        if signs_only and inaccurate_count:
            margins = xp.maximum(xp.abs(values), accuracy) / vectors.bound_fractions
            is_accurate = bounds < backend.to_host(xp.min(margins, axis=1))
        else:
            is_accurate = bounds < accuracy
        return values, np.flatnonzero(~is_accurate)  # which includes bounds that are NaN

    def _compute_values(
        self, backend: Backend, vector_tiles: _VectorTiles, prepared: PreparedRows
    ) -> Array:
        row_count = prepared.norms.shape[0]
        if not self.can_fuse(backend, row_count):
            kernel_tiles = _compute_kernel_tiles(backend, vector_tiles, prepared)
            return self._summation.sum_tiles(backend, kernel_tiles, row_count)
        assert isinstance(self._summation, ClassSummation)
        # Swapping the last two columns of both operands leaves their product unchanged.
        rows = prepared.strategy.make_left_operand(backend, prepared.operand.values)
        points = backend.xp.concat([*(operand.values for _, operand in vector_tiles), rows])
        return self._summation.sum_radial_rows(backend, points)

    def _compute_values_and_variances(
        self, backend: Backend, vectors: _Float32Vectors, prepared: PreparedRows
    ) -> tuple[Array, np.ndarray]:
        """Return the decision values, and `vectors.variance_weights @ K**2` on the host."""
        row_count = prepared.norms.shape[0]

        def accumulate_variances(variances: Array) -> KernelTiles:
            for start, tile in _compute_kernel_tiles(backend, vectors.tiles, prepared):
                yield start, tile
                tile *= tile
                variances += vectors.variance_weights[:, start : start + tile.shape[0]] @ tile

        variances = backend.zeros((2, row_count), backend.xp.float32)
        values = self._summation.sum_tiles(backend, accumulate_variances(variances), row_count)
        return values, backend.to_host(variances)

    def _get_float64_tiles(self, backend: Backend) -> _VectorTiles:
        with self._lock:
            if not self._float64_tiles:
                with backend.bypass_memory_pool():
                    vectors = self.float64_strategy.prepare_rows(
                        backend, self._upload_vectors(backend), backend.xp.float64
                    )
                    self._float64_tiles = self._split_into_tiles(backend, vectors)
            return self._float64_tiles

    def _cache_float32_vectors(
        self, backend: Backend, prepare: Callable[[Backend, Any], PreparedRows]
    ) -> ProductStrategy:
        """Prepare the support vectors and their error bound. Return the strategy of `prepare`."""
        model = self._model
        with backend.bypass_memory_pool():
            vectors = prepare(backend, self._upload_vectors(backend))
        norms = backend.to_host(vectors.norms).astype(np.float64)
        profile = rounding.compute_rounding_profile(
            backend, vectors.strategy, vectors.operand, norms, 4
        )
        matrix = model.build_coef_matrix().tocoo()
        coef = rounding.SparseCoefficients(matrix.row, matrix.col, matrix.data, matrix.shape[0])
        max_variances = np.zeros(len(norms))
        np.maximum.at(max_variances, coef.vector_indices, rounding.compute_variances(coef, profile))
        weights = np.vstack([max_variances, max_variances * profile.error_terms**2])
        error_bound, bound_fractions = rounding.RoundingErrorBound.from_coefficients(
            model.kernel, coef, profile, _bound_weight_norms(model, coef)
        ).compute_envelope()
        with backend.bypass_memory_pool():
            self._float32_vectors[vectors.strategy] = _Float32Vectors(
                self._split_into_tiles(backend, vectors),
                error_bound,
                backend.asarray(bound_fractions),
                backend.asarray(weights.astype(np.float32)),
            )
        return vectors.strategy

    def _split_into_tiles(self, backend: Backend, vectors: PreparedRows) -> _VectorTiles:
        tiler = Tiler(backend, vectors.strategy, _UNLIMITED_BYTES)

        def make_tile(span: tuple[int, int]) -> tuple[int, Operand]:
            start, stop = span
            return start, tiler.make_left_operand(vectors.operand.slice_rows(start, stop))

        return backend.map(make_tile, split_range(len(self._model.support), self.vectors_per_tile))

    def _upload_vectors(self, backend: Backend) -> Any:
        """Return dense support vectors on the device. Sparse ones stay on the host."""
        vectors = self._model.vectors
        return backend.asarray(vectors) if isinstance(vectors, np.ndarray) else vectors


def _compute_kernel_tiles(
    backend: Backend, vector_tiles: _VectorTiles, prepared: PreparedRows
) -> KernelTiles:
    """Return a generator, so that the tiles are computed one at a time."""
    tiler = Tiler(backend, prepared.strategy, _UNLIMITED_BYTES)
    right = tiler.make_right_operand(prepared.operand)
    return ((start, tiler.compute_tile(left, right)) for start, left in vector_tiles)


def _bound_weight_norms(model: Model, coef: rounding.SparseCoefficients) -> np.ndarray:
    """Return an upper bound on each function's |w|.

    A classifier's dual objective is not positive, so |w|^2 <= 2 sum |b|.
    """
    if len(model.counts) == 1:
        return np.array([model.norm])
    return np.fmin(model.norm, np.sqrt(2 * coef.sum_by_function(np.abs(coef.values))))
