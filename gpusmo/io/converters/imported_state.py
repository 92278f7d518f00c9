"""The fitted state of an estimator whose model another library trained."""

from dataclasses import replace

import numpy as np

from gpusmo.estimators.base import Estimator
from gpusmo.estimators.fitted_state import FittedState
from gpusmo.model.class_order import reorder_classes
from gpusmo.model.model import Model

# The rounding error that a prediction may add, relative to the coefficients' L1 norm. Float32
# cannot meet it, so the model continues to predict in float64, as in LIBSVM and scikit-learn.
_RELATIVE_ACCURACY = 1e-10


def build_imported_state(
    estimator: Estimator, model: Model, shape: tuple[int, ...], classes: np.ndarray | None
) -> FittedState:
    """Return the state of `estimator` for `model`, whose training data had this `shape`.

    `model.accuracy` is replaced. The `classes` are sorted, since scikit-learn's metrics rely on
    that. The KKT gap and the objective would need the training rows, and are NaN.
    """
    coef_l1_norm = float(np.abs(model.dual_coef).max(axis=0).sum())
    model = replace(model, accuracy=min(_RELATIVE_ACCURACY * coef_l1_norm, estimator.tol / 2))
    if classes is not None:
        order = np.argsort(classes, kind="stable")
        model = reorder_classes(model, order)
        classes = classes[order]
    return FittedState(
        model=model,
        shape=shape,
        device="cpu",
        converged=True,
        kkt_gap=np.full(len(model.intercept), np.nan),
        dual_objective=np.full(len(model.intercept), np.nan),
        iterations=np.zeros(len(model.intercept), np.int64),
        classes=classes,
        class_weights=None if classes is None else np.ones(len(classes)),
    )
