"""Reading a file into a `Dataset`: for training, or by the schema of a trained model.

`read_file` returns a `Table` of parsed columns. `infer_schema` or `match_schema` selects its
features and label, and this module validates and assembles them. LIBSVM text has no columns to
select, so its reader returns the `Dataset` directly.
"""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import pyarrow as pa

from gpusmo.io.encoding import MIN_PIXEL_COLUMN_COUNT, build_matrix, make_placeholder_names
from gpusmo.io.readers.categories import normalize_label
from gpusmo.io.readers.cell_parsing import (
    is_number,
    normalize_decimal_mark,
    normalize_name,
    strip_cell,
)
from gpusmo.io.readers.column import Column, find_distinct_values, format_values, map_in_threads
from gpusmo.io.readers.column_selection import (
    Selection,
    find_label_by_name,
    infer_schema,
    match_schema,
)
from gpusmo.io.readers.column_types import IDENTIFIER_TYPES, ColumnType, infer_column_type
from gpusmo.io.readers.dataset import Dataset, ReaderOptions, Schema
from gpusmo.io.readers.delimited import DELIMITERS
from gpusmo.io.readers.formats import LABEL_COUNT_ADVICE, read_file
from gpusmo.io.readers.missing_codes import (
    MIN_CHECKED_ROW_COUNT,
    describe_missing_codes,
    find_missing_codes,
    find_suspected_code,
)
from gpusmo.io.readers.number_formats import NumberFormat
from gpusmo.io.readers.table import Table
from gpusmo.io.readers.times import rank_times

# Fewer than the default missing values, since a text label such as "none" or "-" may be a class.
_MISSING_TEXT_LABELS = ("", "#N/A", "NA", "?")
_MAX_REPORTED_COLUMN_COUNT = 50


def read_dataset(options: ReaderOptions, schema: Schema | None = None) -> Dataset:
    """Read training data; or, given its `schema`, data to test or predict on."""
    if schema and schema.encoder and options.missing_values is None:
        options = replace(options, missing_values=schema.encoder.missing_values)
    content = read_file(options, schema)
    dataset = content if isinstance(content, Dataset) else _convert_table(content, options, schema)
    if options.missing_values and not dataset.schema.encoder:
        raise ValueError(
            f"--missing needs a table, and {dataset.source} is a matrix. Drop the option."
        )
    if options.labels:
        dataset.labels = _read_label_file(options, schema, dataset.X.shape[0])
        dataset.label_origin = f"from {options.labels}"
    return dataset


def _convert_table(table: Table, options: ReaderOptions, schema: Schema | None) -> Dataset:
    def find_optional_column(key: str | None, option: str) -> Column | None:
        return table.find_column(key, option) if key else None

    id_column = table.get_column(options.id_column)
    weight_column = find_optional_column(options.weights, "--weights")
    requested_label = find_optional_column(options.label_column, "--label-column")
    group_column = find_optional_column(options.groups, "--groups")
    time_column = find_optional_column(options.time_column, "--time-column")
    forced_columns = table.find_columns(options.keep, "--keep")
    forced_columns |= table.find_columns(options.categorical, "--categorical")
    ignored_columns = table.find_columns(options.ignore, "--ignore")
    assigned = {id_column, weight_column, requested_label, *ignored_columns}
    assigned |= {group_column, time_column} - forced_columns
    unassigned = [column for column in table.columns if column not in assigned]
    if schema:
        selection = match_schema(table, unassigned, requested_label, options, schema)
    else:
        selection = infer_schema(table, unassigned, requested_label, options)
    selected = {*selection.features, selection.label}
    table.validate_unique_names(selected)
    excluded = [column for column in table.columns if column not in selected]

    X, numeric_features = _build_rows(table, selection)
    dataset = Dataset(
        source=table.source,
        X=X,
        labels=table.labels,
        schema=selection.schema,
        notes=table.notes,
        has_test_split=table.has_test_split,
        features=[column.key for column in selection.features],
        number_formats=[column.number_format for column in numeric_features],
        excluded_columns={c.key: selection.reasons.get(c, "as given") for c in excluded},
    )
    if id_column:
        dataset.ids = _get_ids(id_column)
    elif options.id_column:
        _check_row_numbering(table, options.id_column, set(excluded) - assigned)
    if label := selection.label:
        dataset.has_exact_labels = label in forced_columns
        if dataset.has_exact_labels:
            options = replace(options, classes=tuple(set(label.get_texts())))
        is_required = schema is None or options.for_scoring
        dataset.labels = _parse_labels(table, label, options, is_required, schema)
        reason = "as given" if requested_label else selection.reasons[label]
        dataset.label_origin = f"{label.title}, {reason}"
        if options.task == "regression" and not schema:
            dataset.schema.label_format = label.number_format
    if weight_column:
        dataset.weights = _parse_weights(table, weight_column)
    if time_column:
        dataset.time_ranks = rank_times(table, time_column)
    repeated_ids = [c for c in excluded if selection.reasons.get(c) == ColumnType.GROUP]
    group_columns = [group_column] if group_column else repeated_ids
    dataset.groups = {column.key: _encode_groups(column) for column in group_columns}
    if not schema and dataset.schema.encoder:  # a later file is checked against training instead
        _check_missing_codes(table, numeric_features, options)
    return dataset


def _build_rows(table: Table, selection: Selection) -> tuple[np.ndarray | pa.Table, list[Column]]:
    """Return `Dataset.X`, and the numeric features."""
    features = selection.features
    encoder = selection.schema.encoder
    categorical = {features[index] for index in encoder.categorical} if encoder else set()
    numeric = [column for column in features if column not in categorical]

    def find_invalid_cells(numbers: np.ndarray) -> np.ndarray:
        # Only an encoder can fill in missing values.
        return np.isinf(numbers) if encoder else ~np.isfinite(numbers)

    # An array in which no missing-value code was masked is checked and returned in one piece.
    array = table.array if all(c.numbers is c.cells for c in features) else None
    if array is None or find_invalid_cells(array).any():
        invalid_columns = [c for c in numeric if find_invalid_cells(c.numbers).any()]
        if invalid_columns:
            examples = "; ".join(
                table.describe_cell(find_invalid_cells(column.numbers).argmax(), column)
                for column in invalid_columns[:_MAX_REPORTED_COLUMN_COUNT]
            )
            raise table.make_error(
                f"{len(invalid_columns)} column(s) need numbers, but have {examples}. Correct the "
                "cells, or see --missing, --categorical and --ignore"
            )
    if array is not None and not categorical:  # it keeps its dtype, so that bytes stay bytes
        indices = [column.index for column in features]
        return array if features == table.columns else array[:, indices], numeric
    training_formats = getattr(encoder, "number_formats_", None) or [None] * len(numeric)
    for column, training_format in zip(numeric, training_formats, strict=True):
        table.parse_numbers(column, NumberFormat(*training_format) if training_format else None)
    if not categorical:
        return build_matrix([column.numbers for column in features]), numeric
    arrays = [_mask_missing_cells(c) if c in categorical else c.numbers for c in features]
    names = selection.schema.feature_names or make_placeholder_names(len(arrays))
    return pa.table(arrays, names), numeric


def _mask_missing_cells(column: Column) -> pa.Array:
    values, value_indices = find_distinct_values(column.cells)
    return pa.DictionaryArray.from_arrays(value_indices, values, mask=np.isnan(column.numbers))


def _check_missing_codes(table: Table, columns: list[Column], options: ReaderOptions) -> None:
    """Raise an error for a probable missing-value code in `columns`, and warn of a possible one."""
    if options.missing_values is not None:
        return
    numbers = (column.numbers for column in columns)
    codes = map_in_threads(find_missing_codes, numbers, row_count=table.row_count)
    if any(codes):
        titles = (column.title for column in columns)
        raise table.make_error(describe_missing_codes(dict(zip(titles, codes, strict=True))))
    _warn_suspected_codes(table, columns)


def _warn_suspected_codes(table: Table, columns: list[Column]) -> None:
    # Bytes are most often pixels, among which 99 is a level like any other.
    are_bytes = all(column.numbers.dtype == np.uint8 for column in columns)
    is_pixels = are_bytes and len(columns) >= MIN_PIXEL_COLUMN_COUNT
    if is_pixels or table.row_count < MIN_CHECKED_ROW_COUNT:
        return
    code_by_title = {c.title: code for c in columns if (code := find_suspected_code(c.numbers))}
    if code_by_title:
        codes = ",".join(f"{code:.12g}" for code in sorted(set(code_by_title.values())))
        titles = ", ".join(list(code_by_title)[:8])
        warnings.warn(
            f"{table.source}: {codes} lies far from the other values of {titles}. If it is a "
            f"missing-value code, give --missing={codes}.",
            stacklevel=2,
        )


def _get_ids(column: Column) -> pa.Array:
    if isinstance(column.cells, pa.Array) and pa.types.is_integer(column.cells.type):
        return column.cells
    return pa.array(column.get_texts(str), pa.string())


def _check_row_numbering(table: Table, id_name: str, unused_columns: set[Column]) -> None:
    """Accept an `id_name` that is no column as the heading of row numbers, unless it may be a typo.

    Kaggle's ImageId is such a heading.
    """
    names = map(normalize_name, table.names)
    similar_names = get_close_matches(normalize_name(id_name), names, cutoff=0.75)
    if unused_columns or similar_names or id_name.isdecimal():
        table.find_column(id_name, "--id")  # which raises the error
    table.notes.append(f"no column is named {id_name}, so rows are numbered from 1")


def _parse_weights(table: Table, column: Column) -> np.ndarray:
    weights = table.parse_numbers(column).astype(float)
    table.validate_cells(np.isfinite(weights) & (weights >= 0), column, "is no weight of 0 or more")
    return weights


def _encode_groups(column: Column) -> np.ndarray:
    """Return each row's group index. Each row with a missing value is a separate group."""
    values, value_indices = find_distinct_values(column.cells)
    index_by_key: dict[Hashable, int] = {}
    keys = (normalize_label(strip_cell(value)) for value in values.to_pylist())
    value_groups = np.array([index_by_key.setdefault(key, len(index_by_key)) for key in keys])
    separate_groups = len(index_by_key) + np.arange(len(value_indices))
    return np.where(np.isnan(column.numbers), separate_groups, value_groups[value_indices])


def _parse_labels(
    table: Table, column: Column, options: ReaderOptions, is_required: bool, schema: Schema | None
) -> np.ndarray | None:
    """Return the labels in `column` as text, or None if all are missing.

    A missing label is an error if `is_required`, and otherwise "".
    """
    is_missing = np.isnan(column.numbers)
    if options.task == "regression":
        numbers = table.parse_numbers(column, schema.label_format if schema else None)
        # Labels that no fit needs must not stop the prediction of a few rows.
        if table.array is None and (is_required or len(numbers) >= MIN_CHECKED_ROW_COUNT):
            _check_missing_codes(table, [column], options)
        texts = format_values(numbers)
        if column.has_non_numeric_cells():
            texts = np.where(np.isinf(numbers), column.get_texts(), texts)
    elif (
        column.has_non_numeric_cells()
        or column.number_format.unit
        or column.number_format.thousands
    ):
        texts = column.get_texts()
        if options.missing_values is None:
            is_missing = np.isin(texts, _MISSING_TEXT_LABELS)
    else:
        classes = set(options.classes)
        texts = column.get_texts(
            lambda text: text if text in classes else normalize_decimal_mark(text)
        )
    if is_required:
        advice = "Fill it in, delete the row, or give --missing without it if it is a class"
        table.validate_cells(~is_missing, column, f"is no label. {advice}")
    return None if is_missing.all() else np.where(is_missing, "", texts)


def _read_label_file(options: ReaderOptions, schema: Schema | None, row_count: int) -> np.ndarray:
    """Return the first `row_count` labels of `options.labels`, which has one for every data row."""
    table = _read_label_table(options, has_header=False)
    columns = table.columns
    if len(columns) > 1:
        table = _read_label_table(options, has_header=None)
        columns = [c for c in table.columns if infer_column_type(c) not in IDENTIFIER_TYPES]
    column = columns[0] if len(columns) == 1 else find_label_by_name(columns)
    if not column:
        raise ValueError(
            f"{table.source} has several columns, and none named 'label'. {LABEL_COUNT_ADVICE}."
        )

    # A heading looks like a label (pandas writes 0), so only the number of rows tells them apart.
    texts = column.get_texts()
    first_text, *other_texts = texts
    looks_like_heading = first_text == "0" or not (
        is_number(first_text) or first_text in other_texts
    )
    may_have_heading = looks_like_heading and not table.names and table.array is None
    total_row_count = row_count
    if row_count == options.limit and may_have_heading:
        unlimited = replace(options, limit=None, labels=None, task="one-class")
        total_row_count = read_dataset(unlimited, schema).X.shape[0]
    elif row_count == options.limit:
        total_row_count = max(len(texts), row_count)
    if may_have_heading and len(texts) == total_row_count + 1:
        table = _read_label_table(options, has_header=True)
        column = table.columns[column.index]
    elif len(texts) != total_row_count:
        raise table.make_error(
            f"it has {len(texts):,} labels for {total_row_count:,} rows. Give one for each"
        )
    labels = _parse_labels(table, column, options, is_required=True, schema=None)
    assert labels is not None  # since a missing label was an error
    return labels[:row_count]


def _read_label_table(options: ReaderOptions, has_header: bool | None) -> Table:
    label_options = ReaderOptions(
        str(options.labels),
        encoding=options.encoding,
        header=has_header,
        decimal=options.decimal,
        missing_values=options.missing_values,
    )
    content = read_file(label_options, None, DELIMITERS.strip(" "))  # labels may contain spaces
    # LIBSVM text has no column to take labels from.
    return content if isinstance(content, Table) else Table(content.source, [])
