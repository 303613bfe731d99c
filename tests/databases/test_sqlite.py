"""Check SQLite's file, and what a read-only website finds in it."""

import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from grms_luigi.databases.registry import create_backend
from grms_luigi.errors import DatabaseError, StorageError
from support.concurrency import run_in_process
from support.databases import execute_sql, open_connection, read_sorted_rows
from support.requirements import require_dependency
from support.results import POPULAR_SPEC, ROWS_A, ROWS_B, build_destination, build_rows, publish_rows

NOBODY_USER_ID = 65534


@pytest.fixture
def public_path():
    """Return a path for a database, in a directory that other accounts can read."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory) / "shop.db"


def assert_website_reads(path, expected_rows):
    """Read the table. If the tests run as root, do so as an account that can write neither file nor directory."""
    if os.geteuid() == 0:
        os.setuid(NOBODY_USER_ID)
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
        assert connection.execute("SELECT * FROM results").fetchall() == expected_rows


def publish_with_size_limit(url, rows, max_file_bytes):
    """Have the kernel kill this process in the write that would take a file past `max_file_bytes`."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    publish_rows(url, rows, force=True)


def read_journal_mode(url):
    return execute_sql(url, "SELECT * FROM sqlite_master", "PRAGMA journal_mode")[0][0]


def test_website_reads_after_kill_in_commit(public_path):
    url = f"sqlite:///{public_path}"
    publish_rows(url, ROWS_A)
    assert run_in_process(publish_with_size_limit, url, build_rows(20_000), 200_000) == -signal.SIGXFSZ
    assert run_in_process(assert_website_reads, public_path, ROWS_A) == 0
    assert build_destination(url, ROWS_A).exists()  # as in `grms status`, which must leave the file readable
    assert run_in_process(assert_website_reads, public_path, ROWS_A) == 0
    publish_rows(url, ROWS_B)
    assert run_in_process(assert_website_reads, public_path, ROWS_B) == 0
    assert list(public_path.parent.glob("shop.db*")) == [public_path]
    assert read_journal_mode(url) == "delete"


def test_journal_mode_is_restored_after_website_disconnects(public_path):
    url = f"sqlite:///{public_path}"
    publish_rows(url, ROWS_A)
    with closing(sqlite3.connect(f"{public_path.as_uri()}?mode=ro", uri=True)) as website:
        publish_rows(url, ROWS_B, report_progress=lambda *_: website.execute("SELECT * FROM results").fetchall())
        assert website.execute("SELECT * FROM results").fetchall() == ROWS_B
    assert build_destination(url, ROWS_B).exists()
    assert run_in_process(assert_website_reads, public_path, ROWS_B) == 0
    publish_rows(url, ROWS_A)
    assert read_journal_mode(url) == "delete"


def test_publish_keeps_users_wal_mode(sqlite):
    execute_sql(sqlite, "PRAGMA journal_mode = WAL")
    publish_rows(sqlite, ROWS_A)
    assert read_journal_mode(sqlite) == "wal"


@pytest.mark.parametrize("is_upgrade", [False, True], ids=["new_file", "earlier_release"])
def test_file_passes_integrity_check_of_system_sqlite(sqlite, is_upgrade):
    """Debian 12 has SQLite 3.40, which reports NULL values that are not there."""
    require_dependency(shutil.which("sqlite3"), "SQLite's shell (sqlite3 on PATH)")
    if is_upgrade:
        columns = "uid TEXT NOT NULL, gid TEXT NOT NULL, exp INTEGER NOT NULL, pos INTEGER NOT NULL"
        definition = f"/* Made by GRMS, format 1 */ {columns}, PRIMARY KEY (uid, pos)"
        execute_sql(sqlite, f"CREATE TABLE results ({definition}) WITHOUT ROWID")
    for rows in (ROWS_A, ROWS_B):
        publish_rows(sqlite, rows)
    publish_rows(sqlite, [("g", 0.5, 1)], POPULAR_SPEC, "results_popular")
    assert subprocess.check_output(["sqlite3", "shop.db", "PRAGMA integrity_check"], text=True) == "ok\n"
    assert read_sorted_rows(sqlite) == ROWS_B


def test_idle_connection_sees_new_rows(sqlite):
    publish_rows(sqlite, ROWS_A)
    with closing(open_connection(sqlite)) as website:
        assert website.execute("SELECT * FROM results").fetchall() == ROWS_A
        publish_rows(sqlite, ROWS_B)
        assert website.execute("SELECT * FROM results").fetchall() == ROWS_B


def test_insert_respects_variable_limit(sqlite, monkeypatch):
    original_connect = sqlite3.connect

    def connect_with_limit(*arguments, **options):
        connection = original_connect(*arguments, **options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_limit)
    rows = build_rows(4000)
    publish_rows(sqlite, rows)
    assert read_sorted_rows(sqlite) == rows


def test_delete_rows_erases_ids_from_file(sqlite):
    for item_id in "abc":
        publish_rows(sqlite, [(f"user-{number}-", item_id, 1, 1) for number in range(2000)])
    with create_backend(sqlite).open_session() as session, session.lock_tables(["results"]):
        for table_name in ("results", "results_grms_previous"):
            session.delete_rows(table_name, "uid", ["user-77-"])
    stored_bytes = b"".join(path.read_bytes() for path in Path().glob("shop.db*"))
    assert b"user-78-" in stored_bytes
    assert b"user-77-" not in stored_bytes


def test_directory_is_created_only_by_publish(tmp_path):
    destination = build_destination("sqlite:///new/shop.db", ROWS_A)
    destination.check_writable()
    assert not destination.exists()
    assert not (tmp_path / "new").exists()
    assert publish_rows("sqlite:///new/shop.db", ROWS_A).exists()


def test_check_rejects_other_file(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, but long enough to have a header")
    with pytest.raises(DatabaseError, match="not a database"):
        build_destination("sqlite:///notes.txt", ROWS_A).check_writable()


def test_check_rejects_directory(tmp_path):
    (tmp_path / "shop").mkdir()
    with pytest.raises(StorageError, match="is a directory"):
        build_destination("sqlite:///shop", ROWS_A).check_writable()
