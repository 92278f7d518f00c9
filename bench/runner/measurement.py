"""Time and score one solver on one workload. This runs in a fresh process."""

import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import psutil
from sklearn.metrics import log_loss

from bench.datasets.real import Dataset
from bench.runner import gpu_profile, machine
from bench.runner.adapters import EstimatorAdapter, create_adapter
from bench.runner.results import Row, Timing
from bench.runner.solvers import CUML, GPUSMO, Solver, has_fallen_back
from bench.runner.timing import repeat_call, time_call
from bench.scorer import optimality
from bench.scorer.problems import (
    count_fit_flops,
    count_predict_flops,
    extract_problems,
    get_support_indices,
)
from bench.workloads import Workload

_LONG_SECONDS = 10.0
_VERY_LONG_SECONDS = 60.0  # beyond this, compilation is negligible


@dataclass(frozen=True)
class Options:
    device: str = "auto"  # gpusmo's
    timeout: float = 0  # seconds for one call of a peer; 0 is no limit
    slow: bool = False
    gap: bool | None = None  # None: as the workload says
    repeat: bool = True
    profile: bool = False  # gpusmo's calls on a GPU


def measure_solver(
    row: Row, workload: Workload, solver: Solver, data_file: Path, options: Options
) -> Iterator[Row]:
    """Fill in `row`, yielding it as it would stand if the process were killed next."""
    if solver.get_estimator_class(workload.formulation) is None:
        row.notes.append(f"skipped: it has no {workload.formulation}")
        yield row
        return
    # The peers would say at every repeat that `probability` is deprecated, or ignores the seed.
    warnings.filterwarnings("ignore", "The `probability` parameter|random_state does not influence")
    warnings.filterwarnings("ignore", ".*edge of the grid|The number of unique classes")
    data: Dataset = joblib.load(data_file)
    if solver == CUML:
        data = replace(data, X=data.X.astype(np.float32), X_test=data.X_test.astype(np.float32))
    row.shape = data.X.shape
    timeout = 0 if solver == GPUSMO else options.timeout
    adapter = create_adapter(workload, solver, data, data_file.parent, options.device, timeout)
    loaded_mb = psutil.Process().memory_info().rss / 1e6

    # gpusmo may compile in its first call, so all but its longest get a second. A peer's long
    # call is not repeated, so a small fit and prediction take its one-off costs beforehand.
    warm_up_seconds, is_warmed_up = (0.0, False) if solver == GPUSMO else time_call(adapter.warm_up)
    max_repeated_seconds = _VERY_LONG_SECONDS if solver == GPUSMO else _LONG_SECONDS

    for name in workload.calls:
        yield replace(row, timings=row.timings | {name: Timing(timeout, timed_out=True)})
        first_seconds, output = time_call(getattr(adapter, name), timeout)
        timing = row.timings[name] = Timing(
            first_seconds, first_seconds + warm_up_seconds if name == "fit" else first_seconds
        )
        if name == "fit":
            if not workload.commands:  # whose memory is another process's
                row.peak_mb = _get_peak_mb()
                row.peak_over_data_mb = max(0.0, row.peak_mb - loaded_mb)
            row.device, row.split_correct = adapter.get_device(), adapter.count_correct_by_split()
            if has_fallen_back(solver, adapter.get_fitted_svm()[0]):
                row.notes.append("it fell back to stock scikit-learn")
        elif name == "predict":
            row.score = optimality.score_predictions(workload.formulation, data.y_test, output)
        elif name == "predict_proba":
            row.log_loss = float(log_loss(data.y_test, output / output.sum(axis=1, keepdims=True)))

        if options.repeat and first_seconds <= max_repeated_seconds:
            if solver == GPUSMO:
                _load_compiled_loops(getattr(adapter, name))
            timing.seconds, timing.repeats = repeat_call(getattr(adapter, name))
        else:
            row.notes.append(
                f"{name}: one call" + (", after a small warm-up" if is_warmed_up else "")
            )
    yield row
    # After all timings, since the profiler slows every later launch.
    if options.profile and solver == GPUSMO and str(row.device).startswith("cuda"):
        for name, timing in row.timings.items():
            activities = gpu_profile.record_activities(getattr(adapter, name))
            timing.gpu_busy_seconds = gpu_profile.compute_busy_seconds(activities)
            timing.slowest_kernels = gpu_profile.find_slowest_kernels(activities)
        yield row
    _score_solution(row, adapter, workload.computes_kkt_gap if options.gap is None else options.gap)
    yield row


def _load_compiled_loops(call: Callable[[], Any]) -> None:
    """Run `call` on the compiled loops if it has run in NumPy, as a small job does at first."""
    # Imported here, to keep gpusmo out of the peers' processes.
    from gpusmo.devices.cpu.loop_selection import loop_selector

    if not loop_selector.is_compiled:
        loop_selector.use_compiled_loops()
        call()


def _get_peak_mb() -> float:
    import resource  # here, as Windows lacks it

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _score_solution(row: Row, adapter: EstimatorAdapter, computes_kkt_gap: bool) -> None:
    workload, data, (model, params) = adapter.workload, adapter.data, adapter.get_fitted_svm()
    if row.device and row.device.startswith("cuda"):
        name, gflops = machine.describe_gpu(row.device)
        row.hardware = replace(row.hardware, gpu=name, gflops=gflops)
    problems = extract_problems(model, workload.formulation, data.y)
    if problems is None:
        row.notes.append("it does not expose its dual solution")
        return
    row.n_support = len(get_support_indices(problems))
    if params.get("kernel") not in ("linear", "precomputed"):  # which need no such product
        rate = row.hardware.gflops * 1e9
        # Only a search's last fit is known, and many targets share their products.
        if not (workload.is_search or workload.has_many_targets):
            row.timings["fit"].gemm_seconds = count_fit_flops(problems, data.X) / rate
        row.timings["predict"].gemm_seconds = (
            count_predict_flops(problems, data.X, data.X_test) / rate
        )
    if computes_kkt_gap:
        result = optimality.compute_optimality(problems, data.X, workload.formulation, params)
        row.kkt_gap, row.objective = result.kkt_gap, result.objective
        row.infeasibility = result.infeasibility
