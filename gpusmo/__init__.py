"""Exact kernel SVMs trained by SMO, on NVIDIA GPUs and on CPUs.

The names here, those of `gpusmo.plot`, the scalers of `gpusmo.io.scaling` and
`gpusmo.io.encoding.TableEncoder` are public. All else is internal, and may change in any release.
"""

from typing import TYPE_CHECKING

from gpusmo.imports import load_module

__version__ = "0.4.0"

if TYPE_CHECKING:
    from gpusmo.estimators.classifiers import SVC, NuSVC
    from gpusmo.estimators.many_targets import MultiOutputSVR, OneVsRestSVC
    from gpusmo.estimators.model_selection import (
        cross_val_predict,
        cross_val_score,
        permutation_test_score,
    )
    from gpusmo.estimators.one_class import OneClassSVM
    from gpusmo.estimators.regressors import SVR, NuSVR
    from gpusmo.estimators.searches import SVCSearch, SVRSearch
    from gpusmo.io.converters.onnx_export import to_onnx
    from gpusmo.io.converters.scikit_learn import from_sklearn, to_sklearn
    from gpusmo.io.model_file.serializer import load, save
    from gpusmo.patching.patch import patch_sklearn, unpatch_sklearn

__all__ = [
    "SVC",
    "SVR",
    "MultiOutputSVR",
    "NuSVC",
    "NuSVR",
    "OneClassSVM",
    "OneVsRestSVC",
    "SVCSearch",
    "SVRSearch",
    "cross_val_predict",
    "cross_val_score",
    "from_sklearn",
    "load",
    "patch_sklearn",
    "permutation_test_score",
    "save",
    "to_onnx",
    "to_sklearn",
    "unpatch_sklearn",
]

# A module is imported at the first use of one of its names, since scikit-learn takes over a second.
_MODULE_BY_NAME = {
    "MultiOutputSVR": "estimators.many_targets",
    "NuSVC": "estimators.classifiers",
    "NuSVR": "estimators.regressors",
    "OneClassSVM": "estimators.one_class",
    "OneVsRestSVC": "estimators.many_targets",
    "SVC": "estimators.classifiers",
    "SVCSearch": "estimators.searches",
    "SVR": "estimators.regressors",
    "SVRSearch": "estimators.searches",
    "cross_val_predict": "estimators.model_selection",
    "cross_val_score": "estimators.model_selection",
    "from_sklearn": "io.converters.scikit_learn",
    "load": "io.model_file.serializer",
    "patch_sklearn": "patching.patch",
    "permutation_test_score": "estimators.model_selection",
    "save": "io.model_file.serializer",
    "to_onnx": "io.converters.onnx_export",
    "to_sklearn": "io.converters.scikit_learn",
    "unpatch_sklearn": "patching.patch",
}

if not TYPE_CHECKING:  # so that type checkers still report unknown names

    def __getattr__(name: str) -> object:
        if name == "io":  # `import gpusmo` is enough for `gpusmo.io.scaling` and `.encoding`
            load_module("gpusmo.io.encoding")
            load_module("gpusmo.io.scaling")
            return load_module("gpusmo.io")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'gpusmo' has no attribute {name!r}")
        value = globals()[name] = getattr(load_module(f"gpusmo.{_MODULE_BY_NAME[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
