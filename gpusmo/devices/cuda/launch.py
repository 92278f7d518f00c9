"""Compiling and launching the kernels of the `.cu` files."""

from functools import cache
from importlib import resources
from itertools import product
from typing import Any

import numpy as np

from gpusmo.backend import ceil_div
from gpusmo.imports import load_module

type CupyArray = Any  # where attributes are used that `Array`, which is NumPy's type, lacks

WARP_SIZE = 32
NULL_POINTER = np.uintp(0)  # some releases of CuPy pass None as another address
COMPILE_OPTIONS = ("--std=c++17",)

# One translation unit, in which each file may use the definitions of those before it.
_SOURCE_FILES = (
    "common.cu",
    "differences.cu",
    "prepare_rows.cu",
    "epilogue.cu",
    "weighted_sums.cu",
    "solver_state.cu",
    "kkt_reduction.cu",
    "working_set.cu",
    "subproblem.cu",
)
_C_TYPES = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}
_FLOAT_TYPES = tuple(_C_TYPES.values())
# For each kernel, the values that each of its template parameters takes.
_TEMPLATE_VALUES: dict[str, list[tuple[str | int, ...]]] = {
    "sum_differences": [],
    "sum_sparse_differences": [],
    "prepare_rows": [_FLOAT_TYPES, _FLOAT_TYPES],
    "prepare_quantized_rows": [_FLOAT_TYPES],
    "prepare_split_rows": [_FLOAT_TYPES],
    "apply_epilogue": [_FLOAT_TYPES],
    "add_rows": [_FLOAT_TYPES],
    "add_radial_rows": [_FLOAT_TYPES],
    "add_spans": [_FLOAT_TYPES],
    "reduce_kkt_partial": [],
    "reduce_kkt_final": [],
    "evict_from_working_set": [],
    "select_violators": [],
    "fill_kernel_tile": [_FLOAT_TYPES],
    "solve_subproblem": [_FLOAT_TYPES, (2, 4, 8)],
}


def _format_kernel_name(name: str, template_arguments: tuple) -> str:
    """Return the C++ name of an instantiation. The arguments are dtypes, type names or integers."""
    arguments = ", ".join(str(_C_TYPES.get(value, value)) for value in template_arguments)
    return f"{name}<{arguments}>" if arguments else name


KERNEL_NAMES = [
    _format_kernel_name(name, arguments)
    for name, values in _TEMPLATE_VALUES.items()
    for arguments in product(*values)
]


def read_kernel_source() -> str:
    directory = resources.files(__package__)
    return "".join(directory.joinpath(name).read_text() for name in _SOURCE_FILES)


@cache
def load_cuda_module() -> Any:
    """Return the module of all kernels, which CuPy compiles on first use and caches on disk."""
    return load_module("cupy").RawModule(
        code=read_kernel_source(), options=COMPILE_OPTIONS, name_expressions=KERNEL_NAMES
    )


@cache
def get_kernel(name: str, template_arguments: tuple, device_index: int) -> Any:
    """Return a kernel for the current device, whose index must be `device_index`."""
    return load_cuda_module().get_function(_format_kernel_name(name, template_arguments))


def choose_thread_count(item_count: int, max_threads: int) -> int:
    """Return a block size of full warps, with a thread for each item if `max_threads` allows."""
    return min(max_threads, ceil_div(item_count, WARP_SIZE) * WARP_SIZE)


def launch_kernel(
    name: str,
    template_arguments: tuple,
    block_count: int,
    thread_count: int,
    *arguments: Any,
    shared_bytes: int = 0,
) -> None:
    """Launch `name<template_arguments><<<block_count, thread_count, shared_bytes>>>(arguments)`.

    A Python integer is passed as `index_t`, so an `int` parameter needs `np.int32`. Kernels ignore
    strides, so input arrays are made contiguous. Output arrays must already be.
    """
    cupy = load_module("cupy")
    array_type = cupy.ndarray
    make_contiguous = cupy.ascontiguousarray
    values = [make_contiguous(value) if type(value) is array_type else value for value in arguments]
    kernel = get_kernel(name, template_arguments, cupy.cuda.runtime.getDevice())
    kernel((block_count,), (thread_count,), tuple(values), shared_mem=shared_bytes)
