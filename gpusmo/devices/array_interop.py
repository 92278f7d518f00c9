"""Converts CuPy arrays, CuPy sparse matrices and PyTorch tensors, as inputs and as results.

Neither library is imported for other data.
"""

from importlib import import_module
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_torch_array

from gpusmo.devices.cuda.interop import is_cupy_sparse, move_to_gpu, view_as_cupy


def unwrap_array(array: Any) -> Any:
    """Return a tensor as a NumPy or CuPy array, and a CuPy sparse matrix as SciPy's CSR.

    A tensor on the CPU, or on an NVIDIA GPU where CuPy works, shares its memory with the result.
    Other tensors are copied to the host, and so is sparse data, which is prepared there.
    Any other `array` is returned unchanged.
    """
    if is_cupy_sparse(array):
        return array.get().tocsr()
    if not is_torch_array(array):
        return array
    tensor = array.detach()
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has no bfloat16
        tensor = tensor.float()
    if _is_on_nvidia_gpu(tensor) and (view := view_as_cupy(tensor)) is not None:
        return view
    return tensor.cpu().numpy()


def is_on_gpu(array: Any) -> bool:
    """Return whether `array` is a dense CuPy array, the only GPU data that is used in place."""
    return is_cupy_array(array)


def to_numpy(array: Any) -> Any:
    """Return `unwrap_array(array)`, copied to the host if it is on a GPU."""
    array = unwrap_array(array.cpu() if is_torch_array(array) else array)
    return array.get() if is_on_gpu(array) else array


def convert_like(result: Any, original: Any) -> Any:
    """Return the NumPy or CuPy array `result` in the library of `original`, and on its device.

    Strings stay in NumPy. On Apple's GPUs, which have no float64, floats become float32.
    """
    if result.dtype.kind not in "biuf":
        return result
    if is_torch_array(original):
        return _convert_to_tensor(result, original)
    if is_cupy_sparse(original):
        original = original.data
    if is_on_gpu(original):
        return move_to_gpu(result, original.device)
    return to_numpy(result)


def _convert_to_tensor(result: Any, original: Any) -> Any:
    torch = import_module("torch")
    if is_on_gpu(result) and _is_on_nvidia_gpu(original):
        return torch.from_dlpack(result).to(original.device)
    tensor = torch.from_numpy(np.ascontiguousarray(to_numpy(result)))
    if original.device.type == "mps" and tensor.dtype == torch.float64:
        tensor = tensor.float()
    return tensor.to(original.device)


def _is_on_nvidia_gpu(tensor: Any) -> bool:
    # PyTorch's builds for AMD's ROCm also call their devices "cuda".
    return tensor.device.type == "cuda" and import_module("torch").version.hip is None
