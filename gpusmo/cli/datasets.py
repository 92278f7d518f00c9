"""Loads the training and test data of `train` and `search`, and checks it for common mistakes."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from sklearn.base import clone

from gpusmo.cli.console import print_note
from gpusmo.cli.drift import check_missing_codes, describe_drift
from gpusmo.cli.evaluation import check_metric_for_labels, check_metric_name, get_default_metric
from gpusmo.cli.notes import describe_dataset
from gpusmo.cli.options import DataOptions, FileOptions, ModelOptions, SvmType, split_list_option
from gpusmo.cli.preprocessing import copy_number_formats
from gpusmo.cli.splits import generate_folds, generate_holdout_split, select_rows
from gpusmo.estimators.search.folds import Split
from gpusmo.estimators.validation import MAX_CLASS_COUNT
from gpusmo.io.model_file.training_metadata import TASK_BY_SVM_TYPE
from gpusmo.io.readers.cell_parsing import format_list, is_number, quote_cell
from gpusmo.io.readers.dataset import Dataset, ReaderOptions
from gpusmo.io.readers.dataset_reader import read_dataset
from gpusmo.io.readers.label_codec import LabelCodec
from gpusmo.io.readers.multi_label import MULTI_LABEL, MultiLabelCodec
from gpusmo.kernels.formula import KERNELS

_MAX_TYPICAL_CLASS_COUNT = 20  # more distinct labels may be a quantity or an ID
_MIN_ID_DISTINCT_FRACTION = 0.9  # of the rows


@dataclass(frozen=True)
class LoadedDatasets:
    """The data of a command. `y_train` and `y_test` are the labels as `codec` encodes them."""

    codec: LabelCodec
    metric: str
    train: Dataset
    y_train: np.ndarray | None  # None only for one-class data
    test: Dataset | None
    y_test: np.ndarray | None

    @property
    def task(self) -> str:
        return self.codec.task

    def generate_folds(self, fold_count: int, seed: int) -> list[Split]:
        return generate_folds(self.train, self.y_train, self.codec, self.metric, fold_count, seed)


def load_datasets(
    data_options: DataOptions, file_options: FileOptions, model_options: ModelOptions
) -> LoadedDatasets:
    """Read the training and the test data, so that an error in the latter precedes the fit."""
    svm_type = model_options.svm_type or SvmType.C_SVC
    task = TASK_BY_SVM_TYPE[svm_type]
    is_precomputed = KERNELS[model_options.kernel].is_precomputed
    _check_options(data_options, task, is_precomputed)
    check_metric_name(data_options.scoring or get_default_metric(task), model_options.probability)
    train = _read_training_data(data_options, file_options, task, is_precomputed)
    codec = _create_codec(train, task, data_options, model_options)
    metric = data_options.scoring or get_default_metric(codec.task)
    y_train = codec.encode_labels(train.labels, train.source)

    test = y_test = None
    if data_options.test_size is not None:
        train_indices, test_indices = generate_holdout_split(
            train, y_train, codec, data_options.test_size, model_options.seed
        )
        test = select_rows(train, test_indices)
        train = select_rows(train, train_indices)
        if y_train is not None:
            y_test = y_train[test_indices]
            y_train = y_train[train_indices]
    elif data_options.test or train.has_test_split:
        reader_options = file_options.create_reader_options(
            data_options.test or data_options.data,
            codec.task,
            limit=data_options.test_limit,
            labels=data_options.test_labels,
            precomputed=is_precomputed,
            classes=tuple(codec.spellings),
            for_scoring=True,
        )
        test = _read_test_data(reader_options, train)
        y_test = codec.encode_labels(test.labels, test.source)
    elif data_options.test_labels or data_options.test_limit:
        raise ValueError("--test-labels and --test-limit need test data. Name it with --test.")

    description = f"Task: {_describe_task(codec)} ({svm_type})"
    y_scored = y_test if y_train is None else y_train
    if y_scored is None:
        print_note(description)
    else:
        print_note(f"{description}; metric: {metric}")
        check_metric_for_labels(metric, codec.task, y_scored)
    return LoadedDatasets(codec, metric, train, y_train, test, y_test)


def _check_options(options: DataOptions, task: str, is_precomputed: bool) -> None:
    if task == "regression" and options.positive is not None:
        raise ValueError("--positive makes two classes. Drop it, or the regression --type.")
    if options.time_column and options.groups not in (None, "none"):
        raise ValueError("--groups and --time-column each decide the folds. Give one of them.")
    if options.test_size is None:
        return
    if not 0 < options.test_size < 1:
        raise ValueError(
            f"--test-size must be between 0 and 1, such as 0.2; got {options.test_size:g}."
        )
    if options.test or options.test_labels or options.test_limit:
        raise ValueError("--test-size replaces --test and its options. Give one of them.")
    if is_precomputed:
        raise ValueError("--test-size would change a precomputed kernel's columns. Use --folds.")


def _read_training_data(
    options: DataOptions, file_options: FileOptions, task: str, is_precomputed: bool
) -> Dataset:
    reader_options = file_options.create_reader_options(
        options.data,
        task,
        limit=options.limit,
        label_column=options.label_column,
        labels=options.labels,
        ignore=split_list_option(options.ignore),
        weights=options.weights,
        categorical=split_list_option(options.categorical),
        keep=split_list_option(options.keep),
        groups=None if options.groups == "none" else options.groups,
        time_column=options.time_column,
        precomputed=is_precomputed,
        classes=() if options.positive is None else (options.positive,),
    )
    train = read_dataset(reader_options)
    if train.labels is None and task != "one-class":
        raise ValueError(f"{train.source} has no labels. Name their file with --labels.")
    describe_dataset(train)
    if options.groups == "none" or options.time_column:
        train.groups = {}
    elif len(train.groups) == 1:
        hint = "" if options.groups else "; --groups none turns that off"
        print_note(
            f"Folds and --test-size keep equal values of {format_list(train.groups)} together{hint}"
        )
    train.schema.scales_extra_columns = task == "one-class"
    return train


def _read_test_data(options: ReaderOptions, train: Dataset) -> Dataset:
    """Read and check a test file as `predict` does. Drift only warns, since the score shows it."""
    encoder = None
    if train.schema.encoder is not None:
        encoder = clone(train.schema.encoder).fit(train.X)
        copy_number_formats(train, encoder)
    test = read_dataset(options, replace(train.schema, encoder=encoder))
    describe_dataset(test)
    if options.missing_values is None:
        check_missing_codes(test, encoder, options.task)
    if drift := describe_drift(test, encoder, options.task):
        warnings.warn(f"{drift}.", stacklevel=2)
    if test.labels is None and options.task != "one-class":
        raise ValueError(
            f"{test.source} has no labels to test against. Name their file with "
            "--test-labels, or save the model with -o and use gpusmo predict."
        )
    return test


def _describe_task(codec: LabelCodec) -> str:
    if codec.positive is not None:
        return f"{codec.task}, 2 classes: {quote_cell(codec.positive)} (1) against the rest (-1)"
    if codec.task == "classification":
        return f"classification, {len(codec.spellings):,} classes"
    if codec.task == MULTI_LABEL:
        return f"multi-label classification, {len(codec.spellings):,} labels against the rest"
    return "outlier detection" if codec.task == "one-class" else codec.task


def _create_codec(
    train: Dataset, task: str, data_options: DataOptions, model_options: ModelOptions
) -> LabelCodec:
    if train.is_multi_label:
        return _create_multi_label_codec(train, data_options, model_options)
    positive = data_options.positive
    codec = LabelCodec.from_labels(task, train.labels, positive, train.has_exact_labels)
    if task == "classification" and positive is None:
        is_explicit = model_options.svm_type is not None or train.has_exact_labels
        _check_classes(train, codec, is_explicit)
    return codec


def _create_multi_label_codec(
    train: Dataset, data_options: DataOptions, model_options: ModelOptions
) -> MultiLabelCodec:
    is_set_by_option = {
        f"--type {model_options.svm_type}": model_options.svm_type not in (None, SvmType.C_SVC),
        "--positive": data_options.positive is not None,
        "--labels": data_options.labels is not None,
        "--class-weight, other than balanced,": model_options.class_weight
        not in (None, "balanced"),
    }
    if options := [option for option, is_set in is_set_by_option.items() if is_set]:
        raise ValueError(f"{options[0]} does not apply to the multi-label rows of {train.source}.")
    codec = MultiLabelCodec.from_label_lists(train.labels)
    if not 2 <= (label_count := len(codec.spellings)) <= MAX_CLASS_COUNT:
        raise ValueError(
            f"{train.source} has {label_count:,} different label(s), and multi-label training "
            f"takes from 2 to {MAX_CLASS_COUNT:,}."
        )
    return codec


def _check_classes(train: Dataset, codec: LabelCodec, is_explicit: bool) -> None:
    """Raise if the labels of `train` look like a quantity or an ID.

    If `is_explicit`, the user has asked for classification, and only the class count is checked.
    """
    labels = codec.spellings
    class_count = len(labels)
    row_count = train.X.shape[0]
    may_be_quantity = not is_explicit and all(map(is_number, labels))
    if class_count == 1:
        raise ValueError(
            f"Every label in {train.source} is {quote_cell(labels[0])}, and classification "
            "needs two classes. Check --label-column and --limit, or use --type one-class."
        )
    if may_be_quantity and not codec.has_integer_classes:
        example = next((label for label in labels if float(label) % 1), labels[-1])
        raise ValueError(
            f"{train.source} has fractional labels, such as {example}. Use --type svr for "
            "regression, --type c-svc if they are classes, or another --label-column."
        )
    are_all_distinct = class_count == row_count > 2
    are_mostly_distinct = class_count > max(
        _MAX_TYPICAL_CLASS_COUNT, _MIN_ID_DISTINCT_FRACTION * row_count
    )
    may_be_id = not is_explicit and (are_all_distinct or are_mostly_distinct)
    if class_count > MAX_CLASS_COUNT or may_be_id:
        raise ValueError(
            f"{train.source} has {class_count:,} classes in {row_count:,} rows. If the label is an "
            "ID, use --ignore and --label-column; if it is a quantity, use --type svr."
        )
    if may_be_quantity and class_count > _MAX_TYPICAL_CLASS_COUNT:
        # Class numbers are consecutive and repeat. A quantity skips values, or has rare extremes.
        values, class_sizes = np.unique(train.labels.astype(float), return_counts=True)
        if np.ptp(values) >= class_count or class_sizes.min() == 1:
            raise ValueError(
                f"The labels of {train.source} are {class_count:,} different numbers. Use "
                "--type svr if they are a quantity, or --type c-svc if they are classes."
            )
        warnings.warn(
            f"The labels are {class_count:,} different numbers, each taken as a class. If they are "
            "a quantity, use --type svr.",
            stacklevel=2,
        )
