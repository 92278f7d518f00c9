"""Quantized data uses the int16 product, and no other data does."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from gpusmo import SVC, SVR
from gpusmo.devices.cpu.backend import CpuBackend
from gpusmo.devices.cpu.quantized_product import QuantizedProduct
from gpusmo.kernels.formula import RBF, Polynomial
from gpusmo.kernels.tiles import Tiler, create_product_strategy
from tests.support.oracle import compute_kernel_matrix, compute_max_kkt_gap, to_dense
from tests.support.samples import make_blobs

CPU = CpuBackend()


@pytest.fixture(autouse=True)
def enable_int16_products(monkeypatch):
    monkeypatch.setattr(
        CpuBackend, "tuning", replace(CpuBackend.tuning, has_fast_int16_products=True)
    )


def prepare_quantized(kernel, reference, rows):
    """Return the prepared `rows`, or None if they are held as floats."""
    prepared = create_product_strategy(CPU, kernel, reference).prepare_fastest_rows(CPU, rows)
    return prepared if isinstance(prepared.strategy, QuantizedProduct) else None


def compute_gram_matrix(prepared):
    tiler = Tiler(CPU, prepared.strategy, 1 << 26)
    return tiler.compute_tile(
        tiler.make_left_operand(prepared.operand), tiler.make_right_operand(prepared.operand)
    )


def make_quantized_data(rows, features=61, max_level=255, seed=0):
    """Return integers up to `max_level`, about half of them zero, in two classes."""
    X, y = make_blobs(rows, features=features, spread=5, seed=seed)
    return np.clip(np.round(X * max_level / 12), 0, max_level), y


ENCODINGS = {
    "bytes": lambda X: X.astype(np.uint8),
    "fractions": lambda X: np.divide(X, 255, dtype=np.float32),
    "float64": lambda X: X / 255,
    "signed": lambda X: (X / 127.5 - 1).astype(np.float32),
    "centred": lambda X: X - X.mean(axis=0),
    "indicators": lambda X: X > 0,
    "sparse": lambda X: sparse.csr_matrix(X),
    "constant columns": lambda X: np.hstack([X + 1, np.full((len(X), 9), 3.0)]),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_rbf_values_have_full_float32_accuracy(encoding):
    X = ENCODINGS[encoding](make_quantized_data(300)[0])
    rows = to_dense(X).astype(float)
    distances = ((rows[:, None] - rows) ** 2).sum(axis=2)
    actual = compute_gram_matrix(prepare_quantized(RBF(1 / distances.mean()), X, X))
    np.testing.assert_allclose(actual, np.exp(-distances / distances.mean()), rtol=0, atol=2e-7)


@pytest.mark.parametrize(("norm", "is_quantized"), [(2**14 - 1, True), (2**14, False)])
def test_opposite_points_of_the_largest_norm_do_not_overflow(norm, is_quantized):
    X = np.eye(64)[np.arange(200) % 64]
    prepared = prepare_quantized(RBF(1e-9), X, np.outer([norm, -norm], X[0]))
    assert (prepared is not None) == is_quantized
    if is_quantized:
        actual = compute_gram_matrix(prepared)
        np.testing.assert_allclose(actual[0], [1, np.exp(-4e-9 * norm**2)], rtol=2e-7)


@settings(max_examples=30)
@given(row=st.integers(0, 999), column=st.integers(0, 60), error=st.sampled_from([0.5, 1e-3, 1e9]))
def test_one_unquantized_value_is_detected(row, column, error):
    X = make_quantized_data(1000)[0]
    X[row, column] += error
    if prepared := prepare_quantized(Polynomial(), X, X):  # with a smaller scale
        np.testing.assert_allclose(
            prepared.operand.values[:, :61] * prepared.strategy.quantization_scale, X, rtol=1e-9
        )


@pytest.mark.parametrize("X", [make_blobs(300, features=61)[0], np.zeros((9, 61))])
def test_continuous_and_constant_data_are_not_quantized(X):
    assert prepare_quantized(RBF(), X, X) is None


@pytest.mark.parametrize("kernel", ["rbf", "poly", "sigmoid"])
@pytest.mark.parametrize("estimator", [SVC, SVR])
@pytest.mark.parametrize("perturbation", [0, 0.3])
def test_fits_and_predictions_with_and_without_quantized_rows(
    force_tiled_path, kernel, estimator, perturbation
):
    X, y = make_quantized_data(400)
    X[-1, 0] += perturbation
    model = estimator(kernel=kernel, gamma=2e-6, coef0=0.2).fit(X, y)
    assert compute_max_kkt_gap(model, X, y) <= model.tol
    queries = make_quantized_data(900, seed=1)[0]
    queries[600:] *= 1.01
    expected = (
        compute_kernel_matrix(model, queries, model.support_vectors_, X) @ model.dual_coef_[0]
    )
    actual = getattr(model, "decision_function", model.predict)(queries)
    np.testing.assert_allclose(actual, expected + model.intercept_, rtol=0, atol=1e-4)


def test_sparse_queries_with_columns_that_training_never_used(force_tiled_path):
    queries, y = make_quantized_data(300, features=300, max_level=3)
    X = sparse.csr_matrix(queries * (np.arange(300) < 280))
    model = SVC(gamma=0.002).fit(X, y)
    expected = (
        compute_kernel_matrix(model, queries, model.support_vectors_, X)
        @ to_dense(model.dual_coef_)[0]
    )
    actual = model.decision_function(sparse.csr_matrix(queries))
    np.testing.assert_allclose(actual, expected + model.intercept_, rtol=0, atol=1e-4)


@pytest.mark.parametrize("distance", [30, 4000, 12_000])
def test_nearly_quantized_rows_of_large_norm_are_not_rounded(distance):
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(2500, 60)).astype(float)
    X[:, 0] += distance * rng.choice([-1, 0, 1], len(X))
    y = X[:1500, 1:9].sum(axis=1) > 8
    queries = X[1500:].copy()
    queries[:, 1:9] += np.abs(queries[:, :1]) * 7e-8
    model = SVC(gamma=0.02, C=10).fit(X[:1500], y)
    expected = (
        compute_kernel_matrix(model, queries, model.support_vectors_, X) @ model.dual_coef_[0]
    )
    actual = model.decision_function(queries)
    np.testing.assert_allclose(actual, expected + model.intercept_, rtol=0, atol=model.tol / 2)


def test_a_kernel_that_overflows_raises_the_standard_error():
    X, y = make_quantized_data(1200)
    with pytest.raises(ValueError, match="overflows on this data"):
        SVC(kernel="poly", gamma=1e300).fit(X * 1e10, y)
