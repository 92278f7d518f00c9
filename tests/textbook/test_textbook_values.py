"""The three solvers on the examples of the tutorials. Values from scikit-learn 1.9.1."""

import json
import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_iris

from gpusmo import SVC
from gpusmo.io.readers.builtin_datasets import load_builtin_dataset
from tests.support.oracle import compute_max_kkt_gap

approx = pytest.approx
parametrize_solvers = pytest.mark.parametrize("solver", ["batched", "platt", "simplified"])


@pytest.mark.parametrize("C", [0.6, np.inf])
@parametrize_solvers
def test_a_separable_table(solver, data_directory, C):
    rows = np.loadtxt(data_directory / "tables/testSet.txt")
    model = SVC(kernel="linear", C=C, solver=solver, random_state=0).fit(rows[:, :2], rows[:, 2])
    assert model.coef_[0] == approx([0.8144, -0.2727], abs=1e-3)
    assert model.intercept_ == approx([-3.838], abs=3e-3)
    assert sorted(model.support_) == [17, 29, 55]


@parametrize_solvers
def test_the_iris_file(solver, data_directory):
    rows = np.loadtxt(data_directory / "tables/iris.data", str, delimiter=",")
    X, y = rows[:, :4].astype(float), rows[:, 4]
    model = SVC(gamma=0.5, tol=1e-4, solver=solver, random_state=0).fit(X, y)
    assert model.score(X, y) == 0.98
    assert compute_max_kkt_gap(model, X, y) <= 1e-4


@parametrize_solvers
def test_the_iris_of_scikit_learn(solver):
    X, y = load_iris(return_X_y=True)
    model = SVC(gamma=0.5, tol=1e-4, solver=solver, random_state=0).fit(X, y)
    assert model.score(X, y) == 0.98


@parametrize_solvers
def test_mnist_zero_against_the_rest(solver):
    digits = load_builtin_dataset("mnist-5k")
    X, y = digits.X[:1000] / 255, digits.y[:1000] == 0
    model = SVC(C=200, gamma=0.005, solver=solver, random_state=0).fit(X, y)
    assert model.dual_objective_ == approx([-113.2955], abs=1e-3)
    assert model.intercept_ == approx([-1.280], abs=2e-3)
    assert len(model.support_) == approx(107, abs=2)
    assert model.score(digits.X_test[:100] / 255, digits.y_test[:100] == 0) == 1
    assert compute_max_kkt_gap(model, X, y) <= model.tol


@pytest.mark.slow  # `tests/cli/test_train.py` has a small case
@parametrize_solvers
def test_mnist_from_the_command_line(solver):
    arguments = "train mnist-5k --limit 1000 --test-limit 100 --positive 0 --sigma 10 -C 200 --json"
    command = [sys.executable, "-m", "gpusmo", *arguments.split(), "--solver", solver]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert result["test_score"] == 1
    assert result["n_support"] == approx(107, abs=2)
    assert result["kkt_gap"] <= 1e-3
