"""The cuBLAS, cuSOLVER and cuSPARSE calls behind products and linear solves, on raw pointers.

Each function has the name and the leading parameters of the call that it replaces.
"""

import ctypes
import itertools
import traceback
from collections.abc import Callable
from inspect import signature
from time import process_time
from typing import Annotated, Any

import numpy as np
from scipy.linalg import blas, lapack
from scipy.sparse import csr_array

from tests.rig import build
from tests.rig.tensor_cores import multiply_float16

Int = Annotated[int, ctypes.c_int]
Long = Annotated[int, ctypes.c_int64]
Pointer = Annotated[int, ctypes.c_size_t]

_VALUE_TYPES = {0: "f4", 1: "f8", 2: "f2"}  # by cudaDataType
_INDEX_TYPES = {2: "i4", 3: "i8"}  # by cusparseIndexType_t
_FULL_PRECISION = 0, 1, 68, 69, 70, 71  # old and new compute types; TF32 is not among them
_TF32 = 77  # the compute type that CuPy asks for under CUPY_TF32=1
_FAILED = 13

CALLBACKS: dict[str, Any] = {}
_descriptors: dict[int, Any] = {}
_handles = itertools.count(1)


def _register_callback(event: str, *aliases: str) -> Callable[[Callable[..., float | None]], Any]:
    """Make a C callback of a function that returns its floating-point operations, or None."""

    def register(function: Callable[..., float | None]) -> Any:
        def run_callback(*arguments: int) -> int:
            start = process_time()
            try:
                with np.errstate(all="ignore"):
                    amount = function(*arguments)
            except BaseException:  # nothing can be raised through C
                traceback.print_exc()
                return _FAILED
            build.load_device_library().rig_record(
                event.encode(), amount or 0, process_time() - start
            )
            return 0

        types = [p.annotation.__metadata__[0] for p in signature(function).parameters.values()]
        for name in aliases or [function.__name__]:
            CALLBACKS[name] = ctypes.CFUNCTYPE(ctypes.c_int, *types)(run_callback)
        return function

    return register


def _view_vector(address: int, dtype: str, size: int = 1) -> np.ndarray:
    memory = (ctypes.c_char * (size * int(dtype[1]))).from_address(address)
    return np.frombuffer(memoryview(memory), dtype)


def _view_matrices(
    address: int,
    dtype: str,
    rows: int,
    columns: int,
    leading_dimension: int,
    stride: int = 0,
    count: int = 1,
) -> np.ndarray:
    """Return a view of a stack of column-major matrices."""
    if leading_dimension < max(1, rows):
        raise ValueError(f"a leading dimension of {leading_dimension} for {rows} rows")
    strides = [step * int(dtype[1]) for step in (stride, 1, leading_dimension)]
    return np.lib.stride_tricks.as_strided(
        _view_vector(address, dtype), (count, rows, columns), strides
    )


def _require_unscaled(out: np.ndarray, alpha: int, beta: int) -> None:
    if [_view_vector(address, out.dtype.str[1:])[0] for address in (alpha, beta)] != [1, 0]:
        raise NotImplementedError("a product with alpha other than 1, or beta other than 0")


def _round_to_tf32(values: np.ndarray) -> np.ndarray:
    """Round to the nearest number with 10 of float32's 23 bits of mantissa."""
    rounded = ((values.view("u4") + (1 << 12)) >> 13 << 13).view("f4")
    return np.where(np.isfinite(values), rounded, values)


def _read_addresses(address: int, count: int) -> list[int]:
    return _view_vector(address, "i8", count).tolist()


def _create_descriptor(out: int, value: Any) -> None:
    _view_vector(out, "i8")[0] = handle = next(_handles)
    _descriptors[handle] = value


# fmt: off
@_register_callback("launch gemm batched")
def cublasGemmStridedBatchedEx(
    _: Pointer, transa: Int, transb: Int, m: Int, n: Int, k: Int, alpha: Pointer,
    a: Pointer, a_type: Int, lda: Int, a_stride: Long,
    b: Pointer, b_type: Int, ldb: Int, b_stride: Long, beta: Pointer,
    c: Pointer, c_type: Int, ldc: Int, c_stride: Long, count: Int, precision: Int,
) -> float:
    if precision not in (*_FULL_PRECISION, _TF32):
        raise NotImplementedError(f"compute type {precision}")
    a_shape = (k, m) if transa else (m, k)
    b_shape = (n, k) if transb else (k, n)
    left = _view_matrices(a, _VALUE_TYPES[a_type], *a_shape, lda, a_stride, count)
    right = _view_matrices(b, _VALUE_TYPES[b_type], *b_shape, ldb, b_stride, count)
    out = _view_matrices(c, _VALUE_TYPES[c_type], m, n, ldc, c_stride, count).mT
    is_half = left.dtype == np.float16
    operation_count = 2.0 * m * n * k * count
    event = b"float16 product" if is_half else b"float product"
    build.load_device_library().rig_record(event, operation_count, 0)
    if is_half:
        if out.dtype != np.float32 or _view_vector(alpha, "f4")[0] != 1:
            raise NotImplementedError("a scaled float16 product, or one that is not in float32")
        factors = zip(right if transb else right.mT, left if transa else left.mT, strict=True)
        scale = _view_vector(beta, "f4")[0]
        for matrix, pair in zip(out, factors, strict=True):
            matrix[...] = multiply_float16(*pair) + (scale * matrix if scale else 0)
        return operation_count
    _require_unscaled(out, alpha, beta)
    if precision == _TF32:
        left, right = _round_to_tf32(left), _round_to_tf32(right)
    np.matmul(right if transb else right.mT, left if transa else left.mT, out=out)
    return operation_count


@_register_callback("launch gemm")
def cublasGemmEx(
    _: Pointer, transa: Int, transb: Int, m: Int, n: Int, k: Int, alpha: Pointer,
    a: Pointer, a_type: Int, lda: Int, b: Pointer, b_type: Int, ldb: Int, beta: Pointer,
    c: Pointer, c_type: Int, ldc: Int, precision: Int,
) -> float:
    return cublasGemmStridedBatchedEx(
        _, transa, transb, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0, beta,
        c, c_type, ldc, 0, 1, precision,
    )


def _make_geam(value_type: str) -> Callable[..., None]:
    def add(
        _: Pointer, transa: Int, transb: Int, m: Int, n: Int, alpha: Pointer, a: Pointer,
        lda: Int, beta: Pointer, b: Pointer, ldb: Int, c: Pointer, ldc: Int,
    ) -> None:
        total = 0
        operands = (alpha, a, lda, transa), (beta, b, ldb, transb)
        for factor, address, leading_dimension, trans in operands:
            if scale := _view_vector(factor, value_type)[0]:
                shape = (n, m) if trans else (m, n)
                term = _view_matrices(address, value_type, *shape, leading_dimension)
                total = total + scale * (term.mT if trans else term)
        _view_matrices(c, value_type, m, n, ldc)[...] = total

    return add


_register_callback("launch geam", "cublasSgeam")(_make_geam("f4"))
_register_callback("launch geam", "cublasDgeam")(_make_geam("f8"))


# As on a GPU, a singular or indefinite matrix sets `info` and leaves garbage, but raises nothing.


@_register_callback("describe", "cusolverDnDgetrf_bufferSize", "cusolverDnDpotrf_bufferSize")
def _get_workspace_size(_: Pointer, m: Int, n: Int, a: Pointer, lda: Int, out: Pointer) -> None:
    _view_vector(out, "i4")[0] = n


@_register_callback("launch getrf")
def cusolverDnDgetrf(
    _: Pointer, m: Int, n: Int, a: Pointer, lda: Int, work: Pointer, pivots: Pointer, info: Pointer
) -> float:
    matrix = _view_matrices(a, "f8", m, n, lda)[0]
    matrix[...], order, _view_vector(info, "i4")[0] = lapack.dgetrf(matrix)
    _view_vector(pivots, "i4", len(order))[:] = order + 1
    return 2 / 3 * m * n * n


@_register_callback("launch getrs")
def cusolverDnDgetrs(
    _: Pointer, trans: Int, n: Int, nrhs: Int, a: Pointer, lda: Int, pivots: Pointer,
    b: Pointer, ldb: Int, info: Pointer,
) -> float:
    factors = _view_matrices(a, "f8", n, n, lda)[0]
    right = _view_matrices(b, "f8", n, nrhs, ldb)[0]
    order = _view_vector(pivots, "i4", n) - 1
    right[...], _view_vector(info, "i4")[0] = lapack.dgetrs(factors, order, right, trans=trans)
    return 2.0 * n * n * nrhs


@_register_callback("launch getrf batched")
def cublasDgetrfBatched(
    _: Pointer, n: Int, a: Pointer, lda: Int, pivots: Pointer, info: Pointer, count: Int
) -> float:
    return sum(
        cusolverDnDgetrf(_, n, n, address, lda, 0, pivots + 4 * n * k, info + 4 * k)
        for k, address in enumerate(_read_addresses(a, count))
    )


@_register_callback("launch getrs batched")
def cublasDgetrsBatched(
    _: Pointer, trans: Int, n: Int, nrhs: Int, a: Pointer, lda: Int, pivots: Pointer,
    b: Pointer, ldb: Int, info: Pointer, count: Int,
) -> float:
    pairs = zip(_read_addresses(a, count), _read_addresses(b, count), strict=True)
    return sum(
        cusolverDnDgetrs(_, trans, n, nrhs, matrix, lda, pivots + 4 * n * k, rhs, ldb, info)
        for k, (matrix, rhs) in enumerate(pairs)
    )


@_register_callback("launch potrf")
def cusolverDnDpotrf(
    _: Pointer, upper: Int, n: Int, a: Pointer, lda: Int, work: Pointer, size: Int, info: Pointer
) -> float:
    matrix = _view_matrices(a, "f8", n, n, lda)[0]
    matrix[...], _view_vector(info, "i4")[0] = lapack.dpotrf(matrix, lower=not upper, clean=False)
    return n**3 / 3


@_register_callback("launch potrf batched")
def cusolverDnDpotrfBatched(
    _: Pointer, upper: Int, n: Int, a: Pointer, lda: Int, info: Pointer, count: Int
) -> float:
    return sum(
        cusolverDnDpotrf(_, upper, n, address, lda, 0, 0, info + 4 * k)
        for k, address in enumerate(_read_addresses(a, count))
    )


@_register_callback("launch trsm")
def cublasDtrsm(
    _: Pointer, on_right: Int, upper: Int, trans: Int, unit: Int, m: Int, n: Int, alpha: Pointer,
    a: Pointer, lda: Int, b: Pointer, ldb: Int,
) -> float:
    size = n if on_right else m
    triangle = _view_matrices(a, "f8", size, size, lda)[0]
    right = _view_matrices(b, "f8", m, n, ldb)[0]
    right[...] = blas.dtrsm(
        _view_vector(alpha, "f8")[0], triangle, right,
        side=on_right, lower=not upper, trans_a=trans, diag=unit,
    )
    return 1.0 * m * n * size


@_register_callback("describe")
def cusparseCreateCsr(
    out: Pointer, rows: Long, columns: Long, size: Long, starts: Pointer, indices: Pointer,
    values: Pointer, start_type: Int, index_type: Int, _: Int, value_type: Int,
) -> None:
    parts = (
        _view_vector(values, _VALUE_TYPES[value_type], size),
        _view_vector(indices, _INDEX_TYPES[index_type], size),
        _view_vector(starts, _INDEX_TYPES[start_type], rows + 1),
    )
    matrix = csr_array(parts, (rows, columns))
    matrix.check_format()
    _create_descriptor(out, matrix)


@_register_callback("describe")
def cusparseCreateDnMat(
    out: Pointer, rows: Long, columns: Long, leading_dimension: Long, values: Pointer,
    value_type: Int, order: Int,
) -> None:
    by_column = order == 1
    shape = (rows, columns) if by_column else (columns, rows)
    matrix = _view_matrices(values, _VALUE_TYPES[value_type], *shape, leading_dimension)[0]
    _create_descriptor(out, matrix if by_column else matrix.T)


@_register_callback("describe")
def cusparseSpMM_bufferSize(
    _: Pointer, transa: Int, transb: Int, alpha: Pointer, a: Pointer, b: Pointer, beta: Pointer,
    c: Pointer, value_type: Int, method: Int, out: Pointer,
) -> None:
    _view_vector(out, "i8")[0] = 1


@_register_callback("launch cusparse spmm")
def cusparseSpMM(
    _: Pointer, transa: Int, transb: Int, alpha: Pointer, a: Pointer, b: Pointer, beta: Pointer,
    c: Pointer,
) -> float:
    left, right, out = _descriptors[a], _descriptors[b], _descriptors[c]
    _require_unscaled(out, alpha, beta)
    out[...] = (left.T if transa else left) @ (right.T if transb else right)
    return 2.0 * left.nnz * out.shape[1]


@_register_callback("describe")
def cusparseCreateSpVec(
    out: Pointer, _: Long, size: Long, indices: Pointer, values: Pointer, index_type: Int,
    base: Int, value_type: Int,
) -> None:
    index_array = _view_vector(indices, _INDEX_TYPES[index_type], size)
    value_array = _view_vector(values, _VALUE_TYPES[value_type], size)
    _create_descriptor(out, (index_array, value_array))


@_register_callback("describe")
def cusparseXcoosort_bufferSizeExt(
    _: Pointer, m: Int, n: Int, size: Int, rows: Pointer, columns: Pointer, out: Pointer
) -> None:
    _view_vector(out, "i8")[0] = 1


@_register_callback("launch cusparse coosort")
def cusparseXcoosortByRow(
    _: Pointer, m: Int, n: Int, size: Int, rows: Pointer, columns: Pointer, permutation: Pointer
) -> None:
    order = np.lexsort([_view_vector(address, "i4", size) for address in (columns, rows)])
    for address in (rows, columns, permutation):
        _view_vector(address, "i4", size)[:] = _view_vector(address, "i4", size)[order]
# fmt: on


@_register_callback("describe")
def cusparseCreateDnVec(out: Pointer, size: Long, values: Pointer, value_type: Int) -> None:
    _create_descriptor(out, _view_vector(values, _VALUE_TYPES[value_type], size))


@_register_callback(
    "describe", *(f"cusparseDestroy{kind}" for kind in ("SpMat", "DnMat", "SpVec", "DnVec"))
)
def _destroy_descriptor(handle: Pointer) -> None:
    del _descriptors[handle]


@_register_callback("describe")
def cusparseSparseToDense_bufferSize(
    _: Pointer, source: Pointer, target: Pointer, method: Int, out: Pointer
) -> None:
    _view_vector(out, "i8")[0] = 1


@_register_callback("launch cusparse to dense")
def cusparseSparseToDense(_: Pointer, source: Pointer, target: Pointer) -> None:
    _descriptors[target][...] = _descriptors[source].toarray()


@_register_callback("launch cusparse gather")
def cusparseGather(_: Pointer, source: Pointer, target: Pointer) -> None:
    indices, values = _descriptors[target]
    values[:] = _descriptors[source][indices]


@_register_callback("launch cusparse identity")
def cusparseCreateIdentityPermutation(_: Pointer, size: Int, out: Pointer) -> None:
    _view_vector(out, "i4", size)[:] = np.arange(size)


@_register_callback("launch cusparse csr2coo")
def cusparseXcsr2coo(_: Pointer, starts: Pointer, size: Int, count: Int, rows: Pointer) -> None:
    lengths = np.diff(_view_vector(starts, "i4", count + 1))
    _view_vector(rows, "i4", size)[:] = np.repeat(np.arange(count), lengths)


@_register_callback("launch cusparse coo2csr")
def cusparseXcoo2csr(_: Pointer, rows: Pointer, size: Int, count: Int, starts: Pointer) -> None:
    indptr = np.searchsorted(_view_vector(rows, "i4", size), np.arange(count + 1))
    _view_vector(starts, "i4", count + 1)[:] = indptr
