"""The CPU's thread pool, and the division of loops into its tasks."""

import threading
import time
import weakref
from itertools import pairwise

import numpy as np
import pytest

from gpusmo.devices.cpu.backend import CpuBackend
from gpusmo.devices.cpu.task_ranges import split_evenly, split_guided
from gpusmo.devices.cpu.thread_pool import open_thread_pool

TIMEOUT_SECONDS = 30


@pytest.mark.parametrize("thread_count", [1, 2, 3, 16])
def test_nested_calls_return_every_result_on_at_most_max_workers_threads(thread_count):
    outer_threads = set()

    def compute_cell(value):
        time.sleep(1e-4 * (value % 3))
        return value

    def compute_row(row):
        outer_threads.add(threading.get_ident())
        return pool.map(compute_cell, range(7 * row, 7 * row + 7))

    with open_thread_pool(thread_count) as pool:
        rows = pool.map(compute_row, range(40))
    np.testing.assert_array_equal(rows, np.arange(280).reshape(40, 7))
    assert len(outer_threads) <= thread_count  # each of them has a memory budget


@pytest.mark.parametrize("busy_item", [0, 1])
def test_threads_without_items_help_with_a_nested_call(busy_item):
    outer_barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    inner_barrier = threading.Barrier(4, timeout=TIMEOUT_SECONDS)

    def run_item(item):
        outer_barrier.wait()
        return pool.map(lambda _: inner_barrier.wait(), range(4)) if item == busy_item else None

    with open_thread_pool(4) as pool:
        assert sorted(pool.map(run_item, range(2))[busy_item]) == [0, 1, 2, 3]


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
def test_an_error_in_a_nested_call_reaches_the_outermost_caller(error_type):
    started_items = []

    def run_inner_item(item):
        started_items.append(item)
        time.sleep(1e-3)
        if item == 2:
            raise error_type("item 2")

    with open_thread_pool(3) as pool, pytest.raises(error_type, match="item 2"):
        pool.map(lambda _: pool.map(run_inner_item, range(5)), range(1000))
    assert len(started_items) < 100


def test_a_finished_call_does_not_keep_its_items_alive():
    with open_thread_pool(3) as pool:
        arrays = [np.zeros(3) for _ in range(8)]
        reference = weakref.ref(arrays[0])
        pool.map(lambda _: time.sleep(1e-3), arrays)
        del arrays
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while reference() is not None and time.monotonic() < deadline:
            time.sleep(1e-3)
        assert reference() is None


@pytest.mark.parametrize("split", [split_evenly, split_guided])
def test_task_ranges_partition_the_loop(split):
    rng = np.random.default_rng(0)
    for _ in range(300):
        length, value_count = (int(10 ** rng.uniform(0, power)) for power in (6, 11))
        ranges = split(length, value_count, int(rng.choice([1, 2, 16, 64])))
        assert (ranges[0][0], ranges[-1][1]) == (0, length)
        assert all(start < stop for start, stop in ranges)
        assert all(first[1] == second[0] for first, second in pairwise(ranges))


@pytest.mark.parametrize("thread_count", [2, 16, 64])
def test_a_long_loop_has_tasks_for_all_threads(thread_count):
    lengths = [stop - start for start, stop in split_guided(200_000, 1 << 31, thread_count)]
    assert 2 * thread_count <= len(lengths) <= 8 * thread_count
    assert max(lengths[-thread_count:]) <= 200_000 / thread_count / 10


@pytest.mark.parametrize("shape", [(1, 900, 900), (3, 500, 500), (3, 0, 0)])
def test_grown_blocks_have_the_old_corner_and_zeros(shape):
    blocks = np.random.default_rng(0).random(shape, np.float32)
    size = max(0, shape[1] - 10)
    expected = np.zeros((shape[0], 1000, 1000), np.float32)
    expected[:, :size, :size] = blocks[:, :size, :size]
    backend = CpuBackend(3)
    with backend.activate_device():
        np.testing.assert_array_equal(backend.grow_blocks(blocks, size, 1000), expected)


def test_an_interrupt_that_leaves_the_lock_held_does_not_block_the_pool():
    def interrupt_with_lock(_):
        pool._lock.acquire(timeout=TIMEOUT_SECONDS)  # as `with` does, before its block is entered
        raise KeyboardInterrupt

    with open_thread_pool(3) as pool, pytest.raises(KeyboardInterrupt):
        pool.map(interrupt_with_lock, range(3))
