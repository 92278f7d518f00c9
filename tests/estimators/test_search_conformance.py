"""The searches in scikit-learn's own checks and meta-estimators."""

import numpy as np
import pytest
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpusmo import SVC, SVCSearch, SVRSearch
from gpusmo.plot import plot_search
from tests.support.marks import mark_slow
from tests.support.samples import make_blobs

X, y = make_blobs(120, spread=2)
GROUPS = np.arange(120) % 12


def get_expected_failures(search):
    return dict.fromkeys(
        [f"check_sample_weight_equivalence_on_{name}_data" for name in ("dense", "sparse")],
        "as for the estimators, a weight is not exactly a repeated row",
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [search_class([1, 10], [0.1, "scale"], cv=2) for search_class in (SVCSearch, SVRSearch)],
    expected_failed_checks=get_expected_failures,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("inner", [mark_slow("grouped"), "aliased", mark_slow("ungrouped")])
@pytest.mark.parametrize("in_pipeline", [mark_slow(False), True])
def test_grouped_nested_cross_validation_with_metadata_routing(inner, in_pipeline):
    def compute_inner_scores(search):
        model = make_pipeline(StandardScaler(), search) if in_pipeline else search
        results = cross_validate(
            model, X, y, cv=GroupKFold(3), params=params, return_estimator=True
        )
        searches = [fitted[-1] if in_pipeline else fitted for fitted in results["estimator"]]
        return [search.cv_results_["mean_test_score"] for search in searches]

    with config_context(enable_metadata_routing=True):
        cv, params = KFold(2) if inner == "ungrouped" else GroupKFold(2), {"groups": GROUPS}
        if inner == "aliased":
            cv, params["site"] = cv.set_split_request(groups="site"), np.arange(120) // 20
        grid = GridSearchCV(SVC(tol=1e-6), {"C": [0.1, 10], "gamma": [0.1]}, cv=cv)
        search = SVCSearch([0.1, 10], [0.1], cv=cv, tol=1e-6)
        np.testing.assert_allclose(compute_inner_scores(search), compute_inner_scores(grid))


@pytest.mark.parametrize("scoring", [None, "f1", ["accuracy", "f1"]])
def test_routed_weights_count_as_they_do_without_routing(scoring):
    weight = np.random.default_rng(0).uniform(0.1, 3, 120)
    search = SVCSearch([1], [0.1], cv=GroupKFold(2), scoring=scoring, refit=lambda results: 0)
    name = "mean_test_f1" if isinstance(scoring, list) else "mean_test_score"
    expected = search.fit(X, y, weight, GROUPS).cv_results_[name]
    with config_context(enable_metadata_routing=True):
        model = make_pipeline(search.set_fit_request(sample_weight=True))
        model.fit(X, y, sample_weight=weight, groups=GROUPS)
    np.testing.assert_allclose(model[-1].cv_results_[name], expected)


@pytest.mark.parametrize("bad_params", [{"cv": 1000}, {"scoring": ["accuracy", "f1"]}, {"Cs": []}])
def test_a_failed_search_is_not_fitted(bad_params):
    search = SVCSearch([1], [0.1]).fit(X, y).set_params(**bad_params)
    with pytest.raises(ValueError, match=r"n_splits|refit must name|Cs is empty"):
        search.fit(X, y)
    assert not hasattr(search, "best_params_")
    with pytest.raises(NotFittedError):
        search.predict(X)


@pytest.mark.parametrize(
    ("scoring", "refit"), [(["accuracy", "f1"], "f1"), (["f1", "accuracy"], lambda results: 0)]
)
def test_several_scorers_give_the_named_or_the_first(scoring, refit):
    search = SVCSearch([1], [0.1], scoring=scoring, refit=refit).fit(X, y)
    assert search.score(X, y) == f1_score(y, search.predict(X))
    pytest.importorskip("matplotlib")
    assert f"{search.cv_results_['mean_test_f1'][0]:.4g}" in plot_search(search).get_title()
