"""python -m tests.rig [--trace] (script.py | -m module) [arguments]"""

import runpy
import sys

from tests.rig import find_missing_requirement, install, trace


def _pop_flag(flag: str) -> bool:
    """Remove `flag` from the start of `sys.argv`, and return whether it was there."""
    is_present = sys.argv[:1] == [flag]
    if is_present:
        del sys.argv[0]
    return is_present


def main() -> None:
    del sys.argv[0]
    prints_counts = _pop_flag("--trace")
    is_module = _pop_flag("-m")
    if not sys.argv:
        sys.exit(f"usage: {__doc__}")
    if reason := find_missing_requirement():
        sys.exit(reason)
    install()
    try:
        with trace() as counts:
            if is_module:
                runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        if prints_counts:
            print(counts, file=sys.stderr)


main()
