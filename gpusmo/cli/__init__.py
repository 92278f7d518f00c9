"""The `gpusmo` command. `registry` lists its subcommands."""

import io
import sys
import warnings
from typing import Annotated

import typer

from gpusmo import __version__
from gpusmo.cli.console import print_message
from gpusmo.cli.errors import exit_with_error
from gpusmo.cli.registry import LazyCommandGroup

app = typer.Typer(
    cls=LazyCommandGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"gpusmo {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Exact kernel SVMs trained by SMO, on NVIDIA GPUs and on CPUs."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # labels may be in any script, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *args, **kwargs: print_message(f"Warning: {message}")
        try:
            app(arguments, prog_name="gpusmo")
        except Exception as error:
            debug = "--debug" in (sys.argv if arguments is None else arguments)
            exit_with_error(error, show_traceback=debug)
