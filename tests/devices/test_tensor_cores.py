"""Products on tensor cores are as accurate as float32 ones, on data made to expose their bias."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.preprocessing import normalize

from gpusmo import SVC
from gpusmo.devices import select_backend
from gpusmo.devices.cuda import backend as cuda_backend
from gpusmo.devices.cuda import tensor_core_check
from gpusmo.devices.cuda.cublas import multiply_float16
from gpusmo.devices.cuda.dense_product import CudaDenseProduct
from gpusmo.devices.cuda.tensor_cores import QuantizedProduct, SplitProduct, TensorCoreProduct
from gpusmo.kernels.formula import RBF, Polynomial
from gpusmo.kernels.tiles import Tiler, create_product_strategy
from tests.support import hard_cases, oracle

UNIT_ROUNDOFF = 2.0**-24
ROW_COUNT = 150


@pytest.fixture
def cuda(gpu):
    backend = select_backend("cuda", None, 0, 0, None)
    with backend.activate_device():
        yield backend


@pytest.fixture
def strategy_names(monkeypatch):
    """The names of the tensor-core strategies that have computed a tile."""
    names = set()
    compute_tile = TensorCoreProduct._compute_tile

    def record_tile(strategy, *arguments):
        names.add(type(strategy).__name__)
        return compute_tile(strategy, *arguments)

    monkeypatch.setattr(TensorCoreProduct, "_compute_tile", record_tile)
    return names


def prepare_rows(backend, kernel, X):
    data = backend.upload_data(X)
    return create_product_strategy(backend, kernel, data).prepare_fastest_rows(backend, data)


def make_pixels(rng, feature_count=784):
    return (rng.integers(256, size=(ROW_COUNT, feature_count)) / 255).astype(np.float32)


# All terms of a product have one sign, and many are equal, so that errors of one sign add up.
BIASED_DATA = {
    "positive": lambda rng, feature_count: rng.uniform(0.5, 1, (ROW_COUNT, feature_count)),
    "constant rows": lambda rng, feature_count: np.outer(
        rng.uniform(1, 2, ROW_COUNT), np.ones(feature_count)
    ),
    "near duplicates": lambda rng, feature_count: (
        rng.normal(size=feature_count) + 1e-4 * rng.normal(size=(ROW_COUNT, feature_count))
    ),
    "scaled indicators": lambda rng, feature_count: (
        (rng.random((ROW_COUNT, feature_count)) < 0.7) * rng.uniform(1, 2, (ROW_COUNT, 1))
    ),
    "unit rows": lambda rng, feature_count: normalize(
        rng.uniform(0.5, 1, (ROW_COUNT, feature_count))
    ),
    "one large column": lambda rng, feature_count: (
        rng.uniform(0.5, 1, (ROW_COUNT, feature_count)) * np.r_[1e4, np.ones(feature_count - 1)]
    ),
    "norms over 20 decades": lambda rng, feature_count: (
        rng.uniform(0.5, 1, (ROW_COUNT, feature_count)) * np.logspace(-10, 10, ROW_COUNT)[:, None]
    ),
}


def test_an_unsplit_float16_product_is_biased(cuda):
    """Otherwise the other tests of this file would show nothing."""
    halves = BIASED_DATA["positive"](np.random.default_rng(0), 768).astype(np.float16)
    products = cuda.empty((ROW_COUNT, ROW_COUNT), np.float32)
    device_halves = cuda.asarray(halves)
    multiply_float16(device_halves, device_halves, products)
    expected = halves.astype(float) @ halves.astype(float).T
    assert np.mean(cuda.to_host(products) / expected - 1) < -3 * UNIT_ROUNDOFF  # an H200 gives -7


@pytest.mark.parametrize("feature_count", [130, 768, 5000])
@pytest.mark.parametrize("name", BIASED_DATA)
def test_split_products_are_accurate_and_unbiased(cuda, name, feature_count):
    X = BIASED_DATA[name](np.random.default_rng(0), feature_count)
    strategy, operand, _ = prepare_rows(cuda, Polynomial(gamma=1), X)
    assert type(strategy) is SplitProduct
    actual = cuda.to_host(strategy.multiply_operands(cuda, operand.values, operand))
    norms = np.linalg.norm(X, axis=1)
    errors = (actual - X @ X.T) / np.outer(norms, norms) / UNIT_ROUNDOFF
    assert np.abs(errors).max() < 8
    assert abs(errors.mean()) < 0.5


@pytest.mark.parametrize("kernel", [RBF(0.01), Polynomial(0.01, 2, 1)])
@pytest.mark.parametrize("feature_count", [33, 100, 250])
def test_quantized_rows_give_the_kernel_to_float32_accuracy(cuda, kernel, feature_count):
    X = make_pixels(np.random.default_rng(0), feature_count)
    strategy, operand, _ = prepare_rows(cuda, kernel, X)
    assert type(strategy) is QuantizedProduct
    tiler = Tiler(cuda, strategy, 1 << 24)
    model = SVC(kernel=kernel.name, gamma=kernel.gamma, degree=2, coef0=1)
    expected = oracle.compute_kernel_matrix(model, X, X, X)
    actual = cuda.to_host(tiler.compute_tile(tiler.make_left_operand(operand), operand))
    np.testing.assert_allclose(actual, expected, rtol=8 * UNIT_ROUNDOFF)

    indices = np.random.default_rng(1).integers(ROW_COUNT, size=(3, 70))
    stack = operand.take_rows(cuda, cuda.asarray(indices))
    actual = cuda.to_host(tiler.compute_tile(tiler.make_left_operand(stack), stack))
    expected = expected[indices[:, :, None], indices[:, None, :]]
    np.testing.assert_allclose(actual, expected, rtol=8 * UNIT_ROUNDOFF)


def test_black_and_white_images_are_within_the_exact_range(cuda):
    X = make_pixels(np.random.default_rng(0))
    X[:2] = [[0], [1]]
    assert type(prepare_rows(cuda, RBF(0.01), X).strategy) is QuantizedProduct


@pytest.mark.parametrize(
    ("feature_count", "fallback"), [(100, CudaDenseProduct), (200, SplitProduct)]
)
@pytest.mark.parametrize("value", [0.5 + 1e-4, 2200 / 255, 1e30])
def test_one_value_that_is_not_quantized_is_detected(cuda, feature_count, fallback, value):
    X = make_pixels(np.random.default_rng(0), feature_count)
    X[-1, -1] = value
    assert type(prepare_rows(cuda, Polynomial(0.01), X).strategy) is fallback


def test_a_dot_product_of_integers_allows_no_deviation(cuda):
    X = np.random.default_rng(0).integers(9, size=(ROW_COUNT, 100)).astype(float)
    assert type(prepare_rows(cuda, Polynomial(0.01), X).strategy) is QuantizedProduct
    X[-1] *= 1 + 2 * UNIT_ROUNDOFF
    assert type(prepare_rows(cuda, Polynomial(0.01), X).strategy) is CudaDenseProduct


def test_integer_rows_whose_sums_could_be_truncated_are_split(cuda):
    X = 255 * make_pixels(np.random.default_rng(0), 4000).astype(float)
    assert type(prepare_rows(cuda, RBF(1e-8), X.round()).strategy) is SplitProduct


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_a_model_of_quantized_rows_predicts_other_rows(
    gpu, force_tiled_path, strategy_names, container
):
    rng = np.random.default_rng(0)
    X = make_pixels(rng, 300) * (np.arange(300) < 280)
    y = X[:, :20].sum(axis=1) > 10
    model = SVC(device="cuda", gamma=0.02).fit(container(X), y)
    assert strategy_names == {"QuantizedProduct"}
    assert oracle.compute_max_kkt_gap(model, X, y) <= model.tol
    for rows in make_pixels(rng, 300), rng.random(X.shape), X:
        actual = model.decision_function(container(rows))
        assert (
            np.abs(actual - oracle.compute_exact_decision_values(model, rows, X)).max()
            <= model.tol / 2
        )
    assert strategy_names == {"QuantizedProduct", "SplitProduct"}


@pytest.mark.parametrize("failure", ["rounds to float16", "is not supported"])
def test_a_gpu_that_fails_the_check_keeps_float32(cuda, monkeypatch, failure):
    def multiply_incorrectly(left, right, products):
        if failure == "is not supported":
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        multiply_float16(left, right, products)
        products[...] = (products / 4096).astype(np.float16).astype(np.float32) * 4096

    monkeypatch.setattr(tensor_core_check, "multiply_float16", multiply_incorrectly)
    monkeypatch.setattr(cuda_backend, "_tensor_core_checks", {})
    X = make_pixels(np.random.default_rng(0))
    assert type(prepare_rows(cuda, RBF(0.01), X).strategy) is CudaDenseProduct


def test_a_consumer_gpu_does_not_split_floats(rig):
    rig.configure(card="consumer")
    backend = select_backend("cuda", None, 0, 0, None)
    rng = np.random.default_rng(0)
    with backend.activate_device():
        assert (
            type(prepare_rows(backend, RBF(0.01), rng.random((50, 200))).strategy)
            is CudaDenseProduct
        )
        assert type(prepare_rows(backend, RBF(0.01), make_pixels(rng)).strategy) is QuantizedProduct


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 16))]
)
def test_hard_cases(gpu, force_strategy, strategy_names, seed):
    """`python -m tests.support.hard_cases 200000 200500 cuda` checks many more."""
    force_strategy(precision="float32")
    case = hard_cases.make_case(hard_cases.FIRST_WIDE_SEED + seed)
    case.model.set_params(device="cuda")
    assert hard_cases.check_case(case)
    assert strategy_names
