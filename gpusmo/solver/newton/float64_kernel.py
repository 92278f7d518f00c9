"""A batch's kernel in float64, as Newton phases need it.

That is K b for all samples with a bound on its rounding error, and the linear system for a working
set. Sample indices are relative to the batch.

If the batch has few samples, all its problems share one matrix on all of them: K, the data of a
linear kernel, or a low-rank factor. It is computed once, and lets their phases run in lock step.
"""

from bisect import bisect
from functools import cached_property, partial
from math import isqrt

import numpy as np
from scipy import sparse

from gpusmo.backend import Array, ceil_div, cost_model, memory_model
from gpusmo.backend.cost_model import Counts, PhaseCost
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.matrix import KernelMatrix
from gpusmo.kernels import rounding
from gpusmo.kernels.operand import select_rows
from gpusmo.solver.newton.lockstep import Coroutine
from gpusmo.solver.newton.low_rank import compute_pivoted_cholesky
from gpusmo.solver.newton.requests import DeviceMatrix, KernelProduct
from gpusmo.solver.newton.systems import FeatureSystem, KernelSystem, NewtonSystem

_EPSILON = float(np.finfo(np.float64).eps)
# Times the root-sum-square of the terms' largest rounding errors. Compared with long double, on 57
# random RBF and polynomial problems, no row's error was larger.
_ERROR_BOUND_FACTOR = 3
_MIN_PIVOT_ERRORS = 16  # times a kernel value's rounding error; a smaller pivot would be noise
_RANK_GROWTH = 1.5  # after a factor has exceeded its rank limit, the next needs this times as much
_MAX_FEATURES = 2048  # beyond this, one solve in the features takes a quarter of a second
# If kernel values must be computed, the first working set has the larger of these sizes.
_INITIAL_WORKING_SET_SIZE = 3000
_SAMPLES_PER_FREE_VARIABLE = 3
_MIN_WORKING_SET_SIZE = 64  # regardless of the memory budget
_MAX_SHARING_OVERHEAD = 2  # the size of a shared matrix, over that of the blocks that it replaces
_DIAGONAL_BLOCK_SIZE = 16  # the diagonal is read from square blocks of this order
# Memory.
_KERNEL_COPIES = 4  # the block of K, its free rows, their system, and the copy that is factorised
_FACTOR_COPIES = 3  # the factor, its free rows, and their groups' means
_BYTES_PER_SAMPLE = 400  # in the vectors of one running phase


class Float64Kernel:
    """Methods that take `Counts` also accept an array with an entry for each problem."""

    def __init__(
        self, batch: BatchSamples, memory_bytes: int, problem_shape: tuple[int, int]
    ) -> None:
        """Take `problem_shape` as the number of problems and the number of samples in each."""
        self._batch = batch
        self._evaluator = batch.evaluator
        self._backend = batch.evaluator.backend
        self._tuning = self._backend.tuning
        self._memory_bytes = memory_bytes
        self.sample_count = len(batch)

        column_count = self._evaluator.data.shape[1]
        max_rows = memory_bytes // (8 * _FACTOR_COPIES * column_count)
        max_columns = min(_MAX_FEATURES, self.sample_count, max_rows // 2)
        # Whether the data itself is the factor Z of K = Z Z^T.
        self._data_is_factor = self._evaluator.kernel.is_linear and column_count <= max_columns
        self._feature_count = column_count if self._data_is_factor else None
        if not self._data_is_factor:
            max_rows = isqrt(memory_bytes // (8 * _KERNEL_COPIES))
        max_rows = max(_MIN_WORKING_SET_SIZE, min(max_rows, self._evaluator.max_gathered_rows))
        self.max_working_set_size = min(self.sample_count, max_rows)

        problem_count, problem_sample_count = problem_shape
        max_phases = memory_bytes // (_BYTES_PER_SAMPLE * self.sample_count)
        phase_count = max(1, min(problem_count, self._tuning.newton_batch_size, max_phases))
        block_size = min(problem_sample_count, int(self.get_working_set_size(0)))
        self._is_shared = (
            self.sample_count == self.max_working_set_size
            and self.sample_count**2 <= _MAX_SHARING_OVERHEAD * phase_count * block_size**2
        )
        self.max_concurrent_phases = phase_count if self._is_shared else 1
        self._shared_matrix: DeviceMatrix | None = None
        self._shared_factor: DeviceMatrix | None = None
        self._shared_factor_accuracy = np.inf
        self._insufficient_rank = 0  # the last rank limit that a factor exceeded

    def get_working_set_size(self, free_count: Counts) -> Counts:
        """Return the number of samples in a phase's first working set."""
        size = np.inf
        if not self._data_is_factor:
            size = np.maximum(_INITIAL_WORKING_SET_SIZE, _SAMPLES_PER_FREE_VARIABLE * free_count)
        return np.minimum(size, self.max_working_set_size).astype(np.int64)

    @property
    def max_value(self) -> float:
        return self._evaluator.largest_value or 1.0

    # Time estimates

    def estimate_phase_cost(self, free_count: Counts, support_count: Counts) -> PhaseCost:
        working_set_size = self.get_working_set_size(free_count)
        return cost_model.estimate_newton_phase_cost(
            self._tuning,
            working_set_size,
            free_count,
            self._feature_count,
            self.estimate_matrix_seconds(working_set_size),
            self.estimate_product_seconds(support_count),
        )

    def estimate_step_seconds(self, working_set_size: int, free_count: int) -> float:
        return cost_model.estimate_newton_step_seconds(
            self._tuning, working_set_size, free_count, self._feature_count
        )

    def estimate_matrix_seconds(self, working_set_size: Counts) -> Counts:
        """Estimate `create_system`."""
        if self._shared_matrix is not None:
            return 0.0
        row_count = self.sample_count if self._is_shared else working_set_size
        if self._feature_count is not None:
            return cost_model.estimate_read_seconds(
                self._tuning, row_count * self._feature_count, pass_count=8
            )
        return cost_model.estimate_float64_kernel_seconds(
            self._tuning, row_count**2, self._evaluator.term_count
        )

    def estimate_product_seconds(self, support_count: Counts) -> Counts:
        """Estimate `compute_product`."""
        estimate_read_seconds = partial(cost_model.estimate_read_seconds, self._tuning)
        term_count = self._evaluator.term_count
        if self._multiplies_by_shared_matrix:
            return estimate_read_seconds(support_count * self.sample_count, pass_count=1)
        if self._evaluator.kernel.is_linear:  # w = X^T b by `compute_weighted_sums`, and then X w
            w_seconds = estimate_read_seconds(support_count * term_count, pass_count=40)
            return w_seconds + estimate_read_seconds(self.sample_count * term_count, pass_count=8)
        return cost_model.estimate_float64_kernel_seconds(
            self._tuning, support_count * self.sample_count, term_count
        )

    # Linear systems. `samples` has the sample of each variable.

    def create_system(self, samples: np.ndarray) -> NewtonSystem:
        system_type = FeatureSystem if self._data_is_factor else KernelSystem
        if self._is_shared:
            return system_type(self._get_shared_matrix(), samples)
        samples, row_indices = np.unique(samples, return_inverse=True)
        return system_type(self._compute_matrix(samples), row_indices)

    def _get_shared_matrix(self) -> DeviceMatrix:
        if self._shared_matrix is None:
            self._shared_matrix = self._compute_matrix(np.arange(self.sample_count))
        return self._shared_matrix

    def _compute_matrix(self, samples: np.ndarray) -> DeviceMatrix:
        backend, xp = self._backend, self._backend.xp
        if not self._data_is_factor:
            # The block may be a slice of a wider tile. Flattening makes it contiguous.
            flat_values = xp.reshape(self._compute_block(samples, samples), (-1,))
            return self._wrap_matrix(xp.reshape(flat_values, (len(samples), len(samples))))
        row_indices = self._evaluator.order[self._batch.samples[samples]]
        rows = select_rows(backend, self._evaluator.data, row_indices)
        if sparse.issparse(rows):
            rows = backend.asarray(rows.toarray())
        return self._wrap_matrix(xp.astype(rows, xp.float64, copy=False))

    def _wrap_matrix(self, values: Array) -> DeviceMatrix:
        return DeviceMatrix(self._backend, values, self._memory_bytes // (8 * _KERNEL_COPIES))

    def create_low_rank_system(
        self, samples: np.ndarray, accuracy: float, max_truncation_error: float, max_seconds: float
    ) -> tuple[NewtonSystem | None, bool]:
        """Return a system on a factor of K within `accuracy`, and whether the factor is truncated.

        A truncated factor is only within `max_truncation_error`. The system is None if no factor
        fits the memory budget and `max_seconds`.
        """
        if not self._is_shared:
            samples, row_indices = np.unique(samples, return_inverse=True)
            factor, is_truncated = self._compute_factor(
                samples, accuracy, max_truncation_error, max_seconds
            )
            system = None if factor is None else FeatureSystem(factor, row_indices)
            return system, is_truncated
        if self._shared_factor is None or accuracy < self._shared_factor_accuracy:
            all_samples = np.arange(self.sample_count)
            factor, _ = self._compute_factor(all_samples, accuracy, 0.0, max_seconds)
            if factor is None:
                return None, False
            self._shared_factor = factor
            self._shared_factor_accuracy = accuracy
        return FeatureSystem(self._shared_factor, samples), False

    def _compute_factor(
        self, samples: np.ndarray, accuracy: float, max_truncation_error: float, max_seconds: float
    ) -> tuple[DeviceMatrix | None, bool]:
        row_count = len(samples)
        if self._data_is_factor or row_count > self._evaluator.max_gathered_rows:
            return None, False
        max_memory_rank = self._memory_bytes // (8 * _FACTOR_COPIES * row_count)
        ranks = range(min(_MAX_FEATURES, row_count // 2, max_memory_rank))
        estimate_seconds = partial(
            cost_model.estimate_cholesky_seconds,
            self._tuning,
            row_count,
            self._evaluator.term_count,
        )
        max_rank = bisect(ranks, max_seconds, key=estimate_seconds)
        if max_rank <= _RANK_GROWTH * self._insufficient_rank:
            return None, False

        def compute_block(row_indices: np.ndarray, column_indices: np.ndarray) -> Array:
            return self._compute_block(samples[row_indices], samples[column_indices])

        diagonal = self._compute_diagonal(samples)
        if self._evaluator.kernel.is_precomputed:
            itemsize = self._backend.get_itemsize(self._matrix.dtype)
            value_errors = np.finfo(f"f{itemsize}").eps * np.abs(diagonal)
        else:
            value_errors = _EPSILON * self._sensitivity[samples]
        accuracies = np.maximum(accuracy, _MIN_PIVOT_ERRORS * value_errors)
        factor, is_truncated = compute_pivoted_cholesky(
            self._backend, compute_block, diagonal, accuracies, max_rank, max_truncation_error
        )
        if factor is None or is_truncated:
            self._insufficient_rank = max_rank
        return (None if factor is None else self._wrap_matrix(factor)), is_truncated

    # Kernel values

    def compute_host_block(self, row_samples: np.ndarray, column_samples: np.ndarray) -> np.ndarray:
        return self._backend.to_host(self._compute_block(row_samples, column_samples))

    def _compute_block(self, row_samples: np.ndarray, column_samples: np.ndarray) -> Array:
        backend, xp = self._backend, self._backend.xp
        blocks = self._matrix.compute_block(
            backend.asarray(row_samples[None]), backend.asarray(column_samples[None])
        )
        return xp.astype(blocks[0, ...], xp.float64, copy=False)

    def _compute_diagonal(self, samples: np.ndarray) -> np.ndarray:
        shape = ceil_div(len(samples), _DIAGONAL_BLOCK_SIZE), _DIAGONAL_BLOCK_SIZE
        indices = self._backend.asarray(np.resize(samples, shape))
        blocks = self._backend.to_host(self._matrix.compute_block(indices, indices))
        return blocks.diagonal(axis1=1, axis2=2).ravel()[: len(samples)].astype(np.float64)

    @cached_property
    def _matrix(self) -> KernelMatrix:
        scratch_bytes = memory_model.get_scratch_bytes(self._memory_bytes)
        return self._evaluator.create_uncached_matrix(
            self._batch, self._backend.xp.float64, scratch_bytes
        )

    # K b. `weights` has the coefficient of each sample.

    @property
    def _multiplies_by_shared_matrix(self) -> bool:
        # A single phase may succeed with a low-rank factor, and then never needs K.
        is_needed = self._shared_matrix is not None or self.max_concurrent_phases > 1
        return is_needed and not self._data_is_factor

    def compute_product(
        self, weights: np.ndarray, accuracy: float
    ) -> Coroutine[tuple[np.ndarray, np.ndarray]]:
        """Return K `weights` and each entry's error bound; see `compute_exact_product`."""
        support = np.flatnonzero(weights)
        if self._multiplies_by_shared_matrix:
            error_bound = rounding.compute_worst_case_error(
                self._max_error_term,
                np.abs(weights).sum(),
                self.sample_count,
                rounding.get_unit_roundoff(8),
            )
            if error_bound <= accuracy:
                values = yield KernelProduct(self._get_shared_matrix(), support, weights[support])
                return values, np.full(self.sample_count, error_bound)
        samples = self._batch.samples
        scratch_bytes = self._memory_bytes // _KERNEL_COPIES
        return self._evaluator.compute_exact_product(
            samples[support], weights[support], samples, accuracy, scratch_bytes
        )

    def estimate_rounding_error(self, weights: np.ndarray) -> np.ndarray:
        """Estimate the error in each entry of K `weights` from rounding each of its terms."""
        sensitivity = self._sensitivity
        factor = _ERROR_BOUND_FACTOR * _EPSILON
        if self._evaluator.kernel.is_radial:  # only rows of similar norm have a value above 0
            return factor * sensitivity * np.linalg.norm(weights)
        return factor * np.sqrt(sensitivity) * np.sqrt(weights**2 @ sensitivity)

    @cached_property
    def _max_error_term(self) -> float:
        error_terms = self._evaluator.get_error_terms(self._backend.xp.float64)
        return float(error_terms[self._batch.samples].max())

    @cached_property
    def _sensitivity(self) -> np.ndarray:
        """The rounding error of each sample's kernel values, in units of epsilon."""
        kernel = self._evaluator.kernel
        if kernel.is_precomputed:
            return np.abs(self._compute_diagonal(np.arange(self.sample_count)))
        return kernel.compute_sensitivity(self._evaluator.norms[self._batch.samples])
