"""A batch of quadratic programs, and its solution.

With signed coefficients b and a map s from variable to sample, each problem is

    minimise    1/2 sum_ij b_i b_j K[s_i, s_j] + linear . b
    subject to  lower <= b <= upper, and each group's sum of b as in `initial_coef`.

The *upper set* I_up holds the variables that can increase (b < upper), and the *lower set* I_low
those that can decrease (b > lower). With gradient G, a group's *KKT gap* is max G over I_low minus
min G over I_up. A problem is solved when every KKT gap is at most `tol`. This is the stopping
criterion of Chang and Lin, "LIBSVM: a library for support vector machines" (2011), section 4.1.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from gpusmo.backend import Array, Backend


@dataclass(frozen=True)
class Problems:
    """Arrays have a row for each problem. Variable v belongs to column v mod n of `samples`.

    Held-out, zero-weight and padding variables have the box [0, 0]. Padding has the sample -1.
    The last column is always padding, which gives the solver a sentinel variable.

    All arrays but `tol` may be on a device. Methods that take NumPy arrays need them on the host.
    """

    samples: Array  # (problems, n)
    linear: Array  # (problems, n), or (problems, 2 n) for regression; so are the next four
    lower: Array
    upper: Array
    initial_coef: Array
    group: Array  # 0 or 1, as int8
    group_count: int
    tol: np.ndarray  # (problems,)

    def __len__(self) -> int:
        return len(self.tol)

    def map_arrays(self, convert: Callable[[Array], Array]) -> "Problems":
        """Return the problems with `convert` applied to each array but `tol`."""
        return replace(
            self,
            samples=convert(self.samples),
            linear=convert(self.linear),
            lower=convert(self.lower),
            upper=convert(self.upper),
            initial_coef=convert(self.initial_coef),
            group=convert(self.group),
        )

    @property
    def variables_per_sample(self) -> int:
        return self.linear.shape[1] // self.samples.shape[1]

    def sum_by_sample(self, coef: Array) -> Array:
        """Sum each sample's variables. With one variable per sample, return `coef` itself."""
        if self.variables_per_sample == 1:
            return coef
        sample_count = self.samples.shape[1]
        return coef[:, :sample_count] + coef[:, sample_count:]

    def compute_gradient(
        self, Kb: np.ndarray, problem_indices: np.ndarray | slice | int = slice(None)
    ) -> np.ndarray:
        """Return G of the problems `problem_indices` from their `Kb`."""
        return self.linear[problem_indices] + np.tile(Kb, self.variables_per_sample)

    def compute_kkt_slack(
        self, problem_indices: np.ndarray, coef: np.ndarray, Kb: np.ndarray, thresholds: np.ndarray
    ) -> np.ndarray:
        """Return the slack of each variable's KKT condition, which is negative for a violator.

        It is the signed distance of G from its group's entry in `thresholds`, not the primal slack
        variable. The result is shaped (problems, variables per sample, samples).
        """
        variable_thresholds = np.take_along_axis(thresholds, self.group[problem_indices], axis=1)
        excess = self.compute_gradient(Kb, problem_indices) - variable_thresholds
        upper_slack = np.where(coef < self.upper[problem_indices], excess, np.inf)
        lower_slack = np.where(coef > self.lower[problem_indices], -excess, np.inf)
        slack = np.minimum(upper_slack, lower_slack)
        return slack.reshape(len(problem_indices), self.variables_per_sample, -1)

    def compute_kkt_gap(
        self, problem_indices: np.ndarray, coef: np.ndarray, Kb: np.ndarray, error_bound: np.ndarray
    ) -> np.ndarray:
        """Return the largest KKT gaps possible if each entry of `Kb` is within `error_bound`."""
        gradient_high = self.compute_gradient(Kb + error_bound, problem_indices)
        gradient_low = self.compute_gradient(Kb - error_bound, problem_indices)
        in_upper_set = coef < self.upper[problem_indices]
        in_lower_set = coef > self.lower[problem_indices]
        kkt_gaps = np.zeros(len(problem_indices))
        for group in range(self.group_count):
            in_group = self.group[problem_indices] == group
            gradient_max = gradient_high.max(axis=1, where=in_group & in_lower_set, initial=-np.inf)
            gradient_min = gradient_low.min(axis=1, where=in_group & in_upper_set, initial=np.inf)
            kkt_gaps = np.maximum(kkt_gaps, gradient_max - gradient_min)
        return kkt_gaps

    def compute_dual_objective(self, problem_index: int, coef: np.ndarray, Kb: np.ndarray) -> float:
        gradient = self.compute_gradient(Kb, problem_index)
        return float(coef @ (self.linear[problem_index] + gradient) / 2)

    def compute_best_thresholds(self, problem_index: int, Kb: np.ndarray) -> np.ndarray:
        """Return, for each group, the threshold of G that minimises the primal objective.

        It is the quantile of G at which the boxes, filled in order of increasing G, reach the
        group's sum. It is NaN for a group that is empty or has an infinite box.
        """
        gradient = self.compute_gradient(Kb, problem_index)
        box_widths = self.upper[problem_index] - self.lower[problem_index]
        initial_offsets = self.initial_coef[problem_index] - self.lower[problem_index]
        thresholds = np.full(self.group_count, np.nan)
        for group in range(self.group_count):
            variables = np.flatnonzero((self.group[problem_index] == group) & (box_widths > 0))
            if len(variables) and np.isfinite(box_widths[variables]).all():
                variables = variables[np.argsort(gradient[variables])]
                required_sum = initial_offsets[variables].sum()
                last_index = np.searchsorted(np.cumsum(box_widths[variables])[:-1], required_sum)
                thresholds[group] = gradient[variables[last_index]]
        return thresholds

    def compute_primal_objective(
        self, problem_index: int, coef: np.ndarray, Kb: np.ndarray
    ) -> float:
        """Return the primal objective at the best thresholds, or NaN if a box is infinite.

        At the solution it equals minus the dual objective.
        """
        lower, upper = self.lower[problem_index], self.upper[problem_index]
        thresholds = self.compute_best_thresholds(problem_index, Kb)[self.group[problem_index]]
        excess = self.compute_gradient(Kb, problem_index) - thresholds
        loss = -excess * np.where(excess > 0, lower, upper) - thresholds * coef
        return float(self.sum_by_sample(coef[None])[0] @ Kb / 2 + loss[upper > lower].sum())


class Status(IntEnum):
    RUNNING = 0
    SOLVED = 1
    MAX_ITER = 2
    MAX_TIME = 3
    STALLED = 4
    INSEPARABLE = 5
    THIN_MARGIN = 6  # nu-SVC only
    ZERO_MARGIN = 7  # nu-SVC only


@dataclass(frozen=True)
class Solution:
    """The solver's final state, with a row for each problem. `coef` and `Kb` are on the device."""

    coef: Array  # b, by variable
    Kb: Array  # K b, by sample, including held-out samples
    kkt_gap: np.ndarray
    objective: np.ndarray
    iteration_count: np.ndarray
    status: np.ndarray

    @classmethod
    def allocate(cls, backend: Backend, problems: Problems) -> "Solution":
        """Return the solution of running problems, whose `coef` and `Kb` are not initialised."""
        problem_count = len(problems)
        return cls(
            coef=backend.empty(problems.linear.shape, backend.xp.float64),
            Kb=backend.empty(problems.samples.shape, backend.xp.float64),
            kkt_gap=np.full(problem_count, np.inf),
            objective=np.zeros(problem_count),
            iteration_count=np.zeros(problem_count, np.int64),
            status=np.full(problem_count, Status.RUNNING),
        )

    def map_arrays(self, convert: Callable[[Array], Array]) -> "Solution":
        """Return the solution with `convert` applied to `coef` and `Kb`."""
        return replace(self, coef=convert(self.coef), Kb=convert(self.Kb))
