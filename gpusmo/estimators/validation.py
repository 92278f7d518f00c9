"""Validation of X, y, weights and kernel matrices. `parameters` validates the parameters.

X is checked here only for its shape and dtype. The executor checks its values, on the device.
"""

import sys
from contextlib import nullcontext
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from gpusmo.backend import Array
from gpusmo.devices import is_on_gpu, to_numpy, unwrap_array
from gpusmo.estimators.diagnostics import warn_user
from gpusmo.training.distributed.dask_arrays import ensure_known_shape, is_dask_matrix

# X is used without conversion if it has one of these dtypes, and is else converted to the first.
NATIVE_DTYPES = [np.float64, np.float32, np.uint8, np.int8, np.int16, np.int32, np.int64, np.bool_]
MAX_CLASS_COUNT = 3000  # 4.5 million class pairs


# Samples


def check_rows(estimator: BaseEstimator, X: Any, reset: bool) -> Any:
    """Return X as a 2-D NumPy, CuPy or Dask array, or a canonical CSR matrix. X is not changed.

    With `reset`, the feature count and names are stored in `estimator`. Otherwise they must match.
    """
    X = unwrap_array(X)
    if is_dask_matrix(X) and (X := ensure_known_shape(X)).size:
        validate_data(estimator, X, reset=reset, skip_check_array=True)
        return X if X.dtype in NATIVE_DTYPES else X.astype(np.float64)
    if is_on_gpu(X):
        if X.ndim != 2 or X.size == 0 or X.dtype.kind not in "biuf":
            raise ValueError(
                f"X must be a 2D array of real numbers with at least one row and column; "
                f"got shape {X.shape} and dtype {X.dtype}."
            )
        validate_data(estimator, X, reset=reset, skip_check_array=True)
        with X.device:
            return X if X.dtype in NATIVE_DTYPES else X.astype(np.float64)
    # Such an array needs no conversion, and `check_array` would take a fifth of a small fit.
    array = _unwrap_numeric_pandas(X)
    is_matrix = type(array) is np.ndarray and array.ndim == 2 and array.size > 0
    if is_matrix and array.dtype in NATIVE_DTYPES:
        _check_features(estimator, X, reset)
        return array
    X = validate_data(
        estimator, X, reset=reset, accept_sparse="csr", dtype=NATIVE_DTYPES, ensure_all_finite=False
    )
    if sparse.issparse(X) and not X.has_canonical_format:
        X = X.astype(np.float64)
        X.sum_duplicates()
    return X


def _unwrap_numeric_pandas(data: Any) -> Any:
    """Return a pandas frame or series with only numeric NumPy dtypes as an array, else `data`."""
    pandas = sys.modules.get("pandas")
    if pandas is None or type(data) not in (pandas.DataFrame, pandas.Series):
        return data
    dtypes = set(data.dtypes.tolist()) if data.ndim == 2 else {data.dtype}
    if dtypes and all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return data.to_numpy(np.result_type(*dtypes))
    return data


def _check_features(estimator: BaseEstimator, X: Any, reset: bool) -> None:
    """Store or compare the feature count and names of `X`.

    scikit-learn's function is called only where names or an error are involved, since it is slow.
    """
    if type(X) is np.ndarray and not hasattr(estimator, "feature_names_in_"):
        if reset:
            estimator.n_features_in_ = X.shape[1]
        if getattr(estimator, "n_features_in_", None) == X.shape[1]:
            return
    validate_data(estimator, X, reset=reset, skip_check_array=True)


def check_kernel_matrix(matrix: Any, expected_shape: tuple[int, int]) -> Array:
    """Return a precomputed kernel, or the result of a callable one, as a dense array of floats."""
    matrix = unwrap_array(matrix)
    if sparse.issparse(matrix):
        matrix = matrix.toarray()
    if not is_on_gpu(matrix):
        matrix = np.asarray(matrix, order="C")
    if matrix.shape != expected_shape:
        raise ValueError(
            f"The kernel matrix has shape {matrix.shape}, but needs a row for each sample and a "
            f"column for each training sample: {expected_shape}. For training it is a square "
            "matrix."
        )
    with matrix.device if is_on_gpu(matrix) else nullcontext():
        return matrix if matrix.dtype == np.float32 else matrix.astype(np.float64, copy=False)


# Targets


def check_target(estimator: BaseEstimator, y: Any, row_count: int) -> np.ndarray:
    """Return `y` as a 1-D NumPy array of length `row_count`."""
    raise_if_target_missing(estimator, y)
    y = _unwrap_numeric_pandas(y)
    if (
        type(y) is np.ndarray
        and y.shape == (row_count,)
        and y.dtype.kind in "biuf"
        and np.isfinite(y).all()
    ):
        return y
    y = column_or_1d(to_numpy(y), warn=True)
    _check_target_length(y, row_count)
    return check_array(y, ensure_2d=False, dtype=None, input_name="y")


def check_target_matrix(y: Any, row_count: int) -> np.ndarray:
    """Return the 2-D `y` as a dense float64 array with the shape (targets, `row_count`)."""
    y = check_array(y.toarray() if sparse.issparse(y) else y, dtype=np.float64, input_name="y")
    _check_target_length(y, row_count)
    return y.T


def raise_if_target_missing(estimator: BaseEstimator, y: Any) -> None:
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")


def _check_target_length(y: np.ndarray, row_count: int) -> None:
    if len(y) != row_count:
        raise ValueError(
            f"Found inconsistent numbers of samples: X has {row_count}, y has {len(y)}."
        )


def encode_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes of `y`, and each row's class index."""
    if y.dtype.kind == "O":
        check_classification_targets(y[:1])
    elif y.dtype.kind == "f" and (y != np.round(y)).any():
        check_classification_targets(y)
    classes, class_indices = _find_classes(y)
    if len(classes) < 2:
        raise ValueError("The number of classes has to be greater than one; got 1 class.")
    if len(classes) > MAX_CLASS_COUNT:
        raise ValueError(
            f"y has {len(classes):,} classes, and the limit is {MAX_CLASS_COUNT:,}. Is it an ID "
            "column, or a quantity for regression (SVR)?"
        )
    return classes, class_indices


def _find_classes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.unique(y, return_inverse=True)` for `y` without NaN, in a third of its time."""
    labels = np.sort(y)
    is_first = np.ones(len(y), bool)
    is_first[1:] = labels[1:] != labels[:-1]
    classes = labels[is_first]
    return classes, classes.searchsorted(y)


# Weights


def check_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    """Return a non-negative float64 weight for each row. At least one is positive."""
    if sample_weight is None:
        return np.ones(row_count)
    weight = np.asarray(to_numpy(sample_weight), np.float64)
    if weight.ndim == 0:
        weight = np.full(row_count, weight)
    if weight.shape != (row_count,):
        raise ValueError(f"sample_weight has shape {weight.shape}, but X has {row_count} rows.")
    weight = _clip_negative_weights(weight, "sample_weight")
    if not weight.any():
        raise ValueError("Every sample weight is zero or negative. At least one must be positive.")
    return weight


def compute_class_weights(
    class_weight: dict[Any, float] | str | None, classes: np.ndarray, class_indices: np.ndarray
) -> np.ndarray:
    """Return the factor that `class_weight` gives each class, as in scikit-learn's SVC."""
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str):
        class_sizes = np.bincount(class_indices, minlength=len(classes))
        return len(class_indices) / (np.count_nonzero(class_sizes) * np.maximum(class_sizes, 1))
    labels = classes.tolist()
    # A key may name a class that this fold lacks. If a class also has no key, it is likely a typo.
    unweighted_labels = [label for label in labels if label not in class_weight]
    unknown_labels = class_weight.keys() - set(labels)
    if unweighted_labels and unknown_labels:
        raise ValueError(
            f"class_weight names {sorted(unknown_labels, key=str)}, which y does not have, and has "
            f"no weight for {unweighted_labels}."
        )
    weights = np.array([class_weight.get(label, 1) for label in labels], float)
    return _clip_negative_weights(weights, "class_weight")


def _clip_negative_weights(weight: np.ndarray, parameter_name: str) -> np.ndarray:
    if not np.isfinite(weight).all():
        raise ValueError(f"{parameter_name} contains NaN or infinity.")
    if (weight < 0).any():
        warn_user(
            f"{parameter_name} has negative values, which count as zero: their rows are left out."
        )
    return np.maximum(weight, 0)


def check_weighted_class_count(class_indices: np.ndarray, weight: np.ndarray) -> None:
    class_count = np.count_nonzero(np.bincount(class_indices, weight))
    if class_count < 2:
        raise ValueError(
            "At least two classes need a positive total of sample_weight * class_weight; "
            f"got {class_count}."
        )


def check_nu_feasible(nu: float, class_indices: np.ndarray, weight: np.ndarray) -> None:
    """Check that in every class pair, each class has at least `nu` / 2 of the pair's weight."""
    class_totals = np.bincount(class_indices, weight)
    min_total = class_totals[class_totals > 0].min()
    max_nu = 2 * min_total / (min_total + class_totals.max())
    if nu > max_nu * (1 + 1e-12):
        # Round down to four significant digits, so that the value in the message is feasible.
        decimals = 3 - int(np.floor(np.log10(max_nu)))
        rounded_max_nu = np.floor(max_nu * (1 + 1e-12) * 10**decimals) / 10**decimals
        raise ValueError(
            f"The specified nu is infeasible: nu={nu:g}, but with classes this unequal the largest "
            f"is {rounded_max_nu:g}. Lower nu, or use class_weight='balanced'."
        )
