"""The resources and callbacks of one batch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpusmo.gram.arena import Arena
from gpusmo.solver.stopping import Limits

# Called with the indices of some problems in the batch, their iteration counts and their KKT gaps.
TraceCallback = Callable[[np.ndarray, np.ndarray, np.ndarray], None]


class Workspace(NamedTuple):
    memory_bytes: int
    limits: Limits
    arena: Arena
    # Called in each outer iteration with its count of finished problems and its largest KKT gap.
    report_progress: Callable[[int, float], None] = lambda finished_count, kkt_gap: None
    trace: TraceCallback | None = None  # for `record_gaps`
    # An active set takes pair steps only, and returns its last iterate. The outer call of `solve`
    # runs the Newton phases and tracks the incumbent.
    is_active_set: bool = False
