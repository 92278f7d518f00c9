"""The fields of a model file: Python values as JSON, and validated access when reading."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, datetime
from math import isfinite
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpusmo.io.model_file.container import Arrays, ModelFormatError, make_corruption_error

# The errors that an invalid field may cause.
INVALID_FIELD_ERRORS = (ValueError, TypeError, OverflowError, RecursionError)
_MT19937_WORD_COUNT = 624


def to_json(value: Any) -> Any:
    """Return `value` for `json.dumps`. A type that JSON lacks becomes {type name: value}."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real | np.floating):
        return float(value) if isfinite(value) else {"float": str(float(value))}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, date):
        return {"datetime" if isinstance(value, datetime) else "date": value.isoformat()}
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {"dict": [to_json(pair) for pair in value.items()]}
    if isinstance(value, np.random.RandomState):
        state: Any = value.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            words = state["state"]["key"].tolist()
            position = state["state"]["pos"]
            return {"mt19937": [words, position, state["has_gauss"], state["gauss"]]}
    raise ValueError(f"Cannot save the value {value!r}. Use a number or text instead.")


def from_json(value: Any) -> Any:
    """Invert `to_json`. Lists become tuples."""
    match value:
        case list():
            return tuple(map(from_json, value))
        case {"float": str(text)}:
            return float(text)
        case {"bytes": str(text)}:
            return bytes.fromhex(text)
        case {"date": str(text)}:
            return date.fromisoformat(text)
        case {"datetime": str(text)}:
            return datetime.fromisoformat(text)
        case {"dict": list(pairs)}:
            return dict(map(from_json, pairs))
        # NumPy does not check the position, and would read outside the state.
        case {"mt19937": [list(words), int(position), int(has_gauss), float(gauss)]} if (
            len(words) == _MT19937_WORD_COUNT and 0 <= position <= _MT19937_WORD_COUNT
        ):
            generator = np.random.RandomState()
            generator.set_state(("MT19937", np.array(words, np.uint32), position, has_gauss, gauss))
            return generator
        case dict():
            raise make_corruption_error("a value has an unknown type")
    return value


def serialize_parameters(step: Any) -> dict[str, Any]:
    """Return the constructor's parameters, whose names are public and so never change."""
    return {name: to_json(value) for name, value in step.get_params(deep=False).items()}


def serialize_features(step: Any) -> dict[str, Any]:
    names = getattr(step, "feature_names_in_", None)
    return {
        "n_features": int(step.n_features_in_),
        "feature_names": None if names is None else names.tolist(),
    }


def require_field(condition: object, name: str) -> None:
    """Raise a `ModelFormatError` for the field `name` unless `condition` holds."""
    if not condition:
        raise make_corruption_error(f"its field {name!r} is missing or not valid")


@dataclass(frozen=True)
class Fields:
    """One JSON object of the header, and all arrays of the file.

    Every getter validates its field, since a correct checksum does not imply valid contents.
    """

    values: dict[str, Any]
    arrays: Arrays

    def get_value(self, name: str, *types: type) -> Any:
        value = from_json(self.values.get(name))
        require_field(type(value) in types, name)
        return value

    def get_object(self, name: str) -> "Fields":
        require_field(isinstance(self.values.get(name), dict), name)
        return Fields(self.values[name], self.arrays)

    def get_array(
        self, name: str, kinds: str, *shape: int | None, finite: bool = True
    ) -> np.ndarray:
        """Return an array whose `dtype.kind` is in `kinds`. None in `shape` allows any length."""
        require_field(name in self.arrays, name)
        array = self.arrays[name]
        require_field(array.dtype.kind in kinds and array.ndim == len(shape), name)
        for expected_length, length in zip(shape, array.shape, strict=True):
            require_field(expected_length in (None, length), name)
        require_field(not finite or array.dtype.kind != "f" or np.isfinite(array).all(), name)
        return array

    def get_list(self, name: str, item_type: type) -> list[Any]:
        items = self.get_value(name, tuple)
        require_field(all(type(item) is item_type for item in items), name)
        return list(items)

    def get_strings(self, name: str, length: int) -> np.ndarray:
        strings = self.get_list(name, str)
        require_field(len(strings) == length, name)
        return np.array(strings, object)

    def get_parameters(self, valid_names: Collection[str], class_name: str) -> dict[str, Any]:
        """Return the stored constructor parameters. One that is absent keeps its default."""
        parameters = self.get_object("parameters").values
        if unknown := parameters.keys() - valid_names:
            raise ModelFormatError(
                f"has the parameter {min(unknown)!r}, which {class_name} lacks here. "
                "Upgrade gpusmo and scikit-learn."
            )
        return {name: from_json(value) for name, value in parameters.items()}

    def get_features(self) -> tuple[int, np.ndarray | None]:
        """Return the feature count, and the feature names if there are any."""
        feature_count = self.get_value("n_features", int)
        require_field(0 < feature_count < 2**63, "n_features")
        if self.values.get("feature_names") is None:
            return feature_count, None
        return feature_count, self.get_strings("feature_names", feature_count)

    def build_step(self, step_class: type) -> Any:
        """Construct an estimator or a scaler, with its stored parameters and features."""
        step = step_class(**self.get_parameters(step_class().get_params(), step_class.__name__))
        step.n_features_in_, names = self.get_features()
        if names is not None:
            step.feature_names_in_ = names
        return step
