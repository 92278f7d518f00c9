"""The assignment of problems to batches, and to the tasks of a cluster.

A batch shares kernel rows and the fixed cost of an outer iteration, but its rows span all of its
classes. So classes of similar size form groups, and a batch is the pairs between two groups, or
within one. On large data that gives a CPU one pair per batch, and a GPU all pairs in one.
"""

from math import isqrt

import numpy as np

from gpusmo.backend import Tuning, ceil_div, cost_model, memory_model
from gpusmo.training.problem_set import ProblemSet

_MAX_PLANNED_WORKING_SET = 2048  # variables, for which a batch reserves memory in advance


def plan_batches(
    problem_set: ProblemSet,
    problem_indices: np.ndarray,
    tuning: Tuning,
    value_seconds: float | None,
    memory_bytes: int,
) -> list[np.ndarray]:
    """Split `problem_indices` into batches that each fit `memory_bytes`, largest first.

    `value_seconds` is the cost of a kernel value. It is None if problems share no kernel rows, as
    in a `FusedMatrix`.
    """
    if tuning.solves_in_parallel and _is_one_large_batch(problem_set, problem_indices, tuning):
        groups = np.zeros(len(problem_set.class_sizes), np.int64)
    else:
        groups = _group_classes(problem_set.class_sizes, tuning, value_seconds, memory_bytes)
    sized_batches = []
    for indices in _split_by_group_pair(problem_set, problem_indices, groups):
        variable_count = count_variables(problem_set, indices) + 1  # with the padding variable
        max_problem_count = _compute_max_problem_count(variable_count, tuning, memory_bytes)
        batch_count = ceil_div(len(indices), max_problem_count)
        for batch in np.array_split(indices, batch_count) if batch_count > 1 else [indices]:
            sized_batches.append((len(batch) * variable_count, batch))
    sized_batches.sort(key=lambda sized_batch: -sized_batch[0])
    return [batch for _, batch in sized_batches]


def partition_problems(problem_set: ProblemSet, max_part_count: int) -> list[np.ndarray]:
    """Split all problems into up to `max_part_count` parts of about equal cost, one per task.

    Problems on the same samples stay together, unless that would give too few parts.
    """
    problem_indices = np.argsort(problem_set.specs.function_index, kind="stable")
    if problem_set.function_count < max_part_count:
        return np.array_split(problem_indices, min(max_part_count, len(problem_set)))
    function_indices = problem_set.specs.function_index[problem_indices]
    costs = cost_model.estimate_relative_costs(problem_set.count_samples(problem_indices))
    cumulative_costs = np.bincount(function_indices, costs).cumsum()
    quantiles = cumulative_costs[-1] * np.arange(1, max_part_count) / max_part_count
    offsets = np.searchsorted(function_indices, np.searchsorted(cumulative_costs, quantiles))
    return [part for part in np.split(problem_indices, offsets) if len(part)]


def count_variables(problem_set: ProblemSet, problem_indices: np.ndarray) -> int:
    """Return the number of variables in the largest of the problems `problem_indices`."""
    sample_count = int(problem_set.count_samples(problem_indices).max())
    return problem_set.formulation.variables_per_sample * sample_count


def _is_one_large_batch(
    problem_set: ProblemSet, problem_indices: np.ndarray, tuning: Tuning
) -> bool:
    """Return whether the problems need many outer iterations, and all fit one batch."""
    variable_count = count_variables(problem_set, problem_indices)
    max_variable_count = tuning.max_batch_variables // len(problem_indices)
    return tuning.small_problem_size < variable_count <= max_variable_count


def _split_by_group_pair(
    problem_set: ProblemSet, problem_indices: np.ndarray, groups: np.ndarray
) -> list[np.ndarray]:
    """Split `problem_indices` by the unordered pair of their classes' `groups`."""
    specs = problem_set.specs
    problem_indices = problem_indices[specs.function_index[problem_indices].argsort(kind="stable")]
    if not np.count_nonzero(groups):
        return [problem_indices]
    first_groups = groups[specs.first_class[problem_indices]]
    second_groups = groups[specs.second_class[problem_indices]]
    keys = np.minimum(first_groups, second_groups) * len(groups)
    keys += np.maximum(first_groups, second_groups)
    order = keys.argsort(kind="stable")
    return np.split(problem_indices[order], np.flatnonzero(np.diff(keys[order])) + 1)


def _compute_max_problem_count(variable_count: int, tuning: Tuning, memory_bytes: int) -> int:
    """Return the largest size of a batch whose problems have `variable_count` variables each."""
    working_set_size = min(variable_count, tuning.small_problem_size)
    if not tuning.solves_in_parallel:  # on a GPU, a second batch costs more than small working sets
        large_size = min(variable_count // 4, _MAX_PLANNED_WORKING_SET)
        working_set_size = max(working_set_size, large_size)
    count = memory_model.compute_max_batch_problems(memory_bytes, variable_count, working_set_size)
    return max(1, min(count, tuning.max_batch_variables // variable_count))


def _group_classes(
    class_sizes: np.ndarray, tuning: Tuning, value_seconds: float | None, memory_bytes: int
) -> np.ndarray:
    """Return a group index for each class."""
    class_count = len(class_sizes)
    groups = np.zeros(class_count, np.int64)
    if class_count <= 2:  # there is only one pair
        return groups
    # Classes within a factor of two keep their order, so that a group's samples are few spans.
    size_buckets = np.log2(class_sizes.max() / np.maximum(class_sizes, 1)).astype(int)
    order = size_buckets.argsort(kind="stable")
    start = 0
    while start < class_count:
        remaining = order[start:]
        similar_classes = remaining[size_buckets[remaining] == size_buckets[remaining[0]]]
        class_size = max(1, int(class_sizes[similar_classes].max()))
        group_size = _choose_group_size(
            class_size, len(similar_classes), tuning, value_seconds, memory_bytes
        )
        if len(similar_classes) == class_count and 2 * group_size >= class_count:
            break  # a batch of two such groups would have all the classes anyway
        group_size = min(group_size, len(similar_classes))
        groups[remaining[:group_size]] = start
        start += group_size
    return groups


def _choose_group_size(
    class_size: int,
    class_count: int,
    tuning: Tuning,
    value_seconds: float | None,
    memory_bytes: int,
) -> int:
    """Return the number of classes in a group, for `class_count` of up to `class_size` samples."""
    pair_size = 2 * class_size
    is_full_matrix = pair_size <= tuning.small_problem_size
    if is_full_matrix:
        # A matrix of a few tiles. It must fit, since a row cache would need scratch of
        # problems x samples in each outer iteration.
        group_size = 2 * isqrt(tuning.tile_values) // class_size
    elif value_seconds is None:
        # Equal groups, since a small last one would add a batch for each other group [letters-26].
        group_count = round(class_count / max(1, isqrt(tuning.max_fused_variables // pair_size)))
        group_size = ceil_div(class_count, max(1, group_count))
    elif tuning.solves_in_parallel:
        group_size = isqrt(tuning.max_batch_variables // pair_size)
    else:
        group_size = cost_model.compute_best_group_size(tuning, class_size, value_seconds)
    max_samples = memory_model.compute_max_group_samples(
        memory_bytes, is_full_matrix=is_full_matrix
    )
    return max(1, min(group_size, max_samples // class_size))
