"""Result rows as Markdown: every figure, and one compact table for the docs."""

from bench.report.comparison import (
    Comparison,
    compare_with_peers,
    compute_max_split_difference,
    sort_rows,
)
from bench.report.formatting import format_number, format_seconds, format_table, format_timing
from bench.runner.results import Row
from bench.runner.solvers import GPUSMO
from bench.workloads import WORKLOADS

_COMPACT = (
    "Workload|Fit|GEMM time|Fastest peer|Peer's fit|Ratio|Target|Met|Predict|Ratio"
    "|Worst gap|Peak MB"
)
_SPEED = "Workload|Call|Device|gpusmo|GEMM time|Fastest peer|Peer's time|Ratio|Target|Met"
_SCALE = "Workload|Samples|Support|Fit|Seconds per (samples x support)|Peak MB over data|Peak MB"
_SEARCH = "Workload|Peer|Split scores|Those that differ|Largest difference in rows"
_PROFILE = "Workload|Call|GPU busy|Slowest kernels and copies"
_DETAIL = (
    "Workload|Solver|Fit|First fit|Predict|Peak MB over data|Peak MB|Support|Gap|Objective|Score"
    "|Log loss|Notes"
)
_LEGEND = (
    "Times are warm medians. The GEMM time is that of the dense product of each problem's support "
    "vectors "
    "with its samples (the sparse product for sparse input), at the float32 rate below. gpusmo "
    "skips zeros on the CPU, so it can be faster than that. The gap is the worst problem's, "
    "recomputed in float64. Memory is the host's, in the first fit. A peer marked * was timed in "
    "another run."
)
_DETAIL_LEGEND = (
    "First fit is in a fresh process. The objective is the sum over the problems. Score is test "
    "accuracy or R^2."
)


def format_full_report(rows: list[Row]) -> str:
    rows = sort_rows(rows)
    gpusmo_rows = [row for row in rows if row.solver == GPUSMO.name]
    return _format_page(
        rows,
        format_table(
            _SPEED,
            (_format_speed_cells(row, call, rows) for row in gpusmo_rows for call in row.timings),
        ),
        format_table(
            _SCALE,
            (
                _format_scaling_cells(r)
                for r in gpusmo_rows
                if WORKLOADS[r.workload].group == "scale" and r.work
            ),
        ),
        format_table(
            _SEARCH, (line for row in gpusmo_rows for line in _format_search_lines(row, rows))
        ),
        format_table(_PROFILE, (line for row in gpusmo_rows for line in _format_profiles(row))),
        format_table(_DETAIL, map(_format_detail_cells, rows)),
        f"{_LEGEND} {_DETAIL_LEGEND}",
    )


def format_summary(rows: list[Row]) -> str:
    """Return one line for each workload, with the target of its fit."""
    rows = sort_rows(rows)
    gpusmo_rows = [row for row in rows if row.solver == GPUSMO.name and "fit" in row.timings]
    return _format_page(
        rows,
        format_table(_COMPACT, (_format_summary_cells(row, rows) for row in gpusmo_rows)),
        _LEGEND,
    )


def format_progress(row: Row) -> str:
    """Return one line for `row`."""
    times = [f"{call} {format_timing(value)}" for call, value in row.timings.items()]
    return f"{row.workload}, {row.solver}: {'; '.join(times + row.notes)}"


def _format_page(rows: list[Row], *parts: str) -> str:
    machines = "\n".join(dict.fromkeys(_format_machine(row) for row in rows if row.timings))
    return "\n\n".join(filter(None, [*parts, machines])) + "\n"


def _format_summary_cells(row: Row, rows: list[Row]) -> list[str]:
    predict = row.timings.get("predict")
    return [
        row.workload,
        *_format_comparison_cells(compare_with_peers(row, "fit", rows)),
        format_timing(predict),
        compare_with_peers(row, "predict", rows).ratio_text if predict else "",
        format_number(row.kkt_gap, ".1e"),
        format_number(row.peak_mb, ",.0f"),
    ]


def _format_speed_cells(row: Row, call: str, rows: list[Row]) -> list[str]:
    return [
        row.workload,
        call,
        str(row.device),
        *_format_comparison_cells(compare_with_peers(row, call, rows)),
    ]


def _format_comparison_cells(comparison: Comparison) -> list[str]:
    timing, peer, result = (
        comparison.row.timings[comparison.call],
        comparison.peer,
        comparison.target_result,
    )
    against = ["", "", ""]
    if peer:
        name = peer.solver if peer.run == comparison.row.run else f"{peer.solver}*"
        against = [name, format_timing(peer.timings[comparison.call]), comparison.ratio_text]
    met = {True: "yes", False: "**no**", None: "unknown"}[result.is_met]
    if WORKLOADS[comparison.row.workload].gpusmo_only and not result.rule:
        met = ""  # it has no target here
    return [format_timing(timing), format_seconds(timing.gemm_seconds), *against, result.rule, met]


def _format_scaling_cells(row: Row) -> list[str]:
    assert row.shape
    assert row.work
    fit = row.timings["fit"]
    return [
        row.workload,
        format_number(row.shape[0], ","),
        format_number(row.n_support, ","),
        format_timing(fit),
        format_number(fit.seconds / row.work, ".2e"),
        format_number(row.peak_over_data_mb, ",.0f"),
        format_number(row.peak_mb, ",.0f"),
    ]


def _format_search_lines(gpusmo_row: Row, rows: list[Row]) -> list[list[str]]:
    lines = []
    for peer in rows:
        same = (peer.workload, peer.params, peer.shape) == (
            gpusmo_row.workload,
            gpusmo_row.params,
            gpusmo_row.shape,
        )
        if same and peer is not gpusmo_row and gpusmo_row.split_correct and peer.split_correct:
            differ = sum(
                a != b for a, b in zip(gpusmo_row.split_correct, peer.split_correct, strict=True)
            )
            counts = (
                len(gpusmo_row.split_correct),
                differ,
                compute_max_split_difference(gpusmo_row.split_correct, peer.split_correct),
            )
            lines.append([gpusmo_row.workload, peer.solver, *map(str, counts)])
    return lines


def _format_profiles(row: Row) -> list[list[str]]:
    lines = []
    for call, measured in row.timings.items():
        if measured.gpu_busy_seconds is not None:
            kernels = [
                f"`{name}` {calls} x, {format_seconds(total)}"
                for name, calls, total in measured.slowest_kernels
            ]
            busy_fraction = measured.gpu_busy_seconds / measured.seconds
            lines.append([row.workload, call, f"{busy_fraction:.0%}", "; ".join(kernels)])
    return lines


def _format_detail_cells(row: Row) -> list[str]:
    fit = row.timings.get("fit")
    return [
        row.workload,
        row.solver,
        format_timing(fit),
        format_seconds(fit.first_seconds if fit else None),
        format_timing(row.timings.get("predict")),
        format_number(row.peak_over_data_mb, ",.0f"),
        format_number(row.peak_mb, ",.0f"),
        format_number(row.n_support, ","),
        format_number(row.kkt_gap, ".1e"),
        format_number(row.objective, ".7g"),
        format_number(row.score, ".4f"),
        format_number(row.log_loss, ".4f"),
        "; ".join(row.notes),
    ]


def _format_machine(row: Row) -> str:
    hardware = row.hardware
    versions = ", ".join(f"{name} {version}" for name, version in row.versions.items())
    return (
        f"- {row.run}: {hardware.cpu}, {hardware.cores} cores, {hardware.memory_gb:.0f} GB; "
        f"{hardware.gpu or 'CPU'} at {float(f'{hardware.gflops:.2g}'):,.0f} GFLOP/s; {versions}"
    )
