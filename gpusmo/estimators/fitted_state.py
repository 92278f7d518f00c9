"""The state of a fitted estimator, which pickles, model files and searches read and write."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpusmo.estimators.prediction import predict_output
from gpusmo.model.model import Model
from gpusmo.model.outputs import Output
from gpusmo.training.resources import Resources


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedState:
    """The source of every fitted attribute except `n_features_in_` and `feature_names_in_`.

    Those two are attributes of the estimator, where scikit-learn's validation expects them.
    """

    model: Model
    shape: tuple[int, ...]  # of the training data
    device: str  # on which the fit ran
    converged: bool  # whether every problem reached `tol`
    kkt_gap: np.ndarray  # (problems,)
    dual_objective: np.ndarray  # (problems,)
    iterations: np.ndarray  # (problems,)
    classes: np.ndarray | None = None
    class_weights: np.ndarray | None = None
    training_rows: Any = None  # kept only for a callable kernel, which needs them to predict

    def compute_output(
        self, X: Any, output: Output, prepare_input: Callable[[Any], Any], resources: Resources
    ) -> Any:
        """Return `output` for the rows of `X`, in its array library.

        `prepare_input` converts `X` to the model's input: validated rows, or their kernel matrix.
        """
        return predict_output(self.model, prepare_input(X), resources, output, X)
