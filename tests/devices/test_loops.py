"""Every back end's operations beyond the array API, against NumPy."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import additive_chi2_kernel

from gpusmo.backend import DifferenceTerm, EnteringVariables, Entries, Spans, TileTarget
from gpusmo.kernels.formula import RBF, Polynomial
from gpusmo.kernels.tiles import create_product_strategy

parametrize_dtypes = pytest.mark.parametrize("float_type", [np.float32, np.float64])


def to_device(backend, arrays):
    return [backend.asarray(array.copy()) for array in arrays]


@parametrize_dtypes
@pytest.mark.parametrize(("column_count", "count"), [(1, 1), (64, 31), (300, 257)])
def test_fill_block_writes_the_entering_rows_and_columns(backend, float_type, column_count, count):
    rng = np.random.default_rng(0)
    source = rng.random((50, 60)).astype(float_type)
    expected = np.full((2, column_count + 3, column_count + 3), 7, float_type)
    slots = np.stack([rng.permutation(column_count)[:count] for _ in range(2)])
    entering_indices = np.full((2, column_count), -1)
    np.put_along_axis(entering_indices, slots, np.arange(2 * count).reshape(2, -1), axis=1)
    rows, columns = rng.integers(-1, 50, (2, column_count)), rng.integers(60, size=(2, count))
    block = backend.asarray(expected.copy())
    entering = to_device(backend, [slots, columns, rows, entering_indices])
    backend.fill_block(
        block, EnteringVariables(*entering), Entries(*to_device(backend, [source, rows, columns]))
    )
    for b, slot in np.argwhere(rows >= 0):
        expected[b, slot, slots[b]] = source[rows[b, slot], columns[b]]
        if entering_indices[b, slot] < 0:
            expected[b, slots[b], slot] = source[rows[b, slot], columns[b]]
    np.testing.assert_array_equal(backend.to_host(block), expected)


@parametrize_dtypes
@pytest.mark.parametrize("count", [1, 6, 41])
def test_add_rows_sums_in_float64_and_reads_only_what_it_uses(backend, float_type, count):
    rng = np.random.default_rng(0)
    source = rng.random((30, 400)).astype(float_type)
    source[-1] = source[:, -1] = source[5] = np.nan
    rows = rng.integers(-1, 29, (3, count))
    host_weights = np.where(rows == 5, 0, rng.normal(size=rows.shape))
    contiguous_columns = np.r_[10:200, 300:390, [-1] * 20]
    columns = np.stack([np.arange(300), contiguous_columns, rng.integers(-1, 399, 300)])
    initial_sums = rng.normal(size=columns.shape)
    sums, weights, *entries = to_device(
        backend, [initial_sums, host_weights, source, rows, columns]
    )
    backend.add_rows(sums, Entries(*entries), weights)
    values = np.nan_to_num(source)[rows[:, :, None], columns[:, None]]
    expected = initial_sums + np.einsum("br,brc->bc", host_weights, values)
    np.testing.assert_allclose(backend.to_host(sums), expected, rtol=0, atol=1e-13)


@parametrize_dtypes
@pytest.mark.parametrize("first_mirrored_column", [None, 80, 100, 300])
def test_store_tile_writes_slices_mirrors_and_indexed_rows(
    backend, float_type, first_mirrored_column
):
    tile = np.random.default_rng(0).random((70, 130)).astype(float_type)
    expected = np.zeros((230, 230), float_type)
    row_indices = np.arange(70)[::-1] * 3
    matrix = backend.asarray(expected.copy())
    columns = slice(90, 220)
    backend.store_tile(
        backend.asarray(tile), TileTarget(matrix, slice(5, 75), columns, first_mirrored_column)
    )
    expected[5:75, columns] = tile
    if first_mirrored_column:
        expected[first_mirrored_column:, 5:75] = expected[5:75, first_mirrored_column:].T
    np.testing.assert_array_equal(backend.to_host(matrix), expected)

    target = TileTarget(matrix, backend.asarray(row_indices), columns)
    backend.store_tile(backend.asarray(tile), target)
    expected[row_indices, columns] = tile
    np.testing.assert_array_equal(backend.to_host(matrix), expected)


def test_put_and_sum_by_index_scatter_their_values(backend):
    array = backend.zeros((4, 3), backend.xp.float64)
    indices = backend.asarray([2, 0])
    backend.put(array[:, 1:], indices, backend.asarray([[1.0, 2], [3, 4]]))
    assert backend.to_host(array).tolist() == [[0, 3, 4], [0, 0, 0], [0, 1, 2], [0, 0, 0]]
    sums = backend.sum_by_index(backend.asarray([1, 1, 0]), backend.asarray([1.0, 2, 4]), 3)
    assert backend.to_host(sums).tolist() == [4, 3, 0]


@parametrize_dtypes
@pytest.mark.parametrize("column_count", [1, 3, 70])
@pytest.mark.parametrize(("first", "last"), [(0, 700), (4, 650)])
def test_add_spans_sums_each_span_separately(backend, float_type, column_count, first, last):
    rng = np.random.default_rng(0)
    edges = np.array([0, 3, 3, 600, 700])
    kernel = rng.random((700, column_count)).astype(float_type)
    weights = rng.normal(size=(3, 700)) * (rng.random((3, 700)) < 0.5)
    initial_sums = rng.normal(size=(4, 3, column_count))
    sums, *operands = to_device(backend, [initial_sums, weights, kernel[first:last]])
    backend.add_spans(sums, *operands, first, Spans(edges.tolist(), backend.asarray(edges)))
    rows = np.arange(700)
    in_span = (rows >= np.maximum(edges[:-1, None], first)) & (
        rows < np.minimum(edges[1:, None], last)
    )
    expected = initial_sums + np.einsum("sr,wr,rc->swc", in_span, weights, kernel.astype(float))
    np.testing.assert_allclose(backend.to_host(sums), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("features", "count"), [(1, 1), (7, 33), (32, 300)])
def test_add_radial_rows_matches_the_rbf_matrix(backend, features, count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, features)) / features**0.5
    points = np.column_stack([X, np.ones(150), -(X**2).sum(axis=1) / 2]).astype(np.float32)
    rows, columns = rng.integers(-1, 150, (2, count)), rng.integers(-1, 150, (2, 139))
    host_weights, initial_sums = rng.normal(size=rows.shape), rng.normal(size=columns.shape)
    sums, weights, *entries = to_device(
        backend, [initial_sums, host_weights, points, rows, columns]
    )
    backend.add_radial_rows(sums, Entries(*entries), weights)
    K = np.pad(np.exp(-cdist(X, X, "sqeuclidean") / 2), (0, 1))  # -1 means a row of zeros
    added = [host_weights[b] @ K[np.ix_(rows[b], columns[b])] for b in range(2)]
    np.testing.assert_allclose(backend.to_host(sums), initial_sums + added, atol=1e-6 * count**0.5)


@parametrize_dtypes
@pytest.mark.parametrize("input_dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize(
    ("kernel", "column_count"), [(RBF(0.3), 1), (RBF(0.3), 45), (Polynomial(2), 300)]
)
def test_prepared_rows_are_centred_and_scaled(
    backend, float_type, input_dtype, kernel, column_count
):
    raw = np.random.default_rng(0).uniform(1, 200, (7, column_count)).astype(input_dtype)
    unused_norms = np.arange(7, dtype=float_type)
    dtype = getattr(backend.xp, float_type.__name__)
    strategy = create_product_strategy(backend, kernel, backend.asarray(raw))
    values, norms = backend.empty((7, strategy.column_count), dtype), backend.empty(7, dtype)
    strategy.write_rows(backend, *to_device(backend, [raw, unused_norms]), values, norms)
    centre = np.median(raw, axis=0).astype(float) if kernel.is_radial else 0.0
    scaled = (raw.astype(float) - centre) * kernel.scale
    squared_norms = (scaled**2).sum(axis=1) + unused_norms
    rtol = 4 * np.finfo(float_type).eps
    expected = np.column_stack([scaled, np.ones(7), -squared_norms / 2])[:, : strategy.column_count]
    np.testing.assert_allclose(backend.to_host(values), expected, rtol)
    np.testing.assert_allclose(backend.to_host(norms), squared_norms, rtol)


REFERENCE_SUMS = {
    DifferenceTerm.SQUARED: lambda X, Y: cdist(X, Y, "sqeuclidean"),
    DifferenceTerm.ABSOLUTE: lambda X, Y: cdist(X, Y, "cityblock"),
    DifferenceTerm.CHI_SQUARED: lambda X, Y: -additive_chi2_kernel(X, Y),
}


def make_rows_with_zeros(term, shape, seed):
    values = np.random.default_rng(seed).normal(size=shape)
    values[np.abs(values) < 0.7] = values[..., 0, :] = 0
    return np.abs(values) if term == DifferenceTerm.CHI_SQUARED else values


@pytest.mark.parametrize("term", DifferenceTerm)
@pytest.mark.parametrize(
    ("left_rows", "count", "column_count"), [(1, 1, 1), (67, 3, 35), (5, 270, 18)]
)
def test_sums_of_differences_match_scipy(backend, term, left_rows, count, column_count):
    X, Y = (
        make_rows_with_zeros(term, (2, left_rows, column_count), 0),
        make_rows_with_zeros(term, (2, count, column_count), 1),
    )
    left, right = to_device(backend, [X, Y])
    expected = -0.5 * np.stack([REFERENCE_SUMS[term](*pair) for pair in zip(X, Y, strict=True)])
    for part in np.s_[...], np.s_[1, ...]:
        actual = backend.sum_differences(term, left[part], right[part], -0.5)
        np.testing.assert_allclose(backend.to_host(actual), expected[part], 1e-14)


@pytest.mark.parametrize("term", [DifferenceTerm.ABSOLUTE, DifferenceTerm.CHI_SQUARED])
@pytest.mark.parametrize(("left_rows", "count"), [(1, 1), (9, 70)])
def test_sparse_sums_of_differences_match_scipy(backend, term, left_rows, count):
    X, Y = (
        make_rows_with_zeros(term, (left_rows, 12), 0),
        make_rows_with_zeros(term, (count, 12), 1),
    )
    actual = backend.sum_sparse_differences(term, sparse.csr_matrix(X), sparse.csr_matrix(Y), -0.5)
    np.testing.assert_allclose(
        backend.to_host(actual), -0.5 * REFERENCE_SUMS[term](X, Y), atol=1e-14
    )
