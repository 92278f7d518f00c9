"""Prediction with a feature count that differs from the model's, by padding with zero columns.

LIBSVM's text model names only the columns in which some support vector is not zero, so the rows
that it was trained on may have had more. The rows of a sparse file may likewise end early.

If no support vector uses index 0, the indices are assumed to start at 1. That is certain only for
rows that end at the largest index: wider ones could also start with an unused column 0.
"""

from copy import copy
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from gpusmo.estimators.fitted_state import FittedState

# The latest padded copy of each state, so that its support vectors stay prepared on the device.
_padded_states: "WeakKeyDictionary[FittedState, FittedState]" = WeakKeyDictionary()


def enable_feature_padding(estimator: Any, is_base_assumed: bool) -> None:
    """Let the fitted `estimator` accept other feature counts, until it is fitted again.

    `is_base_assumed` says that its index base is a guess, so that wider rows are an error.
    """
    # These attribute names are keys of the pickle format.
    estimator._has_open_width = True
    estimator._is_base_assumed = is_base_assumed


def describe_index_base(max_index: int, feature_count: int) -> str:
    """Return the cause and the remedy of an ambiguous index base, to follow the model's name."""
    return (
        f"uses the indices 1 to {max_index:,}, so the first of {feature_count:,} features may have "
        "index 0 or 1. Pass zero_based=True to load (--index-base 0) if the training file counted "
        "from 0, as dump_svmlight_file does, or else zero_based=False (--index-base 1)."
    )


def match_feature_count(estimator: Any, X: Any) -> tuple[Any, Any]:
    """Return `estimator` and `X`, with the narrower one replaced by a zero-padded copy."""
    shape = np.shape(X)
    if len(shape) != 2 or shape[1] == estimator.n_features_in_:
        return estimator, X
    feature_count = shape[1]
    if feature_count < estimator.n_features_in_:
        return estimator, _pad_columns(X, estimator.n_features_in_) if sparse.issparse(X) else X
    if getattr(estimator, "_is_base_assumed", False):  # absent from pickles of release 0.3
        cause = describe_index_base(estimator.n_features_in_, feature_count)
        raise ValueError(f"This LIBSVM model {cause}")
    padded_estimator = copy(estimator)
    padded_estimator.n_features_in_ = feature_count
    padded_estimator.set_fitted_state(_pad_state(estimator.get_fitted_state(), feature_count))
    return padded_estimator, X


def _pad_state(state: FittedState, feature_count: int) -> FittedState:
    cached_state = _padded_states.get(state)
    if cached_state is not None and cached_state.shape[1] == feature_count:
        return cached_state
    model = state.model
    if not model.kernel.is_precomputed:
        model = replace(model, vectors=_pad_columns(model.vectors, feature_count))
    padded_state = replace(state, model=model, shape=(state.shape[0], feature_count))
    _padded_states[state] = padded_state
    return padded_state


def _pad_columns(matrix: Any, column_count: int) -> sparse.csr_matrix:
    csr = sparse.csr_matrix(matrix)
    return sparse.csr_matrix((csr.data, csr.indices, csr.indptr), (csr.shape[0], column_count))
