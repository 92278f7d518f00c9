"""The base class of sharded data. `gpusmo.training.distributed` has its two transports."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from gpusmo.backend import ceil_div
from gpusmo.gram.sharded.messages import EvaluatorInfo, EvaluatorSpec, IndexedRows, ShardStatistics
from gpusmo.kernels.operand import RemoteRows

_REFERENCE_SAMPLE_ROWS = 253  # with the minima and the maxima, as many as a `DataProfile` reads


class ShardedRows(RemoteRows):
    """Dense data, of which shard k has the rows from `offsets[k]` to `offsets[k + 1]`."""

    device: str  # of the shards
    value_seconds: float | None = None  # for a kernel value, if not on the solver's device
    is_streamed: bool  # whether the shards use one device in sequence, and so keep no state

    def __init__(self, source: Any, shard_count: int, max_gathered_rows: int) -> None:
        """Split `source`. The solver's device may get up to `max_gathered_rows` rows at once."""
        self.shape = source.shape
        self.dtype = source.dtype
        self.size = source.size
        self.shard_count = shard_count
        self.offsets = np.arange(shard_count + 1) * self.shape[0] // shard_count
        self.max_gathered_rows = max_gathered_rows
        self._source = source
        self._evaluator_spec: EvaluatorSpec | None = None  # that a new shard must start with
        self._cached_rows = IndexedRows()

    @abstractmethod
    def call_shards(self, method_name: str, *arguments: Any) -> list[Any]:
        """Call the method `method_name` of each `Shard`, and return the results in order."""

    def release_shards(self) -> None:
        """Free any memory that the shards hold between requests."""

    def create_evaluators(self, spec: EvaluatorSpec) -> list[EvaluatorInfo]:
        """Give each shard an evaluator from `spec`, and describe those that have samples."""
        self._evaluator_spec = None
        responses = self.call_shards("create_evaluator", spec)
        self._evaluator_spec = spec
        return [response for response in responses if response is not None]

    def take_rows(self, row_indices: np.ndarray) -> np.ndarray:
        if isinstance(self._source, np.ndarray):
            return self._source[row_indices]
        if not len(row_indices):
            return np.empty((0, self.shape[1]), self.dtype)
        # The latest rows are cached, since successive working sets overlap.
        if len(self._cached_rows.find_missing(row_indices)):
            unique_indices = np.unique(row_indices)
            self._cached_rows = self._cached_rows.reindex_rows(unique_indices, self._fetch_rows)
        return self._cached_rows.get_rows(row_indices)

    def compute_variance(self) -> float:
        _, sizes, means, variances = map(np.array, zip(*self._statistics, strict=True))
        between_shards = (means - np.average(means, weights=sizes)) ** 2
        return float(np.average(variances + between_shards, weights=sizes))

    def sample_reference_rows(self) -> np.ndarray:
        """Return rows with the range of all the data, by which the shards select one strategy."""
        min_max = np.vstack([statistics.min_max for statistics in self._statistics])
        row_count = self.shape[0]
        stride = ceil_div(row_count, min(_REFERENCE_SAMPLE_ROWS, self.max_gathered_rows))
        sample = self.take_rows(np.arange(0, row_count, stride))
        return np.vstack([sample, min_max.min(axis=0), min_max.max(axis=0)])

    @cached_property
    def _statistics(self) -> list[ShardStatistics]:
        """The statistics of each shard. An entry that is not finite raises `ValueError`."""
        return self.call_shards("compute_statistics")

    def _fetch_rows(self, row_indices: np.ndarray) -> np.ndarray:
        return np.concatenate(self.call_shards("take_rows", row_indices))
