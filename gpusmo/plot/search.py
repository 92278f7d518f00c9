"""Cross-validation scores over C and gamma."""

import textwrap
from numbers import Real
from typing import Any

import numpy as np

from gpusmo.estimators.search.scoring import compute_ranking_scores, get_metric_names
from gpusmo.io.atomic_write import FilePath
from gpusmo.plot.canvas import (
    Axes,
    check_plotting,
    create_panels,
    format_label,
    get_or_create_axes,
    save_figure,
)
from gpusmo.plot.shared_docs import documented

_MAX_ANNOTATED_CELLS = 10  # cells along an axis, up to which the scores fit in them
_TITLE_WIDTH = 48  # characters


@documented
def plot_search(search: Any, ax: Axes | None = None) -> Axes:
    """Draw a heat map of the mean test score over C and gamma, with the best candidate outlined.

    Each cell shows its best score over any other parameters, such as epsilon. Each of several
    kernels has its own columns. Nu replaces C if only nu has several values. Of several scorers,
    it shows the one that ``refit`` names, or else the first.

    Parameters
    ----------
    $parameters

    Returns
    -------
    $axes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpusmo import SVCSearch, plot
    >>> X, y = load_iris(return_X_y=True)
    >>> search = SVCSearch(Cs=[0.01, 1], gammas=[0.001, 0.1]).fit(X, y)
    >>> print(plot.plot_search(search).get_title())
    Best score 0.98
    C=1, gamma=0.1
    """
    ax = get_or_create_axes(ax)
    results = search.cv_results_
    metrics = get_metric_names(results)
    metric = search.refit if getattr(search, "refit", None) in metrics else metrics[0]
    scores = compute_ranking_scores(results, metric)
    kernels = list(map(_get_kernel_name, _get_parameter_values(results, "kernel")))
    gammas = _get_parameter_values(results, "gamma")
    column_parameters = [kernels, gammas] if len(set(kernels)) > 1 else [gammas]
    row_parameter = _select_row_parameter(results)
    row_labels, rows = _build_axis(_get_parameter_values(results, row_parameter))
    gamma_labels, columns = _build_axis(*column_parameters)
    score_grid = np.full((len(row_labels), len(gamma_labels)), np.nan)
    np.fmax.at(score_grid, (rows, columns), scores)
    if not np.isfinite(score_grid).any():
        raise ValueError("The search has no finite score to draw.")

    # The lowest quarter shares one colour. Otherwise the worst cells would take up the scale.
    finite = score_grid[np.isfinite(score_grid)]
    min_colour_score = np.quantile(finite, 0.25, method="lower")
    min_colour_score = min_colour_score if min_colour_score < finite.max() else finite.min()
    image = ax.imshow(
        score_grid, origin="lower", aspect="auto", cmap="viridis", vmin=min_colour_score
    )
    extend = "min" if min_colour_score > finite.min() else "neither"
    ax.figure.colorbar(
        image, ax=ax, label=f"mean {format_label(metric)} on test folds", extend=extend
    )
    if max(score_grid.shape) <= _MAX_ANNOTATED_CELLS:
        for (row, column), score in np.ndenumerate(score_grid):
            ax.text(
                column, row, f"{score:.4g}", ha="center", va="center",
                color="white" if image.norm(score) < 0.6 else "black",
                fontsize=min(10, 54 / len(gamma_labels)),
            )  # fmt: skip

    best = search.best_index_ if hasattr(search, "best_index_") else np.nanargmax(scores)
    outline_x = columns[best] + np.array([-0.5, 0.5, 0.5, -0.5])
    outline_y = rows[best] + np.array([-0.5, -0.5, 0.5, 0.5])
    ax.fill(outline_x, outline_y, fill=False, ec="red", lw=2.5, clip_on=False, zorder=3)
    ax.tick_params(length=0)
    labels_overlap = len(gamma_labels) * max(map(len, gamma_labels)) > 42
    rotation_style = {"rotation": 45, "ha": "right"} if labels_overlap else {}
    ax.set_xticks(range(len(gamma_labels)), gamma_labels, **rotation_style)
    ax.set_yticks(range(len(row_labels)), row_labels)
    has_gamma = any(gamma is not None for gamma in gammas)
    ax.set(xlabel="gamma" if has_gamma else "", ylabel=row_parameter if any(row_labels) else "")
    best_parameters = ", ".join(
        f"{format_label(name.rpartition('__')[2])}={_format_tick(value) or None}"
        for name, value in results["params"][best].items()
    )
    ax.set_title(
        "\n".join([f"Best score {scores[best]:.4g}", *textwrap.wrap(best_parameters, _TITLE_WIDTH)])
    )
    return ax


@documented
def save_search_report(path: FilePath, search: Any) -> None:
    """Save the figure of ``plot_search``.

    Parameters
    ----------
    $parameters

    Examples
    --------
    >>> import os, tempfile
    >>> from sklearn.datasets import load_iris
    >>> from gpusmo import SVCSearch, plot
    >>> X, y = load_iris(return_X_y=True)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     plot.save_search_report(f"{directory}/grid.svg", SVCSearch([1, 10], [0.1]).fit(X, y))
    ...     os.listdir(directory)
    ['grid.svg']
    """
    check_plotting(path)
    save_figure(plot_search(search, *create_panels(1, for_file=True)).figure, path)


def _select_row_parameter(results: dict[str, Any]) -> str:
    costs, nus = (set(_get_parameter_values(results, name)) - {None} for name in ("C", "nu"))
    return "nu" if len(costs) <= 1 and len(nus) > len(costs) else "C"


def _get_parameter_values(results: dict[str, Any], name: str) -> list[Any]:
    """Return each candidate's value of a parameter, or None. It may belong to a pipeline step."""
    for key, values in results.items():
        if key == f"param_{name}" or (key.startswith("param_") and key.endswith(f"__{name}")):
            return [None if value is np.ma.masked else value for value in values]
    return [None] * len(next(iter(results.values())))


def _get_kernel_name(kernel: Any) -> str | None:
    return getattr(kernel, "__name__", "callable") if callable(kernel) else kernel


def _build_axis(*parameters: list[Any]) -> tuple[list[str], np.ndarray]:
    """Return the tick labels, sorted with numbers first, and each candidate's index in them."""
    candidates = list(zip(*parameters, strict=True))
    ticks = sorted(
        set(candidates),
        key=lambda tick: [(0, v) if isinstance(v, Real) else (1, str(v)) for v in tick],
    )
    labels = [" ".join(map(_format_tick, tick)).strip() for tick in ticks]
    return labels, np.array([ticks.index(candidate) for candidate in candidates])


def _format_tick(value: Any) -> str:
    if isinstance(value, Real) and not isinstance(value, bool):
        return f"{value:.4g}"
    return "" if value is None else format_label(_get_kernel_name(value))
