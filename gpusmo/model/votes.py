"""Classes from one-vs-one decision values of shape (rows, pairs)."""

from functools import cached_property, lru_cache

import numpy as np

from gpusmo.backend import Array, Backend
from gpusmo.model.model import build_pair_indices


@lru_cache(maxsize=1)
def _build_vote_indices(class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's pairs, flattened, and whether it is their first class."""
    is_first = np.arange(class_count)[:, None] <= np.arange(class_count - 1)
    return build_pair_indices(class_count).ravel(), is_first


class OneVsOneVotes:
    """Holds the index arrays for one number of classes, on one device."""

    def __init__(self, backend: Backend, class_count: int) -> None:
        self._xp = backend.xp
        self._class_count = class_count
        self._pair_indices, self._is_first = map(backend.asarray, _build_vote_indices(class_count))

    def select_classes(
        self, decision_values: Array, break_ties: bool, tie_ranks: Array | None = None
    ) -> Array:
        """Return the index of each row's class with most votes.

        A tie goes to the most confident class with `break_ties`, or else to the lowest of
        `tie_ranks`, or else to the first class.
        """
        if break_ties:
            scores = self.compute_scores(decision_values)
        elif tie_ranks is not None:
            scores = self._count_votes(decision_values) * self._class_count - tie_ranks
        else:
            scores = self._count_votes(decision_values)
        return self._xp.argmax(scores, axis=1)

    def compute_scores(self, decision_values: Array) -> Array:
        """Return scikit-learn's "ovr" scores: the votes, plus a confidence of under 1/3."""
        xp = self._xp
        confidence = xp.sum(self._group_by_class(decision_values) * self._signs, axis=2)
        votes = xp.astype(self._count_votes(decision_values), xp.float64)
        return votes + confidence / (3 * (xp.abs(confidence) + 1))

    @cached_property
    def _signs(self) -> Array:
        return 2 * self._xp.astype(self._is_first, self._xp.float64) - 1

    def _count_votes(self, decision_values: Array) -> Array:
        is_positive = self._group_by_class(decision_values > 0)
        return self._xp.count_nonzero(is_positive == self._is_first, axis=2)

    def _group_by_class(self, values: Array) -> Array:
        """Return the `values` of each class's pairs, with shape (rows, classes, classes - 1)."""
        gathered = self._xp.take(values, self._pair_indices, axis=1)
        return self._xp.reshape(gathered, (-1, *self._is_first.shape))
