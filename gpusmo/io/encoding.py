"""From the columns of a table to a matrix of numbers, as a scikit-learn transformer."""

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.base import TransformerMixin
from sklearn.utils import gen_batches
from sklearn.utils.validation import check_is_fitted

from gpusmo.estimators.pickling import VersionedEstimator
from gpusmo.io.readers.categories import fold_case, match_categories, merge_spellings
from gpusmo.io.readers.cell_parsing import fill_empty_names, format_list, strip_cell
from gpusmo.io.readers.column import Cells, Column, find_distinct_values, map_in_threads
from gpusmo.io.readers.column_types import MAX_CATEGORY_COUNT
from gpusmo.io.readers.missing_codes import MIN_CHECKED_ROW_COUNT
from gpusmo.io.readers.number_formats import NumberFormat
from gpusmo.io.readers.table import Table, match_names

MIN_PIXEL_COLUMN_COUNT = 64  # a matrix with at least this many columns, all bytes, stays uint8
# Results of `encode_categories` that are no index.
UNSEEN_CATEGORY = -1
MISSING_CATEGORY = -2
_BLOCK_VALUE_COUNT = 1 << 19  # transposed at a time, so that they stay in the CPU cache


class TableEncoder(TransformerMixin, VersionedEstimator):
    """Fill missing numbers with the training median, and turn categories into indicators.

    It is the first step of every model that ``gpusmo train`` fitted to a table, and holds that
    table's schema. The result has the numeric columns first, and then each categorical column's
    indicators. A missing or unseen category matches none of them.

    Parameters
    ----------
    columns : tuple of str, default=None
        The columns to take from a data frame, in any order and letter case. If None, they are
        those that `fit` saw. The columns of an array are taken in their order.
    categorical : tuple of int, default=()
        The positions, among those columns, of the ones that hold categories, in ascending order.
    missing_values : tuple of str, default=None
        The codes of a missing value besides null, NaN and "", as for ``--missing``. None stands
        for the command line's default list.

    Attributes
    ----------
    n_features_in_ : int
        The number of columns taken.
    feature_names_in_ : ndarray of str
        Their names, if they have any.
    medians_ : list of float
        One for each numeric column.
    number_formats_ : list of tuple of str
        Each numeric column's decimal mark, thousands separator and unit, with "" for none. They
        decide how later text such as "1,234" is read.
    ranges_ : list of tuple of float
        Each numeric column's minimum and maximum.
    magnitudes_ : list of float
        Each numeric column's median absolute value, zeros excluded.
    present_fractions_ : list of float
        For every column, the fraction of rows that have a number or one of its `categories_`.
    categories_ : list of list of str
        The values of each categorical column, at most its 200 most frequent.

    Examples
    --------
    >>> from gpusmo.io.encoding import TableEncoder
    >>> table = {"colour": ["red", "blue", "red"], "age": [30, None, 50], "id": [1, 2, 3]}
    >>> TableEncoder(("colour", "age"), categorical=(0,)).fit_transform(table).tolist()
    [[30.0, 0.0, 1.0], [40.0, 1.0, 0.0], [50.0, 0.0, 1.0]]
    """

    # Pickles store every instance attribute by name, so none may be renamed.
    _pickle_version = 2
    feature_names_in_: np.ndarray
    # Encoders that release 0.3 saved lack these.
    missing_values: tuple[str, ...] | None = None
    number_formats_: list[tuple[str, ...]] | None = None
    ranges_: list[tuple[float, ...]] | None = None
    magnitudes_: list[float] | None = None
    present_fractions_: list[float] | None = None

    def __init__(
        self,
        columns: tuple[str, ...] | None = None,
        categorical: tuple[int, ...] = (),
        missing_values: tuple[str, ...] | None = None,
    ) -> None:
        self.columns = columns
        self.categorical = categorical
        self.missing_values = missing_values

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the medians, the categories, and the format and range of each number.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or 2D array
            The training rows.
        y : None
            Not used.

        Returns
        -------
        TableEncoder
            This encoder, fitted.

        Examples
        --------
        >>> from gpusmo.io.encoding import TableEncoder
        >>> TableEncoder().fit([[1], [None], [4]]).medians_
        [2.5]
        """
        if hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        names, arrays = self._select_columns(X)
        self.n_features_in_ = len(arrays)
        self.number_formats_ = None  # those of an earlier fit must not affect parsing
        if names := list(self.columns or names):
            self.feature_names_in_ = np.array(names, object)
        numeric = self._parse_numbers(arrays)
        categorical = [arrays[index] for index in self.categorical]
        row_count = len(arrays[0])

        self.number_formats_ = [tuple(column.number_format) for column in numeric]
        numbers = (column.numbers for column in numeric)
        summaries = map_in_threads(_summarize_numbers, numbers, row_count=row_count)
        self.medians_ = [summary.median for summary in summaries]
        self.ranges_ = [(summary.low, summary.high) for summary in summaries]
        self.magnitudes_ = [summary.magnitude for summary in summaries]
        category_counts = map_in_threads(self._count_categories, categorical, row_count=row_count)
        self.categories_ = [sorted(sorted(counts), key=str.casefold) for counts in category_counts]

        present_counts = [summary.row_count for summary in summaries]
        for index, counts in zip(self.categorical, category_counts, strict=True):
            present_counts.insert(index, sum(counts.values()))
        self.present_fractions_ = [count / row_count for count in present_counts]
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Encode the rows.

        Parameters
        ----------
        X : data frame, Arrow table, dict of columns or 2D array
            Raw rows.

        Returns
        -------
        ndarray of shape (n_samples, n_numeric_columns + n_indicators)
            The numbers, and then the indicators.

        Examples
        --------
        >>> from gpusmo.io.encoding import TableEncoder
        >>> encoder = TableEncoder(categorical=(0,)).fit([["red"], ["blue"]])
        >>> encoder.transform([["Red"], ["green"]]).tolist()
        [[0.0, 1.0], [0.0, 0.0]]
        """
        check_is_fitted(self)
        if self._is_encoded(X):
            return X
        _, arrays = self._select_columns(X)
        if len(arrays) != self.n_features_in_:
            raise ValueError(
                f"X has {len(arrays)} features, but the model is expecting {self.n_features_in_}."
            )
        numeric = self._parse_numbers(arrays)
        self._warn_fractions(numeric)
        categorical = [arrays[index] for index in self.categorical]
        category_indices = map_in_threads(
            encode_categories,
            categorical,
            self.categories_,
            repeat(self.missing_values),
            row_count=len(arrays[0]),
        )
        for cells, indices in zip(categorical, category_indices, strict=True):
            _warn_rounded_codes(cells, indices)
        numbers = [column.numbers for column in numeric]
        category_counts = list(map(len, self.categories_))
        return build_matrix(numbers, self.medians_, category_indices, category_counts)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the columns that `transform` gives.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The names of the columns taken. By default they are `feature_names_in_`, or else x0,
            x1 and so on.

        Returns
        -------
        ndarray of str
            The numeric columns, and then ``COLUMN_CATEGORY`` for each indicator.

        Examples
        --------
        >>> from gpusmo.io.encoding import TableEncoder
        >>> encoder = TableEncoder(categorical=(0,)).fit({"colour": ["red"], "age": [30]})
        >>> encoder.get_feature_names_out().tolist()
        ['age', 'colour_red']
        """
        check_is_fitted(self)
        names = self._get_names() or [f"x{index}" for index in range(self.n_features_in_)]
        if input_features is not None and self._get_names():
            # An earlier step may give them in another order, or give more.
            _match_columns(names, list(input_features))
        elif input_features is not None:
            names = list(input_features)
            if len(names) != self.n_features_in_:
                raise ValueError(
                    f"input_features should have length equal to the number of features "
                    f"({self.n_features_in_}); got {len(names)}."
                )
        numeric = [name for index, name in enumerate(names) if index not in self.categorical]
        indicators = [
            f"{names[index]}_{category}"
            for index, categories in zip(self.categorical, self.categories_, strict=True)
            for category in categories
        ]
        return np.array(numeric + indicators, object)

    def _get_names(self) -> list[str]:
        return list(self.columns or getattr(self, "feature_names_in_", ()))

    def _is_encoded(self, X: Any) -> bool:
        """Return whether `X` is a matrix that needs no change, or that only the next step reads."""
        if self.categorical or _get_column_keys(X) or getattr(X, "ndim", 0) != 2:
            return False
        if not isinstance(X, np.ndarray):  # sparse, on a GPU, or in Dask
            return True
        is_pixels = X.dtype == np.uint8 and X.shape[1] >= MIN_PIXEL_COLUMN_COUNT
        if self.missing_values or X.shape[1] != self.n_features_in_:
            return False
        return is_pixels or (X.dtype.kind == "f" and bool(np.isfinite(X).all()))

    def _select_columns(self, X: Any) -> tuple[list[str], list[Cells]]:
        """Return the names, if `X` has any, and the cells of the columns that are taken."""
        keys = _get_column_keys(X)
        if sparse.issparse(X) or not (keys or np.ndim(X) == 2):
            raise ValueError("This model needs the rows of a table: a data frame or a 2D array.")
        if not keys:
            return [], list(map(_convert_cells, np.asarray(X, getattr(X, "dtype", object)).T))
        has_names = any(isinstance(key, str) for key in keys)
        has_names = has_names and keys != make_placeholder_names(len(keys))
        if has_names and self._get_names():
            keys = _match_columns(self._get_names(), keys)
        X = X.to_arrow() if hasattr(X, "to_arrow") else X  # Polars and cuDF
        names = fill_empty_names(list(map(str, keys))) if has_names else []
        return names, [_convert_cells(X[key]) for key in keys]

    def _parse_numbers(self, arrays: list[Cells]) -> list[Column]:
        """Return the numeric columns. Text is read by `number_formats_`, once there are any."""
        names = self._get_names() or [""] * len(arrays)
        columns = [
            Column(cells, index, names[index], self.missing_values)
            for index, cells in enumerate(arrays)
            if index not in self.categorical
        ]
        table = Table("X", columns)
        for position, column in enumerate(table.columns):
            table.validate_cells(~np.isinf(column.numbers), column, "is no finite number")
            formats = self.number_formats_ if column.is_text else None
            table.parse_numbers(column, NumberFormat(*formats[position]) if formats else None)
        return table.columns

    def _warn_fractions(self, columns: list[Column]) -> None:
        """Warn of a column that was written as 50% in training, and now seems to hold 0.5."""
        training_statistics = zip(self.number_formats_ or (), self.magnitudes_ or (), strict=False)
        for column, (number_format, magnitude) in zip(columns, training_statistics, strict=False):
            is_percent = NumberFormat(*number_format).unit == "%"
            if not is_percent or column.is_text or len(column.numbers) < MIN_CHECKED_ROW_COUNT:
                continue
            if 0 < np.fmax.reduce(np.abs(column.numbers), initial=0) <= min(1, magnitude / 20):
                warnings.warn(
                    f"X, {column.title}, seems to hold fractions, and the training table had "
                    "percentages. If 0.5 stands for 50%, multiply the column by 100.",
                    stacklevel=2,
                )

    def _count_categories(self, cells: Cells) -> dict[str, int]:
        """Return the row count of each of the most frequent categories of `cells`."""
        texts, is_missing, text_indices = _find_distinct_texts(cells, self.missing_values)
        row_counts = np.where(is_missing, 0, np.bincount(text_indices, minlength=len(texts)))
        counts = Counter[str]()
        for text, row_count in zip(texts, row_counts, strict=True):
            counts[text] += int(row_count)
        totals = Counter[str]()
        for text, spelling in merge_spellings(+counts, fold_case).items():  # + drops the zeros
            totals[spelling] += counts[text]
        return dict(totals.most_common(MAX_CATEGORY_COUNT))


def make_placeholder_names(column_count: int) -> list[str]:
    """Return names for an Arrow table that has none. `TableEncoder` takes it by position."""
    return [f"#{index}" for index in range(column_count)]


def build_matrix(
    numbers: list[np.ndarray],
    medians: list[float] | float = np.nan,
    category_indices: Sequence[np.ndarray] = (),
    category_counts: Sequence[int] = (),
) -> np.ndarray:
    """Return the columns `numbers` with `medians` for NaN, followed by the indicators.

    A categorical column has an array in `category_indices`, and as many indicators as its entry
    in `category_counts`.
    """
    dtypes = {column.dtype.name for column in numbers}
    is_pixels = dtypes == {"uint8"} and len(numbers) >= MIN_PIXEL_COLUMN_COUNT
    if is_pixels:
        dtype = "uint8"
    elif dtypes - {"uint8"} == {"float32"}:
        dtype = "float32"
    else:
        dtype = "float64"
    offsets = np.cumsum([len(numbers), *category_counts])
    pa.default_memory_pool().release_unused()  # the file's text, before allocating the matrix
    row_count = len(numbers[0] if numbers else category_indices[0])
    X = np.zeros((row_count, offsets[-1]), dtype)

    def fill_rows(rows: slice) -> None:
        block = np.array([column[rows] for column in numbers], dtype).T
        X[rows, : len(numbers)] = block if is_pixels else np.where(np.isnan(block), medians, block)
        for offset, indices in zip(offsets, category_indices, strict=False):
            has_category = indices[rows] >= 0
            X[rows][has_category, offset + indices[rows][has_category]] = 1

    batches = gen_batches(len(X), max(1000, _BLOCK_VALUE_COUNT // X.shape[1]))
    map_in_threads(fill_rows, batches, row_count=len(X))
    return X


def encode_categories(
    cells: Cells, categories: list[str], missing_values: tuple[str, ...] | None
) -> np.ndarray:
    """Return each row's index in `categories`, or `UNSEEN_CATEGORY` or `MISSING_CATEGORY`."""
    texts, is_missing, text_indices = _find_distinct_texts(cells, missing_values)
    category_indices = np.where(is_missing, MISSING_CATEGORY, match_categories(texts, categories))
    return category_indices.astype(np.int16)[text_indices]


def compute_magnitude(numbers: np.ndarray) -> float:
    """Return the median absolute value of `numbers`, without zeros and NaN; 0 if none is left."""
    magnitudes = np.abs(numbers, dtype=np.float64)
    magnitudes = magnitudes[magnitudes > 0]
    return float(np.median(magnitudes, overwrite_input=True)) if len(magnitudes) else 0.0


class _NumberSummary(NamedTuple):
    row_count: int
    median: float = 0.0
    low: float = 0.0
    high: float = 0.0
    magnitude: float = 0.0


def _summarize_numbers(numbers: np.ndarray) -> _NumberSummary:
    present = numbers[~np.isnan(numbers)]
    if not len(present):
        return _NumberSummary(0)
    median = float(np.median(present, overwrite_input=True))
    low, high = float(present.min()), float(present.max())
    magnitude = median if low > 0 else compute_magnitude(present)
    return _NumberSummary(len(present), median, low, high, magnitude)


def _warn_rounded_codes(cells: Cells, category_indices: np.ndarray) -> None:
    """Warn if unseen `cells` are floats too large to be exact, as pandas reads long codes."""
    if isinstance(cells, np.ndarray):
        is_float = cells.dtype.kind == "f"
    else:
        is_float = pa.types.is_floating(cells.type)
    is_unseen = category_indices == UNSEEN_CATEGORY
    if is_float and (np.abs(np.asarray(cells, float)[is_unseen]) >= 2**53).any():
        warnings.warn(
            "X has codes of 16 or more digits as floats, which rounds them, so they match no "
            "category. Read the column as text, as with dtype=str in pandas.",
            stacklevel=3,
        )


def _find_distinct_texts(
    cells: Cells, missing_values: tuple[str, ...] | None
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the distinct texts of `cells`, which of them are missing, and each row's index."""
    values, value_indices = find_distinct_values(cells)
    is_missing = np.isnan(Column(values, missing_values=missing_values).numbers)
    return list(map(strip_cell, values.to_pylist())), is_missing, value_indices


def _get_column_keys(X: Any) -> list[Any]:
    return list(getattr(X, "column_names", getattr(X, "columns", X if isinstance(X, dict) else [])))


def _match_columns(names: list[str], keys: list[Any]) -> list[Any]:
    key_names = fill_empty_names(list(map(str, keys)))
    matched_keys, unmatched_names = match_names(
        fill_empty_names(names), zip(key_names, keys, strict=True)
    )
    if unmatched_names:
        raise ValueError(
            f"X lacks the column(s) {format_list(unmatched_names)} of the training table."
        )
    return matched_keys


def _convert_cells(values: Any) -> Cells:
    is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "iuf"
    if is_numeric or isinstance(values, pa.ChunkedArray):
        return values
    with suppress(pa.ArrowException, OverflowError):  # Python objects of several types
        return pa.array(values, from_pandas=True)
    return pa.array([None if _is_null(value) else str(value) for value in values], pa.string())


def _is_null(value: object) -> bool:
    return not isinstance(value, str) and str(value) in ("None", "nan", "<NA>")
