"""The arguments of a cross-validation whose folds can be solved in batches."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from gpusmo.devices import to_numpy
from gpusmo.estimators.base import Estimator
from gpusmo.estimators.classifiers import SVC, NuSVC
from gpusmo.estimators.regressors import SVR, NuSVR
from gpusmo.estimators.search.folds import make_indexable
from gpusmo.estimators.task import TrainingTask

_BATCHED_TYPES = SVC, NuSVC, SVR, NuSVR  # but not their subclasses, which may override `fit`
_VALUE_METHODS = "predict", "decision_function"
_INVALID_INPUT_ERRORS = ValueError, TypeError, AttributeError


@dataclass(frozen=True, kw_only=True)
class CrossValidationJob:
    model: Any  # the caller's estimator or pipeline
    preprocessor: Pipeline | None  # all but the last step of a pipeline
    estimator: Estimator  # a clone of the last step, or of `model`
    task: TrainingTask  # of `estimator` on all rows; with a preprocessor, its rows are placeholders
    X: Any
    y: Any  # a pandas Series stays one, for scorers and transformers that read its index
    fit_params: dict[str, np.ndarray]  # empty, or the sample weights of `estimator`

    @property
    def row_count(self) -> int:
        return len(self.y)

    def can_respond_from_values(self, method: str | None) -> bool:
        """Return whether the result of `method` follows from decision values alone."""
        if method not in _VALUE_METHODS or not hasattr(self.estimator, method):
            return False
        params = self.estimator.get_params()
        # `predict` raises an error with both of these.
        return not (params.get("break_ties") and params["decision_function_shape"] == "ovo")


def create_job(
    model: Any, X: Any, y: Any, params: Any, n_jobs: int | None, method: str | None
) -> CrossValidationJob | None:
    """Return the job for these arguments, or None if scikit-learn's function has to run it.

    That includes invalid arguments, so that they raise scikit-learn's errors or get `error_score`.
    `method` is the only one that is called on the fitted models, or None if that is unknown.
    """
    estimator = model
    preprocessor = None
    weight_name = "sample_weight"
    if type(model) is Pipeline and model.steps:
        step_name, estimator = model.steps[-1]
        preprocessor = model[:-1] if len(model) > 1 else None
        weight_name = f"{step_name}__sample_weight"
    # The classes that `patch_sklearn` installs name the class that they stand for.
    estimator_type = vars(type(estimator)).get("_public_class", type(estimator))
    if estimator_type not in _BATCHED_TYPES or estimator.max_time is not None:
        return None
    if get_config()["enable_metadata_routing"] or y is None:
        return None
    if not isinstance(params, dict | None) or set(params or ()) - {weight_name}:
        return None
    if preprocessor is not None and (
        callable(estimator.kernel) or get_tags(estimator).input_tags.pairwise
    ):
        return None

    if estimator is not model and method is None:  # the scorer may inspect the fitted steps
        return None

    estimator = clone(estimator)
    if method in _VALUE_METHODS and hasattr(estimator, "predict_proba"):
        estimator.probability = False
    if estimator.n_jobs is None:
        estimator.n_jobs = n_jobs
    sample_weight = (params or {}).get(weight_name)
    try:
        X = make_indexable(X)
        y = y if hasattr(y, "iloc") else np.asarray(to_numpy(y))
        if y.ndim != 1:
            return None
        row_count = X.shape[0] if hasattr(X, "shape") else len(X)
        rows = X if preprocessor is None else np.zeros((row_count, 1))
        task = estimator.create_training_task(rows, y, sample_weight)
    except _INVALID_INPUT_ERRORS:
        return None
    fit_params = {} if sample_weight is None else {weight_name: task.targets.sample_weight}
    return CrossValidationJob(
        model=model,
        preprocessor=preprocessor,
        estimator=estimator,
        task=task,
        X=X,
        y=y,
        fit_params=fit_params,
    )
