"""The five SVM types as instances of `Problems`, and their solutions as decision functions.

             variables  linear              box              group sums
C-SVC        n          -y                  [0, C] by sign   0
nu-SVC       n          0                   [0, 1] by sign   +nu n / 2, -nu n / 2
epsilon-SVR  2 n        eps - z; -eps - z   [0, C]; [-C, 0]  0
nu-SVR       2 n        -z; -z              [0, C]; [-C, 0]  +C nu n / 2, -C nu n / 2
one-class    n          0                   [0, 1]           nu n

Weights scale the boxes, and n in the sums is the total weight. These are the duals of Chang and
Lin, "LIBSVM: a library for support vector machines" (2011), section 2, with signs moved into b.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpusmo.backend import Array, Backend
from gpusmo.qp.problem import Problems, Solution, Status
from gpusmo.qp.zero_tube import compute_l1_bound, merge_variables, remove_tube

_BOUND_TOLERANCE = 1e-13  # relative; a coefficient this close to a bound differs only by rounding


class ProblemInputs(NamedTuple):
    """The arguments of a formulation: device arrays with a row for each problem."""

    samples: Array
    target: Array  # +1 or -1, or a real value
    weight: Array  # 0 for held-out and padding samples
    cost: Array  # C, as a column
    epsilon: Array  # as a column
    nu: np.ndarray  # as a column, on the host


class DecisionFunctions(NamedTuple):
    """The functions `scale * b @ K + intercept`, with an entry for each problem."""

    intercept: np.ndarray
    scale: np.ndarray


@dataclass(frozen=True)
class Formulation:
    svm_type: str  # "c-svc", "nu-svc", "svr", "nu-svr" or "one-class"
    tol: float

    @property
    def variables_per_sample(self) -> int:
        return 2 if self.svm_type in ("svr", "nu-svr") else 1

    def build_problems(self, backend: Backend, inputs: ProblemInputs) -> Problems:
        """Build the problems of this module's table, on the device."""
        xp = backend.xp
        samples, target, weight, cost, epsilon, nu = inputs
        if self.svm_type in ("nu-svc", "one-class"):
            cost = xp.ones_like(cost)
            box_width = weight
        else:
            box_width = xp.where(weight > 0, cost, 0.0) * weight  # C may be infinite

        if self.variables_per_sample == 2:
            tube_radius = epsilon if self.svm_type == "svr" else 0.0
            zeros = xp.zeros_like(box_width)
            linear = xp.concat([tube_radius - target, -tube_radius - target], axis=1)
            lower = xp.concat([zeros, -box_width], axis=1)
            upper = xp.concat([box_width, zeros], axis=1)
        else:
            is_positive = target > 0
            linear = -target if self.svm_type == "c-svc" else xp.zeros_like(box_width)
            lower = xp.where(is_positive, 0.0, -box_width)
            upper = xp.where(is_positive, box_width, 0.0)

        if self.svm_type in ("nu-svc", "nu-svr"):
            group_count = 2
            group = xp.astype(lower < 0, xp.int8)
        else:
            group_count = 1
            group = backend.zeros(lower.shape, xp.int8)

        tol = np.full(box_width.shape[0], self.tol)
        if self.svm_type in ("c-svc", "svr"):
            initial_coef = backend.zeros(linear.shape, linear.dtype)
        else:
            host_arrays = map(backend.to_host, (cost, weight, lower, upper))
            host_coef = self._compute_initial_coef(group_count, nu, *host_arrays)
            if self.svm_type == "one-class":
                tol *= np.minimum(1, host_coef.sum(axis=1))  # that sum bounds the gradient
            initial_coef = backend.asarray(host_coef)
        return Problems(samples, linear, lower, upper, initial_coef, group, group_count, tol)

    def _compute_initial_coef(
        self,
        group_count: int,
        nu: np.ndarray,
        cost: np.ndarray,
        weight: np.ndarray,
        lower: np.ndarray,
        upper: np.ndarray,
    ) -> np.ndarray:
        """Return coefficients whose groups have the sums that `nu` sets."""
        group_sum = nu * cost * weight.sum(axis=1, keepdims=True) / group_count
        if self.svm_type == "nu-svc":  # one class of a fold may have less weight than that
            min_class_weight = np.minimum(upper.sum(axis=1), -lower.sum(axis=1))
            group_sum = np.minimum(group_sum, min_class_weight[:, None])
        return _fill_boxes(upper, group_sum) - _fill_boxes(-lower, group_sum)

    def compute_decision_functions(
        self, backend: Backend, problems: Problems, solution: Solution
    ) -> DecisionFunctions:
        """Return the intercepts and scales. `problems` and `solution` are on the device."""
        thresholds = _compute_thresholds(backend.xp, backend.to_host, problems, solution)
        intercept = -thresholds.sum(axis=0) / problems.group_count
        scale = np.ones(len(problems))
        if self.svm_type in ("c-svc", "svr"):
            return DecisionFunctions(intercept, scale)

        problems = problems.map_arrays(backend.to_host)
        solution = solution.map_arrays(backend.to_host)
        if self.svm_type == "nu-svc":
            # An indefinite kernel can have a negative margin. One below the KKT gap is unresolved.
            margin = compute_margins(problems, solution)
            margin = np.where(np.abs(margin) > solution.kkt_gap, margin, solution.kkt_gap)
            scale = np.divide(1, margin, out=scale, where=margin != 0)
            # If one class is absent, the other is always predicted, as in C-SVC.
            has_one_class = ~problems.initial_coef.any(axis=1)
            class_sign = np.sign(problems.upper.sum(axis=1) + problems.lower.sum(axis=1))
            scale[has_one_class] = 1
            intercept[has_one_class] = class_sign[has_one_class]
        elif self.svm_type == "nu-svr":  # without a tube, the two groups have the same threshold
            l1_bound = compute_l1_bound(problems.initial_coef)
            has_no_tube = np.abs(solution.coef).sum(axis=1) < l1_bound
            if has_no_tube.any():
                merged_solution = replace(solution, coef=merge_variables(solution.coef))
                thresholds = _compute_host_thresholds(remove_tube(problems), merged_solution)
                intercept[has_no_tube] = -thresholds[0, has_no_tube]
        elif self.svm_type == "one-class":
            intercept = -compute_one_class_offsets(problems, solution)
        return DecisionFunctions(intercept * scale, scale)


def _compute_thresholds(
    xp: Any, to_host: Callable[[Array], np.ndarray], problems: Problems, solution: Solution
) -> np.ndarray:
    """Return the multiplier of each group's equality (LIBSVM's rho), shaped (groups, problems).

    It is the mean gradient of the free variables or, if there are none, the midpoint of the
    interval that the KKT conditions allow.
    """
    coef, Kb = solution.coef, solution.Kb
    if problems.variables_per_sample == 2:
        Kb = xp.concat([Kb, Kb], axis=1)
    gradient = problems.linear + Kb
    roundoff = _BOUND_TOLERANCE * xp.max(xp.abs(coef), axis=1, keepdims=True)
    is_below_upper = coef < problems.upper - roundoff
    is_above_lower = coef > problems.lower + roundoff
    thresholds = []
    for group in range(problems.group_count):
        in_upper_set, in_lower_set = is_below_upper, is_above_lower
        if problems.group_count > 1:
            in_group = problems.group == group
            in_upper_set = is_below_upper & in_group
            in_lower_set = is_above_lower & in_group
        is_free = in_upper_set & in_lower_set
        free_count = to_host(xp.count_nonzero(is_free, axis=1))
        threshold = to_host(xp.sum(xp.where(is_free, gradient, 0.0), axis=1))
        threshold /= np.maximum(free_count, 1)
        if not free_count.all():
            high = to_host(xp.min(xp.where(in_upper_set, gradient, np.inf), axis=1))
            low = to_host(xp.max(xp.where(in_lower_set, gradient, -np.inf), axis=1))
            low = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, 0))
            high = np.where(np.isfinite(high), high, low)
            threshold = np.where(free_count > 0, threshold, (high + low) / 2)
        thresholds.append(threshold)
    return np.array(thresholds)


def _compute_host_thresholds(problems: Problems, solution: Solution) -> np.ndarray:
    return _compute_thresholds(np, np.asarray, problems, solution)


def compute_margins(problems: Problems, solution: Solution) -> np.ndarray:
    """Return the margins of nu-SVC problems, before rescaling. The arguments are on the host."""
    positive_threshold, negative_threshold = _compute_host_thresholds(problems, solution)
    return (positive_threshold - negative_threshold) / 2


def compute_one_class_offsets(problems: Problems, solution: Solution) -> np.ndarray:
    """Return the scores below which rows are outliers. The arguments are on the host.

    A row that is below its upper bound, and has no linear term, stays an inlier despite rounding
    errors in training and in prediction. So the outliers' total weight is at most nu n.
    """
    gradient = problems.compute_gradient(solution.Kb)
    gradient_min = gradient.min(axis=1, where=solution.coef < problems.upper, initial=np.inf)
    gradient_max = gradient.max(axis=1, where=solution.coef > problems.lower, initial=-np.inf)
    # The true KKT gap is within tol, so tol minus the computed one bounds `gradient_min`'s error.
    training_error = problems.tol - np.clip(gradient_max - gradient_min, 0, problems.tol)
    prediction_error = 0.51 * problems.tol  # just over the tol / 2 that prediction allows
    offset = np.minimum(
        _compute_host_thresholds(problems, solution)[0],
        gradient_min - training_error - prediction_error,
    )
    # If no score is negative, a row at infinity scores 0. It must be an outlier even if the fit
    # stopped early.
    min_score = solution.Kb.min(axis=1, where=problems.upper > 0, initial=np.inf)
    positive_offset = np.maximum(min_score / 2, np.finfo(np.float64).tiny)
    is_unsolved = solution.status != Status.SOLVED
    return np.where(is_unsolved & (min_score >= 0) & (offset <= 0), positive_offset, offset)


def _fill_boxes(box_widths: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Return values that fill each row's boxes from left to right, and sum to `total`."""
    remaining = total - (np.cumsum(box_widths, axis=1) - box_widths)
    roundoff = _BOUND_TOLERANCE * total  # of the cumulative sum
    partial_fill = np.where(remaining > roundoff, remaining, 0)
    return np.where(remaining >= box_widths - roundoff, box_widths, partial_fill)
