"""Finding a Dask cluster, reserving its workers, and dividing a worker's resources among tasks."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpusmo.backend import memory_model
from gpusmo.training.distributed.retry import WorkerLostError, wait_until
from gpusmo.training.resources import Resources

CONNECT_TIMEOUT_SECONDS: float = 4
JOIN_TIMEOUT_SECONDS: float = 30  # for a first worker to join, or a dead one to be restarted
_PROVISIONING_TIMEOUT_SECONDS = 1800  # further, for one requested from a cloud or a job queue


def get_active_client() -> Any:
    """Return the default Dask client, or None. A task gets None, since waiting could deadlock."""
    distributed = sys.modules.get("distributed")
    if distributed is None:
        return None
    try:
        distributed.get_worker()
    except ValueError:
        with suppress(ValueError):
            client = distributed.Client.current()
            return client if client.status == "running" else None
    return None


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[Any]:
    """Make a client of the scheduler at `address` the active one, within a `with` block."""
    try:
        from distributed import Client
    except ImportError:
        raise RuntimeError("A scheduler needs Dask: add gpusmo's extra 'dask'.") from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except OSError as error:
        raise OSError(
            f"No Dask scheduler answered at {address} within {CONNECT_TIMEOUT_SECONDS} s. Check "
            "the address, and that `dask scheduler` is running there."
        ) from error
    with client, client.as_current():
        yield client


def submit_reservation(client: Any, address: str | None = None) -> Any:
    """Submit a task that runs on `address`, or on any worker, until its future is released.

    Dask counts only tasks as work. While this one exists the scheduler's `idle_timeout` does not
    expire, and an adaptive cluster starts a first worker and does not retire the one that runs it.
    """
    return client.submit(_hold_reservation, workers=address, pure=False)


@contextmanager
def reserve_worker(client: Any) -> Iterator[None]:
    """Hold a reservation of any one worker within a `with` block."""
    reservation = submit_reservation(client)
    try:
        yield
    finally:
        reservation.release()


def _hold_reservation() -> None:
    """Wait, outside the worker's thread pool, until this task is cancelled or the worker closes."""
    from distributed import Status, get_worker, secede

    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    secede()
    running_states = "executing", "long-running"
    closed_statuses = Status.closing, Status.closed, Status.failed
    wait_until(lambda: task.state not in running_states or worker.status in closed_statuses)


def await_workers(client: Any, is_after_loss: bool) -> list[int]:
    """Return the thread count of each worker, once there is one.

    The caller must hold a reservation, or an adaptive cluster starts no worker.
    """
    # `Client.wait_for_workers` replaces the cluster manager's record of its workers. If the
    # notice of a removed worker is still in transit, the manager's watcher then fails on it.
    start_time = time.monotonic()
    thread_counts = wait_until(client.nthreads, JOIN_TIMEOUT_SECONDS)
    if not thread_counts:
        # A cluster manager's `plan` has the workers that it has requested.
        wait_until(
            lambda: client.nthreads() or not getattr(client.cluster, "plan", None),
            _PROVISIONING_TIMEOUT_SECONDS,
        )
        thread_counts = client.nthreads()
    if thread_counts:
        return list(thread_counts.values())
    cause = "All workers died, and none" if is_after_loss else "No worker"
    raise OSError(
        f"{cause} joined the Dask cluster within {time.monotonic() - start_time:.0f} s. Start one "
        "with `dask worker ADDRESS`, or close the client to train in this process."
    )


def broadcast_value(client: Any, value: Any) -> Any:
    """Send `value` to every worker, and return its future."""
    try:
        return client.scatter([value], broadcast=True, hash=False)[0]
    except OSError as error:
        raise WorkerLostError from error


def limit_to_worker(resources: Resources, worker: Any, concurrent_task_count: int) -> Resources:
    """Return `resources` for one of `concurrent_task_count` tasks that run at once on `worker`."""
    memory_limit = worker.memory_manager.memory_limit or np.inf
    return replace(
        resources,
        n_jobs=resources.n_jobs or max(1, worker.state.nthreads // concurrent_task_count),
        host_memory_limit=memory_model.compute_worker_budget(memory_limit),
        concurrent_task_count=concurrent_task_count,
    )
