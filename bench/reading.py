"""Time and peak memory of reading a CSV file, against pandas: `python -m bench.reading`.

Each figure is the median over fresh processes, without their imports. The exit status is 1 if
a target is missed.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench.runner.timing import check_ratio, measure_variants
from gpusmo.io.readers.dataset import ReaderOptions
from gpusmo.io.readers.dataset_reader import read_dataset

# The targets, as multiples of pandas' time and memory for reading.
MAX_READ_TIME_RATIO = 1.5
MAX_READ_MEMORY_RATIO = 1.0
MAX_ENCODE_TIME_RATIO = 2.0


def make_mixed_table(rows: int) -> pd.DataFrame:
    """Return 30 columns: an ID, a date, a name, 19 of numbers, 7 of categories, and the label."""
    random = np.random.default_rng(0)
    days = pd.date_range("2020-01-01", periods=1500).astype(str)
    columns = {"id": np.arange(rows), "day": random.choice(days, rows)}
    columns["name"] = np.char.add("user-", random.integers(0, 100_000, rows).astype(str))
    for k in range(19):
        values = random.normal(0, 50, rows).round(3) if k < 12 else random.integers(0, 9999, rows)
        columns[f"x{k}"] = np.where(random.random(rows) < 0.02, np.nan, values) if k < 5 else values
    for k, count in enumerate([2, 2, 3, 4, 5, 8, 12]):
        columns[f"c{k}"] = random.choice([f"kind {chr(97 + n)}" for n in range(count)], rows)
    return pd.DataFrame(columns | {"label": random.choice(["no", "yes"], rows)})


def make_pixel_table(rows: int) -> pd.DataFrame:
    """Return 784 columns of bytes, a fifth of them not zero, and the label."""
    random = np.random.default_rng(0)
    pixels = random.integers(0, 256, (rows, 784), np.uint8) * (random.random((rows, 784)) < 0.2)
    return pd.DataFrame(pixels).add_prefix("pixel").assign(label=random.integers(0, 10, rows))


TABLES = {"mixed": (make_mixed_table, 1_000_000), "pixels": (make_pixel_table, 60_000)}


def _read_file(path: str) -> Any:
    return read_dataset(ReaderOptions(path))


def _read_and_encode(path: str) -> Any:
    data = _read_file(path)
    return data.schema.encoder.fit_transform(data.X)


def _prepare_call(read: Callable[[str], Any], path: Path) -> AbstractContextManager[Any]:
    return nullcontext(partial(read, str(path)))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES, nargs="?", default="mixed")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args(arguments)
    make_table, row_count = TABLES[options.table]
    readers = {"pandas.read_csv": pd.read_csv, "read": _read_file}
    if make_table is make_mixed_table:
        readers["read and encode"] = _read_and_encode
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        make_table(options.rows or row_count).to_csv(path, index=False)
        variants = {name: partial(_prepare_call, read, path) for name, read in readers.items()}
        pandas, read, *encode = measure_variants(variants, options.repeats).values()
    targets_met = [
        check_ratio("time to read", read.seconds, pandas.seconds, MAX_READ_TIME_RATIO),
        check_ratio("memory to read", read.added_mb, pandas.added_mb, MAX_READ_MEMORY_RATIO),
    ]
    targets_met += [
        check_ratio("time with encoding", result.seconds, pandas.seconds, MAX_ENCODE_TIME_RATIO)
        for result in encode
    ]
    return int(not all(targets_met))


if __name__ == "__main__":
    sys.exit(main())
