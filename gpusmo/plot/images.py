"""Rows that are square images, such as digits."""

from math import isqrt
from typing import Any

import numpy as np

from gpusmo.plot.canvas import Axes, format_label, format_row_count, get_or_create_axes
from gpusmo.plot.inputs import count_numeric_columns, to_dense, to_matrix, to_vector
from gpusmo.plot.shared_docs import documented

_GRID_ROWS, _GRID_COLUMNS = 4, 6  # of images in the picture
_IMAGE_SIZES = range(8, 257)  # in pixels, of rows that may be images
_MIN_CORRELATION = 0.25  # between an image's pixels and those below them
_CAPTION_HEIGHT = 0.35  # as a fraction of an image's width


def is_image_data(X: Any) -> bool:
    """Return whether rows are squares with correlated neighbours, which embeddings lack."""
    column_count = count_numeric_columns(X)
    image_size = isqrt(column_count)
    if image_size**2 != column_count or image_size not in _IMAGE_SIZES:
        return False
    pixels = to_dense(to_matrix(X)[:200])
    pixels = pixels - pixels.mean(axis=0)
    covariance = (pixels[:, image_size:] * pixels[:, :-image_size]).sum()
    return bool(covariance > _MIN_CORRELATION * (pixels**2).sum())


@documented
def plot_misread(
    X: Any,
    y: Any,
    predicted: Any,
    shape: tuple[int, int] | None = None,
    ax: Axes | None = None,
    *,
    rows: str | None = None,
) -> Axes:
    """Draw the first 24 rows that were predicted wrongly, as images.

    Parameters
    ----------
    $X
    $y
    $predicted
    shape : tuple of int, default=None
        The height and width of an image. None is a square.
    $ax
    $rows

    Returns
    -------
    $axes

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from gpusmo import plot
    >>> X = load_digits().data[:3]
    >>> print(plot.plot_misread(X, [0, 1, 2], [0, 7, 2], rows="test").get_title())
    1 misread in 3 test rows
    true → predicted
    """
    X = to_matrix(X)
    y, predicted = to_vector(y), to_vector(predicted)
    shape = shape or (isqrt(X.shape[1]), isqrt(X.shape[1]))
    if shape[0] * shape[1] != X.shape[1]:
        raise ValueError(
            f"Rows of {X.shape[1]} values are not images of {shape[0]} x {shape[1]}. "
            "Pass shape=(height, width)."
        )
    ax = get_or_create_axes(ax)
    error_indices = np.flatnonzero(y != predicted)
    shown_indices = error_indices[: _GRID_ROWS * _GRID_COLUMNS]
    for index, (row, pixels) in enumerate(
        zip(shown_indices, to_dense(X[shown_indices]), strict=True)
    ):
        left = index % _GRID_COLUMNS
        top = index // _GRID_COLUMNS * (1 + _CAPTION_HEIGHT) + _CAPTION_HEIGHT
        extent = left + 0.04, left + 0.96, top + 0.92, top
        ax.imshow(pixels.reshape(shape), cmap="gray_r", extent=extent)
        caption = f"{format_label(y[row], 6)} → {format_label(predicted[row], 6)}"
        font_size = min(10, 85 / len(caption))
        ax.text(left + 0.5, top - 0.04, caption, ha="center", va="bottom", fontsize=font_size)
    ax.set(xlim=(0, _GRID_COLUMNS), ylim=(_GRID_ROWS * (1 + _CAPTION_HEIGHT), 0))
    ax.set_axis_off()
    is_truncated = len(shown_indices) < len(error_indices)
    prefix = f"the first {len(shown_indices)}, " if is_truncated else ""
    summary = f"{len(error_indices):,} misread in {format_row_count(len(y), rows)}"
    ax.set_title(f"{summary}\n{prefix}true → predicted")
    return ax
