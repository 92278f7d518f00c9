"""Time estimates, as pure functions of counts and of the unit costs in `Tuning`.

Nothing is timed at run time, so the same input always gets the same plan. A wrong estimate costs
time, never accuracy. Results are in seconds on one CPU core or one GPU. The workloads that set a
constant are named in brackets; see `bench/`.
"""

from typing import Any, NamedTuple

import numpy as np

from gpusmo.backend.tuning import Tuning

# Whole jobs: the choice of a device, a cluster, shards or streaming (`gpusmo.training`).

# Fits of images compute about this fraction of the kernel matrix, counting the solver's other work.
_COMPUTED_FRACTION = 0.15
_ITERATIONS_PER_SAMPLE = 4  # of SMO, in a typical problem [search-110-points]
_STREAMING_PASSES = 30  # over all shards, in the fit of one problem
# A sharded fit makes a round trip in every outer iteration, and a task only one in all. So it must
# be this many times as long as `Tuning.min_cluster_seconds` to gain [bench/sharding.py].
_SHARDING_OVERHEAD_RATIO = 10


def estimate_prediction_seconds(
    tuning: Tuning, row_count: int, values_per_row: int, vector_count: int
) -> float:
    """Estimate the kernel values between `row_count` rows and `vector_count` support vectors."""
    return row_count * vector_count * tuning.estimate_value_seconds(values_per_row)


def estimate_fit_seconds(
    tuning: Tuning, row_count: int, values_per_row: int, kernel_count: int
) -> float:
    """Estimate the kernel values of `kernel_count` fits on all `row_count` rows."""
    kernel_row_count = int(kernel_count * _COMPUTED_FRACTION * row_count)
    return estimate_prediction_seconds(tuning, row_count, values_per_row, kernel_row_count)


def estimate_problems_seconds(
    tuning: Tuning, fit_seconds: float, row_count: int, sample_counts: np.ndarray
) -> float:
    """Estimate problems of `sample_counts` samples, given `fit_seconds` for `row_count` rows."""
    kernel_seconds = fit_seconds * ((sample_counts / row_count) ** 2).sum()
    iteration_seconds = _ITERATIONS_PER_SAMPLE * tuning.pair_step_seconds * sample_counts.sum()
    return kernel_seconds + iteration_seconds


def estimate_worker_fit_seconds(
    tuning: Tuning, fit_seconds: float, feature_count: int, worker_value_seconds: float
) -> float:
    """Scale `fit_seconds` to a worker that takes `worker_value_seconds` for a kernel value."""
    return fit_seconds * worker_value_seconds / tuning.estimate_value_seconds(feature_count)


def get_min_sharded_seconds(tuning: Tuning) -> float:
    """Return the duration of a fit from which sharding it over a cluster saves time."""
    return _SHARDING_OVERHEAD_RATIO * tuning.min_cluster_seconds


def estimate_streaming_seconds(tuning: Tuning, data_bytes: int, shard_count: int) -> float:
    """Estimate what one problem spends on uploading and preparing `shard_count` shards."""
    upload_seconds = data_bytes * tuning.upload_byte_seconds
    return _STREAMING_PASSES * (upload_seconds + (shard_count + 1) * tuning.outer_iteration_seconds)


# Batches (`gpusmo.training.planner` and `subsample`).

_NEW_ROWS_PER_PAIR = 80  # kernel rows that a class pair adds in one outer iteration [letters-26]
_PROBLEM_OVERHEAD_SAMPLES = 100.0  # so that the cost of a tiny problem is not negligible


def estimate_row_seconds(sample_count: int, value_seconds: float, thread_count: int) -> float:
    """Estimate one kernel row of `sample_count` values on `thread_count` threads."""
    return sample_count * value_seconds / thread_count


def estimate_relative_costs(sample_counts: np.ndarray) -> np.ndarray:
    """Estimate problems of `sample_counts` samples in an arbitrary unit, for load balancing."""
    return (sample_counts + _PROBLEM_OVERHEAD_SAMPLES) ** 2


def compute_best_group_size(tuning: Tuning, class_size: int, value_seconds: float) -> int:
    """Return the classes per group that minimise the time per pair, where pairs run in sequence.

    With g classes per group, a batch's g^2 pairs divide the fixed cost of an outer iteration, but
    its kernel rows are g times as long. The result minimises fixed cost / g^2 + row cost * g.
    """
    row_seconds = _NEW_ROWS_PER_PAIR * class_size * (value_seconds + tuning.store_seconds / 4)
    group_size = int((2 * tuning.outer_iteration_seconds / row_seconds) ** (1 / 3))
    return group_size if group_size > 2 else 1  # a single pair has fast paths that outweigh g = 2


# The solver's kernel matrix (`gpusmo.gram.matrix_factory` and `gpusmo.solver.matrix_manager`).

TYPICAL_OUTER_ITERATIONS = 8  # of a small problem with a row cache [mnist-10k]
_MAX_ENTERING_FRACTION = 1 / 8  # of a problem's variables [letters-26]


def estimate_entering_count(max_count: int, variable_count: int) -> float:
    """Estimate the variables that enter the working set in a typical outer iteration."""
    return min(max_count, _MAX_ENTERING_FRACTION * variable_count)


def estimate_full_matrix_seconds(
    tuning: Tuning,
    sample_count: int,
    value_seconds: float,
    problem_count: int,
    *,
    is_class_pair: bool,
    can_be_block: bool,
    replaces_row_cache: bool,
) -> float:
    """Estimate the full kernel matrix, less the overheads that it avoids. It can be negative."""
    # Symmetry halves the work, and a pair of classes shares half of the rest with other pairs.
    compute_seconds = value_seconds / (4 if is_class_pair else 2)
    seconds = sample_count**2 * (compute_seconds + tuning.store_seconds / 4)
    # Otherwise each problem's block is computed too, in every outer iteration.
    iteration_count = TYPICAL_OUTER_ITERATIONS
    entering_count = estimate_entering_count(tuning.entering_count, sample_count)
    block_value_count = problem_count * iteration_count * entering_count * 2 * tuning.entering_count
    seconds -= block_value_count * value_seconds
    if can_be_block:  # a working set of all variables saves outer iterations
        seconds -= 2 * iteration_count * tuning.outer_iteration_seconds
    if replaces_row_cache:
        seconds -= tuning.cache_overhead_iterations * tuning.outer_iteration_seconds
    return seconds


def estimate_update_seconds(tuning: Tuning, sample_count: int, value_seconds: float) -> float:
    """Estimate the kernel rows of the variables that enter the working set in one iteration."""
    return tuning.entering_count * sample_count * value_seconds


# Newton phases (`gpusmo.solver.newton`). The constants were set on the workload group
# "conditioning". A `Counts` is a number, or an array with an entry for each problem.

type Counts = Any

_FLOAT64_VALUE_COST = 4  # in units of `value_seconds`; float64 has no fast `exp`
_LU_SLOWDOWN = 2.0  # of an LU factorisation, relative to a product with as many terms
_LU_MEMORY_PASSES = 10  # over the system's matrix, to gather, scale and copy it
# Fixed costs, in units of `operation_seconds`.
_NEWTON_STEP_OPERATIONS = 40  # the launches, copies and synchronisations of a Newton step
_CHOLESKY_COLUMN_OPERATIONS = 5  # those of a block of a low-rank factor, per column
_LU_COLUMN_OPERATIONS = 0.25  # the columns of an LU factorisation are sequential
# A typical phase takes early Newton steps, with as many free variables as SMO left, and late ones,
# which for a linear kernel have few. It checks the result with some products K b.
_EARLY_NEWTON_STEPS = 15
_LATE_NEWTON_STEPS = 25
_PRODUCTS_PER_PHASE = 3
# Remaining SMO iterations, per iteration so far and squared decade from the KKT gap to tol
# [svr-30k, search-110-points].
_REMAINING_ITERATIONS_FACTOR = 0.25
# That factor holds at this many iterations per support vector. It is scaled by the actual ratio, up
# to `_MAX_CONDITIONING_FACTOR`. Well-conditioned fits take under 7, and others over 50.
_REFERENCE_ITERATIONS_PER_SUPPORT = 20
_MAX_CONDITIONING_FACTOR = 2


class PhaseCost(NamedTuple):
    """The expected seconds of a Newton phase: numbers, or arrays by problem."""

    per_problem_seconds: Counts
    shared_seconds: Counts  # paid once for all phases that run in lock step

    @property
    def total_seconds(self) -> Counts:
        return self.per_problem_seconds + self.shared_seconds


def estimate_remaining_iterations(
    iteration_counts: np.ndarray, support_counts: np.ndarray, decades: np.ndarray
) -> np.ndarray:
    """Estimate the SMO iterations left for problems whose KKT gaps are `decades` above tol."""
    reference_counts = _REFERENCE_ITERATIONS_PER_SUPPORT * np.maximum(support_counts, 1)
    conditioning = np.minimum(iteration_counts / reference_counts, _MAX_CONDITIONING_FACTOR)
    return _REMAINING_ITERATIONS_FACTOR * decades**2 * conditioning * iteration_counts


def estimate_newton_phase_cost(
    tuning: Tuning,
    sample_count: Counts,
    free_count: Counts,
    feature_count: int | None,
    matrix_seconds: Counts,
    product_seconds: Counts,
) -> PhaseCost:
    """Estimate a phase on `sample_count` samples; see `estimate_newton_step_seconds`.

    `matrix_seconds` is the cost of the matrix that it solves with, and `product_seconds` of K b.
    """
    shared_seconds = matrix_seconds
    per_problem_seconds = _PRODUCTS_PER_PHASE * product_seconds
    early_free_count = np.minimum(free_count, sample_count)
    # With a kernel of high rank, about as many variables stay free.
    late_free_count = early_free_count if feature_count is None else 0
    for step_count, step_free_count in [
        (_EARLY_NEWTON_STEPS, early_free_count),
        (_LATE_NEWTON_STEPS, late_free_count),
    ]:
        seconds = estimate_newton_step_seconds(tuning, sample_count, step_free_count, feature_count)
        order = step_free_count if feature_count is None else feature_count
        latency_seconds = _estimate_newton_latency_seconds(tuning, order)
        per_problem_seconds = per_problem_seconds + step_count * (seconds - latency_seconds)
        shared_seconds = shared_seconds + step_count * latency_seconds
    return PhaseCost(per_problem_seconds, shared_seconds)


def estimate_newton_step_seconds(
    tuning: Tuning, sample_count: Counts, free_count: Counts, feature_count: int | None
) -> Counts:
    """Estimate one Newton step on a factor of K with `feature_count` columns, or on K if None."""
    order = free_count if feature_count is None else feature_count
    seconds = _estimate_newton_host_seconds(tuning, sample_count)
    seconds = seconds + _estimate_newton_latency_seconds(tuning, order)
    solve_seconds = _estimate_lu_seconds(tuning, order)
    if feature_count is None:
        read_seconds = estimate_read_seconds(tuning, free_count * sample_count, 4)
        return seconds + solve_seconds + read_seconds
    product_seconds = estimate_read_seconds(tuning, sample_count * feature_count, 2)
    gather_seconds = estimate_read_seconds(tuning, free_count * feature_count, 4)
    covariance_seconds = _estimate_float64_product_seconds(tuning, free_count * feature_count**2)
    return seconds + (product_seconds + gather_seconds) + (covariance_seconds + solve_seconds)


def estimate_cholesky_seconds(
    tuning: Tuning, sample_count: int, feature_count: int, rank: int
) -> float:
    """Estimate a pivoted Cholesky factor. The term in `rank` squared also deters costly steps."""
    row_seconds = estimate_float64_kernel_seconds(tuning, sample_count, feature_count)
    row_seconds += estimate_read_seconds(tuning, sample_count * feature_count, 2)
    overhead_seconds = _CHOLESKY_COLUMN_OPERATIONS * tuning.operation_seconds
    overhead_seconds += _estimate_newton_host_seconds(tuning, sample_count) / 8
    update_seconds = estimate_read_seconds(tuning, sample_count * rank / 2, 1)
    return rank * (overhead_seconds + row_seconds + update_seconds)


def estimate_float64_kernel_seconds(
    tuning: Tuning, value_count: Counts, feature_count: int
) -> Counts:
    """Estimate the computation of `value_count` kernel values in float64."""
    transform_seconds = _FLOAT64_VALUE_COST * tuning.value_seconds
    product_seconds = _estimate_float64_product_seconds(tuning, feature_count)
    return value_count * (transform_seconds + product_seconds)


def estimate_read_seconds(tuning: Tuning, value_count: Counts, pass_count: int) -> Counts:
    """Estimate `pass_count` passes over `value_count` float64 values in memory."""
    return pass_count * value_count * tuning.value_seconds / 2


def _estimate_float64_product_seconds(tuning: Tuning, term_count: Counts) -> Counts:
    return term_count * tuning.feature_seconds * tuning.float64_slowdown


def _estimate_lu_seconds(tuning: Tuning, order: Counts) -> Counts:
    factor_seconds = _estimate_float64_product_seconds(tuning, _LU_SLOWDOWN * order**3 / 3)
    return factor_seconds + estimate_read_seconds(tuning, order**2, _LU_MEMORY_PASSES)


def _estimate_newton_host_seconds(tuning: Tuning, sample_count: Counts) -> Counts:
    """Estimate the projection and the line search of one step."""
    return tuning.newton_step_seconds + tuning.newton_variable_seconds * sample_count


def _estimate_newton_latency_seconds(tuning: Tuning, order: Counts) -> Counts:
    """Estimate the part of a step, with a system of this `order`, that lock step pays once."""
    return (_NEWTON_STEP_OPERATIONS + _LU_COLUMN_OPERATIONS * order) * tuning.operation_seconds


_MAX_ROWS_FOR_FEW_FOLDS = 1024
_MAX_ROWS_FOR_MANY_FOLDS = 4096
_MANY_FOLDS = 50


def prefers_full_fold_matrices(row_count: int, fold_count: int) -> bool:
    """Return whether `gpusmo.training.folds` solves `fold_count` folds faster than a search.

    It computes every kernel value, in float64, but spends no Python time on each fold.
    """
    is_many = fold_count >= _MANY_FOLDS
    return row_count <= (_MAX_ROWS_FOR_MANY_FOLDS if is_many else _MAX_ROWS_FOR_FEW_FOLDS)
