"""The sources of interactions, and the schema that a frame hands to step 1."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest

from grms_luigi.errors import InputError, StorageError
from grms_luigi.ingestion import (
    FileSource,
    FrameSource,
    IngestionSettings,
    QuerySource,
    RequiredColumns,
    build_source,
    discover_files,
    open_source,
)
from grms_luigi.ingestion.column_selection import ColumnSelector
from support.logs import HEADER, ROWS, format_csv, load_log, write_log


def disable_inference(monkeypatch):
    monkeypatch.setattr(ColumnSelector, "select_columns", lambda _: pytest.fail("The schema was inferred again."))


def test_file_source_infers_schema_once(monkeypatch):
    source = FileSource(discover_files(write_log(format_csv([HEADER, *ROWS]))), IngestionSettings())
    assert source.schema.columns == {"user": 0, "item": 1, "count": 2}
    disable_inference(monkeypatch)
    rows, _ = source.read_all()
    assert rows.rows() == ROWS


def test_open_source_snapshots_query():
    with closing(sqlite3.connect("shop.db")) as connection:
        connection.executescript("create table sales (user, item); insert into sales values ('u', 'x')")
    with open_source(IngestionSettings(purchases="sqlite:///shop.db", query="select * from sales")) as source:
        assert isinstance(source, QuerySource)
        rows, _ = source.read_all()
    assert rows.rows() == [("u", "x", 1)]


def test_frame_source_reuses_inferred_schema(monkeypatch):
    frame = pl.DataFrame({"sku": ["x", "y"], "customer_id": [7, 8], "price": [1.5, 0.0], "date": ["25/01/2024"] * 2})
    path = FrameSource.from_frame(frame, ".", IngestionSettings(where="price > 0")).path
    disable_inference(monkeypatch)
    rows, _ = load_log(path, where="price > 0")
    assert rows.rows() == [("7", "x", 1, 1706140800, 1.5)]


def test_frame_source_stores_interactions_without_inference(monkeypatch):
    content = "user,item,qty,time,order,event\nu,x,2,2024-01-01,1,purchase\nu,y,,2024-01-02,,view\n"
    expected_rows, expected_statistics = load_log(write_log(content))
    disable_inference(monkeypatch)
    source = FrameSource.from_interactions(lambda: expected_rows.iter_slices(1), expected_rows.columns, ".")
    rows, statistics = load_log(source.path, guests="none")
    assert rows.equals(expected_rows)
    assert statistics.last_time == expected_statistics.last_time


def test_frame_source_checks_required_columns():
    rows = pl.DataFrame({"user": ["u"], "item": ["x"], "count": [1.0]})
    files = FrameSource.from_interactions(rows.iter_slices, rows.columns, ".").files
    with pytest.raises(InputError, match=r"^the training rows has no time column"):
        build_source(files, IngestionSettings(), RequiredColumns(timestamps=True)).plan_splits()


@pytest.mark.parametrize(("count", "message"), [("?", "the frame, row 1: "), ("0", "no purchases in the frame")])
def test_frame_source_errors_omit_temporary_path(count, message):
    frame = pl.DataFrame({"user": ["u"], "item": ["x"], "qty": [count]})
    with pytest.raises(InputError, match=message) as error:
        FrameSource.from_frame(frame, ".", IngestionSettings()).read_all()
    assert ".parquet" not in str(error.value)


def test_frame_source_reports_write_failure():
    with pytest.raises(StorageError, match=r"Cannot write the frame to .*absent.*TMPDIR"):
        FrameSource.from_frame(pl.DataFrame({"user": ["u"], "item": ["x"]}), "absent", IngestionSettings())
