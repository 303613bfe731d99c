"""Publishing to files."""

import csv
import resource
import stat
import threading
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest

from grms_luigi.errors import GuardError, JobError, SettingError, StorageError
from grms_luigi.publishing.destination import PublishRequest
from grms_luigi.publishing.file_destination import FileDestination
from support.results import EXPLAINED_SPEC, LISTS_SPEC, ROWS_A, ROWS_B, build_result_set, build_rows, ignore_progress

for_each_format = pytest.mark.parametrize("path", ["lists.tsv", "lists.csv", "lists.parquet"])
SPECIAL_ROWS = [("=1+1", 'a,"b', 0.1, 1, "@x"), ("=1+1", "-5", 0.0, 2, None), ("u-1", "+😀", 1 / 3, 1, "007")]


def publish_file(path, rows, table_spec=LISTS_SPEC, *, force=False, report_progress=ignore_progress, **overrides):
    result_set = replace(build_result_set(rows, table_spec), **overrides)
    destination = FileDestination(path, table_spec, result_set.fingerprint, "work")
    destination.publish_result(PublishRequest(result_set, force=force), report_progress)
    return destination


def test_tsv_writes_ids_verbatim_without_header():
    publish_file("out/lists.tsv", SPECIAL_ROWS, EXPLAINED_SPEC)
    assert Path("out/lists.tsv").read_text() == '=1+1\ta,"b\t0.1\n=1+1\t-5\t0.0\nu-1\t+😀\t0.33333334\n'
    assert [path.name for path in Path("out").iterdir()] == ["lists.tsv"]


def test_csv_escapes_formulas():
    publish_file("lists.csv", SPECIAL_ROWS, EXPLAINED_SPEC)
    assert list(csv.reader(Path("lists.csv").read_text().splitlines())) == [
        ["uid", "gid", "exp", "pos", "because"],
        ["'=1+1", 'a,"b', "0.1", "1", "'@x"],
        ["'=1+1", "'-5", "0.0", "2", ""],
        ["u-1", "'+😀", "0.33333334", "1", "007"],
    ]


def test_parquet_writes_ids_verbatim():
    publish_file("lists.parquet", SPECIAL_ROWS, EXPLAINED_SPEC)
    expected = pl.concat(build_result_set(SPECIAL_ROWS, EXPLAINED_SPEC).read_frames())
    assert pl.read_parquet("lists.parquet").equals(expected)


@pytest.mark.parametrize(("path", "read_file"), [("lists.csv", pl.read_csv), ("lists.parquet", pl.read_parquet)])
def test_writer_keeps_row_order_and_reports_on_calling_thread(path, read_file):
    threads = set()
    fractions = []

    def record_progress(status, fraction):
        threads.add(threading.current_thread())
        fractions.append(fraction)

    rows = build_rows(5000)
    publish_file(path, rows, report_progress=record_progress)
    assert read_file(path).rows() == rows
    assert threads == {threading.current_thread()}
    assert fractions[-1] == 1


@for_each_format
def test_exists_requires_unchanged_file(path):
    first = publish_file(path, ROWS_A)
    second = publish_file(path, ROWS_B)
    assert second.exists()
    assert not first.exists()
    assert publish_file(path, ROWS_A).exists()
    Path(path).write_bytes(Path(path).read_bytes()[:-1])
    assert not first.exists()
    Path(path).unlink()
    assert not first.exists()


@for_each_format
def test_publish_requires_force_for_empty_result(path):
    destination = publish_file(path, ROWS_A)
    with pytest.raises(GuardError, match=r"is empty.*--force"):
        publish_file(path, [])
    assert destination.exists()
    assert publish_file(path, [], force=True).exists()
    assert not destination.exists()


@for_each_format
def test_publish_keeps_live_file_on_failure(path):
    def yield_frames_and_fail():
        yield from build_result_set(ROWS_B).read_frames()
        raise JobError("a part is truncated")

    destination = publish_file(path, ROWS_A)
    with pytest.raises(JobError, match="a part is truncated"):
        publish_file(path, ROWS_B, read_frames=yield_frames_and_fail)
    with pytest.raises(JobError, match="8 rows of 9"):
        publish_file(path, ROWS_B, row_count=9)

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard_limit))  # simulates a full disk
    try:
        with pytest.raises(StorageError, match="Cannot write"):
            publish_file(path, build_rows(5000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert destination.exists()
    assert sorted(entry.name for entry in Path().iterdir()) == [path, "work"]


def test_publish_removes_only_own_temporary_files():
    own_file = Path(".lists.tsv.grms-draft-0123abcd")
    other_file = Path(".other.tsv.grms-draft-0123abcd")
    own_file.touch()
    other_file.touch()
    publish_file("lists.tsv", ROWS_A)
    assert other_file.exists()
    assert not own_file.exists()


def test_publish_keeps_symlink_and_permissions():
    Path("real.tsv").touch(0o600)
    Path("link.tsv").symlink_to("real.tsv")
    assert publish_file("link.tsv", ROWS_A).exists()
    assert Path("link.tsv").is_symlink()
    assert stat.S_IMODE(Path("real.tsv").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("path", "error_class", "message"),
    [
        ("a.txt", SettingError, "must end in"),
        ("directory.csv", StorageError, "is a directory"),
        ("file/a.csv", StorageError, "not a directory"),
    ],
)
def test_check_writable_rejects_invalid_path(path, error_class, message):
    Path("directory.csv").mkdir()
    Path("file").touch()
    with pytest.raises(error_class, match=message):
        FileDestination(path, LISTS_SPEC, "fingerprint", "work").check_writable()
