"""The package and each command import only what they use."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import gpusmo
from gpusmo.cli.registry import COMMANDS, load_command
from tests.support.imports import list_imported_modules


def test_importing_the_package_imports_no_library():
    code = "import gpusmo; assert set(gpusmo.__all__) <= set(dir(gpusmo))"
    assert not list_imported_modules(code) & {"numpy", "sklearn", "numba"}


def test_type_checkers_see_the_names_that_are_loaded_lazily():
    tree = ast.parse(Path(gpusmo.__file__).read_text())
    block = next(node for node in tree.body if isinstance(node, ast.If))
    declared = {alias.name: node.module for node in block.body for alias in node.names}
    assert declared == {name: f"gpusmo.{module}" for name, module in gpusmo._MODULE_BY_NAME.items()}
    assert declared == {name: getattr(gpusmo, name).__module__ for name in gpusmo.__all__}


def test_an_unknown_name_raises():
    with pytest.raises(AttributeError, match="has no attribute 'SVM'"):
        _ = gpusmo.SVM


@pytest.mark.slow
def test_the_public_submodules_are_attributes():
    code = "import gpusmo; gpusmo.io.scaling.make_scaler, gpusmo.io.encoding.TableEncoder"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_the_command_list_imports_no_library():
    code = "from gpusmo.cli import app; app(['--help'], standalone_mode=False)"
    assert not list_imported_modules(code) & {"numpy", "pyarrow", "sklearn"}


def test_info_does_not_import_scikit_learn():
    code = "from gpusmo.cli import app; app(['info'], standalone_mode=False)"
    assert not list_imported_modules(code) & {"numba", "sklearn"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_loads(name):
    assert load_command(name).name == name
