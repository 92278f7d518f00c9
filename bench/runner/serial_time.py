"""Measures the time of a call with the GIL held, and with only one thread at work. Linux only.

Each thread has a timer on its own CPU clock, whose signal handler records whether that thread holds
the GIL. The handler is compiled, since Python would run it later and on the main thread.
"""

import ctypes
import signal
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numba

from bench.runner.timing import time_call
from gpusmo.devices.cpu.thread_pool import ThreadPool

_SIGEV_THREAD_ID = 4
_SAMPLE_NANOSECONDS = 1_000_000  # the kernel rounds it up to its tick, of 1 to 10 ms
_SAMPLE_COUNTS = (ctypes.c_int64 * 2)()  # without and with the GIL


class SerialTime(NamedTuple):
    seconds: float
    cpu_seconds: float  # of all threads
    single_thread_seconds: float  # during which at most one thread had work
    sample_count: int
    gil_sample_count: int  # samples in which the sampled thread held the GIL


class _SignalEvent(ctypes.Structure):
    """Linux's `struct sigevent`."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal_number", ctypes.c_int),
        ("notification", ctypes.c_int),
        ("thread_id", ctypes.c_int),
        ("padding", ctypes.c_int * 11),
    )


class _GilSampler:
    """Counts the samples of the threads that have called `add_current_thread`."""

    def __init__(self) -> None:
        _SAMPLE_COUNTS[:] = [0, 0]
        self._timers: list[ctypes.c_void_p] = []
        self._thread_state = threading.local()
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._libc.signal(signal.SIGPROF, _compile_handler(ctypes.addressof(_SAMPLE_COUNTS)).ctypes)

    def add_current_thread(self) -> None:
        if hasattr(self._thread_state, "timer"):
            return
        timer = self._thread_state.timer = ctypes.c_void_p()
        event = _SignalEvent(None, signal.SIGPROF, _SIGEV_THREAD_ID, threading.get_native_id())
        clock = time.CLOCK_THREAD_CPUTIME_ID
        if self._libc.timer_create(clock, ctypes.byref(event), ctypes.byref(timer)):
            raise OSError(ctypes.get_errno(), "timer_create failed for a thread's CPU clock")
        self._timers.append(timer)
        period = (ctypes.c_long * 4)(0, _SAMPLE_NANOSECONDS, 0, _SAMPLE_NANOSECONDS)
        self._libc.timer_settime(timer, 0, period, None)

    def stop_sampling(self) -> tuple[int, int]:
        """Return the number of all samples, and of those with the GIL held."""
        for timer in self._timers:
            self._libc.timer_delete(timer)
        signal.signal(signal.SIGPROF, signal.SIG_IGN)
        return sum(_SAMPLE_COUNTS), _SAMPLE_COUNTS[1]


@cache
def _compile_handler(counts_address: int) -> Any:
    """Return a signal handler that increments the int64 at index `PyGILState_Check()`."""
    check_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
    # `memmove` of no bytes returns its first argument, which Numba then types as a pointer.
    pointer_type = ctypes.POINTER(ctypes.c_int64)
    argument_types = [ctypes.c_size_t] * 3
    to_pointer = ctypes.CFUNCTYPE(pointer_type, *argument_types)(("memmove", ctypes.CDLL(None)))

    def count_sample(signal_number: int) -> None:
        to_pointer(counts_address, counts_address, 0)[check_gil()] += 1

    return numba.cfunc("void(intc)")(count_sample)


class _ActivityTracker:
    """Times the periods in which at most one thread is at work.

    A thread is at work within the measured call or an item of `ThreadPool.map`, unless it is
    waiting for its own call of `map`.
    """

    def __init__(self, sampler: _GilSampler) -> None:
        self.single_thread_seconds = 0.0
        self._sampler = sampler
        self._active_count = 0
        self._change_time = time.perf_counter()
        self._map_items = ThreadPool.map

    def run_task(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._sampler.add_current_thread()
        self._add_active_threads(1)
        try:
            return function(*arguments)
        finally:
            self._add_active_threads(-1)

    def map_items(self, pool: ThreadPool, function: Callable, items: Sequence) -> list[Any]:
        if len(items) <= 1:  # the caller stays at work
            return self._map_items(pool, function, items)
        self._add_active_threads(-1)
        try:
            return self._map_items(pool, partial(self.run_task, function), items)
        finally:
            self._add_active_threads(1)

    def _add_active_threads(self, count: int) -> None:
        now = time.perf_counter()
        # Python switches threads only at calls and loops, so these lines need no lock.
        if self._active_count <= 1:
            self.single_thread_seconds += now - self._change_time
        self._change_time = now
        self._active_count += count


def measure_serial_time(call: Callable[[], Any]) -> SerialTime:
    """Run `call` once. It must be on the main thread, and use no threads but gpusmo's."""
    sampler = _GilSampler()
    tracker = _ActivityTracker(sampler)

    def map_items(pool: ThreadPool, function: Callable, items: Sequence) -> list[Any]:
        return tracker.map_items(pool, function, items)

    cpu_start = time.process_time()
    try:
        with patch.object(ThreadPool, "map", map_items):
            seconds, _ = time_call(partial(tracker.run_task, call))
    finally:
        sample_counts = sampler.stop_sampling()
    cpu_seconds = time.process_time() - cpu_start
    return SerialTime(seconds, cpu_seconds, tracker.single_thread_seconds, *sample_counts)
