"""scikit-learn's functions for cross-validation, with the folds solved in batches."""

from itertools import groupby
from numbers import Integral, Real
from operator import itemgetter
from typing import Any

import numpy as np
from sklearn import model_selection
from sklearn.base import is_classifier
from sklearn.utils import check_random_state

from gpusmo.devices import convert_like, to_numpy
from gpusmo.docstrings import create_docstring_filler
from gpusmo.estimators.cross_val.job import CrossValidationJob, create_job
from gpusmo.estimators.cross_val.predictions import predict_folds
from gpusmo.estimators.cross_val.scoring import FoldScorer, get_response_method
from gpusmo.estimators.cross_val.splits import FoldGenerator, PermutedFold, generate_permutations
from gpusmo.estimators.diagnostics import warn_user

_METHODS = "predict", "decision_function", "predict_proba", "predict_log_proba"

_fill_docstring = create_docstring_filler(
    {
        "estimator": """
            estimator : estimator
                ``SVC``, ``NuSVC``, ``SVR`` or ``NuSVR``, or a ``Pipeline`` that ends with one. Any
                other estimator is passed to scikit-learn's function of the same name.""",
        "X": """
            X : array-like or sparse matrix of shape (n_samples, n_features)
                The rows, or for ``kernel="precomputed"`` the kernel matrix of all rows.""",
        "y": """
            y : array-like of shape (n_samples,)
                The labels or targets.""",
        "groups": """
            groups : array-like of shape (n_samples,), default=None
                The group of each row, for a splitter such as ``GroupKFold``.""",
        "scoring": """
            scoring : str or callable, default=None
                A scorer of scikit-learn. The default is the estimator's ``score``. A name, or the
                result of ``make_scorer``, is faster than a callable that needs a fitted model.""",
        "cv": """
            cv : int, splitter or iterable of splits, default=None
                The folds. The default is 5, stratified for a classifier.""",
        "n_jobs": """
            n_jobs : int, default=None
                The number of threads, unless the estimator has its own ``n_jobs``. The default is
                all cores.""",
        "verbose": """
            verbose : int, default=0
                Used only by scikit-learn's function.""",
        "params": """
            params : dict, default=None
                Arguments for ``fit``, such as ``sample_weight``.""",
        "pre_dispatch": """
            pre_dispatch : int or str, default="2*n_jobs"
                Used only by scikit-learn's function.""",
        "error_score": """
            error_score : float or "raise", default=nan
                The score of a fold whose fit or scorer fails.""",
        "method": """
            method : str, default="predict"
                "predict", "decision_function", "predict_proba" or "predict_log_proba".""",
        "n_permutations": """
            n_permutations : int, default=100
                How often ``y`` is permuted. With ``groups``, it is permuted within each group.""",
        "random_state": """
            random_state : int, RandomState or None, default=0
                The source of the permutations, which are those that scikit-learn draws.""",
    }
)


@_fill_docstring
def cross_val_score(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: int | str | None = "2*n_jobs",
    error_score: float | str = np.nan,
) -> np.ndarray:
    """Return the score of each fold, as ``sklearn.model_selection.cross_val_score`` does.

    The folds are solved together, on shared kernel values.

    Parameters
    ----------
    $parameters

    Returns
    -------
    ndarray of shape (n_splits,)
        The scores.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.model_selection import LeaveOneOut
    >>> from gpusmo import SVC, cross_val_score
    >>> X, y = load_iris(return_X_y=True)
    >>> print(cross_val_score(SVC(), X, y, cv=LeaveOneOut()).mean().round(2))
    0.97
    """
    arguments = dict(locals())
    job = None
    if isinstance(error_score, Real) or error_score == "raise":
        job = _create_scoring_job(estimator, X, y, params, n_jobs, scoring)
    if job is None:
        return model_selection.cross_val_score(**arguments)
    scorer = FoldScorer(job, scoring, error_score)
    folds = _create_fold_generator(job, cv, groups).generate_folds([np.arange(job.row_count)])
    return np.array([score for _, score in scorer.generate_scores(folds)])


@_fill_docstring
def cross_val_predict(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: int | str | None = "2*n_jobs",
    method: str = "predict",
) -> Any:
    """Return held-out predictions, as ``sklearn.model_selection.cross_val_predict`` does.

    The folds are solved together, on shared kernel values.

    Parameters
    ----------
    $parameters

    Returns
    -------
    array of shape (n_samples,) or (n_samples, n_outputs)
        For each row, the result of ``method`` from the model of the fold that holds it out.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpusmo import SVC, cross_val_predict
    >>> X, y = load_iris(return_X_y=True)
    >>> cross_val_predict(SVC(), X, y)[[0, 50, 100]]
    array([0, 1, 2])
    """
    arguments = dict(locals())
    job = None
    if method in _METHODS and hasattr(estimator, method):
        job = create_job(estimator, X, y, params, n_jobs, method)
    if job is None:
        return model_selection.cross_val_predict(**arguments)
    generator = _create_fold_generator(job, cv, groups)
    folds = list(generator.generate_folds([np.arange(job.row_count)]))
    test_indices = np.concatenate([fold.test_indices for fold in folds])
    if not np.array_equal(np.sort(test_indices), np.arange(job.row_count)):
        raise ValueError(
            "cross_val_predict only works for partitions: cv must test each row exactly once."
        )
    if method != "predict" and any(_lacks_class(job, fold) for fold in folds):
        # scikit-learn has rules for the columns of the classes that a fold lacks.
        splits = [(fold.train_indices, fold.test_indices) for fold in folds]
        return model_selection.cross_val_predict(**arguments | {"cv": splits})
    return convert_like(predict_folds(job, folds, method), X)


@_fill_docstring
def permutation_test_score(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    cv: Any = None,
    n_permutations: int = 100,
    n_jobs: int | None = None,
    random_state: Any = 0,
    verbose: int = 0,
    scoring: Any = None,
    params: dict[str, Any] | None = None,
) -> tuple[float, np.ndarray, float]:
    """Test a cross-validated score, as ``sklearn.model_selection.permutation_test_score`` does.

    The folds of all permutations are solved together, on shared kernel values, in chunks of
    bounded size.

    Parameters
    ----------
    $parameters

    Returns
    -------
    score : float
        The mean score of the folds with the original ``y``.
    permutation_scores : ndarray of shape (n_permutations,)
        The same for each permutation.
    pvalue : float
        (C + 1) / (n_permutations + 1), where C permutations score at least ``score``.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpusmo import SVC, permutation_test_score
    >>> X, y = load_iris(return_X_y=True)
    >>> score, permutation_scores, pvalue = permutation_test_score(SVC(), X, y, n_permutations=99)
    >>> print(score.round(2), pvalue)
    0.97 0.01
    """
    arguments = dict(locals())
    job = None
    if isinstance(n_permutations, Integral) and n_permutations > 0:
        job = _create_scoring_job(estimator, X, y, params, n_jobs, scoring)
    if job is None:
        return model_selection.permutation_test_score(**arguments)
    if groups is not None:
        groups = np.asarray(to_numpy(groups))
        _check_permutable_groups(job, groups)
    random_state = check_random_state(random_state)
    permutations = generate_permutations(job.row_count, groups, n_permutations, random_state)
    folds = _create_fold_generator(job, cv, groups).generate_folds(permutations)
    fold_scores = FoldScorer(job, scoring, "raise").generate_scores(folds)
    means = np.array(
        [np.mean([score for _, score in items]) for _, items in groupby(fold_scores, itemgetter(0))]
    )
    score, permutation_scores = means[0], means[1:]
    pvalue = (np.sum(permutation_scores >= score) + 1.0) / (n_permutations + 1)
    return score, permutation_scores, pvalue


def _create_scoring_job(
    estimator: Any, X: Any, y: Any, params: Any, n_jobs: int | None, scoring: Any
) -> CrossValidationJob | None:
    if not (isinstance(scoring, str | None) or callable(scoring)):
        return None
    return create_job(estimator, X, y, params, n_jobs, get_response_method(scoring))


def _create_fold_generator(job: CrossValidationJob, cv: Any, groups: Any) -> FoldGenerator:
    splitter = model_selection.check_cv(cv, job.y, classifier=is_classifier(job.estimator))
    return FoldGenerator(splitter, job.X, job.y, groups)


def _lacks_class(job: CrossValidationJob, fold: PermutedFold) -> bool:
    targets = job.task.targets
    return len(np.unique(targets.values[fold.train_indices])) < targets.class_count


def _check_permutable_groups(job: CrossValidationJob, groups: np.ndarray) -> None:
    """Raise `ValueError` if `groups` has the wrong shape, and warn if no group's y can change."""
    if groups.shape != (job.row_count,):
        raise ValueError(f"groups has shape {groups.shape}, but X has {job.row_count} rows.")
    _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    values = job.task.targets.values
    if np.array_equal(values, values[first_rows][group_indices]):
        warn_user(
            "Each group in groups has a single value of y, and y is permuted only within groups. "
            "So no permutation changes y, and the p-value is meaningless."
        )
