"""Publish with concurrent readers, concurrent runs, kills and outages, on every database."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from grms_luigi.errors import DatabaseError, GuardError
from grms_luigi.publishing.table_destination import roll_back_table
from support.concurrency import is_killed_before_write, poll_results, wait_until
from support.databases import execute_sql, get_backend_name, list_tables, open_connection, read_sorted_rows
from support.results import CREATE_CLASSIC_TABLE, ROWS_A, ROWS_B, ROWS_C, build_destination, build_rows, publish_rows


def find_live_version(url, *versions):
    """Return the one of `versions` that the table holds, and assert that the marker names only that one."""
    stored_rows = read_sorted_rows(url, columns="uid, gid, exp")
    [live_rows] = [rows for rows in versions if stored_rows == [row[:3] for row in rows]]
    assert [rows for rows in versions if build_destination(url, rows).exists()] == [live_rows]
    return live_rows


def test_reader_sees_only_complete_tables(database):
    versions = {(3000, "a1", "a2"): build_rows(1500, "a"), (4000, "b1", "b2"): build_rows(2000, "b")}
    publish_rows(database, ROWS_A)
    with poll_results(database) as observations:
        for expected, rows in [*versions.items()] * 2:
            publish_rows(database, rows)
            wait_until(lambda expected=expected: expected in observations)
        roll_back_table(database, "results")
    assert observations - {(8, "a1", "a2")} == set(versions)


def test_long_transaction_delays_swap_but_not_readers(database, caplog):
    publish_rows(database, ROWS_A)
    # Once GRMS is writing to SQLite, a reader no longer blocks it.
    blocked_status = "Locking" if get_backend_name(database) == "sqlite" else "Swapping"
    with ThreadPoolExecutor(1) as pool, closing(open_connection(database)) as connection:

        def begin_transaction(status, _):
            if status.startswith(blocked_status):
                connection.cursor().execute("BEGIN")
                connection.cursor().execute("SELECT COUNT(*) FROM results")

        run = pool.submit(publish_rows, database, ROWS_B, report_progress=begin_transaction)
        wait_until(lambda: "Waiting for a transaction" in caplog.text)
        for _ in range(8):  # spans a whole attempt and retry interval, and would never end if readers were blocked
            assert read_sorted_rows(database) == ROWS_A
            time.sleep(0.2)
        assert not run.done()
        connection.rollback()
        assert run.result().exists()
    assert read_sorted_rows(database) == ROWS_B


@pytest.mark.parametrize(
    ("second_rows", "backup_rows"), [(ROWS_B, ROWS_A), (ROWS_C, ROWS_B)], ids=["same", "different"]
)
def test_lock_blocks_second_run(database, caplog, second_rows, backup_rows):
    publish_rows(database, ROWS_A)
    second_runs = []
    with ThreadPoolExecutor(1) as pool:

        def start_second_run(status, _):
            if status.startswith("Loading") and not second_runs:
                second_runs.append(pool.submit(publish_rows, database, second_rows))
                wait_until(lambda: "Waiting for" in caplog.text)

        publish_rows(database, ROWS_B, report_progress=start_second_run)
        assert second_runs[0].result().exists()
    assert read_sorted_rows(database) == second_rows
    assert read_sorted_rows(database, "results_grms_previous") == backup_rows


@pytest.mark.parametrize(
    "setup_statements",
    [[], [CREATE_CLASSIC_TABLE, "CREATE INDEX by_user ON results (uid)"]],
    ids=["managed", "user_table"],
)
def test_publish_survives_kill_before_each_write(database, setup_statements):
    execute_sql(database, "SELECT 1", *setup_statements)
    old_rows = build_rows(2)
    publish_rows(database, old_rows)
    outcomes = set()
    for write_index in itertools.count():
        new_rows = build_rows(2, f"new{write_index}-")
        is_killed = is_killed_before_write(write_index, publish_rows, database, new_rows)
        is_swapped = find_live_version(database, old_rows, new_rows) == new_rows
        outcomes.add((is_killed, is_swapped))
        publish_rows(database, new_rows)
        assert find_live_version(database, old_rows, new_rows) == new_rows
        assert read_sorted_rows(database, "results_grms_previous", "gid") == sorted((row[1],) for row in old_rows)
        if not is_killed:
            break
        old_rows = new_rows
    assert outcomes == {(True, False), (True, True), (False, True)}
    assert list_tables(database) == ["results", "results_grms_marker", "results_grms_previous"]


def test_rollback_survives_kill_before_each_write(database):
    publish_rows(database, ROWS_A)
    for write_index in itertools.count():
        publish_rows(database, ROWS_B, force=True)
        is_killed = is_killed_before_write(write_index, roll_back_table, database, "results")
        if find_live_version(database, ROWS_A, ROWS_B) == ROWS_A:
            with pytest.raises(GuardError, match="rolled back"):
                publish_rows(database, ROWS_B)
        if not is_killed:
            break
    assert write_index > 4
    assert read_sorted_rows(database) == ROWS_A


def test_publish_survives_server_crash_during_load(server, monkeypatch):
    def kill_server_after_first_rows(_, fraction_done):
        if fraction_done > 0:
            server.kill()

    monkeypatch.setattr("grms_luigi.publishing.loader.ROWS_PER_CHUNK", 2)  # as a large table is loaded
    url = server.create_database()
    publish_rows(url, ROWS_A)
    execute_sql(url, "FLUSH ENGINE LOGS")  # these servers are set not to flush at each commit
    try:
        with pytest.raises(DatabaseError, match="The database failed"):
            publish_rows(url, ROWS_B, report_progress=kill_server_after_first_rows)
        with pytest.raises(DatabaseError, match="Cannot connect"):
            build_destination(url, ROWS_B).exists()
    finally:
        server.kill()
        server.start()
    assert find_live_version(url, ROWS_A, ROWS_B) == ROWS_A
    assert publish_rows(url, ROWS_B).exists()
    assert read_sorted_rows(url) == ROWS_B
