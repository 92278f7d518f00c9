"""A description of many folds, each with its own targets, and the inputs of their problems."""

from typing import NamedTuple

import numpy as np

from gpusmo.model.model import list_class_pairs


class FoldProblems(NamedTuple):
    """Host arrays with a row for each fold. A fold has a problem for each class pair, or one."""

    targets: np.ndarray  # (folds, rows): class indices, or real values
    weights: np.ndarray  # (folds, rows): the factors on C, and 0 outside the training rows
    train_counts: np.ndarray  # (folds, rows): how often the training indices name each row
    test_indices: np.ndarray  # (folds, the most test rows), padded with -1

    def select_folds(self, fold_indices: np.ndarray) -> "FoldProblems":
        return FoldProblems(*(array[fold_indices] for array in self))

    def build_inputs(self, class_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row indices, targets and weights of the problems, with pairs varying fastest.

        Each has the shape (problems, samples), and ends with padding, whose row index is -1.
        """
        if class_count > 2:
            return self._build_pair_inputs(class_count)
        # Every problem has all rows in order, so that the full matrix can be its working set.
        fold_count, row_count = self.targets.shape
        row_indices = np.tile(np.append(np.arange(row_count), -1), (fold_count, 1))
        targets, weights = np.zeros((2, fold_count, row_count + 1))
        targets[:, :-1] = self.targets if class_count == 1 else 1 - 2 * self.targets
        weights[:, :-1] = self.weights
        return row_indices, targets, weights

    def _build_pair_inputs(self, class_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give each problem only the training rows of its two classes."""
        labels = np.where(self.weights > 0, self.targets, class_count)
        sorted_rows = np.argsort(labels, axis=1, kind="stable")
        sizes = sum_by_class(labels, class_count + 1)[:, :-1, None]
        starts = np.cumsum(sizes, axis=1) - sizes
        first, second = list_class_pairs(class_count).T
        sample_counts = sizes[:, first] + sizes[:, second]  # (folds, pairs, 1)
        columns = np.arange(sample_counts.max() + 1)
        in_first_class = columns < sizes[:, first]
        is_sample = columns < sample_counts
        offsets = np.where(in_first_class, starts[:, first], starts[:, second] - sizes[:, first])
        positions = np.where(is_sample, offsets + columns, 0)

        fold_indices = np.arange(len(labels))[:, None, None]
        row_indices = sorted_rows[fold_indices, positions]
        weights = np.where(is_sample, self.weights[fold_indices, row_indices], 0.0)
        shape = -1, len(columns)
        return (
            np.where(is_sample, row_indices, -1).reshape(shape),
            np.where(in_first_class, 1.0, -1.0).reshape(shape),
            weights.reshape(shape),
        )


def sum_by_class(
    labels: np.ndarray, class_count: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return, for each row of `labels`, the count of each class or the sum of its `weights`."""
    bins = labels + class_count * np.arange(len(labels))[:, None]
    flat_weights = None if weights is None else weights.ravel()
    sums = np.bincount(bins.ravel(), flat_weights, len(labels) * class_count)
    return sums.reshape(-1, class_count)
