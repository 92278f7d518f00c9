"""BLAS thread limits when jobs overlap in long-lived threads, as in a server's pool."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from gpusmo.devices.cpu import thread_pool
from gpusmo.devices.cpu.blas import BlasLimits
from gpusmo.devices.cpu.thread_pool import open_thread_pool


def get_blas_limits():
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}


@pytest.fixture
def thread_runners():
    """Return two functions, each of which calls its argument in its own long-lived thread."""
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        yield [lambda call, pool=pool: pool.submit(call).result() for pool in (first, second)]


def run_overlapping_jobs(thread_runners, exit_order, get_limits):
    """Open a pool in each thread, close them in `exit_order`, and check the limits meanwhile."""
    jobs = [ExitStack(), ExitStack()]
    for run, job in zip(thread_runners, jobs, strict=True):
        pool = run(lambda job=job: job.enter_context(open_thread_pool(2)))
        assert run(lambda pool=pool: pool.map(lambda _: get_limits(), [0, 1])) == [{1}, {1}]
    for index in exit_order:
        assert thread_runners[index](get_limits) == {1}
        thread_runners[index](jobs[index].close)


@pytest.mark.parametrize("exit_order", [(0, 1), (1, 0)])
def test_the_limits_of_the_installed_blas_are_restored(thread_runners, exit_order, monkeypatch):
    if get_blas_limits() in (set(), {1}):
        pytest.skip("BLAS has one thread here, or cannot be controlled")
    monkeypatch.setattr(thread_pool, "_BLAS_LIMITS", BlasLimits())  # finds all loaded libraries
    all_runners = [*thread_runners, lambda call: call()]
    expected = [run(get_blas_limits) for run in all_runners]
    run_overlapping_jobs(thread_runners, exit_order, get_blas_limits)
    assert [run(get_blas_limits) for run in all_runners] == expected

    def count_workers_under_user_limit():
        with threadpool_limits(1), open_thread_pool(None) as pool:
            return pool.max_workers

    assert [run(count_workers_under_user_limit) for run in all_runners] == [1, 1, 1]
    assert [run(get_blas_limits) for run in all_runners] == expected


class FakeMkl(threading.local):
    """MKL's two functions. A thread-local limit other than 0 overrides the process's limit of 8."""

    local_limit = 0

    def MKL_Get_Max_Threads(self):
        return self.local_limit or 8

    def MKL_Set_Num_Threads_Local(self, limit):
        previous_limit, self.local_limit = self.local_limit, limit
        return previous_limit


@pytest.mark.parametrize("exit_order", [(0, 1), (1, 0)])
def test_thread_local_limits_are_restored(thread_runners, exit_order, monkeypatch):
    mkl = FakeMkl()
    library = SimpleNamespace(
        internal_api="mkl",
        dynlib=mkl,
        get_num_threads=mkl.MKL_Get_Max_Threads,
        set_num_threads=None,
    )
    controller = SimpleNamespace(select=lambda user_api: SimpleNamespace(lib_controllers=[library]))
    monkeypatch.setattr(thread_pool, "_BLAS_LIMITS", BlasLimits(lambda: controller))
    thread_runners[1](lambda: mkl.MKL_Set_Num_Threads_Local(3))
    run_overlapping_jobs(thread_runners, exit_order, lambda: {mkl.MKL_Get_Max_Threads()})
    assert [run(lambda: mkl.local_limit) for run in thread_runners] == [0, 3]
