"""Validates a command's output paths before it does any work."""

import os

from gpusmo.cli.options import DataOptions, OutputOptions
from gpusmo.io.atomic_write import check_writable, is_stream
from gpusmo.io.converters.libsvm_import import is_libsvm_model
from gpusmo.io.model_file.container import MAGIC


def check_output_path(
    path: str, other_paths: list[str | None], replaceable_formats: tuple[str, ...] = ()
) -> None:
    """Raise if `path` is not writable, is one of `other_paths`, or holds a model.

    A model may be overwritten if its format, "gpusmo" or "LIBSVM", is in `replaceable_formats`.
    """
    if os.path.realpath(path) in [os.path.realpath(other) for other in other_paths if other]:
        raise ValueError(f"{path} would overwrite another file of this command. Choose a new name.")
    check_writable(path)
    if os.path.isfile(path) and not is_stream(path):
        with open(path, "rb") as file:
            prefix = file.peek()
        has_format = {"gpusmo": prefix.startswith(MAGIC), "LIBSVM": is_libsvm_model(prefix)}
        if any(has_format[name] for name in has_format if name not in replaceable_formats):
            raise ValueError(f"{path} is a saved model. Choose a new name, or delete it first.")


def check_training_outputs(data_options: DataOptions, output_options: OutputOptions) -> None:
    """Validate the paths of `-o` and `--plot` for `train` and `search`."""
    input_paths = [
        data_options.data,
        data_options.test,
        data_options.labels,
        data_options.test_labels,
    ]
    if output_options.output is not None:
        check_output_path(output_options.output, input_paths, ("gpusmo", "LIBSVM"))
    if output_options.plot is not None:
        from gpusmo.plot import check_plotting

        check_plotting(output_options.plot)
        check_output_path(output_options.plot, [*input_paths, output_options.output])
