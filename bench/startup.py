"""The time of `gpusmo train` in a fresh process: `python -m bench.startup`.

A small table is timed against a scikit-learn script, and the README's first command with an empty
Numba cache against itself with a full one. The exit status is 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sklearn.datasets import load_breast_cancer, load_iris

from bench.runner import peer_script
from bench.runner.timing import Variant, check_ratio, measure_variants

MAX_SMALL_TABLE_RATIO = 1.5  # of the scikit-learn script's time
MAX_COMPILE_RATIO = 0.5  # of the compile time of --baseline
TABLES = {"iris": load_iris, "breast-cancer": load_breast_cancer}
_README_COMMAND = ["-m", "gpusmo", "train", "mnist-5k", "-C", "10", "--gamma", "0.02"]
_CHECKOUT = Path(__file__).parents[1]


@contextmanager
def _prepare_process(
    arguments: list[str], checkout: Path, cache_directory: Path | None
) -> Iterator[Callable[[], Any]]:
    """Yield a call of Python with `arguments`. No `cache_directory` means an empty cache."""
    with tempfile.TemporaryDirectory() as directory:
        variables = {
            "NUMBA_CACHE_DIR": str(cache_directory or directory),
            "PYTHONPATH": str(checkout),
        }
        yield partial(
            subprocess.run,
            [sys.executable, *arguments],
            cwd=directory,
            env=os.environ | variables,
            capture_output=True,
            check=True,
        )


def _create_variants(
    name: str, arguments: list[str], checkout: Path, directory: Path
) -> dict[str, Variant]:
    """Return the variants with a cold and a warm cache, whose cache this fills."""
    warm = partial(_prepare_process, arguments, checkout, directory / name)
    with warm() as fill_cache:
        fill_cache()
    cold = partial(_prepare_process, arguments, checkout, None)
    return {f"{name}, cold": cold, f"{name}, warm": warm}


def measure_small_table(name: str, directory: Path, repeats: int) -> bool:
    """Time `gpusmo train` on the table `name`, and return whether it meets the target."""
    path = directory / f"{name}.csv"
    TABLES[name](as_frame=True).frame.rename(columns={"target": "label"}).to_csv(path, index=False)
    script = [peer_script.__file__, "600", "train", str(path), "model", "sklearn.svm", "{}"]
    command = ["-m", "gpusmo", "train", str(path), "-o", "model.gsmo"]
    variants: dict[str, Variant] = {
        f"{name}, scikit-learn": partial(_prepare_process, script, _CHECKOUT, None)
    }
    variants |= _create_variants(name, command, _CHECKOUT, directory)
    peer, cold, warm = measure_variants(variants, repeats).values()
    slowest_seconds = max(cold.seconds, warm.seconds)
    return check_ratio(
        f"{name}, cold or warm", slowest_seconds, peer.seconds, MAX_SMALL_TABLE_RATIO
    )


def measure_compilation(baseline: Path | None, directory: Path, repeats: int) -> bool:
    """Time the README's first command, and return whether it meets the target for `baseline`."""
    variants = _create_variants("mnist-5k", _README_COMMAND, _CHECKOUT, directory)
    if baseline is not None:
        variants |= _create_variants("baseline", _README_COMMAND, baseline.resolve(), directory)
    cold, warm, *baseline_results = measure_variants(variants, repeats).values()
    seconds = cold.seconds - warm.seconds
    print(f"compiling: {seconds:.3g} s")
    if not baseline_results:
        return True
    baseline_cold, baseline_warm = baseline_results
    baseline_seconds = baseline_cold.seconds - baseline_warm.seconds
    return check_ratio("time to compile", seconds, baseline_seconds, MAX_COMPILE_RATIO)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", choices=[*TABLES, "compile"], nargs="*", help="by default, all")
    parser.add_argument("--baseline", type=Path, help="a checkout whose compile time to halve")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory:
        targets_met = [
            measure_compilation(options.baseline, Path(directory), options.repeats)
            if job == "compile"
            else measure_small_table(job, Path(directory), options.repeats)
            for job in options.jobs or [*TABLES, "compile"]
        ]
    return int(not all(targets_met))


if __name__ == "__main__":
    sys.exit(main())
