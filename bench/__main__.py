"""Time gpusmo beside scikit-learn-intelex, scikit-learn and cuML."""

import argparse
import math
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from bench.datasets.real import download_images
from bench.report import result_files, tables
from bench.runner import accuracy, emulator_counts, results
from bench.runner.benchmark import run_workloads
from bench.runner.isolation import run_isolated
from bench.runner.measurement import Options
from bench.runner.solvers import SOLVERS
from bench.runner.timing import CAN_TIME
from bench.workloads import QUICK, Workload, select_workloads


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        default=["*"],
        help="names, globs or groups (default: all that are not opt-in)",
    )
    add("--list", action="store_true", help="list those workloads and stop")
    add("--solvers", help=f"any of {','.join(SOLVERS)} (default: those installed)")
    add("--device", default="auto", help="gpusmo's device: auto, cpu, cuda or cuda:N")
    add("--slow", action="store_true", help="also run scikit-learn where it takes long")
    add("--timeout", type=float, default=600, help="seconds per call of a peer (600; 0: no limit)")
    add(
        "--gap",
        action=argparse.BooleanOptionalAction,
        help="the float64 gap (default: not at 600k)",
    )
    add("--once", action="store_true", help="run each call once, cold: for trying a set-up")
    add("--profile", action="store_true", help="also profile calls on a GPU; needs PyTorch")
    add("--download", action="store_true", help="first get MNIST and Fashion-MNIST if absent")
    add("--out", type=Path, metavar="DIR", help="update the JSON, tables and chart there")
    add("--report", type=Path, metavar="DIR", help="redraw its tables and chart; run nothing")
    add("--keep", action="store_true", help="keep the stored rows of solvers that are not rerun")
    add(
        "--counts",
        action="store_true",
        help="time nothing: count gpusmo's launches, waits and bytes on an emulated GPU",
    )
    add(
        "--card",
        choices=emulator_counts.CARD_GB,
        default="h100",
        help="the card that --counts emulates",
    )
    add("--card-memory", type=float, metavar="GB", help="its memory (default: 85 and 8)")
    return parser


def main(argv: list[str] | None = None) -> int:
    """Return 1 if a solver failed or a quick answer is wrong. A missed target is no failure."""
    parser = _create_parser()
    args = parser.parse_args(argv)
    try:
        workloads = select_workloads(args.workloads)
    except ValueError as error:
        parser.error(str(error))
    installed = [name for name, solver in SOLVERS.items() if solver.is_installed]
    names = args.solvers.split(",") if args.solvers else installed
    if unknown := sorted(set(names) - set(installed)):
        parser.error(f"No solver {unknown[0]!r} can run here; choose from {','.join(installed)}.")
    if args.timeout < 0:
        parser.error(f"--timeout {args.timeout:g} is negative; give seconds, or 0 for no limit.")
    if args.profile and find_spec("torch") is None:
        parser.error("--profile uses the profiler of PyTorch, which is not installed.")
    if args.list:
        print(*_format_listing(workloads), sep="\n")
        return 0
    if args.counts:
        return _print_counts(workloads, parser, args)
    try:
        rows = _read_stored_rows(args.report, args.out)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.report:
        result_files.write_tables(args.report, rows)
        result_files.write_chart(args.report, rows)
        print(tables.format_summary(rows), end="")
        return 0

    timed = [workload for workload in workloads if workload.group != QUICK]
    if timed and not CAN_TIME:
        parser.error("Timing needs a POSIX system, such as Linux or macOS; on Windows, use WSL.")
    failed = bool(timed) and _time_workloads(timed, names, rows, args)
    for workload in workloads:  # last, as they would raise the peak that children start from
        if workload.group == QUICK:
            result = accuracy.check_accuracy(workload, args.device)
            print(result)
            failed |= bool(result.violations)
    return int(failed)


def _format_listing(workloads: list[Workload]) -> Iterator[str]:
    name_width = max(len(workload.name) for workload in workloads)
    group_width = max(len(workload.group) for workload in workloads)
    for workload in workloads:
        model = f"{workload.estimator} {workload.params}"
        if workload.opt_in:
            model += ", opt-in"
        if workload.gpusmo_only:
            model += ", gpusmo only"
        yield f"{workload.name:{name_width}}  {workload.group:{group_width}}  {model}"


def _read_stored_rows(report_directory: Path | None, out: Path | None) -> list[results.Row]:
    if report_directory:
        return results.read_rows(report_directory / result_files.JSON_NAME)
    if out:
        out.mkdir(parents=True, exist_ok=True)
        if (out / result_files.JSON_NAME).exists():
            return results.read_rows(out / result_files.JSON_NAME)
    return []


def _print_counts(
    workloads: list[Workload], parser: argparse.ArgumentParser, args: argparse.Namespace
) -> int:
    if reason := emulator_counts.find_missing_requirement():
        parser.error(f"--counts cannot run here. {reason}")
    if args.out or args.report or args.download:
        parser.error("--counts only prints its table; leave out --out, --report and --download.")
    memory = emulator_counts.CARD_GB[args.card] if args.card_memory is None else args.card_memory
    if not 0 < memory < math.inf:
        parser.error(f"--card-memory {memory:g} is not a size; give a positive number of GB.")
    settings = emulator_counts.EmulatorSettings(args.card, memory, warm=not args.once)
    counts, failed = emulator_counts.count_workloads(workloads, settings)
    print(emulator_counts.format_counts(counts, settings), end="")
    return int(failed)


def _time_workloads(
    workloads: list[Workload], names: list[str], rows: list[results.Row], args: argparse.Namespace
) -> bool:
    """Time `workloads`, and return whether a solver failed."""
    if args.download:
        for error in run_isolated(download_images)[0]:
            print(error, file=sys.stderr)
    failed = False
    options = Options(args.device, args.timeout, args.slow, args.gap, not args.once, args.profile)
    try:
        for new_rows in run_workloads(workloads, [SOLVERS[name] for name in names], options):
            print(*map(tables.format_progress, new_rows), sep="\n", file=sys.stderr)
            failed |= any(row.failed for row in new_rows)
            rows = results.merge_rows(rows, new_rows, args.keep)
            if args.out:  # after each workload, so that an interrupt keeps what is done
                result_files.write_results(args.out, rows)
    finally:
        if args.out:  # only now: matplotlib would raise the peak that children start from
            result_files.write_chart(args.out, rows)
    print(tables.format_full_report(rows), end="")
    return failed


if __name__ == "__main__":
    sys.exit(main())
