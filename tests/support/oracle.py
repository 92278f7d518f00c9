"""Independent checks in float64, from an estimator's public attributes and naive kernels."""

from fractions import Fraction
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import additive_chi2_kernel

from bench.scorer.kkt import check_problem
from bench.scorer.problems import extract_problems


def to_dense(array):
    return np.array(array.toarray() if sparse.issparse(array) else array, np.float64)


def compute_kernel_matrix(model, X, Y, training, dtype=np.float64):
    X, Y, gamma = to_dense(X), to_dense(Y), _resolve_gamma(model, training)
    if model.kernel == "rbf":
        return np.exp(-gamma * cdist(X, Y, "sqeuclidean").astype(dtype, copy=False))
    if model.kernel in ("laplacian", "chi2"):
        sums = (
            cdist(X, Y, "cityblock") if model.kernel == "laplacian" else -additive_chi2_kernel(X, Y)
        )
        return np.exp(-gamma * sums.astype(dtype, copy=False))
    if model.kernel == "minmax":
        minima = np.array([np.minimum(x, Y).sum(axis=1, dtype=dtype) for x in X])
        maxima = np.array([np.maximum(x, Y).sum(axis=1, dtype=dtype) for x in X])
        return np.divide(minima, maxima, out=np.ones_like(minima), where=maxima > 0)
    products = X @ Y.T
    if dtype is not np.float64:  # which BLAS lacks, so zeros are skipped
        products = np.asarray(sparse.csr_matrix(X.astype(dtype)) @ Y.T.astype(dtype))
    if model.kernel == "linear":
        return products
    if model.kernel == "tanimoto":
        union = np.add.outer((X**2).sum(axis=1), (Y**2).sum(axis=1)) - products
        return np.divide(products, union, out=np.ones_like(products), where=union > 0)
    z = gamma * products + model.coef0
    return np.tanh(z) if model.kernel == "sigmoid" else z**model.degree


def _resolve_gamma(model, training):
    if model.gamma == "scale":
        dispersion = np.std if model.kernel in ("laplacian", "chi2") else np.var
        return 1 / (training.shape[1] * dispersion(to_dense(training)) or 1)
    return 1 / training.shape[1] if model.gamma == "auto" else model.gamma


class ExactLinearKernel:
    """X Y^T, whose product with coefficients sums Y^T b in fractions."""

    def __init__(self, X, Y):
        self.X, self.Y = X, Y

    def __getitem__(self, rows):
        return ExactLinearKernel(self.X[rows], self.Y)

    def __matmul__(self, coef):
        w = [
            sum(Fraction(b) * Fraction(x) for b, x in zip(coef[used], column[used], strict=True))
            for column, used in zip(self.Y.T, (self.Y.T != 0) & (coef != 0), strict=True)
        ]
        return self.X.astype(np.longdouble) @ np.array(w, float)


def _compute_exact_kernel(model, rows, X):
    """Return K of `rows` against the support vectors, extended where float64 would cancel."""
    vectors = to_dense(X[model.support_])
    # Nu-SVC's gap is in other units than its decision values.
    if compute_resolution(model, X, rows) < 1e-11 and type(model).__name__ != "NuSVC":
        return compute_kernel_matrix(model, rows, vectors, X)
    if model.kernel == "linear":
        return ExactLinearKernel(to_dense(rows), vectors)
    return compute_kernel_matrix(model, rows, vectors, X, np.longdouble)


def compute_resolution(model, X, rows=None):
    """Return how far rounding each term to float64 moves a decision value of `rows` (or X)."""
    K = compute_kernel_matrix(model, X if rows is None else rows, X[model.support_], X)
    coef = np.abs(to_dense(model.dual_coef_)).max(axis=0, initial=0)
    roundings = 1 + model.degree * (model.kernel == "poly")
    return roundings * 2.0**-53 * np.linalg.norm(K * coef, axis=1).max()


def compute_gap_resolution(model, X, y):
    """Return the resolution of the KKT gap. Nu-SVC divides its coefficients by the margin."""
    if type(model).__name__ != "NuSVC":
        return compute_resolution(model, X)
    K, dual = compute_kernel_matrix(model, X, X[model.support_], X), to_dense(model.dual_coef_)
    support_labels, sizes = (
        np.repeat(np.arange(len(model.classes_)), model.n_support_),
        np.bincount(y),
    )
    norms = []
    for i, j in combinations(range(len(sizes)), 2):
        coef = np.where(support_labels == i, dual[j - 1], 0) + np.where(
            support_labels == j, dual[i], 0
        )
        coef *= model.nu * (sizes[i] + sizes[j]) / np.abs(coef).sum()
        norms.append(np.linalg.norm(K * coef, axis=1).max())
    return (1 + model.degree * (model.kernel == "poly")) * 2.0**-53 * max(norms)


def compute_exact_decision_values(model, rows, X):
    """Return one-vs-one decision values, in the shape and sign that the estimator gives them."""
    K, dual = _compute_exact_kernel(model, rows, X), to_dense(model.dual_coef_)
    if len(model.intercept_) == 1:
        return K @ dual[0] + model.intercept_
    support_labels = np.repeat(np.arange(len(model.classes_)), model.n_support_)
    columns = [
        K
        @ (
            np.where(support_labels == i, dual[j - 1], 0)
            + np.where(support_labels == j, dual[i], 0)
        )
        for i, j in combinations(range(len(model.classes_)), 2)
    ]
    return np.column_stack(columns) + model.intercept_


def compute_exact_kkt_gaps(model, X, y=None, weight=None):
    return compute_kkt_gaps_and_objectives(model, X, y, weight, _compute_exact_kernel(model, X, X))[
        0
    ]


def compute_kkt_gaps_and_objectives(model, X, y=None, weight=None, K=None):
    """Return both for each problem, and assert that the coefficients are feasible.

    `K` is the kernel matrix of `X` against the support vectors.
    """
    X = to_dense(X)
    estimator = type(model).__name__
    y = np.zeros(len(X)) if y is None else np.asarray(y)
    weight = np.ones(len(X)) if weight is None else np.maximum(weight, 0)
    if estimator.endswith("SVC"):
        weight = weight * model.class_weight_[np.searchsorted(model.classes_, y)]
    K = compute_kernel_matrix(model, X, X[model.support_], X) if K is None else K
    results = []
    for problem in extract_problems(model, estimator, y):
        coef = np.zeros(len(X))
        coef[problem.rows] = problem.coef
        Kb = K[problem.rows] @ coef[model.support_]
        result = check_problem(problem, Kb, estimator, vars(model), weight[problem.rows], 1e-9)
        assert result.relative_infeasibility <= 1e-8
        results.append((result.kkt_gap, result.objective))
    return np.array(results).T


def compute_max_kkt_gap(*arguments):
    return compute_kkt_gaps_and_objectives(*arguments)[0].max()
