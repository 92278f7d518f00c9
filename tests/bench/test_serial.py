"""The measurement of the serial fraction, on calls whose fractions are known."""

import hashlib
import sys
import threading
import time

import pytest

from bench.runner.serial_time import measure_serial_time
from bench.serial import list_thread_counts, main
from gpusmo.devices.cpu.thread_pool import open_thread_pool

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs per-thread timers")
BUFFER = bytes(1 << 22)


def repeat_for_cpu_seconds(function, seconds=0.15):
    deadline = time.thread_time() + seconds
    while time.thread_time() < deadline:
        function()


@needs_linux
def test_python_code_holds_the_gil_on_one_thread():
    result = measure_serial_time(lambda: repeat_for_cpu_seconds(lambda: sum(range(10_000))))
    assert result.gil_sample_count == result.sample_count > 5
    assert result.single_thread_seconds == pytest.approx(result.seconds, rel=0.2)


@needs_linux
def test_compiled_code_on_two_threads_is_not_serial():
    barrier = threading.Barrier(2, timeout=30)

    def hash_buffer(_):
        repeat_for_cpu_seconds(lambda: hashlib.sha256(BUFFER))  # which releases the GIL
        barrier.wait()

    with open_thread_pool(2) as pool:
        result = measure_serial_time(lambda: pool.map(hash_buffer, range(2)))
    assert result.gil_sample_count < 0.2 * result.sample_count
    assert result.single_thread_seconds < 0.5 * result.seconds


def test_thread_counts_double_up_to_the_core_count():
    assert list_thread_counts(1) == [1]
    assert list_thread_counts(12) == [1, 2, 4, 8, 12]
    assert list_thread_counts(16) == [1, 2, 4, 8, 16]


def test_an_unknown_workload_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["no-such-workload"])
    assert "no-such-workload" in capsys.readouterr().err
