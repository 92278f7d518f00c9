"""Common metrics for many folds at once, since scikit-learn's take a millisecond for each call.

Arguments have a row for each fold, and `is_test` is False for padding. A result is NaN where the
metric has a special case, which is left to scikit-learn.
"""

from collections.abc import Callable

import numpy as np
from scipy.stats import rankdata

type FoldMetric = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def _compute_means(values: np.ndarray, is_test: np.ndarray) -> np.ndarray:
    return values.sum(axis=1, where=is_test) / is_test.sum(axis=1)


def _compute_accuracy(y_true: np.ndarray, y_pred: np.ndarray, is_test: np.ndarray) -> np.ndarray:
    return _compute_means(y_true == y_pred, is_test)


def _compute_roc_auc(y_true: np.ndarray, values: np.ndarray, is_test: np.ndarray) -> np.ndarray:
    """Return the Mann-Whitney statistic of two classes, divided by its maximum."""
    is_positive = is_test & (y_true == 1)
    positive_counts = is_positive.sum(axis=1)
    negative_counts = is_test.sum(axis=1) - positive_counts
    ranks = rankdata(np.where(is_test, values, np.inf), axis=1)
    statistic = ranks.sum(axis=1, where=is_positive) - positive_counts * (positive_counts + 1) / 2
    return statistic / (positive_counts * negative_counts)


def _compute_negative_mse(
    y_true: np.ndarray, y_pred: np.ndarray, is_test: np.ndarray
) -> np.ndarray:
    return -_compute_means((y_true - y_pred) ** 2, is_test)


def _compute_negative_rmse(
    y_true: np.ndarray, y_pred: np.ndarray, is_test: np.ndarray
) -> np.ndarray:
    return -np.sqrt(-_compute_negative_mse(y_true, y_pred, is_test))


def _compute_negative_mae(
    y_true: np.ndarray, y_pred: np.ndarray, is_test: np.ndarray
) -> np.ndarray:
    return -_compute_means(np.abs(y_true - y_pred), is_test)


def _compute_r2(y_true: np.ndarray, y_pred: np.ndarray, is_test: np.ndarray) -> np.ndarray:
    baseline = _compute_negative_mse(y_true, _compute_means(y_true, is_test)[:, None], is_test)
    is_constant = np.all(y_true == y_true[:, :1], axis=1, where=is_test)
    return np.where(
        is_constant, np.nan, 1 - _compute_negative_mse(y_true, y_pred, is_test) / baseline
    )


_CLASSIFICATION_METRICS: dict[str | None, FoldMetric] = {
    None: _compute_accuracy,
    "accuracy": _compute_accuracy,
}
_BINARY_METRICS = _CLASSIFICATION_METRICS | {"roc_auc": _compute_roc_auc}
_REGRESSION_METRICS: dict[str | None, FoldMetric] = {
    None: _compute_r2,
    "r2": _compute_r2,
    "neg_mean_squared_error": _compute_negative_mse,
    "neg_root_mean_squared_error": _compute_negative_rmse,
    "neg_mean_absolute_error": _compute_negative_mae,
}


def find_fold_metric(scoring: str | None, class_count: int) -> FoldMetric | None:
    """Return the metric that `scoring` names, if any. Regression has the `class_count` 1."""
    metrics = {1: _REGRESSION_METRICS, 2: _BINARY_METRICS}.get(class_count, _CLASSIFICATION_METRICS)
    return metrics.get(scoring)
