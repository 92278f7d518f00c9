"""Scores and reports: validating `--scoring`, computing it, and the per-class report."""

import warnings
from typing import Any

import numpy as np
from rich.table import Column
from sklearn import metrics
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.multiclass import OneVsRestClassifier
from sklearn.utils.metaestimators import available_if

from gpusmo.cli.console import format_table
from gpusmo.cli.predictions import Predictions
from gpusmo.estimators.search.scoring import requires_probabilities
from gpusmo.io.readers.cell_parsing import format_list
from gpusmo.io.readers.label_codec import LabelCodec
from gpusmo.io.readers.multi_label import MULTI_LABEL

Report = dict[str, Any]  # the `report` object of --json
RowSelection = np.ndarray | slice

_ALL_ROWS = slice(None)
_POSITIVE_CLASS_METRICS = ("f1", "precision", "recall", "jaccard", "average_precision")
_MIN_RECALL = 0.1  # a class with less gets a warning
_TOTAL_NAMES = {
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "mae": "MAE",
    "rmse": "RMSE",
    "exact_match": "exact match ratio",
}


def get_default_metric(task: str) -> str:
    return {"regression": "r2", MULTI_LABEL: "f1_micro"}.get(task, "accuracy")


def requires_every_class(metric: str) -> bool:
    """Return whether `metric` is undefined on rows that lack one of the classes."""
    return requires_probabilities(metric) or "auc" in metric


def check_metric_name(metric: str, has_probabilities: bool) -> None:
    """Raise if `metric` is unknown, or needs probabilities that the model lacks."""
    if metric not in metrics.get_scorer_names():
        raise ValueError(
            f"--scoring {metric!r} is not a scikit-learn scorer, such as accuracy, "
            "balanced_accuracy, f1_macro, roc_auc, r2 or neg_mean_absolute_error."
        )
    if requires_probabilities(metric) and not has_probabilities:
        raise ValueError(f"--scoring {metric} needs a classifier trained with --probability.")


def check_metric_for_labels(metric: str, task: str, y: np.ndarray) -> None:
    """Raise if `metric` cannot score labels like `y`. A dummy estimator saves the cost of a fit."""
    if metric == get_default_metric(task):
        return
    if task == MULTI_LABEL:
        y = np.eye(3, dtype=int)
        dummy = OneVsRestClassifier(DummyClassifier())
    elif task == "regression":
        dummy = DummyRegressor()
    else:
        _check_positive_class(metric, set(y.tolist()))
        dummy = DummyClassifier()
    dummy.fit(y, y)
    try:
        with warnings.catch_warnings(action="ignore"):
            metrics.get_scorer(metric)(dummy, y, y)
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"--scoring {metric} does not suit this {task}: {error}") from error


def _check_positive_class(metric: str, classes: set[Any]) -> None:
    has_positive_class = classes <= {0, 1} or classes <= {-1, 1}
    if (metric in _POSITIVE_CLASS_METRICS and not has_positive_class) or (
        metric == "roc_auc" and len(classes) > 2
    ):
        raise ValueError(
            f"--scoring {metric} scores one class against the rest. Name it with --positive when "
            "training, or use a scorer such as f1_macro or balanced_accuracy."
        )


class _ScorerAdapter(BaseEstimator):
    """Presents some `rows` of `predictions` to a scorer, which accepts only an estimator."""

    def __init__(self, predictions: Predictions, rows: RowSelection) -> None:
        self.predictions = predictions
        self.rows = rows
        self.classes_ = predictions.classes

    def predict(self, X: None) -> np.ndarray:
        return self.predictions.y_pred[self.rows]

    def decision_function(self, X: None) -> np.ndarray:
        return self.predictions.decision_values[self.rows]

    @available_if(lambda self: self.predictions.has_probabilities)
    def predict_proba(self, X: None) -> np.ndarray:
        return self.predictions.probabilities[self.rows]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "regressor" if self.predictions.is_regression else "classifier"
        return tags


def compute_score(
    metric: str, predictions: Predictions, y_true: np.ndarray | None, rows: RowSelection = _ALL_ROWS
) -> float | None:
    """Return `metric` for the `rows` of `predictions`, or None if `y_true` does not define it."""
    if y_true is None or (metric == "r2" and len(y_true) < 2):
        return None
    try:
        return float(metrics.get_scorer(metric)(_ScorerAdapter(predictions, rows), None, y_true))
    except ValueError as error:
        raise ValueError(f"--scoring {metric} cannot score these labels: {error}") from error


def compute_report(
    codec: LabelCodec, predictions: Predictions, y_true: np.ndarray, rows: RowSelection = _ALL_ROWS
) -> Report:
    """Return the report on the `rows` of `predictions`, whose labels are `y_true`."""
    y_pred = predictions.y_pred[rows]
    values = predictions.binary_decision_values
    return build_report(codec, y_true, y_pred, None if values is None else values[rows])


def build_report(
    codec: LabelCodec, y_true: np.ndarray, y_pred: np.ndarray, decision_values: np.ndarray | None
) -> Report:
    """Return the errors of a regression, or each class's precision, recall, F1 and count.

    `decision_values` are those of a binary classifier, and give the AUC.
    """
    if codec.task == "regression":
        return {
            "mae": float(metrics.mean_absolute_error(y_true, y_pred)),
            "rmse": float(metrics.root_mean_squared_error(y_true, y_pred)),
        }
    is_multi_label = codec.task == MULTI_LABEL
    classes = np.arange(y_true.shape[1]) if is_multi_label else np.union1d(y_true, y_pred)
    with warnings.catch_warnings(action="ignore"):  # about classes that only one array has
        columns = metrics.precision_recall_fscore_support(y_true, y_pred, zero_division=0)
        rows = [
            {
                "precision": float(precision),
                "recall": float(recall),
                "f1": float(f1),
                "count": int(n),
            }
            for precision, recall, f1, n in zip(*columns, strict=True)
        ]
        report: Report = {
            "classes": dict(zip(codec.decode_predictions(classes), rows, strict=True))
        }
        if is_multi_label:
            return report | {"exact_match": float(metrics.accuracy_score(y_true, y_pred))}
        report["balanced_accuracy"] = float(metrics.balanced_accuracy_score(y_true, y_pred))
    if decision_values is not None and len(np.unique(y_true)) == len(classes) == 2:
        report["auc"] = float(metrics.roc_auc_score(y_true, decision_values))
    return report


def format_report(report: Report, row_description: str) -> list[str]:
    """Return the lines of `report`, under a heading with `row_description`."""
    lines = ["", f"On {row_description}:"]
    if classes := report.get("classes"):
        columns = [
            Column("class"),
            *(Column(name, justify="right") for name in ("precision", "recall", "f1")),
            Column("count", justify="right", min_width=7),
        ]
        rows = (
            [
                name,
                *(f"{row[key]:.3f}" for key in ("precision", "recall", "f1")),
                f"{row['count']:,}",
            ]
            for name, row in classes.items()
        )
        lines += format_table(columns, rows)
    totals = (f"{name} {report[key]:.5g}" for key, name in _TOTAL_NAMES.items() if key in report)
    return [*lines, ", ".join(totals)]


def print_report(report: Report, row_description: str) -> None:
    print(*format_report(report, row_description), sep="\n")


def warn_if_poor_fit(
    task: str, report: Report, y_true: np.ndarray, trained_labels: list[str], advice: str
) -> None:
    """Warn if a regression is worse than the mean, or one of `trained_labels` has a low recall."""
    if task == "regression" and len(y_true) > 1 and report["rmse"] > y_true.std() > 0:
        warnings.warn(f"The model does worse than predicting the mean. {advice}", stacklevel=2)
    if task not in ("classification", MULTI_LABEL):
        return
    low_recalls = {
        label: row["recall"]
        for label, row in report["classes"].items()
        if row["count"] and label in trained_labels and row["recall"] < _MIN_RECALL
    }
    if low_recalls:
        frequency = "seldom" if any(low_recalls.values()) else "never"
        warnings.warn(
            f"The model {frequency} finds the class(es) {format_list(low_recalls)}. {advice}",
            stacklevel=2,
        )
