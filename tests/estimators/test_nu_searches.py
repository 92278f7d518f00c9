"""Searches over nu give the results of GridSearchCV over NuSVC and NuSVR."""

import pickle

import numpy as np
import pytest
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import make_classification, make_regression
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GridSearchCV

from gpusmo import NuSVC, NuSVR, SVCSearch, SVRSearch, load, plot, save
from gpusmo.estimators.search import cross_validation
from gpusmo.estimators.search.grid_edge import GridEdgeWarning, warn_if_on_grid_edge

TOL = 1e-7
X, y = make_classification(
    61, 5, n_informative=4, n_redundant=0, n_classes=3, weights=[0.2, 0.3], random_state=0
)

pytestmark = pytest.mark.filterwarnings("ignore:The best point lies on the edge")


def assert_same_results(search, expected):
    results = search.cv_results_
    assert results["params"] == expected.cv_results_["params"]
    for name in "mean_test_score", "split0_test_score", "rank_test_score":
        np.testing.assert_allclose(results[name], expected.cv_results_[name], atol=1e-4)
    assert search.best_params_ == expected.best_params_


def test_classification_equals_grid_search_cv(device, tmp_path):
    search = SVCSearch(gammas=[0.3], nus=[0.2, 0.5], cv=2, tol=TOL, device=device).fit(X, y)
    expected = GridSearchCV(svm.NuSVC(tol=TOL), {"gamma": [0.3], "nu": [0.2, 0.5]}, cv=2).fit(X, y)
    assert_same_results(search, expected)
    save(search, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert (type(loaded), loaded.nu) == (NuSVC, expected.best_params_["nu"])
    np.testing.assert_array_equal(search.predict(X), expected.predict(X))


def test_regression_equals_grid_search_cv_in_one_problem_set_for_each_gamma(monkeypatch):
    problem_counts = []
    solve_groups = cross_validation.solve_kernel_groups

    def count_problems(executor, groups, reporter):
        problem_counts.extend(len(group.problem_set) for group in groups)
        return solve_groups(executor, groups, reporter)

    monkeypatch.setattr(cross_validation, "solve_kernel_groups", count_problems)
    rows, targets = make_regression(40, 3, noise=20, random_state=0)
    targets /= targets.std()
    # If nu n / 2 were an integer, a fit could have no free variable, and so no unique intercept.
    grid = {"C": [0.5, 3], "gamma": [0.1, 1], "nu": [0.13, 0.45, 0.82]}
    search = SVRSearch(grid["C"], grid["gamma"], nus=grid["nu"], cv=2, tol=TOL).fit(rows, targets)
    assert_same_results(search, GridSearchCV(svm.NuSVR(tol=TOL), grid, cv=2).fit(rows, targets))
    assert type(search.best_estimator_) is NuSVR
    assert problem_counts == [12, 12]


def test_nu_is_checked_for_each_split_and_class_weight():
    # The second split has so few rows of class 0 that only the smallest nu is feasible.
    rows = np.arange(len(y))
    splits = [(rows[:45], rows[45:]), (np.setdiff1d(rows, np.flatnonzero(y == 0)[3:]), rows[:30])]
    nus = [0.99, 0.1, 0.4]
    search = SVCSearch(gammas=[0.3], nus=nus, cv=splits, tol=TOL)
    grid = GridSearchCV(svm.NuSVC(tol=TOL), {"gamma": [0.3], "nu": nus}, cv=splits)
    with pytest.warns(FitFailedWarning, match=r"nu=0\.(4|99) score NaN.* infeasible") as record:
        search.fit(X, y)
    assert sum(item.category is FitFailedWarning for item in record) == 2
    with pytest.warns(UserWarning, match="non-finite"), pytest.warns(FitFailedWarning):
        grid.fit(X, y)
    assert_same_results(search, grid)

    search.set_params(params={"class_weight": [None, "balanced"]}, nus=[0.4])
    with pytest.warns(FitFailedWarning):
        search.fit(X, y)
    assert np.isnan(search.cv_results_["mean_test_score"]).tolist() == [True, False]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (SVCSearch(gammas=[1], nus=[0.99, 0.95]), "nu is infeasible: nu=0.95"),
        (SVCSearch(nus=[0.1, 1.5]), "'nu'"),
        (SVCSearch(nus=[]), "nus is empty"),
        (SVCSearch(Cs=[1], nus=[0.1]), "Drop Cs or nus"),
        (SVCSearch(solver="platt", nus=[0.1]), "Drop solver or nus"),
        (SVRSearch(epsilons=[1], nus=[0.1]), "Drop epsilons or nus"),
    ],
)
def test_invalid_grids_name_the_cause(search, message):
    with pytest.raises(ValueError, match=message):
        search.fit(X, y)


def test_only_nu_below_1_can_be_extended(recwarn):
    scores = np.array([0.1, 0.2, 0.3])
    warn_if_on_grid_edge([{"nu": nu} for nu in (0.2, 0.5, 1)], scores, 2)
    assert not recwarn
    with pytest.warns(GridEdgeWarning, match="nu=0.8 is the largest"):
        warn_if_on_grid_edge([{"nu": nu} for nu in (0.2, 0.5, 0.8)], scores, 2)


def test_the_heat_map_has_a_row_for_each_nu():
    pytest.importorskip("matplotlib")
    search = SVCSearch(gammas=[0.1, 1], nus=[0.4, 0.2], cv=2, refit=False).fit(X, y)
    ax = plot.plot_search(search)
    assert ax.get_ylabel() == "nu"
    assert [label.get_text() for label in ax.get_yticklabels()] == ["0.2", "0.4"]


@pytest.mark.parametrize("search_class", [SVCSearch, SVRSearch])
def test_a_pickle_without_nus_gets_the_default(search_class):
    old_search = search_class(Cs=[1], gammas=[1], cv=2)
    del old_search.nus
    search = pickle.loads(pickle.dumps(old_search))
    assert search.get_params()["nus"] is None
    assert clone(search).fit(X, y).best_params_["C"] == 1
