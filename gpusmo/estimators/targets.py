"""The validated targets and weights of the training rows, for all rows or for one fold."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpusmo.estimators.validation import (
    check_sample_weight,
    check_weighted_class_count,
    compute_class_weights,
)


@dataclass(frozen=True)
class TrainingTargets:
    """Real targets, or ones for a one-class model. `values` has an entry for every row."""

    values: np.ndarray
    sample_weight: np.ndarray  # 0 for a row that is excluded
    classes: np.ndarray | None = None
    class_weights: np.ndarray | None = None

    @property
    def class_count(self) -> int:
        return 1

    @property
    def is_multi_target(self) -> bool:
        return self.values.ndim == 2

    @property
    def weight(self) -> np.ndarray:
        """The factor by which each row's C is multiplied."""
        return self.sample_weight

    def restrict_to_fold(self, train_indices: np.ndarray) -> Self:
        """Return a copy with weight only on `train_indices`. A repeated index adds weight."""
        row_count = len(self.values)
        weight = self.sample_weight * np.bincount(train_indices, minlength=row_count)
        return replace(self, sample_weight=check_sample_weight(weight, row_count))


@dataclass(frozen=True, kw_only=True)
class ClassTargets(TrainingTargets):
    """`values` are indices into `classes`. At least two classes have a positive weight."""

    classes: np.ndarray
    class_weights: np.ndarray
    # The estimator's parameter, since the result of "balanced" depends on the fold.
    class_weight: dict[Any, float] | str | None

    def __post_init__(self) -> None:
        check_weighted_class_count(self.values, self.weight)

    @property
    def class_count(self) -> int:
        return len(self.classes)

    @property
    def weight(self) -> np.ndarray:
        return self.sample_weight * self.class_weights[self.values]

    def restrict_to_fold(self, train_indices: np.ndarray) -> Self:
        class_indices = self.values[train_indices]
        if (class_count := len(np.unique(class_indices))) < 2:
            raise ValueError(f"A fold's training rows need at least 2 classes; got {class_count}.")
        class_weights = compute_class_weights(self.class_weight, self.classes, class_indices)
        return replace(super().restrict_to_fold(train_indices), class_weights=class_weights)


class MultiTargets(TrainingTargets):
    """`values`, `weight` and `class_weights` have a row for each target. Labels are -1 and +1."""

    @property
    def weight(self) -> np.ndarray:
        if self.class_weights is None:
            return np.broadcast_to(self.sample_weight, self.values.shape)
        class_indices = (self.values > 0).astype(np.intp)
        return self.sample_weight * np.take_along_axis(self.class_weights, class_indices, axis=1)
