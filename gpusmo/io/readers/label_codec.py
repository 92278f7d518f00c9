"""Conversion between the labels in a file and the targets of an estimator."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal

import numpy as np

from gpusmo.io.readers.categories import (
    fold_case,
    match_categories,
    merge_spellings,
    normalize_label,
)
from gpusmo.io.readers.cell_parsing import format_list, is_number, quote_cell

_UNSEEN_INTEGER_CLASS = 2**62  # every integer class has a smaller absolute value


@dataclass(frozen=True)
class LabelCodec:
    """Converts labels to targets. Classes are integers if all are distinct ones, and else text."""

    task: str
    spellings: list[str] = field(default_factory=list)  # of each class, in the training file
    positive: str | None = None  # the label that becomes 1, while all others become -1

    @classmethod
    def from_labels(
        cls, task: str, labels: np.ndarray | None, positive: str | None, is_exact: bool = False
    ) -> "LabelCodec":
        """Return the codec for training `labels`. With `is_exact`, 1.1 and 1.10 are two classes."""
        if task == "regression" or labels is None:
            return cls(task, [] if positive is None else [positive], positive)
        spelling_by_label = merge_spellings(
            Counter(labels), fold_case if is_exact else normalize_label
        )
        merges = [
            f"{quote_cell(label)} as {quote_cell(spelling)}"
            for label, spelling in spelling_by_label.items()
            if label != spelling
        ]
        if merges:
            warnings.warn(f"Some labels are one class: {', '.join(merges[:8])}.", stacklevel=2)
        spellings = sorted(set(spelling_by_label.values()))
        if all(map(is_number, spellings)):
            spellings.sort(key=Decimal)
        if positive is not None and match_categories([positive], spellings) == [-1]:
            raise ValueError(
                f"--positive {positive} is not among the labels {format_list(spellings)}."
            )
        return cls(task, spellings, positive)

    @property
    def has_integer_classes(self) -> bool:
        are_integers = all(map(_is_integer, self.spellings))
        return are_integers and len(set(map(Decimal, self.spellings))) == len(self.spellings)

    def encode_labels(self, labels: np.ndarray | None, source: str) -> np.ndarray | None:
        """Return the correct prediction for each of `labels`, or None if they do not imply one."""
        if labels is None:
            return None
        if self.task == "regression":
            row = next((row for row, label in enumerate(labels) if not is_number(label)), None)
            if row is not None:
                raise ValueError(
                    f"{source}, row {row + 1}: regression needs a number, but the label is "
                    f"{quote_cell(labels[row])}. See --label-column, --type."
                )
            return labels.astype(np.float64)
        distinct_labels = list(dict.fromkeys(labels))
        if self.task == "one-class" and self.positive is None:
            are_signs = set(map(normalize_label, distinct_labels)) <= {-1, 1}
            return labels.astype(float).astype(int) if are_signs else None
        if self.task == "classification":
            self._warn_unseen_labels(distinct_labels, source)
        index_by_label = {label: index for index, label in enumerate(distinct_labels)}
        classes = np.array(self.get_classes(distinct_labels))
        return classes[[index_by_label[label] for label in labels]]

    def get_classes(self, labels: list[str]) -> list[int] | list[str]:
        """Return the estimator's class for each of `labels`; for an unseen one, another value."""
        class_indices = match_categories(labels, self.spellings)
        if self.positive is not None:
            (positive_index,) = match_categories([self.positive], self.spellings)
            return [1 if index == positive_index else -1 for index in class_indices]
        texts = [
            label if index < 0 else self.spellings[index]
            for label, index in zip(labels, class_indices, strict=True)
        ]
        if not self.has_integer_classes:
            return texts
        return [
            int(Decimal(text)) if _is_integer(text) else _UNSEEN_INTEGER_CLASS for text in texts
        ]

    def decode_predictions(self, predicted: np.ndarray) -> list[str]:
        """Return each value of `predicted` as text; a class, as the training file spelled it."""
        spelling_by_class = {}
        if self.task == "classification" and self.positive is None:
            classes = self.get_classes(self.spellings)
            spelling_by_class = dict(zip(classes, self.spellings, strict=True))
        return [spelling_by_class.get(value) or str(value) for value in predicted.tolist()]

    def _warn_unseen_labels(self, labels: list[str], source: str) -> None:
        class_indices = match_categories(labels, self.spellings)
        unseen = [label for label, index in zip(labels, class_indices, strict=True) if index < 0]
        if unseen:
            effect = "count as errors" if self.positive is None else "count as the rest"
            warnings.warn(
                f"{source} has new labels, which {effect}: {format_list(unseen)}.", stacklevel=3
            )


def _is_integer(label: str) -> bool:
    if not is_number(label):
        return False
    value = Decimal(label)
    return abs(value) < _UNSEEN_INTEGER_CLASS and value % 1 == 0
