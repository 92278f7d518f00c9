"""The same decision functions, with the classes reordered or some of them dropped."""

from dataclasses import replace

import numpy as np

from gpusmo.model.model import Model, build_pair_indices, list_class_pairs


def reorder_classes(model: Model, order: np.ndarray) -> Model:
    """Return the model whose class c is class `order[c]` of `model`.

    Where the two classes of a pair are swapped, the pair's function changes sign.
    """
    counts = model.counts[order]
    old_starts = np.cumsum(model.counts) - model.counts
    vector_indices = np.concatenate(
        [old_starts[old_class] + np.arange(model.counts[old_class]) for old_class in order]
    )

    # Each entry of the new `dual_coef` pairs its vector's class with one other class.
    vector_classes = np.repeat(np.arange(len(order)), counts)
    coef_rows = np.arange(len(order) - 1)[:, None]
    is_first = coef_rows >= vector_classes
    old_other_classes = order[np.where(is_first, coef_rows + 1, coef_rows)]
    was_first = order[vector_classes] < old_other_classes
    old_coef_rows = np.where(was_first, old_other_classes - 1, old_other_classes)
    dual_coef = model.dual_coef[old_coef_rows, vector_indices]
    dual_coef[was_first != is_first] *= -1

    first, second = order[list_class_pairs(len(order))].T
    old_pair_rows = np.where(second > first, second - 1, second)
    pair_indices = build_pair_indices(len(model.counts))[first, old_pair_rows]
    signs = np.sign(second - first)
    sigmoids = model.sigmoids
    if sigmoids is not None:
        sigmoids = np.stack([sigmoids[0, pair_indices], signs * sigmoids[1, pair_indices]])
    return replace(
        model,
        support=model.support[vector_indices],
        vectors=model.vectors if model.kernel.is_precomputed else model.vectors[vector_indices],
        counts=counts,
        dual_coef=dual_coef,
        intercept=signs * model.intercept[pair_indices],
        sigmoids=sigmoids,
        tie_ranks=_compute_tie_ranks(order if model.tie_ranks is None else model.tie_ranks[order]),
    )


def get_tie_break_order(model: Model) -> np.ndarray:
    """Return the classes in the order in which they win a tied vote."""
    return np.arange(len(model.counts)) if model.tie_ranks is None else np.argsort(model.tie_ranks)


def _compute_tie_ranks(keys: np.ndarray) -> np.ndarray | None:
    """Return the ranks of `keys`, or None if they ascend or are two, since two cannot tie."""
    return None if len(keys) == 2 or (np.diff(keys) > 0).all() else np.argsort(np.argsort(keys))
