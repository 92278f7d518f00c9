"""Compiles the solver's loops in a second process, while this one compiles the packed product.

Numba compiles one function at a time in a process. The loops come back through its disk cache, and
any that the other process has not delivered are compiled here as usual. Only the command line turns
this on, since a library cannot assume that `sys.executable` is Python, or that it may use a core.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import joblib

_DELEGATED_LOOPS = {"solve_subproblem", "add_rows"}  # `gpusmo.devices.precompile` compiles these
# A fit that has to compile these has enough other work to outlast the start of a process.
_PRODUCT_MODULE = "gpusmo.devices.cpu.numba_sparse"
_TIMEOUT_SECONDS = 60


class BackgroundCompiler:
    def __init__(self) -> None:
        self._can_start = False
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def allow_process(self, n_jobs: int | None) -> Iterator[None]:
        """Let the fits within start the process, if `n_jobs` and the host have a second core."""
        self._can_start = n_jobs != 1 and joblib.cpu_count() > 1
        try:
            yield
        finally:
            self._can_start = False
            self._stop_process()

    def handle_cache_miss(self, module_name: str, function_name: str) -> bool:
        """Start or await the process. Return whether the function may be in the cache by now.

        The caller holds Numba's compiler lock.
        """
        if function_name in _DELEGATED_LOOPS:
            self._can_start = False
            if self._process is not None:
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_TIMEOUT_SECONDS)
                self._stop_process()
                return True
        elif self._can_start and module_name == _PRODUCT_MODULE:
            self._can_start = False
            self._start_process()
        return False

    def _start_process(self) -> None:
        with suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gpusmo.devices.precompile"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # the same packages
            )

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()  # Numba renames a cache file only once it is complete
            process.wait()


background_compiler = BackgroundCompiler()
