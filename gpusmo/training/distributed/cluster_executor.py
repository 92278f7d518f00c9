"""The executor that solves and scores in tasks on a Dask cluster.

The data is sent to each worker once. A task is a part of one job's problems, which the worker plans
and solves on the device that it selects. Tasks keep no state, so any of them can run again.

Dask reruns a dead worker's task only while another worker has its data, and it drops unused copies
within seconds. So if a task is cancelled, the data is sent and the task is submitted again.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from functools import partial
from types import TracebackType
from typing import Any, Self

import numpy as np

from gpusmo.backend import ceil_div, cost_model
from gpusmo.kernels.formula import Kernel
from gpusmo.model.model import Model
from gpusmo.training.distributed.retry import WorkerLostError, retry_on_worker_loss
from gpusmo.training.distributed.workers import (
    await_workers,
    broadcast_value,
    limit_to_worker,
    submit_reservation,
)
from gpusmo.training.local_executor import LocalExecutor
from gpusmo.training.planner import partition_problems
from gpusmo.training.problem_set import ProblemSet
from gpusmo.training.progress import GapHistory, GapPath, ProgressReporter
from gpusmo.training.resources import Resources
from gpusmo.training.results import ResultCollector, SolveResult

_TASKS_PER_THREAD = 2  # more would balance the load better, but each prepares the data again


@dataclass(eq=False)
class _Task:
    """A call of `function(executor, *broadcast_arguments, *arguments)` on a worker."""

    function: Callable[..., Any]
    broadcast_arguments: list[Any]  # sent to all workers, once for all tasks
    arguments: tuple[Any, ...]
    group_size: int  # the tasks that are submitted together, including this one
    future: Any = None
    generation: int = 0  # of the broadcast data that `future` depends on


class ClusterExecutor(LocalExecutor):
    """Runs problems on the workers. Small jobs and light work stay on this process's CPU."""

    def __init__(self, client: Any, data: Any, resources: Resources) -> None:
        super().__init__(data, replace(resources, device="cpu"))
        self._client = client
        self._worker_resources = resources
        self._runs_locally = False
        self._devices: set[str] = set()
        self._thread_counts: list[int] = []  # by worker; empty until this generation's first task
        self._generation = 0  # incremented when the workers lose the broadcast data
        self._broadcasts: dict[int, tuple[Any, Any]] = {}  # a value and its future, by `id(value)`
        self._pending_tasks: list[_Task] = []  # whose results have not been fetched
        # The future of `submit_reservation`. It covers this process's own work between tasks.
        self._reservation: Any = None

    def __enter__(self) -> Self:
        super().__enter__()
        # Wall-clock time, since monotonic clocks differ between machines.
        self._deadline = time.time() + (self._worker_resources.max_time or np.inf)
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            for task in self._pending_tasks:
                if task.future is not None:
                    task.future.release()
            self._release_broadcasts()
            self._release_reservation()
        finally:
            super().__exit__(error_type, error, traceback)

    @property
    def device(self) -> str:
        return ", ".join(sorted(self._devices))

    def solve(
        self, jobs: list[tuple[Kernel, ProblemSet]], reporter: ProgressReporter
    ) -> Iterator[SolveResult]:
        self._runs_locally = self._is_faster_locally([problem_set for _, problem_set in jobs])
        if self._runs_locally:
            self._devices.add(super().device)
            yield from super().solve(jobs, reporter)
            return
        for tasks in self._create_solve_tasks(jobs, reporter.history is not None):
            collector = ResultCollector()
            for task in tasks:
                result, paths = self._fetch_result(task)
                collector.add_result(result)
                reporter.add_paths(paths)
                reporter(len(result.info.kkt_gap), float(result.info.kkt_gap.max()))
            yield collector.merge_results()

    def compute_decision_values(
        self, requests: list[tuple[Model, np.ndarray]]
    ) -> Iterator[np.ndarray]:
        if self._runs_locally:
            return super().compute_decision_values(requests)
        tasks = [_Task(_evaluate_request, [], request, len(requests)) for request in requests]
        self._pending_tasks += tasks
        return map(self._fetch_result, tasks)

    def _is_faster_locally(self, problem_sets: list[ProblemSet]) -> bool:
        if self._worker_resources.device not in ("auto", "cpu"):
            return False  # this process may have no GPU
        sample_counts = np.concatenate(
            [problem_set.count_samples(np.arange(len(problem_set))) for problem_set in problem_sets]
        )
        tuning = self.backend.tuning
        seconds = cost_model.estimate_problems_seconds(
            tuning, self._estimate.cpu_seconds, self.data.shape[0], sample_counts
        )
        return seconds < tuning.min_cluster_seconds

    def _create_solve_tasks(
        self, jobs: list[tuple[Kernel, ProblemSet]], records_gaps: bool
    ) -> list[list[_Task]]:
        """Return the tasks of each job. They are submitted when a result is next fetched."""
        self._ensure_workers()
        tasks_per_job = ceil_div(_TASKS_PER_THREAD * sum(self._thread_counts), len(jobs))
        partitions = [partition_problems(problem_set, tasks_per_job) for _, problem_set in jobs]
        task_count = sum(map(len, partitions))
        tasks_by_job = []
        for (kernel, problem_set), partition in zip(jobs, partitions, strict=True):
            tasks = [
                _Task(_solve_part, [problem_set], (kernel, indices, records_gaps), task_count)
                for indices in partition
            ]
            self._pending_tasks += tasks
            tasks_by_job.append(tasks)
        return tasks_by_job

    def _fetch_result(self, task: _Task) -> Any:
        device, result = retry_on_worker_loss(self._client, partial(self._attempt_task, task))
        self._pending_tasks.remove(task)
        task.future.release()
        self._devices.add(device)
        return result

    def _attempt_task(self, task: _Task, is_retry: bool) -> tuple[str, Any]:
        """Submit every pending task that is new or was cancelled, and wait for `task`."""
        if is_retry:
            # Send the data again, unless that has been done since `task` was submitted.
            if task.future is None or task.generation == self._generation:
                self._release_broadcasts()
                self._generation += 1
                self._thread_counts = []
            task.future = None
        self._ensure_workers()
        try:
            for pending_task in self._pending_tasks:
                if self._needs_submission(pending_task):
                    self._submit_task(pending_task)
            return task.future.result()
        except CancelledError as error:
            raise WorkerLostError from error

    def _needs_submission(self, task: _Task) -> bool:
        if task.future is None:
            return True
        return task.generation < self._generation and task.future.cancelled()

    def _submit_task(self, task: _Task) -> None:
        data, *broadcast_arguments = map(
            self._broadcast_once, [self.data, *task.broadcast_arguments]
        )
        tasks_per_worker = ceil_div(task.group_size, len(self._thread_counts))
        task.future = self._client.submit(
            _run_on_worker,
            data,
            self._worker_resources,
            self._deadline,
            tasks_per_worker,
            task.function,
            *broadcast_arguments,
            *task.arguments,
            pure=False,
        )
        task.generation = self._generation

    def _ensure_workers(self) -> None:
        """Reserve a worker and wait for it, once in each generation."""
        if not self._thread_counts:
            self._release_reservation()
            self._reservation = submit_reservation(self._client)
            self._thread_counts = await_workers(self._client, self._generation > 0)

    def _broadcast_once(self, value: Any) -> Any:
        if id(value) not in self._broadcasts:
            self._broadcasts[id(value)] = value, broadcast_value(self._client, value)
        return self._broadcasts[id(value)][1]

    def _release_broadcasts(self) -> None:
        """Release the broadcast values. Dask keeps each until no submitted task needs it."""
        for _, future in self._broadcasts.values():
            future.release()
        self._broadcasts.clear()

    def _release_reservation(self) -> None:
        if self._reservation is not None:
            self._reservation.release()


# The functions below run on the workers.


def _run_on_worker(
    data: Any,
    resources: Resources,
    deadline: float,
    tasks_per_worker: int,
    function: Callable[..., Any],
    *arguments: Any,
) -> tuple[str, Any]:
    """Return the device and `function(executor, *arguments)`, within one task's resources."""
    from distributed import get_worker

    worker = get_worker()
    resources = limit_to_worker(resources, worker, min(tasks_per_worker, worker.state.nthreads))
    resources = replace(resources, max_time=max(1e-9, deadline - time.time()))
    with LocalExecutor(data, resources, is_finite=True) as executor:
        result = function(executor, *arguments)
        return executor.device, result


def _solve_part(
    executor: LocalExecutor,
    problem_set: ProblemSet,
    kernel: Kernel,
    problem_indices: np.ndarray,
    records_gaps: bool,
) -> tuple[SolveResult, list[GapPath]]:
    history = GapHistory()
    reporter = ProgressReporter(history if records_gaps else None)
    return executor.solve_job((kernel, problem_set), reporter, problem_indices), history.paths


def _evaluate_request(executor: LocalExecutor, model: Model, row_indices: np.ndarray) -> np.ndarray:
    return next(executor.compute_decision_values([(model, row_indices)]))
