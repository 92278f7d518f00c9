"""Data that is larger than the GPU, as shards in host memory that are uploaded one at a time."""

from itertools import pairwise
from typing import Any

import joblib
import numpy as np

from gpusmo.backend import Backend, ceil_div, cost_model, memory_model
from gpusmo.gram.sharded.rows import ShardedRows
from gpusmo.gram.sharded.shard import Shard
from gpusmo.training.resources import ResourceEstimate


class StreamedRows(ShardedRows):
    """Shards that are built on the GPU for each request, and freed after it."""

    is_streamed = True

    def __init__(self, backend: Backend, data: np.ndarray) -> None:
        free_bytes = backend.get_free_bytes()
        shard_rows = memory_model.compute_streamed_shard_rows(
            free_bytes, data.shape[1], data.itemsize
        )
        if not shard_rows:
            raise MemoryError(f"A shard of one row does not fit {free_bytes:,} free bytes.")
        super().__init__(data, ceil_div(len(data), shard_rows), shard_rows)
        self.device = backend.name
        self._backend = backend
        self._budget_bytes = memory_model.compute_streamed_shard_budget(free_bytes)

    def call_shards(self, method_name: str, *arguments: Any) -> list[Any]:
        return [
            getattr(self._build_shard(start, stop), method_name)(*arguments)
            for start, stop in pairwise(self.offsets.tolist())
        ]

    def _build_shard(self, start: int, stop: int) -> Shard:
        rows = self._source[start:stop]
        return Shard(self._backend, start, rows, lambda: self._budget_bytes, self._evaluator_spec)


def shard_if_too_large(
    gpu: Backend,
    data: np.ndarray,
    estimate: ResourceEstimate,
    problem_count: int,
    requires_gpu: bool,
) -> StreamedRows | None:
    """Return shards of `data` to stream through `gpu`, or None if `data` should be uploaded.

    Unless `requires_gpu`, raise `MemoryError` if `data` does not fit and the CPU would be faster.
    """
    required_bytes = estimate.min_device_bytes
    if not memory_model.can_stay_resident(required_bytes, gpu.get_free_bytes()):
        gpu.reclaim_memory()
    if memory_model.can_stay_resident(required_bytes, gpu.get_free_bytes()):
        return None
    shards = StreamedRows(gpu, data)
    seconds = cost_model.estimate_streaming_seconds(gpu.tuning, data.nbytes, shards.shard_count)
    if requires_gpu or problem_count * seconds < estimate.cpu_seconds / joblib.cpu_count():
        return shards
    if required_bytes > gpu.get_free_bytes():
        raise MemoryError(f"The data needs {required_bytes:,} bytes, and streaming it is slow.")
    return None
