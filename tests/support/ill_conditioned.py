"""Data on which SMO alone takes millions of iterations, and a check of the fitted models."""

import numpy as np

from tests.support import oracle

MAX_ITERATIONS = 300_000  # far fewer than SMO alone needs


def make_salaries(row_count, estimator_name="SVC", seed=0):
    """Return age, salary, savings and children, with a target that suits `estimator_name`."""
    rng = np.random.default_rng(seed)
    size = 20000  # so that the first rows do not depend on `row_count`
    age = rng.integers(18, 70, size)
    salary = np.round(rng.lognormal(10.8, 0.5, size), -2)
    X = np.c_[age, salary, rng.exponential(3000, size).round(2), rng.integers(0, 5, size)]
    score = 0.08 * (age - 44) + (salary - 55000) / 30000 + rng.logistic(size=size)
    y = score if estimator_name.endswith("SVR") else score > 0
    return X[:row_count], y[:row_count]


def make_unscaled(row_count, estimator_name="SVC", class_count=2):
    """Return three centred columns whose scales run from 1 to 1,000, and a target."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3))
    score = X[:, 0] + X[:, -1] + 0.5 * rng.normal(size=row_count)
    labels = score.argsort().argsort() * class_count // row_count
    return X * np.geomspace(1, 1000, 3), score if estimator_name.endswith("SVR") else labels


def assert_solved(model, X, y, weight=None):
    """Assert that `model` reached tol in exact arithmetic, in few iterations."""
    kkt_gaps = oracle.compute_exact_kkt_gaps(model, X, y, weight)
    # The oracle's sums have rounding errors, and so has nu-SVC's division by its margin.
    assert (kkt_gaps <= model.kkt_gap_ + 1e-3 * model.tol).all()
    assert (model.kkt_gap_ <= model.tol).all()
    assert np.max(model.n_iter_) < MAX_ITERATIONS
