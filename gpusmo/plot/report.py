"""One figure of a fit, with the panels that suit its model and data."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gpusmo.io.atomic_write import FilePath
from gpusmo.plot.boundary import has_boundary, plot_boundary
from gpusmo.plot.canvas import Axes, check_plotting, create_panels, save_figure
from gpusmo.plot.confusion import plot_confusion
from gpusmo.plot.gaps import plot_gaps
from gpusmo.plot.images import is_image_data, plot_misread
from gpusmo.plot.inputs import to_matrix, to_vector, unwrap_model
from gpusmo.plot.shared_docs import documented
from gpusmo.plot.values import plot_predicted, plot_scores, plot_targets
from gpusmo.training.progress import GapHistory


@documented
def plot_report(
    model: Any,
    X: Any,
    y: Any = None,
    history: GapHistory | None = None,
    feature_names: Sequence[str] | None = None,
    *,
    rows: str | None = None,
) -> list[Axes]:
    """Draw how a model does on some rows, with the panels that suit them, on a new figure.

    Parameters
    ----------
    $model
    $X
    $truth
    $history
    $feature_names
    $rows

    Returns
    -------
    list of matplotlib.axes.Axes
        The axes of the panels.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpusmo import SVC, plot
    >>> X, y = load_iris(return_X_y=True)
    >>> model = SVC().fit(X[::2], y[::2])
    >>> plot.plot_report(model, X[1::2], y[1::2], rows="test")[0].get_title()
    'Accuracy 0.9... on 75 test rows'
    """
    return _draw_panels(_select_panels(model, X, y, history, feature_names, rows), for_file=False)


@documented
def save_report(
    path: FilePath,
    model: Any,
    X: Any,
    y: Any = None,
    history: GapHistory | None = None,
    feature_names: Sequence[str] | None = None,
    *,
    rows: str | None = None,
) -> None:
    """Save the figure of ``plot_report``.

    Parameters
    ----------
    $path
    $model
    $X
    $truth
    $history
    $feature_names
    $rows

    Examples
    --------
    >>> import os, tempfile
    >>> from sklearn.datasets import load_iris
    >>> from gpusmo import SVC, plot
    >>> X, y = load_iris(return_X_y=True)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     plot.save_report(f"{directory}/iris.svg", SVC().fit(X, y), X, y)
    ...     os.listdir(directory)
    ['iris.svg']
    """
    check_plotting(path)
    panels = _select_panels(model, X, y, history, feature_names, rows)
    save_figure(_draw_panels(panels, for_file=True)[0].figure, path)


def _select_panels(
    model: Any, X: Any, y: Any, history: GapHistory | None, feature_names: Any, rows: str | None
) -> list[Callable[..., Axes]]:
    estimator = unwrap_model(model)[1]
    is_classifier = hasattr(estimator, "classes_")
    is_one_class = not is_classifier and hasattr(estimator, "decision_function")
    if y is None and not is_one_class:
        raise ValueError(f"A report on {type(estimator).__name__} needs the labels y.")

    panels: list[Callable[..., Axes]] = []
    if has_boundary(model, X):
        panels.append(partial(plot_boundary, model, X, y if is_classifier else None, feature_names))
    if is_one_class:
        panels.append(partial(plot_scores, model.decision_function(X)))
    elif to_matrix(y).shape[1:] > (1,):
        panels.append(partial(plot_targets, y, model.predict(X)))
    else:
        y, predicted = to_vector(y), to_vector(model.predict(X))
        panels.append(partial(plot_confusion if is_classifier else plot_predicted, y, predicted))
        has_features = getattr(estimator, "kernel", "") != "precomputed"
        if is_classifier and has_features and (y != predicted).any() and is_image_data(X):
            panels.append(partial(plot_misread, X, y, predicted))
    panels = [partial(panel, rows=rows) for panel in panels]
    if history:
        tol = getattr(estimator, "tol", None)
        classes = getattr(estimator, "classes_", None)
        panels.insert(0, partial(plot_gaps, history, tol, classes=classes))
    return panels


def _draw_panels(panels: list[Callable[..., Axes]], for_file: bool) -> list[Axes]:
    axes = create_panels(len(panels), for_file=for_file)
    return [draw(ax=ax) for draw, ax in zip(panels, axes, strict=True)]
