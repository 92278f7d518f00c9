"""The scorer against real solvers. LIBSVM prints its own objective, which is the oracle."""

import re

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from sklearn.datasets import make_classification
from sklearn.metrics.pairwise import rbf_kernel

import gpusmo
from bench.runner.solvers import INTELEX, has_fallen_back
from bench.scorer import optimality
from bench.scorer.optimality import NON_LIBSVM_KERNELS
from bench.scorer.problems import count_fit_flops, count_predict_flops, extract_problems
from bench.workloads import WORKLOADS
from tests.support import oracle

TOL = 1e-4
CASES = [
    ("SVC", 2, {"C": 3}),
    ("SVC", 4, {"C": 3}),
    ("SVC", 3, {"kernel": "linear", "C": 0.1}),
    ("SVC", 3, {"kernel": "poly", "degree": 2, "coef0": 1, "gamma": "auto"}),
    ("SVC", 2, {"kernel": "sigmoid", "gamma": 0.01}),
    ("NuSVC", 2, {"nu": 0.4}),
    ("NuSVC", 4, {"nu": 0.4}),
    ("SVR", 4, {"C": 2, "epsilon": 0.3}),
    ("NuSVR", 4, {"C": 2, "nu": 0.3}),
    ("OneClassSVM", 2, {"nu": 0.2}),
]
parametrize_cases = pytest.mark.parametrize(("estimator", "classes", "params"), CASES)


def make_samples(classes):
    return make_classification(160, 8, n_informative=6, n_classes=classes, random_state=0)


def check_model(model, X, y, params):
    name = type(model).__name__
    return optimality.compute_optimality(extract_problems(model, name, y), X, name, params)


@parametrize_cases
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
def test_agrees_with_libsvm(estimator, classes, params, layout, capfd, monkeypatch):
    monkeypatch.setattr(optimality, "_TILE_VALUES", 5000)
    X, y = make_samples(classes)
    model = getattr(sklearn.svm, estimator)(**params, tol=TOL, verbose=True).fit(layout(X), y)
    log = capfd.readouterr().out
    objectives = np.array(re.findall(r"obj = (\S+),", log), float)
    if estimator == "NuSVC":  # printed after the rescaling, which makes the bound "C"
        objectives /= np.array(re.findall(r"C = (\S+)", log), float) ** 2

    actual = check_model(model, layout(X), y, params)
    assert actual.objective == pytest.approx(objectives.sum(), rel=1e-5)
    assert actual.kkt_gap <= 1.1 * TOL
    assert actual.infeasibility < 1e-9


def test_many_problems_and_a_precomputed_kernel_are_scored_alike(monkeypatch):
    X, y = make_samples(4)
    model = sklearn.svm.SVC().fit(X, y)
    expected = check_model(model, X, y, {})
    K = rbf_kernel(X, gamma=1 / (X.shape[1] * X.var()))
    monkeypatch.setattr(optimality, "_MANY_PROBLEMS", 1)
    for actual in check_model(model, X, y, {}), check_model(model, K, y, {"kernel": "precomputed"}):
        assert vars(actual) == pytest.approx(vars(expected))


@parametrize_cases
def test_an_early_stop_shows(estimator, classes, params):
    X, y = make_samples(classes)
    tight, loose = (
        check_model(getattr(sklearn.svm, estimator)(**params, tol=tol).fit(X, y), X, y, params)
        for tol in (TOL, 0.3)
    )
    assert 0.03 < loose.kkt_gap <= 0.3
    assert loose.objective > tight.objective


@pytest.mark.parametrize(
    ("estimator", "other"),
    [("SVC", {"C": 0.5}), ("NuSVR", {"nu": 0.4}), ("OneClassSVM", {"nu": 0.4})],
)
def test_the_solution_of_another_problem_is_infeasible(estimator, other):
    X, y = make_samples(2)
    assert (
        check_model(getattr(sklearn.svm, estimator)().fit(X, y), X, y, other).infeasibility >= 0.5
    )


@pytest.mark.parametrize(("estimator", "classes", "params"), CASES[:4] + CASES[5:-1])
def test_reads_the_layouts_of_intelex(estimator, classes, params):
    intelex = pytest.importorskip("sklearnex.svm")
    X, y = make_samples(classes)
    X = X.astype(np.float32)
    model = getattr(intelex, estimator)(**params).fit(X, y)
    expected = check_model(getattr(sklearn.svm, estimator)(**params).fit(X, y), X, y, params)
    actual = check_model(model, X, y, params)
    assert actual.objective == pytest.approx(expected.objective, rel=1e-4)
    assert actual.kkt_gap < 0.01
    assert not has_fallen_back(INTELEX, model)


def test_a_fallback_of_intelex_is_seen():
    intelex = pytest.importorskip("sklearnex.svm")
    X, y = make_samples(2)
    assert has_fallen_back(INTELEX, intelex.SVC(kernel="precomputed").fit(X @ X.T, y))


def test_a_model_that_hides_its_solution_has_no_problems():
    X, y = make_samples(3)
    assert extract_problems(sklearn.svm.LinearSVC().fit(X, y), "SVC", y) is None


def test_the_floor_counts_each_pairs_own_product():
    X, y = make_samples(3)
    model = sklearn.svm.SVC(gamma=0.1).fit(X, y)
    problems = extract_problems(model, "SVC", y)
    pairs = [sklearn.svm.SVC(gamma=0.1).fit(X[y != out], y[y != out]) for out in range(3)]
    expected = sum(2 * 8 * len(pair.support_) * pair.shape_fit_[0] for pair in pairs)
    assert count_fit_flops(problems, X) == expected
    assert (
        count_fit_flops(problems, scipy.sparse.csr_matrix(X * (np.arange(8) < 2))) == expected / 4
    )
    assert count_predict_flops(problems, X, X[:10]) == 2 * 8 * 10 * len(model.support_)


def test_the_gap_of_a_linear_model_whose_terms_cancel():
    workload = WORKLOADS["raw-households-svr-5k"]
    data = workload.load()
    model = gpusmo.SVR(**workload.params).fit(data.X, data.y)
    actual = optimality.compute_optimality(
        extract_problems(model, "SVR", data.y), data.X, "SVR", workload.params
    )
    assert actual.kkt_gap == pytest.approx(
        oracle.compute_exact_kkt_gaps(model, data.X, data.y)[0], abs=1e-7
    )


def test_balanced_weights_scale_the_box():
    X, y = make_classification(200, 8, weights=[0.9], class_sep=0.3, random_state=0)
    params = {"class_weight": "balanced"}
    model = sklearn.svm.SVC(**params, tol=TOL).fit(X, y)
    actual = check_model(model, X, y, params)
    assert actual.kkt_gap < 2 * TOL
    assert actual.infeasibility < 1e-9
    assert check_model(model, X, y, {}).infeasibility > 1
    with pytest.raises(ValueError, match="class weights"):
        check_model(model, X, y, {"class_weight": {1: 9}})


def test_the_minmax_matrix_has_its_definition():
    counts = np.random.default_rng(0).poisson(8 / np.arange(1, 400), (300, 399)).astype(float)
    X, Y = counts[:, None, :], counts[:40]
    expected = np.minimum(X, Y).sum(axis=2) / np.maximum(X, Y).sum(axis=2)
    np.testing.assert_allclose(NON_LIBSVM_KERNELS["minmax"](counts, Y, {}), expected)
