"""Clusters that start and retire workers on demand, and schedulers that close when idle."""

import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from gpusmo import SVC, SVCSearch
from gpusmo.training.distributed import workers
from tests.support.clusters import THREAD_OPTIONS, assert_becomes_true, start_cluster
from tests.support.oracle import compute_max_kkt_gap
from tests.support.samples import make_blobs

distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")
pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.usefixtures("force_cluster_tasks"),
]
X, y = make_blobs(600, spread=2)
IDLE_TIMEOUT_SECONDS = 0.5


@contextmanager
def start_adaptive_cluster(options):
    """Activate a cluster with no workers, and check on exit that it returns to none."""
    with start_cluster(n_workers=0, **options) as cluster, distributed.Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=2, interval="50ms")
        yield
        # This includes the manager's records, so that closing cannot overlap a retirement.
        assert_becomes_true(
            lambda: not (client.nthreads() or cluster.workers or cluster.scheduler_info["workers"])
        )


def exceed_idle_timeout(scheduler):
    """Enable the timeout only now, so that a slow start cannot trigger it, and wait beyond it."""
    scheduler.idle_timeout = IDLE_TIMEOUT_SECONDS
    for _ in range(3):
        scheduler.loop.add_callback(scheduler.check_idle)
        time.sleep(1.2 * IDLE_TIMEOUT_SECONDS)
    scheduler.idle_timeout = None


@pytest.mark.parametrize(
    ("options", "convert"),
    [
        pytest.param(THREAD_OPTIONS, np.asarray, id="threads-tasks"),
        pytest.param(THREAD_OPTIONS, da.from_array, id="threads-shards"),
        pytest.param({}, da.from_array, id="processes-shards", marks=pytest.mark.slow),
    ],
)
def test_an_adaptive_cluster_starts_a_worker_and_retires_it_after_the_fit(options, convert):
    with start_adaptive_cluster(options):
        model = SVC().fit(convert(X), y)
    assert compute_max_kkt_gap(model, X, y) <= model.tol


def test_an_adaptive_cluster_starts_a_worker_for_a_prediction():
    model = SVC().fit(X, y)
    with start_adaptive_cluster(THREAD_OPTIONS):
        actual = model.predict(da.from_array(X, 150))
    np.testing.assert_array_equal(actual, model.predict(X))


def test_an_adaptive_cluster_retires_no_worker_that_holds_a_shard(run_before_request):
    with start_cluster(**THREAD_OPTIONS) as cluster, distributed.Client(cluster) as client:

        def check_no_worker_can_be_retired():
            assert client.sync(client.scheduler.adaptive_target) == 2
            assert not client.sync(client.scheduler.workers_to_close, target=0)

        pending = run_before_request(0, check_no_worker_can_be_retired)
        model = SVC().fit(da.from_array(X, 150), y)
    assert not pending
    assert compute_max_kkt_gap(model, X, y) <= model.tol


def test_a_fit_waits_longer_only_for_a_worker_that_was_requested(monkeypatch):
    monkeypatch.setattr(workers, "JOIN_TIMEOUT_SECONDS", 0.05)
    with start_cluster(n_workers=0, **THREAD_OPTIONS) as cluster, distributed.Client(cluster):
        with pytest.raises(OSError, match="No worker joined"):
            SVC().fit(X, y)
        cluster.worker_spec.update(cluster.new_worker_spec())  # planned, but not started
        timer = threading.Timer(0.5, cluster.scale, [1])
        timer.start()
        model = SVC().fit(X, y)
        timer.join()
    assert compute_max_kkt_gap(model, X, y) <= model.tol


def test_a_sharded_fit_prevents_the_idle_timeout(run_before_request):
    with start_cluster(**THREAD_OPTIONS) as cluster, distributed.Client(cluster):
        pending = run_before_request(0, lambda: exceed_idle_timeout(cluster.scheduler))
        model = SVC().fit(da.from_array(X, 150), y)
        assert_becomes_true(lambda: not cluster.scheduler.tasks)
        worker_states = [worker.state for worker in cluster.workers.values()]
        assert_becomes_true(lambda: not any(state.tasks for state in worker_states))
    assert not pending
    assert compute_max_kkt_gap(model, X, y) <= model.tol


def test_a_search_with_a_slow_scorer_prevents_the_idle_timeout():
    expected = SVCSearch([1], [0.1, 1], cv=2).fit(X, y).cv_results_["mean_test_score"]
    with start_cluster(**THREAD_OPTIONS) as cluster, distributed.Client(cluster):
        schedulers = [cluster.scheduler]

        def score_slowly(model, rows, labels):
            if schedulers:
                exceed_idle_timeout(schedulers.pop())
            return model.score(rows, labels)

        search = SVCSearch([1], [0.1, 1], cv=2, scoring=score_slowly).fit(X, y)
        assert_becomes_true(lambda: not cluster.scheduler.tasks)
    np.testing.assert_allclose(search.cv_results_["mean_test_score"], expected, atol=0.005)
