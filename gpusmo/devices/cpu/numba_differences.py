"""The loops of the CPU's `sum_differences` and `sum_sparse_differences`.

Both compute sum_k term(left[i, k], right[j, k]) for all i and j, with a `DifferenceTerm`. The
dense loop adds the terms in the order of k, and so equals its reference bit for bit.
"""

import numpy as np

from gpusmo.devices.cpu.jit import jit, jit_helper
from gpusmo.devices.cpu.numba_builtins import allocate_zeros, minimum

_SQUARED, _ABSOLUTE, _CHI_SQUARED = range(3)  # as in `DifferenceTerm`
_SMALLEST_NORMAL = float(np.finfo(np.float64).smallest_normal)  # in a divisor, turns 0 / 0 into 0
# A panel of the right operand with this shape fills a core's L1 cache.
_PANEL_COLUMNS = 16
_PANEL_ROWS = 256


@jit_helper
def _compute_term(term: int, x: float, y: float) -> float:
    if term == _ABSOLUTE:
        return abs(x - y)
    if term == _SQUARED:
        return (x - y) * (x - y)
    return (x - y) * (x - y) / ((x + _SMALLEST_NORMAL) + y)


@jit(inline="always")
def _add_panel(
    term: int, sums: np.ndarray, x: np.ndarray, panel: np.ndarray, column_count: int
) -> None:
    """Add `sum_k term(x[k], panel[k])` to `sums`, four values of k at a time."""
    for k in range(0, column_count, 4):
        x0, x1, x2, x3 = x[k], x[k + 1], x[k + 2], x[k + 3]
        for j in range(len(sums)):
            total = sums[j] + _compute_term(term, x0, panel[k, j])
            total += _compute_term(term, x1, panel[k + 1, j])
            total += _compute_term(term, x2, panel[k + 2, j])
            sums[j] = total + _compute_term(term, x3, panel[k + 3, j])


@jit()
def add_dense_differences(term: int, left: np.ndarray, right: np.ndarray, sums: np.ndarray) -> None:
    """Add the terms to `sums`. Panels of `right` are transposed, so SIMD lanes are its rows."""
    panel = allocate_zeros((_PANEL_COLUMNS, _PANEL_ROWS), np.float64)
    x = allocate_zeros((_PANEL_COLUMNS,), np.float64)
    for start in range(0, len(right), _PANEL_ROWS):
        stop = minimum(start + _PANEL_ROWS, len(right))
        for first_column in range(0, left.shape[1], _PANEL_COLUMNS):
            column_count = minimum(_PANEL_COLUMNS, left.shape[1] - first_column)
            panel[column_count:] = 0
            x[column_count:] = 0
            for j in range(start, stop):
                for k in range(column_count):
                    panel[k, j - start] = right[j, first_column + k]
            for i in range(len(left)):
                for k in range(column_count):
                    x[k] = left[i, np.uint64(first_column + k)]
                # A constant term gives each loop its own vectorised code.
                if term == _ABSOLUTE:
                    _add_panel(_ABSOLUTE, sums[i, start:stop], x, panel, column_count)
                elif term == _SQUARED:
                    _add_panel(_SQUARED, sums[i, start:stop], x, panel, column_count)
                else:
                    _add_panel(_CHI_SQUARED, sums[i, start:stop], x, panel, column_count)


@jit()
def correct_shared_columns(term: int, left: tuple, right: tuple, sums: np.ndarray) -> None:
    """Replace |x| + |y| in `sums` by the term, for the columns in which both rows have a value.

    `left` is the (indptr, indices, data) of a CSR matrix, and `right` those of a CSC matrix.
    """
    left_indptr, left_columns, left_values = left
    right_indptr, right_rows, right_values = right
    for i in range(len(sums)):
        for left_entry in range(left_indptr[i], left_indptr[i + 1]):
            x = left_values[left_entry]
            k = left_columns[left_entry]
            for right_entry in range(np.uint64(right_indptr[k]), np.uint64(right_indptr[k + 1])):
                y = right_values[right_entry]
                j = np.uint64(right_rows[right_entry])
                sums[i, j] += _compute_term(term, x, y) - (abs(x) + abs(y))
