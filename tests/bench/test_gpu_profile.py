from dataclasses import replace

import pytest

from bench.report import tables
from bench.runner import gpu_profile, results
from bench.runner.gpu_profile import Activity
from bench.runner.machine import Hardware
from gpusmo import SVC
from tests.support.samples import make_blobs

ACTIVITIES = [
    Activity("void pair_steps<float>(double const*)", 4, 7),
    Activity("Memcpy HtoD (Pinned -> Device)", 0, 2),
    Activity("void pair_steps<float>(double const*)", 1, 3),
    Activity("reduce_kkt_partial(double const*)", 5, 6),
]


def test_overlapping_activities_count_once():
    assert gpu_profile.compute_busy_seconds(ACTIVITIES) == 6


def test_a_stored_profile_is_reported(tmp_path):
    kernels = gpu_profile.find_slowest_kernels(ACTIVITIES)
    assert kernels == [
        ("pair_steps<float>", 2, 5),
        ("Memcpy HtoD", 1, 2),
        ("reduce_kkt_partial", 1, 1),
    ]
    timing = results.Timing(8, gpu_busy_seconds=6, slowest_kernels=kernels)
    row = results.Row("a9a", "gpusmo", "SVC", {}, "today", Hardware("CPU", 2, 8, 100), {})
    results.write_rows(tmp_path / "results.json", [replace(row, timings={"fit": timing})])
    page = tables.format_full_report(results.read_rows(tmp_path / "results.json"))
    assert "| a9a | fit | 75% | `pair_steps<float>` 2 x, 5 s; `Memcpy HtoD` 1 x, 2 s;" in page


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's advice on profiling in cycles
def test_the_profiler_sees_the_solver(real_gpu):
    pytest.importorskip("torch")
    activities = gpu_profile.record_activities(lambda: SVC(device="cuda").fit(*make_blobs(200)))
    assert any("pair_steps" in activity.name for activity in activities)
