"""Seeded problems with adversarial rounding and conditioning, and a check of each.

`python -m tests.support.hard_cases FIRST STOP [DEVICE]` checks that range of seeds, and prints a
summary.
"""

import sys
import time
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import gpusmo
from gpusmo.backend import Backend, SolverStrategy
from tests.support import oracle
from tests.support.samples import compute_raw_values

DISTRIBUTIONS = [
    "normal",
    "heavy tails",
    "duplicates",
    "near duplicates",
    "grid",
    "clusters",
    "indicators",
]
ESTIMATOR_NAMES = ["SVC"] * 4 + ["SVR"] * 2 + ["NuSVC", "NuSVR", "OneClassSVM"]
KERNELS = ["rbf"] * 6 + ["linear"] * 2 + ["poly", "sigmoid"]
EXTRA_KERNELS = ["laplacian", "chi2", "tanimoto"]
FIRST_EXTRA_KERNEL_SEED = 100_000  # seeds from this one on use `EXTRA_KERNELS`
# From this seed on, rows are wide enough for tensor cores.
FIRST_WIDE_SEED = 200_000


class Case(NamedTuple):
    description: str
    model: object
    X: object
    y: np.ndarray
    queries: object


def _make_rows(rng, distribution, row_count, feature_count):
    """Return training rows, and query rows that lie among them."""
    X = (
        rng.standard_t(1.5, (row_count, feature_count))
        if distribution == "heavy tails"
        else rng.normal(size=(row_count, feature_count))
    )
    if distribution.endswith("duplicates"):
        is_copy = rng.random(row_count) < rng.choice([0.003, 0.3, 0.95])
        noise = 0 if distribution == "duplicates" else 10.0 ** rng.uniform(-8, -2)
        X[is_copy] = X[rng.integers(rng.choice([3, 30, row_count]), size=is_copy.sum()) % row_count]
        X[is_copy] += noise * rng.normal(size=(is_copy.sum(), feature_count))
    elif distribution == "grid":
        X = rng.integers(rng.choice([3, 16, 256, 8000]), size=X.shape).astype(float)
    elif distribution == "clusters":
        X += (
            10 ** rng.uniform(0, 2)
            * rng.normal(size=(4, feature_count))[rng.integers(4, size=row_count)]
        )
    elif distribution == "indicators":
        X = (rng.random(X.shape) < rng.uniform(0.05, 0.5)).astype(float)
    offsets = rng.uniform(-0.5, 0.5, X.shape) * (rng.random((row_count, 1)) < rng.choice([0, 0.7]))
    return X, X[rng.permutation(row_count)] + offsets


def _make_wide_case(seed):
    """Return clustered rows, whose equal signs would make truncation errors accumulate."""
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([200, 400]))
    feature_count = int(rng.choice([130, 300, 800]))
    centres = rng.normal(size=(rng.choice([2, 5, 40]), feature_count))
    if rng.random() < 0.3:
        centres = np.sign(centres)  # equal entries round alike
    cluster = rng.integers(len(centres), size=2 * row_count)
    noise = 10.0 ** rng.uniform(-3, 0) * rng.normal(size=(2 * row_count, feature_count))
    rows = centres[cluster] + noise
    is_quantized = rng.random() < 0.3
    rows = np.round(rng.choice([3, 30]) * rows) / 255 if is_quantized else rows
    X, queries = np.split(rows.astype(rng.choice([np.float32, np.float64])), 2)
    signal = cluster[:row_count] % 2 + rng.choice([0.1, 0.5]) * rng.normal(size=row_count)
    name, kernel = rng.choice(["SVC", "SVC", "SVR"]), rng.choice(["rbf", "rbf", "rbf", "poly"])
    max_exponent = 3 if kernel == "rbf" else 0
    gamma = 2.0 ** rng.uniform(-3, max_exponent) / (feature_count * float(X.var()))
    options = {"kernel": str(kernel), "gamma": gamma, "C": 2.0 ** rng.uniform(-2, 8)}
    description = f"{seed}: {name} {options} on {row_count} x {feature_count}, {is_quantized=}"
    y = signal > 0.5 if name == "SVC" else signal
    return Case(description, getattr(gpusmo, name)(**options), X, y, queries)


def make_case(seed):
    if seed >= FIRST_WIDE_SEED:
        return _make_wide_case(seed)
    rng = np.random.default_rng(seed)
    kernels = KERNELS if seed < FIRST_EXTRA_KERNEL_SEED else EXTRA_KERNELS
    distribution, name, kernel = (
        rng.choice(options) for options in (DISTRIBUTIONS, ESTIMATOR_NAMES, kernels)
    )
    # From 1,200 rows on, the default tuning uses float32 for any number of features.
    row_count = int(rng.choice([60, 400, 1300, 1700, 2200]))
    feature_count = rng.choice([1, 2, 3, 8, 20, 70])
    X, queries = _make_rows(rng, distribution, row_count, feature_count)
    signal = np.argsort(np.argsort(X @ rng.normal(size=feature_count))) / row_count
    signal = signal + rng.choice([0, 0.1, 0.5]) * rng.normal(size=row_count)
    y = np.sin(6 * signal) * rng.choice([1, 1, 100])
    if name.endswith("SVC"):
        class_count = rng.choice([2, 2, 3])
        y = np.argsort(np.argsort(signal)) * class_count // row_count
        is_flipped = rng.random(row_count) < rng.choice([0, 0.003, 0.1])
        y[is_flipped] = (y[is_flipped] + 1) % class_count

    scales = 10.0 ** rng.uniform(-2, 4, feature_count) if rng.random() < 0.25 else 1
    offset = 10.0 ** rng.uniform(0, 6) * rng.normal(size=feature_count) if rng.random() < 0.2 else 0
    dtype = rng.choice([np.float32, np.float64])
    X, queries = ((rows * scales + offset).astype(dtype) for rows in (X, queries))
    if kernel == "chi2":
        X, queries = np.abs(X), np.abs(queries)
    if rng.random() < 0.1:  # with enough rare columns to stay sparse
        rare_columns = sparse.eye(300, format="csr")[np.arange(row_count) % 300] / 8
        X, queries = (sparse.hstack([r, rare_columns], "csr") for r in (X, queries))

    options = {"kernel": str(kernel), "gamma": 2.0 ** rng.uniform(-17, 5)}
    if rng.random() < (0.2 if kernel == "rbf" else 0.7):
        options["gamma"] = "scale"
    if name not in ("NuSVC", "OneClassSVM"):
        options["C"] = 2.0 ** rng.uniform(-7, 17)
    if name.startswith(("Nu", "One")):
        options["nu"] = rng.uniform(0.05, 0.8)
    if kernel == "poly":
        options |= {"degree": int(rng.integers(2, 5)), "coef0": float(rng.integers(2))}
    flags = {"unscaled": np.ndim(scales), "offset": np.ndim(offset), "sparse": sparse.issparse(X)}
    tags = [distribution, dtype.__name__, *(flag for flag, is_set in flags.items() if is_set)]
    description = f"{seed}: {name} {options} on {row_count} x {feature_count} {' '.join(tags)}"
    return Case(description, getattr(gpusmo, name)(**options), X, y, queries)


def check_case(case):
    """Assert the documented accuracy of the fit and its predictions. Return the fit's outcome."""
    _, model, X, y, queries = case
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model.fit(X, y)
        except ValueError as error:
            if "margin is zero" not in str(error):
                raise
            return "raised: nu-SVC has no margin"
    messages = [str(w.message) for w in caught if w.category is ConvergenceWarning]
    assert bool(messages) == bool(model.fit_status_)
    if messages and "too thin" in messages[0]:
        return "warned: nu-SVC's margin is too thin"
    resolution = oracle.compute_gap_resolution(model, X, y)
    if messages:
        assert resolution > model.tol / 100, f"float64 resolves {resolution:.1e}. {messages[0]}"
        return "warned: float64 cannot resolve tol"

    kkt_gaps = oracle.compute_exact_kkt_gaps(model, X, y)
    oracle_error = 1e-9 + resolution / 500
    if isinstance(model, gpusmo.NuSVC):  # dividing by the margin has rounded every coefficient
        oracle_error += 4 * resolution
    assert (kkt_gaps <= model.kkt_gap_ + oracle_error).all(), (
        f"KKT gaps {kkt_gaps} above kkt_gap_ {model.kkt_gap_}"
    )
    assert (model.kkt_gap_ <= model.tol).all()
    expected = oracle.compute_exact_decision_values(model, queries, X)
    max_error = model.tol / 2
    if model.kernel != "linear":  # for which gpusmo's sums are more accurate than float64's
        max_error = max(max_error, oracle.compute_resolution(model, X, queries))
    error = np.abs(compute_raw_values(model, queries) - expected).max()
    assert error <= max_error, f"a batch has the error {error:.2g}"
    for row in range(3):
        error = np.abs(compute_raw_values(model, queries[row : row + 1]) - expected[row]).max()
        assert error <= max_error, f"one row has the error {error:.2g}"
    return "solved"


def main(first_seed, stop_seed, device="cpu"):
    if device == "cuda":  # so that small fits use float32, as large ones do
        Backend.strategy = SolverStrategy(precision="float32")
    outcomes = Counter()
    for seed in range(first_seed, stop_seed):
        case = make_case(seed)
        start_time = time.process_time()
        case.model.set_params(n_jobs=1, device=device)
        try:
            outcome = check_case(case)
        except Exception as error:
            outcome = "FAILED"
            print(f"{case.description}\n    {type(error).__name__}: {error}", flush=True)
        outcomes[outcome] += 1
        if (seconds := time.process_time() - start_time) > 5:
            print(f"{case.description}\n    {outcome} in {seconds:.0f} s", flush=True)
    print(dict(outcomes))
    return bool(outcomes["FAILED"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
