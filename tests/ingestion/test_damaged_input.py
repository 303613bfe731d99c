"""Damaged quoting and directories, which would lose rows without an error if they were not detected."""

import os
from pathlib import Path

import pytest

from grms_luigi.errors import InputError, StorageError
from grms_luigi.ingestion import discover_files, is_part_of_input
from support.logs import load_in_splits, load_purchased_items, parse_rows, write_log


@pytest.mark.parametrize("enclosed_row_count", [0, 1, 4000])
@pytest.mark.parametrize("last_line", ['v,y,tall",1\n', 'v,y",tall,1\n'])
def test_reader_rejects_rows_between_stray_quotes(enclosed_row_count, last_line):
    content = 'user,item,note,qty\nu,x,"big,1\n' + "w,z,n,1\n" * enclosed_row_count + last_line
    max_bad_rows = 5 if enclosed_row_count > 1 or 'tall"' in last_line else 0
    with pytest.raises(InputError, match="line 2"):
        parse_rows(content, max_bad_rows=max_bad_rows)


def test_reader_unescapes_backslash_quotes_in_any_split():
    content = "user,item,qty\n" + '"u","x","1"\n' * 20_000 + '"u","12\\"","1"\n"u","a \\"b\\", c","1"\n'
    rows, _, _ = load_in_splits(write_log(content), 100_000)
    assert rows["item"][-2:].to_list() == ['12"', 'a "b", c']


def test_reader_keeps_trailing_backslash():
    assert parse_rows('"u","C:\\dir\\","1"\n') == [("u", "C:\\dir\\", 1)]


@pytest.mark.parametrize("purchases", ["table", "table/data/day=1", "table/data/*/*.csv"])
@pytest.mark.parametrize(
    ("metadata_path", "table_format"),
    [("_delta_log/0.json", "Delta"), (".hoodie/hoodie.properties", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_discovery_rejects_versioned_table(metadata_path, table_format, purchases):
    write_log("u,x\n", "table/data/day=1/part.csv")
    write_log("{}", f"table/{metadata_path}")
    with pytest.raises(InputError, match=f"table is a table of {table_format}"):
        discover_files(purchases)


def test_discovery_rejects_dangling_link():
    write_log("u,x\n", "log/a.csv")
    Path("log/b.tsv").symlink_to("gone.tsv")
    with pytest.raises(InputError, match=r"b\.tsv is a link to gone\.tsv, which does not exist"):
        discover_files("log")
    assert load_purchased_items("log/*.csv") == {"u": "x"}


@pytest.mark.parametrize("list_files", [discover_files, lambda path: is_part_of_input(path, "work")])
def test_discovery_reports_unreadable_directory_in_one_line(monkeypatch, list_files):
    def deny_access(directory):  # the tests may run as root, which can read any directory
        raise PermissionError(13, "Permission denied", directory)

    write_log("u,x\n", "log/a.csv")
    monkeypatch.setattr(os, "listdir", deny_access)
    with pytest.raises(StorageError, match=r"^Cannot list \S*log: Permission denied\.$"):
        list_files("log")
