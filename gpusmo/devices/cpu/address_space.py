"""The limit on virtual memory that `ulimit -v` or `ulimit -d` sets.

Unlike physical memory, address space is taken by an allocation whether or not it is ever written.
OpenBLAS and Numba's LLVM abort the process if they cannot map theirs. The sizes below were measured
on Linux x86-64, with Numba's disk cache empty, and rounded up.
"""

import sys
from functools import cache

import numpy as np
import psutil

from gpusmo.imports import load_module

if sys.platform != "win32":
    import resource

# An 8 MiB stack, a 64 MiB malloc arena, and a 32 MiB buffer for each of NumPy's and SciPy's BLAS.
BYTES_PER_THREAD = 136 << 20
_FIRST_FIT_BYTES = 304 << 20  # OpenBLAS's buffer, importing Numba, and compiling the first loops
_COMPILER_BYTES = 64 << 20  # compiling more loops, as any later fit may; 34 MB was too little


def get_free_address_space() -> int:
    """Return the bytes that the process may still map, or `sys.maxsize` if it has no limit."""
    free_bytes = sys.maxsize
    if sys.platform != "win32":
        for limit_type, usage_field in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
            limit, _ = resource.getrlimit(limit_type)
            if limit != resource.RLIM_INFINITY:  # macOS does not report "data"
                usage = getattr(psutil.Process().memory_info(), usage_field, 0)
                free_bytes = min(free_bytes, limit - usage)
    return max(free_bytes, 0)


def get_address_space_for_arrays(thread_count: int) -> int:
    """Return the free address space less what the compiler and threads need, or an eighth of it."""
    free_bytes = get_free_address_space()
    thread_bytes = BYTES_PER_THREAD * thread_count if thread_count > 1 else 0
    return max(free_bytes // 8, free_bytes - _COMPILER_BYTES - thread_bytes)


def load_native_libraries() -> None:
    """Let BLAS and Numba map their memory before any is budgeted, or else raise `MemoryError`."""
    free_bytes = get_free_address_space()
    is_numba_loaded = "gpusmo.devices.cpu.jit" in sys.modules
    required_bytes = _COMPILER_BYTES if is_numba_loaded else _FIRST_FIT_BYTES
    if free_bytes < required_bytes:
        raise MemoryError(
            f"BLAS and Numba need {required_bytes >> 20} MB of address space, but the process's "
            f"limit leaves {free_bytes >> 20} MB. Raise the limit (ulimit -v or -d)."
        )
    _map_blas_buffer()  # with no limit too, since one may be set later
    if free_bytes < sys.maxsize:
        load_module("gpusmo.devices.cpu.jit")


@cache
def _map_blas_buffer() -> None:
    """Multiply two matrices that are large enough for OpenBLAS to map its buffer."""
    square = np.ones((256, 256))
    square @ square
