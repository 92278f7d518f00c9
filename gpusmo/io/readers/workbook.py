"""A sheet of an Excel or OpenDocument workbook, which is read as its CSV export would be."""

from typing import IO, Any

import pyarrow as pa

from gpusmo.io.readers.cell_parsing import format_list
from gpusmo.io.readers.column import Column
from gpusmo.io.readers.csv_parser import encode_csv


def convert_sheet(
    stream: IO[bytes], sheet_name: str | None, decimal_mark: str | None
) -> tuple[bytes, str]:
    """Return a sheet as CSV, and its decimal mark, which is inferred if `decimal_mark` is None."""
    try:
        from python_calamine import CalamineError, CellError, load_workbook
    except ImportError as error:
        raise ValueError("workbooks need pip install 'gpusmo[excel]'. Or save as CSV") from error
    try:
        with load_workbook(stream) as workbook:
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False)
                for name in workbook.sheet_names
            }
    except CalamineError as error:
        raise ValueError(f"it is damaged, locked or no workbook ({error})") from error
    rows = _select_sheet(sheets, sheet_name).to_python(skip_empty_area=False, preserve_errors=True)
    text_cells = [cell for row in rows for cell in row if type(cell) is str]
    mark = decimal_mark or _infer_decimal_mark(text_cells)

    def format_cell(cell: object) -> str:
        if type(cell) is float:
            return str(cell).removesuffix(".0").replace(".", mark)
        return cell.value if isinstance(cell, CellError) else str(cell)

    return encode_csv(map(format_cell, row) for row in rows), mark


def _select_sheet(sheets: dict[str, Any], sheet_name: str | None) -> Any:
    """Return the sheet with this name or number from 1, or else the only one that holds a table."""
    if sheet_name:
        sheet_by_number = {str(number): sheet for number, sheet in enumerate(sheets.values(), 1)}
        sheet_by_key = sheet_by_number | sheets
        candidates = [sheet_by_key[sheet_name]] if sheet_name in sheet_by_key else []
    else:
        tables = [sheet for sheet in sheets.values() if sheet.height > 1 and sheet.width > 1]
        candidates = tables or list(sheets.values())
    if len(candidates) != 1:
        raise ValueError(f"its sheets are {format_list(sheets)}. Name one with --sheet")
    return candidates[0]


def _infer_decimal_mark(texts: list[str]) -> str:
    """Return the mark of the numbers that are stored as text. Numeric cells have none."""
    column = Column(pa.array(["", *texts]), decimal=",")
    if len(column.proven_marks) == 1:
        return min(column.proven_marks)
    if column.ambiguous_separators:
        text = column.get_texts()[column.find_ambiguous_rows().argmax()]
        raise ValueError(f"the text {text} may have a thousands separator. See --decimal")
    return "."
