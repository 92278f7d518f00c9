"""LIBSVM's command-line syntax and exit status.

Options precede the files. Each takes the next argument as its value, even one that starts with a
hyphen, and `-wN` has a label in its name.
"""

import math
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import typer

from gpusmo.cli.console import set_quiet
from gpusmo.cli.errors import exit_with_error

WEIGHT_OPTION = "-wN"
_EXIT_FAILURE = 1  # LIBSVM's status for every error
_FLAGS = ("-q", "--debug")  # the options that take no value
_COMMON_OPTIONS = ("-b", "--device", "--threads", "--encoding")
_WEIGHT_PATTERN = re.compile(r"-w([+-]?\d+)")


@dataclass
class Arguments:
    """A parsed command line. The last value of an option counts, but repeated weights multiply."""

    values: dict[str, str] = field(default_factory=dict)  # by option, and empty for a flag
    class_weights: dict[int, float] = field(default_factory=dict)  # by label
    paths: list[str] = field(default_factory=list)

    @property
    def is_quiet(self) -> bool:
        return "-q" in self.values

    @property
    def has_probabilities(self) -> bool:
        return self.get_choice("-b", (False, True), default_index=0)

    @property
    def encoding(self) -> str:
        return self.values.get("--encoding", "utf-8")

    def get_number(self, option: str) -> float:
        """Return the value of `option`, as an int if it is an integer."""
        value = _parse_number(option, self.values[option])
        return int(value) if value.is_integer() else value

    def get_integer(self, option: str, minimum: int) -> int | None:
        """Return the value of `option`, or None if it is absent."""
        if option not in self.values:
            return None
        value = self.get_number(option)
        if not isinstance(value, int) or value < minimum:
            raise ValueError(f"{option} must be an integer of at least {minimum}; got {value}.")
        return value

    def get_choice[T](self, option: str, choices: Sequence[T], default_index: int) -> T:
        """Return the one of `choices` whose index is the value of `option`."""
        index = self.get_number(option) if option in self.values else default_index
        if index not in range(len(choices)):
            raise ValueError(
                f"{option} must be an integer from 0 to {len(choices) - 1}; got {index}."
            )
        return choices[int(index)]

    def get_device_parameters(self) -> dict[str, object]:
        """Return the estimator's parameters for `--device` and `--threads`."""
        device = self.values.get("--device", "auto")
        return {"device": device, "n_jobs": self.get_integer("--threads", minimum=1)}


@contextmanager
def use_libsvm_exit_status(context: typer.Context) -> Iterator[None]:
    """Exit as LIBSVM does if the block raises, and with the usage text if there is no argument."""
    if not context.args:
        print(context.get_help())
        raise typer.Exit(_EXIT_FAILURE)
    try:
        yield
    except Exception as error:
        exit_with_error(error, "--debug" in context.args, bad_input_status=_EXIT_FAILURE)


def parse_arguments(
    context: typer.Context, options: Collection[str], path_counts: Collection[int]
) -> Arguments:
    """Parse a command that takes `options` besides the common ones, and `path_counts` files."""
    arguments = Arguments()
    pending = deque(context.args)
    while pending and _is_option(pending[0]):
        option = pending.popleft()
        weight_match = _WEIGHT_PATTERN.fullmatch(option)
        if option in _FLAGS:
            arguments.values[option] = ""
        elif (WEIGHT_OPTION if weight_match else option) not in (*options, *_COMMON_OPTIONS):
            raise ValueError(f"{context.command_path} has no option {option}. See --help.")
        elif not pending:
            raise ValueError(f"{option} needs a value.")
        elif weight_match:
            weight = _parse_number(option, pending.popleft())
            if not 0 <= weight < math.inf:
                raise ValueError(f"{option} must be a finite number of at least 0; got {weight:g}.")
            label = int(weight_match[1])
            arguments.class_weights[label] = arguments.class_weights.get(label, 1) * weight
        else:
            arguments.values[option] = pending.popleft()

    arguments.paths = list(pending)
    if late_options := list(filter(_is_option, pending)):
        raise ValueError(f"{late_options[0]} follows a file name. Give the options first.")
    if len(pending) not in path_counts:
        raise ValueError(f"Got {len(pending)} file name(s). {context.get_usage()}")
    set_quiet(arguments.is_quiet)
    return arguments


def _is_option(argument: str) -> bool:
    return argument.startswith("-") and argument != "-"


def _parse_number(option: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{option} must be a number; got {text!r}.") from None
