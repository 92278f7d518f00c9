"""Applies the patch in a new Python process and its descendants, for `gpusmo run`.

Python imports `bootstrap/sitecustomize.py` at startup, which installs the hook. No library is
imported until the script imports it, so variables such as OMP_NUM_THREADS that it sets still apply.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from gpusmo.patching.patch import defer_patch


def build_environment() -> dict[str, str]:
    """Return this process's environment, with the variables that install the hook."""
    directories = [os.path.join(os.path.dirname(__file__), "bootstrap")]
    if python_path := os.environ.get("PYTHONPATH"):
        directories.append(python_path)
    variables = {"PYTHONPATH": os.pathsep.join(directories), "GPUSMO_RUN_PREFIX": sys.prefix}
    return os.environ | variables


def install_import_hook() -> None:
    sys.meta_path.insert(0, _SvmFinder())


class _SvmFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "sklearn.svm" else None
        if spec is not None and spec.origin is not None:
            spec.loader = _SvmLoader(name, spec.origin)
        return spec


class _SvmLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        defer_patch(module)
