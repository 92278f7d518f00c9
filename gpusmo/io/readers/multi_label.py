"""Labels of multi-label data, where a row has any number of them, such as `3,7`."""

import warnings
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from gpusmo.io.readers.categories import match_categories
from gpusmo.io.readers.cell_parsing import format_list
from gpusmo.io.readers.label_codec import LabelCodec

MULTI_LABEL = "multi-label"


def split_labels(text: str) -> list[str]:
    return [label for label in text.split(",") if label]


@dataclass(frozen=True)
class MultiLabelCodec(LabelCodec):
    """Converts label lists to an indicator matrix with a column for each of `spellings`."""

    @classmethod
    def from_label_lists(cls, labels: np.ndarray) -> "MultiLabelCodec":
        """Return the codec for `labels`, each of which is numbers joined by commas."""
        spelling_by_value = {
            Decimal(label): label for text in labels for label in split_labels(text)
        }
        return cls(MULTI_LABEL, [spelling_by_value[value] for value in sorted(spelling_by_value)])

    def encode_labels(self, labels: np.ndarray | None, source: str) -> np.ndarray | None:
        if labels is None:
            return None
        label_lists = list(map(split_labels, labels))
        distinct_labels = list(dict.fromkeys(label for row in label_lists for label in row))
        column_indices = match_categories(distinct_labels, self.spellings)
        column_by_label = dict(zip(distinct_labels, column_indices, strict=True))
        if unseen := [label for label, index in column_by_label.items() if index < 0]:
            warnings.warn(
                f"{source} has new labels, which are not scored: {format_list(unseen)}.",
                stacklevel=2,
            )
        # An extra last column receives the unseen labels, whose index is -1.
        indicators = np.zeros((len(label_lists), len(self.spellings) + 1), np.int8)
        for row, row_labels in zip(indicators, label_lists, strict=True):
            row[[column_by_label[label] for label in row_labels]] = 1
        return indicators[:, :-1]

    def decode_predictions(self, predicted: np.ndarray) -> list[str]:
        """Return the labels of each row of an indicator matrix, or of each 1-D column index."""
        spellings = np.array(self.spellings, object)
        if predicted.ndim == 1:
            return list(spellings[predicted])
        return [",".join(spellings[row > 0]) for row in predicted]
