"""Whether this machine can run the CUDA emulator, or has a GPU. Nothing here imports CuPy."""

import ctypes
import platform
import shutil
import sys
from importlib.metadata import PackageNotFoundError, version

# The emulator replaces CuPy's bindings and matches its C++ symbols, which change by release.
CUPY_PACKAGE, CUPY_RELEASE = "cupy-cuda13x", "14.3."
# The emulator compiles with g++, but some tests run NVRTC, which CuPy's wheel does not bring.
INSTALL_COMMAND = f"pip install '{CUPY_PACKAGE}=={CUPY_RELEASE}*' 'cuda-toolkit[nvrtc]==13.*'"


def find_missing_requirement() -> str | None:
    """Return a message that names what the emulator lacks here, or None if it can run."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "The CUDA emulator needs x86-64 Linux."
    if not shutil.which("g++"):
        return "The CUDA emulator needs g++."
    try:
        if version(CUPY_PACKAGE).startswith(CUPY_RELEASE):
            return None
    except PackageNotFoundError:
        pass
    return f"The CUDA emulator needs CuPy: {INSTALL_COMMAND}"


def has_real_gpu() -> bool:
    """Query NVIDIA's driver, which the emulator never replaces."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0
