import numpy as np
import pytest
from scipy import sparse
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpusmo.io.scaling import SCALING_METHODS, make_scaler

X = np.random.default_rng(0).normal(size=(30_000, 5)) * [1, 10, 100, 0.1, 3] + [0, 5, -400, 1, 0]


@parametrize_with_checks([make_scaler(name) for name in SCALING_METHODS])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("name", "oracle"), [("minmax", MinMaxScaler((-1, 1))), ("standard", StandardScaler())]
)
def test_columns_are_scaled_and_not_clipped(name, oracle):
    actual = make_scaler(name).fit(X).transform(3 * X)
    np.testing.assert_allclose(actual, oracle.fit(X).transform(3 * X), atol=1e-10)


def test_unit_has_one_divisor():
    scaler = make_scaler("unit").fit(np.array([[-128, 1], [64, 2]], np.int8))
    assert scaler.transform([[256, -32]]).tolist() == [[2, -0.25]]
    assert make_scaler("unit").fit([[0, 0]]).transform([[0, 3]]).tolist() == [[0, 3]]


@pytest.mark.parametrize("name", ["minmax", "standard"])
@pytest.mark.parametrize("value", [0, 0.1, 1e300])
def test_with_targets_a_constant_column_is_zero_whatever_comes_later(name, value):
    scaler = make_scaler(name).fit(np.column_stack([np.full(7, value), np.arange(7)]), np.arange(7))
    assert scaler.transform([[value, 3], [5, 3]]).tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("name", ["minmax", "standard"])
def test_without_targets_a_constant_column_is_only_centered(name):
    scaler = make_scaler(name).fit(np.column_stack([np.full(7, 2), np.arange(7)]))
    assert scaler.transform([[2, 3], [5002, 3]]).tolist() == [[0, 0], [5000, 0]]


@pytest.mark.parametrize("name", ["minmax", "standard"])
@pytest.mark.parametrize(("factor", "offset"), [(1e200, 0), (1e-200, 0), (1, 1e9)])
def test_extreme_values(name, factor, offset):
    actual = make_scaler(name).fit_transform(X * factor + offset)
    np.testing.assert_allclose(actual, make_scaler(name).fit_transform(X), atol=1e-5)


@pytest.mark.parametrize("name", SCALING_METHODS)
@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float32])
def test_images_become_float32(name, dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (200, 784)).astype(dtype)
    pixels.flags.writeable = False
    actual = make_scaler(name).fit_transform(pixels)
    assert actual.dtype == np.float32
    expected = make_scaler(name).fit_transform(pixels.astype(float))
    np.testing.assert_allclose(actual, expected, rtol=1e-7)


@pytest.mark.parametrize("name", SCALING_METHODS)
def test_sparse_rows_give_the_same_values(name):
    dense = np.where(X > 1, X, 0)[:100]
    rows = sparse.csr_matrix(dense)
    actual = make_scaler(name).fit_transform(rows)
    assert sparse.issparse(actual) == (name == "unit")
    np.testing.assert_array_equal(
        actual.toarray() if name == "unit" else actual, make_scaler(name).fit_transform(dense)
    )
    np.testing.assert_array_equal(rows.toarray(), dense)


@pytest.mark.parametrize("name", ["minmax", "standard"])
def test_sparse_rows_too_large_to_densify_are_rejected(name):
    rows = sparse.eye(10**5, 10**6, format="csr")
    with pytest.raises(ValueError, match=r"limit of 250,000,000\. Use 'unit'"):
        make_scaler(name).fit(rows)
    with pytest.raises(ValueError, match="fewer rows"):
        make_scaler(name).fit(rows[:2]).transform(rows)
    assert make_scaler("unit").fit_transform(rows).nnz == 10**5


def test_an_unknown_method_is_rejected():
    with pytest.raises(ValueError, match="'unit', 'minmax' or 'standard'; got 'max'"):
        make_scaler("max")


@pytest.mark.parametrize("name", SCALING_METHODS)
def test_inverse_transform_restores_the_raw_rows(name):
    rows = np.array([[5.0, -2], [5, 0], [5, 8]])
    scaler = make_scaler(name).fit(rows)
    for input_rows in rows, sparse.csr_matrix(rows):
        np.testing.assert_allclose(
            scaler.inverse_transform(scaler.transform(input_rows)), rows, atol=1e-12
        )
