"""Selecting the feature columns and the label column of a table."""

from typing import NamedTuple

import numpy as np

from gpusmo.io.encoding import TableEncoder
from gpusmo.io.readers.categories import match_categories
from gpusmo.io.readers.cell_parsing import fill_empty_names, format_list, normalize_name
from gpusmo.io.readers.column import Column, map_in_threads
from gpusmo.io.readers.column_types import IDENTIFIER_TYPES, ColumnType, infer_column_type
from gpusmo.io.readers.dataset import ReaderOptions, Schema
from gpusmo.io.readers.header import LABEL_NAMES
from gpusmo.io.readers.table import Table, match_names

_FEATURE_TYPES = (ColumnType.NUMBERS, ColumnType.CATEGORIES)
# A first column with more distinct integers than this does not compete with a text label.
_MAX_FIRST_COLUMN_CLASS_COUNT = 20
_AMBIGUOUS_LABEL_NAMES = ("class", "y")  # as often a ticket's class or a coordinate


class Selection(NamedTuple):
    features: list[Column]
    label: Column | None
    reasons: dict[Column | None, str]  # why each other column is the label or is excluded
    schema: Schema


def infer_schema(
    table: Table, unassigned: list[Column], label: Column | None, options: ReaderOptions
) -> Selection:
    """Select the columns of a training file from `unassigned`, which no option gives a role."""
    categorical = table.find_columns(options.categorical, "--categorical")
    forced_features = categorical | table.find_columns(options.keep, "--keep")
    is_matrix = table.array is not None or options.precomputed
    if is_matrix and categorical:
        raise table.make_error("--categorical needs a table, and this is a matrix")
    types = dict.fromkeys(unassigned, ColumnType.NUMBERS)
    if not is_matrix:
        inferred_types = map_in_threads(infer_column_type, unassigned, row_count=table.row_count)
        types = dict(zip(unassigned, inferred_types, strict=True))
    forced_features -= {column for column in unassigned if types[column] == ColumnType.EMPTY}

    label_candidates = {
        column: types[column]
        for column in unassigned
        if column not in forced_features
        or (column in categorical and _is_unambiguous_label(column, unassigned))
    }
    label_reason = "by its name"
    if not label and table.labels is None and not options.labels:
        label, label_reason = _infer_label(table, label_candidates, options)
    elif not label:  # the labels come from elsewhere, and a column of them would leak
        label = find_label_by_name([c for c in label_candidates if c.name not in ("y", "Y")])

    others = [column for column in unassigned if column is not label]
    features = [c for c in others if types[c] in _FEATURE_TYPES or c in forced_features]
    if not features:
        summary = "; ".join(f"{column.title}: {types[column]}" for column in others[:8])
        raise table.make_error(
            f"no feature is left ({summary or 'one column'}). See --keep, --delimiter"
        )
    name_by_column = dict(zip(table.columns, fill_empty_names(table.names), strict=False))
    names = [name_by_column[column] for column in features] if table.names else None
    schema = Schema(len(features), names, label.name if label else None)
    if not is_matrix:
        categorical_indices = tuple(
            index
            for index, column in enumerate(features)
            if column in categorical
            or types[column] == ColumnType.CATEGORIES
            or _is_text_column(column, types[column])
        )
        schema.encoder = TableEncoder(
            tuple(names) if names else None, categorical_indices, options.missing_values
        )
    if label:
        schema.label_index = sum(column.index < label.index for column in features)
    schema.ignored_indices = sorted(c.index for c in set(table.columns) - {*features, label})
    return Selection(features, label, dict([*types.items(), (label, label_reason)]), schema)


def find_label_by_name(columns: list[Column]) -> Column | None:
    """Return the only one of `columns` whose name is in `LABEL_NAMES`."""
    matches = [column for column in columns if normalize_name(column.name or "") in LABEL_NAMES]
    return matches[0] if len(matches) == 1 else None


def _is_text_column(column: Column, column_type: ColumnType) -> bool:
    return column_type != ColumnType.NUMBERS and column.has_non_numeric_cells()


def _has_ambiguous_name(column: Column, columns: list[Column]) -> bool:
    """Return whether `column` has a name such as "class", and is at neither end of `columns`."""
    return normalize_name(column.name or "") in _AMBIGUOUS_LABEL_NAMES and column in columns[1:-1]


def _is_unambiguous_label(column: Column, columns: list[Column]) -> bool:
    return column is find_label_by_name(columns) and not _has_ambiguous_name(column, columns)


def _infer_label(
    table: Table, types: dict[Column, ColumnType], options: ReaderOptions
) -> tuple[Column | None, str]:
    """Return the label column and the reason for it, or raise if several could be the label."""
    usable = [column for column in types if types[column] in (*_FEATURE_TYPES, ColumnType.TEXT)]
    end_columns = list(dict.fromkeys(usable[:1] + usable[-1:]))
    text_columns = [column for column in usable if _is_text_column(column, types[column])]
    is_only_text_at_end = len(text_columns) == 1 and text_columns[0] in end_columns
    named_label = find_label_by_name(list(types))
    if options.task == "one-class":  # it needs no label, and a fractional "y" is a coordinate
        if named_label and named_label.is_integer_valued():
            return named_label, "by its name"
        if options.classes:
            return _find_column_with_class(end_columns, options), "by --positive"
        return text_columns[0] if is_only_text_at_end else None, "the only text"

    # An end column could hold classes if it is text, or integers that are not constant.
    distinct_counts = {
        column: len(np.unique(column.numbers))
        for column in end_columns
        if column.is_integer_valued() and not column.has_non_numeric_cells()
    }
    integer_ends = [column for column in distinct_counts if distinct_counts[column] > 1]
    has_integer_candidate = any(
        distinct_counts[column] < len(column.numbers)
        and (column is end_columns[-1] or distinct_counts[column] <= _MAX_FIRST_COLUMN_CLASS_COUNT)
        for column in integer_ends
    )
    if named_label:
        has_text_candidate = any(column in end_columns for column in text_columns)
        has_alternative = has_integer_candidate or has_text_candidate
        is_coordinate = table.get_column_by_name("z") is not None
        if not (_has_ambiguous_name(named_label, usable) and (has_alternative or is_coordinate)):
            return named_label, "by its name"
        end_columns = [named_label, *end_columns]
    elif options.task == "classification" and len(usable) > 1:
        if is_only_text_at_end and not has_integer_candidate:
            return text_columns[0], "the only text"
        if (
            len(integer_ends) == 1
            and not text_columns
            and types[integer_ends[0]] == ColumnType.NUMBERS
        ):
            return integer_ends[0], "the only end of whole numbers that vary"
    titles = [column.title for column in end_columns]
    raise table.make_error(
        f"the label could be {' or '.join([*titles, 'another'])}. Say which with --label-column "
        "(and --type svr for a quantity), or name a file with --labels"
    )


def match_schema(
    table: Table,
    unassigned: list[Column],
    label: Column | None,
    options: ReaderOptions,
    schema: Schema,
) -> Selection:
    """Select the columns of a later file: by the names in `schema`, or else by position."""
    if table.names and schema.feature_names:
        available = zip(fill_empty_names(table.names), table.columns, strict=True)
        features, unmatched_names = match_names(fill_empty_names(schema.feature_names), available)
        if unmatched_names:
            raise table.make_error(
                f"it lacks the column(s) {format_list(unmatched_names)} that the model was trained "
                f"on, and has {format_list(table.names)}. Use the training file's names"
            )
        others = list(set(unassigned) - set(features))
        label = label or table.get_column_by_name(schema.label_name) or find_label_by_name(others)
        if not label and options.task == "one-class":
            label = _find_column_with_class(others, options)
    else:
        features, label = _match_by_position(table, unassigned, label, options, schema)
    reasons: dict[Column | None, str] = dict.fromkeys(unassigned, "not in the model")
    return Selection(features, label, reasons | {label: "matched to the training data"}, schema)


def _match_by_position(
    table: Table,
    columns: list[Column],
    label: Column | None,
    options: ReaderOptions,
    schema: Schema,
) -> tuple[list[Column], Column | None]:
    """Return the features and the label among `columns`."""
    if len(table.columns) == schema.column_count:
        ignored_indices = set(schema.ignored_indices)
        columns = [column for column in columns if column.index not in ignored_indices]
    if table.names and len(columns) > schema.n_features:  # names can reveal identifiers
        columns = [c for c in columns if infer_column_type(c) not in IDENTIFIER_TYPES]
    # If the format stores the labels separately, every column is a feature or is ignored.
    if not label and table.labels is None and len(columns) == schema.n_features + 1:
        label = find_label_by_name(columns) or _find_label_by_position(
            table, columns, options, schema
        )
    features = [column for column in columns if column is not label]
    if len(features) != schema.n_features:
        advice = "Name any others with --label-column or --ignore"
        if schema.is_libsvm and schema.index_base == 1 and len(features) > schema.n_features:
            advice += ". If the training file counted from 0, train again with --index-base 0"
            advice += ". For LIBSVM's own model, give --features and --index-base"
        raise table.make_error(
            f"it has {len(features):,} columns, but the model needs {schema.n_features:,}. {advice}"
        )
    return features, label


def _find_label_by_position(
    table: Table, columns: list[Column], options: ReaderOptions, schema: Schema
) -> Column | None:
    """Return the label among `schema.n_features + 1` `columns`, or None if it is uncertain."""
    if schema.label_index is None:
        label, _ = _infer_label(table, {c: infer_column_type(c) for c in columns}, options)
        # LIBSVM text that counts from 0 does not show a first column of zeros.
        may_be_index_0 = label is not columns[0] and np.mean(columns[0].numbers == 0) > 0.5
        return None if schema.is_libsvm and schema.index_base == 1 and may_be_index_0 else label
    label = columns[schema.label_index]
    end_types = {column: infer_column_type(column) for column in (columns[0], columns[-1])}
    if any(end_types[column] == ColumnType.EMPTY for column in end_types if column is not label):
        return None  # either a margin or a feature with no values
    # If training ignored a column and this file none, the additional one may well be that column.
    is_uncertain = ColumnType.IDENTIFIER in end_types.values() or bool(
        schema.ignored_indices and columns == table.columns
    )
    if options.task == "classification" and infer_column_type(label) != ColumnType.EMPTY:
        is_uncertain = is_uncertain or not _find_column_with_class([label], options)
    return None if is_uncertain and not options.for_scoring else label


def _find_column_with_class(columns: list[Column], options: ReaderOptions) -> Column | None:
    """Return the only one of `columns` that holds any of `options.classes`."""
    matches = [
        column
        for column in columns
        if max(match_categories(set(column.get_texts()), options.classes)) >= 0
    ]
    return matches[0] if len(matches) == 1 else None
