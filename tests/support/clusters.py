"""Dask clusters on loopback."""

import logging

import pytest

from gpusmo.training.distributed.retry import wait_until

TIMEOUT_SECONDS = 120
# Workers in this process start at once, and TCP still serialises all messages. They have no memory
# limit, since Dask would compare it with the memory of the whole test run.
THREAD_OPTIONS = {"processes": False, "protocol": "tcp", "memory_limit": 0}


def start_cluster(**options):
    """Return a `LocalCluster`, by default of two worker processes with one thread each."""
    distributed = pytest.importorskip("distributed")
    defaults = {"n_workers": 2, "threads_per_worker": 1, "silence_logs": logging.CRITICAL}
    # With no dashboard the scheduler still serves HTTP, by default on every interface.
    defaults |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    scheduler_options = {"dashboard": False} | options.pop("scheduler_kwargs", {})
    return distributed.LocalCluster(**defaults | options, scheduler_kwargs=scheduler_options)


def assert_becomes_true(condition):
    """Poll `condition`, and return its first true result."""
    result = wait_until(condition, TIMEOUT_SECONDS)
    assert result, f"{condition} was still false after {TIMEOUT_SECONDS} s."
    return result


def get_worker_statuses(client):
    """Return the status of each worker, by address."""
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return {address: worker["status"] for address, worker in workers.items()}
