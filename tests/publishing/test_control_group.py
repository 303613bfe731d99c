"""Control users have no personal rows anywhere, and the assignment table follows the lists."""

import json
import re
from pathlib import Path

import polars as pl
import pytest
from luigi.configuration import get_config

from grms_luigi.errors import GuardError, SettingError
from support.databases import list_tables, read_sorted_rows
from support.experiment_logs import is_control_user
from support.in_process import read_status, run_cli
from support.shop import ID_COLUMNS_BY_TABLE, write_shop

DATABASE_URL = "sqlite:///grms.db"
RUN_ARGUMENTS = ("run", "log.csv", "--products", "products.csv", "--top-n", 3)
PERSONAL_TABLES = ("results", "results_again")


@pytest.fixture(autouse=True)
def user_ids():
    write_shop(1)
    return sorted(set(pl.read_csv("log.csv")["user_id"]))


def read_tables(db=DATABASE_URL):
    return {name: read_sorted_rows(db, name) for name in ID_COLUMNS_BY_TABLE}


def remove_control_rows(tables, fraction):
    return tables | {
        name: [row for row in tables[name] if not is_control_user(row[0], fraction)] for name in PERSONAL_TABLES
    }


def build_assignment(user_ids, fraction):
    return [(user, "control" if is_control_user(user, fraction) else "treatment") for user in user_ids]


def read_assignment(db=DATABASE_URL):
    return read_sorted_rows(db, "results_assignment")


def test_control_fraction_removes_only_control_users_rows(user_ids):
    run_cli(*RUN_ARGUMENTS, "--all")
    full_tables = read_tables()
    assert "results_assignment" not in list_tables(DATABASE_URL)
    for fraction in (0.7, 0.2):  # no guard may refuse either change
        output = run_cli(*RUN_ARGUMENTS, "--all", "--control-fraction", fraction)
        control_count = sum(is_control_user(user, fraction) for user in user_ids)
        assert re.findall(r"(\d+) of \d+ users are in the control", output) == [str(control_count)]
        assert read_tables() == remove_control_rows(full_tables, fraction)
        assert read_assignment() == build_assignment(user_ids, fraction)
    run_cli(*RUN_ARGUMENTS, "--all")
    assert read_tables() == full_tables
    assert read_assignment() == []
    assert read_status()["ok"]


def test_assignment_is_swapped_rolled_back_and_erased_with_lists(database, user_ids):
    run_arguments = (*RUN_ARGUMENTS, "--db", database)
    run_cli(*run_arguments)
    full_rows = read_sorted_rows(database)
    run_cli(*run_arguments, "--control-fraction", 0.5)
    run_cli("rollback", "--db", database)
    assert read_sorted_rows(database) == full_rows
    assert read_assignment(database) == []

    run_cli(*run_arguments, "--control-fraction", 0.2)
    Path("users.txt").write_text(f"{user_ids[0]}\n")
    run_cli(*run_arguments, "--control-fraction", 0.4, "--exclude-users", "users.txt")
    assert read_assignment(database) == build_assignment(user_ids[1:], 0.4)
    states = {table["name"]: table["state"] for table in read_status("--db", database, "--table", "results")["live"]}
    assert states == {"results": "live", "results_assignment": "live"}
    run_cli("rollback", "--db", database, "--all")
    assert read_assignment(database) == build_assignment(user_ids[1:], 0.2)


def test_run_without_all_deletes_control_users_from_buy_again():
    run_cli(*RUN_ARGUMENTS, "--all")
    full_tables = read_tables()
    run_cli(*RUN_ARGUMENTS, "--control-fraction", 0.5)
    assert read_tables() == remove_control_rows(full_tables, 0.5)
    assert read_status()["ok"]
    assert "Already up to date" in run_cli(*RUN_ARGUMENTS, "--control-fraction", 0.5)
    run_cli(*RUN_ARGUMENTS, "--all")
    assert read_tables() == full_tables
    assert "Deleted the users of control-fraction=0.5 from results_again" in run_cli("rollback")
    assert read_tables() == remove_control_rows(full_tables, 0.5)


def test_run_rejects_fraction_that_leaves_no_treatment_user():
    with pytest.raises(GuardError, match="Every user is in the control group"):
        run_cli(*RUN_ARGUMENTS, "--control-fraction", 0.999999)


def test_file_and_recommend_give_control_user_no_personal_list(user_ids):
    run_cli(*RUN_ARGUMENTS, "--control-fraction", 0.5, "--output", "lists.csv", "--fill", "popular", "--explain")
    treatment_users = {user for user in user_ids if not is_control_user(user, 0.5)}
    assert set(pl.read_csv("lists.csv")["uid"]) == treatment_users
    message, _, output = run_cli("recommend", min(set(user_ids) - treatment_users), "--json").partition("\n")
    assert "is in the control group, so these are the best sellers" in message
    assert json.loads(output).items() >= {"personal": False, "variant": "control"}.items()


def test_changed_fraction_does_not_excuse_lost_candidates():
    run_cli(*RUN_ARGUMENTS)
    lines = Path("products.csv").read_text().splitlines(keepends=True)
    Path("products.csv").write_text("".join(lines[:13]))
    with pytest.raises(GuardError, match="items may be recommended"):
        run_cli(*RUN_ARGUMENTS, "--control-fraction", 0.5)


def test_run_rejects_fraction_for_one_personal_table():
    get_config().read_string("[PersonalLists]\ncontrol_fraction = 0.5\n")
    with pytest.raises(SettingError, match=r"control-fraction=0\.5 for results, control-fraction=0 for results_again"):
        run_cli(*RUN_ARGUMENTS, "--all")


def test_evaluate_ignores_control_fraction():
    expected = run_cli("evaluate", "log.csv", "--json")
    assert run_cli("evaluate", "log.csv", "--json", "--control-fraction", 0.5) == expected
