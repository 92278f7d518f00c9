"""Models that release 0.3.0 wrote, with its predictions. Never generate these files again."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpusmo import load, save
from tests.support.command import run_successfully

DIRECTORIES = sorted((Path(__file__).parent / "models" / "release-0.3").iterdir())
pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
    pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda path: path.name),
]


def read_case(directory):
    return json.loads((directory / "expected.json").read_text())


def parse_output(lines, has_header):
    return pd.read_csv(io.StringIO("\n".join(lines)), header=0 if has_header else None)


def test_the_command_line_predicts_as_release_0_3_did(directory):
    case = read_case(directory)
    output = run_successfully(
        f"predict {directory}/model.gsmo {directory}/new.txt {case['options']}"
    ).out
    actual = parse_output(output.splitlines(), bool(case["options"]))
    expected = parse_output(case["output"], bool(case["options"]))
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-6, atol=1e-6)


def test_the_file_and_the_pickle_predict_as_release_0_3_did(directory, tmp_path):
    case = read_case(directory)
    X = case["rows"] or pd.read_csv(directory / "new.txt", **case["read_csv"])
    unpickled = pickle.loads((directory / "model.pkl").read_bytes())
    save(unpickled, tmp_path / "copy.gsmo")
    for model in load(directory / "model.gsmo"), unpickled, load(tmp_path / "copy.gsmo"):
        for method, expected in case["results"].items():
            actual = getattr(model, method)(X)
            if actual.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)
            else:
                assert actual.tolist() == expected
