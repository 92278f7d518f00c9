"""A model's predictions as standard ONNX operators on float64.

ONNX's own SVMClassifier and SVMRegressor store and add everything in float32. That changes the
results of a model with a large C or unscaled features, so they are not used.

Each `add_` function adds nodes to `graph`. Tensors are passed and returned by name.
"""

from typing import TYPE_CHECKING

import numpy as np

from gpusmo.devices import CpuBackend
from gpusmo.io.converters.onnx_kernels import add_constant_matrix, add_kernel_values
from gpusmo.model.coupling import MAX_LOG_ODDS, PairwiseCoupling
from gpusmo.model.model import Model, build_pair_indices, list_class_pairs

if TYPE_CHECKING:  # importing it needs the extra `onnx`
    from gpusmo.io.converters.onnx_graph import Graph


def uses_weight_vectors(model: Model) -> bool:
    """Return whether the graph stores each function's weights instead of the support vectors."""
    return model.kernel.is_linear and model.intercept.size < len(model.support)


def add_decision_values(graph: "Graph", rows: str, model: Model) -> str:
    """Return the decision values of `rows`, with the shape (rows, functions)."""
    if not len(model.support):
        sums = graph.Mul(graph.Gather(rows, [0], axis=1), 0.0)
    elif uses_weight_vectors(model):
        weights = add_constant_matrix(graph, model.compute_weight_vectors())
        sums = graph.MatMul(rows, graph.Transpose(weights))
    elif len(model.counts) <= 2:
        coef = model.dual_coef.reshape(-1, len(model.support))  # a stack has a row for each target
        sums = graph.MatMul(add_kernel_values(graph, rows, model), coef.T)
    else:
        sums = _add_pair_sums(graph, add_kernel_values(graph, rows, model), model)
    return graph.Add(sums, model.intercept.ravel())


def _add_pair_sums(graph: "Graph", kernel_values: str, model: Model) -> str:
    """Return each class pair's weighted sum of `kernel_values`.

    Each class's support vectors give one sum for every other class, and a pair adds two of those.
    """
    coef_blocks = np.split(model.dual_coef.T, np.cumsum(model.counts)[:-1])
    kernel_blocks = graph.split_columns(kernel_values, model.counts)
    sums = graph.Concat(*map(graph.MatMul, kernel_blocks, coef_blocks), axis=1)
    first, second = list_class_pairs(len(model.counts)).T
    sums_per_class = len(model.counts) - 1
    return graph.Add(
        graph.Gather(sums, first * sums_per_class + second - 1, axis=1),
        graph.Gather(sums, second * sums_per_class + first, axis=1),
    )


def add_votes_and_scores(graph: "Graph", decision_values: str, class_count: int) -> tuple[str, str]:
    """Return the one-vs-one votes, and the scores of "ovr" shape, each as (rows, classes)."""
    is_first = np.arange(class_count)[:, None] <= np.arange(class_count - 1)
    by_class = graph.Gather(decision_values, build_pair_indices(class_count), axis=1)
    votes = graph.sum(graph.cast(graph.Equal(graph.Greater(by_class, 0.0), is_first)), 2)
    confidence = graph.sum(graph.Mul(by_class, np.where(is_first, 1.0, -1.0)), 2)
    divisor = graph.Mul(graph.Add(graph.Abs(confidence), 1.0), 3.0)
    return votes, graph.Add(votes, graph.Div(confidence, divisor))


def add_probabilities(graph: "Graph", decision_values: str, model: Model) -> str:
    """Return the class probabilities that `PairwiseCoupling` computes, from its own constants."""
    assert model.sigmoids is not None
    coupling = PairwiseCoupling(CpuBackend(), model, model.sigmoids)
    identity = coupling.is_diagonal.astype(np.float64)
    class_count = len(identity)
    pair_indices = coupling.pair_indices.reshape(class_count, class_count)
    z = graph.Gather(decision_values, pair_indices, axis=1)
    z = graph.Add(graph.Mul(z, coupling.slope), coupling.offset)
    z = graph.Clip(z, -MAX_LOG_ODDS, MAX_LOG_ODDS)
    r = graph.Div(1 - identity, graph.Add(graph.Exp(z), 1.0))
    diagonal = graph.Mul(graph.sum(graph.Mul(r, r), 1, keepdims=True), identity)
    q = graph.Sub(diagonal, graph.Mul(r, graph.Transpose(r, perm=[0, 2, 1])))
    # ONNX cannot solve a linear system. This one is positive definite, so Gauss-Jordan elimination
    # needs no pivoting. Its right-hand side is a last column of ones.
    system = graph.Add(graph.Pad(q, [0, 0, 0, 0, 0, 1]), 1.0)
    for pivot in range(class_count):
        row = graph.Gather(system, [pivot], axis=1)
        row = graph.Div(row, graph.Gather(row, [pivot], axis=2))
        factors = graph.Sub(graph.Gather(system, [pivot], axis=2), identity[:, [pivot]])
        system = graph.Sub(system, graph.Mul(factors, row))
    p = graph.Abs(graph.Gather(system, class_count, axis=2))
    return graph.MatMul(graph.Div(p, graph.sum(p, 1, keepdims=True)), coupling.class_expansion)


def add_stack_probabilities(
    graph: "Graph", decision_values: str, model: Model, exclusive: bool
) -> str:
    """Return the probabilities that `StackProbabilities` computes."""
    assert model.sigmoids is not None
    slopes, offsets = model.sigmoids
    z = graph.Add(graph.Mul(decision_values, slopes), offsets)
    if exclusive and len(slopes) == 1:
        z = graph.Concat(graph.Neg(z), z, axis=1)
    # This is -log(1 + exp(z)), which cannot overflow.
    remainders = graph.Log(graph.Add(graph.Exp(graph.Neg(graph.Abs(z))), 1.0))
    log_probabilities = graph.Neg(graph.Add(graph.Max(z, 0.0), remainders))
    return graph.Softmax(log_probabilities, axis=1) if exclusive else graph.Exp(log_probabilities)
