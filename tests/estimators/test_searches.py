"""The searches against GridSearchCV over scikit-learn's own estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn.svm
from scipy import sparse
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import log_loss, make_scorer
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_score,
)
from sklearn.preprocessing import StandardScaler

from gpusmo import SVC, SVCSearch, SVRSearch, load, save
from tests.support.marks import mark_slow
from tests.support.samples import make_blobs, make_task

pytestmark = pytest.mark.filterwarnings("ignore:The best point lies on the edge")
CS, GAMMAS = [0.3, 30], [0.05, 0.5]


def assert_same_results(actual, reference, atol):
    assert actual.cv_results_.keys() == reference.cv_results_.keys()
    assert actual.cv_results_["params"] == reference.cv_results_["params"]
    for key, expected in reference.cv_results_.items():
        if "_test_" in key and not key.startswith("rank"):
            np.testing.assert_allclose(actual.cv_results_[key], expected, 0, atol, err_msg=key)


def fit_both_searches(X, y, search=None, fit=None, gammas=GAMMAS, **options):
    options, search, fit = {"tol": 1e-6} | options, search or {}, fit or {}
    actual = SVCSearch(CS, gammas, **search, **options).fit(X, y, **fit)
    options.pop("device", None)
    grid = {"C": CS} | ({"gamma": gammas} if gammas else {})
    return actual, GridSearchCV(sklearn.svm.SVC(**options), grid, **search).fit(X, y, **fit)


@pytest.mark.parametrize("class_count", [mark_slow(2), 4])
@pytest.mark.parametrize(
    "container",
    [np.asarray, sparse.csr_matrix, mark_slow(pd.DataFrame), mark_slow(np.ndarray.tolist)],
)
def test_the_same_results_as_grid_search(class_count, container):
    X, y = make_blobs(200, class_count, spread=2)
    X, y = container(X), np.array(list("dbca"))[y]
    actual, reference = fit_both_searches(X, y)
    assert_same_results(actual, reference, 1e-12)
    assert (actual.best_params_, actual.best_score_) == (
        reference.best_params_,
        reference.best_score_,
    )
    assert actual.score(X, y) == reference.score(X, y)
    np.testing.assert_allclose(
        actual.decision_function(X), reference.decision_function(X), atol=1e-3
    )
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(actual)).predict(X), reference.predict(X)
    )


def test_on_every_device(device, force_tiled_path):
    X, y = make_blobs(45, 3)
    assert_same_results(
        *fit_both_searches(X, y, {"cv": 2}, gammas=[0.5], device=device, tol=1e-3), 0.05
    )


@pytest.mark.parametrize(
    ("search", "fit", "options"),
    [
        ({"cv": GroupKFold(3)}, {"groups": np.arange(180) % 7}, {}),
        mark_slow({"cv": ShuffleSplit(2, train_size=0.5, test_size=0.2, random_state=0)}, {}, {}),
        (
            {"cv": TimeSeriesSplit(3), "scoring": "f1_macro"},
            {},
            {"class_weight": "balanced", "gammas": [0.05]},
        ),
        ({"cv": [(np.r_[0:120, 0:40], np.r_[120:180])]}, {}, {"class_weight": {0: 3}}),
        ({}, {"sample_weight": 1 + np.arange(180) % 3}, {}),
        mark_slow({"scoring": ["accuracy", "balanced_accuracy"], "refit": "accuracy"}, {}, {}),
        (
            {"scoring": lambda model, X, y: -len(model.support_) + model.predict(X[:3]).sum()},
            {},
            {},
        ),
        mark_slow({}, {}, {"gammas": ["scale", "auto", 1]}),
        mark_slow({}, {}, {"gammas": None, "kernel": "linear"}),
        mark_slow({}, {}, {"kernel": "poly", "degree": 2, "coef0": 1, "break_ties": True}),
    ],
)
def test_splitters_scorers_and_weights(search, fit, options):
    if "sample_weight" in fit:
        pytest.importorskip("sklearn", "1.7")  # before it, GridSearchCV's scores are unweighted
    X, y = make_blobs(180, 3, spread=2)
    assert_same_results(*fit_both_searches(X, y, search, fit, **options), 1e-12)


def test_a_precomputed_kernel_and_a_ranking_scorer():
    X, y = make_blobs(120, spread=3)
    results = fit_both_searches(
        X @ X.T, y, {"scoring": "roc_auc"}, gammas=None, kernel="precomputed"
    )
    assert_same_results(*results, 1e-12)


def test_a_scorer_of_probabilities():
    X, y = make_blobs(240, 3, spread=2)
    options = {"probability": True, "random_state": 0}
    actual = SVCSearch(CS, GAMMAS, scoring="neg_log_loss", cv=3, **options).fit(X, y)
    grid = {"C": CS, "gamma": GAMMAS}
    reference = GridSearchCV(SVC(**options), grid, scoring="neg_log_loss", cv=3).fit(X, y)
    assert_same_results(actual, reference, 2e-3)
    np.testing.assert_allclose(actual.predict_proba(X), reference.predict_proba(X))


def test_regression(tmp_path):
    X, y = make_task("SVR", 200)
    actual = SVRSearch(CS, GAMMAS, [0.05, 0.5], tol=1e-6).fit(X, y)
    grid = {"C": CS, "gamma": GAMMAS, "epsilon": [0.05, 0.5]}
    reference = GridSearchCV(sklearn.svm.SVR(tol=1e-6), grid).fit(X, y)
    assert_same_results(actual, reference, 1e-4)
    save(actual, tmp_path / "best.gsmo")
    np.testing.assert_allclose(
        load(tmp_path / "best.gsmo").predict(X), reference.predict(X), atol=1e-4
    )


@pytest.mark.slow
def test_default_gammas_follow_the_scale_of_the_data():
    X, y = make_blobs(100)
    small, large = (SVCSearch().fit(X * factor, y) for factor in (1, 100))
    assert small.cv_results_["param_gamma"][2] == pytest.approx(1 / (4 * X.var()))
    assert large.best_params_["gamma"] == pytest.approx(small.best_params_["gamma"] / 1e4)
    assert cross_val_score(SVCSearch(cv=2), X, y, cv=2).mean() > 0.8


def test_a_best_candidate_on_the_grid_edge_gets_a_warning():
    X, y = make_task("SVR", 200)
    with pytest.warns(UserWarning, match=r"edge of the grid: C=0\.1 is the largest value tried\."):
        SVRSearch([0.001, 0.01, 0.1], [1e-4, 0.1, 100]).fit(X, y)


def test_a_candidate_that_cannot_be_fitted_scores_nan():
    X, y = make_blobs(100, spread=4)
    with pytest.warns(FitFailedWarning, match="not separable"):
        search = SVCSearch([1, np.inf], kernel="linear").fit(X, y)
    assert np.isnan(search.cv_results_["mean_test_score"]).tolist() == [False, True]
    assert search.best_params_ == {"C": 1}


@pytest.mark.parametrize(
    "options",
    [{}, {"gammas": ["scale"]}, {"preprocessor": StandardScaler()}],
    ids=str,
)
def test_a_fold_with_one_class_scores_nan_and_the_other_folds_decide(options):
    X, y = make_blobs(150)
    y[:30] = 0
    splits = list(TimeSeriesSplit(4).split(X))
    search = SVCSearch(**{"Cs": [1e-3, 10], "gammas": [0.2]} | options)
    expected = search.set_params(cv=splits[1:]).fit(X, y).cv_results_
    with pytest.warns(FitFailedWarning, match="split 0 is NaN.*at least 2 classes") as warnings:
        results = search.set_params(cv=splits).fit(X, y).cv_results_
    assert len(warnings) == 1
    assert np.isnan([results["split0_test_score"], results["mean_test_score"]]).all()
    for index in range(3):
        np.testing.assert_array_equal(
            results[f"split{index + 1}_test_score"], expected[f"split{index}_test_score"]
        )
    assert search.best_params_["C"] == 10
    with pytest.raises(ValueError, match="at least 2 classes; got 1"):
        search.set_params(cv=splits[:1]).fit(X, y)


def test_a_fold_with_no_weight_scores_nan():
    X, y = make_task("SVR", 150)
    with pytest.warns(FitFailedWarning, match="split 0 is NaN"):
        search = SVRSearch([1e-3, 10], [0.2], cv=TimeSeriesSplit(4)).fit(X, y, np.arange(150) >= 30)
    assert np.isnan(search.cv_results_["split0_test_score"]).all()
    assert search.best_params_["C"] == 10


@pytest.mark.parametrize(
    "scoring",
    [
        "neg_log_loss",
        ["neg_log_loss", "accuracy"],
        ("accuracy", "roc_auc_ovr"),
        {"loss": "neg_brier_score", "accuracy": "accuracy"},
        {"loss": make_scorer(log_loss, response_method="predict_proba"), "accuracy": "accuracy"},
    ],
    ids=["name", "list", "tuple", "dict", "scorer"],
)
def test_a_scorer_that_needs_probabilities_names_the_parameter(scoring):
    search = SVCSearch([1], [0.2], cv=2, scoring=scoring, refit="accuracy")
    with pytest.raises(ValueError, match="needs probability=True"):
        search.fit(*make_blobs(60))
    assert np.isfinite(search.set_params(probability=True).fit(*make_blobs(60)).best_score_)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"Cs": []}, "Cs is empty"), ({"Cs": [1, -1]}, "'C'"), ({"gammas": ["big"]}, "'gamma'")],
)
def test_a_bad_grid(options, cause):
    with pytest.raises(ValueError, match=cause):
        SVCSearch(**options).fit(*make_blobs(20))


def test_a_scorer_gets_a_complete_estimator_under_the_callers_error_settings():
    X, y = make_blobs(60, 3, spread=2)
    train, test = np.arange(40), np.arange(40, 60)
    options = {"class_weight": "balanced", "decision_function_shape": "ovo", "tol": 1e-8}
    expected, models = SVC(C=3, gamma=0.1, **options).fit(X[train], y[train]), []

    def scorer(model, rows, labels):
        assert np.geterr()["divide"] == "raise"
        model.decision_function(rows)[:] = 0  # which must not reach the next call
        actual = model.decision_function(rows)
        np.testing.assert_allclose(actual, expected.decision_function(rows), atol=1e-5)
        models.append(pickle.loads(pickle.dumps(model)))
        return 0.0

    with np.errstate(divide="raise"):
        SVCSearch([3], [0.1], cv=[(train, test)], scoring=scorer, **options).fit(X, y)
    (model,) = models
    assert model.get_params() == expected.get_params()
    np.testing.assert_allclose(model.class_weight_, expected.class_weight_)
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))


def test_a_search_changes_none_of_its_arguments():
    X, y = make_blobs(60, 3)
    weight, groups = np.linspace(1, 2, 60), np.arange(60) % 4
    for array in (X, y, weight, groups):
        array.flags.writeable = False
    search = SVCSearch([1, 3], ["scale", 0.1], cv=GroupKFold(2), class_weight={0: 2})
    before = pickle.dumps(search.get_params())
    assert pickle.dumps(search.fit(X, y, weight, groups).get_params()) == before
