"""The executor that solves and scores in this process. `executor.Executor` is its interface."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, wraps
from types import TracebackType
from typing import Any, Concatenate, Self

import numpy as np
from scipy import sparse

from gpusmo.backend import Backend, memory_model
from gpusmo.gram.evaluator import KernelEvaluator
from gpusmo.gram.local_evaluator import LocalKernelEvaluator
from gpusmo.gram.sharded.evaluator import ShardedKernelEvaluator
from gpusmo.gram.sharded.rows import ShardedRows
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.operand import select_host_rows, select_rows
from gpusmo.kernels.product_strategy import ProductStrategy
from gpusmo.kernels.statistics import compute_variance, require_finite
from gpusmo.model.mixed_precision import create_prediction_strategy
from gpusmo.model.model import Model
from gpusmo.model.predictor import Predictor
from gpusmo.training.batches import BatchSolver
from gpusmo.training.distributed.streaming import shard_if_too_large
from gpusmo.training.problem_set import ProblemSet
from gpusmo.training.progress import ProgressReporter
from gpusmo.training.resources import (
    ResourceEstimate,
    Resources,
    ShrinkingBudget,
    release_interrupted_job,
    set_chunk_size,
)
from gpusmo.training.results import SolveResult


def read_support_vectors(backend: Backend, data: Any, model: Model) -> Any:
    """Return the rows of `data` that are the support vectors of `model`, in host memory."""
    if model.kernel.is_precomputed:
        return model.vectors
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data[model.support])
    return select_host_rows(backend, data, model.support.astype(np.int64))


def _retry_on_cpu[**Parameters, Result](
    method: Callable[Concatenate["LocalExecutor", Parameters], Result],
) -> Callable[Concatenate["LocalExecutor", Parameters], Result]:
    """Decorate a `method` that uses the data: if a GPU runs out of memory, repeat it on the CPU."""

    @wraps(method)
    def call_with_cpu_fallback(
        self: "LocalExecutor", /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        while True:
            try:
                if self.data is None:
                    self._load_data()
                return method(self, *args, **kwargs)
            except (MemoryError, RuntimeError) as error:
                if self.backend.is_host or not self._deactivate_failed_gpu(error):
                    raise
            # Outside the handler, since the traceback holds the arrays of the failed attempt.
            self._resources = self._resources.fall_back_to_cpu(self.backend, self._min_estimate)
            self._activate_backend()

    return call_with_cpu_fallback


class LocalExecutor:
    """A context that holds the training data on an active back end.

    Dense data is uploaded once, in its own type. Sparse data and shards are not moved.
    """

    def __init__(
        self,
        data: Any,
        resources: Resources,
        kernel_count: int = 1,
        streamable_problem_count: int = 0,
        *,
        shards: ShardedRows | None = None,
        is_finite: bool = False,
    ) -> None:
        """Store the arguments; see `open_executor`.

        `shards` hold `data` on a cluster, and are released on exit. With `is_finite`, `data` has
        already been checked for NaN and infinity.
        """
        self.feature_count: int = data.shape[1]
        self.data: Any = None  # in the form that the back end reads, once it is loaded
        self._input_data = data
        self._resources = resources
        self._streamable_problem_count = streamable_problem_count
        self._shards = shards
        self._is_finite = is_finite
        self._estimate = self._min_estimate = ResourceEstimate.for_fit(data, kernel_count)
        if streamable_problem_count:  # a GPU then has to hold only the solver's vectors
            solver_bytes = memory_model.estimate_solver_bytes(data.shape[0])
            self._min_estimate = self._estimate._replace(min_device_bytes=solver_bytes)
        self._activation: AbstractContextManager[None] | None = None
        # The latest models of `compute_decision_values`, and the strategy that they share.
        self._cached_strategy: tuple[list[Model], ProductStrategy] | None = None

    def __enter__(self) -> Self:
        self._activate_backend()
        try:
            self._check_data()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._deactivate_backend(error)
        if isinstance(error, KeyboardInterrupt):
            release_interrupted_job(error, self.backend)

    @property
    def device(self) -> str:
        return self._device

    @_retry_on_cpu
    def compute_variance(self, row_indices: np.ndarray | None = None) -> float:
        if row_indices is None:
            return compute_variance(self.backend, self.data)
        return compute_variance(self.backend, select_rows(self.backend, self.data, row_indices))

    def solve(
        self, jobs: list[tuple[Kernel, ProblemSet]], reporter: ProgressReporter
    ) -> Iterator[SolveResult]:
        concurrent_job_count = self._count_concurrent_jobs(len(jobs))
        if concurrent_job_count == 1:
            for job in jobs:
                yield self.solve_job(job, reporter)
        else:
            solve_job = partial(
                self.solve_job, reporter=reporter, concurrent_job_count=concurrent_job_count
            )
            # A larger gamma gives a kernel matrix of higher rank, and so more iterations. Starting
            # with those jobs balances the threads, but could use up a time limit for the others.
            order = list(range(len(jobs)))
            if self._resources.max_time is None:
                order.sort(key=lambda index: -jobs[index][0].gamma)
            results = self.backend.map(solve_job, [jobs[index] for index in order])
            yield from (results[position] for position in np.argsort(order))

    @_retry_on_cpu
    def solve_job(
        self,
        job: tuple[Kernel, ProblemSet],
        reporter: ProgressReporter,
        problem_indices: np.ndarray | None = None,
        concurrent_job_count: int = 1,
    ) -> SolveResult:
        """Solve the problems `problem_indices` of `job`, by default all of them."""
        kernel, problem_set = job
        if problem_indices is None:
            problem_indices = np.arange(len(problem_set))
        row_indices = problem_set.row_indices
        evaluator: KernelEvaluator
        if self._shards is None:
            evaluator = LocalKernelEvaluator(self.backend, kernel, self.data, row_indices)
            thread_count = self.backend.thread_count
        else:
            evaluator = ShardedKernelEvaluator(self.backend, kernel, self._shards, row_indices)
            thread_count = 1  # a shard has a row cache for one batch only
        solver = BatchSolver(evaluator, problem_set, self._limits, reporter, thread_count)

        # The budget is taken from the memory that is free once the evaluator has prepared the data.
        task_count = concurrent_job_count * self._resources.concurrent_task_count
        resources = replace(self._resources, concurrent_task_count=task_count)
        value_count = len(row_indices) ** 2 * len(problem_set) // problem_set.function_count
        budget_bytes = resources.get_scratch_budget(self.backend, value_count)
        budget = ShrinkingBudget(self.backend, budget_bytes)
        while True:
            with budget as memory_bytes:
                solver.solve_remaining(problem_indices, memory_bytes)
                break
        return solver.results.merge_results()

    def compute_decision_values(
        self, requests: list[tuple[Model, np.ndarray]]
    ) -> Iterator[np.ndarray]:
        models = [model for model, _ in requests]
        concurrent_count = self._count_concurrent_requests(requests)
        if concurrent_count > 1:
            self._get_shared_strategy(models)
            try:
                values = self.backend.map(
                    lambda request: self._evaluate_model(*request, models, concurrent_count),
                    requests,
                )
            except MemoryError:  # one request at a time can shrink its budget
                self.backend.reclaim_memory()
            else:
                yield from values
                return
        for model, row_indices in requests:
            yield self._evaluate_model(model, row_indices, models)

    @_retry_on_cpu
    def read_vectors(self, model: Model) -> Any:
        return self.create_vector_reader(model)()

    def create_vector_reader(self, model: Model) -> Callable[[], Any]:
        # A model may keep the reader, so it must not hold a device's copy of data on the host.
        source = self._input_data if isinstance(self._input_data, np.ndarray) else self.data
        return partial(read_support_vectors, self.backend, source, model)

    def _count_concurrent_jobs(self, job_count: int) -> int:
        """Return how many of `job_count` jobs run at once: one per thread, if memory allows."""
        count = min(self.backend.thread_count, job_count)
        if count <= 1:
            return 1
        required_bytes = memory_model.estimate_concurrent_kernels_bytes(self.data.shape[0], count)
        return count if required_bytes <= self._resources.get_cache_budget(self.backend) else 1

    def _count_concurrent_requests(self, requests: list[tuple[Model, np.ndarray]]) -> int:
        """Return how many `requests` run at once, since preparing each is mostly sequential."""
        count = min(self.backend.thread_count, len(requests))
        if count <= 1 or self._shards is not None:
            return 1
        model, row_indices = requests[0]
        if model.kernel.is_linear or model.kernel.is_precomputed:
            return 1
        value_count = len(row_indices) * len(model.support)
        if self.backend.tuning.is_trivial(value_count, self.data.size // self.data.shape[0]):
            return 1  # its time goes to Python, which holds the GIL
        # Each holds its support vectors twice: as in the data, and prepared.
        copy_bytes = memory_model.estimate_dense_data_bytes(
            self.data.size, self.data.dtype.itemsize
        )
        return count if count * copy_bytes <= self._resources.get_cache_budget(self.backend) else 1

    @_retry_on_cpu
    def _evaluate_model(
        self,
        model: Model,
        row_indices: np.ndarray,
        all_models: list[Model],
        concurrent_count: int = 1,
    ) -> np.ndarray:
        """Return the decision values of `model`, one of `all_models`, on the rows `row_indices`."""
        backend = self.backend
        # A linear model's vectors are summed on the host, and a precomputed kernel has none.
        if model.kernel.is_linear or model.kernel.is_precomputed:
            strategy = None
            vectors = self.create_vector_reader(model)()
        else:
            strategy = self._get_shared_strategy(all_models)
            vectors = select_rows(backend, self.data, model.support.astype(np.int64))
        predictor = Predictor(backend, replace(model, vectors=vectors), strategy)
        rows = select_rows(backend, self.data, row_indices)
        budget_bytes = self._resources.get_cache_budget(backend) // concurrent_count
        budget = ShrinkingBudget(backend, budget_bytes)
        while True:
            with budget as memory_bytes:
                return np.concatenate(
                    predictor.evaluate_chunks(
                        backend, rows, memory_bytes, backend.to_host, is_finite=True
                    )
                )

    def _get_shared_strategy(self, models: list[Model]) -> ProductStrategy:
        if self._cached_strategy is None or self._cached_strategy[0] is not models:
            self._cached_strategy = (
                models,
                create_prediction_strategy(self.backend, models, self.data),
            )
        return self._cached_strategy[1]

    @_retry_on_cpu
    def _check_data(self) -> None:
        if not self._is_finite:
            require_finite(self.backend, self.data)

    def _load_data(self) -> None:
        """Make the data available to the active back end, and start the clock of `max_time`."""
        backend = self.backend
        data = self._input_data
        if self._streamable_problem_count and not backend.is_host:
            requires_gpu = self._resources.device != "auto"
            self._shards = shard_if_too_large(
                backend, data, self._estimate, self._streamable_problem_count, requires_gpu
            )
        self._device = backend.name if self._shards is None else self._shards.device
        self._limits = self._resources.start_limits()
        backend.load_loops()
        is_copied = not backend.is_host and self._shards is None
        reserved_bytes = self._estimate.min_device_bytes if is_copied else 0
        scratch_bytes = self._resources.get_scratch_budget(backend, data.size, reserved_bytes)
        set_chunk_size(backend, scratch_bytes)
        if self._shards is not None:
            self.data = self._shards
        elif sparse.issparse(data):
            self.data = data
        else:
            with backend.bypass_memory_pool():
                self.data = backend.upload_data(data)

    def _activate_backend(self) -> None:
        self.backend = self._resources.select_backend(self._min_estimate)
        activation = self.backend.activate_device()
        activation.__enter__()
        self._activation = activation

    def _deactivate_backend(self, error: BaseException | None) -> None:
        """Release the data, and leave the back end's context as `error` would, if it is active."""
        if self._shards is not None:
            self._shards.release_shards()
        self.data = self._shards = self._cached_strategy = None
        activation = self._activation
        self._activation = None
        if activation is None:
            return
        if error is None:
            activation.__exit__(None, None, None)
        else:
            activation.__exit__(type(error), error, error.__traceback__)

    def _deactivate_failed_gpu(self, error: Exception) -> bool:
        """Deactivate the back end, and return whether `error` means that it ran out of memory."""
        try:
            self._deactivate_backend(error)
        except MemoryError:  # the back end translates the RuntimeErrors of CUDA libraries
            return True
        return isinstance(error, MemoryError)
