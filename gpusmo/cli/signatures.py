"""Decorators that add options to a command, by rewriting the signature that Typer inspects."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Annotated, Any

from typer import Option

from gpusmo.cli.console import set_quiet
from gpusmo.imports import load_module

Command = Callable[..., None]

_COMMON_FLAGS = {
    "quiet": Option("--quiet", help="Print no notes or progress; warnings stay."),
    "debug": Option("--debug", help="Show the traceback of an error."),
}


def expand_option_groups(command: Command) -> Command:
    """Expose the fields of each dataclass parameter of `command` as options.

    A parameter of `command` replaces a field of the same name, which then keeps its default.
    """
    parameters = inspect.signature(command).parameters
    group_classes: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if is_dataclass(parameter.annotation)
    }
    group_fields = {
        name: {
            field_name: field
            for field_name, field in inspect.signature(cls).parameters.items()
            if field_name not in parameters
        }
        for name, cls in group_classes.items()
    }

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        for name, cls in group_classes.items():
            arguments[name] = cls(**{field: arguments.pop(field) for field in group_fields[name]})
        command(**arguments)

    expanded: list[inspect.Parameter] = []
    for name, parameter in parameters.items():
        expanded += group_fields[name].values() if name in group_fields else [parameter]
    _set_signature(run_command, [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in expanded])
    return run_command


def add_common_options(command: Command) -> Command:
    """Add `--quiet` to `command`, and `--debug`, which `main` handles."""

    @functools.wraps(command)
    def run_command(quiet: bool, debug: bool, **arguments: Any) -> None:
        set_quiet(quiet)
        if arguments.get("threads"):
            load_module("pyarrow").set_cpu_count(arguments["threads"])
        command(**arguments)

    flags = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, flag]
        )
        for name, flag in _COMMON_FLAGS.items()
    ]
    _set_signature(run_command, [*inspect.signature(command).parameters.values(), *flags])
    return run_command


def _set_signature(function: Command, parameters: list[inspect.Parameter]) -> None:
    vars(function)["__signature__"] = inspect.Signature(parameters)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
