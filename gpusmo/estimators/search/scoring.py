"""Calls scikit-learn's scorers, and builds `cv_results_` in the layout of `GridSearchCV`."""

import re
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn import config_context
from sklearn.metrics import get_scorer

from gpusmo.estimators.diagnostics import warn_user

Scorer = Callable[..., float | dict[str, float]]  # (estimator, X, y, sample_weight=None)


def requires_probabilities(scorer: Any) -> bool:
    """Return whether `scorer`, a name or a callable, is known to need `predict_proba`."""
    # scikit-learn has no public accessor for the methods that a scorer may call.
    methods = getattr(get_scorer(scorer), "_response_method", "predict")
    return set(np.atleast_1d(methods)) <= {"predict_proba", "predict_log_proba"}


def compute_scores(
    scorer: Scorer, estimator: Any, X: Any, y: Any, sample_weight: Any
) -> dict[str, float]:
    """Return the scores of `estimator` by metric name. A single metric is named "score"."""
    if sample_weight is None:
        scores = scorer(estimator, X, y)
    else:
        try:
            # Scores are always weighted, so no scorer has to request the weights.
            with config_context(enable_metadata_routing=False):
                scores = scorer(estimator, X, y, sample_weight=sample_weight)
        except TypeError as error:
            if "sample_weight" not in str(error):
                raise
            warn_user("The scorer takes no sample_weight, so scores are unweighted.")
            scores = scorer(estimator, X, y)
    return scores if isinstance(scores, dict) else {"score": scores}


def build_cv_results(
    params: list[dict[str, Any]], scores: dict[str, np.ndarray], times: dict[str, np.ndarray]
) -> dict[str, Any]:
    """Return `cv_results_` for the candidates `params`.

    The arrays of `scores` and `times` have a row for each candidate and a column for each split.
    """
    results: dict[str, Any] = {}
    for name, seconds in times.items():
        results[f"mean_{name}"] = seconds.mean(axis=1)
        results[f"std_{name}"] = seconds.std(axis=1)
    for name in dict.fromkeys(name for candidate in params for name in candidate):
        results[f"param_{name}"] = _build_param_column(params, name)
    results["params"] = params
    for metric, values in scores.items():
        for split_index, column in enumerate(values.T):
            results[f"split{split_index}_test_{metric}"] = column
        results[f"mean_test_{metric}"] = values.mean(axis=1)
        results[f"std_test_{metric}"] = values.std(axis=1)
        means = compute_ranking_scores(results, metric)
        ranks = rankdata(-np.where(np.isnan(means), -np.inf, means), method="min")
        results[f"rank_test_{metric}"] = ranks.astype(np.int32)
    return results


def get_metric_names(results: dict[str, Any]) -> list[str]:
    """Return the names of the metrics in `results`, a `cv_results_`."""
    return [key.removeprefix("mean_test_") for key in results if key.startswith("mean_test_")]


def get_split_scores(results: dict[str, Any], metric: str) -> list[np.ndarray]:
    """Return the candidates' scores by `metric` in `results`, as an array for each split."""
    pattern = re.compile(rf"split\d+_test_{re.escape(metric)}")
    return [scores for key, scores in results.items() if pattern.fullmatch(key)]


def compute_ranking_scores(results: dict[str, Any], metric: str) -> np.ndarray:
    """Return each candidate's mean `metric` in `results`, without splits that are NaN for all.

    Such a split would otherwise tie every candidate, and the first would be selected.
    """
    means = np.asarray(results[f"mean_test_{metric}"], np.float64)
    if not np.isnan(means).all():
        return means
    splits = [scores for scores in get_split_scores(results, metric) if not np.isnan(scores).all()]
    return np.mean(splits, axis=0) if splits else means


def _build_param_column(params: list[dict[str, Any]], name: str) -> np.ma.MaskedArray:
    """Return the values of the parameter `name`, masked for the candidates that lack it."""
    values = {index: candidate[name] for index, candidate in enumerate(params) if name in candidate}
    is_numeric = all(isinstance(value, Real) for value in values.values())
    dtype = np.array(list(values.values())).dtype if is_numeric else object
    column = np.ma.MaskedArray(np.zeros(len(params), dtype), mask=True)
    for index, value in values.items():
        column[index] = value
    return column
