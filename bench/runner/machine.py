"""The hardware, its float32 matrix-product rate, and the versions in use."""

import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import psutil

_PACKAGES = re.compile(r"gpusmo|numpy|scipy|numba|scikit-learn(-intelex)?|(cupy|cuml)(-cu\w+)?")


@dataclass(frozen=True)
class Hardware:
    """What a row ran on. `gflops` is the rate of the GPU if there is one here, else the CPU's."""

    cpu: str
    cores: int
    memory_gb: float
    gflops: float
    gpu: str | None = None


def describe_host() -> Hardware:
    gflops = _measure_gflops(np, 2048, wait=lambda: None)
    return Hardware(
        _get_cpu_name(), joblib.cpu_count(), psutil.virtual_memory().total / 1e9, gflops
    )


def describe_gpu(device: str) -> tuple[str, float]:
    """Return the name and the rate of "cuda" or "cuda:N"."""
    import cupy

    with cupy.cuda.Device(int(device.partition(":")[2] or 0)) as card:
        name = cupy.cuda.runtime.getDeviceProperties(card.id)["name"].decode()
        return name, _measure_gflops(cupy, 8192, wait=card.synchronize)


def get_versions() -> dict[str, str]:
    installed = {d.name: d.version for d in metadata.distributions() if _PACKAGES.fullmatch(d.name)}
    return {"python": platform.python_version(), **dict(sorted(installed.items()))}


def _get_cpu_name() -> str:
    # On Linux, platform.processor() gives at most the architecture.
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


def _measure_gflops(xp: Any, size: int, wait: Callable[[], None]) -> float:
    A = xp.random.default_rng(0).random((2, size, size), dtype=xp.float32)
    out = xp.empty_like(A[0])
    seconds = []
    for _ in range(5):
        wait()
        start = time.perf_counter()
        xp.matmul(A[0], A[1], out=out)
        wait()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) / 1e9
