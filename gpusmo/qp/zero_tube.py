"""Nu-SVR whose epsilon-tube has zero width.

Nu only bounds sum |b|. `Problems` states that as two equalities, which is equivalent because a
sample's two variables can grow together at no cost. Where the bound is inactive, as at a large C,
those cancelling parts dominate b, and give Newton's method twice the free variables and a singular
system. The problem is then SVR with epsilon = 0, which needs only one variable for each sample.
"""

from dataclasses import replace

import numpy as np

from gpusmo.qp.problem import Problems

_SUM_TOLERANCE = 1e-9  # the relative rounding error of a sum of coefficients


def remove_tube(problems: Problems) -> Problems:
    """Return the problems in which each sample's first variable spans the boxes of both."""
    return replace(
        problems,
        lower=np.roll(problems.lower, problems.samples.shape[1], axis=1),
        initial_coef=np.zeros_like(problems.initial_coef),
        group=np.zeros_like(problems.group),
        group_count=1,
    )


def merge_variables(coef: np.ndarray) -> np.ndarray:
    """Return the same b in the variables of `remove_tube`."""
    positive, negative = np.split(coef, 2, axis=-1)
    return np.concatenate([positive + negative, np.zeros_like(negative)], axis=-1)


def split_variables(coef: np.ndarray) -> np.ndarray:
    """Invert `merge_variables` with no cancelling parts, so the sums are below the equalities'."""
    merged = np.split(coef, 2, axis=-1)[0]
    return np.concatenate([merged.clip(min=0), merged.clip(max=0)], axis=-1)


def compute_l1_bound(initial_coef: np.ndarray) -> np.ndarray:
    """Return the sum of |b| from which the bound of a problem with `initial_coef` is active."""
    return (1 - _SUM_TOLERANCE) * np.abs(initial_coef).sum(axis=-1)
