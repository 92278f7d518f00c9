"""Chooses between NumPy and the compiled loops, for the operations on which they agree bit for bit.

Those are the float64 operations, which are all that a small job needs. Such a job ends before Numba
could have loaded. The choice depends on the earlier jobs of the process, and the results do not.
"""

from types import ModuleType

from gpusmo.imports import load_module

# Importing Numba and reading its cache. Compiling takes several times as long, but only once.
_NUMBA_STARTUP_SECONDS = 1.0
# The unit costs of the array-API reference in NumPy [bench/startup.py].
_OPERATION_SECONDS = 1.5e-6
_VALUE_SECONDS = 5e-10


def estimate_numpy_seconds(operation_count: int, value_count: int) -> float:
    """Estimate `operation_count` array operations, each on `value_count` values."""
    return operation_count * (_OPERATION_SECONDS + value_count * _VALUE_SECONDS)


class LoopSelector:
    """Gives operations to NumPy until their estimated time adds up to that of loading Numba.

    Whatever jobs follow, that loses at most the loading time against the best choice in hindsight.
    There is no lock, since a lost update only delays the switch.
    """

    def __init__(self) -> None:
        self.remaining_seconds = _NUMBA_STARTUP_SECONDS
        self.is_compiled = False

    def should_use_numpy(self, operation_count: int, value_count: int) -> bool:
        """Record work, sized as for `estimate_numpy_seconds`. Return whether NumPy takes it."""
        if self.is_compiled:
            return False
        self.remaining_seconds -= estimate_numpy_seconds(operation_count, value_count)
        return self.remaining_seconds >= 0

    def use_compiled_loops(self) -> None:
        """Give no more work to NumPy in this process."""
        self.is_compiled = True


loop_selector = LoopSelector()


def load_numba_module(name: str) -> ModuleType:
    """Import `numba_<name>`. From then on, the compiled loops take all work."""
    loop_selector.use_compiled_loops()
    return load_module(f"gpusmo.devices.cpu.numba_{name}")
