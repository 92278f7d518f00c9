"""Splits rows for `--folds` and `--test-size`: shuffled, by `--groups`, or by `--time-column`."""

import warnings
from dataclasses import replace

import numpy as np
from sklearn import model_selection

from gpusmo.cli.console import print_note
from gpusmo.cli.evaluation import requires_every_class
from gpusmo.cli.preprocessing import take_rows
from gpusmo.estimators.search.folds import Split
from gpusmo.io.readers.cell_parsing import format_list
from gpusmo.io.readers.dataset import Dataset
from gpusmo.io.readers.label_codec import LabelCodec
from gpusmo.io.readers.multi_label import MULTI_LABEL


def generate_folds(
    dataset: Dataset,
    y: np.ndarray | None,
    codec: LabelCodec,
    metric: str,
    fold_count: int,
    seed: int,
) -> list[Split]:
    """Return folds in time order if `dataset` has times, and otherwise shuffled folds."""
    if y is None:
        raise ValueError(
            "--folds needs labels to score: 1 and -1, or name inliers with --positive."
        )
    if dataset.time_ranks is None:
        folds = _generate_shuffled_folds(dataset, y, codec, metric, fold_count, seed)
    else:
        folds = _generate_time_folds(dataset.time_ranks, fold_count)
    _check_training_classes(y, folds, codec)
    return folds


def generate_holdout_split(
    dataset: Dataset, y: np.ndarray | None, codec: LabelCodec, test_fraction: float, seed: int
) -> Split:
    """Return the sorted training and test indices for `--test-size`, stratified where possible."""
    row_count = dataset.X.shape[0]
    indices = np.arange(row_count)
    test_count = int(np.ceil(test_fraction * row_count))
    if (ranks := dataset.time_ranks) is not None:
        # Rows of equal time stay together, and the earliest time is always for training.
        is_test = ranks >= max(1, np.sort(ranks)[-test_count])
        if not is_test.any():
            raise ValueError("--time-column has one value, so no rows are later than others.")
    elif (groups := _get_group_indices(dataset, 2, "--test-size")) is not None:
        shuffled_groups = np.random.default_rng(seed).permutation(np.unique(groups))
        cumulative_counts = np.cumsum(np.bincount(groups)[shuffled_groups])[:-1]
        test_group_count = np.abs(cumulative_counts - test_count).argmin() + 1
        is_test = np.isin(groups, shuffled_groups[:test_group_count])
    elif test_count == row_count:
        raise ValueError(
            f"--test-size {test_fraction:g} leaves none of the {row_count} rows for training. "
            "Give a smaller fraction."
        )
    else:
        can_stratify = y is not None and _has_classes(codec) and _can_stratify(y, test_count)
        _, test_indices = model_selection.train_test_split(
            indices, test_size=test_count, random_state=seed, stratify=y if can_stratify else None
        )
        is_test = np.isin(indices, test_indices)
    print_note(f"Holding out {is_test.sum():,} rows for the test")
    split = indices[~is_test], indices[is_test]
    if y is not None:
        _check_training_classes(y, [split], codec)
    return split


def select_rows(dataset: Dataset, row_indices: np.ndarray) -> Dataset:
    def take_values(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else values[row_indices]

    return replace(
        dataset,
        X=take_rows(dataset.X, row_indices),
        labels=take_values(dataset.labels),
        weights=take_values(dataset.weights),
        time_ranks=take_values(dataset.time_ranks),
        extra_columns=take_values(dataset.extra_columns),
        groups={key: groups[row_indices] for key, groups in dataset.groups.items()},
    )


def _has_classes(codec: LabelCodec) -> bool:
    return codec.task not in ("regression", MULTI_LABEL)


def _can_stratify(y: np.ndarray, test_count: int) -> bool:
    """Return whether both parts of a split can hold a row of every class in `y`."""
    class_sizes = np.unique(y, return_counts=True)[1]
    return bool(class_sizes.min() > 1) and len(class_sizes) <= min(test_count, len(y) - test_count)


def _check_training_classes(y: np.ndarray, splits: list[Split], codec: LabelCodec) -> None:
    """Raise if the training rows of each of `splits` have one class, due to groups or times."""
    if codec.task != "classification":
        return
    if all(len(np.unique(y[train_indices])) == 1 for train_indices, _ in splits):
        train_indices = splits[-1][0]
        label = format_list(codec.decode_predictions(y[train_indices[:1]]))
        raise ValueError(
            f"The {len(train_indices):,} training rows of a split all have the class {label}. "
            "Give more --folds or a smaller --test-size."
        )


def _get_group_indices(dataset: Dataset, min_group_count: int, option: str) -> np.ndarray | None:
    """Return each row's group index, or None if the rows are independent."""
    if not dataset.groups:
        return None
    if len(dataset.groups) > 1:
        raise ValueError(
            f"The identifiers {format_list(dataset.groups)} of {dataset.source} repeat. Name the "
            "one whose rows must stay together with --groups, or give --groups none."
        )
    ((key, groups),) = dataset.groups.items()
    if (group_count := len(np.unique(groups))) < min_group_count:
        raise ValueError(
            f"{option} needs at least {min_group_count} groups, and column {format_list([key])} "
            f"has {group_count}. Give another --groups, or --groups none."
        )
    return groups


def _generate_shuffled_folds(
    dataset: Dataset, y: np.ndarray, codec: LabelCodec, metric: str, fold_count: int, seed: int
) -> list[Split]:
    """Return folds that are stratified for classes, and that keep any groups together."""
    _check_class_sizes(y, codec, metric, fold_count)
    groups = _get_group_indices(dataset, fold_count, f"--folds {fold_count}")
    if _has_classes(codec):
        has_groups = groups is not None
        splitter_class = (
            model_selection.StratifiedGroupKFold if has_groups else model_selection.StratifiedKFold
        )
    else:
        splitter_class = model_selection.KFold if groups is None else model_selection.GroupKFold
    splitter = splitter_class(fold_count, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # about rare classes, without their labels
        folds = list(splitter.split(y, y, groups))
    if not all(len(test_indices) for _, test_indices in folds):
        raise ValueError(f"There are too few groups to stratify --folds {fold_count}. Give fewer.")
    return folds


def _check_class_sizes(y: np.ndarray, codec: LabelCodec, metric: str, fold_count: int) -> None:
    """Raise if `y` has too few rows for `fold_count` folds. Warn if only some classes do."""
    strata = y if _has_classes(codec) else np.zeros(len(y))
    classes, class_sizes = np.unique(strata, return_counts=True)
    if fold_count > class_sizes.max():
        raise ValueError(
            f"There are too few rows for --folds {fold_count}. Give at most {class_sizes.max()}."
        )
    if not _has_classes(codec):
        return
    if rare_labels := codec.decode_predictions(classes[class_sizes < fold_count]):
        cause = (
            f"The class(es) {format_list(rare_labels)} have fewer rows than the {fold_count} folds"
        )
        lacks_two_classes = codec.task == "classification" and (class_sizes > 1).sum() < 2
        if requires_every_class(metric) or lacks_two_classes:
            raise ValueError(
                f"{cause}, too few to score. Add rows, merge classes or lower --folds."
            )
        warnings.warn(f"{cause}, so some folds test none of them.", stacklevel=2)


def _generate_time_folds(time_ranks: np.ndarray, fold_count: int) -> list[Split]:
    """Return folds that test `fold_count` successive periods, and train on all earlier rows."""
    times = np.unique(time_ranks)
    if len(times) <= fold_count:
        raise ValueError(
            f"--folds {fold_count} needs at least {fold_count + 1} distinct values of "
            f"--time-column; got {len(times)}."
        )
    return [
        (
            np.flatnonzero(time_ranks <= times[train[-1]]),
            np.flatnonzero(np.isin(time_ranks, times[test])),
        )
        for train, test in model_selection.TimeSeriesSplit(fold_count).split(times)
    ]
