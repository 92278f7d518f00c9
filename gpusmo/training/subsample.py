"""A usable model when `max_time` is too short for the initial gradient.

The nu formulations start with a fraction nu of nonzero coefficients, so their first gradient takes
nu n^2 kernel values, and there is no model before it. If that would exceed the limit, a random
subsample of the rows is fitted instead. Its KKT gap says nothing about the full problem.
"""

import time
from dataclasses import replace

import numpy as np

from gpusmo.backend import cost_model
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.qp.formulations import ProblemInputs
from gpusmo.qp.problem import Problems
from gpusmo.solver import Workspace

_MAX_OVERRUN_SECONDS = 1.0  # by which the initial gradient may be expected to exceed the deadline
_MIN_SUBSAMPLE_SECONDS = 0.7  # even after the deadline, since an unfinished fit has a poor offset
_TIME_FRACTION = 0.5  # of the remaining time, for the kernel rows; some are computed twice
_MIN_SUBSAMPLE_ROWS = 1000  # one-class then flags a fraction of new rows within a few points of nu


def subsample_for_deadline(
    inputs: ProblemInputs, problems: Problems, batch: BatchSamples, deadline: float
) -> ProblemInputs | None:
    """Return `inputs` with weights on a subsample only, or None if `deadline` allows all rows."""
    evaluator = batch.evaluator
    sample_count = inputs.weight.shape[1] - 1  # without the padding
    if deadline == np.inf or sample_count <= 2 * _MIN_SUBSAMPLE_ROWS or evaluator.kernel.is_linear:
        return None
    backend = evaluator.backend
    problems = problems.map_arrays(backend.to_host)
    remaining_seconds = max(0.0, deadline - time.monotonic())
    row_seconds = cost_model.estimate_row_seconds(
        len(batch), evaluator.value_seconds, backend.thread_count
    )
    is_nonzero = problems.sum_by_sample(problems.initial_coef) != 0
    initial_row_count = len(np.unique(problems.samples[is_nonzero]))
    if initial_row_count * row_seconds <= remaining_seconds + _MAX_OVERRUN_SECONDS:
        return None
    affordable_count = int(_TIME_FRACTION * remaining_seconds / row_seconds / len(problems))
    subsample_size = max(_MIN_SUBSAMPLE_ROWS, affordable_count)
    weight = _subsample_weights(backend.to_host(inputs.weight), subsample_size)
    return inputs._replace(weight=backend.asarray(weight))


def extend_deadline(workspace: Workspace) -> Workspace:
    """Return `workspace` with a deadline that leaves enough time to fit a subsample."""
    deadline = max(workspace.limits.deadline, time.monotonic() + _MIN_SUBSAMPLE_SECONDS)
    return workspace._replace(limits=replace(workspace.limits, deadline=deadline))


def _subsample_weights(weights: np.ndarray, size: int) -> np.ndarray:
    """Return `weights` with at most `size` nonzero entries in each row."""
    result = np.zeros_like(weights)
    rng = np.random.default_rng(0)
    for result_row, row in zip(result, weights, strict=True):
        # One sample from each of `size` equal strata, which keeps the proportions of the classes.
        selected = np.flatnonzero(row)
        positions = (np.arange(size) + rng.random(size)) * (len(selected) / size)
        if len(selected) > size:
            selected = selected[positions.astype(np.int64)]
        result_row[selected] = row[selected]
    return result
