"""Data that is larger than the GPU's memory."""

import numpy as np
import pytest

import gpusmo
from gpusmo import SVC
from gpusmo.training.distributed.streaming import StreamedRows
from tests.support.oracle import compute_exact_kkt_gaps
from tests.support.samples import compute_raw_values, make_blobs, make_task


@pytest.fixture
def requests(monkeypatch):
    """The method name of each pass over the streamed shards."""
    method_names = []
    call_shards = StreamedRows.call_shards

    def record_request(self, method_name, *arguments):
        method_names.append(method_name)
        return call_shards(self, method_name, *arguments)

    monkeypatch.setattr(StreamedRows, "call_shards", record_request)
    return method_names


def project_to_800_features(X):
    return X @ np.random.default_rng(0).normal(size=(X.shape[1], 800))


def limit_gpu_to_half(rig, X):
    """Leave free memory for half of `X`, and return the bytes that are already in use."""
    SVC(device="cuda").fit(*make_blobs(20))
    rig.configure(memory=rig.get_used_bytes() + X.nbytes // 2)
    return rig.get_used_bytes()


# These give few support vectors, since an active set on so small a GPU has only 64 samples.
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SVC", {}),
        pytest.param("SVR", {"epsilon": 0.5}, marks=pytest.mark.slow),
        pytest.param("NuSVC", {"nu": 0.05}, marks=pytest.mark.slow),
        pytest.param("NuSVR", {"nu": 0.05}, marks=pytest.mark.slow),
        pytest.param("OneClassSVM", {"nu": 0.05}, marks=pytest.mark.slow),
    ],
)
def test_data_twice_the_size_of_the_gpu_gives_the_same_model(
    rig, force_strategy, requests, name, options
):
    force_strategy(precision="float32")
    if name != "SVC":  # tiny tiles on emulated tensor cores are slow
        rig.configure(card="consumer")
    X, y = make_task(name, 1200, features=2) if "SVR" in name else make_blobs(1200, spread=0.5)
    X = project_to_800_features(X)
    model = getattr(gpusmo, name)(device="cpu", **options)
    expected = compute_raw_values(model.fit(X, y), X)
    initial_bytes = limit_gpu_to_half(rig, X)
    model.set_params(device="cuda").fit(X, y)
    assert model.device_ == "cuda:0"
    assert rig.get_used_bytes() == initial_bytes
    assert "compute_product" in requests
    assert compute_exact_kkt_gaps(model, X, y).max() <= model.kkt_gap_.max() + 1e-9
    assert model.kkt_gap_.max() <= model.tol
    actual = compute_raw_values(model.set_params(device="cpu"), X)
    np.testing.assert_allclose(actual, expected, atol=5e-3)


@pytest.mark.slow
def test_many_classes_can_be_streamed(rig, requests):
    X, y = make_blobs(1200, 3, features=3, spread=0.3)
    X = project_to_800_features(X)
    expected = compute_raw_values(SVC(device="cpu").fit(X, y), X)
    limit_gpu_to_half(rig, X)
    model = SVC(device="cuda").fit(X, y)
    assert requests
    actual = compute_raw_values(model.set_params(device="cpu"), X)
    np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_auto_streams_only_if_that_is_estimated_to_beat_the_cpu(
    rig, override_tuning, requests, monkeypatch
):
    X, y = make_blobs(1200, spread=0.3)
    X = project_to_800_features(X)
    limit_gpu_to_half(rig, X)
    monkeypatch.setattr("gpusmo.devices.device_selection._TINY_SECONDS", 0)
    with pytest.warns(RuntimeWarning, match="Using the CPU"):
        assert SVC().fit(X, y).device_ == "cpu"
    assert not requests
    override_tuning(
        upload_byte_seconds=1e-15, outer_iteration_seconds=1e-12
    )  # the costs of streaming
    assert SVC().fit(X, y).device_ == "cuda:0"
    assert requests
