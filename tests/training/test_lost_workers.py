"""Workers that die while they have tasks, on a cluster of processes on loopback."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

from gpusmo import SVC, SVCSearch
from gpusmo.training.distributed import workers
from tests.support.clusters import TIMEOUT_SECONDS, assert_becomes_true, start_cluster
from tests.support.command import run_command
from tests.support.samples import compute_raw_values, make_blobs

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.usefixtures("force_cluster_tasks"),
]
X, y = make_blobs(300, spread=2)


@pytest.fixture
def client():
    """A client of two workers that accept tasks, but run none until `unblock_workers`."""

    def block_thread(dask_worker):
        dask_worker.unblocked = Event()
        dask_worker.executor.submit(dask_worker.unblocked.wait, TIMEOUT_SECONDS)

    with (
        # Dask would otherwise retry a connection to a worker that has just died for 30 s.
        dask.config.set({"distributed.comm.timeouts.connect": "5s"}),
        start_cluster() as cluster,
        distributed.Client(cluster) as client,
    ):
        client.run(block_thread)
        yield client


def await_busy_workers(client):
    def list_busy_workers():
        keys_by_address = client.processing().items()
        return [address for address, keys in keys_by_address if "run_on_worker" in str(keys)]

    return assert_becomes_true(list_busy_workers)


def kill_workers(client, addresses, restart):
    for nanny in list(client.cluster.workers.values()):
        if nanny.worker_address in addresses:
            if not restart:  # a nanny restarts a worker that dies, unless it is closing
                nanny.status = distributed.Status.closing_gracefully
            os.kill(nanny.process.pid, signal.SIGKILL)


def unblock_workers(client, addresses):
    client.run(lambda dask_worker: dask_worker.unblocked.set(), workers=addresses)


def test_a_fit_survives_the_loss_of_the_only_copy_of_the_data(client):
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(SVC().fit, X, y)
        (busy_address,) = await_busy_workers(client)
        # Dask drops the copies that no task needs, within seconds.
        assert_becomes_true(lambda: sum(map(bool, client.has_what().values())) == 1)
        unblock_workers(client, list(client.nthreads().keys() - {busy_address}))
        kill_workers(client, [busy_address], restart=False)
        actual = future.result(TIMEOUT_SECONDS).decision_function(X)
    client.close()
    np.testing.assert_allclose(actual, SVC().fit(X, y).decision_function(X), atol=1e-9)


@pytest.mark.slow
def test_a_fit_survives_a_worker_that_is_killed_during_a_task(client):
    def kill_process_in_first_iteration():
        from gpusmo.solver.array_operations import ArrayOperations

        ArrayOperations.update_gradient = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    X, y = make_blobs(3000, 6, spread=2)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(SVC().fit, X, y)
        busy_address, *_ = await_busy_workers(client)
        client.run(kill_process_in_first_iteration, workers=[busy_address])
        unblock_workers(client, [busy_address])
        assert_becomes_true(lambda: busy_address not in client.nthreads())
        # Until now the other worker was blocked, so it could not take all the tasks.
        client.run(lambda dask_worker: vars(dask_worker).get("unblocked", Event()).set())
        actual = compute_raw_values(future.result(TIMEOUT_SECONDS), X)
    client.close()
    np.testing.assert_allclose(actual, compute_raw_values(SVC().fit(X, y), X), atol=3e-3)


@pytest.mark.slow
def test_a_search_survives_a_restart_of_all_workers(client):
    search = SVCSearch([1, 10], [0.1, 1], tol=1e-6)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(search.fit, X, y)
        await_busy_workers(client)
        kill_workers(client, list(client.nthreads()), restart=True)
        actual = future.result(TIMEOUT_SECONDS).cv_results_["mean_test_score"]
    client.close()
    np.testing.assert_allclose(actual, search.fit(X, y).cv_results_["mean_test_score"])


@pytest.mark.slow
def test_the_permanent_loss_of_all_workers_is_reported(client, monkeypatch):
    monkeypatch.setattr(workers, "JOIN_TIMEOUT_SECONDS", 0.5)

    def kill_all_workers():
        await_busy_workers(client)
        kill_workers(client, list(client.nthreads()), restart=False)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(kill_all_workers)
        result = run_command(f"train mnist-5k --limit 100 --scheduler {client.scheduler.address}")
    assert result.status == 2
    assert "Error: All workers died, and none joined" in result.err
