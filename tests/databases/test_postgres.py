"""Check PostgreSQL's connections, and the objects that belong to a table and not to its name."""

import os
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import psycopg
import pytest

from grms_luigi.databases.postgres import PostgresBackend
from grms_luigi.databases.url import extract_password
from grms_luigi.errors import DatabaseError, SettingError
from grms_luigi.publishing.destination import PublishRequest
from grms_luigi.publishing.table_destination import roll_back_table
from support.concurrency import poll_results, wait_until
from support.databases import create_user, execute_sql, list_tables, read_sorted_rows
from support.results import (
    EXPLAINED_SPEC,
    ROWS_A,
    ROWS_B,
    ROWS_C,
    assert_publish_rejected,
    build_destination,
    build_result_set,
    ignore_progress,
    publish_rows,
)

PASSWORD = "pä#ß 密@:/x"
FLOAT_SCORE_ROWS = [(user_id, item_id, 0.5, rank, "x") for user_id, item_id, _, rank in ROWS_C]
IMMOVABLE_DEPENDENTS = {
    "other_accounts_view": ["CREATE VIEW shown AS SELECT gid FROM results"],
    "function": [
        "CREATE FUNCTION items() RETURNS SETOF results BEGIN ATOMIC SELECT * FROM results; END",
        "CREATE VIEW shown AS SELECT gid FROM items()",
    ],
    "materialized_view": ["CREATE MATERIALIZED VIEW shown AS SELECT gid FROM results"],
}


@pytest.fixture
def create_account(postgres, monkeypatch):
    """Return a function that creates an account, and returns its URL and its name."""
    monkeypatch.setenv("GRMS_DB_PASSWORD", PASSWORD)

    def create_role(privileges="CREATE", scope="*"):
        url = create_user(postgres, privileges, PASSWORD, scope)
        return url, PostgresBackend(url).url.options["user"]

    return create_role


def fetch_rows(url, statement):
    with closing(PostgresBackend(url).connect()) as connection:
        return sorted(connection.execute(statement).fetchall())


def can_read_rows(url, table_name):
    try:
        return bool(fetch_rows(url, f"SELECT 1 FROM {table_name}"))
    except psycopg.errors.InsufficientPrivilege:
        return False


def test_swap_keeps_views_and_grants_on_live_table(postgres, create_account):
    url, owner = create_account()
    publish_rows(url, ROWS_A)
    website_url, website_role = create_account("SELECT", "results")
    column_reader_url, column_reader_role = create_account("SELECT (gid)", "results")
    execute_sql(
        postgres,
        f"SET ROLE {owner}",
        "CREATE VIEW best WITH (security_barrier) AS SELECT uid, gid, exp FROM results WHERE pos = 1",
        "CREATE VIEW shown AS SELECT DISTINCT gid FROM best",
        f"GRANT SELECT ON shown TO {website_role}",
        "COMMENT ON VIEW best IS 'mine'",
    )

    def assert_readers_see(item_id):
        assert fetch_rows(website_url, "SELECT * FROM shown") == [(item_id,)]
        statement = "SELECT MIN(gid) FROM results"
        assert fetch_rows(website_url, statement) == fetch_rows(column_reader_url, statement)
        view_properties = execute_sql(
            postgres,
            "SELECT reloptions, obj_description(oid), relowner::regrole::text FROM pg_class WHERE relname = 'best'",
        )
        assert view_properties == [(["security_barrier=true"], "mine", owner)]
        assert execute_sql(postgres, "SELECT tableowner FROM pg_tables WHERE tablename = 'results'") == [(owner,)]

    publish_rows(url, ROWS_B)
    assert_readers_see("b1")
    publish_rows(url, FLOAT_SCORE_ROWS, EXPLAINED_SPEC)  # the score changes its type, which a view's column cannot
    assert_readers_see("c1")
    execute_sql(postgres, f"REVOKE ALL ON results FROM {column_reader_role}")
    roll_back_table(url, "results")
    assert fetch_rows(website_url, "SELECT * FROM shown") == [("b1",)]
    privilege_query = f"SELECT has_column_privilege('{column_reader_role}', 'results', 'gid', 'SELECT')"
    assert execute_sql(postgres, privilege_query) == [(False,)]
    execute_sql(postgres, f"GRANT SELECT (gid) ON results TO {column_reader_role}")
    publish_rows(postgres, ROWS_A)  # as an administrator
    assert_readers_see("a1")


@pytest.mark.parametrize("dependent", IMMOVABLE_DEPENDENTS)
def test_swap_keeps_immovable_dependent_working(postgres, create_account, dependent):
    def read_first_item():
        if dependent == "materialized_view":
            execute_sql(postgres, "REFRESH MATERIALIZED VIEW shown")
        return execute_sql(postgres, "SELECT MIN(gid) FROM shown")[0][0]

    url, _ = create_account()
    publish_rows(url, ROWS_A)
    execute_sql(postgres, *IMMOVABLE_DEPENDENTS[dependent])
    for rows in (ROWS_B, ROWS_C):
        assert publish_rows(url, rows).exists()
        assert read_first_item() == rows[0][1]
    assert read_sorted_rows(postgres, "results_grms_previous") == ROWS_B
    roll_back_table(url, "results")
    assert read_first_item() == "b1"
    assert build_destination(url, ROWS_B).exists()
    assert list_tables(postgres) == ["results", "results_grms_marker", "results_grms_previous"]


def test_swap_reports_view_that_blocks_type_change(postgres, create_account):
    url, _ = create_account()
    publish_rows(url, ROWS_A)
    execute_sql(postgres, "CREATE VIEW shown AS SELECT exp FROM results")
    rows = [row[:4] for row in FLOAT_SCORE_ROWS]
    assert_publish_rejected(url, rows, DatabaseError, "ALTER exp TYPE double precision.*view shown")


def test_publish_needs_only_row_privileges_on_administrators_table(postgres, create_account):
    url, role = create_account()
    execute_sql(
        postgres,
        "CREATE TABLE results (id serial PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY, uid text, gid text, exp int, "
        "twice int GENERATED ALWAYS AS (exp * 2) STORED)",
        f"GRANT USAGE ON results_id_seq TO {role}",
    )
    with pytest.raises(DatabaseError, match="needs to own the table results, or to have SELECT, INSERT and DELETE"):
        build_destination(url, ROWS_A).check_writable()
    execute_sql(postgres, f"GRANT SELECT, INSERT, DELETE ON results TO {role}")
    for rows in (ROWS_A, ROWS_B, ROWS_C):
        assert publish_rows(url, rows).exists()
    roll_back_table(url, "results")
    expected_rows = [(user_id, item_id, 2 * score) for user_id, item_id, score, _ in ROWS_B]
    assert read_sorted_rows(postgres, columns="uid, gid, twice") == expected_rows


def test_swap_never_fails_view_reader(postgres):
    publish_rows(postgres, ROWS_A, table_name="lists")
    execute_sql(postgres, "CREATE VIEW results AS SELECT * FROM lists")
    with poll_results(postgres) as observations:
        for rows in (ROWS_B, ROWS_C, ROWS_A, ROWS_B):
            publish_rows(postgres, rows, table_name="lists")
        wait_until(lambda: (8, "b1", "b2") in observations)
    assert observations <= {(8, f"{prefix}1", f"{prefix}2") for prefix in "abc"}


def test_publish_rejects_values_that_postgres_would_change(postgres):
    execute_sql(postgres, "CREATE TABLE results (uid uuid, gid text, exp int)")
    user_id = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
    assert publish_rows(postgres, [(user_id, "g", 1, 1)]).exists()
    upper_case_rows = [(user_id.upper(), "g", 1, 1)]
    assert_publish_rejected(postgres, upper_case_rows, DatabaseError, "is not a UUID in lower case", force=True)
    nul_rows = [(user_id, "a\0b", 1, 1)]
    assert_publish_rejected(postgres, nul_rows, DatabaseError, "cannot store the character NUL", force=True)


def test_check_rejects_long_table_name(postgres):
    with pytest.raises(SettingError, match="exceeds PostgreSQL's limit of 63 bytes"):
        build_destination(postgres, ROWS_A, table_name="x" * 64).check_writable()


def test_url_selects_schema(postgres):
    execute_sql(postgres, "CREATE SCHEMA shop")
    publish_rows(f"jdbc:{postgres}?currentSchema=shop", ROWS_A)
    assert sorted(execute_sql(postgres, "SELECT * FROM shop.results")) == ROWS_A
    assert list_tables(postgres) == []
    with pytest.raises(DatabaseError, match="No schema"):
        build_destination(f"{postgres}?schema=absent", ROWS_A).check_writable()


@pytest.mark.parametrize("option", ["schema=Shop", "currentSchema=Shop", "currentSchema=%22Shop%22,public"])
def test_url_keeps_case_of_schema(postgres, option):
    execute_sql(postgres, "CREATE SCHEMA `Shop`")
    publish_rows(f"{postgres}?{option}", ROWS_A)
    assert sorted(execute_sql(postgres, "SELECT * FROM `Shop`.results")) == ROWS_A


@pytest.mark.parametrize("option", ["schema=shop", "options=-c%20search_path%3Dshop"])
def test_url_selects_schema_behind_pool(postgres, pgbouncer, option):
    execute_sql(postgres, "CREATE SCHEMA shop")
    url = f"{pgbouncer}?{option}"
    for rows in (ROWS_A, ROWS_B):
        publish_rows(url, rows)
    assert list_tables(postgres) == []
    [batch] = PostgresBackend(url).stream_query("SELECT MIN(gid) FROM results")
    assert batch.rows == [("b1",)]
    assert execute_sql(pgbouncer, "SELECT current_schema(), current_setting('row_security')") == [("public", "on")]


def test_publish_ignores_search_path_left_in_pool(postgres, pgbouncer):
    execute_sql(pgbouncer, "CREATE SCHEMA other", "SET search_path = other")
    publish_rows(pgbouncer, ROWS_A)
    assert read_sorted_rows(postgres) == ROWS_A


def test_lock_blocks_second_run_behind_pool(pgbouncer):
    with ThreadPoolExecutor(1) as executor:
        with PostgresBackend(pgbouncer).open_session() as session, session.lock_tables(["results"]):
            with pytest.raises(DatabaseError, match="does not exist"):
                session.count_rows("absent")  # an error must not return the connection to the pool
            second_run = executor.submit(publish_rows, pgbouncer, ROWS_A)
            assert not wait([second_run], timeout=0.5).done
        assert second_run.result().exists()


@pytest.mark.parametrize(
    "statement",
    ["ALTER TABLE results ENABLE ROW LEVEL SECURITY", "REVOKE SELECT ON results FROM {role}"],
    ids=["row_security", "revoked"],
)
def test_helper_tables_are_no_more_readable_than_live_table(postgres, create_account, statement):
    website_url, role = create_account("USAGE")
    execute_sql(postgres, f"ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {role}")
    for rows in (ROWS_A, ROWS_B):
        publish_rows(postgres, rows)
    assert fetch_rows(website_url, "SELECT * FROM results") == ROWS_B
    assert build_destination(website_url, ROWS_B).exists()  # as in `grms status`, which reads the marker
    execute_sql(postgres, statement.format(role=role))

    def list_readable_tables():
        return [name for name in list_tables(postgres) if can_read_rows(website_url, name)]

    def check_staging_table(status, _):
        if status.startswith("Swapping"):
            assert not can_read_rows(website_url, "results_grms_staging")

    assert not can_read_rows(website_url, "results_grms_previous")
    publish_rows(postgres, ROWS_C, report_progress=check_staging_table)
    assert list_readable_tables() == []
    roll_back_table(postgres, "results")
    assert list_readable_tables() == []


def test_row_security_covers_backup_for_reader_of_all_data(postgres, create_account):
    reader_url, role = create_account("USAGE")
    publish_rows(postgres, ROWS_A)
    execute_sql(postgres, f"GRANT pg_read_all_data TO {role}", "ALTER TABLE results ENABLE ROW LEVEL SECURITY")
    publish_rows(postgres, ROWS_B)
    assert [name for name in list_tables(postgres) if can_read_rows(reader_url, name)] == []


def test_rollback_of_dropped_table_applies_default_privileges(postgres, create_account):
    website_url, role = create_account("USAGE")
    execute_sql(postgres, f"ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {role}")
    for rows in (ROWS_A, ROWS_B):
        publish_rows(postgres, rows)
    execute_sql(postgres, "DROP TABLE results")
    roll_back_table(postgres, "results")
    assert fetch_rows(website_url, "SELECT * FROM results") == ROWS_A


@pytest.mark.parametrize("scope", ["ALL TABLES", "TABLES IN SCHEMA public"])
def test_check_rejects_publication_of_helper_tables(postgres, scope):
    execute_sql(postgres, f"CREATE PUBLICATION replica FOR {scope}")
    destination = build_destination(postgres, ROWS_A)
    with pytest.raises(DatabaseError, match="publication replica"):
        destination.check_writable()
    with pytest.raises(DatabaseError, match="publication replica"):
        destination.publish_result(PublishRequest(build_result_set(ROWS_A), force=True), ignore_progress)
    assert list_tables(postgres) == []


def test_publish_keeps_table_in_publication(postgres):
    publish_rows(postgres, ROWS_A)
    execute_sql(postgres, "CREATE SCHEMA shop", "CREATE PUBLICATION replica FOR TABLE results, TABLES IN SCHEMA shop")
    publish_rows(postgres, ROWS_B)
    assert execute_sql(postgres, "SELECT tablename FROM pg_publication_tables") == [("results",)]
    rows = [(*row, "x") for row in ROWS_C]  # a subscriber would halt on the new column
    assert_publish_rejected(postgres, rows, DatabaseError, "ADD because.*subscriber", table_spec=EXPLAINED_SPEC)


@pytest.mark.parametrize("rows", [[(*row, "x") for row in ROWS_C], FLOAT_SCORE_ROWS], ids=["new_column", "new_type"])
def test_swap_keeps_triggers_and_comments_of_view(postgres, rows):
    publish_rows(postgres, ROWS_A)
    execute_sql(
        postgres,
        "CREATE VIEW shown AS SELECT uid, gid, exp FROM results",
        "CREATE FUNCTION skip_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'",
        "CREATE TRIGGER hide INSTEAD OF DELETE ON shown FOR EACH ROW EXECUTE FUNCTION skip_row()",
        "CREATE RULE keep AS ON UPDATE TO shown DO INSTEAD NOTHING",
        "ALTER VIEW shown ALTER gid SET DEFAULT 'none'",
        "COMMENT ON COLUMN shown.gid IS 'the item'",
        "COMMENT ON TRIGGER hide ON shown IS 'the trigger'",
    )
    publish_rows(postgres, rows, EXPLAINED_SPEC)
    execute_sql(postgres, "DELETE FROM shown", "UPDATE shown SET gid = 'changed'")
    assert read_sorted_rows(postgres, "shown") == [row[:3] for row in rows]
    properties = execute_sql(
        postgres,
        "SELECT col_description(tgrelid, 2), obj_description(oid), column_default FROM pg_trigger, "
        "information_schema.columns WHERE table_name = 'shown' AND column_name = 'gid'",
    )
    assert properties == [("the item", "the trigger", "'none'::text")]


def test_check_privileges_requires_create_on_schema(postgres, create_account):
    url, _ = create_account("USAGE")
    execute_sql(postgres, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    with pytest.raises(DatabaseError, match="needs the privilege CREATE on the schema public"):
        build_destination(url, ROWS_A).check_writable()


def test_connect_uses_each_password_source(create_account, monkeypatch, tmp_path):
    url, role = create_account("USAGE")
    wrong_password = "wrong" + PASSWORD
    monkeypatch.setenv("GRMS_DB_PASSWORD", wrong_password)
    with pytest.raises(DatabaseError, match=r"authentication failed.*GRMS_DB_PASSWORD") as raised:
        PostgresBackend(url).connect()
    assert wrong_password not in "".join(traceback.format_exception(raised.value))

    password_file = tmp_path / "pgpass"
    monkeypatch.delenv("GRMS_DB_PASSWORD")
    monkeypatch.setenv("PGPASSFILE", str(password_file))
    password_file.write_text(f"*:*:*:{role}:" + PASSWORD.replace(":", r"\:"))
    password_file.chmod(0o600)
    assert fetch_rows(url, "SELECT 1") == [(1,)]

    password_file.unlink()
    assert fetch_rows(extract_password(url.replace("@", f":{PASSWORD}@")), "SELECT 1") == [(1,)]


@pytest.mark.parametrize("option", ["sslmode=require", "ssl=true"])
def test_connect_rejects_server_without_required_tls(postgres, option):
    with pytest.raises(DatabaseError, match="does not support SSL"):
        PostgresBackend(f"{postgres}?{option}").connect()


def test_jdbc_ssl_option_verifies_certificate(postgres, postgres_server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    data = postgres_server.directory / "data"
    for path in (data / "server", tmp_path / "other"):
        command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ed25519", "-subj", "/CN=127.0.0.1"]
        subprocess.run([*command, "-keyout", f"{path}.key", "-out", f"{path}.crt"], check=True, capture_output=True)
    os.chown(data / "server.key", data.stat().st_uid, -1)
    execute_sql(postgres, "ALTER SYSTEM SET ssl = on", "SELECT pg_reload_conf()")
    try:
        wait_until(lambda: execute_sql(postgres, "SHOW ssl") == [("on",)])
        assert fetch_rows(f"{postgres}?ssl=true&sslrootcert={data}/server.crt", "SELECT 1") == [(1,)]
        assert fetch_rows(f"{postgres}?ssl=true&sslmode=require", "SELECT 1") == [(1,)]
        for options in ("ssl=true", "ssl", "ssl=true&sslrootcert=other.crt"):
            with pytest.raises(DatabaseError, match="certificate"):
                PostgresBackend(f"{postgres}?{options}").connect()
    finally:
        execute_sql(postgres, "ALTER SYSTEM RESET ssl", "SELECT pg_reload_conf()")
        wait_until(lambda: execute_sql(postgres, "SHOW ssl") == [("off",)])


def test_check_reports_missing_driver(postgres, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(DatabaseError, match=r"pip install 'grms-luigi\[postgres\]'"):
        build_destination(postgres.replace("postgresql:", "postgres:"), ROWS_A).check_writable()
