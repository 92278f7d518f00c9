"""`gpusmo run`, which replaces its process, and so runs in a child here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import gpusmo
from tests.support.command import run_for_error, run_successfully

ROOT = Path(gpusmo.__file__).parents[1]
INSPECTING_SCRIPT = """
import os, sys
print(__name__, __file__, sys.argv, sys.path, input(), "numpy" in sys.modules)
print(sys.modules["sitecustomize"].__file__)
raise ValueError("from the script")
"""
WORKER_SCRIPT = """
from sklearn import linear_model  # which imports sklearn.svm while half initialised
from sklearn import svm
assert "SVC" in dir(svm)
from gpusmo import to_sklearn, unpatch_sklearn
from joblib import Parallel, delayed

def get_library():
    from sklearn.svm import SVR
    return SVR.__module__.partition(".")[0]

print(get_library(), *Parallel(2)([delayed(get_library)()]))
unpatch_sklearn()
print(get_library())
raise SystemExit(7)
"""


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("site").mkdir()
    Path("site/sitecustomize.py").touch()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), str(ROOT)]))


def run_python(*arguments):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, input="line", capture_output=True, text=True, timeout=300)
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize("target", [["tools/script.py"], ["-m", "tools.script"]])
def test_a_script_runs_as_under_python(target):
    Path("tools").mkdir()
    Path("tools/script.py").write_text(INSPECTING_SCRIPT)
    arguments = [*target, "--help", "--", "-m", "two words", "--debug"]
    expected = run_python(*arguments)
    assert expected[2].endswith("ValueError: from the script\n")
    assert run_python("-m", "gpusmo", "run", *arguments) == expected


@pytest.mark.slow
def test_the_script_and_its_workers_are_patched():
    Path("script.py").write_text(WORKER_SCRIPT)
    assert run_python("-m", "gpusmo", "run", "script.py") == (7, "gpusmo gpusmo\nsklearn\n", "")


def test_the_first_argument_names_the_script():
    assert "needs a SCRIPT" in run_for_error("run")
    assert "needs a SCRIPT" in run_for_error("run -m")
    assert "has no option -I" in run_for_error("run -I script.py")
    assert "-m MODULE" in run_successfully("run --help").out
