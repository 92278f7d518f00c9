"""The fraction of a call in which the GPU is busy, and its slowest kernels.

PyTorch's profiler records all CUDA activity of the process through CUPTI, whichever library
launched it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

_KERNEL_COUNT = 5
_MAX_NAME_LENGTH = 40


class Activity(NamedTuple):
    """One kernel or copy on the device. Times are in seconds."""

    name: str
    start: float
    stop: float


class KernelTotal(NamedTuple):
    name: str
    calls: int
    seconds: float


def record_activities(call: Callable[[], Any]) -> list[Activity]:
    from torch.autograd import DeviceType
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
    return [
        Activity(event.name, event.time_range.start / 1e6, event.time_range.end / 1e6)
        for event in profiler.events()
        if event.device_type == DeviceType.CUDA
    ]


def compute_busy_seconds(activities: Iterable[Activity]) -> float:
    """Return the time in which at least one activity runs."""
    busy_seconds, covered_until = 0.0, float("-inf")
    for _, start, stop in sorted(activities, key=lambda activity: activity.start):
        busy_seconds += max(0.0, stop - max(start, covered_until))
        covered_until = max(covered_until, stop)
    return busy_seconds


def find_slowest_kernels(activities: Iterable[Activity]) -> list[KernelTotal]:
    durations = defaultdict(list)
    for name, start, stop in activities:
        short_name = name.removeprefix("void ").partition("(")[0].strip()[:_MAX_NAME_LENGTH]
        durations[short_name].append(stop - start)
    totals = [
        KernelTotal(name, len(seconds), round(sum(seconds), 6))
        for name, seconds in durations.items()
    ]
    return sorted(totals, key=lambda total: -total.seconds)[:_KERNEL_COUNT]
