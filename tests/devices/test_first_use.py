"""Lazy imports and compilation, when several threads reach their first use at once."""

import subprocess
import sys

import pytest

UNEQUAL_CLASSES = """
import numpy as np, gpusmo
y = np.repeat([0, 1, 2], [3000, 3000, 100])
X = np.random.default_rng(0).normal(size=(len(y), 30)) + 0.3 * y[:, None]
print(gpusmo.SVC(n_jobs=4).fit(X, y).fit_status_)
"""
SEVERAL_THREADS = """
import sys, numpy as np, gpusmo
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
def count_failures(name, feature_count):
    X = np.random.default_rng(0).normal(size=(1500, feature_count))
    model = getattr(gpusmo, name)(n_jobs=2).fit(X, X[:, 0] > 0)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(model.predict, [X] * 3)
    return model.fit_status_ + sum((first != other).sum() for other in others)
with ThreadPoolExecutor(3) as pool:
    print(sum(pool.map(count_failures, ["SVC", "SVR", "OneClassSVM"], [5, 60, 20])))
"""


@pytest.mark.parametrize("attempt", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2))])
@pytest.mark.parametrize("code", [UNEQUAL_CLASSES, SEVERAL_THREADS], ids=["classes", "threads"])
def test_first_uses_do_not_race(code, attempt):
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=300
    )
    assert (process.stdout, process.stderr) == ("0\n", "")
