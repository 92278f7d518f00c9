"""The requests and responses between the solver's process and the shards."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpusmo.kernels.formula import Kernel


class IndexedRows(NamedTuple):
    """Raw rows of the data, with their indices in ascending order."""

    indices: np.ndarray = np.empty(0, np.int64)
    rows: np.ndarray = np.empty((0, 0))

    def get_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.rows[np.searchsorted(self.indices, indices)]

    def find_missing(self, indices: np.ndarray) -> np.ndarray:
        return np.setdiff1d(indices, self.indices)

    def reindex_rows(
        self, indices: np.ndarray, fetch_rows: Callable[[np.ndarray], np.ndarray]
    ) -> "IndexedRows":
        """Return the rows with the ascending `indices`, calling `fetch_rows` for missing ones."""
        is_missing = ~np.isin(indices, self.indices)
        if is_missing.all():
            return IndexedRows(indices, fetch_rows(indices))
        rows = self.get_rows(np.where(is_missing, self.indices[0], indices))
        if is_missing.any():
            rows[is_missing] = fetch_rows(indices[is_missing])
        return IndexedRows(indices, rows)


class ShardStatistics(NamedTuple):
    """Statistics of all the entries of a shard."""

    min_max: np.ndarray  # the minimum and the maximum of each column, as two rows
    size: int
    mean: float
    variance: float


class EvaluatorSpec(NamedTuple):
    """The arguments of every shard's `KernelEvaluator`."""

    kernel: Kernel
    row_indices: np.ndarray  # of all samples, in the full data
    reference_rows: np.ndarray
    is_generic: bool  # whether to use a product strategy that accepts any rows


class EvaluatorInfo(NamedTuple):
    """How a shard has prepared its samples."""

    norms: np.ndarray
    itemsize: int
    strategy_name: str


class ProductRequest(NamedTuple):
    """A request for `weights @ K[samples]`, with a row of `weights` for each problem."""

    spans: list[tuple[int, int]]  # of the batch
    itemsize: int
    caches_rows: bool  # whether the batch should have a row cache
    row_indices: np.ndarray  # of `samples`, in the full data
    new_rows: IndexedRows  # those of `row_indices` that were not in the previous request
    samples: np.ndarray  # ascending, within the batch
    weights: np.ndarray
