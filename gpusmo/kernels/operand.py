"""Rows of data: raw, or prepared for the kernel's matrix product."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gpusmo.backend import Array, Backend

# A dense array of any real dtype on the device, a canonical SciPy CSR matrix, or `RemoteRows`.
type RawRows = Any
# (rows, columns): a dense array on the device, or a CSR matrix on the host.
type PreparedValues = Any


class Operand(NamedTuple):
    """Rows that a `ProductStrategy` has prepared."""

    values: PreparedValues
    large_range_values: Array | None = None  # the raw large-range columns, zeroed in `values`
    norms: Array | None = None  # squared, as a column, if `Kernel.uses_norms`
    packed: Any = None  # `values` in the strategy's layout for a right operand, if it has one

    def slice_rows(self, start: int, stop: int) -> "Operand":
        """Return rows `start` to `stop`. Packed rows are then valid only as a right operand."""
        _, large_range_values, norms, _ = self
        if large_range_values is not None:
            large_range_values = large_range_values[start:stop, :]
        if norms is not None:
            norms = norms[start:stop, :]
        if self.packed is None:
            return Operand(self.values[start:stop, :], large_range_values, norms)
        return Operand(None, large_range_values, norms, self.packed[start:stop])

    def take_rows(self, backend: Backend, row_indices: Array) -> "Operand":
        """Gather rows. For dense values, `row_indices` may have any shape."""
        _, large_range_values, norms, _ = self
        if large_range_values is not None:
            large_range_values = backend.take(large_range_values, row_indices)
        if norms is not None:
            norms = backend.take(norms, row_indices)
        if sparse.issparse(self.values):
            return Operand(self.values[backend.to_host(row_indices)], large_range_values, norms)
        return Operand(backend.take(self.values, row_indices), large_range_values, norms)


class RemoteRows(ABC):
    """Dense raw rows that are stored off the device and fetched a subset at a time."""

    shape: tuple[int, int]
    dtype: np.dtype
    size: int

    @abstractmethod
    def take_rows(self, row_indices: np.ndarray, /) -> np.ndarray:
        """Fetch these rows to the host."""

    @abstractmethod
    def compute_variance(self) -> float:
        """Return the variance of all entries. Raise `ValueError` if one is not finite."""


def select_rows(backend: Backend, data: RawRows, row_indices: np.ndarray) -> RawRows:
    """Return these rows of `data`: on the device if dense, and otherwise as CSR."""
    if isinstance(data, RemoteRows):
        return backend.upload_data(data.take_rows(row_indices))
    if sparse.issparse(data):
        return data[row_indices]
    return backend.take(data, backend.asarray(row_indices))


def select_host_rows(backend: Backend, data: RawRows, row_indices: np.ndarray) -> RawRows:
    """Return these rows of `data` on the host."""
    if isinstance(data, RemoteRows):
        return data.take_rows(row_indices)
    if sparse.issparse(data):
        return data[row_indices]
    return backend.to_host(select_rows(backend, data, row_indices))
