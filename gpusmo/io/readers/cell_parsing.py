"""Single text cells: numeric checks, normalization, and quoting in messages."""

import math
import re
import unicodedata
from collections.abc import Iterable

# These match in any letter case.
DEFAULT_MISSING_VALUES = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", ".")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
# Enough to tell a row of data from a header. `number_formats` has the exact grammar.
_FORMATTED_NUMBER = re.compile(r"[(+\u2212-]*\.?\d+([\s.,'\u2019]\d{2,3})*([.,]\d+)?\s?%?\)?")
_MAX_LISTED_COUNT = 8


def is_number(text: str) -> bool:
    """Return whether `text` is a finite decimal literal, without separators or a unit."""
    return len(text) < 400 and _NUMBER.fullmatch(text) is not None and math.isfinite(float(text))


def normalize_decimal_mark(number: str) -> str:
    """Return `number` with a decimal point and an ASCII minus sign."""
    return strip_cell(number).replace(",", ".").replace("\N{MINUS SIGN}", "-")


def looks_numeric(text: str) -> bool:
    """Return whether `text` may be a number, with any separators and percent or currency sign."""
    if is_number(text) or is_number(normalize_decimal_mark(text)):
        return True
    without_currency = "".join(c for c in strip_cell(text)[:60] if unicodedata.category(c) != "Sc")
    return _FORMATTED_NUMBER.fullmatch(without_currency.strip()) is not None


def quote_cell(cell: object) -> str:
    """Return `cell` in quotes, cut to 40 characters. An int is a column number, and has none."""
    return repr(cell if type(cell) is int else re.sub("(?s)(.{37}).{4,}", r"\1...", str(cell)))


def format_list(cells: Iterable[object]) -> str:
    """Return the first few `cells`, quoted and joined by commas, and the count of the others."""
    quoted_cells = list(map(quote_cell, cells))
    text = ", ".join(quoted_cells[:_MAX_LISTED_COUNT])
    omitted_count = len(quoted_cells) - _MAX_LISTED_COUNT
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def strip_cell(text: str) -> str:
    """Return `text` without byte-order marks, spaces or quotes around it, in Unicode NFC."""
    text = text.replace("\ufeff", "").strip()
    has_quotes = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return unicodedata.normalize("NFC", text[1:-1] if has_quotes else text)


def fill_empty_names(names: list[str]) -> list[str]:
    """Return the column `names`, with the name that `pandas.read_csv` gives in place of each ""."""
    filled_names = list(names)
    for index, name in enumerate(names):
        if name:
            continue
        filled_name = f"Unnamed: {index}"
        suffix = 0
        while filled_name in names:
            suffix += 1
            filled_name = f"Unnamed: {index}.{suffix}"
        filled_names[index] = filled_name
    return filled_names


def normalize_name(name: str) -> str:
    """Return the column `name` case-folded, and without whitespace or underscores."""
    return re.sub(r"[\s_]", "", strip_cell(name).casefold())
