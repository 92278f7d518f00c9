"""Selects the device for a fit or a prediction."""

import re
import threading
import warnings

import numpy as np

from gpusmo.backend import Backend
from gpusmo.devices.cpu.backend import CpuBackend
from gpusmo.devices.cuda.backend import CudaBackend
from gpusmo.devices.cuda.runtime import (
    BrokenGpuError,
    NoGpuError,
    count_gpus,
    describe_gpu,
    get_current_gpu,
)
from gpusmo.qp.problem import Problems
from gpusmo.solver.operations import SubproblemCriteria, WorkingSetIndices
from gpusmo.solver.operations_factory import create_solver_operations
from gpusmo.solver.state import SolverState

_DEVICE_PATTERN = re.compile(r"auto|cpu|cuda(:\d+)?")

# Both are estimates, in seconds of one CPU core. A job shorter than the first ends before a GPU has
# finished the launches of ten outer iterations.
_TINY_SECONDS = 0.03
# Importing CuPy, creating a context and loading cuBLAS. Compiling is not counted: it is cached on
# disk, and so paid once.
_CUDA_STARTUP_SECONDS = 2.0


class _GpuUsage:
    """The state of device selection in this process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.cpu_seconds = 0.0  # of the jobs that a GPU would have taken, had CUDA been running
        self.verified_gpus: set[int] = set()  # those that have passed `solve_test_problem`

    def should_use_gpu(self, cpu_seconds: float) -> bool:
        """Record a job of `cpu_seconds`, and return whether a GPU should take it.

        CUDA starts once the CPU's jobs add up to its startup time. Whatever jobs follow, that loses
        at most the startup time against the best choice in hindsight.
        """
        if cpu_seconds < _TINY_SECONDS:
            return False
        self.cpu_seconds += cpu_seconds
        return bool(self.verified_gpus) or self.cpu_seconds >= _CUDA_STARTUP_SECONDS


_usage = _GpuUsage()


def select_backend(
    device: str, n_jobs: int | None, cpu_seconds: float, min_gpu_bytes: int, data_gpu: int | None
) -> Backend:
    """Return the back end for the user's `device` and `n_jobs`.

    The job takes about `cpu_seconds` on one core, and needs `min_gpu_bytes` free on a GPU.
    `data_gpu` is the index of the GPU that holds its data, if any.
    """
    if not isinstance(device, str) or not _DEVICE_PATTERN.fullmatch(device):
        raise ValueError(f"device={device!r} is not one of 'auto', 'cpu', 'cuda' and 'cuda:N'.")
    if device == "cpu":
        return CpuBackend(n_jobs)
    if device == "auto" and data_gpu is None and not _usage.should_use_gpu(cpu_seconds):
        return CpuBackend(n_jobs)
    index = int(device.removeprefix("cuda:")) if ":" in device else data_gpu
    try:
        return _create_cuda_backend(index, min_gpu_bytes)
    except (NoGpuError, BrokenGpuError, MemoryError) as error:
        if device != "auto":
            message = f"device={device!r} cannot be used. {error} device='cpu' needs no GPU."
            raise type(error)(message) from error.__cause__
        if not isinstance(error, NoGpuError):
            warnings.warn(f"Using the CPU. {error}", RuntimeWarning, stacklevel=2)
        return CpuBackend(n_jobs)


def describe_cpu() -> str:
    """Return the default thread count and the free memory, as a line of text."""
    backend = CpuBackend()
    with backend.activate_device():
        return f"{backend.thread_count} thread(s), {backend.get_free_bytes() / 2**30:.1f} GiB free"


def describe_gpus() -> list[str]:
    """Return a line of text for each GPU, or the reason why none is used."""
    try:
        gpu_count = count_gpus()
    except (NoGpuError, BrokenGpuError) as error:
        return [f"No GPU is used. {error}"]
    lines = []
    for index in range(gpu_count):
        description = describe_gpu(index)
        try:
            _create_cuda_backend(index, 0)
            status = "It works."
        except (BrokenGpuError, MemoryError) as error:
            status = str(error)
        lines.append(f"cuda:{index}: {description}. {status}")
    return lines


def _create_cuda_backend(index: int | None, min_bytes: int) -> CudaBackend:
    """Return a verified back end with `min_bytes` free, on GPU `index` or else the current one."""
    gpu_count = count_gpus()
    if index is not None and index >= gpu_count:
        raise NoGpuError(f"This machine has {gpu_count} GPU(s), numbered from 0.")
    try:
        index = get_current_gpu() if index is None else index
        backend = CudaBackend(index)
        if min_bytes > backend.get_free_bytes():
            backend.reclaim_memory()
        free_bytes = backend.get_free_bytes()
        if min_bytes <= free_bytes:
            with _usage.lock:
                if index not in _usage.verified_gpus:
                    solve_test_problem(backend)
                    _usage.verified_gpus.add(index)
            return backend
    except MemoryError as error:
        raise MemoryError(f"cuda:{index} has too little free memory to start on.") from error
    except Exception as error:  # cuBLAS and NVRTC load late, and fail in many ways
        cause = f"{type(error).__name__}: {error}"
        raise BrokenGpuError(f"A test of cuda:{index} failed: {cause}.") from error
    raise MemoryError(
        f"It needs {min_bytes:,} bytes on {backend.name}, which has {free_bytes:,} free."
    )


def solve_test_problem(backend: Backend) -> None:
    """Solve the linear SVM of the points +1 and -1. Raise if the coefficients are not +-1/2."""
    tol = np.array([1e-3])
    problems = Problems(  # the third variable is padding
        samples=np.array([[0, 1, -1]]),
        linear=np.array([[-1.0, 1.0, 0.0]]),
        lower=np.array([[0.0, -1.0, 0.0]]),
        upper=np.array([[1.0, 0.0, 0.0]]),
        initial_coef=np.zeros((1, 3)),
        group=np.zeros((1, 3), np.int8),
        group_count=1,
        tol=tol,
    )
    criteria = SubproblemCriteria(
        thresholds=np.zeros((1, 1)), tolerance=tol, max_iterations=np.array([10])
    )
    with backend.activate_device():
        state = SolverState(backend, problems, np.zeros(1))
        points = backend.asarray([[1, 0], [-1, 0]], np.float32)
        working_set = WorkingSetIndices(backend.asarray([[[0, 1]], [[-1, -1]]], np.int64))
        block = (points @ points.T)[None]
        create_solver_operations(backend).solve_subproblem(state, working_set, block, criteria)
        coef = backend.to_host(state.coef)[0, :].tolist()
        if coef != [0.5, -0.5, 0]:
            raise ArithmeticError(f"the coefficients are {coef}, and not [0.5, -0.5, 0.0]")
