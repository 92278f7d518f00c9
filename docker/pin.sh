#!/usr/bin/env bash
# Rewrites docker/constraints/ from pyproject.toml, with uv. Pass --upgrade to move the pins.
set -euo pipefail
cd "$(dirname "$0")/.."

pin() {
  local file=$1 cuda=$2 python_version=$3 more=$4
  shift 4
  # hatchling builds gpusmo inside the image, so it is pinned too.
  printf '%s\n' hatchling "$more" | uv pip compile --quiet pyproject.toml - \
    --extra "cuda$cuda" --extra bench --extra test --no-emit-package gpusmo \
    --python-version "$python_version" --python-platform x86_64-manylinux_2_36 --only-binary :all: \
    --no-header --no-annotate --output-file "docker/constraints/$file.txt" "$@"
}

for cuda in 12 13; do
  pin "cuda$cuda" "$cuda" 3.15 "" "$@"
  # cuML needs numba-cuda, which has no build for Python 3.15.
  pin "cuda$cuda-cuml" "$cuda" 3.14 "cuml-cu$cuda>=26.10" "$@"
done
