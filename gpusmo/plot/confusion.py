"""The confusion matrix of a classifier."""

from typing import Any

import numpy as np

from gpusmo.backend import ceil_div
from gpusmo.plot.canvas import Axes, format_label, format_row_count, get_or_create_axes
from gpusmo.plot.inputs import to_vector
from gpusmo.plot.shared_docs import documented

_MAX_ANNOTATED_CLASSES = 15  # whose counts still fit in their cells
_MAX_TICKS = 30


@documented
def plot_confusion(
    y: Any, predicted: Any, ax: Axes | None = None, *, rows: str | None = None
) -> Axes:
    """Draw the counts of rows by true class, downwards, and by predicted class, across.

    Parameters
    ----------
    $parameters

    Returns
    -------
    $axes

    Examples
    --------
    >>> from gpusmo import plot
    >>> plot.plot_confusion(["cat", "cat", "dog"], ["cat", "dog", "dog"]).get_title()
    'Accuracy 0.6667 on 3 rows'
    """
    ax = get_or_create_axes(ax)
    y, predicted = to_vector(y), to_vector(predicted)
    classes, codes = np.unique(np.stack([y, predicted]), return_inverse=True)
    class_count = len(classes)
    true_codes, predicted_codes = codes.reshape(2, -1)
    cell_indices = true_codes * class_count + predicted_codes
    matrix = np.bincount(cell_indices, minlength=class_count**2).reshape(class_count, class_count)

    # A cell is shaded by its fraction of the true class, so that a rare class shows. The square
    # root makes a few errors visible.
    shade = np.sqrt(matrix / np.maximum(1, matrix.sum(axis=1, keepdims=True)))
    ax.imshow(shade, cmap="Blues", vmin=0, vmax=1)
    if class_count <= _MAX_ANNOTATED_CLASSES:
        for row, column in zip(*np.nonzero(matrix), strict=True):
            ax.text(
                column, row, str(matrix[row, column]), ha="center", va="center",
                color="white" if shade[row, column] > 0.6 else "black",
                fontsize=min(12, 90 / class_count),
            )  # fmt: skip
    ticks = range(0, class_count, ceil_div(class_count, _MAX_TICKS))
    names = [format_label(classes[k]) for k in ticks]
    labels_overlap = len(names) * max(map(len, names)) > 36
    rotation_style = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if labels_overlap else {}
    )
    font_size = min(10, 220 / len(names))
    ax.set_xticks(ticks, names, fontsize=font_size, **rotation_style)
    ax.set_yticks(ticks, names, fontsize=font_size)
    ax.set(xlabel="predicted", ylabel="true")
    ax.set_title(f"Accuracy {matrix.trace() / len(y):.4f} on {format_row_count(len(y), rows)}")
    return ax
