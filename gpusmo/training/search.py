"""Solves the problems of a grid search, and computes the decision values of its test rows.

All folds, class weights and values of C, epsilon and nu for one kernel form one `ProblemSet`, so
that they share their kernel values.
"""

from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

import numpy as np

from gpusmo.kernels.formula import Kernel
from gpusmo.model.model import defer_vectors
from gpusmo.training.assembly import assemble_stack, extract_model
from gpusmo.training.executor import Executor
from gpusmo.training.problem_set import ProblemSet
from gpusmo.training.progress import ProgressReporter
from gpusmo.training.results import FitResult


class KernelGroup(NamedTuple):
    """The problems of one kernel: a model for each split and setting, in that order.

    A split is a fold with one choice of class weights. A setting is a C, an epsilon and a nu.
    """

    kernel: Kernel
    problem_set: ProblemSet
    test_indices: list[np.ndarray]  # the test rows of each split
    setting_count: int


class CandidateResult(NamedTuple):
    """The model of one setting on one split."""

    group_index: int
    split_index: int  # within the group
    setting_index: int
    fit_result: FitResult
    decision_values: np.ndarray  # of the split's test rows
    fit_seconds: float  # the group's time, divided by its number of models
    score_seconds: float


def solve_kernel_groups(
    executor: Executor, groups: list[KernelGroup], reporter: ProgressReporter
) -> Iterator[CandidateResult]:
    """Solve `groups` on `executor`, and yield a result for each split and setting of each."""
    results = executor.solve([(group.kernel, group.problem_set) for group in groups], reporter)
    for group_index, (kernel, problem_set, test_indices, setting_count) in enumerate(groups):
        model_count = setting_count * len(test_indices)
        start_time = perf_counter()
        result = next(results)
        fit_seconds = (perf_counter() - start_time) / model_count

        # A split's models are stacked, so that they share the kernel tiles of its test rows.
        model_ranges = [
            range(start, start + setting_count) for start in range(0, model_count, setting_count)
        ]
        stacks = [assemble_stack(kernel, problem_set, result, models) for models in model_ranges]
        stack_values = executor.compute_decision_values(
            list(zip(stacks, test_indices, strict=True))
        )
        for split_index, (stack, models) in enumerate(zip(stacks, model_ranges, strict=True)):
            start_time = perf_counter()
            values = next(stack_values).reshape(-1, setting_count, problem_set.function_count)
            score_seconds = (perf_counter() - start_time) / setting_count
            for setting_index in range(setting_count):
                model = extract_model(stack, problem_set, result, setting_index)
                # Most scorers need only the decision values, and never read the support vectors.
                model = defer_vectors(model, executor.create_vector_reader(model))
                mask = problem_set.get_model_mask(models[setting_index : setting_index + 1])
                yield CandidateResult(
                    group_index=group_index,
                    split_index=split_index,
                    setting_index=setting_index,
                    fit_result=FitResult(model, result.info.select_problems(mask), executor.device),
                    decision_values=values[:, setting_index],
                    fit_seconds=fit_seconds,
                    score_seconds=score_seconds,
                )
