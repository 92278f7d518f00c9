"""Helpers for the modules and code that are loaded on first use."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType

_import_lock = threading.RLock()


@cache  # since the lock and `import_module` take microseconds, in every tile
def load_module(name: str) -> ModuleType:
    """Import the module `name`, one thread at a time.

    Numba, CuPy and scikit-learn have import cycles. When two threads enter such a package by
    different modules, Python avoids a deadlock by giving one of them a half-initialised module.
    """
    with _import_lock:
        return import_module(name)


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Collect no cycles meanwhile. Importing and compiling create many objects, and free few."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
