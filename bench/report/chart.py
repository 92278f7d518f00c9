"""gpusmo's speed-up over the fastest peer in each workload, beside its target."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from bench.report.comparison import Comparison, compare_with_peers, sort_rows
from bench.runner.results import Row
from bench.runner.solvers import GPUSMO

_TARGET_STYLES = {
    True: ("target met", "#2a78b5"),
    False: ("target missed", "#e08a1e"),
    None: ("undecided", "#a0a0a0"),
}
_TICKS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


def create_figure(rows: list[Row]) -> Figure | None:
    """Return None if no workload has both gpusmo's time and a peer's."""
    gpusmo_rows = [
        row
        for row in sort_rows(rows)
        if row.solver == GPUSMO.name
        and "fit" in row.timings
        and compare_with_peers(row, "fit", rows).peer
    ]
    if not gpusmo_rows:
        return None
    figure = Figure(figsize=(10, 1.6 + 0.25 * len(gpusmo_rows)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, call in zip(panels, ("fit", "predict"), strict=True):
        comparisons = [
            compare_with_peers(row, call, rows) if call in row.timings else None
            for row in gpusmo_rows
        ]
        _draw_panel(
            axes,
            {
                index: comparison
                for index, comparison in enumerate(comparisons)
                if comparison and comparison.peer
            },
        )
        axes.set_title(call.capitalize(), fontsize=11)
    panels[0].set_yticks(range(len(gpusmo_rows)), [row.workload for row in gpusmo_rows], fontsize=9)
    panels[0].set_ylim(len(gpusmo_rows) - 0.4, -0.6)
    hardware = dict.fromkeys(
        row.hardware.gpu or f"{row.hardware.cpu}, {row.hardware.cores} cores" for row in gpusmo_rows
    )
    figure.suptitle(f"gpusmo's speed-up over the fastest peer\n{'; '.join(hardware)}", fontsize=11)
    handles = [Patch(color=colour, label=label) for label, colour in _TARGET_STYLES.values()]
    mark = Line2D([], [], color="black", marker="|", markersize=10, linestyle="", label="target")
    figure.legend(handles=[*handles, mark], loc="outside lower center", ncols=4, frameon=False)
    return figure


def write_figure(path: Path, rows: list[Row]) -> None:
    if figure := create_figure(rows):
        figure.savefig(path, dpi=100)
    else:
        path.unlink(missing_ok=True)  # an older chart would contradict the tables


def _draw_panel(axes: Axes, comparisons: dict[int, Comparison]) -> None:
    ratios = [1.0]
    for index, comparison in comparisons.items():
        target = comparison.target_ratio or comparison.ratio
        axes.barh(
            index,
            comparison.ratio - 1,
            left=1,
            height=0.65,
            color=_TARGET_STYLES[comparison.target_result.is_met][1],
        )
        if comparison.target_ratio:
            axes.vlines(target, index - 0.42, index + 0.42, color="black", linewidth=1.4)
        end = max(comparison.ratio, target, 1)
        offset = {"xytext": (4, 0), "textcoords": "offset points"}
        axes.annotate(comparison.ratio_text, (end, index), va="center", fontsize=8, **offset)  # type: ignore[arg-type]
        ratios += [comparison.ratio, target]
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(min(ratios) / 1.3, max(ratios) * 2.5)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.grid(axis="x", alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
