"""The dual of the soft-margin SVM, and the step that solves it for two multipliers.

    minimise    1/2 sum_ij a_i a_j y_i y_j K_ij - sum_i a_i
    subject to  0 <= a_i <= C_i  and  sum_i y_i a_i = 0

The decision function is f = sum_j y_j a_j K_j + b, and the errors are E_i = f_i - y_i. With all
other multipliers fixed, a_i and a_j move along a line, on which the objective has its minimum at

    a_j + y_j (E_i - E_j) / eta,  where  eta = K_ii + K_jj - 2 K_ij.

Platt, "Sequential Minimal Optimization: a fast algorithm for training support vector machines"
(1998). The threshold b is subtracted there, and added here.
"""

from collections.abc import Callable, Iterator
from math import inf

import numpy as np

_MIN_SLOPE_FRACTION = 0.01  # of tol; a pair whose errors differ by less is skipped
_BOUND_TOLERANCE = 1e-14  # the rounding error of a step, relative to its multipliers


class UnboundedError(Exception):
    """The objective is unbounded below, so no hard margin exists."""


class DualProblem:
    """One C-SVC problem and its multipliers, which start at zero.

    Parameters
    ----------
    get_row : callable
        Returns row i of the kernel matrix, given i.
    y : ndarray of shape (n,)
        The labels, as +1.0 or -1.0.
    C : ndarray of shape (n,)
        The upper bound of each multiplier.
    tol : float
        The KKT gap to reach.

    Examples
    --------
    Two points on a line, with the linear kernel, are solved by one step:

    >>> import numpy as np
    >>> from gpusmo.textbook.dual import DualProblem
    >>> x, y = np.array([0.0, 2.0]), np.array([-1.0, 1.0])
    >>> dual = DualProblem(lambda i: x[i] * x, y, C=np.ones(2), tol=1e-3)
    >>> dual.compute_kkt_gap(), dual.take_step(0, 1), dual.compute_kkt_gap()
    (2.0, True, 0.0)
    >>> dual.alpha.tolist(), dual.threshold
    ([0.5, 0.5], -1.0)
    """

    def __init__(
        self, get_row: Callable[[int], np.ndarray], y: np.ndarray, C: np.ndarray, tol: float
    ) -> None:
        self.get_row = get_row
        self.y = y
        self.C = C
        self.tol = tol
        self.alpha = np.zeros(len(y))
        self.threshold = 0.0
        self.errors = -y  # the error cache, which every step updates
        self.iteration_count = 0

    def __len__(self) -> int:
        return len(self.y)

    def find_non_bound(self) -> np.ndarray:
        """Return the indices of the multipliers with 0 < a < C."""
        return np.flatnonzero((self.alpha > 0) & (self.alpha < self.C))

    def violates_kkt(self, i: int | np.ndarray) -> np.ndarray:
        """Test the negation of the KKT conditions: y f >= 1 unless a = C, y f <= 1 unless a = 0.

        A tolerance of `tol` / 2 on each side of the threshold gives a KKT gap of `tol`.
        """
        excess = self.y[i] * self.errors[i]  # y f - 1
        alpha = self.alpha[i]
        tolerance = self.tol / 2
        return ((excess < -tolerance) & (alpha < self.C[i])) | ((excess > tolerance) & (alpha > 0))

    def iterate_violators(self, indices: np.ndarray) -> Iterator[int]:
        """Sweep over the `indices` that violate KKT now, and skip those that no longer do."""
        return (i for i in indices[self.violates_kkt(indices)].tolist() if self.violates_kkt(i))

    def compute_kkt_gap(self) -> float:
        """Return max E where y a can decrease, minus min E where it can increase. b cancels."""
        is_below_C, is_above_zero = self.alpha < self.C, self.alpha > 0
        in_upper_set = np.where(self.y > 0, is_below_C, is_above_zero)
        in_lower_set = np.where(self.y > 0, is_above_zero, is_below_C)
        max_error = self.errors.max(where=in_lower_set, initial=-inf)
        min_error = self.errors.min(where=in_upper_set, initial=inf)
        return max(0.0, float(max_error - min_error))

    def take_step(self, i: int, j: int) -> bool:
        """Optimise a_i and a_j jointly. Return False if that makes no progress."""
        a_i, a_j = self.alpha.item(i), self.alpha.item(j)
        y_i, y_j = self.y.item(i), self.y.item(j)
        C_i, C_j = self.C.item(i), self.C.item(j)
        E_i, E_j = self.errors.item(i), self.errors.item(j)
        slope = y_j * (E_i - E_j)  # the objective's rate of decrease with a_j
        if y_i == y_j:  # a_i + a_j is fixed
            L, H = max(0.0, a_j - (C_i - a_i)), min(C_j, a_j + a_i)
        else:  # a_j - a_i is fixed
            L, H = max(0.0, a_j - a_i), min(C_j, a_j + (C_i - a_i))
        endpoint = H if slope > 0 else L
        if abs(slope) < _MIN_SLOPE_FRACTION * self.tol or endpoint == a_j:
            return False

        K_i, K_j = self.get_row(i), self.get_row(j)
        eta = K_i.item(i) + K_j.item(j) - 2 * K_i.item(j)
        # Equal rows and indefinite kernels have no minimum inside the segment.
        new_j = min(max(a_j + slope / eta, L), H) if eta > 0 else endpoint
        if new_j == inf:
            raise UnboundedError
        new_i = a_i + y_i * y_j * (a_j - new_j)
        roundoff = _BOUND_TOLERANCE * (a_i + a_j + new_j)
        new_i, new_j = _round_to_bound(new_i, C_i, roundoff), _round_to_bound(new_j, C_j, roundoff)
        if (new_i, new_j) == (a_i, a_j):
            return False
        self.alpha[i], self.alpha[j] = new_i, new_j
        self.errors += y_i * (new_i - a_i) * K_i + y_j * (new_j - a_j) * K_j

        # A non-bound multiplier's sample lies on the margin: b1 makes E_i zero, and b2 E_j.
        b1, b2 = self.threshold - self.errors.item(i), self.threshold - self.errors.item(j)
        if 0 < new_i < C_i:
            threshold = b1
        elif 0 < new_j < C_j:
            threshold = b2
        else:
            threshold = (b1 + b2) / 2
        self.errors += threshold - self.threshold
        self.threshold = threshold
        self.iteration_count += 1
        return True

    def scale_function(self, factor: float) -> None:
        """Multiply f by `factor`. The multipliers stay feasible only if C is infinite."""
        self.alpha *= factor
        self.threshold *= factor
        self.errors = factor * (self.errors + self.y) - self.y


def _round_to_bound(alpha: float, C: float, roundoff: float) -> float:
    """Return the bound within `roundoff` of `alpha`, if any, so that it is not counted as free."""
    if min(alpha, C - alpha) > roundoff:
        return alpha
    return 0.0 if alpha < C - alpha else C
