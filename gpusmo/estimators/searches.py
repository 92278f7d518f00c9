"""SVCSearch and SVRSearch: GridSearchCV's results, from batches that share their kernel values."""

from collections.abc import Callable, Collection, Sequence
from time import perf_counter
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin, MetaEstimatorMixin, RegressorMixin, is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from gpusmo.devices import to_numpy
from gpusmo.estimators.base import Estimator, store_parameters
from gpusmo.estimators.classifiers import SVC, NuSVC, check_probability_enabled
from gpusmo.estimators.parameters import ParameterError, get_kernel_class
from gpusmo.estimators.pickling import VersionedEstimator
from gpusmo.estimators.pipelines import get_prediction_steps
from gpusmo.estimators.regressors import SVR, NuSVR
from gpusmo.estimators.search.candidates import ParameterGrid, split_params, validate_grids
from gpusmo.estimators.search.cross_validation import cross_validate
from gpusmo.estimators.search.folds import (
    build_pipeline,
    clone_preprocessor,
    generate_splits,
    make_indexable,
)
from gpusmo.estimators.search.grid_edge import warn_if_on_grid_edge
from gpusmo.estimators.search.scoring import (
    Scorer,
    compute_ranking_scores,
    compute_scores,
    get_metric_names,
    requires_probabilities,
)
from gpusmo.estimators.shared_docs import fill_docstring
from gpusmo.estimators.validation import check_sample_weight, check_target, encode_labels

# For each tuned parameter of an estimator, the search's parameter that lists its values.
_LIST_PARAMETERS = {"C": "Cs", "epsilon": "epsilons", "gamma": "gammas", "nu": "nus"}
_DEFAULT_COSTS = 0.1, 1, 10, 100
_DEFAULT_EPSILONS = (0.1,)


def _check_probability_scorers(scoring: Any, estimator: Estimator) -> None:
    """Raise `ValueError` if `scoring` needs probabilities and `estimator` has none."""
    if hasattr(estimator, "predict_proba"):
        return
    scorers = list(scoring.values()) if isinstance(scoring, dict) else scoring
    for scorer in scorers if isinstance(scorers, list | tuple | set) else [scorers]:
        if requires_probabilities(scorer):
            raise ValueError(f"The scorer {scorer!r} needs probability=True (--probability).")


class BaseSearch(MetaEstimatorMixin):
    """The base of both searches. It precedes their mixins, so that its `score` overrides theirs."""

    _estimator_class: ClassVar[type[Estimator]]
    _nu_estimator_class: ClassVar[type[Estimator]]  # which `nus` selects
    _non_nu_defaults: ClassVar[dict[str, Any]]  # of the search's parameters that it has no use for
    cv: Any
    scoring: Any
    refit: Any
    kernel: Any
    preprocessor: Any = None  # absent from older pickles
    params: Any = None  # absent from older pickles
    nus: Any = None  # absent from older pickles

    @fill_docstring
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Score every candidate of the grid on every split, and fit the best one on all rows.

        Parameters
        ----------
        $X
        $labels_or_targets
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row, in training and in scoring.
        groups : array-like of shape (n_samples,), default=None
            The group of each row, for a splitter such as ``GroupKFold``.

        Returns
        -------
        $self

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from gpusmo import SVCSearch
        >>> X, y = load_iris(return_X_y=True)
        >>> SVCSearch(Cs=[0.01, 1], gammas=[0.1]).fit(X, y).best_params_
        {'C': 1, 'gamma': 0.1}
        """
        self._reset_fitted_attributes()
        try:
            y = None if y is None else np.asarray(to_numpy(y))
            self._run_search(X, y, sample_weight, groups)
        except BaseException:
            self._reset_fitted_attributes()
            raise
        return self

    @fill_docstring
    def predict(self, X: Any) -> Any:
        """Return the predictions of ``best_estimator_``.

        Parameters
        ----------
        $X

        Returns
        -------
        array of shape (n_samples,)
            A label or an estimated target for each row.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from gpusmo import SVCSearch
        >>> X, y = load_iris(return_X_y=True)
        >>> SVCSearch(Cs=[1, 10], gammas=[0.1]).fit(X, y).predict(X[[0, 50, 100]])
        array([0, 1, 2])
        """
        return self._get_best_estimator().predict(X)

    @fill_docstring
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the score of ``best_estimator_`` by ``scoring``.

        Parameters
        ----------
        $X
        $labels_or_targets
        $scoring_weight

        Returns
        -------
        float
            The score. Of several, it is the one that ``refit`` names, or else the first.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from gpusmo import SVCSearch
        >>> X, y = load_iris(return_X_y=True)
        >>> search = SVCSearch(Cs=[1], gammas=[0.1], scoring="f1_macro").fit(X, y)
        >>> round(search.score(X, y), 2)
        0.98
        """
        estimator = self._get_best_estimator()
        scores = compute_scores(self.scorer_, estimator, X, y, sample_weight)
        return scores.get(self._refit_metric, next(iter(scores.values())))

    def get_metadata_routing(self) -> Any:
        """Return the metadata that the methods request. ``fit`` requests what the splitter does.

        Returns
        -------
        sklearn.utils.metadata_routing.MetadataRequest
            The requests, for scikit-learn's meta-estimators.

        Examples
        --------
        >>> from sklearn.model_selection import GroupKFold
        >>> from gpusmo import SVCSearch
        >>> SVCSearch(cv=GroupKFold(3)).get_metadata_routing().fit.requests["groups"]
        True
        """
        routing = super().get_metadata_routing()
        if routing.fit.requests.get("groups") is None:
            requested = get_routing_for_object(self.cv).split.requests.get("groups", False)
            routing.fit.add_request(param="groups", alias=requested)
        return routing

    @property
    def scorer_(self) -> Scorer:
        # It is not stored: its class is private to scikit-learn, and would end up in pickles.
        check_is_fitted(self)
        return check_scoring(self._create_estimator(), self.scoring)

    @property
    def n_iter_(self) -> Any:
        return get_prediction_steps(self._get_best_estimator())[-1][1].n_iter_

    def __sklearn_tags__(self) -> Any:
        estimator = self._estimator_class(kernel=self.kernel)
        tags = get_tags(estimator)
        if self.preprocessor is not None:
            tags.input_tags = get_tags(build_pipeline(self.preprocessor, estimator)).input_tags
        return tags

    def _reset_fitted_attributes(self) -> None:
        for name in [name for name in self.__dict__ if name.endswith("_") and name[0] != "_"]:
            delattr(self, name)

    def _run_search(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        self._check_nu_parameters()
        estimator = self._create_fold_estimator()
        grids = [self._complete_grid(grid) for grid in validate_grids(self.params, estimator)]
        scorer = check_scoring(estimator, self.scoring)
        _check_probability_scorers(self.scoring, estimator)
        if isinstance(self.scoring, list | tuple | set | dict):
            self._check_refit(self.scoring)
        X = make_indexable(X)
        y, sample_weight = self._check_data(X, y, sample_weight)

        def score_fold(model: Any, X_test: Any, test_indices: np.ndarray) -> dict[str, float]:
            test_weight = None if sample_weight is None else sample_weight[test_indices]
            return compute_scores(scorer, model, X_test, y[test_indices], test_weight)

        splitter = check_cv(self.cv, y, classifier=is_classifier(self))
        splits = generate_splits(splitter, X, y, groups)
        self.cv_results_ = cross_validate(
            estimator,
            grids,
            X,
            y,
            splits,
            score_fold,
            preprocessor=self.preprocessor,
            sample_weight=sample_weight,
        )
        self.n_splits_ = len(splits)
        self.multimetric_ = "mean_test_score" not in self.cv_results_
        if self.multimetric_:  # the metric names of a callable are known only after calling it
            self._check_refit(get_metric_names(self.cv_results_))
        if self.refit or not self.multimetric_:
            self._select_best_candidate()
        if self.refit:
            start_time = perf_counter()
            self.best_estimator_ = self._fit_best_estimator(X, y, sample_weight)
            self.refit_time_ = perf_counter() - start_time

    def _check_data(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the validated `y` and `sample_weight`, and record the features and classes.

        Only the length of `X` is checked, since a preprocessor may accept any container.
        """
        validate_data(self, X, skip_check_array=True)
        y = check_target(self, y, X.shape[0] if hasattr(X, "shape") else len(X))
        if is_classifier(self):
            self.classes_ = encode_labels(y)[0]
        return y, None if sample_weight is None else check_sample_weight(sample_weight, len(y))

    def _fit_best_estimator(self, X: Any, y: np.ndarray, sample_weight: np.ndarray | None) -> Any:
        preprocessor_params, estimator_params = split_params(self.best_params_)
        preprocessor = clone_preprocessor(self.preprocessor, preprocessor_params)
        estimator = self._create_estimator(**estimator_params)
        if preprocessor is None:
            return estimator.fit(X, y, sample_weight)
        estimator.fit(preprocessor.fit_transform(X, y), y, sample_weight)
        return build_pipeline(preprocessor[0], estimator)

    def _create_estimator(self, **params: Any) -> Any:
        """Return an unfitted estimator with the search's fixed parameters, updated by `params`."""
        estimator = (self._estimator_class if self.nus is None else self._nu_estimator_class)()
        search_params = self.get_params(deep=False)
        fixed_names = search_params.keys() & estimator.get_params(deep=False).keys()
        return estimator.set_params(**{name: search_params[name] for name in fixed_names} | params)

    def _check_nu_parameters(self) -> None:
        """Raise `ParameterError` if `nus` is given beside a parameter that it would override."""
        if self.nus is None:
            return
        for name, default in self._non_nu_defaults.items():
            if not np.array_equal(getattr(self, name), default):
                raise ParameterError(
                    f"nus selects {self._nu_estimator_class.__name__}, to which {name} does not "
                    f"apply. Drop {name} or nus."
                )

    def _create_fold_estimator(self) -> Estimator:
        """Return the estimator that is cross-validated."""
        return self._create_estimator()

    def _complete_grid(self, grid: ParameterGrid) -> ParameterGrid:
        """Return `grid`, with `Cs`, `gammas`, `epsilons` and `nus` for the parameters it lacks."""
        completed = dict(grid)
        kernels = grid.get("kernel", [self.kernel])
        has_gamma = any("gamma" in get_kernel_class(kernel).parameters for kernel in kernels)
        estimator_params = self._create_estimator().get_params(deep=False)
        for name, list_name in _LIST_PARAMETERS.items():
            if name in grid or name not in estimator_params or (name == "gamma" and not has_gamma):
                continue
            values = getattr(self, list_name)
            if values is not None or name != "gamma":
                values = np.atleast_1d(np.asarray(values, object)).tolist()
                if not values:
                    raise ParameterError(f"{list_name} is empty; it needs at least one value.")
            completed[name] = values
        return completed

    def _check_refit(self, metrics: Collection[str]) -> None:
        if self.refit and not callable(self.refit) and self.refit not in metrics:
            raise ValueError(f"With several scorers, refit must name one; got {self.refit!r}.")

    def _select_best_candidate(self) -> None:
        """Set the `best_` attributes that need no refit."""
        results = self.cv_results_
        if callable(self.refit):
            self.best_index_ = int(self.refit(results))
        else:
            metric = self._refit_metric
            self.best_index_ = int(results[f"rank_test_{metric}"].argmin())
            self.best_score_ = float(results[f"mean_test_{metric}"][self.best_index_])
            scores = compute_ranking_scores(results, metric)
            warn_if_on_grid_edge(results["params"], scores, self.best_index_)
        self.best_params_ = results["params"][self.best_index_]

    @property
    def _refit_metric(self) -> str:
        return self.refit if self.multimetric_ else "score"

    def _get_best_estimator(self) -> Any:
        check_is_fitted(self)
        if not self.refit:
            raise AttributeError("With refit=False there is no model. Fit one with best_params_.")
        return self.best_estimator_


@fill_docstring
class SVCSearch(BaseSearch, ClassifierMixin, VersionedEstimator):
    """Cross-validated ``SVC``, over all combinations of C, gamma and further parameters.

    It gives the results of ``GridSearchCV``, but solves all values of C and all class weights for
    one kernel together, on shared kernel values. Folds that see the same rows share them too.
    ``max_time`` applies to the grid, and again to the refit. With ``nus`` it tunes ``NuSVC``, with
    nu in place of C.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $search_attributes
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    $feature_attributes

    See Also
    --------
    SVC : The estimator that is tuned.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpusmo import SVCSearch
    >>> X, y = load_iris(return_X_y=True)
    >>> search = SVCSearch(Cs=[0.01, 1], gammas=[0.001, 0.1]).fit(X, y)
    >>> search.best_params_, round(search.best_score_, 2)
    ({'C': 1, 'gamma': 0.1}, 0.98)

    With a scaler that is fitted within each fold, and two kernels:

    >>> from sklearn.preprocessing import StandardScaler
    >>> kernels = {"kernel": ["linear", "rbf"]}
    >>> search = SVCSearch([1], [0.001], preprocessor=StandardScaler(), params=kernels).fit(X, y)
    >>> search.cv_results_["params"]
    [{'C': 1, 'kernel': 'linear'}, {'C': 1, 'gamma': 0.001, 'kernel': 'rbf'}]
    >>> list(search.best_estimator_.named_steps)
    ['preprocessor', 'svm']

    Over nu:

    >>> SVCSearch(nus=[0.2, 0.9], gammas=[0.1]).fit(X, y).best_estimator_
    NuSVC(gamma=0.1, nu=0.2)
    """

    _estimator_class = SVC
    _nu_estimator_class = NuSVC
    _non_nu_defaults: ClassVar = {"Cs": _DEFAULT_COSTS, "solver": "batched"}
    probability: bool

    def __init__(
        self,
        Cs: Sequence[float] = _DEFAULT_COSTS,
        gammas: Sequence[float | str] | None = None,
        *,
        nus: Sequence[float] | None = None,
        preprocessor: Any = None,
        params: ParameterGrid | Sequence[ParameterGrid] | None = None,
        cv: Any = 5,
        scoring: Any = None,
        refit: bool | str | Callable[[dict[str, Any]], int] = True,
        kernel: str | Callable[[Any, Any], Any] = "rbf",
        degree: int = 3,
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        probability: bool = False,
        class_weight: dict[Any, float] | str | None = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        solver: str = "batched",
        cache_size: float | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    @fill_docstring
    def decision_function(self, X: Any) -> Any:
        """Return the decision values of ``best_estimator_``.

        Parameters
        ----------
        $X

        Returns
        -------
        $class_decisions

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from gpusmo import SVCSearch
        >>> X, y = load_iris(return_X_y=True)
        >>> SVCSearch(Cs=[1, 10], gammas=[0.1]).fit(X, y).decision_function(X).shape
        (150, 3)
        """
        return self._get_best_estimator().decision_function(X)

    @available_if(check_probability_enabled)
    @fill_docstring
    def predict_proba(self, X: Any) -> Any:
        """Return the probabilities of ``best_estimator_``. It needs ``probability=True``.

        Parameters
        ----------
        $X

        Returns
        -------
        $probabilities

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from gpusmo import SVCSearch
        >>> X, y = load_iris(return_X_y=True)
        >>> search = SVCSearch([1, 10], [0.1], probability=True, random_state=0).fit(X, y)
        >>> search.predict_proba(X[:1]).round(1)
        array([[1., 0., 0.]])
        """
        return self._get_best_estimator().predict_proba(X)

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
        >>> from gpusmo import SVCSearch
        >>> X, y = load_iris(return_X_y=True)
        >>> search = SVCSearch([1, 10], [0.1], probability=True, random_state=0).fit(X, y)
        >>> search.predict_log_proba(X[:1]) > -1
        array([[ True, False, False]])
        """
        return self._get_best_estimator().predict_log_proba(X)

    def _create_fold_estimator(self) -> Estimator:
        if self.scoring is None:  # accuracy, which needs no probabilities
            return self._create_estimator(probability=False)
        return self._create_estimator()


@fill_docstring
class SVRSearch(BaseSearch, RegressorMixin, VersionedEstimator):
    """Cross-validated ``SVR``, over all combinations of C, gamma, epsilon and further parameters.

    It gives the results of ``GridSearchCV``, but solves all values of C and epsilon for one kernel
    together, on shared kernel values. Folds that see the same rows share them too. ``max_time``
    applies to the grid, and again to the refit. With ``nus`` it tunes ``NuSVR``, with nu in place
    of epsilon.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $search_attributes
    $feature_attributes

    See Also
    --------
    SVR : The estimator that is tuned.

    Examples
    --------
    >>> import numpy as np
    >>> from gpusmo import SVRSearch
    >>> X = np.random.default_rng(0).uniform(0, 6, size=(100, 1))
    >>> search = SVRSearch(Cs=[0.01, 10], gammas=[1], epsilons=[0.01, 0.5])
    >>> search.fit(X, np.sin(X[:, 0])).best_params_
    {'C': 10, 'epsilon': 0.01, 'gamma': 1}
    """

    _estimator_class = SVR
    _nu_estimator_class = NuSVR
    _non_nu_defaults: ClassVar = {"epsilons": _DEFAULT_EPSILONS}

    def __init__(
        self,
        Cs: Sequence[float] = _DEFAULT_COSTS,
        gammas: Sequence[float | str] | None = None,
        epsilons: Sequence[float] = _DEFAULT_EPSILONS,
        *,
        nus: Sequence[float] | None = None,
        preprocessor: Any = None,
        params: ParameterGrid | Sequence[ParameterGrid] | None = None,
        cv: Any = 5,
        scoring: Any = None,
        refit: bool | str | Callable[[dict[str, Any]], int] = True,
        kernel: str | Callable[[Any, Any], Any] = "rbf",
        degree: int = 3,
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
