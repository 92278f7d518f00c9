"""The decision boundary of a model of two features."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpusmo.plot.canvas import (
    Axes,
    format_label,
    format_row_count,
    get_or_create_axes,
    sample_row_indices,
)
from gpusmo.plot.inputs import count_numeric_columns, to_dense, to_matrix, to_vector, unwrap_model
from gpusmo.plot.shared_docs import documented

_GRID_SIZE = 240  # points along each axis, at which the model is evaluated
_MARKERS = "os^Dv"
_MAX_LEGEND_CLASSES = 12


def has_boundary(model: Any, X: Any) -> bool:
    """Return whether `plot_boundary` applies."""
    estimator = unwrap_model(model)[1]
    is_planar = count_numeric_columns(X) == 2 and getattr(estimator, "kernel", "") != "precomputed"
    has_regions = not getattr(estimator, "multilabel_", False)
    return is_planar and has_regions and hasattr(estimator, "decision_function")


@documented
def plot_boundary(
    model: Any,
    X: Any,
    y: Any = None,
    feature_names: Sequence[str] | None = None,
    ax: Axes | None = None,
    *,
    rows: str | None = None,
) -> Axes:
    """Draw the rows, the support vectors, the boundary and, between two classes, the margins.

    Parameters
    ----------
    model : estimator, search or Pipeline
        A fitted classifier or one-class model of two features. The axes are in the units of X.
    $X
    y : array-like of shape (n_samples,), default=None
        The class that gives each row its colour. None takes the predictions.
    $feature_names
    $ax
    $rows

    Returns
    -------
    $axes

    Examples
    --------
    >>> from gpusmo import SVC, plot
    >>> X, y = [[0, 0], [1, 1], [3, 3], [4, 4]], [0, 0, 1, 1]
    >>> plot.plot_boundary(SVC(kernel="linear").fit(X, y), X, y).get_title()
    'Boundary, 2 support vectors, 4 rows'
    """
    if not has_boundary(model, X):
        raise ValueError("A boundary needs a classifier or a one-class model of two features.")
    ax = get_or_create_axes(ax)
    scalers, estimator = unwrap_model(model)
    points = to_dense(to_matrix(X))
    vectors = _unscale_support_vectors(scalers, estimator)
    y = to_vector(model.predict(X) if y is None else y)
    is_one_class = not hasattr(estimator, "classes_")
    classes = np.array([1, -1]) if is_one_class else np.union1d(estimator.classes_, y)
    names = ["inlier", "outlier"] if is_one_class else [format_label(label) for label in classes]

    xx, yy = np.meshgrid(*(_make_grid_axis(column) for column in np.vstack([points, vectors]).T))
    grid = np.column_stack([xx.ravel(), yy.ravel()])
    if hasattr(X, "columns") and hasattr(model, "feature_names_in_"):  # it expects those names
        grid = type(X)(dict(zip(X.columns, grid.T, strict=True)))
    predictions = to_vector(model.predict(grid)).reshape(xx.shape)
    is_binary = is_one_class or len(estimator.classes_) == 2
    row_indices = sample_row_indices(len(y))
    legend = []
    for index, (label, name) in enumerate(zip(classes, names, strict=True)):
        colour = f"C{index % 10}"
        marker = _MARKERS[(index + index // 10) % len(_MARKERS)]
        if (region := predictions == label).any():
            ax.contourf(xx, yy, region, levels=[0.5, 1.5], colors=[colour], alpha=0.13)
            if not is_binary:
                _draw_contour(ax, xx, yy, region, 0.5, linewidths=0.8)
        class_points = points[row_indices[y[row_indices] == label]]
        points_artist = ax.scatter(*class_points.T, s=14, c=colour, marker=marker, lw=0)
        if len(classes) <= _MAX_LEGEND_CLASSES:
            legend.append((points_artist, name))
    if is_binary:
        values = to_vector(model.decision_function(grid)).reshape(xx.shape)
        legend += _draw_contour(ax, xx, yy, values, 0, "boundary", linewidths=1.4)
        for level in () if is_one_class else (-1, 1):
            name = "" if legend[-1][1] == "margins" else "margins"
            legend += _draw_contour(
                ax, xx, yy, values, level, name, linewidths=0.9, linestyles="--"
            )
    if len(vectors):
        style = {"s": 60, "facecolors": "none", "edgecolors": "0.2", "linewidths": 0.7}
        rings = ax.scatter(*vectors[sample_row_indices(len(vectors))].T, **style)
        legend.append((rings, "support vectors"))

    _add_legend(ax, legend)
    if feature_names is None or not len(feature_names):
        feature_names = list(getattr(X, "columns", ["feature 1", "feature 2"]))
    ax.set(xlabel=format_label(feature_names[0], 50), ylabel=format_label(feature_names[1], 50))
    support = f"{len(estimator.support_):,} support vectors"
    ax.set_title(f"Boundary, {support}, {format_row_count(len(y), rows)}")
    return ax


def _unscale_support_vectors(scalers: list[Any], estimator: Any) -> np.ndarray:
    """Undo the scaling of the support vectors. They need not be among the rows that are drawn."""
    vectors = to_dense(estimator.support_vectors_)
    if not vectors.size:
        return np.empty((0, 2))
    for scaler in reversed(scalers):
        if not hasattr(scaler, "inverse_transform"):
            return np.empty((0, 2))
        vectors = to_dense(scaler.inverse_transform(vectors))
    return vectors


def _make_grid_axis(values: np.ndarray) -> np.ndarray:
    padding = 0.1 * (np.ptp(values) or abs(values[0]) or 1)
    return np.linspace(values.min() - padding, values.max() + padding, _GRID_SIZE)


def _draw_contour(
    ax: Axes,
    xx: np.ndarray,
    yy: np.ndarray,
    values: np.ndarray,
    level: float,
    name: str = "",
    **style: Any,
) -> list[tuple[Any, str]]:
    """Draw a level if the values reach it, and return its entry for the legend, if any."""
    if not values.min() < level < values.max():
        return []
    lines = ax.contour(xx, yy, values, levels=[level], colors="black", **style)
    return [(lines.legend_elements()[0][0], name)] if name else []


def _add_legend(ax: Axes, entries: list[tuple[Any, str]]) -> None:
    if not entries:
        return
    handles, names = zip(*entries, strict=True)
    legend = ax.legend(
        handles, ["-"] * len(names), loc="upper center", bbox_to_anchor=(0.5, -0.13),
        ncols=3 if max(map(len, names)) < 17 else 2, frameon=False, fontsize=9,
    )  # fmt: skip
    # Set afterwards, because matplotlib hides an entry whose name starts with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)
