"""Header detection for delimited tables. An ambiguous first row is an error, never a guess."""

from gpusmo.io.readers.categories import normalize_label
from gpusmo.io.readers.cell_parsing import (
    DEFAULT_MISSING_VALUES,
    fill_empty_names,
    format_list,
    is_number,
    looks_numeric,
    normalize_decimal_mark,
    normalize_name,
    strip_cell,
)
from gpusmo.io.readers.dataset import ReaderOptions, Schema

LABEL_NAMES = {"label", "class", "target", "y"}


def find_header_by_names(
    cells_by_line: dict[int, list[str]], options: ReaderOptions, schema: Schema
) -> int | None:
    """Return the number of the first line that has all the expected column names.

    Those are `schema.feature_names`, or else the name that `--label-column` gives.
    """
    names = set(map(normalize_name, schema.feature_names or []))
    if not names and options.label_column not in (None, "first", "last"):
        names = {normalize_name(str(options.label_column))}
    if options.header is False or not names or any(map(looks_numeric, names)):
        return None
    matching_lines = (
        line for line, cells in cells_by_line.items() if names <= _normalize_header(cells)
    )
    line = next(matching_lines, None)
    if line is None or len(names) > 1:
        return line
    # A single name may be a value. Then its row has numbers, or it occurs again.
    is_value = any(map(looks_numeric, cells_by_line[line])) or next(matching_lines, None)
    return None if is_value else line


def is_header(
    first_row: list[str], column_samples: list[list[str]], options: ReaderOptions, schema: Schema
) -> bool:
    """Compare `first_row` with the `column_samples` below it, and with the training `schema`."""
    if options.header is not None:
        return options.header
    feature_names = set(map(normalize_name, schema.feature_names or []))
    if len(feature_names) > 1 and feature_names <= _normalize_header(first_row):
        return True

    numeric_count = sum(map(looks_numeric, first_row))
    missing_values = {*DEFAULT_MISSING_VALUES, *map(str.lower, options.missing_values or ())}
    text_cells = {
        index: cell
        for index, cell in enumerate(first_row)
        if not (looks_numeric(cell) or cell.lower() in missing_values)
    }
    # Text above numbers is a name, unless it is outnumbered in its row or is a mistyped number.
    name_count = sum(
        not cell[0].isdigit() and _is_mostly_numeric(column_samples[index])
        for index, cell in text_cells.items()
    )
    if name_count > numeric_count:
        return True

    # Text that occurs again, in its column or in training, is a value. Text that does not is an
    # outlier if the other values of its column repeat.
    value_lists = options.classes, *getattr(schema.encoder, "categories_", [])
    training_values = {normalize_label(value) for values in value_lists for value in values}
    column_values = {index: set(map(strip_cell, column_samples[index])) for index in text_cells}
    unique_cells = {
        index: cell
        for index, cell in text_cells.items()
        if normalize_label(cell) not in training_values and cell not in column_values[index]
    }
    outlier_count = sum(
        0 < 2 * len(column_values[index]) <= len(column_samples[index]) for index in unique_cells
    )
    if len(text_cells) - len(unique_cells) >= max(1, outlier_count):
        return False
    if text_cells and not numeric_count and unique_cells == text_cells:
        return True
    if _list_option_columns(options, schema).intersection(unique_cells.values()):
        return True

    # Numbers in a header are strictly monotonic, as years and wavelengths are.
    numbers = [float(text) for text in map(normalize_decimal_mark, first_row) if is_number(text)]
    if len(numbers) < numeric_count or sorted(set(numbers)) not in (numbers, numbers[::-1]):
        return False
    if len(numbers) > 2 and set(map(normalize_name, unique_cells.values())) & {*LABEL_NAMES, "id"}:
        return True

    # pandas numbers its columns from 0, and gives its index column no name.
    is_ambiguous = outlier_count > 0
    first_column = column_samples[0]
    distinct_integer_count = len(set(filter(str.isdigit, first_column)))
    has_index = not first_row[0] and distinct_integer_count == len(first_column) > 2
    if len(numbers) >= (1 if has_index else 2) and numbers == list(range(len(numbers))):
        has_unique_integer = any(
            cell.isdigit() and cell not in sample
            for cell, sample in zip(first_row, column_samples, strict=True)
        )
        if len(numbers) > 5 or has_index:
            return True
        if has_unique_integer and len(first_row) > 2 and len(first_column) > 1:
            return True
        is_training_file = not schema.n_features
        is_ambiguous = is_ambiguous or is_training_file
    if is_ambiguous:
        raise ValueError(
            f"The first row of {options.source}, {format_list(first_row)}, may be a header or "
            "data. Say which, with --has-header or --no-header."
        )
    return False


def _normalize_header(cells: list[str]) -> set[str]:
    """Return the normalized names that the columns would have with the header `cells`."""
    return set(map(normalize_name, fill_empty_names(cells)))


def _list_option_columns(options: ReaderOptions, schema: Schema) -> set[str | None]:
    """Return the names of the columns that are expected besides the features."""
    return {
        options.label_column,
        options.id_column,
        options.weights,
        options.groups,
        options.time_column,
        *options.ignore,
        schema.label_name,
    }


def _is_mostly_numeric(cells: list[str]) -> bool:
    sample = [cell for cell in cells if cell.lower() not in DEFAULT_MISSING_VALUES][:20]
    return 2 * sum(map(looks_numeric, sample)) > len(sample)
