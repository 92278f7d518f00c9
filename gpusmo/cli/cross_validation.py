"""Cross-validation for `--folds`, with the encoder and the scaler fitted within each fold."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from gpusmo.cli.datasets import LoadedDatasets
from gpusmo.cli.evaluation import Report, build_report, compute_score, requires_every_class
from gpusmo.cli.options import Scaling
from gpusmo.cli.predictions import SIGN_CLASSES, Predictions
from gpusmo.cli.preprocessing import Preprocessor, needs_encoding
from gpusmo.estimators.search.cross_validation import FoldScorer, cross_validate
from gpusmo.estimators.search.folds import Split
from gpusmo.estimators.search.scoring import get_split_scores, requires_probabilities
from gpusmo.io.readers.multi_label import MULTI_LABEL


class CrossValidationResult(NamedTuple):
    score: float  # the mean over the folds
    report: Report | None  # on the test rows of all folds together


class _FoldOutput(NamedTuple):
    y_true: np.ndarray
    y_pred: np.ndarray
    decision_values: np.ndarray | None  # of a binary classifier


def cross_validate_estimator(
    estimator: Any, datasets: LoadedDatasets, scaling: Scaling, folds: list[Split]
) -> CrossValidationResult:
    """Fit a clone of `estimator` on each of `folds` of the training data, and score it."""
    y = datasets.y_train
    assert y is not None  # `generate_folds` has raised otherwise
    outputs: list[_FoldOutput] = []

    def score_fold(model: Any, X_test: Any, test_indices: np.ndarray) -> dict[str, float]:
        predictions = predict_fold(model, X_test, datasets.task)
        y_true = y[test_indices]
        outputs.append(_FoldOutput(y_true, predictions.y_pred, predictions.binary_decision_values))
        if datasets.task == MULTI_LABEL:
            return {"score": compute_score(datasets.metric, predictions, y_true) or 0.0}
        return {"score": compute_fold_score(datasets.metric, predictions, y_true)}

    if datasets.task == MULTI_LABEL:
        scores = _score_multi_label_folds(estimator, datasets, scaling, folds, score_fold)
    else:
        results = cross_validate(
            clone_for_folds(estimator, datasets.metric),
            [{}],
            datasets.train.X,
            y,
            folds,
            score_fold,
            preprocessor=create_fold_preprocessor(datasets, scaling),
            sample_weight=datasets.train.weights,
        )
        scores = select_scored_folds(results, datasets.metric)[0]
    if not outputs:
        raise ValueError("No fold could be fitted. Give fewer --folds.")
    # With three classes, a fold that trained on only two has binary decision values.
    values = [output.decision_values for output in outputs if output.decision_values is not None]
    report = build_report(
        datasets.codec,
        np.concatenate([output.y_true for output in outputs]),
        np.concatenate([output.y_pred for output in outputs]),
        np.concatenate(values) if len(values) == len(outputs) else None,
    )
    return CrossValidationResult(float(scores.mean()), report)


def clone_for_folds(estimator: Any, metric: str) -> Any:
    """Return a clone of `estimator` that fits probabilities only if `metric` needs them."""
    estimator = clone(estimator)
    if getattr(estimator, "probability", False):
        estimator.set_params(probability=requires_probabilities(metric))
    return estimator


def create_fold_preprocessor(datasets: LoadedDatasets, scaling: Scaling) -> Preprocessor | None:
    """Return the preprocessor for each fold, or None if the training data needs none."""
    train = datasets.train
    encoder = train.schema.encoder if needs_encoding(train.X) else None
    if encoder is None and scaling == Scaling.NONE:
        return None
    return Preprocessor(encoder, scaling, datasets.task)


def predict_fold(model: Any, X_test: Any, task: str) -> Predictions:
    """Return the predictions of `model`, which was fitted on encoded labels."""
    classes = SIGN_CLASSES if task == "one-class" else getattr(model, "classes_", None)
    return Predictions(model, X_test, classes)


def compute_fold_score(metric: str, predictions: Predictions, y_true: np.ndarray) -> float:
    """Return `metric` for one fold, or NaN if it is undefined for `y_true`."""
    if requires_every_class(metric) and len(np.unique(y_true)) < 2:
        return np.nan
    score = compute_score(metric, predictions, y_true)
    return np.nan if score is None else score


def select_scored_folds(results: dict[str, Any], metric: str) -> np.ndarray:
    """Return the scores in the `cv_results_` `results`, with a row for each candidate.

    Folds that are NaN for every candidate are excluded with a warning, unless all folds are.
    """
    scores = np.column_stack(get_split_scores(results, "score"))
    is_scored = ~np.isnan(scores).all(axis=0)
    if is_scored.all() or not is_scored.any():
        return scores
    warnings.warn(
        f"The score is the mean of only {is_scored.sum()} of the {len(is_scored)} folds, since the "
        f"others could not be fitted or have no {metric}.",
        stacklevel=2,
    )
    return scores[:, is_scored]


def _score_multi_label_folds(
    estimator: Any,
    datasets: LoadedDatasets,
    scaling: Scaling,
    folds: list[Split],
    score_fold: FoldScorer,
) -> np.ndarray:
    """Fit one fold at a time, since its labels already give the solver a full batch."""
    X = datasets.train.X
    y = datasets.y_train
    assert y is not None
    scores = []
    for train_indices, test_indices in folds:
        model = make_pipeline(Preprocessor(None, scaling, MULTI_LABEL), clone(estimator))
        model.fit(X[train_indices], y[train_indices])
        scores.append(score_fold(model, X[test_indices], test_indices)["score"])
    return np.array(scores)
