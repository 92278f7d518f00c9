"""The commands, the model files and the busy core, at tiny sizes."""

import numpy as np
import pytest
import sklearn.svm

from bench.datasets.real import Dataset, load_images
from bench.runner.adapters import create_adapter
from bench.runner.contention import occupy_core
from bench.runner.solvers import GPUSMO, SCIKIT_LEARN
from bench.scorer.optimality import compute_optimality
from bench.scorer.problems import extract_problems
from bench.workloads import WORKLOADS

both_solvers = pytest.mark.parametrize("solver", [GPUSMO, SCIKIT_LEARN], ids=lambda s: s.name)


def fit_adapter(name, solver, directory, dtype):
    digits = load_images("mnist-5k", 200, dtype=dtype)
    adapter = create_adapter(
        WORKLOADS[name], solver, Dataset.split(digits.X, digits.y, 150), directory, "cpu"
    )
    adapter.fit()
    return adapter


@both_solvers
@pytest.mark.slow
def test_the_commands_solve_the_workloads_problem(solver, tmp_path):
    adapter = fit_adapter("csv-mnist-10k", solver, tmp_path, np.uint8)
    (model, params), data = adapter.get_fitted_svm(), adapter.data
    np.testing.assert_array_equal(adapter.predict(), model.predict(data.X_test))
    assert (
        compute_optimality(extract_problems(model, "SVC", data.y), data.X, "SVC", params).kkt_gap
        < 1.5e-3
    )
    assert adapter.get_device() == "cpu"


@both_solvers
def test_load_returns_what_save_wrote(solver, tmp_path):
    adapter = fit_adapter("save-mnist-10k", solver, tmp_path, np.float32)
    adapter.save()
    np.testing.assert_array_equal(adapter.load().predict(adapter.data.X_test), adapter.predict())


def test_the_busy_process_lasts_as_long_as_its_block():
    with occupy_core() as process:
        assert process.poll() is None
    assert process.poll() is not None


def test_a_peer_without_the_probability_parameter_is_calibrated(tmp_path, monkeypatch):
    class Without(sklearn.svm.SVC):
        def __init__(self, *, C=1, gamma="scale", cache_size=200, random_state=None):
            super().__init__(C=C, gamma=gamma, cache_size=cache_size, random_state=random_state)

    monkeypatch.setattr(sklearn.svm, "SVC", Without)
    adapter = fit_adapter("probability-10k", SCIKIT_LEARN, tmp_path, np.float32)
    assert np.mean(adapter.predict_proba().argmax(axis=1) == adapter.predict()) > 0.8
