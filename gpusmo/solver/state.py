"""The state of the problems that are still running: on the device, and as copies on the host."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpusmo.backend import Array, Backend
from gpusmo.gram.matrix import KernelMatrix
from gpusmo.qp.problem import Problems


class HostState(NamedTuple):
    """A copy of some rows of the `SolverState`."""

    ids: np.ndarray
    coef: np.ndarray
    Kb: np.ndarray
    squared_update_sum: np.ndarray

    def select_rows(self, rows: np.ndarray | slice) -> "HostState":
        return HostState(*(array[rows] for array in self))


class SolverState:
    """Device arrays with one row for each running problem, named as in `Problems`.

    The gradient is held as `Kb`, the product K b by sample; adding `linear` gives it by variable.
    `ids` maps each row to its problem's index in the batch.
    """

    def __init__(self, backend: Backend, problems: Problems, iteration_count: np.ndarray) -> None:
        """`Kb` is 0 until `recompute_gradient` is called."""
        problems = problems.map_arrays(backend.asarray)
        self.backend = backend
        self.problems = problems
        self.group_count = problems.group_count
        self.ids = np.arange(len(problems))
        self.samples = problems.samples
        self.group = problems.group
        self.linear = problems.linear
        self.lower = problems.lower
        self.upper = problems.upper
        self.coef = backend.xp.asarray(problems.initial_coef, copy=True)
        self.iteration_count = backend.asarray(iteration_count.astype(np.int64))
        self.Kb = backend.zeros(problems.samples.shape, backend.xp.float64)
        # By variable. The rounding error in `Kb` grows with it.
        self.squared_update_sum = backend.zeros(problems.linear.shape, backend.xp.float64)

    @cached_property
    def host_problems(self) -> Problems:
        """A copy of all problems on the host. An ordinary fit on a GPU never needs it."""
        return self.problems.map_arrays(self.backend.to_host)

    def read_problems(self, ids: np.ndarray) -> tuple[Problems, np.ndarray]:
        """Return problems on the host that include `ids`, and the row of each of `ids` in them."""
        backend = self.backend
        if backend.is_host or "host_problems" in vars(self) or 2 * len(ids) > len(self.problems):
            return self.host_problems, ids
        indices = backend.asarray(ids)
        subset = self.problems.map_arrays(
            lambda array: backend.to_host(backend.take(array, indices))
        )
        return replace(subset, tol=subset.tol[ids]), np.arange(len(ids))

    def select_rows(self, array: Array, rows: np.ndarray) -> Array:
        """Return the ascending `rows` of a state `array`, without a copy if they are all rows."""
        if len(rows) == len(self.ids):
            return array
        return self.backend.take(array, self.backend.asarray(rows))

    def retain_rows(self, rows: np.ndarray) -> None:
        """Keep only the problems in `rows`, in that order."""
        take = self.backend.take
        indices = self.backend.asarray(rows)
        self.ids = self.ids[rows]
        self.samples = take(self.samples, indices)
        self.group = take(self.group, indices)
        self.lower = take(self.lower, indices)
        self.upper = take(self.upper, indices)
        self.linear = take(self.linear, indices)
        self.coef = take(self.coef, indices)
        self.Kb = take(self.Kb, indices)
        self.iteration_count = take(self.iteration_count, indices)
        self.squared_update_sum = take(self.squared_update_sum, indices)

    def read_rows(self, rows: np.ndarray | None = None) -> HostState:
        """Copy `rows`, by default all, to the host."""
        if rows is None:
            rows = np.arange(len(self.ids))
        arrays = self.backend.read_rows([self.coef, self.Kb, self.squared_update_sum], rows)
        return HostState(self.ids[rows], *arrays)

    def count_max_free(self) -> int:
        """Return the largest number of free variables in any problem."""
        is_free = (self.coef > self.lower) & (self.coef < self.upper)
        return int(self.backend.to_host(self.backend.xp.count_nonzero(is_free, axis=1)).max())

    def overwrite_row(
        self, row: int, coef: np.ndarray, Kb: np.ndarray, iteration_count: int
    ) -> None:
        """Set the problem in `row` to an iterate whose `Kb` is known."""
        asarray = self.backend.asarray
        self.coef[row, :] = asarray(coef)
        self.Kb[row, :] = asarray(Kb)
        self.iteration_count[row : row + 1] = asarray(np.array([iteration_count], np.int64))

    def set_coefficients(self, matrix: KernelMatrix, previous: HostState, coef: np.ndarray) -> None:
        """Change all problems from the state `previous` to `coef`, and update `Kb`."""
        asarray = self.backend.asarray
        delta_coef = coef - previous.coef
        self.coef = asarray(coef)
        self.squared_update_sum = asarray(previous.squared_update_sum + delta_coef**2)
        delta_by_sample = self.problems.sum_by_sample(delta_coef)
        rows = np.where(delta_by_sample != 0, self.host_problems.samples[self.ids], -1)
        matrix.add_product(self.Kb, asarray(rows), asarray(delta_by_sample), self.samples)

    def recompute_gradient(self, matrix: KernelMatrix) -> None:
        """Recompute `Kb` from `matrix`, as one update from b = 0."""
        current = self.read_rows()
        zeros = np.zeros_like(current.coef)
        self.Kb = self.backend.zeros(self.Kb.shape, self.Kb.dtype)
        origin = current._replace(coef=zeros, squared_update_sum=zeros)
        self.set_coefficients(matrix, origin, current.coef)
