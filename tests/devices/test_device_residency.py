"""A fit stays on the GPU, and takes few launches and waits. Counted on the CUDA emulator."""

import numpy as np
import pytest

from gpusmo import SVC, SVR, MultiOutputSVR, SVCSearch
from gpusmo.devices import select_backend
from gpusmo.devices.cuda import backend as cuda_backend
from gpusmo.devices.cuda import transfer
from gpusmo.devices.cuda.tuning import H100
from gpusmo.gram.row_cache import RowCache
from gpusmo.qp.formulations import Formulation
from gpusmo.training import local_executor
from gpusmo.training.planner import plan_batches
from gpusmo.training.problem_set import ProblemSet, Variants
from tests.support import oracle
from tests.support.samples import compute_raw_values, make_blobs, make_task


def count_warm_call(rig, call):
    call()
    with rig.trace() as counts:
        call()
    return counts


@pytest.mark.parametrize("tol", [1e-3, 2e-4])
def test_only_the_support_vectors_entries_are_copied_to_the_host(
    rig, override_tuning, force_strategy, tol
):
    """At the lower `tol`, the worst-case bound on rounding does not prove convergence."""
    force_strategy(precision="float32")
    override_tuning(small_problem_size=64, entering_count=32, batch_entering_count=0)
    X, y = make_blobs(2400, 8, 4, spread=0.5)
    model = SVC(device="cuda", tol=tol, gamma=0.1)
    counts = count_warm_call(rig, lambda: model.fit(X, y))
    assert (oracle.compute_exact_kkt_gaps(model, X, y) <= model.kkt_gap_).all()
    assert model.kkt_gap_.max() <= tol
    one_array_bytes = 8 * 28 * 600  # of one value for each variable of each problem
    outer_iteration_count = counts.sum_events("launch reduce_kkt_final").calls
    stats_bytes = outer_iteration_count * 28 * 12 * 8
    assert counts.sum_events("copy to host").amount - stats_bytes < 2 * one_array_bytes
    assert counts.sum_events("wait").calls <= outer_iteration_count + 20


def test_a_batch_uploads_only_its_own_targets(rig, override_tuning):
    override_tuning(max_batch_variables=170)  # two problems, of 80 variables and their padding
    X, targets = np.random.default_rng(0).normal(size=(40, 3)), np.ones((40, 60))
    counts = count_warm_call(rig, lambda: MultiOutputSVR(device="cuda").fit(X, targets))
    assert counts.sum_events("copy to device").amount < 10 * targets.nbytes
    assert counts.sum_events("launch reduce_kkt_final").calls >= 30  # the number of batches


def test_a_fused_prediction_stays_within_cache_size(rig):
    X, y = make_blobs(60, features=30)
    model = SVC(device="cpu", cache_size=8).fit(X, y).set_params(device="cuda")
    model.predict(X)
    start_bytes = rig.get_used_bytes()
    rig.pop_peak_bytes()
    model.decision_function(np.tile(X, (1500, 1)))
    assert rig.pop_peak_bytes() - start_bytes <= 8 << 20


def test_all_class_pairs_share_one_batch_on_a_small_gpu():
    labels = np.repeat(np.arange(10), 6000)
    variants = Variants.from_grid(1, [1.0], [0.0])
    problem_set = ProblemSet.from_single_target(
        Formulation("c-svc", 1e-3), labels, 10, np.ones((1, 60000)), variants
    )
    assert len(plan_batches(problem_set, np.arange(45), H100, 3e-11, 2 << 30)) == 1


def test_class_pairs_whose_rows_are_recomputed_are_exact(gpu, force_tiled_path, solver_record):
    X, y = make_blobs(400, 5, 6, spread=3)
    model = SVC(device="cuda", cache_size=0.5).fit(X, y)
    assert solver_record.matrices == [RowCache]
    assert solver_record.precisions == ["float32"]
    assert oracle.compute_max_kkt_gap(model, X, y) <= model.tol


def test_a_search_copies_vectors_only_for_a_scorer_that_reads_them(device, monkeypatch):
    X, y = make_blobs(60, 3)
    read_vectors = local_executor.read_support_vectors
    read_models = []

    def record_read(backend, data, model):
        read_models.append(model)
        return read_vectors(backend, data, model)

    def score_vectors(model, X_test, y_test):
        return float(np.array_equal(model.support_vectors_, X[model.support_]))

    monkeypatch.setattr(local_executor, "read_support_vectors", record_read)
    SVCSearch([1], [0.1], cv=3, refit=False, device=device).fit(X, y)
    assert not read_models
    search = SVCSearch([1], [0.1], cv=3, scoring=score_vectors, device=device).fit(X, y)
    assert search.best_score_ == 1


@pytest.mark.parametrize("card", ["h100", "consumer"])
@pytest.mark.parametrize("estimator", [SVC, pytest.param(SVR, marks=pytest.mark.slow)])
def test_a_prediction_on_few_features_writes_no_tile(
    rig, override_tuning, force_strategy, estimator, card
):
    force_strategy(precision="float32")
    override_tuning(fused_prediction_rows=100, tile_values=1 << 14)
    rig.configure(card=card)
    X, y = make_task(estimator.__name__, 300)
    model = estimator(device="cpu", C=0.1).fit(X, y).set_params(device="cuda")
    counts = count_warm_call(rig, lambda: compute_raw_values(model, X))
    kernel_name = "add_radial_rows<double>" if card == "h100" else "add_radial_rows<float>"
    assert counts.sum_events(f"launch {kernel_name}").calls
    assert not counts.sum_events("launch gemm", "launch add_spans").calls
    expected = oracle.compute_exact_decision_values(model, X, X)
    assert np.abs(compute_raw_values(model, X) - expected).max() <= model.tol / 2


@pytest.mark.parametrize("layout", ["C", "F"])
@pytest.mark.parametrize("row_count", [3, 100, 1001])
def test_staged_uploads_convert_type_and_layout(gpu, monkeypatch, layout, row_count):
    monkeypatch.setattr(transfer, "BUFFER_BYTES", 10_000)
    monkeypatch.setattr(cuda_backend, "MIN_STAGED_BYTES", 0)
    monkeypatch.setattr(cuda_backend, "_staging_buffers", transfer.StagingBuffers())
    shape = row_count, 30_000 // row_count
    source = np.asarray(np.random.default_rng(0).random(shape), order=layout)
    backend = select_backend("cuda", None, 0, 0, None)
    with backend.activate_device():
        for dtype in np.float64, np.float32:
            actual = backend.to_host(backend.asarray(source, dtype))
            np.testing.assert_array_equal(actual, source.astype(dtype), strict=True)


def test_a_large_upload_comes_from_a_few_pinned_buffers(rig):
    backend = select_backend("cuda", None, 0, 0, None)
    pinned_bytes = rig.get_pinned_bytes()
    source = np.ones((12, transfer.BUFFER_BYTES), np.uint8)
    with backend.activate_device(), rig.trace() as counts:
        backend.upload_data(source)
    assert counts.sum_events("copy to device from pinned").amount == source.nbytes
    assert rig.get_pinned_bytes() - pinned_bytes <= 8 * transfer.BUFFER_BYTES
