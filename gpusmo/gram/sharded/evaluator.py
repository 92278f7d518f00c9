"""The kernel evaluator and the kernel matrix for sharded data. `shard` has the other side.

The solver keeps its own vectors, and computes the blocks of its working sets from their raw rows.
Only products with full rows of K go to the shards. All shards use the same product strategy, so a
sample's error term does not depend on the shard that computes its kernel values.
"""

from math import inf

import numpy as np

from gpusmo.backend import Array, Backend, EnteringVariables, Entries, memory_model
from gpusmo.gram.arena import Arena
from gpusmo.gram.evaluator import BatchSamples, KernelEvaluator
from gpusmo.gram.local_evaluator import LocalKernelEvaluator
from gpusmo.gram.matrix import DType, KernelMatrix
from gpusmo.gram.sharded.messages import EvaluatorSpec, IndexedRows, ProductRequest
from gpusmo.gram.sharded.rows import ShardedRows
from gpusmo.gram.tiles import TileSource
from gpusmo.kernels import rounding
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.operand import select_rows
from gpusmo.kernels.tiles import split_range

_MAX_REQUEST_BYTES = 1 << 26  # of raw rows


class ShardedKernelEvaluator(KernelEvaluator):
    """An evaluator with no prepared rows. `select_samples` gathers those that are requested."""

    data: ShardedRows

    def __init__(
        self, backend: Backend, kernel: Kernel, data: ShardedRows, order: np.ndarray
    ) -> None:
        self.backend = backend
        self.kernel = kernel
        self.data = data
        self.order = order
        self.is_streamed = data.is_streamed
        self.max_gathered_rows = data.max_gathered_rows
        self.gathered_row_bytes = data.shape[1] * data.dtype.itemsize
        self._max_request_rows = max(1, _MAX_REQUEST_BYTES // self.gathered_row_bytes)
        # Each sample's shard, in a type so small that NumPy sorts it in linear time.
        shard_indices = np.searchsorted(data.offsets, order, side="right") - 1
        self.shard_indices = shard_indices.astype(np.min_scalar_type(len(data.offsets)))
        self._reset_caches()
        self._reset_buckets(data.shape[0])
        self._sent_indices = np.empty(0, np.int64)  # of the remote rows that the shards hold

        reference_rows = data.sample_reference_rows()
        infos = data.create_evaluators(EvaluatorSpec(kernel, order, reference_rows, False))
        if len({info.strategy_name for info in infos}) > 1:  # a faster one suits only some shards
            infos = data.create_evaluators(EvaluatorSpec(kernel, order, reference_rows, True))
        is_float32 = all(info.itemsize == 4 for info in infos)
        self.dtype = backend.xp.float32 if is_float32 else backend.xp.float64
        self.norms = _merge_responses([info.norms for info in infos], self.shard_indices)

        # An evaluator of one row, with the shards' strategy, for `select_samples` to copy.
        first_row = select_rows(backend, data, order[:1])
        self._template = template = LocalKernelEvaluator(
            backend, kernel, first_row, np.arange(1), backend.upload_data(reference_rows), True
        )
        template.dtype = self.dtype
        self._strategies = template._strategies
        self.term_count = template.term_count
        self.row_cost_exceeds_storage = (
            template.value_seconds > backend.tuning.store_seconds and not kernel.is_linear
        )
        self.value_seconds = template.value_seconds
        if data.value_seconds:  # callers divide it by this process's threads
            self.value_seconds = data.value_seconds * backend.thread_count

    def select_samples(self, samples: np.ndarray) -> KernelEvaluator:
        rows = select_rows(self.backend, self.data, self.order[samples])
        return self._template.with_data(rows, self.norms[samples])

    def get_error_terms(self, dtype: DType) -> np.ndarray:
        itemsize = self.backend.get_itemsize(dtype)
        if itemsize not in self._error_terms:
            responses = self.data.call_shards("get_error_terms", itemsize)
            self._error_terms[itemsize] = _merge_responses(responses, self.shard_indices)
        return self._error_terms[itemsize]

    def describe_samples(self, samples: np.ndarray, dtype: DType) -> rounding.RoundingProfile:
        new_samples = samples[~self._has_buckets[self.order[samples]]]
        for start, stop in self._split_gathered(len(new_samples)):
            part = new_samples[start:stop]
            profile = self.select_samples(part).describe_samples(np.arange(len(part)), dtype)
            self._buckets[:, self.order[part]] = profile.position_buckets, profile.norm_buckets
            self._has_buckets[self.order[part]] = True
        error_terms = self.get_error_terms(dtype)[samples]
        return rounding.RoundingProfile(error_terms, *self._buckets[:, self.order[samples]])

    def create_matrix(
        self,
        batch: BatchSamples,
        dtype: DType,
        memory_bytes: int,
        arena: Arena,
        problem_count: int,
        needed_fraction: float = 0.0,
    ) -> tuple[KernelMatrix, float]:
        scratch_bytes = memory_model.get_scratch_bytes(memory_bytes)
        caches_rows = not self.is_streamed
        return ShardedKernelMatrix(self, batch, dtype, scratch_bytes, caches_rows), inf

    def create_uncached_matrix(
        self, batch: BatchSamples, dtype: DType, scratch_bytes: int
    ) -> KernelMatrix:
        return ShardedKernelMatrix(self, batch, dtype, scratch_bytes, caches_rows=False)

    def compute_exact_product(
        self,
        support: np.ndarray,
        coef: np.ndarray,
        samples: np.ndarray,
        accuracy: float,
        scratch_bytes: int,
        norm: float | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        values, errors = np.zeros((2, len(samples)))
        parts = self._split_gathered(len(support))
        if norm is None or len(parts) > 1:
            norm = np.nan  # which stands for unknown
        for start, stop in parts:
            responses = self.data.call_shards(
                "compute_exact_product",
                self.data.take_rows(self.order[support[start:stop]]),
                coef[start:stop],
                self.order[samples],
                self.norms.max(),
                accuracy / len(parts),
                norm,
            )
            part_values, part_errors = _merge_responses(responses, self.shard_indices[samples])
            values += part_values
            errors += part_errors + rounding.get_unit_roundoff(8) * np.abs(values)
        return values, errors

    def compute_densities(
        self, batch: BatchSamples, weight: np.ndarray, samples: np.ndarray, scratch_bytes: int
    ) -> np.ndarray:
        densities = np.empty(len(samples))
        itemsize = self.backend.get_itemsize(self.dtype)
        sorted_positions = np.argsort(samples)
        for start, stop in split_range(len(samples), self._max_request_rows):
            positions = sorted_positions[start:stop]
            rows = self.data.take_rows(self.order[batch.samples[samples[positions]]])
            arguments = batch.spans, itemsize, weight, IndexedRows(samples[positions], rows)
            densities[positions] = sum(self.data.call_shards("compute_densities", *arguments))
        return densities

    def request_product(
        self,
        batch: BatchSamples,
        dtype: DType,
        caches_rows: bool,
        samples: np.ndarray,
        weights: np.ndarray,
    ) -> list[np.ndarray]:
        """Return each shard's columns of `weights @ K[samples]`, from a single request."""
        row_indices = self.order[batch.samples[samples]]
        itemsize = self.backend.get_itemsize(dtype)
        while True:
            new_indices = np.setdiff1d(row_indices, self._sent_indices)
            new_rows = IndexedRows(new_indices, self.data.take_rows(new_indices))
            request = ProductRequest(
                batch.spans, itemsize, caches_rows, row_indices, new_rows, samples, weights
            )
            responses = self.data.call_shards("compute_product", request)
            # A shard that has been rebuilt has no remote rows, and needs all of them again.
            is_complete = all(response is not None for response in responses)
            keeps_remote_rows = is_complete and not self.is_streamed
            self._sent_indices = row_indices if keeps_remote_rows else row_indices[:0]
            if is_complete:
                return responses

    def split_request(self, row_count: int) -> list[tuple[int, int]]:
        """Split `row_count` rows into ranges that each fit one request."""
        return split_range(row_count, self._max_request_rows)

    def _split_gathered(self, row_count: int) -> list[tuple[int, int]]:
        """Split `row_count` rows into ranges that fit one request, and also a device."""
        return split_range(row_count, min(self._max_request_rows, self.max_gathered_rows))


def _merge_responses(responses: list[np.ndarray], shard_indices: np.ndarray) -> np.ndarray:
    """Join `responses` along their last axis, into the order of samples in `shard_indices`."""
    by_shard = np.concatenate(responses, axis=-1)
    result = np.empty_like(by_shard)
    result[..., np.argsort(shard_indices, kind="stable")] = by_shard
    return result


class ShardedKernelMatrix:
    """A `KernelMatrix` whose full rows are computed by the shards, and its blocks locally."""

    padded_values: Array | None = None

    def __init__(
        self,
        evaluator: ShardedKernelEvaluator,
        batch: BatchSamples,
        dtype: DType,
        scratch_bytes: int,
        caches_rows: bool,
    ) -> None:
        self.dtype = dtype
        self.is_fused = evaluator.can_fuse(dtype)
        self.row_cost_exceeds_storage = evaluator.row_cost_exceeds_storage
        self._evaluator = evaluator
        self._backend = evaluator.backend
        self._batch = batch
        self._scratch_bytes = scratch_bytes
        self._caches_rows = caches_rows
        self._shard_indices = evaluator.shard_indices[batch.samples]

    def compute_rows(self, samples: np.ndarray) -> Array:
        unique_samples, inverse = np.unique(samples, return_inverse=True)
        rows = self._compute_product(unique_samples, np.eye(len(unique_samples)))[inverse]
        return self._backend.asarray(rows, self.dtype)

    def compute_block(self, rows: Array, columns: Array) -> Array:
        source, rows, columns = self._gather_samples(rows, columns)
        return source.compute_block(rows, columns)

    def fill_block(self, block: Array, entering: EnteringVariables) -> None:
        source, samples, slot_samples = self._gather_samples(
            entering.samples, entering.slot_samples
        )
        source.fill_block(block, entering._replace(samples=samples, slot_samples=slot_samples))

    def add_product(self, Kb: Array, rows: Array, delta_coef: Array, columns: Array) -> None:
        backend = self._backend
        rows = backend.to_host(rows)
        delta_coef = backend.to_host(delta_coef)
        problem_count = len(rows)
        problems, slots = np.nonzero(rows >= 0)
        samples, inverse = np.unique(rows[problems, slots], return_inverse=True)
        weights = np.zeros((problem_count, len(samples)))
        np.add.at(weights, (problems, inverse), delta_coef[problems, slots])
        product = backend.asarray(self._compute_product(samples, weights))
        product_rows = backend.arange(problem_count)[:, None]
        ones = backend.asarray(np.ones((problem_count, 1)))
        backend.add_rows(Kb, Entries(product, product_rows, columns), ones)

    def _compute_product(self, samples: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return `weights @ K[samples]`, for ascending `samples`."""
        total = np.zeros((len(weights), len(self._batch)))
        for start, stop in self._evaluator.split_request(len(samples)):
            responses = self._evaluator.request_product(
                self._batch,
                self.dtype,
                self._caches_rows,
                samples[start:stop],
                weights[:, start:stop],
            )
            total += _merge_responses(responses, self._shard_indices)
        return total

    def _gather_samples(self, first: Array, second: Array) -> tuple[TileSource, Array, Array]:
        """Return tiles among the samples in `first` and `second`, and both as indices into them."""
        backend = self._backend
        first = backend.to_host(first)
        second = backend.to_host(second)
        samples = np.union1d(first, second)
        # -1 means no sample. If there is none at all, sample 0 keeps the source from being empty.
        samples = samples[samples >= 0] if samples[-1] >= 0 else samples[:1] + 1
        source = TileSource(self._batch.select_samples(samples), self.dtype, self._scratch_bytes)
        first_indices = backend.asarray(np.searchsorted(samples, first))
        second_indices = backend.asarray(np.searchsorted(samples, second))
        return source, first_indices, second_indices
