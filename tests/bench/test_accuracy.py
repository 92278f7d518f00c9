"""The quick group: every formulation, kernel and kind of input against scikit-learn."""

from dataclasses import replace

import pytest

from bench.__main__ import main
from bench.runner import accuracy
from bench.workloads import WORKLOADS, select_workloads


@pytest.mark.parametrize("name", [workload.name for workload in select_workloads(["quick"])])
def test_the_quick_group_agrees_with_scikit_learn(name):
    result = accuracy.check_accuracy(WORKLOADS[name], "cpu")
    assert result.violations == []
    assert (result.max_split_difference is not None) == (name == "quick-search")


def test_a_wrong_answer_fails_the_command(monkeypatch, capsys):
    assert main(["quick-svr", "--device", "cpu"]) == 0
    monkeypatch.setitem(WORKLOADS["quick-svr"].params, "tol", 0.5)
    assert main(["quick-svr", "--device", "cpu"]) == 1
    assert "is over 0.0015" in capsys.readouterr().out


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"kkt_gap": float("nan")},
        {"infeasibility": 0.1},
        {"score": 0.95},
        {"max_split_difference": 3},
    ],
)
def test_each_measure_is_held_to_its_bound(invalid_fields):
    valid = accuracy.AccuracyResult("any", 1e-3, 0, 0.9, 0.9, 1)
    assert (len(valid.violations), len(replace(valid, **invalid_fields).violations)) == (0, 1)
