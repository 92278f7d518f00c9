"""The startup module of every Python process under `gpusmo run`.

A script may start the Python of another environment, which is left unpatched. So this file must
run on any Python 3, and without gpusmo.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

_DIRECTORY = os.path.dirname(os.path.abspath(__file__))


def _run_shadowed_module() -> None:
    """Run the `sitecustomize` that Python would have imported in place of this one."""
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _DIRECTORY]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


def _install_patch() -> None:
    if find_spec("gpusmo") is None:  # `python -m gpusmo` ran in a checkout that is not installed
        sys.path.append(os.path.normpath(os.path.join(_DIRECTORY, "..", "..", "..")))
    from gpusmo.patching.import_hook import install_import_hook

    install_import_hook()


if os.environ.get("GPUSMO_RUN_PREFIX") == sys.prefix:
    _install_patch()
_run_shadowed_module()
