"""The results of an estimator's methods, from the decision values of many folds at once."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, get_tags

from gpusmo.devices import select_backend
from gpusmo.estimators.cross_val.job import CrossValidationJob
from gpusmo.model.votes import OneVsOneVotes


def compute_responses(job: CrossValidationJob, values: np.ndarray, method: str) -> np.ndarray:
    """Return the result of `method`, with classes as indices.

    `values` has the shape (folds, rows, functions), and the result has the same leading axes.
    """
    class_count = job.task.targets.class_count
    if class_count == 1:
        return values[..., 0]
    if class_count == 2:
        return (values[..., 0] <= 0).astype(np.intp) if method == "predict" else -values[..., 0]
    params = job.estimator.get_params()
    votes = OneVsOneVotes(select_backend("cpu", 1, 0, 0, None), class_count)
    rows = values.reshape(-1, values.shape[2])
    if method == "predict":
        return votes.select_classes(rows, params["break_ties"]).reshape(values.shape[:2])
    if params["decision_function_shape"] == "ovo":
        return values
    return votes.compute_scores(rows).reshape(*values.shape[:2], class_count)


def decode_responses(job: CrossValidationJob, responses: np.ndarray, method: str) -> np.ndarray:
    """Replace the class indices in the result of `compute_responses` by labels."""
    classes = job.task.targets.classes
    return classes[responses] if method == "predict" and classes is not None else responses


class ResponseEstimator(BaseEstimator):
    """Stands for a fitted estimator before scikit-learn's scorers. Its input is its response."""

    def __init__(self, job: CrossValidationJob) -> None:
        self.job = job
        self.classes_ = job.task.targets.classes

    def predict(self, X: Any) -> Any:
        return X

    def decision_function(self, X: Any) -> Any:
        return X

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.job.estimator)
