"""Products of sparse rows on a GPU: cuSPARSE multiplies one operand by a dense copy of the other.

A tile of kernel values is too dense for a sparse result.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpusmo.backend import Array
from gpusmo.imports import load_module


@dataclass(frozen=True)
class SparseRows:
    """A CSR matrix on the device, which may be a slice of the rows of a parent matrix."""

    matrix: Any
    host_indptr: np.ndarray  # a copy, so that slicing does not wait for the device
    flat_indices: Array  # of each value, in the flattened dense parent
    first_row: int = 0  # in the parent

    @classmethod
    def from_scipy(cls, matrix: Any) -> "SparseRows":
        """Upload a SciPy CSR matrix with no repeated indices."""
        matrix = matrix if matrix.has_sorted_indices else matrix.sorted_indices()
        rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        flat_indices = load_module("cupy").asarray(rows * matrix.shape[1] + matrix.indices)
        return cls(_create_device_csr(matrix), matrix.indptr, flat_indices)

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def __getitem__(self, rows: slice) -> "SparseRows":
        start, stop, _ = rows.indices(len(self))
        if stop - start == len(self):
            return self
        entries = slice(self.host_indptr[start], self.host_indptr[stop])
        indptr = self.host_indptr[start : stop + 1] - self.host_indptr[start]
        device_indptr = load_module("cupy").asarray(indptr)
        matrix = _create_device_csr(
            (self.matrix.data[entries], self.matrix.indices[entries], device_indptr),
            shape=(stop - start, self.matrix.shape[1]),
        )
        return SparseRows(matrix, indptr, self.flat_indices[entries], self.first_row + start)

    def astype(self, dtype: Any, copy: bool = True) -> "SparseRows":
        return replace(self, matrix=_create_device_csr(self.matrix.astype(dtype)))

    def to_dense(self, start: int, stop: int) -> Array:
        """Return the rows from `start` to `stop` as a dense array."""
        column_count = self.matrix.shape[1]
        entries = slice(self.host_indptr[start], self.host_indptr[stop])
        flat = load_module("cupy").zeros((stop - start) * column_count, self.matrix.dtype)
        first_index = (self.first_row + start) * column_count
        flat[self.flat_indices[entries] - first_index] = self.matrix.data[entries]
        return flat.reshape(-1, column_count)


def multiply_sparse_rows(left: SparseRows, right: SparseRows, max_dense_values: int) -> Array:
    """Return `left @ right.T`. The shorter operand is made dense, `max_dense_values` at a time."""
    if len(right) < len(left):
        return multiply_sparse_rows(right, left, max_dense_values).T
    chunk_rows = max(1, max_dense_values // left.matrix.shape[1])
    products = [
        (right.matrix @ left.to_dense(start, min(start + chunk_rows, len(left))).T).T
        for start in range(0, len(left), chunk_rows)
    ]
    return products[0] if len(products) == 1 else load_module("cupy").concatenate(products)


def _create_device_csr(source: Any, **options: Any) -> Any:
    matrix = load_module("cupyx.scipy.sparse").csr_matrix(source, **options)
    matrix.has_canonical_format = True  # or each product would check it, and wait
    return matrix
