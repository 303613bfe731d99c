"""An edit anywhere in a published table or file is detected, and `--force` always reloads."""

from pathlib import Path

import luigi
import pytest

from grms_luigi import SaveToDB
from grms_luigi.mapreduce.build import build_task
from grms_luigi.publishing.table_destination import roll_back_table
from grms_luigi.publishing.table_spec import CATEGORY_KEY, ITEM, RANK, SCORE, TableSpec
from support.databases import execute_sql, read_sorted_rows
from support.example import EXAMPLE_PATH
from support.in_process import read_status, run_cli
from support.results import EXPLAINED_SPEC, ROWS_A, ROWS_B, build_rows, publish_rows
from support.shop import read_all_tables, write_shop

CATEGORY_SPEC = TableSpec("_category", (CATEGORY_KEY, ITEM, SCORE, RANK))


def test_edit_check_covers_every_column_of_last_row(database):
    rows = [(*row, None) for row in build_rows(600)]
    for assignment in ("uid = 'z'", "gid = 'z'", "exp = exp + 1", "pos = 3", "because = ''"):
        destination = publish_rows(database, rows, EXPLAINED_SPEC)
        assert destination.exists()
        execute_sql(database, f"UPDATE results SET {assignment} WHERE uid = 'u000599' AND pos = 2")
        assert not destination.exists(), assignment


def test_edit_check_covers_category(database):
    destination = publish_rows(database, ROWS_A, CATEGORY_SPEC)
    execute_sql(database, "UPDATE results SET category = 'z' WHERE category = 'u000003'")
    assert not destination.exists()


def test_edit_check_ignores_column_that_user_added(database):
    publish_rows(database, ROWS_A)
    execute_sql(database, "ALTER TABLE results ADD category INT DEFAULT 3")
    destination = publish_rows(database, ROWS_B)
    execute_sql(database, "UPDATE results SET category = 4")
    assert destination.exists()


def test_force_reloads_identical_result_and_keeps_backup(database):
    publish_rows(database, ROWS_A)
    first_version = publish_rows(database, ROWS_B).read_marker().live
    second_version = publish_rows(database, ROWS_B, force=True).read_marker().live
    assert second_version.statistics.published_at > first_version.statistics.published_at
    roll_back_table(database, "results")
    assert read_sorted_rows(database) == ROWS_A


def test_force_reloads_tables_and_rollback_undoes_last_change():
    write_shop(1)
    arguments = ["run", "log.csv", "--all", "--products", "products.csv"]
    run_cli(*arguments, "--top-n", 3)
    run_cli(*arguments)
    expected_tables = read_all_tables()
    run_cli(*arguments, "--explain")  # changes only `results`
    assert run_cli(*arguments, "--explain", "--force").count("Wrote") == 5
    assert read_status()["ok"]
    run_cli("rollback", "--all")
    assert read_all_tables() == expected_tables


@pytest.mark.parametrize("flags", [(), ("--output", "lists.tsv")])
def test_force_reloads_on_every_run(flags):
    for _ in range(2):
        assert "Wrote 22 rows" in run_cli("run", EXAMPLE_PATH, "--force", *flags)
    assert "Already up to date" in run_cli("run", EXAMPLE_PATH, *flags)


class NotifyWebsite(luigi.Task):
    def requires(self):
        return SaveToDB(purchases=str(EXAMPLE_PATH), force=True)

    def output(self):
        return luigi.LocalTarget("notified.txt")

    def run(self):
        Path("notified.txt").touch()


def test_forced_task_is_complete_for_dependent_task():
    build_task(NotifyWebsite())
    assert Path("notified.txt").exists()
