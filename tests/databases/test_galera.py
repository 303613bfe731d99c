"""Check the lease on a real Galera node."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from grms_luigi.databases.mysql.errors import REQUIRED_PRIVILEGES
from grms_luigi.databases.mysql.galera import Lease
from grms_luigi.databases.registry import create_backend
from grms_luigi.errors import DatabaseError
from grms_luigi.publishing.table_destination import roll_back_table
from support.concurrency import wait_until
from support.databases import create_user, execute_sql, list_tables, read_sorted_rows
from support.results import ROWS_A, ROWS_B, ROWS_C, build_rows, publish_rows


@pytest.fixture
def galera(galera_server):
    url = galera_server.create_database()
    assert execute_sql(url, "SHOW STATUS LIKE 'wsrep_ready'") == [("wsrep_ready", "ON")]
    return url


def test_lease_replaces_named_lock_with_documented_privileges(galera, monkeypatch):
    monkeypatch.setattr("grms_luigi.publishing.loader.ROWS_PER_CHUNK", 100)
    monkeypatch.setattr("grms_luigi.databases.mysql.galera.RENEWAL_INTERVAL_SECONDS", 0.01)
    execute_sql(galera, "SET GLOBAL log_output = 'TABLE', GLOBAL general_log = ON")
    url = create_user(galera, REQUIRED_PRIVILEGES)
    rows = build_rows(300)
    publish_rows(url, ROWS_A)
    publish_rows(url, rows)
    assert read_sorted_rows(galera) == rows
    roll_back_table(url, "results")
    log_rows = execute_sql(galera, "SET GLOBAL general_log = OFF", "SELECT argument FROM mysql.general_log")
    assert any("RENAME" in statement for (statement,) in log_rows)
    assert not any("GET_LOCK" in statement for (statement,) in log_rows)
    assert read_sorted_rows(galera) == ROWS_A
    assert list_tables(galera) == ["results", "results_grms_marker", "results_grms_previous"]


def test_lease_blocks_second_run(galera, caplog):
    publish_rows(galera, ROWS_A)
    second_runs = []
    with ThreadPoolExecutor(1) as pool:

        def start_second_run(status, _):
            if status.startswith("Loading") and not second_runs:
                second_runs.append(pool.submit(publish_rows, galera, ROWS_C))
                wait_until(lambda: "Waiting for the run" in caplog.text)

        publish_rows(galera, ROWS_B, report_progress=start_second_run)
        assert second_runs[0].result().exists()
    assert read_sorted_rows(galera) == ROWS_C
    assert read_sorted_rows(galera, "results_grms_previous") == ROWS_B


def test_lease_is_free_after_holder_disconnects(galera):
    with create_backend(galera).open_session() as session:
        Lease(session, session).acquire()
    assert publish_rows(galera, ROWS_A).exists()


def test_lease_of_other_node_blocks_until_expiry(galera, caplog):
    with create_backend(galera).open_session() as session:
        lease = Lease(session, session)
        lease.holder = "elsewhere"
        lease.acquire()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(publish_rows, galera, ROWS_A)
        wait_until(lambda: "Waiting for the run of elsewhere" in caplog.text)
        execute_sql(galera, "UPDATE grms_lock SET taken = taken - 120")
        assert run.result().exists()


def test_publish_swaps_nothing_after_losing_lease(galera):
    def take_over_lease(status, _):
        if status.startswith("Swapping"):
            execute_sql(galera, "INSERT INTO grms_lock VALUES (9999, 'elsewhere', 1, UNIX_TIMESTAMP())")

    publish_rows(galera, ROWS_A)
    with pytest.raises(DatabaseError, match="another has taken over"):
        publish_rows(galera, ROWS_B, report_progress=take_over_lease)
    assert read_sorted_rows(galera) == ROWS_A
    assert "grms_lock" in list_tables(galera)
