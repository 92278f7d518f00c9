"""A factor Z with K = Z Z^T to a given accuracy, by Cholesky with diagonal pivoting.

RBF in few dimensions or at a small gamma, and polynomials of few features, have a numerical rank
of some hundreds at most, so Newton steps can treat them as linear kernels (Fine and Scheinberg,
"Efficient SVM training using low-rank kernel representations", JMLR 2, 2001). The factor only
guides the steps: the KKT gap is always checked on the kernel itself.

Pivots are taken a block at a time, from candidates drawn in proportion to the residual diagonal
(Epperly, Tropp and Webber, "Embrace rejection: kernel matrix approximation by accelerated randomly
pivoted Cholesky", arXiv:2410.03969). A block synchronises with the device twice, and its updates
are matrix products.
"""

from collections.abc import Callable

import numpy as np

from gpusmo.backend import Array, Backend

# A residual this many times its accuracy below zero is no rounding error: K is indefinite.
_INDEFINITE_RATIO = 100
_CANDIDATES_PER_BLOCK = 128
# Of the largest residual at the start of a block. A smaller pivot would magnify rounding errors.
_MIN_PIVOT_FRACTION = 0.01


def compute_pivoted_cholesky(
    backend: Backend,
    compute_block: Callable[[np.ndarray, np.ndarray], Array],
    diagonal: np.ndarray,
    accuracy: np.ndarray,
    max_rank: int,
    max_truncation_error: float,
) -> tuple[Array | None, bool]:
    """Return Z, with the residual of each diagonal entry within that entry's `accuracy`.

    `compute_block(rows, columns)` is that part of K in float64. Also return whether `max_rank`
    truncated Z. Z is None if that leaves a mean residual above `max_truncation_error`, or if K is
    not positive semidefinite.
    """
    xp = backend.xp
    sample_count = len(diagonal)
    rng = np.random.default_rng(0)
    factor = backend.empty((max_rank, sample_count), xp.float64)
    residual = diagonal.copy()
    rank = 0

    def compute_residual_block(rows: np.ndarray, columns: np.ndarray | None) -> Array:
        values = compute_block(rows, np.arange(sample_count) if columns is None else columns)
        if not rank:
            return values
        left = xp.take(factor[:rank, :], backend.asarray(rows), axis=1)
        return values - left.mT @ (factor[:rank, :] if columns is None else left)

    while True:
        backend.raise_if_cancelled()
        ratios = residual / accuracy
        if not ratios.min() >= -_INDEFINITE_RATIO:
            return None, False
        is_truncated = ratios.max() > 1
        if not is_truncated or rank == max_rank:
            break
        min_ratio = max(1.0, _MIN_PIVOT_FRACTION * ratios.max())
        candidates = np.flatnonzero(ratios > min_ratio)
        # Sample without replacement in proportion to `ratios`, and always include the largest.
        priority = rng.exponential(size=len(candidates)) / ratios[candidates]
        priority[ratios[candidates].argmax()] = 0.0
        candidates = candidates[np.argsort(priority)[:_CANDIDATES_PER_BLOCK]]

        block = backend.to_host(compute_residual_block(candidates, candidates))
        residual[candidates] = block.diagonal()
        indices, triangle = _factor_block(block, accuracy[candidates], min_ratio, max_rank - rank)
        pivots = candidates[indices]
        if len(pivots):
            rows = xp.linalg.solve(backend.asarray(triangle), compute_residual_block(pivots, None))
            factor[rank : rank + len(pivots), :] = rows
            rank += len(pivots)
            residual -= backend.to_host(xp.sum(rows * rows, axis=0))
            residual[pivots] = 0.0
    if not rank or (is_truncated and residual.mean() > max_truncation_error):
        return None, is_truncated
    Z = backend.empty((sample_count, rank), xp.float64)
    Z[...] = factor[:rank, :].mT
    return Z, is_truncated


def _factor_block(
    block: np.ndarray, accuracy: np.ndarray, min_ratio: float, max_rank: int
) -> tuple[list[int], np.ndarray]:
    """Pivot while a residual exceeds `min_ratio * accuracy`.

    Return the pivots, and the lower Cholesky factor of `block` among them.
    """
    factor = np.zeros(block.shape)
    residual = block.diagonal().copy()
    pivots: list[int] = []
    for rank in range(min(max_rank, len(block))):
        pivot = int((residual / accuracy).argmax())
        if not residual[pivot] / accuracy[pivot] > min_ratio:
            break
        column = block[pivot] - factor[:rank, pivot] @ factor[:rank]
        factor[rank] = column / np.sqrt(residual[pivot])
        residual -= factor[rank] ** 2
        residual[pivot] = 0.0
        pivots.append(pivot)
    return pivots, np.tril(factor[: len(pivots), pivots].T)
