"""Ordering the values of `--time-column`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import product

import numpy as np
import pyarrow.compute as pc

from gpusmo.io.readers.column import Column, find_distinct_values
from gpusmo.io.readers.table import Table

_NUMERIC_DATE_FORMATS = [
    separator.join(fields)
    for separator in "/.-"
    for year in ("%Y", "%y")
    for fields in (("%d", "%m", year), ("%m", "%d", year), (year, "%m", "%d"))
]
_MONTH_NAME_FORMATS = ["%d {} %Y", "%d-{}-%Y", "%d-{}-%y", "{} %d, %Y", "{} %d %Y", "{} %Y"]
_DATE_FORMATS = [
    *_NUMERIC_DATE_FORMATS,
    "%Y-%m",
    "%Y/%m",
    "%m/%Y",
    "%m.%Y",
    "%m-%Y",
    "%d%m%Y",
    "%m%d%Y",
]
_DATE_FORMATS += [date.format(month) for date in _MONTH_NAME_FORMATS for month in ("%b", "%B")]
# Dates that are numbers too, in another order: 01.2024, and 31012024 with or without a leading 0.
_YEAR_LAST = r"^((0?[1-9]|1[0-2])\.|(0?[1-9]|[12]\d|3[01])(0[1-9]|[12]\d|3[01]))(19|20)\d\d$"
_TIME_FORMATS = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"]


def rank_times(table: Table, column: Column) -> np.ndarray:
    """Return each row's rank among the distinct times of `column`, which holds numbers or dates."""
    table.validate_cells(
        ~np.isnan(column.numbers), column, "is no time. Fill it in, or delete the row"
    )
    if column.has_non_numeric_cells():
        texts = column.get_texts()
    elif _holds_year_last_dates(column):
        texts = column.get_texts(lambda text: text if "." in text else text.zfill(8))
    else:
        return np.unique(table.parse_numbers(column), return_inverse=True)[1]
    values = list(dict.fromkeys(texts))
    rankings = []  # one for each format that parses all values
    parsed_count = 0  # the most leading values that any format parses
    for parse in _list_parsers():
        times: list[float] = []
        with suppress(ValueError, OverflowError):
            for value in values:
                time = parse(value)
                times.append(time.replace(tzinfo=time.tzinfo or UTC).timestamp())
            rankings.append(np.unique(times, return_inverse=True)[1])
        parsed_count = max(parsed_count, len(times))
        if rankings and parse == datetime.fromisoformat:
            break  # ISO 8601 is unambiguous
    if not rankings:
        cause = "is no number, or no date in the format of the column. Write it as 2024-01-31"
        table.validate_cells(texts != values[parsed_count], column, cause)
    if any(not np.array_equal(ranks, rankings[0]) for ranks in rankings):
        cause = "may have the day or the month first. Write the dates as 2024-01-31"
        raise table.make_error(f"{table.describe_cell(0, column)} {cause}")
    rank_by_text = dict(zip(values, rankings[0], strict=True))
    return np.array([rank_by_text[text] for text in texts])


def _holds_year_last_dates(column: Column) -> bool:
    values, _ = find_distinct_values(column.cells)
    return pc.all(pc.match_substring_regex(values, _YEAR_LAST)).as_py()


def _list_parsers() -> Iterator[Callable[[str], datetime]]:
    yield datetime.fromisoformat
    yield partial(_parse_time, _TIME_FORMATS)
    for date in _DATE_FORMATS:
        yield partial(_parse_time, [date, *map(" ".join, product([date], _TIME_FORMATS))])


def _parse_time(formats: list[str], text: str) -> datetime:
    for time_format in formats[:-1]:
        with suppress(ValueError):
            return datetime.strptime(text, time_format)
    return datetime.strptime(text, formats[-1])
