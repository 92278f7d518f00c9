"""The back end for CuPy arrays on one GPU. `gpusmo.backend.base` specifies its methods."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
from numpy import int32

from gpusmo.backend import (
    Array,
    DifferenceTerm,
    EnteringVariables,
    Entries,
    Spans,
    TileTarget,
    ceil_div,
)
from gpusmo.devices.cuda.dense_product import CudaDenseProduct
from gpusmo.devices.cuda.epilogue import apply_epilogue
from gpusmo.devices.cuda.launch import (
    WARP_SIZE,
    choose_thread_count,
    launch_kernel,
    load_cuda_module,
)
from gpusmo.devices.cuda.memory import DeviceMemory
from gpusmo.devices.cuda.namespace import load_namespace
from gpusmo.devices.cuda.operations import CudaOperations, choose_subproblem_launch_shape
from gpusmo.devices.cuda.sparse import SparseRows, multiply_sparse_rows
from gpusmo.devices.cuda.tensor_core_check import verify_tensor_cores
from gpusmo.devices.cuda.transfer import MIN_STAGED_BYTES, StagingBuffers
from gpusmo.devices.cuda.tuning import H100, scale_tuning_to_device
from gpusmo.devices.generic import NumPyLikeBackend
from gpusmo.imports import load_module
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.dense_factory import create_dense_strategy
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.product_strategy import ProductStrategy
from gpusmo.kernels.tiles import split_range
from gpusmo.solver.operations_factory import create_solver_operations

# These must match the `.cu` files.
_BLOCK_THREADS = 256  # of all kernels that this module launches, except `add_rows`
_MAX_ADD_ROWS_THREADS = 128
_DIFFERENCE_TILE_ROWS, _DIFFERENCE_TILE_COLUMNS = 64, 16
_RADIAL_BLOCK_BYTES = 256  # of kernel values in one row of a block of `add_radial_rows`

_THREADS_PER_MULTIPROCESSOR = 1024  # that every GPU keeps resident, at 64 registers each
_SECTOR_COLUMNS = 8  # fewer adjacent float32 values would waste part of each memory access
_MIN_TENSOR_CORE_CAPABILITY = 70
_MAX_CUPY_UPLOAD_BYTES = 1 << 16  # CuPy keeps its pinned buffers, so larger copies avoid them
_UPLOAD_CHUNK_BYTES = 1 << 24  # of strided data that is made contiguous on the host at a time
# Parts of the messages with which the driver and the libraries report their own failed allocations.
_OUT_OF_MEMORY_MESSAGES = "cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "ALLOC_FAILED"

_initialization_lock = threading.Lock()
_staging_buffers = StagingBuffers()
_tensor_core_checks: dict[int, bool] = {}  # by device index


@cache
def _get_device_memory(device_index: int) -> DeviceMemory:
    return DeviceMemory(load_module("cupy"))


def _release_idle_blocks(device: Any, memory: DeviceMemory) -> None:
    with device:
        memory.release_idle_blocks()


def _is_allocation_failure(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(
        message in str(error) for message in _OUT_OF_MEMORY_MESSAGES
    )


class CudaBackend(NumPyLikeBackend):
    tuning = H100
    is_host = False

    def __init__(self, index: int) -> None:
        self._cupy = cupy = load_module("cupy")
        with _initialization_lock:
            super().__init__(load_namespace(), cupy.cuda.Device(index))
            self._memory = _get_device_memory(index)
            load_cuda_module()
        self.name = f"cuda:{index}"
        device = self.device
        self._multiprocessor_count = device.attributes["MultiProcessorCount"]
        self.tuning = scale_tuning_to_device(
            self.tuning, device.attributes, device.compute_capability, device.mem_info[1]
        )
        self.chunk_values = self.tuning.tile_values
        # TF32 keeps 10 bits of each factor, which is too few for a kernel's exponent.
        self.has_float32_products = not int(os.environ.get("CUPY_TF32", "0"))
        # An allocator that the user has installed, such as RMM's, is never replaced.
        default_allocator = cupy.get_default_memory_pool().malloc
        self._has_user_allocator = cupy.cuda.get_allocator() != default_allocator

    def has_tensor_cores(self) -> bool:
        """Return whether the GPU has tensor cores that pass a check, which runs on first use."""
        if self.device.id not in _tensor_core_checks:
            is_supported = int(self.device.compute_capability) >= _MIN_TENSOR_CORE_CAPABILITY
            _tensor_core_checks[self.device.id] = is_supported and verify_tensor_cores(self)
        return _tensor_core_checks[self.device.id]

    # Memory

    @contextmanager
    def activate_device(self) -> Iterator[None]:
        with self.device:
            try:
                with self._use_allocator(self._memory.allocate_pooled), super().activate_device():
                    yield
            except BaseException as error:
                # The traceback's frames still hold arrays and this back end, so their memory can
                # be released only once the back end is dropped.
                finalizer = weakref.finalize(self, _release_idle_blocks, self.device, self._memory)
                finalizer.atexit = False
                if _is_allocation_failure(error):
                    raise MemoryError(str(error)) from error
                raise
            finally:
                self._memory.release_idle_blocks()

    def bypass_memory_pool(self) -> AbstractContextManager[Any]:
        return self._use_allocator(self._memory.allocate_unpooled)

    def _use_allocator(self, allocator: Callable[[int], Any]) -> AbstractContextManager[Any]:
        if self._has_user_allocator:
            return nullcontext()
        return self._cupy.cuda.using_allocator(allocator)

    def get_free_bytes(self) -> int:
        with self.device:
            return self._memory.get_free_bytes()

    def reclaim_memory(self) -> None:
        with self.device:
            self._memory.release_idle_blocks()
            self._memory.release_external_caches()

    # The cost of SMO iterations

    def get_pair_step_limit(self, problem_count: int, working_set_size: int) -> int:
        seconds = problem_count * self.estimate_pair_step_seconds(problem_count, working_set_size)
        return max(1, int(self.tuning.launch_seconds / seconds))

    def estimate_pair_step_seconds(self, problem_count: int, working_set_size: int) -> float:
        """Count the waves of thread blocks: blocks that are not resident wait for the others."""
        thread_count, _ = choose_subproblem_launch_shape(problem_count, working_set_size, 4)
        resident_blocks = self._multiprocessor_count * (_THREADS_PER_MULTIPROCESSOR // thread_count)
        wave_count = ceil_div(problem_count, resident_blocks)
        return self.tuning.pair_step_seconds * wave_count / problem_count

    # Transfers. Arrays are created on the current device, which `activate_device` has set.

    def asarray(self, array: Any, dtype: Any = None) -> Array:
        if not isinstance(array, np.ndarray) or array.nbytes <= _MAX_CUPY_UPLOAD_BYTES:
            return self._cupy.asarray(array, dtype=dtype)
        result = self._cupy.empty(array.shape, array.dtype if dtype is None else dtype)
        if result.nbytes >= MIN_STAGED_BYTES and _staging_buffers.upload_array(array, result):
            return result
        chunk_rows = max(1, _UPLOAD_CHUNK_BYTES // result[0].nbytes)
        for start in range(0, len(array), chunk_rows):
            rows = slice(start, start + chunk_rows)
            result[rows].set(np.ascontiguousarray(array[rows], result.dtype))
        return result

    def upload_data(self, data: Any) -> Array:
        return self._cupy.ascontiguousarray(self.asarray(data))

    def to_host(self, array: Array) -> np.ndarray:
        return self._cupy.asnumpy(array)

    def read_rows(self, arrays: Sequence[Array], rows: np.ndarray) -> list[np.ndarray]:
        """Gather the rows into one buffer, so that they take one transfer and one wait."""
        edges = np.cumsum([0, *(len(rows) * array.shape[1] for array in arrays)]).tolist()
        row_indices = self.asarray(rows)
        buffer = self.empty(edges[-1], np.float64)

        def split_buffer(flat: Array) -> list[Array]:
            return [
                flat[start:stop].view(array.dtype).reshape(len(rows), array.shape[1])
                for array, (start, stop) in zip(arrays, pairwise(edges), strict=True)
            ]

        for array, destination in zip(arrays, split_buffer(buffer), strict=True):
            array.take(row_indices, axis=0, out=destination)
        return split_buffer(self.to_host(buffer))

    # Indexing

    def take(self, array: Array, indices: Array) -> Array:
        return array.take(indices, axis=0)

    def put(self, array: Array, indices: Array, values: Array | float) -> None:
        array[indices] = values

    def store_tile(self, tile: Array, target: TileTarget) -> None:
        apply_epilogue(self, tile, tile.shape[1], target, applies_exp=False)

    def fill_block(self, kernel_tile: Array, entering: EnteringVariables, entries: Entries) -> None:
        source, rows, columns = entries
        entering_count = columns.shape[1]
        thread_count = choose_thread_count(entering_count, _BLOCK_THREADS)
        launch_kernel(
            "fill_kernel_tile", (kernel_tile.dtype,), rows.size, thread_count,
            kernel_tile, kernel_tile.shape[1], entering.slots, entering.entering_indices, source,
            source.shape[1], rows, columns, int32(len(columns)), int32(rows.shape[1]),
            int32(entering_count),
        )  # fmt: skip

    # Weighted sums of kernel rows; see weighted_sums.cu

    def add_rows(self, sums: Array, entries: Entries, weights: Array) -> None:
        source, rows, columns = entries
        problem_count, column_count = sums.shape
        thread_count = choose_thread_count(column_count, _MAX_ADD_ROWS_THREADS)
        blocks_per_problem = ceil_div(column_count, thread_count)
        launch_kernel(
            "add_rows", (source.dtype,), problem_count * blocks_per_problem, thread_count,
            sums, weights, source, source.shape[1], rows, columns, int32(len(columns)),
            int32(rows.shape[1]), column_count, int32(blocks_per_problem),
        )  # fmt: skip

    def add_radial_rows(self, sums: Array, entries: Entries, weights: Array) -> None:
        """Split the rows among launches, so that none exceeds `Tuning.launch_seconds`."""
        points, rows, columns = entries
        problem_count, column_count = sums.shape
        blocks_per_problem = ceil_div(column_count, _RADIAL_BLOCK_BYTES // points.itemsize)
        block_count = problem_count * blocks_per_problem
        seconds_per_row = sums.size * self.tuning.estimate_value_seconds(points.shape[1])
        if points.dtype == np.float64:
            seconds_per_row *= self.tuning.float64_slowdown
        rows_per_launch = max(1, int(self.tuning.launch_seconds / seconds_per_row))
        for start, stop in split_range(rows.shape[1], rows_per_launch):
            launch_kernel(
                "add_radial_rows", (points.dtype,), block_count, _BLOCK_THREADS,
                sums, weights[:, start:stop], points, int32(points.shape[1]), rows[:, start:stop],
                columns, int32(len(columns)), int32(stop - start), column_count,
                int32(blocks_per_problem),
            )  # fmt: skip

    def add_spans(
        self, sums: Array, weights: Array, tile: Array, first_row: int, spans: Spans
    ) -> None:
        span_count, weight_row_count, column_count = sums.shape
        output_count = span_count * weight_row_count
        # With fewer columns in a block, more threads divide the rows of a span.
        block_columns = min(WARP_SIZE, 1 << (column_count - 1).bit_length())
        if output_count * ceil_div(column_count, block_columns) < 2 * self._multiprocessor_count:
            block_columns = min(block_columns, _SECTOR_COLUMNS)
        blocks_per_output = ceil_div(column_count, block_columns)
        launch_kernel(
            "add_spans", (tile.dtype,), output_count * blocks_per_output, _BLOCK_THREADS,
            sums, weights, weights.shape[1], tile, first_row, len(tile), spans.device_edges,
            int32(weight_row_count), column_count, int32(block_columns), int32(blocks_per_output),
        )  # fmt: skip

    # Pairwise distances; see differences.cu

    def sum_differences(
        self, term: DifferenceTerm, left: Array, right: Array, factor: float
    ) -> Array:
        *stack_shape, left_count, feature_count = left.shape
        right_count = right.shape[-2]
        output = self.empty((*stack_shape, left_count, right_count), np.float64)
        tile_rows = ceil_div(left_count, _DIFFERENCE_TILE_ROWS)
        tile_columns = ceil_div(right_count, _DIFFERENCE_TILE_COLUMNS)
        launch_kernel(
            "sum_differences", (), prod(stack_shape) * tile_rows * tile_columns, _BLOCK_THREADS,
            int32(term), left, right, np.float64(factor), left_count, right_count, feature_count,
            output,
        )  # fmt: skip
        return output

    def sum_sparse_differences(
        self, term: DifferenceTerm, left: Any, right: Any, factor: float
    ) -> Array:
        output = self.empty((left.shape[0], right.shape[0]), np.float64)
        launch_kernel(
            "sum_sparse_differences", (), ceil_div(output.size, _BLOCK_THREADS), _BLOCK_THREADS,
            int32(term), *self._upload_csr_arrays(left), *self._upload_csr_arrays(right),
            np.float64(factor), *output.shape, output,
        )  # fmt: skip
        return output

    def _upload_csr_arrays(self, matrix: Any) -> tuple[Array, Array, Array]:
        indptr = self.asarray(matrix.indptr, np.int64)
        return indptr, self.asarray(matrix.indices, np.int64), self.asarray(matrix.data)

    # Sparse products

    def pack_sparse_right(self, matrix: Any) -> SparseRows:
        return SparseRows.from_scipy(matrix)

    pack_sparse_left = pack_sparse_right

    def multiply_sparse(self, left: SparseRows, right: SparseRows) -> Array:
        return multiply_sparse_rows(left, right, self.chunk_values // 4)


create_solver_operations.register(CudaBackend, CudaOperations)


@create_dense_strategy.register
def _create_dense_strategy(
    backend: CudaBackend, kernel: Kernel, profile: DataProfile
) -> ProductStrategy:
    return CudaDenseProduct(backend, kernel, profile, backend.has_tensor_cores)
