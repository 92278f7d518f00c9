"""Data files with LIBSVM's meaning: no scaling, and a feature's index is its column."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from gpusmo.io.converters.libsvm_export import parse_integer_labels
from gpusmo.io.readers.input_file import InputFile
from gpusmo.io.readers.libsvm_text import read_indexed_rows


@dataclass(frozen=True)
class TrainingData:
    X: Any  # CSR rows, or a dense kernel matrix
    y: np.ndarray  # for a classifier, indices into `labels`
    labels: list[int] | None  # of the classes, in LIBSVM's order
    serial_numbers: np.ndarray | None  # for a kernel matrix: each row's value at index 0


def read_data_file(path: str, encoding: str) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Return the rows of the file at `path`, and their labels."""
    with InputFile.from_source(path).open_stream("LIBSVM text") as stream:
        return read_indexed_rows(stream, encoding)


def read_training_data(
    path: str, encoding: str, *, has_classes: bool, is_precomputed: bool
) -> TrainingData:
    X, y = read_data_file(path, encoding)
    labels = serial_numbers = None
    if has_classes:
        labels, y = _encode_labels(y, path)
    if is_precomputed:
        serial_numbers = _get_serial_numbers(X, path)
        X = X[:, serial_numbers].toarray()
    return TrainingData(X, y, labels, serial_numbers)


def _encode_labels(y: np.ndarray, path: str) -> tuple[list[int], np.ndarray]:
    """Return the labels in LIBSVM's order, and each row's index into them.

    That is the order of first appearance, except that +1 precedes -1 if there is no other label.
    """
    values, first_indices, value_indices = np.unique(y, return_index=True, return_inverse=True)
    order = np.array([1, 0]) if values.tolist() == [-1, 1] else np.argsort(first_indices)
    labels = parse_integer_labels(values[order])
    if labels is None:
        raise ValueError(
            f"{path} has labels that are not 32-bit integers, and so are no classes. "
            "For regression, give -s 3 or -s 4."
        )
    if len(labels) == 1:
        raise ValueError(
            f"Every label in {path} is {labels[0]}, and classification needs two classes. "
            "For a one-class SVM, give -s 2."
        )
    return labels, np.argsort(order)[value_indices]


def _get_serial_numbers(X: sparse.csr_matrix, path: str) -> np.ndarray:
    """Return the index at which each row of a kernel matrix has its kernel value with itself."""
    values = X[:, [0]].toarray().ravel()
    is_valid = (values >= 1) & (values < X.shape[1]) & (values % 1 == 0)
    if not is_valid.all():
        raise ValueError(
            f"With -t 4, each row starts with 0:N, for a serial number N from 1 to the last index, "
            f"{X.shape[1] - 1:,}. Row {np.argmin(is_valid) + 1:,} of {path} does not."
        )
    return values.astype(np.int64)
