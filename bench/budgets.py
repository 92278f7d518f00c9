"""The default `cache_size` against smaller ones: `python -m bench.budgets [WORKLOAD...]`.

Each fit has a fresh process, with the code warm and the memory cold. The exit status is 1 if the
default is over 10% slower than another size.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from sklearn.base import clone

from bench.runner.timing import check_ratio, measure_variants
from bench.workloads import WORKLOADS

MAX_SLOWDOWN = 1.1
CACHE_SIZES = None, 200, 1000
_DEFAULT_WORKLOADS = ["mnist-60k", "mnist-60k-zero", "mnist-60k-even", "a9a", "text-20k"]
_DEFAULT_WORKLOADS += ["series-20k", "nu-poly-15k", "free-50k"]
_WARM_UP_ROWS = 3000


@contextmanager
def _prepare_fit(name: str, cache_size: int | None) -> Iterator[Callable[[], Any]]:
    data = WORKLOADS[name].load()
    model = WORKLOADS[name].create_estimator(device="cpu", cache_size=cache_size)
    clone(model).fit(data.X[:_WARM_UP_ROWS], data.y[:_WARM_UP_ROWS])
    yield partial(model.fit, data.X, data.y)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=_DEFAULT_WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    targets_met = []
    for name in options.workloads:
        variants = {
            f"{name}, cache_size={size}": partial(_prepare_fit, name, size) for size in CACHE_SIZES
        }
        default, *others = measure_variants(variants, options.repeats).values()
        min_seconds = min(other.seconds for other in others)
        targets_met.append(check_ratio(name, default.seconds, min_seconds, MAX_SLOWDOWN))
    return int(not all(targets_met))


if __name__ == "__main__":
    sys.exit(main())
