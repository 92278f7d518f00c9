"""Limits that the system puts on memory, address space and threads."""

import subprocess
import sys
import threading

import numpy as np
import pytest

from gpusmo import SVC
from gpusmo.devices.cpu.memory import get_free_host_bytes
from tests.support.samples import make_blobs

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce it")
CGROUP_VERSIONS = {
    "0::": ("", "memory.max", "memory.current", "inactive_file", "max"),
    "5:cpu:/other\n4:hugetlb,memory:": (
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", 2**63
    ),
}  # fmt: skip


@pytest.mark.parametrize("membership", CGROUP_VERSIONS, ids=["v2", "v1"])
def test_free_memory_is_the_minimum_over_a_cgroup_and_its_ancestors(tmp_path, membership):
    controller, limit_file, usage_file, reclaimable, unlimited = CGROUP_VERSIONS[membership]
    (tmp_path / "membership").write_text(f"{membership}/slurm/job/step\n")

    def write_cgroup(group, limit, usage):
        directory = tmp_path / controller / group
        directory.mkdir(parents=True, exist_ok=True)
        (directory / limit_file).write_text(f"{limit}\n")
        (directory / usage_file).write_text(f"{usage}\n")
        (directory / "memory.stat").write_text(f"anon 5\n{reclaimable} 100\n")

    write_cgroup("slurm/another-job", 10, 0)
    write_cgroup("slurm/job/step", unlimited, 300)
    write_cgroup("slurm/job", 1000, 700)
    assert get_free_host_bytes(tmp_path, tmp_path / "membership") == 400
    write_cgroup("slurm/job", 1000, 900)
    assert get_free_host_bytes(tmp_path, tmp_path / "membership") == 200
    write_cgroup("slurm/job/step", 350, 300)
    assert get_free_host_bytes(tmp_path, tmp_path / "membership") == 150
    write_cgroup("slurm/job", 1000, 2000)
    assert get_free_host_bytes(tmp_path, tmp_path / "membership") == 0


def test_without_cgroups_free_memory_is_that_of_the_machine(tmp_path):
    assert get_free_host_bytes(tmp_path, tmp_path / "absent") > 1 << 20


def test_a_container_limit_applies_without_a_membership_entry(tmp_path):
    files = {"max": "1000", "current": "700", "stat": "anon 500\ninactive_file 200\n"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert get_free_host_bytes(tmp_path) == 500
    (tmp_path / "memory.max").write_text("max\n")
    expected = get_free_host_bytes(tmp_path / "absent")
    np.testing.assert_allclose(get_free_host_bytes(tmp_path), expected, rtol=0.5)


def run_python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300).split()


@linux_only
@pytest.mark.parametrize(
    ("limit", "usage_field"),
    [("RLIMIT_AS", "vms"), pytest.param("RLIMIT_DATA", "data", marks=pytest.mark.slow)],
)
def test_exactly_the_free_address_space_can_be_mapped(limit, usage_field):
    assert run_python(f"""
import resource, numpy, psutil
from gpusmo.devices.cpu.address_space import get_free_address_space
limit = psutil.Process().memory_info().{usage_field} + (200 << 20)
resource.setrlimit(resource.{limit}, (limit, limit))
for margin in 10 << 20, -10 << 20:
    try:
        numpy.empty(get_free_address_space() + margin, "u1")
        print("mapped")
    except MemoryError:
        print("failed")
""") == ["failed", "mapped"]


@linux_only
def test_a_fit_with_many_threads_succeeds_under_an_address_space_limit():
    (score,) = run_python("""
import resource, numpy, psutil, gpusmo
X = numpy.random.default_rng(0).normal(size=(6000, 10))
y = numpy.argmax(X[:, :6], axis=1)
gpusmo.SVC(n_jobs=1).fit(X, y).predict(X)
limit = psutil.Process().memory_info().vms + (200 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(gpusmo.SVC(n_jobs=32, cache_size=40).fit(X, y).score(X, y))
""")
    assert float(score) > 0.95


@pytest.mark.parametrize("max_threads", [0, 1, 2])
def test_a_fit_continues_when_threads_cannot_start(monkeypatch, force_tiled_path, max_threads):
    X, y = make_blobs(400, 4)
    expected = SVC(n_jobs=4).fit(X, y).dual_objective_
    initial_threads = set(threading.enumerate())
    start_thread = threading.Thread.start
    start_attempts = []

    def start_within_limit(thread):
        start_attempts.append(thread)
        if len(start_attempts) > max_threads:
            raise RuntimeError("can't start new thread")
        start_thread(thread)

    monkeypatch.setattr(threading.Thread, "start", start_within_limit)
    np.testing.assert_allclose(SVC(n_jobs=4).fit(X, y).dual_objective_, expected, rtol=1e-4)
    assert len(start_attempts) == max_threads + 1
    assert set(threading.enumerate()) <= initial_threads
