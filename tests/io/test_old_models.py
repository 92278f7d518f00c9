"""Model files of every release must load. Add samples to models/, and never regenerate one."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpusmo import load
from gpusmo.cli import app
from gpusmo.io.model_file.container import FORMAT_VERSION

MODELS = Path(__file__).parent / "models"


@pytest.mark.parametrize("path", sorted(MODELS.glob("*/*.gsmo")), ids=lambda path: path.stem)
def test_a_stored_model_predicts_as_when_it_was_saved(path):
    case = json.loads((path.parent / "expected.json").read_text())[path.stem]
    rows = pd.DataFrame(case["rows"], columns=case["columns"]) if case["columns"] else case["rows"]
    model = load(path)
    for method, values in case["results"].items():
        actual = getattr(model, method)(rows)
        expected = np.array(values)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, atol=1e-6)
        else:
            assert actual.tolist() == values


def test_the_command_line_reads_the_metadata_of_version_1(tmp_path):
    (tmp_path / "rows.csv").write_text("b,a\n1,9\n9,1\n")  # the columns of training, swapped
    model = MODELS / "version-1" / "command-line.gsmo"
    app(
        ["predict", str(model), f"{tmp_path}/rows.csv", "-o", f"{tmp_path}/out"],
        standalone_mode=False,
    )
    assert (tmp_path / "out").read_text().split() == ["+1", "-1"]


def test_every_version_has_files():
    actual = {path.parent.name for path in MODELS.glob("*/*.gsmo")}
    assert actual == {f"version-{version}" for version in range(1, FORMAT_VERSION + 1)}
