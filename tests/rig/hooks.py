"""An import hook that connects CuPy to the emulated device.

CuPy takes CUDA's C functions from the `__pyx_capi__` tables of NVIDIA's Cython bindings. Those
entries are replaced, so all of CuPy's own code runs, except for its call to the compiler.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from time import process_time
from types import ModuleType
from typing import Any

from tests.rig import build
from tests.rig.device import apply_settings

_BINDINGS = [
    "cuda.bindings.cyruntime",
    "cuda.bindings.cydriver",
    "nvmath.bindings.cycublas",
    "nvmath.bindings.cycusolver",
    "nvmath.bindings.cycusolverDn",
    "nvmath.bindings.cycusparse",
]
_MAX_POISONED_BYTES = 16 << 20  # of one allocation; more would touch unused memory


def install() -> None:
    """Install the emulator in this process and its children. Call it before importing CuPy."""
    if is_installed():
        return
    if "cupy" in sys.modules:
        raise RuntimeError("rig.install() must come before the import of CuPy.")
    sys.meta_path.insert(0, _Finder)
    package = Path(__file__).parent
    paths = [str(package / "child"), str(package.parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def is_installed() -> bool:
    return _Finder in sys.meta_path


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "cupy" else None
        if spec and spec.origin and spec.submodule_search_locations:  # not a test's mock cupy.py
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        os.environ["CUPY_CI"] = "1"  # CuPy then does without the files of NVIDIA's libraries
        apply_settings()
        _replace_bindings()
        super().exec_module(module)
        module.cuda.compiler._compile_with_cache_cuda = _compile_module
        import_module("tests.rig.arguments").check_raw_modules(module)  # late: it imports NumPy
        if os.environ.get("GPUSMO_RIG_WATCH_POOL") != "0":
            _trace_pool(module)


def _replace_bindings() -> None:
    from tests.rig.libraries import CALLBACKS

    c_object, c_pointer = ctypes.py_object, ctypes.c_void_p
    get_signature = ctypes.PYFUNCTYPE(c_pointer, c_object)(("PyCapsule_GetName", ctypes.pythonapi))
    create_capsule = ctypes.PYFUNCTYPE(c_object, *[c_pointer] * 3)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    for binding in _BINDINGS:
        function_table = import_module(binding).__pyx_capi__
        for name, original in function_table.items():
            if function := CALLBACKS.get(name) or getattr(
                build.load_device_library(), f"rig_{name}", None
            ):
                function_table[name] = create_capsule(function, get_signature(original), None)


def _compile_module(
    source: str,
    options: Sequence[str],
    arch: str | None,
    backend: str,
    cooperative: bool,
    expressions: Sequence[str] | None,
    *ignored: Any,
    **keywords: Any,
) -> Any:
    start = process_time()
    path, symbols = build.compile_kernels(source, options, expressions or ())
    build.load_device_library().rig_record(b"compile", 0, process_time() - start)
    module = import_module("cupy").cuda.Module()
    module.load(bytes(path))
    module._set_mapping(symbols)
    return module


def _trace_pool(cupy: ModuleType) -> None:
    """Count the importing thread's pool allocations, and poison the blocks that it reuses."""

    def record_allocation(self: Any, *, mem_ptr: int, mem_size: int, **ignored: int) -> None:
        start = process_time()
        if mem_ptr:
            ctypes.memset(mem_ptr, 0xFF, min(mem_size, _MAX_POISONED_BYTES))
        build.load_device_library().rig_record(b"pool allocation", mem_size, process_time() - start)

    type(
        "PoolTracer", (cupy.cuda.MemoryHook,), {"malloc_postprocess": record_allocation}
    )().__enter__()
