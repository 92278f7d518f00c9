"""Long predictions on dense rows with many zeros, which the CPU multiplies in panels."""

import numpy as np
import pytest

import gpusmo
from gpusmo.devices.cpu import numba_panels
from tests.support.oracle import compute_kernel_matrix


def make_pixels(rng, row_count):
    """Return 8-bit rows in which the first column is never zero, and the next few seldom are."""
    densities = np.linspace(1, 0, 131) ** 3
    return rng.integers(1, 256, (row_count, 131)) * (rng.random((row_count, 131)) < densities) / 255


@pytest.mark.parametrize("kernel", ["rbf", "poly", "tanimoto"])
@pytest.mark.parametrize("unquantized", ["none", "one query", "all rows"])
def test_panels_give_the_float64_values(monkeypatch, kernel, unquantized):
    rng = np.random.default_rng(0)
    X, queries = make_pixels(rng, 200), make_pixels(rng, 6001)
    if unquantized == "one query":
        queries[-2, -1] = 0.3 / 255
    elif unquantized == "all rows":
        X, queries = np.sqrt(X), np.sqrt(queries)
    model = gpusmo.SVC(kernel=kernel, coef0=1, device="cpu").fit(X, X[:, 0] > X[:, 1])
    matrix = compute_kernel_matrix(model, queries, model.support_vectors_, X)
    expected = matrix @ model.dual_coef_[0] + model.intercept_

    packed_dtypes = set()
    pack_dense_right = numba_panels.pack_dense_right

    def record_dtype(rows):
        packed_dtypes.add(rows.dtype)
        return pack_dense_right(rows)

    monkeypatch.setattr(numba_panels, "pack_dense_right", record_dtype)
    short_values = model.decision_function(queries[:1000])
    assert not packed_dtypes
    np.testing.assert_allclose(model.decision_function(queries), expected, atol=model.tol / 2)
    assert packed_dtypes
    assert (np.dtype(np.float32) in packed_dtypes) or unquantized == "none"
    np.testing.assert_array_equal(model.decision_function(queries[:1000]), short_values)
