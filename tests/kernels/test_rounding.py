"""The rounding error bound covers every row's float32 error, on adversarial data."""

import numpy as np
import pytest
from scipy import sparse

from gpusmo import SVC, SVR
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.local_evaluator import LocalKernelEvaluator
from gpusmo.gram.tiles import TileSource
from gpusmo.kernels import rounding
from gpusmo.kernels.formula import KERNELS, Polynomial, Sigmoid
from tests.support import oracle

ROW_COUNT = 900
IN_FIRST_HALF = np.arange(ROW_COUNT) < ROW_COUNT // 2


def make_clusters(rng, feature_count, deviation):
    """Return two clusters off the origin. Within one, all terms of a product have the same sign."""
    centres = 3 + rng.normal(size=(2, feature_count))
    noise = deviation * rng.normal(size=(ROW_COUNT, feature_count))
    return centres[IN_FIRST_HALF.astype(int)] + noise


def make_mostly_constant_columns(rng):
    """Return data so sparse that zeros are skipped, and the columns near 100 are not centred."""
    X = rng.normal(size=(ROW_COUNT, 100)) * (rng.random((ROW_COUNT, 100)) < 0.1)
    X[:, :5] = (100 + rng.normal(size=(ROW_COUNT, 5))) * (rng.random((ROW_COUNT, 5)) < 0.98)
    return X


def make_pixels(rng):
    return (np.round(20 * make_clusters(rng, 100, 0.3)) / 255).astype(np.float32)


def make_equidistant_rows(rng):
    return np.c_[IN_FIRST_HALF, np.eye(ROW_COUNT)]


DATASETS = {
    "normal": lambda rng: rng.normal(size=(ROW_COUNT, 5)),
    "heavy tails": lambda rng: rng.standard_t(1.5, (ROW_COUNT, 3)),
    "index": lambda rng: np.arange(ROW_COUNT, dtype=float)[:, None],
    "equal rows": lambda rng: make_clusters(rng, 4, 0),
    "nearly equal rows": lambda rng: make_clusters(rng, 4, 1e-6),
    "close rows": lambda rng: make_clusters(rng, 4, 1e-3),
    "clusters of 40 columns": lambda rng: make_clusters(rng, 40, 0.05),
    "clusters of 300 columns": lambda rng: make_clusters(rng, 300, 0.05),
    "pixels": make_pixels,
    "equidistant sparse rows": lambda rng: sparse.csr_matrix(make_equidistant_rows(rng)),
    "mostly constant columns": make_mostly_constant_columns,
}
SLOW_DATASETS = {
    "clusters of 4200 columns": lambda rng: make_clusters(rng, 4200, 0.05),
    "equidistant rows": make_equidistant_rows,
}


def compute_error_to_bound_ratio(backend, X, kernel_name, relative_width, coef):
    """Return the largest ratio of any row. `relative_width` is the kernel's over the data's."""
    samples = np.arange(ROW_COUNT)
    gamma = 1 / (relative_width**2 * oracle.to_dense(X).var(axis=0).sum())
    K = oracle.compute_kernel_matrix(SVC(kernel=kernel_name, gamma=gamma, coef0=1), X, X, X)
    data = X if sparse.issparse(X) else backend.upload_data(X)
    evaluator = LocalKernelEvaluator(backend, KERNELS[kernel_name](gamma, 3, 1.0), data, samples)
    tiles = TileSource(BatchSamples(evaluator, [(0, ROW_COUNT)]), evaluator.dtype, 1 << 30)
    actual = backend.to_host(tiles.compute_product(backend.asarray(coef[None]), samples))[0]

    sparse_coef = rounding.SparseCoefficients(np.zeros(ROW_COUNT, int), samples, coef, 1)
    profile = evaluator.describe_samples(samples, evaluator.dtype)
    function_norm = np.sqrt([abs(coef @ K @ coef)])
    error_bound = rounding.RoundingErrorBound.from_coefficients(
        evaluator.kernel, sparse_coef, profile, function_norm
    )
    measured_sums = None
    if kernel_name == "rbf":
        variances = rounding.compute_variances(sparse_coef, profile)
        measured_sums = np.vstack([variances, variances * profile.error_terms**2]) @ K**2
    unit_roundoff = rounding.get_unit_roundoff(backend.get_itemsize(evaluator.dtype))
    row_bounds = error_bound.evaluate_rows(profile.error_terms, unit_roundoff, measured_sums)[0]
    return (np.abs(actual - K @ coef) / row_bounds).max()


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(
    "dataset", [*DATASETS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_DATASETS)]
)
def test_the_error_bound_covers_every_row(force_strategy, device, backend, dataset):
    force_strategy(precision="float32")
    rng = np.random.default_rng(0)
    X = (DATASETS | SLOW_DATASETS)[dataset](rng)
    signs = np.where(IN_FIRST_HALF, 1.0, -1.0)
    cases = [("rbf", 0.05, rng.normal(size=ROW_COUNT)), ("rbf", 1, signs), ("rbf", 300, signs)]
    if device == "cpu":
        cases += [("rbf", 0.3, np.ones(ROW_COUNT)), ("linear", 1, signs), ("poly", 1, signs)]
        cases += [("sigmoid", 3, signs), ("poly", 30, signs)]
    ratios = [compute_error_to_bound_ratio(backend, X, *case) for case in cases]
    assert max(ratios) <= 1


def test_predictions_between_the_points_of_a_grid_are_within_half_of_tol():
    """Products among the support vectors are exact in float32, and those of other rows are not."""
    rng = np.random.default_rng(0)
    X = np.arange(4000.0)[:, None]
    queries = rng.uniform(0, 4000, (1000, 1))
    model = SVR(gamma=0.5).fit(X, np.sin(X[:, 0] / 3) + 0.3 * rng.normal(size=len(X)))
    expected = oracle.compute_exact_decision_values(model, queries, X)
    assert np.abs(model.predict(queries) - expected).max() <= model.tol / 2


def test_the_kkt_gap_covers_errors_that_are_concentrated_on_a_few_rows():
    rng = np.random.default_rng(46)
    X = rng.normal(size=(2500, 3))
    y = (X[:, 0] > 0).astype(int)
    X[:3] = X[3:6] + 1e-3 * rng.normal(size=(3, 3))
    y[:3] = 1 - y[3:6]
    model = SVC(C=1e4, gamma=20).fit(X, y)
    assert oracle.compute_exact_kkt_gaps(model, X, y) <= model.kkt_gap_ + 1e-9 <= model.tol


def test_a_class_comes_from_float32_only_if_the_error_bound_fixes_its_sign():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    model = SVC(C=1000, gamma=2).fit(X, X[:, 0] + rng.normal(size=2000) > 0)
    # Bisection brings pairs of rows from the two classes to within 1e-7 of the boundary.
    negative, positive = (X[model.predict(X) == label][:800].copy() for label in (False, True))
    for _ in range(26):
        midpoints = (negative + positive) / 2
        K = oracle.compute_kernel_matrix(model, midpoints, model.support_vectors_, X)
        is_positive = K @ model.dual_coef_[0] + model.intercept_ > 0
        negative[~is_positive] = midpoints[~is_positive]
        positive[is_positive] = midpoints[is_positive]
    actual = model.predict(np.vstack([negative, positive, X, X]))[:1600]
    expected = np.arange(1600) >= 800
    assert (actual == expected).mean() > 0.97


@pytest.mark.parametrize("kernel", [Polynomial(0.3, 4, 1), Sigmoid(2, 3, -1)])
def test_the_bound_from_measured_slopes_covers_the_error(backend, kernel):
    rng = np.random.default_rng(0)
    X = rng.standard_t(1.5, (300, 8))
    coef = 1e4 * rng.normal(size=300)
    X_extended = X.astype(np.longdouble)
    z = kernel.gamma * (X_extended @ X_extended.T) + kernel.coef0
    expected = (np.tanh(z) if kernel.name == "sigmoid" else z**4) @ coef
    samples = np.arange(300)
    evaluator = LocalKernelEvaluator(backend, kernel, backend.asarray(X), samples)
    actual, error_bound = evaluator.compute_exact_product(samples, coef, samples, 1e-12, 1 << 24)
    error = np.abs(actual - expected)
    assert (error <= error_bound).all()
    assert np.median(error_bound / error.clip(1e-300)) < 1e4
