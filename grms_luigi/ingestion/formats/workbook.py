"""Spreadsheet workbooks: selection of the sheets that hold data, and conversion of their cells to text."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from grms_luigi.errors import InputError, SettingError
from grms_luigi.ingestion.formats.compression import get_cache_key, read_into_memory
from grms_luigi.ingestion.formats.segments import ESTIMATED_ROW_BYTES, FileFormat, FileLocation, FileSegment
from grms_luigi.ingestion.formats.tables import RawTable, build_tables, expand_baskets
from grms_luigi.ingestion.schema.column_matching import SchemaRequest
from grms_luigi.ingestion.schema.header_detection import detect_schema, is_footer_row
from grms_luigi.ingestion.schema.table_schema import SAMPLE_ROW_COUNT, Row

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

_MIN_INEXACT_NUMBER = 1e15  # a spreadsheet keeps 15 significant digits
_workbook_cache = threading.local()  # each thread's last workbook: opening one parses the strings of all its sheets


@contextmanager
def _open_workbook(location: FileLocation) -> Iterator[CalamineWorkbook]:
    from python_calamine import CalamineError, CalamineWorkbook

    key = (get_cache_key(location.path), location.member)
    try:
        if getattr(_workbook_cache, "key", None) != key:
            _workbook_cache.workbook = CalamineWorkbook.from_filelike(read_into_memory(location))
            _workbook_cache.key = key
        yield _workbook_cache.workbook
    except CalamineError as error:
        raise InputError(
            f"Cannot read {location.label} as a workbook: {error}. It may be truncated, or have a password."
        ) from None


def close_workbook() -> None:
    vars(_workbook_cache).clear()


def _list_visible_sheets(location: FileLocation) -> list[str]:
    from python_calamine import SheetVisibleEnum

    with _open_workbook(location) as workbook:
        return [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]


def _load_sheet(location: FileLocation, sheet_name: str) -> CalamineSheet:
    with _open_workbook(location) as workbook:
        return workbook.get_sheet_by_name(sheet_name, load_merged_cells=True)


def _format_cell(cell: object) -> str:
    if isinstance(cell, float | int) and abs(cell) >= _MIN_INEXACT_NUMBER:
        return f"{cell:E}"  # id parsing rejects this notation
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _read_sheet_rows(sheet: CalamineSheet) -> Iterator[Row]:
    """Yield the rows as text. A vertically merged cell, such as an order's customer, is repeated in each row."""
    if not sheet.start:
        return
    first_row, first_column = sheet.start
    merged_columns = defaultdict(list)
    for (top_row, column), (bottom_row, _) in sheet.merged_cell_ranges or ():
        for row_index in range(top_row + 1, min(bottom_row + 1, first_row + sheet.height)):
            merged_columns[row_index].append(column - first_column)
    previous_row: Row = []
    for row_index, cells in enumerate(sheet.iter_rows()):
        row = list(map(_format_cell, cells))
        for column in merged_columns.get(row_index, ()):
            if 0 <= column < len(previous_row):
                row[column] = previous_row[column]
        yield row
        previous_row = row


def inspect_workbook(location: FileLocation, request: SchemaRequest) -> list[FileSegment]:
    """Return a segment for each sheet that holds data. If none does, raise the error of the longest sheet."""
    segments = []
    errors_by_row_count: dict[int, Exception] = {}
    for sheet_name in _list_visible_sheets(location):
        sheet = _load_sheet(location, sheet_name)
        sheet_location = replace(location, label=f"{location.label}, sheet {sheet_name}")
        head = list(islice(_read_sheet_rows(sheet), SAMPLE_ROW_COUNT))
        try:
            schema = detect_schema(head, request, sheet_location.label)
        except (InputError, SettingError) as error:
            if any(map(request.is_header, head)):
                raise
            errors_by_row_count.setdefault(sheet.height, error)
            continue
        if schema is not None:
            size = sheet.height * ESTIMATED_ROW_BYTES
            segment = FileSegment(sheet_location, FileFormat.SHEET, schema, size, sheet.height, sheet_name=sheet_name)
            segments.append(segment)
    if errors_by_row_count and not segments:
        raise errors_by_row_count[max(errors_by_row_count)]
    return _select_data_sheets(segments, request)


def _select_data_sheets(sheets: list[FileSegment], request: SchemaRequest) -> list[FileSegment]:
    """Return the sheets with a recognized header or, if there are none, those without a header. The rest are notes."""
    header_sheets = [sheet for sheet in sheets if sheet.schema.header]
    # Next to a sheet with users, a sheet with only orders holds order details, not more purchases.
    user_sheets = [sheet for sheet in header_sheets if request.has_role("user", sheet.schema.header)]
    data_sheets = user_sheets or header_sheets or sheets
    # A sheet of notes has one or two columns; one as wide as the data may be its continuation.
    widths = {sheet.schema.min_field_count for sheet in data_sheets}
    candidates = [sheet for sheet in sheets if not sheet.schema.header and sheet.schema.min_field_count in widths]
    has_count_candidate = any("count" in sheet.schema.columns for sheet in candidates)
    is_ambiguous = has_count_candidate if header_sheets else len(widths) > 1
    if is_ambiguous:
        raise InputError(f"{candidates[0].label} has no header, and may or may not hold purchases. Add a header.")
    return data_sheets


def read_sheet_tables(segment: FileSegment, batch_bytes: int) -> Iterator[RawTable]:
    assert segment.sheet_name is not None
    schema = segment.schema
    all_rows = enumerate(_read_sheet_rows(_load_sheet(segment.location, segment.sheet_name)))
    rows = ((index, row) for index, row in islice(all_rows, schema.skip_row_count, None) if "".join(row).strip())
    records = expand_baskets(rows, segment.label) if schema.is_baskets else _clear_footer(rows)
    return build_tables(records, schema, lambda index: f"{segment.label}, row {index + 1}", batch_bytes)


def _clear_footer(rows: Iterator[tuple[int, Row]]) -> Iterator[tuple[int, Row]]:
    """Yield `rows`, with the cells of the last one removed if it is a footer."""
    previous = next(rows, None)
    if previous is None:
        return
    for current in rows:
        yield previous
        previous = current
    last_index, last_row = previous
    yield last_index, [] if is_footer_row(last_row) else last_row
