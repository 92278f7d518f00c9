"""`to_sklearn` and `from_sklearn`, against scikit-learn's own predictions and attributes."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import gpusmo
from gpusmo import SVC, SVR, SVCSearch, from_sklearn, load, save, to_sklearn
from gpusmo.io.scaling import make_scaler
from tests.support.exchange import (
    FOUR_CLASS_LABELS,
    TARGETS,
    X_TEST,
    X,
    assert_same_results,
    fit_estimator,
    parametrize_containers,
    parametrize_models,
)

SHARED_ATTRIBUTES = [
    "support_", "support_vectors_", "n_support_", "dual_coef_", "intercept_", "classes_", "coef_",
    "class_weight_", "offset_", "n_iter_", "fit_status_", "shape_fit_", "n_features_in_",
]  # fmt: skip


def assert_same_attributes(gpusmo_model, sklearn_model):
    for name in SHARED_ATTRIBUTES:
        assert hasattr(gpusmo_model, name) == hasattr(sklearn_model, name), name
        pair = [getattr(model, name, 0) for model in (gpusmo_model, sklearn_model)]
        assert sparse.issparse(pair[0]) == sparse.issparse(pair[1]), name
        pair = [value.toarray() if sparse.issparse(value) else value for value in pair]
        assert np.shape(pair[0]) == np.shape(pair[1]), name
        np.testing.assert_allclose(*pair, atol=1e-12, err_msg=name)


@parametrize_models
def test_an_exported_model_gives_gpusmos_predictions(name, target, kernel, container):
    gpusmo_model = fit_estimator(gpusmo, name, target, kernel, container)
    sklearn_model = to_sklearn(gpusmo_model)
    assert type(sklearn_model) is getattr(svm, name)
    assert b"gpusmo" not in pickle.dumps(sklearn_model)
    assert_same_attributes(gpusmo_model, sklearn_model)
    assert_same_results(sklearn_model, gpusmo_model, container(X_TEST))
    assert_same_results(from_sklearn(sklearn_model), gpusmo_model, container(X_TEST))


@parametrize_models
def test_an_imported_model_gives_scikit_learns_predictions(name, target, kernel, container):
    sklearn_model = fit_estimator(svm, name, target, kernel, container, gamma="scale")
    gpusmo_model = from_sklearn(sklearn_model)
    assert type(gpusmo_model) is getattr(gpusmo, name)
    assert_same_attributes(gpusmo_model, sklearn_model)
    save(gpusmo_model, "model")
    for model in gpusmo_model, load("model"), to_sklearn(gpusmo_model):
        assert_same_results(model, sklearn_model, container(X_TEST))
    # This fails if a new scikit-learn release adds a fitted attribute.
    assert vars(to_sklearn(gpusmo_model)).keys() >= vars(sklearn_model).keys()


@pytest.mark.filterwarnings("ignore:The `probability` parameter:FutureWarning")
@pytest.mark.parametrize("target", ["two", "four"])
@pytest.mark.parametrize(("library", "convert"), [(gpusmo, to_sklearn), (svm, from_sklearn)])
@parametrize_containers
def test_probabilities(library, convert, target, container):
    model = fit_estimator(
        library, "SVC", target, container=container, probability=True, random_state=0
    )
    actual = convert(model).predict_proba(container(X_TEST))
    # scikit-learn couples the pairs by an iteration that stops early.
    np.testing.assert_allclose(actual, model.predict_proba(container(X_TEST)), atol=5e-3)


def test_a_class_with_no_weight():
    gpusmo_model = fit_estimator(
        gpusmo, "SVC", "four", class_weight={0: 0}, probability=True, random_state=0
    )
    sklearn_model = to_sklearn(gpusmo_model)
    assert_same_results(sklearn_model, gpusmo_model)
    np.testing.assert_allclose(
        sklearn_model.predict_proba(X_TEST), gpusmo_model.predict_proba(X_TEST), atol=5e-3
    )
    with pytest.raises(ValueError, match="4 classes and functions for only 3"):
        from_sklearn(svm.SVC().fit(X, FOUR_CLASS_LABELS, sample_weight=FOUR_CLASS_LABELS != 0))


@pytest.mark.parametrize(("library", "convert"), [(gpusmo, to_sklearn), (svm, from_sklearn)])
class TestBothDirections:
    @pytest.mark.parametrize("kernel", ["precomputed", rbf_kernel])
    def test_precomputed_and_callable_kernels(self, library, convert, kernel):
        train, test = (X, X_TEST) if callable(kernel) else (rbf_kernel(X), rbf_kernel(X_TEST, X))
        model = library.SVC(kernel=kernel).fit(train, FOUR_CLASS_LABELS)
        assert_same_results(convert(model), model, test)

    @parametrize_containers
    def test_no_support_vectors(self, library, convert, container):
        model = library.SVR().fit(container(X), np.full(len(X), 2.5))
        np.testing.assert_array_equal(convert(model).predict(container(X_TEST)), 2.5)

    @pytest.mark.parametrize("options", [{"break_ties": True}, {"decision_function_shape": "ovo"}])
    def test_parameters_names_and_text_labels(self, library, convert, options):
        train, test = (pd.DataFrame(rows, columns=list("abcdef")) for rows in (X, X_TEST))
        labels = np.char.add("c", FOUR_CLASS_LABELS.astype(str))
        model = library.SVC(C=3, class_weight={"c7": 2}, **options).fit(train, labels)
        converted = convert(model)
        assert_same_results(converted, model, test)
        assert converted.feature_names_in_.tolist() == list("abcdef")
        refitted = clone(converted).fit(train, labels)
        assert np.mean(refitted.predict(test) == model.predict(test)) > 0.98

    def test_a_pipeline_in_a_search(self, library, convert):
        pipeline = make_pipeline(PCA(3), "passthrough", make_pipeline(library.SVC()))
        search = GridSearchCV(pipeline, {"pca__n_components": [2, 4]}, cv=2).fit(
            X, FOUR_CLASS_LABELS
        )
        converted, expected = convert(search), search.predict(X_TEST)
        assert list(converted.named_steps) == list(pipeline.named_steps)
        assert_same_results(converted, search)
        converted.fit(X_TEST[:120], FOUR_CLASS_LABELS)
        np.testing.assert_array_equal(search.predict(X_TEST), expected)

    def test_other_classes_are_rejected_by_name(self, library, convert):
        class Subclass(library.SVC):
            pass

        other_library = svm if library is gpusmo else gpusmo
        for model in Subclass(), svm.LinearSVC(), other_library.SVC():
            with pytest.raises(ValueError, match=f"cannot convert a .*{type(model).__name__}\\."):
                convert(make_pipeline(PCA(2), model).fit(X, FOUR_CLASS_LABELS))
        with pytest.raises(ValueError, match="not fitted"):
            convert(library.SVC())


@pytest.mark.parametrize("method", ["unit", "minmax", "standard"])
def test_a_feature_scaler_becomes_a_standard_scaler(method):
    container = sparse.csr_matrix if method == "unit" else np.array
    train, test = (
        np.column_stack([9 * X, np.ones(120)]),
        np.column_stack([9 * X_TEST, X_TEST[:, 0]]),
    )
    gpusmo_model = make_pipeline(make_scaler(method), SVR()).fit(
        container(train), TARGETS["continuous"]
    )
    sklearn_model = to_sklearn(gpusmo_model)
    assert b"gpusmo" not in pickle.dumps(sklearn_model)
    assert_same_results(sklearn_model, gpusmo_model, container(test))


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, bool])
@parametrize_containers
def test_vectors_of_every_type(dtype, container):
    gpusmo_model = SVC().fit(container(np.abs(X).astype(dtype)), FOUR_CLASS_LABELS)
    assert_same_results(to_sklearn(gpusmo_model), gpusmo_model, container(X_TEST))


def test_a_search_is_converted_as_its_best_estimator():
    search = SVCSearch(Cs=[1, 10], gammas=[0.1], cv=2).fit(X, FOUR_CLASS_LABELS)
    assert_same_results(to_sklearn(search), search)


def test_an_imported_model_predicts_many_rows_in_float64():
    rows = np.random.default_rng(0).normal(size=(4000, 30))
    sklearn_model = svm.SVR().fit(rows[:600], rows[:600, 0])
    assert_same_results(from_sklearn(sklearn_model), sklearn_model, rows, atol=1e-11)
