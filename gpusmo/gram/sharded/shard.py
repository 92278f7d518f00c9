"""One shard: a range of the data's rows on one device, and its columns of the kernel matrix.

The matrix has a row for every sample of every shard. So a request includes the raw rows that it
needs, the *remote rows*. A shard holds nothing that cannot be rebuilt from the data.

Every shard gets the same request, and responds for its own samples in their order. Arguments and
results are in host memory. `evaluator` sends the requests, and merges the responses.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpusmo.backend import Array, Backend, Entries, memory_model
from gpusmo.gram.arena import Arena
from gpusmo.gram.densities import compute_densities
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.local_evaluator import LocalKernelEvaluator
from gpusmo.gram.matrix import DType
from gpusmo.gram.row_cache import RowCache
from gpusmo.gram.sharded.messages import (
    EvaluatorInfo,
    EvaluatorSpec,
    IndexedRows,
    ProductRequest,
    ShardStatistics,
)
from gpusmo.gram.tiles import TileSource
from gpusmo.kernels.operand import Operand, select_host_rows, select_rows
from gpusmo.kernels.statistics import compute_variance, require_finite
from gpusmo.kernels.tiles import split_range

_EXACT_PRODUCT_PARTS = 4  # of a shard; bounds the copy that joins its rows to the support vectors


class _RemoteRowTiles(TileSource):
    """Tiles whose columns are a shard's samples, and whose rows are indexed in the full batch."""

    remote_rows: IndexedRows

    def __init__(
        self, batch: BatchSamples, dtype: DType, scratch_bytes: int, row_count: int
    ) -> None:
        super().__init__(batch, dtype, scratch_bytes)
        self.row_count = row_count
        self._remote_strategy = batch.evaluator.get_product_strategy(dtype)

    def select_operand(self, samples: np.ndarray) -> Operand:
        raw_rows = self.backend.upload_data(self.remote_rows.get_rows(samples))
        return self._remote_strategy.prepare_rows(self.backend, raw_rows, self.dtype).operand


class _ShardColumns(NamedTuple):
    """A shard's part of one batch's matrix."""

    key: tuple  # the batch's spans, and the item size
    tiles: _RemoteRowTiles
    cache: RowCache
    prepared_rows: Array | None  # of the shard's samples, if products are fused


class Shard:
    """The rows of the data from `start`. Its methods require an active back end."""

    def __init__(
        self,
        backend: Backend,
        start: int,
        rows: np.ndarray,
        get_budget_bytes: Callable[[], int],
        spec: EvaluatorSpec | None = None,
    ) -> None:
        backend.load_loops()
        self._backend = backend
        self._start = start
        self._get_budget_bytes = get_budget_bytes
        with backend.bypass_memory_pool():
            self.rows = backend.upload_data(rows)
        if spec is not None:
            self.create_evaluator(spec)

    def compute_statistics(self) -> ShardStatistics:
        backend = self._backend
        xp = backend.xp
        require_finite(backend, self.rows)
        min_max = [backend.to_host(reduce(self.rows, axis=0)) for reduce in (xp.min, xp.max)]
        mean = float(xp.sum(self.rows, dtype=xp.float64)) / self.rows.size
        variance = compute_variance(backend, self.rows)
        return ShardStatistics(np.stack(min_max), self.rows.size, mean, variance)

    def take_rows(self, row_indices: np.ndarray) -> np.ndarray:
        """Return those of the rows `row_indices` that are in this shard."""
        _, local_indices = self._find_local_rows(row_indices)
        return select_host_rows(self._backend, self.rows, local_indices)

    def create_evaluator(self, spec: EvaluatorSpec) -> EvaluatorInfo | None:
        """Prepare this shard's samples for the kernel of `spec`. Return None if it has none."""
        backend = self._backend
        self._samples, local_indices = self._find_local_rows(spec.row_indices)
        self._columns: _ShardColumns | None = None
        self._remote_rows = IndexedRows()
        self._arena = Arena()
        vars(self).pop("_evaluator", None)  # freed before its successor is allocated
        if not len(local_indices):
            return None
        reference_rows = backend.upload_data(spec.reference_rows)
        self._evaluator = evaluator = LocalKernelEvaluator(
            backend, spec.kernel, self.rows, local_indices, reference_rows, spec.is_generic
        )
        strategy_name = type(evaluator.get_product_strategy(evaluator.dtype)).__name__
        return EvaluatorInfo(evaluator.norms, backend.get_itemsize(evaluator.dtype), strategy_name)

    def get_error_terms(self, itemsize: int) -> np.ndarray:
        if not len(self._samples):
            return np.empty(0)
        return self._evaluator.get_error_terms(self._get_dtype(itemsize))

    def compute_product(self, request: ProductRequest) -> np.ndarray | None:
        """Return this shard's columns of the product, or None if a remote row is missing."""
        backend = self._backend
        samples = request.samples
        weights = request.weights
        columns = self._get_columns(request.spans, request.itemsize, request.caches_rows)
        if columns is None:
            return np.empty((len(weights), 0))
        missing_indices = self._remote_rows.find_missing(request.row_indices)
        if not np.isin(missing_indices, request.new_rows.indices).all():
            return None
        self._remote_rows = self._remote_rows.reindex_rows(
            np.sort(request.row_indices), request.new_rows.get_rows
        )
        tiles = columns.tiles
        tiles.remote_rows = IndexedRows(samples, self._remote_rows.get_rows(request.row_indices))
        device_weights = backend.asarray(weights)
        sums = backend.zeros((len(weights), tiles.column_count), backend.xp.float64)
        all_columns = backend.arange(tiles.column_count)[None, :]
        if columns.prepared_rows is None:
            rows = backend.asarray(np.where(weights != 0, samples, -1))
            columns.cache.add_product(sums, rows, device_weights, all_columns)
        else:  # the fused loop takes one array, so the remote rows follow this shard's
            remote_values = tiles.select_operand(samples).values
            prepared_rows = backend.xp.concat([columns.prepared_rows, remote_values])
            remote_indices = tiles.column_count + np.arange(len(samples))
            rows = backend.asarray(np.where(weights != 0, remote_indices, -1))
            backend.add_radial_rows(sums, Entries(prepared_rows, rows, all_columns), device_weights)
        return backend.to_host(sums)

    def compute_densities(
        self,
        spans: list[tuple[int, int]],
        itemsize: int,
        weight: np.ndarray,
        remote_rows: IndexedRows,
    ) -> np.ndarray:
        """Return this shard's terms of the densities of `remote_rows`, indexed in the batch."""
        columns = self._get_columns(spans, itemsize, caches_rows=False)
        if columns is None:
            return np.zeros(len(remote_rows.indices))
        batch_samples = np.concatenate([np.arange(*span) for span in spans])
        local_columns = np.flatnonzero(np.isin(batch_samples, self._samples))
        columns.tiles.remote_rows = remote_rows
        return compute_densities(
            self._backend,
            columns.tiles.compute_rows,
            remote_rows.indices,
            local_columns,
            weight[local_columns],
            memory_model.get_scratch_bytes(self._get_budget_bytes()),
        )

    def compute_exact_product(
        self,
        vectors: np.ndarray,
        coef: np.ndarray,
        row_indices: np.ndarray,
        max_norm: float,
        accuracy: float,
        norm: float,
    ) -> np.ndarray:
        """Return the values and errors of `gram.exact`, stacked, for this shard's `row_indices`."""
        backend = self._backend
        _, local_indices = self._find_local_rows(row_indices)
        scratch_bytes = memory_model.get_scratch_bytes(self._get_budget_bytes())
        result = np.empty((2, len(local_indices)))
        part_size = max(len(vectors), len(self.rows) // _EXACT_PRODUCT_PARTS)
        for start, stop in split_range(len(local_indices), part_size):
            rows = select_rows(backend, self.rows, local_indices[start:stop])
            rows = backend.xp.concat([backend.upload_data(vectors), rows])
            evaluator = self._evaluator.with_data(rows, np.full(len(rows), max_norm))
            support, samples = np.split(np.arange(len(rows)), [len(vectors)])
            result[:, start:stop] = evaluator.compute_exact_product(
                support, coef, samples, accuracy, scratch_bytes, norm
            )
        return result

    def _find_local_rows(self, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions in `row_indices` of this shard's rows, and their local indices."""
        local_indices = row_indices - self._start
        positions = np.flatnonzero((local_indices >= 0) & (local_indices < len(self.rows)))
        return positions, local_indices[positions]

    def _get_dtype(self, itemsize: int) -> DType:
        return self._backend.xp.float32 if itemsize == 4 else self._backend.xp.float64

    def _get_columns(
        self, spans: list[tuple[int, int]], itemsize: int, caches_rows: bool
    ) -> _ShardColumns | None:
        """Return the columns of the batch `spans`, or None if this shard has none of them.

        The latest columns that were created with `caches_rows` are reused.
        """
        key = spans, itemsize
        if self._columns and self._columns.key == key:
            return self._columns
        local_bounds = np.searchsorted(self._samples, spans).tolist()
        local_spans = [(start, stop) for start, stop in local_bounds if start < stop]
        if not local_spans:
            return None
        if caches_rows:
            self._columns = None  # freed before the budget is measured
        batch = BatchSamples(self._evaluator, local_spans)
        dtype = self._get_dtype(itemsize)
        memory_bytes = self._get_budget_bytes()
        scratch_bytes = memory_model.get_scratch_bytes(memory_bytes)
        row_count = sum(stop - start for start, stop in spans)
        tiles = _RemoteRowTiles(batch, dtype, scratch_bytes, row_count)
        capacity = min(row_count, (memory_bytes - scratch_bytes) // (len(batch) * itemsize))
        cache = RowCache(batch, tiles, self._arena, capacity if caches_rows else 0)
        is_fused = self._evaluator.can_fuse(dtype) and not self._evaluator.kernel.is_linear
        columns = _ShardColumns(key, tiles, cache, tiles.get_prepared_rows() if is_fused else None)
        if caches_rows:
            self._columns = columns
        return columns
