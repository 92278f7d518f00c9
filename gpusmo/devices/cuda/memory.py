"""All the memory that gpusmo allocates on one GPU.

Scratch arrays come from one pool that lasts as long as the process, because CuPy never frees the
split blocks of a pool that has been dropped. Large buffers, and arrays that outlive a call, come
straight from the driver: as part of a pooled block, a small array would keep all of it allocated.
"""

import sys
import threading
import weakref
from math import inf
from typing import Any

_CUDA_ERROR_MEMORY_ALLOCATION = 2


class DeviceMemory:
    """The allocators of one device, which must be the current one when they are called."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._default_pool = cupy.get_default_memory_pool()
        self._allocated_bytes = 0
        self._lock = threading.RLock()
        self._block_type = type("Block", (cupy.cuda.Memory,), {})  # allows weak references
        self._pool = cupy.cuda.MemoryPool(self._allocate_from_driver)

    def allocate_pooled(self, byte_count: int) -> Any:
        """Allocate memory for a scratch array."""
        return self._pool.malloc(byte_count)

    def allocate_unpooled(self, byte_count: int) -> Any:
        """Allocate a block that returns to the driver as soon as it is dropped."""
        try:
            return self._allocate_from_driver(byte_count)
        except self._cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status != _CUDA_ERROR_MEMORY_ALLOCATION:
                raise
        self.release_idle_blocks()
        try:
            return self._allocate_from_driver(byte_count)
        except self._cupy.cuda.runtime.CUDARuntimeError as error:
            message = f"{byte_count:,} bytes of GPU memory could not be allocated."
            raise MemoryError(message) from error

    def release_idle_blocks(self) -> None:
        self._pool.free_all_blocks()

    def release_external_caches(self) -> None:
        """Make CuPy's default pool and PyTorch release the blocks that no array uses."""
        self._default_pool.free_all_blocks()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def get_free_bytes(self) -> int:
        driver_free_bytes, _ = self._cupy.cuda.runtime.memGetInfo()
        free_bytes = min(driver_free_bytes, self._get_bytes_below_limit())
        return max(0, int(free_bytes)) + self._pool.free_bytes()

    def _get_bytes_below_limit(self) -> float:
        """Return what the default pool's limit (CUPY_GPU_MEMORY_LIMIT) leaves for both pools."""
        limit = self._default_pool.get_limit() or inf
        return limit - self._default_pool.total_bytes() - self._allocated_bytes

    def _allocate_from_driver(self, byte_count: int) -> Any:
        with self._lock:
            if byte_count > self._get_bytes_below_limit():  # the pool handles this as a full GPU
                raise self._cupy.cuda.runtime.CUDARuntimeError(_CUDA_ERROR_MEMORY_ALLOCATION)
            block = self._block_type(byte_count)
            self._add_allocated_bytes(byte_count)
        weakref.finalize(block, self._add_allocated_bytes, -byte_count).atexit = False
        return self._cupy.cuda.MemoryPointer(block, 0)

    def _add_allocated_bytes(self, byte_count: int) -> None:
        with self._lock:
            self._allocated_bytes += byte_count
