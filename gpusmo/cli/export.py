"""gpusmo export"""

import shlex
import sys
import warnings
from contextlib import ExitStack
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option

from gpusmo.cli.console import escape_unprintable
from gpusmo.cli.options import FeatureCountOption, IndexBaseOption, parse_zero_based
from gpusmo.cli.output_paths import check_output_path
from gpusmo.cli.predictions import get_model_classes
from gpusmo.io.atomic_write import atomic_write, is_stream
from gpusmo.io.converters.libsvm_export import (
    format_libsvm_model,
    format_range_file,
    get_center_and_spread,
    get_libsvm_labels,
    parse_integer_labels,
)
from gpusmo.io.converters.onnx_export import get_input_types, set_metadata, to_onnx
from gpusmo.io.converters.scikit_learn import SKLEARN_CLASSES, validate_estimator_class
from gpusmo.io.model_file.record import ModelRecord
from gpusmo.io.model_file.serializer import load_record
from gpusmo.io.readers.cell_parsing import format_list
from gpusmo.io.readers.column import list_numeric_codes
from gpusmo.io.readers.multi_label import MULTI_LABEL

_INSERT_INDEX_0_COMMAND = """awk '$2 !~ /^0:/ {$1 = $1 " 0:0"} 1' DATA > DATA.filled"""


class InputType(StrEnum):
    FLOAT32 = "float32"
    FLOAT64 = "float64"


def export_model(
    model: Annotated[str, Argument(help="A file that train, save or svm-train wrote.")],
    output: Annotated[
        str, Option("-o", "--output", help="FILE.onnx; any other name gets LIBSVM's format.")
    ],
    range_file: Annotated[
        str | None,
        Option("--range", help="The file of any scaling, for svm-scale. Default: OUTPUT.range"),
    ] = None,
    dtype: Annotated[
        InputType | None,
        Option(help="The ONNX model's input type.  [default: float32, if that changes no result]"),
    ] = None,
    single_input: Annotated[
        bool,
        Option(
            "--single-input",
            help="Give an ONNX model of a numeric table the input X, and not one for each column.",
        ),
    ] = False,
    feature_count: FeatureCountOption = None,
    index_base: IndexBaseOption = None,
) -> None:
    """Write a model as ONNX or in LIBSVM's format, and print how to use it."""
    check_output_path(output, [model], replaceable_formats=("LIBSVM",))
    is_onnx = output.lower().endswith(".onnx")
    if is_onnx and range_file is not None:
        raise ValueError("An ONNX model holds its scaling. Drop --range.")
    if not is_onnx and (dtype is not None or single_input):
        option = "--single-input" if single_input else "--dtype"
        raise ValueError(f"{option} is for ONNX. Drop it, or end the output's name in .onnx.")
    if index_base is not None and feature_count is None:
        raise ValueError("--index-base goes with --features, for a LIBSVM model. Give both.")
    zero_based = parse_zero_based(feature_count, index_base)
    record = load_record(model, "cpu", n_features=feature_count, zero_based=zero_based)
    if is_onnx:
        _export_onnx(record, output, dtype, single_input)
    else:
        _export_libsvm(record, model, output, range_file)


def _export_onnx(
    record: ModelRecord, output_path: str, dtype: InputType | None, single_input: bool
) -> None:
    onnx_model = to_onnx(record.to_model(), dtype and dtype.value, single_input=single_input)
    if names := record.schema.feature_names:  # which the command line keeps outside the estimator
        set_metadata(onnx_model, "feature_names", names)
    instructions = [
        f"Wrote {output_path}.",
        *_describe_onnx_inputs(onnx_model, record),
        f"Its outputs: {', '.join(output.name for output in onnx_model.graph.output)}.",
    ]
    if record.label_codec.positive is not None:
        instructions += ["Its labels are these:", *_describe_positive_label(record)]
    if record.label_codec.task == MULTI_LABEL:
        labels = record.label_codec.spellings
        set_metadata(onnx_model, "classes", labels)
        instructions.append(f"Each has a column for each label: {format_list(labels)}.")
    with atomic_write(output_path) as file:
        file.write(onnx_model.SerializeToString())
    _print_instructions(instructions, [output_path])


def _describe_onnx_inputs(onnx_model: Any, record: ModelRecord) -> list[str]:
    type_by_name = get_input_types(onnx_model)
    if list(type_by_name) == ["X"] and type_by_name["X"] != "string":
        return [
            f"Its input X is {type_by_name['X']}, with a column for each of the "
            f"{record.schema.n_features:,} training features, unscaled and in their order."
        ]
    lines = ["It has an input of shape (rows, 1) for each column:"]
    for type_name in sorted(set(type_by_name.values())):
        names = [name for name in type_by_name if type_by_name[name] == type_name]
        missing_value = '""' if type_name == "string" else "NaN"
        lines.append(f"  {type_name}, with {missing_value} as missing: {format_list(names)}")
    return lines


def _export_libsvm(
    record: ModelRecord, model_path: str, output_path: str, range_path: str | None
) -> None:
    validate_estimator_class(record.estimator, SKLEARN_CLASSES, "Export to LIBSVM's format")
    if record.schema.encoder is not None and record.schema.encoder.categorical:
        raise ValueError(
            "LIBSVM's format cannot hold this model's categories. Export it to FILE.onnx, or train "
            "on numbers alone: --ignore the categorical columns, or write them as indicators."
        )
    estimator = record.estimator
    index_base = record.schema.index_base
    labels = get_libsvm_labels(estimator.classes_) if hasattr(estimator, "classes_") else None
    model = estimator.get_fitted_state().model
    lines_by_path = {
        output_path: format_libsvm_model(record.svm_type, model, estimator.tol, labels, index_base)
    }
    if record.scaler is None:
        range_path = None
    else:
        if record.kernel.is_precomputed:
            raise ValueError("svm-scale cannot scale a precomputed kernel. Fit without the scaler.")
        if range_path is None and is_stream(output_path):
            raise ValueError("This model has a scaling, which needs a file. Name one with --range.")
        range_path = range_path or f"{output_path}.range"
        check_output_path(range_path, [model_path, output_path])
        feature_count = estimator.n_features_in_
        lines_by_path[range_path] = format_range_file(record.scaler, feature_count, index_base)
    with ExitStack() as stack:  # neither file is replaced unless both could be written
        for path, lines in lines_by_path.items():
            file = stack.enter_context(atomic_write(path))
            file.writelines(line.encode() for line in lines)
            file.flush()

    if labels and len(labels) > 2 and estimator.break_ties:
        warnings.warn(
            "LIBSVM has no break_ties: a tied vote goes to the first class.", stacklevel=1
        )
    encoder = record.schema.encoder
    if encoder and (codes := list_numeric_codes(tuple(encoder.missing_values or ()))):
        warnings.warn(
            f"LIBSVM reads the missing-value code(s) {', '.join(f'{c:g}' for c in codes)} as "
            "numbers. In DATA, replace them with the training medians, load(MODEL)[0].medians_.",
            stacklevel=1,
        )
    instructions = [
        f"Wrote {' and '.join(lines_by_path)}.",
        *_describe_libsvm_labels(record),
        *_describe_libsvm_commands(record, output_path, range_path),
    ]
    _print_instructions(instructions, list(lines_by_path))


def _print_instructions(lines: list[str], output_paths: list[str]) -> None:
    """Print `lines`, to standard error if one of `output_paths` may be standard output."""
    file = sys.stderr if any(map(is_stream, output_paths)) else sys.stdout
    for line in lines:
        print(escape_unprintable(line), file=file)


def _describe_positive_label(record: ModelRecord) -> list[str]:
    return [f"1 = {record.label_codec.positive}", "-1 = any other label"]


def _describe_libsvm_labels(record: ModelRecord) -> list[str]:
    """Return the mapping from LIBSVM's integer labels to the model's, if they differ."""
    heading = "LIBSVM's predictions, and DATA's labels if its score is to be right, are these:"
    if record.label_codec.positive is not None:
        return [heading, *_describe_positive_label(record)]
    if not hasattr(record.estimator, "classes_"):
        return []
    classes = get_model_classes(record)
    if classes is None or parse_integer_labels(record.estimator.classes_) is not None:
        return []
    labels = record.label_codec.decode_predictions(classes)
    return [heading, *(f"{index} = {label}" for index, label in enumerate(labels))]


def _describe_libsvm_commands(
    record: ModelRecord, model_path: str, range_path: str | None
) -> list[str]:
    """Return the shell commands that predict with the exported files, after a heading."""
    index_base = record.schema.index_base
    feature_count = record.estimator.n_features_in_
    if record.kernel.is_precomputed:
        content = f"0:ROW and then all {feature_count} kernel values, numbered from 1"
    else:
        last_index = index_base + feature_count - 1
        content = f"the training features in their order, numbered {index_base} to {last_index}"
    commands = []
    data_path = "DATA"
    if range_path:
        # svm-scale shifts the zeros that a line omits, except at index 0.
        if index_base == 0 and get_center_and_spread(record.scaler, feature_count)[0, 0] != 0:
            commands.append(_INSERT_INDEX_0_COMMAND)
            data_path = "DATA.filled"
        commands.append(f"svm-scale -r {shlex.quote(range_path)} {data_path} > DATA.scaled")
        data_path = "DATA.scaled"
    has_sigmoids = record.estimator.get_fitted_state().model.sigmoids is not None
    flag = "-b 1 " if has_sigmoids else ""
    commands.append(f"svm-predict {flag}{data_path} {shlex.quote(model_path)} predictions.txt")
    return [f"With DATA as LIBSVM text that has {content}:", *(f"  {line}" for line in commands)]
