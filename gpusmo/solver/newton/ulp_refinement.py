"""Adjusts the last bits of the free coefficients so that their rounding errors cancel.

With C = 1000 and a column of house prices, one unit in the last place (ulp) of a coefficient
changes the gradient by more than 0.01, so the float64 numbers nearest to the solution miss `tol`.
But only a few large columns cause that, and the free coefficients outnumber them. So there are
integer ulp offsets k for which `ulp_effects @ k` cancels the error. Finding them is a closest
vector problem, solved here by lattice reduction (Lenstra, Lenstra and Lovasz 1982) and the nearest
plane algorithm (Babai 1986).
"""

from math import hypot

import numpy as np

_MAX_ULP_OFFSET = 1e4  # approximate; 2e-12 of a coefficient, which has no other effect
_LOVASZ_DELTA = 0.75  # the standard value in the Lovasz condition
_MAX_SWAPS = 10_000  # 32 columns need about 1,000


def find_ulp_offsets(ulp_effects: np.ndarray, error: np.ndarray, accuracy: float) -> np.ndarray:
    """Return small integers k for which `error + ulp_effects @ k` is at most about `accuracy`."""
    size = ulp_effects.shape[1]
    basis = np.vstack([ulp_effects / accuracy, np.eye(size) / _MAX_ULP_OFFSET])
    target = np.concatenate([error / accuracy, np.zeros(size)])
    # The triangular factor, stacked on the integer combination that gives each of its columns.
    triangle = np.linalg.qr(np.column_stack([basis, target]), mode="r")[:size]
    columns = np.asfortranarray(np.vstack([triangle, np.eye(size, size + 1)]))
    index = 1
    swap_count = 0
    while index < size and swap_count < _MAX_SWAPS:
        _reduce_column(columns, index)
        row_pair = columns[index - 1 : index + 1]
        length = hypot(*row_pair[:, index])
        if length**2 >= _LOVASZ_DELTA * row_pair[0, index - 1] ** 2:
            index += 1
            continue
        # Swap two columns, and restore the triangle with a Givens rotation.
        cosine, sine = row_pair[:, index] / length
        columns[:, [index - 1, index]] = columns[:, [index, index - 1]]
        row_pair[:] = np.array([[cosine, sine], [-sine, cosine]]) @ row_pair
        index = max(1, index - 1)
        swap_count += 1
    _reduce_column(columns, size)
    return columns[size:, size]


def _reduce_column(columns: np.ndarray, index: int) -> None:
    """Subtract from column `index` the nearest integer multiple of each earlier column."""
    for earlier in reversed(range(index)):
        if multiple := round(columns[earlier, index] / columns[earlier, earlier]):
            columns[:, index] -= multiple * columns[:, earlier]
