"""Each problem's KKT gap against its SMO iterations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpusmo.plot.canvas import Axes, format_label, get_or_create_axes
from gpusmo.plot.shared_docs import documented
from gpusmo.training.progress import GapHistory, GapPath

_MAX_LABELLED_PROBLEMS = 3  # of more, only the slowest and the fastest are labelled
_MIN_GAP_RATIO = 0.01  # to tol, since a logarithmic axis cannot show a gap of 0
_DEFAULT_TOL = 1e-3


@documented
def plot_gaps(
    history: GapHistory,
    tol: float | None = None,
    ax: Axes | None = None,
    *,
    classes: Sequence[Any] | None = None,
) -> Axes:
    """Draw the KKT gap against the steps taken, with a line for each of up to 100 problems.

    Parameters
    ----------
    history : list
        What ``record_gaps`` collected.
    tol : float, default=None
        The gap that had to be reached, which is drawn as a dashed line.
    $ax
    classes : sequence, default=None
        The model's ``classes_``, by which the legend names each pair of classes.

    Returns
    -------
    $axes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpusmo import SVC, plot
    >>> X, y = load_iris(return_X_y=True)
    >>> with plot.record_gaps() as history:
    ...     model = SVC().fit(X, y)
    >>> plot.plot_gaps(history, model.tol, classes=model.classes_).get_title()
    'KKT gap in training: 3 problems'
    """
    paths = sorted((path for path in history.paths if path.steps), key=lambda path: -path.steps[-1])
    if not paths:
        raise ValueError("The history is empty. Call fit inside `with record_gaps() as history:`.")
    ax = get_or_create_axes(ax)
    labels = {index: _format_path_label(path, classes) for index, path in enumerate(paths)}
    if len(paths) > _MAX_LABELLED_PROBLEMS:
        last = len(paths) - 1
        labels = {0: f"slowest: {labels[0]}", last: f"fastest: {labels[last]}"}
    for index, path in enumerate(paths):
        style: dict[str, Any] = {"color": "0.7", "linewidth": 0.7, "markersize": 2.5, "zorder": 1.9}
        if index in labels:
            # The space keeps matplotlib from hiding a label that starts with an underscore.
            style = {"label": f" {labels[index]}", "linewidth": 1.6, "markersize": 5}
        gaps = np.maximum(path.gaps, _MIN_GAP_RATIO * (tol or _DEFAULT_TOL))
        ax.plot(path.steps, gaps, marker="o", markevery=[-1], **style)
    if tol is not None:
        ax.axhline(tol, color="0.3", linestyle="--", linewidth=1, label=f" tol = {tol:g}")
    ax.set(yscale="log", xlabel="pair steps", ylabel="KKT gap")
    ax.locator_params(axis="x", nbins=6, integer=True)
    solved_count = sum(entry.finished for entry in history)
    count = f"{len(paths)} of {solved_count:,}" if solved_count > len(paths) else len(paths)
    ax.set_title(f"KKT gap in training: {count} {'problem' if count == 1 else 'problems'}")
    ax.grid(alpha=0.3)
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, frameon=False, fontsize=9)
    return ax


def _format_path_label(path: GapPath, classes: Sequence[Any] | None) -> str:
    steps = f"{path.steps[-1]:,} {'step' if path.steps[-1] == 1 else 'steps'}"
    if classes is None:
        return f"target {path.classes[0]}, {steps}" if len(path.classes) == 1 else steps
    if not path.classes or max(path.classes) >= len(classes):  # of another model in the history
        return steps
    names = [format_label(classes[index], 10) for index in path.classes]
    opponent = names[1] if len(names) > 1 else "rest"
    return f"{names[0]} vs {opponent}, {steps}"
