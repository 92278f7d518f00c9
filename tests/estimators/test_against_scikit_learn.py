"""Seeded random problems: optimal by an independent check, and equal to scikit-learn's."""

from itertools import product

import numpy as np
import pytest
import sklearn.svm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import gpusmo
from tests.support.oracle import compute_kkt_gaps_and_objectives
from tests.support.samples import ESTIMATOR_NAMES, compute_raw_values, make_task


@pytest.fixture
def force_sparse_products(force_tiled_path, override_tuning):
    """Data with six columns uses the matrix products that skip zeros."""
    override_tuning(
        max_narrow_features=0,
        max_dense_features=0,
        max_skip_zeros_density=0.65,
        max_sparse_density=0.9,
    )


def assert_matches_sklearn(
    name, kernel, row_count, class_count, is_weighted, dtype, is_sparse, cost, seed, device="cpu"
):
    rng = np.random.default_rng(seed)
    X, y = make_task(name, row_count, class_count, 6, seed=seed)
    X = (X / 2 * (rng.random(X.shape) < [1, 1, 1, 0.4, 0.3, 0.2])).astype(dtype)
    weight = rng.uniform(0.7, 1.5, row_count) if is_weighted else None
    options = {"kernel": kernel, "gamma": 0.3, "coef0": 0.5, "degree": 2}
    if name not in ("NuSVC", "OneClassSVM"):
        options["C"] = cost
    if "Nu" in name or name == "OneClassSVM":
        # These values leave a free variable, which determines the intercept.
        options["nu"] = 0.7123 if name == "NuSVC" else 0.3123
    if name == "OneClassSVM":
        X = np.abs(X)  # around the origin, the linear solution is zero
    X_input = sparse.csr_matrix(X) if is_sparse else X

    try:
        model = getattr(gpusmo, name)(device=device, **options).fit(X_input, y, weight)
    except ValueError as error:
        if "The margin is zero" not in str(error):
            raise
        # scikit-learn divides by the margin, which then falls with its tol.
        reference = sklearn.svm.NuSVC(tol=1e-7, **options).fit(X, y, weight)
        assert np.abs(reference.dual_coef_).max() > 1e5
        return
    reference = getattr(sklearn.svm, name)(**options).fit(X, y, weight)
    kkt_gaps, objectives = compute_kkt_gaps_and_objectives(model, X, y, weight)
    reference_gaps, reference_objectives = compute_kkt_gaps_and_objectives(reference, X, y, weight)
    assert kkt_gaps.max() <= model.tol
    assert (objectives <= reference_objectives + 1e-5 * (1 + np.abs(reference_objectives))).all()
    np.testing.assert_allclose(model.dual_objective_, objectives, rtol=1e-4, atol=1e-5)
    if name == "NuSVC":  # its gap is divided by the margin, so thin margins need a lower tol
        model.set_params(tol=1e-5).fit(X, y, weight)
        reference.set_params(tol=1e-5).fit(X, y, weight)
    if reference_gaps.max() > 1.5e-3:  # LIBSVM's shrinking can end early
        reference.set_params(shrinking=False, tol=1e-5).fit(X, y, weight)
    actual = compute_raw_values(model, X_input)
    expected = compute_raw_values(reference, X)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.02 * max(1, abs(expected).max()))


def mark_slow_except(values, *quick_values):
    """Return `values` as parameters, of which only `quick_values` run by default."""
    return [
        pytest.param(*value, marks=() if value in quick_values else pytest.mark.slow)
        for value in values
    ]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        *product(["default"], ESTIMATOR_NAMES),
        *mark_slow_except(
            product(["force_tiled_path", "force_sparse_products"], ESTIMATOR_NAMES),
            ("force_tiled_path", "SVC"),
            ("force_tiled_path", "NuSVR"),
            ("force_sparse_products", "SVR"),
            ("force_sparse_products", "OneClassSVM"),
        ),
    ],
)
@settings(max_examples=25)
@given(
    kernel=st.sampled_from(["rbf", "linear", "poly"]),
    row_count=st.integers(60, 200),
    class_count=st.integers(2, 4),
    is_weighted=st.booleans(),
    dtype=st.sampled_from([np.float32, np.float64]),
    is_sparse=st.booleans(),
    cost=st.sampled_from([0.1, 1, 10]),
    seed=st.integers(0, 1000),
)
def test_random_problems_on_the_cpu(request, name, path, **problem):
    if path != "default":
        request.getfixturevalue(path)
    assert_matches_sklearn(name, **problem)


@pytest.mark.parametrize(
    ("data_kind", "name"),
    mark_slow_except(
        product(["pixels", "dense", "wide and sparse"], ESTIMATOR_NAMES),
        ("pixels", "SVC"),
        ("dense", "NuSVR"),
        ("wide and sparse", "OneClassSVM"),
    ),
)
def test_the_default_tuning_on_data_that_is_large_enough_for_its_fast_paths(name, data_kind):
    X, y = make_task(name, 1300, 2, 300 if data_kind == "wide and sparse" else 64)
    if data_kind == "pixels":
        X = np.clip(np.round(40 * X), 0, 255) / 255
    elif data_kind == "wide and sparse":
        X = sparse.csr_matrix(X * (np.random.default_rng(0).random(X.shape) < 0.04))
    model = getattr(gpusmo, name)().fit(X, y)
    assert compute_kkt_gaps_and_objectives(model, X, y)[0].max() <= model.tol
    expected = compute_raw_values(getattr(sklearn.svm, name)().fit(X, y), X)
    np.testing.assert_allclose(compute_raw_values(model, X), expected, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("kernel", "name"),
    mark_slow_except(
        product(["rbf", "linear", "poly"], ESTIMATOR_NAMES),
        ("rbf", "SVC"),
        ("rbf", "NuSVR"),
        ("linear", "SVR"),
        ("poly", "NuSVC"),
        ("poly", "OneClassSVM"),
    ),
)
def test_on_every_device(device, force_sparse_products, name, kernel):
    is_sparse = kernel != "rbf"
    dtype = np.float64 if is_sparse else np.float32
    assert_matches_sklearn(name, kernel, 60, 3, is_sparse, dtype, is_sparse, 0.5, 1, device)


def test_a_gpu_solves_all_pairs_in_one_batch(gpu, override_tuning, solver_record):
    override_tuning(small_problem_size=8, entering_count=16)
    assert_matches_sklearn("SVC", "rbf", 300, 5, True, np.float32, False, 3, 2, "cuda")
    assert len(solver_record.matrices) == 1
