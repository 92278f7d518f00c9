"""The selection of a device, and the messages when a GPU is absent or broken."""

import os
import subprocess
import sys
import textwrap
from importlib.util import module_from_spec

import numpy as np
import pytest

from gpusmo import SVC
from gpusmo.devices import describe_gpus, device_selection, select_backend
from gpusmo.training.resources import ResourceEstimate
from tests.rig import build
from tests.support.samples import make_blobs


def make_failing_function(error):
    def raise_error(*arguments, **options):
        raise error

    return raise_error


@pytest.fixture
def select_device():
    """Return a function that names the device for a job, in a fresh copy of the module."""
    module = module_from_spec(device_selection.__spec__)
    device_selection.__spec__.loader.exec_module(module)

    def get_device_name(device, seconds=100, min_bytes=0, data_gpu=None):
        return module.select_backend(device, None, seconds, min_bytes, data_gpu).name

    return get_device_name


def test_a_short_job_does_not_wait_for_cuda_to_start(gpu, select_device):
    assert select_device("auto", 0.5) == "cpu"
    assert select_device("cuda", 0) == "cuda:0"
    assert [select_device("auto", 0.5), select_device("auto", 0.001)] == ["cuda:0", "cpu"]


def test_many_short_jobs_move_to_the_gpu_but_tiny_ones_do_not(gpu, select_device):
    assert {select_device("auto", 0.01) for _ in range(1000)} == {"cpu"}
    assert [select_device("auto", 0.6) for _ in range(5)] == ["cpu"] * 3 + ["cuda:0"] * 2


@pytest.mark.parametrize(("row_count", "name"), [(5000, "cpu"), (60_000, "cuda:0")])
def test_a_first_fit_of_the_size_of_mnist_takes_the_gpu(gpu, select_device, row_count, name):
    estimate = ResourceEstimate.for_fit(np.broadcast_to(np.float32(0), (row_count, 784)))
    assert select_device("auto", *estimate) == name


def run_python(code, **environment):
    command = [sys.executable, "-W", "always", "-c", textwrap.dedent(code)]
    environment = {k: v for k, v in (os.environ | environment).items() if v is not None}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process


def test_cupy_is_imported_only_for_a_job_that_benefits_from_a_gpu(tmp_path):
    (tmp_path / "cupy.py").write_text(
        "import sys; print('it was imported', file=sys.stderr); raise ImportError"
    )
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import gpusmo
        gpusmo.SVC().fit([[0], [1]], [0, 1]).predict([[2]])
        print("small jobs done", file=sys.stderr)
        gpusmo.devices.select_backend("auto", None, 100, 0, None)
    """
    before, after = run_python(code).stderr.split("small jobs done")
    assert "it was imported" not in before
    assert "it was imported" in after


@pytest.mark.slow
def test_the_gpu_works_with_no_writable_home(rig):
    code = """
        import gpusmo
        print(gpusmo.SVC(device="cuda").fit([[0], [1]], [0, 1]).device_)
    """
    cache_directory = str(build.get_cache_directory().parent)
    process = run_python(
        code, HOME="/dev/null", CUPY_CACHE_DIR=None, GPUSMO_RIG_CACHE=cache_directory
    )
    assert process.stdout == "cuda:0\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_warns_and_uses_the_cpu(gpu):
    code = """
        import os
        from gpusmo.devices import select_backend
        select_backend("cuda", None, 100, 0, None)
        if os.fork() == 0:
            print(select_backend("auto", None, 100, 0, None).name, flush=True)
            os._exit(0)
        os.wait()
        print(select_backend("auto", None, 100, 0, None).name)
    """
    process = run_python(code)
    assert process.stdout == "cpu\ncuda:0\n"
    assert "'spawn'" in process.stderr


def test_a_gpu_that_fails_later_is_reported(gpu, select_device, monkeypatch):
    select_device("cuda")
    runtime = gpu.cuda.runtime
    monkeypatch.setattr(runtime, "memGetInfo", make_failing_function(runtime.CUDARuntimeError(700)))
    with pytest.warns(RuntimeWarning, match="Using the CPU. A test of cuda:0 failed"):
        assert select_device("auto") == "cpu"


@pytest.mark.parametrize(("status", "cause"), [(35, "no NVIDIA driver"), (100, "sees no GPU")])
def test_a_missing_gpu_is_silent_unless_one_was_requested(
    gpu, select_device, monkeypatch, status, cause
):
    runtime = gpu.cuda.runtime
    monkeypatch.setattr(
        runtime, "getDeviceCount", make_failing_function(runtime.CUDARuntimeError(status))
    )
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: 0)
    assert select_device("auto") == "cpu"
    assert cause in describe_gpus()[0]
    with pytest.raises(RuntimeError, match=cause):
        select_device("cuda")


def test_the_real_cupy_reports_a_missing_driver(select_device):
    pytest.importorskip("cupy")
    if not describe_gpus()[0].startswith("No GPU"):
        pytest.skip("this machine has a GPU")
    assert select_device("auto") == "cpu"
    with pytest.raises(RuntimeError, match=r"device='cuda' cannot be used.*NVIDIA driver"):
        SVC(device="cuda").fit(*make_blobs(10))


def test_without_cupy_the_error_names_the_extra(select_device, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert select_device("auto") == "cpu"
    with pytest.raises(RuntimeError, match="cuda12"):
        select_device("cuda")


@pytest.mark.parametrize("failure", ["old driver", "late library"])
def test_a_broken_gpu_is_reported(gpu, select_device, monkeypatch, failure):
    runtime = gpu.cuda.runtime
    if failure == "old driver":
        monkeypatch.setattr(
            runtime, "getDeviceCount", make_failing_function(runtime.CUDARuntimeError(35))
        )
    else:
        monkeypatch.setattr(
            gpu, "asnumpy", make_failing_function(OSError("libnvrtc.so is missing"))
        )
    with pytest.warns(RuntimeWarning, match="driver 525|libnvrtc"):
        assert select_device("auto") == "cpu"
    with pytest.raises(RuntimeError, match=r"driver 525|libnvrtc"):
        select_device("cuda")


def test_data_larger_than_the_gpu_is_reported(rig, select_device):
    select_backend("cuda", None, 0, 0, None).reclaim_memory()
    rig.configure(memory=rig.get_used_bytes() + 1000)
    with pytest.warns(RuntimeWarning, match="Using the CPU"):
        assert select_device("auto", min_bytes=2000) == "cpu"
    with pytest.raises(MemoryError, match=r"needs 2,000 bytes on cuda:0, which has 1,000 free"):
        select_device("cuda", min_bytes=2000)


def test_invalid_devices_are_rejected(rig, select_device):
    with pytest.raises(RuntimeError, match="has 1 GPU"):
        select_device("cuda:1")
    with pytest.raises(ValueError, match="'gpu' is not one of"):
        select_device("gpu")
