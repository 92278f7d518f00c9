"""The subcommands. A command's module is imported only when that command runs."""

import gc
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup
from typer.main import get_command

from gpusmo.cli.raw_arguments import RawArgumentsCommand
from gpusmo.cli.signatures import Command, add_common_options
from gpusmo.imports import pause_garbage_collector


@dataclass(frozen=True)
class CommandSpec:
    module_name: str  # in `gpusmo.cli`
    function_name: str
    summary: str  # its line in `gpusmo --help`; the function's docstring is its own help
    has_common_options: bool = True  # `--quiet` and `--debug`
    settings: Mapping[str, Any] = field(default_factory=dict)  # for `Typer.command`


def _create_raw_spec(module_name: str, function_name: str, summary: str, usage: str) -> CommandSpec:
    """Return a command that parses its own arguments, which `usage` describes."""
    settings = {"cls": RawArgumentsCommand, "options_metavar": usage}
    return CommandSpec(
        module_name, function_name, summary, has_common_options=False, settings=settings
    )


COMMANDS = {
    "train": CommandSpec("train", "train_model", "Train a model, score it, and save it."),
    "predict": CommandSpec("predict", "predict_file", "Predict with a saved model, and score it."),
    "search": CommandSpec("search", "search_grid", "Cross-validate a grid, and refit the best."),
    "export": CommandSpec("export", "export_model", "Write a model as ONNX or in LIBSVM's format."),
    "info": CommandSpec("info", "show_info", "Show versions and devices, or a model's summary."),
    "svm-train": _create_raw_spec(
        "libsvm.train",
        "train_libsvm_model",
        "Train with the options and files of LIBSVM's svm-train.",
        usage="[OPTIONS] TRAINING_FILE [MODEL_FILE]",
    ),
    "svm-predict": _create_raw_spec(
        "libsvm.predict",
        "predict_libsvm_file",
        "Predict with those of LIBSVM's svm-predict.",
        usage="[OPTIONS] TEST_FILE MODEL_FILE OUTPUT_FILE",
    ),
    "run": _create_raw_spec(
        "run",
        "run_script",
        "Run a Python script with gpusmo in sklearn.svm.",
        usage="(SCRIPT | -m MODULE) [ARGS]...",
    ),
}


def _import_frozen(name: str) -> ModuleType:
    """Import the module `name`, and exempt all objects so far from garbage collection.

    They live until the command ends. Traversing them again and again would take a tenth of the time
    of the import, and more while Numba compiles and when the interpreter exits.
    """
    if name not in sys.modules:
        with pause_garbage_collector():
            import_module(name)
            gc.freeze()
    return import_module(name)


def load_command(name: str) -> Any:
    """Import the command `name` of `COMMANDS`, and return it with its options."""
    spec = COMMANDS[name]
    module = _import_frozen(f"gpusmo.cli.{spec.module_name}")
    function: Command = getattr(module, spec.function_name)
    if spec.has_common_options:
        function = add_common_options(function)
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(name, **spec.settings)(function)
    return get_command(app)


class LazyCommandGroup(TyperGroup):
    """Lists `COMMANDS` by their summaries, and loads the one that the arguments name."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name, spec in COMMANDS.items():
            self.add_command(TyperCommand(name, help=spec.summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, remaining_arguments = super().resolve_command(ctx, args)
        return name, None if name is None else load_command(name), remaining_arguments
