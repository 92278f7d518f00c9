"""Fits and predictions under limits on address space, free memory, `cache_size` and time."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from gpusmo import SVC, NuSVC, OneClassSVM
from gpusmo.devices import CpuBackend
from gpusmo.training import subsample
from tests.support.oracle import compute_max_kkt_gap
from tests.support.samples import make_blobs

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce it")
MEGABYTE = 1 << 20


def run_python(code):
    """Run `code` in a new interpreter, and return the words that it prints."""
    return subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300).split()


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@linux_only
@pytest.mark.slow
def test_a_first_fit_under_ulimit_raises_until_the_libraries_fit_the_address_space():
    """The full kernel matrix would take 256 MB, and Numba is not yet imported."""
    *mentions_ulimit, fit_score, search_score = run_python("""
import resource, numpy, psutil
from gpusmo import SVC, SVCSearch
X = numpy.random.default_rng(0).normal(size=(8000, 10))
y = X[:, 0] > 0
mapped_bytes = psutil.Process().memory_info().vms
for megabytes in 20, 120, 240, 360:
    limit = mapped_bytes + (megabytes << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    try:
        print(SVC().fit(X, y).score(X, y))
    except MemoryError as error:
        print("ulimit" in str(error))
print(SVCSearch([1, 10], [0.1], cv=2).fit(X[:4000], y[:4000]).score(X, y))
""")
    assert mentions_ulimit == ["True"] * 3
    assert min(float(fit_score), float(search_score)) > 0.95


@linux_only
def test_a_prediction_avoids_numba_if_that_exceeds_the_address_space(tmp_path):
    X, y = make_blobs(3000, spread=5)
    model = SVC().fit(X, y)
    (tmp_path / "model").write_bytes(pickle.dumps((model, X, model.decision_function(X))))
    (error,) = run_python(f"""
import pickle, resource, psutil
model, X, expected = pickle.load(open({str(tmp_path / "model")!r}, "rb"))
limit = psutil.Process().memory_info().vms + (60 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(abs(model.decision_function(X) - expected).max())
""")
    assert float(error) <= model.tol


@pytest.mark.parametrize("class_count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_fit_adapts_if_free_memory_falls_after_it_has_planned(monkeypatch, class_count):
    """Nearly all variables are free, so the working set's block would grow to the full matrix."""
    psutil = pytest.importorskip("psutil")
    X, y = make_blobs(2500 * class_count, class_count, 30, spread=8)
    expected = SVC(C=100, gamma=0.002, n_jobs=1).fit(X, y)
    monkeypatch.setattr("gpusmo.gram.arena._CHUNK_BYTES", MEGABYTE)
    initial_bytes = psutil.Process().memory_info().rss
    used_bytes = []

    def get_free_bytes(self):
        used_bytes.append(psutil.Process().memory_info().rss - initial_bytes)
        return 2 << 30 if len(used_bytes) <= 2 else max(0, 40 * MEGABYTE - used_bytes[-1])

    monkeypatch.setattr(CpuBackend, "get_free_bytes", get_free_bytes)
    actual = SVC(C=100, gamma=0.002, n_jobs=1).fit(X, y)
    assert len(used_bytes) > 2
    assert max(used_bytes) < 40 * MEGABYTE
    np.testing.assert_allclose(actual.dual_objective_, expected.dual_objective_, rtol=1e-4)


@pytest.mark.parametrize("allocator_name", ["empty", "zeros"])
def test_a_fit_whose_allocations_fail_gives_the_same_model(monkeypatch, allocator_name):
    X, y = make_blobs(2000, 2, 40, spread=8)
    expected = SVC(C=10).fit(X, y)
    allocate = getattr(CpuBackend, allocator_name)
    failed_shapes = []

    def allocate_if_small(self, shape, dtype):
        if np.prod(shape) > 300_000:
            failed_shapes.append(shape)
            raise MemoryError
        return allocate(self, shape, dtype)

    monkeypatch.setattr(CpuBackend, allocator_name, allocate_if_small)
    actual = SVC(C=10, cache_size=15).fit(X, y)
    assert failed_shapes
    assert compute_max_kkt_gap(actual, X, y) <= actual.tol
    np.testing.assert_allclose(actual.dual_objective_, expected.dual_objective_, rtol=1e-4)


def test_many_classes_take_little_memory_beyond_cache_size():
    X = np.random.default_rng(0).normal(size=(700, 4))
    y = np.arange(700) % 350
    SVC().fit(X, y % 20).predict(X)  # compiling allocates too
    peak_bytes = measure_peak_bytes(lambda: SVC(cache_size=10).fit(X, y).predict(X[:100]))
    assert peak_bytes < 10 * MEGABYTE + 250 * (350 * 349 // 2)


def test_probabilities_stay_within_cache_size():
    X, y = make_blobs(1200, 60, 10)
    SVC(probability=True).fit(X[:400], y[:400] % 2).predict_proba(X)
    model = SVC(probability=True, cache_size=10, n_jobs=1)
    assert measure_peak_bytes(lambda: model.fit(X, y).predict_proba(X[:300])) < 15 * MEGABYTE


@pytest.mark.parametrize("estimator_class", [OneClassSVM, NuSVC])
def test_with_no_time_for_the_first_gradient_a_subsample_is_fitted(monkeypatch, estimator_class):
    # Without a deadline for the subsample, the result is independent of this machine's speed.
    monkeypatch.setattr(subsample, "_MIN_SUBSAMPLE_SECONDS", np.inf)
    X = np.random.default_rng(0).normal(size=(120_000, 10))
    y = X[:, 0] > 0
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = estimator_class(nu=0.5, max_time=1e-9, n_jobs=1, device="cpu").fit(X, y)
    assert len(model.support_) <= 1000
    assert model.kkt_gap_[0] == np.inf
    if estimator_class is NuSVC:
        assert model.score(X[:3000], y[:3000]) > 0.95
    else:
        assert (model.predict(X[:3000]) < 0).mean() == pytest.approx(0.5, abs=0.08)
