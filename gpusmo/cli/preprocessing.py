"""Encodes and scales a data set's features."""

from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone

from gpusmo.cli.options import Scaling
from gpusmo.io.encoding import TableEncoder
from gpusmo.io.readers.dataset import Dataset
from gpusmo.io.scaling import FeatureScaler

# `Dataset.X`: a dense or sparse matrix, or an Arrow table if it has categorical columns.
type Features = Any


class Preprocessor(TransformerMixin, BaseEstimator):
    """Applies a clone of `encoder`, then `scaling`. `encoder_` and `scaler_` may each be None."""

    def __init__(self, encoder: TableEncoder | None, scaling: Scaling, task: str) -> None:
        self.encoder = encoder
        self.scaling = scaling
        self.task = task

    def fit(self, X: Features, y: np.ndarray | None = None) -> Self:
        encoder = None if self.encoder is None else clone(self.encoder).fit(X)
        self.encoder_ = encoder
        self.scaler_ = None
        if self.scaling != Scaling.NONE:
            # Standardising an indicator would give a rare category a huge weight.
            scaled_count = len(encoder.medians_) if encoder and encoder.categorical else None
            self.scaler_ = FeatureScaler(self.scaling.value, scaled_count)
            # The labels of one-class data are only for scoring.
            self.scaler_.fit(encode_features(X, encoder), None if self.task == "one-class" else y)
        return self

    def transform(self, X: Features) -> Any:
        X = encode_features(X, self.encoder_)
        return X if self.scaler_ is None else self.scaler_.transform(X)


def copy_number_formats(train: Dataset, encoder: TableEncoder) -> None:
    """Store the number formats of `train` in `encoder`, which was fitted on parsed values."""
    encoder.number_formats_ = list(map(tuple, train.number_formats))


def needs_encoding(X: Features) -> bool:
    """Return whether `X` has categorical columns or missing values."""
    if isinstance(X, np.ndarray):
        return X.dtype.kind == "f" and bool(np.isnan(X.min()))
    return isinstance(X, pa.Table)


def encode_features(X: Features, encoder: Any) -> Any:
    """Return `X` as a numeric matrix. If it already is one, `encoder` is not called."""
    has_categories = encoder is not None and bool(encoder.categorical)
    if has_categories and sparse.issparse(X):
        raise ValueError("The model has categories, which LIBSVM text cannot hold. Give a table.")
    return encoder.transform(X) if has_categories or needs_encoding(X) else X


def take_rows(X: Features, row_indices: np.ndarray) -> Features:
    return X.take(row_indices) if isinstance(X, pa.Table) else X[row_indices]


def get_feature_cells(dataset: Dataset, feature_index: int) -> Any:
    X = dataset.X
    return X.column(feature_index) if isinstance(X, pa.Table) else X[:, feature_index]


def get_numeric_features(dataset: Dataset) -> list[str | int]:
    """Return the name, or else the column number, of each feature that is not categorical."""
    encoder = dataset.schema.encoder
    categorical_indices = encoder.categorical if encoder else ()
    features = dataset.features or []
    return [key for index, key in enumerate(features) if index not in categorical_indices]
