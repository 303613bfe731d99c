"""Load with LOAD DATA LOCAL, which MariaDB allows by default and MySQL does not."""

from contextlib import closing

import pytest

from grms_luigi.databases.mysql import MySqlBackend
from grms_luigi.errors import DatabaseError
from support.databases import execute_sql, read_sorted_rows
from support.results import EXPLAINED_SPEC, ROWS_A, assert_publish_rejected, build_rows, publish_rows

IDS = ["NULL", r"\N", '"', '""', 'a",b', '",', "a\\", "a\nb", 'a"\n', "\r", "a\0b", " ", "😀", "牛奶", "\t", "007", "é"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("grms_luigi.publishing.loader.ROWS_PER_CHUNK", 5)


def count_statements(url, statement_type):
    [(_, count)] = execute_sql(url, f"SHOW GLOBAL STATUS LIKE 'Com_{statement_type}'")
    return int(count)


# There are six batches, and the marker is one more INSERT.
@pytest.mark.parametrize(("is_allowed", "load_count", "insert_count"), [(True, 6, 1), (False, 0, 7)])
def test_bulk_load_preserves_values(server, is_allowed, load_count, insert_count):
    url = server.create_database()
    rows = sorted((text, text, 0.1 if text > "a" else 1e-7, 1, None if text == "é" else text) for text in IDS)
    [(original_value,)] = execute_sql(url, "SELECT @@local_infile")
    execute_sql(url, f"SET GLOBAL local_infile = {is_allowed}")
    try:
        initial_load_count = count_statements(url, "load")
        initial_insert_count = count_statements(url, "insert")
        publish_rows(url, rows, EXPLAINED_SPEC)
        assert read_sorted_rows(url) == rows
        assert count_statements(url, "load") == initial_load_count + load_count
        assert count_statements(url, "insert") == initial_insert_count + insert_count
    finally:
        execute_sql(url, f"SET GLOBAL local_infile = {original_value}")


def test_bulk_load_reports_row_that_would_be_dropped(mariadb):
    publish_rows(mariadb, ROWS_A)
    execute_sql(mariadb, "CREATE UNIQUE INDEX pairs ON results (uid, gid)")
    rows = [*build_rows(20), ("v", "same", 2, 1), ("v", "same", 1, 2)]
    assert_publish_rejected(mariadb, rows, DatabaseError, "'gid': 'same'.*Duplicate")


def test_connection_sends_no_local_file(mariadb, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    execute_sql(mariadb, "CREATE TABLE received (line text)")
    connection = MySqlBackend(mariadb).connect_for_writing()
    with closing(connection), pytest.raises(RuntimeError, match="local_infile"):
        connection.cursor().execute("LOAD DATA LOCAL INFILE 'private.txt' INTO TABLE received")
    assert read_sorted_rows(mariadb, "received") == []


def test_aria_load_preserves_table_definition(mariadb):
    publish_rows(mariadb, build_rows(2))
    expected_definition = execute_sql(mariadb, "SHOW CREATE TABLE results")
    staging_engines = set()

    def record_engine(*_):
        staging_engines.update(row[1] for row in execute_sql(mariadb, "SHOW TABLE STATUS LIKE 'results_grms_staging'"))

    for rows in (build_rows(20), build_rows(30)):
        publish_rows(mariadb, rows, report_progress=record_engine)
        assert execute_sql(mariadb, "SHOW CREATE TABLE results") == expected_definition
        assert read_sorted_rows(mariadb) == rows
    has_bulk_copy = bool(execute_sql(mariadb, "SHOW VARIABLES LIKE 'innodb_alter_copy_bulk'"))
    assert ("Aria" in staging_engines) == has_bulk_copy
    execute_sql(mariadb, "ALTER TABLE results ADD CONSTRAINT short CHECK (gid <> 'bad')")
    assert_publish_rejected(mariadb, [*build_rows(30), ("v", "bad", 1, 1)], DatabaseError, "'gid': 'bad'.*short")


@pytest.mark.parametrize("engine", ["'InnoDB'", "NULL"])
def test_bulk_load_works_when_server_requires_primary_key(mariadb, engine):
    execute_sql(mariadb, f"SET GLOBAL enforce_storage_engine = {engine}, GLOBAL innodb_force_primary_key = ON")
    try:
        publish_rows(mariadb, build_rows(20))
    finally:
        execute_sql(mariadb, "SET GLOBAL enforce_storage_engine = NULL, GLOBAL innodb_force_primary_key = OFF")
    assert read_sorted_rows(mariadb) == build_rows(20)
