"""Out-of-fold predictions, for `svm-train -v` and for a regression's `-b 1`."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from gpusmo.cli.libsvm.data import TrainingData
from gpusmo.estimators.model_selection import cross_val_predict
from gpusmo.estimators.search.folds import Split

# From Chang and Lin, "LIBSVM: a library for support vector machines" (2011), section 8.2.
_LAPLACE_FOLD_COUNT = 5
_MAX_RESIDUAL_DEVIATIONS = 5  # a larger residual is excluded as an outlier


def predict_held_out(estimator: Any, data: TrainingData, fold_count: int) -> np.ndarray:
    """Return each row's prediction by the model of the other folds.

    With probabilities, that is the likeliest class.
    """
    y = data.y
    if len(y) < 2:
        raise ValueError("Cross-validation needs at least 2 rows; got 1.")
    splits = _create_splits(y, min(fold_count, len(y)), is_classifier(estimator))
    # Training rows of one class give a model that predicts that class, which no estimator can fit.
    # Such a fold is fitted on all rows, and its predictions are replaced.
    constant_predictions = []
    for index, (train_indices, test_indices) in enumerate(splits):
        if is_classifier(estimator) and np.ptp(y[train_indices]) == 0:
            constant_predictions.append((test_indices, y[train_indices[0]]))
            splits[index] = np.arange(len(y)), test_indices

    if hasattr(estimator, "predict_proba"):
        probabilities = cross_val_predict(estimator, data.X, y, cv=splits, method="predict_proba")
        y_pred = probabilities.argmax(axis=1)
    else:
        y_pred = cross_val_predict(estimator, data.X, y, cv=splits)
    for test_indices, class_index in constant_predictions:
        y_pred[test_indices] = class_index
    return y_pred


def estimate_laplace_scale(estimator: Any, data: TrainingData) -> float:
    """Return the scale of a Laplace distribution that is fitted to the out-of-fold residuals."""
    residuals = np.abs(data.y - predict_held_out(estimator, data, _LAPLACE_FOLD_COUNT))
    deviation = np.sqrt(2) * residuals.mean()
    return float(residuals[residuals <= _MAX_RESIDUAL_DEVIATIONS * deviation].mean())


def _create_splits(y: np.ndarray, fold_count: int, is_stratified: bool) -> list[Split]:
    """Return seeded random folds. Unlike `StratifiedKFold`, it accepts classes of any size."""
    order = np.random.default_rng(0).permutation(len(y))
    if is_stratified:
        order = order[np.argsort(y[order], kind="stable")]
    folds = [np.sort(order[index::fold_count]) for index in range(fold_count)]
    return [(np.delete(np.arange(len(y)), test_indices), test_indices) for test_indices in folds]
