"""Scores the model that `train` or `search` fitted, and prints the summary and the report."""

import time
from typing import Any, NamedTuple

import numpy as np

from gpusmo.cli.console import print_note, print_summary
from gpusmo.cli.cross_validation import CrossValidationResult
from gpusmo.cli.datasets import LoadedDatasets
from gpusmo.cli.evaluation import (
    Report,
    compute_report,
    compute_score,
    print_report,
    warn_if_poor_fit,
)
from gpusmo.cli.fitting import TimedFit
from gpusmo.cli.notes import describe_unmatched_values
from gpusmo.cli.predictions import Predictions, get_model_classes, predict_dataset
from gpusmo.cli.splits import select_rows
from gpusmo.io.model_file.record import ModelRecord
from gpusmo.io.readers.dataset import Dataset
from gpusmo.io.readers.multi_label import MULTI_LABEL

# The training rows are scored after any fit shorter than this, and after a longer one if that adds
# less than a fraction of its time, as extrapolated from a sample of rows.
_SHORT_FIT_SECONDS = 2.0
_MAX_SCORING_TIME_FRACTION = 0.1
_TIMING_ROW_COUNT = 500

_ROW_DESCRIPTIONS = {"test": "the test rows", "folds": "the folds' test rows"}


class _SelectedReport(NamedTuple):
    rows: str  # "test", "folds" or "training"
    report: Report
    y_true: np.ndarray


def print_fit_summary(
    fit: TimedFit,
    datasets: LoadedDatasets,
    cv_result: CrossValidationResult | None,
    as_json: bool,
    search_summary: dict[str, Any] | None = None,
) -> None:
    """Score `fit` on `datasets` and print the results, followed by any `search_summary`."""
    record = fit.record
    estimator = record.estimator
    on_train = on_test = None
    if _is_training_score_cheap(record, datasets.train, fit.seconds):
        on_train = predict_dataset(record, datasets.train)
    if datasets.test is not None:
        on_test = predict_dataset(record, datasets.test)
        describe_unmatched_values(datasets.test, record.schema.encoder)
    if datasets.task == "one-class":
        _describe_outliers(on_train, "training")
        _describe_outliers(on_test, "test")

    selected = _select_report(datasets, on_train, on_test, cv_result)
    if selected is not None:
        classes = get_model_classes(record)
        labels = [] if classes is None else datasets.codec.decode_predictions(classes)
        advice = _suggest_remedies(record, is_search=search_summary is not None)
        warn_if_poor_fit(datasets.task, selected.report, selected.y_true, labels, advice)

    summary = {
        "type": record.svm_type,
        "metric": datasets.metric,
        "device": estimator.device_,
        "n_samples": datasets.train.X.shape[0],
        "n_features": estimator.n_features_in_,
        "n_support": len(estimator.support_),
        "kkt_gap": float(estimator.kkt_gap_.max()),
        "fit_seconds": round(fit.seconds, 3),
        "train_score": on_train and compute_score(datasets.metric, on_train, datasets.y_train),
        "cv_score": None if cv_result is None else cv_result.score,
        "test_score": on_test and compute_score(datasets.metric, on_test, datasets.y_test),
        **(search_summary or {}),
    }
    if as_json:
        summary["features"] = datasets.train.features
        summary["left_out"] = list(datasets.train.excluded_columns)
        summary["report"] = None if selected is None else {"rows": selected.rows} | selected.report
    print_summary(summary, as_json)
    if not as_json and selected is not None and selected.rows in _ROW_DESCRIPTIONS:
        print_report(selected.report, _ROW_DESCRIPTIONS[selected.rows])


def _select_report(
    datasets: LoadedDatasets,
    on_train: Predictions | None,
    on_test: Predictions | None,
    cv_result: CrossValidationResult | None,
) -> _SelectedReport | None:
    """Return the report that best estimates the performance on new data."""
    if on_test is not None and datasets.y_test is not None:
        report = compute_report(datasets.codec, on_test, datasets.y_test)
        return _SelectedReport("test", report, datasets.y_test)
    if datasets.y_train is None:
        return None
    if cv_result is not None and cv_result.report is not None:
        return _SelectedReport("folds", cv_result.report, datasets.y_train)
    if on_train is not None:
        report = compute_report(datasets.codec, on_train, datasets.y_train)
        return _SelectedReport("training", report, datasets.y_train)
    return None


def _describe_outliers(predictions: Predictions | None, dataset_name: str) -> None:
    if predictions is not None:
        y_pred = predictions.y_pred
        print_note(f"Outliers: {np.sum(y_pred < 0):,} of {len(y_pred):,} {dataset_name} rows")


def _suggest_remedies(record: ModelRecord, is_search: bool) -> str:
    """Return the remedies for a poor fit that the command has not applied yet."""
    estimator = record.estimator
    remedies = []
    if hasattr(estimator, "class_weight") and estimator.class_weight is None:
        remedies.append("--class-weight balanced")
    if record.scaler is None and estimator.kernel != "precomputed":
        remedies.append("--scale standard")
    if record.label_codec.task == MULTI_LABEL:
        remedies.append("a larger -C")
    else:
        remedies.append("a wider grid" if is_search else "gpusmo search")
    return f"Try {', or '.join(remedies)}. The features may also say too little about the label."


def _is_training_score_cheap(record: ModelRecord, train: Dataset, fit_seconds: float) -> bool:
    row_count = train.X.shape[0]
    if fit_seconds < _SHORT_FIT_SECONDS or row_count <= _TIMING_ROW_COUNT:
        return True
    sample = select_rows(train, np.arange(_TIMING_ROW_COUNT))
    _time_prediction(record, sample)  # the first call also copies the model to the device
    estimated_seconds = _time_prediction(record, sample) * row_count / _TIMING_ROW_COUNT
    return estimated_seconds < _MAX_SCORING_TIME_FRACTION * fit_seconds


def _time_prediction(record: ModelRecord, dataset: Dataset) -> float:
    start_time = time.perf_counter()
    _ = predict_dataset(record, dataset).y_pred
    return time.perf_counter() - start_time
