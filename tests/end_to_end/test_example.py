"""The example, through the commands that users type."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from support.commands import run_grms, run_luigi
from support.databases import execute_sql, read_table_rows
from support.example import CHECKOUT, EXAMPLE_PATH, EXAMPLE_ROWS, read_example_lines


def test_luigi_command_fills_table_once_in_checkout():
    shutil.copy(CHECKOUT / "luigi.cfg", ".")
    shutil.copytree(CHECKOUT / "data", "data")
    assert "--scheduler-url" in run_luigi("SaveToDB").stderr
    assert read_table_rows() == EXAMPLE_ROWS
    assert "Did not run any tasks" in run_luigi("SaveToDB").stderr


@pytest.mark.parametrize("memory", ["1G", "1K"])
def test_show_prints_every_step_of_example(memory):
    run_grms("run", EXAMPLE_PATH, "--top-n", 0, "--memory", memory)
    for step_number in (1, 2, 3, 4, 6, 7):
        process = run_grms("show", step_number)
        assert sorted(process.stdout.splitlines()) == sorted(read_example_lines(step_number))
        assert not process.stderr
    scores = Counter()
    for line in run_grms("show", 5).stdout.splitlines():
        key, partial_score = line.split("\t")
        scores[key] += int(partial_score)
    assert sorted(f"{key}\t{score}" for key, score in scores.items()) == read_example_lines(6)


def test_show_filters_by_key_and_reports_dropped_rows():
    run_grms("run", EXAMPLE_PATH)
    assert run_grms("show", 3, "--key", "20003").stdout == "20003\t20003:1,20004:1,20006:1\n"
    assert run_grms("show", 4, "--key", "20004").stdout == "20004\t10002:1,10006:1\n"
    assert "dropped early" in run_grms("show", 6).stderr


def test_show_reads_step_requested_through_luigi():
    run_luigi("UserBuyGoodsList", "--purchases", EXAMPLE_PATH)
    assert sorted(run_grms("show", 1).stdout.splitlines()) == read_example_lines(1)


def test_run_writes_output_file_and_prints_summary():
    process = run_grms("run", EXAMPLE_PATH, "--output", "lists.tsv")
    assert Path("lists.tsv").read_text().splitlines() == read_example_lines(7)
    assert not process.stdout
    assert "17 read" in process.stderr
    assert "6 users, 7 items" in process.stderr
    assert not Path("grms.db").exists()


def test_save_all_runs_with_two_workers():
    run_luigi("SaveAll", "--purchases", EXAMPLE_PATH, "--workers", 2, timeout=180)
    assert read_table_rows() == EXAMPLE_ROWS
    assert len(execute_sql("sqlite:///grms.db", "select * from results_popular")) == 7


@pytest.mark.parametrize("is_user_table", [False, True])
def test_save_to_db_fills_mariadb_table(mariadb, is_user_table):
    if is_user_table:
        execute_sql(mariadb, "create table results(uid varchar(20), gid varchar(20), exp int)")
    run_luigi("SaveToDB", "--purchases", EXAMPLE_PATH, "--db", mariadb)
    assert sorted(execute_sql(mariadb, "select uid, gid, exp from results")) == sorted(EXAMPLE_ROWS)


def test_recommend_prints_contributions_or_best_sellers():
    run_grms("run", EXAMPLE_PATH)
    assert run_grms("recommend", "10003").stdout.splitlines()[0] == "1\t20001\t3\t= 2 from 20002 + 1 from 20007"
    process = run_grms("recommend", "nobody")
    assert "best sellers" in process.stderr
    assert process.stdout.startswith("1\t20001\t3\ta best seller")


def test_similar_prints_names_and_applies_filters():
    Path("log.csv").write_text("user,item,name\n1,a,Tea\n1,b,Cup\n1,c,Pot\n2,a,Tea\n2,b,Cup\n3,b,cup\n")
    Path("excluded.txt").write_text("c\n")
    run_grms("run", "log.csv", "--exclude-items", "excluded.txt")
    assert run_grms("similar", "a").stdout == "1\tb (Cup)\t2\tshares 2 of its 2 buyers\n"
    assert "zzz" in run_grms("similar", "zzz", check=False).stderr
