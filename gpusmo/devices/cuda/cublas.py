"""Products of float16 matrices in float32, which CuPy's `matmul` would round to float16."""

import numpy as np

from gpusmo.backend import Array
from gpusmo.devices.cuda.launch import CupyArray
from gpusmo.imports import load_module

_TRANSPOSED, _NOT_TRANSPOSED = 1, 0  # cublasOperation_t
_FLOAT32, _FLOAT16 = 0, 2  # cudaDataType
_COMPUTE_FLOAT32, _DEFAULT_ALGORITHM = 68, -1
_ZERO, _ONE = np.zeros((), np.float32), np.ones((), np.float32)


def multiply_float16(left: Array, right: Array, products: Array, accumulates: bool = False) -> None:
    """Write `left @ right.mT` to the leading columns of `products`, or add it to them.

    The operands hold float16 values in any 16-bit type. They are matrices or stacks of matrices,
    and may be slices of columns.
    """
    cublas = load_module("cupy_backends.cuda.libs.cublas")
    handle = load_module("cupy").cuda.device.get_cublas_handle()
    *stack, row_count, depth = left.shape
    column_count = right.shape[-2]

    def describe_matrix(array: CupyArray, data_type: int) -> list[int]:
        """Return the address, type and row stride, and for a stack the matrix stride."""
        strides = array.strides[-2::-1]
        return [array.data.ptr, data_type, *(stride // array.itemsize for stride in strides)]

    # cuBLAS is column-major, so it computes the transpose.
    multiply = cublas.gemmStridedBatchedEx if stack else cublas.gemmEx
    multiply(
        handle, _TRANSPOSED, _NOT_TRANSPOSED, column_count, row_count, depth, _ONE.ctypes.data,
        *describe_matrix(right, _FLOAT16), *describe_matrix(left, _FLOAT16),
        (_ONE if accumulates else _ZERO).ctypes.data, *describe_matrix(products, _FLOAT32),
        *stack, _COMPUTE_FLOAT32, _DEFAULT_ALGORITHM,
    )  # fmt: skip
