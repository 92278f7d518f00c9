"""Linear models for libraries that sum one float64 term for each support vector, as LIBSVM does."""

from dataclasses import replace

import numpy as np

from gpusmo.model.model import Model, list_class_pairs


def collapse_if_ill_conditioned(model: Model, tol: float) -> Model:
    """Return `model`, with its weight vectors as its support vectors if their terms cancel.

    With a linear kernel, unscaled features and a large C, a decision value near 1 is a sum of
    terms near 1e13. The functions stay the same: each is then the single term w . x.
    """
    if not model.kernel.is_linear:
        return model
    # The errors of the partial sums add up as a random walk.
    if model.estimate_linear_roundoff().max() * np.sqrt(len(model.support)) <= tol / 2:
        return model
    class_count = len(model.counts)
    first, second = list_class_pairs(class_count).T
    pair_count = len(first)
    # A pair's vector belongs to its first class. The last class gets one too, with zero weight.
    vector_count = pair_count + 1 if class_count > 1 else pair_count
    dual_coef = np.zeros((len(model.dual_coef), vector_count))
    dual_coef[second - 1, np.arange(pair_count)] = 1
    return replace(
        model,
        support=np.arange(vector_count),
        vectors=model.compute_weight_vectors()[np.arange(vector_count) % pair_count],
        counts=np.bincount(first, minlength=class_count).clip(1),
        dual_coef=dual_coef,
    )
