"""Platt's SMO: two heuristics select the pair.

The first multiplier is a KKT violator. One sweep examines all multipliers, and the next ones only
the non-bound multipliers (0 < a < C), until those satisfy the KKT conditions. The second has the
largest |E1 - E2|, which approximates the step length |E1 - E2| / eta without kernel values.

Platt, "Sequential Minimal Optimization: a fast algorithm for training support vector machines"
(1998).
"""

from collections.abc import Iterator

import numpy as np

from gpusmo.textbook.dual import DualProblem


def optimise_dual(dual: DualProblem, rng: np.random.Generator) -> Iterator[None]:
    """Take pair steps until a sweep over all multipliers changes nothing.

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
    >>> from gpusmo.textbook import platt
    >>> from gpusmo.textbook.dual import DualProblem
    >>> x, y = np.array([-3.0, -1.0, 1.0, 3.0]), np.array([-1.0, -1.0, 1.0, 1.0])
    >>> dual = DualProblem(lambda i: x[i] * x, y, C=np.ones(4), tol=1e-3)
    >>> for _ in platt.optimise_dual(dual, np.random.default_rng(0)):
    ...     pass
    >>> dual.alpha.round(2).tolist()
    [0.0, 0.5, 0.5, 0.0]
    """
    examine_all = True
    while True:
        previous_count = dual.iteration_count
        indices = np.arange(len(dual)) if examine_all else dual.find_non_bound()
        for i in dual.iterate_violators(indices):
            for j in _iterate_second_choices(dual, i, rng):
                if dual.take_step(i, j):
                    break
            yield
        has_changed = dual.iteration_count > previous_count
        if examine_all and not has_changed:
            return
        examine_all = not examine_all and not has_changed


def _iterate_second_choices(dual: DualProblem, i: int, rng: np.random.Generator) -> Iterator[int]:
    """Yield the j with the largest |E_i - E_j|, then each non-bound j, and then every j."""
    non_bound = dual.find_non_bound()
    if len(non_bound):
        yield int(non_bound[np.abs(dual.errors[i] - dual.errors[non_bound]).argmax()])
    for candidates in (non_bound, np.arange(len(dual))):
        # A random start avoids a bias towards the first rows.
        yield from np.roll(candidates, rng.integers(len(dual))).tolist()
