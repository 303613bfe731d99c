"""The contract of a table that GRMS creates, on every database."""

import time
from dataclasses import replace

import pytest

from grms_luigi.errors import DatabaseError, GuardError
from grms_luigi.publishing.destination import PublishRequest
from grms_luigi.publishing.marker import TableNames
from grms_luigi.publishing.table_destination import roll_back_table
from support.databases import execute_sql, get_backend_name, is_mysql, list_tables, read_sorted_rows
from support.results import (
    EXPLAINED_SPEC,
    POPULAR_SPEC,
    ROWS_A,
    ROWS_B,
    ROWS_C,
    SIMILAR_SPEC,
    assert_publish_rejected,
    build_destination,
    build_result_set,
    build_rows,
    ignore_progress,
    publish_rows,
)


def test_publish_reloads_earlier_result(database):
    assert not build_destination(database, ROWS_A).exists()
    assert list_tables(database) == []
    for rows, other_rows in ((ROWS_A, ROWS_B), (ROWS_B, ROWS_A), (ROWS_A, ROWS_B)):
        assert publish_rows(database, rows).exists()
        assert not build_destination(database, other_rows).exists()
        assert read_sorted_rows(database) == rows
    assert list_tables(database) == ["results", "results_grms_marker", "results_grms_previous"]


def test_publish_keeps_backup_for_identical_result(database):
    for rows in (ROWS_A, ROWS_B, ROWS_B):
        publish_rows(database, rows)
    assert read_sorted_rows(database, "results_grms_previous") == ROWS_A


@pytest.mark.parametrize(
    "statement",
    [
        "DROP TABLE results",
        "DELETE FROM results",
        "DELETE FROM results WHERE uid = 'u000900'",
        "UPDATE results SET exp = 0",
    ],
)
def test_publish_reloads_modified_table(database, statement):
    rows = build_rows(1000)
    destination = publish_rows(database, rows)
    execute_sql(database, statement)
    assert not destination.exists()
    assert publish_rows(database, rows).exists()
    assert read_sorted_rows(database) == rows


def test_marker_separates_tables_with_long_or_special_names(database):
    long_prefix = "x" * (62 if get_backend_name(database) == "postgresql" else 63)
    names = ["results", long_prefix + "a", long_prefix + "b", "a`b\"c'; DROP TABLE results; -- %s \\ 推荐"]
    for name in names:
        assert not build_destination(database, ROWS_B, table_name=name).exists()
        publish_rows(database, ROWS_A, table_name=name)
        assert publish_rows(database, ROWS_B, table_name=name).exists()
    assert [read_sorted_rows(database, name) for name in names] == [ROWS_B] * len(names)


def test_publish_stores_ids_unchanged(database):
    ids = ["007", "7", "ab", "AB", "é", "e", "😀", "😁", "z" * 700]
    ids += ["o'x", '"q"', "a\\", "\\'); --", "%s", "NULL", "a,b\n\\.\r\n", "\\N"]
    if get_backend_name(database) != "postgresql":
        ids.append("a\0b")
    rows = sorted((text, text, 2**62, 1) for text in ids)
    publish_rows(database, rows)
    assert read_sorted_rows(database) == rows
    assert execute_sql(database, "SELECT gid FROM results WHERE uid = 'ab'") == [("ab",)]


def test_publish_redefines_columns_and_keeps_user_additions(database):
    publish_rows(database, ROWS_A)
    execute_sql(database, "CREATE INDEX by_item ON results (gid)", "ALTER TABLE results ADD seen INT DEFAULT 3")
    scores = [0.1, 1 / 3, 1e-7, 123456.79]
    rows = [(f"u{user}", "g" * 100, score, 1, "x" if user else None) for user, score in enumerate(scores)]
    assert publish_rows(database, rows, EXPLAINED_SPEC).exists()
    expected_rows = [(0.1, None), (0.33333334, "x"), (1e-7, "x"), (123456.79, "x")]
    assert execute_sql(database, "SELECT exp, because FROM results ORDER BY uid") == expected_rows
    assert publish_rows(database, ROWS_B).exists()
    assert read_sorted_rows(database) == [(*row, 3) for row in ROWS_B]
    assert isinstance(read_sorted_rows(database)[0][2], int)
    execute_sql(database, "DROP INDEX by_item ON results" if is_mysql(database) else "DROP INDEX by_item")


def test_publish_loads_large_result_and_detects_later_delete(database, monkeypatch):
    monkeypatch.setattr("grms_luigi.publishing.loader.ROWS_PER_CHUNK", 1000)
    monkeypatch.setattr("grms_luigi.publishing.marker.MAX_ALWAYS_COUNTED_ROWS", 1000)
    fractions = []
    rows = build_rows(5003)
    destination = publish_rows(database, rows, report_progress=lambda _, fraction: fractions.append(fraction))
    assert read_sorted_rows(database) == rows
    assert fractions == sorted(fractions)
    assert len(set(fractions)) > 5
    assert fractions[-1] == 1
    assert destination.exists()
    time.sleep(1.1)  # servers record the time of a write to the second
    execute_sql(database, "DELETE FROM results WHERE uid = 'u004000'")
    assert not destination.exists()


def test_publish_requires_force_for_small_result(database):
    publish_rows(database, ROWS_A)
    assert_publish_rejected(database, [], GuardError, "is empty.*--force")
    assert_publish_rejected(database, build_rows(1), GuardError, "covers 1 users, under half of the 4")
    publish_rows(database, build_rows(2))
    assert publish_rows(database, [], force=True).exists()
    assert read_sorted_rows(database) == []


def test_list_count_guard_follows_table_spec(database):
    publish_rows(database, ROWS_A, SIMILAR_SPEC)
    assert_publish_rejected(database, build_rows(1), GuardError, "covers 1 items", table_spec=SIMILAR_SPEC)
    single_row = [("g", 1, 1)]
    publish_rows(database, [(f"g{rank}", 9 - rank, rank) for rank in range(1, 6)], POPULAR_SPEC, "popular")
    publish_rows(database, single_row, POPULAR_SPEC, "popular")
    assert read_sorted_rows(database, "popular") == single_row
    message = "no value for the column other"
    assert_publish_rejected(database, single_row, DatabaseError, message, table_spec=POPULAR_SPEC)


def test_publish_rejects_truncated_result(database):
    publish_rows(database, ROWS_A)
    request = PublishRequest(replace(build_result_set(ROWS_B), row_count=9), force=True)
    with pytest.raises(DatabaseError, match="8 rows of 9"):
        build_destination(database, ROWS_B).publish_result(request, ignore_progress)
    assert read_sorted_rows(database) == ROWS_A


def test_rollback_restores_once_and_blocks_withdrawn_result(database):
    publish_rows(database, ROWS_A)
    with pytest.raises(DatabaseError, match="no earlier version"):
        roll_back_table(database, "results")
    publish_rows(database, ROWS_B)
    assert "8 rows" in roll_back_table(database, "results")
    assert read_sorted_rows(database) == ROWS_A
    assert build_destination(database, ROWS_A).exists()
    with pytest.raises(DatabaseError, match="no earlier version"):
        roll_back_table(database, "results")

    publish_rows(database, ROWS_C)
    assert_publish_rejected(database, ROWS_B, GuardError, "rolled back.*--force")
    publish_rows(database, ROWS_B, force=True)
    publish_rows(database, ROWS_C)
    assert publish_rows(database, ROWS_B).exists()


@pytest.mark.parametrize("statement", ["DROP TABLE results", "DELETE FROM results"])
def test_publish_keeps_backup_when_reloading_lost_table(database, statement):
    publish_rows(database, ROWS_A)
    publish_rows(database, ROWS_B)
    execute_sql(database, statement)
    publish_rows(database, ROWS_B)
    roll_back_table(database, "results")
    assert read_sorted_rows(database) == ROWS_A


def test_publish_keeps_user_table_with_helper_name(database):
    publish_rows(database, ROWS_A)
    publish_rows(database, ROWS_B)
    destination = build_destination(database, ROWS_C)
    for name in reversed(TableNames.from_live_name("results")[1:]):
        execute_sql(database, f"DROP TABLE IF EXISTS {name}", f"CREATE TABLE {name} AS SELECT 'mine' AS note")
        with pytest.raises(DatabaseError, match=f"needs the name {name}"):
            destination.check_writable()
        with pytest.raises(DatabaseError, match=f"needs the name {name}"):
            destination.publish_result(PublishRequest(build_result_set(ROWS_C), force=True), ignore_progress)
        assert read_sorted_rows(database, name) == [("mine",)]
        execute_sql(database, f"DROP TABLE {name}")


def test_publish_rejects_marker_of_later_format(database):
    publish_rows(database, ROWS_A)
    execute_sql(database, "UPDATE results_grms_marker SET grms_format = 3")
    assert_publish_rejected(database, ROWS_B, DatabaseError, "later release")
