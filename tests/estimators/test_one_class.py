"""OneClassSVM flags at most nu * n training rows, gross outliers first, and any distant point."""

import numpy as np
import pytest
import sklearn.svm
from scipy import sparse
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import scale

from gpusmo import OneClassSVM
from tests.support.oracle import compute_kkt_gaps_and_objectives, compute_max_kkt_gap

pytestmark = pytest.mark.filterwarnings("ignore:With gamma=.* nearly the identity")


def make_data_with_outliers():
    """Return data whose rows 0 to 4 are 50 standard deviations from the mean."""
    X, y = load_breast_cancer(return_X_y=True)
    X = scale(X[y == 1])
    X[:5] += 50 * np.eye(30)[:5]
    return X


def check_random_case(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.choice([20, 100, 400])
    feature_count = rng.choice([1, 2, 5, 20])
    X = rng.normal(size=(row_count, feature_count))
    X = [X, X.round(), X[rng.integers(row_count // 3, size=row_count)], X + 1000][rng.integers(4)]
    weight = rng.uniform(0.5, 2, row_count) if rng.random() < 0.3 else np.ones(row_count)
    kernel = rng.choice(["rbf", "linear", "poly", "sigmoid"], p=[0.76, 0.08, 0.08, 0.08])
    gamma = (
        10 ** rng.uniform(-8, 3)
        if rng.random() < 0.5
        else 10 ** rng.uniform(-1, 0.5) / feature_count
    )
    if kernel != "rbf":
        X = X - X.mean(axis=0) + rng.choice([0, 3])
        gamma = 0.1 / feature_count
    near_one_row = rng.choice([1, 1.01, 1.5, 2, 3.7, 7]) / row_count
    nu = rng.choice(
        [near_one_row, rng.uniform(0.01, 0.6), 1 - near_one_row, 1e-9], p=[0.5, 0.3, 0.1, 0.1]
    )
    max_outlier_weight = nu * weight.sum()
    gross_count = 0
    if kernel == "rbf":  # each on an axis of its own, and only as many as may be outliers
        gross_count = np.count_nonzero(
            np.cumsum(weight[: rng.integers(min(feature_count, 4) + 1)]) <= max_outlier_weight
        )
        X[:gross_count] += 200 * np.eye(feature_count)[:gross_count]
    X = X.astype(rng.choice([np.float32, np.float64]))

    options = {"nu": nu, "kernel": str(kernel), "gamma": gamma}
    model = OneClassSVM(**options).fit(X, sample_weight=weight)
    (kkt_gap,), (objective,) = compute_kkt_gaps_and_objectives(model, X, None, weight)
    assert kkt_gap <= model.tol
    assert kkt_gap <= max(0, model.kkt_gap_[0]) + 1e-8 * abs(model.offset_[0]) + 1e-13
    assert model.dual_objective_[0] == pytest.approx(objective, rel=1e-4, abs=1e-5)

    is_outlier = model.predict(X) < 0
    assert weight[is_outlier].sum() <= max_outlier_weight * (1 + 1e-9)
    for row in np.argsort(np.abs(model.decision_function(X)))[:10]:
        is_outlier[row] |= model.predict(X[row : row + 1])[0] < 0
    assert weight[is_outlier].sum() <= max_outlier_weight * (1 + 1e-9)
    if kernel == "rbf":
        assert model.decision_function(np.full((1, feature_count), 1e9))[0] < 0
        # Under a kernel so narrow that ordinary rows have no neighbours, all are equally isolated.
        if (rbf_kernel(X[gross_count:], gamma=gamma).sum(axis=1) > 1 + 1e-6).all():
            assert is_outlier[:gross_count].all()


@pytest.mark.parametrize("seed", range(60))
def test_random_cases(seed):
    check_random_case(seed)


def test_a_narrow_kernel_flags_far_rows():
    X = np.random.default_rng(0).normal(size=(2000, 20))
    X[0] += 50
    model = OneClassSVM(nu=0.001, gamma=0.5).fit(X)
    assert (model.predict(X[:200] + 1e6) < 0).all()
    assert np.flatnonzero(model.predict(X) < 0)[0] == 0
    assert (model.predict(X) < 0).sum() <= 2


def test_a_fit_that_stops_early_flags_far_rows():
    X = np.random.default_rng(0).normal(size=(500, 20))
    with pytest.warns(ConvergenceWarning):
        model = OneClassSVM(nu=0.01, gamma=2, max_iter=3).fit(X)
    assert (model.decision_function(X[:5] + 1e6) < 0).all()


@pytest.mark.parametrize("input_format", ["dense", "sparse", "precomputed"])
def test_gross_outliers_come_first(device, force_tiled_path, input_format):
    X = make_data_with_outliers()[:120]
    data = {"dense": X, "sparse": sparse.csr_matrix(X), "precomputed": rbf_kernel(X, gamma=0.01)}
    kernel = "precomputed" if input_format == "precomputed" else "rbf"
    model = OneClassSVM(nu=5.5 / 120, kernel=kernel, gamma=0.01, device=device)
    assert np.flatnonzero(model.fit_predict(data[input_format]) < 0).tolist() == [0, 1, 2, 3, 4]


def test_breaking_ties_moves_decision_values_by_a_few_tol():
    X = make_data_with_outliers()
    model = OneClassSVM(nu=0.02).fit(X)
    outlier_indices = np.flatnonzero(model.predict(X) < 0)
    assert outlier_indices[:5].tolist() == [0, 1, 2, 3, 4]
    assert len(outlier_indices) <= 7
    assert compute_max_kkt_gap(model, X) - 1e-12 <= model.kkt_gap_[0] <= model.tol
    expected = sklearn.svm.OneClassSVM(nu=0.02, tol=1e-7).fit(X).decision_function(X)
    np.testing.assert_allclose(model.decision_function(X), expected, atol=3 * model.tol)


@pytest.mark.parametrize(("copy_count", "nu"), [(3, 0.01), (12, 0.05)])
def test_a_group_of_equal_outliers(copy_count, nu):
    X = np.random.default_rng(0).normal(size=(1000, 8))
    X[:copy_count] = 40
    is_outlier = OneClassSVM(nu=nu, gamma=0.1).fit_predict(X) < 0
    assert is_outlier[:copy_count].all()
    assert is_outlier.sum() <= nu * len(X)
