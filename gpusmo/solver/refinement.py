"""Resuming the solver from a solution, to reach a lower tolerance or to solve a perturbed problem.

`tol` bounds the KKT gap in absolute terms. Nu-SVC and the one-class SVM need a gap that is small
relative to a quantity that is known only at the solution: the margin, or the offset. They supply a
`ToleranceRule`, and `Refiner.reduce_tolerance` resumes the solver until that rule is satisfied.

All problems and solutions in this module are in host memory.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpusmo.gram.evaluator import BatchSamples
from gpusmo.qp.problem import Problems, Solution, Status
from gpusmo.solver.solve import solve
from gpusmo.solver.workspace import Workspace

# A problem's total iteration count is limited to the factor times the batch's largest count before
# refinement, plus the constant. A margin of zero could otherwise be refined indefinitely.
_ITERATION_LIMIT_FACTOR = 4
_ITERATION_LIMIT_CONSTANT = 200_000

# Returns the next `tol` of each problem, or infinity if its solution is accurate enough.
type ToleranceRule = Callable[[Problems, Solution], np.ndarray]


class RefinementStage(NamedTuple):
    """A solution, and the problems with the `tol` for which it was computed."""

    problems: Problems
    solution: Solution


class Refiner:
    """Resumes the solver on one batch. All its runs share one iteration limit."""

    def __init__(self, batch: BatchSamples, workspace: Workspace, solution: Solution) -> None:
        max_iter = (
            _ITERATION_LIMIT_FACTOR * int(solution.iteration_count.max())
            + _ITERATION_LIMIT_CONSTANT
        )
        if workspace.limits.max_iter >= 0:
            max_iter = min(max_iter, workspace.limits.max_iter)
        self.batch = batch
        self.workspace = workspace._replace(
            limits=replace(workspace.limits, max_iter=max_iter),
            # The first run has already reported these problems as finished.
            report_progress=lambda finished_count, kkt_gap: workspace.report_progress(0, kkt_gap),
            trace=None,
        )

    def resume_solver(self, problems: Problems, solution: Solution) -> RefinementStage:
        """Solve `problems`, starting from the coefficients and iteration counts of `solution`."""
        problems = replace(problems, initial_coef=solution.coef)
        resumed = solve(problems, self.batch, self.workspace, solution.iteration_count)
        return RefinementStage(problems, resumed.map_arrays(self.batch.evaluator.backend.to_host))

    def reduce_tolerance(
        self, problems: Problems, solution: Solution, compute_next_tol: ToleranceRule
    ) -> tuple[RefinementStage, RefinementStage]:
        """Resume the solver until each problem satisfies `compute_next_tol` or fails to converge.

        Return the last two stages, so that the caller can discard a run that did not converge. If
        no run was needed, both are the input.
        """
        previous = RefinementStage(problems, solution)
        while True:
            next_tol = compute_next_tol(problems, solution)
            is_refined = np.isfinite(next_tol) & (solution.status == Status.SOLVED)
            if not is_refined.any():
                return previous, RefinementStage(problems, solution)
            previous = RefinementStage(problems, solution)
            # The other problems get a `tol` that they already satisfy, and keep their status.
            tol = np.where(is_refined, next_tol, np.maximum(problems.tol, 2 * solution.kkt_gap))
            problems, solution = self.resume_solver(replace(problems, tol=tol), solution)
            solution.status[~is_refined] = previous.solution.status[~is_refined]
