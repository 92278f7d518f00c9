"""`left @ right.T` on the CPU, skipping the zeros of `left`.

Consecutive rows of `right` form a dense *panel*, stored by column. Each entry of a left row adds a
multiple of one panel column to a run of the output's row, which stays in registers. Left rows are
taken in order of length, so that the CPU predicts where each one ends.

Of CSR operands, only the columns that are *common* in `left` go through panels. Two rows seldom
share one of the many *rare* columns, so those few products are added one by one.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpusmo.backend import ceil_div
from gpusmo.devices.cpu.jit import jit
from gpusmo.devices.cpu.numba_builtins import minimum
from gpusmo.devices.cpu.numba_sparse import (
    allocate_aligned,
    pair_int16_columns,
    transpose_into_strips,
)
from gpusmo.devices.cpu.numba_strips import PARTIAL_SUM_TERMS, STRIP_BYTES, VectorBuilder

_PANEL_BYTES = (
    4 * STRIP_BYTES
)  # of one column: eight registers of sums [clicks-40k, mnist-60k-even]
_COMMON_COLUMN_DENSITY = 0.03  # [clicks-40k, text-20k]
_COMMON_COLUMN_NONZEROS = 2


class RowLists(NamedTuple):
    """The nonzero entries of left rows, in CSR arrays."""

    order: np.ndarray  # the row indices, by ascending length
    indptr: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def from_csr(cls, indptr: np.ndarray, columns: np.ndarray, values: np.ndarray) -> Self:
        order = np.argsort(np.diff(indptr), kind="stable")
        return cls(order, indptr.astype(np.int64), columns.astype(np.uint32), values)


class Panels(NamedTuple):
    """A dense right operand."""

    values: np.ndarray  # (panels, columns, lanes)
    row_count: int


class SparseLeft(NamedTuple):
    """A CSR left operand."""

    common_rows: RowLists  # with panel columns as their column indices
    common_count: int
    # Of each column: `common_count` for all rare ones, and the next index for all empty ones.
    panel_columns: np.ndarray
    csc_arrays: tuple[np.ndarray, np.ndarray, np.ndarray]  # indptr, rows and values


@dataclass(frozen=True)
class SparseRight:
    """A CSR right operand. Slicing its rows copies nothing."""

    indptr: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    max_row_length: int

    def __getitem__(self, rows: slice) -> "SparseRight":
        start, stop, _ = rows.indices(len(self.indptr) - 1)
        return replace(self, indptr=self.indptr[start : stop + 1])


def pack_dense_left(matrix: np.ndarray) -> RowLists:
    matrix = pair_int16_columns(np.ascontiguousarray(matrix))
    row_count, column_count = matrix.shape
    entries = np.flatnonzero(matrix != 0)
    row_offsets = column_count * np.arange(row_count + 1)
    indptr = np.searchsorted(entries, row_offsets)
    columns = entries - np.repeat(row_offsets[:-1], np.diff(indptr))
    return RowLists.from_csr(indptr, columns, matrix.take(entries))


def pack_dense_right(matrix: np.ndarray) -> Panels:
    return Panels(transpose_into_strips(matrix, _PANEL_BYTES), len(matrix))


def multiply_dense(left: RowLists, right: Panels, factor: float = 1.0) -> np.ndarray:
    """Return `left @ right.T`. Only a product of integers is multiplied by `factor`."""
    output = allocate_output(len(left.order), right.row_count, right.values.itemsize)
    _multiply_panels(*left, right.values, output, factor)
    return output[:, : right.row_count]


def _view_as_unsigned(indices: np.ndarray) -> np.ndarray:
    """Return uint32 `indices`, for which Numba omits its check for negative ones."""
    return indices.astype(np.int32, copy=False).view(np.uint32)


def pack_sparse_left(matrix: Any) -> SparseLeft:
    """Pack a CSR `matrix` with no duplicate indices."""
    by_column = matrix.tocsc()
    nonzero_counts = np.diff(by_column.indptr)
    threshold = max(_COMMON_COLUMN_DENSITY * matrix.shape[0], _COMMON_COLUMN_NONZEROS)
    common_indices = np.flatnonzero(nonzero_counts > threshold)
    common_count = len(common_indices)
    panel_columns = (nonzero_counts == 0) + np.uint32(common_count)
    panel_columns[common_indices] = np.arange(common_count)
    columns = panel_columns.take(matrix.indices)
    entries = np.flatnonzero(columns < common_count)
    indptr = np.searchsorted(entries, matrix.indptr)
    return SparseLeft(
        RowLists.from_csr(indptr, columns[entries], matrix.data[entries]),
        common_count,
        panel_columns,
        (_view_as_unsigned(by_column.indptr), _view_as_unsigned(by_column.indices), by_column.data),
    )


def pack_sparse_right(matrix: Any) -> SparseRight:
    """Pack a CSR `matrix` with no duplicate indices."""
    indptr = matrix.indptr.astype(np.int64)
    max_row_length = int(np.diff(indptr).max(initial=0))
    return SparseRight(indptr, _view_as_unsigned(matrix.indices), matrix.data, max_row_length)


def multiply_sparse(left: SparseLeft, right: SparseRight) -> np.ndarray:
    """Return `left @ right.T`."""
    right_count = len(right.indptr) - 1
    output = allocate_output(len(left.common_rows.order), right_count, right.values.itemsize)
    write_sparse_product(get_sparse_arrays(left, right), right.indptr, output)
    return output[:, :right_count]


def get_sparse_arrays(left: SparseLeft, right: SparseRight) -> tuple[np.ndarray, ...]:
    """Return the first argument of `write_sparse_product`: both operands, and new scratch."""
    lane_count = _PANEL_BYTES // right.values.itemsize
    panel = allocate_aligned((left.common_count + 2, lane_count), right.values.dtype)
    max_entries = min(right.max_row_length * lane_count, right.indptr[-1] - right.indptr[0])
    rare_entries = np.empty((max_entries + 1, 2), np.uint64)
    left_arrays = *left.common_rows, left.panel_columns, *left.csc_arrays
    return *left_arrays, right.columns, right.values, panel, rare_entries


def allocate_output(row_count: int, column_count: int, itemsize: int) -> np.ndarray:
    """Return a matrix of floats with at least `column_count` columns, in whole panels."""
    lane_count = _PANEL_BYTES // itemsize
    # An odd number of 16-value cache lines, or all rows would compete for one cache set.
    line_count = ceil_div(column_count, lane_count) * lane_count // 16 | 1
    return allocate_aligned((row_count, 16 * line_count), f"f{itemsize}")


def _emit_row_product(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    panel, columns, values, output = (
        context.make_array(array_type)(context, builder, array).data
        for array_type, array in zip(signature.args, arguments[:4], strict=False)
    )
    start, stop, offset, factor = arguments[4:]
    dtype = signature.args[0].dtype
    code = VectorBuilder(builder, 8 * _PANEL_BYTES // dtype.bitwidth, dtype == types.int32)
    vector_type = ir.VectorType(context.get_value_type(dtype), code.lane_count)

    def sum_entries(first: Any, end: Any) -> Any:
        accumulator = cgutils.alloca_once_value(builder, vector_type(None))
        with cgutils.for_range(builder, end, start=first) as entry:
            column = code.load_element(columns, ir.IntType(32), entry.index)
            lanes = code.load_element(panel, vector_type, builder.zext(column, code.index_type))
            value = code.load_element(values, vector_type.element, entry.index)
            products = code.multiply_lanes(code.broadcast_scalar(value), lanes)
            code.accumulate_term(accumulator, products)
        return builder.load(accumulator)

    def get_block_end(first: Any) -> Any:
        end = code.compute_index(first, 1, PARTIAL_SUM_TERMS)
        return builder.select(builder.icmp_signed("<", end, stop), end, stop)

    def store_sums(sums: Any) -> None:
        pointer = builder.bitcast(builder.gep(output, [offset]), sums.type.as_pointer())
        builder.store(sums, pointer, align=4)

    if code.is_integer:  # these sums are exact
        factors = code.broadcast_scalar(factor)
        store_sums(builder.fmul(builder.sitofp(sum_entries(start, stop), factors.type), factors))
        return
    first_end = get_block_end(start)
    store_sums(sum_entries(start, first_end))
    block_terms = code.index_type(PARTIAL_SUM_TERMS)
    with cgutils.for_range_slice(builder, first_end, stop, block_terms) as (first, _):
        partial_sums = sum_entries(first, get_block_end(first))
        sums = code.load_element(builder.gep(output, [offset]), vector_type, code.index_type(0))
        store_sums(builder.fadd(sums, partial_sums))


def _resolve_row_product_types(
    typing_context: Any,
    panel: Any,
    columns: Any,
    values: Any,
    output: Any,
    start: Any,
    stop: Any,
    offset: Any,
    factor: Any,
) -> Any:
    index = types.int64
    return types.none(
        panel, columns, values, output, index, index, index, types.float32
    ), _emit_row_product


# Writes `values[start:stop] @ panel[columns[start:stop]]` to the flat `output` from `offset`.
_multiply_row: Any = intrinsic(_resolve_row_product_types)


@jit()
def write_sparse_product(arrays: tuple, right_indptr: np.ndarray, output: np.ndarray) -> None:
    """Write to `output` the product with the right rows that `right_indptr` delimits."""
    order, common_indptr, common_columns, common_values = arrays[:4]
    panel_columns, left_indptr, left_rows, left_values = arrays[4:8]
    right_columns, right_values, panel, rare_entries = arrays[8:]
    common_count = len(panel) - 2
    lane_count = panel.shape[1]
    right_count = len(right_indptr) - 1
    for first in range(0, right_count, lane_count):
        for k in range(common_count):
            for lane in range(lane_count):
                panel[k, lane] = 0
        rare_count = np.uint64(0)
        for j in range(first, minimum(first + lane_count, right_count)):
            # Without a branch: other than common entries go to the panel's spare columns, and in
            # `rare_entries` the next entry overwrites one that is not rare.
            for entry in range(np.uint64(right_indptr[j]), np.uint64(right_indptr[j + 1])):
                panel_column = panel_columns[right_columns[entry]]
                panel[panel_column, np.uint64(j - first)] = right_values[entry]
                rare_entries[rare_count, 0] = entry
                rare_entries[rare_count, 1] = j
                rare_count += np.uint64(panel_column == common_count)
        for i in order:
            start, stop = common_indptr[i], common_indptr[i + 1]
            offset = i * output.shape[1] + first
            _multiply_row(panel, common_columns, common_values, output, start, stop, offset, 1.0)
        for index in range(rare_count):
            entry, output_column = rare_entries[index, 0], rare_entries[index, 1]
            column, value = right_columns[entry], right_values[entry]
            left_start, left_stop = left_indptr[column], left_indptr[column + np.uint32(1)]
            for left_entry in range(np.uint64(left_start), np.uint64(left_stop)):
                output[left_rows[left_entry], output_column] += value * left_values[left_entry]


@jit()
def _multiply_panels(
    order: np.ndarray,
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    panels: np.ndarray,
    output: np.ndarray,
    factor: float,
) -> None:
    for k in range(len(panels)):
        panel = panels[k]
        for i in order:
            offset = i * output.shape[1] + k * panels.shape[2]
            _multiply_row(panel, columns, values, output, indptr[i], indptr[i + 1], offset, factor)
