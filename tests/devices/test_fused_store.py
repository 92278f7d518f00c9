"""`store_gaussian` against the separate product, `exp` and store that it replaces."""

import numpy as np
import pytest
import sklearn.svm
from sklearn.metrics.pairwise import rbf_kernel

from gpusmo import SVC
from gpusmo.devices.cpu import task_ranges
from gpusmo.devices.cpu.backend import CpuBackend
from gpusmo.devices.cpu.thread_pool import ThreadPool
from gpusmo.gram import tiles
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.local_evaluator import LocalKernelEvaluator
from gpusmo.kernels.formula import RBF

ROW_COUNT = 1500
GAMMA = 0.004
SPANS = [(3, 402), (402, 403), (618, 1499)]  # no edge is a multiple of a quad or a tile


def compute_matrices(X, thread_count):
    """Return some rows, the full matrix and a block, each with its expected value."""
    rng = np.random.default_rng(1)
    backend = CpuBackend(thread_count)
    with backend.activate_device():
        evaluator = LocalKernelEvaluator(backend, RBF(gamma=GAMMA), X, np.arange(ROW_COUNT))
        assert evaluator.get_product_strategy(np.float32).fuses_store
        batch = BatchSamples(evaluator, SPANS)
        source = tiles.TileSource(batch, np.float32, 1 << 30)
        samples = rng.permutation(len(batch))[:601]
        slots = rng.permutation(len(samples))
        rows = np.full((len(samples), len(batch)), np.nan, np.float32)
        source.write_rows(samples, rows, slots)
        full = np.full((len(batch) + 1,) * 2, np.nan, np.float32)
        source.write_full_matrix(full, caches_span_blocks=False)
        block = source.compute_block(samples[None, :70], samples[None, 70:103])[0]
    assert np.isnan(full[-1]).all()
    assert np.isnan(full[:, -1]).all()
    K = rbf_kernel(X[batch.samples].astype(np.float64), gamma=GAMMA)
    expected_block = K[np.ix_(samples[:70], samples[70:103])]
    return [(rows[slots], K[samples]), (full[:-1, :-1], K), (block, expected_block)]


@pytest.mark.parametrize("thread_count", [1, 5])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_fused_tiles_equal_separate_ones(monkeypatch, is_quantized, thread_count):
    rng = np.random.default_rng(0)
    X = 3 * rng.random((ROW_COUNT, 301)) * (rng.random((ROW_COUNT, 301)) < 0.4)
    X = (X.round() if is_quantized else X).astype(np.float32)
    separate = compute_matrices(X, thread_count)
    monkeypatch.setattr(tiles, "_MIN_FUSED_STORE_SAMPLES", 0)
    for (actual, expected), (separate_values, _) in zip(
        compute_matrices(X, thread_count), separate, strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
        np.testing.assert_array_equal(actual, separate_values)


@pytest.mark.parametrize("matrix", ["full", "row_cache"])
def test_a_fit_does_not_depend_on_which_threads_are_idle(monkeypatch, force_strategy, matrix):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=2400)
    X = (rng.integers(4, size=(len(y), 120)) + (y[:, None] == np.arange(120) % 3)).astype(np.uint8)
    force_strategy(matrix=matrix)
    monkeypatch.setattr(tiles, "_MIN_FUSED_STORE_SAMPLES", 0)
    monkeypatch.setattr(task_ranges, "_MIN_TASK_VALUES", 1 << 16)
    models = []
    for idle_count in (0, 7):
        monkeypatch.setattr(ThreadPool, "idle_count", idle_count)
        models.append(SVC(gamma=0.01, n_jobs=3, device="cpu").fit(X, y))
    np.testing.assert_array_equal(models[0].dual_coef_, models[1].dual_coef_)
    expected = sklearn.svm.SVC(gamma=0.01, decision_function_shape="ovo").fit(X, y)
    np.testing.assert_allclose(models[0].intercept_, expected.intercept_, atol=2e-3)
    np.testing.assert_array_equal(models[0].predict(X[:200]), expected.predict(X[:200]))
