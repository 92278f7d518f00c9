"""Validation of the estimators' parameters."""

import sys
from collections.abc import Callable, Collection
from math import inf, isfinite
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from gpusmo.kernels.formula import KERNELS, Kernel, Precomputed

# The built-in types come first, since `isinstance` is slow for an abstract class.
_REAL_TYPES = float, int, Real
_INTEGER_TYPES = int, Integral


class ParameterError(ValueError, TypeError):
    """An invalid parameter. It has both base classes because scikit-learn's error does."""


class _Rule(NamedTuple):
    accepts: Callable[[Any], bool]
    description: str  # of the accepted values, for the error message


def _make_real_rule(condition: Callable[[Any], bool], description: str) -> _Rule:
    return _Rule(lambda value: isinstance(value, _REAL_TYPES) and condition(value), description)


def _make_integer_rule(condition: Callable[[Any], bool], description: str) -> _Rule:
    return _Rule(lambda value: isinstance(value, _INTEGER_TYPES) and condition(value), description)


def _make_choice_rule(choices: Collection[str]) -> _Rule:
    description = ", ".join(map(repr, choices))
    return _Rule(lambda value: isinstance(value, str) and value in choices, description)


_NONE = _Rule(lambda value: value is None, "None")
_BOOLEAN = _Rule(lambda value: isinstance(value, bool | np.bool_), "True or False")
_POSITIVE = _make_real_rule(lambda value: value > 0, "a number above 0")
_NON_NEGATIVE = _make_real_rule(lambda value: 0 <= value < inf, "a number of at least 0")
_NON_NEGATIVE_INTEGER = _make_integer_rule(lambda value: value >= 0, "an integer of at least 0")

# A value is valid if any one of its parameter's rules accepts it.
PARAMETER_RULES: dict[str, list[_Rule]] = {
    "C": [_POSITIVE],
    "nu": [_make_real_rule(lambda value: 0 < value <= 1, "a number above 0 and at most 1")],
    "epsilon": [_NON_NEGATIVE],
    "kernel": [_make_choice_rule(KERNELS), _Rule(callable, "a callable")],
    "degree": [_NON_NEGATIVE_INTEGER],
    "gamma": [_make_choice_rule(["scale", "auto"]), _NON_NEGATIVE],
    "coef0": [_make_real_rule(isfinite, "a finite number")],
    "tol": [_make_real_rule(lambda value: 0 < value < inf, "a number above 0")],
    "solver": [_make_choice_rule(["batched", "platt", "simplified"])],
    "shrinking": [_BOOLEAN],
    # "deprecated" is scikit-learn's default, and means False.
    "probability": [_BOOLEAN, _make_choice_rule(["deprecated"])],
    "break_ties": [_BOOLEAN],
    "decision_function_shape": [_make_choice_rule(["ovr", "ovo"])],
    "class_weight": [
        _make_choice_rule(["balanced"]),
        _Rule(lambda value: isinstance(value, dict), "a dict"),
        _NONE,
    ],
    "random_state": [
        _make_integer_rule(lambda value: 0 <= value < 2**32, "an integer from 0 to 2**32 - 1"),
        _Rule(lambda value: isinstance(value, np.random.RandomState), "a RandomState"),
        _NONE,
    ],
    "cache_size": [_POSITIVE, _NONE],
    "max_iter": [_make_integer_rule(lambda value: value >= -1, "an integer, with -1 for no limit")],
    "max_time": [_POSITIVE, _NONE],
    "n_jobs": [_make_integer_rule(lambda value: value != 0, "an integer other than 0"), _NONE],
    "verbose": [_BOOLEAN, _NON_NEGATIVE_INTEGER],
}


def check_parameter(class_name: str, name: str, value: Any) -> None:
    """Raise `ParameterError` if `value` is invalid for the parameter `name` of `class_name`."""
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ParameterError(
            f"The {name!r} parameter of {class_name} is beyond the range of float64."
        )
    rules = PARAMETER_RULES[name]
    for rule in rules:
        if rule.accepts(value):
            return
    allowed = " or ".join(rule.description for rule in rules)
    raise ParameterError(
        f"The {name!r} parameter of {class_name} must be {allowed}; got {value!r}."
    )


def check_parameters(estimator: BaseEstimator) -> None:
    """Validate each parameter of `estimator` that has an entry in `PARAMETER_RULES`."""
    for name in PARAMETER_RULES:
        if hasattr(estimator, name):
            check_parameter(type(estimator).__name__, name, getattr(estimator, name))


def get_kernel_class(kernel: Any) -> type[Kernel]:
    """Return the class that the parameter `kernel` selects, or the base class if it is invalid.

    scikit-learn requests an estimator's tags before `fit` can reject an invalid value.
    """
    if callable(kernel):
        return Precomputed
    return KERNELS.get(kernel, Kernel) if isinstance(kernel, str) else Kernel


def takes_kernel_matrix(kernel: Any) -> bool:
    """Return whether, with this `kernel` parameter, X holds kernel values in place of features."""
    return not callable(kernel) and get_kernel_class(kernel).is_precomputed
