"""The GPU's product strategy for dense rows, and its choice of a tensor-core strategy."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from gpusmo.backend import Array, Backend, TileTarget
from gpusmo.backend.tuning import FAST_FLOAT64_SLOWDOWN
from gpusmo.devices.cuda import tensor_cores
from gpusmo.devices.cuda.epilogue import apply_epilogue
from gpusmo.devices.cuda.launch import choose_thread_count, launch_kernel
from gpusmo.devices.cuda.tensor_cores import QuantizedProduct, SplitProduct
from gpusmo.kernels import quantization
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.dense_strategy import DenseStrategy
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.operand import Operand
from gpusmo.kernels.product_strategy import PreparedRows, ProductStrategy

# With fewer features, the two products of a `SplitProduct` are limited by memory bandwidth.
_MIN_SPLIT_FEATURES = 128
_SPLIT_BYTES_PER_VALUE = 6  # against 4 in float32
_MAX_SPLIT_FRACTION = 0.25  # of the free memory
_MAX_PREPARE_THREADS = 128  # as in prepare_rows.cu


class CudaDenseProduct(DenseStrategy):
    """cuBLAS products in float32 or float64. `prepare_fastest_rows` may choose tensor cores."""

    def __init__(
        self,
        backend: Backend,
        kernel: Kernel,
        profile: DataProfile,
        has_tensor_cores: Callable[[], bool],
    ) -> None:
        super().__init__(backend, kernel, profile)
        self.fuses_exp = kernel.is_gaussian and profile.large_range_columns is None
        feature_count = self.feature_count
        centre = np.zeros(feature_count) if self.centre is None else self.centre.astype(np.float64)
        self._device_centre = backend.asarray(centre)
        left_columns = np.r_[:feature_count, self.column_count - 1, feature_count]
        self._left_columns = backend.asarray(left_columns)  # the last two are swapped

        self._profile = profile._replace(reference=None, sample=profile.sample[:0])
        self._quantization_scale: float | None = None
        self._can_split = False
        tuning = backend.tuning
        # The linear kernel's products are with weighted sums of rows, which are not prepared rows.
        if (
            tuning.max_fused_features < feature_count <= tensor_cores.MAX_FEATURES
            and profile.large_range_columns is None
            and not kernel.is_linear
            and has_tensor_cores()
        ):
            # Only GPUs with fast float64 have tensor cores of over three times their float32 rate.
            has_fast_float64 = tuning.float64_slowdown <= FAST_FLOAT64_SLOWDOWN
            self._can_split = has_fast_float64 and feature_count >= _MIN_SPLIT_FEATURES
            sample = profile.sample[: quantization.SAMPLE_ROWS] - centre
            self._quantization_scale = quantization.find_quantization_scale(
                sample, kernel, 2 * tensor_cores.MAX_EXACT_INTEGER
            )
        if self._quantization_scale is not None:
            self._offsets = backend.asarray(self._compute_offsets(profile.sample, centre))

    def _compute_offsets(self, sample: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """Return each column's mid-range level, if that keeps all norms in range, or else zeros."""
        low = (sample.min(axis=0) - centre) / self._quantization_scale
        high = (sample.max(axis=0) - centre) / self._quantization_scale
        is_in_range = np.linalg.norm(high - low) / 2 < tensor_cores.MAX_EXACT_NORM
        if is_in_range and self.kernel.is_radial:
            return np.round((low + high) / 2)
        return np.zeros_like(centre)

    def prepare_fastest_rows(
        self, backend: Backend, data: Any, rows: np.ndarray | None = None
    ) -> PreparedRows:
        """Use a quantized product if the rows allow, or else a split product, or else float32."""
        if self._quantization_scale is None and not self._can_split:
            return super().prepare_fastest_rows(backend, data, rows)
        float_strategy = copy(self)  # the last fallback, which must not try the others again
        float_strategy._quantization_scale = None
        float_strategy._can_split = False
        arguments = float_strategy, self._profile, self._device_centre
        strategy: ProductStrategy = float_strategy
        split_bytes = _SPLIT_BYTES_PER_VALUE * data.shape[0] * self.feature_count
        if self._can_split and split_bytes <= _MAX_SPLIT_FRACTION * backend.get_free_bytes():
            strategy = SplitProduct(*arguments)
        if self._quantization_scale is not None:
            strategy = QuantizedProduct(
                *arguments, self._quantization_scale, self._offsets, fallback=strategy
            )
        return strategy.prepare_fastest_rows(backend, data, rows)

    def write_rows(
        self, backend: Backend, raw: Array, unused_norms: Array | None, values: Array, norms: Array
    ) -> None:
        """Write the rows in one launch and one pass, where the array API takes eight."""
        raw = raw if raw.dtype == np.float32 else raw.astype(np.float64, copy=False)
        if unused_norms is not None:
            norms[...] = unused_norms
        thread_count = choose_thread_count(self.feature_count, _MAX_PREPARE_THREADS)
        launch_kernel(
            "prepare_rows", (raw.dtype, values.dtype), len(raw), thread_count,
            raw, self._device_centre, np.float64(self.kernel.scale), self.feature_count,
            self.column_count, np.int32(unused_norms is not None), values, norms,
        )  # fmt: skip

    def make_left_operand(self, backend: Backend, values: Array) -> Array:
        """Swap the columns in one launch, where a copy and two assignments would take three."""
        return values.take(self._left_columns, axis=-1) if self.kernel.is_radial else values

    def compute_gaussian(
        self, backend: Backend, left: Array, right: Operand, target: TileTarget | None = None
    ) -> Array:
        z = self.multiply_operands(backend, left, right)
        return apply_epilogue(backend, z, z.shape[-1], target, applies_exp=True)
