"""The product strategy that stores rows densely, whether the input is dense or sparse."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from gpusmo.backend import Array, Backend
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.operand import Operand, RawRows, select_rows
from gpusmo.kernels.product_strategy import ProductStrategy


def compute_median_row(sample: np.ndarray) -> np.ndarray:
    """Return each column's upper median. Unlike the mean it is robust, and exact."""
    sample = sample if sample.dtype == np.float32 else sample.astype(np.float64)
    return np.sort(sample, axis=0)[len(sample) // 2].copy()


class DenseStrategy(ProductStrategy):
    def __init__(self, backend: Backend, kernel: Kernel, profile: DataProfile) -> None:
        super().__init__(kernel, profile)
        self.terms_per_value = self.column_count
        self.values_per_row = self.column_count
        self.scratch_values_per_row = 8 * self.column_count
        self.centre = compute_median_row(profile.sample) if kernel.is_radial else None  # host

    def _prepare_values(
        self, backend: Backend, data: RawRows, dtype: Any, row_indices: np.ndarray | None
    ) -> tuple[Array, Array]:
        row_count = data.shape[0] if row_indices is None else len(row_indices)
        values = backend.empty((row_count, self.column_count), dtype)
        norms = backend.empty(row_count, dtype)

        def write_chunk(chunk: slice, raw_rows: Array, unused_norms: np.ndarray | None) -> None:
            if unused_norms is not None:
                unused_norms = backend.asarray(unused_norms * self.kernel.scale**2, dtype)
            self.write_rows(backend, raw_rows, unused_norms, values[chunk, :], norms[chunk])

        self.process_chunks(backend, data, row_indices, write_chunk)
        return values, norms

    def write_rows(
        self,
        backend: Backend,
        raw_rows: Array,
        unused_norms: Array | None,
        values: Array,
        norms: Array,
        /,
    ) -> None:
        """Fill `values` and `norms`. `unused_norms` is what the unused columns add to `norms`."""
        scaled = self.centre_rows(backend, raw_rows, values.dtype) * self.kernel.scale
        scaled = backend.xp.astype(scaled, values.dtype, copy=False)
        values[:, : self.feature_count] = scaled
        used_norms = self._compute_squared_norms(backend, scaled)
        norms[...] = used_norms + (0.0 if unused_norms is None else unused_norms)
        if self.kernel.is_radial:
            values[:, -2] = 1.0
            values[:, -1] = -0.5 * norms

    def _compute_squared_norms(self, backend: Backend, scaled: Array) -> Array:
        return backend.xp.vecdot(scaled, scaled)

    def centre_rows(self, backend: Backend, raw_rows: Array, dtype: Any) -> Array:
        """Subtract the centre, with at most one rounding to `dtype`.

        Float32 arithmetic achieves that only if both operands are float32.
        """
        xp = backend.xp
        centre = None if self.centre is None else backend.asarray(self.centre)
        is_float32 = raw_rows.dtype == dtype == xp.float32
        is_float32 = is_float32 and (centre is None or centre.dtype == dtype)
        values = xp.astype(raw_rows, xp.float32 if is_float32 else xp.float64, copy=False)
        return values if centre is None else values - centre

    def process_chunks(
        self,
        backend: Backend,
        data: RawRows,
        row_indices: np.ndarray | None,
        on_chunk: Callable[[slice, Array, np.ndarray | None], None],
    ) -> None:
        """Call `on_chunk` for each chunk of the rows.

        It receives the chunk's slice, its used columns as a dense array, and its squared norms over
        the unused columns.
        """
        if self._used_columns and not sparse.issparse(data):
            data = sparse.csr_matrix(backend.to_host(data))
        row_count = data.shape[0] if row_indices is None else len(row_indices)
        chunk_size = max(16, backend.chunk_values // (2 * self.column_count + 16))

        def process_chunk(start: int) -> None:
            chunk = slice(start, min(start + chunk_size, row_count))
            if row_indices is None:
                raw_rows = data if row_count <= chunk_size else data[chunk, :]
            else:
                raw_rows = select_rows(backend, data, row_indices[chunk])
            unused_norms = None
            if self._used_columns:
                raw_rows, unused_norms = self._used_columns.select_columns(raw_rows)
            if sparse.issparse(raw_rows):
                raw_rows = backend.asarray(raw_rows.toarray())
            on_chunk(chunk, raw_rows, unused_norms)

        backend.map(process_chunk, range(0, row_count, chunk_size))

    def make_left_operand(self, backend: Backend, values: Array) -> Array:
        if not self.kernel.is_radial:
            return values
        left = backend.xp.asarray(values, copy=True)
        left[..., -2] = values[..., -1]
        left[..., -1] = 1.0
        return left

    def multiply_operands(self, backend: Backend, left: Array, right: Operand) -> Array:
        return left @ right.values.mT

    def project_rows(self, backend: Backend, values: Array, directions: np.ndarray) -> np.ndarray:
        return backend.to_host(values @ backend.asarray(directions, values.dtype))
