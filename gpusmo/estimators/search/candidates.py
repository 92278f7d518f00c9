"""The candidates of a grid search: validating the grids, expanding them, and grouping them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gpusmo.estimators.base import Estimator
from gpusmo.estimators.parameters import (
    ParameterError,
    check_parameter,
    get_kernel_class,
    takes_kernel_matrix,
)

# A list of values for each parameter name. None stands for the default values of gamma.
ParameterGrid = dict[str, Any]

PREPROCESSOR = "preprocessor"
_KERNEL_PARAMETERS = "gamma", "degree", "coef0"
_SEARCH_WIDE_PARAMETERS = "probability", "max_time", "cache_size", "verbose", "device", "n_jobs"


class RelativeGamma(NamedTuple):
    """A multiple of gamma="scale", whose value is known only after preprocessing."""

    factor: float


_DEFAULT_GAMMAS = [RelativeGamma(factor) for factor in (1 / 9, 1 / 3, 1, 3, 9)]


class Candidate(NamedTuple):
    """One combination of parameter values.

    A value may be any object, so candidates are compared by `value_indices`.
    """

    result_index: int  # the row in `cv_results_`
    params: dict[str, Any]
    grid_index: int
    value_indices: dict[str, int]  # the index of each value in the grid's list

    @property
    def estimator_params(self) -> dict[str, Any]:
        return split_params(self.params)[1]

    @property
    def preprocessor_params(self) -> dict[str, Any]:
        return split_params(self.params)[0]

    def make_key(self, *ignored_names: str) -> Hashable:
        """Return a key that is equal for candidates that differ only in `ignored_names`."""
        items = (item for item in self.value_indices.items() if item[0] not in ignored_names)
        return self.grid_index, *items

    def make_preprocessor_key(self) -> Hashable:
        """Return a key that is equal for candidates whose preprocessors get the same objects."""
        return tuple((name, id(value)) for name, value in self.preprocessor_params.items())


def group_by_key[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return a list of `items` for each value of `key`, preserving their order."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def split_params(params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `params` of the preprocessor, and those of the estimator."""
    preprocessor_params = {k: v for k, v in params.items() if _is_preprocessor_parameter(k)}
    estimator_params = {k: v for k, v in params.items() if k not in preprocessor_params}
    return preprocessor_params, estimator_params


def validate_grids(params: Any, estimator: Estimator) -> list[ParameterGrid]:
    """Return a search's `params` as a list of grids, or raise `ParameterError`."""
    grids = [params or {}] if params is None or isinstance(params, Mapping) else params
    if not (isinstance(grids, Sequence) and grids and all(isinstance(g, Mapping) for g in grids)):
        raise ParameterError(f"params must be a dict of lists, or a list of them; got {params!r}.")
    return [
        {name: _validate_values(name, values, estimator) for name, values in grid.items()}
        for grid in grids
    ]


def expand_grids(grids: list[ParameterGrid], estimator: Estimator) -> list[Candidate]:
    """Return the validated candidates of `grids` in the order of `GridSearchCV`, which breaks ties.

    Parameters that a candidate's kernel does not use are removed, and so are the duplicates that
    this creates.
    """
    candidates: list[Candidate] = []
    keys = set()
    for grid_index, grid in enumerate(grids):
        names = sorted(grid, key=lambda name: (not _is_preprocessor_parameter(name), name))
        value_lists = [_DEFAULT_GAMMAS if grid[name] is None else grid[name] for name in names]
        for combination in product(*map(enumerate, value_lists)):
            indices = {name: index for name, (index, _) in zip(names, combination, strict=True)}
            params = {name: value for name, (_, value) in zip(names, combination, strict=True)}
            used_names = get_kernel_class(params.get("kernel", estimator.kernel)).parameters
            for name in set(names).intersection(_KERNEL_PARAMETERS).difference(used_names):
                del indices[name], params[name]
            candidate = Candidate(len(candidates), params, grid_index, indices)
            if (key := candidate.make_key()) not in keys:
                keys.add(key)
                candidates.append(candidate)
    for candidate in candidates:
        for name, value in candidate.estimator_params.items():
            if not isinstance(value, RelativeGamma):
                check_parameter(type(estimator).__name__, name, value)
    return candidates


def _is_preprocessor_parameter(name: str) -> bool:
    return name.partition("__")[0] == PREPROCESSOR


def _validate_values(name: str, values: Any, estimator: Estimator) -> list[Any]:
    """Return the `values` that a grid has for the parameter `name`, as a list."""
    if name in _SEARCH_WIDE_PARAMETERS:
        raise ParameterError(
            f"{name} applies to all candidates. Move it from params to the search."
        )
    allowed_names = [
        name for name in estimator.get_params(deep=False) if name not in _SEARCH_WIDE_PARAMETERS
    ]
    if name not in allowed_names and not _is_preprocessor_parameter(str(name)):
        raise ParameterError(
            f"params names {name!r}, but may name only {', '.join(allowed_names)}, {PREPROCESSOR} "
            f"and {PREPROCESSOR}__NAME."
        )
    is_sequence = isinstance(values, Sequence) and not isinstance(values, str)
    is_array = isinstance(values, np.ndarray) and values.ndim > 0
    if not (is_sequence or is_array) or len(values) == 0:
        raise ParameterError(f"params[{name!r}] must list the values to try; got {values!r}.")
    if name == "kernel" and takes_kernel_matrix(estimator.kernel):
        raise ParameterError("With kernel='precomputed', params cannot try other kernels.")
    if name == "kernel" and any(map(takes_kernel_matrix, values)):
        raise ParameterError("Move kernel='precomputed' from params to the search itself.")
    return values.tolist() if is_array else list(values)
