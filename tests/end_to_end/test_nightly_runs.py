"""What the commands report and do over a sequence of runs."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pymysql
import pytest
from luigi.configuration import get_config

from grms_luigi import SaveAll, SaveBestSellers, SaveBuyAgain, SaveCategories, SaveToDB
from grms_luigi.errors import GuardError, InputError, JobError
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.workdir import Workdir
from support.commands import run_luigi
from support.databases import execute_sql
from support.in_process import read_status, run_cli
from support.shop import ID_COLUMNS_BY_TABLE, read_all_tables, write_shop

DATABASE_URL = "sqlite:///grms.db"


def publish_shop(seed, *flags):
    write_shop(seed)
    return run_cli("run", "log.csv", "--all", "--products", "products.csv", *flags)


def read_states():
    return {entry["name"]: entry["state"] for entry in read_status()["live"]}


def drop_time_column():
    lines = Path("log.csv").read_text().splitlines()
    Path("log.csv").write_text("".join(line.rpartition(",")[0] + "\n" for line in lines))


def read_database_bytes():
    return b"".join(path.read_bytes() for path in Path().glob("grms.db*"))


def test_rollback_names_skipped_tables():
    publish_shop(1)
    first_tables = read_all_tables()
    publish_shop(2)
    second_tables = read_all_tables()
    assert "Left as they were: results, results_popular" in run_cli("rollback", "--table", "results_similar")
    assert "Left as they were: results_similar, results_popular" in run_cli("rollback")
    assert read_all_tables() == second_tables | {name: first_tables[name] for name in ("results", "results_similar")}
    assert "Left results as it is: it has been restored already" in run_cli("rollback", "--all")
    assert read_all_tables() == first_tables
    assert read_states() == dict.fromkeys(ID_COLUMNS_BY_TABLE, "rolled back")


def test_rollback_and_status_follow_task_section():
    publish_shop(1)
    publish_shop(2)
    get_config().read_string("[SaveToDB]\ntable = live\n")
    publish_shop(1)
    publish_shop(2)
    expected_rows = read_all_tables()["results"]
    assert "Restored the previous version of live," in run_cli("rollback")
    assert read_all_tables()["results"] == expected_rows
    assert read_states()["live"] == "rolled back"


def test_lookups_show_live_lists_after_rollback():
    publish_shop(1)
    first_outputs = {arguments: run_cli(*arguments) for arguments in (("recommend", "u001"), ("similar", "i001"))}
    publish_shop(2)
    for arguments, first_output in first_outputs.items():
        assert run_cli(*arguments) != first_output
    run_cli("rollback", "--all")
    for arguments, first_output in first_outputs.items():
        warning, _, output = run_cli(*arguments).partition("\n")
        assert "withdrawn by a rollback" in warning
        assert output == first_output

    publish_shop(3)
    run_cli("rollback", "--all")
    run_cli("clean")
    with pytest.raises(JobError, match="withdrawn"):
        run_cli("recommend", "u001")


def test_status_reports_failed_runs_and_modified_tables():
    assert read_status()["attention"] == ["Nothing has been published."]
    assert os.listdir() == []
    publish_shop(1)
    report = read_status()
    assert report["ok"]
    assert report["last_run"]["status"] == "succeeded"
    expected_row_counts = {name: len(rows) for name, rows in read_all_tables().items()}
    assert {entry["name"]: entry["rows"] for entry in report["live"]} == expected_row_counts
    assert "purchases up to 2024-06-30 12:00" in run_cli("status")

    os.remove("log.csv")
    assert read_status()["ok"]
    with pytest.raises(InputError, match=r"log\.csv") as raised:
        run_cli("run", "log.csv", "--all")
    assert read_status()["attention"] == [f"The last run failed: {raised.value}"]
    publish_shop(1)
    assert read_status()["ok"]

    execute_sql(DATABASE_URL, "DELETE FROM results WHERE uid = 'u001'", "DROP TABLE results_popular")
    expected_alerts = ["results has been changed since it was published.", "results_popular is gone."]
    assert read_status()["attention"] == expected_alerts


def test_status_reports_modified_file_but_not_moved_file():
    write_shop(1)
    run_cli("run", "log.csv", "--output", "lists.csv")
    assert read_status()["ok"]
    assert read_states() == {os.path.realpath("lists.csv"): "live"}
    os.truncate("lists.csv", 10)
    assert not read_status()["ok"]
    os.rename("lists.csv", "delivered.csv")
    assert read_status()["ok"]
    assert read_states() == {os.path.realpath("lists.csv"): "moved away"}


def test_status_distinguishes_running_from_killed():
    publish_shop(1)
    write_shop(2)
    command = [Path(sys.executable).with_name("grms"), "run", "log.csv", "--all"]
    with Workdir("grms-work").lock("the test"), subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Waiting" in process.stderr.readline()
            report = read_status()
            assert report["ok"]
            assert len(report["running"]) == 1
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    report = read_status()
    assert not report["ok"]
    assert report["last_run"]["status"] == "killed"
    assert report["running"] == []
    publish_shop(2)
    assert read_status()["ok"]
    assert list(Path("grms-work/grms-runs").glob(".*.started")) == []


@pytest.mark.parametrize("task_class", [SaveToDB, SaveAll])
def test_complete_only_reads(task_class, mariadb, monkeypatch):
    publish_shop(1, "--db", mariadb)
    statements = []
    original_execute = pymysql.cursors.Cursor.execute

    def record_statement(cursor, statement, *arguments):
        statements.append(statement)
        return original_execute(cursor, statement, *arguments)

    monkeypatch.setattr(pymysql.cursors.Cursor, "execute", record_statement)
    paths = sorted(Path().rglob("*"))
    settings = {"purchases": "log.csv", "products": "products.csv", "db": mariadb}
    assert task_class(**settings).complete()
    assert not task_class(**settings, table="other").complete()
    assert not task_class(**settings, top_n=1).complete()
    assert statements
    assert {statement.split()[0] for statement in statements} <= {"SET", "SELECT", "SHOW"}
    assert "_LOCK(" not in " ".join(statements)
    assert sorted(Path().rglob("*")) == paths


def test_preflight_blocks_steps_for_invalid_table():
    write_shop(1)
    execute_sql(DATABASE_URL, "CREATE TABLE results_popular (x int)")
    process = run_luigi("SaveAll", "--purchases", "log.csv", "--workers", 2, check=False)
    assert process.returncode != 0
    assert "results_popular has no column gid" in process.stderr
    assert "Traceback" not in process.stderr
    assert not Path("grms-work").exists()


def test_inapplicable_table_is_skipped_unless_requested():
    write_shop(1)
    drop_time_column()
    output = run_cli("run", "log.csv", "--all")
    assert "Nothing for results_again. Buying again needs time" in output
    assert "Nothing for results_category. There is no product table" in output
    assert list(read_states()) == ["results", "results_similar", "results_popular"]
    assert SaveAll(purchases="log.csv").complete()
    for task_class, reason in ((SaveBuyAgain, "needs time"), (SaveCategories, "no product table")):
        with pytest.raises(InputError, match=reason):
            build_task(task_class(purchases="log.csv"))


def test_inapplicable_live_table_is_guarded_or_emptied():
    publish_shop(1)
    first_tables = read_all_tables()
    write_shop(2)
    drop_time_column()
    with pytest.raises(GuardError, match="time column is none"):
        run_cli("run", "log.csv", "--all", "--products", "products.csv")
    with pytest.raises(GuardError, match=r"results_again would be emptied\. Buying again needs time"):
        run_cli("run", "log.csv", "--all", "--products", "products.csv", "--dry-run")
    assert read_all_tables() == first_tables
    write_shop(2)
    run_cli("run", "log.csv", "--all")  # dropping --products is a deliberate change
    assert [name for name, rows in read_all_tables().items() if not rows] == ["results_category"]
    run_cli("rollback", "--all")
    assert read_all_tables() == first_tables


def test_run_prints_each_step_note_once():
    write_shop(1, item="{}")
    Path("log.csv").write_text(Path("log.csv").read_text().replace(",7,", ",Postage,"))
    assert run_cli("run", "log.csv", "--all").count("as fees and not products: Postage") == 1


@pytest.mark.parametrize("task_class", [SaveToDB, SaveBestSellers, SaveAll])
def test_save_task_erases_excluded_users_from_all_tables(task_class):
    publish_shop(1)
    publish_shop(2)
    Path("excluded.txt").write_text("u001\n")
    task = task_class(purchases="log.csv", products="products.csv", exclude_users="excluded.txt")
    for _ in range(2):
        assert b"u001" in read_database_bytes()
        assert not task.complete()
        build_task(task)
        assert b"u001" not in read_database_bytes()
        assert b"u002" in read_database_bytes()
        assert task.complete()
        assert read_status()["ok"]
        run_cli("rollback", "--all")
        assert b"u001" not in read_database_bytes()
        task = task.clone(force=True)
        build_task(task)
        build_task(SaveBuyAgain(purchases="log.csv", products="products.csv", force=True))  # without the exclusion
