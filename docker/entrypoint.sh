#!/bin/sh
# bench [ARGUMENTS] runs the benchmark, check [ARGUMENTS] the GPU tests; all else is a command.
set -eu

# One user cannot write to another's cache, so each gets their own unless they named one.
if [ "${CUPY_CACHE_DIR:-}" = /cache/cupy ]; then CUPY_CACHE_DIR=/cache/cupy-$(id -u); fi
if [ "${NUMBA_CACHE_DIR:-}" = /cache/numba ]; then NUMBA_CACHE_DIR=/cache/numba-$(id -u); fi
# Under `docker run --user` the home is /, where matplotlib and the driver cannot keep their files.
if [ ! -w "${HOME:-}" ]; then
  HOME=$(mktemp -d)
  export HOME
fi

case "${1:-bench}" in
  bench)
    [ $# -eq 0 ] || shift
    exec python -m bench --download --out /results "$@"
    ;;
  check)
    shift
    # One line, where every test would otherwise print the same traceback.
    if ! cause=$(python -c 'import cupy; cupy.cuda.runtime.getDeviceCount()' 2>&1); then
      echo "check needs a GPU and its driver; give docker run --gpus all." >&2
      printf '%s\n' "$cause" | tail -n 1 >&2
      exit 1
    fi
    exec python -m pytest --require-gpu -m gpu -p no:cacheprovider "$@"
    ;;
  *) exec "$@" ;;
esac
