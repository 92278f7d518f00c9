"""The solver on its own, on problems that no estimator makes, checked against the definition."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from gpusmo.gram.arena import Arena
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.full import FullKernelMatrix
from gpusmo.gram.fused import FusedMatrix
from gpusmo.gram.local_evaluator import LocalKernelEvaluator
from gpusmo.gram.row_cache import RowCache
from gpusmo.kernels.formula import RBF
from gpusmo.qp.problem import Problems, Status
from gpusmo.solver import Limits, Workspace, solve

ROW_COUNT = 90
GAMMA = 0.3
X = np.random.default_rng(0).normal(size=(ROW_COUNT, 4))
K = np.pad(rbf_kernel(X, gamma=GAMMA), (0, 1))


def make_problems(variables_per_sample, group_count):
    """Return three problems, each with its own samples in any order, bounds, sums and tol."""
    rng = np.random.default_rng(group_count)
    samples = np.full((3, ROW_COUNT + 1), -1)
    for row, sample_count in zip(samples, [ROW_COUNT, 50, 2], strict=True):
        row[:sample_count] = rng.permutation(ROW_COUNT)[:sample_count]
    is_used = np.tile(samples >= 0, variables_per_sample)
    lower = np.where(is_used, -rng.random(is_used.shape), 0.0)
    upper = np.where(is_used, rng.random(is_used.shape), 0.0)
    initial_coef = rng.uniform(lower, upper) / 4
    group = rng.integers(group_count, size=is_used.shape, dtype="i1")
    linear = rng.normal(size=is_used.shape)
    tol = np.array([1e-2, 1e-3, 1e-4])
    return Problems(samples, linear, lower, upper, initial_coef, group, group_count, tol)


def solve_problems(backend, problems, memory_bytes=1 << 26, max_iter=-1):
    data = backend.upload_data(X)
    evaluator = LocalKernelEvaluator(backend, RBF(GAMMA), data, np.arange(ROW_COUNT))
    workspace = Workspace(memory_bytes, Limits(max_iter), Arena())
    solution = solve(problems, BatchSamples(evaluator, [(0, ROW_COUNT)]), workspace)
    return solution.map_arrays(backend.to_host)


def compute_exact_gaps(problems, coef):
    pairs = zip(problems.samples, problems.sum_by_sample(coef), strict=True)
    Kb = np.array([K[np.ix_(samples, samples)] @ b for samples, b in pairs])
    return problems.compute_kkt_gap(np.arange(len(problems)), coef, Kb, 0)


def assert_solved(problems, solution):
    assert (solution.status == Status.SOLVED).all()
    assert (compute_exact_gaps(problems, solution.coef) <= solution.kkt_gap + 1e-12).all()
    assert (solution.kkt_gap <= problems.tol).all()
    assert ((problems.lower <= solution.coef) & (solution.coef <= problems.upper)).all()
    delta_coef = solution.coef - problems.initial_coef
    for group in range(problems.group_count):
        actual = delta_coef.sum(axis=1, where=problems.group == group)
        np.testing.assert_allclose(actual, 0, atol=1e-12)


@pytest.mark.parametrize(("variables_per_sample", "group_count"), [(1, 1), (1, 2), (2, 1)])
def test_small_problems_reach_their_own_tol(backend, variables_per_sample, group_count):
    problems = make_problems(variables_per_sample, group_count)
    assert_solved(problems, solve_problems(backend, problems))


@pytest.mark.parametrize(
    ("variables_per_sample", "group_count"),
    [(1, 2), *(pytest.param(*shape, marks=pytest.mark.slow) for shape in [(1, 1), (2, 1)])],
)
@pytest.mark.parametrize(
    ("matrix", "memory_bytes", "expected"),
    [
        ("full", 1 << 26, FullKernelMatrix),
        ("row_cache", 50_000, RowCache),  # too small for all rows
        ("fused", 1 << 26, FusedMatrix),
    ],
)
def test_each_matrix_reaches_each_problems_tol(
    request, device, force_strategy, override_tuning, solver_record, variables_per_sample,
    group_count, matrix, memory_bytes, expected,
):  # fmt: skip
    force_strategy(matrix=matrix, working_set="selected", precision="float32", newton="never")
    override_tuning(entering_count=16, batch_entering_count=0, fused_entering_range=(16, 16))
    backend = request.getfixturevalue("backend")  # which reads the tuning
    problems = make_problems(variables_per_sample, group_count)
    assert_solved(problems, solve_problems(backend, problems, memory_bytes))
    assert solver_record.matrices[0] is expected


def test_the_problems_are_not_modified(backend):
    problems = make_problems(1, 1)
    solve_problems(backend, problems)
    np.testing.assert_equal(vars(problems), vars(make_problems(1, 1)))


def test_a_start_at_the_solution_takes_no_iteration(backend):
    problems = make_problems(1, 2)
    optimum = solve_problems(backend, problems).coef
    solution = solve_problems(backend, replace(problems, initial_coef=optimum))
    assert solution.iteration_count.tolist() == [0, 0, 0]
    assert (solution.status == Status.SOLVED).all()


def test_max_iter_stops_only_the_problems_that_need_more(backend):
    solution = solve_problems(backend, make_problems(1, 1), max_iter=7)
    assert solution.status.tolist() == [Status.MAX_ITER, Status.MAX_ITER, Status.SOLVED]
    assert solution.iteration_count[:2].tolist() == [7, 7]
