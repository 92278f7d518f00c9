"""Seeded data on which no setting was tuned. A set that is tuned on moves to `generated`."""

import numpy as np
from scipy.signal import lfilter
from sklearn.preprocessing import scale

from bench.datasets.real import Dataset


def make_terrain(rows: int, test_rows: int = 5_000) -> Dataset:
    """Ten measurements and 44 indicators, in seven classes of which two have most of the rows."""
    rng, total = np.random.default_rng(31), rows + test_rows
    measured = scale(rng.normal(size=(total, 10)) @ rng.normal(size=(10, 10)))
    indicators = [np.eye(k)[rng.choice(k, total, p=rng.dirichlet(np.ones(k)))] for k in (4, 40)]
    X = np.hstack([measured, *indicators]).astype(np.float32)
    class_scores = scale(
        np.sin(X @ rng.normal(scale=0.4, size=(54, 30))) @ rng.normal(size=(30, 7))
    )
    class_scores += rng.gumbel(0, 0.2, class_scores.shape) + np.log([36, 48, 6, 1, 2, 3, 4]) / 2
    return Dataset.split(X, class_scores.argmax(axis=1), rows)


def make_motions(rows: int, test_rows: int = 3_000) -> Dataset:
    """560 bounded, strongly correlated statistics of six activities of thirty people."""
    rng, total = np.random.default_rng(32), rows + test_rows
    y, person = rng.integers(6, size=total), rng.integers(30, size=total)
    hidden = 0.5 * rng.normal(size=(6, 25))[y] + 0.4 * rng.normal(size=(30, 25))[person]
    hidden += rng.normal(size=hidden.shape)
    noise = lfilter([0.2], [1, -0.7], rng.normal(size=(total, 560)))
    X = np.tanh(hidden @ rng.normal(scale=0.15, size=(25, 560)) + noise)
    return Dataset.split(X.astype(np.float32), y, rows)


def make_prices(rows: int, test_rows: int = 10_000) -> Dataset:
    """A price from a location on a map and six skewed quantities."""
    rng, total = np.random.default_rng(33), rows + test_rows
    location = rng.normal(size=(20, 2))[rng.integers(20, size=total)] + rng.normal(
        0, 0.2, (total, 2)
    )
    sizes = rng.lognormal(0, 0.4, (total, 6))
    price = np.log(sizes) @ rng.normal(scale=0.5, size=6) + np.cos(2 * location).prod(axis=1)
    price += rng.normal(0, 0.3, total)
    return Dataset.split(scale(np.hstack([location, sizes])).astype(np.float32), scale(price), rows)


def make_traffic(rows: int, test_rows: int = 10_000) -> Dataset:
    """Logarithms of 120 counts for eight indicators of connection, and 2% of others."""
    rng, total = np.random.default_rng(34), rows + test_rows
    rates = rng.lognormal(1, 1.5, (8, 120))[rng.integers(8, size=total)]
    is_outlier = rng.random(total) < 0.02
    rates[is_outlier] = rng.lognormal(1, 1.5, (is_outlier.sum(), 120))
    counts = rng.poisson(rates * rng.lognormal(0, 0.7, (total, 1)))
    return Dataset.split(
        scale(np.log1p(counts)).astype(np.float32), np.where(is_outlier, -1, 1), rows
    )
