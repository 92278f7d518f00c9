"""The options that several commands share, in groups that a command takes as dataclasses."""

import re
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option

from gpusmo.io.readers.dataset import ReaderOptions
from gpusmo.io.readers.formats import FORMATS
from gpusmo.kernels.formula import KERNELS

DataArgument = Annotated[
    str,
    Argument(
        metavar="DATA", help="A file, - for standard input, or mnist-5k, mnist or fashion-mnist."
    ),
]
LimitOption = Annotated[int | None, Option(min=1, metavar="N", help="Read the first N rows.")]
LabelsOption = Annotated[str | None, Option(metavar="FILE", help="A separate file of labels.")]
LabelColumnOption = Annotated[
    str | None, Option(metavar="COLUMN", help="first, last, a name or a number from 1.")
]
IgnoreOption = Annotated[
    list[str] | None, Option(metavar="COLUMNS", help="Columns that are not features: id,date.")
]
FeatureCountOption = Annotated[
    int | None,
    Option("--features", min=1, metavar="N", help="The number of features of a LIBSVM model."),
]
IndexBaseOption = Annotated[
    int | None, Option(min=0, max=1, metavar="0|1", help="The first index of LIBSVM text.")
]
DeviceOption = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
ThreadsOption = Annotated[
    int | None, Option(min=1, metavar="N", help="CPU threads.  [default: all cores]")
]
ScoringOption = Annotated[
    str | None, Option(metavar="NAME", help="A scikit-learn scorer.  [default: accuracy or r2]")
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]


class SvmType(StrEnum):
    C_SVC = "c-svc"
    NU_SVC = "nu-svc"
    SVR = "svr"
    NU_SVR = "nu-svr"
    ONE_CLASS = "one-class"


class Solver(StrEnum):
    BATCHED = "batched"
    PLATT = "platt"
    SIMPLIFIED = "simplified"


class Scaling(StrEnum):
    AUTO = "auto"
    NONE = "none"
    UNIT = "unit"
    MINMAX = "minmax"
    STANDARD = "standard"


@dataclass(frozen=True)
class FileOptions:
    """The format of the command's data files. Options that are None are detected from content."""

    format: Annotated[str | None, Option(metavar="NAME", help=", ".join(FORMATS))] = None
    delimiter: Annotated[str | None, Option(metavar="CHAR", help="One character, or tab.")] = None
    decimal: Annotated[str | None, Option(metavar="MARK", help="A point or a comma.")] = None
    encoding: Annotated[str, Option(metavar="NAME", help="The text encoding, such as cp1252.")] = (
        "utf-8"
    )
    has_header: Annotated[
        bool | None, Option("--has-header/--no-header", help="Whether the first row has names.")
    ] = None
    sheet: Annotated[
        str | None, Option(metavar="NAME", help="A workbook's sheet, by name or number.")
    ] = None
    missing: Annotated[
        str | None,
        Option(metavar="VALUES", help="Missing-value codes, replacing NA, ? and others; or none."),
    ] = None
    index_base: IndexBaseOption = None

    def create_reader_options(self, source: str, task: str, **options: Any) -> ReaderOptions:
        """Validate these options, and combine them with the further reader `options`."""
        delimiter = "\t" if self.delimiter in ("tab", r"\t") else self.delimiter
        if self.format not in (None, "csv", *FORMATS):
            raise ValueError(f"--format must be one of {', '.join(FORMATS)}; got {self.format!r}.")
        if delimiter is not None and not re.fullmatch(r"[\x01-\t -!#-~]", delimiter):
            raise ValueError(f"--delimiter must be one ASCII character, or tab; got {delimiter!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal must be '.' or ','; got {self.decimal!r}.")
        try:
            "text".encode(self.encoding)
        except LookupError:
            raise ValueError(f"--encoding {self.encoding} is unknown. Try cp1252.") from None
        missing_values = None
        if self.missing is not None:
            missing_values = () if self.missing == "none" else split_list_option([self.missing])
        return ReaderOptions(
            source,
            task,
            format="table" if self.format == "csv" else self.format,
            delimiter=delimiter,
            header=self.has_header,
            encoding=self.encoding,
            sheet=self.sheet,
            decimal=self.decimal,
            missing_values=missing_values,
            index_base=self.index_base,
            **options,
        )


@dataclass(frozen=True)
class DataOptions:
    """The training and test data, the roles of its columns, and how it is scaled and scored."""

    data: DataArgument
    test: Annotated[str | None, Option(metavar="DATA", help="Score the model on this data.")] = None
    test_size: Annotated[
        float | None,
        Option(metavar="FRACTION", help="Hold out this fraction of the rows as test data."),
    ] = None
    limit: LimitOption = None
    test_limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Test on the first N rows.")
    ] = None
    label_column: LabelColumnOption = None
    labels: LabelsOption = None
    test_labels: Annotated[str | None, Option(metavar="FILE", help="The labels of --test.")] = None
    ignore: IgnoreOption = None
    categorical: Annotated[
        list[str] | None, Option(metavar="COLUMNS", help="Numeric columns that are categories.")
    ] = None
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMNS", help="Use columns that would be left out.")
    ] = None
    weights: Annotated[str | None, Option(metavar="COLUMN", help="Each row's weight.")] = None
    groups: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Keep each group's rows in one fold; or none."),
    ] = None
    time_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Train on earlier rows, and test on later ones.")
    ] = None
    positive: Annotated[
        str | None, Option(metavar="LABEL", help="This label (1) against the rest (-1).")
    ] = None
    scale: Annotated[Scaling, Option(help="auto standardises tables.")] = Scaling.AUTO
    scoring: ScoringOption = None


@dataclass(frozen=True)
class ModelOptions:
    """The estimator's parameters, except C, gamma and epsilon, which `search` takes as lists.

    None selects the estimator's default.
    """

    svm_type: Annotated[SvmType | None, Option("--type", help="[default: c-svc]")] = None
    kernel: Annotated[str, Option(metavar="NAME", help=", ".join(KERNELS))] = "rbf"
    nu: Annotated[
        float | None, Option(help="For nu-svc, nu-svr and one-class.  [default: 0.5]")
    ] = None
    degree: Annotated[int, Option(help="For the polynomial kernel.")] = 3
    coef0: Annotated[float, Option(help="For the polynomial and sigmoid kernels.")] = 0.0
    tol: Annotated[float | None, Option(help="The KKT gap to stop at.  [default: 0.001]")] = None
    solver: Annotated[Solver, Option(help="platt and simplified need c-svc.")] = Solver.BATCHED
    probability: Annotated[bool, Option("--probability", help="Fit class probabilities.")] = False
    class_weight: Annotated[
        str | None, Option(metavar="WEIGHTS", help="balanced, or LABEL=W,...")
    ] = None
    device: DeviceOption = "auto"
    threads: ThreadsOption = None
    cache_size: Annotated[
        float | None, Option(metavar="MB", help="The memory limit for kernel values.")
    ] = None
    max_time: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Stop the solver after this time, with its best model."),
    ] = None
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Train on this Dask cluster.")
    ] = None
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, metavar="N", help="For splits and random pairs.")
    ] = 0


@dataclass(frozen=True)
class OutputOptions:
    output: Annotated[
        str | None, Option("-o", "--output", metavar="MODEL", help="Save the model here.")
    ] = None
    plot: Annotated[str | None, Option(metavar="FILE.png", help="Plot the result.")] = None
    as_json: JsonOption = False


def format_options(options: DataOptions | ModelOptions | FileOptions) -> list[str]:
    """Return the arguments for those fields of `options` that differ from their default."""
    arguments = []
    for field in fields(options):
        value = getattr(options, field.name)
        flag = "--type" if field.name == "svm_type" else f"--{field.name.replace('_', '-')}"
        if field.name == "data":
            arguments.append(value)
        elif value == field.default or value == []:
            continue
        elif field.name == "has_header":
            arguments.append(flag if value else "--no-header")
        elif isinstance(value, bool):
            arguments.append(flag)
        else:
            arguments += [flag, ",".join(value) if isinstance(value, list) else str(value)]
    return arguments


def split_list_option(values: list[str] | None) -> tuple[str, ...]:
    """Return the non-empty items of a repeatable option, whose `values` are comma-separated."""
    items = (item.strip() for value in values or [] for item in value.split(","))
    return tuple(item for item in items if item)


def parse_gamma(gamma: str | None, sigma: float | None) -> float | str | None:
    """Return the estimator's gamma for `--gamma` or `--sigma`, or None if neither is set."""
    if sigma is not None:
        if gamma is not None:
            raise ValueError("--sigma and --gamma are mutually exclusive. Give one of them.")
        if not 1e-150 < sigma < 1e150:  # so that gamma is finite and nonzero
            raise ValueError(f"--sigma must be between 1e-150 and 1e150; got {sigma:g}.")
        return 1 / (2 * sigma**2)
    if gamma is None or gamma in ("scale", "auto"):
        return gamma
    try:
        return float(gamma)
    except ValueError:
        raise ValueError(f"--gamma must be a number, scale or auto; got {gamma!r}.") from None


def parse_zero_based(feature_count: int | None, index_base: int | None) -> bool | None:
    """Return `zero_based` for loading a model: `--index-base` applies to it with `--features`."""
    return None if feature_count is None or index_base is None else index_base == 0
