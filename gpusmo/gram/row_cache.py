"""A kernel matrix whose rows are computed as updates need them, and cached if that saves time.

A row is admitted once computing it has cost as much as storing it would. When the cache is full,
the least recently used (LRU) rows are evicted. Rows that are not admitted are computed and used
tile by tile. The linear kernel needs no rows, so its cache has no capacity.

The LRU metadata is in host memory, so each update needs one device-to-host copy of its row indices.
"""

import numpy as np

from gpusmo.backend import Array, EnteringVariables, Entries
from gpusmo.gram.arena import Arena
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.tiles import TileSource
from gpusmo.kernels.tiles import split_range


class RowCache:
    padded_values = None
    is_fused = False

    def __init__(
        self, batch: BatchSamples, source: TileSource, arena: Arena, capacity: int
    ) -> None:
        """The cache grows within `arena`, up to `capacity` rows."""
        backend = source.backend
        self.dtype = source.dtype
        self._backend = backend
        self._source = source
        self._arena = arena
        self._is_linear = batch.evaluator.kernel.is_linear
        self._capacity = 0 if self._is_linear else capacity
        self._can_grow = self._capacity > 0
        self._rows = backend.empty((0, source.column_count), source.dtype)
        self._cached_count = 0
        self._clock = 0  # counts updates
        self._is_complete = True  # whether every row that was ever needed is cached
        self._misses_before_admission = 0
        if backend.strategy.cache_rows == "auto":
            store_cost = backend.tuning.store_seconds / batch.evaluator.value_seconds
            self._misses_before_admission = int(store_cost)

        # By sample. The last slot entry serves the sample -1.
        self._slots = np.full(source.row_count + 1, -1)
        self._device_slots: Array  # a copy of `_slots`, from the first admission on
        self._miss_counts = np.zeros(source.row_count, np.int64)
        # By slot.
        self._slot_samples = np.zeros(self._capacity, np.int64)
        self._last_use = np.zeros(self._capacity, np.int64)

        self.row_cost_exceeds_storage = not (self._misses_before_admission or self._is_linear)
        self.recomputed_row_count = 0  # for lack of capacity

    def compute_rows(self, samples: np.ndarray) -> Array:
        return self._source.compute_rows(samples)

    def compute_block(self, rows: Array, columns: Array) -> Array:
        return self._source.compute_block(rows, columns)

    def fill_block(self, block: Array, entering: EnteringVariables) -> None:
        reads_cache = self._is_complete and self.row_cost_exceeds_storage
        if reads_cache and self._cached_count:
            entries = self._get_cached_entries(entering.slot_samples, entering.samples)
            self._backend.fill_block(block, entering, entries)
        self._source.fill_block(block, entering, only_entering=reads_cache)

    def add_product(self, Kb: Array, rows: Array, delta_coef: Array, columns: Array) -> None:
        host_rows = self._backend.to_host(rows)
        uncached = self._update_cache(host_rows)
        if self._cached_count:
            self._backend.add_rows(Kb, self._get_cached_entries(rows, columns), delta_coef)
        if not len(uncached):
            return
        self._is_complete = False
        if self._is_linear or self._backend.is_host or len(host_rows) == 1:
            self._add_dense_product(Kb, uncached, host_rows, delta_coef, columns)
        else:
            self._add_scratch_rows(Kb, uncached, host_rows, delta_coef, columns)

    def _update_cache(self, rows: np.ndarray) -> np.ndarray:
        """Record a use of `rows` and admit those that qualify. Returns the uncached samples."""
        is_needed = np.zeros(len(self._slots), bool)
        is_needed[rows] = True
        needed = is_needed[:-1].nonzero()[0]
        slots = self._slots[needed]
        hit_slots = slots[slots >= 0]
        missing = needed[slots < 0]
        self._clock += 1
        self._last_use[hit_slots] = self._clock
        if not len(missing):
            return missing
        miss_counts = self._miss_counts[missing] = self._miss_counts[missing] + 1
        if not self._is_linear:
            is_recomputed = miss_counts > self._misses_before_admission + 1
            self.recomputed_row_count += int(np.count_nonzero(is_recomputed))

        candidates = missing[miss_counts > self._misses_before_admission]
        if self._cached_count + len(candidates) > self._rows.shape[0]:
            self._grow_cache(self._cached_count + len(candidates))
        admitted = candidates[: self._rows.shape[0] - len(hit_slots)]  # hits are never evicted
        if len(admitted):
            self._admit_rows(admitted)
        return missing[self._slots[missing] < 0]

    def _get_cached_entries(self, rows: Array, columns: Array) -> Entries:
        return Entries(self._rows, self._backend.take(self._device_slots, rows), columns)

    def _grow_cache(self, row_count: int) -> None:
        """Grow to `row_count` rows or, if memory is short, continue with fewer.

        The executor would also recover from a `MemoryError`, but only by restarting the batch with
        a quarter of the budget. Recovering here keeps the cached rows and the solver's progress.
        """
        while self._can_grow:
            try:
                self._rows = self._arena.grow_matrix(
                    self._backend, self._rows, row_count, self._capacity
                )
            except MemoryError:
                self._capacity //= 2
                self._can_grow = not self._rows.shape[0] and self._capacity > 0
            else:
                self._can_grow = self._rows.shape[0] >= row_count
                return

    def _admit_rows(self, samples: np.ndarray) -> None:
        """Compute the rows of `samples` into empty slots, and then into those of the LRU rows."""
        cached_count = self._cached_count
        self._cached_count = min(cached_count + len(samples), self._rows.shape[0])
        slots = np.arange(cached_count, self._cached_count)
        if evicted_count := len(samples) - len(slots):
            last_use = self._last_use[:cached_count]
            evicted_slots = np.argpartition(last_use, evicted_count - 1)[:evicted_count]
            self._slots[self._slot_samples[evicted_slots]] = -1
            self._is_complete = False
            slots = np.concatenate([np.sort(evicted_slots), slots])
        self._slots[samples] = slots
        self._slot_samples[slots] = samples
        self._last_use[slots] = self._clock
        # After an eviction, the row is admitted again at its next use.
        self._miss_counts[samples] = self._misses_before_admission + 1
        self._device_slots = self._backend.asarray(self._slots)
        self._source.write_rows(samples, self._rows, slots)

    def _add_dense_product(
        self, Kb: Array, samples: np.ndarray, rows: np.ndarray, delta_coef: Array, columns: Array
    ) -> None:
        """Add the part of `add_product` that is due to `samples`, as `weights @ K[samples]`."""
        backend = self._backend
        xp = backend.xp
        problem_count = len(rows)
        weight_count = problem_count * len(samples)
        weight_columns = self._find_positions(samples, rows)
        flat_indices = weight_columns + len(samples) * np.arange(problem_count)[:, None]
        flat_indices = np.where(weight_columns < 0, weight_count, flat_indices)  # a discarded sum
        weights = backend.sum_by_index(
            backend.asarray(flat_indices.ravel()), xp.reshape(delta_coef, (-1,)), weight_count + 1
        )
        weights = xp.reshape(weights[:weight_count], (problem_count, len(samples)))
        product = self._source.compute_product(weights, samples)
        entries = Entries(product, backend.arange(problem_count)[:, None], columns)
        backend.add_rows(Kb, entries, backend.asarray(np.ones((problem_count, 1))))

    def _add_scratch_rows(
        self, Kb: Array, samples: np.ndarray, rows: np.ndarray, delta_coef: Array, columns: Array
    ) -> None:
        """Add the part of `add_product` that is due to `samples`, through rows in scratch memory.

        Each problem reads only its own entries. For the many class pairs of a GPU's batch, that is
        a small part of the work of `_add_dense_product`.
        """
        backend = self._backend
        for start, stop in split_range(len(samples), self._source.scratch_row_count):
            chunk = samples[start:stop]
            positions = backend.asarray(self._find_positions(chunk, rows))
            # A temporary, so that one chunk's rows are freed before the next are allocated.
            backend.add_rows(
                Kb, Entries(self._source.compute_rows(chunk), positions, columns), delta_coef
            )

    def _find_positions(self, samples: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the index in `samples` of each entry of `rows`, or -1 if it is absent."""
        positions = np.full(len(self._slots), -1)
        positions[samples] = np.arange(len(samples))
        return positions[rows]
