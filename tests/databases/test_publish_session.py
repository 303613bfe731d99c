"""Check the contract of `PublishSession` beyond loading and swapping one table, on every database."""

import pytest

from grms_luigi.databases.publish_session import DeleteDeniedError
from grms_luigi.databases.registry import create_backend
from support.databases import create_user, execute_sql, is_mysql, read_sorted_rows
from support.results import ROWS_A, ROWS_B, build_rows, publish_rows


def test_swap_tables_swaps_several_tables(database):
    for table_name, rows in (("one", ROWS_A), ("two", ROWS_A), ("one_new", ROWS_B), ("two_new", ROWS_B)):
        publish_rows(database, rows, table_name=table_name)
    renames = [("one", "one_old"), ("one_new", "one"), ("two", "two_old"), ("two_new", "two")]
    with create_backend(database).open_session() as session, session.lock_tables(["two", "one"]):
        session.swap_tables(["one", "two"], renames)
    tables = [read_sorted_rows(database, table_name) for table_name in ("one", "two", "one_old", "two_old")]
    assert tables == [ROWS_B, ROWS_B, ROWS_A, ROWS_A]


@pytest.mark.parametrize(
    ("id_type", "stored_ids", "similar_ids"),
    [
        ("varchar(20)", ["ab", "o'x", "é", "7"], ["AB", "ab ", "e", "007", "😀", "a\0b", "\\"]),
        ("bigint", ["0", "7", "-9007199254740993", "12"], ["007", "x7", "7.0", "-9007199254740992", "9" * 50, ""]),
    ],
)
def test_session_finds_and_deletes_ids_exactly(database, id_type, stored_ids, similar_ids):
    character_set = " CHARACTER SET latin1" if is_mysql(database) else ""
    execute_sql(database, f"CREATE TABLE results (uid {id_type}, gid text, exp int){character_set}")
    execute_sql(database, "CREATE INDEX k ON results (uid)")
    publish_rows(database, [(user_id, "g", 1, 1) for user_id in stored_ids])
    absent_ids = [str(number) for number in range(100, 6000)]
    with create_backend(database).open_session() as session, session.lock_tables(["results"]):
        existing_ids = session.find_existing_ids("results", "uid", similar_ids + absent_ids + stored_ids[1:])
        assert existing_ids == set(stored_ids[1:])
        session.delete_rows("results", "uid", similar_ids + stored_ids[2:])
        assert sorted(session.sample_ids("results", "uid", row_count=9)) == sorted(stored_ids[:2])


def test_checksum_covers_every_row_and_column(database):
    publish_rows(database, build_rows(600))
    statements = [
        "ALTER TABLE results ADD because text",
        "UPDATE results SET because = '' WHERE uid = 'u000599' AND pos = 2",
        "UPDATE results SET gid = 'A2' WHERE uid = 'u000599' AND pos = 2",
        "UPDATE results SET exp = 17 - exp WHERE uid = 'u000599'",
        "DELETE FROM results WHERE uid = 'u000599'",
    ]
    column_names = ["uid", "gid", "exp", "pos", "because"]
    checksums = []
    with create_backend(database).open_session() as session:
        for statement in statements:
            execute_sql(database, statement)
            checksums.append(session.compute_checksum("results", column_names))
        session.make_visible_to_snapshots("results")
        assert session.compute_checksum("results", column_names) == checksums[-1]
    assert len(set(checksums)) == len(statements)


def test_count_rows_with_ids_counts_each_row_once(database):
    publish_rows(database, ROWS_A)
    with create_backend(database).open_session() as session:
        assert session.count_rows_with_ids("results", ["uid", "gid"], ["u000000", "a1", "A2"]) == 5
        assert session.count_rows_with_ids("results", ["gid"], ["absent"]) == 0


def test_check_delete_privilege_needs_no_table(server):
    admin_url = server.create_database()
    with create_backend(create_user(admin_url, "SELECT, DELETE")).open_session() as session:
        session.check_delete_privilege("results")
    session = create_backend(create_user(admin_url, "SELECT")).open_session()
    with session, pytest.raises(DeleteDeniedError, match="from results, GRMS needs the privilege DELETE"):
        session.check_delete_privilege("results")


def test_check_delete_privilege_detects_missing_grant(postgres, monkeypatch):
    monkeypatch.setenv("GRMS_DB_PASSWORD", "secret")
    with create_backend(create_user(postgres, "CREATE", "secret")).open_session() as session:
        session.check_delete_privilege("results")
        publish_rows(postgres, ROWS_A)
        with pytest.raises(DeleteDeniedError):
            session.check_delete_privilege("results")
