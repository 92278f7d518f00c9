"""GPU arrays, GPU sparse matrices and tensors give the results of the same data on the host."""

import sys
from importlib import import_module

import numpy as np
import pytest
from scipy import sparse

import gpusmo
from gpusmo import SVC, SVR, SVCSearch, SVRSearch
from gpusmo.imports import load_module
from tests.support.oracle import compute_max_kkt_gap
from tests.support.samples import ESTIMATOR_NAMES, make_blobs

ignore_grid_edges = pytest.mark.filterwarnings("ignore:.*edge of the grid")


@pytest.fixture
def make_tensor():
    """A factory of mock tensors that report a device, and raise PyTorch's errors for it."""
    torch = pytest.importorskip("torch")

    def mock_to_device(tensor, device):
        device = torch.device(device)
        if device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        tensor = tensor.clone()
        tensor.mock_device = device
        return tensor

    class MockDeviceMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name = function.__name__
            mock_device = args and getattr(args[0], "mock_device", None)
            if name == "to" and isinstance(args[1], torch.device) and args[1].type != "cpu":
                return mock_to_device(*args)
            if mock_device and function == torch.Tensor.device.__get__:
                return mock_device
            if mock_device and name in ("numpy", "__array__", "__dlpack__"):
                raise TypeError(f"can't convert {mock_device} device type tensor to numpy")
            result = function(*args, **(kwargs or {}))
            if mock_device and name == "cpu":
                return result.clone()
            return (
                mock_to_device(result, mock_device)
                if mock_device and torch.is_tensor(result)
                else result
            )

    with MockDeviceMode():
        yield lambda array, device: mock_to_device(torch.tensor(array), device)


def assert_tensors_go_through_the_host(make_tensor, tensor_device, float_dtype, device):
    X, y = make_blobs(60, 3)
    X = X.astype(np.float32)
    rows, labels = make_tensor(X, tensor_device), make_tensor(y, tensor_device)
    cases = [
        (SVC(probability=True, random_state=0), ["predict", "decision_function", "predict_proba"]),
        (SVR(), ["predict"]),
        (SVCSearch([1], [0.1], cv=2), ["predict"]),
    ]
    for model, methods in cases:
        model.set_params(device=device)
        expected_results = [getattr(model.fit(X, y), method)(X) for method in methods]
        model.fit(rows, labels, make_tensor(np.ones(60, np.float32), tensor_device))
        for method, expected in zip(methods, expected_results, strict=True):
            actual = getattr(model, method)(rows)
            assert actual.device == rows.device
            assert actual.cpu().numpy().dtype == (
                float_dtype if expected.dtype.kind == "f" else y.dtype
            )
            np.testing.assert_allclose(actual.cpu().numpy(), expected, atol=3e-3)
        assert model.score(rows, labels) > 0.5


@pytest.mark.parametrize("module_source", ["raise ImportError", "raise OSError('read-only home')"])
def test_cuda_tensors_without_a_working_cupy(make_tensor, monkeypatch, tmp_path, module_source):
    (tmp_path / "cupy.py").write_text(module_source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    load_module.cache_clear()  # which holds CuPy if an earlier test imported it
    assert_tensors_go_through_the_host(make_tensor, "cuda:1", np.float64, "cpu")


def test_rocm_tensors_are_not_given_to_cupy(make_tensor, monkeypatch, gpu):
    monkeypatch.setattr("torch.version.hip", "6.4")
    assert_tensors_go_through_the_host(make_tensor, "cuda:0", np.float64, "cuda")


def test_tensors_on_an_apple_gpu_get_float32(make_tensor):
    assert_tensors_go_through_the_host(make_tensor, "mps:0", np.float32, "auto")


def make_sparse_blobs():
    X, y = make_blobs(60, 3, 6)
    return sparse.csr_matrix(np.where(abs(X) > 0.5, X, 0)), y


def to_cupy_sparse(matrix, layout):
    return getattr(import_module("cupyx.scipy.sparse"), f"{layout}_matrix")(matrix.asformat(layout))


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
@pytest.mark.parametrize(
    ("layout", "device_name"), [("csr", "cuda"), ("csc", "auto"), ("coo", "cpu")]
)
def test_cupy_sparse_matrices(gpu, name, layout, device_name):
    X, y = make_sparse_blobs()
    rows = to_cupy_sparse(X, layout)
    model = getattr(gpusmo, name)(device=device_name).fit(rows, gpu.asarray(y))
    expected = getattr(gpusmo, name)(device="cpu").fit(X, y)
    method = "predict" if name.endswith("SVR") else "decision_function"
    actual = getattr(model, method)(rows)
    assert isinstance(actual, gpu.ndarray)
    assert isinstance(model.predict(rows), gpu.ndarray)
    assert sparse.issparse(model.support_vectors_)
    np.testing.assert_allclose(actual.get(), getattr(expected, method)(X), atol=5e-3)


@ignore_grid_edges
@pytest.mark.parametrize("search_class", [SVCSearch, SVRSearch])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_searches_on_cupy_sparse_matrices(gpu, search_class, layout):
    X, y = make_sparse_blobs()
    actual = search_class([0.5, 2], [0.1], cv=3, device="cuda").fit(to_cupy_sparse(X, layout), y)
    expected = search_class([0.5, 2], [0.1], cv=3, device="cpu").fit(X, y)
    scores = [search.cv_results_["mean_test_score"] for search in (actual, expected)]
    np.testing.assert_allclose(*scores, atol=2e-3)
    assert isinstance(actual.predict(to_cupy_sparse(X, layout)), gpu.ndarray)


def test_results_return_to_a_sparse_matrixs_gpu(rig, gpu):
    rig.configure(devices=2)
    X, y = make_sparse_blobs()
    with gpu.cuda.Device(1):
        rows = to_cupy_sparse(X, "csr")
    assert SVC(device="cpu").fit(rows, y).predict(rows).device.id == 1


@pytest.mark.parametrize(
    ("dtype", "offset"), [("uint16", 60_000), ("uint32", 2**31), ("uint64", 2**40), ("float16", 0)]
)
def test_gpu_arrays_of_other_types_are_converted_as_on_the_host(gpu, dtype, offset):
    """Float32 would round the larger integers to multiples of 256 or more."""
    X, y = make_blobs(60)
    X = (np.round(4 * (X - X.min())) + offset).astype(dtype)
    model = SVC(gamma=0.01).fit(gpu.asarray(X), y)
    assert model.device_ == "cuda:0"
    np.testing.assert_array_equal(model.support_vectors_, X[model.support_])
    assert compute_max_kkt_gap(model, X.astype(np.float64), y) <= model.tol
    expected = SVC(gamma=0.01, device="cpu").fit(X, y).decision_function(X)
    np.testing.assert_allclose(model.decision_function(gpu.asarray(X)).get(), expected, atol=3e-3)
