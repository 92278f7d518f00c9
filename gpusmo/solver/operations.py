"""The four operations of an outer iteration, and the data that passes between them.

`array_operations` is their specification. A device may replace any of them with a faster version,
which the same tests compare with it.

The notation follows Fan, Chen and Lin (2005), with the gradient G of `gpusmo.qp.problem`. Each
group g has two *directions*. Direction 2 g is the set I_up of variables that can increase, and
2 g + 1 is the set I_low of those that can decrease. A variable's *signed gradient* in a direction
is the rate at which that change lowers the objective: -G in I_up, G in I_low, and -inf outside the
set. The maxima of a group's two directions add up to its KKT gap. The group's *threshold* is the
value of G in the middle of that gap, and a variable on the wrong side of it is a *violator*.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gpusmo.backend import Array, EnteringVariables
from gpusmo.gram.matrix import KernelMatrix
from gpusmo.solver.state import SolverState

# Replaces a curvature that is not positive (tau in Fan, Chen and Lin 2005, section 2).
MIN_CURVATURE = 1e-12
# A pair step goes past the minimum along its line by at most this fraction. That is successive
# over-relaxation (Young 1954). Any fraction below 1 still lowers the objective. Where later steps
# would move this pair's minimum further the same way, it saves a quarter of the iterations.
OVER_RELAXATION = 0.75
FREE_PRIORITY = 1 << 32  # exceeds any outer iteration's number
STATS_COLUMNS = 8  # in the buffer of `KktStats.from_buffer`, before those for each direction


class KktStats(NamedTuple):
    """The result of `compute_kkt_stats`, on the host, with a row for each running problem."""

    gradient_max: np.ndarray  # of the signed gradient in each direction: m and -M in the paper
    gradient_argmax: np.ndarray  # the first variable that attains it
    kkt_gap: np.ndarray
    objective: np.ndarray
    squared_norm: np.ndarray  # b . K b
    coef_l1_norm: np.ndarray  # sum |b|
    support_count: np.ndarray  # variables that are not zero
    iteration_count: np.ndarray  # pair steps so far
    violator_count: np.ndarray
    retained_count: np.ndarray  # variables in the working set with a priority of 0 or more
    updated_count: np.ndarray  # the latest entering variables whose coefficient changed

    @classmethod
    def from_buffer(cls, buffer: np.ndarray) -> "KktStats":
        """Unpack `buffer`, which has a row for each problem.

        Its columns are linear . b, G . b, the fields from `coef_l1_norm` to `updated_count`, and
        then `gradient_max` and `gradient_argmax` with a column for each direction.
        """
        linear_dot, gradient_dot, *scalar_fields = buffer.T[:STATS_COLUMNS]
        argmax_start = (STATS_COLUMNS + buffer.shape[1]) // 2
        gradient_max = buffer[:, STATS_COLUMNS:argmax_start]
        gradient_argmax = buffer[:, argmax_start:].astype(np.int64)
        kkt_gap = np.maximum(gradient_max[:, 0] + gradient_max[:, 1], 0.0)
        for direction in range(2, gradient_max.shape[1], 2):  # a reduction would cost more
            kkt_gap = np.maximum(
                kkt_gap, gradient_max[:, direction] + gradient_max[:, direction + 1]
            )
        objective = (gradient_dot + linear_dot) / 2
        squared_norm = gradient_dot - linear_dot
        return cls(gradient_max, gradient_argmax, kkt_gap, objective, squared_norm, *scalar_fields)

    @property
    def thresholds(self) -> np.ndarray:
        """Each group's threshold; 0 where one of its directions has no variable."""
        midpoint = (self.gradient_max[:, 1::2] - self.gradient_max[:, 0::2]) / 2
        return np.where(np.isfinite(midpoint), midpoint, 0)

    def select_rows(self, rows: np.ndarray) -> "KktStats":
        return KktStats(*(field[rows] for field in self))


@dataclass
class WorkingSetIndices:
    """The variable in each *slot* of each problem's working set, and its retention priority.

    The priority is the outer iteration in which the variable entered, plus `FREE_PRIORITY` if it is
    free. The priority -1 marks a variable that is leaving, or one that has just entered.
    """

    array: Array  # (2, problems, slots): the variables, and their priorities
    outer_iteration: int = 0  # the number of the latest one

    @property
    def variables(self) -> Array:
        return self.array[0, ...]

    @property
    def priority(self) -> Array:
        return self.array[1, ...]


class SelectionParameters(NamedTuple):
    """How the entering variables of one outer iteration are selected."""

    count_per_direction: int
    stride: int  # only one variable in `stride` is a candidate
    required_variables: np.ndarray  # (problems, directions); the last variable means none


class SubproblemCriteria(NamedTuple):
    """When each problem's subproblem ends. The arrays are on the host."""

    thresholds: np.ndarray  # (problems, groups)
    tolerance: np.ndarray  # on the KKT gap within the working set
    max_iterations: np.ndarray


class CoefficientUpdate(NamedTuple):
    """How a subproblem changed the variable in each slot."""

    samples: Array  # -1 where the coefficient did not change
    delta_coef: Array


class SolverOperations(Protocol):
    def compute_kkt_stats(self, state: SolverState, indices: WorkingSetIndices) -> KktStats:
        """Evaluate the KKT conditions of all variables."""

    def select_working_set(
        self, state: SolverState, indices: WorkingSetIndices, selection: SelectionParameters
    ) -> EnteringVariables:
        """Put violators into the slots of `indices` with the lowest priorities."""

    def solve_subproblem(
        self,
        state: SolverState,
        indices: WorkingSetIndices,
        block: Array,
        criteria: SubproblemCriteria,
    ) -> CoefficientUpdate:
        """Run SMO on the working set, whose kernel values are `block[:, :slots, :slots]`.

        It updates `state`, except for `Kb`, and the priorities in `indices`. If `block` holds only
        one matrix, all problems share it.
        """

    def update_gradient(
        self, state: SolverState, matrix: KernelMatrix, update: CoefficientUpdate
    ) -> None:
        """Add the effect of `update` to `state.Kb`."""
