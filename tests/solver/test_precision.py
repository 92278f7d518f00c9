import numpy as np
import pytest
from scipy import sparse

from gpusmo import SVC, SVR, SVCSearch
from gpusmo.solver.state import SolverState
from tests.support.oracle import (
    compute_kernel_matrix,
    compute_kkt_gaps_and_objectives,
    compute_max_kkt_gap,
    to_dense,
)
from tests.support.samples import make_blobs, make_task

slow = pytest.mark.slow


def compute_expected_values(model, X, queries):
    kernel_values = compute_kernel_matrix(model, queries, model.support_vectors_, X)
    return kernel_values @ to_dense(model.dual_coef_)[0] + model.intercept_


def assert_accurate(model, X, y, queries, repetitions=1):
    """Check the KKT gap and the decision values. `repetitions` make a prediction try float32."""
    assert compute_max_kkt_gap(model, X, y) <= model.tol
    expected = compute_expected_values(model, X, queries)
    if repetitions > 1:
        queries = np.tile(queries, (repetitions, 1))
    actual = model.decision_function(queries)[: len(expected)]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=model.tol / 2)


def test_ordinary_data_stays_in_float32(solver_record):
    X, y = make_blobs(3000, 3, 20, spread=3)
    model = SVC(C=10).fit(X, y)
    kkt_gaps, objectives = compute_kkt_gaps_and_objectives(model, X, y)
    assert set(solver_record.precisions) == {"float32"}
    assert kkt_gaps.max() <= model.tol
    assert (kkt_gaps <= model.kkt_gap_).all()
    assert model.kkt_gap_.max() <= model.tol
    np.testing.assert_allclose(model.dual_objective_, objectives, rtol=1e-5)


@pytest.mark.parametrize("row_count", [1000, pytest.param(2000, marks=slow)])
def test_a_huge_C_switches_float32_input_to_float64(force_strategy, solver_record, row_count):
    force_strategy(precision="float32")
    X, y = make_blobs(row_count, spread=3)
    X = X.astype(np.float32)
    model = SVC(C=1e5, gamma=1e-3).fit(X, y)
    assert solver_record.precisions == ["float32", "float64"]
    assert_accurate(model, X, y, X, repetitions=4)


def test_only_running_problems_switch_to_float64(force_strategy, monkeypatch):
    force_strategy(precision="float32", matrix="full")
    problem_counts = []
    recompute_gradient = SolverState.recompute_gradient

    def record_problem_count(state, matrix):
        problem_counts.append(len(state.ids))
        recompute_gradient(state, matrix)

    def score_kkt_gap(model, _X_test, _y_test):
        return compute_max_kkt_gap(model, X, y)

    monkeypatch.setattr(SolverState, "recompute_gradient", record_problem_count)
    X, y = make_blobs(1000, spread=3)
    rows = np.arange(len(y))
    search = SVCSearch(
        [0.01, 1e5, 0.1, 1e6], [1e-3], cv=[(rows, rows)], scoring=score_kkt_gap, refit=False
    ).fit(X, y)
    assert problem_counts == [2]
    assert search.cv_results_["mean_test_score"].max() <= search.tol


def test_every_device_switches_to_float64(device, force_tiled_path, solver_record):
    X, y = make_blobs(40, features=2, spread=3)
    X[::2] += 60  # two distant clusters, within which float32 exponents have errors of 0.0005
    model = SVC(C=100, gamma=1, tol=1e-4, device=device).fit(X, y)
    assert solver_record.precisions[0] == "float32"
    assert solver_record.precisions[-1] == "float64"
    assert compute_max_kkt_gap(model, X, y) <= model.tol


@pytest.mark.parametrize("row_count", [300, 3000])
def test_an_offset_changes_nothing(row_count):
    X, y = make_blobs(row_count)
    expected = SVC(gamma=0.5).fit(X, y).decision_function(X)
    model = SVC(gamma=0.5).fit(X + 1e6, y)
    assert compute_max_kkt_gap(model, X + 1e6, y) <= model.tol
    np.testing.assert_allclose(model.decision_function(X + 1e6), expected, rtol=0, atol=3e-3)


@pytest.mark.parametrize("distance", [30, 1e3, 1e5, 1e9, 1e25])
def test_distant_outliers(distance):
    X, y = make_blobs(3000)
    X[:6] = distance + X[:6] / 2
    assert_accurate(SVC(gamma=0.5).fit(X, y), X, y, X, repetitions=3)


@pytest.mark.parametrize("tol", [pytest.param(1e-5, marks=slow), 1e-10])
def test_a_small_tol(tol):
    X, y = make_task("SVR", 2000)
    assert compute_max_kkt_gap(SVR(tol=tol).fit(X, y), X, y) <= tol


@pytest.mark.parametrize(
    "distance", [3e2, pytest.param(3e3, marks=slow), pytest.param(2e4, marks=slow), 1e5]
)
def test_a_cluster_that_is_distant_in_every_column(distance):
    X, y = make_blobs(1500, features=100, spread=6)
    X[:20] += distance * np.random.default_rng(0).normal(size=100)
    assert_accurate(SVC(gamma=0.0005).fit(X, y), X, y, X)


def test_a_sentinel_value_in_wide_sparse_data(device):
    X = sparse.random(90, 2000, 0.01, random_state=0, format="lil")
    X[::3, 0] = 1e8
    X = X.tocsr()
    y = np.arange(90) % 2
    assert_accurate(SVC(gamma=0.1, device=device).fit(X, y), X, y, X)


def test_distant_rows_with_columns_that_training_never_used(device):
    queries, y = make_blobs(60, features=60, spread=3)
    queries[::2, 0] += 1e8
    X = queries.copy()
    X[:, 50:] = 0
    assert_accurate(SVC(gamma=0.002, device=device).fit(X, y), X, y, queries)


def test_only_the_rows_that_need_it_are_predicted_in_float64(device, force_tiled_path):
    X, y = make_blobs(60, features=5)
    X[:4] += 1000  # among these, float32 exponents have errors of 0.1
    model = SVC(gamma=0.2, C=0.01, device=device).fit(X, y)
    errors = np.abs(model.decision_function(X) - compute_expected_values(model, X, X))
    assert errors[:4].max() < 1e-10 < np.median(errors[4:]) < model.tol / 2


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 4))])
def test_the_error_bound_covers_a_mirrored_matrix(seed):
    """Its rounding errors add up along each class, most of all for samples in the middle."""
    X, y = make_blobs(2500, features=200, spread=14, seed=seed)
    X = np.maximum(X, 0).astype(np.float32)
    model = SVC(C=10, gamma=2e-5).fit(X, y)
    assert compute_max_kkt_gap(model, X, y) <= model.kkt_gap_[0] <= model.tol
