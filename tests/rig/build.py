"""Compiling the device and its kernels with g++, through a cache on disk."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tests.rig.requirements import CUPY_PACKAGE

_NATIVE_DIRECTORY = Path(__file__).with_name("native")
_FLAGS = [
    "-std=c++17",
    "-O2",
    "-march=native",
    "-fPIC",
    "-fcf-protection=none",
    f"-I{_NATIVE_DIRECTORY}",
]
# CUDA fuses multiplies and adds, and its code puns types freely.
_KERNEL_FLAGS = ["-ffp-contract=fast", "-fno-strict-aliasing", "-fno-gnu-unique", "-w"]
_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\(.*?\)\s*)?(\w+)\s*\(")
_LINKAGE = re.compile(r'extern\s+"C"\s+(?=__global__)')
_DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+([\w ]+?)\s+(\w+)\[\];")
_SYNCHRONISATION = re.compile(r"__sync|__shfl|__ballot|__any_sync|__all_sync|cub::")
_FROM_CUPY = re.compile(r"#include [<\"]cupy/(carray|complex)")  # in all code that CuPy generates


@cache
def load_device_library() -> ctypes.CDLL:
    """Load the device with global symbols, for kernels and CuPy's Thrust and CUB to link to."""
    sources = sorted(map(str, _NATIVE_DIRECTORY.glob("*.cpp")))
    flags = ["-shared", "-fno-semantic-interposition"]
    name = f"device-{_compute_digest(*_read_sources('*.cpp'))}.so"
    library = ctypes.CDLL(str(_compile_cached(name, [*flags, *sources])), ctypes.RTLD_GLOBAL)
    library.rig_configure.argtypes = ctypes.c_int, ctypes.c_size_t, ctypes.c_int
    library.rig_record.argtypes = ctypes.c_char_p, ctypes.c_double, ctypes.c_double
    library.rig_totals.restype = ctypes.c_char_p
    library.rig_signature.argtypes = (ctypes.c_void_p,)
    library.rig_signature.restype = ctypes.c_char_p
    for function in library.rig_used_bytes, library.rig_pop_peak_bytes, library.rig_pinned_bytes:
        function.restype = ctypes.c_size_t
    return library


def compile_kernels(
    source: str, options: Sequence[str], expressions: Sequence[str]
) -> tuple[Path, dict[str, str]]:
    """Return a library of the CUDA `source`, and the symbol for each of `expressions`."""
    symbols = {expression: f"named{k}" for k, expression in enumerate(expressions)}
    entries = symbols or {name: name for name in _KERNEL.findall(source)}
    synchronises = "true" if _SYNCHRONISATION.search(source) else "false"
    is_shuffled = "false" if _FROM_CUPY.search(source) else "true"
    code = _DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)rig::dynamic_shared;", source)
    code = _LINKAGE.sub("", code) + "".join(
        f'\nextern "C" const rig::Kernel rig_kernel_{symbol} = '
        f'rig::Entry<{name}>::make_kernel("{name}", {synchronises}, {is_shuffled});'
        for name, symbol in entries.items()
    )
    defines = [option for option in options if option.startswith("-D")]
    name = _compute_digest(code, *defines) + ".so"
    flags = [
        *_get_kernel_flags(),
        *defines,
        "-include",
        str(_precompile_header()),
        "-shared",
        "-xc++",
        "-",
    ]
    return _compile_cached(name, flags, code), symbols


@cache
def _get_kernel_flags() -> list[str]:
    spec = find_spec("cupy")
    assert spec
    assert spec.origin
    return [*_KERNEL_FLAGS, f"-I{Path(spec.origin).parent / '_core' / 'include'}"]


@cache
def _precompile_header() -> Path:
    """Return a stub of `kernel.h`, which is beside its precompiled form."""
    stub = get_cache_directory() / "all.h"
    if not stub.exists():
        temporary_path = stub.with_suffix(f".{os.getpid()}")
        temporary_path.write_text("#include <kernel.h>\n")
        temporary_path.replace(stub)
    _compile_cached("all.h.gch", [*_get_kernel_flags(), "-xc++-header", str(stub)])
    return stub


@cache
def get_cache_directory() -> Path:
    root = os.environ.get("GPUSMO_RIG_CACHE", Path.home() / ".cache" / "gpusmo-rig")
    texts = _read_sources("*.*h")
    directory = Path(root) / _compute_digest(
        version(CUPY_PACKAGE), *_FLAGS[:-1], *_KERNEL_FLAGS, *texts
    )
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _read_sources(pattern: str) -> list[str]:
    return [path.read_text() for path in sorted(_NATIVE_DIRECTORY.rglob(pattern))]


def _compute_digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:20]


def _compile_cached(name: str, arguments: list[str], code: str = "") -> Path:
    target = get_cache_directory() / name
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=get_cache_directory()) as scratch:
            temporary_path = Path(scratch) / name
            command = ["g++", *_FLAGS, *arguments, "-o", str(temporary_path)]
            result = subprocess.run(command, input=code, text=True, capture_output=True)
            if result.returncode:
                raise RuntimeError(f"The CUDA emulator's g++ call failed.\n{result.stderr}\n{code}")
            temporary_path.replace(target)  # other processes see all of it or none
    return target
