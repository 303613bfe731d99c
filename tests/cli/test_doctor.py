"""`grms doctor` reports each fault with advice, and changes nothing."""

import os
import socket
from pathlib import Path

import pytest

from grms_luigi.storage import get_storage
from support.commands import run_grms
from support.databases import create_user, execute_sql
from support.example import EXAMPLE_PATH
from support.hadoop import update_config


def run_doctor(*arguments, **options):
    """Return the verdicts and the details, each by the name of its check."""
    process = run_grms("doctor", *arguments, check=False, **options)
    lines = {line[8:23].strip(): line for line in process.stdout.splitlines()}
    verdicts = {name: line[:8].strip() for name, line in lines.items()}
    assert process.stderr == ""
    assert process.returncode == any(verdict != "ok" for verdict in verdicts.values())
    return verdicts, {name: line[23:] for name, line in lines.items()}


def test_doctor_passes_local_setup_without_writing():
    verdicts, _ = run_doctor(EXAMPLE_PATH)
    assert verdicts == {"input": "ok", "workdir": "ok", "database": "ok"}
    assert os.listdir() == []


def test_doctor_reports_every_fault_with_advice():
    Path("file").touch()
    execute_sql("sqlite:///grms.db", "CREATE TABLE results (other text)")
    verdicts, details = run_doctor("missing.tsv", "--workdir", "file/work")
    assert set(verdicts.values()) == {"FAILED"}
    assert "Check the setting purchases" in details["input"]
    assert "Set workdir" in details["workdir"]
    assert "uid" in details["database"]


def test_doctor_runs_query(sqlite):
    execute_sql(sqlite, "CREATE TABLE sales (uid, sku)", "INSERT INTO sales VALUES ('a', 'b')")
    verdicts, _ = run_doctor(sqlite, "--query", "SELECT * FROM sales")
    assert verdicts["input"] == "ok"
    _, details = run_doctor(sqlite, "--query", "SELECT * FROM other")
    assert "no such table" in details["input"]


def test_doctor_reports_wrong_password_without_printing_it(mariadb):
    url = create_user(mariadb, password="right")
    verdicts, details = run_doctor(EXAMPLE_PATH, "--db", url, env={"GRMS_DB_PASSWORD": "hunter2"})
    assert verdicts["database"] == "FAILED"
    assert "hunter2" not in str((verdicts, details))


def test_doctor_skips_checks_that_need_unreachable_namenode():
    Path("luigi.cfg").write_text("[hadoop]\nstreaming_jar = missing.jar")
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        workdir = f"hdfs://127.0.0.1:{reserved_socket.getsockname()[1]}/w"
        verdicts, details = run_doctor(EXAMPLE_PATH, "--runner", "hadoop", "--workdir", workdir)
    assert verdicts == {
        "NameNode": "FAILED",
        "input": "ok",
        "workdir": "skipped",
        "database": "ok",
        "streaming jar": "FAILED",
        "nodes' Python": "skipped",
    }
    assert "Set streaming_jar" in details["streaming jar"]


@pytest.mark.parametrize(
    ("python_executable", "expected_verdict", "expected_details"),
    [("", "ok", "Python 3."), ("/no/python", "FAILED", "set py")],
)
def test_doctor_probes_node_python_in_job(cluster, python_executable, expected_verdict, expected_details):
    update_config("hadoop", python_executable=python_executable)
    verdicts, details = run_doctor(EXAMPLE_PATH, "--runner", "hadoop")
    assert verdicts.pop("nodes' Python") == expected_verdict
    assert expected_details in details["nodes' Python"]
    assert list(verdicts.values()) == ["ok"] * 5
    assert get_storage(cluster).list_entries(cluster) == []
