"""The CUDA emulator: it runs the real CuPy with no GPU, and counts the calls to the device.

README.md in this directory explains its use and its limits.
"""

from tests.rig.counts import Counts, trace
from tests.rig.device import (
    configure,
    copy_untraced,
    get_pinned_bytes,
    get_used_bytes,
    pop_peak_bytes,
    reset,
)
from tests.rig.hooks import install, is_installed
from tests.rig.requirements import find_missing_requirement, has_real_gpu

__all__ = [
    "Counts",
    "configure",
    "copy_untraced",
    "find_missing_requirement",
    "get_pinned_bytes",
    "get_used_bytes",
    "has_real_gpu",
    "install",
    "is_installed",
    "pop_peak_bytes",
    "reset",
    "trace",
]
