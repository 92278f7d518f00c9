"""Numba's disk cache never runs outdated code, and its failures never fail a fit."""

import errno
import importlib
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile

from gpusmo.devices.cpu.jit import compute_fingerprint, jit_helper

PACKAGE = "cached_example"
SOURCES = {
    "__init__": "",
    "constants": "OFFSET, FACTOR = 1, 10\n",
    "inner": f"""
from gpusmo.devices.cpu.jit import jit
from {PACKAGE}.constants import FACTOR
@jit()
def multiply(x):
    return FACTOR * x
""",
    "outer": f"""
from gpusmo.devices.cpu.jit import jit
from {PACKAGE}.constants import OFFSET
from {PACKAGE}.inner import multiply
@jit()
def compute(x):
    return multiply(x) + OFFSET
""",
}
PRINT_FINGERPRINTS = """
import importlib, pkgutil, sys
from gpusmo.devices import cpu
from gpusmo.devices.cpu.jit import compute_fingerprint
names = [f"{cpu.__name__}.{module.name}" for module in pkgutil.iter_modules(cpu.__path__)]
names = [name for name in names if ".numba_" in name]
for name in names[::int(sys.argv[1])]:
    importlib.import_module(name)
print(*map(compute_fingerprint, names))
"""


def unload_package():
    for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
        del sys.modules[name]
    compute_fingerprint.cache_clear()


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    (directory := tmp_path / PACKAGE).mkdir()
    for name, source in SOURCES.items():
        (directory / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    yield directory
    unload_package()


def import_and_compute():
    """Import the package as a new process would. Return `compute(2)` and whether it was cached."""
    unload_package()
    compute = importlib.import_module(f"{PACKAGE}.outer").compute
    return compute(2), bool(compute.stats.cache_hits)


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def raise_disk_full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("module", "old", "new", "expected"),
    [("constants", "1,", "2,", 22), ("constants", "10", "20", 41), ("inner", "* x", "- x", 9)],
    ids=["constant", "constant of a callee", "callee"],
)
def test_a_change_in_another_file_is_compiled(package_directory, module, old, new, expected):
    assert import_and_compute() == (21, False)
    assert import_and_compute() == (21, True)
    replace_text(package_directory / f"{module}.py", old, new)
    assert import_and_compute() == (expected, False)
    assert import_and_compute() == (expected, True)


@pytest.mark.parametrize("method", ["_save_index", "_save_data"])
def test_a_full_disk_neither_raises_nor_runs_stale_code(package_directory, monkeypatch, method):
    assert import_and_compute() == (21, False)
    replace_text(package_directory / "constants.py", "1,", "2,")
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, method, raise_disk_full)
        assert import_and_compute() == (22, False)
    assert import_and_compute() == (22, False)
    assert import_and_compute() == (22, True)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_truncated_cache_file_is_replaced(package_directory, tmp_path, suffix):
    assert import_and_compute() == (21, False)
    for path in tmp_path.rglob(f"*.{suffix}"):
        path.write_bytes(path.read_bytes()[:40])
    assert import_and_compute() == (21, False)
    assert import_and_compute() == (21, True)


@pytest.mark.slow
def test_fingerprints_do_not_depend_on_the_process_or_the_order_of_imports():
    forward, backward = (
        subprocess.check_output([sys.executable, "-c", PRINT_FINGERPRINTS, step], timeout=120)
        for step in ("1", "-1")
    )
    assert len(set(forward.split())) > 3
    assert forward == backward


def test_a_caller_does_not_call_the_unoptimised_code_of_a_helper():
    @jit_helper
    def sum_powers(values):
        total = 0.0
        for value in values:
            total += np.sin(value) ** 3 + np.cos(value) ** 5 + np.tanh(value) ** 7
        return total

    caller = numba.njit(lambda values: sum_powers(values) + sum_powers(values[1:]))
    assert caller(np.zeros(3)) == 5
    lines = caller.inspect_llvm(caller.signatures[0]).splitlines()
    assert not [line for line in lines if " call " in line and "sum_powers" in line]
