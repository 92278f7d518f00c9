import re
from pathlib import Path

import numpy as np
import pytest

from gpusmo import SVC, save
from gpusmo.cli import app, main

MODELS = Path(__file__).parents[1] / "io" / "models" / "version-1"


@pytest.fixture
def read_summary(capsys):
    def run_info(path):
        capsys.readouterr()
        app(["info", str(path)], standalone_mode=False)
        return dict(
            re.split("  +", line, maxsplit=1) for line in capsys.readouterr().out.splitlines()
        )

    return run_info


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("c-svc-standard-probabilities", {"classes": "3: ant, bee, 猫", "features": "3: a, b, c"}),
        ("c-svc-hard-margin-bytes", {"C": "inf", "scaling": "unit", "probabilities": "no"}),
        ("c-svc-precomputed", {"kernel": "precomputed", "scaling": "none"}),
        ("nu-svc-sparse-poly", {"type": "nu-svc", "nu": "0.5", "classes": "3: -1, 2, 5"}),
        ("nu-svr-sigmoid", {"kernel": "sigmoid, gamma=0.1, coef0=-0.2", "features": "3"}),
        ("svr-no-vectors", {"support vectors": "0 of 18 rows", "scaling": "MinMaxScaler()"}),
        ("one-class", {"type": "one-class", "trained on": "cpu"}),
    ],
)
def test_summaries(read_summary, name, expected):
    assert expected.items() <= read_summary(MODELS / f"{name}.gsmo").items()


def test_the_training_file_is_described(read_summary, tmp_path):
    (tmp_path / "t.csv").write_text("size,label\n1,cat\n2,cat\n5,dog\n9,eel\n")
    arguments = ["train", f"{tmp_path}/t.csv", "--positive", "cat", "-o", f"{tmp_path}/m"]
    app(arguments, standalone_mode=False)
    actual = read_summary(tmp_path / "m")
    assert (actual["features"], actual["label column"]) == ("1: size", "label")
    assert actual["positive"].startswith("cat (1)")


def test_labels_stay_text_and_long_lists_are_truncated(read_summary, tmp_path):
    labels = [f"\x1b[2J{index:02}" for index in range(30)]
    save(SVC().fit(np.eye(30), labels), tmp_path / "m")
    actual = read_summary(tmp_path / "m")["classes"]
    assert actual.startswith(r"30: \x1b[2J00, ")
    assert actual.endswith("19, ...")


def test_a_truncated_file_is_one_line(tmp_path, capsys):
    (tmp_path / "m").write_bytes((MODELS / "one-class.gsmo").read_bytes()[:500])
    with pytest.raises(SystemExit, match="2"):
        main(["info", str(tmp_path / "m")])
    assert re.fullmatch(r"Error: .*m is damaged: it is truncated.*\n", capsys.readouterr().err)
