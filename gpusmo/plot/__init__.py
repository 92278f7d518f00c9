"""Plots of fits and searches. They need matplotlib, which is imported on first use.

Each `plot_` function draws on `ax`, or on a new figure, and returns the axes. A notebook shows the
figure; elsewhere, save it: `plot_gaps(history).figure.savefig("gaps.png")`.
"""

from gpusmo.plot.boundary import plot_boundary
from gpusmo.plot.canvas import check_plotting
from gpusmo.plot.confusion import plot_confusion
from gpusmo.plot.gaps import plot_gaps
from gpusmo.plot.images import plot_misread
from gpusmo.plot.report import plot_report, save_report
from gpusmo.plot.search import plot_search, save_search_report
from gpusmo.plot.values import plot_predicted, plot_scores, plot_targets
from gpusmo.training.progress import record_gaps

__all__ = [
    "check_plotting",
    "plot_boundary",
    "plot_confusion",
    "plot_gaps",
    "plot_misread",
    "plot_predicted",
    "plot_report",
    "plot_scores",
    "plot_search",
    "plot_targets",
    "record_gaps",
    "save_report",
    "save_search_report",
]
