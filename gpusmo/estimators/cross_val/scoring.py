"""The score of each fold in a stream."""

from collections.abc import Iterable, Iterator
from numbers import Number
from typing import Any

import numpy as np
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import check_scoring, get_scorer
from sklearn.utils import _safe_indexing as take_rows  # public, in spite of its name

from gpusmo.estimators.cross_val.chunks import FoldChunk, generate_chunks
from gpusmo.estimators.cross_val.evaluation import compute_fold_values, evaluate_models, fit_fold
from gpusmo.estimators.cross_val.job import CrossValidationJob
from gpusmo.estimators.cross_val.metrics import find_fold_metric
from gpusmo.estimators.cross_val.responses import (
    ResponseEstimator,
    compute_responses,
    decode_responses,
)
from gpusmo.estimators.cross_val.splits import PermutedFold
from gpusmo.estimators.diagnostics import warn_user
from gpusmo.training.folds.fold_solver import FoldValues

_SCORER_TYPE = type(get_scorer("accuracy"))  # of named scorers, and of those from `make_scorer`


def get_response_method(scoring: Any) -> str | None:
    """Return the only method of the estimator that `scoring` calls, or None if it is unknown."""
    if scoring is None:
        return "predict"
    scorer = get_scorer(scoring)
    if type(scorer) is not _SCORER_TYPE:
        return None
    # scikit-learn has no public accessor for these. A scorer calls the first that exists.
    return str(np.atleast_1d(getattr(scorer, "_response_method", ""))[0]) or None


class FoldScorer:
    """Scores folds as `sklearn.model_selection.cross_val_score` does, with its `error_score`."""

    def __init__(self, job: CrossValidationJob, scoring: Any, error_score: float | str) -> None:
        self._job = job
        self._error_score = error_score
        self._method = get_response_method(scoring)
        self._scorer = check_scoring(job.model, scoring)
        class_count = job.task.targets.class_count
        is_named = isinstance(scoring, str | None)
        self._fold_metric = find_fold_metric(scoring, class_count) if is_named else None
        default_scoring = "r2" if class_count == 1 else "accuracy"
        self._response_scorer = get_scorer(default_scoring if scoring is None else scoring)
        # Any named metric of predicted classes is a function of the confusion matrix.
        self._uses_confusion_matrix = is_named and class_count > 1 and self._method == "predict"
        self._fit_errors: list[Exception] = []

    def generate_scores(self, folds: Iterable[PermutedFold]) -> Iterator[tuple[int, float]]:
        """Yield the permutation index and the score of each of `folds`, in order."""
        fold_count = 0
        for chunk in generate_chunks(folds, self._job.task):
            scores = self._score_chunk(chunk)
            fold_count += len(chunk.folds)
            for index, fold in enumerate(chunk.folds):
                yield fold.permutation_index, scores[index]
        self._report_fit_errors(fold_count)

    def _score_chunk(self, chunk: FoldChunk) -> dict[int, float]:
        job = self._job
        scores = {}
        if job.can_respond_from_values(self._method) and (
            values := compute_fold_values(job, chunk)
        ):
            scores = self._score_values(chunk, values)
        remaining = [index for index in range(len(chunk.folds)) if index not in scores]
        scores |= evaluate_models(job, chunk, remaining, self._score_model)
        for index in remaining:
            if index not in scores:
                scores[index] = self._fit_and_score(chunk.folds[index])
        return scores

    def _score_values(self, chunk: FoldChunk, values: FoldValues) -> dict[int, float]:
        """Return the scores of the solved folds, by their index."""
        job = self._job
        method = self._method
        assert method is not None
        test_indices = chunk.problems.test_indices
        y_true = np.take_along_axis(chunk.problems.targets, test_indices, axis=1)
        responses = compute_responses(job, values.decision_values, method)
        scores = np.full(len(chunk.folds), np.nan)
        if self._fold_metric is not None:
            with np.errstate(all="ignore"):
                scores = self._fold_metric(y_true, responses, test_indices >= 0)

        # Folds with equal keys have equal scores.
        keys = np.arange(len(scores))[:, None]
        if self._uses_confusion_matrix and self._fold_metric is None:
            cells = y_true * job.task.targets.class_count + responses
            keys = np.sort(np.where(test_indices >= 0, cells, -1), axis=1)
        scores_by_key: dict[bytes, float] = {}
        model = ResponseEstimator(job)
        for index in np.flatnonzero(np.isnan(scores) & values.is_solved):
            if (key := keys[index].tobytes()) not in scores_by_key:
                fold = chunk.folds[index]
                response = decode_responses(job, responses[index, : len(fold.test_indices)], method)
                scores_by_key[key] = self._call_scorer(self._response_scorer, fold, model, response)
            scores[index] = scores_by_key[key]
        solved_indices = np.flatnonzero(values.is_solved)
        return dict(zip(solved_indices.tolist(), scores[solved_indices].tolist(), strict=True))

    def _fit_and_score(self, fold: PermutedFold) -> float:
        try:
            model, X_test = fit_fold(self._job, fold)
        except Exception as error:
            if isinstance(self._error_score, str):
                raise
            self._fit_errors.append(error.with_traceback(None))
            return self._error_score
        return self._score_model(fold, model, X_test)

    def _score_model(self, fold: PermutedFold, model: Any, X_test: Any) -> float:
        return self._call_scorer(self._scorer, fold, model, X_test)

    def _call_scorer(self, scorer: Any, fold: PermutedFold, model: Any, X_test: Any) -> float:
        y_test = take_rows(self._job.y, fold.permutation[fold.test_indices])
        try:
            score = scorer(model, X_test, y_test)
        except Exception as error:
            if isinstance(self._error_score, str):
                raise
            warn_user(f"Scoring failed, so a fold's score is {self._error_score}. {error!r}")
            return self._error_score
        score = score.item() if getattr(score, "size", 0) == 1 else score
        if not isinstance(score, Number):
            raise ValueError(f"scoring must return a number; got {score!r}.")
        return float(score)  # type: ignore[arg-type]

    def _report_fit_errors(self, fold_count: int) -> None:
        causes = " ".join(dict.fromkeys(map(str, self._fit_errors)))
        if len(self._fit_errors) == fold_count:
            raise ValueError(f"All the {fold_count} fits failed. {causes}") from self._fit_errors[0]
        if self._fit_errors:
            warn_user(
                f"{len(self._fit_errors)} fits failed out of a total of {fold_count}, so their "
                f"score is {self._error_score}. {causes}",
                FitFailedWarning,
            )
