"""Assembly of a `Model` from the solutions of its problems.

A *stack* is a `Model` whose `dual_coef` and `intercept` have a leading axis with an entry for each
of several models. They share one list of support vectors, and so their kernel values.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpusmo.kernels.formula import Kernel
from gpusmo.model.model import Model
from gpusmo.training.calibration import fit_sigmoids
from gpusmo.training.problem_set import ProblemSet
from gpusmo.training.results import SampleValues, SolveResult

_ROUNDING_FRACTION = 0.5  # of `tol`: the rounding error that prediction may add to a decision value
_CHUNK_ENTRY_COUNT = 1 << 16  # coefficients copied at a time, which needs about 4 MB of indices


def assemble_stack(
    kernel: Kernel, problem_set: ProblemSet, result: SolveResult, model_indices: range
) -> Model:
    """Return the models `model_indices` as one stack, with an empty `vectors` and no sigmoids."""
    specs = problem_set.specs
    class_offsets = problem_set.class_offsets
    problem_mask = problem_set.get_model_mask(model_indices)

    is_support = np.zeros(len(problem_set.row_indices), bool)
    for chunk in _iterate_chunks(result.coef, problem_mask):
        is_support[chunk.sample_indices] = True
    (support_samples,) = is_support.nonzero()
    support_offsets = support_samples.searchsorted(class_offsets)
    column_by_sample = is_support.cumsum() - 1

    coef_row_count = max(1, len(problem_set.class_sizes) - 1)
    dual_coef = np.zeros((len(model_indices), coef_row_count, len(support_samples)))
    for problem_indices, sample_indices, values in _iterate_chunks(result.coef, problem_mask):
        first_class = specs.first_class.take(problem_indices)
        second_class = specs.second_class.take(problem_indices)
        # LIBSVM's layout: a support vector has a row for each class other than its own.
        is_first_class = sample_indices < class_offsets.take(second_class)
        coef_rows = np.where(is_first_class, second_class - 1, first_class)
        stack_indices = specs.model_index.take(problem_indices) - model_indices.start
        dual_coef[stack_indices, coef_rows, column_by_sample.take(sample_indices)] = values

    intercept = np.empty((len(model_indices), problem_set.function_count))
    stack_indices = specs.model_index[problem_mask] - model_indices.start
    function_indices = specs.function_index[problem_mask]
    intercept[stack_indices, function_indices] = result.info.intercept[problem_mask]
    return Model(
        kernel=kernel,
        support=problem_set.row_indices[support_samples].astype(np.int32),
        vectors=np.empty((0, 0)),
        counts=(support_offsets[1:] - support_offsets[:-1]).astype(np.int32),
        dual_coef=dual_coef,
        intercept=intercept,
        accuracy=_ROUNDING_FRACTION * float(result.info.accuracy[problem_mask].min()),
        norm=float(result.info.weight_norm[problem_mask].max()),
    )


def _iterate_chunks(entries: SampleValues, problem_mask: np.ndarray) -> Iterator[SampleValues]:
    """Yield the `entries` of the problems in `problem_mask`, in chunks of bounded size."""
    is_all = np.count_nonzero(problem_mask) == len(problem_mask)
    is_all = np.count_nonzero(problem_mask) == len(problem_mask)
    for start in range(0, len(entries.problem_indices), _CHUNK_ENTRY_COUNT):
        chunk = entries.select_entries(slice(start, start + _CHUNK_ENTRY_COUNT))
        yield chunk if is_all else chunk.select_entries(problem_mask.take(chunk.problem_indices))


def select_model(stack: Model, index: int) -> Model:
    """Return model `index` of `stack`, with only its own support vectors."""
    dual_coef = stack.dual_coef[index]
    if len(stack.intercept) == 1:  # the stack has no other support vectors
        return replace(stack, dual_coef=dual_coef, intercept=stack.intercept[index])
    is_support = dual_coef.any(axis=0)
    support_classes = np.repeat(np.arange(len(stack.counts)), stack.counts)[is_support]
    return replace(
        stack,
        support=stack.support[is_support],
        counts=np.bincount(support_classes, minlength=len(stack.counts)).astype(np.int32),
        dual_coef=dual_coef.compress(is_support, axis=1),
        intercept=stack.intercept[index],
    )


def extract_model(stack: Model, problem_set: ProblemSet, result: SolveResult, index: int) -> Model:
    """Return model `index` of `stack`, calibrated if `problem_set` has calibration folds.

    In that case `stack` must hold all the models of `problem_set`.
    """
    sigmoids = fit_sigmoids(problem_set, result.held_out, range(index, index + 1))
    return replace(select_model(stack, index), sigmoids=sigmoids)
