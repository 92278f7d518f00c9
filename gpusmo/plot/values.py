"""Real-valued results: regression's predictions, one-class scores, and many targets' scores."""

from typing import Any

import numpy as np
from sklearn.metrics import f1_score, r2_score, root_mean_squared_error

from gpusmo.plot.canvas import Axes, format_row_count, get_or_create_axes, sample_row_indices
from gpusmo.plot.inputs import to_dense, to_matrix, to_vector
from gpusmo.plot.shared_docs import documented

_MAX_ANNOTATED_TARGETS = 12  # whose scores still fit above their bars


@documented
def plot_predicted(
    y: Any, predicted: Any, ax: Axes | None = None, *, rows: str | None = None
) -> Axes:
    """Draw predicted against true values, with the diagonal of a perfect fit.

    Parameters
    ----------
    $parameters

    Returns
    -------
    $axes

    Examples
    --------
    >>> from gpusmo import plot
    >>> plot.plot_predicted([1, 2, 3], [1, 2, 4]).get_title()
    'R² 0.5000, RMSE 0.5774 on 3 rows'
    """
    ax = get_or_create_axes(ax)
    y = to_vector(y).astype(np.float64)
    predicted = to_vector(predicted).astype(np.float64)
    row_indices = sample_row_indices(len(y))
    ax.scatter(y[row_indices], predicted[row_indices], s=12, alpha=0.6, linewidths=0)
    limits = [min(y.min(), predicted.min()), max(y.max(), predicted.max())]
    ax.plot(limits, limits, color="0.4", linestyle="--", linewidth=1)
    error = root_mean_squared_error(y, predicted)
    r2_text = f"R² {r2_score(y, predicted):.4f}, " if np.ptp(y) else ""
    ax.set(xlabel="true", ylabel="predicted", aspect="equal")
    ax.set_title(f"{r2_text}RMSE {error:.4g} on {format_row_count(len(y), rows)}")
    return ax


@documented
def plot_scores(values: Any, ax: Axes | None = None, *, rows: str | None = None) -> Axes:
    """Draw a histogram of a one-class model's decision values. Outliers lie left of zero.

    Parameters
    ----------
    values : array-like of shape (n_samples,)
        The result of ``decision_function``.
    $ax
    $rows

    Returns
    -------
    $axes

    Examples
    --------
    >>> from gpusmo import OneClassSVM, plot
    >>> model = OneClassSVM(gamma=0.1).fit([[0], [1], [2], [3]])
    >>> plot.plot_scores(model.decision_function([[1], [2], [9], [20]])).get_title()
    '2 outliers in 4 rows'
    """
    ax = get_or_create_axes(ax)
    values = to_vector(values)
    is_inlier = values > 0
    # Zero is the edge of a bin, so that no bar holds both inliers and outliers.
    bin_width = (max(values.max(), 0) - min(values.min(), 0)) / 40 or 1
    edges = bin_width * np.arange(
        np.floor(values.min() / bin_width) - 1, values.max() // bin_width + 2
    )
    ax.hist(values[~is_inlier], edges, color="C1", label="outliers")
    ax.hist(values[is_inlier], edges, color="C0", label="inliers")
    ax.axvline(0, color="black", linewidth=1)
    ax.set(xlabel="decision value", ylabel="rows")
    ax.set_title(
        f"{np.count_nonzero(~is_inlier):,} outliers in {format_row_count(len(values), rows)}"
    )
    ax.legend(loc="upper left")
    return ax


@documented
def plot_targets(
    y: Any, predicted: Any, ax: Axes | None = None, *, rows: str | None = None
) -> Axes:
    """Draw a bar for each of many targets: its F1 if all values are 0 or 1, and otherwise its R².

    Parameters
    ----------
    y, predicted : array-like or sparse matrix of shape (n_samples, n_targets)
        The true values, and what the model predicted.
    $ax
    $rows

    Returns
    -------
    $axes

    Examples
    --------
    >>> from gpusmo import plot
    >>> plot.plot_targets([[1, 0], [1, 1]], [[1, 1], [1, 1]]).get_title()
    'Mean F1 0.8333 on 2 rows'
    """
    ax = get_or_create_axes(ax)
    y, predicted = to_dense(to_matrix(y)), to_dense(to_matrix(predicted))
    if np.isin([y, predicted], [0, 1]).all():
        name, scores = "F1", f1_score(y, predicted, average=None, zero_division=0)
    else:
        name, scores = "R²", r2_score(y, predicted, multioutput="raw_values")
    bars = ax.bar(range(len(scores)), scores)
    if len(scores) <= _MAX_ANNOTATED_TARGETS:
        ax.bar_label(bars, fmt="%.2f", fontsize=9)
    ax.locator_params(axis="x", integer=True, nbins=_MAX_ANNOTATED_TARGETS + 1)
    ax.set(xlabel="column of y", ylabel=name)
    ax.set_title(f"Mean {name} {scores.mean():.4f} on {format_row_count(len(y), rows)}")
    return ax
