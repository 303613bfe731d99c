"""Publish to a table that the user created, on every database."""

import pytest

from grms_luigi.errors import DatabaseError, GuardError
from grms_luigi.publishing.table_destination import roll_back_table
from support.databases import execute_sql, is_mysql, is_postgres, read_sorted_rows
from support.results import (
    CREATE_CLASSIC_TABLE,
    EXPLAINED_SPEC,
    ROWS_A,
    ROWS_B,
    assert_publish_rejected,
    build_destination,
    build_rows,
    publish_rows,
)

CREATE_LOG_TABLE = "CREATE TABLE log (n int)"
CREATE_TRIGGER = "CREATE TRIGGER audit AFTER INSERT ON results FOR EACH ROW BEGIN INSERT INTO log VALUES (1); END"
UNSWAPPABLE_TABLES = {
    "has the trigger audit": [CREATE_CLASSIC_TABLE, CREATE_LOG_TABLE, CREATE_TRIGGER],
    "foreign key.* of clicks": [
        "CREATE TABLE results (uid varchar(20) PRIMARY KEY, gid varchar(20), exp int)",
        "CREATE TABLE clicks (uid varchar(20), FOREIGN KEY (uid) REFERENCES results (uid))",
    ],
    "foreign key.* of results": [
        "CREATE TABLE goods (id varchar(20) PRIMARY KEY)",
        "CREATE TABLE results (uid text, gid varchar(20), exp int, FOREIGN KEY (gid) REFERENCES goods (id))",
    ],
    "is a view": ["CREATE VIEW results AS SELECT 'u' AS uid, 'g' AS gid, 1 AS exp"],
    "has no column exp": ["CREATE TABLE results (uid text, gid text, score int)"],
    "no value for the column shop": ["CREATE TABLE results (uid text, gid text, exp int, shop int NOT NULL)"],
}


def read_definition(url):
    if is_postgres(url):
        columns = execute_sql(
            url,
            "SELECT column_name, data_type, is_nullable, column_default FROM information_schema.columns "
            "WHERE table_name = 'results' ORDER BY ordinal_position",
        )
        return columns, execute_sql(url, "SELECT indexdef FROM pg_indexes WHERE tablename = 'results' ORDER BY 1")
    if is_mysql(url):
        return execute_sql(url, "SHOW CREATE TABLE results")
    statements = execute_sql(url, "SELECT sql FROM sqlite_master WHERE tbl_name = 'results'")
    return sorted(statement.replace('"', "") for (statement,) in statements)


def translate_statement(url, statement):
    if is_postgres(url) and statement == CREATE_TRIGGER:
        return statement.partition("BEGIN")[0] + "EXECUTE FUNCTION suppress_redundant_updates_trigger()"
    return statement


def test_publish_keeps_definition_views_and_original_rows(database):
    execute_sql(
        database,
        "CREATE TABLE results (note varchar(9) NOT NULL DEFAULT 'new', UID varchar(20), gid varchar(20), exp int)",
        "CREATE INDEX by_score ON results (exp, gid, uid)",
        "CREATE UNIQUE INDEX pairs ON results (uid, gid)",
        "CREATE VIEW shown AS SELECT uid, gid, exp FROM results",
        "INSERT INTO results VALUES ('mine', 'u', 'g', 1)",
    )
    expected_definition = read_definition(database)
    assert publish_rows(database, [(*row, "x") for row in ROWS_A], EXPLAINED_SPEC).exists()
    assert read_sorted_rows(database) == [("new", *row[:3]) for row in ROWS_A]
    assert read_sorted_rows(database, "shown") == [row[:3] for row in ROWS_A]
    assert read_definition(database) == expected_definition
    roll_back_table(database, "results")
    assert read_sorted_rows(database) == [("mine", "u", "g", 1)]
    assert read_definition(database) == expected_definition


def test_guard_counts_rows_of_user_table(database):
    execute_sql(
        database, CREATE_CLASSIC_TABLE, "INSERT INTO results VALUES ('a', 'g', 1), ('b', 'g', 1), ('c', 'g', 1)"
    )
    assert_publish_rejected(database, build_rows(1), GuardError, "under half of the 3")


def test_publish_fills_column_added_later(database):
    execute_sql(database, CREATE_CLASSIC_TABLE)
    destination = publish_rows(database, ROWS_A)
    execute_sql(database, "ALTER TABLE results ADD pos int")
    assert not destination.exists()
    publish_rows(database, ROWS_A)
    assert read_sorted_rows(database) == ROWS_A


@pytest.mark.parametrize("message", UNSWAPPABLE_TABLES)
def test_check_rejects_unswappable_table(database, message):
    execute_sql(database, *(translate_statement(database, statement) for statement in UNSWAPPABLE_TABLES[message]))
    with pytest.raises(DatabaseError, match=message):
        build_destination(database, ROWS_A).check_writable()


def test_swap_rejects_trigger_added_during_load(database):
    def add_trigger(status, _):
        if status.startswith("Swapping"):
            execute_sql(database, translate_statement(database, CREATE_TRIGGER))

    execute_sql(database, CREATE_CLASSIC_TABLE, CREATE_LOG_TABLE)
    assert_publish_rejected(database, ROWS_B, DatabaseError, "has the trigger audit", report_progress=add_trigger)


@pytest.mark.parametrize(
    ("id_type", "score_type", "valid_pair", "invalid_pair", "message"),
    [
        ("varchar(20)", "int", ("😀" * 20, 1), ("x" * 21, 1), "'x{21}' is too long.*var.*.20.*VARCHAR"),
        ("varchar(20)", "int", ("u", 2.0), ("u", 2.5), "2.5 would be rounded.*DOUBLE"),
        ("bigint", "int", ("7", 1), ("007", 1), "'007' is not a canonical integer"),
        ("bigint", "int", ("-5", 1), ("9" * 19, 1), "'9{19}' is out of range"),
        ("text", "double precision", ("u", 2**53), ("u", 2**53 + 1), "9007199254740993 would be rounded.*BIGINT"),
    ],
)
def test_publish_never_truncates_or_rounds(database, id_type, score_type, valid_pair, invalid_pair, message):
    execute_sql(database, f"CREATE TABLE results (uid {id_type}, gid text, exp {score_type})")
    publish_rows(database, [(valid_pair[0], "g", valid_pair[1], 1)])
    assert [(str(user_id), score) for user_id, _, score in read_sorted_rows(database)] == [valid_pair]
    assert_publish_rejected(database, [(invalid_pair[0], "g", invalid_pair[1], 1)], DatabaseError, message, force=True)


@pytest.mark.parametrize(
    ("score_type", "valid_score", "invalid_score", "message"),
    [
        ("int", 2**31 - 1, 2**31, "2147483648 is out of range.*BIGINT"),
        ("tinyint unsigned", 255, 256, "256 is out of range"),
        ("decimal(4,2)", 0.29, 0.291, "0.291 would be rounded"),
        ("decimal(4,2)", 99.99, 100.0, "100.0 is too large"),
        ("float", 0.1, 2**24 + 1, "16777217 would be rounded"),
    ],
)
def test_publish_rejects_score_outside_narrow_type(server, score_type, valid_score, invalid_score, message):
    url = server.create_database()
    execute_sql(url, f"CREATE TABLE results (uid text, gid text, exp {score_type})")
    publish_rows(url, [("u", "g", valid_score, 1)])
    assert float(read_sorted_rows(url)[0][2]) == valid_score
    assert_publish_rejected(url, [("u", "g", invalid_score, 1)], DatabaseError, message)


def test_latin1_table_accepts_only_latin1_ids(server):
    url = server.create_database()
    execute_sql(url, CREATE_CLASSIC_TABLE + " CHARACTER SET latin1")
    publish_rows(url, [("é", "g", 1, 1)])
    assert read_sorted_rows(url) == [("é", "g", 1)]
    assert_publish_rejected(url, [*ROWS_A, ("v", "😀", 1, 1), ("w", "g", 1, 1)], DatabaseError, "😀.*utf8mb4")


@pytest.mark.parametrize(
    ("index_definition", "rows", "message"),
    [
        (
            "UNIQUE INDEX k ON results (uid, gid)",
            [("u", "AB", 2, 1), ("u", "ab", 1, 2)],
            "('gid': 'ab'|u, (ab|AB)).*collation",
        ),
        ("INDEX k ON results (uid)", [("AB", "g", 1, 1), ("ab", "h", 1, 1)], "'AB' and 'ab' as equal.*collation"),
        ("INDEX k ON results (exp)", [("AB", "g", 1, 1), ("ab", "h", 1, 1)], "'AB' and 'ab' as equal.*collation"),
    ],
)
def test_publish_rejects_ids_that_index_would_merge(database, index_definition, rows, message):
    collation = "utf8mb4_general_ci" if is_mysql(database) else "NOCASE"
    id_type = f"varchar(20) COLLATE {collation}"
    if is_postgres(database):
        options = "provider = icu, locale = 'und-u-ks-level2', deterministic = false"
        execute_sql(database, f"CREATE COLLATION NOCASE ({options})")
    execute_sql(database, f"CREATE TABLE results (uid {id_type}, gid {id_type}, exp int)", f"CREATE {index_definition}")
    publish_rows(database, ROWS_A)
    assert_publish_rejected(database, sorted(rows + ROWS_B), DatabaseError, message)
