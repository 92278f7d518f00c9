"""The product strategy for wide rows of low density. They are prepared on the host, as CSR."""

from functools import singledispatch
from typing import Any

import numpy as np
from scipy import sparse

from gpusmo.backend import Array, Backend
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.dense_strategy import compute_median_row
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.operand import Operand, RawRows
from gpusmo.kernels.product_strategy import ProductStrategy, estimate_summation_errors
from gpusmo.kernels.statistics import sum_csr_rows


class SparseStrategy(ProductStrategy):
    is_packed = True

    def __init__(self, kernel: Kernel, profile: DataProfile) -> None:
        super().__init__(kernel, profile)
        self.terms_per_value = int(self.column_count * 2 * profile.density)
        self.values_per_row = 2 * self.terms_per_value
        self.scratch_values_per_row = 4 * self.terms_per_value
        # Only columns with no zeros are centred, which preserves the sparsity.
        sample = profile.sample
        has_no_zeros = np.bincount(sample.indices) == sample.shape[0]
        centred_columns = np.flatnonzero(has_no_zeros & kernel.is_radial)
        medians = compute_median_row(sample[:, centred_columns].toarray())
        self._centre = sparse.csr_matrix(
            (medians, centred_columns, [0, len(centred_columns)]), (1, self.feature_count)
        )

    def _prepare_values(
        self, backend: Backend, data: RawRows, dtype: Any, row_indices: np.ndarray | None
    ) -> tuple[sparse.csr_matrix, Array]:
        assert self._used_columns
        if not sparse.issparse(data):
            data = sparse.csr_matrix(backend.to_host(data))
        if row_indices is not None:
            data = data[row_indices]
        values, unused_norms = self._used_columns.select_columns(data)
        ones = np.ones((len(unused_norms), 1))
        if self._centre.nnz:
            values = values - sparse.csr_matrix(ones) @ self._centre
            values.sort_indices()
        scale = self.kernel.scale
        values.data *= scale
        norms = sum_csr_rows(values.data**2, values.indptr) + unused_norms * scale**2
        if self.kernel.is_radial:
            norm_columns = sparse.csr_matrix(np.column_stack([ones, -0.5 * norms]))
            values = sparse.hstack([values, norm_columns], "csr")
        host_dtype = f"f{backend.get_itemsize(dtype)}"
        return values.astype(host_dtype, copy=False), backend.asarray(norms.astype(host_dtype))

    def make_left_operand(self, backend: Backend, values: sparse.csr_matrix) -> Any:
        if self.kernel.is_radial:  # swap the last two columns
            last_column = values.shape[1] - 1
            indices = values.indices
            indices = np.where(indices >= last_column - 1, 2 * last_column - 1 - indices, indices)
            values = sparse.csr_matrix((values.data, indices, values.indptr), values.shape)
        return backend.pack_sparse_left(values)

    def pack_right_operand(self, backend: Backend, values: sparse.csr_matrix) -> Any:
        return backend.pack_sparse_right(values)

    def multiply_operands(self, backend: Backend, left: Any, right: Operand) -> Array:
        return backend.multiply_sparse(left, right.packed)

    def project_rows(
        self, backend: Backend, values: sparse.csr_matrix, directions: np.ndarray
    ) -> np.ndarray:
        return values @ directions

    def compute_z_errors(self, operand: Operand, norms: np.ndarray) -> np.ndarray:
        return estimate_summation_errors(norms / 2, np.diff(operand.values.indptr))


@singledispatch
def create_sparse_strategy(
    backend: Backend, kernel: Kernel, profile: DataProfile
) -> SparseStrategy:
    """Return the strategy that is registered for `backend`, as `create_dense_strategy` does."""
    return SparseStrategy(kernel, profile)
