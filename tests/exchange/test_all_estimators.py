"""ONNX for each estimator and kernel, and scikit-learn's wrappers for many targets."""

import json

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import gpusmo
from gpusmo import SVR, MultiOutputSVR, OneVsRestSVC, load, to_onnx, to_sklearn
from gpusmo.kernels.formula import KERNELS
from tests.support import exchange
from tests.support.command import run_successfully
from tests.support.exchange import (
    FOUR_CLASS_LABELS,
    assert_onnx_agrees,
    assert_same_results,
    create_onnx_session,
    parametrize_containers,
    pickle_without_gpusmo,
    run_onnx,
)

onnx = pytest.importorskip("onnx")

# Nonnegative rows, among which are rows of zeros.
X, X_TEST = np.abs(exchange.X), np.abs(exchange.X_TEST)
X[:4] = X_TEST[:4] = 0
TARGETS = exchange.TARGETS | {
    "names": np.array(["b", "a", "c"])[np.arange(120) % 3],
    "labels": (X[:, :3] > 0.6).astype(int),
    "columns": np.sin(X[:, :3]),
    "column": X[:, :1],
}
STACK_TYPES = [
    *(("OneVsRestSVC", target) for target in ["two", "names", "labels"]),
    *(("MultiOutputSVR", target) for target in ["columns", "column"]),
]
BUILTIN_KERNELS = [
    name for name, kernel in KERNELS.items() if kernel.__module__.startswith("gpusmo.")
]
NONNEGATIVE_KERNELS = ["chi2", "minmax"]


def list_model_cases():
    """Return all combinations. Those that are not slow cover each estimator and each kernel."""
    return [
        pytest.param(*case, kernel, marks=() if i % len(BUILTIN_KERNELS) == j else pytest.mark.slow)
        for i, case in enumerate([*STACK_TYPES, *exchange.SVM_TYPES])
        for j, kernel in enumerate(BUILTIN_KERNELS)
    ]


def fit_model(name, target, kernel, container=np.array):
    """Return a fitted estimator, and its test rows."""
    model = getattr(gpusmo, name)(kernel=kernel, degree=2, coef0=0.3, gamma=0.2)
    if name == "OneVsRestSVC":
        model.set_params(probability=True, random_state=0)
    if name == "NuSVC":
        model.set_params(nu=0.95)  # large enough for a linear kernel to have a margin
    if kernel == "precomputed":
        return model.fit(rbf_kernel(X), TARGETS[target]), rbf_kernel(X_TEST, X)
    return model.fit(container(X), TARGETS[target]), X_TEST


@pytest.mark.parametrize(("name", "target", "kernel"), list_model_cases())
def test_onnx_runtime_agrees_for_each_estimator_and_kernel(name, target, kernel):
    model, rows = fit_model(name, target, kernel)
    exported = to_onnx(model, np.float64)
    onnx.checker.check_model(exported, full_check=True)
    assert_onnx_agrees(exported, model, rows, atol=1e-8)
    assert all(len(values) == 0 for values in run_onnx(exported, rows[:0]).values())


@pytest.mark.parametrize("kernel", ["laplacian", "tanimoto", *NONNEGATIVE_KERNELS])
def test_sparse_vectors_and_float32_inputs(kernel):
    model, rows = fit_model("OneVsRestSVC", "names", kernel, sparse.csr_matrix)
    assert_onnx_agrees(to_onnx(model, np.float32), model, rows, atol=1e-5)


@pytest.mark.parametrize("kernel", NONNEGATIVE_KERNELS)
def test_negative_values_stop_the_run(kernel):
    model, rows = fit_model("SVR", "continuous", kernel)
    with pytest.raises(Exception, match=f"Negative values in data passed to the {kernel} kernel"):
        run_onnx(to_onnx(model), rows - 1e-3)


@pytest.mark.parametrize("kernel", NONNEGATIVE_KERNELS)
def test_a_column_minimum_does_not_round_to_a_negative_value(kernel):
    rows = X + 0.7  # float32 rounds 0.7 down
    model = make_pipeline(MinMaxScaler(), SVR(kernel=kernel)).fit(rows, TARGETS["continuous"])
    assert_onnx_agrees(to_onnx(model), model, rows)


def test_float32_is_checked_between_distant_chi2_support_vectors():
    rows = 1e9 + 1e6 * np.arange(20.0)[:, None]
    model = SVR(kernel="chi2", gamma=1).fit(rows, np.arange(20) % 2)
    between = rows + 32_030
    assert np.abs(model.predict(np.float32(between)) - model.predict(between)).max() > 1e-4
    assert_onnx_agrees(to_onnx(model), model, between, atol=1e-5)


@pytest.mark.parametrize("kernel", ["laplacian", *NONNEGATIVE_KERNELS])
def test_no_tensor_has_a_value_for_each_row_vector_and_feature(kernel):
    from onnx.reference import ReferenceEvaluator

    model, rows = fit_model("SVR", "continuous", kernel)
    evaluator = ReferenceEvaluator(to_onnx(model, np.float64))
    tensors = evaluator.run(None, {"X": rows}, intermediate=True)
    assert max(map(np.size, tensors.values())) == len(rows) * len(model.support_)


@pytest.mark.parametrize(("name", "target"), STACK_TYPES)
@pytest.mark.parametrize("kernel", ["rbf", "precomputed"])
def test_scikit_learn_wrappers_agree(name, target, kernel):
    model, rows = fit_model(name, target, kernel)
    converted = pickle_without_gpusmo(to_sklearn(model))
    assert type(converted) in (OneVsRestClassifier, MultiOutputRegressor)
    assert_same_results(converted, model, rows)
    if name == "OneVsRestSVC":
        actual = converted.predict_proba(rows)
        np.testing.assert_allclose(actual, model.predict_proba(rows), atol=0.01, strict=True)


@parametrize_containers
@pytest.mark.filterwarnings("ignore:.*constant")
def test_targets_without_support_vectors(container):
    labels = np.column_stack([np.zeros(120, int), np.ones(120, int), FOUR_CLASS_LABELS > 1])
    for model in (
        OneVsRestSVC(probability=True, random_state=0).fit(container(X), labels),
        OneVsRestSVC().fit(container(X), labels[:, :2]),
        MultiOutputSVR().fit(container(X), labels),
    ):
        assert_onnx_agrees(to_onnx(model, np.float64), model, X_TEST)
        assert_same_results(to_sklearn(model), model, X_TEST)


def test_the_command_exports_a_multi_label_model_with_its_labels():
    indicators = np.zeros((120, 12), int)
    indicators[:, [3, 7, 11]] = TARGETS["labels"]
    dump_svmlight_file(X, indicators, "train", multilabel=True)
    run_successfully("train train --format libsvm -o model")
    assert "'3', '7', '11'" in run_successfully("export model -o model.onnx").out
    metadata = create_onnx_session("model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["3", "7", "11"]
    assert_onnx_agrees("model.onnx", load("model"), X_TEST, atol=1e-5)


def test_sparse_indicators_stay_sparse_in_scikit_learn():
    model = OneVsRestSVC().fit(X, sparse.csr_matrix(TARGETS["labels"]))
    expected = model.predict(X_TEST).toarray()
    np.testing.assert_array_equal(to_sklearn(model).predict(X_TEST).toarray(), expected)
    np.testing.assert_array_equal(run_onnx(to_onnx(model), X_TEST)["label"], expected)
