"""Solving a `ProblemSet` on one device, batch by batch."""

import threading

import numpy as np

from gpusmo import textbook
from gpusmo.backend import memory_model
from gpusmo.gram.arena import Arena
from gpusmo.gram.evaluator import BatchSamples, KernelEvaluator
from gpusmo.qp.formulations import ProblemInputs
from gpusmo.qp.problem import Problems, Solution, Status
from gpusmo.solver import Limits, Workspace, solve
from gpusmo.training.margin import refine_margins
from gpusmo.training.one_class import refine_boundary
from gpusmo.training.planner import count_variables, plan_batches
from gpusmo.training.problem_set import ProblemSet
from gpusmo.training.progress import ProgressReporter
from gpusmo.training.results import ResultCollector, SampleValues, SolutionInfo, SolveResult
from gpusmo.training.subsample import extend_deadline, subsample_for_deadline

_REFINEMENTS = {"nu-svc": refine_margins, "one-class": refine_boundary}  # these use host arrays
# A sample is isolated if all others change its entry of K b by less than this fraction.
_ISOLATION_TOLERANCE = 1e-4


class BatchSolver:
    """Solves the problems of one kernel, with up to `thread_count` batches at once.

    `results` keeps each finished batch, so a retry after a `MemoryError` does not repeat it.
    """

    def __init__(
        self,
        evaluator: KernelEvaluator,
        problem_set: ProblemSet,
        limits: Limits,
        reporter: ProgressReporter,
        thread_count: int,
    ) -> None:
        self.results = ResultCollector()
        self._evaluator = evaluator
        self._backend = evaluator.backend
        self._problem_set = problem_set
        self._limits = limits
        self._reporter = reporter
        self._thread_count = thread_count
        self._thread_bytes = 0  # the budget of each running batch
        self._arenas: dict[int, Arena] = {}  # by thread ID

    def solve_remaining(self, problem_indices: np.ndarray, memory_bytes: int) -> None:
        """Solve those of `problem_indices` that have no result yet, within `memory_bytes`."""
        evaluator = self._evaluator
        batches = plan_batches(
            self._problem_set,
            self.results.find_unsolved(problem_indices),
            self._backend.tuning,
            None if evaluator.can_fuse(evaluator.dtype) else evaluator.value_seconds,
            memory_bytes // min(self._thread_count, self._problem_set.function_count),
        )
        self._thread_bytes = memory_bytes // min(self._thread_count, len(batches))
        try:
            if self._thread_count > 1:
                self._backend.map(self.solve_batch, batches)
            else:
                for batch in batches:
                    self.solve_batch(batch)
        finally:
            self._arenas.clear()

    def solve_batch(self, problem_indices: np.ndarray) -> None:
        """Build, solve and refine the problems `problem_indices`, and add them to `results`."""
        backend = self._backend
        problem_set = self._problem_set
        workspace = self._create_workspace(problem_indices)
        inputs, spans = problem_set.build_inputs(backend, problem_indices)
        batch = BatchSamples(self._evaluator, spans or [(0, 1)])  # zero-weight classes have no span
        problems = problem_set.formulation.build_problems(backend, inputs)
        subsample = subsample_for_deadline(inputs, problems, batch, self._limits.deadline)
        if subsample is not None:
            problems = problem_set.formulation.build_problems(backend, subsample)
            workspace = extend_deadline(workspace)

        if problem_set.solver == "batched":
            solution = solve(problems, batch, workspace)
        else:
            solution = textbook.solve_problems(
                problem_set.solver, problems, batch, workspace, problem_set.seed
            )
        if refine := _REFINEMENTS.get(problem_set.formulation.svm_type):
            problems = problems.map_arrays(backend.to_host)
            solution = solution.map_arrays(backend.to_host)
            problems, solution = refine(problems, solution, batch, workspace)
            problems = problems.map_arrays(backend.asarray)
            solution = solution.map_arrays(backend.asarray)

        result = _read_result(problem_set, problem_indices, batch, inputs, problems, solution)
        if subsample is not None:  # its solution proves nothing about the full problem
            result.info.status[:] = Status.MAX_TIME
            result.info.kkt_gap[:] = np.inf
            result.info.objective[:] = np.inf
        self.results.add_result(result)

    def _create_workspace(self, problem_indices: np.ndarray) -> Workspace:
        memory_bytes = memory_model.compute_batch_budget(
            self._thread_bytes,
            len(problem_indices),
            count_variables(self._problem_set, problem_indices),
        )
        arena = self._arenas.setdefault(threading.get_ident(), Arena())
        trace = self._reporter.create_trace(self._problem_set, problem_indices)
        return Workspace(memory_bytes, self._limits, arena, self._reporter, trace)


def _read_result(
    problem_set: ProblemSet,
    problem_indices: np.ndarray,
    batch: BatchSamples,
    inputs: ProblemInputs,
    problems: Problems,
    solution: Solution,
) -> SolveResult:
    """Copy from the device only the support vectors' entries, and the held-out decision values."""
    backend = batch.evaluator.backend
    formulation = problem_set.formulation
    intercept, scale = formulation.compute_decision_functions(backend, problems, solution)
    index_dtype = np.promote_types(np.int32, np.min_scalar_type(-len(problem_set)))
    problem_indices = problem_indices.astype(index_dtype)
    problem_count = len(problem_indices)

    def make_entries(rows: np.ndarray, samples: np.ndarray, values: np.ndarray) -> SampleValues:
        return SampleValues(problem_indices[rows], batch.samples[samples].astype(np.int32), values)

    sample_coef = problems.sum_by_sample(solution.coef)
    rows, (samples, coef, Kb) = backend.read_entries(
        sample_coef != 0, [problems.samples, sample_coef, solution.Kb]
    )
    support = make_entries(rows, samples, coef * scale[rows])
    is_isolated = np.abs(Kb - coef) < _ISOLATION_TOLERANCE * np.abs(coef)
    isolated_counts = np.bincount(rows, is_isolated, problem_count)
    sample_counts = backend.to_host(backend.xp.count_nonzero(inputs.weight, axis=1))
    info = SolutionInfo(
        problem_index=problem_indices,
        intercept=intercept,
        accuracy=problems.tol * np.minimum(1, np.abs(scale)),
        kkt_gap=solution.kkt_gap,
        objective=solution.objective,
        iteration_count=solution.iteration_count,
        status=solution.status.astype(np.int8),
        weight_norm=np.sqrt(np.abs(np.bincount(rows, coef * Kb, problem_count))) * np.abs(scale),
        isolated_fraction=(isolated_counts / np.maximum(1, sample_counts)).astype(np.float32),
    )
    calibrates = problem_set.specs.calibrates[problem_indices]
    if not calibrates.any():
        return SolveResult(info, support, support.select_entries(slice(0)))

    support = support.select_entries(~calibrates[rows])
    is_held_out = (problems.samples >= 0) & (inputs.weight == 0)
    is_held_out &= backend.asarray(calibrates[:, None])
    rows, (samples, Kb) = backend.read_entries(is_held_out, [problems.samples, solution.Kb])
    held_out = make_entries(rows, samples, Kb * scale[rows] + intercept[rows])
    return SolveResult(info, support, held_out)
