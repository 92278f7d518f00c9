import gc
import os
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from hypothesis import HealthCheck, settings

from gpusmo.backend import Backend, SolverStrategy
from gpusmo.devices.cpu.backend import CpuBackend
from gpusmo.devices.cpu.loop_selection import loop_selector
from gpusmo.devices.cuda.backend import CudaBackend
from gpusmo.training import resources
from tests import rig
from tests.rig.requirements import INSTALL_COMMAND
from tests.support.solver_record import record_solver
from tests.support.strict import StrictBackend

# ONNX Runtime and MLflow report their use to their makers unless these are set.
os.environ.update(ORT_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Enough for every test, and little enough for the host, from which the CUDA emulator takes it.
EMULATOR_MEMORY_BYTES = 4e9


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="run GPU tests on a real GPU, or fail them"
    )
    parser.addoption(
        "--require-rig", action="store_true", help="fail tests that lack the CUDA emulator or NVRTC"
    )
    parser.addoption(
        "--require-data", action="store_true", help="fail tests that lack their $GPUSMO_DATA files"
    )


def pytest_configure(config):
    loop_selector.use_compiled_loops()  # on small data too; test_numpy_path.py compares with NumPy
    # Hypothesis looks for references to its generator, and cannot see those that `gc.freeze` hides.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")
    config.addinivalue_line("markers", "gpu: runs on a real GPU, or else on the CUDA emulator")
    if not (
        config.getoption("--require-gpu") or rig.find_missing_requirement() or rig.has_real_gpu()
    ):
        rig.install()
        rig.configure(devices=0)  # so that device="auto" means the CPU outside the fixtures


def pytest_collection_finish():
    # The `rig` fixture collects garbage before each test, which then skips the imported modules.
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker("gpu")


@pytest.fixture
def gpu(request):
    """CuPy, on a real GPU or else on the CUDA emulator."""
    if request.config.getoption("--require-gpu"):
        if rig.is_installed() or not rig.has_real_gpu():
            pytest.fail("--require-gpu needs a real GPU, and NVIDIA's driver shows none.")
        yield import_module("cupy")
    elif rig.is_installed():
        rig.configure(memory=EMULATOR_MEMORY_BYTES, devices=1, card="h100")
        rig.reset()
        yield import_module("cupy")
        rig.configure(devices=0)
    elif rig.has_real_gpu():
        yield pytest.importorskip("cupy")
    else:
        _skip_unless_required(request, rig.find_missing_requirement())


@pytest.fixture
def nvrtc_program(request):
    """CuPy's class for a program that the real NVRTC compiles, which needs no GPU."""
    try:
        cupy = import_module("cupy")
        cupy.cuda.nvrtc.getVersion()  # which loads the library
    except (ImportError, RuntimeError):
        _skip_unless_required(request, f"This test needs CuPy and NVRTC: {INSTALL_COMMAND}")
    return cupy.cuda.compiler._NVRTCProgram


def _skip_unless_required(request, reason, option="--require-rig"):
    (pytest.fail if request.config.getoption(option) else pytest.skip)(reason)


@pytest.fixture
def real_gpu(gpu):
    """CuPy, for work that would take the CUDA emulator minutes."""
    if rig.is_installed():
        pytest.skip("This test is too large for the CUDA emulator.")
    return gpu


@pytest.fixture(name="rig")
def rig_fixture(request):
    """The module `tests.rig`, with one H100 and with no idle memory in CuPy's own pools."""
    if request.config.getoption("--require-gpu") or rig.has_real_gpu():
        pytest.skip("This test needs the CUDA emulator, which a real GPU disables.")
    cupy = request.getfixturevalue("gpu")
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    return rig


@pytest.fixture
def strict(monkeypatch):
    monkeypatch.setattr(resources, "select_backend", lambda *arguments: StrictBackend())


@pytest.fixture(params=["cpu", "strict", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """A value for `device=` that leads to each back end in turn."""
    if request.param != "cpu":
        request.getfixturevalue(request.param)
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def backend(device):
    selected = resources.select_backend(device, None, 0, 0, None)
    with selected.activate_device():
        yield selected


@pytest.fixture
def override_tuning(monkeypatch):
    """A function that sets fields of the `Tuning` of every back end."""

    def override_fields(**values):
        assert values.keys() <= vars(CpuBackend.tuning).keys() | vars(CudaBackend.tuning).keys()
        for backend_class in (Backend, CpuBackend, CudaBackend):
            tuning = backend_class.tuning
            fields = {name: value for name, value in values.items() if hasattr(tuning, name)}
            monkeypatch.setattr(backend_class, "tuning", replace(tuning, **fields))

    return override_fields


@pytest.fixture
def force_strategy(monkeypatch):
    """A function that sets fields of the `SolverStrategy` of every back end. Calls accumulate."""

    def force_options(**options):
        for name, value in options.items():
            assert value in get_args(get_type_hints(SolverStrategy)[name])
        monkeypatch.setattr(Backend, "strategy", replace(Backend.strategy, **options))

    return force_options


@pytest.fixture
def force_tiled_path(override_tuning, force_strategy):
    """Small data takes the path of large data: float32, many outer iterations, a row cache."""
    force_strategy(matrix="row_cache", precision="float32")
    override_tuning(
        small_problem_size=8,
        entering_count=16,
        batch_entering_count=0,
        tile_values=4096,
        max_fused_features=0,
    )


@pytest.fixture
def solver_record(monkeypatch):
    """A `SolverRecord` of all fits in this test."""
    return record_solver(monkeypatch)


@pytest.fixture(scope="session")
def data_directory(request):
    """The directory that `GPUSMO_DATA` names, with the real data sets that the repository lacks."""
    directory = Path(os.environ.get("GPUSMO_DATA") or os.devnull).expanduser().absolute()
    if not all((directory / name).is_dir() for name in ("mnist", "tables", "libsvm")):
        reason = "GPUSMO_DATA does not name a directory with mnist/, tables/ and libsvm/"
        _skip_unless_required(request, reason, "--require-data")
    return directory
