"""The serial fraction of a fit: `python -m bench.serial [WORKLOAD...]`. It needs Linux.

Each workload is fitted on two threads in a fresh process. The exit status is 1 if the time with the
GIL held, or the time with one thread at work, exceeds its target fraction of the CPU time.
"""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import joblib
import numpy as np
from sklearn.base import clone

from bench.runner.isolation import run_isolated
from bench.runner.serial_time import SerialTime, measure_serial_time
from bench.runner.timing import check_ratio, measure_variants
from bench.workloads import WORKLOADS
from gpusmo.devices.cpu.loop_selection import loop_selector

MAX_SERIAL_FRACTIONS = {
    "mnist-60k": 0.04,
    "search-10k": 0.04,
    "letters-26": 0.04,
    "table-200k": 0.12,
    "mnist-60k-even": 0.12,
}
_WARM_UP_ROWS = 5000  # enough to compile the loops that only large fits use


@contextmanager
def _prepare_fit(name: str, n_jobs: int) -> Iterator[Callable[[], Any]]:
    warnings.filterwarnings("ignore", ".*edge of the grid")
    loop_selector.use_compiled_loops()
    data = WORKLOADS[name].load()
    model = WORKLOADS[name].create_estimator(device="cpu", n_jobs=n_jobs)
    clone(model).fit(data.X[:_WARM_UP_ROWS], data.y[:_WARM_UP_ROWS])
    yield partial(model.fit, data.X, data.y)


def _measure_fits(name: str, min_cpu_seconds: float) -> Iterator[SerialTime]:
    with _prepare_fit(name, 2) as fit:
        measurements = [measure_serial_time(fit)]
        while sum(item.cpu_seconds for item in measurements) < min_cpu_seconds:
            measurements.append(measure_serial_time(fit))
    yield from measurements


def check_serial_fractions(name: str, min_cpu_seconds: float) -> bool:
    """Print the serial fractions of the workload `name`. Return whether they meet its target."""
    measurements, exit_code = run_isolated(_measure_fits, name, min_cpu_seconds)
    if exit_code != 0:
        raise RuntimeError(f"The workload {name!r} ended with exit code {exit_code}.")
    total = SerialTime(*np.sum(measurements, axis=0))
    sample_count = max(1, total.sample_count)
    gil_fraction = total.gil_sample_count / sample_count
    standard_error = np.sqrt(gil_fraction * (1 - gil_fraction) / sample_count)
    single_fraction = total.single_thread_seconds / total.cpu_seconds
    print(
        f"{name}: {total.seconds / len(measurements):.3g} s; "
        f"GIL held {gil_fraction:.1%} +- {standard_error:.1%}; one thread {single_fraction:.1%}"
    )
    if name not in MAX_SERIAL_FRACTIONS:
        return True
    return check_ratio(name, max(gil_fraction, single_fraction), 1, MAX_SERIAL_FRACTIONS[name])


def list_thread_counts(core_count: int) -> list[int]:
    """Return the powers of two below `core_count`, and `core_count`."""
    return [1 << power for power in range((core_count - 1).bit_length())] + [core_count]


def print_scaling_curve(name: str, repeats: int) -> None:
    counts = list_thread_counts(joblib.cpu_count())
    variants = {f"{name}, n_jobs={count}": partial(_prepare_fit, name, count) for count in counts}
    seconds = [median.seconds for median in measure_variants(variants, repeats).values()]
    speedups = (f"{count}: {seconds[0] / seconds[i]:.2f}x" for i, count in enumerate(counts))
    print(f"{name}, speed-up by n_jobs: {', '.join(speedups)}")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(MAX_SERIAL_FRACTIONS))
    parser.add_argument("--cores", action="store_true", help="time n_jobs = 1, 2, 4, ... instead")
    parser.add_argument("--repeats", type=int, default=3, help="of each fit, with --cores")
    parser.add_argument("--cpu-seconds", type=float, default=20, help="to sample, at the least")
    options = parser.parse_args(arguments)
    if unknown_names := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"unknown workloads {unknown_names}; see `python -m bench --list`")
    if options.cores:
        for name in options.workloads:
            print_scaling_curve(name, options.repeats)
        return 0
    if sys.platform != "linux":
        parser.error("the serial fraction needs Linux's per-thread timers; --cores does not")
    targets_met = [check_serial_fractions(name, options.cpu_seconds) for name in options.workloads]
    return int(not all(targets_met))


if __name__ == "__main__":
    sys.exit(main())
