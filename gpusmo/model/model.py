"""A fitted model: NumPy and SciPy data only, so that it pickles and predicts anywhere."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import nan
from typing import Any

import numpy as np
from scipy import sparse

from gpusmo.kernels.data_profile import UsedColumns, is_hypersparse
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.rounding import get_unit_roundoff
from gpusmo.kernels.statistics import sum_csr_rows
from gpusmo.kernels.weighted_sums import compute_weighted_sums

_MAX_ROUNDOFF_FRACTION = 1e-3  # of `Model.accuracy`: a margin for long sums and for larger rows


@dataclass(frozen=True, eq=False)
class Model:
    """One decision function for each pair of classes, or a single one, in LIBSVM's layout.

    Support vectors are grouped by class. A vector of class c has its coefficient for the pair
    with class o in row o of `dual_coef` if o < c, and in row o - 1 otherwise. A positive value
    is a vote for the pair's first class.

    For many targets, or for scoring a search, several models on the same vectors stack along a
    first axis of `dual_coef` and `intercept`.
    """

    kernel: Kernel
    support: np.ndarray  # indices of the training rows that are support vectors
    vectors: Any  # those rows, dense or CSR, in their original dtype; none if precomputed
    counts: np.ndarray  # of support vectors by class; one entry if there are no classes
    dual_coef: np.ndarray
    intercept: np.ndarray
    accuracy: float  # the error that rounding may add to a decision value
    sigmoids: np.ndarray | None = None  # Platt's A and B, (2, functions)
    norm: float = nan  # the largest |w| among the functions, if it is known
    # A tied vote goes to the class of lowest rank; without ranks, to the first. LIBSVM ranks its
    # classes by their first appearance, whereas gpusmo sorts them.
    tie_ranks: np.ndarray | None = None

    def build_coef_matrix(self) -> Any:
        """Return `dual_coef` as a CSR matrix, with a row for each function of each model."""
        function_count = self.intercept.shape[-1]
        model_count = self.intercept.size // function_count
        stacked_coef = self.dual_coef.reshape(model_count, *self.dual_coef.shape[-2:])
        # Built by column with 32-bit indices, since many classes make millions of entries.
        coef_by_vector = stacked_coef.transpose(2, 0, 1)
        is_nonzero = coef_by_vector != 0
        pair_indices = build_pair_indices(len(self.counts)).astype(np.int32)
        model_offsets = function_count * np.arange(model_count, dtype=np.int32)[:, None]
        indices = np.repeat(pair_indices, self.counts, axis=0)[:, None] + model_offsets
        indices = indices[is_nonzero]
        indptr = np.append(0, is_nonzero.sum(axis=(1, 2)).cumsum())
        shape = self.intercept.size, len(self.support)
        return sparse.csc_matrix((coef_by_vector[is_nonzero], indices, indptr), shape).tocsr()

    def compute_weight_vectors(self) -> Any:
        """Return each function's w for the linear kernel, as the rows of a dense or CSR matrix."""
        vectors = self.vectors
        if is_hypersparse(vectors):
            used_columns = UsedColumns(vectors)
            compact_model = replace(self, vectors=used_columns.select_columns(vectors)[0])
            compact = compact_model.compute_weight_vectors()
            arrays = compact.data, used_columns.columns[compact.indices], compact.indptr
            return sparse.csr_matrix(arrays, (compact.shape[0], vectors.shape[1]))
        coef = self.build_coef_matrix()
        weights = coef @ vectors.astype(np.float64, copy=False)
        # With unscaled features and a large C, the terms of w cancel beyond float64's precision.
        max_roundoff = _MAX_ROUNDOFF_FRACTION * self.accuracy
        inaccurate_indices = np.flatnonzero(self.estimate_linear_roundoff() > max_roundoff)
        if len(inaccurate_indices):
            coef_rows = [coef[[index]] for index in inaccurate_indices]
            weights = weights.tolil() if sparse.issparse(weights) else weights
            weights[inaccurate_indices] = np.vstack(
                [
                    compute_weighted_sums(np, row.data[None], vectors[row.indices])
                    for row in coef_rows
                ]
            )
        return weights.tocsr().sorted_indices() if sparse.issparse(weights) else weights

    def estimate_linear_roundoff(self) -> np.ndarray:
        """Return one float64 roundoff of each linear function's largest partial sum."""
        norms = np.sqrt(_compute_squared_norms(self.vectors))
        weighted_norms = abs(self.build_coef_matrix()) @ norms
        return get_unit_roundoff(8) * weighted_norms * norms.max(initial=0)


class _DeferredModel(Model):
    _read_vectors: Callable[[], Any]

    @cached_property
    def vectors(self) -> Any:
        return self._read_vectors()


def defer_vectors(model: Model, read_vectors: Callable[[], Any]) -> Model:
    """Return `model` with the vectors that `read_vectors` gives, which is called on first use."""
    deferred = object.__new__(_DeferredModel)
    vars(deferred).update(vars(model), _read_vectors=read_vectors)
    del vars(deferred)["vectors"]
    return deferred


def _compute_squared_norms(rows: Any) -> np.ndarray:
    if sparse.issparse(rows):
        return sum_csr_rows(rows.data.astype(np.float64) ** 2, rows.indptr)
    return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)


def list_class_pairs(class_count: int) -> np.ndarray:
    """Return the rows (0, 1), (0, 2), ... (1, 2), ..., or (0, 0) for a model without classes."""
    if class_count == 1:
        return np.zeros((1, 2), np.intp)
    classes = np.arange(class_count)
    return np.array((classes[:, None] < classes).nonzero()).T


def build_pair_indices(class_count: int) -> np.ndarray:
    """Return, for each class c and row r of `dual_coef`, the index of the pair stored there."""
    first, second = list_class_pairs(class_count).T
    indices = np.zeros((class_count, max(1, class_count - 1)), np.int64)
    indices[first, second - 1] = indices[second, first] = np.arange(len(first))
    return indices
