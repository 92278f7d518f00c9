"""Run workloads, one process at a time.

This process never holds any data: a child's peak memory starts from its parent's.
"""

import signal
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import joblib

from bench.runner import machine
from bench.runner.contention import occupy_core
from bench.runner.isolation import run_isolated
from bench.runner.measurement import Options, measure_solver
from bench.runner.results import Row
from bench.runner.solvers import GPUSMO, SCIKIT_LEARN, Solver
from bench.workloads import Workload


def run_workloads(
    workloads: list[Workload], solvers: list[Solver], options: Options
) -> Iterator[list[Row]]:
    """Yield the rows of each workload as it ends."""
    (hardware,), _ = run_isolated(_describe_host)
    start_time, versions = datetime.now(UTC).isoformat(timespec="seconds"), machine.get_versions()
    for workload in workloads:
        selected_solvers = [
            solver for solver in solvers if solver == GPUSMO or not workload.gpusmo_only
        ]
        if not selected_solvers:
            continue
        with tempfile.TemporaryDirectory() as directory:
            data_file = Path(directory) / "data.joblib"
            skip_reasons, exit_code = run_isolated(_store_dataset, workload, data_file)
            rows = []
            for solver in selected_solvers:
                row = Row(
                    workload.name,
                    solver.name,
                    workload.estimator,
                    workload.params,
                    start_time,
                    hardware,
                    versions,
                )
                if exit_code != 0:
                    row = replace(row, failed=True, notes=["failed: its data did not load"])
                elif skip_reasons:
                    row.notes.append(f"skipped: {skip_reasons[0]}")
                elif solver == SCIKIT_LEARN and workload.slow and not options.slow:
                    row.notes.append("skipped: slow, run it with --slow")
                else:
                    row = _measure_isolated(row, workload, solver, data_file, options)
                rows.append(row)
        yield rows


def _describe_host() -> Iterator[machine.Hardware]:
    yield machine.describe_host()


def _store_dataset(workload: Workload, data_file: Path) -> Iterator[str]:
    """Store the data, so that building it is in no solver's peak; or yield why it is absent."""
    try:
        data = workload.load()
    except FileNotFoundError as error:
        from gpusmo.io.readers.builtin_datasets import get_data_directory

        # Results get published, so they name no directory of this machine.
        yield str(error).replace(f"{get_data_directory()}/", "$GPUSMO_DATA/", 1)
    else:
        joblib.dump(data, data_file)


def _measure_isolated(
    row: Row, workload: Workload, solver: Solver, file: Path, options: Options
) -> Row:
    with occupy_core() if workload.busy else nullcontext():
        states, exit_code = run_isolated(measure_solver, row, workload, solver, file, options)
    row = states[-1] if states else row
    if exit_code not in (0, -signal.SIGALRM):
        row.timings = {call: t for call, t in row.timings.items() if not t.timed_out}
        row.failed = True
        row.notes.append(f"failed: exit code {exit_code}, see standard error")
    return row
