"""Applies a model to a data set."""

import warnings
from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from gpusmo.cli.preprocessing import encode_features
from gpusmo.estimators.feature_padding import enable_feature_padding
from gpusmo.io.model_file.record import ModelRecord
from gpusmo.io.readers.column import format_values
from gpusmo.io.readers.dataset import Dataset
from gpusmo.io.readers.multi_label import MULTI_LABEL

SIGN_CLASSES = np.array([-1, 1])  # of one-class models, and of those trained with --positive


class Predictions:
    """The outputs of `model` for `X`, each computed once, on first use.

    `model_classes` is `model.classes_` as the `LabelCodec` encodes them, or None for regression.
    `classes` is their sorted order, which the columns of all outputs follow. With a `threshold`,
    the second class is predicted where its probability, or else the decision value, reaches it.
    """

    def __init__(
        self, model: Any, X: Any, model_classes: np.ndarray | None, threshold: float | None = None
    ) -> None:
        self._model = model
        self._X = X
        self._threshold = threshold
        self._model_classes = np.empty(0) if model_classes is None else model_classes
        self._class_order = np.argsort(self._model_classes)
        self.classes = self._model_classes[self._class_order]
        self.is_regression = model_classes is None
        self.has_probabilities = hasattr(model, "predict_proba")

    @cached_property
    def y_pred(self) -> np.ndarray:
        """The class, the regression value or the label indicators of each row."""
        if self._threshold is not None:
            values = self.probabilities[:, 1] if self.has_probabilities else self.decision_values
            return self.classes[(values >= self._threshold).astype(int)]
        y_pred = _call_without_name_check(self._model.predict, self._X)
        if y_pred.ndim == 2 or not hasattr(self._model, "classes_"):
            return y_pred.toarray() if sparse.issparse(y_pred) else y_pred
        return self._model_classes[np.searchsorted(self._model.classes_, y_pred)]

    @cached_property
    def decision_values(self) -> np.ndarray:
        """A column for each class; with two classes, a vector that increases towards the second."""
        values = _call_without_name_check(self._model.decision_function, self._X)
        if values.ndim > 1:
            return values[:, self._class_order]
        is_reversed = self._class_order[0] != 0
        return -values if is_reversed else values

    @property
    def binary_decision_values(self) -> np.ndarray | None:
        """`decision_values` if there are two classes, and otherwise None."""
        return self.decision_values if len(self.classes) == 2 else None

    @cached_property
    def probabilities(self) -> np.ndarray:
        """A column for each class. It requires `has_probabilities`."""
        return _call_without_name_check(self._model.predict_proba, self._X)[:, self._class_order]


def get_model_classes(record: ModelRecord) -> np.ndarray | None:
    """Return the estimator's classes as `record.label_codec` encodes them; None for regression.

    They differ from `classes_` for a model fitted in Python on labels such as "1" or 1.0.
    """
    codec = record.label_codec
    if codec.task == "regression":
        return None
    if codec.task == "one-class" or codec.positive is not None:
        return SIGN_CLASSES
    if codec.task == MULTI_LABEL:
        return record.estimator.classes_
    return np.array(codec.get_classes(list(format_values(record.estimator.classes_))))


def predict_dataset(
    record: ModelRecord, dataset: Dataset, threshold: float | None = None
) -> Predictions:
    """Encode and scale `dataset`, and return the predictions of the model in `record` for it."""
    estimator = copy(record.estimator)
    if hasattr(estimator, "decision_function_shape"):
        estimator.set_params(decision_function_shape="ovr")  # a column for each class
    X = encode_features(dataset.X, record.schema.encoder)
    if record.scaler is not None:
        X = _call_without_name_check(record.scaler.transform, X)
    if (extra_columns := _scale_extra_columns(record, dataset)) is not None:
        enable_feature_padding(estimator, is_base_assumed=False)
        X = sparse.hstack([sparse.csr_matrix(X), extra_columns], "csr")
    return Predictions(estimator, X, get_model_classes(record), threshold)


def _scale_extra_columns(record: ModelRecord, dataset: Dataset) -> sparse.csr_matrix | None:
    """Return the scaled LIBSVM columns that the training file lacked; None if they are ignored.

    As in LIBSVM, they are zero in every support vector, and add to the kernel's distances.
    """
    if dataset.extra_columns is None or record.scaler is None:
        return dataset.extra_columns
    if getattr(record.scaler, "method", None) == "unit":
        return dataset.extra_columns / record.scaler.spread_[0]
    # They were constant in training, and the other scalers map such a column to 0 unless the model
    # is one-class.
    return dataset.extra_columns if record.schema.scales_extra_columns else None


def _call_without_name_check(method: Callable[[Any], Any], X: Any) -> Any:
    """Return `method(X)` with no warning that `X` lacks feature names: the reader matched them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        return method(X)
