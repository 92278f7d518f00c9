"""The settings that only the CPU has. `gpusmo.backend.tuning` has the others, and the notation."""

import platform
from dataclasses import dataclass

from gpusmo.backend import Tuning


@dataclass(frozen=True)
class CpuTuning(Tuning):
    max_narrow_features: int = 48  # up to this many, BLAS multiplies any data [letters-26]
    max_skip_zeros_density: float = 0.6  # the product skips the zeros of sparser data [mnist-60k]
    # Whether 16-bit integers multiply faster than floats [fashion-60k, genotypes-10k].
    has_fast_int16_products: bool = platform.machine() in ("x86_64", "AMD64")
