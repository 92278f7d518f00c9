"""One problem on one Dask worker and on two, each with one thread: `python -m bench.sharding`.

It also reports the traffic and the workers' memory, and times small fits with and without a client.
The exit status is 1 if a target is missed.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import dask.array
import psutil
from distributed import Client, LocalCluster
from sklearn.base import clone

from bench.runner.timing import check_ratio, measure_variants
from bench.workloads import WORKLOADS
from gpusmo.devices.cpu.loop_selection import loop_selector

MIN_SPEEDUP = 1.6
MAX_SMALL_FIT_SLOWDOWN = 1.1  # which allows for noise
_WARM_UP_ROWS = 3000
_SMALL_FIT_COUNT = 300
_OPTIONS = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@contextmanager
def _start_client(worker_count: int) -> Iterator[Client]:
    with LocalCluster(n_workers=worker_count, **_OPTIONS) as cluster, Client(cluster) as client:
        yield client


def _get_resident_mb() -> int:
    return round(psutil.Process().memory_info().rss / 1e6)


@contextmanager
def _prepare_fit(
    name: str, worker_count: int, as_dask_array: bool = False
) -> Iterator[Callable[[], Any]]:
    data = WORKLOADS[name].load()
    model = WORKLOADS[name].create_estimator(device="cpu")
    X, y = data.X, data.y
    with _start_client(worker_count) as client:
        # A Dask array is always sharded, so this loads the code on every worker.
        clone(model).fit(dask.array.from_array(X[:_WARM_UP_ROWS]), y[:_WARM_UP_ROWS])
        if as_dask_array:
            X = dask.array.from_array(X, (len(X) // 16, -1)).persist()
        bytes_before = psutil.net_io_counters().bytes_sent
        yield partial(model.fit, X, y)
        sent_mb = (psutil.net_io_counters().bytes_sent - bytes_before) / 1e6
        resident_mb = list(client.run(_get_resident_mb).values())
    print(f"KKT gap {model.kkt_gap_.max():.1e}; {sent_mb:.0f} MB sent; worker MB: {resident_mb}")


@contextmanager
def _prepare_small_fits(has_client: bool) -> Iterator[Callable[[], Any]]:
    loop_selector.use_compiled_loops()  # so that no timed fit loads Numba
    data = WORKLOADS["heart"].load()
    model = WORKLOADS["heart"].create_estimator().fit(data.X, data.y)
    with _start_client(2) if has_client else nullcontext():
        yield lambda: [model.fit(data.X, data.y) for _ in range(_SMALL_FIT_COUNT)]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="table-200k")
    parser.add_argument("--dask-array", action="store_true", help="give two workers X as one")
    options = parser.parse_args(arguments)
    variants = {
        "one worker": partial(_prepare_fit, options.workload, 1),
        "two workers": partial(_prepare_fit, options.workload, 2, options.dask_array),
        "small fits, no client": partial(_prepare_small_fits, False),
        "small fits, with a client": partial(_prepare_small_fits, True),
    }
    one, two, without_client, with_client = measure_variants(variants, repeats=1).values()
    targets_met = [
        check_ratio("two workers' time", two.seconds, one.seconds, 1 / MIN_SPEEDUP),
        check_ratio(
            "small fits", with_client.seconds, without_client.seconds, MAX_SMALL_FIT_SLOWDOWN
        ),
    ]
    return int(not all(targets_met))


if __name__ == "__main__":
    sys.exit(main())
