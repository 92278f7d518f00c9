"""Temperature scaling: one divisor for all the sigmoids of a model of three or more classes.

Platt's targets leave some probability to the wrong side of each decision function. Over many
functions that adds up, and the most probable class gets far too little.

Let z_c be a sample's log odds of class c against its own class. If the pairs' probabilities are
consistent, coupling gives softmax(z), and with the sigmoids divided by a temperature T it gives
softmax(z / T). T maximises that likelihood on the held-out samples. This needs only the decision
values of each sample's own pairs, which the calibration folds already have. On real data the loss
is as low as with a T that is fitted to the coupling of all pairs.

The result is again a set of Platt's sigmoids, so every model format can store it.
"""

from collections.abc import Iterable

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_expit

from gpusmo.model.coupling import MAX_LOG_ODDS
from gpusmo.training.problem_set import ProblemSet
from gpusmo.training.results import SampleValues

_MIN_CLASS_COUNT = 3  # two classes have one sigmoid, which is already calibrated
# The labels are mixed with the probabilities at T = 1, which get the weight of this many samples.
# That keeps T above 0 if no held-out sample is misclassified.
_PRIOR_SAMPLE_COUNT = 5
_MAX_INVERSE_TEMPERATURE = 32.0  # times `MAX_LOG_ODDS`, this cannot overflow `exp`
_TOLERANCE = 1e-6  # of the inverse temperature
_CHUNK_ENTRY_COUNT = 1 << 15  # log odds processed at a time, in under 1 MB of scratch memory


def fit_one_vs_one_temperature(
    problem_set: ProblemSet, held_out_chunks: Iterable[SampleValues], sigmoids: np.ndarray
) -> float:
    """Return T for one model, from its held-out decision values and its pairs' `sigmoids`."""
    has_samples = problem_set.class_sizes > 0
    if has_samples.sum() < _MIN_CLASS_COUNT:
        return 1.0
    specs = problem_set.specs
    log_odds = np.zeros((len(problem_set.row_indices), len(has_samples)))
    for problem_indices, sample_indices, values in held_out_chunks:
        slope, offset = sigmoids[:, specs.function_index[problem_indices]]
        exponents = slope * values + offset  # the log odds of the second class against the first
        in_first_class = problem_set.is_positive(problem_indices, sample_indices)
        other_classes = np.where(
            in_first_class, specs.second_class[problem_indices], specs.first_class[problem_indices]
        )
        log_odds[sample_indices, other_classes] = np.where(in_first_class, exponents, -exponents)
    assert problem_set.calibration_weight is not None
    return fit_temperature(log_odds, has_samples, problem_set.calibration_weight)


def fit_one_vs_rest_temperature(
    problem_set: ProblemSet, held_out_chunks: Iterable[SampleValues], sigmoids: np.ndarray
) -> float:
    """Return T for a stack that has a model for each class, and normalises their probabilities.

    A sigmoid's logarithm is close to linear or to 0, so it too is divided by about T.
    """
    has_samples = problem_set.targets.max(axis=1) > 0
    if has_samples.sum() < _MIN_CLASS_COUNT:
        return 1.0
    log_odds = np.zeros((len(problem_set.row_indices), len(has_samples)))
    true_class_log_probability = np.zeros(len(log_odds))
    for problem_indices, sample_indices, values in held_out_chunks:
        class_indices = problem_set.specs.target_index[problem_indices]
        slope, offset = sigmoids[:, class_indices]
        log_probability = log_expit(-(slope * values + offset))
        log_odds[sample_indices, class_indices] = log_probability
        is_true_class = problem_set.is_positive(problem_indices, sample_indices)
        true_class_log_probability[sample_indices[is_true_class]] = log_probability[is_true_class]
    log_odds -= true_class_log_probability[:, None]
    assert problem_set.calibration_weight is not None
    return fit_temperature(log_odds, has_samples, problem_set.calibration_weight)


def fit_temperature(
    log_odds: np.ndarray, class_mask: np.ndarray, sample_weight: np.ndarray
) -> float:
    """Return T for `log_odds`, (samples, classes), of which only the columns `class_mask` count.

    T is at most 1. The folds underestimate a model whose classes have few samples, so a higher
    temperature would more often increase the loss on new data than reduce it.
    """
    weight = sample_weight / sample_weight.sum()
    effective_sample_count = 1 / (weight @ weight)
    prior_fraction = _PRIOR_SAMPLE_COUNT / (_PRIOR_SAMPLE_COUNT + effective_sample_count)

    # The loss is convex in 1 / T. Its derivative is the expectation of z under softmax(z / T),
    # minus that under the labels. Of those, only the prior contributes: the true class has z = 0.
    expectation = _compute_derivative(1.0, log_odds, class_mask, weight, 0.0)
    if not expectation < 0:
        return 1.0
    arguments = log_odds, class_mask, weight, prior_fraction * expectation
    if _compute_derivative(_MAX_INVERSE_TEMPERATURE, *arguments) <= 0:
        return 1 / _MAX_INVERSE_TEMPERATURE
    return 1 / brentq(_compute_derivative, 1, _MAX_INVERSE_TEMPERATURE, arguments, _TOLERANCE)


def _compute_derivative(
    inverse_temperature: float,
    log_odds: np.ndarray,
    class_mask: np.ndarray,
    weight: np.ndarray,
    label_expectation: float,
) -> float:
    """Return the derivative of the mean loss by `inverse_temperature`."""
    rows_per_chunk = max(1, _CHUNK_ENTRY_COUNT // len(class_mask))
    expectation = 0.0
    for start in range(0, len(log_odds), rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        z = log_odds[rows].compress(class_mask, axis=1).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
        odds = np.exp(inverse_temperature * z)
        row_expectations = np.einsum("ij,ij->i", odds, z) / odds.sum(axis=1)
        expectation += (weight[rows] * row_expectations).sum()
    return float(expectation - label_expectation)
