"""The inputs and the result of reading a data file: `ReaderOptions`, `Schema` and `Dataset`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from gpusmo.io.readers.number_formats import NumberFormat


@dataclass(frozen=True)
class ReaderOptions:
    """The user's options. A column is given as `first`, `last`, a name or a number from 1."""

    source: str  # a file, a built-in data set, or "-" for standard input
    task: str = "classification"  # or "regression", "one-class" or "multi-label"
    limit: int | None = None
    label_column: str | None = None
    labels: str | None = None  # the path of a separate label file
    ignore: tuple[str, ...] = ()
    id_column: str | None = None
    categorical: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    weights: str | None = None
    groups: str | None = None
    time_column: str | None = None
    missing_values: tuple[str, ...] | None = None  # besides the empty cell; None is the default
    format: str | None = None  # this and the next four are detected from the content if None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    index_base: int | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    precomputed: bool = False  # the rows are kernel values
    classes: tuple[str, ...] = ()  # labels that are known to occur
    for_scoring: bool = False  # every row has a label; otherwise a later file may have none


@dataclass
class Schema:
    """The structure of the training file, by which every later file is parsed.

    The `encoder` of a table holds each feature's type, number format and training range.
    """

    n_features: int  # the columns in use, before any of them become indicators
    feature_names: list[str] | None = None
    label_name: str | None = None
    label_index: int | None = None  # among the features and the label
    ignored_indices: list[int] = field(default_factory=list)  # the file's other columns
    index_base: int = 1  # of LIBSVM text
    is_libsvm: bool = False
    encoder: Any = None  # the `TableEncoder` of a table; untyped, since its module imports this
    label_format: NumberFormat | None = None  # of a regression target
    scales_extra_columns: bool = False  # a scaler passes on LIBSVM columns that training lacked

    @property
    def column_count(self) -> int:
        """The number of columns in the training file."""
        label_count = 0 if self.label_index is None else 1
        return self.n_features + label_count + len(self.ignored_indices)


@dataclass
class Dataset:
    """The rows and labels of a file, with what the command line reports about it."""

    source: str
    X: Any  # a matrix, with NaN for a missing value; or an Arrow table if it has categories
    labels: Any  # strings, spelled as in the file and empty where a row has none; or None
    schema: Schema
    label_origin: str = "where the format keeps it"
    notes: list[str] = field(default_factory=list)
    ids: pa.Array | None = None
    weights: np.ndarray | None = None
    features: list[str | int] | None = None  # by name, or by number from 1; None for LIBSVM text
    excluded_columns: dict[str | int, str] = field(default_factory=dict)  # with the reason for each
    has_test_split: bool = False
    is_multi_label: bool = False  # if so, a row's labels are joined by commas
    # The values of the LIBSVM indices that training lacked, with a column for each that occurs.
    extra_columns: sparse.csr_matrix | None = None
    number_formats: list[NumberFormat] = field(default_factory=list)  # of the numeric features
    has_exact_labels: bool = False  # spellings such as 1.1 and 1.10 are different classes
    # Each row's group index, by column: that of --groups, or else each repeated identifier.
    groups: dict[str | int, np.ndarray] = field(default_factory=dict)
    time_ranks: np.ndarray | None = None  # of each row, among the values of --time-column
