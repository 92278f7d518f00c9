"""The results of solved problems, in host memory."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpusmo.model.model import Model


class SampleValues(NamedTuple):
    """A sparse matrix of problems by samples, in coordinate format."""

    problem_indices: np.ndarray
    sample_indices: np.ndarray
    values: np.ndarray

    def select_entries(self, selection: np.ndarray | slice) -> "SampleValues":
        """Return the entries in `selection`, which is a mask, an index array or a slice."""
        return SampleValues(*(column[selection] for column in self))


class SolutionInfo(NamedTuple):
    """Scalar results, as in LIBSVM's `SolutionInfo`. Each array has an entry for each problem."""

    problem_index: np.ndarray
    intercept: np.ndarray
    accuracy: np.ndarray  # the smaller of `tol` and its equivalent in decision values
    kkt_gap: np.ndarray
    objective: np.ndarray
    iteration_count: np.ndarray
    status: np.ndarray
    weight_norm: np.ndarray  # |w| of the decision function
    isolated_fraction: np.ndarray  # of its samples, on which no other sample has any effect

    def select_problems(self, selection: np.ndarray) -> "SolutionInfo":
        """Return the entries in `selection`, which is a mask or an index array."""
        return SolutionInfo(*(column[selection] for column in self))


class SolveResult(NamedTuple):
    """The result of one batch, or of a whole `ProblemSet`."""

    info: SolutionInfo
    coef: SampleValues  # the nonzero dual coefficients
    held_out: SampleValues  # the decision values of the calibration folds' held-out samples


@dataclass(frozen=True)
class FitResult:
    """An assembled model, with how and where its problems were solved."""

    model: Model
    info: SolutionInfo  # of the model's decision functions, without the calibration folds
    device: str


class ResultCollector:
    """Collects the results of batches, from any thread and in any order."""

    def __init__(self) -> None:
        self._results: list[SolveResult] = []

    def add_result(self, result: SolveResult) -> None:
        self._results.append(result)

    def find_unsolved(self, problem_indices: np.ndarray) -> np.ndarray:
        """Return those of `problem_indices` that have no result yet."""
        if not self._results:
            return problem_indices
        solved_indices = np.concatenate([result.info.problem_index for result in self._results])
        return np.setdiff1d(problem_indices, solved_indices)

    def merge_results(self) -> SolveResult:
        """Return one result, whose `info` is sorted by problem index, and empty the collector."""
        if len(self._results) == 1:
            result = self._results.pop()
            problem_order = result.info.problem_index.argsort()
            return result._replace(info=result.info.select_problems(problem_order))
        self._results.sort(key=lambda result: result.info.problem_index[0])
        parts_by_field = [list(parts) for parts in zip(*self._results, strict=True)]
        self._results = []
        info, coef, held_out = map(_concatenate_columns, parts_by_field)
        problem_order = np.argsort(info[0], kind="stable")
        for column in info:
            column[:] = column[problem_order]
        return SolveResult(SolutionInfo(*info), SampleValues(*coef), SampleValues(*held_out))


def _concatenate_columns(parts: list[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    """Concatenate each column of `parts`. The list is emptied, so no part is in memory twice."""
    stop = sum(len(part[0]) for part in parts)
    dtypes = [
        np.result_type(*{column.dtype for column in columns})
        for columns in zip(*parts, strict=True)
    ]
    merged_columns = [np.empty(stop, dtype) for dtype in dtypes]
    while parts:
        part = parts.pop()
        start = stop - len(part[0])
        for merged_column, column in zip(merged_columns, part, strict=True):
            merged_column[start:stop] = column
        stop = start
    return merged_columns
