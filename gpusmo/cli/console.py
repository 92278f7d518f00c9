"""Terminal output. Results go to standard output, and everything else to standard error."""

import io
import json
import re
import sys
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_is_quiet = ContextVar("is_quiet", default=False)


def escape_unprintable(value: object) -> str:
    """Return `value` as one line, in which text from a user's file cannot control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def escape_control_characters(text: str) -> str:
    """Escape only the control characters of `text`, keeping non-breaking spaces and joiners."""
    return _CONTROL_CHARACTER.sub(lambda match: escape_unprintable(match[0]), text)


def print_message(message: str) -> None:
    """Print `message` to standard error, as one line."""
    print(escape_unprintable(" ".join(message.splitlines())), file=sys.stderr)


def print_note(message: str) -> None:
    """Print `message` to standard error, unless `--quiet` is set."""
    if not _is_quiet.get():
        print_message(message)


def set_quiet(is_quiet: bool) -> None:
    _is_quiet.set(is_quiet)


def is_progress_enabled() -> bool:
    return sys.stderr.isatty() and not _is_quiet.get()


def format_table(columns: Sequence[Column], rows: Iterable[Sequence[object]]) -> list[str]:
    """Return the lines of a borderless table, with a header line if `columns` have headers."""
    has_header = any(column.header for column in columns)
    table = Table(*columns, box=None, pad_edge=False, show_header=has_header)
    for row in rows:
        table.add_row(*(Text(escape_unprintable(cell)) for cell in row))
    # Scripts parse this output, so it is never wrapped or coloured, whatever the terminal.
    buffer = io.StringIO()
    console = Console(
        file=buffer, width=sys.maxsize, color_system=None, force_jupyter=False, markup=False
    )
    console.print(table, crop=False)
    return [line.rstrip() for line in buffer.getvalue().splitlines()]


def print_properties(properties: dict[str, object]) -> None:
    """Print a line with each name and value of `properties`, except values that are None."""
    rows = [(name, value) for name, value in properties.items() if value is not None]
    print(*format_table([Column(), Column()], rows), sep="\n")


def print_summary(summary: dict[str, Any], as_json: bool) -> None:
    """Print a command's `summary`, as one JSON object or as a table."""
    if as_json:
        # JSON has no NaN or infinity, so they become null.
        print(json.dumps(json.loads(json.dumps(summary), parse_constant=lambda name: None)))
    else:
        print_properties({k: f"{v:.6g}" if isinstance(v, float) else v for k, v in summary.items()})
