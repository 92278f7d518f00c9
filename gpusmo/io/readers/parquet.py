"""Parquet tables. A column of lists, such as an embedding, becomes a column for each item."""

from collections.abc import Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpusmo.io.readers.cell_parsing import quote_cell
from gpusmo.io.readers.column import ArrowArray
from gpusmo.io.readers.dataset import ReaderOptions
from gpusmo.io.readers.table import Table, parse_columns


def read_parquet(source: str, arrow_file: pa.NativeFile, options: ReaderOptions) -> Table:
    with arrow_file:
        file = pq.ParquetFile(arrow_file, page_checksum_verification=True)
        table = file.read_row_groups(_select_row_groups(file, options.limit))[: options.limit]
    if not table.num_rows:
        raise ValueError("it has no rows. Check that this is the right file")
    table.validate(full=True)
    named_arrays = list(chain(*map(_flatten_column, table.schema.names, table.columns)))
    names = [name for name, _ in named_arrays]
    columns = parse_columns([cells for _, cells in named_arrays], names, options)
    return Table(source, columns, decimal=options.decimal)


def _select_row_groups(file: pq.ParquetFile, limit: int | None) -> list[int]:
    """Return the indices of the row groups that hold the first `limit` rows."""
    indices = []
    row_count = 0
    for index in range(file.num_row_groups):
        if not limit or row_count < limit:
            indices.append(index)
        row_count += file.metadata.row_group(index).num_rows
    return indices


def _flatten_column(name: str, cells: ArrowArray) -> Iterator[tuple[str, ArrowArray]]:
    """Yield the name and the cells of each scalar column that `cells` holds."""
    cells = _convert_logical_type(cells)
    if isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        if row := (lengths != lengths[0]).argmax():
            raise ValueError(
                f"the list in row {row + 1}, column {quote_cell(name)} has another length"
            )
        for index in range(lengths[0]):
            yield from _flatten_column(f"{name}[{index}]", pc.list_element(cells, index))
    elif pa.types.is_nested(cells.type) or "binary" in str(cells.type):
        yield name, pa.nulls(len(cells), pa.string())  # such as images, which hold no feature
    elif not name.startswith("__index_level_"):  # the index that pandas adds for shuffled rows
        yield name, pc.if_else(cells, "True", "False") if cells.type == pa.bool_() else cells


def _convert_logical_type(cells: ArrowArray) -> ArrowArray:
    """Return `cells` as lists, primitive numbers or strings, where their type allows it."""
    if isinstance(cells.type, pa.UuidType):
        return pa.array([value and str(value) for value in cells.to_pylist()], pa.string())
    if isinstance(cells.type, pa.BaseExtensionType):  # JSON, tensors, pandas' periods and intervals
        storage = [chunk.storage for chunk in pa.chunked_array(cells).chunks]
        cells = pa.chunked_array(storage, cells.type.storage_type)
    if pa.types.is_dictionary(cells.type):
        return _convert_logical_type(cells.cast(cells.type.value_type))
    if pa.types.is_struct(cells.type) and cells.type.names == ["left", "right"]:
        endpoints = [pc.struct_field(cells, name).cast(pa.string()) for name in cells.type.names]
        return pc.binary_join_element_wise(*endpoints, " to ")
    if pa.types.is_float16(cells.type):
        return cells.cast(pa.float32())
    if pa.types.is_decimal(cells.type) and cells.type.scale > 0:
        return cells.cast(pa.string()).cast(pa.float64())
    return cells.cast(pa.string()) if pa.types.is_string_view(cells.type) else cells
