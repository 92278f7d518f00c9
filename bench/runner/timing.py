"""The timing loops and the pass criterion that all of the benchmark's entry points share."""

import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import psutil

from bench.runner.isolation import run_isolated

CAN_TIME = hasattr(signal, "setitimer")  # timeouts and peak memory need POSIX
_REPEAT_SECONDS = 2.0
_MAX_REPEATS = 101
_MEMORY_POLL_SECONDS = 0.005

# A picklable function that sets up untimed state, and whose context is the call to time.
type Variant = Callable[[], AbstractContextManager[Callable[[], Any]]]


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float  # of all threads of the process
    added_mb: float  # the peak of resident memory, less its value before the call


def time_call(call: Callable[[], Any], timeout: float = 0) -> tuple[float, Any]:
    """Return the seconds and the result of `call`. After `timeout` seconds the process ends."""
    # The alarm's default action ends the process, even inside C code that holds the GIL.
    signal.setitimer(signal.ITIMER_REAL, timeout)
    start_time = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start_time
    signal.setitimer(signal.ITIMER_REAL, 0)
    return seconds, result


def repeat_call(call: Callable[[], Any]) -> tuple[float, int]:
    """Repeat `call` for about two seconds. Return the median seconds and the repeat count."""
    seconds: list[float] = []
    while sum(seconds) < _REPEAT_SECONDS and len(seconds) < _MAX_REPEATS:
        seconds.append(time_call(call)[0])
    return statistics.median(seconds), len(seconds)


def measure_variants(variants: Mapping[str, Variant], repeats: int) -> dict[str, Measurement]:
    """Return and print the median measurement of each variant, over fresh processes.

    The variants alternate, so that a change in the host's load affects all of them alike.
    """
    samples: dict[str, list[Measurement]] = {name: [] for name in variants}
    for _ in range(repeats):
        for name, variant in variants.items():
            measurements, exit_code = run_isolated(_measure_variant, variant)
            if exit_code != 0:
                raise RuntimeError(f"The variant {name!r} ended with exit code {exit_code}.")
            samples[name] += measurements
    medians = {name: Measurement(*np.median(rows, axis=0)) for name, rows in samples.items()}
    for name, (seconds, cpu_seconds, added_mb) in medians.items():
        print(f"{name}: {seconds:.3g} s on {cpu_seconds / seconds:.1f} cores, {added_mb:.0f} MB")
    return medians


def check_ratio(label: str, value: float, reference: float, max_ratio: float) -> bool:
    """Print `value / reference` beside its target, and return whether it is within `max_ratio`."""
    ratio = value / reference
    is_met = bool(ratio <= max_ratio)
    print(f"{label}: {ratio:.3g}x; target {max_ratio:.3g}x: {'met' if is_met else 'MISSED'}")
    return is_met


def _measure_variant(variant: Variant) -> Iterator[Measurement]:
    with variant() as call:
        process = psutil.Process()
        is_finished = threading.Event()
        resident_bytes = [process.memory_info().rss]

        def poll_memory() -> None:
            while not is_finished.wait(_MEMORY_POLL_SECONDS):
                resident_bytes.append(process.memory_info().rss)

        threading.Thread(target=poll_memory, daemon=True).start()
        cpu_start = time.process_time()
        seconds, _ = time_call(call)
        cpu_seconds = time.process_time() - cpu_start
        is_finished.set()
    yield Measurement(seconds, cpu_seconds, (max(resident_bytes) - resident_bytes[0]) / 1e6)
