"""One fit on all the workers of a Dask cluster, each of which holds a shard of the data.

A shard is a Dask actor, so it stays on its worker and is freed with its future. Requests go to all
workers at once with `Client.run`. A shard that does not respond was lost with its worker, and is
rebuilt from the input. Nothing else is lost, since the solver's vectors are in this process.

Several workers can share one process, so no shard is stored in a module variable. A request names
the task keys of the current actors, and each worker looks them up among its own.

The scheduler does not count `Client.run` as work, so each shard also reserves its worker.
"""

import asyncio
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpusmo.backend import cost_model
from gpusmo.devices import CpuBackend, select_backend
from gpusmo.gram.sharded.rows import ShardedRows
from gpusmo.gram.sharded.shard import Shard
from gpusmo.training.distributed.retry import (
    SCHEDULER_LOST_MESSAGE,
    WorkerLostError,
    retry_on_worker_loss,
    wait_until,
)
from gpusmo.training.distributed.workers import (
    await_workers,
    limit_to_worker,
    reserve_worker,
    submit_reservation,
)
from gpusmo.training.resources import ResourceEstimate, Resources, set_chunk_size

SMALL_DATA_BYTES = 1 << 27  # assumed to fit any worker, so that none has to be queried
RESTART_TIMEOUT_SECONDS: float = 10  # for a lost worker to return, before another takes its shard
UNAVAILABLE_TIMEOUT_SECONDS: float = 30  # while a worker is paused, or none has a GPU
_MIN_GATHERED_ROWS = 4096  # Newton steps need as many for their working set
_CHECKSUM_BLOCK_ROWS = 1024


class WorkerInfo(NamedTuple):
    address: str
    device: str
    value_seconds: float  # for one kernel value, on all its threads
    memory_bytes: int  # available for the data


class ShardResponse(NamedTuple):
    result: Any
    checksum: int  # CRC-32 of the shard's rows


@dataclass(eq=False, repr=False)
class _OpaquePayload:
    """Keeps Dask from searching `content` for tasks and futures."""

    content: Any


def select_shard_workers(
    client: Any, data: Any, problem_count: int, resources: Resources
) -> list[WorkerInfo]:
    """Return the workers to shard `data` on, or an empty list if each should get a full copy.

    A Dask array is always sharded. A NumPy array is sharded if it does not fit a worker, or if the
    fit is long and `problem_count` is too small to occupy all workers.
    """
    row_count, feature_count = data.shape
    if not isinstance(data, np.ndarray):
        return _query_workers(client, resources, feature_count)[:row_count]
    estimate = ResourceEstimate.for_fit(data)
    min_seconds = cost_model.get_min_sharded_seconds(CpuBackend.tuning)
    if estimate.cpu_seconds < min_seconds and estimate.min_device_bytes < SMALL_DATA_BYTES:
        return []
    workers = _query_workers(client, resources, feature_count)[:row_count]
    slowest_value_seconds = max(worker.value_seconds for worker in workers)
    seconds = cost_model.estimate_worker_fit_seconds(
        CpuBackend.tuning, estimate.cpu_seconds, feature_count, slowest_value_seconds
    )
    is_faster = problem_count < len(workers) and seconds >= min_seconds
    is_too_large = estimate.min_device_bytes > min(worker.memory_bytes for worker in workers)
    return workers if len(workers) > 1 and (is_faster or is_too_large) else []


def _query_workers(
    client: Any, resources: Resources, feature_count: int, is_after_loss: bool = False
) -> list[WorkerInfo]:
    """Describe the workers. Shards must round alike, so if any has a GPU, omit those without."""

    def attempt_query(is_retry: bool) -> list[WorkerInfo]:
        with reserve_worker(client):
            await_workers(client, is_after_loss or is_retry)
            responses = run_on_workers(client, _describe_worker, resources, feature_count)
        if not responses:
            raise WorkerLostError
        return [WorkerInfo(address, *response) for address, response in sorted(responses.items())]

    workers = retry_on_worker_loss(client, attempt_query)
    return [worker for worker in workers if worker.device != "cpu"] or workers


class ClusterRows(ShardedRows):
    """Shards on `workers`, built from a Dask array or a NumPy array by the first request."""

    is_streamed = False

    def __init__(
        self, client: Any, data: Any, resources: Resources, workers: list[WorkerInfo]
    ) -> None:
        max_gathered_rows = data.shape[0]
        if not isinstance(data, np.ndarray):  # it may not fit this process, so take half a shard
            max_gathered_rows //= 2 * len(workers)
        super().__init__(data, len(workers), max(_MIN_GATHERED_ROWS, max_gathered_rows))
        self.device = ", ".join(sorted({worker.device for worker in workers}))
        self.value_seconds = max(worker.value_seconds for worker in workers) / len(workers)
        self._client = client
        self._workers = workers
        self._resources = resources
        if resources.device == "auto":
            self._resources = replace(resources, device=workers[0].device.partition(":")[0])
        # The keys of these are shard indices.
        self._actors: dict[int, Any] = {}  # futures of `ShardActor`
        self._reservations: dict[int, Any] = {}  # futures of `submit_reservation`
        self._addresses: dict[int, str] = {}  # of the shard's worker
        self._checksums: dict[int, int] = {}  # of the shard's rows as first built

    def release_shards(self) -> None:
        self._release_futures(self._addresses)

    def call_shards(self, method_name: str, *arguments: Any) -> list[Any]:
        if not self._actors:
            self._build_shards(dict(enumerate(worker.address for worker in self._workers)))
        lost_indices: list[int] = []

        def attempt_call(is_retry: bool) -> list[Any]:
            if is_retry:
                self._rebuild_shards(lost_indices)
            results = self._collect_results(method_name, arguments)
            lost_indices[:] = [index for index in range(self.shard_count) if index not in results]
            if lost_indices:
                raise WorkerLostError
            return [results[index] for index in range(self.shard_count)]

        return retry_on_worker_loss(self._client, attempt_call)

    def _collect_results(self, method_name: str, arguments: tuple) -> dict[int, Any]:
        """Return the results of the shards that respond, by shard index."""
        actor_keys = {index: future.key for index, future in self._actors.items()}
        responses = run_on_workers(self._client, call_actors, actor_keys, method_name, arguments)
        results = {}
        for worker_responses in responses.values():
            for index, response in worker_responses.items():
                self._verify_checksum(index, response.checksum)
                results[index] = response.result
        return results

    def _verify_checksum(self, shard_index: int, checksum: int) -> None:
        """Check that a rebuilt shard has the lost one's rows, as the solver's gradient assumes."""
        if self._checksums.setdefault(shard_index, checksum) != checksum:
            start, stop = self.offsets[shard_index : shard_index + 2]
            raise ValueError(
                f"X[{start}:{stop}] had other values when it was computed again after the loss of "
                "a Dask worker. Store X, for example with to_zarr, and fit on the stored array."
            )

    def _release_futures(self, shard_indices: Iterable[int]) -> None:
        for futures in self._actors, self._reservations:
            for index in futures.keys() & shard_indices:
                futures.pop(index).release()

    def _rebuild_shards(self, shard_indices: list[int]) -> None:
        """Build the lost shards `shard_indices` on the workers that have the fewest shards."""
        self._release_futures(shard_indices)
        shard_counts = Counter(self._addresses[index] for index in self._actors)
        available_addresses = self._await_replacement()
        addresses = {}
        for index in shard_indices:
            addresses[index] = min(available_addresses, key=shard_counts.__getitem__)
            shard_counts[addresses[index]] += 1
        self._build_shards(addresses)

    def _await_replacement(self) -> list[str]:
        """Wait for lost workers to restart, and return all with the shards' kind of device."""
        uses_cpu = self.device == "cpu"
        resources = replace(self._resources, device="cpu" if uses_cpu else "auto")

        def find_addresses(min_count: int) -> list[str]:
            workers = _query_workers(self._client, resources, 1, is_after_loss=True)
            addresses = [item.address for item in workers if (item.device == "cpu") == uses_cpu]
            return addresses if len(addresses) >= min_count else []

        addresses = wait_until(partial(find_addresses, len(self._workers)), RESTART_TIMEOUT_SECONDS)
        addresses = addresses or wait_until(partial(find_addresses, 1), UNAVAILABLE_TIMEOUT_SECONDS)
        if not addresses:
            raise OSError("All the Dask workers with a GPU died, and none was restarted.")
        return addresses

    def _build_shards(self, addresses: dict[int, str]) -> None:
        """Build each shard index in `addresses` on its worker, unless that dies meanwhile."""
        self._addresses |= addresses
        shard_counts = Counter(self._addresses.values())
        for index, address in addresses.items():
            self._reservations[index] = submit_reservation(self._client, address)
        for index, address in addresses.items():
            if self._is_running(address):
                with suppress(OSError, KeyError):  # KeyError is for a worker that has just left
                    self._actors[index] = self._submit_actor(index, address, shard_counts[address])
        for index in self._actors.keys() & addresses:
            self._await_actor(self._actors[index], addresses[index])

    def _submit_actor(self, shard_index: int, address: str, shard_count: int) -> Any:
        start, stop = self.offsets[shard_index : shard_index + 2].tolist()
        rows = self._send_value(self._source[start:stop], address)
        # Dask cannot recompute scattered data. So it never reruns this task, with an outdated
        # spec, on a worker that has restarted at the same address.
        spec = self._send_value(_OpaquePayload(self._evaluator_spec), address)
        arguments = start, rows, self._resources, shard_count, spec
        return self._client.submit(
            ShardActor, *arguments, actor=True, workers=[address], pure=False
        )

    def _await_actor(self, future: Any, address: str) -> None:
        """Wait for `future`, and raise its error unless the worker at `address` was lost."""
        from distributed import KilledWorker

        wait_until(lambda: not self._is_running(address) or future.done())
        if future.status == "error" and self._is_running(address):
            with suppress(KilledWorker, CancelledError):
                future.result()

    def _is_running(self, address: str) -> bool:
        """Return whether the worker at `address` is alive. Raise if it stays paused."""

        def get_status() -> str:
            worker = self._client.scheduler_info(n_workers=-1)["workers"].get(address)
            return worker["status"] if worker else "lost"

        # Dask itself would wait for a paused worker forever.
        if not wait_until(lambda: get_status() != "paused", UNAVAILABLE_TIMEOUT_SECONDS):
            raise MemoryError(
                f"The Dask worker at {address} has paused because it is low on memory. Raise its "
                "--memory-limit, or add workers."
            )
        return get_status() != "lost"

    def _send_value(self, value: Any, address: str) -> Any:
        """Return a future of `value` at `address`. A Dask array is computed as one block."""
        if isinstance(value, np.ndarray | _OpaquePayload):
            return self._client.scatter([value], workers=[address], hash=False)[0]
        (block,) = value.rechunk(-1).to_delayed().flat
        return self._client.compute(block, workers=[address], allow_other_workers=True)


def run_on_workers(client: Any, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """Return `function(worker, *arguments)` from each worker that is still alive, by address."""
    try:
        responses = client.run(_run_in_thread, function, arguments, on_error="return")
    except OSError as error:
        raise OSError(SCHEDULER_LOST_MESSAGE) from error
    results = {}
    for address, response in responses.items():
        if isinstance(response, OSError):  # the connection to that worker failed
            continue
        result = response.content if isinstance(response, _OpaquePayload) else response
        if isinstance(result, BaseException):
            raise result
        results[address] = result
    return results


# The code below runs on the workers.


async def _run_in_thread(
    function: Callable[..., Any], arguments: tuple, dask_worker: Any
) -> _OpaquePayload:
    """Call `function` in a thread, since the worker's event loop must keep sending heartbeats."""
    try:
        return _OpaquePayload(await asyncio.to_thread(function, dask_worker, *arguments))
    except Exception as error:  # wrapped, to distinguish it from a failure of the connection
        return _OpaquePayload(error)


def _describe_worker(
    worker: Any, resources: Resources, feature_count: int
) -> tuple[str, float, int]:
    """Return the fields of `WorkerInfo` after its address."""
    resources = replace(limit_to_worker(resources, worker, 1), cache_size=None)
    backend = select_backend(resources.device, resources.n_jobs, np.inf, 0, None)
    with backend.activate_device():
        value_seconds = backend.tuning.estimate_value_seconds(feature_count) / backend.thread_count
        return backend.name, value_seconds, resources.get_cache_budget(backend)


def call_actors(
    worker: Any, actor_keys: dict[int, str], method_name: str, arguments: tuple
) -> dict[int, ShardResponse]:
    """Call each actor in `actor_keys` that `worker` holds, and return responses by shard index."""
    actors = {index: worker.state.actors.get(key) for index, key in actor_keys.items()}
    return {
        index: actor.call_shard(method_name, arguments) for index, actor in actors.items() if actor
    }


def _compute_checksum(rows: np.ndarray) -> int:
    """Return the CRC-32 of `rows` in C order, without copying them all at once."""
    checksum = 0
    for start in range(0, len(rows), _CHECKSUM_BLOCK_ROWS):
        checksum = zlib.crc32(rows[start : start + _CHECKSUM_BLOCK_ROWS].tobytes(), checksum)
    return checksum


class ShardActor:
    """A shard on its worker, whose memory it divides with `shard_count - 1` others of its fit."""

    def __init__(
        self,
        start: int,
        rows: np.ndarray,
        resources: Resources,
        shard_count: int,
        spec: _OpaquePayload,
    ) -> None:
        from distributed import get_worker

        resources = limit_to_worker(resources, get_worker(), 1)
        resources = replace(resources, concurrent_task_count=shard_count)
        self._backend = backend = select_backend(resources.device, resources.n_jobs, 0, 0, None)
        self._checksum = _compute_checksum(rows)
        get_budget_bytes = partial(resources.get_cache_budget, backend)
        with backend.activate_device():
            set_chunk_size(backend, get_budget_bytes())
            self.shard = Shard(backend, start, rows, get_budget_bytes, spec.content)

    def __del__(self) -> None:
        """Free the shard, whose memory a GPU's pool would otherwise keep from other processes."""
        if vars(self).pop("shard", None):
            self._backend.reclaim_memory()

    def call_shard(self, method_name: str, arguments: tuple) -> ShardResponse:
        with self._backend.activate_device():
            return ShardResponse(getattr(self.shard, method_name)(*arguments), self._checksum)
