"""The physical memory of the host that this process may still take."""

from functools import cache
from os.path import isfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_CGROUP_MOUNT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


class _CgroupFiles(NamedTuple):
    """The files in which one version of Linux's control groups keeps a memory limit."""

    controller: str  # its name in the membership file, and its directory under the mount
    limit: str
    usage: str
    reclaimable_key: bytes  # the entry of memory.stat for cached files that the kernel drops first


_CGROUP_FILES = [
    _CgroupFiles("", "memory.max", "memory.current", b"inactive_file"),
    # Above this one, systemd's MemoryHigh, a process is not killed but throttled almost to a halt.
    _CgroupFiles("", "memory.high", "memory.current", b"inactive_file"),
    _CgroupFiles(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", b"total_inactive_file"
    ),
]


def get_free_host_bytes(
    mount: Path = _CGROUP_MOUNT, membership_file: Path = _CGROUP_MEMBERSHIP_FILE
) -> int:
    """Return the minimum free memory of the machine, the process's cgroup and its ancestors.

    Containers, Slurm and systemd all limit memory by control groups.
    """
    machine = psutil.virtual_memory()
    free_bytes = machine.available
    for directory, files in _find_cgroups(mount, membership_file):
        try:
            limit = int(_read_file(f"{directory}/{files.limit}"))
            if limit >= machine.total:
                continue
            unused_bytes = limit - int(_read_file(f"{directory}/{files.usage}"))
            if unused_bytes < free_bytes:
                tokens = _read_file(f"{directory}/memory.stat").split()
                statistics = dict(zip(tokens[::2], tokens[1::2], strict=True))
                reclaimable_bytes = int(statistics.get(files.reclaimable_key, 0))
                free_bytes = min(free_bytes, unused_bytes + reclaimable_bytes)
        except (OSError, ValueError):  # the group was removed, or its limit is "max"
            continue
    return max(free_bytes, 0)


@cache
def _find_cgroups(mount: Path, membership_file: Path) -> list[tuple[str, _CgroupFiles]]:
    """Return the directories that can limit this process. A container may show only the root."""
    try:
        lines = [line.split(":", 2) for line in membership_file.read_text().splitlines()]
    except OSError:
        lines = []
    path_by_controller = {name: path for _, names, path in lines for name in names.split(",")}
    cgroups = []
    for files in _CGROUP_FILES:
        process_group = PurePosixPath(path_by_controller.get(files.controller, "").lstrip("/"))
        for group in (process_group, *process_group.parents):
            directory = mount / files.controller / group
            if isfile(directory / files.limit):
                cgroups.append((str(directory), files))
    return cgroups


def _read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()
