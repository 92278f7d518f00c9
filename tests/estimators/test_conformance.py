"""The estimators in scikit-learn's own checks and meta-estimators."""

import inspect
import pickle
import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
import sklearn.svm
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpusmo
from gpusmo import SVC, NuSVC
from tests.support.oracle import to_dense
from tests.support.samples import ESTIMATOR_NAMES, compute_raw_values, make_blobs, make_task

# scikit-learn's five fail these too: a fit stops at `tol`, and gamma="scale" ignores weights.
_EXPECTED_FAILURES = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")],
    "a weight is not exactly a repeated row",
)
_CLASS_WEIGHT_FAILURES = {
    NuSVC: "weights of 10**7 to 1 make nu infeasible",  # scikit-learn's ignores them, and fails too
    gpusmo.OneVsRestSVC: "the keys are 0 and 1, as in scikit-learn's wrapper",
}


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [
        *(getattr(gpusmo, name)() for name in ESTIMATOR_NAMES),
        SVC(probability=True),
        gpusmo.OneVsRestSVC(),
        gpusmo.MultiOutputSVR(),
    ],
    expected_failed_checks=lambda model: (
        _EXPECTED_FAILURES | {"check_class_weight_classifiers": reason}
        if (reason := _CLASS_WEIGHT_FAILURES.get(type(model)))
        else _EXPECTED_FAILURES
    ),
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_parameters_have_scikit_learns_defaults(name):
    actual = getattr(gpusmo, name)().get_params()
    expected = getattr(sklearn.svm, name)().get_params()
    assert {key for key in expected if actual[key] != expected[key]} <= {
        "cache_size",
        "probability",
    }


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_documented_attributes_have_scikit_learns_layouts_and_signs(name, class_count, container):
    X, y = make_task(name, 80, class_count)
    X = container(X + 5 * (name == "OneClassSVM"))
    # With nu=0.5 a class's coefficients sum to a whole number of bounds. Rounding then decides
    # whether one more row has a coefficient of 1e-18, and so counts as a support vector.
    params = {"nu": 0.47} if name == "NuSVC" else {}
    model, reference = (
        getattr(module, name)(kernel="linear", tol=1e-8, **params).fit(X, y)
        for module in (gpusmo, sklearn.svm)
    )
    attributes = re.findall(r"^(\w+_) :", inspect.getdoc(reference), re.MULTILINE)
    assert len(attributes) > 9
    for attribute in set(attributes) - {"feature_names_in_"}:
        actual, expected = getattr(model, attribute), getattr(reference, attribute)
        assert (type(actual), np.shape(actual)) == (type(expected), np.shape(expected)), attribute
        if attribute != "n_iter_":
            np.testing.assert_allclose(
                to_dense(actual), to_dense(expected), 2e-3, 2e-3, err_msg=attribute
            )
    for method in ["decision_function", "score_samples"]:
        if hasattr(reference, method):
            np.testing.assert_allclose(
                getattr(model, method)(X), getattr(reference, method)(X), atol=2e-3
            )


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
@pytest.mark.parametrize("row_count", [60, 900])
def test_precomputed_and_callable_kernels(name, row_count):
    X, y = make_task(name, row_count, 3)
    estimator_class = getattr(gpusmo, name)
    kernel = partial(rbf_kernel, gamma=0.3)
    expected = compute_raw_values(estimator_class(gamma=0.3, tol=1e-7).fit(X, y), X[:20])
    precomputed_model = estimator_class(kernel="precomputed", tol=1e-7).fit(kernel(X, X), y)
    np.testing.assert_allclose(
        compute_raw_values(precomputed_model, kernel(X[:20], X)), expected, atol=1e-4
    )
    callable_model = estimator_class(kernel=kernel, tol=1e-7).fit(X, y)
    np.testing.assert_allclose(compute_raw_values(callable_model, X[:20]), expected, atol=1e-4)


def test_a_precomputed_kernel_on_every_device(device, force_tiled_path):
    X, y = make_blobs(60, 3)
    model = SVC(kernel="precomputed", device=device).fit(X @ X.T, y)
    expected = compute_raw_values(SVC(kernel="linear", device=device).fit(X, y), X)
    np.testing.assert_allclose(compute_raw_values(model, X @ X.T), expected, atol=0.02)


def test_a_callable_kernel_on_strings():
    def count_shared_letters(left, right):
        return [[len(set(a) & set(b)) for b in right] for a in left]

    model = SVC(kernel=count_shared_letters).fit(["abc", "abd", "xyz", "xyw"], [0, 0, 1, 1])
    assert model.predict(["ab", "zy"]).tolist() == [0, 1]


def test_break_ties():
    X, y = make_blobs(90, 3, features=2, spread=2)
    grid = np.random.default_rng(0).uniform(-9, 9, (4000, 2))
    actual, expected = (
        [
            estimator_class(kernel="linear", tol=1e-7, break_ties=flag).fit(X, y).predict(grid)
            for flag in (False, True)
        ]
        for estimator_class in (SVC, sklearn.svm.SVC)
    )
    assert (actual[0] != actual[1]).any()
    np.testing.assert_array_equal(actual, expected)


def test_feature_names():
    X, y = make_blobs(40)
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = SVC().fit(frame, y)
    assert model.feature_names_in_.tolist() == list("abcd")
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[list("dcba")])


@pytest.mark.parametrize("n_jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_meta_estimators_and_pickle(n_jobs):
    X, y = make_blobs(150, 3)
    grid = {"svc__C": [0.01, 1], "svc__gamma": [0.1, 1]}
    model, reference = (
        GridSearchCV(make_pipeline(StandardScaler(), estimator_class()), grid, n_jobs=jobs).fit(
            X, y
        )
        for estimator_class, jobs in [(SVC, n_jobs), (sklearn.svm.SVC, 1)]
    )
    scores = [search.cv_results_["mean_test_score"] for search in (model, reference)]
    np.testing.assert_allclose(*scores, atol=0.015)
    for estimator in [
        model,
        CalibratedClassifierCV(SVC()),
        BaggingClassifier(SVC(), random_state=0),
    ]:
        predictions = estimator.fit(X, y).predict(X)
        assert (predictions == y).mean() > 0.85
        unpickled = pickle.loads(pickle.dumps(estimator))
        np.testing.assert_array_equal(unpickled.predict(X), predictions)
    assert cross_val_score(SVC(kernel="precomputed"), X @ X.T, y).mean() > 0.85


def test_a_model_fitted_on_one_device_pickles_for_the_cpu(device):
    X, y = make_blobs(60, 3)
    model = SVC(device=device).fit(X, y)
    expected = model.decision_function(X)
    pickled = pickle.dumps(model)
    assert b"cupy" not in pickled
    unpickled = pickle.loads(pickled).set_params(device="cpu")
    np.testing.assert_allclose(unpickled.decision_function(X), expected)


@pytest.mark.parametrize(
    ("name", "class_count", "loss", "offsets"),
    [
        ("SVC", 2, 0.2900, [-0.08]),
        ("SVC", 5, 1.0231, [-0.04, 0.09, -0.11, 0.01, 0.07, 0.04, 0.04, -0.03, 0.01, -0.01]),
        ("NuSVC", 2, 0.2848, None),
        ("NuSVC", 5, 1.0262, None),
    ],
)
def test_probabilities_are_as_good_as_scikit_learns(name, class_count, loss, offsets):
    """The log-loss and `probB_` are from scikit-learn 1.9.1, as 1.11 removes `probability`."""
    X, y = make_blobs(3000, class_count, spread=2)
    model = getattr(gpusmo, name)(probability=True, random_state=0).fit(X[:800], y[:800])
    assert log_loss(y[800:], model.predict_proba(X[800:])) < 1.05 * loss
    assert (model.probA_ < 0).all()
    if offsets:
        np.testing.assert_allclose(model.probB_, offsets, atol=0.2)
    uncalibrated = getattr(gpusmo, name)().fit(X[:800], y[:800])
    np.testing.assert_allclose(
        compute_raw_values(model, X), compute_raw_values(uncalibrated, X), atol=1e-3
    )


@pytest.mark.parametrize("estimator_class", [SVC, NuSVC])
def test_probabilities_on_every_device(device, estimator_class):
    X, y = make_blobs(45, 3)
    model = estimator_class(probability=True, random_state=0, device=device).fit(X, y)
    actual = model.predict_proba(X)
    np.testing.assert_allclose(actual.sum(axis=1), 1)
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X)), actual)
    assert (actual.argmax(axis=1) == y).mean() > 0.85


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
@pytest.mark.parametrize("library", ["torch", "cupy", "torch on the GPU"])
def test_results_are_returned_in_the_inputs_library(request, name, library):
    cupy = None if library == "torch" else request.getfixturevalue("gpu")
    if library == "cupy":
        convert_array = cupy.asarray
    else:
        torch = pytest.importorskip("torch")
        if cupy and not torch.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")

        def convert_array(array):
            return torch.tensor(
                array, device="cuda" if cupy else "cpu", requires_grad=array.ndim == 2
            )

    X, y = make_task(name, 60)
    model = getattr(gpusmo, name)().fit(
        convert_array(X), convert_array(y), convert_array(np.ones(60))
    )
    actual = model.predict(convert_array(X))
    assert (type(actual), actual.device) == (type(convert_array(X)), convert_array(X).device)
    assert model.device_ == ("cuda:0" if cupy else "cpu")
    expected = getattr(gpusmo, name)().fit(X, y).predict(X)
    np.testing.assert_allclose(actual.tolist(), expected, atol=3e-3)
