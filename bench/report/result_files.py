"""The files in a directory of results."""

import importlib.util
import sys
from pathlib import Path

from bench.report import tables
from bench.runner import results
from bench.runner.results import Row

JSON_NAME = "results.json"


def write_results(directory: Path, rows: list[Row]) -> None:
    results.write_rows(directory / JSON_NAME, rows)
    write_tables(directory, rows)


def write_tables(directory: Path, rows: list[Row]) -> None:
    (directory / "results.md").write_text(tables.format_full_report(rows))
    (directory / "summary.md").write_text(tables.format_summary(rows))


def write_chart(directory: Path, rows: list[Row]) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print("No chart: it needs matplotlib, from the extra `plot`.", file=sys.stderr)
        return
    from bench.report import chart

    chart.write_figure(directory / "speedup.png", rows)
