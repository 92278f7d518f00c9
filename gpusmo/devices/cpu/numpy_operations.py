"""The reference operations, with a limit on the time that their pair steps take."""

import numpy as np

from gpusmo.backend import Array
from gpusmo.devices.cpu.loop_selection import estimate_numpy_seconds, loop_selector
from gpusmo.solver.array_operations import ArrayOperations
from gpusmo.solver.operations import SubproblemCriteria

_OPERATIONS_PER_STEP = 70
# A subproblem takes about one step for this many variables, or more.
_VARIABLES_PER_STEP = 4


class StepLimitError(Exception):
    """The subproblem needs more time than `loop_selector` gives to NumPy. Nothing has changed."""


class NumPyOperations(ArrayOperations):
    """`solve_subproblem` may raise `StepLimitError`, since its cost is not known in advance."""

    def _run_smo(
        self,
        block: Array,
        gradient: Array,
        coef: Array,
        lower: Array,
        upper: Array,
        group_masks: list[Array],
        criteria: SubproblemCriteria,
    ) -> tuple[Array, Array]:
        step_seconds = estimate_numpy_seconds(_OPERATIONS_PER_STEP, coef.size)
        step_limit = int(loop_selector.remaining_seconds / step_seconds)
        if step_limit <= coef.shape[1] // _VARIABLES_PER_STEP:
            raise StepLimitError
        limited = criteria._replace(max_iterations=np.minimum(criteria.max_iterations, step_limit))
        coef, step_counts = super()._run_smo(
            block, gradient, coef, lower, upper, group_masks, limited
        )
        if step_counts.max() == step_limit:
            raise StepLimitError
        loop_selector.remaining_seconds -= step_seconds * int(step_counts.max())
        return coef, step_counts
