"""The CPU's product strategy for CSR rows."""

from typing import Any

from gpusmo.backend import TileTarget
from gpusmo.devices.cpu.loop_selection import load_numba_module
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.operand import Operand
from gpusmo.kernels.sparse_strategy import SparseStrategy

# Every product copies its right rows into panels. For the few left rows of a late outer iteration,
# that adds at least the cost of this many terms to each value [clicks-40k].
_PANEL_COPY_TERMS = 80


class CpuSparseProduct(SparseStrategy):
    def __init__(self, kernel: Kernel, profile: DataProfile) -> None:
        super().__init__(kernel, profile)
        self.fuses_store = kernel.is_gaussian and not self.uses_differences
        term_count = max(1, self.terms_per_value)
        self.speedup = term_count / (term_count + _PANEL_COPY_TERMS)

    def store_gaussian(self, left: Any, right: Operand, target: TileTarget) -> None:
        load_numba_module("rows").store_sparse_gaussian(left, right.packed, target)
