"""The retry loop for lost Dask workers, and the polling loop."""

from types import SimpleNamespace
from unittest.mock import Mock, call

import pytest

from gpusmo.training.distributed.retry import WorkerLostError, retry_on_worker_loss, wait_until

distributed = pytest.importorskip("distributed")
RUNNING_CLIENT = SimpleNamespace(status="running")


def test_an_attempt_is_repeated_after_each_loss():
    attempt = Mock(side_effect=[WorkerLostError, WorkerLostError, "result"])
    assert retry_on_worker_loss(RUNNING_CLIENT, attempt) == "result"
    assert attempt.mock_calls == [call(False), call(True), call(True)]


@pytest.mark.parametrize(
    ("status", "error", "message", "expected_count"),
    [
        ("running", WorkerLostError(), "worker was lost each time", 4),
        ("running", distributed.KilledWorker("key", None, 3), "worker was lost each time", 1),
        ("closed", WorkerLostError(), "scheduler was lost", 1),
        ("running", FileNotFoundError("block.npy"), "block.npy", 1),
    ],
    ids=["repeated-loss", "retried-by-dask", "lost-scheduler", "unrelated-error"],
)
def test_retries_end_with_the_cause(status, error, message, expected_count):
    attempt = Mock(side_effect=error)
    with pytest.raises(OSError, match=message):
        retry_on_worker_loss(SimpleNamespace(status=status), attempt)
    assert attempt.call_count == expected_count


def test_polling_returns_the_first_true_result_or_the_last_on_a_timeout():
    assert wait_until(Mock(side_effect=[[], [], ["worker"]])) == ["worker"]
    assert wait_until(list, timeout_seconds=0.01) == []
