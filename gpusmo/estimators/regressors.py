"""SVR and NuSVR."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import assert_all_finite

from gpusmo.devices import to_numpy
from gpusmo.estimators import diagnostics
from gpusmo.estimators.base import Estimator, store_parameters
from gpusmo.estimators.fitted_state import FittedState
from gpusmo.estimators.shared_docs import fill_docstring
from gpusmo.estimators.targets import TrainingTargets
from gpusmo.estimators.task import DualSpec
from gpusmo.estimators.validation import check_sample_weight, check_target
from gpusmo.model.outputs import SingleValue


class Regressor(RegressorMixin, Estimator):
    """One decision function, whose value is the prediction."""

    C: float

    @fill_docstring
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on real targets.

        Parameters
        ----------
        $X
        $targets
        $training_weight

        Returns
        -------
        $self

        Examples
        --------
        >>> from gpusmo import SVR
        >>> SVR(kernel="linear", C=10).fit([[0], [1], [2]], [0, 2, 4]).coef_.round(2)
        array([[1.9]])
        """
        return self._fit(X, y, sample_weight)

    @fill_docstring
    def predict(self, X: Any) -> Any:
        """Return the estimated target of each row.

        Parameters
        ----------
        $X

        Returns
        -------
        array of shape (n_samples,)
            The estimates, in the array library of X.

        Examples
        --------
        >>> from gpusmo import SVR
        >>> SVR(kernel="linear", C=10).fit([[0], [1], [2]], [0, 2, 4]).predict([[3]]).round(2)
        array([5.8])
        """
        return self._predict_output(X, SingleValue())

    @fill_docstring
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² of ``predict``.

        Parameters
        ----------
        $X
        $targets
        $scoring_weight

        Returns
        -------
        float
            1 for a perfect fit, and 0 for one that is no better than the mean of y.

        Examples
        --------
        >>> from gpusmo import SVR
        >>> X, y = [[0], [1], [2]], [0, 2, 4]
        >>> round(SVR(kernel="linear", C=10).fit(X, y).score(X, y), 4)
        0.9975
        """
        return r2_score(
            to_numpy(y), to_numpy(self.predict(X)), sample_weight=to_numpy(sample_weight)
        )

    def _validate_targets(self, y: Any, sample_weight: Any, row_count: int) -> TrainingTargets:
        values = check_target(self, y, row_count).astype(np.float64)
        assert_all_finite(values, input_name="y")
        return TrainingTargets(values, check_sample_weight(sample_weight, row_count))


@fill_docstring
class SVR(Regressor):
    """Epsilon-support vector regression, in place of ``sklearn.svm.SVR``.

    It minimises the norm of the function, plus C for each unit of error beyond epsilon. Both
    parameters are in the units of the target, so the defaults suit a standard deviation of about 1.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $model_attributes
    $feature_attributes

    See Also
    --------
    NuSVR : Chooses epsilon from a bound on the fraction of errors.
    SVRSearch : Chooses C, gamma and epsilon by cross-validation.

    Examples
    --------
    >>> import numpy as np
    >>> from gpusmo import SVR
    >>> X = np.linspace(0, 6, 100)[:, None]
    >>> model = SVR(C=10, epsilon=0.01).fit(X, np.sin(X[:, 0]))
    >>> model.predict([[np.pi / 2]]).round(1)
    array([1.])
    """

    epsilon: float

    def __init__(
        self,
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
        kernel: str | Callable[[Any, Any], Any] = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        cache_size: float | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _get_dual_spec(self) -> DualSpec:
        return DualSpec("svr", C=self.C, epsilon=self.epsilon)

    def _finalize_state(self, state: FittedState, targets: TrainingTargets) -> FittedState:
        diagnostics.warn_if_constant_model(
            targets.values[targets.weight > 0], self.epsilon, self.tol
        )
        return state


@fill_docstring
class NuSVR(Regressor):
    """Nu-support vector regression, in place of ``sklearn.svm.NuSVR``.

    It chooses the width of the tube in which errors cost nothing, so that at most a fraction nu
    of the rows lie outside. C must be finite.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $model_attributes
    $feature_attributes

    See Also
    --------
    SVR : The same models, with epsilon, the half-width of the tube, as a parameter.

    Examples
    --------
    >>> import numpy as np
    >>> from gpusmo import NuSVR
    >>> X = np.linspace(0, 6, 100)[:, None]
    >>> NuSVR(nu=0.3).fit(X, np.sin(X[:, 0])).predict([[np.pi / 2]]).round(1)
    array([1.])
    """

    nu: float

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: str | Callable[[Any, Any], Any] = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        cache_size: float | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _get_dual_spec(self) -> DualSpec:
        if np.isinf(self.C):
            raise ValueError("NuSVR needs a finite C, since its coefficients sum to C * nu * n.")
        return DualSpec("nu-svr", C=self.C, nu=self.nu)
