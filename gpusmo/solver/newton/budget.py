"""The limits on one Newton phase.

Its seconds are estimates from `gpusmo.backend.cost_model`, not measurements, so a fit is
deterministic. Only `max_time` reads the clock.
"""

import time
from dataclasses import dataclass

from gpusmo.backend import Backend
from gpusmo.qp.problem import Status


@dataclass
class PhaseBudget:
    """The limits and counters of one phase. A Newton step is one iteration towards `max_iter`."""

    backend: Backend
    remaining_seconds: float
    expected_seconds: float  # of the phase, or of the preceding SMO iterations if that is more
    max_iterations: float
    deadline: float
    iteration_count: int = 0

    def check_limits(self) -> Status | None:
        """Return the problem's status if the phase must end. With RUNNING, SMO resumes."""
        self.backend.raise_if_cancelled()
        if time.monotonic() > self.deadline:
            return Status.MAX_TIME
        if self.iteration_count >= self.max_iterations:
            return Status.MAX_ITER
        return Status.RUNNING if self.remaining_seconds < 0 else None
