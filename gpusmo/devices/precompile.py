"""The program that `cpu.background_compiler` starts. It fills Numba's cache, by using the loops."""

import gc
import os

import numpy as np

from gpusmo.backend import Entries
from gpusmo.devices.cpu.backend import CpuBackend
from gpusmo.devices.device_selection import solve_test_problem


def compile_solver_loops() -> None:
    """Run `solve_subproblem` and `add_rows` on float32 kernel values."""
    backend = CpuBackend(n_jobs=1)
    solve_test_problem(backend)
    indices = np.zeros((1, 1), np.int64)
    entries = Entries(np.ones((1, 1), np.float32), indices, indices)
    backend.add_rows(np.zeros((1, 1)), entries, np.ones((1, 1)))


if __name__ == "__main__":
    gc.disable()
    compile_solver_loops()
    os._exit(0)  # the parent is waiting, and the interpreter's cleanup is slow
