"""Statistics of the rows that a kernel is computed against, which select a `ProductStrategy`."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from gpusmo.backend import Backend, ceil_div
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.large_range import find_large_range_columns, split_columns
from gpusmo.kernels.operand import RawRows, select_host_rows
from gpusmo.kernels.statistics import sum_csr_rows

_SAMPLE_ROWS = 255
# A hypersparse matrix has more columns than this many per entry, plus the second number.
_HYPERSPARSE_COLUMNS_PER_ENTRY = 16
_HYPERSPARSE_MIN_COLUMNS = 1 << 12


def is_hypersparse(data: RawRows) -> bool:
    """Return whether `data` is so sparse that work proportional to its width would dominate."""
    if not sparse.issparse(data):
        return False
    return data.shape[1] > _HYPERSPARSE_COLUMNS_PER_ENTRY * data.nnz + _HYPERSPARSE_MIN_COLUMNS


class UsedColumns:
    """The columns in which a CSR matrix has entries. Others add to norms, but to no product."""

    def __init__(self, reference: sparse.csr_matrix) -> None:
        indices = reference.indices if reference.nnz else np.zeros(1, np.int32)
        self._compact_indices: np.ndarray | None = None  # by original column; -1 if unused
        if is_hypersparse(reference):
            self.columns = np.unique(indices)
        else:  # a lookup table is faster than a binary search
            self.columns = np.flatnonzero(np.bincount(indices))
            self._compact_indices = np.full(self.columns[-1] + 2, -1, np.int32)
            self._compact_indices[self.columns] = np.arange(len(self.columns))

    def select_columns(
        self, data: sparse.csr_matrix, power: int = 2
    ) -> tuple[sparse.csr_matrix, np.ndarray]:
        """Return the used columns in float64, and each row's sum of |x|^`power` over the others."""
        if self._compact_indices is None:
            indices = np.searchsorted(self.columns, data.indices).astype(np.int32)
            indices[self.columns.take(indices, mode="clip") != data.indices] = -1
        else:
            indices = self._compact_indices.take(data.indices, mode="clip")
        is_used = indices >= 0
        values = data.data.astype(np.float64)
        indptr = np.append(0, np.cumsum(is_used))[data.indptr]
        shape = data.shape[0], len(self.columns)
        selected = sparse.csr_matrix((values[is_used], indices[is_used], indptr), shape)
        return selected, sum_csr_rows(np.abs(values[~is_used]) ** power, data.indptr - indptr)


class DataProfile(NamedTuple):
    reference: RawRows  # all rows, with zeros in the large-range columns
    large_range_columns: np.ndarray | None
    used_columns: UsedColumns | None  # for wide sparse data
    sample: RawRows  # evenly spaced rows on the host; CSR if the rows are to stay sparse
    density: float  # the fraction of values that are not zero

    @classmethod
    def from_data(
        cls, backend: Backend, kernel: Kernel, reference: RawRows, norm_limit: float
    ) -> "DataProfile":
        """Profile the rows `reference`; see `find_large_range_columns` for `norm_limit`."""
        large_range_columns = find_large_range_columns(backend, reference, kernel, norm_limit)
        if large_range_columns is not None:
            reference = split_columns(backend, reference, large_range_columns)[0]
        row_count = reference.shape[0]
        sample_indices = np.arange(0, row_count, ceil_div(row_count, _SAMPLE_ROWS))
        sample = select_host_rows(backend, reference, sample_indices)
        if not sparse.issparse(reference):
            density = np.count_nonzero(sample) / sample.size
            return cls(reference, large_range_columns, None, sample, density)

        tuning = backend.tuning
        used_columns = None
        if reference.shape[1] > tuning.max_dense_features:
            used_columns = UsedColumns(reference)
            sample = used_columns.select_columns(sample)[0]
        density = reference.nnz / max(1, row_count * sample.shape[1])
        if sample.shape[1] <= tuning.max_dense_features or density >= tuning.max_sparse_density:
            sample = sample.toarray()
        return cls(reference, large_range_columns, used_columns, sample, density)
