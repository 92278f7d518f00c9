"""The loops that only the CPU has, against NumPy."""

import os
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
from scipy import sparse

from gpusmo.backend import TileTarget
from gpusmo.devices.cpu import numba_levels, numba_panels, numba_rows, numba_sparse
from gpusmo.devices.cpu.backend import CpuBackend
from gpusmo.devices.cpu.quantized_product import round_rows_in_numpy


def multiply_in_strips(left, right, start=0):
    packed_right = numba_sparse.pack_right(right, CpuBackend().map)
    return numba_sparse.multiply_packed(numba_sparse.pack_left(left), packed_right[start:], 1.0)


def multiply_in_panels(left, right, start=0):
    packed_right = numba_panels.pack_dense_right(right[start:])
    return numba_panels.multiply_dense(numba_panels.pack_dense_left(left), packed_right)


def multiply_as_csr(left, right, start=0):
    backend = CpuBackend()
    packed_left = backend.pack_sparse_left(sparse.csr_matrix(left))
    packed_right = backend.pack_sparse_right(sparse.csr_matrix(right))
    return backend.multiply_sparse(packed_left, packed_right[start:])


@pytest.mark.parametrize(
    ("multiply", "dtype"),
    [
        *product([multiply_in_strips, multiply_as_csr], [np.float32, np.float64]),
        (multiply_in_panels, np.float32),
    ],
)
@pytest.mark.parametrize(
    ("left_rows", "right_rows"), [(1, 1), (16, 5), (17, 6), (31, 6), (33, 67), (130, 4099)]
)
def test_the_packed_product_matches_numpy(multiply, dtype, left_rows, right_rows):
    rng = np.random.default_rng(0)
    densities = 10 / np.arange(10, 310)  # some columns are common, and most are rare
    left, right = (
        (rng.normal(size=(rows, 300)) * (rng.random((rows, 300)) < densities)).astype(dtype)
        for rows in (left_rows, right_rows)
    )
    right[1::5] = 0
    left[2::7] = 0
    left[3:6] = rng.normal(size=left[3:6].shape)  # several partial sums
    for start in range(min(right_rows, 5)):
        actual = multiply(left, right, start)
        np.testing.assert_allclose(actual, left @ right[start:].T, atol=200 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("left_rows", "right_rows"), [(1, 1), (33, 67), (130, 4099)])
@pytest.mark.parametrize("multiply", [multiply_in_strips, multiply_in_panels])
def test_products_of_int16_are_exact(multiply, left_rows, right_rows):
    rng = np.random.default_rng(0)
    left, right = (
        rng.integers(-3000, 3000, (rows, 300)) * (rng.random((rows, 300)) < 0.3)
        for rows in (left_rows, right_rows)
    )
    actual = multiply(left.astype(np.int16), right.astype(np.int16))
    np.testing.assert_array_equal(actual, (left @ right.T).astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_to_levels_matches_numpy(dtype):
    rows = (np.random.default_rng(0).integers(-255, 255, (5, 77)) / 255).astype(dtype)
    rows[1, -1] += 1e-3
    rows[4, 3] = 1e9  # which overflows a level, but not the norm
    actual_levels, expected_levels = np.zeros((2, 5, 80), np.int16)
    actual_norms, actual_deviations = numba_levels.round_rows(rows, 255.0, actual_levels)
    expected_norms, expected_deviations = round_rows_in_numpy(rows, 255.0, expected_levels)
    np.testing.assert_array_equal(actual_levels[:4], expected_levels[:4])
    np.testing.assert_allclose(actual_norms, expected_norms, rtol=1e-14)
    np.testing.assert_allclose(actual_deviations, expected_deviations, rtol=1e-5)


@pytest.mark.parametrize(
    ("rows", "first_mirrored_column"), [(slice(3, 303), 350), (np.arange(300)[::-1].copy(), None)]
)
def test_the_fused_sparse_store_matches_the_separate_steps(rows, first_mirrored_column):
    backend = CpuBackend()
    X = sparse.random(700, 200, 0.03, "csr", np.float32, rng=0)
    left, right = backend.pack_sparse_left(X[:300]), backend.pack_sparse_right(X)[5:690]
    actual, expected = np.zeros((2, 700, 700), np.float32)
    target = TileTarget(actual, rows, slice(5, 690), first_mirrored_column)
    numba_rows.store_sparse_gaussian(left, right, target)
    tile = backend.apply_elementwise("exp", backend.multiply_sparse(left, right))
    backend.store_tile(tile, target._replace(matrix=expected))
    np.testing.assert_array_equal(actual, expected)


def compute_numba_exp(values):
    backend = CpuBackend()
    backend.load_loops()
    return backend.apply_elementwise("exp", values)


@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 87), (np.float64, 708)])
@pytest.mark.parametrize("column_count", [6, 69, 133, 1000])
def test_exp_is_within_one_ulp_and_writes_only_its_own_columns(dtype, limit, column_count):
    values = (
        np.random.default_rng(column_count)
        .uniform(-limit, limit, (100, column_count))
        .astype(dtype)
    )
    original = values.copy()
    actual = compute_numba_exp(values[:, 3:-2])
    expected = np.exp(original[:, 3:-2], dtype=np.longdouble)
    np.testing.assert_allclose(
        actual, expected, rtol=np.finfo(dtype).eps + np.finfo(expected.dtype).eps
    )
    np.testing.assert_array_equal(values[:, [0, 1, 2, -2, -1]], original[:, [0, 1, 2, -2, -1]])


@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 89), (np.float64, 710)])
def test_exp_underflows_overflows_and_propagates_nan(dtype, limit):
    actual = compute_numba_exp(
        np.array([[0, 1 - limit, -1e30, -np.inf, limit, np.inf, np.nan]], dtype)
    )
    np.testing.assert_array_equal(actual, [[1, 0, 0, 0, np.inf, np.inf, np.nan]])


@pytest.mark.slow
def test_the_loops_compile_for_a_cpu_with_no_wide_vectors(tmp_path):
    code = """if True:
        import numpy as np
        from gpusmo.devices.cpu import numba_sparse as loops
        serial_map = lambda function, items: list(map(function, items))
        X = np.maximum(np.random.default_rng(0).normal(size=(70, 200)), 0).astype("f")
        left, right = loops.pack_left(X), loops.pack_right(X, serial_map)
        assert left.data.shape[2] == 16
        np.testing.assert_allclose(loops.multiply_packed(left, right, 1), X @ X.T, rtol=1e-5)
        X = (20 * X).astype("h")
        left, right = loops.pack_left(X), loops.pack_right(X, serial_map)
        assert (loops.multiply_packed(left, right, 1) == X.astype(int) @ X.T).all()
        from gpusmo.devices.cpu import numba_panels as loops
        left, right = loops.pack_dense_left(X), loops.pack_dense_right(X)
        assert (loops.multiply_dense(left, right) == X.astype(int) @ X.T).all()
    """
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=os.environ | environment, check=True)
