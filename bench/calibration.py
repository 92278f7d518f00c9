"""Held-out log loss of multiclass probabilities, and their cost: `python -m bench.calibration`.

gpusmo is compared with itself at a temperature of 1, which is LIBSVM's method, and with
`CalibratedClassifierCV`. The exit status is 1 if a target is missed.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

from bench.datasets.real import Dataset, load_images
from gpusmo import SVC, OneVsRestSVC
from gpusmo.devices.cpu.loop_selection import loop_selector
from gpusmo.training import calibration

MAX_LOSS_RATIO = 1.02
MAX_CONFIDENCE_ERROR = 0.05  # between mean confidence and accuracy, in most cases
MAX_TIME_RATIO = 1.3
_ROWS_PER_CLASS = 10, 30, 100  # on average, in the training set
_MAX_TRAINING_FRACTION = 0.7
_MAX_TEST_ROWS = 1000
_FOLD_COUNT = 5
_TIMING_REPEATS = 7
_PEER_OPTIONS = [
    {"method": "sigmoid", "ensemble": True},
    {"method": "sigmoid", "ensemble": False},
    {"method": "temperature", "ensemble": False},
]

type Table = tuple[np.ndarray, np.ndarray]  # X and y


def load_bundled_tables() -> dict[str, Table]:
    """Return the multiclass sets that need no download."""
    iris, wine, mnist = load_iris(), load_wine(), load_images("mnist-5k")
    return {
        "iris": (scale(iris.data), iris.target),
        "wine": (scale(wine.data), wine.target),
        "digits": load_digits(return_X_y=True),
        "mnist-5k": (mnist.X, mnist.y),
    }


def split_table(table: Table, rows_per_class: int, seed: int) -> Dataset:
    """Return a stratified split, in which every class of the test rows has training rows."""
    X, y = table
    train_size = rows_per_class * len(np.unique(y))
    X_train, X_test, y_train, y_test = train_test_split(
        X, y, train_size=train_size, stratify=y, random_state=seed
    )
    test_indices = np.flatnonzero(np.isin(y_test, y_train))[:_MAX_TEST_ROWS]
    return Dataset(X_train, y_train, X_test[test_indices], y_test[test_indices])


@contextmanager
def disable_temperature() -> Iterator[None]:
    with (
        patch.object(calibration, "fit_one_vs_one_temperature", lambda *_: 1.0),
        patch.object(calibration, "fit_one_vs_rest_temperature", lambda *_: 1.0),
    ):
        yield


def score_estimator(estimator: Any, data: Dataset) -> tuple[float, float]:
    """Fit `estimator`, and return its log loss, and its mean confidence minus its accuracy."""
    probabilities = estimator.fit(data.X, data.y).predict_proba(data.X_test)
    accuracy = np.mean(estimator.classes_[probabilities.argmax(axis=1)] == data.y_test)
    loss = log_loss(data.y_test, probabilities, labels=estimator.classes_)
    return loss, probabilities.max(axis=1).mean() - accuracy


def score_split(estimator: Any, data: Dataset) -> list[tuple[float, float]]:
    """Return the scores of `estimator`, then without its temperature, then those of the peers."""
    scores = [score_estimator(estimator, data)]
    with disable_temperature():
        scores.append(score_estimator(estimator, data))
    uncalibrated = clone(estimator).set_params(probability=False)
    fold_count = min(_FOLD_COUNT, int(np.unique_counts(data.y).counts.min()))
    for options in _PEER_OPTIONS:
        peer = CalibratedClassifierCV(uncalibrated, cv=fold_count, **options)
        scores.append(score_estimator(peer, data) if fold_count > 1 else (np.inf, np.nan))
    return scores


def iterate_cases(tables: dict[str, Table]) -> Iterator[tuple[str, Table, int]]:
    """Yield a label, the table and the rows per class, for each size that a table allows."""
    for name, (X, y) in tables.items():
        for rows_per_class in _ROWS_PER_CLASS:
            if rows_per_class * len(np.unique(y)) <= _MAX_TRAINING_FRACTION * len(y):
                yield f"{name}, {rows_per_class}", (X, y), rows_per_class


def compare_losses(estimator: Any, tables: dict[str, Table], split_count: int) -> bool:
    """Print the means over `split_count` splits, and return whether they meet the targets."""
    print("Log loss, and (mean confidence - accuracy). The peer is the best of three.")
    print(f"{'Set, rows per class':<22}{'gpusmo':>16}{'T = 1':>16}{'Peer':>16}{'Ratio':>8}")
    loss_ratios, confidence_errors = [], []
    for label, table, rows_per_class in iterate_cases(tables):
        splits = [split_table(table, rows_per_class, seed) for seed in range(split_count)]
        scaled, unscaled, *peers = np.mean([score_split(estimator, data) for data in splits], 0)
        best_peer = min(peers, key=lambda scores: scores[0])
        loss_ratios.append(scaled[0] / min(unscaled[0], best_peer[0]))
        confidence_errors.append(abs(scaled[1]))
        cells = [f"{loss:.3f} ({error:+.2f})" for loss, error in (scaled, unscaled, best_peer)]
        row = "".join(cell.rjust(16) for cell in cells)
        print(f"{label:<22}{row}{loss_ratios[-1]:8.2f}", flush=True)
    calibrated_count = sum(error <= MAX_CONFIDENCE_ERROR for error in confidence_errors)
    print(f"Largest ratio: {max(loss_ratios):.3f}; the target is {MAX_LOSS_RATIO}.")
    print(f"Confidence within {MAX_CONFIDENCE_ERROR}: {calibrated_count} of {len(loss_ratios)}.")
    return max(loss_ratios) <= MAX_LOSS_RATIO and 2 * calibrated_count > len(loss_ratios)


def time_fit(estimator: Any, data: Dataset) -> float:
    start_time = perf_counter()
    estimator.fit(data.X, data.y)
    return perf_counter() - start_time


def compare_times(estimator: Any, tables: dict[str, Table]) -> bool:
    """Print the best times of alternating fits, and return whether they meet the target."""
    print(f"{'Set, rows per class':<22}{'Fit, ms':>16}{'T = 1':>16}{'Ratio':>8}")
    time_ratios = []
    for label, table, rows_per_class in iterate_cases(tables):
        data = split_table(table, rows_per_class, 0)
        scaled = unscaled = np.inf
        for _ in range(_TIMING_REPEATS):
            scaled = min(scaled, time_fit(estimator, data))
            with disable_temperature():
                unscaled = min(unscaled, time_fit(estimator, data))
        time_ratios.append(scaled / unscaled)
        print(f"{label:<22}{1e3 * scaled:16.1f}{1e3 * unscaled:16.1f}{time_ratios[-1]:8.2f}")
    print(f"Largest ratio: {max(time_ratios):.2f}; the target is {MAX_TIME_RATIO}.")
    return max(time_ratios) <= MAX_TIME_RATIO


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="more sets: .npz with scaled X, and y")
    parser.add_argument("--one-vs-rest", action="store_true", help="measure OneVsRestSVC")
    parser.add_argument("--splits", type=int, default=5, help="training sets of each size")
    parser.add_argument("--only", choices=["losses", "times"])
    options = parser.parse_args(arguments)
    loop_selector.use_compiled_loops()  # so that no timed fit runs in NumPy
    tables = load_bundled_tables()
    for path in options.files:
        with np.load(path) as arrays:
            tables[path.stem] = arrays["X"], arrays["y"]
    estimator_class = OneVsRestSVC if options.one_vs_rest else SVC
    estimator = estimator_class(C=10, probability=True, random_state=0, device="cpu")
    targets_met = []
    if options.only != "times":
        targets_met.append(compare_losses(estimator, tables, options.splits))
    if options.only != "losses":
        targets_met.append(compare_times(estimator, tables))
    return int(not all(targets_met))


if __name__ == "__main__":
    sys.exit(main())
