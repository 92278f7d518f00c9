"""Batched SMO: one driver, written against the array API, for every device."""

from gpusmo.solver.solve import solve
from gpusmo.solver.stopping import Limits
from gpusmo.solver.workspace import Workspace

__all__ = ["Limits", "Workspace", "solve"]
