"""OneVsRestSVC and MultiOutputSVR: a decision function for each target, solved in one batch."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from gpusmo.devices import to_numpy
from gpusmo.estimators import diagnostics
from gpusmo.estimators.base import Estimator, make_read_only
from gpusmo.estimators.classifiers import SVC, check_probability_enabled, is_probability_enabled
from gpusmo.estimators.fitted_state import FittedState
from gpusmo.estimators.regressors import SVR, Regressor
from gpusmo.estimators.shared_docs import fill_docstring
from gpusmo.estimators.targets import MultiTargets, TrainingTargets
from gpusmo.estimators.task import TrainingTask
from gpusmo.estimators.validation import (
    check_sample_weight,
    check_target,
    check_target_matrix,
    compute_class_weights,
    encode_labels,
    raise_if_target_missing,
)
from gpusmo.model.model import Model
from gpusmo.model.outputs import ArgMaxClass, Indicators, Output, SingleValue, StackProbabilities

_SATURATING_LOG_ODDS = 1000.0  # makes a probability exactly 0 or 1
_BINARY_CLASSES = np.arange(2)


class StackedEstimator(Estimator):
    """Its model is a stack with one function for each target, over all their support vectors."""

    @property
    def estimators_(self) -> list[Any]:
        return [self._extract_estimator(index) for index in range(len(self.intercept_))]

    @property
    def dual_coef_(self) -> Any:
        return self._format_matrix(self._model.dual_coef[:, 0])

    @property
    def intercept_(self) -> np.ndarray:
        return make_read_only(self._model.intercept[:, 0])

    @property
    def n_iter_(self) -> np.ndarray:
        return make_read_only(self.get_fitted_state().iterations)

    @abstractmethod
    def _extract_estimator(self, target_index: int) -> Estimator:
        """Return the model of one target as an ordinary estimator."""

    def _extract_model(self, target_index: int, vector_indices: np.ndarray) -> Model:
        """Return the model of one target, with only the support vectors `vector_indices`."""
        stack = self._model
        return replace(
            stack,
            support=stack.support[vector_indices],
            vectors=stack.vectors if stack.kernel.is_precomputed else stack.vectors[vector_indices],
            counts=np.array([len(vector_indices)], np.int32),
            dual_coef=stack.dual_coef[target_index][:, vector_indices],
            intercept=stack.intercept[target_index],
        )

    def _create_fitted_estimator(
        self, estimator_class: type[Estimator], target_index: int, **state_fields: Any
    ) -> Estimator:
        """Return an estimator with the fitted state of one target, updated by `state_fields`."""
        estimator = estimator_class(**self.get_params())
        for name in {"n_features_in_", "feature_names_in_"} & vars(self).keys():
            setattr(estimator, name, getattr(self, name))
        state = self.get_fitted_state()
        entry = slice(target_index, target_index + 1)
        # `state.converged` covers all targets. The fit's `tol` is twice the model's `accuracy`.
        converged = state.converged or bool(state.kkt_gap[target_index] <= 2 * state.model.accuracy)
        target_state = replace(
            state,
            converged=converged,
            kkt_gap=state.kkt_gap[entry],
            dual_objective=state.dual_objective[entry],
            iterations=state.iterations[entry],
            **state_fields,
        )
        estimator.set_fitted_state(target_state)
        return estimator


def _convert_to_host(y: Any) -> Any:
    """Return `y` as a NumPy array, unless it is a SciPy sparse matrix."""
    return y if sparse.issparse(y) else np.asarray(to_numpy(y))


@fill_docstring
class OneVsRestSVC(ClassifierMixin, StackedEstimator):
    """One SVC for each label against the rest, in place of ``OneVsRestClassifier(SVC(...))``.

    All labels are solved in one batch, which computes each kernel row once. Each is a problem
    with the classes 0 and 1, so those are the keys of a ``class_weight`` dict.
    ``decision_function_shape`` and ``break_ties`` have no effect.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted; or the column indices of an indicator matrix.
    multilabel_ : bool
        Whether y was an indicator matrix.
    sparse_output_ : bool
        Whether y was sparse. If so, ``predict`` returns a sparse matrix too.
    $stack_attributes
    $feature_attributes

    See Also
    --------
    SVC : One function for each pair of classes, which is faster where a row has one class.

    Examples
    --------
    >>> from gpusmo import OneVsRestSVC
    >>> X, labels = [[0], [1], [4], [5]], [[1, 0], [1, 1], [0, 1], [0, 0]]
    >>> OneVsRestSVC(C=100).fit(X, labels).predict([[1], [5]])
    array([[1, 1],
           [0, 0]])
    """

    __init__ = SVC.__init__
    _get_dual_spec = SVC._get_dual_spec
    class_weight: dict[Any, float] | str | None
    random_state: int | np.random.RandomState | None
    solver: str

    @fill_docstring
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train one decision function for each label.

        Parameters
        ----------
        $X
        y : array of shape (n_samples,), or array or sparse matrix of shape (n_samples, n_classes)
            Each row's label, or a matrix with 1 for each label that a row has and 0 elsewhere.
        $training_weight

        Returns
        -------
        $self

        Examples
        --------
        >>> from gpusmo import OneVsRestSVC
        >>> OneVsRestSVC().fit([[0], [3], [6]], ["a", "b", "c"]).intercept_.shape
        (3,)
        """
        self._fit(X, y, sample_weight)
        self.sparse_output_ = sparse.issparse(y)
        return self

    @fill_docstring
    def decision_function(self, X: Any) -> Any:
        """Return each label's decision value, which is positive for that label.

        Parameters
        ----------
        $X

        Returns
        -------
        array of shape (n_samples, n_classes), or (n_samples,) for two classes
            In the array library of X. For two classes it is the second class's value.

        Examples
        --------
        >>> from gpusmo import OneVsRestSVC
        >>> OneVsRestSVC(C=10).fit([[0], [3], [6]], [0, 1, 2]).decision_function([[3]]).round(1)
        array([[-1.,  1., -1.]])
        """
        return self._predict_output(X, SingleValue() if len(self.intercept_) == 1 else Output())

    @fill_docstring
    def predict(self, X: Any) -> Any:
        """Return the label with the largest decision value, or indicators of the positive ones.

        Parameters
        ----------
        $X

        Returns
        -------
        array of shape (n_samples,), or (n_samples, n_classes) if ``multilabel_``
            Numeric labels are in the array library of X, strings in NumPy, and sparse results in
            SciPy.

        Examples
        --------
        >>> from gpusmo import OneVsRestSVC
        >>> OneVsRestSVC(C=10).fit([[0], [3], [6]], [0, 1, 2]).predict([[2.5], [7]])
        array([1, 2])
        """
        if self.multilabel_:
            indicators = self._predict_output(X, Indicators())
            return sparse.csr_matrix(to_numpy(indicators)) if self.sparse_output_ else indicators
        if self.classes_.dtype.kind in "biuf":
            return self._predict_output(X, ArgMaxClass(self.classes_))
        return self.classes_[to_numpy(self._predict_output(X, ArgMaxClass()))]

    @available_if(check_probability_enabled)
    @fill_docstring
    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each label. It needs ``probability=True``.

        A row's probabilities sum to 1 unless ``multilabel_``.

        Parameters
        ----------
        $X

        Returns
        -------
        $probabilities

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from gpusmo import OneVsRestSVC
        >>> X, y = load_iris(return_X_y=True)
        >>> OneVsRestSVC(probability=True, random_state=0).fit(X, y).predict_proba(X[:1]).round()
        array([[1., 0., 0.]])
        """
        if self._model.sigmoids is None:
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        return self._predict_output(X, StackProbabilities(exclusive=not self.multilabel_))

    @fill_docstring
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of ``predict``.

        Parameters
        ----------
        $X
        y : array or sparse matrix
            As for ``fit``.
        $scoring_weight

        Returns
        -------
        float
            The fraction of rows whose labels are all predicted correctly.

        Examples
        --------
        >>> from gpusmo import OneVsRestSVC
        >>> OneVsRestSVC(C=10).fit([[0], [3], [6]], [0, 1, 2]).score([[0], [6]], [0, 0])
        0.5
        """
        return accuracy_score(
            to_numpy(y), to_numpy(self.predict(X)), sample_weight=to_numpy(sample_weight)
        )

    @property
    def classes_(self) -> np.ndarray:
        classes = self.get_fitted_state().classes
        return np.arange(len(self.intercept_)) if classes is None else classes

    @property
    def multilabel_(self) -> bool:
        return self.get_fitted_state().classes is None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def create_training_task(self, X: Any, y: Any, sample_weight: Any) -> TrainingTask:
        task = super().create_training_task(X, y, sample_weight).select_solver(self.solver)
        return replace(
            task, calibrates=is_probability_enabled(self), random_state=self.random_state
        )

    def _validate_targets(self, y: Any, sample_weight: Any, row_count: int) -> MultiTargets:
        if isinstance(self.class_weight, dict) and self.class_weight.keys() - {0, 1}:
            raise ValueError(
                f"class_weight has the keys {list(self.class_weight)}, but they must be 1 for a "
                "label and 0 for the rest. To weigh classes, pass sample_weight."
            )
        raise_if_target_missing(self, y)
        y = _convert_to_host(y)
        classes = None
        if y.ndim == 2 and y.shape[1] > 1:
            indicators = check_target_matrix(y, row_count)
            if len(invalid_values := np.setdiff1d(indicators, _BINARY_CLASSES)):
                raise ValueError(
                    "A y with several columns must hold only 0 and 1, but it has "
                    f"{invalid_values[0]:g}. MultiLabelBinarizer makes such a matrix from lists of "
                    "labels."
                )
            has_label = indicators > 0
        else:
            classes, class_indices = encode_labels(check_target(self, y, row_count))
            has_label = class_indices == _get_positive_classes(len(classes))[:, None]
        class_weights = np.array(
            [compute_class_weights(self.class_weight, _BINARY_CLASSES, row) for row in has_label]
        )
        weight = check_sample_weight(sample_weight, row_count)
        return MultiTargets(np.where(has_label, 1.0, -1.0), weight, classes, class_weights)

    def _finalize_state(self, state: FittedState, targets: TrainingTargets) -> FittedState:
        """Give a label that all rows have the decision value 1, and one that no row has 0."""
        has_weight = targets.weight > 0
        has_positives = ((targets.values > 0) & has_weight).any(axis=1)
        has_negatives = ((targets.values < 0) & has_weight).any(axis=1)
        is_constant = ~(has_positives & has_negatives)
        if not is_constant.any():
            return state
        if state.classes is None:
            constant_labels = np.flatnonzero(is_constant)
            absent_value = 0.0
        else:
            constant_labels = state.classes[_get_positive_classes(len(state.classes))[is_constant]]
            # Among exclusive classes, 0 would exceed every negative decision value.
            absent_value = -_SATURATING_LOG_ODDS
        diagnostics.warn_user(
            f"{len(constant_labels)} label(s), such as {constant_labels[:1].tolist()[0]!r}, are on "
            "all training rows with a positive weight or on none, so their prediction is constant."
        )
        model = state.model
        is_always_present = has_positives[is_constant]
        model.intercept[is_constant, 0] = np.where(is_always_present, 1, absent_value)
        if model.sigmoids is not None:
            model.sigmoids[0, is_constant] = 0
            model.sigmoids[1, is_constant] = np.where(
                is_always_present, -_SATURATING_LOG_ODDS, _SATURATING_LOG_ODDS
            )
        return state

    def _extract_estimator(self, target_index: int) -> Estimator:
        # The model of an SVC is positive for its first class, whose support vectors come first.
        coef = self._model.dual_coef[target_index, 0]
        sigmoids = self._model.sigmoids
        indices_by_class = np.flatnonzero(coef < 0), np.flatnonzero(coef > 0)
        model = self._extract_model(target_index, np.concatenate(indices_by_class))
        model = replace(
            model,
            counts=np.array([len(indices) for indices in indices_by_class], np.int32),
            dual_coef=-model.dual_coef,
            intercept=-model.intercept,
            sigmoids=None if sigmoids is None else sigmoids[:, [target_index]] * [[1], [-1]],
        )
        class_weights = self.get_fitted_state().class_weights
        assert class_weights is not None
        return self._create_fitted_estimator(
            SVC,
            target_index,
            model=model,
            classes=_BINARY_CLASSES,
            class_weights=class_weights[target_index],
        )


def _get_positive_classes(class_count: int) -> np.ndarray:
    """Return the class index of each one-vs-rest function. Two classes need only one function."""
    return np.array([1]) if class_count == 2 else np.arange(class_count)


@fill_docstring
class MultiOutputSVR(RegressorMixin, StackedEstimator):
    """One SVR for each column of y, in place of ``MultiOutputRegressor(SVR(...))``.

    All columns are solved in one batch, which computes each kernel row once. They share C and
    epsilon, so they should have similar scales; ``TransformedTargetRegressor`` can scale them.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $stack_attributes
    $feature_attributes

    See Also
    --------
    SVR : For one target.

    Examples
    --------
    >>> from gpusmo import MultiOutputSVR
    >>> X, y = [[0], [1], [2]], [[0, 4], [2, 2], [4, 0]]
    >>> MultiOutputSVR(kernel="linear", C=10).fit(X, y).coef_.round(2)
    array([[ 1.9],
           [-1.9]])
    """

    __init__ = SVR.__init__
    _get_dual_spec = SVR._get_dual_spec
    score = Regressor.score
    epsilon: float

    @fill_docstring
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train one function for each column of y.

        Parameters
        ----------
        $X
        y : array of shape (n_samples, n_targets)
            Real targets.
        $training_weight

        Returns
        -------
        $self

        Examples
        --------
        >>> from gpusmo import MultiOutputSVR
        >>> len(MultiOutputSVR().fit([[0], [1]], [[0, 4, 1], [2, 2, 0]]).estimators_)
        3
        """
        return self._fit(X, y, sample_weight)

    @fill_docstring
    def predict(self, X: Any) -> Any:
        """Return the estimated targets of each row.

        Parameters
        ----------
        $X

        Returns
        -------
        array of shape (n_samples, n_targets)
            The estimates, in the array library of X.

        Examples
        --------
        >>> from gpusmo import MultiOutputSVR
        >>> X, y = [[0], [1], [2]], [[0, 4], [2, 2], [4, 0]]
        >>> MultiOutputSVR(kernel="linear", C=10).fit(X, y).predict([[3]]).round(1)
        array([[ 5.8, -1.8]])
        """
        return self._predict_output(X, Output())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.single_output = False
        return tags

    def _validate_targets(self, y: Any, sample_weight: Any, row_count: int) -> MultiTargets:
        raise_if_target_missing(self, y)
        y = _convert_to_host(y)
        if y.ndim != 2:
            raise ValueError(f"y has shape {y.shape}, but needs a column for each target. Use SVR.")
        values = check_target_matrix(y, row_count)
        return MultiTargets(values, check_sample_weight(sample_weight, row_count))

    def _finalize_state(self, state: FittedState, targets: TrainingTargets) -> FittedState:
        values = targets.values[:, targets.sample_weight > 0]
        value_ranges = np.ptp(values, axis=1)
        narrowest_index = np.where(value_ranges > 0, value_ranges, np.inf).argmin()
        diagnostics.warn_if_constant_model(values[narrowest_index], self.epsilon, self.tol)
        return state

    def _extract_estimator(self, target_index: int) -> Estimator:
        vector_indices = np.flatnonzero(self._model.dual_coef[target_index])
        model = self._extract_model(target_index, vector_indices)
        return self._create_fitted_estimator(SVR, target_index, model=model)
