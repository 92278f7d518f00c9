"""The one retry loop for lost Dask workers, and the one polling loop."""

import time
from collections.abc import Callable
from math import inf
from typing import Any

SCHEDULER_LOST_MESSAGE = "The connection to the Dask scheduler was lost. Restart it, and fit again."
_MAX_ATTEMPTS = 4  # a task that runs out of memory would otherwise kill workers forever
_MIN_POLL_SECONDS = 0.005
_MAX_POLL_SECONDS = 0.1


class WorkerLostError(Exception):
    """An attempt failed because a worker died, and another attempt may succeed."""


def retry_on_worker_loss[Result](client: Any, attempt: Callable[[bool], Result]) -> Result:
    """Return `attempt(is_retry)`, calling it again each time that it raises `WorkerLostError`.

    Raise `OSError` after `_MAX_ATTEMPTS` calls, or once `client` has lost its scheduler.
    """
    from distributed import KilledWorker

    attempt_count = 0
    while True:
        attempt_count += 1
        try:
            return attempt(attempt_count > 1)
        except (WorkerLostError, KilledWorker) as error:
            if client.status != "running":
                raise OSError(SCHEDULER_LOST_MESSAGE) from error
            # `KilledWorker` means that Dask has already used up retries of its own.
            if attempt_count == _MAX_ATTEMPTS or isinstance(error, KilledWorker):
                raise OSError(
                    "A task failed repeatedly because its Dask worker was lost each time. See the "
                    "workers' logs; if they ran out of memory, raise their --memory-limit or lower "
                    "cache_size."
                ) from error


def wait_until[Result](condition: Callable[[], Result], timeout_seconds: float = inf) -> Result:
    """Poll `condition`, and return its first true result, or its last one on a timeout."""
    deadline = time.monotonic() + timeout_seconds
    poll_seconds = _MIN_POLL_SECONDS
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(poll_seconds)
        poll_seconds = min(2 * poll_seconds, _MAX_POLL_SECONDS)
    return result
