"""`weights @ rows`, accurate to the last bits even under severe cancellation.

The linear kernel's w = X^T b sums terms such as 1000 x 50,000 to about 1e-5, and an ordinary
float64 product has no correct digit of that. Here each factor is split into slices with so few bits
that their products, and the sums of those, are exact in any order (Ozaki, Ogita, Oishi and Rump,
"Error-free transformations of matrix multiplication", Numerical Algorithms 59, 2012).
"""

from typing import Any

import numpy as np
from scipy import sparse

from gpusmo.backend import Array
from gpusmo.kernels.operand import RawRows
from gpusmo.kernels.tiles import split_range

_MANTISSA_BITS = 53
_GUARD_BITS = 4  # two products enter one sum, and the slices' units are not aligned to the values
_CHUNK_VALUES = 1 << 17  # of dense rows that are sliced at once; their five slices stay in cache
_MIN_CHUNK_ROWS = 64


def compute_weighted_sums(
    xp: Any, weights: Array, rows: RawRows, chunk_values: int = _CHUNK_VALUES
) -> Array:
    """Return `weights @ rows` in float64, for float64 `weights` of shape (sums, n) and n `rows`.

    `rows` is an array of `xp` of any real dtype or, if `xp` is NumPy, a CSR matrix. Beyond the
    rounding of the result, the error is about 2^-30 of an ordinary product's.
    """
    row_count, column_count = rows.shape
    shape = weights.shape[0], column_count
    total = error = xp.zeros(shape, dtype=xp.float64, device=weights.device)
    chunk_size = row_count if sparse.issparse(rows) else chunk_values // max(1, column_count)
    for start, stop in split_range(row_count, max(_MIN_CHUNK_ROWS, chunk_size)):
        high, middle, low = _multiply_slices(xp, weights[:, start:stop], rows[start:stop, :])
        for term in high, middle:  # Knuth's two-sum recovers each addition's rounding error
            previous_total = total
            total = total + term
            rounded_term = total - previous_total
            error = error + ((previous_total - (total - rounded_term)) + (term - rounded_term))
        error = error + low
    return total + error


def _multiply_slices(xp: Any, weights: Array, rows: RawRows) -> tuple[Array, Array, Array]:
    """Return `weights @ rows` as two exact terms and a small remainder."""
    bit_count = (_MANTISSA_BITS - _GUARD_BITS - rows.shape[0].bit_length()) // 2
    b1, b2, b3 = _split_bits(weights, xp.max(xp.abs(weights), axis=1, keepdims=True), bit_count)
    if sparse.issparse(rows):
        rows = rows.astype(np.float64)
        column_max = np.zeros(rows.shape[1])
        np.maximum.at(column_max, rows.indices, np.abs(rows.data))
        x1, x2, x3 = (
            sparse.csr_matrix((values, rows.indices, rows.indptr), rows.shape)
            for values in _split_bits(rows.data, column_max[rows.indices], bit_count)
        )
    else:
        rows = xp.astype(rows, xp.float64, copy=False)
        x1, x2, x3 = _split_bits(rows, xp.max(xp.abs(rows), axis=0, keepdims=True), bit_count)
    return b1 @ x1, b1 @ x2 + b2 @ x1, b3 @ x1 + (b2 + b3) @ x2 + weights @ x3


def _split_bits(values: Array, max_values: Array, bit_count: int) -> tuple[Array, Array, Array]:
    """Split `values` into the `bit_count` bits below `max_values`, as many again, and the rest."""
    shift = max_values * 2.0 ** (_MANTISSA_BITS - bit_count)
    high = (values + shift) - shift
    remainder = values - high
    shift = shift * 2.0**-bit_count
    middle = (remainder + shift) - shift
    return high, middle, remainder - middle
