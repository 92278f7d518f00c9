"""Notes on a data file: its size, and how each type of column is used."""

import numpy as np
import pyarrow as pa

from gpusmo.cli.console import print_note
from gpusmo.cli.preprocessing import get_feature_cells, get_numeric_features, needs_encoding
from gpusmo.io.encoding import UNSEEN_CATEGORY, TableEncoder, encode_categories
from gpusmo.io.readers.cell_parsing import format_list
from gpusmo.io.readers.column import Column
from gpusmo.io.readers.dataset import Dataset


def describe_dataset(dataset: Dataset) -> None:
    """Print the size of `dataset`, its excluded columns, and those with missing values."""
    row_count, feature_count = dataset.X.shape
    size = f"{dataset.source}: {row_count:,} rows, {feature_count:,} features"
    label = "no labels" if dataset.labels is None else f"label: {dataset.label_origin}"
    print_note("; ".join([size, label, *dataset.notes]))
    reasons = dataset.excluded_columns
    for reason in dict.fromkeys(reasons.values()):
        columns = [key for key in reasons if reasons[key] == reason]
        print_note(f"  Left out ({reason}): {format_list(columns)}")
    if needs_encoding(dataset.X):
        missing_counts = {
            key: np.isnan(np.asarray(get_feature_cells(dataset, index))).sum()
            for index, key in enumerate(dataset.features or [])
            if index not in dataset.schema.encoder.categorical
        }
        if columns := [key for key, count in missing_counts.items() if count]:
            total = sum(missing_counts.values())
            print_note(
                f"  Filled with the training median ({total:,} missing): {format_list(columns)}"
            )


def describe_categories(train: Dataset, encoder: TableEncoder | None) -> None:
    """Print which columns of `train` the fitted `encoder` turns into indicators."""
    if encoder is None or not encoder.categorical or not train.features:
        return
    indicator_count = sum(map(len, encoder.categories_))
    columns = [train.features[index] for index in encoder.categorical]
    print_note(f"Categories, as {indicator_count:,} indicators: {format_list(columns)}")
    if numeric_features := get_numeric_features(train):
        print_note(f"Numbers: {format_list(numeric_features)}")
    describe_unmatched_values(train, encoder, "too rare for an indicator")


def describe_unmatched_values(
    dataset: Dataset, encoder: TableEncoder | None, reason: str = "unseen"
) -> None:
    """Print the categorical values of `dataset` for which `encoder` has no indicator."""
    if encoder is None or not isinstance(dataset.X, pa.Table) or not dataset.features:
        return
    for index, categories in zip(encoder.categorical, encoder.categories_, strict=True):
        cells = dataset.X.column(index)
        codes = encode_categories(cells, categories, encoder.missing_values)
        if (is_unmatched := codes == UNSEEN_CATEGORY).any():
            values = dict.fromkeys(Column(cells).get_texts()[is_unmatched])
            print_note(
                f"{dataset.source}, column {format_list([dataset.features[index]])}: "
                f"{is_unmatched.sum():,} value(s) are {reason}, and match no category: "
                f"{format_list(values)}"
            )
