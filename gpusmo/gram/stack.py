"""Full kernel matrices of one size, for a batch whose problems need not have the same kernel.

With matrices of n rows and one of padding, row i of matrix m is the sample m (n + 1) + i. All
samples of a problem are in one matrix.
"""

from math import inf

import numpy as np

from gpusmo.backend import Array, Backend, EnteringVariables, Entries
from gpusmo.gram.arena import Arena
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.local_evaluator import LocalKernelEvaluator
from gpusmo.gram.matrix import DType, KernelMatrix
from gpusmo.kernels.formula import Precomputed
from gpusmo.kernels.weighted_sums import compute_weighted_sums


class KernelStack:
    """The `KernelMatrix` of `values`, which has the shape (matrices, n + 1, n + 1)."""

    is_fused = False
    row_cost_exceeds_storage = False

    def __init__(self, backend: Backend, values: Array) -> None:
        matrix_count, self._stride, _ = values.shape
        self.dtype = values.dtype
        self.padded_values = values if matrix_count > 1 else values[0, ...]
        self.rows = backend.xp.reshape(values, (-1, self._stride))  # by sample
        self._backend = backend

    def compute_rows(self, samples: np.ndarray) -> Array:
        """Return the row of each of `samples` within its own matrix."""
        return self._backend.take(self.rows, self._backend.asarray(samples))[:, :-1]

    def compute_block(self, rows: Array, columns: Array) -> Array:
        return self.rows[rows[:, :, None], self._get_columns(columns)[:, None, :]]

    def fill_block(self, block: Array, entering: EnteringVariables) -> None:
        entries = Entries(self.rows, entering.slot_samples, self._get_columns(entering.samples))
        self._backend.fill_block(block, entering, entries)

    def add_product(self, Kb: Array, rows: Array, delta_coef: Array, columns: Array) -> None:
        entries = Entries(self.rows, rows, self._get_columns(columns))
        self._backend.add_rows(Kb, entries, delta_coef)

    def _get_columns(self, samples: Array) -> Array:
        return self._backend.xp.where(samples < 0, samples, samples % self._stride)


class StackEvaluator(LocalKernelEvaluator):
    """Presents `stack` as a precomputed kernel, whose values are at most `largest_value`.

    It serves pair steps with finite boxes. Newton phases would need values across matrices.
    """

    def __init__(self, backend: Backend, stack: KernelStack, largest_value: float) -> None:
        super().__init__(backend, Precomputed(), stack.rows, np.arange(stack.rows.shape[0]))
        self.largest_value = largest_value
        self._stack = stack

    def create_matrix(
        self,
        batch: BatchSamples,
        dtype: DType,
        memory_bytes: int,
        arena: Arena,
        problem_count: int,
        needed_fraction: float = 0.0,
    ) -> tuple[KernelMatrix, float]:
        return self._stack, inf

    def get_error_terms(self, dtype: DType) -> np.ndarray:
        return np.full(len(self.order), self.largest_value / 2)

    def compute_exact_product(
        self,
        support: np.ndarray,
        coef: np.ndarray,
        samples: np.ndarray,
        accuracy: float,
        scratch_bytes: int,
        norm: float | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        backend = self.backend
        blocks = self._stack.compute_block(*map(backend.asarray, (support[None], samples[None])))
        sums = compute_weighted_sums(backend.xp, backend.asarray(coef[None]), blocks[0, ...])
        values = backend.to_host(sums)[0]
        return values, np.spacing(np.abs(values))
