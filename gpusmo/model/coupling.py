"""Class probabilities from one-vs-one decision values.

Platt's sigmoids give r_ij, the probability of class i in the pair (i, j). The second method of
Wu, Lin and Weng (2004) then minimises sum_ij (r_ji p_i - r_ij p_j)^2 = 2 p . Q p over
probabilities that sum to one, so that p is proportional to the solution of (Q + 1) p = 1.
"""

import numpy as np

from gpusmo.backend import Array, Backend
from gpusmo.model.model import Model, build_pair_indices

MAX_LOG_ODDS = 16.0  # keeps every r about 1e-7 away from 0 and 1


class PairwiseCoupling:
    """Converts decision values of shape (rows, pairs) to probabilities of shape (rows, classes)."""

    def __init__(self, backend: Backend, model: Model, sigmoids: np.ndarray) -> None:
        self._xp = backend.xp
        class_count = len(model.counts)
        # A class with no weight has no support vectors, and probability 0.
        classes = np.flatnonzero(model.counts) if model.counts.any() else np.arange(class_count)
        i, j = np.meshgrid(classes, classes, indexing="ij")
        coef_rows = np.maximum(np.where(j >= i, j - 1, j), 0)
        pair_indices = build_pair_indices(class_count)[i, coef_rows]
        self.pair_indices = backend.asarray(pair_indices.ravel())
        self.slope, self.offset = map(backend.asarray, sigmoids[:, pair_indices] * np.sign(j - i))
        self.is_diagonal = backend.asarray(i == j)
        self.class_expansion = backend.asarray(np.eye(class_count)[classes])

    def __call__(self, decision_values: Array) -> Array:
        xp = self._xp
        z = xp.take(decision_values, self.pair_indices, axis=1)
        z = xp.reshape(z, (-1, *self.is_diagonal.shape)) * self.slope + self.offset
        r = 1 / (1 + xp.exp(xp.minimum(xp.maximum(z, -MAX_LOG_ODDS), MAX_LOG_ODDS)))
        r = xp.where(self.is_diagonal, 0.0, r)
        q = xp.where(self.is_diagonal, xp.sum(r * r, axis=1)[:, None, :], -r * r.mT)
        p = xp.abs(xp.linalg.solve(q + 1, xp.ones_like(q[:, :, :1]))[:, :, 0])
        return (p / xp.sum(p, axis=1, keepdims=True)) @ self.class_expansion
