"""Ill-conditioned problems: unscaled tables, and a large C on a kernel of low numerical rank.

SMO alone needs millions of steps here, and LIBSVM may not end: run its peers with `--timeout`.
"""

import numpy as np
from sklearn import datasets

from bench.datasets.real import Dataset


def make_households(rows: int, regression: bool = False, test_rows: int = 2_000) -> Dataset:
    """Age, salary, savings and children in their own units, and whether or how much each buys."""
    rng, count = np.random.default_rng(20), rows + test_rows
    age, children = rng.integers(18, 70, count), rng.integers(0, 5, count)
    salary = np.round(rng.lognormal(10.8, 0.5, count), -2)
    savings = np.round(rng.exponential(3_000, count), 2)
    score = 0.08 * (age - 44) + (salary - 55_000) / 30_000 + rng.logistic(size=count)
    X = np.column_stack([age, salary, savings, children])
    return Dataset.split(X, score if regression else (score > 0).astype(np.int64), rows)


def load_breast_cancer() -> Dataset:
    """Raw columns, whose scales run from 0.001 to 1,000."""
    X, y = datasets.load_breast_cancer(return_X_y=True)
    return Dataset.split(X, y, 450)


def load_diabetes() -> Dataset:
    X, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    return Dataset.split(X, y, 350)


def make_noisy_classes(rows: int, features: int, test_rows: int = 5_000) -> Dataset:
    """Well-scaled classes that overlap, with a tenth of the labels redrawn."""
    X, y = datasets.make_classification(
        rows + test_rows, features, n_informative=10, flip_y=0.1, random_state=0
    )
    return Dataset.split(X, y, rows)


def make_moons(rows: int, test_rows: int = 5_000) -> Dataset:
    X, y = datasets.make_moons(rows + test_rows, noise=0.3, random_state=0)
    return Dataset.split(X, y, rows)
