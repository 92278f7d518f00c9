"""What can be checked of the Docker image without a Docker engine."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from fnmatch import fnmatch
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(
    not (ROOT / "docker" / "Dockerfile").exists(),
    reason="This test needs the repository's docker/.",
)


def copy_image_files(image_root):
    """Do the Dockerfile's `COPY` instructions, with `image_root` as the root directory."""
    allowed_paths = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    dockerfile = (ROOT / "docker" / "Dockerfile").read_text()
    for instruction in re.findall(r"^COPY (.+)", dockerfile, re.MULTILINE):
        *sources, destination = instruction.split()
        target = image_root / destination.lstrip("/")
        for source in sources:
            assert any(fnmatch(source, pattern) for pattern in allowed_paths), source
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, target, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                (target if destination.endswith("/") else target.parent).mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copy(ROOT / source, target)


@pytest.mark.slow
def test_check_collects_the_gpu_tests_from_the_files_in_the_image(tmp_path):
    copy_image_files(tmp_path)
    entrypoint = (tmp_path / "usr/local/bin/entrypoint").read_text()
    arguments = shlex.split(re.search(r'exec python (-m pytest .*) "\$@"', entrypoint)[1])
    result = subprocess.run(
        [sys.executable, *arguments, "--collect-only", "-q"],
        cwd=tmp_path / "app",
        env=os.environ | {"PYTHONPATH": str(tmp_path / "src")},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout[-3000:]
    assert "tests/devices/test_loops.py::" in result.stdout


@pytest.mark.parametrize("name", ["cuda12", "cuda13", "cuda12-cuml", "cuda13-cuml"])
def test_the_pins_satisfy_the_projects_requirements(name):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "docker" / "constraints" / f"{name}.txt").read_text().split()
    versions = dict(line.split("==") for line in lines)
    requirements = list(project["dependencies"])
    for extra in name.removesuffix("-cuml"), "bench", "test", "dask", "excel", "plot":
        requirements += project["optional-dependencies"][extra]
    for requirement in map(Requirement, requirements):
        if requirement.name != project["name"]:
            assert versions[requirement.name] in requirement.specifier, requirement
