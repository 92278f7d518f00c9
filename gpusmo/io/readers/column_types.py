"""The type of a column of a training table, decided from all its cells."""

import re
from enum import StrEnum

import numpy as np
import pyarrow.compute as pc

from gpusmo.io.readers.column import Column, find_distinct_values

MAX_CATEGORY_COUNT = 200  # of one column; only its most frequent values get an indicator
# This many distinct texts are categories even in a short table, or if they look like quantities.
MAX_DISCRETE_VALUE_COUNT = 12
_MIN_COUNTER_LENGTH = 10  # fewer consecutive or distinct numbers may be chance

# A name decides the type only together with the values. pandas and R give their index no name.
_ID_NAME = re.compile(
    r"^(Unnamed: \d+)?$|(^|[\W_])(?i:id|uuid|guid)s?$|^(?i:id)[\W_]|[a-z]I[dD]$"
    r"|(?i:(cust(omer)?|client|user|patient|subject|person|member|account|session)id)$"
)
_SERIAL_NAME = re.compile(
    r"(?i)(^|[\W_])(key|no|nr|number)\.?$|^(index|row(name)?s?)$"
    r"|(?<!pa|ac|lu|ip)(?<!b)id$"  # orderid, but not paid, acid, fluid, lipid or bid
)
_DATE_NAME = re.compile(r"(?i)(^|[\W_])(date|datetime|timestamp)($|[\W_])|(?-i:[a-z]Date)")

_DAY = r"(0?[1-9]|[12]\d|3[01])"
_MONTH = r"(0?[1-9]|1[0-2])"
_MONTH_NAME = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME_OF_DAY = r"([01]?\d|2[0-4]):[0-5]\d"
_DATE = (
    rf"(?i)^(\d{{4}}[-/.]{_MONTH}[-/.]{_DAY}|{_DAY}[-/.]{_DAY}[-/.](\d\d){{1,2}}"
    rf"|(19|20)\d\d[-/]{_MONTH}$|{_TIME_OF_DAY}"
    rf"|(\w+,? )?(\d\d?[-. ]*{_MONTH_NAME}|{_MONTH_NAME}\.? \d\d?)[-,. ]+(\d\d){{1,2}})(\D|$)"
)
_COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?$"
_EPOCH_RANGE = 1e9, 2.2e9  # seconds from 2001 to 2039
# Numbers with extra characters: 12 kg, ~5, '7.
_SIGNS = r"[\p{Sc}('\"<>~+\-\x{2212} ]*"
_QUANTITY = rf"(?i)^(true|false|-?inf|{_SIGNS}[.,]?\d[\d.,'\pZ]*(e.?\d+)?\D{{0,8}})$"
_INTERVAL = r"^([<>\x{2264}\x{2265}]=? ?[\d.,]+|[\d.,]+ ?\+|\d+ ?- ?\d+)$"  # <1, 3+, 2-4
_SPREADSHEET_ERROR = r"^#[A-Z][A-Z/0_]+[!?]$"  # #DIV/0!, #NAME?


class ColumnType(StrEnum):
    NUMBERS = "numbers"
    CATEGORIES = "categories"
    IDENTIFIER = "identifier"
    GROUP = "repeated identifier"
    TEXT = "free text"
    DATE = "date or time"
    EMPTY = "empty"


IDENTIFIER_TYPES = (ColumnType.IDENTIFIER, ColumnType.GROUP)


def infer_column_type(column: Column) -> ColumnType:
    """Return the type of `column`. Numbers with a few invalid cells are NUMBERS, and fail later."""
    name = "?" if column.name is None else column.name
    is_present = ~np.isnan(column.numbers)
    row_count = int(is_present.sum())
    if not row_count:
        return ColumnType.EMPTY
    text_type = (
        _infer_text_type(column, is_present)
        if column.is_text and column.has_non_numeric_cells()
        else None
    )
    if text_type == ColumnType.DATE or (_DATE_NAME.search(name) and _holds_numeric_dates(column)):
        return ColumnType.DATE
    if _ID_NAME.search(name) and column.is_integer_valued():
        distinct_count = _count_distinct_values(column, is_present)
        if distinct_count == row_count:
            return ColumnType.IDENTIFIER
        has_few_values = distinct_count <= min(MAX_DISCRETE_VALUE_COUNT, row_count / 2)
        return ColumnType.CATEGORIES if has_few_values else ColumnType.GROUP
    if text_type:
        return text_type
    value_range = float(np.nanmax(column.numbers)) - float(np.nanmin(column.numbers))
    if (
        len(is_present) >= _MIN_COUNTER_LENGTH
        and (value_range == len(is_present) - 1 or _SERIAL_NAME.search(name))
        and column.is_integer_valued()
        and _count_distinct_values(column, is_present) == len(is_present)
    ):
        return ColumnType.IDENTIFIER
    return ColumnType.NUMBERS


def _count_distinct_values(column: Column, is_present: np.ndarray) -> int:
    numbers = column.numbers[is_present]
    if np.abs(numbers).max() < 2**53:  # exact in float64, and no text
        return len(pc.unique(numbers))
    values, value_indices = find_distinct_values(column.cells)
    return len(values.take(np.unique(value_indices[is_present])).unique())


def _holds_numeric_dates(column: Column) -> bool:
    """Return whether all cells are dates such as 20240131, or Unix times in one unit."""
    numbers = column.numbers[~np.isnan(column.numbers)]
    low, high = _EPOCH_RANGE
    if any(
        low * unit <= numbers.min() <= numbers.max() <= high * unit for unit in (1, 1e3, 1e6, 1e9)
    ):
        return True
    if not (column.is_integer_valued() and 1e7 < numbers.min() <= numbers.max() < 1e14):
        return False
    digits = pc.unique(numbers.astype(np.int64)).cast("string")
    return pc.all(pc.match_substring_regex(digits, _COMPACT_DATE)).as_py()


def _infer_text_type(column: Column, is_present: np.ndarray) -> ColumnType:
    values, value_indices = find_distinct_values(column.cells)
    counts = np.bincount(value_indices[is_present], minlength=len(values))
    is_number = np.bincount(value_indices[np.isfinite(column.numbers)], minlength=len(values)) > 0
    occurs = counts > 0
    values = values.filter(occurs)
    is_number = is_number[occurs]
    counts = counts[occurs]
    row_count = int(counts.sum())
    distinct_count = len(counts)

    def match_values(pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(values, pattern))

    # Dilutions such as 1:10 and 1:20 could each be a time of day, but not as an entire column.
    is_date = match_values(_DATE)
    if 2 * counts[is_date].sum() > row_count:
        are_ratios = match_values(r"^1:\d+$").all() or (match_values(r"^\d+:\d+$") & ~is_date).any()
        if not are_ratios:
            return ColumnType.DATE
    is_error = match_values(_SPREADSHEET_ERROR)
    if is_error.any() and (is_error | is_number).all():
        return ColumnType.NUMBERS

    text_counts = counts[~(is_number | match_values(_QUANTITY))]
    # Tickets, for example, of which some are all digits.
    are_codes = len(text_counts) > MAX_DISCRETE_VALUE_COUNT and 10 * text_counts.sum() > row_count
    is_mostly_numeric = 2 * text_counts.sum() < row_count or 2 * len(text_counts) < distinct_count
    if is_mostly_numeric and not are_codes:
        # 1, 2 and 3+ are categories, and so are "36 months" and "60 months". A typo is not.
        has_typo = is_number.any() and ((counts == 1) & ~is_number & ~match_values(_INTERVAL)).any()
        if has_typo or distinct_count > min(MAX_DISCRETE_VALUE_COUNT, row_count / 2):
            return ColumnType.NUMBERS
    has_repeats = distinct_count <= max(row_count / 2, min(MAX_DISCRETE_VALUE_COUNT, row_count - 1))
    is_covered = 2 * np.sort(counts)[-MAX_CATEGORY_COUNT:].sum() >= row_count
    return ColumnType.CATEGORIES if has_repeats and is_covered else ColumnType.TEXT
