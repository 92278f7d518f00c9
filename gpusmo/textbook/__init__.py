"""The SMO algorithms of the tutorials, in NumPy, for one C-SVC problem at a time.

`simplified` and `platt` select the pairs; `dual` has the pair step that both use.
"""

from functools import partial

import numpy as np

from gpusmo.gram.evaluator import BatchSamples
from gpusmo.qp.problem import Problems, Solution, Status
from gpusmo.solver import Workspace
from gpusmo.solver.stopping import StoppingRule
from gpusmo.textbook import platt, simplified
from gpusmo.textbook.dual import DualProblem
from gpusmo.textbook.rows import KernelRowCache
from gpusmo.textbook.stopping import report_progress, run_until_stopped

_ALGORITHMS = {"platt": platt.optimise_dual, "simplified": simplified.optimise_dual}
_TOL_FRACTION = 0.99  # the algorithms' target, with a margin for rounding in the error cache


def solve_problems(
    algorithm: str, problems: Problems, batch: BatchSamples, workspace: Workspace, seed: int
) -> Solution:
    """Solve C-SVC `problems` on the CPU by the `algorithm` "platt" or "simplified"."""
    optimise_dual = _ALGORITHMS[algorithm]
    backend = batch.evaluator.backend
    cache = KernelRowCache(batch, workspace.memory_bytes)
    solution = Solution.allocate(backend, problems).map_arrays(np.zeros_like)
    rule = StoppingRule(problems, batch, workspace.limits)
    for index, (samples, tol) in enumerate(zip(problems.samples, problems.tol, strict=True)):
        C = problems.upper[index] - problems.lower[index]
        is_training = C > 0
        y = -problems.linear[index, is_training]
        get_row = cache.make_row_getter(samples[is_training])
        dual = DualProblem(get_row, y, C[is_training], _TOL_FRACTION * tol)
        # Each problem starts from `seed`, so that results do not depend on batching or threads.
        attempts = optimise_dual(dual, np.random.default_rng(seed))
        is_inseparable = partial(rule.is_inseparable, index)
        status = run_until_stopped(attempts, dual, backend, workspace, is_inseparable, index)

        # K b is recomputed, so that the reported KKT gap does not depend on the error cache.
        coef = y * dual.alpha
        is_sample = samples >= 0
        batch_Kb = cache.compute_product(coef, samples[is_training])
        solution.coef[index, is_training] = coef
        solution.Kb[index, is_sample] = batch_Kb[samples[is_sample]]
        Kb = solution.Kb[index, is_training]
        dual.errors = Kb + dual.threshold - y
        kkt_gap = dual.compute_kkt_gap()
        solution.kkt_gap[index] = kkt_gap
        solution.objective[index] = coef @ (Kb / 2 - y)
        solution.iteration_count[index] = dual.iteration_count
        solution.status[index] = Status.SOLVED if kkt_gap <= tol else status
        report_progress(workspace, index, dual.iteration_count, kkt_gap, is_finished=True)
    return solution


__all__ = ["solve_problems"]
