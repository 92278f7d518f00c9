"""A subclass of `Kernel` is all that a new kernel needs."""

import numpy as np
import pytest
import sklearn.svm
from scipy.spatial.distance import cdist

import gpusmo
from gpusmo.kernels.formula import KERNELS, Kernel
from tests.support.samples import make_blobs


@pytest.fixture
def cauchy():
    class Cauchy(Kernel):
        """K = 1 / (1 + gamma |x - y|^2)."""

        name = "cauchy"
        is_radial = True

        def compute_values(self, backend, z):
            return 1 / (1 - z)

        def compute_value_bound(self, norms):
            return np.ones_like(norms)

        def compute_error_terms(self, z_errors, norms, exp_error):
            return z_errors + 1

    yield Cauchy.name
    del KERNELS[Cauchy.name]


@pytest.mark.parametrize("cache_size", [0.05, None])
def test_a_new_kernel_fits_predicts_and_saves_on_every_device(
    device, force_tiled_path, cauchy, cache_size, tmp_path
):
    X, y = make_blobs(120, 3, spread=2)
    K = 1 / (1 + 0.2 * cdist(X, X, "sqeuclidean"))
    expected = sklearn.svm.SVC(kernel="precomputed").fit(K, y).decision_function(K)
    model = gpusmo.SVC(kernel=cauchy, gamma=0.2, device=device, cache_size=cache_size).fit(X, y)
    gpusmo.save(model, tmp_path / "model.gsmo")
    for fitted in model, gpusmo.load(tmp_path / "model.gsmo"):
        np.testing.assert_allclose(fitted.decision_function(X), expected, atol=2e-3)
