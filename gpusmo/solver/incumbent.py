"""The best iterate so far, or *incumbent*, of each problem that may have to stop early.

The dual objective decreases with every iteration, but on an ill-conditioned problem the model's
accuracy oscillates meanwhile. So iterates are compared by the primal objective at the best
intercept.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpusmo.qp.problem import Problems


class Iterate(NamedTuple):
    """A feasible point of one problem, on the host."""

    coef: np.ndarray  # by variable
    Kb: np.ndarray  # K b, by sample
    kkt_gap: float  # includes the rounding error bound, except at the start of a Newton phase


class IncumbentTracker:
    def __init__(self, get_problems: Callable[[], Problems]) -> None:
        """`get_problems` returns the problems on the host, which most fits never need."""
        self._get_problems = get_problems
        self._incumbents: dict[int, tuple[float, Iterate]] = {}  # with their primal objectives

    def update_incumbent(self, problem_index: int, iterate: Iterate) -> Iterate:
        """Return the better of `iterate` and the incumbent, and store it. `iterate` wins a tie."""
        problems = self._get_problems()
        objective = problems.compute_primal_objective(problem_index, iterate.coef, iterate.Kb)
        incumbent = self._incumbents.get(problem_index)
        if incumbent is not None and objective > incumbent[0]:
            return incumbent[1]
        self._incumbents[problem_index] = objective, iterate
        return iterate

    def reset_problems(self, *problem_indices: int) -> None:
        """Discard the incumbents of problems whose values of K b have proved unreliable."""
        for problem_index in problem_indices:
            self._incumbents.pop(problem_index, None)
