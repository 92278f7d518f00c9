"""The single pass from a matrix product to stored kernel values; see epilogue.cu."""

from math import prod
from typing import NamedTuple

from numpy import int32

from gpusmo.backend import Array, Backend, TileTarget, ceil_div
from gpusmo.devices.cuda.launch import NULL_POINTER, launch_kernel

_TILE_SIZE = 64  # as in epilogue.cu
_EPILOGUE_THREADS = 256  # as in epilogue.cu
_NOT_MIRRORED = 1 << 62  # a column beyond all others


class RowScaling(NamedTuple):
    """How a tensor-core product of the prepared rows `left` and `right` becomes z."""

    left: Array
    right: Array
    factor: float
    is_radial: bool


def apply_epilogue(
    backend: Backend,
    products: Array,
    column_count: int,
    target: TileTarget | None,
    *,
    applies_exp: bool,
    scaling: RowScaling | None = None,
) -> Array:
    """Write the leading `column_count` columns of `products` to `target`, and return its matrix.

    Without a `target`, the result is `products` itself, or a new array without its padding.
    """
    *stack_shape, row_count, product_stride = products.shape
    if target is None:
        output = products
        if product_stride != column_count or not products.flags.c_contiguous:
            output = backend.empty((*stack_shape, row_count, column_count), products.dtype)
        target = TileTarget(output, slice(0, row_count), slice(0, column_count))
    output, rows, columns, first_mirrored_column = target
    row_indices, first_row = (NULL_POINTER, rows.start) if isinstance(rows, slice) else (rows, 0)
    left, right, factor, is_radial = scaling or (NULL_POINTER, NULL_POINTER, 1.0, False)
    operand_stride = scaling.left.shape[-1] if scaling else 0
    tile_count = ceil_div(row_count, _TILE_SIZE) * ceil_div(column_count, _TILE_SIZE)
    launch_kernel(
        "apply_epilogue", (products.dtype,), prod(stack_shape) * tile_count, _EPILOGUE_THREADS,
        products, product_stride, row_count, column_count, left, right, operand_stride,
        products.dtype.type(factor), int32(is_radial), int32(applies_exp), output, output.shape[-1],
        row_indices, first_row, columns.start,
        _NOT_MIRRORED if first_mirrored_column is None else first_mirrored_column,
    )  # fmt: skip
    return output
