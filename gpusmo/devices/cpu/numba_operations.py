"""The loops of `CpuOperations`. Each processes the problems from `start` to `stop`.

A pair step is second-order SMO (Fan, Chen and Lin 2005). With the gradient G, i minimises G among
the variables that can increase (I_up), and j maximises (G_j - G_i)^2 / a among those that can
decrease (I_low), where a = K_ii + K_jj - 2 K_ij. Then b_i gains, and b_j loses, (G_j - G_i) / a,
over-relaxed and clipped to the box.

Inner loops have no branches and no signed indices, so that they vectorise: masks are additive
penalties, conditions are counted by adding them, and an arg-max is one pass for the maximum and
another for its index.

There is no fast-math: on float64 blocks, every result equals that of `ArrayOperations` bit for bit.
"""

import numpy as np

from gpusmo.devices.cpu.jit import jit, jit_helper
from gpusmo.devices.cpu.numba_builtins import allocate_empty, allocate_zeros, maximum, minimum
from gpusmo.solver.operations import FREE_PRIORITY, MIN_CURVATURE, OVER_RELAXATION, STATS_COLUMNS


@jit_helper
def _find_first(values: np.ndarray, target: float) -> np.int64:
    """Return the first index at which `values` equals `target`, or else the last index."""
    last = np.int32(len(values) - 1)
    first = last
    for k in range(len(values)):
        first = minimum(first, np.int32(k) if values[k] == target else last)
    return np.int64(first)


@jit_helper
def _run_pair_steps(
    block: np.ndarray,
    gradient: np.ndarray,
    coef: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    group: np.ndarray,
    group_count: int,
    tolerance: float,
    max_iterations: int,
) -> int:
    """Run SMO on one working set, whose kernel values are `block`. Return the iteration count."""
    real = block.dtype.type
    size = len(coef)
    zero = real(0)
    infinity = real(np.inf)
    min_curvature = real(MIN_CURVATURE)
    diagonal = allocate_empty((size,), real)
    score = allocate_empty((size,), real)
    # 0 for the variables in a group's I_up or I_low, and infinity for all others.
    up_penalty = allocate_empty((group_count, size), real)
    low_penalty = allocate_empty((group_count, size), real)
    for k in range(size):
        diagonal[k] = block[k, k]
        for g in range(group_count):
            up_penalty[g, k] = zero if group[k] == g and coef[k] < upper[k] else infinity
            low_penalty[g, k] = zero if group[k] == g and coef[k] > lower[k] else infinity

    iteration_count = converged_group_count = i = j = 0
    g = group_count - 1
    step = 0.0
    max_curvature = zero
    while converged_group_count < group_count and iteration_count < max_iterations:
        g = (g + 1) % group_count
        # The previous step's gradient update shares its pass with the search for i.
        previous_step = real(step)
        min_gradient = infinity
        for k in range(size):
            updated = gradient[k] + previous_step * (block[i, k] - block[j, k])
            gradient[k] = updated
            masked = updated + up_penalty[g, k]
            score[k] = masked
            min_gradient = minimum(masked, min_gradient)
        i = _find_first(score, min_gradient)

        kkt_gap = max_gain = zero
        k_ii = diagonal[i]
        for k in range(size):
            violation = gradient[k] - low_penalty[g, k] - min_gradient
            violation = violation if violation > zero else zero
            curvature = k_ii + diagonal[k] - real(2) * block[i, k]
            divisor = curvature if curvature > min_curvature else min_curvature
            gain = violation * violation / divisor
            score[k] = gain
            kkt_gap = maximum(violation, kkt_gap)
            max_gain = maximum(gain, max_gain)
        if not kkt_gap > real(tolerance):
            converged_group_count += 1
            step = 0.0
            continue
        j = _find_first(score, max_gain)

        curvature = maximum(k_ii + diagonal[j] - real(2) * block[i, j], min_curvature)
        max_increase = upper[i] - coef[i]
        max_decrease = coef[j] - lower[j]
        # Similar samples have a low curvature, and their step is over-relaxed the most.
        max_curvature = maximum(max_curvature, curvature)
        reference_curvature = maximum(curvature, minimum(max_curvature, k_ii + diagonal[j]))
        relaxation = 1 + OVER_RELAXATION * (1 - curvature / reference_curvature)
        step = relaxation * (gradient[j] - min_gradient) / curvature
        step = minimum(step, minimum(max_increase, max_decrease))
        coef[i] = coef[i] + step if step < max_increase else upper[i]
        coef[j] = coef[j] - step if step < max_decrease else lower[j]
        for k in (i, j):
            up_penalty[g, k] = zero if coef[k] < upper[k] else infinity
            low_penalty[g, k] = zero if coef[k] > lower[k] else infinity
        converged_group_count = 0
        iteration_count += 1
    return iteration_count


@jit()
def compute_kkt_stats(
    linear: np.ndarray,
    Kb: np.ndarray,
    coef: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    group: np.ndarray,
    group_count: int,
    iteration_count: np.ndarray,
    priority: np.ndarray,
    outer_iteration: int,
    stats_buffer: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Fill `stats_buffer` in the layout that `KktStats.from_buffer` reads."""
    variable_count = np.uint64(coef.shape[1])
    sample_count = np.uint64(Kb.shape[1])
    # The signed gradient: -G in I_up and G in I_low, and -inf outside them.
    up_gradient = allocate_empty((coef.shape[1],), np.float64)
    low_gradient = allocate_empty((coef.shape[1],), np.float64)
    for b in range(start, stop):
        # These sums are in index order, so their loop does not vectorise.
        linear_dot_coef = gradient_dot_coef = coef_l1_norm = 0.0
        support_count = violator_count = 0
        for first in range(np.uint64(0), variable_count, sample_count):
            for k in range(sample_count):
                value, linear_term = coef[b, first + k], linear[b, first + k]
                linear_dot_coef += value * linear_term
                gradient_dot_coef += value * (linear_term + Kb[b, k])
                coef_l1_norm += abs(value)
                support_count += value != 0
        for g in range(group_count):
            up_max = low_max = -np.inf
            for first in range(np.uint64(0), variable_count, sample_count):
                for k in range(sample_count):
                    v = first + k
                    value = coef[b, v]
                    gradient = linear[b, v] + Kb[b, k]
                    in_group = group[b, v] == g
                    up = -gradient if in_group & (value < upper[b, v]) else -np.inf
                    low = gradient if in_group & (value > lower[b, v]) else -np.inf
                    up_gradient[v], low_gradient[v] = up, low
                    up_max, low_max = maximum(up, up_max), maximum(low, low_max)
            if up_max > -np.inf and low_max > -np.inf:
                threshold = (low_max - up_max) / 2
                for index in range(len(up_gradient)):
                    is_up_violator = up_gradient[index] > -threshold
                    is_low_violator = low_gradient[index] > threshold
                    violator_count += is_up_violator + is_low_violator
            max_column = STATS_COLUMNS + 2 * g
            argmax_column = max_column + 2 * group_count
            stats_buffer[b, max_column] = up_max + 0.0  # never -0.0
            stats_buffer[b, max_column + 1] = low_max + 0.0
            stats_buffer[b, argmax_column] = _find_first(up_gradient, up_max)
            stats_buffer[b, argmax_column + 1] = _find_first(low_gradient, low_max)
        retained_count = updated_count = 0
        for slot_priority in priority[b]:
            is_retained = slot_priority >= 0
            retained_count += is_retained
            updated_count += is_retained & (slot_priority & (FREE_PRIORITY - 1) == outer_iteration)
        stats_buffer[b, 0] = linear_dot_coef
        stats_buffer[b, 1] = gradient_dot_coef
        stats_buffer[b, 2] = coef_l1_norm
        stats_buffer[b, 3] = support_count
        stats_buffer[b, 4] = iteration_count[b]
        stats_buffer[b, 5] = violator_count
        stats_buffer[b, 6] = retained_count
        stats_buffer[b, 7] = updated_count


@jit_helper
def _find_lowest_priorities(priority: np.ndarray, slots: np.ndarray) -> None:
    """Fill `slots` with the start of a stable argsort of `priority`.

    It takes one pass for each distinct priority, and those are few.
    """
    filled_count = 0
    current_priority = -1
    while filled_count < len(slots):
        next_priority = 2 * FREE_PRIORITY
        for slot in range(len(priority)):
            if priority[slot] == current_priority and filled_count < len(slots):
                slots[filled_count] = slot
                filled_count += 1
            elif current_priority < priority[slot] < next_priority:
                next_priority = priority[slot]
        current_priority = next_priority


@jit()
def select_working_set(
    linear: np.ndarray,
    Kb: np.ndarray,
    coef: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    group: np.ndarray,
    group_count: int,
    samples: np.ndarray,
    working_set: np.ndarray,
    count_per_direction: int,
    stride: int,
    outer_iteration: int,
    required_variables: np.ndarray,
    slots: np.ndarray,
    entering_samples: np.ndarray,
    slot_samples: np.ndarray,
    entering_indices: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Replace the lowest priorities of `working_set`, and fill the four `EnteringVariables` arrays.

    The variables form `count_per_direction` interleaved subsets. Each subset contributes the
    arg-max of the signed gradient in I_up (direction 0) and in I_low (direction 1).
    """
    variable_count = coef.shape[1]
    sample_count = Kb.shape[1]
    no_variable = variable_count - 1  # the last variable is padding
    maxima = allocate_empty((2, count_per_direction), np.float64)
    argmax = allocate_empty((2, count_per_direction), np.int64)
    for b in range(start, stop):
        variables, priority = working_set[0, b], working_set[1, b]
        in_working_set = allocate_zeros((variable_count,), np.bool_)
        _find_lowest_priorities(priority, slots[b])
        for slot in slots[b]:
            priority[slot] = -1
        for slot in range(len(variables)):
            variables[slot] = no_variable if priority[slot] < 0 else variables[slot]
            in_working_set[variables[slot]] = True
            entering_indices[b, slot] = -1

        for g in range(group_count):
            for k in range(count_per_direction):
                maxima[0, k] = maxima[1, k] = -np.inf
                argmax[0, k] = argmax[1, k] = no_variable
            offset = outer_iteration % stride * count_per_direction
            for first in range(offset, variable_count, stride * count_per_direction):
                for k in range(np.uint64(minimum(count_per_direction, variable_count - first))):
                    v = np.uint64(first) + k
                    column = v if v < np.uint64(sample_count) else v - np.uint64(sample_count)
                    gradient = linear[b, v] + Kb[b, column]
                    can_enter = (group[b, v] == g) & ~in_working_set[v]
                    is_up_max = can_enter & (coef[b, v] < upper[b, v]) & (-gradient > maxima[0, k])
                    is_low_max = can_enter & (coef[b, v] > lower[b, v]) & (gradient > maxima[1, k])
                    maxima[0, k] = -gradient if is_up_max else maxima[0, k]
                    maxima[1, k] = gradient if is_low_max else maxima[1, k]
                    argmax[0, k] = np.int64(v) if is_up_max else argmax[0, k]
                    argmax[1, k] = np.int64(v) if is_low_max else argmax[1, k]
            for direction in range(2):
                required = required_variables[b, 2 * g + direction]
                if not in_working_set[required]:
                    argmax[direction, required % count_per_direction] = required
                for k in range(count_per_direction):
                    is_duplicate = direction == 1 and argmax[1, k] == argmax[0, k]
                    variable = no_variable if is_duplicate else argmax[direction, k]
                    index = (2 * g + direction) * count_per_direction + k
                    variables[slots[b, index]] = variable
                    entering_indices[b, slots[b, index]] = b * slots.shape[1] + index
                    entering_samples[b, index] = samples[b, variable % sample_count]
        for slot in range(len(variables)):
            slot_samples[b, slot] = samples[b, variables[slot] % sample_count]


@jit()
def solve_subproblem(
    linear: np.ndarray,
    Kb: np.ndarray,
    coef: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    group: np.ndarray,
    group_count: int,
    samples: np.ndarray,
    squared_update_sum: np.ndarray,
    iteration_count: np.ndarray,
    working_set: np.ndarray,
    outer_iteration: int,
    block: np.ndarray,
    thresholds: np.ndarray,
    tolerance: np.ndarray,
    max_iterations: np.ndarray,
    updated_samples: np.ndarray,
    delta_coef: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Gather each working set, run pair steps on it, and write back the results and priorities."""
    size = working_set.shape[2]
    gradient = allocate_empty((size,), block.dtype)
    slot_group = allocate_empty((size,), np.int8)
    slot_coef = allocate_empty((size,), np.float64)
    slot_lower = allocate_empty((size,), np.float64)
    slot_upper = allocate_empty((size,), np.float64)
    for b in range(start, stop):
        variables, priority = working_set[0, b], working_set[1, b]
        for k in range(size):
            v = variables[k]
            gradient[k] = linear[b, v] + Kb[b, v % Kb.shape[1]] - thresholds[b, group[b, v]]
            slot_coef[k], slot_lower[k], slot_upper[k] = coef[b, v], lower[b, v], upper[b, v]
            slot_group[k] = group[b, v]
        iteration_count[b] += _run_pair_steps(
            block[b % len(block)], gradient, slot_coef, slot_lower, slot_upper, slot_group,
            group_count, tolerance[b], max_iterations[b],
        )  # fmt: skip
        for k in range(size):
            v = variables[k]
            is_free = slot_lower[k] < slot_coef[k] < slot_upper[k]
            delta_coef[b, k] = delta = slot_coef[k] - coef[b, v]
            updated_samples[b, k] = samples[b, v % Kb.shape[1]] if delta != 0 else -1
            coef[b, v] = slot_coef[k]
            squared_update_sum[b, v] += delta * delta
            has_entered = priority[k] < 0
            entry_iteration = outer_iteration if has_entered else priority[k] & (FREE_PRIORITY - 1)
            if delta != 0 or (is_free and not has_entered):
                priority[k] = entry_iteration + FREE_PRIORITY if is_free else entry_iteration
            else:
                priority[k] = -1
