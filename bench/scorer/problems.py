"""A fitted model's binary problems, rebuilt from its public attributes alone."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import scipy.sparse

from bench.datasets.real import Matrix


@dataclass(frozen=True)
class Problem:
    rows: np.ndarray  # its training rows
    target: np.ndarray  # for each: +1 or -1, or the regression target
    coef: np.ndarray  # for each: the signed dual coefficient, 0 off the support


def extract_problems(model: Any, estimator: str, y: np.ndarray) -> list[Problem] | None:
    """Return one problem per class pair, or the only one; None if the model hides its solution."""
    if y.ndim == 2:  # a problem for each of many targets
        by_target = list(map(extract_problems, model.estimators_, [estimator] * y.shape[1], y.T))
        return None if None in by_target else [problems[0] for problems in by_target if problems]
    support, dual = getattr(model, "support_", None), getattr(model, "dual_coef_", None)
    if support is None or dual is None:
        return None
    dual = dual.toarray() if scipy.sparse.issparse(dual) else np.asarray(dual)
    classes, label = np.unique(y, return_inverse=True)
    is_classifier = estimator.endswith("SVC")
    if dual.shape != (len(classes) - 1 if is_classifier else 1, len(support)):
        return None
    # Scattering by row index assumes no order: scikit-learn-intelex does not group a binary
    # model's support vectors by class.
    coef = np.zeros((len(dual), len(y)))
    coef[:, np.asarray(support)] = dual

    if not is_classifier:
        return [Problem(np.arange(len(y)), y.astype(np.float64), coef[0])]
    if len(classes) == 2:
        return [Problem(np.arange(len(y)), 2.0 * label - 1, coef[0])]
    # LIBSVM's layout: a pair's first class is positive, and each row of the coefficients
    # stands for one of the other classes, in order.
    problems = []
    for first, second in combinations(range(len(classes)), 2):
        rows = np.flatnonzero((label == first) | (label == second))
        is_first = label[rows] == first
        pair_coef = coef[np.where(is_first, second - 1, first), rows]
        problems.append(Problem(rows, np.where(is_first, 1.0, -1.0), pair_coef))
    return problems


def get_support_indices(problems: list[Problem]) -> np.ndarray:
    """Return the rows that are a support vector of any problem, in order."""
    return np.unique(np.concatenate([p.rows[p.coef != 0] for p in problems]))


def count_fit_flops(problems: list[Problem], X: Matrix) -> float:
    """Count the operations in the product of each problem's support vectors with its samples."""
    return sum(_count_product_flops(X, p.rows[p.coef != 0], X, p.rows) for p in problems)


def count_predict_flops(problems: list[Problem], X: Matrix, X_test: Matrix) -> float:
    """Count the operations in the product of all support vectors with the test rows."""
    return _count_product_flops(
        X, get_support_indices(problems), X_test, np.arange(X_test.shape[0])
    )


def _count_product_flops(A: Matrix, a_rows: np.ndarray, B: Matrix, b_rows: np.ndarray) -> float:
    if scipy.sparse.issparse(A):  # only entries that share a column are multiplied
        return 2.0 * float(A[a_rows].getnnz(axis=0).astype(float) @ B[b_rows].getnnz(axis=0))
    return 2.0 * len(a_rows) * len(b_rows) * A.shape[1]
