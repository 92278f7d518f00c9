"""Overrides of the solver's automatic choices, so that tests reach every path on small data."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class SolverStrategy:
    """How a fit is solved. Every strategy reaches the same `tol`; only time and memory differ.

    With "auto", the solver decides from the cost estimates and its progress so far.
    """

    # How the kernel matrix is held, from start to end. A row cache replaces a full matrix that
    # exceeds the memory budget, and a fused matrix that the kernel or the data does not support.
    # Precomputed and sharded kernels each have only one representation.
    matrix: Literal["auto", "full", "row_cache", "fused"] = "auto"
    # "always": a row cache stores each row at its first use, however cheap it is to recompute.
    cache_rows: Literal["auto", "always"] = "auto"
    # "selected": never use all variables, or the full matrix, in place of a selected working set.
    working_set: Literal["auto", "selected"] = "auto"
    # "any_size" applies the automatic rules without their minimum problem size and row cost.
    active_sets: Literal["auto", "any_size", "always", "never"] = "auto"
    # "always": start a Newton phase at the first opportunity, whatever its estimated cost.
    newton: Literal["auto", "always", "never"] = "auto"
    # "float32": try float32 kernel values first even in a job so small that float64 is cheaper.
    precision: Literal["auto", "float32"] = "auto"
