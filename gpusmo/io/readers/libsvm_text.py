"""LIBSVM text: on each line a label, then index:value for each nonzero value."""

import io
import re
from itertools import chain, islice
from typing import IO

import numpy as np
from scipy import sparse

from gpusmo.imports import load_module
from gpusmo.io.readers.cell_parsing import is_number, quote_cell
from gpusmo.io.readers.dataset import Dataset, ReaderOptions, Schema
from gpusmo.io.readers.input_file import read_lines
from gpusmo.io.readers.multi_label import MULTI_LABEL, split_labels

MAX_FEATURE_INDEX = 100_000_000
_LIBSVM_LINE = re.compile(r"(([\w.+-]+|\d+(, ?\d+)+)\s+)?(qid:\d+\s+)?\d+:[^\s,;:]+(\s+\d+:|$)")
_DECIMAL_COMMA_LINE = re.compile(r"[+-]?\d+(,\d+)?(\s+\d+:[+-]?\d+(,\d+)?([eE][+-]?\d+)?)+")
_LABEL_ONLY_LINE = re.compile(r"\s*[+-]?\d*(\.0*)?\s*")
_TIME_OF_DAY = re.compile(r"([01]?\d|2[0-4])(:[0-5]\d){1,2}")

type _Rows = list[tuple[int, str]]  # the line number and the text of each row


def looks_like_libsvm(first_bytes: bytes, schema: Schema | None) -> bool:
    lines = re.sub("#.*", "", first_bytes.decode("utf-8-sig", "ignore")).splitlines()
    if not any(
        _LIBSVM_LINE.match(line.strip()[:200]) or _DECIMAL_COMMA_LINE.fullmatch(line.strip())
        for line in lines
    ):
        # Rows of zeros have only labels, and one column cannot be a model's several features.
        is_expected = schema is not None and schema.is_libsvm and schema.n_features > 1
        return is_expected and all(map(_LABEL_ONLY_LINE.fullmatch, lines))
    # In a table, 08:30 is a time. LIBSVM rows of one length have all indices, from 0 or 1.
    rows = [line.split("\t") for line in lines[: max(2, len(lines) - 1)] if ":" in line]
    pairs_by_row = [[cell.strip() for cell in row if ":" in cell] for row in rows]
    if len(set(map(len, rows))) != 1 or not all(map(_TIME_OF_DAY.fullmatch, chain(*pairs_by_row))):
        return True
    index_tuples = {tuple(int(pair.partition(":")[0]) for pair in row) for row in pairs_by_row}
    feature_count = len(rows[0]) - 1
    return any(index_tuples == {tuple(range(base, base + feature_count))} for base in (0, 1))


def read_libsvm(
    source: str, stream: IO[bytes], options: ReaderOptions, schema: Schema | None
) -> Dataset:
    """Read training data; or, given its `schema`, data to test or predict on."""
    _reject_column_options(options)
    rows = _read_rows(stream, options.encoding, options.limit)
    labels, rows, is_multi_label = _extract_labels(rows, options, is_training=schema is None)
    entries = _parse_rows(rows, other_remedy="; or give --format table").tocoo()
    row_count = len(rows)

    if schema is None:
        schema = _infer_schema(entries, options)
        index_base = schema.index_base
    elif options.precomputed:
        index_base = 1
    else:
        index_base = _select_index_base(entries.col, options.index_base, schema)
    # Columns are selected by coordinates, because slicing takes memory for every possible index.
    column_indices = entries.col - index_base
    is_feature = (column_indices >= 0) & (column_indices < schema.n_features)
    X = sparse.csr_matrix(
        (entries.data[is_feature], (entries.row[is_feature], column_indices[is_feature])),
        (row_count, schema.n_features),
    )
    if options.precomputed:
        return Dataset(source, X.toarray(), labels, schema, is_multi_label=is_multi_label)
    dataset = Dataset(source, X, labels, schema, is_multi_label=is_multi_label)
    if not is_feature.all():
        if schema.encoder:
            raise ValueError(f"it has indices beyond the model's {schema.n_features:,} columns")
        is_extra = ~is_feature
        extra_indices, compact_indices = np.unique(column_indices[is_extra], return_inverse=True)
        dataset.extra_columns = sparse.csr_matrix(
            (entries.data[is_extra], (entries.row[is_extra], compact_indices)),
            (row_count, len(extra_indices)),
        )

    return dataset


def read_indexed_rows(stream: IO[bytes], encoding: str) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Return the rows, with the file's indices as column indices, and each one's numeric label."""
    rows = _read_rows(stream, encoding, limit=None)
    X = _parse_rows(rows)
    return X, np.array([float(text.split(None, 1)[0]) for _, text in rows])


def _read_rows(stream: IO[bytes], encoding: str, limit: int | None) -> _Rows:
    """Return the first `limit` lines that are not empty, without their comments."""
    lines = (line.partition("#")[0].strip() for line in read_lines(stream, encoding))
    return list(islice((row for row in enumerate(lines, 1) if row[1]), limit))


def _reject_column_options(options: ReaderOptions) -> None:
    if (
        options.label_column not in (None, "first")
        or options.ignore
        or options.weights
        or options.categorical
        or options.groups
        or options.time_column
    ):
        raise ValueError("options that name a column do not apply to this format. Drop them")


def _extract_labels(
    rows: _Rows, options: ReaderOptions, is_training: bool
) -> tuple[np.ndarray | None, _Rows, bool]:
    """Return the labels, `rows` with one numeric label each, and whether they are multi-label."""
    labels = np.array([text.split(None, 1)[0] for _, text in rows], object)
    _reject_decimal_commas(rows, labels, options)
    multi_label_lines = [
        line for (line, _), label in zip(rows, labels, strict=True) if "," in label
    ]
    accepts_multi_label = options.task == MULTI_LABEL or (
        is_training and options.task == "classification"
    )
    if multi_label_lines and not accepts_multi_label:
        raise ValueError(
            f"line {multi_label_lines[0]} has several labels, and this model takes one. If those "
            "are decimal commas, write points"
        )
    if multi_label_lines or options.task == MULTI_LABEL:
        labels, rows = _extract_label_lists(rows)
        return labels if any(labels) else None, rows, True
    if len(labels) and ":" in labels[0]:  # the lines start with index:value
        return None, [(line, "0 " + text) for line, text in rows], False
    return labels, rows, False


def _extract_label_lists(rows: _Rows) -> tuple[np.ndarray, _Rows]:
    """Return each row's labels, joined by commas, and `rows` with the label 0 instead."""
    labels = np.empty(len(rows), object)
    relabeled_rows = []
    for index, (line, text) in enumerate(rows):
        label_list, *pairs = re.sub(r"\s*,\s*", ",", text).split(None, 1)
        if ":" in label_list:  # the row has no label
            label_list, pairs = "", [text]
        if not all(map(is_number, split_labels(label_list))):
            raise ValueError(
                f"line {line} has the labels {quote_cell(label_list)}. Give numbers, as in 3,7"
            )
        labels[index] = label_list
        relabeled_rows.append((line, " ".join(["0", *pairs])))
    return labels, relabeled_rows


def _reject_decimal_commas(rows: _Rows, labels: np.ndarray, options: ReaderOptions) -> None:
    for line, text in rows:
        if "," in text and (entry := re.search(r"\d+:[+-]?\d*,\d+", text)):
            raise ValueError(
                f"line {line} has {quote_cell(entry[0])}. Write decimal commas as points"
            )
    # Label lists ascend, and some row has three labels. 11,3 may as well be a regression target.
    has_three_labels = any(label.count(",") > 1 for label in labels)
    if options.task != "classification" or options.format or has_three_labels:
        return
    for (line, _), label in zip(rows, labels, strict=True):
        if (pair := re.fullmatch(r"([+-]?\d+),(\d+)", label)) and int(pair[1]) >= int(pair[2]):
            raise ValueError(
                f"line {line} has {quote_cell(label)}, which may be one number or two labels. "
                "Write decimal commas as points, or give --format libsvm for multi-label rows"
            )


def _infer_schema(entries: sparse.coo_matrix, options: ReaderOptions) -> Schema:
    row_count, column_count = entries.shape
    index_0_values = entries.data[entries.col == 0]
    # The rows of a precomputed kernel matrix have their row number at index 0.
    is_kernel_matrix = column_count > row_count > 1 and np.array_equal(
        index_0_values, np.arange(row_count) + 1
    )
    if is_kernel_matrix != options.precomputed:
        raise ValueError("--kernel precomputed goes with rows that start 0:1, 0:2, and so on")
    if is_kernel_matrix:
        return Schema(row_count, index_base=1, is_libsvm=True)
    uses_index_0 = len(index_0_values) > 0
    if uses_index_0 and options.index_base == 1:
        raise ValueError("it uses index 0. Drop --index-base 1")
    index_base = 0 if uses_index_0 or options.index_base == 0 else 1
    return Schema(max(column_count - index_base, 1), index_base=index_base, is_libsvm=True)


def _select_index_base(indices: np.ndarray, requested_base: int | None, schema: Schema) -> int:
    """Return the index that the model's first feature has in a later file with these `indices`."""
    uses_index_0 = bool((indices == 0).any())
    max_index = int(indices.max(initial=-1))
    # A training file without index 0 may have counted from 0, with a first column of zeros.
    is_base_assumed = schema.is_libsvm and schema.index_base == 1
    if requested_base == 0 and is_base_assumed and max_index >= schema.n_features:
        raise ValueError(
            f"with --index-base 0 it has {max_index + 1:,} columns, and the model has "
            f"{schema.n_features:,}. If the training file counted from 0 too, train again with "
            "--index-base 0"
        )
    if requested_base is not None:
        if requested_base == 1 and uses_index_0 and not schema.is_libsvm:
            raise ValueError("it uses index 0. Drop --index-base 1")
        return requested_base
    if is_base_assumed and uses_index_0 and max_index != schema.n_features:
        raise ValueError(
            "it uses index 0, and the training file did not. Give --index-base 0 if that is the "
            "training file's index 1, or --index-base 1 if both number their columns alike"
        )
    if schema.is_libsvm or max_index < 0:
        return schema.index_base
    if uses_index_0:
        return 0
    if max_index == schema.n_features:
        return 1
    raise ValueError(
        f"its indices, {indices.min():,} to {max_index:,}, do not show whether the model's first "
        "feature has index 0 or 1. Give --index-base 0 or --index-base 1"
    )


def _parse_rows(rows: _Rows, other_remedy: str = "") -> sparse.csr_matrix:
    """Return the values of `rows`, with the file's indices as column indices."""
    if not rows:
        raise ValueError("it has no rows. Check that this is the right file")
    content = io.BytesIO("\n".join(text for _, text in rows).encode())
    load_svmlight_file = load_module("sklearn.datasets").load_svmlight_file
    try:
        values, labels = load_svmlight_file(content, zero_based=True)
        if not (np.isfinite(values.data).all() and np.isfinite(labels).all()):
            raise ValueError("a value is NaN or infinite")
        if values.shape[1] > MAX_FEATURE_INDEX + 1:
            raise OverflowError
        return values
    except OverflowError:
        cause = f"an index is over the limit of {MAX_FEATURE_INDEX:,}"
    except ValueError as error:
        cause = str(error).rstrip(".")[:100]
    if len(rows) > 1:  # scikit-learn does not report the line, so find it by bisection
        _parse_rows(rows[: len(rows) // 2], other_remedy)
        _parse_rows(rows[len(rows) // 2 :], other_remedy)
    line, text = rows[0]
    raise ValueError(
        f"line {line}, {quote_cell(text)}: {cause}. Write a number, then index:value pairs with "
        f"rising indices{other_remedy}"
    )
