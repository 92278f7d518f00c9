"""One column of a table: its cells, and their values as numbers."""

import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpusmo.io.readers.cell_parsing import DEFAULT_MISSING_VALUES, is_number, quote_cell, strip_cell
from gpusmo.io.readers.number_formats import (
    OTHER_MARK,
    NumberFormat,
    normalize_numbers,
    split_units,
)

type ArrowArray = pa.Array | pa.ChunkedArray
type Cells = ArrowArray | np.ndarray

_HEAD_ROW_COUNT = 1000
_MIN_THREADED_ROW_COUNT = 5000  # on shorter columns, threads only contend for the interpreter lock
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\ufeff"
# A point that cannot be a thousands separator, as in 0.250, 1234.567 or 1.25.
_UNAMBIGUOUS_POINT = r"^[+-]?(0\d*|\d{4,})?\.\d|\d\.(\d{0,2}|\d{4,}|\d*[eE].+)$"
_DIGIT_BY_BOOLEAN = {"true": "1", "false": "0"}


class Column:
    """The `cells` of a column, from Arrow or NumPy, parsed under its missing-value codes.

    `numbers` has NaN for a missing value, and infinity for any other cell that is no number.

    A cell such as 1,234 or 1.234 has one value for each decimal mark. `ambiguous_separators` are
    the separators of such cells, and `proven_marks` the decimal marks that other cells require.
    Ambiguous cells are read with a decimal point until `set_decimal_mark` is called.
    """

    def __init__(
        self,
        cells: Cells,
        index: int = 0,
        name: str | None = None,
        missing_values: Sequence[str] | None = None,
        decimal: str | None = None,
    ) -> None:
        self.cells: Any = cells  # `Cells`, of a type that depends on how they are parsed
        self.index = index
        self.name = name
        self.key = name or index + 1  # how options and reports refer to the column
        self.title = f"column {index + 1}" + (f" ({quote_cell(name)})" if name else "")
        self.missing_values = (
            DEFAULT_MISSING_VALUES if missing_values is None else ("", *missing_values)
        )
        self.number_format = NumberFormat()
        self.proven_marks: set[str] = set()
        self.ambiguous_separators: set[str] = set()
        self.is_text = False
        self._values_by_mark: dict[str, np.ndarray] = {}  # set by `_parse_distinct_values`
        self._formats_by_mark: dict[str, NumberFormat] = {}
        if isinstance(cells, np.ndarray):
            self.numbers = self._mask_missing_codes(cells)
        elif pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type):
            self.cells = pa.chunked_array(cells).combine_chunks()  # NumPy then shares its buffer
            self.numbers = _narrow_to_bytes(self._mask_missing_codes(np.asarray(self.cells)))
        else:
            self.is_text = True
            if not self._cast_unformatted_numbers(decimal):
                self._parse_distinct_values()

    def get_texts(self, normalize: Callable[[str], str] = strip_cell) -> np.ndarray:
        """Return each row's cell as text. `normalize` is called once for each distinct value."""
        values, value_indices = find_distinct_values(self.cells)
        return np.array(list(map(normalize, values.to_pylist())), object)[value_indices]

    def has_non_numeric_cells(self) -> bool:
        return bool(np.isinf(self.numbers).any())

    def is_integer_valued(self) -> bool:
        """Return whether no cell is a fraction."""
        return np.array_equal(self.numbers, np.round(self.numbers), equal_nan=True)

    def set_decimal_mark(self, mark: str) -> None:
        """Read the ambiguous cells with `mark`, and update `numbers` and `number_format`."""
        if not self._values_by_mark:
            if mark == ".":
                return  # as `_cast_unformatted_numbers` read them
            self._parse_distinct_values()
        numbers = self._mask_missing_codes(self._values_by_mark[mark])
        if np.isinf(numbers).any() and not np.isfinite(numbers).any():
            numbers = numbers.astype(np.float32)  # a text column needs only NaN and infinity
        _, value_indices = find_distinct_values(self.cells)
        self.numbers = _narrow_to_bytes(numbers[value_indices])
        self.number_format = self._formats_by_mark[mark]

    def find_ambiguous_rows(self) -> np.ndarray:
        """Return a mask of the rows whose value depends on the decimal mark."""
        if not self._values_by_mark:
            has_point = np.asarray(pc.match_substring(self.cells, ".").fill_null(False))
            return has_point & ~np.isnan(self.numbers)
        point_values = self._values_by_mark["."]
        is_ambiguous = (point_values != self._values_by_mark[","]) & np.isfinite(point_values)
        _, value_indices = find_distinct_values(self.cells)
        return is_ambiguous[value_indices]

    def _mask_missing_codes(self, numbers: np.ndarray) -> np.ndarray:
        codes = list_numeric_codes(tuple(self.missing_values))
        if codes and numbers.dtype.kind == "f":
            codes = list(np.array(codes, numbers.dtype))  # -99.9 is another number in float32
        return np.where(np.isin(numbers, codes), np.nan, numbers) if codes else numbers

    def _cast_unformatted_numbers(self, decimal: str | None) -> bool:
        """Try Arrow's cast, which is faster than `_parse_distinct_values`, with the same result.

        That holds if every cell is missing or casts, as long as the decimal mark is the point.
        """
        if not pa.types.is_string(self.cells.type):
            return False
        codes = _list_missing_spellings(tuple(self.missing_values))

        def mask_codes(cells: ArrowArray) -> ArrowArray:
            return pc.if_else(pc.is_in(cells, codes), None, cells)

        def cast_to_float(cells: ArrowArray) -> ArrowArray:
            with suppress(pa.ArrowInvalid):
                return cells.cast(pa.float64())
            return mask_codes(cells).cast(pa.float64())

        head = self.cells[:_HEAD_ROW_COUNT] if len(self.cells) > _HEAD_ROW_COUNT else self.cells
        try:
            floats = cast_to_float(head)  # first, since a failure on all rows takes long
            if len(head) < len(self.cells):
                has_codes = floats.null_count > head.null_count
                floats = cast_to_float(mask_codes(self.cells) if has_codes else self.cells)
        except pa.ArrowInvalid:
            return False
        numbers = floats.to_numpy(zero_copy_only=False)
        if np.count_nonzero(~np.isfinite(numbers)) > floats.null_count:  # "nan" or "inf"
            return False
        self.numbers = _narrow_to_bytes(self._mask_missing_codes(numbers))
        if contains_bytes(self.cells, b"."):
            if decimal == ",":
                return False
            if _contains_match(self.cells, _UNAMBIGUOUS_POINT):
                self.proven_marks = {"."}
            elif self.find_ambiguous_rows().any():
                self.ambiguous_separators = {"."}
            if self.proven_marks or self.ambiguous_separators:
                self.number_format = NumberFormat(decimal=".")
        return True

    def _parse_distinct_values(self) -> None:
        """Parse each distinct cell under both decimal marks, and collect the evidence for each."""
        pa.default_memory_pool().release_unused()  # the parser's buffers, before allocating more
        values, value_indices = find_distinct_values(self.cells)
        # The dictionary form is smaller, and makes later calls of `find_distinct_values` fast.
        self.cells = pa.DictionaryArray.from_arrays(value_indices, values)
        values = pc.replace_substring_regex(values, "^[\"'](.*)[\"']$", r"\1")
        lowercase = pc.utf8_lower(values)
        missing_values = pa.array([value.lower() for value in self.missing_values])
        is_missing = np.asarray(pc.is_in(lowercase, missing_values))
        for literal, digit in _DIGIT_BY_BOOLEAN.items():
            values = pc.if_else(pc.equal(lowercase, literal), digit, values)
        counts = np.bincount(value_indices, minlength=len(values))
        texts, units = split_units(pc.if_else(is_missing | (counts == 0), "", values))
        parsed_by_mark = {
            mark: np.asarray(normalize_numbers(texts, mark).cast(pa.float64())) for mark in ".,"
        }
        is_valid = {mark: ~np.isnan(numbers) for mark, numbers in parsed_by_mark.items()}

        # Nonzero numbers must have the most frequent unit. Any other cell is non-numeric.
        is_nonzero = np.fmax(*map(np.abs, parsed_by_mark.values())) > 0
        encoded_units = pc.dictionary_encode(units)
        unit_indices = encoded_units.indices.to_numpy()
        unit_index = np.bincount(unit_indices, np.where(is_nonzero, counts, 0)).argmax()
        unit = encoded_units.dictionary[unit_index].as_py() if is_nonzero.any() else ""
        is_non_numeric = ~(is_valid["."] | is_valid[","]) | (
            is_nonzero & (unit_indices != unit_index)
        )

        has_separator = {mark: np.asarray(pc.match_substring(texts, mark)) for mark in ".,"}
        is_ambiguous = is_valid["."] & is_valid[","] & ~is_non_numeric
        for mark, other_mark in OTHER_MARK.items():
            numbers = np.where(is_valid[mark], parsed_by_mark[mark], parsed_by_mark[other_mark])
            self._values_by_mark[mark] = np.select(
                [is_missing, is_non_numeric], [np.nan, np.inf], numbers
            )
            self._formats_by_mark[mark] = NumberFormat(
                mark if (is_valid[mark] & has_separator[mark]).any() else "",
                other_mark if (is_valid[mark] & has_separator[other_mark]).any() else "",
                unit,
            )
            if (is_valid[mark] & ~is_valid[other_mark]).any():
                self.proven_marks.add(mark)
            if (is_ambiguous & has_separator[mark]).any():
                self.ambiguous_separators.add(mark)
        self.set_decimal_mark("," if self.proven_marks == {","} else ".")


@cache
def list_numeric_codes(missing_values: tuple[str, ...]) -> list[float]:
    return [float(value) for value in missing_values if is_number(value)]


@cache
def _list_missing_spellings(missing_values: tuple[str, ...]) -> pa.Array:
    cases = (str, str.lower, str.upper, str.title)
    return pa.array({case(value) for value in missing_values for case in cases})


def find_distinct_values(cells: Cells) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct `cells` as trimmed text, and each row's index among them."""
    if isinstance(cells, np.ndarray):
        cells = pa.array(format_values(cells), pa.string(), mask=cells != cells)
    elif pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    encoded = pa.chunked_array(pc.dictionary_encode(cells)).combine_chunks()
    values = encoded.dictionary.cast(pa.string()).fill_null("")
    value_indices = encoded.indices
    if encoded.null_count:
        value_indices = value_indices.cast(pa.int32()).fill_null(len(values))
        values = pa.concat_arrays([values, pa.array([""])])
    return pc.utf8_trim(values, _WHITESPACE), value_indices.to_numpy()


def contains_bytes(cells: ArrowArray, pattern: bytes) -> bool:
    """Search the text buffers of `cells`, which is many times faster than cell by cell."""
    chunks = cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]
    return any(pattern in bytes(text or b"") for chunk in chunks for text in chunk.buffers()[2:])


def _contains_match(cells: ArrowArray, pattern: str) -> bool:
    """Search the first `cells` in Python, since Arrow compiles `pattern` again for every call."""
    if any(re.search(pattern, cell.as_py() or "") for cell in islice(cells, 20)):
        return True
    parts = cells[:_HEAD_ROW_COUNT], cells[_HEAD_ROW_COUNT:]
    return any(pc.any(pc.match_substring_regex(p, pattern)).as_py() for p in parts if len(p))


def map_in_threads[T](
    function: Callable[..., T], *arguments: Iterable[Any], row_count: int
) -> list[T]:
    """Map `function` over the parts of a table, in threads if its `row_count` makes that faster."""
    if row_count < _MIN_THREADED_ROW_COUNT:
        return list(map(function, *arguments))
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, *arguments))


def format_values(values: np.ndarray) -> np.ndarray:
    """Return the values of a binary file as a text file would have them: 8, not 8.0."""
    texts = (np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values).astype(str)
    suffix = ".0" if values.dtype.kind == "f" else ""
    return np.array([text.removesuffix(suffix) for text in texts.tolist()], object)


def _narrow_to_bytes(numbers: np.ndarray) -> np.ndarray:
    """Return `numbers` as uint8 if that is exact, which makes pixels 8 times smaller."""
    # The first value rules out most columns without a pass over them.
    if len(numbers) and 0 <= numbers[0] <= 255 and numbers.min() >= 0 and numbers.max() <= 255:
        as_bytes = numbers.astype(np.uint8)
        if np.array_equal(as_bytes, numbers):
            return as_bytes
    return numbers
