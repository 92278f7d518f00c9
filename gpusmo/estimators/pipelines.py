"""Inspection of scikit-learn's pipelines and searches."""

from typing import Any

from sklearn.pipeline import Pipeline


def get_prediction_steps(model: Any, name: str = "") -> list[tuple[str, Any]]:
    """Return the steps that `model` applies to predict, in order, as pairs of name and step.

    A step outside any pipeline gets `name`. A search is replaced by its best estimator, and
    "passthrough" steps are omitted.
    """
    if hasattr(model, "best_estimator_"):
        return get_prediction_steps(model.best_estimator_, name)
    if isinstance(model, Pipeline):
        return [
            nested_step
            for step_name, step in model.steps
            for nested_step in get_prediction_steps(step, step_name)
        ]
    return [] if model is None or isinstance(model, str) else [(name, get_public_estimator(model))]


def get_public_estimator(estimator: Any) -> Any:
    """Return `estimator`; or, if its class is one of `patch_sklearn`, a copy of the public class.

    Files and converters take only the public classes, since a subclass may predict differently.
    """
    public_class = vars(type(estimator)).get("_public_class")
    if public_class is None:
        return estimator
    public_estimator = public_class()
    vars(public_estimator).update(vars(estimator), cache_size=None)  # which the patch ignores
    return public_estimator
