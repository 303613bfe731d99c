"""Several tables are published or rolled back all or none, on every database."""

import itertools
from dataclasses import replace

import pytest

from grms_luigi.errors import DatabaseError, GuardError
from grms_luigi.publishing.destination import PublishRequest
from grms_luigi.publishing.table_destination import publish_tables, roll_back_tables
from support.concurrency import is_killed_before_write
from support.databases import execute_sql, list_tables, read_sorted_rows
from support.results import (
    LISTS_SPEC,
    POPULAR_SPEC,
    ROWS_A,
    ROWS_B,
    ROWS_C,
    SIMILAR_SPEC,
    build_destination,
    build_result_set,
    build_rows,
    ignore_progress,
    publish_rows,
)

KILL_STRIDE = 3  # statements between two kill points


def extract_best_sellers(rows):
    return [row[1:] for row in rows[:2]]


def build_requests(url, rows, table_spec=LISTS_SPEC, table_name="results", **overrides):
    request = PublishRequest(replace(build_result_set(rows, table_spec), **overrides))
    return {build_destination(url, rows, table_spec, table_name): request}


def build_all_requests(url, rows, similar_rows=None):
    requests = build_requests(url, rows)
    requests |= build_requests(url, extract_best_sellers(rows), POPULAR_SPEC, "popular")
    return requests | build_requests(url, similar_rows or rows, SIMILAR_SPEC, "similar")


def publish_all(url, rows, similar_rows=None):
    publish_tables(build_all_requests(url, rows, similar_rows), ignore_progress)


def roll_back_all(url):
    return roll_back_tables(list(build_all_requests(url, ROWS_A)))


def read_consistent_rows(url):
    """Return the rows of `results`, and assert that the other two tables were built from them."""
    rows = read_sorted_rows(url)
    assert read_sorted_rows(url, "similar") == rows
    assert read_sorted_rows(url, "popular") == extract_best_sellers(rows)
    return rows


def test_publish_keeps_all_tables_when_last_guard_fails(database):
    publish_all(database, ROWS_A)
    with pytest.raises(GuardError, match=r"covers 1 items, under half of the 4 for the live similar.*Nothing was"):
        publish_all(database, ROWS_B, similar_rows=build_rows(1))
    assert read_consistent_rows(database) == ROWS_A


def test_publish_keeps_all_tables_when_last_load_fails(database):
    execute_sql(database, "CREATE TABLE `similar` (gid varchar(20), other varchar(2), exp int, pos int)")
    publish_all(database, ROWS_A)
    table_names = list_tables(database)
    with pytest.raises(DatabaseError, match="too long"):
        publish_all(database, build_rows(4, "long"))
    assert read_consistent_rows(database) == ROWS_A
    assert list_tables(database) == table_names


def test_rollback_undoes_only_latest_publication(database):
    publish_all(database, ROWS_A)
    publish_all(database, ROWS_B)
    publish_rows(database, ROWS_C)
    assert "Left similar as it is: the latest publication did not change it." in roll_back_all(database)
    assert read_consistent_rows(database) == ROWS_B
    with pytest.raises(DatabaseError, match="no earlier version of the table results"):
        roll_back_all(database)
    assert read_consistent_rows(database) == ROWS_B

    publish_all(database, ROWS_A)
    assert [message.split()[0] for message in roll_back_all(database)] == ["Restored"] * 3
    assert read_consistent_rows(database) == ROWS_B
    with pytest.raises(GuardError, match="rolled back"):
        publish_all(database, ROWS_A)


def test_publish_stays_atomic_when_killed(database):
    live_rows = ROWS_A
    publish_all(database, live_rows)
    outcomes = set()
    for write_index in itertools.count(0, KILL_STRIDE):
        new_rows = build_rows(4, f"n{write_index}-")
        is_killed = is_killed_before_write(write_index, publish_all, database, new_rows)
        rows = read_consistent_rows(database)
        assert rows in (live_rows, new_rows)
        outcomes.add((is_killed, rows == new_rows))
        live_rows = rows
        if not is_killed:
            break
    assert outcomes == {(True, False), (True, True), (False, True)}


def test_rollback_stays_atomic_when_killed(database):
    publish_all(database, ROWS_A)
    publish_all(database, ROWS_B)
    kill_count = 0
    while read_consistent_rows(database) == ROWS_B:
        kill_count += is_killed_before_write(KILL_STRIDE * kill_count, roll_back_all, database)
    assert read_consistent_rows(database) == ROWS_A
    assert kill_count > 2


def test_publish_loads_both_databases_before_either_swap(sqlite, mariadb):
    publish_tables(build_requests(sqlite, ROWS_A) | build_requests(mariadb, ROWS_A), ignore_progress)
    requests = build_requests(sqlite, ROWS_B) | build_requests(mariadb, ROWS_B, row_count=9)
    with pytest.raises(DatabaseError, match="8 rows of 9"):
        publish_tables(requests, ignore_progress)
    assert read_sorted_rows(sqlite) == ROWS_A
    assert read_sorted_rows(mariadb) == ROWS_A


def test_publish_deletes_excluded_users_from_tables_and_backups(database):
    for rows, table_name in itertools.product((ROWS_A, ROWS_B), ("results", "again")):
        publish_rows(database, rows, table_name=table_name)
    execute_sql(database, "CREATE TABLE unmanaged (uid varchar(9))", "INSERT INTO unmanaged VALUES ('u000000')")
    table_names = ("results", "again", "unmanaged", "missing")
    destinations = {name: build_destination(database, ROWS_B, table_name=name) for name in table_names}
    excluded_users = ["u000000", "U000001"]
    publish_tables(build_requests(database, ROWS_C[2:]), ignore_progress, excluded_users, list(destinations.values()))

    assert read_sorted_rows(database, "results_grms_previous") == ROWS_B[2:]
    assert read_sorted_rows(database, "again") == ROWS_B[2:]
    assert read_sorted_rows(database, "unmanaged") == [("u000000",)]
    roll_back_tables([destinations["results"]])
    roll_back_tables([destinations["again"]])
    assert read_sorted_rows(database) == ROWS_B[2:]
    assert read_sorted_rows(database, "again") == ROWS_A[2:]
    assert not destinations["results"].exists()  # otherwise a run that no longer excludes them would do nothing
