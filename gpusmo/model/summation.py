"""Decision values from kernel values: f(x) = sum_i dual_coef_i K(x_i, x) + intercept."""

from collections.abc import Iterable

import numpy as np

from gpusmo.backend import Array, Backend, Entries, Spans
from gpusmo.model.model import Model, list_class_pairs

# Tiles of shape (support vectors, rows), each with the index of its first support vector.
type KernelTiles = Iterable[tuple[int, Array]]

_VECTOR_SLICE_COUNT = 8


class ClassSummation:
    """Sums each class's support vectors with each row of `dual_coef`.

    A pair's decision function is then two of those partial sums, one from each of its classes.
    A model without classes has only one.
    """

    def __init__(self, backend: Backend, model: Model) -> None:
        class_count = len(model.counts)
        coef_row_count = int(np.prod(model.dual_coef.shape[:-1]))  # of all stacked models
        self._coef_row_count = coef_row_count
        self.sums_per_row = class_count * coef_row_count
        edges = np.append(0, np.cumsum(model.counts, dtype=np.int64))
        self._class_spans = Spans(edges.tolist(), backend.asarray(edges))
        self._intercept = backend.asarray(model.intercept.reshape(-1, 1))
        self._coef = backend.asarray(model.dual_coef.reshape(coef_row_count, len(model.support)))

        first, second = list_class_pairs(class_count).T
        term_indices = [second * coef_row_count + first]
        if class_count > 1:
            term_indices.append(first * coef_row_count + second - 1)
        model_offsets = np.arange(0, coef_row_count, model.dual_coef.shape[-2])[:, None]
        self._term_indices = [
            backend.asarray((model_offsets + indices).ravel()) for indices in term_indices
        ]

    def sum_tiles(self, backend: Backend, tiles: KernelTiles, row_count: int) -> Array:
        """Return the decision values, of shape (`row_count`, functions)."""
        xp = backend.xp
        class_count = len(self._class_spans.edges) - 1
        sums = backend.zeros((class_count, self._coef_row_count, row_count), xp.float64)
        for first_vector, tile in tiles:
            backend.add_spans(sums, self._coef, tile, first_vector, self._class_spans)
        sums = xp.reshape(sums, (-1, row_count))
        terms = (backend.take(sums, indices) for indices in self._term_indices)
        return sum(terms, self._intercept).mT

    def sum_radial_rows(self, backend: Backend, points: Array) -> Array:
        """Return the values of a single RBF function, without storing kernel values.

        `points` holds the prepared support vectors, followed by the prepared rows.
        """
        xp = backend.xp
        vector_count = self._coef.shape[1]
        indices = backend.arange(points.shape[0])[None, :]
        columns = indices[:, vector_count:]
        # Each slice of the support vectors is a separate problem, so few rows still fill a GPU.
        sums = backend.zeros((_VECTOR_SLICE_COUNT, columns.shape[1]), xp.float64)
        sliced_count = vector_count - vector_count % _VECTOR_SLICE_COUNT
        if sliced_count:
            rows = xp.reshape(indices[:, :sliced_count], (_VECTOR_SLICE_COUNT, -1))
            coef = xp.reshape(self._coef[:, :sliced_count], (_VECTOR_SLICE_COUNT, -1))
            backend.add_radial_rows(sums, Entries(points, rows, columns), coef)
        if sliced_count < vector_count:
            remainder = Entries(points, indices[:, sliced_count:vector_count], columns)
            backend.add_radial_rows(sums[:1, :], remainder, self._coef[:, sliced_count:])
        return (xp.sum(sums, axis=0, keepdims=True) + self._intercept).mT


class WeightVectorSummation:
    """Adds only the intercept, for a linear model whose vectors are its functions' weights."""

    def __init__(self, backend: Backend, model: Model) -> None:
        self.sums_per_row = model.intercept.size
        self._intercept = backend.asarray(model.intercept.reshape(-1, 1))

    def sum_tiles(self, backend: Backend, tiles: KernelTiles, row_count: int) -> Array:
        """Return the decision values, of shape (`row_count`, functions)."""
        return (backend.xp.concat([tile for _, tile in tiles]) + self._intercept).mT


type Summation = ClassSummation | WeightVectorSummation
