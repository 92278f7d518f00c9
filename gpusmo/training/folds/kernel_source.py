"""The kernel matrices of the folds of one data set, from a single matrix product.

With gamma="scale" every fold has a gamma of its own. The argument z of a kernel is proportional to
gamma, so a fold's matrix is the kernel function of a multiple of the same z.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse

from gpusmo.backend import Array, Backend
from gpusmo.gram.matrix import DType
from gpusmo.kernels import rounding
from gpusmo.kernels.data_profile import UsedColumns, is_hypersparse
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.product_strategy import estimate_summation_errors
from gpusmo.kernels.statistics import compute_min_max, require_finite
from gpusmo.kernels.tiles import Tiler, create_product_strategy, split_range
from gpusmo.training.kernel_spec import KernelSpec

_FLOAT64_ROUNDOFFS = 8  # of a kernel value, for each unit of `Kernel.compute_sensitivity`
# z, the ratio of gammas and their product are each rounded once, and |z| exp(z) is at most 1 / e.
_FLOAT32_ARGUMENT_ROUNDOFFS = 3 / math.e
_MAX_EXP_ERROR_FACTOR = 4  # the largest error of `exp`, over `Backend.exp_error`
_MOMENT_CHUNK_VALUES = 1 << 20


def compute_fold_gammas(spec: KernelSpec, data: Any, train_counts: np.ndarray) -> np.ndarray:
    """Return each fold's gamma. `train_counts[f, i]` is how often fold f trains on row i."""
    feature_count = data.shape[1]
    if not spec.uses_variance:
        return np.full(len(train_counts), spec.compute_gamma(feature_count, 1.0))
    row_means, row_variances = _compute_row_moments(data)
    fractions = train_counts / train_counts.sum(axis=1, keepdims=True)
    # The means are relative to one of the fold's own, so that constant data has the variance 0.
    deviations = row_means - row_means[train_counts.argmax(axis=1), None]
    deviations -= np.vecdot(fractions, deviations)[:, None]
    variances = np.vecdot(fractions, row_variances + deviations**2)
    return np.array([spec.compute_gamma(feature_count, value) for value in variances.tolist()])


def _compute_row_moments(data: Any) -> np.ndarray:
    """Return the means and the variances of the rows of `data`, as two rows."""
    row_count, feature_count = data.shape
    if sparse.issparse(data):
        stored_counts = np.diff(data.indptr)
        rows = np.repeat(np.arange(row_count), stored_counts)
        means = np.bincount(rows, data.data, row_count) / feature_count
        squares = np.bincount(rows, (data.data - means[rows]) ** 2, row_count)
        squares = squares + (feature_count - stored_counts) * means**2
        return np.array([means, squares / feature_count])
    moments = np.empty((2, row_count))
    for start, stop in split_range(row_count, 1 + _MOMENT_CHUNK_VALUES // feature_count):
        chunk = data[start:stop]
        shifted = np.subtract(chunk, chunk[:, :1], dtype=np.float64)
        moments[:, start:stop] = chunk[:, 0] + shifted.mean(axis=1), shifted.var(axis=1)
    return moments


class KernelSource:
    """Writes the kernel matrix of `data` for any gamma up to that of `kernel`."""

    def __init__(
        self, backend: Backend, kernel: Kernel, data: Any, has_one_gamma: bool, scratch_bytes: int
    ) -> None:
        """Compute z, or with `has_one_gamma` K itself. Raise `ValueError` for invalid `data`."""
        self._backend = backend
        self._kernel = kernel
        self._has_one_gamma = has_one_gamma
        if is_hypersparse(data):
            data = UsedColumns(data).select_columns(data)[0]
        if not sparse.issparse(data):
            data = backend.upload_data(data)
        require_finite(backend, data)
        row_count = data.shape[0]
        self._values = backend.zeros((row_count + 1, row_count + 1), backend.xp.float64)
        self._float32_values: Array | None = None
        if kernel.is_precomputed:
            self._values[:-1, :-1] = data.mT  # a test row's values are read from its column
            self.largest_value = float(np.abs(compute_min_max(backend, data)).max())
            sensitivity = self.largest_value
        else:
            norms, term_count = self._compute_product(data, scratch_bytes)
            self.largest_value = float(kernel.compute_value_bound(norms).max())
            sensitivities = estimate_summation_errors(kernel.compute_sensitivity(norms), term_count)
            sensitivity = float(sensitivities.max())
        self.float64_error = _FLOAT64_ROUNDOFFS * rounding.get_unit_roundoff(8) * sensitivity

    @property
    def float32_error(self) -> float:
        """A bound on the error of a float32 kernel value; infinity unless K is exp(z)."""
        if not (self._kernel.is_gaussian or self._kernel.difference):
            return np.inf
        roundoffs = _FLOAT32_ARGUMENT_ROUNDOFFS + _MAX_EXP_ERROR_FACTOR * self._backend.exp_error
        return self.float64_error + roundoffs * rounding.get_unit_roundoff(4)

    def write_matrices(self, gammas: np.ndarray, matrices: Array) -> None:
        """Write the padded matrix for each of `gammas` along the first axis of `matrices`."""
        backend = self._backend
        values = self._get_values(matrices.dtype)
        if self._has_one_gamma:
            matrices[...] = values
            return
        ratios = backend.asarray(gammas / self._kernel.gamma, matrices.dtype)
        stride = values.shape[0]
        matrices_per_tile = max(1, backend.tuning.tile_values // stride**2)
        row_ranges = split_range(stride, max(1, backend.tuning.tile_values // stride))
        for start, stop in split_range(len(gammas), matrices_per_tile):
            for first_row, end_row in row_ranges:
                z = values[first_row:end_row, :] * ratios[start:stop, None, None]
                tile = self._kernel.compute_values(backend, backend.xp.reshape(z, (-1, stride)))
                matrices[start:stop, first_row:end_row, :] = backend.xp.reshape(tile, z.shape)
        matrices[:, -1, :] = 0.0
        matrices[:, :, -1] = 0.0

    def _get_values(self, dtype: DType) -> Array:
        if dtype == self._values.dtype:
            return self._values
        if self._float32_values is None:
            self._float32_values = self._backend.xp.astype(self._values, dtype)
        return self._float32_values

    def _compute_product(self, data: Any, scratch_bytes: int) -> tuple[np.ndarray, int]:
        """Fill `_values`. Return the prepared rows' norms, and the terms in a product of two."""
        backend = self._backend
        strategy = create_product_strategy(backend, self._kernel, data).get_unpacked_strategy()
        _, operand, norms = strategy.prepare_rows(backend, data, backend.xp.float64)
        tiler = Tiler(backend, strategy, scratch_bytes)
        right = tiler.make_right_operand(operand)
        compute_tile = tiler.compute_tile if self._has_one_gamma else tiler.compute_arguments
        row_count = data.shape[0]
        rows_per_tile = max(1, min(tiler.rows_per_tile, tiler.values_per_tile // row_count))
        for start, stop in split_range(row_count, rows_per_tile):
            left = tiler.make_left_operand(operand.slice_rows(start, stop))
            self._values[start:stop, :-1] = compute_tile(left, right)
        return backend.to_host(norms), strategy.terms_per_value
