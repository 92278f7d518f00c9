"""Refinement of nu-SVC solutions whose margin is not clearly larger than their KKT gap.

The decision function of nu-SVC is divided by the margin rho (Chang and Lin 2001, "Training
nu-support vector classifiers"), so its error is proportional to gap / rho, and not to the gap.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from gpusmo.gram.evaluator import BatchSamples
from gpusmo.qp.formulations import compute_margins
from gpusmo.qp.problem import Problems, Solution, Status
from gpusmo.solver import Workspace
from gpusmo.solver.refinement import Refiner

_MIN_MARGIN_TO_GAP_RATIO = 10  # a smaller margin is refined
_GAP_REDUCTION_FACTOR = 100  # in each run of the solver
# A margin or gap counts as zero below this fraction of the largest possible gradient.
_ZERO_THRESHOLD_FRACTION = 1e-11


def refine_margins(
    problems: Problems, solution: Solution, batch: BatchSamples, workspace: Workspace
) -> tuple[Problems, Solution]:
    """Reduce the KKT gap of each problem with a thin margin, within an iteration limit.

    Where that does not resolve the margin, the status becomes `THIN_MARGIN` or `ZERO_MARGIN`.
    """
    coef_l1_norm = np.abs(problems.initial_coef).sum(axis=1)
    zero_threshold = _ZERO_THRESHOLD_FRACTION * coef_l1_norm * batch.evaluator.largest_value
    is_eligible = (solution.status == Status.SOLVED) & problems.initial_coef.any(axis=1)
    status = solution.status.copy()

    refiner = Refiner(batch, workspace, solution)
    tolerance_rule = partial(_compute_next_tol, is_eligible, zero_threshold)
    _, (problems, solution) = refiner.reduce_tolerance(problems, solution, tolerance_rule)

    margin = np.abs(compute_margins(problems, solution))
    kkt_gap = solution.kkt_gap
    status[is_eligible & (margin <= kkt_gap)] = Status.THIN_MARGIN
    status[is_eligible & (np.maximum(margin, kkt_gap) <= zero_threshold)] = Status.ZERO_MARGIN
    return problems, replace(solution, status=status)


def _compute_next_tol(
    is_eligible: np.ndarray, zero_threshold: np.ndarray, problems: Problems, solution: Solution
) -> np.ndarray:
    """Return a lower `tol` for each eligible problem with a thin margin, and else infinity."""
    margin = np.abs(compute_margins(problems, solution))
    kkt_gap = solution.kkt_gap
    is_thin = (margin < _MIN_MARGIN_TO_GAP_RATIO * kkt_gap) & (kkt_gap > zero_threshold)
    next_tol = np.maximum(kkt_gap / _GAP_REDUCTION_FACTOR, zero_threshold / 2)
    return np.where(is_eligible & is_thin, next_tol, np.inf)
