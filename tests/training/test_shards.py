"""One fit on the shards of a cluster of two worker processes, on loopback."""

import os
import signal
from collections import defaultdict
from contextlib import nullcontext

import numpy as np
import pytest

import gpusmo
from gpusmo import SVC, OneVsRestSVC
from gpusmo.gram.sharded.evaluator import ShardedKernelMatrix
from gpusmo.io.scaling import make_scaler
from gpusmo.training.distributed import cluster_shards
from gpusmo.training.distributed.cluster_shards import ClusterRows
from tests import rig
from tests.support import hard_cases
from tests.support.clusters import (
    THREAD_OPTIONS,
    assert_becomes_true,
    get_worker_statuses,
    start_cluster,
)
from tests.support.oracle import compute_exact_kkt_gaps, compute_max_kkt_gap
from tests.support.samples import ESTIMATOR_NAMES, compute_raw_values, make_blobs, make_task

distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def mark_slow_except(values, *quick_values):
    return [
        pytest.param(value, marks=[] if value in quick_values else pytest.mark.slow)
        for value in values
    ]


@pytest.fixture(scope="module")
def cluster():
    with start_cluster() as cluster:
        yield cluster


@pytest.fixture
def client(cluster, force_sharding):
    with distributed.Client(cluster, set_as_default=False) as client:
        # The previous test may have killed or paused a worker.
        assert_becomes_true(lambda: list(get_worker_statuses(client).values()) == ["running"] * 2)
        yield client


@pytest.fixture
def requests(monkeypatch):
    """The first argument, if any, of each request to the shards, by method name."""
    requests = defaultdict(list)
    call_shards = ClusterRows.call_shards

    def record_request(self, method_name, *arguments):
        requests[method_name] += arguments[:1]
        return call_shards(self, method_name, *arguments)

    monkeypatch.setattr(ClusterRows, "call_shards", record_request)
    return requests


def assert_same_model(client, model, X, y, sharded_X=None):
    """Compare a sharded fit with a local one. Each is within tol, and predicts to tol / 2."""
    expected = compute_raw_values(model.fit(X, y), X)
    with client.as_current():
        model.fit(X if sharded_X is None else sharded_X, y)
    assert (compute_exact_kkt_gaps(model, X, y) <= model.kkt_gap_ + 1e-9).all()
    assert (model.kkt_gap_ <= model.tol).all()
    actual = compute_raw_values(model, X)
    np.testing.assert_allclose(actual, expected, rtol=model.tol, atol=5 * model.tol)


def count_shard_rows(dask_worker):
    return [len(actor.shard.rows) for actor in list(dask_worker.state.actors.values()) if actor]


def kill_worker(client, address):
    os.kill(client.run(os.getpid)[address], signal.SIGKILL)


@pytest.mark.parametrize(
    ("name", "feature_count"),
    [
        ("SVC", 4),  # fused products
        ("NuSVR", 40),  # row caches
        ("OneClassSVM", 4),
        pytest.param("SVC", 40, marks=pytest.mark.slow),
        pytest.param("NuSVC", 4, marks=pytest.mark.slow),
        pytest.param("NuSVC", 40, marks=pytest.mark.slow),
        pytest.param("SVR", 4, marks=pytest.mark.slow),
        pytest.param("SVR", 40, marks=pytest.mark.slow),
        pytest.param("NuSVR", 4, marks=pytest.mark.slow),
        pytest.param("OneClassSVM", 40, marks=pytest.mark.slow),
    ],
)
def test_a_sharded_fit_equals_a_local_one(client, requests, name, feature_count):
    X, y = make_task(name, 2600, features=feature_count)
    assert_same_model(client, getattr(gpusmo, name)(), X, y)
    assert requests["compute_product"][0].itemsize == 4


def test_active_sets_save_round_trips(
    client, requests, override_tuning, force_strategy, solver_record
):
    force_strategy(active_sets="any_size", precision="float32")
    override_tuning(fused_entering_range=(32, 32))
    X, y = make_blobs(4000, features=3, spread=6)
    with client.as_current():
        model = SVC(C=0.1).fit(X, y)
    assert solver_record.matrices[0] is ShardedKernelMatrix
    assert solver_record.precisions[0] == "float32"
    assert solver_record.active_set_count
    assert len(requests["compute_product"]) < len(model.support_) / 32
    assert compute_max_kkt_gap(model, X, y) <= model.tol


@pytest.mark.parametrize(
    "kernel",
    mark_slow_except(["linear", "poly", "laplacian", "chi2", "tanimoto", "minmax"], "linear"),
)
def test_every_kernel_can_be_sharded(client, requests, kernel):
    X, y = make_blobs(2600, spread=2)
    assert_same_model(client, SVC(kernel=kernel, gamma=0.3), np.abs(X) / 4, y)
    assert requests


@pytest.mark.parametrize("seed", mark_slow_except([1, 2, 3, 5, 8, 13, 21, 34, 55, 89], 1, 2, 5))
def test_hard_cases_are_solved(client, seed):
    with client.as_current():
        assert hard_cases.check_case(hard_cases.make_case(seed))


def test_one_unquantized_row_makes_every_shard_use_floats(client, requests):
    X, y = make_blobs(2600, features=60, spread=8)
    X = np.round(X)
    assert_same_model(client, SVC(), X, y)
    X[-2, 0] += 0.123
    assert_same_model(client, SVC(), X, y)
    assert [spec.is_generic for spec in requests["create_evaluator"]] == [False, False, True]


def test_a_request_sends_only_updated_rows_that_the_shards_lack(client, requests):
    X, y = make_task("SVR", 6000, features=40)
    with client.as_current():
        model = gpusmo.SVR().fit(X, y)
    products = requests["compute_product"]
    assert all(request.weights.all(axis=0).mean() > 0.99 for request in products)
    sent_count = sum(len(request.new_rows.indices) for request in products)
    used_count = sum(len(request.samples) for request in products)
    assert len(model.support_) <= sent_count < 0.6 * used_count


def test_a_dask_array_is_never_gathered(client, monkeypatch, run_before_request):
    X, y = make_blobs(30_000, features=8, spread=0.8)
    dask_X = da.from_array(X, (7000, 5))
    expected = SVC().fit(X, y).decision_function(X)
    take_rows = ClusterRows.take_rows
    fetched_indices = set()
    row_counts = {}

    def record_rows(self, row_indices):
        fetched_indices.update(row_indices.tolist())
        return take_rows(self, row_indices)

    assert_becomes_true(lambda: not any(client.run(count_shard_rows).values()))  # of earlier fits
    run_before_request(0, lambda: row_counts.update(client.run(count_shard_rows)))
    monkeypatch.setattr(ClusterRows, "take_rows", record_rows)
    monkeypatch.setattr(da.Array, "__array__", lambda *_, **__: pytest.fail("X was gathered."))
    with client.as_current():
        model = SVC().fit(dask_X, y)
        actual = model.decision_function(dask_X)
        actual_labels = model.predict(dask_X)
    assert list(row_counts.values()) == [[15_000], [15_000]]
    assert len(fetched_indices) < len(X) / 3
    np.testing.assert_allclose(actual, expected, atol=5e-3)
    np.testing.assert_array_equal(actual_labels, model.predict(X))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_many_problems_are_solved_on_a_dask_array_sorted_by_class(client, is_weighted):
    X, y = make_blobs(900, 4, spread=2)
    X = X[np.argsort(y)]
    y = np.sort(y).astype(str)
    dask_X = da.from_array(X.astype(np.float16), 100)
    model = OneVsRestSVC() if is_weighted else SVC(probability=True, random_state=0)
    weight = np.repeat([0.0, 1.0], 450) if is_weighted else None  # the first shard has no samples
    with pytest.warns(UserWarning, match="label") if is_weighted else nullcontext():
        expected = compute_raw_values(model.fit(dask_X.compute(), y, weight), X)
        with client.as_current():
            model.fit(dask_X, da.from_array(y), weight)
    np.testing.assert_allclose(compute_raw_values(model, X), expected, atol=5e-3)


def test_nan_in_a_shard_raises_an_error_and_frees_the_shards(client):
    X, y = make_blobs(100)
    X[-1, 0] = np.nan
    with client.as_current(), pytest.raises(ValueError, match="contains NaN"):
        SVC().fit(da.from_array(X), y)
    assert_becomes_true(lambda: not any(client.run(count_shard_rows).values()))


def test_a_dask_array_needs_no_client():
    X, y = make_blobs(100)
    dask_X = da.from_array(X, 30)
    model = SVC().fit(dask_X[dask_X[:, 0] < np.inf], y)  # whose length is unknown
    np.testing.assert_array_equal(model.predict(dask_X), SVC().fit(X, y).predict(X))


@pytest.mark.parametrize("method", ["unit", "standard"])
def test_a_scaler_takes_a_dask_array(method):
    X = np.abs(make_blobs(100)[0])
    actual = make_scaler(method).fit_transform(da.from_array(X, 30))
    np.testing.assert_array_equal(actual, make_scaler(method).fit_transform(X), strict=True)


def test_a_short_fit_is_sharded_if_the_data_does_not_fit_one_worker(requests, monkeypatch):
    X, y = make_blobs(3000, 3, features=300)
    with start_cluster(**THREAD_OPTIONS) as cluster, distributed.Client(cluster):
        monkeypatch.setattr(cluster_shards, "SMALL_DATA_BYTES", 0)
        SVC().fit(X, y)
        assert not requests
        # With so low a `memory_limit`, Dask would pause the workers.
        monkeypatch.setattr("gpusmo.backend.memory_model.compute_worker_budget", lambda _: X.nbytes)
        SVC().fit(X, y)
    assert requests


@pytest.mark.parametrize("convert", [np.asarray, da.from_array])
def test_a_paused_worker_ends_the_fit_with_its_cause(client, monkeypatch, convert):
    def set_pause_fraction(fraction, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = fraction

    monkeypatch.setattr(cluster_shards, "UNAVAILABLE_TIMEOUT_SECONDS", 0.5)
    X, y = make_blobs(100)
    address = min(client.nthreads())
    client.run(set_pause_fraction, 1e-9, workers=[address])
    try:
        assert_becomes_true(lambda: get_worker_statuses(client)[address] == "paused")
        with client.as_current(), pytest.raises(MemoryError, match="has paused"):
            SVC().fit(convert(X), y)
    finally:
        client.run(set_pause_fraction, 0.8, workers=[address])


@pytest.mark.parametrize("name", mark_slow_except(ESTIMATOR_NAMES, "SVC"))
def test_each_worker_can_use_a_gpu(client, requests, gpu, name):
    X, y = make_task(name, 1500, features=40 if "SVC" in name else 4)
    model = getattr(gpusmo, name)(device="cpu")
    expected = compute_raw_values(model.fit(X, y), X)
    if rig.is_installed():
        client.run(rig.configure, memory=2e9, devices=1)
    try:
        with client.as_current():
            model.set_params(device="cuda").fit(X, y)
    finally:
        if rig.is_installed():
            client.run(rig.configure, devices=0)
    assert requests
    assert model.device_ == "cuda:0"
    assert compute_exact_kkt_gaps(model, X, y).max() <= model.tol
    actual = compute_raw_values(model.set_params(device="cpu"), X)
    np.testing.assert_allclose(actual, expected, atol=5e-3)


# The tests that kill workers come last, since a restarted worker has to import everything again.


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_a_fit_survives_a_worker_that_is_killed_between_requests(client, run_before_request, name):
    X, y = make_task(name, 2600, features=40)
    address = min(client.nthreads())
    run_before_request(2, lambda: kill_worker(client, address))
    sharded_X = da.from_array(X, 1000) if name.startswith("Nu") else X
    assert_same_model(client, getattr(gpusmo, name)(), X, y, sharded_X)
    assert address not in client.nthreads()


@pytest.mark.slow
def test_a_fit_survives_a_worker_that_is_killed_before_it_has_its_shard(client, monkeypatch):
    scatter = client.scatter
    killed_addresses = []

    def kill_and_scatter(values, workers, **options):
        if not killed_addresses:
            killed_addresses.extend(workers)
            kill_worker(client, workers[0])
            assert_becomes_true(lambda: workers[0] not in client.nthreads())
        return scatter(values, workers=workers, **options)

    monkeypatch.setattr(client, "scatter", kill_and_scatter)
    assert_same_model(client, SVC(), *make_blobs(500))
    assert killed_addresses


def test_a_shard_moves_to_another_worker_if_its_own_does_not_restart(
    force_sharding, run_before_request, monkeypatch
):
    monkeypatch.setattr(cluster_shards, "RESTART_TIMEOUT_SECONDS", 0.1)
    with (
        start_cluster(**THREAD_OPTIONS) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        pending = run_before_request(2, lambda: cluster.sync(cluster.workers[0].close))
        assert_same_model(client, SVC(), *make_blobs(1500, spread=2))
        assert not pending
        assert len(client.nthreads()) == 1


def test_a_rebuilt_shard_with_other_rows_ends_the_fit(run_before_request, monkeypatch):
    monkeypatch.setattr(cluster_shards, "RESTART_TIMEOUT_SECONDS", 0.1)
    X, y = make_blobs(600, spread=2)
    shuffled_X = da.from_array(X, 300).map_blocks(
        lambda block: np.random.default_rng().permutation(block), dtype=X.dtype
    )
    with start_cluster(**THREAD_OPTIONS) as cluster, distributed.Client(cluster):
        run_before_request(0, lambda: cluster.sync(cluster.workers[0].close))
        with pytest.raises(ValueError, match="had other values"):
            SVC().fit(shuffled_X, y)
