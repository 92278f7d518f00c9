"""Imports CuPy, starts the CUDA runtime and lists the GPUs, with a cause for each failure."""

import atexit
import os
import shutil
import tempfile
import threading
from contextlib import suppress
from importlib.util import find_spec
from types import ModuleType

from gpusmo.imports import load_module

# Values of `cudaError_t`.
_INITIALIZATION_ERROR = 3
_INSUFFICIENT_DRIVER = 35
_NO_DEVICE = 100

_FORK_ADVICE = (
    "CUDA does not work in a process that was forked after CUDA had started. Start processes "
    "with multiprocessing's 'spawn' method, or with joblib."
)
_DRIVER_ADVICE = "The extra 'cuda12' needs driver 525 or newer, and 'cuda13' needs 580."

_cache_directory_lock = threading.Lock()
_cuda_process_id: int | None = None  # of the process that started CUDA


class NoGpuError(RuntimeError):
    """No GPU is available, which is normal and needs no warning."""


class BrokenGpuError(RuntimeError):
    """A GPU is present but does not work, which the user should be told."""


def count_gpus() -> int:
    """Start CUDA and return the number of GPUs, or raise `NoGpuError` or `BrokenGpuError`."""
    global _cuda_process_id
    if _cuda_process_id not in (None, os.getpid()):
        raise BrokenGpuError(_FORK_ADVICE)
    runtime = _import_cupy().cuda.runtime
    try:
        gpu_count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DEVICE:
            raise NoGpuError("The NVIDIA driver sees no GPU.") from None
        if error.status == _INSUFFICIENT_DRIVER and runtime.driverGetVersion() == 0:
            raise NoGpuError("There is no NVIDIA driver.") from None
        advice = _FORK_ADVICE if error.status == _INITIALIZATION_ERROR else _DRIVER_ADVICE
        raise BrokenGpuError(f"CUDA does not start: {error}. {advice}") from error
    _cuda_process_id = os.getpid()
    return gpu_count


def get_current_gpu() -> int:
    """Return the index of the calling thread's current CUDA device."""
    return load_module("cupy").cuda.runtime.getDevice()


def describe_gpu(index: int) -> str:
    """Return the model name and the total memory of GPU `index`."""
    properties = load_module("cupy").cuda.runtime.getDeviceProperties(index)
    return f"{properties['name'].decode()}, {properties['totalGlobalMem'] / 2**30:.0f} GiB"


def _import_cupy() -> ModuleType:
    if find_spec("cupy") is None:
        raise NoGpuError("CuPy is not installed: add gpusmo's extra 'cuda12' or 'cuda13'.")
    with _cache_directory_lock:
        _ensure_kernel_cache_directory()
    try:
        return load_module("cupy")
    except (ImportError, OSError) as error:
        raise BrokenGpuError(f"CuPy is installed but does not import: {error}") from error


def _ensure_kernel_cache_directory() -> None:
    """Use a temporary directory if the default is not writable, since CuPy would not import."""
    if _cuda_process_id or "CUPY_CACHE_DIR" in os.environ:
        return
    default_directory = os.path.expanduser("~/.cupy/kernel_cache")
    with suppress(OSError):
        os.makedirs(default_directory, exist_ok=True)
    if not os.access(default_directory, os.W_OK):
        with suppress(OSError):  # the import then fails, and names the directory
            os.environ["CUPY_CACHE_DIR"] = directory = tempfile.mkdtemp(prefix="cupy-")
            atexit.register(shutil.rmtree, directory, ignore_errors=True)
