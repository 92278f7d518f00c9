"""The interface between a device and all other packages. `gpusmo.devices` implements it."""

from gpusmo.backend.arithmetic import ceil_div
from gpusmo.backend.base import (
    Array,
    Backend,
    DifferenceTerm,
    EnteringVariables,
    Entries,
    Spans,
    TileTarget,
)
from gpusmo.backend.strategy import SolverStrategy
from gpusmo.backend.tuning import Tuning

__all__ = [
    "Array",
    "Backend",
    "DifferenceTerm",
    "EnteringVariables",
    "Entries",
    "SolverStrategy",
    "Spans",
    "TileTarget",
    "Tuning",
    "ceil_div",
]
