"""gpusmo run"""

import os
import subprocess
import sys

import typer

from gpusmo.patching.import_hook import build_environment


def run_script(context: typer.Context) -> None:
    """Run a Python script or module with gpusmo's estimators in sklearn.svm.

    It runs as `python SCRIPT` or `python -m MODULE` does, under patch_sklearn(). So do the Python
    processes that it starts, such as joblib's workers.
    """
    arguments = context.args
    if arguments in ([], ["-m"]):
        raise ValueError("gpusmo run needs a SCRIPT, or -m and a MODULE.")
    if arguments[0].startswith("-") and arguments[0] != "-m":
        raise ValueError(
            f"gpusmo run has no option {arguments[0]}. Give SCRIPT or -m MODULE first."
        )
    command = [sys.executable, *arguments]
    if sys.platform == "win32":  # where `execve` returns to the shell before the script ends
        sys.exit(subprocess.call(command, env=build_environment()))
    os.execve(sys.executable, command, build_environment())
