"""The resources of a fit or a prediction: device, threads, memory and time.

`gpusmo.backend.memory_model` describes the budgets, and the order of recovery from `MemoryError`.
"""

import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from gpusmo.backend import Backend, Tuning, cost_model, memory_model
from gpusmo.devices import is_on_gpu, select_backend
from gpusmo.solver import Limits

_CPU_CORE_TUNING = Tuning()


class ResourceEstimate(NamedTuple):
    """The approximate size of a job, by which its device is selected."""

    cpu_seconds: float  # on one core
    min_device_bytes: int  # on a GPU
    resident_gpu: int | None  # the index of the GPU that holds the data

    @classmethod
    def for_fit(cls, data: Any, kernel_count: int = 1) -> Self:
        """Estimate fits of `data` with `kernel_count` kernels in sequence, as in a search."""
        row_count = data.shape[0]
        resident_gpu = _get_resident_gpu(data)
        seconds = cost_model.estimate_fit_seconds(
            _CPU_CORE_TUNING, row_count, _count_values_per_row(data), kernel_count
        )
        if sparse.issparse(data):
            data_bytes = memory_model.estimate_sparse_data_bytes(data.nnz)
        else:
            uploaded_itemsize = data.dtype.itemsize if resident_gpu is None else 0
            data_bytes = memory_model.estimate_dense_data_bytes(data.size, uploaded_itemsize)
        solver_bytes = memory_model.estimate_solver_bytes(row_count)
        return cls(seconds, data_bytes + solver_bytes, resident_gpu)

    @classmethod
    def for_prediction(cls, data: Any, vector_count: int) -> Self:
        """Estimate a prediction of `data` by a model with `vector_count` support vectors."""
        seconds = cost_model.estimate_prediction_seconds(
            _CPU_CORE_TUNING, data.shape[0], _count_values_per_row(data), vector_count
        )
        return cls(seconds, 0, _get_resident_gpu(data))


def _count_values_per_row(data: Any) -> int:
    return (data.nnz if sparse.issparse(data) else data.size) // data.shape[0]


def _get_resident_gpu(data: Any) -> int | None:
    return data.device.id if is_on_gpu(data) else None


@dataclass(frozen=True)
class Resources:
    """The user's limits on a job, and those of the process that runs it."""

    device: str = "auto"
    n_jobs: int | None = None
    cache_size: float | None = None
    max_iter: int = -1
    max_time: float | None = None
    verbose: bool = False
    host_memory_limit: float = np.inf  # in bytes; finite on a Dask worker
    concurrent_task_count: int = 1  # tasks in this process that divide its memory

    @property
    def _cache_bytes(self) -> float:
        return float(self.cache_size or np.inf) * memory_model.MEGABYTE

    def start_limits(self) -> Limits:
        """Return the solver's limits, with a deadline of `max_time` from now."""
        return Limits(self.max_iter, time.monotonic() + (self.max_time or np.inf))

    def get_cache_budget(self, backend: Backend, reserved_bytes: int = 0) -> int:
        """Return the bytes for kernel values and scratch, once `reserved_bytes` are allocated."""
        budget = memory_model.compute_budget(backend.get_usable_bytes() - reserved_bytes)
        process_limit = self.host_memory_limit if backend.is_host else np.inf
        return int(min(budget, process_limit, self._cache_bytes) / self.concurrent_task_count)

    def get_scratch_budget(
        self, backend: Backend, value_count: int, reserved_bytes: int = 0
    ) -> int:
        """Return `get_cache_budget`, but skip its query of the host for a small `value_count`."""
        if value_count <= memory_model.SMALL_JOB_VALUES and backend.is_host:
            budget = memory_model.SMALL_JOB_THREAD_BYTES * backend.thread_count
            return int(min(budget, self._cache_bytes))
        return self.get_cache_budget(backend, reserved_bytes)

    def select_backend(self, estimate: ResourceEstimate) -> Backend:
        """Return the back end that `device` selects for a job of this `estimate`."""
        return select_backend(self.device, self.n_jobs, *estimate)

    def fall_back_to_cpu(self, gpu: Backend, estimate: ResourceEstimate) -> Self:
        """Return the resources for a job that ran out of memory on `gpu`, with a warning.

        Raise `MemoryError` unless `device` is "auto". The job must have released its arrays.
        """
        gpu.reclaim_memory()
        free_bytes = gpu.get_free_bytes()
        required = "more than that"
        if estimate.min_device_bytes > free_bytes:
            required = f"about {estimate.min_device_bytes:,}"
        cause = f"{gpu.name} has {free_bytes:,} bytes free, and this job needs {required}."
        if self.device != "auto":
            raise MemoryError(
                f"device={self.device!r} cannot be used. {cause} device='cpu' needs no GPU."
            )
        warnings.warn(f"Using the CPU. {cause}", RuntimeWarning, stacklevel=2)
        return replace(self, device="cpu")

    def run_on_backend[Result](
        self, estimate: ResourceEstimate, function: Callable[[Backend], Result]
    ) -> Result:
        """Call `function` with an active back end, and again on the CPU if a GPU runs out."""
        backend = self.select_backend(estimate)
        try:
            with backend.activate_device():
                return function(backend)
        except KeyboardInterrupt as interrupt:
            release_interrupted_job(interrupt, backend)
            raise
        except MemoryError:
            if backend.is_host:
                raise
        return self.fall_back_to_cpu(backend, estimate).run_on_backend(estimate, function)


def release_interrupted_job(interrupt: KeyboardInterrupt, backend: Backend) -> None:
    """Replace the traceback of `interrupt` by its text, and free the memory of `backend`.

    A notebook keeps the last traceback, whose frames would hold gigabytes of kernel rows.
    """
    interrupt.add_note("".join(["In:\n", *traceback.format_tb(interrupt.__traceback__)]))
    traceback.clear_frames(interrupt.__traceback__)
    interrupt.__traceback__ = None
    backend.reclaim_memory()


def set_chunk_size(backend: Backend, memory_bytes: int) -> None:
    """Make passes over raw data on `backend` use chunks whose copies fit `memory_bytes`."""
    backend.chunk_values = memory_model.compute_chunk_values(
        backend.tuning, memory_bytes, backend.thread_count
    )


class ShrinkingBudget:
    """A context that suppresses `MemoryError`, and then gives a smaller budget on the next entry.

    The error propagates once the budget has reached its minimum. Use it in a loop::

        budget = ShrinkingBudget(backend, initial_bytes)
        while True:
            with budget as memory_bytes:
                return compute(memory_bytes)
    """

    def __init__(self, backend: Backend, memory_bytes: int) -> None:
        self._backend = backend
        self._memory_bytes = memory_bytes
        self._is_retry = False

    def __enter__(self) -> int:
        # Not in `__exit__`, where the traceback still holds the arrays of the failed attempt.
        if self._is_retry:
            self._backend.reclaim_memory()
            free_bytes = self._backend.get_usable_bytes()
            self._memory_bytes = memory_model.reduce_budget(self._memory_bytes, free_bytes)
        set_chunk_size(self._backend, self._memory_bytes)
        return self._memory_bytes

    def __exit__(self, error_type: object, error: BaseException | None, trace: object) -> bool:
        can_shrink = self._memory_bytes > memory_model.MIN_BUDGET_BYTES
        self._is_retry = isinstance(error, MemoryError) and can_shrink
        return self._is_retry


def retry_with_less_memory[Result](
    backend: Backend, memory_bytes: int, function: Callable[[int], Result]
) -> Result:
    """Return `function(budget)`, within a `ShrinkingBudget` that starts at `memory_bytes`."""
    budget = ShrinkingBudget(backend, memory_bytes)
    while True:
        with budget as budget_bytes:
            return function(budget_bytes)
