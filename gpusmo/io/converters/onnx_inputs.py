"""The inputs of an ONNX graph, and their encoding as a float64 matrix."""

from typing import TYPE_CHECKING

import numpy as np

from gpusmo.io.converters.category_rules import NO_CATEGORY, CategoryRule, list_category_rules
from gpusmo.io.converters.spelling_patterns import PADDING_PATTERN
from gpusmo.io.encoding import TableEncoder
from gpusmo.io.readers.column import list_numeric_codes

if TYPE_CHECKING:  # importing it needs the extra `onnx`
    from gpusmo.io.converters.onnx_graph import Graph

_STRING_OPSET = 20  # the first with RegexFullMatch and StringConcat
_QUOTED_CELL_PATTERN = f"""(?s){PADDING_PATTERN}(?:".*"|'.*'){PADDING_PATTERN}"""


def add_matrix_input(
    graph: "Graph", encoder: TableEncoder | None, feature_count: int, dtype: type
) -> str:
    """Add the input `X`, and return its rows. Any `encoder` has only numeric columns."""
    rows = graph.add_input("X", dtype, feature_count)
    rows = graph.cast(rows) if encoder is None else _add_imputation(graph, rows, encoder, dtype)
    return _add_finite_check(graph, rows, "X contains NaN or infinity")


def add_column_inputs(graph: "Graph", encoder: TableEncoder, names: list[str], dtype: type) -> str:
    """Add an input for each of the columns `names`, and return the rows that `encoder` gives."""
    inputs = [
        graph.add_input(name, object if index in encoder.categorical else dtype, 1)
        for index, name in enumerate(_make_names_unique(names))
    ]
    blocks = []
    if numeric := [name for index, name in enumerate(inputs) if index not in encoder.categorical]:
        numbers = _add_imputation(graph, graph.Concat(*numeric, axis=1), encoder, dtype)
        blocks.append(_add_finite_check(graph, numbers, "A numeric column contains infinity"))
    for index, categories in zip(encoder.categorical, encoder.categories_, strict=True):
        if categories:
            rules = list_category_rules(categories, encoder.missing_values)
            category_indices = _add_category_indices(graph, inputs[index], rules)
            blocks.append(graph.cast(graph.Equal(category_indices, np.arange(len(categories)))))
    return graph.Concat(*blocks, axis=1)


def _make_names_unique(names: list[str]) -> list[str]:
    """Return `names`, in which an empty or repeated one is replaced by x and its column index."""
    used_names = set(names)
    unique_names: dict[str, None] = {}
    for index, name in enumerate(names):
        if not name or name in unique_names:
            name = f"x{index}"
            while name in used_names:
                name += "_"
        unique_names[name] = None
    return list(unique_names)


def _add_imputation(graph: "Graph", numbers: str, encoder: TableEncoder, dtype: type) -> str:
    """Return `numbers` in float64, with the medians in place of NaN and missing-value codes."""
    is_missing = graph.IsNaN(numbers)
    for code in list_numeric_codes(tuple(encoder.missing_values or ())):
        is_missing = graph.Or(is_missing, graph.Equal(numbers, np.array(code, dtype)))
    return graph.Where(is_missing, np.array(encoder.medians_), graph.cast(numbers))


def _add_finite_check(graph: "Graph", rows: str, message: str) -> str:
    is_invalid = graph.IsNaN(graph.ReduceSum(graph.Sub(rows, rows), keepdims=0))
    return graph.add_assertion(rows, is_invalid, message)


def _add_category_indices(graph: "Graph", cells: str, rules: list[CategoryRule]) -> str:
    """Return the category index of the first of `rules` that each of `cells` matches.

    ONNX cannot strip a string, so each pattern also matches the white space and the quotes. RE2
    has no backreference to pair the quotes, so both ends of a cell get a flag: 1 if it is quoted.
    """
    graph.require_opset(_STRING_OPSET)
    is_quoted = graph.RegexFullMatch(cells, pattern=_QUOTED_CELL_PATTERN)
    flags = graph.Where(is_quoted, np.array("1"), np.array("0"))
    cells = graph.StringConcat(graph.StringConcat(flags, cells), flags)
    matches = []
    for rule in rules:
        prefix = f"""1{PADDING_PATTERN}["']"""
        if not rule.needs_quotes:
            prefix += f"|0{PADDING_PATTERN}"
        suffix = f"""["']{PADDING_PATTERN}1|{PADDING_PATTERN}0"""
        pattern = f"(?:{prefix}){rule.pattern}(?:{suffix})"
        matches.append(graph.RegexFullMatch(cells, pattern=pattern))
    # A last column of ones is the first match of an unseen value.
    matches_by_rule = graph.Pad(
        graph.cast(graph.Concat(*matches, axis=1), np.int32), [0, 0, 0, 1], np.int32(1)
    )
    category_indices = [*(rule.category_index for rule in rules), NO_CATEGORY]
    return graph.Gather(category_indices, graph.ArgMax(matches_by_rule, axis=1))
