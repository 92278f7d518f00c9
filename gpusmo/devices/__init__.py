"""The CPU and CUDA back ends, and device selection. Other packages see only `Backend`."""

from gpusmo.devices.array_interop import convert_like, is_on_gpu, to_numpy, unwrap_array
from gpusmo.devices.cpu.backend import CpuBackend
from gpusmo.devices.cpu.background_compiler import background_compiler
from gpusmo.devices.device_selection import describe_cpu, describe_gpus, select_backend

__all__ = [
    "CpuBackend",
    "background_compiler",
    "convert_like",
    "describe_cpu",
    "describe_gpus",
    "is_on_gpu",
    "select_backend",
    "to_numpy",
    "unwrap_array",
]
