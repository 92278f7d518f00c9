"""Creating and saving figures, and formatting user-supplied labels."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from gpusmo.backend import ceil_div
from gpusmo.imports import load_module
from gpusmo.io.atomic_write import FilePath, atomic_write, check_writable
from gpusmo.plot.shared_docs import documented

type Axes = Any  # matplotlib's, which may not be installed
type Figure = Any

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "webp")
_PANEL_INCHES = 5.6, 4.8
_MAX_LABEL_LENGTH = 24  # characters
_MAX_SCATTER_POINTS = 5000  # more would only cover each other


@documented
def check_plotting(path: FilePath) -> None:
    """Check that a figure could be saved. Call it before a long fit.

    Parameters
    ----------
    $path

    Raises
    ------
    ValueError
        If the format is unknown, the file cannot be written, or matplotlib is missing.

    Examples
    --------
    >>> from gpusmo import plot
    >>> plot.check_plotting("report.txt")
    Traceback (most recent call last):
    ValueError: Cannot tell the picture format of report.txt. End the name in .png, ...
    """
    path = Path(path)
    if path.suffix[1:].lower() not in _FORMATS:
        suffixes = ", ".join(f".{name}" for name in _FORMATS)
        raise ValueError(f"Cannot tell the picture format of {path}. End the name in {suffixes}.")
    try:
        check_writable(path)
        _load_figure_class()
    except (OSError, ImportError) as error:
        raise ValueError(str(error)) from error


def _load_figure_class() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plots need matplotlib: install gpusmo with its [plot] extra.") from error
    return Figure


def _is_in_ipython() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and ipython.get_ipython() is not None


def create_panels(panel_count: int, *, for_file: bool = False) -> list[Axes]:
    """Return the axes of a new figure: one row of up to three, or else rows of two.

    A notebook shows the figures of pyplot. Elsewhere pyplot would only keep them alive, and might
    start a window system.
    """
    create_figure = _load_figure_class()
    if _is_in_ipython() and not for_file:
        create_figure = load_module("matplotlib.pyplot").figure
    column_count = panel_count if panel_count <= 3 else 2
    row_count = ceil_div(panel_count, column_count)
    width, height = _PANEL_INCHES
    figure = create_figure(figsize=(column_count * width, row_count * height), layout="constrained")
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def get_or_create_axes(ax: Axes | None) -> Axes:
    return create_panels(1)[0] if ax is None else ax


def save_figure(figure: Figure, path: FilePath) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=120)


def format_label(value: Any, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Return a label or name as one short line that matplotlib will not read as mathematics."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    text = "".join(c if c.isprintable() else " " for c in str(value))
    text = text if len(text) <= max_length else text[: max_length - 1] + "…"
    return text.replace("$", r"\$")


def format_row_count(row_count: int, subset_name: str | None) -> str:
    """Return a phrase such as "150 test rows"."""
    qualifier = f"{format_label(subset_name)} " if subset_name else ""
    return f"{row_count:,} {qualifier}{'row' if row_count == 1 else 'rows'}"


def sample_row_indices(row_count: int) -> np.ndarray:
    """Return the rows for a scatter plot: all, or a random sample, since files are often sorted."""
    return np.sort(np.random.default_rng(0).permutation(row_count)[:_MAX_SCATTER_POINTS])
