"""The operations of an outer iteration in the array API: the specification for every device.

Each acts on all problems of the batch at once. `operations` defines the notation.

A pair step is that of second-order SMO (Fan, Chen and Lin 2005). With the gradient G and the
curvature a_ij = K_ii + K_jj - 2 K_ij:

    i = argmin G_i                   over the variables that can increase
    j = argmax (G_j - G_i)^2 / a_ij  over those that can decrease, with G_j > G_i
    t = omega (G_j - G_i) / a_ij     clipped to the bounds, with 1 <= omega <= 1 + OVER_RELAXATION
    b_i += t,  b_j -= t,  G += t (K_i - K_j)
"""

from math import inf
from typing import Any

from gpusmo.backend import Array, Backend, EnteringVariables, ceil_div
from gpusmo.gram.matrix import KernelMatrix
from gpusmo.solver.operations import (
    FREE_PRIORITY,
    MIN_CURVATURE,
    OVER_RELAXATION,
    CoefficientUpdate,
    KktStats,
    SelectionParameters,
    SubproblemCriteria,
    WorkingSetIndices,
)
from gpusmo.solver.state import SolverState


class ArrayOperations:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._xp = backend.xp

    def compute_kkt_stats(self, state: SolverState, indices: WorkingSetIndices) -> KktStats:
        xp = self._xp
        signed_gradient = self._compute_signed_gradient(state)
        gradient_max = xp.max(signed_gradient, axis=2) + 0.0  # never -0.0
        max_by_group = xp.reshape(gradient_max, (-1, state.group_count, 2))
        threshold = (max_by_group - xp.flip(max_by_group, axis=2)) / 2
        threshold = xp.reshape(threshold, (*gradient_max.shape, 1))
        is_violator = (signed_gradient > threshold) & xp.isfinite(threshold)
        is_retained = indices.priority >= 0
        is_updated = is_retained & (indices.priority % FREE_PRIORITY == indices.outer_iteration)
        columns = [
            self._sum_in_order(state.linear * state.coef),
            self._sum_in_order(self._compute_gradient(state) * state.coef),
            self._sum_in_order(abs(state.coef)),
            xp.count_nonzero(state.coef, axis=1),
            state.iteration_count,
            xp.count_nonzero(is_violator, axis=(1, 2)),
            xp.count_nonzero(is_retained, axis=1),
            xp.count_nonzero(is_updated, axis=1),
        ]
        parts = [column[:, None] for column in columns]
        parts += [gradient_max, xp.argmax(signed_gradient, axis=2)]
        buffer = xp.concat([xp.astype(part, xp.float64) for part in parts], axis=1)
        return KktStats.from_buffer(self._backend.to_host(buffer))

    def select_working_set(
        self, state: SolverState, indices: WorkingSetIndices, selection: SelectionParameters
    ) -> EnteringVariables:
        """Replace the variables of lowest priority by violators."""
        xp = self._xp
        problem_count, variable_count = state.coef.shape
        entering_count = 2 * state.group_count * selection.count_per_direction
        slots = xp.argsort(indices.priority, axis=1, stable=True)[:, :entering_count]
        self._scatter_columns(indices.priority, slots, -1)
        padding_variable = variable_count - 1
        indices.variables[...] = xp.where(indices.priority < 0, padding_variable, indices.variables)

        violators = self._select_violators(state, indices, selection)
        self._scatter_columns(indices.variables, slots, xp.reshape(violators, slots.shape))
        slot_samples = self._gather_samples(state, indices)
        entering_indices = xp.full_like(indices.priority, -1)
        flat_indices = self._backend.arange(problem_count * slots.shape[1])
        self._scatter_columns(entering_indices, slots, xp.reshape(flat_indices, slots.shape))
        samples = self._gather_columns(slot_samples, slots)
        return EnteringVariables(slots, samples, slot_samples, entering_indices)

    def solve_subproblem(
        self,
        state: SolverState,
        indices: WorkingSetIndices,
        block: Array,
        criteria: SubproblemCriteria,
    ) -> CoefficientUpdate:
        xp = self._xp
        variables = indices.variables
        initial_coef = self._gather_columns(state.coef, variables)
        lower = self._gather_columns(state.lower, variables)
        upper = self._gather_columns(state.upper, variables)
        group = self._gather_columns(xp.astype(state.group, xp.int64), variables)
        # Relative to its group's threshold, the gradient keeps its small differences in float32.
        thresholds = self._gather_columns(self._backend.asarray(criteria.thresholds), group)
        gradient = self._gather_columns(self._compute_gradient(state), variables) - thresholds
        group_masks = [group == index for index in range(state.group_count)]
        coef, iteration_count = self._run_smo(
            block, xp.astype(gradient, block.dtype), initial_coef, lower, upper, group_masks,
            criteria,
        )  # fmt: skip

        delta_coef = coef - initial_coef
        self._scatter_columns(state.coef, variables, coef)
        previous_sum = self._gather_columns(state.squared_update_sum, variables)
        self._scatter_columns(state.squared_update_sum, variables, previous_sum + delta_coef**2)
        state.iteration_count += iteration_count

        # A working set chosen by violation alone zigzags for thousands of outer iterations. So a
        # variable is retained if it has just changed, and then for as long as it is free.
        priority = indices.priority
        is_free = (coef > lower) & (coef < upper)
        is_retained = (delta_coef != 0) | (is_free & (priority >= 0))
        entry_iteration = xp.where(priority < 0, indices.outer_iteration, priority % FREE_PRIORITY)
        new_priority = xp.where(is_free, entry_iteration + FREE_PRIORITY, entry_iteration)
        priority[...] = xp.where(is_retained, new_priority, -1)
        samples = xp.where(delta_coef != 0, self._gather_samples(state, indices), -1)
        return CoefficientUpdate(samples, delta_coef)

    def update_gradient(
        self, state: SolverState, matrix: KernelMatrix, update: CoefficientUpdate
    ) -> None:
        matrix.add_product(state.Kb, update.samples, update.delta_coef, state.samples)

    def _select_violators(
        self, state: SolverState, indices: WorkingSetIndices, selection: SelectionParameters
    ) -> Array:
        """Return approximately the largest signed gradients in each direction, without sorting.

        The variables outside the working set are split into `count_per_direction` interleaved
        partitions, by their index modulo that count, and each partition gives its maximum. Only
        every `stride`-th variable of a partition is a candidate, at an offset that changes with
        each outer iteration. The `required_variables` are selected in any case.

        The result is shaped (problems, directions, partitions). The last variable means none.
        """
        backend = self._backend
        xp = self._xp
        partition_count = selection.count_per_direction
        problem_count, variable_count = state.coef.shape
        padding_variable = variable_count - 1
        partition_size = ceil_div(variable_count, partition_count)
        partitions = backend.arange(partition_count)
        required = backend.asarray(selection.required_variables)

        is_outside = ~backend.zeros((problem_count, variable_count), xp.bool)
        self._scatter_columns(is_outside, indices.variables, False)
        offsets = backend.arange(variable_count) // partition_count % selection.stride
        is_candidate = is_outside & (offsets == indices.outer_iteration % selection.stride)
        padded_count = partition_size * partition_count
        scores = backend.zeros((*required.shape, padded_count), xp.float64) - inf
        scores[..., :variable_count] = xp.where(
            is_candidate[:, None, :], self._compute_signed_gradient(state), -inf
        )
        scores = xp.reshape(scores, (*required.shape, partition_size, partition_count))
        selected = xp.argmax(scores, axis=2) * partition_count + partitions
        selected = xp.where(xp.max(scores, axis=2) > -inf, selected, padding_variable)

        is_required = self._gather_columns(is_outside, required)[..., None]
        is_required = is_required & (required[..., None] % partition_count == partitions)
        selected = xp.where(is_required, required[..., None], selected)
        # A free variable may be selected in both directions.
        from_upper_set = selected[:, 0::2, :]
        from_lower_set = selected[:, 1::2, :]
        is_duplicate = from_lower_set == from_upper_set
        from_lower_set[...] = xp.where(is_duplicate, padding_variable, from_lower_set)
        return selected

    def _run_smo(
        self,
        block: Array,
        gradient: Array,
        coef: Array,
        lower: Array,
        upper: Array,
        group_masks: list[Array],
        criteria: SubproblemCriteria,
    ) -> tuple[Array, Array]:
        """Take pair steps in each group in turn. Return the coefficients and iteration counts."""
        backend = self._backend
        xp = self._xp
        problem_count, size = coef.shape
        problem = backend.arange(problem_count)[:, None]
        slot = backend.arange(size)[None, :]
        block = xp.broadcast_to(block, (problem_count, *block.shape[1:]))
        diagonal = block[problem, slot, slot]
        max_iterations = backend.asarray(criteria.max_iterations[:, None])
        tolerance = backend.asarray(criteria.tolerance[:, None], block.dtype)
        iteration_count = xp.zeros_like(max_iterations)
        max_curvature = xp.zeros_like(tolerance)

        group_index = 0
        finished_group_count = 0  # consecutive groups in which no problem could take a step
        while finished_group_count < len(group_masks):
            in_group = group_masks[group_index]
            group_index = (group_index + 1) % len(group_masks)
            upper_set_gradient = xp.where(in_group & (coef < upper), gradient, inf)
            i = xp.argmin(upper_set_gradient, axis=1, keepdims=True)
            in_lower_set = in_group & (coef > lower)
            slope = xp.where(in_lower_set, gradient - upper_set_gradient[problem, i], -inf)
            kkt_gap = xp.max(slope, axis=1, keepdims=True)
            is_running = (kkt_gap > tolerance) & (iteration_count < max_iterations)
            finished_group_count = 0 if xp.any(is_running) else finished_group_count + 1

            row_i = block[problem, i, slot]
            curvatures = xp.maximum(diagonal[problem, i] + diagonal - 2 * row_i, MIN_CURVATURE)
            j = xp.argmax(xp.where(slope > 0, slope**2 / curvatures, 0.0), axis=1, keepdims=True)

            # `omega` falls from 1 + OVER_RELAXATION at zero curvature to 1 at `reference`. That is
            # the curvature of orthogonal samples, or the largest curvature so far if it is less,
            # since an offset in the data inflates only the former.
            curvature = curvatures[problem, j]
            orthogonal_curvature = diagonal[problem, i] + diagonal[problem, j]
            max_curvature = xp.where(
                is_running, xp.maximum(max_curvature, curvature), max_curvature
            )
            reference = xp.maximum(curvature, xp.minimum(max_curvature, orthogonal_curvature))
            omega = 1 + OVER_RELAXATION * (1 - curvature / reference)
            step = xp.astype(omega * slope[problem, j], xp.float64) / curvature

            # A variable that reaches its bound is set to it exactly.
            max_step_i = (upper - coef)[problem, i]
            max_step_j = (coef - lower)[problem, j]
            step = xp.where(is_running, xp.minimum(step, xp.minimum(max_step_i, max_step_j)), 0.0)
            increased = xp.where(step < max_step_i, coef + step, upper)
            coef = xp.where(is_running & (slot == i), increased, coef)
            decreased = xp.where(step < max_step_j, coef - step, lower)
            coef = xp.where(is_running & (slot == j), decreased, coef)
            gradient = gradient + xp.astype(step, block.dtype) * (row_i - block[problem, j, slot])
            iteration_count = iteration_count + xp.astype(is_running, iteration_count.dtype)
        return coef, iteration_count[:, 0]

    def _compute_gradient(self, state: SolverState) -> Array:
        return state.linear + self._xp.tile(state.Kb, (1, state.problems.variables_per_sample))

    def _compute_signed_gradient(self, state: SolverState) -> Array:
        """Return an array shaped (problems, directions, variables)."""
        xp = self._xp
        gradient = self._compute_gradient(state)
        directions = []
        for group_index in range(state.group_count):
            in_group = state.group == group_index
            directions.append(xp.where(in_group & (state.coef < state.upper), -gradient, -inf))
            directions.append(xp.where(in_group & (state.coef > state.lower), gradient, -inf))
        return xp.stack(directions, axis=1)

    def _sum_in_order(self, terms: Array) -> Array:
        """Sum each row of `terms` from left to right, exactly as a loop from 0.0 does."""
        return self._xp.cumulative_sum(terms, axis=1)[:, -1] + 0.0

    def _gather_samples(self, state: SolverState, indices: WorkingSetIndices) -> Array:
        """Return the sample of the variable in each slot."""
        return self._gather_columns(state.samples, indices.variables % state.samples.shape[1])

    def _gather_columns(self, array: Array, columns: Array) -> Array:
        """Return `array[p, columns[p]]` for each problem p."""
        return self._xp.take_along_axis(array, columns, axis=1)

    def _scatter_columns(self, array: Array, columns: Array, values: Any) -> None:
        """Set `array[p, columns[p]] = values[p]` for each problem p. `values` may be a scalar."""
        flat_indices = columns + self._backend.arange(array.shape[0])[:, None] * array.shape[1]
        flat_array = self._xp.reshape(array, (-1,), copy=False)
        self._backend.put(flat_array, flat_indices, values)
