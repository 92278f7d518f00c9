"""Whole runs, in real processes. They check answers, never times."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from bench.__main__ import main
from bench.datasets import generated
from bench.runner import results
from bench.runner.benchmark import run_workloads
from bench.runner.measurement import Options
from bench.runner.solvers import SCIKIT_LEARN
from bench.workloads import WORKLOADS


def test_a_tiny_run_scores_every_solver_alike(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GPUSMO_DATA", str(tmp_path))
    options = ["--solvers", "gpusmo,scikit-learn", "--device", "cpu", "--out", str(tmp_path)]
    assert main(["iris", "heart", "--once", *options]) == 0

    gpusmo_row, peer, *skipped = results.read_rows(tmp_path / "results.json")
    for row in (gpusmo_row, peer):
        assert list(row.timings) == ["fit", "predict", "predict_one"]
        assert row.score == pytest.approx(0.98, abs=0.01)
        assert row.kkt_gap <= 1.5e-3
        assert row.peak_mb > row.peak_over_data_mb >= 0
        assert row.versions["numpy"] == np.__version__
    assert gpusmo_row.objective == pytest.approx(peer.objective, rel=1e-4)
    assert ["heart_scale is absent" in row.notes[0] for row in skipped] == [True, True]
    assert capsys.readouterr().out == (tmp_path / "results.md").read_text()
    assert str(tmp_path) not in (tmp_path / "results.json").read_text()
    assert (tmp_path / "speedup.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_timeouts_failures_and_slow_rows_are_told_apart():
    long = replace(WORKLOADS["iris"], load=partial(generated.make_low_dimensional, 1000))
    long = replace(long, params={"kernel": "linear", "C": 1e9})  # hours, as the classes overlap
    broken = replace(WORKLOADS["iris"], params={"C": -1})
    slow = replace(WORKLOADS["iris"], slow=True)
    ((over,),) = run_workloads([long], [SCIKIT_LEARN], Options(timeout=0.5))
    (failed,), (skipped,) = run_workloads([broken, slow], [SCIKIT_LEARN], Options(timeout=600))
    assert (over.timings["fit"].timed_out, over.failed) == (True, False)
    assert (failed.timings, failed.failed) == ({}, True)
    assert (skipped.timings, skipped.failed) == ({}, False)


def test_the_list_keeps_its_columns_apart(capsys):
    assert main([*WORKLOADS, "--list"]) == 0
    lines = capsys.readouterr().out.splitlines()
    expected = [[name, w.group, w.estimator] for name, w in WORKLOADS.items()]
    assert [line.split()[:3] for line in lines] == expected
    assert len({line.index(f" {row[2]} ") for line, row in zip(lines, expected, strict=True)}) == 1


def test_without_posix_it_lists_but_says_that_it_cannot_time():
    code = """if True:
        import signal, sys, joblib, psutil, sklearn.svm
        sys.modules["resource"] = None
        del signal.setitimer, signal.SIGALRM
        from bench.__main__ import main
        main(["iris", "--list"])
        main(["iris"])
    """
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.returncode, process.stdout.split()[0]) == (2, "iris")
    assert "Timing needs a POSIX system" in process.stderr
