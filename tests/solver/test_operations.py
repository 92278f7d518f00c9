"""Every back end's solver operations, against the array-API reference and against NumPy."""

from typing import NamedTuple

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from gpusmo.backend import EnteringVariables
from gpusmo.devices import select_backend
from gpusmo.devices.cuda.tuning import H100
from gpusmo.devices.generic import ArrayApiBackend
from gpusmo.qp.problem import Problems
from gpusmo.solver.operations import (
    FREE_PRIORITY,
    SelectionParameters,
    SubproblemCriteria,
    WorkingSetIndices,
)
from gpusmo.solver.operations_factory import create_solver_operations
from gpusmo.solver.state import SolverState

REFERENCE = ArrayApiBackend(np, "cpu")
OUTER_ITERATION = 5
TOLERANCES = np.array([1e-3, 0.3, 9])  # of the three subproblems
parametrize_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
# The samples, the variables for each sample, and the groups.
parametrize_shapes = pytest.mark.parametrize(
    "shape", [(9, 1, 1), (70, 2, 2), (301, 1, 2), (1300, 2, 1)], ids=str
)


def make_problems(sample_count, variables_per_sample, group_count):
    """Return three partly solved problems. Coarse values make many ties."""
    rng = np.random.default_rng(sample_count)
    shape = (3, variables_per_sample * sample_count)
    samples = np.stack([np.append(rng.permutation(sample_count - 1), -1) for _ in range(3)])
    box_width = rng.uniform(0.2, 2, shape)
    box_width[(rng.random(shape) <= 0.1) | np.tile(samples < 0, variables_per_sample)] = 0
    sign = rng.choice([-1.0, 1.0], shape)
    coef = sign * box_width * rng.choice([0, 0, 0.5, 1], shape)
    lower = np.minimum(0, sign * box_width)
    upper = np.maximum(0, sign * box_width)
    group = rng.integers(group_count, size=shape).astype(np.int8)
    linear = (rng.normal(size=shape) / 3 - sign).round(1)
    return Problems(samples, linear, lower, upper, coef, group, group_count, np.full(3, 1e-3))


def break_ties(problems, scale=0.1):
    problems.linear[:] += scale * np.random.default_rng(0).normal(size=problems.linear.shape)
    return problems


def make_state(backend, problems, size):
    """Return a state, and a working set of `size` variables with every kind of priority."""
    rng = np.random.default_rng(1)
    state = SolverState(backend, problems, np.arange(3))
    state.Kb = backend.asarray((rng.normal(size=problems.samples.shape) / 4).round(1))
    variables = [rng.permutation(problems.linear.shape[1] - 1)[:size] for _ in range(3)]
    kinds = [-1, 2, OUTER_ITERATION, FREE_PRIORITY + 1, FREE_PRIORITY + OUTER_ITERATION]
    array = np.stack([variables, rng.choice(kinds, (3, size))])
    return state, WorkingSetIndices(backend.asarray(array), OUTER_ITERATION)


def compute_signed_gradient(problems, Kb):
    gradient = problems.compute_gradient(Kb)
    coef = problems.initial_coef
    directions = []
    for group in range(problems.group_count):
        in_group = problems.group == group
        directions.append(np.where(in_group & (coef < problems.upper), -gradient, -np.inf))
        directions.append(np.where(in_group & (coef > problems.lower), gradient, -np.inf))
    return np.stack(directions, axis=1)


@parametrize_shapes
@pytest.mark.parametrize("size", [0, 8])
def test_kkt_stats_match_their_definitions(backend, shape, size):
    problems = make_problems(*shape)
    coef = problems.initial_coef
    problems.upper[2] = coef[2]  # so that no variable can increase
    state, indices = make_state(backend, problems, size)
    stats = create_solver_operations(backend).compute_kkt_stats(state, indices)

    rows = np.arange(3)
    Kb = backend.to_host(state.Kb)
    signed_gradient = compute_signed_gradient(problems, Kb)
    np.testing.assert_array_equal(stats.gradient_max, signed_gradient.max(axis=2))
    np.testing.assert_array_equal(stats.gradient_argmax, signed_gradient.argmax(axis=2))
    np.testing.assert_array_equal(stats.kkt_gap, problems.compute_kkt_gap(rows, coef, Kb, 0))
    objectives = [problems.compute_dual_objective(row, coef[row], Kb[row]) for row in rows]
    np.testing.assert_allclose(stats.objective, objectives, atol=1e-10)
    squared_norms = np.vecdot(problems.sum_by_sample(coef), Kb)
    np.testing.assert_allclose(stats.squared_norm, squared_norms, atol=1e-10)
    np.testing.assert_allclose(stats.coef_l1_norm, np.abs(coef).sum(axis=1))
    assert stats.support_count.tolist() == np.count_nonzero(coef, axis=1).tolist()
    assert stats.iteration_count.tolist() == [0, 1, 2]

    slack = problems.compute_kkt_slack(rows, coef, Kb, stats.thresholds)
    violator_counts = (slack < 0).sum(axis=(1, 2))
    has_thresholds = np.isfinite(stats.gradient_max).all(axis=1)
    assert stats.violator_count[has_thresholds].tolist() == violator_counts[has_thresholds].tolist()
    assert stats.violator_count[2] == 0

    priority = backend.to_host(indices.priority)
    is_updated = np.isin(priority, [OUTER_ITERATION, FREE_PRIORITY + OUTER_ITERATION])
    assert stats.retained_count.tolist() == (priority >= 0).sum(axis=1).tolist()
    assert stats.updated_count.tolist() == is_updated.sum(axis=1).tolist()


class SelectionResult(NamedTuple):
    old_indices: np.ndarray
    new_indices: np.ndarray
    entering: EnteringVariables
    signed_gradient: np.ndarray


def run_selection(backend, problems, size, count_per_direction, stride):
    state, indices = make_state(backend, problems, size)
    old_indices = backend.to_host(indices.array).copy()
    signed_gradient = compute_signed_gradient(problems, backend.to_host(state.Kb))
    padding_variable = signed_gradient.shape[2] - 1
    is_empty = signed_gradient.max(axis=2) == -np.inf
    required = np.where(is_empty, padding_variable, signed_gradient.argmax(axis=2))
    selection = SelectionParameters(count_per_direction, stride, required)
    entering = create_solver_operations(backend).select_working_set(state, indices, selection)
    entering = EnteringVariables(*map(backend.to_host, entering))
    return SelectionResult(old_indices, backend.to_host(indices.array), entering, signed_gradient)


@parametrize_shapes
@pytest.mark.parametrize(("fraction", "stride"), [(0.01, 1), (0.1, 1), (0.01, 3), (0.2, 2)])
def test_the_selection_matches_the_reference(backend, shape, fraction, stride):
    sample_count, variables_per_sample, group_count = shape
    problems = make_problems(*shape)
    padding_variable = variables_per_sample * sample_count - 1
    count_per_direction = 1 + int(fraction * sample_count)
    size = min(2 * group_count * count_per_direction + sample_count // 5, padding_variable)
    actual = run_selection(backend, problems, size, count_per_direction, stride)
    expected = run_selection(REFERENCE, problems, size, count_per_direction, stride)
    np.testing.assert_array_equal(actual.new_indices, expected.new_indices)
    for actual_field, expected_field in zip(actual.entering, expected.entering, strict=True):
        np.testing.assert_array_equal(actual_field, expected_field)

    for row, variables in enumerate(actual.new_indices[0]):
        real_variables = variables[variables != padding_variable]
        assert len(set(real_variables)) == len(real_variables)
        signed_gradient = actual.signed_gradient[row]
        maximal_violators = signed_gradient.argmax(axis=1)[signed_gradient.max(axis=1) > -np.inf]
        assert set(maximal_violators) <= set(variables)

        old_variables, old_priority = actual.old_indices[:, row]
        replaced = actual.entering.slots[row]
        kept = np.setdiff1d(np.arange(size), replaced)
        assert old_priority[replaced].max() <= old_priority[kept].min(initial=2 * FREE_PRIORITY)
        retained_variables = np.where(old_priority < 0, padding_variable, old_variables)
        assert (variables[kept] == retained_variables[kept]).all()
        slot_samples = problems.samples[row, variables % sample_count]
        assert (actual.entering.slot_samples[row] == slot_samples).all()


def test_the_selection_finds_most_of_the_largest_violators(backend):
    result = run_selection(backend, break_ties(make_problems(2000, 1, 1), 0.01), 128, 64, 1)
    largest = np.argsort(-result.signed_gradient, axis=2)[:, :, :16]
    variables = result.new_indices[0]
    assert np.mean([np.isin(largest[row], variables[row]) for row in range(3)]) > 0.8


class SubproblemResult(NamedTuple):
    block: np.ndarray
    indices: np.ndarray
    coef: np.ndarray
    Kb: np.ndarray
    squared_update_sum: np.ndarray
    iteration_count: np.ndarray
    updated_samples: np.ndarray
    delta_coef: np.ndarray


def make_block(size, dtype, matrix_count=3):
    points = np.random.default_rng(size).normal(size=(matrix_count, size + 2, 6))
    return np.stack([rbf_kernel(rows.astype(dtype), gamma=1 / 4) for rows in points])


def run_subproblem(backend, problems, block, max_iterations):
    """Solve on a working set that leaves the last two rows of `block` unused."""
    state, indices = make_state(backend, problems, block.shape[1] - 2)
    thresholds = np.full((3, problems.group_count), 0.25)
    criteria = SubproblemCriteria(thresholds, TOLERANCES, np.full(3, max_iterations))
    operations = create_solver_operations(backend)
    update = operations.solve_subproblem(state, indices, backend.asarray(block), criteria)
    arrays = indices.array, state.coef, state.Kb, state.squared_update_sum, state.iteration_count
    return SubproblemResult(block, *map(backend.to_host, (*arrays, *update)))


@parametrize_dtypes
@pytest.mark.parametrize(
    ("size", "variables_per_sample", "group_count", "matrix_count"),
    [(2, 1, 1, 3), (31, 2, 1, 3), (33, 1, 2, 1), (127, 2, 2, 3), (129, 1, 1, 1), (300, 1, 1, 3)],
)
def test_pair_steps_match_the_reference(
    backend, dtype, size, variables_per_sample, group_count, matrix_count
):
    problems = break_ties(make_problems(320, variables_per_sample, group_count))
    block = make_block(size, dtype, matrix_count)
    actual = run_subproblem(backend, problems, block, 12)
    expected = run_subproblem(REFERENCE, problems, block, 12)
    for actual_field, expected_field in zip(actual, expected, strict=True):
        atol = 100 * np.finfo(dtype).eps
        np.testing.assert_allclose(actual_field, expected_field, rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(1100, np.float32), (1100, np.float64), (2100, np.float32), (2100, np.float64),
     pytest.param(4100, np.float32, marks=pytest.mark.slow)],
)  # fmt: skip
def test_pair_steps_on_large_working_sets(gpu, size, dtype):
    """Their threads have more items each."""
    assert size * np.dtype(dtype).itemsize <= H100.max_block_row_bytes
    problems = break_ties(make_problems(4200, 1, 2))
    block = make_block(size, dtype, 1)
    backend = select_backend("cuda", None, 0, 0, None)
    with backend.activate_device():
        actual = run_subproblem(backend, problems, block, 12).coef
    expected = run_subproblem(REFERENCE, problems, block, 12).coef
    np.testing.assert_allclose(actual, expected, rtol=0, atol=100 * np.finfo(dtype).eps)


def test_pair_steps_skip_a_solved_group(backend):
    """On a GPU, several warps must all agree that the group is solved before any continues."""
    problems = break_ties(make_problems(320, 1, 2))
    problems.upper[problems.group == 0] = problems.initial_coef[problems.group == 0]
    block = make_block(300, np.float64)
    actual = run_subproblem(backend, problems, block, 12).coef
    expected = run_subproblem(REFERENCE, problems, block, 12).coef
    assert (actual != problems.initial_coef).any()
    np.testing.assert_allclose(actual, expected, atol=1e-13)


@parametrize_dtypes
@pytest.mark.parametrize("group_count", [1, 2])
def test_pair_steps_reach_each_problems_tolerance(backend, dtype, group_count):
    problems = make_problems(60, 1, group_count)
    result = run_subproblem(backend, problems, make_block(40, dtype), 10_000)
    variables, priority = result.indices
    delta_coef = result.delta_coef

    def gather_slots(array):
        return np.take_along_axis(array, variables, axis=1)

    coef = gather_slots(result.coef)
    lower = gather_slots(problems.lower)
    upper = gather_slots(problems.upper)
    assert ((lower <= coef) & (coef <= upper)).all()
    assert (delta_coef == coef - gather_slots(problems.initial_coef)).all()
    squared_updates = (result.coef - problems.initial_coef) ** 2
    np.testing.assert_allclose(result.squared_update_sum, squared_updates)
    updated_samples = np.where(delta_coef != 0, gather_slots(problems.samples), -1)
    assert (result.updated_samples == updated_samples).all()
    assert (priority[delta_coef != 0] >= 0).all()
    assert ((lower < coef) & (coef < upper))[priority >= FREE_PRIORITY].all()
    step_counts = result.iteration_count - np.arange(3)
    assert step_counts[0] > step_counts[1] > step_counts[2] == 0

    gradient = gather_slots(problems.compute_gradient(result.Kb))
    gradient += np.einsum("bij,bj->bi", result.block[:, :40, :40], delta_coef)
    for group in range(group_count):
        in_group = gather_slots(problems.group) == group
        np.testing.assert_allclose(delta_coef.sum(axis=1, where=in_group), 0, atol=1e-12)
        highest = gradient.max(axis=1, where=in_group & (coef > lower), initial=-np.inf)
        lowest = gradient.min(axis=1, where=in_group & (coef < upper), initial=np.inf)
        assert (highest - lowest <= TOLERANCES + 1e-5).all()
