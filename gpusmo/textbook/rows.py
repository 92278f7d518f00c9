"""An LRU cache of float64 rows of a batch's kernel matrix, computed on demand."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from gpusmo.gram.evaluator import BatchSamples

_SCRATCH_FRACTION = 0.25  # of the memory budget
_ROW_OVERHEAD_BYTES = 256  # for an array's header and its dictionary entry


class KernelRowCache:
    def __init__(self, batch: BatchSamples, memory_bytes: int) -> None:
        scratch_bytes = int(_SCRATCH_FRACTION * memory_bytes)
        row_bytes = 8 * len(batch) + _ROW_OVERHEAD_BYTES
        self._sample_count = len(batch)
        self._matrix = batch.evaluator.create_uncached_matrix(batch, np.float64, scratch_bytes)
        self._capacity = max(2, (memory_bytes - scratch_bytes) // row_bytes)
        self._rows: OrderedDict[int, np.ndarray] = OrderedDict()

    def make_row_getter(self, samples: np.ndarray) -> Callable[[int], np.ndarray]:
        """Return a function from i to row i of the kernel matrix among `samples`."""
        return lambda i: self._get_row(samples.item(i))[samples]

    def compute_product(self, coef: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Return `coef @ K[samples]`."""
        product = np.zeros((1, self._sample_count))
        row_indices = np.where(coef != 0, samples, -1)
        column_indices = np.arange(self._sample_count)
        self._matrix.add_product(product, row_indices[None], coef[None], column_indices[None])
        return product[0]

    def _get_row(self, sample: int) -> np.ndarray:
        if sample not in self._rows:
            if len(self._rows) == self._capacity:
                self._rows.popitem(last=False)
            self._rows[sample] = self._matrix.compute_rows(np.array([sample]))[0].astype(np.float64)
        self._rows.move_to_end(sample)
        return self._rows[sample]
