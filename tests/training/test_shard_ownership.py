"""A shard belongs to one worker, whether workers are processes or threads of one process."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from gpusmo import SVC, SVR
from gpusmo.training.distributed import cluster_shards
from tests.support.clusters import THREAD_OPTIONS, TIMEOUT_SECONDS, start_cluster
from tests.support.oracle import compute_exact_kkt_gaps
from tests.support.samples import compute_raw_values, make_task

distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
INPROC_OPTIONS = THREAD_OPTIONS | {
    "protocol": "inproc",  # the default of Client(processes=False), which copies no data
    "host": None,
    "worker_dashboard_address": "127.0.0.1:0",
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(INPROC_OPTIONS, id="threads-inproc"),
        pytest.param(THREAD_OPTIONS | {"n_workers": 4}, id="threads-tcp", marks=pytest.mark.slow),
        pytest.param({}, id="processes", marks=pytest.mark.slow),
    ],
)
def client(request):
    with (
        mock.patch("distributed.comm.inproc.get_ip", return_value="127.0.0.1"),
        start_cluster(**request.param) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def check_sharded_fit(client, estimator_class):
    X, y = make_task(estimator_class.__name__, 3000, features=6)
    expected = compute_raw_values(estimator_class(gamma=0.2).fit(X, y), X)
    with client.as_current():
        model = estimator_class(gamma=0.2).fit(da.from_array(X, (300, 6)), y)
    assert compute_exact_kkt_gaps(model, X, y).max() <= model.kkt_gap_.max() + 1e-9
    assert model.kkt_gap_.max() <= model.tol
    np.testing.assert_allclose(compute_raw_values(model, X), expected, atol=5 * model.tol)


def test_each_request_runs_once_on_each_shard(client, monkeypatch):
    run_on_workers = cluster_shards.run_on_workers
    actual = set()  # of an address, followed by the indices of the shards that responded there

    def record_responses(client, function, *arguments):
        responses = run_on_workers(client, function, *arguments)
        if function is cluster_shards.call_actors:
            actual.update((address, *indices) for address, indices in responses.items())
        return responses

    monkeypatch.setattr(cluster_shards, "run_on_workers", record_responses)
    check_sharded_fit(client, SVC)
    addresses = sorted(client.nthreads())
    assert actual == {(address, index) for index, address in enumerate(addresses)}


def test_concurrent_fits_give_the_models_of_local_fits(client):
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(check_sharded_fit, client, estimator) for estimator in (SVC, SVR)]
        for future in futures:
            future.result(TIMEOUT_SECONDS)
