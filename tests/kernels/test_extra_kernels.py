"""The Laplacian, chi-squared, Tanimoto and min-max kernels, against scikit-learn."""

import pickle

import numpy as np
import pytest
import sklearn.svm
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import chi2_kernel, laplacian_kernel

import gpusmo
from tests.support.hard_cases import EXTRA_KERNELS
from tests.support.oracle import compute_kernel_matrix, compute_max_kkt_gap, to_dense
from tests.support.samples import ESTIMATOR_NAMES, compute_raw_values, make_task

parametrize_kernels = pytest.mark.parametrize("kernel", [*EXTRA_KERNELS, "minmax"])

ROW_COUNT = 90
LAYOUTS = {
    "dense": lambda X: X,
    "narrow sparse": sparse.csr_matrix,
    "wide sparse": lambda X: sparse.hstack([X, sparse.random(ROW_COUNT, 900, 0.01, rng=0)], "csr"),
    "empty columns": lambda X: sparse.hstack([X, sparse.csr_matrix((ROW_COUNT, 900))], "csr"),
}


def make_nonnegative_task(estimator_name):
    """Return data with many zeros, including two rows of only zeros."""
    X, y = make_task(estimator_name, ROW_COUNT, 3, 6)
    X = np.maximum(X, 0)
    X[:2] = 0
    return X, y


def assert_matches_sklearn(model, X, y, queries):
    sklearn_estimator = getattr(sklearn.svm, type(model).__name__)(kernel="precomputed", tol=1e-7)
    sklearn_estimator.fit(compute_kernel_matrix(model, X, X, X), y)
    expected = compute_raw_values(sklearn_estimator, compute_kernel_matrix(model, queries, X, X))
    np.testing.assert_allclose(compute_raw_values(model, queries), expected, atol=5e-3)
    assert compute_max_kkt_gap(model, X, y) <= model.tol


def test_the_oracle_has_the_formulas_of_scikit_learn_and_scipy():
    X, _ = make_nonnegative_task("SVC")
    for kernel, rows, expected in [
        ("laplacian", X, laplacian_kernel(X, gamma=0.3)),
        ("chi2", X, chi2_kernel(X, gamma=0.3)),
        ("tanimoto", X > 0, 1 - cdist(X > 0, X > 0, "jaccard")),
    ]:
        actual = compute_kernel_matrix(gpusmo.SVC(kernel=kernel, gamma=0.3), rows, rows, rows)
        np.testing.assert_allclose(actual, expected, atol=1e-14)


@parametrize_kernels
@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_every_estimator_fits_and_is_saved(kernel, name, tmp_path):
    X, y = make_nonnegative_task(name)
    model = getattr(gpusmo, name)(kernel=kernel, tol=2e-4).fit(X, y)
    assert_matches_sklearn(model, X, y, X[::-1] / 2)
    gpusmo.save(model, tmp_path / "model.gsmo")
    expected = compute_raw_values(model, X)
    for loaded in gpusmo.load(tmp_path / "model.gsmo"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_allclose(compute_raw_values(loaded, X), expected, atol=1e-9)


@parametrize_kernels
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_device_and_layout(device, force_tiled_path, kernel, layout):
    X, y = make_nonnegative_task("SVC")
    X = LAYOUTS[layout](X)
    model = gpusmo.SVC(kernel=kernel, gamma=0.2, device=device, cache_size=0.1).fit(X, y)
    queries = to_dense(X[:20])
    queries[:, -3:] += 0.5  # in columns that no support vector may use
    assert_matches_sklearn(model, X, y, queries)
    actual = compute_raw_values(model, sparse.csr_matrix(queries))
    np.testing.assert_allclose(actual, compute_raw_values(model, queries), atol=1e-3)


@parametrize_kernels
def test_the_default_gamma_is_scale_invariant(kernel):
    X, y = make_nonnegative_task("SVC")
    expected = compute_raw_values(gpusmo.SVC(kernel=kernel).fit(X, y), X)
    actual = compute_raw_values(gpusmo.SVC(kernel=kernel).fit(255 * X, y), 255 * X)
    np.testing.assert_allclose(actual, expected, atol=3e-3)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
@pytest.mark.parametrize("kernel", ["tanimoto", "minmax"])
def test_rows_whose_squares_are_outside_the_float32_range(force_tiled_path, kernel, scale):
    X, y = make_nonnegative_task("SVC")
    X[::3] *= scale
    assert_matches_sklearn(gpusmo.SVC(kernel=kernel).fit(X, y), X, y, X)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize(("kernel", "decimals"), [("chi2", 3), ("minmax", 3), ("minmax", 0)])
def test_negative_values_are_rejected(container, kernel, decimals):
    X, y = make_nonnegative_task("SVC")
    X = X.round(decimals)
    model = gpusmo.SVC(kernel=kernel).fit(container(X), y)
    X[5, 2] = -0.25
    message = rf"Negative values .* {kernel} kernel, down to -0.25"
    with pytest.raises(ValueError, match=message):
        model.predict(container(X))
    with pytest.raises(ValueError, match=message):
        model.fit(container(X), y)
