"""The output of `predict`: a table of predictions, written as CSV or Parquet."""

import csv
import io
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpusmo.cli.console import escape_control_characters
from gpusmo.cli.predictions import Predictions
from gpusmo.io.atomic_write import atomic_write
from gpusmo.io.readers.cell_parsing import is_number
from gpusmo.io.readers.dataset import Dataset
from gpusmo.io.readers.label_codec import LabelCodec

_SIGNED_WORD = re.compile(r"[-+@]\w+")  # such as -ve or @bob: with no operator, it can run nothing
_UNSUPPORTED_SUFFIX = re.compile(r"\.(xlsx?|ods|np[yz]|jsonl?|feather|gsmo|gz|bz2|xz|zip)")


@dataclass(frozen=True)
class PredictionTable:
    table: pa.Table
    has_header: bool  # in CSV
    first_score_index: int  # the first column of decision values or probabilities

    def write_output(self, path: str | None, escape: bool) -> None:
        """Write to `path` in the format of its suffix; if it is None, as CSV to standard output."""
        if path is None:
            # A terminal would interpret control characters, so they are escaped regardless.
            escape_controls = escape or sys.stdout.isatty()
            sys.stdout.writelines(self._format_lines(",", escape, escape_controls))
            return
        with atomic_write(path) as file:
            if (suffix := Path(path).suffix.lower()) == ".parquet":
                pq.write_table(self.table, file)
            else:
                delimiter = "\t" if suffix == ".tsv" else ","
                lines = self._format_lines(delimiter, escape, escape_controls=False)
                file.writelines(line.encode() for line in lines)

    def _format_lines(
        self, delimiter: str, escape_formulas: bool, escape_controls: bool
    ) -> Iterator[str]:
        columns: list[Iterable[str]] = [
            map(_format_cell if index < self.first_score_index else "{:.9g}".format, cells)
            for index, cells in enumerate(column.to_pylist() for column in self.table.columns)
        ]
        header = [self.table.column_names] if self.has_header else []
        changed_count = 0
        for row in chain(header, zip(*columns, strict=True)):
            cells = list(map(_escape_formula, row) if escape_formulas else row)
            if escape_controls:
                cells = list(map(escape_control_characters, cells))
            changed_count += sum(map(str.__ne__, cells, row))
            line = io.StringIO()
            csv.writer(line, delimiter=delimiter).writerow(cells)
            yield line.getvalue().removesuffix("\r\n") + "\n"
        if changed_count:
            warnings.warn(
                f"{changed_count:,} cell(s) were changed, so that no spreadsheet or terminal runs "
                "them: a formula gains an apostrophe. For exact text, give --no-escape or "
                "-o FILE.parquet.",
                stacklevel=2,
            )


def check_output_format(path: str) -> None:
    if _UNSUPPORTED_SUFFIX.fullmatch(suffix := Path(path).suffix.lower()):
        raise ValueError(f"predict cannot write {suffix}. Name a .csv, .tsv or .parquet file.")


def build_prediction_table(
    codec: LabelCodec,
    dataset: Dataset,
    predictions: Predictions,
    id_name: str | None,
    header: str | None,
    with_decision_values: bool,
) -> PredictionTable:
    """Return the columns of any IDs, the predictions, any decision values and any probabilities."""
    row_count = dataset.X.shape[0]
    names = []
    columns: list[Any] = []
    if id_name:
        names.append(id_name)
        columns.append(np.arange(1, row_count + 1) if dataset.ids is None else dataset.ids)
    y_pred = predictions.y_pred
    names.append("prediction")
    columns.append(y_pred if predictions.is_regression else codec.decode_predictions(y_pred))
    first_score_index = len(names)
    if with_decision_values:
        values = predictions.decision_values.reshape(row_count, -1)
        if values.shape[1] == 1:
            names.append("decision")
        else:
            names += [f"decision_{name}" for name in codec.decode_predictions(predictions.classes)]
        columns += list(values.T)
    header_names = [name.strip() for name in header.split(",")] if header else []
    # A header that names exactly the columns so far, as for a submission, omits probabilities.
    if predictions.has_probabilities and len(header_names) != len(names):
        names += codec.decode_predictions(predictions.classes)
        columns += list(predictions.probabilities.T)
    if header_names and len(header_names) != len(names):
        raise ValueError(
            f"--header has {len(header_names)} name(s) for the {len(names)} column(s) "
            f"{','.join(names[:8])}. Give one for each; --id NAME adds a column of IDs."
        )
    table = pa.table(columns, header_names or names)
    return PredictionTable(table, bool(header_names) or len(names) > 1, first_score_index)


def _format_cell(value: object) -> str:
    return "" if value is None else str(value)


def _escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would run it as a formula."""
    is_formula = len(cell) > 1 and cell[0] in "=+-@\t\r" and not is_number(cell)
    return "'" + cell if is_formula and not _SIGNED_WORD.fullmatch(cell) else cell
