"""Conversion of user-supplied data and models for the plots."""

from typing import Any

import numpy as np
from scipy import sparse

from gpusmo.devices import to_numpy
from gpusmo.estimators.pipelines import get_prediction_steps


def to_matrix(X: Any) -> Any:
    """Return a NumPy array, or a CSR matrix that can be indexed by row."""
    return X.tocsr() if sparse.issparse(X) else np.asarray(to_numpy(X))


def count_numeric_columns(X: Any) -> int:
    """Return the number of columns, or 0 for text and tables that only a preprocessor can read."""
    try:
        first_row = to_dense(to_matrix(X[:1] if isinstance(X, list) else X)[:1])
    except (TypeError, ValueError):
        return 0
    return first_row.shape[1] if first_row.ndim == 2 else 0


def to_vector(y: Any) -> np.ndarray:
    return np.asarray(to_numpy(y)).ravel()


def to_dense(rows: Any) -> np.ndarray:
    return np.asarray(rows.toarray() if sparse.issparse(rows) else rows, np.float64)


def unwrap_model(model: Any) -> tuple[list[Any], Any]:
    """Return the scalers and the estimator of a pipeline, a search or a bare estimator."""
    *scalers, estimator = (step for _, step in get_prediction_steps(model))
    return scalers, estimator
