"""Ratios, verdicts and stored results, on made-up times."""

from dataclasses import replace

import pytest

from bench.__main__ import main
from bench.report import chart
from bench.report.comparison import evaluate_target
from bench.report.tables import format_full_report, format_summary
from bench.runner import results
from bench.runner.machine import Hardware
from bench.runner.results import Row, Timing
from bench.targets import PeerTarget, SelfTarget

HOST = Hardware("a CPU", 2, 8.0, 100.0)


def make_row(solver, seconds, workload="mnist-60k", timed_out=False):
    timings = {} if seconds is None else {"fit": Timing(seconds, timed_out=timed_out)}
    return Row(workload, solver, "SVC", {}, "today", HOST, {}, "cpu", timings=timings)


@pytest.mark.parametrize(
    ("seconds", "peers", "met"),
    [
        (1, [make_row("intelex", 6), make_row("scikit-learn", 60)], True),
        (1, [make_row("intelex", 60), make_row("scikit-learn", 5)], False),
        (0.104, [make_row("intelex", 0.1)], True),
        (0.106, [make_row("intelex", 0.1)], False),
        (1, [make_row("intelex", 6, timed_out=True)], True),
        (1, [make_row("intelex", 5, timed_out=True)], None),
        (1, [make_row("intelex", 6), make_row("cuml", 1)], True),
        (1, [make_row("intelex", None), make_row("intelex", 60, "iris")], None),
        (1, [replace(make_row("intelex", 6), params={"C": 2})], None),
    ],
)
def test_the_fastest_comparable_peer_sets_the_limit(seconds, peers, met):
    assert evaluate_target(make_row("gpusmo", seconds), "fit", PeerTarget(6), peers).is_met is met


def test_an_h100_is_held_to_seconds():
    gpusmo_row = replace(
        make_row("gpusmo", 0.4), device="cuda", hardware=replace(HOST, gpu="NVIDIA H100")
    )
    assert (
        evaluate_target(
            gpusmo_row, "fit", PeerTarget(6, h100_seconds=0.3), [make_row("intelex", 40)]
        ).is_met
        is False
    )


@pytest.mark.parametrize(("seconds", "met"), [(2.9, True), (3.1, False)])
def test_a_target_against_another_workload(seconds, met):
    plain = [make_row("intelex", 9, "plain"), make_row("gpusmo", 1, "plain")]
    assert (
        evaluate_target(make_row("gpusmo", seconds), "fit", SelfTarget(3, "plain"), plain).is_met
        is met
    )


def test_a_timeout_reads_as_a_lower_bound():
    text = format_full_report([make_row("gpusmo", 2), make_row("intelex", 30, timed_out=True)])
    assert "| intelex | over 30 s | over 15.0x | 13x | yes |" in text


def test_a_rerun_replaces_only_its_workload(tmp_path):
    stored = [make_row("gpusmo", 1, "iris"), make_row("gpusmo", 2), make_row("intelex", 3)]
    results.write_rows(tmp_path / "results.json", stored)
    assert results.read_rows(tmp_path / "results.json") == stored
    fresh, skipped = make_row("gpusmo", 4), make_row("intelex", None)
    assert results.merge_rows(stored, [fresh], False) == [stored[0], fresh]
    assert results.merge_rows(stored, [fresh, skipped], True) == [stored[0], stored[2], fresh]
    assert results.merge_rows(stored, [skipped], False) == stored


@pytest.mark.parametrize(("seconds", "met"), [(49, "yes"), (51, "**no**")])
def test_scale_is_measured_by_samples_times_support_vectors(seconds, met):
    small = replace(make_row("gpusmo", 1, "scale-6k"), shape=(6_000, 784), n_support=1_000)
    large = replace(make_row("gpusmo", seconds, "scale-60k"), shape=(60_000, 784), n_support=5_000)
    text = format_full_report([small, large])
    assert f"per (samples x support) | {met} |" in text
    assert "| scale-6k | 6,000 | 1,000 | 1 s | 1.67e-07 |" in text


def test_split_scores_are_compared_in_rows():
    gpusmo_row = replace(make_row("gpusmo", 1, "search-10k"), split_correct=[90, 80, 70])
    peer = replace(make_row("intelex", 9, "search-10k"), split_correct=[90, 83, 69])
    assert "| search-10k | intelex | 3 | 2 | 3 |" in format_full_report([gpusmo_row, peer])


def test_the_chart_draws_each_ratio_and_its_target():
    fit = chart.create_figure(
        [make_row("gpusmo", 2), make_row("intelex", 30), make_row("gpusmo", 1, "scale-6k")]
    ).axes[0]
    assert [bar.get_x() + bar.get_width() for bar in fit.patches] == [15]
    assert fit.collections[0].get_segments()[0][0, 0] == pytest.approx(13)


def test_a_report_is_redrawn_from_stored_results(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--report", str(tmp_path)])
    rows = [replace(make_row("gpusmo", 2), kkt_gap=4e-4, peak_mb=1234.0), make_row("intelex", 30)]
    results.write_rows(tmp_path / "results.json", rows)
    assert main(["--report", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert text == format_summary(rows) == (tmp_path / "summary.md").read_text()
    assert (
        "| mnist-60k | 2 s |  | intelex | 30 s | 15.0x | 13x | yes |  |  | 4.0e-04 | 1,234 |"
        in text
    )
    assert (tmp_path / "speedup.png").exists()
