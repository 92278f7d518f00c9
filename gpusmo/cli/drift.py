"""Detects that a test or prediction table was exported differently from the training table."""

import numpy as np
import pyarrow.compute as pc

from gpusmo.cli.preprocessing import get_feature_cells, get_numeric_features
from gpusmo.io.encoding import MISSING_CATEGORY, TableEncoder, compute_magnitude, encode_categories
from gpusmo.io.readers.cell_parsing import quote_cell
from gpusmo.io.readers.dataset import Dataset
from gpusmo.io.readers.missing_codes import (
    MIN_CHECKED_ROW_COUNT,
    describe_missing_codes,
    find_missing_codes,
)

_MIN_NONZERO_COUNT = 10  # for a median that is representative of a column
_MIN_UNIT_FACTOR = 300  # a factor of 1,000, within the error of such a median
_MIN_PRESENT_FRACTION = 0.5  # of training rows; a sparser column may be empty by chance
_MAX_LISTED_COLUMN_COUNT = 20


def describe_drift(dataset: Dataset, encoder: TableEncoder | None, task: str) -> str | None:
    """Return which features of `dataset` are all missing, all unseen, or in another unit.

    For the one-class `task` only the first is drift, since it must detect the others as outliers.
    """
    if not (encoder and encoder.present_fractions_ and dataset.features):
        return None
    if dataset.X.shape[0] < MIN_CHECKED_ROW_COUNT:
        return None
    categories = dict(zip(encoder.categorical, encoder.categories_, strict=True))
    magnitudes = iter(encoder.magnitudes_ or [])
    changes = []
    for index, key in enumerate(dataset.features):
        cells = get_feature_cells(dataset, index)
        if index in categories:
            codes = encode_categories(cells, categories[index], encoder.missing_values)
            is_empty = (codes == MISSING_CATEGORY).all()
            change = "has only unseen values" if (codes < 0).all() else None
        else:
            values = np.asarray(cells)
            is_empty = np.isnan(values).all()
            change = _describe_unit_change(values, next(magnitudes))
        if encoder.present_fractions_[index] > _MIN_PRESENT_FRACTION:
            if is_empty:
                changes.append(f"column {quote_cell(key)} has no values")
            elif change and task != "one-class":
                changes.append(f"column {quote_cell(key)} {change}")
    if not changes:
        return None
    if (omitted_count := len(changes) - _MAX_LISTED_COLUMN_COUNT) > 0:
        changes = [*changes[:_MAX_LISTED_COLUMN_COUNT], f"and {omitted_count:,} more"]
    return f"{dataset.source} differs from the training data: {'; '.join(changes)}"


def check_missing_codes(dataset: Dataset, encoder: TableEncoder | None, task: str) -> None:
    """Raise if a feature of `dataset` has a probable missing-value code that training lacked."""
    if not (encoder and encoder.ranges_ and dataset.features) or task == "one-class":
        return
    indices = sorted(set(range(len(dataset.features))) - set(encoder.categorical))
    features = get_numeric_features(dataset)
    codes = {}
    for index, key, training_range in zip(indices, features, encoder.ranges_, strict=True):
        values = np.asarray(get_feature_cells(dataset, index))
        codes[f"column {quote_cell(key)}"] = find_missing_codes(values, training_range)
    if any(codes.values()):
        raise ValueError(f"{dataset.source}: {describe_missing_codes(codes)}.")


def count_empty_rows(dataset: Dataset) -> int:
    """Return the number of rows of `dataset` that have no value in any feature."""
    if not dataset.features:
        return 0
    is_empty = np.ones(dataset.X.shape[0], bool)
    for index in range(len(dataset.features)):
        cells = get_feature_cells(dataset, index)
        is_empty &= np.asarray(pc.is_null(cells, nan_is_null=True))
        if not is_empty.any():
            break
    return int(is_empty.sum())


def _describe_unit_change(values: np.ndarray, training_magnitude: float) -> str | None:
    if not training_magnitude or np.count_nonzero(np.abs(values) > 0) < _MIN_NONZERO_COUNT:
        return None
    magnitude = compute_magnitude(values)
    if training_magnitude / _MIN_UNIT_FACTOR < magnitude < training_magnitude * _MIN_UNIT_FACTOR:
        return None
    return f"has values around {magnitude:.3g}, against {training_magnitude:.3g}"
