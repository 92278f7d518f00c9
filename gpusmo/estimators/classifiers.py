"""SVC and NuSVC."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score
from sklearn.utils.metaestimators import available_if

from gpusmo.devices import to_numpy
from gpusmo.estimators.base import Estimator, make_read_only, store_parameters
from gpusmo.estimators.shared_docs import fill_docstring
from gpusmo.estimators.targets import ClassTargets
from gpusmo.estimators.task import DualSpec, TrainingTask
from gpusmo.estimators.validation import (
    check_nu_feasible,
    check_sample_weight,
    check_target,
    compute_class_weights,
    encode_labels,
)
from gpusmo.model.outputs import ClassScores, Output, Probabilities, SingleValue, VotedClass


def is_probability_enabled(classifier: Any) -> bool:
    return classifier.probability not in (False, "deprecated")


def _are_known_labels(y: Any, predicted: np.ndarray, classes: np.ndarray) -> bool:
    """Return whether `y` is an array like `predicted`, with only values of `classes`."""
    return (
        type(y) is np.ndarray
        and (y.shape, y.dtype) == (predicted.shape, predicted.dtype)
        and y.dtype.kind in "biufU"
        and bool(np.isin(y, classes).all())
    )


def check_probability_enabled(classifier: Any) -> bool:
    """Return True or raise an `AttributeError` with the reason, as `available_if` expects."""
    if not is_probability_enabled(classifier):
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class Classifier(ClassifierMixin, Estimator):
    """One decision function for each pair of classes, and a vote among them."""

    probability: bool
    class_weight: dict[Any, float] | str | None
    decision_function_shape: str
    break_ties: bool
    random_state: int | np.random.RandomState | None

    @fill_docstring
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train one decision function for each pair of classes.

        Parameters
        ----------
        $X
        $labels
        $training_weight

        Returns
        -------
        $self

        Examples
        --------
        >>> from gpusmo import SVC
        >>> SVC().fit([[0], [1], [4], [5]], ["low", "low", "high", "high"]).classes_.tolist()
        ['high', 'low']
        """
        return self._fit(X, y, sample_weight)

    @fill_docstring
    def decision_function(self, X: Any) -> Any:
        """Return the decision values of each row.

        Parameters
        ----------
        $X

        Returns
        -------
        $class_decisions

        Examples
        --------
        >>> from gpusmo import SVC
        >>> model = SVC(kernel="linear").fit([[0], [2]], [0, 1])
        >>> model.decision_function([[0], [3]]).round(2)
        array([-1.,  2.])
        """
        if len(self.classes_) == 2:
            return self._predict_output(X, SingleValue(factor=-1.0))
        if self.decision_function_shape == "ovr":
            return self._predict_output(X, ClassScores())
        return self._predict_output(X, Output())

    @fill_docstring
    def predict(self, X: Any) -> Any:
        """Return the class with the most one-vs-one votes, for each row.

        Parameters
        ----------
        $X

        Returns
        -------
        array of shape (n_samples,)
            The labels. Numeric labels are in the array library of X, and strings in NumPy.

        Examples
        --------
        >>> from gpusmo import SVC
        >>> SVC().fit([[0], [1], [4], [5]], [0, 0, 1, 1]).predict([[0.5], [6]])
        array([0, 1])
        """
        classes = self.classes_
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        if classes.dtype.kind in "biuf":
            return self._predict_output(X, VotedClass(self.break_ties, classes))
        return classes[to_numpy(self._predict_output(X, VotedClass(self.break_ties)))]

    @available_if(check_probability_enabled)
    @fill_docstring
    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each class. It needs ``probability=True``.

        ``predict`` counts votes, so near a boundary it may not give the most probable class.

        Parameters
        ----------
        $X

        Returns
        -------
        $probabilities

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from gpusmo import SVC
        >>> X, y = load_iris(return_X_y=True)
        >>> model = SVC(probability=True, random_state=0).fit(X, y)
        >>> model.predict_proba(X[:1]).round(1)
        array([[1., 0., 0.]])
        """
        return self._predict_probabilities(X, log=False)

    @available_if(check_probability_enabled)
    @fill_docstring
    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of ``predict_proba``.

        Parameters
        ----------
        $X

        Returns
        -------
        $probabilities

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from gpusmo import SVC
        >>> X, y = load_iris(return_X_y=True)
        >>> model = SVC(probability=True, random_state=0).fit(X, y)
        >>> model.predict_log_proba(X[:1]) > -1
        array([[ True, False, False]])
        """
        return self._predict_probabilities(X, log=True)

    @fill_docstring
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of ``predict``.

        Parameters
        ----------
        $X
        $labels
        $scoring_weight

        Returns
        -------
        float
            The fraction of rows that are predicted correctly.

        Examples
        --------
        >>> from gpusmo import SVC
        >>> SVC().fit([[0], [1], [4], [5]], [0, 0, 1, 1]).score([[0], [5]], [0, 0])
        0.5
        """
        y, predicted = to_numpy(y), to_numpy(self.predict(X))
        # scikit-learn's validation takes a millisecond, which a search pays for every model.
        if sample_weight is None and _are_known_labels(y, predicted, self.classes_):
            return int(np.count_nonzero(y == predicted)) / len(y)
        return accuracy_score(y, predicted, sample_weight=to_numpy(sample_weight))

    def create_training_task(self, X: Any, y: Any, sample_weight: Any) -> TrainingTask:
        task = super().create_training_task(X, y, sample_weight)
        return replace(
            task, calibrates=is_probability_enabled(self), random_state=self.random_state
        )

    def _validate_targets(self, y: Any, sample_weight: Any, row_count: int) -> ClassTargets:
        classes, class_indices = encode_labels(check_target(self, y, row_count))
        return ClassTargets(
            class_indices,
            check_sample_weight(sample_weight, row_count),
            classes=classes,
            class_weights=compute_class_weights(self.class_weight, classes, class_indices),
            class_weight=self.class_weight,
        )

    def _predict_probabilities(self, X: Any, log: bool) -> Any:
        if self._model.sigmoids is None:
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        return self._predict_output(X, Probabilities(log))

    @property
    def classes_(self) -> np.ndarray:
        return cast(np.ndarray, self.get_fitted_state().classes)

    @classes_.setter
    def classes_(self, labels: np.ndarray) -> None:
        """Rename the classes, as assignment does in scikit-learn."""
        self.set_fitted_state(replace(self.get_fitted_state(), classes=np.asarray(labels)))

    @property
    def class_weight_(self) -> np.ndarray:
        return make_read_only(cast(np.ndarray, self.get_fitted_state().class_weights))

    @property
    def n_iter_(self) -> np.ndarray:
        return make_read_only(self.get_fitted_state().iterations)

    @property
    def probA_(self) -> np.ndarray:
        sigmoids = self._model.sigmoids
        return np.empty(0) if sigmoids is None else make_read_only(sigmoids[0])

    @property
    def probB_(self) -> np.ndarray:
        sigmoids = self._model.sigmoids
        return np.empty(0) if sigmoids is None else make_read_only(sigmoids[1])


@fill_docstring
class SVC(Classifier):
    """C-support vector classification, in place of ``sklearn.svm.SVC``.

    It maximises the margin between each pair of classes, with a penalty of C for each unit of
    margin violation. ``C=inf`` is the hard margin.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $class_attributes
    $model_attributes
    $feature_attributes

    See Also
    --------
    NuSVC : The same models, with a bound on the fraction of errors in place of C.
    SVCSearch : Chooses C and gamma by cross-validation.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpusmo import SVC
    >>> X, y = load_iris(return_X_y=True)
    >>> model = SVC(C=10).fit(X, y)
    >>> model.predict(X[[0, 50, 100]])
    array([0, 1, 2])
    >>> model.kkt_gap_ <= model.tol  # for each pair of classes
    array([ True,  True,  True])
    """

    C: float
    solver: str

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: str | Callable[[Any, Any], Any] = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        probability: bool = False,
        class_weight: dict[Any, float] | str | None = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: int | np.random.RandomState | None = None,
        solver: str = "batched",
        cache_size: float | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    def create_training_task(self, X: Any, y: Any, sample_weight: Any) -> TrainingTask:
        return super().create_training_task(X, y, sample_weight).select_solver(self.solver)

    def _get_dual_spec(self) -> DualSpec:
        return DualSpec("c-svc", C=self.C)


@fill_docstring
class NuSVC(Classifier):
    """Nu-support vector classification, in place of ``sklearn.svm.NuSVC``.

    In each pair of classes, at most a fraction nu of the rows violate the margin. So nu can be at
    most twice the smaller class's fraction of the pair's total weight.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $class_attributes
    $model_attributes
    $feature_attributes

    See Also
    --------
    SVC : The same models, with a cost of errors in place of nu.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpusmo import NuSVC
    >>> X, y = load_iris(return_X_y=True)
    >>> NuSVC(nu=0.2).fit(X, y).predict(X[[0, 50, 100]])
    array([0, 1, 2])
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
        probability: bool = False,
        class_weight: dict[Any, float] | str | None = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: int | np.random.RandomState | None = None,
        cache_size: float | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _get_dual_spec(self) -> DualSpec:
        return DualSpec("nu-svc", nu=self.nu)

    def _validate_targets(self, y: Any, sample_weight: Any, row_count: int) -> ClassTargets:
        targets = super()._validate_targets(y, sample_weight, row_count)
        check_nu_feasible(self.nu, targets.values, targets.weight)
        return targets
