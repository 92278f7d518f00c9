"""The folds of cross-validation, and of a permutation test, generated one at a time."""

from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import StratifiedKFold
from sklearn.utils import _safe_indexing as take_rows  # public, in spite of its name

from gpusmo.estimators.search.folds import Split, generate_splits

_MAX_CACHED_VALUES = 1 << 22


class PermutedFold(NamedTuple):
    permutation_index: int  # 0 for the original targets
    permutation: np.ndarray  # row i has the target y[permutation[i]]
    train_indices: np.ndarray
    test_indices: np.ndarray


def generate_permutations(
    row_count: int, groups: np.ndarray | None, count: int, random_state: np.random.RandomState
) -> Iterator[np.ndarray]:
    """Yield the identity, and then the `count` permutations that scikit-learn would draw."""
    yield np.arange(row_count)
    group_rows = [np.arange(row_count)]
    if groups is not None:
        group_rows = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    for _ in range(count):
        permutation = np.arange(row_count)
        for rows in group_rows:
            permutation[rows] = random_state.permutation(rows)
        yield permutation


class FoldGenerator:
    """Splits the rows anew for each permutation of `y`, since a splitter may stratify.

    `StratifiedKFold` takes longer than solving its folds. It numbers the classes by their first
    rows, and the fold of a class's k-th row then depends only on the sizes of the classes. So its
    result is reused for every permutation with the same sequence of class sizes.
    """

    def __init__(self, splitter: Any, X: Any, y: Any, groups: np.ndarray | None) -> None:
        self._splitter = splitter
        self._X = X
        self._y = y
        self._groups = groups
        self._labels = None
        if type(splitter) is StratifiedKFold and (
            not splitter.shuffle or isinstance(splitter.random_state, Integral)
        ):
            self._labels = np.unique(y, return_inverse=True)[1]
        self._test_masks: dict[bytes, np.ndarray] = {}  # by class sizes; rows are sorted by class

    def generate_folds(self, permutations: Iterable[np.ndarray]) -> Iterator[PermutedFold]:
        for index, permutation in enumerate(permutations):
            for split in self._split_rows(permutation):
                yield PermutedFold(index, permutation, *split)

    def _split_rows(self, permutation: np.ndarray) -> list[Split]:
        if self._labels is None:
            return self._call_splitter(permutation)
        labels = self._labels[permutation]
        _, first_rows, class_sizes = np.unique(labels, return_index=True, return_counts=True)
        key = class_sizes[first_rows.argsort()].tobytes()
        sorted_rows = first_rows[labels].argsort(kind="stable")
        if key in self._test_masks:
            test_masks = self._test_masks[key][:, sorted_rows.argsort()]
            return [((~mask).nonzero()[0], mask.nonzero()[0]) for mask in test_masks]
        splits = self._call_splitter(permutation)
        if len(self._test_masks) * len(splits) * len(labels) < _MAX_CACHED_VALUES:
            self._test_masks[key] = np.array([np.isin(sorted_rows, test) for _, test in splits])
        return splits

    def _call_splitter(self, permutation: np.ndarray) -> list[Split]:
        y = take_rows(self._y, permutation)
        return generate_splits(self._splitter, self._X, y, self._groups)
