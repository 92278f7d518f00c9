"""The CPU's product strategy for dense rows: BLAS, or a packed product that skips zeros.

The values of the data decide, and not whether it came as an array or as a sparse matrix.
"""

from copy import copy
from typing import Any

import numpy as np

from gpusmo.backend import Array, Backend, TileTarget
from gpusmo.devices.cpu.loop_selection import load_numba_module
from gpusmo.devices.cpu.quantized_product import MAX_LEVEL_NORM, QuantizedProduct
from gpusmo.devices.cpu.tuning import CpuTuning
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.dense_strategy import DenseStrategy
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.operand import Operand
from gpusmo.kernels.product_strategy import PreparedRows, ProductStrategy, estimate_summation_errors
from gpusmo.kernels.quantization import SAMPLE_ROWS, find_quantization_scale

# Up to this many features the packed product is faster even with no zeros: an outer iteration needs
# about a hundred rows, and BLAS loses a third of its rate on so few [fashion-60k-standard].
_MAX_PACKED_FEATURES = 4096
_MAX_PANEL_FEATURES = 2048  # a wider panel would not stay in a core's L2 cache
# The number of terms in one partial sum, which sets the rounding error of a product.
_PACKED_BLOCK_TERMS = 64
_BLAS_BLOCK_TERMS = 1024  # an upper bound: BLAS takes blocks of 256 to 768 terms that fit its cache


class CpuDenseProduct(DenseStrategy):
    """Selects among BLAS, the packed float product and `QuantizedProduct`, from the `profile`."""

    def __init__(
        self, backend: Backend, kernel: Kernel, profile: DataProfile, tuning: CpuTuning
    ) -> None:
        super().__init__(backend, kernel, profile)
        is_wide = self.feature_count > tuning.max_narrow_features
        skips_zeros = is_wide and profile.density < tuning.max_skip_zeros_density
        self.is_packed = skips_zeros or (is_wide and self.feature_count <= _MAX_PACKED_FEATURES)
        self.fuses_store = self.is_packed and kernel.is_gaussian and not self.uses_differences
        self._suits_panels = skips_zeros and self.feature_count <= _MAX_PANEL_FEATURES
        self._uses_panels = False
        self._shift: np.ndarray | None = None
        self._shift_norm = 0.0
        if skips_zeros:
            self.terms_per_value = int(self.column_count * min(1, 2 * profile.density))
            if kernel.is_radial:
                self._preserve_zeros(profile.sample)
        if self.is_packed:
            self.values_per_row += 2 * self.terms_per_value
        self.scratch_values_per_row = 4 * (self.terms_per_value + self.column_count)

        # A model keeps its strategy, which must therefore not hold the data.
        self._profile = profile._replace(reference=None, sample=profile.sample[:0])
        self._quantization_scale: float | None = None
        if (
            is_wide
            and tuning.has_fast_int16_products
            and profile.large_range_columns is None
            and not kernel.is_linear  # it multiplies by weighted sums of rows, never quantized
        ):
            sample = self.centre_rows(backend, profile.sample[:SAMPLE_ROWS], np.float64)
            self._quantization_scale = find_quantization_scale(sample, kernel, MAX_LEVEL_NORM)

    def _preserve_zeros(self, sample: np.ndarray) -> None:
        """Centre only the columns in which `sample` has no zeros.

        The rest of the centre becomes a shift of the left operand. That keeps the partial sums of a
        product, and so its rounding error, nearly as small as full centring does.
        """
        centre = self.centre
        assert centre is not None
        has_no_zeros = (sample != 0).all(axis=0)
        self.centre = np.where(has_no_zeros, centre, 0) if has_no_zeros.any() else None
        self._shift = np.where(has_no_zeros, 0, centre * self.kernel.scale).astype(np.float32)
        self._shift_norm = float(np.linalg.norm(self._shift.astype(np.float64)))

    def prepare_fastest_rows(
        self, backend: Backend, data: Any, rows: np.ndarray | None = None
    ) -> PreparedRows:
        if self._quantization_scale is None:
            return super().prepare_fastest_rows(backend, data, rows)
        # The fallback is a copy that does not try quantization again.
        fallback = copy(self)
        fallback._quantization_scale = None
        quantized = QuantizedProduct(
            fallback, self._profile, self._quantization_scale, self._uses_panels
        )
        return quantized.prepare_fastest_rows(backend, data, rows)

    def get_unpacked_strategy(self) -> ProductStrategy:
        if not self.is_packed:
            return self
        unpacked = copy(self)
        unpacked.is_packed = unpacked.fuses_store = False
        return unpacked

    def get_streaming_strategy(self) -> ProductStrategy:
        if not self._suits_panels:
            return self
        streaming = copy(self)
        streaming._uses_panels = True
        streaming.fuses_store = False
        return streaming

    def _compute_squared_norms(self, backend: Backend, scaled: Array) -> Array:
        shifted = scaled if self._shift is None else scaled - self._shift
        return np.vecdot(shifted, shifted)

    def make_left_operand(self, backend: Backend, values: Array) -> Any:
        if self._uses_panels:  # the shift would fill in zeros, so the right operand takes it
            return load_numba_module("panels").pack_dense_left(values)
        left = self._shift_rows(backend, values)
        return load_numba_module("sparse").pack_left(left) if self.is_packed else left

    def _shift_rows(self, backend: Backend, values: Array) -> Array:
        """Return rows whose products with unchanged prepared rows are z."""
        left = super().make_left_operand(backend, values)
        if self._shift is not None:  # (x - s) . (y - s) = (x - s) . y - (x - s) . s
            left[..., :-2] -= self._shift
            # In float32, this term's error would be the same along a whole row of K and accumulate.
            left[..., -2] -= left[..., :-2].astype(np.float64) @ self._shift
        return left

    def pack_right_operand(self, backend: Backend, values: Array) -> Any:
        if self._uses_panels:
            return load_numba_module("panels").pack_dense_right(self._shift_rows(backend, values))
        if self.is_packed:
            return load_numba_module("sparse").pack_right(values, backend.map)
        return None

    def multiply_operands(self, backend: Backend, left: Any, right: Operand) -> Array:
        if self._uses_panels:
            return load_numba_module("panels").multiply_dense(left, right.packed)
        if self.is_packed:
            return load_numba_module("sparse").multiply_packed(left, right.packed, 1.0)
        return left @ right.values.mT

    def store_gaussian(self, left: Any, right: Operand, target: TileTarget) -> None:
        load_numba_module("rows").store_gaussian(left, right.packed, 1.0, target)

    def compute_z_errors(self, operand: Operand, norms: np.ndarray) -> np.ndarray:
        block_terms = _PACKED_BLOCK_TERMS if self.is_packed else _BLAS_BLOCK_TERMS
        block_count = self.column_count // block_terms
        sequential_terms = min(self.column_count, block_terms + block_count)
        magnitudes = norms / 2 + np.sqrt(norms) * self._shift_norm
        return estimate_summation_errors(magnitudes, sequential_terms)
