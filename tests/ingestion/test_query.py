"""Read purchases from a database."""

import io
from pathlib import Path

import pytest

from grms_luigi import ingestion
from grms_luigi.databases.registry import create_backend
from grms_luigi.errors import DatabaseError, InputError, SettingError
from support.commands import run_grms
from support.databases import execute_sql, is_postgres
from support.logs import load_log

QUERY = "SELECT customer_id, sku, qty, created_at, title FROM sales WHERE sku LIKE '%'"
SELECT_SEQUENCE = "SELECT seq AS user, seq AS item FROM seq_1_to_"


@pytest.fixture
def shop_url(database):
    time_type = "timestamp" if is_postgres(database) else "datetime"
    columns = f"customer_id bigint, sku varchar(20), qty decimal(9, 3), created_at {time_type}, title text"
    execute_sql(
        database,
        f"CREATE TABLE sales ({columns})",
        """INSERT INTO sales VALUES (9007199254740993, '007', 2, '2024-01-02 00:00:00', 'a, "b"\nc'),
                                    (NULL, '牛奶', -1.5, '2024-01-02 00:00:00', NULL)""",
    )
    return database


def read_snapshot(url, query):
    file = io.BytesIO()
    ingestion.write_snapshot(url, query, file)
    return file.getvalue()


def read_snapshot_lines(url, query):
    return read_snapshot(url, query).decode().splitlines()


def test_query_preserves_values(shop_url):
    frame, _ = load_log(shop_url, query=QUERY, history=1, encoding="gbk")
    assert frame.rows() == [
        ("9007199254740993", "007", 2, 1704153600, 'a, "b"\nc'),
        (None, "牛奶", -1.5, 1704153600, None),
    ]


def test_query_accepts_comment_and_unnamed_sum(shop_url):
    query = "/* nightly */ SELECT customer_id, sku, SUM(s.qty) FROM sales s WHERE qty > 0 GROUP BY 1, 2;"
    frame, _ = load_log(shop_url, query=query)
    assert frame.rows() == [("9007199254740993", "007", 2)]


def test_snapshot_changes_only_with_rows(shop_url):
    first_snapshot = read_snapshot(shop_url, QUERY)
    assert read_snapshot(shop_url, QUERY) == first_snapshot
    execute_sql(shop_url, "UPDATE sales SET qty = 3")
    assert read_snapshot(shop_url, QUERY) != first_snapshot


@pytest.mark.parametrize(
    ("query", "error_class", "message"),
    [
        (None, SettingError, "set query"),
        ("DROP TABLE sales", SettingError, "set query"),
        ("WITH one AS (SELECT 1) DELETE FROM sales", DatabaseError, "query failed"),
        ("SELECT absent FROM sales", DatabaseError, "query failed.*absent"),
        ("SELECT sku AS a, title AS b FROM sales", InputError, "the query's result has no user or item column"),
        ("SELECT customer_id, x'ff' AS sku FROM sales", InputError, "HEX"),
        (QUERY + " AND qty > 99", InputError, "no purchases"),
    ],
)
def test_invalid_query_leaves_table_unchanged(shop_url, query, error_class, message):
    if query and is_postgres(shop_url):
        query = query.replace("x'ff'", "decode('ff', 'hex')")
    with pytest.raises(error_class, match=message):
        load_log(shop_url, query=query)
    assert execute_sql(shop_url, "SELECT count(*) FROM sales") == [(2,)]


def test_query_cannot_write_through_function(mariadb):
    execute_sql(
        mariadb,
        "CREATE TABLE seen (n int)",
        "CREATE FUNCTION note() RETURNS int MODIFIES SQL DATA BEGIN INSERT INTO seen VALUES (1); RETURN 1; END",
    )
    with pytest.raises(DatabaseError, match="READ ONLY"):
        load_log(mariadb, query="SELECT note() AS user, 1 AS item")


def test_query_does_not_create_missing_sqlite_file():
    with pytest.raises(DatabaseError, match="does not exist"):
        load_log("sqlite:///absent.db", query=QUERY)
    assert not Path("absent.db").exists()


def test_snapshot_writes_decimal_ids_as_integers(database):
    execute_sql(
        database,
        "CREATE TABLE sales (customer_id decimal(20, 9), sku text, qty decimal(9, 1), other double precision)",
        "INSERT INTO sales VALUES (17850, '1.000', 2.5, 100), (NULL, '10', 10, 0.5)",
    )
    assert read_snapshot_lines(database, "SELECT * FROM sales")[1:] == ["17850,1.000,2.5,100", ",10,10,0.5"]


def test_snapshot_keeps_every_batch(shop_url, monkeypatch):
    expected_snapshot = read_snapshot(shop_url, QUERY)
    monkeypatch.setattr("grms_luigi.databases.backend.FETCH_ROW_COUNT", 1)
    assert read_snapshot(shop_url, QUERY) == expected_snapshot


def test_snapshot_clears_unused_columns(sqlite):
    execute_sql(
        sqlite,
        "CREATE TABLE sales (customer_id int, street text, sku text, email text, photo blob, channel text)",
        """INSERT INTO sales VALUES (1, 'Secret Lane', 'a', 'secret@example.com', x'ff', 'web'),
           (1, 'Secret Lane', 'b', 'secret@example.com', x'ff', 'web'), (2, 'Secret Road', 'a', NULL, NULL, 'web'),
           (2, 'Secret Road', 'b', NULL, NULL, 'till')""",
    )
    run_grms("run", sqlite, "--query", "SELECT * FROM sales", "--where", "channel = 'web'")
    assert execute_sql("sqlite:///grms.db", "SELECT uid, gid FROM results") == [("2", "b")]
    [snapshot_path] = Path("grms-work").rglob(ingestion.SNAPSHOT_NAME)
    assert snapshot_path.read_text().splitlines()[1:] == ["1,,a,,,web", "1,,b,,,web", "2,,a,,,web", "2,,b,,,till"]


def test_snapshot_requires_alias_for_nested_postgres_sum(postgres):
    assert read_snapshot_lines(postgres, "SELECT SUM(ABS(n)) AS sum FROM generate_series(1, 3) n") == ["sum", "6"]
    with pytest.raises(SettingError, match="column sum needs a name"):
        read_snapshot(postgres, "SELECT SUM(ABS(n)) FROM generate_series(1, 3) n")


def test_query_keeps_postgres_time_zone(postgres):
    execute_sql(postgres, f"ALTER DATABASE {create_backend(postgres).url.database} SET timezone = 'Asia/Kolkata'")
    query = "SELECT 1 AS customer_id, 2 AS sku, timestamptz '2024-01-02 00:00:00.25+00' AS created_at"
    frame, _ = load_log(postgres, query=query, history=1)
    assert frame["time"].to_list() == [1704153600]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (SELECT_SEQUENCE + "500 LIMIT ROWS EXAMINED 100", "truncated the query's result"),
        (SELECT_SEQUENCE + "500 WHERE CONCAT(seq, 'x') > 0 LIMIT ROWS EXAMINED 200", "truncated the query's result"),
        (SELECT_SEQUENCE + "70000 WHERE CONCAT(seq, 'x') > 0 LIMIT ROWS EXAMINED 69000", "not known to be complete"),
        (
            "WITH RECURSIVE n (i) AS (SELECT 1 UNION SELECT i + 1 FROM n) SELECT i AS user, i AS item FROM n",
            "truncated",
        ),
    ],
)
def test_snapshot_rejects_truncated_result(mariadb, query, message):
    with pytest.raises(DatabaseError, match=message):
        read_snapshot(mariadb, query)


def test_snapshot_loses_nothing_under_server_limits(server):
    url = server.create_database()
    execute_sql(url, "CREATE TABLE sales (sku text)", "INSERT INTO sales VALUES ('a'), ('b'), ('c')")
    execute_sql(url, "SET GLOBAL sql_select_limit = 2, GLOBAL group_concat_max_len = 4")
    try:
        harmless_warnings_query = "SELECT sku FROM sales WHERE sku = 0"
        assert read_snapshot_lines(url, harmless_warnings_query) == ["sku", "a", "b", "c"]
        with pytest.raises(DatabaseError, match=r"truncated.*GROUP_CONCAT"):
            read_snapshot(url, "SELECT GROUP_CONCAT(sku) FROM sales")
    finally:
        execute_sql(url, "SET GLOBAL sql_select_limit = DEFAULT, GLOBAL group_concat_max_len = DEFAULT")
