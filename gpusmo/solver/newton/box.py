"""The feasible set of one problem, on the host: lower <= b <= upper, with fixed group sums."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

_EPSILON = float(np.finfo(np.float64).eps)
_SUM_TOLERANCE = 1e-13  # relative to a group's sum of absolute values
_PROJECTION_PASSES = 3  # a large shift has rounding errors, which a further pass corrects


class Box(NamedTuple):
    """The variables are sorted by group."""

    lower: np.ndarray
    upper: np.ndarray
    groups: list[slice]  # none is empty

    @classmethod
    def from_arrays(cls, lower: np.ndarray, upper: np.ndarray, group: np.ndarray) -> "Box":
        boundary = int(np.searchsorted(group, 1))
        slices = slice(0, boundary), slice(boundary, len(group))
        return cls(lower, upper, [part for part in slices if part.stop > part.start])

    def clip_values(self, values: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(values, self.lower), self.upper)

    def find_free(self, coef: np.ndarray) -> np.ndarray:
        """Return the indices of the variables that are strictly between their bounds."""
        return ((coef > self.lower) & (coef < self.upper)).nonzero()[0]

    def compute_kkt_gap(
        self, coef: np.ndarray, gradient: np.ndarray, error_bound: np.ndarray | float = 0.0
    ) -> float:
        """Return the largest KKT gap of any group, if `gradient` is within `error_bound`."""
        lower_set = np.where(coef > self.lower, gradient + error_bound, -np.inf)
        upper_set = np.where(coef < self.upper, gradient - error_bound, np.inf)
        kkt_gaps = [lower_set[group].max() - upper_set[group].min() for group in self.groups]
        return max([0.0, *kkt_gaps])

    def subtract_thresholds(self, coef: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return `gradient` minus each group's threshold.

        That is the median over its free variables or, if it has none, the midpoint of its KKT gap.
        """
        reduced_gradient = gradient.copy()
        for group in self.groups:
            values = reduced_gradient[group]
            in_upper_set = coef[group] < self.upper[group]
            in_lower_set = coef[group] > self.lower[group]
            is_free = in_upper_set & in_lower_set
            if is_free.any():
                values -= np.median(values[is_free])
            else:
                gradient_min = values[in_upper_set].min(initial=np.inf)
                gradient_max = values[in_lower_set].max(initial=-np.inf)
                values -= np.mean([end for end in (gradient_min, gradient_max) if np.isfinite(end)])
        return reduced_gradient

    def preserves_sums(self, coef: np.ndarray, feasible_coef: np.ndarray) -> bool:
        """Return whether each group has the same sum as in `feasible_coef`, up to rounding."""
        change = coef - feasible_coef
        magnitudes = np.abs(coef) + np.abs(feasible_coef)
        return all(
            abs(change[group].sum()) <= _SUM_TOLERANCE * magnitudes[group].sum()
            for group in self.groups
        )

    def project_point(
        self, point: np.ndarray, sigma: np.ndarray, feasible_coef: np.ndarray
    ) -> np.ndarray:
        """Project `point` on the feasible set, and return the result.

        Each group of `point` is shifted along `sigma`, in place, until its clipped values have the
        same sum as in `feasible_coef`.
        """
        coef = self.clip_values(point)
        for group in self.groups:
            lower, upper = self.lower[group], self.upper[group]
            group_coef = coef[group]
            for _ in range(_PROJECTION_PASSES):
                change = group_coef - feasible_coef[group]
                excess = change.sum()
                if abs(excess) <= _EPSILON * (np.abs(group_coef) @ (change != 0)):
                    break
                direction = -np.sign(excess) * sigma[group]
                weights = np.full(len(group_coef), -np.sign(excess))
                step_length = find_step_length(
                    point[group], direction, lower, upper, weights, abs(excess), 0.0
                )
                point[group] += step_length * direction
                group_coef[:] = np.minimum(np.maximum(point[group], lower), upper)
        return coef


def find_step_length(
    point: np.ndarray,
    direction: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    weights: np.ndarray,
    target: float,
    curvature: float,
) -> float:
    """Return the t >= 0 at which this nondecreasing, piecewise linear function equals `target`:

        curvature t + weights . (clip(point + t direction) - clip(point))

    Each weight has the sign of its direction. If there is no such t, return the last breakpoint.
    """
    # A variable adds to the slope between the values of t at which it enters and exits its box.
    lower_times = (lower - point) / direction
    upper_times = (upper - point) / direction
    exit_times = np.maximum(lower_times, upper_times)
    (indices,) = ((exit_times > 0) & (direction != 0)).nonzero()
    entry_times = np.maximum(np.minimum(lower_times[indices], upper_times[indices]), 0.0)
    exit_times = exit_times[indices]
    slopes = weights[indices] * direction[indices]

    def evaluate_function(t: float) -> float:
        return curvature * t + slopes @ np.maximum(np.minimum(exit_times, t) - entry_times, 0.0)

    # The initial slope gives an estimate. Twice that often brackets the root, and then only the
    # breakpoints below it need sorting.
    slope = curvature + slopes @ (entry_times == 0)
    max_time = 2 * (target / slope) if slope > 0 else np.inf
    if max_time < np.inf and evaluate_function(max_time) >= target:
        (indices,) = (entry_times < max_time).nonzero()
        entry_times, exit_times, slopes = entry_times[indices], exit_times[indices], slopes[indices]
    else:
        max_time = np.inf
    breakpoints = np.concatenate([entry_times, exit_times])
    breakpoints = np.sort(breakpoints[(breakpoints > 0) & (breakpoints < max_time)])

    segment = bisect_left(breakpoints, target, key=evaluate_function)
    segment_start = float(breakpoints[segment - 1]) if segment else 0.0
    slope = curvature + slopes @ ((entry_times <= segment_start) & (exit_times > segment_start))
    if not slope > 0:
        return segment_start
    root = segment_start + (target - evaluate_function(segment_start)) / slope
    return float(min(root, breakpoints[segment]) if segment < len(breakpoints) else root)
