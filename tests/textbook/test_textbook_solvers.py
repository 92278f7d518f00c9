"""Platt's SMO and simplified SMO, through `SVC(solver=...)`."""

import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel

from gpusmo import SVC
from gpusmo.devices.cpu.backend import CpuBackend
from gpusmo.textbook import stopping
from tests.support.oracle import compute_kkt_gaps_and_objectives, compute_max_kkt_gap
from tests.support.samples import compute_raw_values, make_blobs

approx = pytest.approx


@pytest.fixture(params=["platt", "simplified"])
def create_svc(request):
    return partial(SVC, solver=request.param, random_state=0)


def assert_reports_match_oracle(model, X, y, weight=None):
    kkt_gaps, objectives = compute_kkt_gaps_and_objectives(model, X, y, weight)
    assert model.kkt_gap_ == approx(kkt_gaps, abs=1e-8)
    assert model.dual_objective_ == approx(objectives, abs=1e-8)


@pytest.mark.parametrize("layout", [np.asarray, np.float32, sparse.csr_matrix])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid"])
def test_every_kernel_solves_three_classes(create_svc, kernel, layout):
    X, y = make_blobs(90, classes=3)
    X = layout(np.where(np.abs(X) > 0.5, X, 0.0))
    options = {"kernel": kernel, "gamma": 0.1, "coef0": 0.5}
    model = create_svc(**options).fit(X, y)
    assert_reports_match_oracle(model, X, y)
    assert model.kkt_gap_.max() <= model.tol
    if kernel != "sigmoid":  # which has more than one local minimum
        assert compute_raw_values(model, X) == approx(
            compute_raw_values(SVC(**options).fit(X, y), X), abs=0.02
        )


def test_a_precomputed_kernel(create_svc):
    X, y = make_blobs(90, classes=3)
    K = rbf_kernel(X, gamma=0.2)
    model = create_svc(kernel="precomputed").fit(K, y)
    assert compute_raw_values(model, K) == approx(
        compute_raw_values(SVC(gamma=0.2).fit(X, y), X), abs=5e-3
    )


def test_weights_scale_each_bound(create_svc):
    X, y = make_blobs(120, classes=3, spread=2)
    weight = np.random.default_rng(0).choice([0, 0.1, 1, 7], len(y))
    model = create_svc(class_weight={1: 3}).fit(X, y, weight)
    assert_reports_match_oracle(model, X, y, weight)
    assert model.kkt_gap_.max() <= model.tol
    assert weight[model.support_].all()


@pytest.mark.parametrize("C", [1, np.inf])
def test_classes_without_weight_are_never_predicted(create_svc, C):
    X, y = make_blobs(80, classes=4)
    model = create_svc(C=C, class_weight={0: 0, 2: 0}).fit(X, y)
    assert set(model.predict(X)) == {1, 3}


def test_probabilities_come_from_held_out_values(create_svc):
    X, y = make_blobs(90, classes=3, spread=1.5)
    expected = SVC(probability=True, random_state=0).fit(X, y).predict_proba(X)
    assert create_svc(probability=True).fit(X, y).predict_proba(X) == approx(expected, abs=5e-3)


@pytest.mark.parametrize("X", [[[0.0], [1.0]], [[1.0], [1.0]], [[0.0], [0.0], [0.0], [1.0]]])
def test_few_and_repeated_rows(create_svc, X):
    y = np.arange(len(X)) % 2
    assert compute_max_kkt_gap(create_svc(gamma=1).fit(X, y), X, y) <= 1e-3


def test_the_iterates_depend_only_on_the_seed(create_svc):
    X, y = make_blobs(150, classes=3, spread=2)
    first, repeated, other = (
        create_svc(random_state=seed, n_jobs=n_jobs).fit(X, y)
        for seed, n_jobs in [(1, 1), (1, 2), (2, 1)]
    )
    np.testing.assert_array_equal(first.dual_coef_, repeated.dual_coef_)
    assert first.n_iter_.tolist() != other.n_iter_.tolist()
    assert first.dual_objective_ == approx(other.dual_objective_, abs=1e-3)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_hard_margin_needs_separable_classes(create_svc, scale):
    X, y = make_blobs(100, features=2, spread=2)
    with pytest.raises(ValueError, match="not separable"):
        create_svc(kernel="linear", C=np.inf).fit(scale * X, y)
    X[:, 0] += 20 * y
    model = create_svc(kernel="linear", C=np.inf).fit(scale * X, y)
    assert ((2 * y - 1) * model.decision_function(scale * X)).min() == approx(1, abs=1e-3)


def test_equal_rows_with_opposite_labels_have_no_hard_margin(create_svc):
    with pytest.raises(ValueError, match="not separable"):
        create_svc(C=np.inf).fit([[0.0], [0.0], [1.0], [3.0]], [0, 1, 0, 1])


def test_rbf_separates_overlapping_classes(create_svc):
    X, y = make_blobs(60, spread=2)
    model = create_svc(C=np.inf, gamma=0.3).fit(X, y)
    assert model.score(X, y) == 1
    assert_reports_match_oracle(model, X, y)


@pytest.mark.parametrize(
    ("limit", "value", "iteration_count"), [("max_iter", 7, 7), ("max_time", 1e-9, 1)]
)
def test_limits_leave_a_feasible_model_and_its_gap(create_svc, limit, value, iteration_count):
    X, y = make_blobs(90, classes=3)
    with pytest.warns(ConvergenceWarning, match=limit):
        model = create_svc(**{limit: value}).fit(X, y)
    assert model.n_iter_.tolist() == [iteration_count] * 3
    assert_reports_match_oracle(model, X, y)


def test_an_ill_scaled_problem_stalls(create_svc, monkeypatch):
    monkeypatch.setattr(stopping, "get_max_attempts_without_progress", lambda _: 1000)
    X, y = make_blobs(200, features=2, spread=2)
    with pytest.warns(ConvergenceWarning, match="stalled.*Scaling"):
        model = create_svc(kernel="linear").fit(X * [1, 1000], y)
    assert model.kkt_gap_[0] == approx(compute_max_kkt_gap(model, X * [1, 1000], y), rel=1e-5)


def test_simplified_smo_warns_if_no_draw_makes_progress(monkeypatch):
    X, y = make_blobs(200, spread=0.5)
    constant_rng = SimpleNamespace(integers=lambda low, high: low)  # pairs each i with i + 1
    monkeypatch.setattr(np.random, "default_rng", lambda seed: constant_rng)
    with pytest.warns(ConvergenceWarning, match="stalled"):
        model = SVC(solver="simplified", random_state=0).fit(X, y)
    assert model.kkt_gap_[0] > model.tol
    assert_reports_match_oracle(model, X, y)


@pytest.mark.parametrize(
    "create_svc", ["platt", pytest.param("simplified", marks=pytest.mark.slow)], indirect=True
)
def test_rows_stay_within_the_cache_size(create_svc):
    X, y = make_blobs(700, spread=3)
    uncapped = create_svc(tol=0.1).fit(X, y)
    assert len(uncapped.support_) * len(X) * 8 > 1.5 * 2**20
    tracemalloc.start()
    try:
        capped = create_svc(tol=0.1, cache_size=0.25).fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.6 * 2**20  # with the data and the problem's own vectors
    assert capped.dual_objective_ == approx(uncapped.dual_objective_, rel=1e-3)


def test_an_interrupt_is_detected_between_steps(create_svc, monkeypatch):
    checks = iter(range(20))

    def raise_if_cancelled(self):
        if next(checks, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr(CpuBackend, "raise_if_cancelled", raise_if_cancelled)
    with pytest.raises(KeyboardInterrupt):
        create_svc().fit(*make_blobs(100))
