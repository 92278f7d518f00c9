"""When Newton phases start, and what phases in lock step share. Tests use counts, not times."""

import numpy as np
import pytest
from sklearn import datasets

import gpusmo
from gpusmo.backend.cost_model import PhaseCost
from gpusmo.solver.newton import NewtonSchedule
from gpusmo.solver.newton.float64_kernel import Float64Kernel
from gpusmo.solver.newton.lockstep import run_in_lockstep
from gpusmo.solver.newton.low_rank import compute_pivoted_cholesky
from gpusmo.solver.newton.requests import DeviceMatrix, FeatureSolve, KernelProduct, KernelSolve
from gpusmo.solver.newton.selection import select_problems
from gpusmo.solver.state import SolverState
from tests.support.ill_conditioned import assert_solved, make_salaries, make_unscaled


def record_calls(monkeypatch, owner, name):
    """Return a list that receives the arguments of each call of a method."""
    calls = []
    method = getattr(owner, name)

    def record_call(self, *arguments):
        calls.append(arguments)
        return method(self, *arguments)

    monkeypatch.setattr(owner, name, record_call)
    return calls


def compute_rbf(points, gamma):
    return np.exp(-gamma * ((points[:, None] - points) ** 2).sum(axis=2))


def create_membership(rng, row_count, used_group_count):
    return np.eye(2)[rng.permutation(row_count) % used_group_count]


def test_a_phase_starts_within_a_few_iterations_per_variable():
    X, y = make_salaries(5000)
    model = gpusmo.SVC(kernel="linear", device="cpu").fit(X, y)
    assert_solved(model, X, y)
    assert model.n_iter_[0] < 4 * len(y)


def test_a_well_conditioned_fit_is_checked_without_a_copy_of_the_state(monkeypatch, force_strategy):
    X, y = datasets.make_friedman1(4000, noise=1, random_state=0)
    reads = record_calls(monkeypatch, SolverState, "read_rows")
    checks = record_calls(monkeypatch, NewtonSchedule, "_postpone_checks")
    phases = record_calls(monkeypatch, NewtonSchedule, "run_phases")
    force_strategy(working_set="selected")  # leaving the full block would read the state too
    gpusmo.SVR(C=30, device="cpu").fit(X, y)
    assert checks
    assert not phases
    checked_read_count = len(reads)

    reads.clear()
    force_strategy(newton="never")
    gpusmo.SVR(C=30, device="cpu").fit(X, y)
    assert checked_read_count == len(reads)


@pytest.mark.parametrize(
    ("smo_seconds", "concurrency", "expected"),
    [
        ([10, 10, 10, 10, 0.1], 1, [0, 1, 2, 3]),  # each phase saves its own problem's time
        ([10, 10, 10, 10, 0.1], 5, []),  # four phases cost more than the slowest problem
        ([1, 30, 29, 1, 0.1], 5, [1, 2]),
    ],
)
def test_problems_are_selected_by_the_time_of_the_batch(smo_seconds, concurrency, expected):
    cost = PhaseCost(np.full(5, 3.0), np.full(5, 1.0))
    is_allowed = np.ones(5, bool)
    actual = select_problems(np.array(smo_seconds), concurrency, cost, is_allowed, 5)
    assert sorted(actual) == expected


def test_no_phase_starts_beside_a_slower_problem_that_must_stay_with_smo():
    cost = PhaseCost(np.ones(2), np.ones(2))
    is_allowed = np.array([False, True])
    assert not len(select_problems(np.array([50.0, 40.0]), 2, cost, is_allowed, 2))


@pytest.mark.parametrize("max_scratch_values", [1, 10**6])
def test_kernel_systems_of_unequal_size_are_solved_together(backend, max_scratch_values):
    rng = np.random.default_rng(0)
    K = compute_rbf(rng.normal(size=(30, 3)), 0.5)
    matrix = DeviceMatrix(backend, backend.asarray(K), max_scratch_values)
    requests = [
        KernelSolve(
            matrix,
            rng.integers(30, size=free_count),
            create_membership(rng, free_count, used_group_count),
            rng.uniform(0.1, 1, free_count),
            rng.normal(size=free_count),
        )
        for free_count, used_group_count in [(5, 2), (17, 1), (1, 1), (9, 2)]
    ]
    responses = KernelSolve.execute_batch(requests)
    for request, (correction, thresholds, image) in zip(requests, responses, strict=True):
        np.testing.assert_allclose(image, correction @ K[request.row_indices], atol=1e-12)
        left_side = image[request.row_indices] + request.ridge * correction
        np.testing.assert_allclose(left_side + request.membership @ thresholds, request.right_side)
        np.testing.assert_allclose(correction @ request.membership, 0, atol=1e-12)


@pytest.mark.parametrize("max_scratch_values", [1, 10**6])
def test_feature_systems_of_unequal_size_are_solved_together(backend, max_scratch_values):
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(30, 4))
    matrix = DeviceMatrix(backend, backend.asarray(Z), max_scratch_values)
    requests = [
        FeatureSolve(
            matrix,
            rng.integers(30, size=free_count),
            create_membership(rng, free_count, used_group_count),
            rng.uniform(0.1, 1),
            rng.normal(size=4),
            rng.normal(size=free_count),
        )
        for free_count, used_group_count in [(5, 2), (17, 1), (1, 1), (9, 2)]
    ]
    for request, (step, image) in zip(requests, FeatureSolve.execute_batch(requests), strict=True):
        rows = Z[request.row_indices]
        rows -= request.membership @ np.linalg.pinv(request.membership) @ rows
        left_side = rows.T @ rows @ step + request.ridge * step
        np.testing.assert_allclose(
            left_side, request.ridge * request.mismatch - request.gradient_offset @ rows
        )
        np.testing.assert_allclose(image, Z @ step)


def test_coroutines_of_unequal_length_get_their_own_responses(backend):
    matrix = DeviceMatrix(backend, backend.asarray(np.diag([1.0, 2.0, 3.0])), 10**6)

    def multiply_repeatedly(index):
        value = 1.0
        for _ in range(3 - index):
            value = (yield KernelProduct(matrix, np.array([index]), np.array([value])))[index]
        return value

    assert run_in_lockstep([multiply_repeatedly(index) for index in range(3)]) == [1, 4, 3]


@pytest.mark.parametrize(
    "parameters",
    [
        {"kernel": "linear", "C": 100},
        pytest.param({"gamma": 1e-5, "C": 1e7}, marks=pytest.mark.slow),
    ],
)
def test_phases_in_lock_step_synchronise_together(
    rig, force_strategy, override_tuning, monkeypatch, parameters
):
    force_strategy(newton="always")
    X, y = make_unscaled(100, class_count=5)
    run_phases = NewtonSchedule.run_phases
    wait_counts = {}

    def count_waits(*arguments):
        with rig.trace() as counts:
            results = run_phases(*arguments)
        wait_counts[batch_size] += counts.sum_events("wait").calls
        return results

    monkeypatch.setattr(NewtonSchedule, "run_phases", count_waits)
    for batch_size in 1, 64:
        override_tuning(newton_batch_size=batch_size)
        wait_counts[batch_size] = 0
        assert_solved(gpusmo.SVC(device="cuda", **parameters).fit(X, y), X, y)
    assert 0 < wait_counts[64] < wait_counts[1] / 3


def test_the_problems_of_a_search_share_one_float64_matrix(monkeypatch):
    X, y = datasets.make_classification(
        600, 4, n_informative=4, n_redundant=0, flip_y=0.1, random_state=0
    )
    phases = record_calls(monkeypatch, NewtonSchedule, "run_phases")
    matrices = record_calls(monkeypatch, Float64Kernel, "_compute_matrix")
    gpusmo.SVCSearch(Cs=[1e5], gammas=[0.1], cv=4, refit=False, device="cpu").fit(X, y)
    assert sum(len(starts) for _, starts in phases) >= 4
    assert len(matrices) == 1


def test_a_factor_is_computed_in_few_blocks(backend):
    K = compute_rbf(np.random.default_rng(0).normal(size=(400, 2)), 0.2)
    block_count = 0

    def compute_block(rows, columns):
        nonlocal block_count
        if len(columns) == len(K):
            block_count += 1
        return backend.asarray(K[np.ix_(rows, columns)])

    arguments = backend, compute_block, K.diagonal(), np.full(len(K), 1e-11)
    factor, is_truncated = compute_pivoted_cholesky(*arguments, 200, 0.0)
    Z = backend.to_host(factor)
    assert not is_truncated
    assert np.abs(Z @ Z.T - K).max() < 2e-11
    assert block_count < Z.shape[1] / 5

    assert compute_pivoted_cholesky(*arguments, 30, 1e-9) == (None, True)
    factor, is_truncated = compute_pivoted_cholesky(*arguments, 30, 1e-2)
    assert is_truncated
    assert factor.shape == (len(K), 30)
