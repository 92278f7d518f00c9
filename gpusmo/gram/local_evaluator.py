"""The kernel evaluator for data on this device. `sharded.evaluator` has the one for shards."""

import numpy as np

from gpusmo.gram import densities, exact, matrix_factory
from gpusmo.gram.arena import Arena
from gpusmo.gram.evaluator import BatchSamples, KernelEvaluator
from gpusmo.gram.matrix import DType, KernelMatrix


class LocalKernelEvaluator(KernelEvaluator):
    """Computes full kernel rows from its own prepared samples."""

    def create_matrix(
        self,
        batch: BatchSamples,
        dtype: DType,
        memory_bytes: int,
        arena: Arena,
        problem_count: int,
        needed_fraction: float = 0.0,
    ) -> tuple[KernelMatrix, float]:
        return matrix_factory.create_matrix(
            batch, dtype, memory_bytes, arena, problem_count, needed_fraction
        )

    def create_uncached_matrix(
        self, batch: BatchSamples, dtype: DType, scratch_bytes: int
    ) -> KernelMatrix:
        return matrix_factory.create_uncached_matrix(batch, dtype, scratch_bytes)

    def compute_exact_product(
        self,
        support: np.ndarray,
        coef: np.ndarray,
        samples: np.ndarray,
        accuracy: float,
        scratch_bytes: int,
        norm: float | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        return exact.compute_exact_product(
            self, support, coef, samples, accuracy, scratch_bytes, norm
        )

    def compute_densities(
        self, batch: BatchSamples, weight: np.ndarray, samples: np.ndarray, scratch_bytes: int
    ) -> np.ndarray:
        matrix = self.create_uncached_matrix(batch, self.dtype, scratch_bytes)
        return densities.compute_densities(
            self.backend, matrix.compute_rows, samples, np.arange(len(batch)), weight, scratch_bytes
        )
