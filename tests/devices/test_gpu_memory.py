"""The GPU memory that fits and predictions allocate and release."""

import gc
import itertools
import warnings
from contextlib import suppress

import numpy as np
import pytest
from scipy import sparse

import gpusmo
from gpusmo import SVC, SVCSearch
from gpusmo.devices.cuda import launch
from gpusmo.devices.cuda.operations import CudaOperations
from tests.support.oracle import compute_max_kkt_gap
from tests.support.samples import ESTIMATOR_NAMES, compute_raw_values, make_blobs, make_task


@pytest.fixture
def disable_gc():
    """Memory must be released with its last reference, not by a later garbage collection."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def fail_at_launch(patch, launch_index, error):
    """Raise `error` at one launch. CuPy's own kernels do not count towards `launch_index`."""
    get_kernel = launch.get_kernel
    launch_indices = itertools.count()

    def get_kernel_or_fail(*arguments):
        if next(launch_indices) == launch_index:
            raise error
        return get_kernel(*arguments)

    patch.setattr(launch, "get_kernel", get_kernel_or_fail)


@pytest.mark.parametrize("fit_count", [40, pytest.param(200, marks=pytest.mark.slow)])
def test_memory_is_constant_over_many_fits_and_predictions(
    rig, disable_gc, override_tuning, force_strategy, monkeypatch, fit_count
):
    force_strategy(precision="float32")
    override_tuning(small_problem_size=32, entering_count=32)
    SVC(device="cuda").fit(*make_blobs(20))
    start_bytes = rig.get_used_bytes()
    rng = np.random.default_rng(0)
    errors = []
    resident = SVC(device="cuda").fit(*make_blobs(100, 3))
    for row_count in 1, 100:  # which prepare its vectors in float64 and in float32
        resident.predict(make_blobs(100)[0][:row_count])
    resident_bytes = rig.get_used_bytes()
    assert resident_bytes > start_bytes

    for index in range(fit_count):
        name = ESTIMATOR_NAMES[index % 5]
        X, y = make_task(name, int(rng.integers(10, 60)), 3, seed=index)
        X = sparse.hstack([X, sparse.eye(len(X), 900)], "csr") if index % 7 == 0 else X
        model = getattr(gpusmo, name)(device="cuda", tol=0.05)
        with monkeypatch.context() as patch:
            if index % 4 == 1:
                error_type = [KeyboardInterrupt, ValueError][index % 8 // 4]
                fail_at_launch(patch, int(rng.integers(3)), error_type)
            try:
                compute_raw_values(model.fit(X, y), X[: rng.integers(1, 60)])
            except KeyboardInterrupt as interrupt:
                errors.append(interrupt)  # as a notebook keeps it
            except ValueError:
                errors.append(None)
        rows = rng.normal(size=(rng.integers(1, 300), 4))
        if index % 10 == 0:
            rows[-1, 0] = np.nan
            with suppress(ValueError):  # `pytest.raises` would keep the traceback in a cycle
                pytest.fail(str(resident.predict(rows)))
        else:
            resident.predict(rows)
        del model
        assert rig.get_used_bytes() == resident_bytes, index
    assert len(errors) == fit_count // 4
    del resident
    assert rig.get_used_bytes() == start_bytes


def test_a_result_on_the_gpu_holds_only_its_own_bytes(rig, gpu, disable_gc, force_tiled_path):
    X, y = make_blobs(200, 3)
    model = SVC(device="cuda", tol=0.1).fit(X, y)
    rows = gpu.asarray(np.tile(X, (10, 1)))
    model.predict(rows)
    start_bytes = rig.get_used_bytes()
    result = model.decision_function(rows)
    assert rig.get_used_bytes() - start_bytes == result.nbytes


def test_a_model_keeps_one_copy_of_its_vectors_in_each_precision(rig, disable_gc, force_strategy):
    X, y = make_blobs(1000, features=100, spread=20)
    model = SVC().fit(X, y).set_params(device="cuda")
    start_bytes = rig.get_used_bytes()
    force_strategy(precision="float32")
    for free_bytes, row_count in (60e6, 1000), (30e6, 1), (9e6, 700), (4e6, 1000), (4e6, 5):
        rig.configure(memory=start_bytes + free_bytes)
        model.decision_function(X[:row_count])
        assert 0.5 <= (rig.get_used_bytes() - start_bytes) / model.support_vectors_.nbytes < 1.6


@pytest.mark.parametrize(
    "kind",
    ["dense", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("sparse", "search"))],
)
def test_every_size_of_device_gives_the_same_model_or_a_clear_error(
    rig, override_tuning, force_strategy, kind
):
    force_strategy(precision="float32")
    override_tuning(small_problem_size=64)
    X, y = make_blobs(300, 3, 40, spread=4)
    X = sparse.hstack([X[:, :4], sparse.eye(300, 2000)], "csr") if kind == "sparse" else X
    estimator_class = SVCSearch if kind == "search" else SVC
    options = {"Cs": [1], "gammas": ["scale"], "cv": 2} if kind == "search" else {}
    expected = compute_raw_values(estimator_class(device="cpu", **options).fit(X, y), X)
    SVC(device="cuda").fit(*make_blobs(20))
    start_bytes = rig.get_used_bytes()
    succeeded = []
    for free_bytes in 2 ** np.arange(9, 24.1, 0.75):
        rig.configure(memory=start_bytes + free_bytes)
        try:
            actual = compute_raw_values(estimator_class(device="cuda", **options).fit(X, y), X)
            np.testing.assert_allclose(actual, expected, atol=5e-3)
            succeeded.append(True)
        except MemoryError as error:
            assert type(error) is MemoryError  # noqa: PT017
            assert "device='cpu' needs no GPU" in str(error)  # noqa: PT017
            succeeded.append(False)
        assert rig.get_used_bytes() == start_bytes
    assert not succeeded[0]
    assert succeeded[-4:] == [True] * 4


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_another_process_takes_the_memory_during_a_fit(
    rig, gpu, force_tiled_path, monkeypatch, device
):
    X, y = make_blobs(200)
    rows = gpu.asarray(X)
    solve_subproblem = CudaOperations.solve_subproblem
    SVC(device="cuda").fit(*make_blobs(20))

    def exhaust_memory_and_solve(*arguments):
        rig.configure(memory=1000)
        return solve_subproblem(*arguments)

    monkeypatch.setattr(CudaOperations, "solve_subproblem", exhaust_memory_and_solve)
    if device == "cuda":
        with pytest.raises(MemoryError, match=r"cuda:0 has 0 bytes free, and this job needs about"):
            SVC(device=device).fit(rows, y)
        return
    with pytest.warns(RuntimeWarning, match="Using the CPU"):
        model = SVC(device=device).fit(rows, y)
    assert model.device_ == "cpu"
    assert compute_max_kkt_gap(model, X, y) <= model.tol


def test_a_fit_continues_with_less_memory_after_an_allocation_fails(
    rig, force_tiled_path, monkeypatch
):
    X, y = make_blobs(200, 3)
    SVC(device="cuda").fit(*make_blobs(20))
    fail_at_launch(monkeypatch, 9, MemoryError)
    with warnings.catch_warnings(action="error"):
        model = SVC(device="cuda").fit(X, y)
    assert model.device_ == "cuda:0"
    assert compute_max_kkt_gap(model, X, y) <= model.tol


@pytest.mark.parametrize("limited_by", ["CuPy's limit", "cache_size"])
def test_peak_memory_stays_within_the_limit(rig, gpu, force_strategy, limited_by):
    force_strategy(precision="float32", matrix="row_cache", cache_rows="always")
    X, y = make_blobs(3000, features=30, spread=6)
    X = X.astype(np.float32)
    pool = gpu.get_default_memory_pool()
    limit = 6 << 20
    SVC(device="cuda").fit(*make_blobs(20))
    start_bytes = rig.get_used_bytes()
    cache_size = 5 if limited_by == "cache_size" else None
    pool.set_limit(0 if cache_size else limit)  # as CUPY_GPU_MEMORY_LIMIT does
    try:
        rig.pop_peak_bytes()
        model = SVC(device="cuda", cache_size=cache_size, tol=0.1).fit(X, y)
        model.predict(X)
    finally:
        pool.set_limit(0)
    assert len(model.support_) * len(X) * 4 > 2 * limit
    assert rig.pop_peak_bytes() - start_bytes <= limit


def test_idle_blocks_of_cupys_own_pool_do_not_keep_a_fit_off_the_gpu(rig, gpu):
    SVC(device="cuda").fit(*make_blobs(20))
    rig.configure(memory=rig.get_used_bytes() + (8 << 20))
    gpu.empty(8 << 20, "u1")
    assert SVC(device="cuda").fit(*make_blobs(100)).device_ == "cuda:0"


def test_the_users_allocator_is_used(rig, gpu):
    pool = gpu.cuda.MemoryPool()
    with gpu.cuda.using_allocator(pool.malloc):
        SVC(device="cuda").fit(*make_blobs(100))
    assert pool.total_bytes() > 100 * 100 * 4
    pool.free_all_blocks()


def test_the_row_cache_grows_on_demand_and_no_pinned_copy_remains(rig, force_strategy):
    force_strategy(matrix="row_cache", cache_rows="always")
    X, y = make_blobs(30_000, features=100, spread=1)
    X = np.asfortranarray(X, np.float32)
    start_bytes = rig.get_used_bytes()
    pinned_bytes = rig.get_pinned_bytes()
    rig.configure(memory=80e9)
    rig.pop_peak_bytes()
    SVC(device="cuda", tol=0.1).fit(X, y)
    assert rig.pop_peak_bytes() - start_bytes < len(X) ** 2 * 4 / 6
    assert rig.get_pinned_bytes() - pinned_bytes < 1 << 20
