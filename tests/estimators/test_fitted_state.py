"""Early validation, warnings, and the fitted attributes."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from gpusmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM, SVCSearch, SVRSearch
from tests.support.samples import make_blobs

X, y = make_blobs(40)


@pytest.mark.parametrize(("factor", "epsilon"), [(0.05, 0.1), (1e-4, 0)])
def test_targets_that_a_constant_fits_are_reported(factor, epsilon):
    target = factor * y
    target[0] = 100
    weight = np.ones(40)
    weight[0] = 0
    with pytest.warns(UserWarning, match=f"span only {factor:g}, so with epsilon={epsilon} "):
        model = SVR(epsilon=epsilon).fit(X, target, weight)
    assert np.ptp(model.predict(X)) == 0


def test_targets_just_beyond_the_tube_are_fitted_without_a_warning():
    assert np.ptp(SVR().fit(X, 0.21 * y).predict(X)) > 0


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (NuSVC(nu=0.9), [np.arange(40) < 4], "nu is infeasible"),
        (SVC(), [np.zeros(40)], "1 class"),
        (SVC(class_weight={"a": 2}), [y], "class_weight names"),
        (SVC(solver="platt", device="cuda"), [y], "CPU only"),
        (SVR(), [y[1:]], "inconsistent numbers"),
        (NuSVR(C=np.inf), [y], "finite C"),
        (OneClassSVM(), [None, np.zeros(40)], "weight is zero"),
        (SVCSearch(), [np.zeros(40)], "1 class"),
        (SVCSearch(scoring=["accuracy", "f1"]), [y], "refit must name"),
        (SVCSearch(cv=100), [y], "n_splits"),
        (SVRSearch(), [y, np.ones(3)], "sample_weight has shape"),
    ],
)
def test_invalid_input_is_rejected_before_a_callable_kernel_is_computed(model, arguments, message):
    model.set_params(kernel=lambda A, B: pytest.fail("the kernel was computed"))
    with pytest.raises(ValueError, match=message):
        model.fit(X, *arguments)


def test_refitting_with_a_callable_kernel_discards_the_old_features():
    model = SVC().fit(pd.DataFrame(X, columns=list("abcd")), y)
    model.set_params(kernel=lambda A, B: np.outer(A, B)).fit(X[:, 0].tolist(), y)
    assert not hasattr(model, "feature_names_in_")
    assert not hasattr(model, "n_features_in_")


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_fitted_arrays_cannot_be_changed(container):
    model = SVC(kernel="linear", probability=True).fit(container(X), y)
    names = "support_ support_vectors_ n_support_ dual_coef_ intercept_ coef_ probA_ probB_"
    for name in [*names.split(), "kkt_gap_", "dual_objective_", "n_iter_", "class_weight_"]:
        array = getattr(model, name)
        with pytest.raises(ValueError, match="read-only"):
            (array.data if sparse.issparse(array) else array)[...] = 0


@pytest.mark.parametrize("name", ["C", "degree", "cache_size", "max_iter"])
def test_an_integer_beyond_float64_is_rejected(name):
    with pytest.raises(ValueError, match=f"'{name}' parameter of SVC is beyond the range"):
        SVC(**{name: 10**400}).fit(X, y)
