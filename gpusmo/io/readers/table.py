"""The table that a reader returns: parsed columns, not yet divided into features and label."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count, repeat

import numpy as np

from gpusmo.io.readers.cell_parsing import format_list, normalize_name, quote_cell
from gpusmo.io.readers.column import ArrowArray, Column, map_in_threads
from gpusmo.io.readers.dataset import ReaderOptions
from gpusmo.io.readers.number_formats import NumberFormat, are_units_compatible


def parse_columns(
    arrays: list[ArrowArray], names: list[str] | None, options: ReaderOptions
) -> list[Column]:
    """Return a `Column` for each of `arrays`. The list is emptied, so that text can be freed."""
    row_count = len(arrays[0]) if arrays else 0
    return map_in_threads(
        Column,
        (arrays.pop(0) for _ in range(len(arrays))),
        count(),
        names or repeat(None),
        repeat(options.missing_values),
        repeat(options.decimal),
        row_count=row_count,
    )


@dataclass
class Table:
    source: str
    columns: list[Column]
    notes: list[str] = field(default_factory=list)
    locate_row: Callable[[int], str] = lambda row: f"row {row + 1}"
    array: np.ndarray | None = None  # if the file holds a numeric array, of which these are columns
    labels: np.ndarray | None = None  # if the format stores them apart from the columns
    has_test_split: bool = False
    decimal: str | None = None  # the value of --decimal
    has_semicolons: bool = False  # as its delimiter, which often goes with decimal commas

    def __post_init__(self) -> None:
        self.names = [column.name for column in self.columns if column.name is not None]
        self.get_column_by_name = _build_name_lookup(zip(self.names, self.columns, strict=False))
        self._proven_marks = {
            mark
            for column in self.columns
            if column.proven_marks and not column.has_non_numeric_cells()
            for mark in column.proven_marks
        }
        for column in self.columns:
            self._resolve_separators(column, NumberFormat())

    @property
    def row_count(self) -> int:
        return len(self.columns[0].numbers) if self.columns else 0

    def make_error(self, cause: str) -> ValueError:
        return ValueError(f"{self.source}: {cause}.")

    def describe_cell(self, row: int | np.integer, column: Column) -> str:
        return f"{self.locate_row(int(row))}, {column.title}: {quote_cell(column.get_texts()[row])}"

    def validate_cells(self, is_valid: np.ndarray, column: Column, cause: str) -> None:
        """Raise an error that quotes the first cell of `column` for which `is_valid` is false."""
        if not is_valid.all():
            raise self.make_error(f"{self.describe_cell(is_valid.argmin(), column)} {cause}")

    def validate_unique_names(self, columns: Iterable[Column | None]) -> None:
        """Raise an error if any of `columns` has the same name as another column of the table."""
        counts = Counter(self.names)
        if duplicates := {c.name for c in columns if c and c.name and counts[c.name] > 1}:
            raise self.make_error(
                f"there are several columns named {format_list(duplicates)}. Rename them"
            )

    def parse_numbers(
        self, column: Column, training_format: NumberFormat | None = None
    ) -> np.ndarray:
        """Return `column.numbers`, unless they are ambiguous or conflict with `training_format`."""
        if not self._resolve_separators(column, training_format or NumberFormat()):
            self.validate_cells(
                ~column.find_ambiguous_rows(),
                column,
                "may have a decimal mark or a thousands separator. Name the column's decimal mark "
                "with --decimal . or --decimal , or drop the separators",
            )
        if training_format is not None and not are_units_compatible(
            column.number_format.unit, training_format.unit
        ):
            is_nonzero = np.isfinite(column.numbers) & (column.numbers != 0)
            self.validate_cells(
                ~is_nonzero,
                column,
                f"is not in the training data's unit ({training_format.unit or 'no sign'}). "
                "Write the column as in training",
            )
        return column.numbers

    def _resolve_separators(self, column: Column, training_format: NumberFormat) -> bool:
        """Set the decimal mark for cells such as 1,234. Return whether the evidence gives one.

        The column's own cells and --decimal come first, then `training_format` and other columns.
        """
        if not column.ambiguous_separators:
            return True
        marks = column.proven_marks
        if self.decimal:
            marks = {self.decimal} if self.decimal in marks else marks | {self.decimal}
        if not marks:
            training_marks = map(training_format.get_decimal_mark, column.ambiguous_separators)
            marks = set(filter(None, training_marks))
            if len(self._proven_marks) == 1:
                marks |= self._proven_marks
        if not marks and column.ambiguous_separators == {"."} and not self.has_semicolons:
            # Every point is followed by three digits. Beside 950, 1.250 may well be 1250.
            integers = column.numbers[~column.find_ambiguous_rows()]
            marks = set() if (np.isfinite(integers) & (np.abs(integers) >= 100)).any() else {"."}
        if len(marks) == 1:
            column.set_decimal_mark(*marks)
        return len(marks) == 1

    def get_column(self, key: str | None) -> Column | None:
        """Return the column for `key`: a name, a number from 1, "first" or "last"."""
        if not key:
            return None
        if column := self.get_column_by_name(key):
            return column
        number = {"first": "1", "last": str(len(self.columns))}.get(key, key)
        if number.isdecimal() and 1 <= int(number) <= len(self.columns):
            return self.columns[int(number) - 1]
        return None

    def find_column(self, key: str, option: str) -> Column:
        """Return the column for `key`, or raise an error that names the command's `option`."""
        if column := self.get_column(key):
            return column
        raise self.make_error(
            f"there is no column {quote_cell(key)} for {option}. Give first, last, a number from 1 "
            f"to {len(self.columns)}, or a name: {format_list(self.names) or 'it has none'}"
        )

    def find_columns(self, keys: Iterable[str], option: str) -> set[Column]:
        """Return the columns for `keys`. The name of a Parquet list selects all its items."""
        columns: set[Column] = set()
        for key in keys:
            list_items = [c for c in self.columns if str(c.name).startswith(f"{key}[")]
            columns.update(list_items or [self.find_column(key, option)])
        return columns


def match_names[T](
    names: list[str], available: Iterable[tuple[str, T]]
) -> tuple[list[T], list[str]]:
    """Return the value in `available` of each name that has one, and the unmatched `names`.

    A name is also unmatched if it matches only after normalization, and shares its value.
    """
    value_by_name = dict(available)
    values = list(map(_build_name_lookup(value_by_name.items()), names))
    use_counts = Counter(map(id, values))
    unmatched = [
        name
        for name, value in zip(names, values, strict=True)
        if value is None or (use_counts[id(value)] > 1 and name not in value_by_name)
    ]
    return [value for value in values if value is not None], unmatched


def _build_name_lookup[T](pairs: Iterable[tuple[str, T]]) -> Callable[[str | None], T | None]:
    """Return a lookup by the exact name, and failing that by the name in any case and spacing."""
    exact = dict(pairs)
    normalized = {normalize_name(name): value for name, value in exact.items()}
    return lambda name: exact.get(name, normalized.get(normalize_name(name))) if name else None
