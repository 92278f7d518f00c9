"""Which representation of the kernel matrix a fit uses."""

import logging
import weakref

import pytest

import gpusmo
from gpusmo import SVC
from gpusmo.gram import matrix_factory
from gpusmo.gram.full import FullKernelMatrix
from gpusmo.gram.fused import FusedMatrix
from gpusmo.gram.row_cache import RowCache
from tests.support.oracle import compute_max_kkt_gap
from tests.support.samples import ESTIMATOR_NAMES, make_blobs, make_task

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("gamma", "expected"), [(0.0005, [RowCache]), (0.01, [RowCache, FullKernelMatrix])]
)
def test_the_full_matrix_replaces_a_cache_if_most_rows_are_needed(
    solver_record, monkeypatch, gamma, expected
):
    create_matrix = matrix_factory.create_matrix
    references = []

    def create_after_release(*arguments):
        assert all(reference() is None for reference in references)  # or both would take memory
        matrix, threshold = create_matrix(*arguments)
        references.append(weakref.ref(matrix))
        return matrix, threshold

    monkeypatch.setattr(matrix_factory, "create_matrix", create_after_release)
    X, y = make_blobs(3000, features=300)
    model = SVC(gamma=gamma, C=10).fit(X, y)
    assert solver_record.matrices == expected
    assert len(references) == len(expected)
    assert (len(model.support_) > 0.75 * len(X)) == (FullKernelMatrix in expected)
    assert compute_max_kkt_gap(model, X, y) <= model.tol


@pytest.mark.parametrize(
    ("feature_count", "first_matrix"), [(20, FusedMatrix), pytest.param(60, RowCache, marks=slow)]
)
def test_the_full_matrix_replaces_cheap_rows_if_most_are_free(
    solver_record, feature_count, first_matrix
):
    X, y = make_blobs(7000, features=feature_count, spread=20)
    model = SVC(C=10, gamma=4 / (feature_count * X.var())).fit(X, y)
    assert solver_record.matrices == [first_matrix, FullKernelMatrix]
    assert solver_record.precisions == ["float32", "float32"]
    assert compute_max_kkt_gap(model, X, y) <= model.tol


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_a_large_problem_with_few_features_stores_no_rows(solver_record, kernel):
    SVC(kernel=kernel).fit(*make_blobs(6000, features=8, spread=0.5))
    assert solver_record.matrices == [FusedMatrix]


@pytest.mark.parametrize("name", ["SVR", "NuSVR"])
@pytest.mark.parametrize("C", [0.3, 100])
def test_regression_with_the_full_matrix_as_its_block(
    device, force_strategy, override_tuning, solver_record, name, C
):
    force_strategy(matrix="full")
    override_tuning(small_problem_size=8)
    X, y = make_task(name, 40)
    model = getattr(gpusmo, name)(C=C, gamma=1, tol=0.01, device=device).fit(X, y)
    assert set(solver_record.matrices) == {FullKernelMatrix}
    assert compute_max_kkt_gap(model, X, y) <= model.tol


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        pytest.param(name, kernel, marks=() if name == quick_name else slow)
        for kernel, quick_name in [("rbf", "NuSVR"), ("linear", "SVC")]
        for name in ESTIMATOR_NAMES
    ],
)
def test_a_fused_matrix_reaches_the_optimum(
    device, force_strategy, override_tuning, solver_record, name, kernel
):
    force_strategy(matrix="fused", working_set="selected", precision="float32")
    override_tuning(fused_entering_range=(16, 16))
    X, y = make_task(name, 120, 3, features=8)
    model = getattr(gpusmo, name)(kernel=kernel, tol=0.01, device=device).fit(X, y)
    assert set(solver_record.matrices) == {FusedMatrix}
    assert set(solver_record.precisions) == {"float32"}
    assert compute_max_kkt_gap(model, X, y) <= model.tol


def test_class_pairs_share_diagonal_blocks_of_a_tiled_full_matrix(
    force_tiled_path, force_strategy, solver_record
):
    force_strategy(matrix="full")
    X, y = make_blobs(1800, 3, spread=2)
    model = SVC(n_jobs=1).fit(X, y)
    assert solver_record.matrices == [FullKernelMatrix] * 3
    assert compute_max_kkt_gap(model, X, y) <= model.tol


def test_every_device_writes_a_full_matrix_in_tiles(
    device, force_tiled_path, force_strategy, solver_record
):
    force_strategy(matrix="full")
    X, y = make_blobs(300, spread=0.7)  # more rows than one band, so that some are mirrored
    model = SVC(device=device, tol=0.01).fit(X, y)
    assert solver_record.matrices == [FullKernelMatrix]
    assert compute_max_kkt_gap(model, X, y) <= model.tol


def test_each_choice_is_logged(caplog, solver_record):
    caplog.set_level(logging.DEBUG, "gpusmo.solver")
    SVC().fit(*make_blobs(40))
    assert len(caplog.records) == len(solver_record.matrices) == 1
