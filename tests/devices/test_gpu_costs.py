"""The number of launches on a GPU, and how the tuning follows its attributes."""

import numpy as np
import pytest
from scipy import sparse

import gpusmo
from gpusmo import SVC, SVCSearch
from gpusmo.backend import ceil_div
from gpusmo.devices import select_backend
from tests.support.oracle import compute_kernel_matrix, compute_max_kkt_gap
from tests.support.samples import ESTIMATOR_NAMES, compute_raw_values, make_blobs, make_task

CASES = {
    "rbf": (lambda X: X, {}),
    "linear": (lambda X: X, {"kernel": "linear"}),
    "poly": (lambda X: X, {"kernel": "poly", "degree": 7, "coef0": 1, "gamma": 0.001}),
    "bytes": (lambda X: np.abs(10 * X).astype(np.uint8), {}),
    "large-range columns": (
        lambda X: np.repeat(1e6 * X[:, :30].round(), 2, axis=1),
        {"gamma": 1.0},
    ),
    "sparse": (lambda X: sparse.hstack([X[:, :4], sparse.eye(len(X), 9000)], "csr"), {}),
    "precomputed": (lambda X: X @ X.T, {"kernel": "precomputed"}),
}


@pytest.mark.filterwarnings("ignore:With gamma")
@pytest.mark.parametrize(
    ("case", "class_count"),
    [
        *((case, 2) for case in CASES),
        ("rbf", 100),
        *(pytest.param(case, 100, marks=pytest.mark.slow) for case in CASES if case != "rbf"),
    ],
)
def test_one_row_takes_at_most_40_launches(rig, case, class_count):
    X, y = make_blobs(1200, class_count, 60, spread=12)
    convert, options = CASES[case]
    X = convert(X)
    model = SVC(probability=True, random_state=0, device="cpu", tol=0.1, **options).fit(X, y)
    for method in model.predict, model.decision_function, model.predict_proba:
        model.device = "cpu"
        expected = method(X[:1])
        model.device = "cuda"
        method(X[1:2])  # the first call also prepares the model
        with rig.trace() as counts:
            actual = method(X[:1])
        assert 0 < counts.sum_events("launch").calls <= 40
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_no_reduction_is_compiled_from_cub_templates(rig, force_tiled_path):
    with rig.trace() as counts:
        for name in ESTIMATOR_NAMES:
            X, y = make_task(name, 90, 3, 60)
            compute_raw_values(getattr(gpusmo, name)(device="cuda", tol=0.1).fit(X, y), X)
        X, y = make_blobs(1500, 4)
        model = SVC(probability=True).fit(X, y).set_params(device="cuda")
        model.predict(X)
        model.predict_proba(X)
    assert counts.sum_events("launch").calls > 100
    assert [name for name in counts.events if "_cub_" in name] == []


@pytest.mark.parametrize("case", ["rbf", "sparse"])
def test_probabilities_and_searches_match_the_cpu(gpu, case):
    X, y = make_blobs(150, 3, spread=2)
    X = CASES[case][0](X)
    cpu, cuda = (
        SVCSearch([1, 10], [0.1], cv=3, probability=True, random_state=0, device=device).fit(X, y)
        for device in ("cpu", "cuda")
    )
    assert cuda.best_estimator_.device_ == "cuda:0"
    scores = [search.cv_results_["mean_test_score"] for search in (cpu, cuda)]
    np.testing.assert_allclose(*scores, atol=1.1 / len(y))
    np.testing.assert_allclose(cuda.predict_proba(X), cpu.predict_proba(X), atol=5e-3)


def create_backend(rig, card, memory):
    rig.configure(card=card, memory=memory)
    return select_backend("cuda", None, 0, 0, None)


def test_float64_is_not_negligible_on_a_consumer_gpu(rig):
    h100 = create_backend(rig, "h100", 80e9).tuning
    consumer = create_backend(rig, "consumer", 4e9).tuning
    assert h100.is_trivial(4000**2, 784)
    assert not consumer.is_trivial(2000**2, 784)
    assert consumer.feature_seconds > h100.feature_seconds
    assert 8 * consumer.tile_values <= 4e9 / 32 < 8 * h100.tile_values


@pytest.mark.parametrize("card", ["h100", "consumer"])
def test_the_duration_of_a_launch_is_bounded_for_the_whole_batch(rig, gpu, card):
    backend = create_backend(rig, card, 4e9)
    multiprocessor_count = gpu.cuda.Device().attributes["MultiProcessorCount"]
    for problem_count, thread_count in (1, 512), (45, 512), (5000, 256), (200_000, 256):
        resident_blocks = multiprocessor_count * 1024 // thread_count
        step_count = backend.get_pair_step_limit(problem_count, 1024) * ceil_div(
            problem_count, resident_blocks
        )
        assert 0.1 < step_count * backend.tuning.pair_step_seconds <= 0.2


def test_cupy_tf32_does_not_reach_the_kernel(rig, gpu, force_tiled_path, monkeypatch):
    X, y = make_blobs(200, features=30, spread=6)
    linalg = gpu._core._routines_linalg
    monkeypatch.setenv("CUPY_TF32", "1")
    gpu._core.set_compute_type(np.float32, linalg.COMPUTE_TYPE_TF32)  # CuPy reads it only once
    try:
        float32_rows = gpu.asarray(X, np.float32)
        assert np.abs((float32_rows @ float32_rows.T).get() - X @ X.T).max() > 0.01
        model = SVC(device="cuda", C=100).fit(X, y)
        actual = model.decision_function(X)
    finally:
        gpu._core.set_compute_type(np.float32, linalg.COMPUTE_TYPE_DEFAULT)
    assert compute_max_kkt_gap(model, X, y) <= model.kkt_gap_[0] + 1e-9
    expected = compute_kernel_matrix(model, X, model.support_vectors_, X) @ model.dual_coef_[0]
    np.testing.assert_allclose(actual, expected + model.intercept_, rtol=0, atol=1e-6)
