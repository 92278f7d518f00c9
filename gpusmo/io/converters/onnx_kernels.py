"""The kernels as standard ONNX operators on float64."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from gpusmo.model.model import Model

if TYPE_CHECKING:  # importing it needs the extra `onnx`
    from gpusmo.io.converters.onnx_graph import Graph

KERNELS = (
    "chi2",
    "laplacian",
    "linear",
    "minmax",
    "poly",
    "precomputed",
    "rbf",
    "sigmoid",
    "tanimoto",
)
NONNEGATIVE_INPUT_KERNELS = ("chi2", "minmax")
# Up to this gamma |x - center|^2, a matrix product gives the RBF kernel to about 1e-10.
_NORM_LIMIT = 1e5
_MIN_DENOMINATOR = float(np.finfo(np.float64).smallest_normal)  # turns 0 / 0 into 0


def add_kernel_values(graph: "Graph", rows: str, model: Model) -> str:
    """Return the kernel values of `rows`, with the shape (rows, support vectors)."""
    kernel = model.kernel
    if kernel.name == "precomputed":
        return graph.Gather(rows, model.support.astype(np.int64), axis=1)
    vectors = graph.Transpose(add_constant_matrix(graph, model.vectors))
    if kernel.difference is not None:
        return _add_difference_kernel(graph, rows, vectors, model)
    if kernel.name == "rbf":
        distances = _add_squared_distances(graph, rows, vectors, model)
        return graph.Exp(graph.Mul(distances, -float(kernel.gamma)))
    products = graph.MatMul(rows, vectors)
    if kernel.name == "linear":
        return products
    if kernel.name == "tanimoto":
        norms = _add_pair_totals(graph, graph.Mul(rows, rows), graph.Mul(vectors, vectors))
        union = graph.Sub(norms, products)
        return graph.Sub(1.0, _add_quotient(graph, graph.Sub(union, products), union))
    z = graph.Add(graph.Mul(products, float(kernel.gamma)), float(kernel.coef0))
    return graph.Tanh(z) if kernel.name == "sigmoid" else graph.Pow(z, float(kernel.degree))


def _add_difference_kernel(graph: "Graph", rows: str, vectors: str, model: Model) -> str:
    """Return a kernel that is no matrix product, for `rows` and the columns of `vectors`.

    A loop takes one feature at a time, so no tensor has the shape (rows, vectors, features).
    """
    kernel = model.kernel
    if kernel.name in NONNEGATIVE_INPUT_KERNELS:
        negative_count = graph.ReduceSum(graph.cast(graph.Less(rows, 0.0)), keepdims=0)
        message = f"Negative values in data passed to the {kernel.name} kernel"
        rows = graph.add_assertion(rows, graph.Greater(negative_count, 0.0), message)
    shape = graph.Concat(graph.Shape(rows, end=1), [len(model.support)], axis=0)
    columns = graph.Unsqueeze(graph.Transpose(rows), [2])
    add_term = _add_chi_squared_term if kernel.name == "chi2" else _add_absolute_difference
    distances = graph.sum_slices(add_term, graph.Expand(0.0, shape), columns, vectors)
    if kernel.name != "minmax":
        return graph.Exp(graph.Mul(distances, -float(kernel.gamma)))
    ratios = _add_quotient(graph, distances, _add_pair_totals(graph, rows, vectors))
    return graph.Div(graph.Sub(1.0, ratios), graph.Add(ratios, 1.0))


def _add_absolute_difference(graph: "Graph", x: str, v: str) -> str:
    return graph.Abs(graph.Sub(x, v))


def _add_chi_squared_term(graph: "Graph", x: str, v: str) -> str:
    difference = graph.Sub(x, v)
    return graph.Mul(difference, _add_quotient(graph, difference, graph.Add(x, v)))


def _add_quotient(graph: "Graph", numerator: str, denominator: str) -> str:
    # Not an addition: ONNX Runtime removes that of a constant which is 0 in float32.
    return graph.Div(numerator, graph.Max(denominator, _MIN_DENOMINATOR))


def _add_pair_totals(graph: "Graph", rows: str, vectors: str) -> str:
    """Return the sum of each of `rows` plus the sum of each column of `vectors`."""
    return graph.Add(graph.sum(rows, 1, keepdims=True), graph.sum(vectors, 0))


def _add_squared_distances(graph: "Graph", rows: str, vectors: str, model: Model) -> str:
    """Return |x|^2 + |v|^2 - 2 x . v for the centred `rows` x and columns v of `vectors`.

    That would cancel in a feature that spans very many kernel widths, such as a timestamp, so the
    features with the largest ranges contribute through direct differences.
    """
    minima = _to_dense(model.vectors.min(axis=0)).ravel()
    maxima = _to_dense(model.vectors.max(axis=0)).ravel()
    center = minima / 2 + maxima / 2
    squared_ranges = model.kernel.gamma * (maxima / 2 - minima / 2) ** 2
    order = np.argsort(squared_ranges)
    large_range_columns = order[np.cumsum(squared_ranges[order]) > _NORM_LIMIT]
    product_mask = np.ones(len(center))
    product_mask[large_range_columns] = 0

    x = graph.Mul(graph.Sub(rows, center), product_mask)
    v = graph.Mul(graph.Sub(vectors, center[:, None]), product_mask[:, None])
    distances = graph.Add(graph.MatMul(graph.Mul(x, -2.0), v), graph.sum(graph.Mul(v, v), 0))
    distances = graph.Add(distances, graph.sum(graph.Mul(x, x), 1, keepdims=True))
    for column in large_range_columns:
        difference = graph.Sub(graph.Gather(rows, [column], axis=1), graph.Gather(vectors, column))
        distances = graph.Add(distances, graph.Mul(difference, difference))
    return distances


def _to_dense(matrix: Any) -> np.ndarray:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix, np.float64)


def add_constant_matrix(graph: "Graph", matrix: Any) -> str:
    """Return `matrix` in dense float64. The file stores its own dtype, or only its nonzeros."""
    if not sparse.issparse(matrix):
        return graph.cast(matrix)
    entries = matrix.tocoo()
    flat_indices = np.ravel_multi_index((entries.row, entries.col), matrix.shape).astype(np.int32)
    zeros = graph.Expand(0.0, [matrix.shape[0] * matrix.shape[1]])
    flat_matrix = graph.ScatterElements(zeros, flat_indices, graph.cast(entries.data))
    return graph.Reshape(flat_matrix, list(matrix.shape))
