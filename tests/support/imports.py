"""Finds the modules that code imports in a fresh process."""

import subprocess
import sys


def list_imported_modules(code, directory=None):
    """Run `code` in `directory`, and return the names in `sys.modules` at its end."""
    script = f"{code}\nimport sys\nprint('\\n' + ' '.join(sys.modules))"
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300, cwd=directory
    )
    assert process.returncode == 0, process.stderr
    return set(process.stdout.splitlines()[-1].split())
