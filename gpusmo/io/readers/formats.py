"""Detecting the format of a file from its content, and calling its reader."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpusmo.io.readers.builtin_datasets import BUILTIN_DATASET_NAMES, load_builtin_dataset
from gpusmo.io.readers.column import Column, format_values
from gpusmo.io.readers.dataset import Dataset, ReaderOptions, Schema
from gpusmo.io.readers.delimited import DELIMITERS, read_delimited
from gpusmo.io.readers.idx import find_label_file, parse_idx, read_idx
from gpusmo.io.readers.input_file import InputFile, raise_if_web_page
from gpusmo.io.readers.libsvm_text import looks_like_libsvm, read_libsvm
from gpusmo.io.readers.numpy_files import read_npy, read_npz
from gpusmo.io.readers.parquet import read_parquet
from gpusmo.io.readers.table import Table, parse_columns
from gpusmo.io.readers.workbook import convert_sheet

FORMATS = ("table", "libsvm", "excel", "parquet", "npy", "npz", "idx")
LABEL_COUNT_ADVICE = "Give one label for each row; for one-hot labels, save y.argmax(axis=1)"
# The first bytes of each format. Those that are not in FORMATS are detected only to name them in
# an error. A file that matches none is LIBSVM text or a table.
_SIGNATURES = {
    "npy": rb"\x93NUMPY",
    "npz": rb"PK\x03\x04.{26}[ -~\x80-\xff]+\.npy",
    "excel": rb"PK\x03\x04.{26}(\[Content_Types|_rels/|xl/|docProps/|mimetype)|\xd0\xcf\x11\xe0",
    "parquet": rb"PAR1\x15",
    "idx": rb"\0\0",
    "a zip archive": rb"PK\x03\x04",
    "a tar archive": rb".{257}ustar",
    "a MATLAB file": rb"MATLAB \d",
    "an HDF5 file": rb"\x89HDF",
    "a Feather file": rb"ARROW1",
    "a pickle": rb"\x80[\x02-\x05]",
    "JSON": rb'\s*(\[\s*[\[{]|{\s*")',
    "an ARFF file": rb"(%[^\n]*\n|\s)*+(?i:@relation)",
    "a LIBSVM model": rb"svm_type ",
    "a gpusmo model": rb"\x89GSMO",
}
_DETECTION_BYTES = 1 << 16


def is_builtin_dataset(source: str) -> bool:
    return source in BUILTIN_DATASET_NAMES and not Path(source).is_file()


def read_file(
    options: ReaderOptions, schema: Schema | None, delimiters: str = DELIMITERS
) -> Table | Dataset:
    """Read a file or a built-in data set; given a `schema`, its test split if it has one."""
    source = options.source
    if is_builtin_dataset(source):
        builtin = load_builtin_dataset(source)
        X, y = (builtin.X_test, builtin.y_test) if schema else (builtin.X, builtin.y)
        return _build_array_table(source, options, X, y, has_test_split=True)
    if source != "-" and not Path(source).exists():
        names = ", ".join(BUILTIN_DATASET_NAMES)
        raise ValueError(f"{source} does not exist. Give a file, or one of {names}.")
    file = InputFile.from_source(source)
    file_format = options.format or _detect_format(file, schema)
    if file_format == "table":
        return read_delimited(file, options, schema, delimiters)
    with file.open_stream("LIBSVM text" if file_format == "libsvm" else file_format) as stream:
        if file_format == "libsvm":
            return read_libsvm(file.name, stream, options, schema)
        if file_format == "parquet":
            return read_parquet(file.name, file.to_arrow_file(stream), options)
        if file_format == "npy":
            return _build_array_table(file.name, options, read_npy(stream))
        if file_format == "npz":
            arrays = read_npz(stream, prefer_test_split=schema is not None)
            return _build_array_table(file.name, options, *arrays)
        if file_format == "idx":
            X = parse_idx(stream, options.limit)
            labels_path = find_label_file(Path(source))
            labels = read_idx(labels_path) if labels_path else None
            if labels is not None and options.limit is not None:
                labels = labels[: len(X)]
            return _build_array_table(file.name, options, X, labels)
        csv_content, decimal_mark = convert_sheet(stream, options.sheet, options.decimal)
    options = replace(options, delimiter=",", encoding="utf-8", decimal=decimal_mark)
    return read_delimited(InputFile(file.name, csv_content), options, schema, ",")


def _detect_format(file: InputFile, schema: Schema | None) -> str:
    with file.open_stream() as stream:
        first_bytes = stream.read(_DETECTION_BYTES)
        raise_if_web_page(first_bytes)
        for name, signature in _SIGNATURES.items():
            if re.match(signature, first_bytes, re.DOTALL):
                if name not in FORMATS:
                    raise ValueError(f"it is {name}. Give the data as CSV, Parquet or .npy")
                return name
    return "libsvm" if looks_like_libsvm(first_bytes, schema) else "table"


def _build_array_table(
    source: str,
    options: ReaderOptions,
    X: np.ndarray,
    y: np.ndarray | None = None,
    has_test_split: bool = False,
) -> Table:
    """Return a table of the first `options.limit` items of `X`, each flattened to a row."""
    if not X.size or not X.ndim or X.dtype.kind not in "biufUS":
        raise ValueError(f"it holds {X.dtype} values of shape {X.shape}, and no rows of numbers")
    if y is not None and y.size != len(X):
        raise ValueError(f"it has {y.size:,} labels for {len(X):,} rows. {LABEL_COUNT_ADVICE}")
    rows = X.reshape(len(X), -1)[: options.limit]
    rows = rows.astype(X.dtype.newbyteorder("="), copy=options.limit is not None)
    labels = None if y is None else format_values(y.ravel()[: options.limit])
    if rows.dtype.kind in "US":  # text, such as labels
        text_columns = [pa.array(format_values(cells)) for cells in rows.T]
        return Table(source, parse_columns(text_columns, None, options), labels=labels)
    columns = [
        Column(cells, index, None, options.missing_values) for index, cells in enumerate(rows.T)
    ]
    return Table(source, columns, array=rows, labels=labels, has_test_split=has_test_split)
