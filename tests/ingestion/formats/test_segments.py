"""A log yields the same rows, in bounded batches, wherever it is split."""

import csv
import gzip
import io
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grms_luigi import ingestion
from grms_luigi.config.settings import Settings
from grms_luigi.errors import InputError
from support.logs import HEADER, ROWS, format_csv, load_in_splits, plan_splits, write_log, write_workbook

QUOTED_NOTES = st.text('a,"\n ', max_size=6).map(lambda note: '"' + note.replace('"', '""') + '"')
NOTES = QUOTED_NOTES | st.sampled_from(["", "a", '7" frame', 'a "b" c', 'a""', ' "a"'])
FIELDS = st.tuples(NOTES, st.sampled_from(["x", '"y"', "x,extra"]), NOTES) | st.tuples(NOTES, st.just("x"))


@given(st.lists(FIELDS, max_size=12), st.integers(1, 200), st.sampled_from(["\n", "\r\n", "\n\n"]), st.booleans())
def test_splits_match_csv_module(field_rows, split_bytes, line_ending, is_compressed):
    content = "user,before,item,after\n" + "u,,x,a\n" * 13
    content += "".join(",".join((f"u{index}", *fields)) + line_ending for index, fields in enumerate(field_rows))
    reader = csv.reader(io.StringIO(content, newline=""), skipinitialspace=True)
    expected_rows = []
    malformed_lines = []
    line_number = 1
    for row in reader:
        if len(row) == 4:
            expected_rows.append((row[0], row[2], 1))
        elif row:
            malformed_lines.append(f"line {line_number}")
        line_number = reader.line_num + 1
    path = write_log(gzip.compress(content.encode()) if is_compressed else content)
    rows, statistics, _ = load_in_splits(path, split_bytes, max_bad_rows=99)
    assert rows.rows() == expected_rows[1:]
    assert [error.split(", ")[1].partition(":")[0] for error in statistics.row_errors] == malformed_lines


@pytest.mark.parametrize("split_bytes", [30_000, 1 << 24])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "gbk"])
@pytest.mark.parametrize("malformed_row", ["u,x", "u,x,?,n"])
def test_row_error_reports_line_number_in_large_file(split_bytes, encoding, malformed_row):
    content = "Title\nuser,item,count,note\n" + 'u,x,1,"two\nlines"\n' * 20_000 + f"{malformed_row}\nu,全脂牛奶,1,n\n"
    path = write_log(content.encode(encoding))
    rows, statistics, _ = load_in_splits(path, split_bytes, max_bad_rows=1, encoding=encoding)
    assert rows.height == 20_001
    assert rows["item"][-1] == "全脂牛奶"
    assert "line 40003: " in statistics.row_errors[0]


def test_plan_splits_divides_plain_text():
    _, _, splits = load_in_splits(write_log(format_csv(ROWS * 1000)), split_bytes=10_000)
    assert len(splits) == 5


def test_plan_splits_combines_small_files():
    for day in range(30):
        write_log(format_csv([HEADER, *ROWS]) + "\n" * day, f"days/{day}.csv")
    rows, _, splits = load_in_splits("days", split_bytes=10_000)
    assert len(splits) == 1
    assert rows.rows() == ROWS * 30


@pytest.mark.parametrize("file_format", ["plain", "gz", "utf-16", "parquet", "xlsx"])
def test_splits_bound_batches_and_estimate_rows(file_format):
    rows = [(str(10**5 + index), str(1000 + index * 7919 % 997), 1) for index in range(40_000)]
    if file_format == "parquet":
        path = "log.parquet"
        pl.DataFrame(rows, schema=HEADER, orient="row").write_parquet(path)
    elif file_format == "xlsx":
        path = write_workbook(Log=[HEADER, *rows])
    else:
        data = format_csv([HEADER, *rows]).encode("utf-16" if file_format == "utf-16" else "utf-8")
        path = write_log(gzip.compress(data) if file_format == "gz" else data)
    splits = plan_splits(path, split_bytes=100_000)
    batch_sizes = [batch.rows.height for split in splits for batch in ingestion.read_split(split, Settings())]
    assert sum(batch_sizes) == 40_000
    assert max(batch_sizes) <= 10_000
    assert sum(split.estimated_row_count for split in splits) == pytest.approx(40_000, rel=0.1)


def test_relocated_split_reads_copy_and_names_original():
    [file] = ingestion.discover_files(write_log(format_csv(ROWS * 100) + "u,x\n"))
    split = plan_splits(file.path, split_bytes=1000)[-1]
    copy_path = Path(file.path).rename("copy").absolute().as_posix()
    [batch] = ingestion.read_split(split.relocate({file.path: copy_path}), Settings())
    assert "log.csv, line 401" in batch.statistics.row_errors[0]
    assert split.schema.segments[0].path == file.path


def test_read_split_detects_file_truncated_after_planning():
    split = plan_splits(write_log(format_csv(ROWS * 100)), split_bytes=1000)[-1]
    write_log(format_csv(ROWS))
    with pytest.raises(InputError, match="changed"):
        list(ingestion.read_split(split, Settings()))


def test_scheduling_code_imports_neither_polars_nor_numpy():
    write_log("u,x")
    script = """
import sys
from grms_luigi.databases.registry import is_database_url
from grms_luigi.ingestion import IngestionStatistics, discover_files, is_part_of_input, is_query
from grms_luigi.ingestion.formats import compression, encoding, segments, text
assert discover_files(".")
assert is_part_of_input(".", "x")
assert not is_database_url(".")
assert IngestionStatistics().format_summary()
assert not is_query("items.txt")
assert not {"polars", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
