"""Limits BLAS to one thread during a fit or prediction, and restores its limits afterwards.

threadpoolctl finds the libraries, but OpenBLAS and MKL are set through their own functions. Its
setters differ by version: from 3.8 the first thread that sets OpenBLAS owns the limit and other
threads' calls do nothing, and MKL's limit is process-wide in some versions only.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController


class _BlasLibrary(NamedTuple):
    get_limit: Callable[[], int]  # returns the limit in force in the calling thread
    swap_limit: Callable[[int], int]  # sets a limit, and returns the argument that undoes that
    is_thread_local: bool  # otherwise one limit holds for the whole process


def _bind_library(controller: Any) -> _BlasLibrary:
    """Return the functions that control the library behind one of threadpoolctl's controllers."""
    exports = controller.dynlib
    get_limit, set_limit = controller.get_num_threads, controller.set_num_threads
    is_thread_local = False
    if controller.internal_api == "mkl":
        return _BlasLibrary(get_limit, exports.MKL_Set_Num_Threads_Local, is_thread_local=True)
    if controller.internal_api == "openblas":
        if controller.threading_layer == "openmp" and hasattr(exports, "omp_set_num_threads"):
            get_limit, set_limit = exports.omp_get_max_threads, exports.omp_set_num_threads
            is_thread_local = True
        else:  # builds differ in the prefix and suffix of their symbols
            for symbol in controller.check_symbols:
                if "get_num_threads" in symbol and hasattr(exports, symbol):
                    get_limit = getattr(exports, symbol)
                    set_limit = getattr(exports, symbol.replace("get", "set"))

    def swap_limit(limit: int) -> int:
        previous_limit = get_limit()
        set_limit(limit)
        return previous_limit

    return _BlasLibrary(get_limit, swap_limit, is_thread_local)


class _ReentrantLimit:
    """Keeps `libraries` on one thread from the first `acquire` to the last `release`."""

    def __init__(self, libraries: list[_BlasLibrary]) -> None:
        self._libraries = libraries
        self._holder_count = 0
        self._undo_arguments: list[int] = []
        self.previous_limits: list[int] = []  # of each library, before the first `acquire`

    def acquire(self) -> None:
        if not self._holder_count:
            self.previous_limits = [library.get_limit() for library in self._libraries]
            self._undo_arguments = [library.swap_limit(1) for library in self._libraries]
        self._holder_count += 1

    def release(self) -> None:
        self._holder_count -= 1
        if not self._holder_count:
            pairs = list(zip(self._libraries, self._undo_arguments, strict=True))
            for library, argument in reversed(pairs):  # since one library may wrap another
                library.swap_limit(argument)


class _ThreadLocalLimit(_ReentrantLimit, threading.local):
    """A `_ReentrantLimit` with a separate state in each thread."""


class BlasLimits:
    """The thread limits of the BLAS libraries that are loaded at its first use. Thread-safe."""

    def __init__(self, create_controller: Callable[[], Any] = ThreadpoolController) -> None:
        self._create_controller = create_controller
        self._lock = threading.Lock()
        self._limits: list[_ReentrantLimit] = []

    @contextmanager
    def limit_to_one_thread(self) -> Iterator[list[int]]:
        """Limit BLAS in the calling thread, and yield the limit that each library had before."""
        with self._lock:
            self._limits = self._limits or self._create_limits()
            for limit in self._limits:
                limit.acquire()
        try:
            yield [count for limit in self._limits for count in limit.previous_limits]
        finally:
            with self._lock:
                for limit in reversed(self._limits):
                    limit.release()

    def _create_limits(self) -> list[_ReentrantLimit]:
        controllers = self._create_controller().select(user_api="blas").lib_controllers
        libraries = [_bind_library(controller) for controller in controllers]
        return [
            _ReentrantLimit([library for library in libraries if not library.is_thread_local]),
            _ThreadLocalLimit([library for library in libraries if library.is_thread_local]),
        ]
