"""Decision values: one tiled product against the support vectors, a chunk of rows at a time."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from gpusmo.backend import Array, Backend, ceil_div
from gpusmo.backend.tuning import FAST_FLOAT64_SLOWDOWN
from gpusmo.kernels.product_strategy import ProductStrategy
from gpusmo.kernels.statistics import require_finite
from gpusmo.kernels.tiles import Tiler, get_max_tile_values, split_range
from gpusmo.model.mixed_precision import MixedPrecisionEvaluator
from gpusmo.model.model import Model
from gpusmo.model.summation import ClassSummation, Summation, WeightVectorSummation

# Up to this many rows cost less in float64 than reading the support vectors does [mnist-10k].
_MAX_FLOAT64_ONLY_ROWS = 8
# Fewer rows would not repay compiling `ProductStrategy.get_streaming_strategy` [mnist-5k].
_MIN_STREAMING_ROWS = 6000
_MIN_CHUNK_ROWS = 16  # fewer would spend their time in Python
_BYTES_PER_SUM = 64  # a partial sum, and the votes or probabilities that are computed from it
_FUSED_ROW_COPIES = 3  # prepared, with swapped columns, and concatenated with the support vectors

_predictors: "WeakKeyDictionary[Model, dict[str, Predictor]]" = WeakKeyDictionary()
_predictors_lock = threading.Lock()


class Predictor:
    """A model prepared on one device. It holds no back end, so threads may share it."""

    def __init__(
        self, backend: Backend, model: Model, strategy: ProductStrategy | None = None
    ) -> None:
        """Prepare `model`. Several may share a `strategy` from `create_prediction_strategy`."""
        self._is_collapsed = model.kernel.is_linear and model.intercept.size < len(model.support)
        self._summation: Summation
        if self._is_collapsed:
            model = _collapse_to_weight_vectors(model)
            self._summation = WeightVectorSummation(backend, model)
        else:
            self._summation = ClassSummation(backend, model)
        self._vector_count = len(model.support)
        self._evaluator: MixedPrecisionEvaluator | None = None
        if model.kernel.is_precomputed or not self._vector_count:
            self._support = backend.asarray(model.support.astype(np.int64))
        else:
            self._evaluator = MixedPrecisionEvaluator(backend, model, self._summation, strategy)

    @classmethod
    def get_or_create(cls, backend: Backend, model: Model) -> "Predictor":
        """Return the predictor of `model` on this device, which is cached while the model lives."""
        with _predictors_lock:
            by_device = _predictors.setdefault(model, {})
            if backend.name not in by_device:
                with backend.bypass_memory_pool():
                    by_device[backend.name] = cls(backend, model)
            return by_device[backend.name]

    def evaluate_chunks[Result](
        self,
        backend: Backend,
        data: Any,
        scratch_bytes: int,
        reduce: Callable[[Array], Result],
        signs_only: bool = False,
        is_finite: bool = False,
    ) -> list[Result]:
        """Return `reduce` of the decision values, (rows, functions), for each chunk of `data`.

        `data` may be on any device. With `signs_only`, `reduce` must need no more than the signs.
        With `is_finite`, `data` has already been checked for NaN and infinity.
        """
        row_count = data.shape[0]
        tries_float32 = self._choose_precision(backend, row_count, signs_only)
        chunk_rows = self._choose_chunk_rows(
            backend, data.shape, scratch_bytes, tries_float32, signs_only
        )
        compute_decision_values: Callable[[Backend, Any], Array]
        if self._evaluator is None:
            compute_decision_values = self._evaluate_precomputed
        elif tries_float32:
            compute_decision_values = partial(
                self._evaluator.evaluate_in_mixed_precision,
                signs_only=signs_only,
                is_streaming=row_count >= _MIN_STREAMING_ROWS,
            )
        else:
            compute_decision_values = self._evaluator.evaluate_in_float64

        def evaluate_chunk(span: tuple[int, int]) -> Result:
            backend.raise_if_cancelled()
            start, stop = span
            rows = data if stop - start == row_count else data[start:stop, :]
            rows = rows if sparse.issparse(rows) else backend.upload_data(rows)
            if not is_finite:
                require_finite(backend, rows)
            return reduce(compute_decision_values(backend, rows))

        return backend.map(evaluate_chunk, split_range(row_count, chunk_rows))

    def _choose_precision(self, backend: Backend, row_count: int, signs_only: bool) -> bool:
        """Return whether to try float32, and load the compiled loops that the choice needs."""
        evaluator = self._evaluator
        if evaluator is None:
            return False
        tuning = backend.tuning
        strategy = evaluator.strategy
        is_trivial = backend.strategy.precision == "auto" and tuning.is_trivial(
            row_count * self._vector_count, strategy.terms_per_value
        )
        tries_float32 = (
            backend.has_float32_products
            and row_count > _MAX_FLOAT64_ONLY_ROWS
            and strategy.kernel.difference is None  # other kernels' rows are never rounded
            and not self._is_collapsed
            and not is_trivial
        )
        # For values, fused sums in fast float64 cost less than refining float32's error bound.
        has_fast_float64 = tuning.float64_slowdown <= FAST_FLOAT64_SLOWDOWN
        if has_fast_float64 and not signs_only and evaluator.can_fuse(backend, row_count):
            tries_float32 = False

        if evaluator.float64_strategy.is_packed or strategy.uses_differences:
            backend.load_loops()
        elif tries_float32:
            try:
                backend.load_loops()
            except MemoryError:
                return False  # dense products in float64 need no compiled loops
        return tries_float32

    def _choose_chunk_rows(
        self,
        backend: Backend,
        data_shape: tuple[int, int],
        scratch_bytes: int,
        tries_float32: bool,
        signs_only: bool,
    ) -> int:
        """Return the rows in a chunk whose operands, tiles and sums fit in `scratch_bytes`."""
        row_count, feature_count = data_shape
        tuning = backend.tuning
        max_values = get_max_tile_values(backend, scratch_bytes)
        chunk_values = min(tuning.tile_values, max_values)
        if (evaluator := self._evaluator) is None:
            chunk_rows = chunk_values // max(1, feature_count)
        else:
            strategy = evaluator.strategy if tries_float32 else evaluator.float64_strategy
            tile_values = Tiler(backend, strategy, scratch_bytes).values_per_tile
            prepared_values = 2 * min(4 * tile_values if tries_float32 else tile_values, max_values)
            is_fused = evaluator.can_fuse(backend, row_count)
            copy_count = _FUSED_ROW_COPIES if is_fused else 1
            chunk_rows = prepared_values // ((evaluator.strategy.terms_per_value + 1) * copy_count)
            # Refining the error bound needs tiles, as does a chunk that is too small to fuse.
            may_refine_bound = tries_float32 and not signs_only
            if may_refine_bound or not is_fused or chunk_rows < 2 * tuning.fused_prediction_rows:
                tile_rows = min(self._vector_count, evaluator.vectors_per_tile)
                chunk_rows = min(chunk_rows, tile_values // tile_rows)

        sums_per_row = self._summation.sums_per_row  # about the square of the number of classes
        thread_count = backend.thread_count
        chunk_rows = max(_MIN_CHUNK_ROWS, min(chunk_rows, 4 * chunk_values // sums_per_row))
        max_rows_in_budget = scratch_bytes // (_BYTES_PER_SUM * sums_per_row * thread_count)
        chunk_rows = max(1, min(chunk_rows, max_rows_in_budget))
        if row_count > chunk_rows or tries_float32:  # give all threads equally many chunks
            chunks_per_thread = ceil_div(row_count, chunk_rows * thread_count)
            chunk_rows = ceil_div(row_count, chunks_per_thread * thread_count)
        return chunk_rows

    def _evaluate_precomputed(self, backend: Backend, rows: Array) -> Array:
        """Return the decision values for a precomputed kernel, or without support vectors."""
        xp = backend.xp
        tiles = []
        if self._vector_count:
            tiles.append((0, xp.astype(xp.take(rows, self._support, axis=1), xp.float64).mT))
        return self._summation.sum_tiles(backend, tiles, rows.shape[0])


def _collapse_to_weight_vectors(model: Model) -> Model:
    """Return a linear `model` with each function's weight vector as its only support vector."""
    weights = model.compute_weight_vectors()
    function_count = weights.shape[0]
    return replace(
        model,
        support=np.arange(function_count),
        vectors=weights,
        dual_coef=np.ones((1, function_count)),
    )
