"""Chooses the fastest representation of a batch's kernel matrix, within a memory budget.

Names in brackets are the workloads of `bench/` on which a constant was set.
"""

from math import inf

import numpy as np

from gpusmo.backend.cost_model import estimate_full_matrix_seconds
from gpusmo.backend.memory_model import get_scratch_bytes
from gpusmo.gram.arena import Arena, can_allocate
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.full import FullKernelMatrix
from gpusmo.gram.fused import FusedMatrix
from gpusmo.gram.matrix import DType, KernelMatrix
from gpusmo.gram.row_cache import RowCache
from gpusmo.gram.tiles import TileSource

_MIN_MEAN_SPAN_LENGTH = 256  # with shorter spans, a copy of the samples is cheaper than tiny tiles
# A batch needs at least `_MIN_NEEDED_FRACTION * problem_count ** _NEEDED_FRACTION_EXPONENT` of the
# rows [search-10k].
_MIN_NEEDED_FRACTION = 1 / 8
_NEEDED_FRACTION_EXPONENT = 0.2
# A running batch switches to the full matrix only if at least this fraction of the rows is forecast
# to be needed [embeddings-12k, text-20k, nu-poly-15k].
_MIN_SWITCH_FRACTION = 0.55
# Where rows are cheap, a larger full matrix gains too little for its gigabytes (10% at 50,000).
_MAX_CHEAP_FULL_SAMPLES = 1 << 15


def create_uncached_matrix(batch: BatchSamples, dtype: DType, scratch_bytes: int) -> KernelMatrix:
    """Implement `KernelEvaluator.create_uncached_matrix` for data on one device."""
    evaluator = batch.evaluator
    if evaluator.kernel.is_precomputed:
        return FullKernelMatrix(evaluator.backend, evaluator.data, evaluator.order[batch.samples])
    source = TileSource(batch, dtype, scratch_bytes)
    if _is_fusion_allowed(batch, dtype):
        return FusedMatrix(batch, source)
    return RowCache(batch, source, Arena(), 0)


def create_matrix(
    batch: BatchSamples,
    dtype: DType,
    memory_bytes: int,
    arena: Arena,
    problem_count: int,
    needed_fraction: float = 0.0,
) -> tuple[KernelMatrix, float]:
    """Implement `KernelEvaluator.create_matrix` for data on one device."""
    backend = batch.evaluator.backend
    sample_count = len(batch)
    if batch.evaluator.kernel.is_precomputed:
        return create_uncached_matrix(batch, dtype, 0), inf
    # One pair of many classes has diagonal blocks in common with the other pairs.
    is_class_pair = len(batch.spans) == 2 and len(batch.evaluator.order) > sample_count
    if len(batch.spans) > max(2, sample_count // _MIN_MEAN_SPAN_LENGTH):
        batch = batch.select_samples(np.arange(sample_count))
    scratch_bytes = get_scratch_bytes(memory_bytes)
    storage_bytes = memory_bytes - scratch_bytes
    source = TileSource(batch, dtype, scratch_bytes)
    capacity = storage_bytes // ((sample_count + 1) * backend.get_itemsize(dtype))
    can_hold_all_rows = capacity > sample_count

    threshold = _compute_full_threshold(batch, dtype, problem_count) if can_hold_all_rows else inf
    if needed_fraction < threshold:
        if _is_fusion_allowed(batch, dtype):
            return FusedMatrix(batch, source), threshold
        if can_hold_all_rows:
            # On the host, three spare rows let the full matrix take over the cache's buffer.
            capacity = sample_count + 3
        return RowCache(batch, source, arena, capacity), threshold

    try:
        values = arena.allocate_matrix(backend, sample_count + 1, sample_count + 1, dtype)
    except MemoryError:
        return RowCache(batch, source, arena, sample_count // 2), inf
    values[sample_count, :] = 0.0
    values[:, sample_count] = 0.0
    source.write_full_matrix(
        values, is_class_pair and _can_cache_span_blocks(batch, dtype, storage_bytes)
    )
    return FullKernelMatrix(backend, values), inf


def _is_fusion_allowed(batch: BatchSamples, dtype: DType) -> bool:
    evaluator = batch.evaluator
    return evaluator.backend.strategy.matrix != "row_cache" and evaluator.can_fuse(dtype)


def _can_cache_span_blocks(batch: BatchSamples, dtype: DType, storage_bytes: int) -> bool:
    """Return whether the diagonal blocks of all classes fit beside the full matrix of `batch`."""
    evaluator = batch.evaluator
    itemsize = evaluator.backend.get_itemsize(dtype)
    max_span_length = max(stop - start for start, stop in batch.spans)
    required_bytes = len(evaluator.order) * max_span_length * itemsize
    available_bytes = (storage_bytes - (len(batch) + 1) ** 2 * itemsize) // 2
    return required_bytes <= available_bytes and can_allocate(evaluator.backend, required_bytes)


def _compute_full_threshold(batch: BatchSamples, dtype: DType, problem_count: int) -> float:
    """Return the fraction of needed rows from which the full matrix is the fastest.

    0 means always, and infinity never.
    """
    evaluator = batch.evaluator
    backend = evaluator.backend
    if backend.strategy.matrix != "auto":
        return 0.0 if backend.strategy.matrix == "full" else inf

    tuning = backend.tuning
    sample_count = len(batch)
    value_seconds = evaluator.value_seconds
    is_linear = evaluator.kernel.is_linear
    is_fused = evaluator.can_fuse(dtype)
    can_be_block = sample_count * backend.get_itemsize(dtype) <= tuning.max_block_row_bytes
    net_seconds = estimate_full_matrix_seconds(
        tuning,
        sample_count,
        value_seconds,
        problem_count,
        is_class_pair=len(batch.spans) == 2,
        can_be_block=can_be_block,
        replaces_row_cache=not (is_fused or is_linear),
    )
    if net_seconds < 0:  # the overhead that it saves exceeds its cost
        return 0.0
    if is_linear or (is_fused and not can_be_block):
        return inf

    threshold = net_seconds / (sample_count**2 * value_seconds)
    min_fraction = max(
        min(1, _MIN_NEEDED_FRACTION * problem_count**_NEEDED_FRACTION_EXPONENT),
        min(1, evaluator.term_count / sample_count) / 2,  # wide data has many support vectors
    )
    if threshold < min_fraction and not is_fused:
        return 0.0
    store_seconds = tuning.store_seconds
    if is_fused or value_seconds <= store_seconds:  # a row is then computed more than once
        if sample_count > _MAX_CHEAP_FULL_SAMPLES:
            return inf
        threshold = (threshold * value_seconds + store_seconds) / (
            2 * value_seconds + store_seconds
        )
    return max(threshold, _MIN_SWITCH_FRACTION)
