"""Columns whose range is so large that even float64 would lose an RBF exponent to cancellation.

|x|^2 + |y|^2 - 2 x . y cancels for nearby rows that are far from the centre, such as rows with a
sentinel value or a timestamp. Such columns are left out of the matrix product, and their squared
differences are added directly.
"""

import numpy as np
from scipy import sparse

from gpusmo.backend import Array, Backend
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.operand import RawRows
from gpusmo.kernels.statistics import compute_min_max

# Up to this squared norm, a float64 product gives the exponent to within 1e-8.
DEFAULT_NORM_LIMIT = 1e8
_MIN_NORM_LIMIT = 16.0  # below it, `exp` and the sums add as much error as the product
_MAX_SPARSE_COLUMNS = 1000  # large-range columns of sparse data, since they are stored densely
_ROUNDOFFS_PER_NORM = 64  # the exponent's error per squared norm, with a margin for long products


def compute_norm_limit(coef_l1_norm: float, accuracy: float) -> float:
    """Return the squared row norm up to which float64 gives K b to within `accuracy`."""
    if not coef_l1_norm:
        return DEFAULT_NORM_LIMIT
    limit = accuracy / (_ROUNDOFFS_PER_NORM * 2.0**-53 * coef_l1_norm)
    return min(DEFAULT_NORM_LIMIT, max(_MIN_NORM_LIMIT, limit))


def find_large_range_columns(
    backend: Backend, data: RawRows, kernel: Kernel, norm_limit: float
) -> np.ndarray | None:
    """Return the columns to leave out so that no prepared row's squared norm exceeds `norm_limit`.

    They are those with the largest ranges. None stands for no column.
    """
    if not kernel.is_radial:
        return None
    if sparse.issparse(data):
        max_row_length = np.diff(data.indptr).max()  # the centre has no more entries than any row
        max_range = 2 * np.abs(compute_min_max(backend, data)).max()
        if 2 * max_row_length * (max_range * kernel.scale) ** 2 <= norm_limit:
            return None
        column_indices, compact_indices = np.unique(data.indices, return_inverse=True)
        data = sparse.csr_matrix((data.data, compact_indices, data.indptr))
        column_min = data.min(axis=0).toarray().ravel()
        column_max = data.max(axis=0).toarray().ravel()
    else:
        max_row_length = data.shape[1]
        min_value, max_value = compute_min_max(backend, data)
        max_range = max_value - min_value
        if max_row_length * (max_range * kernel.scale) ** 2 <= norm_limit:
            return None
        column_indices = np.arange(data.shape[1])
        column_min = backend.to_host(backend.xp.min(data, axis=0))
        column_max = backend.to_host(backend.xp.max(data, axis=0))

    squared_ranges = ((column_max.astype(float) - column_min) * kernel.scale) ** 2
    order = np.argsort(squared_ranges)
    # Entry k bounds the squared norm of a centred row within the first k + 1 columns of `order`.
    sorted_ranges = squared_ranges[order]
    norm_bounds = np.minimum(np.cumsum(sorted_ranges), 2 * max_row_length * sorted_ranges)
    selected = order[norm_bounds > norm_limit]
    if sparse.issparse(data) and len(selected) > _MAX_SPARSE_COLUMNS:
        required_count = np.count_nonzero(squared_ranges > DEFAULT_NORM_LIMIT)
        if required_count > _MAX_SPARSE_COLUMNS:
            raise ValueError(
                f"{required_count:,} sparse columns span over {DEFAULT_NORM_LIMIT**0.5:g} widths "
                f"of the RBF kernel with gamma={kernel.gamma:g}, and the limit is "
                f"{_MAX_SPARSE_COLUMNS:,}. Scale the features, or lower gamma."
            )
        selected = selected[-_MAX_SPARSE_COLUMNS:]
    return np.sort(column_indices[selected]) if len(selected) else None


def split_columns(
    backend: Backend, data: RawRows, column_indices: np.ndarray
) -> tuple[RawRows, Array]:
    """Return a copy of `data` with zeros in `column_indices`, and those columns in float64."""
    xp = backend.xp
    if sparse.issparse(data):
        remainder = data.copy()
        remainder.data[np.isin(remainder.indices, column_indices)] = 0
        return remainder, backend.asarray(data[:, column_indices].toarray().astype(float))
    is_selected = backend.asarray(np.isin(np.arange(data.shape[1]), column_indices))
    columns = xp.astype(xp.take(data, backend.asarray(column_indices), axis=1), xp.float64)
    return xp.where(is_selected, backend.zeros((), data.dtype), data), columns
