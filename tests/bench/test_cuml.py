"""How cuML is set up, on a stand-in that takes cuML's arguments and solves with scikit-learn."""

import sys

import numpy as np
import pytest

from bench.datasets.real import Dataset, load_images
from bench.runner import solvers
from bench.runner.adapters import create_adapter
from bench.runner.solvers import CUML
from bench.workloads import WORKLOADS

SVM = """
import sklearn.svm

class SVC(sklearn.svm.SVC):
    def __init__(self, *, C=1, gamma="scale", cache_size=1024, output_type=None, random_state=None):
        super().__init__(C=C, gamma=gamma, cache_size=cache_size, random_state=random_state)
        self.output_type = output_type
"""


@pytest.fixture(autouse=True)
def _stand_in(tmp_path, monkeypatch):
    if "cuml" in sys.modules:
        pytest.skip("the real cuML is loaded")
    (tmp_path / "cuml").mkdir()
    (tmp_path / "cuml" / "__init__.py").touch()
    (tmp_path / "cuml" / "svm.py").write_text(SVM)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    solvers._cuml_has_gpu.cache_clear()
    yield
    solvers._cuml_has_gpu.cache_clear()
    for name in ("cuml", "cuml.svm"):
        sys.modules.pop(name, None)


@pytest.fixture
def digits():
    data = load_images("mnist-5k", 250)
    return Dataset.split(data.X, data.y, 200)


def test_it_is_left_out_without_a_gpu(tmp_path, capsys):
    (tmp_path / "cupy.py").write_text("raise RuntimeError('no driver')")
    assert not CUML.is_installed
    assert capsys.readouterr().err.endswith("no usable GPU: RuntimeError: no driver\n")


def test_it_is_used_with_a_gpu(tmp_path):
    (tmp_path / "cupy.py").write_text("class cuda:\n class runtime:\n  getDeviceCount = lambda: 1")
    assert CUML.is_installed


def test_gamma_is_scaled_by_the_variance_of_all_classes(digits, tmp_path):
    model = create_adapter(WORKLOADS["fashion-60k"], CUML, digits, tmp_path, "auto").model
    assert model.gamma == pytest.approx(1 / (784 * digits.X.var()))


def test_probabilities_come_from_calibration(digits, tmp_path):
    adapter = create_adapter(WORKLOADS["probability-10k"], CUML, digits, tmp_path, "auto")
    adapter.fit()
    assert adapter.get_fitted_svm()[0].shape_fit_ == digits.X.shape
    assert np.mean(adapter.predict_proba().argmax(axis=1) == adapter.predict()) > 0.8


@pytest.mark.parametrize(
    ("name", "rows", "classes", "mib"),
    [
        ("mnist-60k", 60_000, 10, 1024),
        ("mnist-60k", 20_000, 2, 1529),
        ("mnist-60k", 60_000, 2, 8000),
        ("mnist-60k-200mb", 60_000, 10, 200),
    ],
)
def test_the_cache_grows_with_the_largest_problem(name, rows, classes, mib, tmp_path):
    X, y = np.zeros((rows, 1)), np.arange(rows) % classes
    adapter = create_adapter(WORKLOADS[name], CUML, Dataset(X, y, X, y), tmp_path, "auto")
    assert adapter.model.cache_size == mib
