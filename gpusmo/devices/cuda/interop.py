"""The conversions of `devices.array_interop` that need CuPy itself."""

import sys
from typing import Any

from gpusmo.imports import load_module


def is_cupy_sparse(array: Any) -> bool:
    """Return whether `array` is one of CuPy's sparse matrices, without importing CuPy."""
    # The attribute is absent while another thread is still importing the module.
    is_sparse = getattr(sys.modules.get("cupyx.scipy.sparse"), "issparse", None)
    return is_sparse is not None and is_sparse(array)


def view_as_cupy(tensor: Any) -> Any:
    """Return a CuPy array that shares the memory of `tensor`, or None if CuPy does not work."""
    try:
        return load_module("cupy").from_dlpack(tensor)
    except (ImportError, OSError, RuntimeError):
        # CuPy may be absent, unable to create its cache directory, or built for a newer driver.
        return None


def move_to_gpu(array: Any, device: Any) -> Any:
    """Return `array` as a CuPy array on `device`."""
    with device:
        return load_module("cupy").asarray(array)
