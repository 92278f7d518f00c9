"""`patch_sklearn` and `unpatch_sklearn`."""

import pickle

import numpy as np
import pytest
from sklearn import svm
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpusmo
from tests.support.exchange import (
    TARGETS,
    X_TEST,
    X,
    assert_same_results,
    fit_estimator,
    parametrize_svm_types,
    run_onnx,
)

CLASS_NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]
ORIGINAL_CLASSES = {name: getattr(svm, name) for name in svm.__all__}


@pytest.fixture(autouse=True)
def use_patch():
    gpusmo.patch_sklearn()
    yield
    gpusmo.unpatch_sklearn()


def fit_unpatched(*arguments, **parameters):
    gpusmo.unpatch_sklearn()
    model = fit_estimator(svm, *arguments, **parameters)
    gpusmo.patch_sklearn()
    return model


def test_only_the_kernel_estimators_are_replaced_and_then_restored():
    gpusmo.patch_sklearn()
    for name, original_class in ORIGINAL_CLASSES.items():
        if name in CLASS_NAMES:
            assert issubclass(getattr(svm, name), getattr(gpusmo, name))
        else:
            assert getattr(svm, name) is original_class
    for _ in range(2):
        gpusmo.unpatch_sklearn()
        assert {name: getattr(svm, name) for name in svm.__all__} == ORIGINAL_CLASSES


@parametrize_svm_types
def test_scikit_learns_parameters_give_its_results(name, target):
    expected = fit_unpatched(name, target, tol=1e-6)
    model = clone(getattr(svm, name)(**expected.get_params())).fit(X, TARGETS[target])
    assert model.get_params().items() >= expected.get_params().items()
    assert model.device_ == "cpu"
    assert model._gamma == expected._gamma
    assert_same_results(model, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.gpu
def test_a_patched_estimator_trains_on_the_gpu(gpu):
    model = fit_estimator(svm, "SVC", "two", cache_size=200, tol=1e-5, device="cuda")
    assert model.device_.startswith("cuda")
    assert_same_results(model, fit_unpatched("SVC", "two", tol=1e-5), atol=1e-3)


def test_cache_size_is_kept_and_ignored_even_after_pickling_and_unpatching():
    model = svm.SVC(cache_size=200)
    gpusmo.unpatch_sklearn()
    copy = clone(pickle.loads(pickle.dumps(model)))
    assert repr(copy) == "SVC(cache_size=200)"
    assert copy.create_training_task(X, TARGETS["two"], None).resources.cache_size is None


def test_gpusmos_own_estimators_keep_their_cache_size():
    task = gpusmo.SVC(cache_size=200).create_training_task(X, TARGETS["two"], None)
    assert task.resources.cache_size == 200


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_a_fit_advances_the_global_generator_as_scikit_learns_does(name):
    parameters = {"probability": True} if name == "SVC" else {}
    np.random.seed(0)
    fit_unpatched(name, "two")
    expected = np.random.random()
    np.random.seed(0)
    fit_estimator(svm, name, "two", **parameters)
    assert np.random.random() == expected


def test_isinstance_accepts_the_estimators_of_both_libraries():
    class Subclass(svm.SVC):
        pass

    original = ORIGINAL_CLASSES["SVC"]()
    for estimator in original, gpusmo.SVC(), svm.SVC(), Subclass():
        assert isinstance(estimator, svm.SVC)
        assert not isinstance(estimator, svm.NuSVC)
        assert isinstance(estimator, Subclass) == (type(estimator) is Subclass)
    assert not isinstance(original, gpusmo.SVC)


def test_a_subclass_with_its_own_parameters_can_be_searched():
    class ScaledSVC(svm.SVC):
        def __init__(self, factor=1.0, C=1.0):
            super().__init__(C=C, gamma=0.1, cache_size=200)
            self.factor = factor

        def fit(self, X, y):
            return super().fit(self.factor * X, y)

        def predict(self, X):
            return super().predict(self.factor * X)

    search = GridSearchCV(ScaledSVC(), {"factor": [1e-3, 1]}, cv=2).fit(X, X[:, 0] > 0.5)
    assert search.best_params_ == {"factor": 1}
    with pytest.raises(ValueError, match="ScaledSVC"):
        gpusmo.save(search, "model.gsmo")


def test_scikit_learns_pickles_keep_its_class():
    expected = fit_unpatched("SVC", "four")
    model = pickle.loads(pickle.dumps(expected))
    assert type(model) is ORIGINAL_CLASSES["SVC"]
    assert_same_results(model, expected, atol=0)


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_a_subclass_reads_the_state_that_it_had_without_the_patch(name):
    expected = fit_unpatched(name, "four", tol=1e-6)
    subclass = type("Subclass", (getattr(svm, name),), {})
    model = subclass.__new__(subclass)
    model.__setstate__(vars(expected) | {"comment": "added by the subclass"})
    assert model.comment == "added by the subclass"
    assert_same_results(model, expected)
    assert_same_results(model.fit(X, TARGETS["four"]), expected, atol=1e-4)

    unfitted = subclass.__new__(subclass)
    unfitted.__setstate__(vars(clone(expected)))
    assert unfitted.get_params() == model.get_params()


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_model_files_and_converters_take_patched_estimators(name):
    model = fit_estimator(svm, name, "four", cache_size=200, tol=1e-6)
    gpusmo.save(model, "model.gsmo")
    converted = gpusmo.to_sklearn(model)
    assert type(converted) is ORIGINAL_CLASSES[name]
    assert_same_results(converted, model, atol=1e-6)
    for copy in gpusmo.load("model.gsmo"), *map(gpusmo.from_sklearn, (converted, model)):
        assert type(copy) is getattr(gpusmo, name)
        assert copy.cache_size is None
        assert_same_results(copy, model, atol=1e-6)


def test_a_patched_pipeline_exports_to_onnx():
    pytest.importorskip("onnx")
    model = make_pipeline(StandardScaler(), svm.SVC()).fit(X, TARGETS["four"])
    labels = run_onnx(gpusmo.to_onnx(model), X_TEST)["label"]
    np.testing.assert_array_equal(labels, model.predict(X_TEST))
