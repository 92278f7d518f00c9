"""Refinement of one-class solutions: a KKT gap relative to the offset, and tie-breaking.

The score of sample i is f_i = sum_j b_j K_ij (Schölkopf et al. 2001), and the score of every free
support vector equals the offset. A solution that only satisfies `tol` has two defects:

1. The offset can be far below `tol`: about nu, for a narrow RBF kernel. Rounding it down would then
   make an inlier of every point in space. So the gap is reduced to a small fraction of the offset.
2. An isolated sample raises its own score to the offset, so gross outliers tie with ordinary
   samples on the boundary. The tie is broken by density, which is a sample's weighted mean kernel
   value with the others. The samples of lowest density, as many as nu allows, get a linear term of
   3/4 tol, and the solver is resumed to a gap of 1/4 tol. Their scores are then clearly below the
   others, and the gap of the original problem is still within tol.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from gpusmo.gram.evaluator import BatchSamples
from gpusmo.kernels.statistics import compute_min_max
from gpusmo.qp.formulations import compute_one_class_offsets
from gpusmo.qp.problem import Problems, Solution, Status
from gpusmo.solver import Workspace
from gpusmo.solver.refinement import Refiner

# The gap is reduced to this fraction of the offset, and of the range of possible scores.
_GAP_FRACTION = 0.01
# The lowest `tol`, as a fraction of the largest possible score. Float64 sums resolve it easily.
_MIN_GAP_FRACTION = 1e-10
_TIE_GAP_FRACTION = 0.24  # of `tol`, when breaking ties; the linear term is three times that
# Ties are broken if they hold this fraction of nu * n. On 30,000 rows of 20 features at nu = 0.1
# they hold 4%, and a second solve would change little.
_MIN_TIED_FRACTION = 0.1
# They are also broken for a tight group of outliers. Most of its coefficients are at the bound, so
# its weighted sum of kernel values is below this multiple of the offset.
_MAX_ISOLATED_DENSITY_RATIO = 2
_COEF_SUM_RELATIVE_ERROR = 1e-11
# The limit on tied samples with a zero coefficient, such as duplicates, whose density is computed.
_MAX_ZERO_COEF_TIE_COUNT = 1024


def refine_boundary(
    problems: Problems, solution: Solution, batch: BatchSamples, workspace: Workspace
) -> tuple[Problems, Solution]:
    """Refine the solution of a single one-class problem, within an iteration limit.

    The returned problem has the linear term and `tol` that determine the offset. The returned KKT
    gap and objective are those of the original problem.
    """
    if solution.status.item() != Status.SOLVED:
        return problems, solution
    refiner = Refiner(batch, workspace, solution)
    problems, solution = _reduce_gap(problems, solution, refiner)
    return _break_ties(problems, solution, refiner)


def _reduce_gap(
    problems: Problems, solution: Solution, refiner: Refiner
) -> tuple[Problems, Solution]:
    """Reduce the KKT gap to a fraction of the offset, if the kernel has no negative value.

    Under such a kernel, a point far from all samples has the score 0.
    """
    evaluator = refiner.batch.evaluator
    if evaluator.kernel.is_precomputed:
        min_value, max_value = np.sort(compute_min_max(evaluator.backend, evaluator.data))[[0, -1]]
        is_nonnegative = min_value >= 0 and max_value > 0
    else:
        max_value = 1
        is_nonnegative = evaluator.kernel.is_nonnegative
    if not is_nonnegative:
        return problems, solution

    coef_sum = problems.initial_coef.sum()
    tolerance_rule = partial(_compute_next_tol, coef_sum, max_value)
    previous, last = refiner.reduce_tolerance(problems, solution, tolerance_rule)
    if last.solution.status.item() == Status.SOLVED:
        return last
    # The previous gap is within `tol`, so it counts as solved unless it is close to the offset.
    problems, solution = previous
    mean_score = _compute_mean_score(solution, coef_sum)
    if solution.kkt_gap.item() > mean_score / 4:
        return problems, last.solution
    return replace(problems, tol=np.minimum(problems.tol, mean_score / 2)), solution


def _compute_mean_score(solution: Solution, coef_sum: float) -> float:
    """Return the mean score, weighted by the coefficients. It is a lower bound on the offset."""
    return 2 * solution.objective.item() / coef_sum


def _compute_next_tol(
    coef_sum: float, max_kernel_value: float, problems: Problems, solution: Solution
) -> np.ndarray:
    """Return half the required `tol`, or infinity if the problem's `tol` is low enough."""
    # With a very wide kernel all scores are near the maximum, and their range sets the scale.
    min_score = solution.Kb.min(where=problems.upper > 0, initial=np.inf)
    score_range = coef_sum * max_kernel_value - min_score
    required_tol = max(
        _GAP_FRACTION * min(_compute_mean_score(solution, coef_sum), score_range),
        _MIN_GAP_FRACTION * coef_sum * max_kernel_value,
    )
    return np.where(problems.tol <= required_tol, np.inf, required_tol / 2)


def _break_ties(
    problems: Problems, solution: Solution, refiner: Refiner
) -> tuple[Problems, Solution]:
    """Make outliers of the least dense samples on the boundary, as far as nu allows."""
    weight = problems.upper[0]
    offset = compute_one_class_offsets(problems, solution).item()
    is_outlier = (solution.Kb[0] < offset) & (weight > 0)
    max_outlier_weight = solution.coef[0].sum() * (1 + _COEF_SUM_RELATIVE_ERROR)
    available_weight = max_outlier_weight - weight[is_outlier].sum()
    tied_indices = _rank_tied_samples(problems, solution, refiner, is_outlier, available_weight)

    tie_gap = _TIE_GAP_FRACTION * problems.tol.item()
    withheld_weight = 0.0
    while True:
        is_selected = np.cumsum(weight[tied_indices]) <= available_weight - withheld_weight
        if not is_selected.any():
            return problems, solution
        linear = np.zeros_like(problems.linear)
        linear[0, is_outlier] = linear[0, tied_indices[is_selected]] = 3 * tie_gap
        perturbed, resumed = refiner.resume_solver(
            replace(problems, linear=linear, tol=np.array([tie_gap])), solution
        )
        if resumed.status.item() != Status.SOLVED:
            return problems, solution
        # Samples at their upper bound may now be outliers too, although they were not selected.
        is_below = resumed.Kb[0] < compute_one_class_offsets(perturbed, resumed).item() + tie_gap
        is_below &= (linear[0] > 0) | (resumed.coef[0] == weight)
        excess_weight = weight[is_below].sum() - max_outlier_weight
        if excess_weight <= 0:
            return perturbed, replace(
                resumed,
                kkt_gap=np.maximum(resumed.kkt_gap, 0) + 3 * tie_gap,
                objective=(resumed.coef * resumed.Kb).sum(axis=1) / 2,
            )
        withheld_weight = max(2 * withheld_weight, withheld_weight + excess_weight)


def _rank_tied_samples(
    problems: Problems,
    solution: Solution,
    refiner: Refiner,
    is_outlier: np.ndarray,
    available_weight: float,
) -> np.ndarray:
    """Return the samples on the boundary by ascending density, or none if ties do not matter.

    `available_weight` is the weight that nu still allows to be outliers.
    """
    weight = problems.upper[0]
    coef = solution.coef[0]
    score = solution.Kb[0]
    tol = problems.tol.item()
    evaluator = refiner.batch.evaluator
    boundary_score = score[coef > 0].max()
    is_tied = ~is_outlier & (score <= boundary_score + tol)
    tied_indices = np.flatnonzero(is_tied & (weight > 0) & (weight <= available_weight))
    has_many_ties = available_weight >= _MIN_TIED_FRACTION * coef.sum()
    may_hide_group = boundary_score <= available_weight * evaluator.largest_value
    # An offset near zero, as for a linear kernel around the origin, defines no real boundary.
    has_no_boundary = tol >= 2 * _GAP_FRACTION * abs(boundary_score)
    if has_no_boundary or not len(tied_indices) or not (has_many_ties or may_hide_group):
        return tied_indices[:0]

    tied_indices = tied_indices[np.argsort(-coef[tied_indices], kind="stable")]
    tied_indices = tied_indices[: np.count_nonzero(coef[tied_indices]) + _MAX_ZERO_COEF_TIE_COUNT]
    scratch_bytes = refiner.workspace.memory_bytes // 8
    density = evaluator.compute_densities(refiner.batch, weight[:-1], tied_indices, scratch_bytes)
    if not has_many_ties and density.min() > _MAX_ISOLATED_DENSITY_RATIO * boundary_score:
        return tied_indices[:0]
    mean_density = density / (weight.sum() - weight[tied_indices])
    return tied_indices[np.argsort(mean_density, kind="stable")]
