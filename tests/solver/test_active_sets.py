import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import gpusmo
from gpusmo import SVC
from gpusmo.gram.fused import FusedMatrix
from gpusmo.solver.subproblem_selection import compute_priorities
from tests.support.oracle import compute_max_kkt_gap
from tests.support.samples import ESTIMATOR_NAMES, make_blobs, make_task

slow = pytest.mark.slow


def test_priorities_are_required_then_free_then_violators_then_by_slack():
    slack = np.array([3.0, -5.0, 0.0, 1.0, -9.0, 0.0, -0.1, 0.0])
    rng = np.random.default_rng(0)
    order = np.argsort(compute_priorities(slack, np.array([2, 5, 7]), 2, np.array([4]), rng))
    assert order[0] == 4
    assert {*order[1:3], order[5]} == {2, 5, 7}  # the third free one ranks by its slack
    assert set(order[3:5]) == {1, 6}
    assert order[6:].tolist() == [3, 0]


@pytest.mark.parametrize(
    ("name", "row_count", "cache_size"),
    [
        *((name, 300, 0.05) for name in ESTIMATOR_NAMES),
        *(
            pytest.param(name, 1500, cache_size, marks=slow)
            for name in ESTIMATOR_NAMES
            for cache_size in (0.05, 20)
        ),
    ],
)
def test_active_sets_reach_the_same_optimum(
    force_tiled_path, force_strategy, solver_record, name, row_count, cache_size
):
    force_strategy(active_sets="always")
    X, y = make_task(name, row_count, 3)
    model = getattr(gpusmo, name)(cache_size=cache_size).fit(X, y)
    assert solver_record.active_set_count > 0
    assert compute_max_kkt_gap(model, X, y) <= model.tol


def test_active_sets_on_every_device_with_folds(
    device, force_tiled_path, force_strategy, solver_record
):
    force_strategy(active_sets="always")
    X, y = make_blobs(200)
    model = SVC(device=device, probability=True, random_state=0, gamma=0.05).fit(X, y)
    assert solver_record.active_set_count > 0
    assert compute_max_kkt_gap(model, X, y) <= model.tol
    assert model.probA_[0] < -1


@pytest.mark.parametrize(
    ("shape", "spread", "C", "cache_size", "mode"),
    [((2000, 150), 6, 1, 2, "any_size"), pytest.param((9000, 300), 12, 10, 10, "auto", marks=slow)],
)
def test_active_sets_start_when_rows_exceed_the_cache(
    force_strategy, solver_record, shape, spread, C, cache_size, mode
):
    force_strategy(active_sets=mode)
    X, y = make_blobs(shape[0], features=shape[1], spread=spread)
    expected = SVC(C=C).fit(X, y).decision_function(X)
    assert solver_record.active_set_count == 0
    actual = SVC(C=C, cache_size=cache_size).fit(X, y).decision_function(X)
    assert solver_record.active_set_count > 0
    np.testing.assert_allclose(actual, expected, atol=5e-3)


@pytest.fixture
def allow_optional_active_sets(force_strategy, override_tuning):
    """A few thousand samples follow the rules of a large table with cheap rows."""
    force_strategy(active_sets="any_size", matrix="fused", precision="float32")
    override_tuning(fused_entering_range=(32, 32), entering_count=32, batch_entering_count=0)
    override_tuning(store_seconds=3e-9)  # the CPU's; on a GPU no row is cheaper than storing it


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"kernel": "poly", "degree": 2, "coef0": 1}, marks=slow)]
)
def test_support_vectors_at_their_bounds_start_active_sets(
    device, allow_optional_active_sets, solver_record, options
):
    X, y = make_blobs(1200, features=3, spread=6)
    model = SVC(C=0.1, tol=0.01, device=device, **options).fit(X, y)
    assert solver_record.active_set_count > 0
    assert compute_max_kkt_gap(model, X, y) <= model.tol


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"C": 30}, id="many iterations"),
        pytest.param({"C": 1, "gamma": 0.2}, id="many free variables"),
    ],
)
def test_optional_active_sets_end_permanently_once_they_are_unsuitable(
    allow_optional_active_sets, force_strategy, solver_record, options
):
    force_strategy(newton="never")
    X, y = make_blobs(3000, features=4, spread=6)
    model = SVC(**options).fit(X, y)
    assert solver_record.active_set_count > 0
    assert solver_record.matrices == [FusedMatrix, FusedMatrix]  # before and after
    assert compute_max_kkt_gap(model, X, y) <= model.tol


@pytest.mark.parametrize("max_iter", [300, 700])
def test_optional_active_sets_respect_max_iter(allow_optional_active_sets, solver_record, max_iter):
    X, y = make_blobs(3000, features=3, spread=6)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = SVC(C=0.1, max_iter=max_iter).fit(X, y)
    assert solver_record.active_set_count > 0
    assert model.n_iter_[0] == max_iter


def test_a_deadline_rules_out_optional_active_sets(allow_optional_active_sets, solver_record):
    SVC(C=0.1, max_time=600).fit(*make_blobs(3000, features=3, spread=6))
    assert solver_record.matrices == [FusedMatrix]
    assert solver_record.active_set_count == 0
