"""Rows of an RBF kernel matrix in one compiled call: the packed product, `exp` and the store.

The tiles stay inside the call, so a thread needs the GIL once for any number of them.
"""

import numpy as np

from gpusmo.backend import TileTarget
from gpusmo.devices.cpu.jit import jit, jit_helper
from gpusmo.devices.cpu.numba_builtins import maximum, minimum
from gpusmo.devices.cpu.numba_exp import apply_exp
from gpusmo.devices.cpu.numba_panels import (
    SparseLeft,
    SparseRight,
    allocate_output,
    get_sparse_arrays,
    write_sparse_product,
)
from gpusmo.devices.cpu.numba_sparse import PackedLeft, PackedRight
from gpusmo.devices.cpu.numba_strips import QUAD_ROWS, multiply_strips

_TILE_VALUES = 1 << 16  # these stay in a core's L2 cache beside the left operand [mnist-60k]
_TILE_COLUMN_MULTIPLE = 64  # so that `apply_exp` has only full vectors
_CACHE_LINE_VALUES = 16


def store_gaussian(left: PackedLeft, right: PackedRight, factor: float, target: TileTarget) -> None:
    """Write exp(`factor * left @ right.T`) to `target`. Both operands were dense."""
    matrix, rows, columns, first_mirrored_column = target
    tile_height = len(left.data) * left.data.shape[2]
    tile_width = _TILE_COLUMN_MULTIPLE * (1 + _TILE_VALUES // _TILE_COLUMN_MULTIPLE // tile_height)
    _store_tiles(
        left.data,
        *right.strip_entries,
        matrix.dtype.type(factor),
        # An odd number of cache lines, or a strip's rows would all compete for one cache set.
        np.empty((tile_height, tile_width + _CACHE_LINE_VALUES), matrix.dtype),
        matrix,
        np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows,
        right.rows.start,
        right.rows.stop,
        columns.start - right.rows.start,
        columns.stop if first_mirrored_column is None else first_mirrored_column,
    )


@jit()
def _store_tiles(
    strips: np.ndarray,
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    factor: float,
    tile: np.ndarray,
    matrix: np.ndarray,
    rows: np.ndarray,
    start: int,
    stop: int,
    column_offset: int,
    first_mirrored_column: int,
) -> None:
    """Write the kernel of left row r and right row j to `matrix[rows[r], j + column_offset]`.

    j runs from `start` to `stop`. `tile` is scratch.
    """
    tile_width = tile.shape[1] - _CACHE_LINE_VALUES
    for tile_start in range(start - start % QUAD_ROWS, stop, tile_width):
        tile_stop = minimum(tile_start + tile_width, stop)
        quads = tile_start // QUAD_ROWS, (tile_stop + QUAD_ROWS - 1) // QUAD_ROWS
        multiply_strips(strips, len(rows), indptr, columns, values, tile, factor, *quads)
        apply_exp(tile[: len(rows)], tile_stop - tile_start)
        first = maximum(start, tile_start)
        columns_in_matrix = first + column_offset, tile_stop + column_offset, first_mirrored_column
        _copy_tile(tile, first - tile_start, matrix, rows, *columns_in_matrix)


def store_sparse_gaussian(left: SparseLeft, right: SparseRight, target: TileTarget) -> None:
    """Write exp(`left @ right.T`) to `target`. Both operands were CSR."""
    matrix, rows, columns, first_mirrored_column = target
    row_indices = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
    tile_width = _TILE_COLUMN_MULTIPLE * (
        1 + _TILE_VALUES // _TILE_COLUMN_MULTIPLE // len(row_indices)
    )
    _store_sparse_tiles(
        get_sparse_arrays(left, right),
        right.indptr,
        allocate_output(len(row_indices), tile_width, matrix.itemsize),
        tile_width,
        matrix,
        row_indices,
        columns.start,
        columns.stop if first_mirrored_column is None else first_mirrored_column,
    )


@jit()
def _store_sparse_tiles(
    arrays: tuple,
    right_indptr: np.ndarray,
    tile: np.ndarray,
    tile_width: int,
    matrix: np.ndarray,
    rows: np.ndarray,
    first_column: int,
    first_mirrored_column: int,
) -> None:
    """Write the kernel of left row r and right row j to `matrix[rows[r], j + first_column]`."""
    right_count = len(right_indptr) - 1
    for start in range(0, right_count, tile_width):
        stop = minimum(start + tile_width, right_count)
        write_sparse_product(arrays, right_indptr[start : stop + 1], tile)
        apply_exp(tile, stop - start)
        columns_in_matrix = first_column + start, first_column + stop, first_mirrored_column
        _copy_tile(tile, 0, matrix, rows, *columns_in_matrix)


@jit_helper
def _copy_tile(
    tile: np.ndarray,
    first_tile_column: int,
    matrix: np.ndarray,
    rows: np.ndarray,
    start: int,
    stop: int,
    first_mirrored_column: int,
) -> None:
    """Copy `tile`, from `first_tile_column` on, to `matrix[rows, start:stop]` and its mirror."""
    # Unsigned indices spare Numba's check for negative ones, so that the copy vectorises.
    source, destination = np.uint64(first_tile_column), np.uint64(start)
    for r in range(len(rows)):
        row = np.uint64(rows[r])
        for k in range(np.uint64(stop - start)):
            matrix[row, destination + k] = tile[r, source + k]
    for j in range(maximum(start, first_mirrored_column), stop):
        source, destination = np.uint64(first_tile_column + j - start), np.uint64(j)
        for r in range(len(rows)):
            matrix[destination, np.uint64(rows[r])] = tile[r, source]
