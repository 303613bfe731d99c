"""Check that a reader whose snapshot predates the swap gets one complete table, or an error that says to retry."""

import shutil
import subprocess
from contextlib import closing

import pymysql
import pytest

from grms_luigi.databases.registry import create_backend
from grms_luigi.publishing.table_destination import roll_back_table
from support.databases import execute_sql, get_backend_name, open_connection
from support.requirements import require_dependency
from support.results import CREATE_CLASSIC_TABLE, build_rows, publish_rows

OLD_ROWS = build_rows(300, "a")
NEW_ROWS = build_rows(400, "b")
TABLE_DEFINITION_CHANGED_CODE = 1412
BEGIN_SNAPSHOT_STATEMENTS = {
    "sqlite": ["BEGIN", "SELECT COUNT(*) FROM sqlite_master"],
    "mysql": ["START TRANSACTION WITH CONSISTENT SNAPSHOT"],
    "postgresql": ["BEGIN ISOLATION LEVEL REPEATABLE READ", "SELECT 1"],
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("grms_luigi.publishing.loader.ROWS_PER_CHUNK", 100)


def count_visible_rows(reader, table_name):
    cursor = reader.cursor()
    try:
        cursor.execute(f"SELECT COUNT(*) FROM {table_name}")
        return cursor.fetchone()[0]
    except pymysql.OperationalError as error:
        assert error.args[0] == TABLE_DEFINITION_CHANGED_CODE
        return "retry"


@pytest.mark.parametrize("setup_statements", [[], [CREATE_CLASSIC_TABLE]], ids=["managed", "user_table"])
def test_transaction_started_during_load_sees_complete_table(database, setup_statements):
    execute_sql(database, "SELECT 1", *setup_statements)
    publish_rows(database, OLD_ROWS)
    readers = []

    def begin_snapshot(status, _):
        if not status.startswith("Locking"):
            reader = open_connection(database)
            readers.append(reader)
            for statement in BEGIN_SNAPSHOT_STATEMENTS[get_backend_name(database)]:
                reader.cursor().execute(statement)

    publish_rows(database, NEW_ROWS, report_progress=begin_snapshot)
    assert len(readers) > 5
    for reader in readers[::2]:
        with closing(reader):
            assert count_visible_rows(reader, "results") in (len(OLD_ROWS), len(NEW_ROWS), "retry")
            assert count_visible_rows(reader, "results_grms_marker") in (1, "retry")
    roll_back_table(database, "results")
    for reader in readers[1::2]:
        with closing(reader):
            assert count_visible_rows(reader, "results") == len(OLD_ROWS)


def test_dump_started_during_load_sees_complete_table(mariadb):
    require_dependency(shutil.which("mariadb-dump"), "mariadb-dump")
    execute_sql(mariadb, "CREATE TABLE orders AS SELECT seq, REPEAT('x', 100) AS filler FROM seq_1_to_20000")
    publish_rows(mariadb, OLD_ROWS)
    url = create_backend(mariadb).url
    command = ["mariadb-dump", "--no-defaults", "-h127.0.0.1", f"-P{url.port}", "-uroot", "--single-transaction"]
    command += [url.database, "orders", "results"]
    dumps = []

    def start_dump(status, _):
        # The dump blocks in `orders` until after the swap, because nothing reads the rest of its output.
        if status.startswith("Loading") and not dumps:
            dumps.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
            dumps[0].stdout.read(10_000)

    publish_rows(mariadb, NEW_ROWS, report_progress=start_dump)
    stdout, stderr = dumps[0].communicate()
    if dumps[0].returncode:
        assert b"please retry transaction" in stderr
    else:
        assert stdout.count(b"('u0") in (len(OLD_ROWS), len(NEW_ROWS))
