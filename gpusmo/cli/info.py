"""gpusmo info"""

import platform
from importlib.metadata import distributions
from typing import Annotated

from typer import Argument

from gpusmo import __version__
from gpusmo.cli.console import print_properties
from gpusmo.devices import describe_cpu, describe_gpus

_LIBRARIES = ["numpy", "scipy", "numba", "scikit-learn", "cupy", "cupy-cuda12x", "cupy-cuda13x"]


def show_info(
    model: Annotated[str | None, Argument(help="A model file to summarise.")] = None,
) -> None:
    """Show versions and devices, and why no GPU is used; or a model's summary."""
    if model is None:
        print_properties(_describe_system())
    else:
        from gpusmo.cli.model_summary import describe_model_file  # it imports scikit-learn

        print_properties(describe_model_file(model))


def _describe_system() -> dict[str, object]:
    properties: dict[str, object] = {"gpusmo": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        for distribution in distributions(name=name):
            properties[name] = distribution.version
    properties["CPU"] = describe_cpu()
    for index, line in enumerate(describe_gpus()):
        properties["GPU" + " " * index] = line  # the spaces make the keys distinct
    return properties
