"""Simplified SMO: pair each KKT violator with a random other multiplier.

This is the teaching version from Stanford's CS229 notes, "The Simplified SMO Algorithm". It ends
when sweeps stop changing anything. That can happen by chance, so it may end without converging.
"""

from collections.abc import Iterator

import numpy as np

from gpusmo.textbook.dual import DualProblem

# Late in a fit few choices of j make progress, so a fixed number of sweeps without a change would
# stop large problems early. The limit is instead this many consecutive failed draws per multiplier.
_MAX_FAILURES_PER_MULTIPLIER = 10


def optimise_dual(dual: DualProblem, rng: np.random.Generator) -> Iterator[None]:
    """Take pair steps until no violator is left, or many consecutive draws change nothing.

    Parameters
    ----------
    dual : DualProblem
        The problem, whose multipliers are changed in place.
    rng : numpy.random.Generator
        The source of the random choices.

    Yields
    ------
    None
        After each violator, so that the caller can check its stopping criteria.

    Examples
    --------
    >>> import numpy as np
    >>> from gpusmo.textbook import simplified
    >>> from gpusmo.textbook.dual import DualProblem
    >>> x, y = np.array([-3.0, -1.0, 1.0, 3.0]), np.array([-1.0, -1.0, 1.0, 1.0])
    >>> dual = DualProblem(lambda i: x[i] * x, y, C=np.ones(4), tol=1e-3)
    >>> for _ in simplified.optimise_dual(dual, np.random.default_rng(0)):
    ...     pass
    >>> dual.alpha.round(2).tolist()
    [0.0, 0.5, 0.5, 0.0]
    """
    n = len(dual)
    indices = np.arange(n)
    failure_count = 0  # draws since the last change
    while failure_count < _MAX_FAILURES_PER_MULTIPLIER * n and dual.violates_kkt(indices).any():
        for i in dual.iterate_violators(indices):
            j = (i + int(rng.integers(1, n))) % n
            failure_count = 0 if dual.take_step(i, j) else failure_count + 1
            yield
