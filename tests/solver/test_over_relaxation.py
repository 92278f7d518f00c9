import numpy as np
import pytest

from gpusmo import SVC, SVR
from gpusmo.devices.generic import ArrayApiBackend
from gpusmo.solver import array_operations
from tests.support.oracle import compute_max_kkt_gap
from tests.support.samples import make_task


@pytest.mark.parametrize("offset", [0, 100])
def test_two_points_take_one_exact_step(device, offset):
    model = SVC(kernel="linear", C=10, device=device).fit([[offset], [offset + 1.0]], [0, 1])
    assert model.n_iter_[0] == 1
    np.testing.assert_allclose(model.dual_coef_, [[-2, 2]], rtol=1e-12)


@pytest.fixture
def count_iterations(monkeypatch):
    """A function that fits with the reference operations, without and with over-relaxation."""
    backend_factory = "gpusmo.training.resources.select_backend"
    monkeypatch.setattr(backend_factory, lambda *arguments: ArrayApiBackend(np, "cpu"))

    def fit_twice(model, X, y):
        iteration_counts = []
        for over_relaxation in 0.0, array_operations.OVER_RELAXATION:
            monkeypatch.setattr(array_operations, "OVER_RELAXATION", over_relaxation)
            iteration_counts.append(int(np.sum(model.fit(X, y).n_iter_)))
            assert compute_max_kkt_gap(model, X, y) <= model.tol
        return iteration_counts

    return fit_twice


def test_similar_samples_take_fewer_iterations(count_iterations):
    X, y = make_task("SVR", 150, features=5)
    baseline_count, relaxed_count = count_iterations(SVR(C=3, device="cuda"), X, y)
    assert relaxed_count < 0.9 * baseline_count


@pytest.mark.parametrize(("offset", "spread"), [(30, 0), (0, 0.7)])
def test_orthogonal_samples_take_hardly_more_iterations(count_iterations, offset, spread):
    """An offset makes them look similar, and so do unequal norms."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2000)) * rng.lognormal(0, spread, (60, 1)) + offset
    model = SVC(kernel="linear", device="cuda")
    baseline_count, relaxed_count = count_iterations(model, X, np.arange(60) % 2)
    assert relaxed_count < 1.2 * baseline_count
