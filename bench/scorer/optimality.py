"""The optimality of a whole fitted model: K b in float64, tile by tile, for `kkt.py` to check."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
from joblib import Parallel, delayed
from sklearn.metrics import accuracy_score, r2_score
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.utils.class_weight import compute_sample_weight
from threadpoolctl import threadpool_limits

from bench.datasets.real import Matrix
from bench.scorer.kkt import Optimality, check_problem
from bench.scorer.problems import Problem, get_support_indices

_DEFAULTS = {
    "kernel": "rbf",
    "gamma": "scale",
    "degree": 3,
    "coef0": 0.0,
    "C": 1.0,
    "nu": 0.5,
    "epsilon": 0.1,
}
_TILE_VALUES = 1 << 23
_MANY_PROBLEMS = 100
_MINMAX_BLOCK_ROWS = 256
_MIN_BLAS_DENSITY = 0.03  # of a column in the min-max kernel; SciPy multiplies the others
# Some solvers keep float32 coefficients, which then miss their bound by a few roundings.
_BOUND_TOLERANCE = 1e-6


def _compute_difference_kernel(X: Matrix, Y: Matrix, params: dict[str, Any]) -> np.ndarray:
    return pairwise_kernels(X, Y, metric=params["kernel"], gamma=params["gamma"], n_jobs=-1)


def _compute_tanimoto(X: Matrix, Y: Matrix, params: dict[str, Any]) -> np.ndarray:
    dots = X @ Y.T
    union = np.add.outer(np.vecdot(X, X), np.vecdot(Y, Y))
    union -= dots
    return np.divide(dots, union, out=dots)


def _encode_counts(X: Matrix, max_count: int) -> scipy.sparse.csr_matrix:
    """Return the indicators X >= 1, X >= 2 and so on, side by side."""
    counts = scipy.sparse.csr_matrix(X)
    levels = [counts >= level for level in range(1, max_count + 1)]
    return scipy.sparse.hstack(levels, "csr", X.dtype)


def _compute_minmax(X: Matrix, Y: Matrix, params: dict[str, Any]) -> np.ndarray:
    """For integer counts, as products of indicators: far faster than `cdist` or RDKit."""
    max_count = int(min(X.max(), Y.max()))
    left = _encode_counts(X, max_count)
    right = left if Y is X else _encode_counts(Y, max_count)
    is_common = right.getnnz(axis=0) > _MIN_BLAS_DENSITY * len(Y)
    common_right, rare_right = right[:, is_common].toarray().T, right[:, ~is_common].T.tocsr()
    left_sums, right_sums = X.sum(axis=1), Y.sum(axis=1)
    matrix = np.empty((len(X), len(Y)), X.dtype)

    def write_block(start: int) -> None:
        rows = slice(start, start + _MINMAX_BLOCK_ROWS)
        minima = (left[rows][:, ~is_common] @ rare_right).toarray()
        minima += left[rows][:, is_common].toarray() @ common_right
        maxima = np.add.outer(left_sums[rows], right_sums)
        maxima -= minima
        np.divide(minima, maxima, out=matrix[rows])

    with threadpool_limits(1):
        starts = range(0, len(X), _MINMAX_BLOCK_ROWS)
        Parallel(n_jobs=-1, prefer="threads")(map(delayed(write_block), starts))
    return matrix


# The matrices of the kernels that the peers lack, for dense rows.
NON_LIBSVM_KERNELS = {
    "laplacian": _compute_difference_kernel,
    "chi2": _compute_difference_kernel,
    "tanimoto": _compute_tanimoto,
    "minmax": _compute_minmax,
}


def compute_optimality(
    problems: list[Problem], X: Matrix, estimator: str, params: dict[str, Any]
) -> Optimality:
    """Return the worst gap and the total objective of a model fitted to `X` with `params`."""
    params = _DEFAULTS | params
    weights = params.get("class_weight")
    if weights is not None and (weights != "balanced" or len(problems) > 1):
        raise ValueError('Cannot score class weights, except "balanced" for two classes.')
    results = []
    for problem, Kb in zip(problems, _compute_products(problems, X, params), strict=True):
        weight = np.ones(len(problem.rows))
        if weights is not None:
            weight = compute_sample_weight("balanced", problem.target)
        results.append(check_problem(problem, Kb, estimator, params, weight, _BOUND_TOLERANCE))
    return Optimality(
        float(np.max([result.kkt_gap for result in results])),
        sum(result.objective for result in results),
        float(np.max([result.infeasibility for result in results])),
        float(np.max([result.relative_infeasibility for result in results])),
    )


def score_predictions(estimator: str, y: np.ndarray, predicted: np.ndarray) -> float:
    """Return R^2 for regression, else accuracy."""
    return float((r2_score if estimator.endswith("SVR") else accuracy_score)(y, predicted))


def _compute_products(
    problems: list[Problem], X: Matrix, params: dict[str, Any]
) -> Iterator[np.ndarray]:
    """Yield K b for each problem, at the rows of that problem."""
    if params["kernel"] == "precomputed":
        for problem in problems:
            is_support = problem.coef != 0
            yield X[np.ix_(problem.rows, problem.rows[is_support])] @ problem.coef[is_support]
        return
    X = X.astype(np.float64)
    if params["kernel"] == "linear" and not scipy.sparse.issparse(X):
        for problem in problems:
            is_support = problem.coef != 0
            yield X[problem.rows] @ _sum_exactly(
                problem.coef[is_support], X[problem.rows[is_support]]
            )
        return
    params = params | {"gamma": _resolve_gamma(X, params["gamma"])}
    if params["kernel"] == "rbf" and not scipy.sparse.issparse(X):
        X -= X.mean(axis=0)  # distances stay, and an offset no longer cancels their digits
    if len(problems) > _MANY_PROBLEMS:  # each has too few of the rows to gain from sharing
        for problem in problems:
            local_problem = replace(problem, rows=np.arange(len(problem.rows)))
            yield _multiply_in_tiles([local_problem], X[problem.rows], params)[:, 0]
    else:
        products = _multiply_in_tiles(problems, X, params)
        yield from (products[problem.rows, index] for index, problem in enumerate(problems))


def _sum_exactly(coef: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `coef @ rows` exactly. On unscaled data its terms cancel beyond float64's precision.

    Halves of 26 bits have exact products (Dekker 1971), and `fsum` rounds only their total.
    """

    def split_mantissas(values: np.ndarray) -> np.ndarray:
        high = (shifted := values * (2**27 + 1)) - (shifted - values)
        return np.stack([high, values - high])

    parts = split_mantissas(coef)[:, None]
    return np.array(
        [math.fsum((parts * split_mantissas(column)).ravel().tolist()) for column in rows.T]
    )


def _multiply_in_tiles(problems: list[Problem], X: Matrix, params: dict[str, Any]) -> np.ndarray:
    """Return K b of shape (rows, problems), computed one tile of rows at a time."""
    support = get_support_indices(problems)
    coef = np.zeros((len(support), len(problems)))
    for index, problem in enumerate(problems):
        is_support = problem.coef != 0
        coef[np.searchsorted(support, problem.rows[is_support]), index] = problem.coef[is_support]

    norms = np.asarray((X.multiply(X) if scipy.sparse.issparse(X) else X * X).sum(axis=1)).ravel()
    vectors = X[support].T.tocsr() if scipy.sparse.issparse(X) else X[support].T

    products = np.empty((X.shape[0], len(problems)))
    tile_rows = max(1, _TILE_VALUES // max(1, len(support)))
    for start in range(0, X.shape[0], tile_rows):
        tile = slice(start, start + tile_rows)
        if compute_matrix := NON_LIBSVM_KERNELS.get(params["kernel"]):
            products[tile] = compute_matrix(X[tile], vectors.T, params) @ coef
            continue
        dots = X[tile] @ vectors
        dots = dots.toarray() if scipy.sparse.issparse(dots) else dots
        products[tile] = _apply_kernel(dots, norms[tile], norms[support], params) @ coef
    return products


def _resolve_gamma(X: Matrix, gamma: float | str) -> float:
    if gamma == "scale":
        variance = X.multiply(X).mean() - X.mean() ** 2 if scipy.sparse.issparse(X) else X.var()
        return 1 / (X.shape[1] * variance)
    return 1 / X.shape[1] if gamma == "auto" else float(gamma)


def _apply_kernel(
    dots: np.ndarray, row_norms: np.ndarray, column_norms: np.ndarray, params: dict[str, Any]
) -> np.ndarray:
    match params["kernel"]:
        case "linear":
            return dots
        case "rbf":
            return np.exp(params["gamma"] * (2 * dots - row_norms[:, None] - column_norms))
        case "poly":
            return (params["gamma"] * dots + params["coef0"]) ** params["degree"]
        case "sigmoid":
            return np.tanh(params["gamma"] * dots + params["coef0"])
    raise ValueError(f"Cannot score kernel={params['kernel']!r}.")
