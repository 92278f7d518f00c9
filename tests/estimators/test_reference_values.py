"""Values from scikit-learn 1.9.1."""

import numpy as np
import pytest
from sklearn.datasets import load_iris, load_svmlight_file

from gpusmo import SVC, SVR, NuSVC, NuSVR
from gpusmo.io.readers.builtin_datasets import load_builtin_dataset
from tests.support.oracle import compute_max_kkt_gap

approx = pytest.approx


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])])
def device_name(request):
    """The CPU, and the GPU or its emulator, which is slow on data of this size."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def fast_device_name(request, device_name):
    """The CPU, and a real GPU if there is one."""
    if device_name == "cuda":
        request.getfixturevalue("real_gpu")
    return device_name


def load_table(path):
    rows = np.loadtxt(path)
    return rows[:, :-1], rows[:, -1]


def test_mnist_zero_against_the_rest(device_name):
    digits = load_builtin_dataset("mnist-5k")
    X, y = digits.X[:1000], digits.y[:1000] == 0
    model = SVC(C=200, gamma=0.005, device=device_name).fit(X / 255, y)
    assert model.dual_objective_ == approx([-113.2955], abs=1e-3)
    assert model.intercept_ == approx([-1.280], abs=2e-3)
    assert len(model.support_) == approx(107, abs=2)
    assert model.score(digits.X_test[:100] / 255, digits.y_test[:100] == 0) == 1
    assert compute_max_kkt_gap(model, X / 255, y) <= model.tol
    assert SVC(device=device_name).fit(X, y).dual_objective_ == approx([-45.3588], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "expected_score"), [({}, 0.936), ({"C": 10, "gamma": 0.02}, 0.948)]
)
def test_mnist_5k(device_name, options, expected_score):
    digits = load_builtin_dataset("mnist-5k")
    model = SVC(device=device_name, **options).fit(digits.X / 255, digits.y)
    assert model.score(digits.X_test / 255, digits.y_test) == approx(expected_score, abs=1.1e-3)


@pytest.mark.slow
def test_full_mnist(fast_device_name, data_directory):
    digits = load_builtin_dataset("mnist", download=False)
    X, X_test = (np.divide(part, 255, dtype=np.float32) for part in (digits.X, digits.X_test))
    model = SVC(C=10, gamma=0.02, device=fast_device_name).fit(X, digits.y)
    assert model.score(X_test, digits.y_test) == approx(0.9853, abs=1.1e-4)
    assert len(model.support_) == approx(13_375, abs=30)
    subset_model = SVC(C=200, gamma=0.005, device=fast_device_name).fit(
        X[:1000], digits.y[:1000] == 0
    )
    assert subset_model.score(X_test, digits.y_test == 0) == approx(0.9919, abs=1.1e-4)
    unscaled_model = SVC(device=fast_device_name).fit(digits.X[:1000], digits.y[:1000] == 0)
    assert unscaled_model.score(digits.X_test, digits.y_test == 0) == approx(0.9918, abs=1.1e-4)


@pytest.mark.parametrize("C", [0.6, np.inf])
def test_a_separable_table(device, data_directory, C):
    model = SVC(kernel="linear", C=C, device=device).fit(
        *load_table(data_directory / "tables/testSet.txt")
    )
    assert model.coef_[0] == approx([0.8144, -0.2727], abs=1e-3)
    assert model.intercept_ == approx([-3.838], abs=3e-3)
    assert sorted(model.support_) == [17, 29, 55]


def test_a_ring(device_name, data_directory):
    model = SVC(gamma=0.5, C=200, tol=1e-4, device=device_name)
    model.fit(*load_table(data_directory / "tables/testSetRBF.txt"))
    assert model.dual_objective_ == approx([-329.566], abs=1e-3)
    assert model.score(*load_table(data_directory / "tables/testSetRBF2.txt")) == 0.95


def test_iris(device):
    X, y = load_iris(return_X_y=True)
    assert SVC(gamma=0.5, tol=1e-4, device=device).fit(X, y).score(X, y) == approx(0.98, abs=0.007)


def test_heart(device, data_directory):
    X, y = load_svmlight_file(str(data_directory / "libsvm/heart_scale"))
    model = SVC(gamma=1 / 13, device=device).fit(X, y)
    assert model.dual_objective_ == approx([-100.877], abs=1e-3)
    assert (len(model.support_), model.score(X, y)) == (132, approx(0.8667, abs=1e-4))
    assert NuSVC(gamma=1 / 13, device=device).fit(X, y).score(X, y) == approx(0.8481, abs=1e-4)


@pytest.mark.parametrize(("estimator_class", "expected_score"), [(SVR, 0.8883), (NuSVR, 0.8894)])
def test_housing(device_name, data_directory, estimator_class, expected_score):
    X, y = load_svmlight_file(str(data_directory / "libsvm/housing_scale"))
    assert estimator_class(C=10, gamma=0.5, device=device_name).fit(X, y).score(X, y) == approx(
        expected_score, abs=1e-4
    )


@pytest.mark.slow
def test_a9a(fast_device_name, data_directory):
    train, test = (
        load_svmlight_file(str(data_directory / "libsvm" / name), n_features=123)
        for name in ("a9a", "a9a.t")
    )
    model = SVC(gamma=0.05, device=fast_device_name).fit(*train)
    assert model.score(*test) == approx(0.8509, abs=2e-4)
