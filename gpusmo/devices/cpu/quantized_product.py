"""The int16 product for quantized data: pixels, counts, indicators and 8-bit codes.

Each value of such data is an integer *level* times one quantization scale. As int16 levels, rows
take half the memory of float32, and their dot products are exact and twice as fast. Every row is
checked, and no value is rounded by more than float32 would round it.

For a radial kernel, a row q of levels gets four more columns, with |q|^2 = high B + low:

    right operand    q    high  low  -B    -1
    left operand   2 q    -B    -1   high  low

so that the product is -|q - q'|^2.
"""

from typing import Any

import numpy as np

from gpusmo.backend import Array, Backend, TileTarget
from gpusmo.devices.cpu.loop_selection import load_numba_module
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.dense_strategy import DenseStrategy
from gpusmo.kernels.operand import Operand
from gpusmo.kernels.product_strategy import PreparedRows, ProductStrategy
from gpusmo.kernels.quantization import REFERENCE_NORM, compute_z_errors, get_max_deviation

MAX_LEVEL_NORM = 1 << 14  # B. With |q| below it, columns fit 16 bits and products 32


class _NotQuantizedError(Exception):
    """Some row is not an integer multiple of the quantization scale, or its norm is too large."""


def round_rows_in_numpy(rows: Array, factor: float, levels: Array) -> tuple[Array, Array]:
    """Round `factor * rows` into the leading columns of `levels`, which may overflow.

    Returns each row's squared norm after rounding, and the square of the distance that it moved.
    """
    residuals = rows * factor
    rounded = np.round(residuals)
    residuals -= rounded
    with np.errstate(invalid="ignore"):
        levels[:, : rows.shape[1]] = rounded
    rounded = rounded.astype(np.float64, copy=False)
    # `np.vecdot` would hold the GIL on few rows.
    return np.einsum("ij,ij->i", rounded, rounded), np.einsum("ij,ij->i", residuals, residuals)


class QuantizedProduct(ProductStrategy):
    """Replaces the float32 product of `fallback`, unless some row is not quantized."""

    is_packed = True

    def __init__(
        self,
        fallback: DenseStrategy,
        profile: DataProfile,
        quantization_scale: float,
        uses_panels: bool,
    ) -> None:
        super().__init__(fallback.kernel, profile)
        self._fallback = fallback
        self.quantization_scale = quantization_scale
        self._uses_panels = uses_panels
        self.fuses_store = self.kernel.is_gaussian and not uses_panels
        # The squared length of one level, after the kernel's scaling.
        self._squared_scale = (quantization_scale * self.kernel.scale) ** 2
        # The count is even, since the product takes two columns at a time.
        self.column_count = self.feature_count + self.feature_count % 2
        if self.kernel.is_radial:
            self.column_count += 4
        self.terms_per_value = fallback.terms_per_value // 2
        self.values_per_row = fallback.values_per_row
        self.scratch_values_per_row = fallback.scratch_values_per_row

    def prepare_fastest_rows(
        self, backend: Backend, data: Any, rows: np.ndarray | None = None
    ) -> PreparedRows:
        try:
            return self.prepare_rows(backend, data, np.float32, rows)
        except _NotQuantizedError:
            return self._fallback.prepare_rows(backend, data, np.float32, rows)

    def _prepare_values(
        self, backend: Backend, data: Any, dtype: Any, rows: np.ndarray | None
    ) -> tuple[Array, Array]:
        row_count = data.shape[0] if rows is None else len(rows)
        values = np.zeros((row_count, self.column_count), np.int16)
        norms = np.empty(row_count, np.float32)
        is_quantized = True  # a flag, since an exception would cancel all tasks of the thread pool

        def write_chunk(chunk: slice, raw: np.ndarray, unused_norms: np.ndarray | None) -> None:
            nonlocal is_quantized
            if not is_quantized:
                return
            uses_other_columns = unused_norms is not None and unused_norms.any()
            if uses_other_columns or not self._quantize_rows(
                backend, raw, values[chunk], norms[chunk]
            ):
                is_quantized = False

        self._fallback.process_chunks(backend, data, rows, write_chunk)
        if not is_quantized:
            raise _NotQuantizedError
        return values, norms

    def _quantize_rows(self, backend: Backend, raw: Array, values: Array, norms: Array) -> bool:
        """Fill `values` and `norms` from the rows `raw`. Return False if any is not quantized."""
        centred = self._fallback.centre_rows(backend, raw, np.float32)
        # Compiling the loop pays only in the long jobs that use panels.
        round_rows = (
            load_numba_module("levels").round_rows if self._uses_panels else round_rows_in_numpy
        )
        squared_norms, squared_deviations = round_rows(centred, 1 / self.quantization_scale, values)
        max_deviation = get_max_deviation(self.kernel, self.quantization_scale)
        capped_norms = np.minimum(squared_norms, REFERENCE_NORM**2 / self._squared_scale)
        is_exact = squared_deviations <= max_deviation**2 * capped_norms
        if not (is_exact & (squared_norms < MAX_LEVEL_NORM**2)).all():
            return False
        norms[:] = squared_norms * self._squared_scale
        if self.kernel.is_radial:
            values[:, -4], values[:, -3] = divmod(squared_norms.astype(np.int64), MAX_LEVEL_NORM)
            values[:, -2:] = -MAX_LEVEL_NORM, -1
        return True

    def make_left_operand(self, backend: Backend, values: Array) -> Any:
        left = values
        if self.kernel.is_radial:
            left = 2 * values
            left[:, -4:-2] = values[:, -2:]
            left[:, -2:] = values[:, -4:-2]
        if self._uses_panels:
            return load_numba_module("panels").pack_dense_left(left)
        return load_numba_module("sparse").pack_left(left)

    def pack_right_operand(self, backend: Backend, values: Array) -> Any:
        if self._uses_panels:
            return load_numba_module("panels").pack_dense_right(values)
        return load_numba_module("sparse").pack_right(values, backend.map)

    def multiply_operands(self, backend: Backend, left: Any, right: Operand) -> Array:
        factor = self._squared_scale / 2 if self.kernel.is_radial else self._squared_scale
        if self._uses_panels:
            return load_numba_module("panels").multiply_dense(left, right.packed, factor)
        return load_numba_module("sparse").multiply_packed(left, right.packed, factor)

    def store_gaussian(self, left: Any, right: Operand, target: TileTarget) -> None:
        loops = load_numba_module("rows")
        loops.store_gaussian(left, right.packed, self._squared_scale / 2, target)

    def project_rows(self, backend: Backend, values: Array, directions: np.ndarray) -> np.ndarray:
        return values.astype(np.float32) @ (directions * np.float32(self._squared_scale**0.5))

    def compute_z_errors(self, operand: Operand, norms: np.ndarray) -> np.ndarray:
        return compute_z_errors(self.kernel, self.quantization_scale, norms)
