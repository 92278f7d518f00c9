"""The CPU's thread pool. Work is split into tiles that each use one BLAS thread.

That parallelises `exp` and the fused loops too, and unlike threaded BLAS it does not slow down
sharply when another process takes a core.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

import joblib
import numpy as np

from gpusmo.devices.cpu.address_space import BYTES_PER_THREAD, get_free_address_space
from gpusmo.devices.cpu.blas import BlasLimits

# Threads take at most this fraction of a limited address space. Kernel rows use the rest better.
_MAX_ADDRESS_SPACE_FRACTION = 0.25
_WAIT_TIMEOUT_SECONDS = 0.2  # on Windows, Ctrl-C cannot interrupt a wait that has no timeout

_BLAS_LIMITS = BlasLimits()
_CPU_COUNT_LOCK = threading.Lock()  # `joblib.cpu_count` may import modules
_cached_cpu_count = cache(joblib.cpu_count)


def _count_cpus() -> int:
    with _CPU_COUNT_LOCK:
        return _cached_cpu_count()


class _Job:
    """One call of `ThreadPool.map`. Its caller and its *helpers* take items until none is left."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.function = function
        self.items = items
        self.results: list[Any] = [None] * len(items)
        self.pending_indices = iter(range(len(items)))
        self.helper_count = 0
        self.completion: SimpleQueue[None] | None = None  # set if the caller waits for helpers


class ThreadPool:
    """A pool whose `map` may be nested: idle workers take items from the busy threads' calls.

    The caller takes part, and workers are woken only while fewer than `max_workers` threads are
    active. So a call costs little more than a loop when all are busy. That matters, since the
    pool's own code holds the GIL.

    Threads start on demand. If the system cannot start one, the work continues with fewer.
    """

    def __init__(self, max_workers: int) -> None:
        self.max_workers = max_workers
        self._workers: list[threading.Thread] = []
        self._unstarted_count = max_workers
        self._active_count = 1  # threads that neither sleep nor wait, including the pool's owner
        self._sleeping_count = 0
        self._open_jobs: list[_Job] = []  # oldest first, and so those with the longest items
        self._lock = threading.RLock()  # never re-entered, but it knows its owner
        self._wake_signals: SimpleQueue[bool] = SimpleQueue()  # False stops the workers
        self._thread_state = threading.local()
        self._errors: list[BaseException] = []

    @property
    def idle_count(self) -> int:
        """The number of threads that would help with a call of `map` now."""
        return max(0, self.max_workers - self._active_count)

    @property
    def is_in_job(self) -> bool:
        """Whether the current thread is within an item that other threads run beside."""
        return getattr(self._thread_state, "is_in_job", False)

    def raise_if_cancelled(self) -> None:
        """Raise `CancelledError` if any task has failed, or the pool is shutting down."""
        if self._errors:
            raise CancelledError

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Return `function(item)` for all `items`, in order. The first error cancels all tasks."""
        self.raise_if_cancelled()
        if self.max_workers == 1 or len(items) <= 1:
            return [function(item) for item in items]
        job = _Job(function, items)
        is_nested = self.is_in_job
        with self._lock:
            self._open_jobs.append(job)
            self._wake_workers(len(items) - 1)
        self._thread_state.is_in_job = True
        try:
            self._process_items(job)
        finally:
            self._thread_state.is_in_job = is_nested
        self._wait_for_helpers(job)
        if self._errors:
            raise CancelledError if is_nested else self._errors[0]
        return job.results

    def shutdown(self) -> None:
        """Cancel the remaining tasks, and wait for the workers to exit."""
        self._errors.append(CancelledError())
        self._release_abandoned_lock()
        with self._lock:
            self._unstarted_count = 0
        self._wake_signals.put(False)
        for worker in self._workers:
            worker.join()
        self._workers.clear()
        self._open_jobs.clear()
        self._errors.clear()
        self.max_workers = 1

    def _process_items(self, job: _Job) -> None:
        try:
            for index in job.pending_indices:
                self.raise_if_cancelled()
                job.results[index] = job.function(job.items[index])
        except BaseException as error:
            self._errors.append(error)
            self._release_abandoned_lock()

    def _release_abandoned_lock(self) -> None:
        """Release the lock if this thread has it: Ctrl-C can strike just as `with` acquires it."""
        with suppress(RuntimeError):
            self._lock.release()

    def _wait_for_helpers(self, job: _Job) -> None:
        with self._lock:
            self._close_job(job)
            if not job.helper_count:
                return
            completion = job.completion = SimpleQueue()
            self._active_count -= 1
            if self._open_jobs:  # a worker uses this thread's core meanwhile
                self._wake_workers(1)
        while True:
            with suppress(Empty):
                completion.get(timeout=_WAIT_TIMEOUT_SECONDS)
                return

    def _close_job(self, job: _Job) -> None:
        """Admit no more helpers to `job`. The caller holds the lock."""
        if job in self._open_jobs:
            self._open_jobs.remove(job)

    def _wake_workers(self, max_count: int) -> None:
        """Wake or start up to `max_count` workers. The caller holds the lock."""
        for _ in range(min(max_count, self.max_workers - self._active_count)):
            if self._sleeping_count:
                self._sleeping_count -= 1
            elif not self._start_worker():
                return
            self._active_count += 1
            self._wake_signals.put(True)

    def _start_worker(self) -> bool:
        if not self._unstarted_count:
            return False
        worker = threading.Thread(target=self._run_worker, name=f"gpusmo_{len(self._workers)}")
        try:
            worker.start()
        except (RuntimeError, MemoryError):  # a limit on processes or on address space
            self._unstarted_count = 0
            return False
        self._workers.append(worker)
        self._unstarted_count -= 1
        return True

    def _run_worker(self) -> None:
        self._thread_state.is_in_job = True
        # MKL and OpenMP builds have a limit per thread.
        with _BLAS_LIMITS.limit_to_one_thread(), np.errstate(all="ignore"):
            while self._wake_signals.get():
                job = self._switch_job(None)
                while job is not None:
                    self._process_items(job)
                    job = self._switch_job(job)
        self._wake_signals.put(False)  # for the next worker

    def _switch_job(self, finished_job: _Job | None) -> _Job | None:
        """Leave `finished_job`, and join the oldest open job. None means that the worker sleeps."""
        with self._lock:
            if finished_job is not None:
                self._close_job(finished_job)
                finished_job.helper_count -= 1
                if finished_job.completion is not None and not finished_job.helper_count:
                    self._active_count += 1
                    finished_job.completion.put(None)
            if not self._open_jobs or self._active_count > self.max_workers:
                self._active_count -= 1
                self._sleeping_count += 1
                return None
            job = self._open_jobs[0]
            job.helper_count += 1
            if job.helper_count + 1 == self.max_workers:  # memory is budgeted for so many threads
                self._close_job(job)
            return job


@contextmanager
def open_thread_pool(n_jobs: int | None) -> Iterator[ThreadPool]:
    """Yield a pool, with BLAS limited to one thread meanwhile.

    `n_jobs` counts threads as in joblib, except that None means as many as BLAS was allowed.
    """
    with _BLAS_LIMITS.limit_to_one_thread() as previous_limits:
        if n_jobs is None:
            n_jobs = min([_count_cpus(), *previous_limits])
        worker_count = n_jobs if n_jobs > 0 else _count_cpus() + 1 + n_jobs
        if worker_count > 1:
            available_bytes = _MAX_ADDRESS_SPACE_FRACTION * get_free_address_space()
            worker_count = min(worker_count, int(available_bytes / BYTES_PER_THREAD))
        pool = ThreadPool(max(1, worker_count))
        try:
            yield pool
        finally:
            pool.shutdown()
