"""A fitted estimator as the named fields of a model file, and back."""

from typing import Any

import numpy as np

from gpusmo.estimators.base import Estimator
from gpusmo.estimators.classifiers import SVC, Classifier, NuSVC
from gpusmo.estimators.fitted_state import FittedState
from gpusmo.estimators.many_targets import MultiOutputSVR, OneVsRestSVC, StackedEstimator
from gpusmo.estimators.one_class import OneClassSVM
from gpusmo.estimators.parameters import check_parameters, takes_kernel_matrix
from gpusmo.estimators.regressors import SVR, NuSVR
from gpusmo.io.model_file.container import Arrays
from gpusmo.io.model_file.fields import (
    Fields,
    require_field,
    serialize_features,
    serialize_parameters,
    to_json,
)
from gpusmo.io.model_file.model_fields import deserialize_model, serialize_model

# Each estimator's name in the file, which is also its name in `--type`.
ESTIMATOR_BY_SVM_TYPE: dict[str, type[Estimator]] = {
    "c-svc": SVC,
    "nu-svc": NuSVC,
    "svr": SVR,
    "nu-svr": NuSVR,
    "one-class": OneClassSVM,
}
_CLASS_BY_SVM_TYPE = ESTIMATOR_BY_SVM_TYPE | {
    "one-vs-rest": OneVsRestSVC,
    "multi-output-svr": MultiOutputSVR,
}


def serialize_estimator(estimator: Any) -> tuple[dict[str, Any], Arrays]:
    svm_type = get_svm_type(estimator)
    state = estimator.get_fitted_state()
    if callable(estimator.kernel):
        raise ValueError(
            "Cannot save a model with a callable kernel, since a model file holds no code. "
            "Fit with kernel='precomputed', or use pickle."
        )
    check_parameters(estimator)
    model_fields, arrays = serialize_model(state.model)
    parameters = serialize_parameters(estimator)
    del parameters["device"]  # which the caller of `load` chooses
    fields = {
        "type": svm_type,
        "parameters": parameters,
        **serialize_features(estimator),
        "n_samples": int(state.shape[0]),
        **model_fields,
        "trained_on": state.device,
        "converged": state.converged,
    }
    arrays["kkt_gap"] = state.kkt_gap
    arrays["dual_objective"] = state.dual_objective
    arrays["iterations"] = state.iterations
    if isinstance(estimator, OneVsRestSVC):
        fields["multilabel"] = estimator.multilabel_
        fields["sparse_output"] = estimator.sparse_output_
    if state.class_weights is not None:
        arrays["class_weights"] = state.class_weights
    if state.classes is not None:
        if state.classes.dtype.kind in "OT":  # variable-length strings
            fields["classes"] = to_json(state.classes.tolist())
        else:
            arrays["classes"] = state.classes
    return fields, arrays


def deserialize_estimator(fields: Fields, device: str) -> Estimator:
    svm_type = fields.get_value("type", str)
    require_field(svm_type in _CLASS_BY_SVM_TYPE, "type")
    estimator = fields.build_step(_CLASS_BY_SVM_TYPE[svm_type])
    check_parameters(estimator)
    estimator.device = device

    shape = fields.get_value("n_samples", int), estimator.n_features_in_
    model = deserialize_model(fields, *shape, isinstance(estimator, StackedEstimator))
    require_field(model.kernel.is_precomputed == takes_kernel_matrix(estimator.kernel), "kernel")
    class_count = len(model.counts)
    problem_count = len(model.intercept)
    require_field((class_count > 1) == isinstance(estimator, Classifier), "n_support")
    weights_shape: tuple[int, ...] | None = (class_count,) if class_count > 1 else None
    if isinstance(estimator, OneVsRestSVC):
        estimator.sparse_output_ = fields.get_value("sparse_output", bool)
        weights_shape = (problem_count, 2)
        class_count = 1 if fields.get_value("multilabel", bool) else max(2, problem_count)
    state = FittedState(
        model=model,
        shape=shape,
        device=fields.get_value("trained_on", str),
        converged=fields.get_value("converged", bool),
        kkt_gap=fields.get_array("kkt_gap", "f", problem_count, finite=False),
        dual_objective=fields.get_array("dual_objective", "f", problem_count, finite=False),
        iterations=fields.get_array("iterations", "i", problem_count),
        classes=_deserialize_classes(fields, class_count) if class_count > 1 else None,
        class_weights=fields.get_array("class_weights", "f", *weights_shape)
        if weights_shape
        else None,
    )
    estimator.set_fitted_state(state)
    return estimator


def get_svm_type(estimator: Any) -> str:
    """Return the name of the class of `estimator` in model files, such as "c-svc"."""
    estimator_class = type(estimator)
    for svm_type, stored_class in _CLASS_BY_SVM_TYPE.items():
        if estimator_class is stored_class:  # a subclass would be loaded as its base class
            return svm_type
    raise ValueError(
        f"Cannot save a {estimator_class.__module__}.{estimator_class.__name__}. Pass one of "
        "gpusmo's estimators, a search that was refitted, or a Pipeline of a scaler and one of "
        "these."
    )


def _deserialize_classes(fields: Fields, class_count: int) -> np.ndarray:
    if "classes" in fields.values:
        return fields.get_strings("classes", class_count)
    return fields.get_array("classes", "biufUSMm", class_count, finite=False)
