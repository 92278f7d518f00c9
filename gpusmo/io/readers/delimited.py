"""Delimited tables: finding the records among titles, headers, blank rows, margins and totals."""

import csv
import math
import re
from contextlib import closing
from itertools import islice, takewhile, zip_longest
from statistics import mode
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpusmo.io.readers.cell_parsing import looks_numeric, strip_cell
from gpusmo.io.readers.csv_parser import CsvParser, count_nonempty_cells, select_delimiter
from gpusmo.io.readers.dataset import ReaderOptions, Schema
from gpusmo.io.readers.header import find_header_by_names, is_header
from gpusmo.io.readers.input_file import MAX_LINE_LENGTH, InputFile, read_lines
from gpusmo.io.readers.table import Table, parse_columns

DELIMITERS = "\t;,| "  # a tie goes to the earlier one
_MAX_COLUMN_COUNT = 100_000
_HEAD_ROW_COUNT = 30  # these rows decide the delimiter and the column count of the entire file
_HEADER_SAMPLE_CELL_COUNT = 20_000  # further cells with which the first row is compared
_TOTAL_HEADING = re.compile(r"(?i)\s*((grand )?totals?|sum):?\s*")
# A row of totals under any other heading is detected by its values.
_MIN_SUMMED_ROW_COUNT = 10
_MAX_SUMMED_COLUMN_COUNT = 6


class _TableLayout(NamedTuple):
    column_count: int
    start_line: int  # the first that may hold a record; lines are numbered from 1
    title_lines: list[int]
    names: list[str] | None
    header_cells: list[str] | None  # a later row with these cells is a repeated header


def read_delimited(
    file: InputFile, options: ReaderOptions, schema: Schema | None, delimiters: str
) -> Table:
    """Read a table whose delimiter is `options.delimiter`, or else one of `delimiters`."""
    parser = _create_parser(file, options, delimiters)
    layout = _detect_layout(parser, options, schema or Schema(n_features=0))
    # In a file to predict on, a row of empty cells is a record too.
    keeps_empty_rows = schema is not None and not options.for_scoring
    start_line = layout.start_line
    if keeps_empty_rows and layout.names is None:
        start_line = max(layout.title_lines, default=0) + 1

    def is_record(cells: list[str]) -> bool:
        if not (keeps_empty_rows or count_nonempty_cells(cells)):
            return False
        return list(map(strip_cell, cells)) != layout.header_cells

    columns = parser.read_columns(start_line, layout.column_count, options.limit, is_record)
    is_nonempty = _find_nonempty_rows(columns)
    is_repeated_header = _find_equal_rows(columns, layout.header_cells)
    record_rows = np.flatnonzero((is_nonempty | keeps_empty_rows) & ~is_repeated_header)
    record_count = len(record_rows)
    if not record_count:
        raise ValueError(f"{file.name} has a header and no rows. Check that it is the right file.")
    column_slice = _exclude_margins(columns, layout.names, schema)
    is_prefix = record_rows[-1] < record_count  # then a slice avoids the copy
    columns = [
        column[:record_count] if is_prefix else column.take(record_rows)
        for column in columns[column_slice]
    ]

    def locate_row(row: int) -> str:
        rows = parser.read_rows(start_line, layout.column_count)
        line, _ = next(islice(rows, record_rows[row], None))
        return f"line {line}"

    notes = [f"line {line} is a title" for line in layout.title_lines]
    if is_repeated_header.any():
        notes.append(f"{is_repeated_header.sum():,} line(s) repeat the header")
    table = Table(
        file.name,
        parse_columns(columns, layout.names and layout.names[column_slice], options),
        notes,
        locate_row,
        decimal=options.decimal,
        has_semicolons=parser.delimiter == ";",
    )
    trailing_empty_count = int(is_nonempty[record_rows][::-1].argmax())
    _raise_if_total_row(table, record_count - 1 - trailing_empty_count)
    return table


def _create_parser(file: InputFile, options: ReaderOptions, delimiters: str) -> CsvParser:
    csv.field_size_limit(MAX_LINE_LENGTH)
    with (
        file.open_stream("a table") as stream,
        closing(read_lines(stream, options.encoding)) as lines,
    ):
        nonempty_lines = (line for line in lines if line.strip(delimiters + '"\n'))
        sample = list(islice(nonempty_lines, _HEAD_ROW_COUNT))
    delimiter = options.delimiter or select_delimiter(sample, delimiters)
    return CsvParser(file, options.encoding, delimiter, max(map(len, sample), default=0))


def _detect_layout(parser: CsvParser, options: ReaderOptions, schema: Schema) -> _TableLayout:
    """Find the column count, the titles and the header, from the first nonempty rows."""
    nonempty_rows = (row for row in parser.read_rows() if count_nonempty_cells(row[1]))
    head = dict(islice(nonempty_rows, _HEAD_ROW_COUNT))  # the cells, by line number
    column_count = mode([*map(len, reversed(head.values())), 0])
    if not 0 < column_count <= _MAX_COLUMN_COUNT:
        cause = f"more columns than the limit, {_MAX_COLUMN_COUNT:,}" if column_count else "no rows"
        raise ValueError(f"{parser.file.name} has {cause}. Check that this is the right file.")

    complete_rows = {line: cells for line, cells in head.items() if len(cells) >= column_count}
    first_line = find_header_by_names(complete_rows, options, schema)
    first_line = first_line or _find_first_table_line(head, column_count)
    head.update(islice(nonempty_rows, _HEADER_SAMPLE_CELL_COUNT // column_count))
    first_row = list(map(strip_cell, head[first_line][:column_count]))
    table_rows = [cells for line, cells in head.items() if line >= first_line]
    head_columns = islice(zip_longest(*table_rows, fillvalue=""), column_count)
    column_samples = [[cell.strip() for cell in column[1:]] for column in head_columns]
    earlier_lines = [line for line in head if line < first_line]

    if is_header(first_row, column_samples, options, schema):
        names = [first_row[0].removeprefix("# "), *first_row[1:]]  # NumPy's header is a comment
        # Concatenated files repeat their header. A numeric one cannot be told from a record.
        is_numeric = all(map(looks_numeric, filter(None, first_row)))
        header_cells = first_row if column_count > 1 and not is_numeric else None
        return _TableLayout(column_count, first_line + 1, earlier_lines, names, header_cells)

    title_lines = list(takewhile(lambda line: _is_title(head[line], column_count), earlier_lines))
    if title_lines != earlier_lines:  # without a header, the other lines may be data
        return _TableLayout(column_count, earlier_lines[len(title_lines)], title_lines, None, None)
    last_title = head[title_lines[-1]] if title_lines else []
    if len(last_title) == column_count - 1 > 1 and options.header is None:
        # That is a header with one cell fewer. R gives the row names no heading, and other
        # programs end each record with a delimiter.
        names = list(map(strip_cell, last_title))
        names.insert(0 if first_row[-1] else column_count, "")
        return _TableLayout(column_count, first_line, title_lines[:-1], names, None)
    return _TableLayout(column_count, first_line, title_lines, None, None)


def _find_first_table_line(head: dict[int, list[str]], column_count: int) -> int:
    """Skip titles, which have another cell count or fill at most half of the columns."""
    later_rows = list(head.values())[len(head) // 2 :]
    max_title_cell_count = max(map(count_nonempty_cells, later_rows)) / 2
    candidates = {
        line: cells
        for line, cells in head.items()
        if len(cells) >= column_count and not count_nonempty_cells(cells[column_count:])
    }
    for line, cells in candidates.items():
        if count_nonempty_cells(cells) > max_title_cell_count or (cells[-1] and not cells[0]):
            return line
    return min(candidates)


def _is_title(cells: list[str], column_count: int) -> bool:
    if len(cells) == column_count:
        return False
    return cells[0].startswith("#") or not any(map(looks_numeric, cells))


def _exclude_margins(
    columns: list[pa.ChunkedArray], names: list[str] | None, schema: Schema | None
) -> slice:
    """Return the slice of `columns` within the empty ones that spreadsheets put around a table."""
    if schema and not names and len(columns) in (schema.n_features, schema.column_count):
        return slice(None)  # an empty column may be a feature
    nonempty_indices = [
        index
        for index, column in enumerate(columns)
        if (names and names[index]) or _find_nonempty_rows([column]).any()
    ]
    return slice(nonempty_indices[0], nonempty_indices[-1] + 1)


def _raise_if_total_row(table: Table, row: int) -> None:
    for column in table.columns[:2]:
        if _TOTAL_HEADING.fullmatch(str(column.cells[row])):
            texts = column.get_texts()
            is_total = texts == texts[row]
            is_category = is_total[:row].any()
            table.validate_cells(~is_total | is_category, column, "is a total. Delete that row")
    if _is_row_of_sums(table, row):
        raise table.make_error(
            f"{table.locate_row(row)} is the total of the rows above. Delete that row"
        )


def _is_row_of_sums(table: Table, row: int) -> bool:
    """Return whether several numbers of `row`, and most of them, are the sums of those above."""
    columns = [c.numbers for c in table.columns if 0 < abs(c.numbers[row]) < np.inf]
    columns = columns[:_MAX_SUMMED_COLUMN_COUNT]
    match_count = 0
    for numbers in columns:
        terms = numbers[:row][np.isfinite(numbers[:row])]
        is_sum = math.isclose(terms.sum(dtype=float), numbers[row], rel_tol=1e-5)
        if is_sum and np.count_nonzero(terms) >= _MIN_SUMMED_ROW_COUNT:
            match_count += 1
    return match_count > max(1, len(columns) / 2)


def _find_nonempty_rows(columns: list[pa.ChunkedArray]) -> np.ndarray:
    is_nonempty = np.zeros(len(columns[0]), bool)
    for column in columns:
        if is_nonempty.all():
            break
        has_text = pc.not_equal(pc.utf8_trim_whitespace(column), "")
        is_nonempty |= np.asarray(has_text.fill_null(False))
    return is_nonempty


def _find_equal_rows(columns: list[pa.ChunkedArray], cells: list[str] | None) -> np.ndarray:
    """Return a mask of the rows that have exactly these `cells`; of no row if that is None."""
    is_equal = np.full(len(columns[0]), cells is not None)
    for column, cell in zip(columns, cells or [], strict=False):
        rows = np.flatnonzero(is_equal)
        if not len(rows):
            break
        texts = pc.utf8_trim(column.take(rows).fill_null(""), " \t\"'")
        is_equal[rows] = np.asarray(pc.equal(texts, cell))
    return is_equal
