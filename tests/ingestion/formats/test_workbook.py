"""Spreadsheet workbooks."""

from datetime import datetime
from pathlib import Path
from unittest.mock import Mock

import pytest
import xlsxwriter

from grms_luigi.errors import InputError
from grms_luigi.ingestion.formats import workbook
from support.logs import HEADER, ROWS, load_log, parse_rows, write_workbook

TABLE = [HEADER, *ROWS]


def test_workbook_opens_once_for_all_sheets(monkeypatch):
    read_into_memory = Mock(wraps=workbook.read_into_memory)
    monkeypatch.setattr(workbook, "read_into_memory", read_into_memory)
    rows, _ = load_log(write_workbook(**{f"Day{day}": TABLE for day in range(30)}))
    assert rows.rows() == ROWS * 30
    assert read_into_memory.call_count == 2  # once to plan, and once to read


def test_workbook_finds_data_on_later_sheets():
    path = write_workbook(
        About=[["Sales report"], ["Year", 2024], ["Shop", "North"]],
        Empty=[],
        January=[[], ["", "January"], [], *(("", *row) for row in TABLE[:3]), [], ["", "Total", "", 3]],
        Products=[["sku", "price"], ["007", 2.5]],
        February=[HEADER[::-1], *((count, item_id, int(user_id)) for user_id, item_id, count in ROWS[2:])],
    )
    rows, _ = load_log(path)
    assert rows.rows() == ROWS


def test_workbook_repeats_vertically_merged_cell():
    rows_without_user = [(None, *row[1:]) for row in ROWS[:2]]
    with xlsxwriter.Workbook("log.xlsx") as writer:
        sheet = writer.add_worksheet()
        for row_index, row in enumerate([HEADER, *rows_without_user, *ROWS[2:]], start=1):
            sheet.write_row(row_index, 2, row)
        sheet.merge_range("C3:C4", ROWS[0][0])
    rows, _ = load_log("log.xlsx")
    assert rows.rows() == ROWS


def test_workbook_reads_headerless_sheets():
    rows, _ = load_log(write_workbook(One=ROWS[:2], Two=ROWS[2:]))
    assert rows.rows() == ROWS


def test_workbook_rejects_ambiguous_headerless_sheet():
    with pytest.raises(InputError, match="sheet Two has no header"):
        load_log(write_workbook(One=TABLE, Two=ROWS))


def test_workbook_converts_dates_and_rejects_rounded_ids():
    cells = [("u", 9781234567897, datetime(2024, 1, 2)), ("u", "1" * 20, 45293), ("u", 1.2345678901234567e19, 45293)]
    path = write_workbook(Log=[[], ("user", "item", "date"), *cells])
    rows, statistics = load_log(path, history=1, max_bad_rows=1)
    assert rows.rows() == [("u", "9781234567897", 1, 1704153600), ("u", "1" * 20, 1, 1704153600)]
    assert "sheet Log, row 5: " in statistics.row_errors[0]


def test_workbook_rejects_sheet_without_users():
    content = Path(write_workbook(Log=[("id", "goods"), (1, "milk")])).read_bytes()
    with pytest.raises(InputError, match="sheet Log has no user column"):
        parse_rows(content)


def test_workbook_rejects_truncated_file():
    content = Path(write_workbook(Log=TABLE)).read_bytes()
    with pytest.raises(InputError, match="as a workbook"):
        parse_rows(content[:200])
