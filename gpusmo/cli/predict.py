"""gpusmo predict"""

import math
import warnings
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from gpusmo.cli.console import print_note, print_summary
from gpusmo.cli.drift import check_missing_codes, count_empty_rows, describe_drift
from gpusmo.cli.evaluation import (
    Report,
    check_metric_for_labels,
    check_metric_name,
    compute_report,
    compute_score,
    format_report,
    get_default_metric,
    print_report,
)
from gpusmo.cli.notes import describe_dataset, describe_unmatched_values
from gpusmo.cli.options import (
    DataArgument,
    DeviceOption,
    FeatureCountOption,
    FileOptions,
    IgnoreOption,
    JsonOption,
    LabelColumnOption,
    LabelsOption,
    LimitOption,
    ScoringOption,
    ThreadsOption,
    parse_zero_based,
    split_list_option,
)
from gpusmo.cli.output_paths import check_output_path
from gpusmo.cli.prediction_table import build_prediction_table, check_output_format
from gpusmo.cli.predictions import Predictions, get_model_classes, predict_dataset
from gpusmo.cli.signatures import expand_option_groups
from gpusmo.io.model_file.record import ModelRecord
from gpusmo.io.model_file.serializer import load_record
from gpusmo.io.readers.dataset import Dataset, ReaderOptions, Schema
from gpusmo.io.readers.dataset_reader import read_dataset
from gpusmo.io.readers.label_codec import LabelCodec
from gpusmo.io.readers.multi_label import MULTI_LABEL


@expand_option_groups
def predict_file(
    model: Annotated[str, Argument(metavar="MODEL", help="From train, save or svm-train.")],
    data: DataArgument,
    *,
    output: Annotated[
        str | None,
        Option("-o", "--output", metavar="FILE", help="Write CSV here, or FILE.parquet."),
    ] = None,
    id_column: Annotated[
        str | None,
        Option("--id", metavar="NAME", help="Copy this column, or number the rows from 1."),
    ] = None,
    header: Annotated[str | None, Option(metavar="A,B", help="Name the output columns.")] = None,
    decision_values: Annotated[
        bool, Option("--decision-values", help="Add scores by which to rank the rows.")
    ] = False,
    threshold: Annotated[
        float | None,
        Option(
            metavar="T", help="Predict the second class from this probability or decision value."
        ),
    ] = None,
    no_escape: Annotated[
        bool, Option("--no-escape", help="Write text exactly, even if a spreadsheet would run it.")
    ] = False,
    allow_drift: Annotated[
        bool, Option("--allow-drift", help="Predict even if columns differ from the training data.")
    ] = False,
    scoring: ScoringOption = None,
    limit: LimitOption = None,
    label_column: LabelColumnOption = None,
    labels: LabelsOption = None,
    ignore: IgnoreOption = None,
    file_options: FileOptions,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    feature_count: FeatureCountOption = None,
    as_json: JsonOption = False,
) -> None:
    """Predict with a saved model, and score it if the data has labels."""
    if output is not None:
        check_output_path(output, [model, data, labels])
        check_output_format(output)
    zero_based = parse_zero_based(feature_count, file_options.index_base)
    record = load_record(model, device, n_features=feature_count, zero_based=zero_based)
    if threads:
        record.estimator.set_params(n_jobs=threads)
    codec = record.label_codec
    metric = scoring or get_default_metric(codec.task)
    check_metric_name(metric, hasattr(record.estimator, "predict_proba"))
    if decision_values and codec.task == "regression":
        raise ValueError(
            "A regression's predictions are its decision values. Drop --decision-values."
        )
    if threshold is not None:
        _check_threshold(record, threshold)
    reader_options = file_options.create_reader_options(
        data,
        codec.task,
        limit=limit,
        label_column=label_column,
        labels=labels,
        ignore=split_list_option(ignore),
        id_column=id_column,
        classes=tuple(codec.spellings),
        precomputed=record.kernel.is_precomputed,
    )
    dataset = _read_checked_dataset(reader_options, record.schema, allow_drift)
    predictions = predict_dataset(record, dataset, threshold)
    score, report = _evaluate_predictions(predictions, dataset, codec, metric)

    if output is not None or not as_json:
        table = build_prediction_table(
            codec, dataset, predictions, id_column, header, decision_values
        )
        table.write_output(output, escape=not no_escape)
    if output is None and not as_json:  # standard output has the predictions, and nothing else
        if score is not None and report is not None:
            for line in f"Score: {score:.6g} ({metric})", *format_report(report, "these rows"):
                print_note(line)
        return
    summary: dict[str, Any] = {
        "n_samples": dataset.X.shape[0],
        "metric": None if score is None else metric,
        "score": score,
    }
    if as_json:
        summary["report"] = report
    print_summary(summary, as_json)
    if report is not None and not as_json:
        print_report(report, "these rows")


def _check_threshold(record: ModelRecord, threshold: float) -> None:
    """Raise if the model cannot use `threshold`, and otherwise print what it applies to."""
    classes = get_model_classes(record)
    if classes is None or len(classes) != 2 or record.label_codec.task == MULTI_LABEL:
        raise ValueError("--threshold is for two classes. Train with --positive to get two.")
    is_probability = hasattr(record.estimator, "predict_proba")
    if math.isnan(threshold) or (is_probability and not 0 <= threshold <= 1):
        raise ValueError(
            f"--threshold must be a number, and a probability from 0 to 1; got {threshold}."
        )
    (label,) = record.label_codec.decode_predictions(np.sort(classes)[1:])
    quantity = "its probability" if is_probability else "the decision value"
    print_note(f"Predicting {label} where {quantity} is at least {threshold:g}")


def _read_checked_dataset(options: ReaderOptions, schema: Schema, allow_drift: bool) -> Dataset:
    """Read a file by the training `schema`, and raise if its values differ too much from it."""
    dataset = read_dataset(options, schema)
    describe_dataset(dataset)
    describe_unmatched_values(dataset, schema.encoder)
    if options.missing_values is None:
        check_missing_codes(dataset, schema.encoder, options.task)
    if not allow_drift and (drift := describe_drift(dataset, schema.encoder, options.task)):
        raise ValueError(f"{drift}. Check the export, or give --allow-drift.")
    if empty_count := count_empty_rows(dataset):
        warnings.warn(
            f"{empty_count:,} row(s) of {dataset.source} have no value in any feature. "
            "Each gets a prediction, from the training medians.",
            stacklevel=2,
        )
    return dataset


def _evaluate_predictions(
    predictions: Predictions, dataset: Dataset, codec: LabelCodec, metric: str
) -> tuple[float | None, Report | None]:
    """Return the score and the report for those rows of `dataset` that have a label."""
    if dataset.labels is None:
        return None, None
    # In multi-label data, an empty string is the empty set of labels.
    row_indices = np.flatnonzero((dataset.labels != "") | dataset.is_multi_label)
    if len(row_indices) < len(dataset.labels):
        print_note(f"Only the {len(row_indices):,} rows that have a label are scored")
    y_true = codec.encode_labels(dataset.labels[row_indices], dataset.source)
    if y_true is None:
        return None, None
    possible_labels = y_true if predictions.is_regression else predictions.classes
    check_metric_for_labels(metric, codec.task, possible_labels)
    score = compute_score(metric, predictions, y_true, row_indices)
    return score, compute_report(codec, predictions, y_true, row_indices)
