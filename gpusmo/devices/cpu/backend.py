"""The CPU back end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpusmo.backend import Array, DifferenceTerm, EnteringVariables, Entries
from gpusmo.devices.cpu.address_space import get_address_space_for_arrays, load_native_libraries
from gpusmo.devices.cpu.dense_product import CpuDenseProduct
from gpusmo.devices.cpu.exp_polynomial import compute_float64_exp
from gpusmo.devices.cpu.loop_selection import load_numba_module, loop_selector
from gpusmo.devices.cpu.operations import CpuOperations
from gpusmo.devices.cpu.sparse_product import CpuSparseProduct
from gpusmo.devices.cpu.task_ranges import split_evenly, split_guided
from gpusmo.devices.cpu.thread_pool import ThreadPool, open_thread_pool
from gpusmo.devices.cpu.tuning import CpuTuning
from gpusmo.devices.generic import NumPyLikeBackend
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.dense_factory import create_dense_strategy
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.product_strategy import ProductStrategy
from gpusmo.kernels.sparse_strategy import SparseStrategy, create_sparse_strategy
from gpusmo.kernels.statistics import sum_csr_rows
from gpusmo.solver.operations import SolverOperations
from gpusmo.solver.operations_factory import create_solver_operations

# With fewer rows on the right, SIMD lanes of `sum_differences` would be idle.
_MIN_VECTORISED_ROWS = 32
_READS_PER_FRESH_VALUE = 8  # the cost of writing to newly allocated memory
_NUMPY_PASSES = 30  # the approximate cost of the NumPy version of a loop, in passes over its values
_DIFFERENCE_PASSES = 8  # and that of `sum_differences`, for each column
_MAX_MALLOC_BYTES = 32 << 20  # below this, `calloc` may reuse memory, which it then has to clear


def _should_use_numpy(source: np.ndarray, value_count: int) -> bool:
    """Return whether NumPy replaces a loop that reads `value_count` values of `source`."""
    return source.itemsize == 8 and loop_selector.should_use_numpy(_NUMPY_PASSES, value_count)


def _make_contiguous(*arrays: np.ndarray) -> list[np.ndarray]:
    """Return `arrays` in C order, since Numba would compile a slower loop for each other layout."""
    return [np.ascontiguousarray(array) for array in arrays]


def _widen_to_contiguous(matrix: np.ndarray) -> np.ndarray:
    """Return a contiguous matrix whose leading columns are `matrix`.

    A column slice of a contiguous matrix is not copied. Its extra columns must not be accessed.
    """
    row_count, column_count = matrix.shape
    row_stride, column_stride = matrix.strides
    if (
        matrix.flags.c_contiguous
        or column_stride != matrix.itemsize
        or row_stride < column_count * column_stride
    ):
        return np.ascontiguousarray(matrix)
    return as_strided(matrix, (row_count, row_stride // column_stride))


class CpuBackend(NumPyLikeBackend):
    """NumPy on `n_jobs` threads, with Numba loops for the operations that it lacks."""

    name = "cpu"
    exp_error = 0.6  # the largest is 1.2
    tuning: CpuTuning = CpuTuning()

    def __init__(self, n_jobs: int | None = None) -> None:
        super().__init__(np, "cpu")
        self._n_jobs = n_jobs
        self._pool = ThreadPool(1)
        self._uses_numba = False

    @contextmanager
    def activate_device(self) -> Iterator[None]:
        with super().activate_device(), open_thread_pool(self._n_jobs) as self._pool:
            self.thread_count = self._pool.max_workers
            try:
                yield
            finally:
                self._pool.shutdown()  # `reclaim_memory` may have replaced the first pool

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        return self._pool.map(function, items)

    def split_work(self, length: int, value_count: int) -> list[tuple[int, int]]:
        return split_guided(length, value_count, 1 + self._pool.idle_count)

    def run_in_ranges(
        self, function: Callable[[int, int], None], length: int, value_count: int
    ) -> None:
        """Call `function(start, stop)` on the parts that `split_work` gives, concurrently."""
        self._run_tasks(function, self.split_work(length, value_count))

    def _run_tasks(
        self, function: Callable[[int, int], None], ranges: list[tuple[int, int]]
    ) -> None:
        if len(ranges) == 1:
            function(*ranges[0])
        else:
            self.map(lambda bounds: function(*bounds), ranges)

    def raise_if_cancelled(self) -> None:
        self._pool.raise_if_cancelled()

    def load_loops(self) -> None:
        load_native_libraries()
        self._uses_numba = True

    def get_usable_bytes(self) -> int:
        return min(self.get_free_bytes(), get_address_space_for_arrays(self.thread_count))

    def reclaim_memory(self) -> None:
        """Replace the thread pool, which accepts no more tasks once one has failed."""
        if not self._pool.is_in_job:  # or else the outermost call of `map` reports the failure
            self._pool.shutdown()
            self._pool = ThreadPool(self.thread_count)

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def take(self, array: Array, indices: Array) -> Array:
        return array.take(indices, axis=0)

    def put(self, array: Array, indices: Array, values: Array | float) -> None:
        array[indices] = values

    def grow_blocks(self, blocks: Array, size: int, capacity: int) -> Array:
        shape = len(blocks), capacity, capacity
        # NumPy's `zeros` holds the GIL. Only one large block gains from its untouched pages.
        is_cleared = len(blocks) == 1 or prod(shape) * blocks.itemsize > _MAX_MALLOC_BYTES
        grown = (self.zeros if is_cleared else self.empty)(shape, blocks.dtype)

        def copy_rows(start: int, stop: int) -> None:
            if not is_cleared:
                grown[:, start : stop if stop < size else capacity] = 0
            grown[:, start:stop, :size] = blocks[:, start:stop, :size]

        self.run_in_ranges(copy_rows, size, _READS_PER_FRESH_VALUE * len(blocks) * size * capacity)
        return grown

    def apply_elementwise(self, function_name: str, array: Array) -> Array:
        # Numba is slow to load, so float64 stays with NumPy unless the job needs Numba anyway.
        prefers_numba = self._uses_numba or array.itemsize == 4
        if function_name != "exp" or array.ndim != 2 or not prefers_numba:
            return super().apply_elementwise(function_name, array)
        if _should_use_numpy(array, array.size):
            array[...] = compute_float64_exp(array)
            return array
        rows = _widen_to_contiguous(array)
        load_numba_module("exp").apply_exp(rows, array.shape[1])
        return rows[:, : array.shape[1]]

    def _multiply_without_cast(self, weights: Array, tile: Array) -> Array:
        product = np.zeros((len(weights), tile.shape[1]))
        loop = load_numba_module("loops").add_product
        loop(product, np.ascontiguousarray(weights), _widen_to_contiguous(tile))
        return product

    def add_rows(self, sums: Array, entries: Entries, weights: Array) -> None:
        source, rows, columns = entries
        if _should_use_numpy(source, weights.size * sums.shape[1]):
            super().add_rows(sums, entries, weights)
            return
        loop = load_numba_module("loops").add_rows
        arrays = sums, _widen_to_contiguous(source), *_make_contiguous(rows, weights, columns)
        column_count = sums.shape[1]
        value_count = int(np.count_nonzero(weights)) * column_count
        # The last bits of a sum may depend on the ranges, so those must not depend on the load.
        ranges = split_evenly(column_count, value_count, self.thread_count)
        self._run_tasks(partial(loop, *arrays), ranges)

    def add_radial_rows(self, sums: Array, entries: Entries, weights: Array) -> None:
        points, rows, columns = entries
        loop = load_numba_module("exp").add_radial_rows
        arrays = sums, *_make_contiguous(points, rows, weights, columns)
        # Computing a kernel value costs about as much as reading four.
        value_count = 4 * int(np.count_nonzero(rows >= 0)) * sums.shape[1]
        self.run_in_ranges(partial(loop, *arrays), sums.size, value_count)

    def fill_block(self, block: Array, entering: EnteringVariables, entries: Entries) -> None:
        if _should_use_numpy(block, block.size):
            super().fill_block(block, entering, entries)
            return
        loop = load_numba_module("loops").fill_block
        arrays = block, *_make_contiguous(entering.slots, entering.entering_indices, *entries)
        # Each write goes to another cache line, and so costs about as much as reading eight values.
        value_count = 8 * int(np.count_nonzero(entries.rows >= 0)) * entries.columns.shape[1]
        slot_count = entries.rows.shape[1]
        self.run_in_ranges(partial(loop, *arrays), slot_count, value_count)

    def sum_differences(
        self, term: DifferenceTerm, left: Array, right: Array, factor: float
    ) -> Array:
        sum_count = prod(left.shape[:-1]) * right.shape[-2]
        operation_count = _DIFFERENCE_PASSES * left.shape[-1]
        is_float64 = left.itemsize == right.itemsize == 8
        if is_float64 and loop_selector.should_use_numpy(operation_count, sum_count):
            return super().sum_differences(term, left, right, factor)
        if right.shape[-2] < min(left.shape[-2], _MIN_VECTORISED_ROWS):
            return self.sum_differences(term, right, left, factor).mT.copy()
        loop = load_numba_module("differences").add_dense_differences
        sums = np.zeros((*left.shape[:-1], right.shape[-2]))
        for problem in np.ndindex(left.shape[:-2]):
            loop(int(term), *_make_contiguous(left[problem], right[problem]), sums[problem])
        return np.multiply(sums, factor, out=sums)

    def sum_sparse_differences(
        self, term: DifferenceTerm, left: Any, right: Any, factor: float
    ) -> Array:
        l1_norms = (sum_csr_rows(np.abs(matrix.data), matrix.indptr) for matrix in (left, right))
        sums = np.add.outer(*l1_norms)
        operands = (
            (matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data)
            for matrix in (left, right.tocsc())
        )
        load_numba_module("differences").correct_shared_columns(int(term), *operands, sums)
        return np.multiply(sums, factor, out=sums)

    def pack_sparse_left(self, matrix: Any) -> Any:
        return load_numba_module("panels").pack_sparse_left(matrix)

    def pack_sparse_right(self, matrix: Any) -> Any:
        return load_numba_module("panels").pack_sparse_right(matrix)

    def multiply_sparse(self, left: Any, right: Any) -> Array:
        return load_numba_module("panels").multiply_sparse(left, right)


@create_solver_operations.register
def _create_cpu_operations(backend: CpuBackend) -> SolverOperations:
    return CpuOperations(backend, backend.run_in_ranges)


@create_dense_strategy.register
def _create_cpu_dense_strategy(
    backend: CpuBackend, kernel: Kernel, profile: DataProfile
) -> ProductStrategy:
    return CpuDenseProduct(backend, kernel, profile, backend.tuning)


@create_sparse_strategy.register
def _create_cpu_sparse_strategy(
    backend: CpuBackend, kernel: Kernel, profile: DataProfile
) -> SparseStrategy:
    return CpuSparseProduct(kernel, profile)
