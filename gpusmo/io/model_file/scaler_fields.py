"""A fitted scaler as the named fields of a model file, and back."""

from typing import Any

import numpy as np
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler
from sklearn.utils.validation import check_is_fitted

from gpusmo.io.model_file.container import Arrays
from gpusmo.io.model_file.fields import (
    Fields,
    require_field,
    serialize_features,
    serialize_parameters,
)
from gpusmo.io.scaling import SCALING_METHODS, FeatureScaler

_CLASS_BY_SCALER_TYPE: dict[str, type] = {
    "gpusmo": FeatureScaler,
    "StandardScaler": StandardScaler,
    "MinMaxScaler": MinMaxScaler,
    "MaxAbsScaler": MaxAbsScaler,
}
# For each class, the name of each array in the file, and the public attribute that it holds.
_ATTRIBUTE_BY_ARRAY: dict[type, dict[str, str]] = {
    FeatureScaler: {"scaler_center": "center_", "scaler_spread": "spread_"},
    StandardScaler: {"scaler_mean": "mean_", "scaler_var": "var_", "scaler_scale": "scale_"},
    MinMaxScaler: {
        "scaler_min": "min_",
        "scaler_scale": "scale_",
        "scaler_data_min": "data_min_",
        "scaler_data_max": "data_max_",
        "scaler_data_range": "data_range_",
    },
    MaxAbsScaler: {"scaler_scale": "scale_", "scaler_max_abs": "max_abs_"},
}


def serialize_scaler(scaler: Any) -> tuple[dict[str, Any], Arrays]:
    scaler_type = _get_scaler_type(scaler)
    check_is_fitted(scaler)
    fields = {
        "type": scaler_type,
        "parameters": serialize_parameters(scaler),
        **serialize_features(scaler),
        "output": get_output_container(scaler),
    }
    arrays = {
        name: getattr(scaler, attribute)
        for name, attribute in _ATTRIBUTE_BY_ARRAY[type(scaler)].items()
        if getattr(scaler, attribute) is not None
    }
    if not isinstance(scaler, FeatureScaler):
        arrays["scaler_n_samples_seen"] = np.atleast_1d(scaler.n_samples_seen_)
    return fields, arrays


def deserialize_scaler(fields: Fields) -> Any:
    scaler_type = fields.get_value("type", str)
    require_field(scaler_type in _CLASS_BY_SCALER_TYPE, "type")
    scaler = fields.build_step(_CLASS_BY_SCALER_TYPE[scaler_type])
    restore_output_container(scaler, fields)
    if isinstance(scaler, FeatureScaler):
        _restore_feature_scaler(scaler, fields)
    else:
        _restore_sklearn_scaler(scaler, fields)
    return scaler


def get_output_container(transformer: Any) -> str | None:
    """Return the argument of `set_output`, which has no public getter."""
    return getattr(transformer, "_sklearn_output_config", {}).get("transform")


def restore_output_container(transformer: Any, fields: Fields) -> None:
    output = fields.values.get("output")
    require_field(output in (None, "default", "pandas", "polars"), "output")
    transformer.set_output(transform=output)


def _get_scaler_type(scaler: Any) -> str:
    for scaler_type, scaler_class in _CLASS_BY_SCALER_TYPE.items():
        if type(scaler) is scaler_class:
            return scaler_type
    raise ValueError(
        f"Cannot save a Pipeline with a {type(scaler).__name__}. Use StandardScaler, "
        "MinMaxScaler, MaxAbsScaler or gpusmo.io.scaling.make_scaler, or use pickle."
    )


def _restore_feature_scaler(scaler: FeatureScaler, fields: Fields) -> None:
    require_field(scaler.method in SCALING_METHODS, "method")
    length = 1 if scaler.method == "unit" else scaler.n_features_in_
    scaler.center_ = fields.get_array("scaler_center", "f", length)
    scaler.spread_ = fields.get_array("scaler_spread", "f", length, finite=False)
    require_field((scaler.spread_ > 0).all(), "scaler_spread")


def _restore_sklearn_scaler(scaler: Any, fields: Fields) -> None:
    feature_count = scaler.n_features_in_
    for name, attribute in _ATTRIBUTE_BY_ARRAY[type(scaler)].items():
        if name in fields.arrays or _is_attribute_required(scaler, attribute):
            setattr(scaler, attribute, fields.get_array(name, "f", feature_count))
        else:
            setattr(scaler, attribute, None)
    require_field(scaler.scale_ is None or (scaler.scale_ > 0).all(), "scaler_scale")
    if isinstance(scaler, MinMaxScaler):
        low, high = map(float, scaler.feature_range)
        require_field(low < high, "feature_range")
    sample_counts = fields.get_array("scaler_n_samples_seen", "if", None)
    require_field(len(sample_counts) in (1, feature_count), "scaler_n_samples_seen")
    scaler.n_samples_seen_ = sample_counts[0] if len(sample_counts) == 1 else sample_counts


def _is_attribute_required(scaler: Any, attribute: str) -> bool:
    if not isinstance(scaler, StandardScaler):
        return True
    return bool(scaler.with_mean if attribute == "mean_" else scaler.with_std)
