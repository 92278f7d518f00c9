"""Data and models for round trips through scikit-learn, LIBSVM and ONNX Runtime."""

import io
import itertools
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import is_regressor
from sklearn.datasets import dump_svmlight_file

_rng = np.random.default_rng(0)
# The labels first appear in unsorted order, and the classes overlap so much that votes tie.
FOUR_CLASS_LABELS = np.array([7, -2, 3, 0])[np.arange(120) % 4]
X, X_TEST = (np.round(_rng.normal(size=(count, 6)), 3) for count in (120, 400))
X[:, :4] += 0.75 * np.eye(4)[np.arange(120) % 4]
X[X < -0.5], X_TEST[X_TEST < -0.5] = 0, 0
TARGETS = {
    "two": np.where(FOUR_CLASS_LABELS > 1, 5, 2),
    "four": FOUR_CLASS_LABELS,
    "continuous": np.sin(X[:, 0]) + X[:, 1],
}
SVM_TYPES = [
    *itertools.product(["SVC", "NuSVC"], ["two", "four"]),
    *itertools.product(["SVR", "NuSVR", "OneClassSVM"], ["continuous"]),
]
KERNELS = ["linear", "poly", "rbf", "sigmoid"]

parametrize_svm_types = pytest.mark.parametrize(("name", "target"), SVM_TYPES)
parametrize_kernels = pytest.mark.parametrize("kernel", KERNELS)
parametrize_containers = pytest.mark.parametrize(
    "container", [np.array, sparse.csr_matrix], ids=["dense", "sparse"]
)


def _list_model_cases():
    """Return all combinations. Those that are not slow cover each SVM type and each kernel."""
    cases = []
    for (i, svm_type), (j, kernel), (k, container) in itertools.product(
        enumerate(SVM_TYPES), enumerate(KERNELS), enumerate([np.array, sparse.csr_matrix])
    ):
        is_default = (i + 2 * k) % len(KERNELS) == j
        marks = () if is_default else pytest.mark.slow
        cases.append(pytest.param(*svm_type, kernel, container, marks=marks))
    return cases


parametrize_models = pytest.mark.parametrize(
    ("name", "target", "kernel", "container"), _list_model_cases()
)


def fit_estimator(library, name, target, kernel="rbf", container=np.array, **parameters):
    model = getattr(library, name)(kernel=kernel, degree=2, coef0=0.3, gamma=0.2)
    if name == "NuSVC":
        model.set_params(nu=0.8)  # large enough for a linear kernel to have a margin
    return model.set_params(**parameters).fit(container(X), TARGETS[target])


def assert_same_results(model, reference, rows=X_TEST, atol=1e-9):
    actual, expected = model.predict(rows), reference.predict(rows)
    if hasattr(model, "decision_function"):
        np.testing.assert_array_equal(actual, expected)
        actual, expected = model.decision_function(rows), reference.decision_function(rows)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, strict=True)


def write_rows(path, rows, labels=None, zero_based=False):
    labels = np.zeros(rows.shape[0]) if labels is None else labels
    dump_svmlight_file(rows, labels, str(path), zero_based=zero_based)


def run_libsvm(command):
    """Run svm-train or svm-predict."""
    if not shutil.which(command.split()[0]):
        pytest.skip("needs svm-train and svm-predict (Debian: libsvm-tools)")
    subprocess.run(command.split(), check=True, capture_output=True)


def run_svm_predict(model, data="test", options=""):
    run_libsvm(f"svm-predict {options} {data} {model} predictions")
    return np.loadtxt(Path("predictions"), comments="labels")


def create_onnx_session(model):
    """Return a session for `model`, which is a file's path or the result of `to_onnx`."""
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model if isinstance(model, str) else model.SerializeToString()
    return runtime.InferenceSession(source, options, ["CPUExecutionProvider"])


def build_onnx_inputs(session, rows):
    """Return the feed for a matrix, or for a data frame with a column for each input."""
    dtypes = {"tensor(float)": np.float32, "tensor(double)": np.float64}
    if isinstance(rows, np.ndarray):
        return {"X": rows.astype(dtypes[session.get_inputs()[0].type])}
    inputs = {}
    for declaration in session.get_inputs():
        assert declaration.shape == [None, 1]
        column = rows[[declaration.name]]
        if declaration.type in dtypes:
            inputs[declaration.name] = column.to_numpy(dtypes[declaration.type])
        else:
            inputs[declaration.name] = column.astype("str").fillna("").to_numpy(object)
    return inputs


def run_onnx(model, rows):
    session = create_onnx_session(model)
    results = session.run(None, build_onnx_inputs(session, rows))
    for output, result in zip(session.get_outputs(), results, strict=True):
        assert output.shape[1:] == list(result.shape[1:])
    return dict(zip((output.name for output in session.get_outputs()), results, strict=True))


def assert_onnx_agrees(exported, model, rows=X_TEST, atol=1e-9):
    actual = run_onnx(exported, rows)
    if is_regressor(model):
        expected = {"variable": model.predict(rows)}
    else:
        assert actual.pop("label").tolist() == model.predict(rows).tolist()
        expected = {"scores": model.decision_function(rows)}
        if hasattr(model, "predict_proba"):
            expected["probabilities"] = model.predict_proba(rows)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=atol, strict=True)


def pickle_without_gpusmo(model):
    """Return a copy of `model`, from a pickle that names no module of gpusmo."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("gpusmo")
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(pickle.dumps(model))).load()
