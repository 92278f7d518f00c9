"""A kernel matrix that is stored in full: computed at the start, or precomputed by the user."""

import numpy as np

from gpusmo.backend import Array, Backend, EnteringVariables, Entries


class FullKernelMatrix:
    is_fused = False
    row_cost_exceeds_storage = False

    def __init__(self, backend: Backend, values: Array, indices: np.ndarray | None = None) -> None:
        """`indices` has each sample's row and column in `values`.

        Without `indices` the samples are in order, followed by one row and one column of zeros.
        """
        self.dtype = values.dtype
        self.padded_values = values if indices is None else None
        self._backend = backend
        self._values = values
        self._sample_count = values.shape[0] - 1 if indices is None else len(indices)
        self._indices = None if indices is None else backend.asarray(np.append(indices, -1))

    def compute_rows(self, samples: np.ndarray) -> Array:
        backend = self._backend
        rows = backend.take(self._values, self._get_indices(backend.asarray(samples)))
        return backend.xp.take(rows, self._get_indices(backend.arange(self._sample_count)), axis=1)

    def compute_block(self, rows: Array, columns: Array) -> Array:
        rows = self._get_indices(rows)
        columns = self._get_indices(columns)
        return self._values[rows[:, :, None], columns[:, None, :]]

    def fill_block(self, block: Array, entering: EnteringVariables) -> None:
        rows = self._get_indices(entering.slot_samples)
        columns = self._get_indices(entering.samples)
        self._backend.fill_block(block, entering, Entries(self._values, rows, columns))

    def add_product(self, Kb: Array, rows: Array, delta_coef: Array, columns: Array) -> None:
        entries = Entries(self._values, self._get_indices(rows), self._get_indices(columns))
        self._backend.add_rows(Kb, entries, delta_coef)

    def _get_indices(self, samples: Array) -> Array:
        return samples if self._indices is None else self._backend.take(self._indices, samples)
