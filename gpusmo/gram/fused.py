"""A kernel matrix of data with few features, whose values are used as they are computed.

For the linear kernel K v = X (X^T v), and for RBF one fused loop goes from the samples to K v. An
update then writes no tile, and needs no copy of its row indices to the host. Each problem computes
only its own columns, so class pairs lose nothing by sharing a batch.
"""

import numpy as np

from gpusmo.backend import Array, EnteringVariables, Entries
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.tiles import TileSource


class FusedMatrix:
    padded_values = None
    is_fused = True
    row_cost_exceeds_storage = False

    def __init__(self, batch: BatchSamples, source: TileSource) -> None:
        self.dtype = source.dtype
        self._backend = source.backend
        self._source = source
        self._is_linear = batch.evaluator.kernel.is_linear
        self._X = source.get_prepared_rows()
        if self._is_linear:  # flattening makes a contiguous copy
            xp = self._backend.xp
            self._X_transposed = xp.reshape(xp.reshape(self._X.mT, (-1,)), self._X.shape[::-1])

    def compute_rows(self, samples: np.ndarray) -> Array:
        return self._source.compute_rows(samples)

    def compute_block(self, rows: Array, columns: Array) -> Array:
        return self._source.compute_block(rows, columns)

    def fill_block(self, block: Array, entering: EnteringVariables) -> None:
        self._source.fill_block(block, entering)

    def add_product(self, Kb: Array, rows: Array, delta_coef: Array, columns: Array) -> None:
        backend = self._backend
        if not self._is_linear:
            backend.add_radial_rows(Kb, Entries(self._X, rows, columns), delta_coef)
            return
        features = backend.arange(self._X.shape[1])[None, :]
        delta_w = backend.zeros((Kb.shape[0], features.shape[1]), backend.xp.float64)
        backend.add_rows(delta_w, Entries(self._X, rows, features), delta_coef)
        features = backend.xp.broadcast_to(features, delta_w.shape)
        backend.add_rows(Kb, Entries(self._X_transposed, features, columns), delta_w)
