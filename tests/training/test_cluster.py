"""Fits and searches as tasks on a cluster of two workers, on loopback."""

import socket

import numpy as np
import pytest
from sklearn.feature_selection import SelectKBest

from gpusmo import SVC, SVR, OneVsRestSVC, SVCSearch
from gpusmo.backend import Tuning
from gpusmo.plot import record_gaps
from gpusmo.training.distributed import workers
from gpusmo.training.distributed.workers import connect_to_scheduler, get_active_client
from tests.support.clusters import THREAD_OPTIONS, start_cluster
from tests.support.command import run_for_json
from tests.support.samples import compute_raw_values, make_blobs, make_task

distributed = pytest.importorskip("distributed")
pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:The best"),
    pytest.mark.usefixtures("force_cluster_tasks"),
]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(THREAD_OPTIONS, id="threads"),
        pytest.param({}, id="processes", marks=pytest.mark.slow),
    ],
)
def address(request):
    """The address of a running cluster's scheduler."""
    with start_cluster(**request.param) as cluster:
        yield cluster.scheduler_address


@pytest.fixture
def task_workers(monkeypatch):
    """The address of the worker of each task whose result has been fetched."""
    addresses = []
    get_result = distributed.Future.result

    def record_worker(future, *arguments, **options):
        result = get_result(future, *arguments, **options)
        addresses.append(future.client.who_has([future])[future.key][0])
        return result

    monkeypatch.setattr(distributed.Future, "result", record_worker)
    return addresses


def test_a_classifier_on_all_workers_equals_a_local_one(address, task_workers):
    X, y = make_blobs(1500, 5, spread=2)
    expected = SVC(probability=True, random_state=0).fit(X, y)
    with connect_to_scheduler(address):
        actual = SVC(probability=True, random_state=0).fit(X, y)
    assert actual.device_ == "cpu"
    assert len(set(task_workers)) == 2
    np.testing.assert_allclose(
        compute_raw_values(actual, X), compute_raw_values(expected, X), atol=3e-3
    )
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=3e-3)


def test_a_regressor_equals_a_local_one(address, task_workers):
    X, y = make_task("SVR", 1500, 5)
    expected = SVR().fit(X, y).predict(X)
    with connect_to_scheduler(address):
        model = SVR().fit(X, y)
    assert len(task_workers) == 1
    np.testing.assert_allclose(model.predict(X), expected, atol=3e-3)


@pytest.mark.parametrize("class_count", [2, 4])
def test_a_search_equals_a_local_one(address, task_workers, class_count):
    X, y = make_blobs(400, class_count, spread=2)
    search = SVCSearch([1, 10], [0.1, 1], tol=1e-6)
    expected = search.fit(X, y).cv_results_["mean_test_score"]
    with connect_to_scheduler(address):
        actual = search.fit(X, y).cv_results_["mean_test_score"]
    np.testing.assert_allclose(actual, expected)
    assert len(task_workers) >= 4 + 10  # to solve, and to score 2 kernels on 5 folds


def test_a_search_with_a_preprocessor_equals_a_local_one(address, task_workers):
    X, y = make_blobs(200, 3, spread=2)
    params = {"kernel": ["linear", "rbf"], "class_weight": [None, {0: 5}]}
    search = SVCSearch([1, 10], [0.5], preprocessor=SelectKBest(k=2), params=params, cv=2, tol=1e-6)
    expected = search.fit(X, y).cv_results_["mean_test_score"]
    with connect_to_scheduler(address):
        actual = search.fit(X, y).cv_results_["mean_test_score"]
    np.testing.assert_allclose(actual, expected)
    assert len(task_workers) >= 4 + 8


def test_small_jobs_stay_in_this_process(address, task_workers, override_tuning):
    override_tuning(min_cluster_seconds=Tuning.min_cluster_seconds)
    with connect_to_scheduler(address):
        assert SVC().fit(*make_blobs(600, 3)).device_ == "cpu"
        SVCSearch([1, 10], [0.1, 1]).fit(*make_blobs(100))
        assert not task_workers
        SVCSearch().fit(*make_blobs(2000))
        assert task_workers


def test_a_model_with_many_targets_equals_a_local_one(address, task_workers):
    X, y = make_blobs(200, 5)
    model = OneVsRestSVC(probability=True, random_state=0)
    expected = model.fit(X, y).predict_proba(X)
    with connect_to_scheduler(address):
        model.fit(X, y)
    assert task_workers
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=3e-3)


def test_workers_record_the_kkt_gaps(address, task_workers):
    with connect_to_scheduler(address), record_gaps() as history:
        model = SVC().fit(*make_blobs(90, 3, spread=2))
    assert task_workers
    assert [path.steps[-1] for path in sorted(history.paths)] == model.n_iter_.tolist()


def test_an_error_on_a_worker_reaches_the_caller(address):
    X, y = make_blobs(50, 3)
    with connect_to_scheduler(address), pytest.raises(ValueError, match="overflows"):
        SVC(kernel="poly", gamma=1, degree=200).fit(X + 100, y)


def test_a_fit_inside_a_task_submits_no_tasks(address):
    X, y = make_blobs(60, 3)
    with connect_to_scheduler(address) as client:
        scores = client.map(lambda C: SVC(C=C).fit(X, y).score(X, y), [1, 2, 3])
        assert min(client.gather(scores)) > 0.8


def test_an_unreachable_scheduler_raises_an_error(monkeypatch):
    monkeypatch.setattr(workers, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as unused:  # bound, so that no other process has the port; not listening
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match="No Dask scheduler answered"):
            connect_to_scheduler(f"tcp://127.0.0.1:{unused.getsockname()[1]}").__enter__()
    assert get_active_client() is None


def test_the_command_line_takes_a_scheduler(address, task_workers):
    command = "search mnist-5k --limit 300 --test-limit 50 -C 1,10 --gamma 0.02"
    actual = run_for_json(f"{command} --scheduler {address}")
    expected = run_for_json(command)
    assert task_workers
    assert actual["best_score"] == pytest.approx(expected["best_score"], abs=0.004)
    assert get_active_client() is None
