"""The message and the exit status of a command that fails."""

import sys
import traceback
from pathlib import Path
from typing import NoReturn

import gpusmo
from gpusmo.cli.console import print_message

EXIT_INTERNAL_ERROR = 1
EXIT_BAD_INPUT = 2


def exit_with_error(
    error: Exception, show_traceback: bool, bad_input_status: int = EXIT_BAD_INPUT
) -> NoReturn:
    """Print `error` as either bad input or a bug in gpusmo, and exit with that status."""
    if show_traceback:
        traceback.print_exception(error)
    if _is_user_error(error):
        print_message(f"Error: {str(error) or type(error).__name__}")
        sys.exit(bad_input_status)
    print_message(f"Internal error: {type(error).__name__}: {error}")
    print_message("This is a bug in gpusmo. Please report it, with the traceback from --debug.")
    sys.exit(EXIT_INTERNAL_ERROR)


def _is_user_error(error: Exception) -> bool:
    """Return whether `error` comes from the system, or from a `raise` statement in gpusmo.

    Its type is not enough: the estimators reject bad input with `ValueError`, as scikit-learn
    requires, and NumPy raises the same type when a bug in gpusmo passes it the wrong shapes.
    """
    if isinstance(error, OSError | MemoryError):
        return True
    if isinstance(error, NotImplementedError):
        return False
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_in_package = Path(frame.filename).is_relative_to(Path(gpusmo.__file__).parent)
    is_explicit = (frame.line or "").startswith("raise ")
    is_expected_type = isinstance(error, ValueError | RuntimeError | ImportError)
    return is_in_package and is_explicit and is_expected_type
