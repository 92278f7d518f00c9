"""Platt scaling: P(positive class | decision value f) = 1 / (1 + exp(A f + B)).

For each decision function, A and B maximise the likelihood of cross-validated decision values
(Platt 1999). They are found by Newton's method with backtracking, for many functions at once.
For three or more exclusive classes, they are then divided by a temperature; see `temperature.py`.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from scipy.special import expit

from gpusmo.training.problem_set import ProblemSet
from gpusmo.training.results import SampleValues
from gpusmo.training.temperature import fit_one_vs_one_temperature, fit_one_vs_rest_temperature

CALIBRATION_FOLD_COUNT = 5
_MAX_NEWTON_ITERATIONS = 100
_MAX_STEP_HALVINGS = 30
_CHUNK_ENTRY_COUNT = 1 << 15  # decision values fitted at a time, with about 4 MB of scratch memory
_MAX_SLOPE = -1e-6  # A is negative, so that the probability increases with the decision value


def make_calibration_weights(
    labels: np.ndarray, weight: np.ndarray, random_state: np.random.RandomState
) -> np.ndarray:
    """Return a row of sample weights for the model itself, then one for each stratified fold."""
    row_indices = random_state.permutation(np.flatnonzero(weight))
    row_indices = row_indices[np.argsort(labels[row_indices], kind="stable")]
    weights = np.tile(weight, (1 + CALIBRATION_FOLD_COUNT, 1))
    weights[1 + np.arange(len(row_indices)) % CALIBRATION_FOLD_COUNT, row_indices] = 0
    return weights


def fit_sigmoids(
    problem_set: ProblemSet, held_out: SampleValues, model_indices: range
) -> np.ndarray | None:
    """Return A and B as two rows, with a column for each decision function of `model_indices`.

    `held_out` has the decision values of the calibration folds. Without such folds, return None.
    """
    if problem_set.calibration_weight is None:
        return None
    specs = problem_set.specs
    if len(model_indices) < problem_set.model_count:
        is_selected = np.isin(specs.model_index, model_indices)
        held_out = held_out.select_entries(is_selected[held_out.problem_indices])
    model_offsets = (specs.model_index - model_indices.start) * problem_set.function_count
    columns = (model_offsets + specs.function_index)[held_out.problem_indices]
    column_count = len(model_indices) * problem_set.function_count

    entry_order = np.argsort(columns, kind="stable")
    column_offsets = np.append(0, np.bincount(columns, minlength=column_count).cumsum())
    chunk_starts = np.flatnonzero(np.diff(column_offsets[:-1] // _CHUNK_ENTRY_COUNT)) + 1
    sigmoid_chunks = []
    for start, stop in pairwise([0, *chunk_starts.tolist(), column_count]):
        entry_indices = entry_order[column_offsets[start] : column_offsets[stop]]
        chunk = held_out.select_entries(entry_indices)
        function_indices = (columns[entry_indices] - start).astype(np.intp)
        sigmoid_chunks.append(
            _maximize_likelihood(problem_set, chunk, function_indices, stop - start)
        )
    sigmoids = np.hstack(sigmoid_chunks)

    if problem_set.has_exclusive_targets:
        chunks = _iterate_chunks(held_out, entry_order)
        sigmoids /= fit_one_vs_rest_temperature(problem_set, chunks, sigmoids)
    elif len(problem_set.class_sizes) > 1:
        for start, stop in pairwise(range(0, column_count + 1, problem_set.function_count)):
            entry_indices = entry_order[column_offsets[start] : column_offsets[stop]]
            chunks = _iterate_chunks(held_out, entry_indices)
            model_sigmoids = sigmoids[:, start:stop]
            model_sigmoids /= fit_one_vs_one_temperature(problem_set, chunks, model_sigmoids)
    return sigmoids


def _iterate_chunks(entries: SampleValues, entry_indices: np.ndarray) -> Iterator[SampleValues]:
    for start in range(0, len(entry_indices), _CHUNK_ENTRY_COUNT):
        yield entries.select_entries(entry_indices[start : start + _CHUNK_ENTRY_COUNT])


def _maximize_likelihood(
    problem_set: ProblemSet,
    held_out: SampleValues,
    function_indices: np.ndarray,
    function_count: int,
) -> np.ndarray:
    """Return A and B of each function. `function_indices` assigns `held_out` to the functions."""
    sample_weight = problem_set.calibration_weight
    assert sample_weight is not None
    weight = sample_weight[held_out.sample_indices] / sample_weight.mean()
    is_positive = problem_set.is_positive(held_out.problem_indices, held_out.sample_indices)
    # If a class has fewer samples than there are folds, its held-out values are uninformative or
    # reversed. Such a function is calibrated as if its samples lay on their margins.
    min_class_size = np.minimum(
        np.bincount(function_indices, is_positive, function_count),
        np.bincount(function_indices, ~is_positive, function_count),
    )
    has_small_class = (min_class_size < CALIBRATION_FOLD_COUNT)[function_indices]
    values = np.where(has_small_class, np.where(is_positive, 1.0, -1.0), held_out.values)

    def sum_by_function(terms: np.ndarray) -> np.ndarray:
        return np.bincount(function_indices, weight * terms, function_count)

    # Target probabilities strictly between 0 and 1 keep A finite for separable classes.
    positive_weight = sum_by_function(is_positive)
    negative_weight = sum_by_function(~is_positive)
    target = np.where(
        is_positive,
        ((positive_weight + 1) / (positive_weight + 2))[function_indices],
        (1 / (negative_weight + 2))[function_indices],
    )

    def compute_exponents(sigmoids: np.ndarray) -> np.ndarray:
        return sigmoids[0, function_indices] * values + sigmoids[1, function_indices]

    def compute_loss(sigmoids: np.ndarray) -> np.ndarray:
        exponents = compute_exponents(sigmoids)
        return sum_by_function(np.logaddexp(0, -exponents) + target * exponents)

    prior_offset = np.log((negative_weight + 1) / (positive_weight + 1))
    prior = np.stack([np.full(function_count, _MAX_SLOPE), prior_offset])
    sigmoids = prior.copy()
    loss = compute_loss(prior)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        probability = expit(-compute_exponents(sigmoids))
        residual = target - probability
        variance = probability * (1 - probability)
        gradient_a = sum_by_function(residual * values)
        gradient_b = sum_by_function(residual)
        hessian_aa = sum_by_function(variance * values**2) + 1e-12
        hessian_ab = sum_by_function(variance * values)
        hessian_bb = sum_by_function(variance) + 1e-12
        step_a = hessian_ab * gradient_b - hessian_bb * gradient_a
        step_b = hessian_ab * gradient_a - hessian_aa * gradient_b
        determinant = np.maximum(hessian_aa * hessian_bb - hessian_ab**2, 1e-24)
        step = np.stack([step_a, step_b]) / determinant
        is_pending = -(gradient_a * step[0] + gradient_b * step[1]) > 1e-9 * (1 + loss)
        if not is_pending.any():
            break
        for _ in range(_MAX_STEP_HALVINGS):
            trial_loss = compute_loss(sigmoids + step)
            is_improved = is_pending & (trial_loss < loss)
            sigmoids[:, is_improved] += step[:, is_improved]
            loss[is_improved] = trial_loss[is_improved]
            is_pending &= ~is_improved
            if not is_pending.any():
                break
            step /= 2
    return np.where(sigmoids[0] < 0, sigmoids, prior)
