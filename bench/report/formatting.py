"""Numbers as text, and text as Markdown tables."""

from collections.abc import Iterable

from bench.runner.results import Timing


def format_timing(value: Timing | None) -> str:
    if value is None:
        return ""
    text = format_seconds(value.seconds)
    return f"over {text}" if value.timed_out else text


def format_seconds(value: float | None) -> str:
    if value is None:
        return ""
    if value >= 100:
        return f"{value:.0f} s"
    return f"{value:.3g} s" if value >= 0.1 else f"{value * 1e3:.3g} ms"


def format_number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def format_table(header: str, rows: Iterable[list[str]]) -> str:
    """Return a table with the `|`-separated `header`, or "" if there are no rows."""
    names, body = header.split("|"), list(rows)
    lines = [names, ["---"] * len(names), *body] if body else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
