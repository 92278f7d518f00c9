"""Ill-conditioned problems, on which SMO alone takes millions of iterations or stalls."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

import gpusmo
from tests.support import oracle
from tests.support.ill_conditioned import (
    MAX_ITERATIONS,
    assert_solved,
    make_salaries,
    make_unscaled,
)


@pytest.mark.parametrize(
    ("data", "C", "objective", "accuracy"),
    [
        (datasets.load_breast_cancer(return_X_y=True), 100, -2892.0885, 0.96),
        (make_salaries(400), 1, -258.0289, 0.73),
    ],
)
def test_reference_objectives(data, C, objective, accuracy):
    model = gpusmo.SVC(kernel="linear", C=C).fit(*data)
    assert model.dual_objective_[0] == pytest.approx(objective, rel=1e-6)
    assert model.score(*data) > accuracy


def test_many_noisy_rows_at_a_large_C():
    X, y = datasets.make_classification(50000, 20, n_informative=10, flip_y=0.1, random_state=0)
    model = gpusmo.SVC(kernel="linear", C=100).fit(X, y)
    assert model.dual_objective_[0] == pytest.approx(-2900428, rel=1e-6)
    assert model.n_iter_[0] < 3 * len(y)


@pytest.mark.parametrize("C", [1, 1000])
@pytest.mark.parametrize(
    ("name", "load_data"),
    [
        ("SVC", lambda: datasets.load_wine(return_X_y=True)),
        ("SVC", lambda: make_salaries(2000)),
        ("SVR", lambda: make_salaries(2000, "SVR")),
        ("SVR", lambda: datasets.load_diabetes(return_X_y=True, scaled=False)),
        ("NuSVR", lambda: make_salaries(500, "NuSVR")),
    ],
)
def test_unscaled_tables_reach_tol_in_exact_arithmetic(name, load_data, C):
    X, y = load_data()
    assert_solved(getattr(gpusmo, name)(kernel="linear", C=C).fit(X, y), X, y)


@pytest.mark.parametrize("name", ["SVC", "SVR"])
@pytest.mark.parametrize("seed", [0, 1, pytest.param(2, marks=pytest.mark.slow)])
def test_columns_so_large_that_one_ulp_of_a_coefficient_exceeds_tol(name, seed):
    X, y = make_salaries(300, name, seed)
    X *= [1, 30, 1, 1]
    assert_solved(getattr(gpusmo, name)(kernel="linear", C=1000).fit(X, y), X, y)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("SVC", {"kernel": "linear", "C": 100}),
        ("SVR", {"kernel": "linear", "C": 100}),
        ("NuSVC", {"kernel": "linear", "nu": 0.6}),
        ("NuSVR", {"kernel": "poly", "degree": 2, "coef0": 1, "gamma": 1e-4, "C": 1e4}),
        ("SVC", {"gamma": 1e-7, "C": 1e8}),
        ("OneClassSVM", {"kernel": "poly", "degree": 2, "gamma": 1e-2}),
    ],
)
def test_every_formulation_on_every_device(
    device, force_tiled_path, force_strategy, solver_record, name, parameters
):
    force_strategy(newton="always")
    X, y = make_unscaled(40, name)
    weight = np.random.default_rng(0).choice([0, 0.5, 1, 2], len(y))
    model = getattr(gpusmo, name)(device=device, **parameters).fit(X, y, sample_weight=weight)
    assert_solved(model, X, y, weight)
    assert solver_record.newton_phase_count
    assert np.max(model.n_iter_) < 5000


@pytest.mark.parametrize(
    ("data", "parameters"),
    [
        (datasets.make_moons(2000, noise=0.3, random_state=0), {"C": 1e5}),
        (
            datasets.make_classification(1000, flip_y=0.1, random_state=0),
            {"C": 2**15, "gamma": 2**-12},
        ),
        (
            datasets.load_breast_cancer(return_X_y=True),
            {"kernel": "poly", "degree": 2, "gamma": 0.03},
        ),
    ],
)
@pytest.mark.parametrize("cache_size", [None, 8])
def test_kernels_of_low_numerical_rank(data, parameters, cache_size):
    """Eight megabytes hold the block of about a third of the rows."""
    assert_solved(gpusmo.SVC(cache_size=cache_size, **parameters).fit(*data), *data)


@pytest.mark.parametrize("empty_columns", [0, 5000])
def test_sparse_rows(empty_columns):
    X, y = make_salaries(300)
    rare_columns = sparse.random(300, empty_columns, 0.002, random_state=0)
    X = sparse.hstack([sparse.csr_matrix(X), rare_columns], "csr")
    model = gpusmo.SVC(kernel="linear").fit(X, y)
    used_columns = np.unique(X.indices)
    assert_solved(model, X[:, used_columns], y)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_precomputed_kernel(dtype):
    """In float32 the matrix is slightly indefinite."""
    X, y = make_unscaled(300)
    K = (X @ X.T).astype(dtype)
    model = gpusmo.SVC(kernel="precomputed", C=10).fit(K, y)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            oracle, "compute_kernel_matrix", lambda *_: K[:, model.support_].astype(float)
        )
        assert oracle.compute_max_kkt_gap(model, X, y) <= model.tol


@pytest.mark.filterwarnings("ignore:The best point")
def test_each_problem_of_a_search_starts_its_own_phase():
    X, y = make_unscaled(240, class_count=3)
    Cs = [1e-6, 1, 1000]
    search = gpusmo.SVCSearch(kernel="linear", Cs=Cs, cv=3).fit(X, y)
    expected = [cross_val_score(gpusmo.SVC(kernel="linear", C=C), X, y, cv=3).mean() for C in Cs]
    np.testing.assert_allclose(search.cv_results_["mean_test_score"], expected, atol=0.01)


def test_a_hard_margin_is_found_or_raises():
    X, y = make_unscaled(300)
    with pytest.raises(ValueError, match="not separable"):
        gpusmo.SVC(kernel="linear", C=np.inf).fit(X, y)
    score = X[:, 0] + X[:, 2] / 1000
    is_outside_margin = np.abs(score) > 0.1
    X, y = X[is_outside_margin], score[is_outside_margin] > 0
    model = gpusmo.SVC(kernel="linear", C=np.inf).fit(X, y)
    assert_solved(model, X, y)
    assert model.score(X, y) == 1


def test_an_indefinite_kernel_is_still_solved():
    X, y = datasets.make_classification(300, 5, flip_y=0.2, random_state=0)
    model = gpusmo.SVC(kernel="sigmoid", gamma=2**-10, C=2**17).fit(X * [1, 1, 1, 3, 10], y)
    assert oracle.compute_max_kkt_gap(model, X * [1, 1, 1, 3, 10], y) <= model.tol


def test_a_phase_is_retried_after_a_memory_error(monkeypatch):
    failures = [MemoryError()]
    solve = np.linalg.solve

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return solve(*arguments)

    monkeypatch.setattr(np.linalg, "solve", fail_once)
    X, y = make_salaries(400)
    assert_solved(gpusmo.SVC(kernel="linear", device="cpu").fit(X, y), X, y)
    assert not failures


def test_a_fit_is_deterministic():
    first, second = (gpusmo.SVC(kernel="linear", C=100).fit(*make_salaries(1000)) for _ in range(2))
    np.testing.assert_array_equal(first.dual_coef_, second.dual_coef_)
    assert first.n_iter_ == second.n_iter_


def test_beyond_float64_precision_a_fit_stops_early_with_a_good_model():
    """Kernel values reach 1e21."""
    X, y = make_salaries(400)
    with pytest.warns(ConvergenceWarning, match="Scaling"):
        model = gpusmo.SVC(kernel="poly", degree=2, gamma=1, coef0=1).fit(X, y)
    values = oracle.compute_kernel_matrix(model, X, model.support_vectors_, X) @ model.dual_coef_[0]
    assert roc_auc_score(y, values) > 0.7
    assert model.n_iter_[0] < MAX_ITERATIONS


def compute_primal_objective(model, X, y):
    """Return it at the best intercept, which puts some row on the margin."""
    w = model.coef_[0]
    sign = 2.0 * y - 1
    values = X @ w
    hinge = np.maximum(0, 1 - sign * (values + (sign - values)[:, None]))
    return w @ w / 2 + model.C * hinge.sum(axis=1).min()


def test_a_fit_that_stops_early_returns_its_incumbent(force_strategy, solver_record):
    """The last iterate's primal objective varies twentyfold over these limits."""
    force_strategy(newton="never")
    X, y = datasets.load_breast_cancer(return_X_y=True)
    objectives = []
    for max_iter in range(2000, 20001, 2000):
        with pytest.warns(ConvergenceWarning, match="max_iter"):
            model = gpusmo.SVC(kernel="linear", C=100, max_iter=max_iter).fit(X, y)
        assert model.n_iter_[0] == max_iter
        assert model.kkt_gap_[0] == pytest.approx(oracle.compute_max_kkt_gap(model, X, y), rel=1e-3)
        objectives.append(compute_primal_objective(model, X, y))
    assert (objectives <= 2 * np.minimum.accumulate(objectives)).all()
    assert not solver_record.newton_phase_count


def test_newton_steps_count_towards_max_iter():
    X, y = make_salaries(400)
    iteration_count = int(gpusmo.SVC(kernel="linear", max_iter=10**6).fit(X, y).n_iter_[0])
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = gpusmo.SVC(kernel="linear", max_iter=iteration_count - 3).fit(X, y)
    assert model.n_iter_[0] == iteration_count - 3
    assert model.kkt_gap_ == pytest.approx(oracle.compute_exact_kkt_gaps(model, X, y), rel=1e-2)


@pytest.mark.parametrize("C", [3e3, 1e5])
def test_nu_svr_with_no_tube_is_svr_with_epsilon_zero(C):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 3))
    y = np.sin(X.sum(axis=1)) + 5 + 0.1 * rng.normal(size=150)
    model = gpusmo.NuSVR(C=C, nu=0.9, gamma=0.2).fit(X, y)
    assert np.abs(model.dual_coef_).sum() < 0.8 * C * 0.9 * 150
    assert_solved(model, X, y)
    free_indices = model.support_[np.abs(model.dual_coef_[0]) < C]
    np.testing.assert_allclose(
        model.predict(X[free_indices]), y[free_indices], rtol=0, atol=1.5 * model.tol
    )


@pytest.mark.parametrize(("mode", "phase_count"), [("auto", 0), ("always", 1)])
def test_the_strategy_forces_a_phase_on_a_well_conditioned_problem(
    force_strategy, solver_record, mode, phase_count
):
    force_strategy(newton=mode)
    X, y = datasets.make_moons(200, noise=0.2, random_state=0)
    assert_solved(gpusmo.SVC().fit(X, y), X, y)
    assert solver_record.newton_phase_count == phase_count
