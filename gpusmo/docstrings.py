"""Templates for numpydoc docstrings, so that an entry shared by several is written once."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any


def create_docstring_filler[Target: Callable[..., Any]](
    entries: Mapping[str, str],
) -> Callable[[Target], Target]:
    """Return a decorator that replaces each docstring line `$NAME` by `entries[NAME]`.

    The line `$parameters` expands to the entries of all parameters, in the signature's order.
    """

    def fill_docstring(target: Target) -> Target:
        def expand_placeholder(match: re.Match[str]) -> str:
            names = [match[1]]
            if match[1] == "parameters":
                names = list(inspect.signature(target).parameters)
            return "\n".join(inspect.cleandoc(entries[name]) for name in names)

        if target.__doc__:  # `python -OO` drops docstrings
            template = inspect.cleandoc(target.__doc__) + "\n"
            target.__doc__ = re.sub(r"^\$(\w+)$", expand_placeholder, template, flags=re.MULTILINE)
        return target

    return fill_docstring
