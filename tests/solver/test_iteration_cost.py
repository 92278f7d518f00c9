"""The launches and synchronisations of an outer iteration, counted on the CUDA emulator."""

from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

from gpusmo.devices import select_backend
from gpusmo.gram import matrix_factory
from gpusmo.gram.arena import Arena
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.full import FullKernelMatrix
from gpusmo.gram.fused import FusedMatrix
from gpusmo.gram.local_evaluator import LocalKernelEvaluator
from gpusmo.gram.row_cache import RowCache
from gpusmo.kernels.formula import KERNELS
from gpusmo.qp.formulations import Formulation
from gpusmo.solver import Limits, Workspace, solve
from gpusmo.training.problem_set import ProblemSet, Variants
from tests.support.samples import make_blobs

ROW_COUNT = 300
MEMORY_BYTES = 1 << 26
# The `SolverStrategy.matrix` of each case, and the class that it must lead to.
MATRICES = {
    "full": ("full", FullKernelMatrix),
    "row_cache": ("row_cache", RowCache),
    "tiny_row_cache": ("row_cache", RowCache),
    "fused": ("fused", FusedMatrix),
}


class IterationCost(NamedTuple):
    """The work from one convergence check to the next."""

    launch_count: int
    wait_count: int
    finished_before: int  # problems that the first check finished
    finished_after: int  # problems that the second check finished


def measure_outer_iterations(rig, svm_type, class_count, kernel):
    X, y = make_blobs(ROW_COUNT, max(2, class_count), 30, spread=4)
    variants = Variants.from_grid(1, [1.0, 3.0], [0.1], [0.8])
    formulation = Formulation(svm_type, 0.01)
    weights = np.ones((1, ROW_COUNT))
    problem_set = ProblemSet.from_single_target(formulation, y, class_count, weights, variants)
    backend = select_backend("cuda", None, 0, 0, None)
    traces = []
    finished_counts = []

    def start_next_trace(finished_count, kkt_gap):
        stack.close()
        finished_counts.append(finished_count)
        traces.append(stack.enter_context(rig.trace()))

    with backend.activate_device(), ExitStack() as stack:
        evaluator = LocalKernelEvaluator(
            backend, KERNELS[kernel](0.01), backend.upload_data(X / 3), problem_set.row_indices
        )
        inputs, spans = problem_set.build_inputs(backend, np.arange(len(problem_set)))
        problems = formulation.build_problems(backend, inputs)
        workspace = Workspace(MEMORY_BYTES, Limits(), Arena(), start_next_trace)
        solve(problems, BatchSamples(evaluator, spans), workspace)
    return [
        IterationCost(trace.sum_events("launch").calls, trace.sum_events("wait").calls, *finished)
        for trace, finished in zip(traces[:-1], pairwise(finished_counts), strict=True)
    ]


def generate_cases():
    yield "c-svc", 2, "linear", "row_cache"
    for matrix in MATRICES:
        yield "c-svc", 6, "rbf", matrix
        yield pytest.param("c-svc", 2, "rbf", matrix, marks=pytest.mark.slow)
        yield pytest.param("nu-svc", 3, "rbf", matrix, marks=pytest.mark.slow)
        yield pytest.param("svr", 1, "linear", matrix, marks=pytest.mark.slow)
        if matrix != "fused":  # which the polynomial kernel does not support
            yield pytest.param("c-svc", 3, "poly", matrix, marks=pytest.mark.slow)


@pytest.mark.parametrize(("svm_type", "class_count", "kernel", "matrix"), list(generate_cases()))
def test_an_outer_iteration_takes_few_launches_and_waits(
    rig, force_strategy, override_tuning, solver_record, monkeypatch, svm_type, class_count,
    kernel, matrix,
):  # fmt: skip
    strategy, expected_class = MATRICES[matrix]
    force_strategy(matrix=strategy, cache_rows="always", working_set="selected")
    force_strategy(precision="float32")
    override_tuning(entering_count=16, batch_entering_count=0, fused_entering_range=(16, 16))
    if matrix == "tiny_row_cache":  # a memory budget this small would also shrink the tiles
        monkeypatch.setattr(
            matrix_factory,
            "RowCache",
            lambda batch, source, arena, _: RowCache(batch, source, arena, ROW_COUNT // 20),
        )
    costs = measure_outer_iterations(rig, svm_type, class_count, kernel)
    assert solver_record.matrices == [expected_class]

    costs = [cost for cost in costs if not cost.finished_after]
    assert len(costs) > 1
    # Where problems have just left the batch, the arrays of the others are copied first.
    max_launches = max(cost.launch_count for cost in costs if not cost.finished_before)
    assert max_launches <= (12 if matrix == "full" else 28)
    assert max(cost.wait_count for cost in costs) <= (2 if expected_class is RowCache else 1)
