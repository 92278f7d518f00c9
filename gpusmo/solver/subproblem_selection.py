"""The order in which active sets and Newton phases take candidates into a large subproblem."""

import numpy as np

_REQUIRED_PRIORITY = -2
_FREE_PRIORITY = -1


def compute_priorities(
    slack: np.ndarray,
    free_indices: np.ndarray,
    max_free_count: int,
    required_indices: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a priority for each sample or variable in `slack`. The lowest are selected first.

    `slack` is that of the KKT conditions, and is negative for violators. There are four tiers:

    1. `required_indices`, the maximal violators, without which the KKT gap might not decrease.
    2. A random subset of at most `max_free_count` of `free_indices`.
    3. The other violators, in random order.
    4. All others, by increasing `slack`.
    """
    priorities = np.where(slack < 0, -rng.random(len(slack)), slack)
    priorities[rng.permutation(free_indices)[:max_free_count]] = _FREE_PRIORITY
    priorities[required_indices] = _REQUIRED_PRIORITY
    return priorities
