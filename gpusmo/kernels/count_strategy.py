"""The strategy for the min-max kernel on small counts, as a sparse product of unary codes.

A column whose largest count in the profiled rows is m becomes m columns, in which a value x has the
digits clip(x - l, 0, 1) for l = 0, ..., m - 1. For a profiled count y and any x >= 0, the dot
product of their digits is min(x, y). With each row's sum as its squared norm, the Tanimoto formula
is then the min-max kernel.

It is valid only if one operand consists of profiled rows, so those must not be a sample.
"""

from typing import Any, Self

import numpy as np
from scipy import sparse

from gpusmo.backend import Array, Backend
from gpusmo.kernels.data_profile import DataProfile, UsedColumns
from gpusmo.kernels.formula import MinMax, Tanimoto
from gpusmo.kernels.operand import Operand, RawRows
from gpusmo.kernels.product_strategy import PreparedRows
from gpusmo.kernels.sparse_strategy import SparseStrategy
from gpusmo.kernels.statistics import convert_to_csr, require_nonnegative, sum_csr_rows

# Of the nonzero counts. With more digits than this, the loop over differences is as fast.
_MAX_MEAN_COUNT = 6
_MAX_COUNT = 1024  # bounds the digits of a row that is predicted
_MAX_EXACT_SUM = 1 << 23  # float32 adds two such row sums exactly


def _has_small_counts(values: np.ndarray) -> bool:
    return bool(
        values.min(initial=0) >= 0
        and values.max(initial=0) <= _MAX_COUNT
        and values.sum(dtype=np.float64) <= _MAX_MEAN_COUNT * np.count_nonzero(values)
        and np.array_equal(values, values.astype(np.int32))
    )


class CountStrategy(SparseStrategy):
    def __init__(self, profile: DataProfile, counts: sparse.csr_matrix) -> None:
        """`counts` is `profile.reference` as CSR."""
        self._count_columns = UsedColumns(counts)
        used_counts = self._count_columns.select_columns(counts)[0]
        self._max_counts = np.ones(used_counts.shape[1])
        np.maximum.at(self._max_counts, used_counts.indices, used_counts.data)
        self._digit_offsets = np.append(0, np.cumsum(self._max_counts)).astype(np.int64)
        digit_count = int(self._digit_offsets[-1])
        digit_profile = profile._replace(
            sample=sparse.csr_matrix((1, digit_count)),
            density=max(1, used_counts.data.sum() / counts.shape[0]) / digit_count,
        )
        super().__init__(Tanimoto(), digit_profile)

    @classmethod
    def from_profile(cls, backend: Backend, profile: DataProfile) -> Self | None:
        """Return the strategy, or None unless all profiled rows hold small counts."""
        sample = profile.sample
        if not _has_small_counts(sample.data if sparse.issparse(sample) else sample):
            return None  # without a CSR copy of all rows
        counts = convert_to_csr(backend, profile.reference)
        return cls(profile, counts) if _has_small_counts(counts.data) else None

    def prepare_rows(
        self, backend: Backend, data: RawRows, dtype: Any, row_indices: np.ndarray | None = None
    ) -> PreparedRows:
        digits, row_sums = self._prepare_values(backend, data, dtype, row_indices)
        return PreparedRows(self, Operand(digits, norms=row_sums[:, None]), row_sums)

    def _prepare_values(
        self, backend: Backend, data: RawRows, dtype: Any, row_indices: np.ndarray | None
    ) -> tuple[sparse.csr_matrix, Array]:
        """Return the digits in `dtype`, and the row sums in float64."""
        rows = convert_to_csr(backend, data, row_indices)
        require_nonnegative(backend, rows, MinMax.name)
        rows, unused_sums = self._count_columns.select_columns(rows, power=1)
        row_sums = sum_csr_rows(rows.data, rows.indptr) + unused_sums

        values = np.minimum(rows.data, self._max_counts[rows.indices])
        digit_counts = np.ceil(values).astype(np.int64)
        digit_edges = np.append(0, np.cumsum(digit_counts))
        levels = np.arange(digit_edges[-1]) - np.repeat(digit_edges[:-1], digit_counts)
        digits = np.minimum(np.repeat(values, digit_counts) - levels, 1)
        columns = np.repeat(self._digit_offsets[rows.indices], digit_counts) + levels
        matrix = sparse.csr_matrix(
            (digits.astype(f"f{backend.get_itemsize(dtype)}"), columns, digit_edges[rows.indptr]),
            (rows.shape[0], self.column_count),
        )
        return matrix, backend.asarray(row_sums)

    def compute_z_errors(self, operand: Operand, norms: np.ndarray) -> np.ndarray:
        """Counts have exact products. Rounding any other row to float32 has no useful bound."""
        errors = super().compute_z_errors(operand, norms)
        digits = operand.values
        has_fractions = sum_csr_rows(digits.data != 1, digits.indptr) > 0
        is_exact = ~has_fractions & (norms == np.round(norms)) & (norms < _MAX_EXACT_SUM)
        return np.where(is_exact, 0.0, np.inf if digits.dtype == np.float32 else errors)
