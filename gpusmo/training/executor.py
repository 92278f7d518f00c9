"""The choice of where a job runs: on the active Dask cluster, or else in this process.

    with open_executor(data, resources) as executor:
        (result,) = executor.solve([(kernel, problem_set)], reporter)

An executor's methods recover by themselves from `MemoryError` and from the loss of Dask workers.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from gpusmo.devices import is_on_gpu
from gpusmo.kernels.formula import Kernel
from gpusmo.model.model import Model
from gpusmo.training.distributed.cluster_executor import ClusterExecutor
from gpusmo.training.distributed.cluster_shards import ClusterRows, select_shard_workers
from gpusmo.training.distributed.dask_arrays import is_dask_matrix
from gpusmo.training.distributed.workers import get_active_client
from gpusmo.training.local_executor import LocalExecutor
from gpusmo.training.problem_set import ProblemSet
from gpusmo.training.progress import ProgressReporter
from gpusmo.training.resources import Resources
from gpusmo.training.results import SolveResult


class Executor(Protocol):
    """Holds the training data, and solves and scores problems on it."""

    feature_count: int

    @property
    def device(self) -> str:
        """The names of the devices that solved the problems."""

    def compute_variance(self, row_indices: np.ndarray | None = None) -> float:
        """Return the variance of all entries of the rows `row_indices`, by default of all rows."""

    def solve(
        self, jobs: list[tuple[Kernel, ProblemSet]], reporter: ProgressReporter
    ) -> Iterator[SolveResult]:
        """Yield the result of each of `jobs`, in order."""

    def compute_decision_values(
        self, requests: list[tuple[Model, np.ndarray]]
    ) -> Iterator[np.ndarray]:
        """Yield the decision values for each model and its row indices in `requests`.

        The models must have the same kernel. Their support vectors are read from the data.
        """

    def read_vectors(self, model: Model) -> Any:
        """Return the support vectors of `model`, from the data, in host memory."""

    def create_vector_reader(self, model: Model) -> Callable[[], Any]:
        """Return a deferred `read_vectors(model)` that stays valid after the executor closes."""


def open_executor(
    data: Any, resources: Resources, kernel_count: int = 1, shardable_problem_count: int = 0
) -> AbstractContextManager[Executor]:
    """Return the context of an executor for `data`. Entering it checks that `data` is finite.

    `kernel_count` is the number of kernels that the job solves for. A job that can use sharded
    data passes the number of its problems as `shardable_problem_count`.
    """
    client = None if is_on_gpu(data) else get_active_client()
    if is_on_gpu(data) or sparse.issparse(data):
        shardable_problem_count = 0
    if is_dask_matrix(data) and not (client and shardable_problem_count):
        data = np.asarray(data)
    if not client:
        return LocalExecutor(data, resources, kernel_count, shardable_problem_count)
    if shardable_problem_count and (
        workers := select_shard_workers(client, data, shardable_problem_count, resources)
    ):
        # The solver runs on this process's CPU, and the workers compute the kernel rows.
        shards = ClusterRows(client, data, resources, workers)
        return LocalExecutor(data, replace(resources, device="cpu"), shards=shards)
    return ClusterExecutor(client, data, resources)
