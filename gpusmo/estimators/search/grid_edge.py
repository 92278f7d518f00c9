"""The warning that a search's best candidate is at one end of a parameter's values."""

from typing import Any

import numpy as np

from gpusmo.estimators.diagnostics import warn_user

# The parameters whose grids can be extended, towards 0 and towards these limits.
_UPPER_LIMITS = {"C": np.inf, "epsilon": np.inf, "gamma": np.inf, "nu": 1.0}
_MIN_VALUE_COUNT = 3  # with fewer values, every value is at an end


class GridEdgeWarning(UserWarning):
    """The best score is reached only at the smallest or the largest value of a parameter."""


def warn_if_on_grid_edge(params: list[dict[str, Any]], scores: np.ndarray, best_index: int) -> None:
    """Warn if the best of `scores` is reached only at one end of C, epsilon, gamma or nu.

    `params` has a dict for each score. Only those that share their other values with
    `params[best_index]` are compared.
    """
    best = params[best_index]
    fixed_params = {k: v for k, v in best.items() if k not in _UPPER_LIMITS}
    comparable_indices = [
        index
        for index, candidate in enumerate(params)
        if candidate.keys() == best.keys()
        and all(candidate[name] is value for name, value in fixed_params.items())
    ]
    # If an interior candidate ties with the best, there is no reason to extend the grid.
    tied_indices = [index for index in comparable_indices if scores[index] == scores[best_index]]
    edges = []
    for name in (name for name in best if name in _UPPER_LIMITS):
        values = {params[index][name] for index in comparable_indices}
        numeric_values = [value for value in values if not isinstance(value, str)]
        if len(numeric_values) < _MIN_VALUE_COUNT:
            continue
        best_values = {params[index][name] for index in tied_indices}
        for end, value in ("smallest", min(numeric_values)), ("largest", max(numeric_values)):
            if best_values == {value} and 0 < value < _UPPER_LIMITS[name]:
                edges.append(f"{name}={value:g} is the {end} value tried")
    if edges:
        warn_user(
            f"The best point lies on the edge of the grid: {'; '.join(edges)}. "
            "Extend the grid in that direction.",
            GridEdgeWarning,
        )
