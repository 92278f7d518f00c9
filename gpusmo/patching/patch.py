"""`patch_sklearn` and `unpatch_sklearn`.

Only the public names in `sklearn.svm` change. Its classes stay in the private module that defines
them, where its pickles and gpusmo's converters find them.
"""

from functools import partial
from types import ModuleType

from gpusmo.imports import load_module

_CLASS_NAMES = ("SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM")
_original_classes: dict[str, type] = {}  # empty unless the patch is active


def patch_sklearn() -> None:
    """Make `SVC`, `NuSVC`, `SVR`, `NuSVR` and `OneClassSVM` of `sklearn.svm` gpusmo's.

    Call it before importing code that uses them, since a name that is already imported keeps
    its class. Calling it again has no effect. The replacements are subclasses of gpusmo's
    estimators that ignore `cache_size`, since a size for scikit-learn would slow them down.

    See Also
    --------
    unpatch_sklearn : The reverse.

    Examples
    --------
    >>> import gpusmo
    >>> gpusmo.patch_sklearn()
    >>> from sklearn.svm import SVC
    >>> isinstance(SVC(cache_size=200), gpusmo.SVC)
    True
    >>> gpusmo.unpatch_sklearn()
    """
    svm = load_module("sklearn.svm")
    estimators = load_module("gpusmo.patching.estimators")
    for name in _CLASS_NAMES:
        if name not in _original_classes:
            _original_classes[name] = getattr(svm, name)
        setattr(svm, name, getattr(estimators, name))


def unpatch_sklearn() -> None:
    """Restore the classes that `patch_sklearn` replaced, if any.

    Estimators that were created under the patch stay gpusmo's, and keep working.

    See Also
    --------
    patch_sklearn : The reverse.

    Examples
    --------
    >>> import gpusmo
    >>> from sklearn import svm
    >>> gpusmo.patch_sklearn()
    >>> gpusmo.unpatch_sklearn()
    >>> isinstance(svm.SVC(), gpusmo.SVC)
    False
    """
    vars(load_module("sklearn.svm")).update(_original_classes)
    _original_classes.clear()


def defer_patch(svm: ModuleType) -> None:
    """Patch the newly imported module `svm` when one of its kernel estimators is first used.

    gpusmo's estimators cannot be imported yet: they need modules of scikit-learn that import `svm`,
    and so may be half initialised.
    """
    _original_classes.update({name: vars(svm).pop(name) for name in _CLASS_NAMES})
    vars(svm).update(__getattr__=_load_patched_class, __dir__=partial(_list_attributes, svm))


def _list_attributes(svm: ModuleType) -> list[str]:
    """Include the classes that are not loaded yet, which `all_estimators` must still find."""
    return sorted({*vars(svm), *_CLASS_NAMES})


def _load_patched_class(name: str) -> type:
    if name not in _CLASS_NAMES:
        raise AttributeError(f"module 'sklearn.svm' has no attribute {name!r}")
    patch_sklearn()
    return getattr(load_module("sklearn.svm"), name)
