"""The decorator that compiles the CPU's loops with Numba, and caches them on disk.

Numba invalidates a cached function only when its own file changes. But constants and functions from
other modules are compiled into it too, and pip leaves cache files behind in an upgrade. So the
cache files are named by a fingerprint of all those inputs.
"""

import inspect
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import joblib
import numba
import numpy as np
from llvmlite import binding
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from gpusmo.devices.cpu.background_compiler import background_compiler
from gpusmo.imports import pause_garbage_collector

_CONSTANT_TYPES = int, float, complex, str, bytes, tuple, np.ndarray, np.generic
_FINGERPRINT_LENGTH = 16
# No checks for division by zero, and no entry point for C.
_DEFAULT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


@cache
def compute_fingerprint(module_name: str) -> str:
    """Hash the source and constants of a module, and of those whose code it imports, transitively.

    Only modules of the same top-level package count. Call it once the module's imports have run.
    """
    package_name = module_name.partition(".")[0]
    module_names = [module_name]
    inputs: list[Any] = [numba.__version__]
    for name in module_names:  # the loop appends to this list
        module = sys.modules[name]
        inputs.append(Path(inspect.getfile(module)).read_bytes())
        for key, value in vars(module).items():
            if key.startswith("__"):
                continue
            if isinstance(value, _CONSTANT_TYPES):
                inputs.append((key, value))
                continue
            attribute = "__name__" if isinstance(value, ModuleType) else "__module__"
            origin = str(getattr(value, attribute, ""))
            if origin.partition(".")[0] == package_name and origin not in module_names:
                module_names.append(origin)
    return joblib.hash(inputs)[:_FINGERPRINT_LENGTH]


class _FingerprintedCacheImpl(CompileResultCacheImpl):
    """Puts the fingerprint in the file names, and not in the index's source stamp.

    Numba reuses the names of stale data files, and writes the index first. With a new stamp alone,
    a failed write would leave a valid index that refers to old code.
    """

    def __init__(self, function: Any) -> None:
        self._fingerprint = compute_fingerprint(function.__module__)
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return super().get_filename_base(f"{fullname}-{self._fingerprint}", abiflags)


class _DiskCache(FunctionCache):
    """A cache whose I/O errors, such as a full disk, only cost a compilation."""

    _impl_class = _FingerprintedCacheImpl

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._names = function.__module__, function.__name__

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # A read first imports Numba's implementations, which would delay `background_compiler`.
        has_index = os.path.exists(Path(self.cache_path, f"{self._impl.filename_base}.nbi"))
        overload = self._read_overload(signature, target_context) if has_index else None
        if overload is None and background_compiler.handle_cache_miss(*self._names):
            overload = self._read_overload(signature, target_context)
        return overload

    def _read_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except (OSError, EOFError, pickle.UnpicklingError):
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with suppress(OSError):
            try:
                super().save_overload(signature, compile_result)
            except (EOFError, pickle.UnpicklingError):  # a truncated index
                self.flush()
                super().save_overload(signature, compile_result)


class _LoopLibrary(JITCodeLibrary):
    """Only tidies each function, where Numba would optimise it before optimising its module."""

    def _optimize_functions(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration:
                passes = binding.create_new_function_pass_manager()
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
                passes.add_refprune_pass()
                passes.run(function, self.codegen._pass_builder())


class _HelperLibrary(_LoopLibrary):
    """Neither optimises a function nor generates its machine code. Each caller must inline it."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if not function.is_declaration and function.linkage == binding.Linkage.external:
                function.linkage = binding.Linkage.available_externally


class _LoopCompiler(Compiler):
    library_class = _LoopLibrary

    def compile_extra(self, function: Any) -> Any:
        library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        library.enable_object_caching()
        self.state.library = library
        with pause_garbage_collector():
            return super().compile_extra(function)


class _HelperCompiler(_LoopCompiler):
    library_class = _HelperLibrary


def jit(**options: Any) -> Callable[[Any], Any]:
    """Return `numba.njit(**options)`, without the GIL, and cached on disk where possible."""

    def compile_lazily(function: Any) -> Any:
        all_options = _DEFAULT_OPTIONS | options
        dispatcher = numba.njit(nogil=True, pipeline_class=_LoopCompiler, **all_options)(function)
        # These mean that no cache directory is writable, or that there is no source file.
        with suppress(RuntimeError, OSError):
            dispatcher._cache = _DiskCache(function)  # as `cache=True` does with Numba's own class
        return dispatcher

    return compile_lazily


def jit_helper(function: Any) -> Any:
    """Decorate a function that only compiled code calls. LLVM inlines it into each caller."""
    options: dict[str, Any] = _DEFAULT_OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return numba.njit(pipeline_class=_HelperCompiler, **options)(function)
