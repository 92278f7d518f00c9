"""`python -m bench --counts`. These check counts, never times."""

import numpy as np
import pytest

from bench.__main__ import main
from bench.runner import emulator_counts
from bench.workloads import WORKLOADS
from gpusmo import SVC
from tests.support.samples import make_blobs


def test_the_table_of_a_quick_workload(rig, capsys):
    assert main(["--counts", "quick-poly", "--card", "consumer"]) == 0
    caption, _, header, _, *lines = capsys.readouterr().out.splitlines()
    assert "emulated GPU (consumer, 8 GB)" in caption
    assert "None is a GPU's time" in caption
    assert "The last column is an estimate" in caption
    names, *rows = ([cell.strip() for cell in line.split("|")] for line in [header, *lines])
    fit, predict, one = (dict(zip(names, row, strict=True)) for row in rows)
    assert [row["Call"] for row in (fit, predict, one)] == ["fit", "predict", "predict_one"]
    assert float(fit["MB to device"]) >= round(WORKLOADS["quick-poly"].load().X.nbytes / 1e6, 2)
    assert (
        1
        <= int(fit["Outer iterations"])
        <= int(fit["Waits"])
        < int(fit["Launches"].replace(",", ""))
    )
    assert fit["Set-up time"].endswith("s")
    assert predict["Outer iterations"] == predict["Set-up time"] == ""


def test_sequential_steps_are_those_of_the_longest_problem(rig):
    X, y = make_blobs(90, 3)
    model = SVC(device="cuda")
    model.fit(X, y)  # the first use of a GPU includes a test solve
    count = emulator_counts.count_call("blobs", "fit", lambda: model.fit(X, y))
    assert max(model.n_iter_) <= count.sequential_steps < sum(model.n_iter_)
    count = emulator_counts.count_call("blobs", "fit", lambda: model.fit(X, y == 0))
    assert count.sequential_steps == model.n_iter_[0]


def test_copies_and_the_peak(rig, gpu):
    def copy_arrays():
        array = gpu.empty(1000)
        array.data.copy_from_device(gpu.asarray(np.ones(1000)).data, array.nbytes)
        (array + 1)[:10].get()
        gpu.cuda.Memory(1 << 30)

    count = emulator_counts.count_call("copies", "work", copy_arrays)
    assert (count.launches, count.waits, count.outer_iteration_count) == (
        1,
        2,
        0,
    )  # one in each blocking copy
    assert (count.bytes_to_device, count.bytes_on_device, count.bytes_to_host) == (8000, 8000, 80)
    assert count.peak_bytes == rig.get_used_bytes() + (1 << 30)


def test_the_estimate_prices_each_count(rig, gpu):
    matrix = gpu.ones((500, 500), np.float32)
    matrix @ matrix
    with rig.trace() as events:
        matrix @ matrix
    expected = 7.5e-6 + 2 * 500**3 / 52e12 + 100 * 2e-6
    assert emulator_counts.estimate_seconds(events, 100) == pytest.approx(expected)


def test_absent_data_is_skipped_and_a_failure_is_reported(rig, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("GPUSMO_DATA", str(tmp_path))
    assert main(["--counts", "heart"]) == 0
    assert "heart: skipped" in capfd.readouterr().err
    assert main(["--counts", "iris", "--card-memory", "1e-7"]) == 1
    assert "iris: failed" in capfd.readouterr().err


def test_without_the_rig_it_says_what_is_missing(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit):
        main(["--counts", "iris"])
    assert "--counts cannot run here. The CUDA emulator needs" in capsys.readouterr().err
