"""A small job runs in NumPy until Numba is loaded, with the same bits as in the compiled loops."""

import numpy as np
import pytest
from scipy import sparse

import gpusmo
from gpusmo.devices.cpu.backend import CpuBackend
from gpusmo.devices.cpu.exp_polynomial import compute_float64_exp
from gpusmo.devices.cpu.loop_selection import loop_selector
from tests.support.imports import list_imported_modules

FORMULATIONS = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]
KERNELS = ["rbf", "linear", "poly", "sigmoid", "laplacian", "chi2", "minmax", "precomputed"]


@pytest.fixture
def run_with_budget(monkeypatch):
    """A function that calls another as a process would that has `seconds` left for NumPy."""

    def run_job(job, seconds):
        monkeypatch.setattr(loop_selector, "is_compiled", seconds == 0)
        monkeypatch.setattr(loop_selector, "remaining_seconds", seconds)
        return job()

    return run_job


@pytest.fixture
def assert_paths_agree(run_with_budget):
    """A function that checks that `job` returns the same bytes on both paths."""

    def compare_paths(job):
        actual = run_with_budget(job, 1e6)
        assert not loop_selector.is_compiled
        assert loop_selector.remaining_seconds < 1e6
        assert_same_bytes(actual, run_with_budget(job, 0))

    return compare_paths


def assert_same_bytes(actual_arrays, expected_arrays):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert np.asarray(actual).tobytes() == np.asarray(expected).tobytes()  # the sign of zero


def fit_random_problem(name, kernel, seed, row_count=None):
    """Fit seeded data with seeded parameters, and return all results."""
    rng = np.random.default_rng([seed, FORMULATIONS.index(name), len(kernel)])
    row_count = row_count or rng.integers(30, 90)
    X = rng.normal(size=(row_count, rng.choice([2, 7, 60])))
    if rng.random() < 0.5:  # with ties and duplicate rows
        X = np.round(X)
    y = X[:, 0] + rng.normal(scale=0.3, size=row_count)
    if name.endswith("SVC"):
        y = y.argsort().argsort() * rng.integers(2, 5) // row_count
    if kernel == "precomputed":
        X = X @ X.T / X.shape[1]
    elif kernel in ("chi2", "minmax"):
        X = 0.3 * np.abs(X)  # integer counts would take the compiled sparse product
    elif rng.random() < 0.25:
        X = sparse.csr_matrix(X)
    model = getattr(gpusmo, name)(kernel=kernel, device="cpu", tol=rng.choice([1e-2, 1e-3]))
    values = {"C": 10 ** rng.uniform(-2, 0), "nu": rng.uniform(0.7, 0.8)}
    model.set_params(**{key: values[key] for key in values.keys() & model.get_params().keys()})
    model.fit(X, y, sample_weight=rng.uniform(0.9, 1.1, row_count) if seed % 2 else None)
    dual_coef = sparse.csr_matrix(model.dual_coef_).toarray()
    evaluate = getattr(model, "decision_function", model.predict)
    return model.support_, dual_coef, model.intercept_, model.n_iter_, model.kkt_gap_, evaluate(X)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", FORMULATIONS)
def test_a_fit_has_the_same_bits_on_both_paths(assert_paths_agree, name, kernel, seed):
    assert_paths_agree(lambda: fit_random_problem(name, kernel, seed))


@pytest.mark.parametrize("matrix", ["full", "row_cache"])
@pytest.mark.parametrize("name", FORMULATIONS)
def test_selected_working_sets_have_the_same_bits(
    assert_paths_agree, force_strategy, override_tuning, name, matrix
):
    force_strategy(matrix=matrix, working_set="selected")
    override_tuning(small_problem_size=8, entering_count=16)
    assert_paths_agree(lambda: fit_random_problem(name, "rbf", 1))


@pytest.mark.parametrize("name", FORMULATIONS)
def test_newton_phases_have_the_same_bits(assert_paths_agree, force_strategy, name):
    force_strategy(newton="always")
    assert_paths_agree(lambda: fit_random_problem(name, "rbf", 2))


def test_a_column_of_large_range_has_the_same_bits(assert_paths_agree):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 3))
    X[:, 2] += 1e9 * rng.integers(0, 3, 80)

    def fit_problem():
        model = gpusmo.SVR(gamma=0.5, device="cpu").fit(X, X[:, 0])
        return model.dual_coef_, model.predict(X)

    assert_paths_agree(fit_problem)


def test_a_search_has_the_same_bits(assert_paths_agree):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 3))
    y = X[:, 0] + rng.normal(size=60)

    def search_grid():
        search = gpusmo.SVRSearch(Cs=[0.1, 3], gammas=[0.1, 1], cv=3, device="cpu").fit(X, y)
        return search.cv_results_["mean_test_score"], search.predict(X)

    assert_paths_agree(search_grid)


@pytest.mark.parametrize("seconds", [1e-5, 1e-4, 1e-3, 2e-3])
def test_a_switch_within_a_fit_changes_nothing(run_with_budget, seconds):
    def fit_problem():
        return fit_random_problem("NuSVR", "rbf", 0, row_count=40)

    actual = run_with_budget(fit_problem, seconds)
    assert loop_selector.is_compiled
    assert_same_bytes(actual, run_with_budget(fit_problem, 0))


def test_many_small_fits_switch_to_the_compiled_loops(run_with_budget):
    def count_numpy_fits():
        for fit_count in range(100):
            fit_random_problem("SVC", "rbf", 0)
            if loop_selector.is_compiled:
                return fit_count
        return np.inf

    assert 0 < run_with_budget(count_numpy_fits, 0.1) < 100


def test_exp_has_the_same_bits():
    rng = np.random.default_rng(0)
    special_values = [0, -0.0, -708.4, -709, -745, -1e300, -np.inf, 709.7, 710, np.inf]
    values = np.concatenate([rng.uniform(-750, 750, 5000), rng.normal(size=5000), special_values])
    backend = CpuBackend()
    backend.load_loops()
    with np.errstate(over="ignore"):
        expected = compute_float64_exp(values)
    assert_same_bytes([backend.apply_elementwise("exp", values[None])[0]], [expected])


SMALL_JOBS = """
import numpy as np, gpusmo
from sklearn.datasets import load_iris
from gpusmo.cli import app
X, y = load_iris(return_X_y=True)
np.savetxt("iris.csv", np.column_stack([X, y]), "%g", ",")
"""


@pytest.mark.parametrize(
    "job",
    [
        """for name in "SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM":
            getattr(gpusmo, name)().fit(X, y).predict(X)
app("train iris.csv --folds 5 --probability -o m.gsmo".split(), standalone_mode=False)
app("predict m.gsmo iris.csv".split(), standalone_mode=False)""",
        pytest.param("gpusmo.SVCSearch().fit(X, y)", marks=pytest.mark.slow),
        pytest.param("app(['search', 'iris.csv'], standalone_mode=False)", marks=pytest.mark.slow),
    ],
    ids=["fits", "search", "search command"],
)
def test_small_jobs_import_neither_numba_nor_other_unused_modules(job, tmp_path):
    unused_modules = {"numba", "pooch", "gpusmo.plot", "gpusmo.cli.export"}
    assert not unused_modules & list_imported_modules(SMALL_JOBS + job, tmp_path)
