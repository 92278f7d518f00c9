import tracemalloc

import numpy as np
import pytest

import gpusmo
from gpusmo import SVC
from gpusmo.gram.arena import Arena
from gpusmo.gram.row_cache import RowCache
from tests.support.oracle import compute_max_kkt_gap
from tests.support.samples import ESTIMATOR_NAMES, make_blobs, make_task

MEGABYTE = 1 << 20


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_a_working_set_far_below_the_free_count_converges(override_tuning, name):
    override_tuning(max_block_row_bytes=32 * 8)
    X, y = make_task(name, 400, features=6)
    model = getattr(gpusmo, name)(gamma=1.0).fit(X, y)
    assert len(np.unique(model.dual_coef_)) > 150  # nearly all of which are free
    assert compute_max_kkt_gap(model, X, y) <= model.tol


def test_a_full_cache_evicts_and_reaches_the_optimum(
    device, force_tiled_path, force_strategy, solver_record
):
    force_strategy(matrix="row_cache", cache_rows="always")
    X, y = make_blobs(200, spread=2)
    model = SVC(device=device, cache_size=0.04).fit(X, y)
    assert solver_record.matrices == [RowCache]
    assert len(model.support_) * len(X) * 4 > 2 * 0.04 * MEGABYTE
    assert compute_max_kkt_gap(model, X, y) <= model.tol


@pytest.mark.parametrize("max_rows", [0, 30])
def test_a_cache_that_cannot_grow_does_not_restart_the_fit(
    force_tiled_path, force_strategy, override_tuning, solver_record, monkeypatch, max_rows
):
    force_strategy(matrix="row_cache", cache_rows="always")
    override_tuning(commits_pages_lazily=False)  # so that the cache grows in small steps
    grow_matrix = Arena.grow_matrix
    failed_sizes = []

    def grow_within_limit(arena, backend, matrix, min_rows, capacity):
        if min_rows > max_rows:
            failed_sizes.append(min_rows)
            raise MemoryError
        return grow_matrix(arena, backend, matrix, min_rows, capacity)

    monkeypatch.setattr(Arena, "grow_matrix", grow_within_limit)
    X, y = make_blobs(400, spread=2)
    model = SVC().fit(X, y)
    assert failed_sizes
    assert solver_record.matrices == [RowCache]
    assert compute_max_kkt_gap(model, X, y) <= model.tol


@pytest.mark.parametrize("class_count", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_fit_and_predict_stay_within_cache_size(class_count):
    X, y = make_blobs(6000, class_count, 40, spread=5)
    SVC().fit(X[:2000], y[:2000])  # compiling allocates too
    tracemalloc.start()
    model = SVC(cache_size=12).fit(X, y)
    model.predict(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(model.support_) * len(X) * 4 > 3 * 12 * MEGABYTE
    assert peak_bytes < 12 * MEGABYTE + 2 * X.nbytes
    assert compute_max_kkt_gap(model, X, y) <= model.tol
