"""Several jobs that share a workdir keep their own state, and `exclude-users` reaches all their destinations."""

import os
from pathlib import Path

import polars as pl
import pytest
from luigi.configuration import get_config

from grms_luigi import SaveToDB
from grms_luigi.errors import DatabaseError, GrmsError, GuardError, InputError, JobError
from grms_luigi.runs import retention
from support.databases import create_user, execute_sql, read_table_rows
from support.in_process import dispatch_command, read_status, run_cli

OTHER_URL = "sqlite:///other.db"
EXCLUDED_USER = "=u1"  # which a CSV file escapes
EXCLUSION_FLAGS = ("--exclude-users", "excluded.txt")


def write_log(path, item_prefix="i", user_count=8):
    rows = [f"=u{user},{item_prefix}{(user + offset) % 8}\n" for user in range(user_count) for offset in range(3)]
    Path(path).write_text("user,item\n" + "".join(rows))


@pytest.fixture(autouse=True)
def logs(isolated_directory):
    write_log("log.csv")
    write_log("de.csv", item_prefix="de")
    write_log("short.csv", user_count=2)
    Path("excluded.txt").write_text(f"{EXCLUDED_USER}\n")


def read_user_ids(url, table):
    return {row[0] for row in read_table_rows(url, table=table)}


def test_status_keeps_failure_until_same_destination_succeeds(monkeypatch):
    monkeypatch.setattr(retention, "RETAINED_SUMMARY_COUNT", 1)
    run_cli("run", "log.csv")
    with pytest.raises(GuardError) as raised:
        run_cli("run", "short.csv")
    for top_n in (1, 2):
        run_cli("run", "log.csv", "--output", "email.csv", "--top-n", top_n)
    assert read_status()["attention"] == [f"The last run failed: {raised.value}"]
    assert read_status("--table", "email.csv")["ok"]
    run_cli("run", "log.csv")
    assert read_status()["ok"]


def test_status_keeps_step_failure_of_other_table():
    run_cli("run", "de.csv", "--table", "de")
    Path("de.csv").write_text("user,item\n")
    with pytest.raises(InputError):
        run_cli("run", "de.csv", "--table", "de")
    run_cli("run", "log.csv")
    [alert] = read_status()["attention"]
    assert alert.startswith("The last run for de failed")
    assert read_status("--table", "results")["ok"]


def test_status_covers_other_database_until_unregistered():
    run_cli("run", "log.csv")
    run_cli("run", "de.csv", "--table", "de", "--db", OTHER_URL)
    assert [entry["name"] for entry in read_status()["live"]] == ["results", "de"]
    execute_sql(OTHER_URL, "DROP TABLE de")
    assert not read_status()["ok"]
    run_cli("unregister", "--table", "de")
    assert read_status()["ok"]


def test_status_drops_failure_of_corrected_destination():
    with pytest.raises(GrmsError):
        run_cli("run", "log.csv", "--output", "log.csv/email.csv")
    run_cli("run", "log.csv", "--output", "email.csv")
    with pytest.raises(GrmsError):
        run_cli("run", "log.csv", "--output", "email.xlsx")
    assert not read_status()["ok"]
    run_cli("run", "log.csv", "--output", "email.csv")
    assert read_status()["ok"]


def test_lookups_follow_table_and_survive_pruning(capsys):
    run_cli("run", "log.csv")
    expected_output = run_cli("recommend", EXCLUDED_USER)
    for top_n in (1, 2, 3, 4):
        run_cli("run", "de.csv", "--table", "de", "--top-n", top_n)
    run_cli("clean")
    assert run_cli("recommend", EXCLUDED_USER) == expected_output
    for command in ("show", "trace"):
        for flags, expected_item in (((), "i3"), (("--table", "de"), "de3")):
            dispatch_command(command, 7, *flags)
            assert expected_item in capsys.readouterr().out
    assert "de0" in run_cli("recommend", EXCLUDED_USER, "--table", "de")
    assert "de1" in run_cli("similar", "de0", "--table", "de")
    assert "i1" in run_cli("similar", "i0")
    with pytest.raises(JobError, match="was for table=fr"):
        run_cli("recommend", EXCLUDED_USER, "--table", "fr")


def test_exclude_users_erases_other_tables_backups_and_files():
    for top_n in (2, 3):
        run_cli("run", "de.csv", "--table", "de", "--db", OTHER_URL, "--top-n", top_n)
    paths = [Path("email.csv"), Path("email.tsv"), Path("email.parquet")]
    for path in [*paths, "moved.csv"]:
        run_cli("run", "log.csv", "--output", path)
    os.remove("moved.csv")
    expected_texts = [
        "".join(line for line in path.read_text().splitlines(keepends=True) if EXCLUDED_USER not in line)
        for path in paths[:2]
    ]
    expected_frame = pl.read_parquet(paths[2]).filter(pl.col("uid") != EXCLUDED_USER)

    run_cli("run", "log.csv", *EXCLUSION_FLAGS)
    assert EXCLUDED_USER.encode() not in Path("other.db").read_bytes()
    assert len(read_user_ids(OTHER_URL, "de")) == len(read_user_ids(OTHER_URL, "de_grms_previous")) == 7
    assert [path.read_text() for path in paths[:2]] == expected_texts
    assert pl.read_parquet(paths[2]).equals(expected_frame)
    assert read_status()["ok"]
    assert SaveToDB(purchases="log.csv", exclude_users="excluded.txt").complete()


def test_exclude_users_erases_table_with_nothing_to_publish():
    arguments = ("run", "log.csv", "--output", "email.csv", *EXCLUSION_FLAGS)
    run_cli(*arguments)
    run_cli("run", "log.csv")
    assert "Already up to date" in run_cli(*arguments)
    assert EXCLUDED_USER not in read_user_ids("sqlite:///grms.db", "results")


def test_exclude_users_names_remaining_destination():
    run_cli("run", "log.csv", "--output", "email.parquet")
    run_cli("run", "de.csv", "--table", "de")
    os.truncate("email.parquet", 100)
    for _ in range(2):
        with pytest.raises(JobError, match=r"cannot be erased from:\n  \S+email\.parquet: "):
            run_cli("run", "log.csv", *EXCLUSION_FLAGS)
    assert EXCLUDED_USER not in read_user_ids("sqlite:///grms.db", "de")
    os.remove("email.parquet")
    run_cli("run", "log.csv", *EXCLUSION_FLAGS)
    assert read_status()["ok"]


def test_preflight_and_doctor_require_delete_privilege(mariadb, capsys):
    url = create_user(mariadb, "SELECT, INSERT, CREATE, DROP, ALTER, TRIGGER", password="s3cret")
    get_config().read_dict({"grms": {"db": url.replace("@", ":s3cret@")}})
    with pytest.raises(DatabaseError, match="needs the privilege DELETE"):
        run_cli("run", "log.csv", *EXCLUSION_FLAGS)
    assert not Path("grms-work").exists()

    run_cli("run", "log.csv")
    with pytest.raises(SystemExit):
        dispatch_command("doctor", "log.csv", "--output", "email.csv", *EXCLUSION_FLAGS)
    assert "needs the privilege DELETE" in capsys.readouterr().out
    with pytest.raises(JobError, match=r"results in .* needs the privilege DELETE"):
        run_cli("run", "log.csv", "--output", "email.csv", *EXCLUSION_FLAGS)
    assert [path for path in Path("grms-work").rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()] == []
