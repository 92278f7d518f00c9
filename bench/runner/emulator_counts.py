"""What each workload asks of a GPU, counted on the emulated one in `tests/rig`.

The counts are those of the plan that gpusmo makes for the card. None of them is a GPU's time.
"""

import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from time import process_time
from typing import Any
from unittest.mock import patch

from threadpoolctl import threadpool_limits

from bench.report import formatting
from bench.runner.adapters import create_adapter
from bench.runner.isolation import run_isolated
from bench.runner.solvers import GPUSMO
from bench.workloads import Workload

CARD_GB = {"h100": 85, "consumer": 8}  # the emulator's cards, and their memory
_CALLS = "fit", "predict", "predict_one", "predict_proba"
_HEADER = (
    "Workload|Call|Launches|Waits|MB to device|MB to host|MB on device|Peak MB|Outer iterations"
    "|Pair steps in sequence|Host time|Set-up time|H100 estimate"
)
# Measured on an H100 with CuPy 14.2: seconds for each call of an emulator event, and for each of
# its bytes or floating-point operations. An event pays for every prefix of its name that is here.
_UNIT_SECONDS = {
    "launch": (7.5e-6, 0),
    "wait": (13.5e-6, 0),
    "copy to device from pageable": (0, 1 / 8.8e9),
    "copy to device from pinned": (0, 1 / 55e9),
    "copy to host": (0, 1 / 8.8e9),
    "driver malloc": (2e-4, 0.35e-3 / 1e9),  # with the time to free it
    "float product": (0, 1 / 52e12),
    "float16 product": (0, 1 / 560e12),
}
_PAIR_STEP_SECONDS = 2e-6


@dataclass(frozen=True)
class EmulatorSettings:
    card: str
    memory_gb: float
    warm: bool  # count a second run, as the first loads modules and compiles kernels


@dataclass(frozen=True)
class CallCounts:
    """The counts of one call. Host times are CPU time in Python and CuPy, without emulation."""

    workload: str
    call: str
    launches: int
    waits: int
    bytes_to_device: int
    bytes_to_host: int
    bytes_on_device: int  # by copies, not by kernels
    peak_bytes: int  # held from the driver
    outer_iteration_count: int  # launches of the pair steps
    sequential_steps: int  # the sum over outer iterations of the largest step count
    host_seconds: float
    setup_seconds: float | None  # until the first pair steps, without the upload of the data
    estimated_seconds: float


def find_missing_requirement() -> str | None:
    """Return a sentence on why nothing can be counted here, or None."""
    try:
        return _import_emulator().find_missing_requirement()
    except ImportError:
        return "The emulated GPU is in the repository's tests/rig: run this from its root."


def count_workloads(
    workloads: list[Workload], settings: EmulatorSettings
) -> tuple[list[CallCounts], bool]:
    """Count each workload in a fresh process. Also return whether one failed."""
    counts, failed = [], False
    for workload in workloads:
        workload_counts, exit_code = run_isolated(_count_workload, workload, settings)
        counts += workload_counts
        if exit_code != 0:
            failed = True
            print(f"{workload.name}: failed with exit code {exit_code}", file=sys.stderr)
    return counts, failed


def format_counts(counts: list[CallCounts], settings: EmulatorSettings) -> str:
    caption = (
        f"Counts on an emulated GPU ({settings.card}, {settings.memory_gb:g} GB), of each call's "
        f"{'second' if settings.warm else 'first'} run. Times are this host's, in Python and "
        "CuPy. None is a GPU's time. The last column is an estimate: the counts times an H100's "
        "unit costs, without Python's time or that of kernels that memory bandwidth limits."
    )
    return f"{caption}\n\n{formatting.format_table(_HEADER, map(_format_cells, counts))}\n"


def _format_cells(count: CallCounts) -> list[str]:
    sizes = count.bytes_to_device, count.bytes_to_host, count.bytes_on_device, count.peak_bytes
    return [
        count.workload,
        count.call,
        *(f"{value:,}" for value in (count.launches, count.waits)),
        *(f"{size / 1e6:,.2f}" for size in sizes),
        *(
            f"{value:,}" if count.outer_iteration_count else ""
            for value in (count.outer_iteration_count, count.sequential_steps)
        ),
        *map(
            formatting.format_seconds,
            (count.host_seconds, count.setup_seconds, count.estimated_seconds),
        ),
    ]


def _import_emulator() -> Any:
    return import_module("tests.rig")


def _count_workload(workload: Workload, settings: EmulatorSettings) -> Iterator[CallCounts]:
    os.environ["GPUSMO_RIG_WATCH_POOL"] = "0"  # watching would add to the host's time
    _import_emulator().install()
    _import_emulator().configure(memory=settings.memory_gb * 1e9, devices=1, card=settings.card)
    import_module("cupy")
    try:
        data = workload.load()
    except FileNotFoundError as error:
        print(f"{workload.name}: skipped: {error}", file=sys.stderr)
        return
    warnings.filterwarnings("ignore", ".*edge of the grid|The value of unique classes")
    calls = [call for call in _CALLS if call != "predict_proba" or call in workload.calls]
    workload = replace(workload, commands=False)  # whose work would be another process's
    # BLAS threads spin after an emulated product, which would count as the host's time.
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        for _ in range(1 + settings.warm):
            adapter = create_adapter(workload, GPUSMO, data, Path(directory), "cuda")
            counts = [count_call(workload.name, call, getattr(adapter, call)) for call in calls]
    yield from counts


def count_call(workload: str, name: str, call: Callable[[], Any]) -> CallCounts:
    """Count the events of `call`. The emulator must be installed."""
    from gpusmo.devices.cuda.backend import CudaBackend
    from gpusmo.devices.cuda.operations import CudaOperations

    emulator, solve_subproblem, upload = (
        _import_emulator(),
        CudaOperations.solve_subproblem,
        CudaBackend.upload_data,
    )
    max_step_counts: list[int] = []
    upload_seconds: list[float] = []

    def count_pair_steps(operations: Any, state: Any, *arguments: Any) -> Any:
        setup_scope.close()
        before, update = (
            emulator.copy_untraced(state.iteration_count),
            solve_subproblem(operations, state, *arguments),
        )
        max_step_counts.append(int((emulator.copy_untraced(state.iteration_count) - before).max()))
        return update

    def time_upload(*arguments: Any, **keywords: Any) -> Any:
        if max_step_counts:
            return upload(*arguments, **keywords)
        start = process_time()
        with emulator.trace() as upload_trace:
            array = upload(*arguments, **keywords)
        upload_seconds.append(process_time() - start - upload_trace.sum_events("").seconds)
        return array

    emulator.pop_peak_bytes()
    with (
        patch.object(CudaOperations, "solve_subproblem", count_pair_steps),
        patch.object(CudaBackend, "upload_data", time_upload),
        emulator.trace() as call_trace,
        ExitStack() as setup_scope,
    ):
        setup_trace = setup_scope.enter_context(emulator.trace())
        call()
    return CallCounts(
        workload,
        name,
        launches=int(call_trace.sum_events("launch").calls),
        waits=int(call_trace.sum_events("wait").calls),
        bytes_to_device=int(call_trace.sum_events("copy to device").amount),
        bytes_to_host=int(call_trace.sum_events("copy to host").amount),
        bytes_on_device=int(call_trace.sum_events("copy on device").amount),
        peak_bytes=emulator.pop_peak_bytes(),
        outer_iteration_count=len(max_step_counts),
        sequential_steps=sum(max_step_counts),
        host_seconds=call_trace.host_seconds,
        setup_seconds=setup_trace.host_seconds - sum(upload_seconds) if max_step_counts else None,
        estimated_seconds=estimate_seconds(call_trace, sum(max_step_counts)),
    )


def estimate_seconds(events: Any, sequential_steps: int) -> float:
    """Return the cost of the emulator's `events` and of the pair steps, at an H100's unit costs."""
    seconds = sequential_steps * _PAIR_STEP_SECONDS
    for prefix, (call_seconds, amount_seconds) in _UNIT_SECONDS.items():
        total = events.sum_events(prefix)
        seconds += total.calls * call_seconds + total.amount * amount_seconds
    return seconds
