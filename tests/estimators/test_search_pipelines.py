"""Searches with `preprocessor` and `params`, against GridSearchCV over the same pipeline."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn.svm
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.model_selection import GridSearchCV, KFold, TimeSeriesSplit
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    Normalizer,
    OneHotEncoder,
    StandardScaler,
)

from gpusmo import SVCSearch, SVRSearch, load, save
from gpusmo.estimators.search import cross_validation
from tests.support.marks import mark_slow
from tests.support.samples import make_blobs, make_task

pytestmark = pytest.mark.filterwarnings("ignore:The best point lies on the edge")
CS, GAMMAS = [0.3, 30], [0.05, 0.5]
X, y = make_blobs(120, 3, spread=2)


def assert_matches_grid_search(search, X, y, atol=1e-12, weight=None):
    """Fit the search, and then scikit-learn's own pipeline on each of its candidates."""
    search.fit(X, y, weight)
    estimator_class = sklearn.svm.SVC if isinstance(search, SVCSearch) else sklearn.svm.SVR
    svm = estimator_class(kernel=search.kernel, tol=search.tol)
    pipeline = Pipeline([("preprocessor", search.preprocessor), ("svm", svm)])
    grids = [
        {(k if k.startswith("preprocessor") else f"svm__{k}"): [v] for k, v in params.items()}
        for params in search.cv_results_["params"]
    ]
    expected = GridSearchCV(pipeline, grids, cv=search.cv, scoring=search.scoring)
    expected.fit(X, y, **({} if weight is None else {"svm__sample_weight": weight}))
    for key in (key for key in expected.cv_results_ if key.startswith("split")):
        np.testing.assert_allclose(search.cv_results_[key], expected.cv_results_[key], 0, atol)
    assert search.best_index_ == expected.best_index_
    assert search.score(X, y) == pytest.approx(expected.score(X, y), abs=atol)


def make_texts(row_count):
    random, labels = np.random.default_rng(0), np.arange(row_count) % 2
    words = (random.integers(20 * label, 20 * label + 150, 8) for label in labels)
    return [" ".join(f"w{word}" for word in row) for row in words], labels


@pytest.fixture
def group_sizes(monkeypatch):
    """The number of problems in each kernel group that has been solved."""
    sizes, solve_kernel_groups = [], cross_validation.solve_kernel_groups

    def record_sizes(executor, groups, reporter):
        sizes.extend(len(group.problem_set) for group in groups)
        return solve_kernel_groups(executor, groups, reporter)

    monkeypatch.setattr(cross_validation, "solve_kernel_groups", record_sizes)
    return sizes


@pytest.mark.parametrize("container", [list, mark_slow(pd.Series)])
def test_raw_text(container):
    documents, labels = make_texts(120)
    params = {"kernel": ["linear", "rbf"], "preprocessor__min_df": [1, 4]}
    search = SVCSearch(CS, [1], preprocessor=TfidfVectorizer(), params=params, cv=3, tol=1e-6)
    assert_matches_grid_search(search, container(documents), labels)
    unpickled = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(unpickled.predict(documents), search.predict(documents))
    assert search.n_iter_ == search.best_estimator_["svm"].n_iter_


def test_features_are_selected_without_the_test_rows():
    noise, labels = np.random.default_rng(0).normal(size=(80, 2000)), np.arange(80) % 2
    selector = SelectKBest(k=20)
    search = SVCSearch(CS, [0.05], preprocessor=selector, tol=1e-6)
    assert_matches_grid_search(search, noise, labels)
    assert not hasattr(selector, "scores_")
    leaked = SVCSearch(CS, [0.05]).fit(selector.fit_transform(noise, labels), labels)
    assert search.best_score_ < 0.7 < 0.85 < leaked.best_score_


@pytest.mark.slow
def test_on_every_device(device):
    params = {"kernel": ["linear", "rbf"]}
    options = {"preprocessor": SelectKBest(k=2), "params": params, "cv": 2, "device": device}
    assert_matches_grid_search(SVCSearch([1], [0.5], tol=1e-6, **options), X[:40], y[:40])


class ShiftingScaler(StandardScaler):
    """Like TargetEncoder, it gives the training rows other values than `transform` would."""

    def fit_transform(self, X, y=None):
        return self.fit(X).transform(X) + 0.3 * y[:, None]


@pytest.mark.parametrize(
    "options",
    [
        {"preprocessor": ShiftingScaler()},
        {"preprocessor": Normalizer(), "gammas": ["scale", "auto"]},
        mark_slow(
            {"preprocessor": StandardScaler(), "cv": TimeSeriesSplit(2), "scoring": "f1_macro"}
        ),
        {"preprocessor": StandardScaler(), "cv": [(np.r_[0:80, 0:30], np.r_[60:120])]},
        mark_slow({"preprocessor": make_pipeline(StandardScaler(), PCA(2)), "gammas": None}),
        {"params": {"preprocessor": [None, "passthrough", PCA(1)]}},
        {"params": {"class_weight": [None, "balanced", {0: 9}], "gamma": ["scale", 1]}},
        {"params": {"kernel": ["poly", lambda a, b: a @ b.T], "degree": np.arange(1, 3)}},
        mark_slow({"params": [{"kernel": ["linear"], "C": [0.01]}, {"tol": [1e-6, 1e-7]}]}),
    ],
)
def test_preprocessors_and_grids(options):
    options = {"Cs": CS, "gammas": [0.1], "cv": 2, "tol": 1e-6} | options
    assert_matches_grid_search(SVCSearch(**options), X, y)


def test_weights_reach_the_estimator():
    def compute_accuracy(model, X, y):
        return np.mean(model.predict(X) == y)

    search = SVCSearch(CS, [0.5], preprocessor=StandardScaler(), scoring=compute_accuracy, tol=1e-6)
    with pytest.warns(UserWarning, match="takes no sample_weight"):
        assert_matches_grid_search(search, X, y, weight=1 + 9.0 * (y == 0))


def test_regression_and_its_saved_pipeline(tmp_path):
    X, y = make_task("SVR", 100)
    options = {"params": {"kernel": ["linear", "rbf"]}, "cv": 2, "tol": 1e-7}
    search = SVRSearch(CS, [0.5], [0.05, 0.5], preprocessor=SelectKBest(f_regression, k=3))
    assert_matches_grid_search(search.set_params(**options), X, y, 1e-4)
    save(search.set_params(preprocessor=StandardScaler()).fit(X, y), tmp_path / "best.gsmo")
    np.testing.assert_allclose(load(tmp_path / "best.gsmo").predict(X), search.predict(X), 0, 1e-6)


def test_a_scorer_gets_the_full_pipeline_of_a_table():
    table = pd.DataFrame({"size": X[:, 0], "colour": np.where(X[:, 1] > 0, "red", "blue")})
    encoder = make_column_transformer(
        (OneHotEncoder(sparse_output=False), ["colour"]), remainder=StandardScaler()
    ).set_output(transform="pandas")

    def scorer(model, rows, labels):
        assert len(model["preprocessor"].get_feature_names_out()) == 3
        np.testing.assert_array_equal(model.predict(rows), model.predict(rows.copy()))
        return model.score(rows, labels)

    search = SVCSearch([1], [0.5], preprocessor=encoder, scoring=scorer, cv=2, tol=1e-6)
    assert_matches_grid_search(search, table, y)
    assert search.feature_names_in_.tolist() == ["size", "colour"]


def test_a_kernel_is_crossed_only_with_the_parameters_that_it_uses():
    params = {"kernel": ["linear", "poly", "rbf"], "degree": [1, 2]}
    results = SVCSearch([1], GAMMAS, params=params, cv=2).fit(X, y).cv_results_
    assert " ".join(results["param_kernel"]) == "linear poly rbf poly rbf poly poly"
    assert results["param_gamma"].tolist() == [None, 0.05, 0.05, 0.5, 0.5, 0.05, 0.5]
    assert results["param_degree"].tolist() == [None, 1, None, 1, None, 2, 2]


@pytest.mark.parametrize(
    ("preprocessor", "expected"),
    [(None, [24] * 2), (Normalizer(), [24] * 2), (StandardScaler(), [12] * 4)],
)
def test_costs_and_class_weights_share_a_kernel_group_as_do_equal_folds(
    group_sizes, preprocessor, expected
):
    params = {"kernel": ["linear", "rbf"], "class_weight": [None, "balanced"]}
    SVCSearch(CS, [0.5], preprocessor=preprocessor, params=params, cv=2).fit(X, y)
    assert group_sizes == expected  # 3 class pairs, 2 costs, 2 class weights, and 1 or 2 folds


def test_a_preprocessor_runs_once_for_each_fold():
    sizes = []
    counter = FunctionTransformer(lambda rows: sizes.append(len(rows)) or rows)
    params = [{"kernel": ["linear"]}, {}]
    SVCSearch(CS, GAMMAS, preprocessor=counter, params=params, cv=KFold(3)).fit(X, y)
    assert sizes == [80, 40] * 3 + [120]


@pytest.mark.slow
def test_default_gammas_follow_each_preprocessor():
    pipeline = make_pipeline(PCA(), StandardScaler())
    params = {"preprocessor__pca__n_components": [1, 4]}
    results = SVCSearch([1], preprocessor=pipeline, params=params).fit(100 * X, y).cv_results_
    np.testing.assert_allclose(results["param_gamma"][[2, 7]], [1, 1 / 4])


def test_the_edge_is_that_of_the_best_kernel():
    X, y = make_task("SVR", 100)
    params = [{"kernel": ["linear"], "C": [1e-9, 1e-8]}, {"C": [0.001, 0.01, 0.1]}]
    with pytest.warns(UserWarning, match=r"edge of the grid: C=0\.1 is the largest value tried\."):
        SVRSearch(gammas=[0.1], params=params, cv=2).fit(X, y)


def test_max_iter_applies_only_to_its_candidates():
    search = SVCSearch([30], [0.05], params={"max_iter": [-1, 1]}, cv=2, refit=False)
    with pytest.warns(ConvergenceWarning, match="max_iter in 6 of 12"):
        search.fit(X, y)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"params": "kernel"}, "dict of lists"),
        ({"params": {"kernel": "linear"}}, "must list"),
        ({"params": {"degree": []}}, "must list"),
        ({"params": {"kernel": ["cubic"]}}, "'kernel' parameter"),
        ({"params": {"svm__C": [1]}}, "may name only C, "),
        ({"params": {"device": ["cpu"]}}, "applies to all candidates"),
        ({"params": {"kernel": ["rbf", "precomputed"]}}, "Move kernel='precomputed'"),
        ({"params": {"kernel": ["rbf"]}, "kernel": "precomputed"}, "other kernels"),
        ({"params": {"preprocessor__k": [1]}}, "there is no preprocessor"),
        ({"params": {"preprocessor__k": [1]}, "preprocessor": PCA()}, "Invalid parameter 'k'"),
        ({"preprocessor": PCA(), "kernel": "precomputed"}, "takes no preprocessor"),
        ({"preprocessor": sklearn.svm.SVC()}, "must be a transformer"),
    ],
)
def test_bad_parameters(options, cause):
    with pytest.raises(ValueError, match=cause):
        SVCSearch(**options).fit(X, y)
