"""An exporter names the kernel or the estimator that its format lacks."""

from pathlib import Path

import numpy as np
import pytest

from gpusmo import SVC, MultiOutputSVR, OneVsRestSVC, save, to_sklearn
from tests.support.command import run_for_error
from tests.support.exchange import FOUR_CLASS_LABELS, X


@pytest.mark.parametrize(
    ("model", "y", "name"),
    [
        *(
            (SVC(kernel=name), FOUR_CLASS_LABELS, f"{name} kernel")
            for name in ["chi2", "laplacian", "tanimoto"]
        ),
        (OneVsRestSVC(), FOUR_CLASS_LABELS, "OneVsRestSVC"),
        (
            OneVsRestSVC(),
            np.column_stack([FOUR_CLASS_LABELS > 0, FOUR_CLASS_LABELS == 3]),
            "OneVsRestSVC",
        ),
        (MultiOutputSVR(), X[:, :2], "MultiOutputSVR"),
    ],
)
def test_export_to_libsvm_names_the_unsupported_kernel_or_class(model, y, name):
    save(model.fit(np.abs(X), y), "model")
    assert name in run_for_error("export model -o out.txt")
    assert not Path("out.txt").exists()


@pytest.mark.parametrize("estimator_class", [SVC, OneVsRestSVC])
@pytest.mark.parametrize("kernel", ["chi2", "laplacian", "minmax", "tanimoto"])
def test_to_sklearn_names_the_unsupported_kernel(estimator_class, kernel):
    model = estimator_class(kernel=kernel).fit(np.abs(X), FOUR_CLASS_LABELS)
    with pytest.raises(ValueError, match=f"{kernel} kernel"):
        to_sklearn(model)
