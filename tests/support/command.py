"""Runs `gpusmo` in this process."""

import io
import json
import shlex
import warnings
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pandas as pd
import pytest

from gpusmo.cli import main


@dataclass
class CommandResult:
    status: int
    out: str
    err: str


def run_command(command):
    out, err = io.StringIO(), io.StringIO()
    with warnings.catch_warnings(), redirect_stdout(out), redirect_stderr(err):
        warnings.simplefilter("always", UserWarning)  # printed, as users see them
        with pytest.raises(SystemExit) as exit_info:
            main(shlex.split(command))
    return CommandResult(exit_info.value.code, out.getvalue(), err.getvalue())


def run_successfully(command):
    result = run_command(command)
    assert result.status == 0, result.err
    return result


def run_for_json(command):
    return json.loads(run_successfully(command + " --json").out)


def run_for_error(command):
    """Return the error message of `command`, which must exit with the status for bad input."""
    result = run_command(command)
    assert (result.status, result.out) == (2, "")
    return result.err.splitlines()[-1]


def write_csv(path, separator=",", **columns):
    pd.DataFrame(columns).to_csv(path, index=False, sep=separator)
    return path
