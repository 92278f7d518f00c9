"""Weighted sums of rows, against exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import sparse

from gpusmo.kernels.weighted_sums import compute_weighted_sums

to_fractions = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])


def make_cancelling_sums(row_count, dtype):
    """Return weights near 1,000, rows of up to 1e6, and their sums, which cancel to 1e-12."""
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(row_count, 4)) * [1e-3, 1, 1e5, 0] * (rng.random((row_count, 4)) < 0.7)
    X = X.astype(dtype)
    weights = 1000 * rng.normal(size=(2, row_count))
    basis = np.linalg.qr(X.astype(float))[0]
    weights -= (1 - 1e-11) * weights @ basis @ basis.T
    return weights, X, (to_fractions(weights) @ to_fractions(X)).astype(float)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
def test_dense_rows_in_several_chunks_on_every_device(backend, dtype):
    weights, X, expected = make_cancelling_sums(300, dtype)
    actual = compute_weighted_sums(backend.xp, backend.asarray(weights), backend.asarray(X), 256)
    np.testing.assert_allclose(backend.to_host(actual), expected, rtol=1e-12)
    assert not np.allclose(weights @ X, expected, rtol=1e-7, atol=0)


def test_sparse_rows():
    weights, X, expected = make_cancelling_sums(300, np.float64)
    np.testing.assert_allclose(
        compute_weighted_sums(np, weights, sparse.csr_matrix(X)), expected, rtol=1e-12
    )


def test_no_rows_sum_to_zero():
    assert compute_weighted_sums(np, np.zeros((2, 0)), np.zeros((0, 3))).tolist() == [[0] * 3] * 2
