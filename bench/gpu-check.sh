#!/usr/bin/env bash
# The GPU tests, compute-sanitizer and the benchmark, in stages of under two minutes, with no network.
#
#   bench/gpu-check.sh OUT [STAGE...]
#
# The stages are tests, memcheck, racecheck, answers, images, tables and searches; the default is all
# of them. Any other name is a workload of the benchmark. Each stage writes OUT/STAGE.log and a line
# of OUT/check.log, and the benchmark stores OUT/results.json after each workload.
#
# It uses $PYTHON (python3) and its packages, and these if they exist:
#   carry/wheels/*.whl   installed for this run alone, without their dependencies
#   carry/data/          as GPUSMO_DATA, unless that is set: mnist/ and libsvm/
# Beside gpusmo's dependencies and CuPy, the tests need those of the extra "test", except Dask.
# On a machine with the usual scientific packages, these are the ones to bring:
#   pip download --no-deps -d carry/wheels array-api-compat array-api-strict platformdirs pooch
# Every stage runs whatever the result of the last. The exit status is 1 unless all of them passed.
# It needs a real GPU: it never uses the emulated one in tests/rig.
set -uo pipefail

if [ $# -eq 0 ]; then
  echo "Usage: $0 OUT [STAGE...]" >&2
  exit 2
fi
mkdir -p "$1" && output_directory=$(cd "$1" && pwd) || exit 2
shift
[ $# -gt 0 ] || set -- tests memcheck racecheck answers images tables searches
cd "$(dirname "$0")/.." || exit 2

python=${PYTHON:-python3}
stage_timeout=110
exit_status=0
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
export PYTHONUNBUFFERED=1 PYTHONPATH="$PWD:$site${PYTHONPATH:+:$PYTHONPATH}"
export PATH="$PATH:/usr/local/cuda/bin"
if [ -d carry/data ]; then export GPUSMO_DATA=${GPUSMO_DATA:-$PWD/carry/data}; fi
if ! "$python" -c 'import sys; from tests import rig; sys.exit(rig.is_installed())'; then
  echo "$0 measures a real GPU. Take tests/rig/child off PYTHONPATH, or check \$PYTHON." >&2
  exit 2
fi

# run_stage NAME COMMAND...
run_stage() {
  local name=$1 start=$SECONDS result
  shift
  timeout --signal INT --kill-after 5 "$stage_timeout" "$@" >"$output_directory/$name.log" 2>&1
  case $? in
    0) result="passed in $((SECONDS - start)) s" ;;
    124 | 137) result="timed out after $((SECONDS - start)) s; see $name.log" exit_status=1 ;;
    *) result="FAILED; see $name.log" exit_status=1 ;;
  esac
  echo "$name: $result" | tee -a "$output_directory/check.log"
}

if compgen -G "carry/wheels/*.whl" >/dev/null; then
  "$python" -m pip install -q --no-index --no-deps --no-compile --target "$site" carry/wheels/*.whl
fi
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader | tee -a "$output_directory/check.log"

# pytest-benchmark, where it is installed, refuses to run beside pytest-xdist.
pytest=("$python" -m pytest -q --require-gpu -m gpu -p no:cacheprovider -p no:benchmark)
benchmark=("$python" -m bench --device cuda --out "$output_directory")
if "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; then
  benchmark+=(--profile)
fi
# gpusmo's CPU peers would take minutes.
gpusmo_only=("${benchmark[@]}" --solvers gpusmo)

for stage in "$@"; do
  case $stage in
    # A missing package fails this stage, but stops only the test files that import it.
    tests) run_stage tests "${pytest[@]}" -n 8 --continue-on-collection-errors ;;
    memcheck | racecheck)
      run_stage "$stage" compute-sanitizer --tool "$stage" --error-exitcode 1 "${pytest[@]}" \
        tests/devices/test_loops.py tests/devices/test_tensor_cores.py tests/solver/test_operations.py \
        -k "not hard_cases"
      ;;
    answers) run_stage answers "${benchmark[@]}" quick ;;
    images) run_stage images "${gpusmo_only[@]}" mnist-60k mnist-60k-even mnist-60k-zero mnist-5k ;;
    tables) run_stage tables "${gpusmo_only[@]}" a9a letters-26 svr-30k table-200k ;;
    searches) run_stage searches "${gpusmo_only[@]}" search-10k search-110-points ;;
    *) run_stage "$stage" "${gpusmo_only[@]}" "$stage" ;;
  esac
done
exit "$exit_status"
