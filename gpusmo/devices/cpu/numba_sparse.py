"""`left @ right.T` on the CPU, skipping the zeros of `right`. `numba_strips` has the inner loop.

Both operands are dense. Each quad lists the columns in which any of its four rows is nonzero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gpusmo.backend import ceil_div
from gpusmo.devices.cpu.jit import jit, jit_helper
from gpusmo.devices.cpu.numba_builtins import allocate_empty, minimum
from gpusmo.devices.cpu.numba_strips import QUAD_ROWS, STRIP_BYTES, multiply_strips

_QUADS_PER_TASK = 1024
_TRANSPOSED_BLOCK_COLUMNS = 64
_CACHE_LINE_BYTES = 64


class QuadEntries(NamedTuple):
    """The nonzero columns of each quad, in CSR arrays. `values` has the shape (entries, 4)."""

    indptr: np.ndarray
    columns: np.ndarray
    values: np.ndarray


@dataclass(slots=True)
class PackedRight:
    """A right operand. Slicing its rows copies nothing."""

    strip_entries: QuadEntries
    rows: range

    def __getitem__(self, rows: slice) -> "PackedRight":
        return PackedRight(self.strip_entries, self.rows[rows])


class PackedLeft(NamedTuple):
    """A left operand."""

    data: np.ndarray  # strips
    row_count: int


def pack_right(matrix: np.ndarray, parallel_map: Callable[..., Any]) -> PackedRight:
    """`parallel_map` is like `Backend.map`."""
    row_count = matrix.shape[0]
    matrix = pair_int16_columns(matrix)
    quad_count = ceil_div(row_count, QUAD_ROWS)
    tasks = [
        (start, min(start + _QUADS_PER_TASK, quad_count))
        for start in range(0, quad_count, _QUADS_PER_TASK)
    ]
    indptr = np.zeros(quad_count + 1, np.int64)
    parallel_map(lambda task: _count_quad_entries(matrix, *task, indptr[1:]), tasks)
    np.add.accumulate(indptr, out=indptr)
    columns = np.empty(indptr[-1], np.uint32)
    values = np.empty((indptr[-1], QUAD_ROWS), matrix.dtype)
    parallel_map(lambda task: _fill_quads(matrix, *task, indptr, columns, values), tasks)
    return PackedRight(QuadEntries(indptr, columns, values), range(row_count))


def pack_left(matrix: np.ndarray) -> PackedLeft:
    return PackedLeft(transpose_into_strips(matrix, STRIP_BYTES), len(matrix))


def multiply_packed(left: PackedLeft, right: PackedRight, factor: float) -> np.ndarray:
    """Return `factor * left @ right.T`."""
    rows = right.rows
    strips = left.data
    start_quad, first_column = divmod(rows.start, QUAD_ROWS)
    stop_quad = ceil_div(rows.stop, QUAD_ROWS)
    # An odd number of 16-value cache lines, or a strip's rows would all compete for one cache set.
    line_count = ((stop_quad - start_quad) // 4 + 1) | 1
    output_shape = len(strips) * strips.shape[2], 16 * line_count
    output = allocate_aligned(output_shape, f"f{strips.itemsize}")
    factor = output.dtype.type(factor)
    multiply_strips(
        strips, left.row_count, *right.strip_entries, output, factor, start_quad, stop_quad
    )
    return output[: left.row_count, first_column : first_column + len(rows)]


def pair_int16_columns(matrix: np.ndarray) -> np.ndarray:
    return matrix.view(np.int32) if matrix.dtype == np.int16 else matrix


def transpose_into_strips(matrix: np.ndarray, column_bytes: int) -> np.ndarray:
    """Return `matrix` in the shape (strips, columns, lanes), with `column_bytes` of lanes."""
    matrix = pair_int16_columns(np.ascontiguousarray(matrix))
    lane_count = column_bytes // matrix.itemsize
    shape = ceil_div(len(matrix), lane_count), matrix.shape[1], lane_count
    strips = allocate_aligned(shape, matrix.dtype)
    _fill_strips(matrix, strips)
    return strips


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an array that starts on a cache line, so that no vector load straddles two."""
    buffer = np.empty(prod(shape) + 16, dtype)
    start = -buffer.__array_interface__["data"][0] % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + prod(shape)].reshape(shape)


@jit()
def _fill_strips(matrix: np.ndarray, strips: np.ndarray) -> None:
    """Copy the rows of `matrix` into the lanes of `strips`. Spare lanes repeat the last row."""
    strip_count, column_count, lane_count = strips.shape
    for strip in range(strip_count):
        for start in range(0, column_count, _TRANSPOSED_BLOCK_COLUMNS):
            for lane in range(lane_count):
                row_index = minimum(strip * lane_count + lane, len(matrix) - 1)
                row = matrix[row_index, start : start + _TRANSPOSED_BLOCK_COLUMNS]
                for c in range(len(row)):
                    strips[strip, np.uint64(start + c), lane] = row[c]


@jit_helper
def _get_quad_rows(matrix: np.ndarray, quad: int) -> tuple[np.ndarray, ...]:
    """Return four rows. An incomplete quad repeats its last row, whose results are never read."""
    first_row, last_row = quad * QUAD_ROWS, len(matrix) - 1
    return (
        matrix[first_row],
        matrix[minimum(first_row + 1, last_row)],
        matrix[minimum(first_row + 2, last_row)],
        matrix[minimum(first_row + 3, last_row)],
    )


@jit()
def _count_quad_entries(matrix: np.ndarray, start: int, stop: int, counts: np.ndarray) -> None:
    """Write to `counts` the number of nonzero columns in each quad from `start` to `stop`."""
    for quad in range(start, stop):
        a, b, c, d = _get_quad_rows(matrix, quad)
        entry_count = 0
        for k in range(len(a)):
            entry_count += (a[k] != 0) | (b[k] != 0) | (c[k] != 0) | (d[k] != 0)
        counts[quad] = entry_count


@jit()
def _fill_quads(
    matrix: np.ndarray,
    start: int,
    stop: int,
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    """Write the nonzero `columns` and their `values`, for each quad from `start` to `stop`."""
    nonzero_columns = allocate_empty((matrix.shape[1] + 1,), np.uint32)
    for quad in range(start, stop):
        a, b, c, d = _get_quad_rows(matrix, quad)
        entry_count = 0
        for k in range(len(a)):  # without a branch: the next column overwrites one of zeros
            nonzero_columns[np.uint64(entry_count)] = k
            entry_count += (a[k] != 0) | (b[k] != 0) | (c[k] != 0) | (d[k] != 0)
        for entry in range(entry_count):
            i = np.uint64(indptr[quad] + entry)
            j = nonzero_columns[entry]
            columns[i] = j
            values[i, 0], values[i, 1], values[i, 2], values[i, 3] = a[j], b[j], c[j], d[j]
