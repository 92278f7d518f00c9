"""Every example in the package's docstrings runs, and every public name has one."""

import doctest
import inspect
from importlib import import_module
from pathlib import Path

import pytest

import gpusmo
from gpusmo import plot
from gpusmo.io.encoding import TableEncoder
from gpusmo.io.scaling import FeatureScaler, make_scaler

PACKAGE = Path(gpusmo.__file__).parent
PUBLIC = {
    **{f"gpusmo.{name}": getattr(gpusmo, name) for name in gpusmo.__all__},
    **{f"gpusmo.plot.{name}": getattr(plot, name) for name in plot.__all__},
    "gpusmo.io.encoding.TableEncoder": TableEncoder,
    "gpusmo.io.scaling.FeatureScaler": FeatureScaler,
    "gpusmo.io.scaling.make_scaler": make_scaler,
}
INTERNAL_METHODS = {"create_training_task", "get_fitted_state", "set_fitted_state"}


def find_doctests():
    """Import only the modules with examples, since others need Numba, CuPy or Dask."""
    for path in sorted(PACKAGE.rglob("*.py")):
        if ">>> " in path.read_text("utf-8"):
            name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
            module = import_module(name.removesuffix(".__init__"))
            doctests = doctest.DocTestFinder().find(module, globs={})
            yield from (test for test in doctests if test.examples)


EXAMPLES = {test.name: test for test in find_doctests()}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name):
    if name.startswith("gpusmo.plot."):
        pytest.importorskip("matplotlib")
    if name.endswith(".to_onnx"):
        pytest.importorskip("onnx")
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    report = []
    assert not runner.run(EXAMPLES[name], out=report.append).failed, "".join(report)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_and_its_methods_have_examples(name):
    public = PUBLIC[name]
    methods = [
        method
        for key, method in inspect.getmembers(public, inspect.isfunction)
        if method.__module__.startswith("gpusmo.") and key[0] != "_" and key not in INTERNAL_METHODS
    ]
    names = {f"{member.__module__}.{member.__qualname__}" for member in [public, *methods]}
    assert names <= EXAMPLES.keys()
