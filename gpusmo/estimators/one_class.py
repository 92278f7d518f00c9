"""OneClassSVM."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from gpusmo.estimators.base import Estimator, make_read_only, store_parameters
from gpusmo.estimators.shared_docs import fill_docstring
from gpusmo.estimators.targets import TrainingTargets
from gpusmo.estimators.task import DualSpec
from gpusmo.estimators.validation import check_sample_weight
from gpusmo.model.outputs import SignLabels, SingleValue


@fill_docstring
class OneClassSVM(OutlierMixin, Estimator):
    """Outlier detection, in place of ``sklearn.svm.OneClassSVM``.

    It finds a boundary around the training rows that leaves at most a fraction nu of them outside.
    Among rows that tie on the boundary, the most isolated become outliers first.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    offset_ : ndarray of shape (1,)
        The value of ``score_samples`` on the boundary.
    $model_attributes
    $feature_attributes

    Examples
    --------
    >>> import numpy as np
    >>> from gpusmo import OneClassSVM
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> model = OneClassSVM(nu=0.1, gamma=0.1).fit(X)
    >>> model.predict([[0, 0], [6, 6]])
    array([ 1, -1])
    """

    nu: float

    def __init__(
        self,
        *,
        nu: float = 0.5,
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

    @fill_docstring
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find a boundary around the rows.

        Parameters
        ----------
        $X
        y : None
            Not used.
        $training_weight

        Returns
        -------
        $self

        Examples
        --------
        >>> from gpusmo import OneClassSVM
        >>> OneClassSVM(gamma=0.1).fit([[0], [1], [2], [3]]).support_.tolist()
        [0, 3]
        """
        return self._fit(X, y, sample_weight)

    @fill_docstring
    def decision_function(self, X: Any) -> Any:
        """Return a value for each row that is positive inside the boundary.

        Parameters
        ----------
        $X

        Returns
        -------
        array of shape (n_samples,)
            The values, in the array library of X.

        Examples
        --------
        >>> from gpusmo import OneClassSVM
        >>> model = OneClassSVM(gamma=0.1).fit([[0], [1], [2], [3]])
        >>> model.decision_function([[1.5], [20]]) > 0
        array([ True, False])
        """
        return self._predict_output(X, SingleValue())

    @fill_docstring
    def score_samples(self, X: Any) -> Any:
        """Return ``decision_function`` plus ``offset_``: the weighted sum of kernel values.

        Parameters
        ----------
        $X

        Returns
        -------
        array of shape (n_samples,)
            The scores, in the array library of X. A lower score is more anomalous.

        Examples
        --------
        >>> from gpusmo import OneClassSVM
        >>> model = OneClassSVM(gamma=0.1).fit([[0], [1], [2], [3]])
        >>> model.score_samples([[1.5], [6]]).round(1)
        array([1.6, 0.4])
        """
        return self._predict_output(X, SingleValue(shift=float(self.offset_[0])))

    @fill_docstring
    def predict(self, X: Any) -> Any:
        """Return +1 for each inlier and -1 for each outlier.

        Parameters
        ----------
        $X

        Returns
        -------
        array of shape (n_samples,)
            Integers, in the array library of X.

        Examples
        --------
        >>> from gpusmo import OneClassSVM
        >>> OneClassSVM(gamma=0.1).fit([[0], [1], [2], [3]]).predict([[1.5], [20]])
        array([ 1, -1])
        """
        return self._predict_output(X, SignLabels())

    def _get_dual_spec(self) -> DualSpec:
        return DualSpec("one-class", nu=self.nu)

    def _validate_targets(self, y: Any, sample_weight: Any, row_count: int) -> TrainingTargets:
        return TrainingTargets(np.ones(row_count), check_sample_weight(sample_weight, row_count))

    @property
    def offset_(self) -> np.ndarray:
        return make_read_only(-self.intercept_)
