"""Splitting delimited text into cells, all of which stay text until `Column` parses them.

Arrow splits a well-formed file. Python's `csv` module reads the first rows, and rewrites a file
that Arrow cannot read or might misread, because only it reports the line on which a row starts.
"""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from gpusmo.io.readers.cell_parsing import looks_numeric
from gpusmo.io.readers.column import contains_bytes
from gpusmo.io.readers.input_file import MAX_LINE_LENGTH, InputFile, read_lines

# Arrow is slow on blocks of few lines, so the block size follows the line length.
_LINES_PER_BLOCK = 4000
_MIN_BLOCK_BYTES = 1 << 20
_MAX_BLOCK_BYTES = 1 << 28


@dataclass(frozen=True)
class CsvParser:
    file: InputFile
    encoding: str
    delimiter: str
    line_length: int  # the maximum among the first lines

    def read_rows(
        self, start_line: int = 1, column_count: int = 0
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the cells of each row from `start_line` on.

        Given `column_count`, empty cells beyond it are dropped, shorter blank rows are skipped,
        and any other row of another length is an error.
        """
        with self.file.open_stream("a table") as stream:
            reader = _create_reader(read_lines(stream, self.encoding), self.delimiter, strict=True)
            line = 1
            try:
                for cells in reader:
                    if column_count == 1 and not cells:
                        cells.append("")  # in a single column, a blank line is an empty cell
                    is_short = len(cells) < column_count
                    if line >= start_line and (not is_short or count_nonempty_cells(cells)):
                        if is_short or (
                            column_count and count_nonempty_cells(cells[column_count:])
                        ):
                            raise ValueError(
                                f"line {line} has {len(cells)} cell(s) where most have "
                                f"{column_count}. Correct or delete that line, or name another "
                                "--delimiter"
                            )
                        yield line, cells[: column_count or None]
                    line = reader.line_num + 1
            except csv.Error as error:
                raise ValueError(f"line {line} has a stray quote. Close or remove it") from error

    def read_columns(
        self,
        start_line: int,
        column_count: int,
        limit: int | None,
        is_record: Callable[[list[str]], bool],
    ) -> list[pa.ChunkedArray]:
        """Return the columns from `start_line` on, up to `limit` records, with null for empty."""
        names = list(map(str, range(column_count)))
        convert_options = ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        )
        if column_count > 1 and not limit:
            columns = self._read_with_arrow(start_line, names, convert_options)
            if columns is not None:
                return columns
        rows = (cells for _, cells in self.read_rows(start_line, column_count))
        rewritten_csv = encode_csv(chain([names], _limit_records(rows, limit, is_record)))
        return read_csv(
            pa.BufferReader(rewritten_csv),
            ReadOptions(block_size=MAX_LINE_LENGTH),
            ParseOptions(newlines_in_values=True),
            convert_options,
        ).columns

    def _read_with_arrow(
        self, start_line: int, names: list[str], convert_options: ConvertOptions
    ) -> list[pa.ChunkedArray] | None:
        """Return the columns, or None if Arrow rejects the file or may have misread it."""
        first_row = next(self.read_rows(start_line), None)
        if first_row is None:
            return None
        block_size = _LINES_PER_BLOCK * self.line_length
        read_options = ReadOptions(
            column_names=names,
            encoding=self.encoding,
            block_size=min(max(block_size, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES),
            skip_rows=first_row[0] - 1,
        )
        parse_options = ParseOptions(delimiter=self.delimiter)
        with self.file.open_stream() as stream, suppress(ValueError):
            source = self.file.to_arrow_file(stream)
            columns = read_csv(source, read_options, parse_options, convert_options).columns
            # Arrow accepts a stray quote, which puts a line break in a cell, and keeps the
            # byte-order mark of a later line.
            has_line_break = any(contains_bytes(column, b"\n") for column in columns)
            if not (has_line_break or contains_bytes(columns[0], codecs.BOM_UTF8)):
                return columns
        return None


def select_delimiter(lines: list[str], delimiters: str) -> str:
    """Return the delimiter that gives most `lines` one cell count; on a tie, most numbers."""
    rows_by_delimiter = {
        delimiter: [next(_create_reader([line], delimiter)) for line in lines]
        for delimiter in delimiters
    }

    def count_consistent_rows(delimiter: str) -> int:
        cell_counts = list(map(len, reversed(rows_by_delimiter[delimiter])))
        column_count = mode([*cell_counts, 0])
        return cell_counts.count(column_count) if column_count > 1 else 0

    def compute_numeric_fraction(delimiter: str) -> float:
        rows = rows_by_delimiter[delimiter]
        fraction = float(np.mean([looks_numeric(cell) for row in rows for cell in row]))
        # Labels such as "class 1" must not make spaces win over a real delimiter.
        return fraction / 2 if delimiter == " " else fraction

    max_row_count = max(map(count_consistent_rows, delimiters))
    if not max_row_count:
        return "\t"  # a single column, in which commas may be decimal
    tied = [d for d in delimiters if count_consistent_rows(d) == max_row_count]
    return max(tied, key=compute_numeric_fraction) if len(tied) > 1 else tied[0]


def count_nonempty_cells(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip().strip("\x1a"))  # DOS ends files with 0x1A


def encode_csv(rows: Iterable[Iterable[str]]) -> bytes:
    buffer = io.BytesIO()
    csv.writer(codecs.getwriter("utf-8")(buffer)).writerows(rows)
    return buffer.getvalue()


def _limit_records(
    rows: Iterable[list[str]], limit: int | None, is_record: Callable[[list[str]], bool]
) -> Iterator[list[str]]:
    """Yield `rows` until `limit` of them have been records."""
    record_count = 0
    for cells in rows:
        yield cells
        if limit and is_record(cells):
            record_count += 1
            if record_count == limit:
                return


def _create_reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    elif strict:  # otherwise spaces between a closing quote and the delimiter would be an error
        lines = (re.sub(f'" +(?=[{re.escape(delimiter)}\n]|$)', '"', line) for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
