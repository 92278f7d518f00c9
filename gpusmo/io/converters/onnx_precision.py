"""Selects float32 or float64 for the input of an ONNX model."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from gpusmo.backend import ceil_div
from gpusmo.estimators.prediction import predict_output
from gpusmo.io.converters.libsvm_export import get_center_and_spread
from gpusmo.io.converters.onnx_kernels import NONNEGATIVE_INPUT_KERNELS
from gpusmo.model.model import Model
from gpusmo.model.outputs import Output
from gpusmo.training.resources import Resources

_MAX_PROBE_COUNT = 256  # of support vectors near which the effect of rounding is measured
_MAX_RELATIVE_CHANGE = 1e-4  # of the decision values; it matters where those are far below `tol`


def select_input_dtype(requested: Any, estimator: Any, scaler: Any) -> type:
    """Return the `requested` dtype, or if that is None, float32 where it is accurate enough.

    Raise `ValueError` if float32 is requested and would change the results.
    """
    if requested is not None and np.dtype(requested) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be numpy.float32, numpy.float64 or None; got {requested!r}.")
    if requested is not None and np.dtype(requested) == np.float64:
        return np.float64
    if was_scaled_in_float32(estimator, scaler):
        return np.float32
    if _tolerates_float32(estimator.get_fitted_state().model, scaler, estimator.tol):
        return np.float32
    if requested is not None:
        raise ValueError(
            "Rounding the rows to float32 could change this model's results by more than tol / 2. "
            "Export it for float64 input."
        )
    return np.float64


def was_scaled_in_float32(estimator: Any, scaler: Any) -> bool:
    """Return whether there is a `scaler`, and it gave `estimator` float32 rows in training."""
    if scaler is None:
        return False
    # An imported model's vectors are always float64, but `scale_` may still show the type.
    arrays = estimator.get_fitted_state().model.vectors, getattr(scaler, "scale_", None)
    return any(array is not None and array.dtype == np.float32 for array in arrays)


def _tolerates_float32(model: Model, scaler: Any, tol: float) -> bool:
    """Return whether raw rows near the support vectors can be rounded to float32.

    Each value is perturbed by twice its maximum rounding error, and the decision values compared.
    """
    if model.kernel.is_precomputed:
        return False
    if not len(model.support):
        return True
    rows = model.vectors[:: ceil_div(len(model.support), _MAX_PROBE_COUNT)]
    rows = (rows.toarray() if sparse.issparse(rows) else rows).astype(np.float64)
    center, spread = (0, 1) if scaler is None else get_center_and_spread(scaler, rows.shape[1])
    needs_nonnegative_rows = model.kernel.name in NONNEGATIVE_INPUT_KERNELS
    if needs_nonnegative_rows and np.any(center):
        return False  # a raw value at its column's center could round to a negative scaled value
    with np.errstate(over="ignore", invalid="ignore"):
        raw = center + rows * np.nan_to_num(spread, posinf=0)
        errors = np.fmax(np.abs(raw) * 2.0**-23, np.abs(raw - raw.astype(np.float32))) / spread
    if not np.isfinite(errors).all():
        return False
    errors *= np.random.default_rng(0).choice([-1, 1], rows.shape)
    if model.kernel.is_radial and model.kernel.gamma:
        # The kernel is flat at its own support vector, and steepest one kernel width away.
        error_norms = np.linalg.norm(errors, axis=1, keepdims=True) * model.kernel.scale
        rows = rows + errors / np.where(error_norms > 0, error_norms, 1)
    elif model.kernel.name == "chi2" and model.kernel.gamma:  # whose width depends on the values
        widths = np.sqrt(2 * rows / model.kernel.gamma / rows.shape[1])
        rows = rows + np.where(errors > 0, widths, 0)
    precise_model = replace(model, accuracy=model.accuracy / 100)
    probes = np.vstack([rows, rows + errors])
    if needs_nonnegative_rows:
        probes = np.abs(probes)
    values = predict_output(precise_model, probes, Resources("cpu"), Output(), probes)
    exact, perturbed = np.split(values, 2)
    max_change = min(tol / 2, _MAX_RELATIVE_CHANGE * np.abs(exact).max())
    return bool(np.abs(perturbed - exact).max() <= max_change)
