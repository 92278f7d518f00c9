"""The command line compiles some loops in a second process, and never depends on it."""

import os
import subprocess
import sys
from unittest.mock import Mock

import joblib
import pytest

from gpusmo.devices.cpu.background_compiler import BackgroundCompiler

PRODUCT_LOOP = "gpusmo.devices.cpu.numba_sparse", "_fill_quads"
DELEGATED_LOOP = "gpusmo.devices.cpu.numba_loops", "add_rows"
TRAIN_AND_COUNT_MISSES = """
import joblib
from gpusmo.cli import app
joblib.cpu_count = lambda **options: 2
app("train mnist-5k --limit 1500 --device cpu".split(), standalone_mode=False)
from gpusmo.devices.cpu.numba_loops import add_rows
from gpusmo.devices.cpu.numba_operations import solve_subproblem
for loop in add_rows, solve_subproblem:
    assert loop.stats.cache_hits and not loop.stats.cache_misses, loop
"""


@pytest.fixture
def start_process(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    monkeypatch.setattr(subprocess, "Popen", popen := Mock())
    return popen


def test_one_process_starts_and_is_awaited(start_process):
    compiler = BackgroundCompiler()
    with compiler.allow_process(None):
        assert not compiler.handle_cache_miss(*PRODUCT_LOOP)
        assert not compiler.handle_cache_miss(*PRODUCT_LOOP)
        start_process.return_value.wait.assert_not_called()
        assert compiler.handle_cache_miss(*DELEGATED_LOOP)
        assert not compiler.handle_cache_miss(*DELEGATED_LOOP)
    start_process.assert_called_once()


def test_no_process_starts_unless_it_is_allowed_and_useful(start_process):
    compiler = BackgroundCompiler()
    compiler.handle_cache_miss(*PRODUCT_LOOP)
    with compiler.allow_process(n_jobs=1):
        compiler.handle_cache_miss(*PRODUCT_LOOP)
    with compiler.allow_process(None):
        assert not compiler.handle_cache_miss(*DELEGATED_LOOP)
        compiler.handle_cache_miss(*PRODUCT_LOOP)
    start_process.assert_not_called()


def test_the_process_ends_with_the_command(start_process):
    compiler = BackgroundCompiler()
    with compiler.allow_process(None):
        compiler.handle_cache_miss(*PRODUCT_LOOP)
    start_process.return_value.kill.assert_called_once()


def test_a_process_that_cannot_start_is_no_error(start_process):
    start_process.side_effect = OSError
    compiler = BackgroundCompiler()
    with compiler.allow_process(None):
        compiler.handle_cache_miss(*PRODUCT_LOOP)
        assert not compiler.handle_cache_miss(*DELEGATED_LOOP)


@pytest.mark.slow
def test_the_process_compiles_the_signatures_that_a_fit_uses(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", TRAIN_AND_COUNT_MISSES]
    subprocess.run(command, env=environment, check=True, timeout=300)
