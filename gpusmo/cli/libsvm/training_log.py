"""The lines that LIBSVM's svm-train prints for each solved problem."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpusmo.cli.libsvm.data import TrainingData
from gpusmo.model.model import list_class_pairs

_BOUND_TOLERANCE = 1e-9  # relative; a coefficient this close to its bound counts as bounded


class _Solution(NamedTuple):
    """One problem's support vectors."""

    row_indices: np.ndarray  # into the training data
    coefficients: np.ndarray
    row_count: int  # of the problem
    pair_weights: np.ndarray  # the factors of C for its two classes, or ones


def format_training_log(svm_type: str, estimator: Any, data: TrainingData) -> Iterator[str]:
    """Yield the lines for the fitted `estimator`, with its problems in LIBSVM's order."""
    state = estimator.get_fitted_state()
    model = state.model
    coef_matrix = model.build_coef_matrix()
    class_sizes = np.array([len(data.y)]) if data.labels is None else np.bincount(data.y)
    class_weights = np.ones(1) if data.labels is None else state.class_weights
    for index, pair in enumerate(list_class_pairs(len(class_sizes))):
        coef_row = coef_matrix[[index]]
        row_count = class_sizes[np.unique(pair)].sum()
        solution = _Solution(
            model.support[coef_row.indices], coef_row.data, row_count, class_weights[pair]
        )
        is_bounded = _find_bounded(svm_type, estimator, solution)
        yield f"optimization finished, #iter = {state.iterations[index]}"
        objective = state.dual_objective[index]
        if svm_type == "nu-svc":
            cost = _compute_cost(svm_type, estimator, solution)
            objective *= cost**2  # LIBSVM's refers to the rescaled coefficients
            yield f"C = {cost:f}"
        elif svm_type == "nu-svr":
            yield f"epsilon = {_compute_epsilon(estimator, data, solution, is_bounded):f}"
        elif svm_type != "one-class" and np.ptp(solution.pair_weights) == 0:
            cost = estimator.C * solution.pair_weights[0]
            yield f"nu = {np.abs(solution.coefficients).sum() / (cost * row_count):f}"
        yield f"obj = {objective:f}, rho = {-model.intercept[index]:f}"
        yield f"nSV = {len(is_bounded)}, nBSV = {is_bounded.sum()}"
    if data.labels is not None:
        yield f"Total nSV = {len(model.support)}"


def _compute_cost(svm_type: str, estimator: Any, solution: _Solution) -> float:
    """Return the bound on the coefficients; for nu-SVC, the C of the equivalent C-SVC."""
    if svm_type == "nu-svc":
        return np.abs(solution.coefficients).sum() / (estimator.nu * solution.row_count)
    return 1.0 if svm_type == "one-class" else estimator.C


def _find_bounded(svm_type: str, estimator: Any, solution: _Solution) -> np.ndarray:
    """Return whether each coefficient is at its bound. The first class's are positive."""
    weights = np.where(solution.coefficients > 0, *solution.pair_weights)
    bounds = weights * _compute_cost(svm_type, estimator, solution)
    return np.abs(solution.coefficients) >= (1 - _BOUND_TOLERANCE) * bounds


def _compute_epsilon(
    estimator: Any, data: TrainingData, solution: _Solution, is_bounded: np.ndarray
) -> float:
    """Return nu-SVR's epsilon: the least residual of a support vector, which free ones attain."""
    row_indices = solution.row_indices if is_bounded.all() else solution.row_indices[~is_bounded]
    if len(row_indices) == 0:
        return 0.0
    return np.abs(data.y[row_indices] - estimator.predict(data.X[row_indices])).min()
