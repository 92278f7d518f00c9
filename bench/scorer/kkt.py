"""The KKT conditions of one binary problem, in float64. The tests and the benchmark both use it.

Each formulation is, in signed coefficients b,

    minimise 1/2 b . K b + p . b    subject to lower <= b <= upper and a fixed sum in each group.

With the gradient G = K b + p, a group's KKT gap is the largest G among the variables that can
decrease, less the smallest among those that can increase: LIBSVM's stopping criterion.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.scorer.problems import Problem

_ZERO_TOLERANCE = 1e-9  # relative to the box, below which a coefficient counts as zero


@dataclass(frozen=True)
class Optimality:
    """`kkt_gap` and `objective` have meaning only where the infeasibility is small."""

    kkt_gap: float
    objective: float
    infeasibility: float  # the largest violation of any constraint
    relative_infeasibility: (
        float  # relative to the sum of |b| for a sum, and to the box for a bound
    )


def check_problem(
    problem: Problem,
    Kb: np.ndarray,
    estimator: str,
    params: Mapping[str, Any],
    weight: np.ndarray,
    bound_tolerance: float,
) -> Optimality:
    """Check `problem`, given K b and the weight of each of its rows.

    A coefficient within `bound_tolerance` of its upper bound, relative to it, counts as bounded.
    """
    b, target, zeros = problem.coef, problem.target, np.zeros(len(problem.rows))
    required_sum = 0.0
    l1_excess = 0.0
    if estimator == "SVC":
        sign, linear, box = target, -target, params["C"] * weight
    elif estimator == "NuSVC":
        # The public coefficients were divided by the margin; their known sum undoes that.
        # An indefinite kernel can give a negative margin, which inverts their signs.
        margin = params["nu"] * weight.sum() / (2 * b[target > 0].sum())
        b, Kb = b * margin, Kb * margin
        sign, linear, box = target, zeros, weight
    elif estimator == "OneClassSVM":
        sign, linear, box = zeros + 1, zeros, weight
        required_sum = params["nu"] * weight.sum()
    else:
        # A regression has two variables for each row: the positive and negative parts of b.
        b, Kb = np.concatenate([np.maximum(b, 0), np.minimum(b, 0)]), np.tile(Kb, 2)
        sign, linear = np.repeat([1.0, -1.0], len(target)), -np.tile(target, 2)
        box = params["C"] * np.tile(weight, 2)
        if estimator == "SVR":
            linear += params["epsilon"] * sign
        else:
            l1_excess = np.abs(b).sum() - params["nu"] * box.sum() / 2

    magnitude, gradient = sign * b, Kb + linear
    scale = np.minimum(box, np.abs(b).max(initial=0))
    can_grow = magnitude < box - bound_tolerance * scale
    can_shrink = magnitude > _ZERO_TOLERANCE * scale
    can_increase = np.where(sign > 0, can_grow, can_shrink)
    can_decrease = np.where(sign > 0, can_shrink, can_grow)

    def compute_gap(group: np.ndarray) -> float:
        largest = gradient[group & can_decrease].max(initial=-np.inf)
        return largest - gradient[group & can_increase].min(initial=np.inf)

    l1_norm = np.abs(b).sum()
    if estimator == "NuSVR" and l1_excess < -bound_tolerance * (l1_norm - l1_excess):
        gaps = [compute_gap(sign != 0) / 2]  # the tube has no width, so both groups' gaps add up
    elif estimator.startswith("Nu"):
        gaps = [compute_gap(sign > 0), compute_gap(sign < 0)]
    else:
        gaps = [compute_gap(sign != 0)]
    sum_error = max(abs(b.sum() - required_sum), l1_excess)
    box_errors = np.maximum(0, np.maximum(-magnitude, magnitude - box))
    tiny = np.finfo(float).tiny
    return Optimality(
        kkt_gap=float(np.max([0.0, *gaps])),
        objective=float(b @ (Kb / 2 + linear)),
        infeasibility=float(max(sum_error, box_errors.max())),
        relative_infeasibility=float(
            np.max([sum_error / max(l1_norm, tiny), *box_errors / np.maximum(scale, tiny)])
        ),
    )
