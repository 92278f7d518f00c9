"""Reductions over raw rows, computed in chunks on the device that holds them."""

from math import isfinite

import numpy as np
from scipy import sparse

from gpusmo.backend import Array, Backend
from gpusmo.kernels.operand import RawRows, RemoteRows, select_host_rows


def _split_chunks(backend: Backend, data: Array) -> list[Array]:
    row_count = data.shape[0]
    chunk_size = max(1, backend.chunk_values // max(1, data.shape[1]))
    if row_count <= chunk_size:
        return [data]
    starts = range(0, row_count, chunk_size)
    return [data[start : min(start + chunk_size, row_count), :] for start in starts]


def compute_min_max(backend: Backend, data: RawRows) -> np.ndarray:
    """Return the smallest and the largest entry of `data`."""
    if sparse.issparse(data):
        return np.array([data.data.min(initial=0), data.data.max(initial=0)], float)
    xp = backend.xp
    if data.dtype == xp.bool:
        return np.array([0.0, 1.0])

    def reduce_chunk(chunk: Array) -> tuple[float, float]:
        return float(xp.min(chunk)), float(xp.max(chunk))

    chunk_extrema = np.array(backend.map(reduce_chunk, _split_chunks(backend, data)))
    return np.array([chunk_extrema.min(), chunk_extrema.max()])


def require_finite(backend: Backend, data: RawRows) -> None:
    """Raise `ValueError` if `data` contains NaN or infinity."""
    if isinstance(data, RemoteRows):
        data.compute_variance()  # which validates the entries
        return
    is_sparse = sparse.issparse(data)
    xp = np if is_sparse else backend.xp
    if data.dtype not in (xp.float32, xp.float64):
        return
    chunks = [data.data] if is_sparse else _split_chunks(backend, data)
    # A finite sum proves that all entries are finite. Any other sum may be a mere overflow.
    if isfinite(sum(backend.map(lambda chunk: float(xp.sum(chunk)), chunks))):
        return
    if any(xp.any(xp.isnan(chunk)) for chunk in chunks):
        raise ValueError("Input X contains NaN. Impute the missing values, or drop their rows.")
    if any(xp.any(xp.isinf(chunk)) for chunk in chunks):
        raise ValueError("Input X contains infinity. Replace it, or drop its rows.")


def require_nonnegative(backend: Backend, data: RawRows, kernel_name: str) -> None:
    """Raise `ValueError` if `data` has a negative entry."""
    min_value = compute_min_max(backend, data)[0]
    if min_value < 0:
        raise ValueError(
            f"Negative values in data passed to the {kernel_name} kernel, down to {min_value:g}. "
            "It is for counts and histograms; scale the features to [0, 1], or use "
            "kernel='laplacian'."
        )


def convert_to_csr(
    backend: Backend, data: RawRows, row_indices: np.ndarray | None = None
) -> sparse.csr_matrix:
    """Return the rows `row_indices` of `data`, or all rows if it is None, as CSR on the host."""
    if sparse.issparse(data):
        return data if row_indices is None else data[row_indices]
    if row_indices is None:
        row_indices = np.arange(data.shape[0])
    column_count = data.shape[1]

    def convert_chunk(chunk_indices: np.ndarray) -> sparse.csr_matrix:
        rows = select_host_rows(backend, data, chunk_indices)
        flat_indices = np.flatnonzero(rows != 0)  # several times faster than SciPy's conversion
        indptr = np.searchsorted(flat_indices, column_count * np.arange(len(rows) + 1))
        values = rows.take(flat_indices).astype(np.float64)
        return sparse.csr_matrix((values, flat_indices % column_count, indptr), rows.shape)

    chunk_size = max(1, 4 * backend.chunk_values // column_count)
    chunks = np.split(row_indices, range(chunk_size, len(row_indices), chunk_size))
    return sparse.vstack(backend.map(convert_chunk, chunks), "csr")


def sum_csr_rows(values: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    """Return the float64 row sums of the CSR matrix with these `values` and `indptr`."""
    row_count = len(indptr) - 1
    row_indices = np.repeat(np.arange(row_count), np.diff(indptr))
    return np.bincount(row_indices, values, row_count).astype(np.float64)


def compute_squared_norms(
    backend: Backend, data: RawRows, row_indices: np.ndarray | None = None
) -> Array:
    """Return the float64 squared norms of the rows `row_indices`, or of all rows if it is None."""
    xp = backend.xp

    def reduce_chunk(chunk: Array) -> Array:
        values = xp.astype(chunk, xp.float64)
        values *= values
        return xp.sum(values, axis=1)

    if sparse.issparse(data):
        norms = backend.asarray(sum_csr_rows(data.data.astype(np.float64) ** 2, data.indptr))
    else:
        norms = xp.concat(backend.map(reduce_chunk, _split_chunks(backend, data)))
    return norms if row_indices is None else backend.take(norms, backend.asarray(row_indices))


def compute_variance(backend: Backend, data: RawRows) -> float:
    """Return the variance of all entries of `data`, computed in float64."""
    if isinstance(data, RemoteRows):
        return data.compute_variance()
    entry_count = data.shape[0] * data.shape[1]
    if sparse.issparse(data):
        values = data.data.astype(np.float64)
        mean = values.sum() / entry_count
        zero_count = entry_count - len(values)
        return float(((values - mean) @ (values - mean) + zero_count * mean**2) / entry_count)

    xp = backend.xp
    # Subtracting the first row's mean limits the cancellation.
    shift = float(backend.to_host(data[0, :]).sum(dtype=float)) / data.shape[1]

    def sum_moments(chunk: Array) -> np.ndarray:
        values = xp.reshape(xp.astype(chunk, xp.float64), (-1,))
        values -= shift
        total = float(xp.sum(values))
        values *= values
        return np.array([total, float(xp.sum(values))])

    chunk_sums = backend.map(sum_moments, _split_chunks(backend, data))
    first_moment, second_moment = np.add.reduce(chunk_sums) / entry_count
    return float(max(second_moment - first_moment**2, 0))
