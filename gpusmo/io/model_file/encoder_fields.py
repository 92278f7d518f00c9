"""A fitted table encoder as the named fields of a model file, and back."""

from math import isfinite
from typing import Any

import numpy as np

from gpusmo.io.encoding import TableEncoder
from gpusmo.io.model_file.fields import Fields, require_field
from gpusmo.io.model_file.scaler_fields import get_output_container, restore_output_container
from gpusmo.io.readers.number_formats import NumberFormat


def serialize_encoder(encoder: TableEncoder) -> dict[str, Any]:
    return {
        "n_features": encoder.n_features_in_,
        "feature_names": encoder.columns or list(getattr(encoder, "feature_names_in_", ())) or None,
        "categorical": encoder.categorical,
        "categories": encoder.categories_,
        "medians": encoder.medians_,
        "missing_values": encoder.missing_values,
        "number_formats": encoder.number_formats_,
        "ranges": encoder.ranges_,
        "magnitudes": encoder.magnitudes_,
        "present_fractions": encoder.present_fractions_,
        "output": get_output_container(encoder),
    }


def deserialize_encoder(fields: Fields) -> TableEncoder:
    feature_count, names = fields.get_features()
    categorical = fields.get_list("categorical", int)
    categories = fields.get_list("categories", tuple)
    numeric_count = feature_count - len(categorical)
    valid_indices = {index for index in categorical if 0 <= index < feature_count}
    require_field(categorical == sorted(valid_indices), "categorical")
    require_field(len(categories) == len(categorical), "categories")
    require_field(
        all(type(value) is str for values in categories for value in values), "categories"
    )
    encoder = TableEncoder(None if names is None else tuple(names), tuple(categorical))
    encoder.n_features_in_ = feature_count
    if names is not None:
        encoder.feature_names_in_ = np.array(names, object)
    encoder.medians_ = _read_floats(fields, "medians", numeric_count)
    encoder.categories_ = list(map(list, categories))
    restore_output_container(encoder, fields)
    if fields.values.get("missing_values") is not None:
        encoder.missing_values = tuple(fields.get_list("missing_values", str))
    if fields.values.get("ranges") is None:  # an encoder that release 0.3 fitted
        return encoder

    formats = fields.get_list("number_formats", tuple)
    ranges = fields.get_list("ranges", tuple)
    require_field(
        len(formats) == numeric_count and all(map(is_number_format, formats)), "number_formats"
    )
    are_pairs = all(tuple(map(type, bounds)) == (float, float) for bounds in ranges)
    require_field(len(ranges) == numeric_count and are_pairs, "ranges")
    encoder.number_formats_ = formats
    encoder.ranges_ = ranges
    encoder.magnitudes_ = _read_floats(fields, "magnitudes", numeric_count)
    encoder.present_fractions_ = _read_floats(fields, "present_fractions", feature_count)
    return encoder


def is_number_format(values: tuple) -> bool:
    """Return whether `values` are valid fields of a `NumberFormat`."""
    are_strings = tuple(map(type, values)) == (str,) * len(NumberFormat._fields)
    return are_strings and {*values[:2]} <= {"", ".", ","}


def count_encoded_columns(encoder: TableEncoder) -> int:
    return len(encoder.medians_) + sum(map(len, encoder.categories_))


def _read_floats(fields: Fields, name: str, length: int) -> list[float]:
    values = fields.get_list(name, float)
    require_field(len(values) == length and all(map(isfinite, values)), name)
    return values
