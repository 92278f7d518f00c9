"""Memory estimates and budgets in bytes, as pure functions of counts.

A job's *budget* is for kernel values, working sets and scratch. It is a fraction of the memory that
is free once the data is on the device, limited by `cache_size`, and divided among concurrent tasks.

Recovery from `MemoryError`
---------------------------
Estimates can be too low, and other processes can take memory after a job has planned. The handlers
are tried in this order. Each one discards more finished work than the one before it.

1. *Within a batch, losing nothing.* An allocation that only saves time is skipped: the full matrix
   gives way to a row cache (`gram.matrix_factory`), a row cache stops growing (`gram.row_cache`),
   a Newton phase returns its problems to SMO (`solver.newton.schedule`), and a prediction does
   without compiled loops (`model.predictor`). Step 2 cannot replace these: it would restart the
   batch until its budget happened to fit, and it does not shrink the compiler.
2. *On the same device, losing the running batches.* The unsolved problems, or the prediction, start
   again with `reduce_budget`, down to `MIN_BUDGET_BYTES` (`training.resources.ShrinkingBudget`).
3. *On the CPU, losing the current kernel's problems.* With `device="auto"`, a job leaves the GPU
   with a warning (`training.resources.Resources.fall_back_to_cpu`).

After that the caller gets the `MemoryError`.
"""

from math import isqrt

from gpusmo.backend.tuning import Tuning

MEGABYTE = 1 << 20

# Budgets (`gpusmo.training.resources`).

MIN_BUDGET_BYTES = 1 << 18
_BUDGET_FRACTION = 0.6  # of the free memory
_WORKER_BUDGET_FRACTION = 0.4  # of a Dask worker's memory limit; Dask starts to spill at 0.6
# Querying the host's free memory costs a tenth of a job on up to this many values. Such a job gets
# a fixed budget for each thread, which only hundreds of classes fill.
SMALL_JOB_VALUES = 1 << 19
SMALL_JOB_THREAD_BYTES = 64 * MEGABYTE
_CHUNK_VALUE_BYTES = 32  # for each value of a chunk of raw data, in the copies that prepare it
_MIN_CHUNK_VALUES = 1 << 10


def compute_budget(free_bytes: int) -> float:
    """Return the part of `free_bytes` that a job may plan with."""
    return _BUDGET_FRACTION * max(0, free_bytes)


def compute_worker_budget(memory_limit: float) -> float:
    """Return the part of a Dask worker's `memory_limit` that all its tasks may plan with."""
    return _WORKER_BUDGET_FRACTION * memory_limit


def reduce_budget(memory_bytes: int, free_bytes: int) -> int:
    """Return the budget for the next attempt after a `MemoryError` with `memory_bytes`."""
    return min(memory_bytes // 4, int(compute_budget(free_bytes)))


def compute_chunk_values(tuning: Tuning, memory_bytes: int, thread_count: int) -> int:
    """Return the values of raw data that each thread may process at once within `memory_bytes`."""
    max_values = max(_MIN_CHUNK_VALUES, memory_bytes // (_CHUNK_VALUE_BYTES * thread_count))
    return min(tuning.tile_values, max_values)


# Whole jobs: the choice of a device, shards or streaming (`gpusmo.training`).

_SOLVER_ROW_BYTES = 200  # for the solver's vectors and the row cache's metadata
_SPARSE_VALUE_BYTES = 16  # a stored value, its column index and its position
_MATRIX_VALUE_BYTES = 128  # a value of a kernel matrix, with the working sets of many problems
# Streaming. The fractions are of the GPU's free memory, and add to `_BUDGET_FRACTION`.
_RESIDENT_FRACTION = 0.8  # data that needs more is streamed
_SHARD_FRACTION = 0.15
_SHARD_SCRATCH_FRACTION = 0.1
_PREPARED_VALUE_BYTES = 12  # in float32 and in float64
_SHARD_ROW_BYTES = 64  # for a row's sums and norms


def estimate_solver_bytes(row_count: int) -> int:
    """Estimate the minimum for a fit on `row_count` rows, without the data."""
    return _SOLVER_ROW_BYTES * row_count + MIN_BUDGET_BYTES


def estimate_dense_data_bytes(value_count: int, uploaded_itemsize: int) -> int:
    """Estimate a float32 copy of the data, and an upload with `uploaded_itemsize` (0 for none)."""
    return value_count * (4 + uploaded_itemsize)


def estimate_sparse_data_bytes(value_count: int) -> int:
    """Estimate the device's copy of a sparse matrix with `value_count` stored values."""
    return _SPARSE_VALUE_BYTES * value_count


def estimate_concurrent_kernels_bytes(row_count: int, kernel_count: int) -> int:
    """Estimate `kernel_count` concurrent jobs that each hold a full matrix of `row_count` rows."""
    return kernel_count * _MATRIX_VALUE_BYTES * row_count**2


def can_stay_resident(required_bytes: int, free_bytes: int) -> bool:
    """Return whether a fit of `required_bytes` leaves the GPU enough for kernel values."""
    return required_bytes <= _RESIDENT_FRACTION * free_bytes


def compute_streamed_shard_rows(free_bytes: int, feature_count: int, itemsize: int) -> int:
    """Return the rows in a shard that is streamed through a GPU with `free_bytes`."""
    row_bytes = feature_count * (itemsize + _PREPARED_VALUE_BYTES) + _SHARD_ROW_BYTES
    return int(_SHARD_FRACTION * free_bytes // row_bytes)


def compute_streamed_shard_budget(free_bytes: int) -> int:
    """Return a streamed shard's budget. It caches no rows, so it uses only the scratch part."""
    return int(_SHARD_SCRATCH_FRACTION * free_bytes / _SCRATCH_FRACTION)


# Batches (`gpusmo.training.planner` and `batches`).

_VARIABLE_BYTES = 160  # the solver's state for one variable of one problem
_BLOCK_VALUE_BYTES = 24  # a value of a working set's block, with its copies
_MAX_BATCH_PROBLEMS = 1 << 15  # each has about 1 kB that the estimates omit [classes-200]
# For each kernel value within a group of classes. Two groups' full matrix in float64 takes half of
# the first. With the second, most of their rows fit a cache in float32.
_FULL_GROUP_VALUE_BYTES = 64
_CACHED_GROUP_VALUE_BYTES = 12


def estimate_state_bytes(problem_count: int, variable_count: int) -> int:
    """Estimate the solver's vectors for `problem_count` problems of `variable_count` variables."""
    return _VARIABLE_BYTES * problem_count * variable_count


def compute_batch_budget(memory_bytes: int, problem_count: int, variable_count: int) -> int:
    """Return what the solver's vectors leave of `memory_bytes`, but at least half of it."""
    state_bytes = estimate_state_bytes(problem_count, variable_count)
    return max(memory_bytes - state_bytes, memory_bytes // 2)


def compute_max_batch_problems(
    memory_bytes: int, variable_count: int, working_set_size: int
) -> int:
    """Return the number of problems whose vectors and blocks fit `memory_bytes`."""
    block_bytes = _BLOCK_VALUE_BYTES * working_set_size**2
    problem_bytes = estimate_state_bytes(1, variable_count) + block_bytes
    return min(memory_bytes // problem_bytes, _MAX_BATCH_PROBLEMS)


def compute_max_group_samples(memory_bytes: int, *, is_full_matrix: bool) -> int:
    """Return the samples in a group of classes for which a batch's matrix fits `memory_bytes`."""
    value_bytes = _FULL_GROUP_VALUE_BYTES if is_full_matrix else _CACHED_GROUP_VALUE_BYTES
    return isqrt(memory_bytes // value_bytes)


# Folds on full kernel matrices (`gpusmo.training.folds` and `gpusmo.estimators.cross_val`).

MAX_FOLD_DATA_VALUES = 1 << 23  # of preprocessed data and its kernel values, held at once
_MAX_CHUNK_VALUES = 1 << 20  # in each array that describes a chunk of folds
_MIN_CHUNK_FOLDS = 10  # so that an ordinary cross-validation of large data is one chunk
# A CPU's batch of folds. A larger one exceeds the caches, and Python dominates a smaller one.
_CPU_FOLD_BATCH_BYTES = 32 * MEGABYTE
_MIN_CPU_BATCH_FOLDS = 16


def compute_max_chunk_folds(row_count: int, decision_value_count: int) -> int:
    """Return how many folds are described at once, if each has `decision_value_count` results."""
    return max(_MIN_CHUNK_FOLDS, _MAX_CHUNK_VALUES // (row_count + decision_value_count))


def compute_max_batch_folds(
    tuning: Tuning,
    memory_bytes: int,
    *,
    matrix_values: int,
    problem_count: int,
    variable_count: int,
    needs_blocks: bool,
    itemsize: int,
) -> int:
    """Return the number of folds in a batch, or 0 if not even one fits `memory_bytes`.

    Each has `matrix_values` kernel values of its own, and `problem_count` problems. With
    `needs_blocks`, their working sets are copies of parts of the matrix.
    """
    block_values = problem_count * min(variable_count, tuning.small_problem_size) ** 2
    state_bytes = estimate_state_bytes(problem_count, variable_count)
    used_bytes = state_bytes + itemsize * (matrix_values + needs_blocks * block_values)
    # Any problem may need a block later, and a stack is copied when problems leave the batch.
    peak_bytes = state_bytes + 2 * itemsize * matrix_values + _BLOCK_VALUE_BYTES * block_values
    count = min(memory_bytes // peak_bytes, _MAX_BATCH_PROBLEMS)
    if tuning.solves_in_parallel:
        return count
    min_count = max(1, _MIN_CPU_BATCH_FOLDS // problem_count)
    return min(count, max(min_count, _CPU_FOLD_BATCH_BYTES // used_bytes))


# The solver's kernel matrix (`gpusmo.gram` and `gpusmo.solver.matrix_manager`).

MAX_WORKING_SET_SIZE = 8192  # a larger block costs more to maintain than it saves [mnist-60k-even]
_BLOCK_FRACTION = 0.35  # of a batch's budget [mnist-60k-200mb]
_SCRATCH_FRACTION = 0.15  # of the rest [mnist-60k-200mb]


def get_scratch_bytes(memory_bytes: int) -> int:
    """Return the part of a kernel matrix's `memory_bytes` that is for tiles."""
    return int(_SCRATCH_FRACTION * memory_bytes)


def get_block_bytes(memory_bytes: int, problem_count: int) -> int:
    """Return the part of a batch's `memory_bytes` that is for the blocks of its working sets."""
    largest_bytes = problem_count * 2 * 8 * MAX_WORKING_SET_SIZE**2  # two float64 blocks each
    return min(int(_BLOCK_FRACTION * memory_bytes), largest_bytes)
