"""Product strategies whose float16 operands run on tensor cores, at the accuracy of float32.

Tensor cores truncate where float32 would round, so the error of an ordinary product is biased and
does not average out over support vectors. Both strategies avoid that with integer rows of norm at
most 4,096. By Cauchy-Schwarz every partial sum of their product is then an integer of at most 2^24,
so nothing is truncated, in any order of summation.

- `QuantizedProduct`: such rows are the data's quantization levels, and one product is exact.
- `SplitProduct`: any row x is scaled to that norm, and split into an integer part `high` and a
  remainder `low`. Then x . y = high_x . high_y + (high_x . low_y + low_x . y). The first product
  is exact. The second is under 1% of the total, and so is its truncation error. All roundings are
  dithered, so that equal entries do not round alike.

A prepared row consists of 16-bit words: its segments, padding, and `RowMetadata` of
prepare_rows.cu. z is the argument of the kernel function; see `gpusmo.kernels.product_strategy`.
"""

from abc import abstractmethod
from typing import Any

import numpy as np
from numpy import float64, int32

from gpusmo.backend import Array, Backend, TileTarget, ceil_div
from gpusmo.devices.cuda.cublas import multiply_float16
from gpusmo.devices.cuda.epilogue import RowScaling, apply_epilogue
from gpusmo.devices.cuda.launch import WARP_SIZE, launch_kernel
from gpusmo.kernels import quantization
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.dense_strategy import DenseStrategy
from gpusmo.kernels.operand import Operand
from gpusmo.kernels.product_strategy import PreparedRows, ProductStrategy

MAX_EXACT_INTEGER, MAX_EXACT_NORM = 2048, 4096  # as in prepare_rows.cu
MAX_FEATURES = 1 << 20  # up to which `high` keeps most of its norm despite the margin for rounding
_METADATA_HALVES = 4
_SEGMENT_ALIGNMENT, _ROW_ALIGNMENT = 16, 64  # halves: one instruction's depth, and a cache line
_PRODUCT_ALIGNMENT = 8  # float32 values in a row of the product
_ROWS_PER_BLOCK = 4
# The error of a split product, in unit roundoffs of |x| |y|. The first term covers the roundings.
# The second covers the truncation of the small product, for each feature: an H100 loses about 0.1
# roundoffs of a partial sum with each of the 2 terms, and those sums stay below |x| |y| / 1,800.
_SPLIT_ROUNDING, _SPLIT_TRUNCATION = 2.5, 1.1e-4


def _round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


class NotQuantizedError(Exception):
    """A row is not a multiple of the quantization scale of a `QuantizedProduct`."""


class TensorCoreProduct(ProductStrategy):
    """Replaces `float_strategy` for float32 kernel values. `centre` is its centre on the device."""

    segment_count: int
    _factor = 1.0  # from the product of two prepared rows to z

    def __init__(self, float_strategy: DenseStrategy, profile: DataProfile, centre: Array) -> None:
        super().__init__(float_strategy.kernel, profile)
        self._float_strategy = float_strategy
        self._centre = centre
        self._segment_width = _round_up(self.feature_count, _SEGMENT_ALIGNMENT)
        used_halves = self.segment_count * self._segment_width + _METADATA_HALVES
        self.column_count = _round_up(used_halves, _ROW_ALIGNMENT)
        self.terms_per_value = float_strategy.terms_per_value
        self.values_per_row = self.scratch_values_per_row = self.column_count // 2
        self.fuses_exp = self.kernel.is_gaussian

    def prepare_fastest_rows(
        self, backend: Backend, data: Any, rows: np.ndarray | None = None
    ) -> PreparedRows:
        return self.prepare_rows(backend, data, backend.xp.float32, rows)

    def _prepare_values(
        self, backend: Backend, data: Any, dtype: Any, rows: np.ndarray | None
    ) -> tuple[Array, Array]:
        row_count = data.shape[0] if rows is None else len(rows)
        values = backend.empty((row_count, self.column_count), np.uint16)
        norms = backend.empty(row_count, np.float32)
        kernel_name, arguments = self._get_preparation_kernel()

        def write_chunk(chunk: slice, raw: Array, unused_norms: np.ndarray | None) -> None:
            raw = raw if raw.dtype == np.float32 else raw.astype(float64, copy=False)
            if unused_norms is not None:
                norms[chunk] = backend.asarray(unused_norms * self.kernel.scale**2)
            block_count = ceil_div(len(raw), _ROWS_PER_BLOCK)
            launch_kernel(
                kernel_name, (raw.dtype,), block_count, _ROWS_PER_BLOCK * WARP_SIZE,
                raw, len(raw), self.feature_count, self._centre, self._segment_width,
                self.column_count, int32(unused_norms is not None), values[chunk], norms[chunk],
                *arguments,
            )  # fmt: skip

        self._float_strategy.process_chunks(backend, data, rows, write_chunk)
        return values, norms

    @abstractmethod
    def _get_preparation_kernel(self) -> tuple[str, tuple]:
        """Return the name of the CUDA kernel that prepares rows, and its last arguments."""

    def make_left_operand(self, backend: Backend, values: Array) -> Array:
        return values

    def multiply_operands(self, backend: Backend, left: Array, right: Operand) -> Array:
        return self._compute_tile(backend, left, right.values, False, None)

    def compute_gaussian(
        self, backend: Backend, left: Array, right: Operand, target: TileTarget | None = None
    ) -> Array:
        return self._compute_tile(backend, left, right.values, True, target)

    def _compute_tile(
        self,
        backend: Backend,
        left: Array,
        right: Array,
        applies_exp: bool,
        target: TileTarget | None,
    ) -> Array:
        column_count = right.shape[-2]
        width = self._segment_width
        stride = _round_up(column_count, _PRODUCT_ALIGNMENT)
        products = backend.empty((*left.shape[:-1], stride), np.float32)
        multiply_float16(left[..., :width], right[..., :width], products)
        if self.segment_count > 1:  # (high, low) . (low, rounded)
            multiply_float16(left[..., : 2 * width], right[..., width : 3 * width], products, True)
        is_radial = self.kernel.is_radial
        scaling = RowScaling(
            left, right, self._factor / 2 if is_radial else self._factor, is_radial
        )
        return apply_epilogue(
            backend, products, column_count, target, applies_exp=applies_exp, scaling=scaling
        )

    def _project_segment(
        self, backend: Backend, values: Array, directions: np.ndarray, segment: int
    ) -> np.ndarray:
        width = self._segment_width
        halves = backend.asarray(np.ascontiguousarray(directions[:width].T, np.float16))
        products = backend.empty((len(halves), len(values)), np.float32)
        multiply_float16(halves, values[:, segment * width : (segment + 1) * width], products)
        scales = values.view(np.float32)[:, -2]
        return backend.to_host(products * scales).T


class SplitProduct(TensorCoreProduct):
    """Stores the segments `high`, `low` and the rounded row, for any floating-point data."""

    segment_count = 3
    speedup = 4.0  # three times the terms of a quantized product

    def _get_preparation_kernel(self) -> tuple[str, tuple]:
        return "prepare_split_rows", (float64(self.kernel.scale),)

    def project_rows(self, backend: Backend, values: Array, directions: np.ndarray) -> np.ndarray:
        return self._project_segment(backend, values, directions, 2)

    def compute_z_errors(self, operand: Operand, norms: np.ndarray) -> np.ndarray:
        return (_SPLIT_ROUNDING + _SPLIT_TRUNCATION * self.feature_count) * norms / 2


class QuantizedProduct(TensorCoreProduct):
    """Stores the integers `(x - centre) / quantization_scale - offsets`.

    Rows that cannot be stored exactly are prepared by `fallback`.
    """

    segment_count = 1
    speedup = 11.0  # 2.8 against 30 ps for each value of 784 terms, on an H100

    def __init__(
        self,
        float_strategy: DenseStrategy,
        profile: DataProfile,
        centre: Array,
        quantization_scale: float,
        offsets: Array,
        fallback: ProductStrategy,
    ) -> None:
        super().__init__(float_strategy, profile, centre)
        self._quantization_scale = quantization_scale
        self._offsets = offsets
        self._fallback = fallback
        self._factor = (quantization_scale * self.kernel.scale) ** 2

    def prepare_fastest_rows(
        self, backend: Backend, data: Any, rows: np.ndarray | None = None
    ) -> PreparedRows:
        try:
            return super().prepare_fastest_rows(backend, data, rows)
        except NotQuantizedError:
            pass  # its traceback holds the prepared rows until the handler ends
        return self._fallback.prepare_rows(backend, data, backend.xp.float32, rows)

    def _prepare_values(
        self, backend: Backend, data: Any, dtype: Any, rows: np.ndarray | None
    ) -> tuple[Array, Array]:
        values, norms = super()._prepare_values(backend, data, dtype, rows)
        if np.isnan(backend.to_host(norms)).any():
            raise NotQuantizedError
        return values, norms

    def _get_preparation_kernel(self) -> tuple[str, tuple]:
        max_squared_norm = quantization.REFERENCE_NORM**2 / self._factor
        max_deviation = quantization.get_max_deviation(self.kernel, self._quantization_scale)
        scalars = self._quantization_scale, self._factor, max_deviation, max_squared_norm
        return "prepare_quantized_rows", (self._offsets, *map(float64, scalars))

    def project_rows(self, backend: Backend, values: Array, directions: np.ndarray) -> np.ndarray:
        # The offsets shift all projections equally, which does not affect their differences.
        return self._project_segment(backend, values, directions, 0) * self._factor**0.5

    def compute_z_errors(self, operand: Operand, norms: np.ndarray) -> np.ndarray:
        return quantization.compute_z_errors(self.kernel, self._quantization_scale, norms)
