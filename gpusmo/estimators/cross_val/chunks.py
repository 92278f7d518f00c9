"""Groups a stream of folds into chunks of bounded size, and describes each chunk with arrays."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gpusmo.backend import memory_model
from gpusmo.estimators.cross_val.splits import PermutedFold
from gpusmo.estimators.task import TrainingTask
from gpusmo.training.folds.fold_problems import FoldProblems, sum_by_class


class FoldChunk(NamedTuple):
    folds: list[PermutedFold]
    problems: FoldProblems
    # Whether each fold trains on every class, with a feasible nu. The others need an ordinary
    # fit, which has fewer classes or raises an error.
    is_regular: np.ndarray


def generate_chunks(folds: Iterable[PermutedFold], task: TrainingTask) -> Iterator[FoldChunk]:
    """Yield `folds` in order, and read only as many ahead as one chunk has."""
    row_count = len(task.targets.values)
    pair_count = max(1, task.targets.class_count * (task.targets.class_count - 1) // 2)
    pending: list[PermutedFold] = []
    max_test_count = 0
    for fold in folds:
        max_test_count = max(max_test_count, len(fold.test_indices))
        if len(pending) >= memory_model.compute_max_chunk_folds(
            row_count, max_test_count * pair_count
        ):
            yield _create_chunk(pending, task)
            pending = []
        pending.append(fold)
    yield _create_chunk(pending, task)


def _create_chunk(folds: list[PermutedFold], task: TrainingTask) -> FoldChunk:
    targets = task.targets
    row_count = len(targets.values)
    values = targets.values[np.array([fold.permutation for fold in folds])]
    train_counts = np.array(
        [np.bincount(fold.train_indices, minlength=row_count) for fold in folds]
    )
    test_counts = np.array([len(fold.test_indices) for fold in folds])
    test_indices = np.full((len(folds), test_counts.max()), -1)
    is_test = np.arange(test_counts.max()) < test_counts[:, None]
    test_indices[is_test] = np.concatenate([fold.test_indices for fold in folds])

    weights = train_counts * targets.sample_weight
    if targets.class_weights is None:
        is_regular = weights.any(axis=1)
    else:
        weights *= _compute_class_factors(task, values, train_counts)
        class_totals = sum_by_class(values, targets.class_count, weights)
        min_totals = class_totals.min(axis=1)
        is_regular = min_totals > 0
        if task.dual.svm_type == "nu-svc":
            is_regular &= task.dual.nu * (min_totals + class_totals.max(axis=1)) <= 2 * min_totals
    return FoldChunk(folds, FoldProblems(values, weights, train_counts, test_indices), is_regular)


def _compute_class_factors(
    task: TrainingTask, labels: np.ndarray, train_counts: np.ndarray
) -> np.ndarray:
    """Return the weight that the estimator's `class_weight` gives each of the folds' `labels`."""
    targets = task.targets
    if getattr(targets, "class_weight", None) != "balanced":
        assert targets.class_weights is not None
        return targets.class_weights[labels]
    class_sizes = sum_by_class(labels, targets.class_count, train_counts)
    mean_sizes = class_sizes.mean(axis=1, keepdims=True)
    return np.take_along_axis(mean_sizes / np.maximum(class_sizes, 1), labels, axis=1)
