"""The loops of the CPU's `fill_block`, `add_rows` and `multiply_in_float64`.

Indices in inner loops are unsigned, so that Numba omits its check for negative ones.
There is no fast-math: on a float64 source, `add_rows` equals its reference bit for bit.
"""

import numpy as np

from gpusmo.devices.cpu.jit import jit, jit_helper
from gpusmo.devices.cpu.numba_builtins import (
    add_term,
    allocate_empty,
    allocate_zeros,
    maximum,
    minimum,
)

_BUFFERED_ROWS = 32  # in `fill_block`, so that the transposed writes fill whole cache lines
_MIN_CONTIGUOUS_COLUMNS = 16  # from a shorter run on, `add_rows` treats the columns as scattered


@jit()
def fill_block(
    block: np.ndarray,
    slots: np.ndarray,
    entering_indices: np.ndarray,
    source: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Do `Backend.fill_block` for the rows of `block` from `start` to `stop`."""
    entering_count = slots.shape[1]
    buffer = allocate_empty((_BUFFERED_ROWS, entering_count), block.dtype)
    buffered_slots = allocate_empty((_BUFFERED_ROWS,), np.uint64)
    source_columns = allocate_empty((entering_count,), np.uint64)
    for b in range(len(block)):
        for c in range(entering_count):
            source_columns[c] = maximum(0, columns[b % len(columns), c])
        r = start
        while r < stop:
            buffered_count = 0
            while r < stop and buffered_count < _BUFFERED_ROWS:
                if rows[b, r] >= 0:
                    source_row = np.uint64(rows[b, r])
                    slot = np.uint64(r)
                    for c in range(entering_count):
                        value = source[source_row, source_columns[c]]
                        buffer[buffered_count, c] = value
                        block[b, slot, np.uint64(slots[b, c])] = value
                    buffered_slots[buffered_count] = slot
                    if entering_indices[b, r] < 0:  # only retained rows are written transposed
                        buffered_count += 1
                r += 1
            for c in range(entering_count):
                slot = np.uint64(slots[b, c])
                for k in range(buffered_count):
                    block[b, slot, buffered_slots[k]] = buffer[k, c]


@jit_helper
def _add_contiguous_columns(
    sums: np.ndarray, source: np.ndarray, rows: np.ndarray, weights: np.ndarray, first_column: int
) -> None:
    """Add `weights @ source[rows, first_column:][:, : len(sums)]` to `sums`.

    The length of `rows` must be a multiple of four.
    """
    for r in range(0, len(rows), 4):
        r0, r1, r2, r3 = rows[r], rows[r + 1], rows[r + 2], rows[r + 3]
        w0, w1, w2, w3 = weights[r], weights[r + 1], weights[r + 2], weights[r + 3]
        for k in range(len(sums)):
            column = np.uint64(first_column + k)
            total = add_term(sums[k], w0, source[r0, column])
            total = add_term(total, w1, source[r1, column])
            total = add_term(total, w2, source[r2, column])
            sums[k] = add_term(total, w3, source[r3, column])


@jit_helper
def _add_columns(
    sums: np.ndarray,
    source: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    columns: np.ndarray,
    is_contiguous: bool,
) -> None:
    """Add `weights @ source[rows][:, columns]` to `sums`, skipping the columns with index -1."""
    column_count = len(columns)
    min_column, max_column = columns[0], columns[-1]
    if not is_contiguous:
        column_count = 0
        min_column, max_column = source.shape[1], -1
        for column in columns:
            if column >= 0:
                column_count += 1
                min_column, max_column = minimum(min_column, column), maximum(max_column, column)
    is_dense = 0 <= max_column - min_column < 8 * column_count  # every cache line is read anyway
    # In float64 the terms are totalled before they join `sums`, as in the reference.
    is_in_place = is_contiguous and source.itemsize == 4
    total_count = max_column - min_column + 1 if is_dense else len(columns)
    totals = sums if is_in_place else allocate_zeros((total_count,), np.float64)
    if is_dense:
        _add_contiguous_columns(totals, source, rows, weights, min_column)
    elif column_count:
        for r in range(len(rows)):
            for k in range(len(columns)):
                if columns[k] >= 0:
                    totals[k] += weights[r] * source[rows[r], np.uint64(columns[k])]
    if not is_in_place:
        for k in range(len(columns)):
            if columns[k] >= 0:
                sums[k] += totals[columns[k] - min_column if is_dense else k]


@jit()
def add_rows(
    sums: np.ndarray,
    source: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    columns: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Do `Backend.add_rows` for the columns of `sums` from `start` to `stop`."""
    row_buffer = allocate_empty((rows.shape[1] + 3,), np.uint64)
    used_weights = allocate_empty((rows.shape[1] + 3,), np.float64)
    for b in range(len(sums)):
        row_count = 0
        for r in range(rows.shape[1]):
            if rows[b, r] >= 0 and weights[b, r] != 0:
                row_buffer[row_count], used_weights[row_count] = rows[b, r], weights[b, r]
                row_count += 1
        while row_count % 4:
            row_buffer[row_count], used_weights[row_count] = row_buffer[0], 0.0
            row_count += 1
        used_rows = row_buffer[:row_count]

        indices = columns[b % len(columns)]
        c = start
        while c < stop:
            end = c + 1
            while end < stop and indices[end] == indices[end - 1] + 1 and indices[c] >= 0:
                end += 1
            is_contiguous = end - c >= _MIN_CONTIGUOUS_COLUMNS
            end = end if is_contiguous else stop
            run_sums, run_columns = sums[b, c:end], indices[c:end]
            _add_columns(run_sums, source, used_rows, used_weights, run_columns, is_contiguous)
            c = end


@jit()
def add_product(sums: np.ndarray, weights: np.ndarray, tile: np.ndarray) -> None:
    """Add `weights @ tile[:, : sums.shape[1]]` to `sums`, skipping the weights that are zero."""
    row_buffer = allocate_empty((len(tile) + 3,), np.uint64)
    used_weights = allocate_empty((len(tile) + 3,), np.float64)
    for b in range(len(sums)):
        row_count = 0
        for r in range(len(tile)):  # without a branch: the next row overwrites one of weight 0
            row_buffer[row_count], used_weights[row_count] = r, weights[b, r]
            row_count += weights[b, r] != 0
        while row_count % 4:
            row_buffer[row_count], used_weights[row_count] = row_buffer[0], 0.0
            row_count += 1
        _add_contiguous_columns(sums[b], tile, row_buffer[:row_count], used_weights, 0)
