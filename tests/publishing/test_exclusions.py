"""An exclusion never lapses silently: not by a lost list, a mistyped id, a sibling table or a rollback."""

import re
from pathlib import Path

import pytest
from luigi.configuration import get_config

from grms_luigi.errors import GuardError, InputError
from support.databases import execute_sql
from support.in_process import run_cli
from support.shop import read_all_tables, write_shop

DATABASE_URL = "sqlite:///grms.db"
RUN_ARGUMENTS = ("run", "log.csv", "--products", "products.csv")
LINE_FORMATS = {"--exclude-users": "u{0:03}", "--exclude-items": "i{0:03}", "--exclude-pairs": "u{0:03},i{0:03}"}


def write_list(*lines):
    Path("list.txt").write_text("".join(f"{line}\n" for line in lines))


@pytest.mark.parametrize(
    ("flag", "destination_flags"),
    [("--exclude-users", ("--output", "lists.csv")), ("--exclude-items", ()), ("--exclude-pairs", ())],
)
def test_guard_rejects_collapsed_or_dropped_exclusions(flag, destination_flags):
    write_shop(1)
    lines = [LINE_FORMATS[flag].format(index) for index in range(8)]
    arguments = [*RUN_ARGUMENTS, *destination_flags]
    write_list(*lines)
    run_cli(*arguments, flag, "list.txt")
    with pytest.raises(GuardError, match=f"{flag[2:]} is not set, but .*--force"):
        run_cli(*arguments)
    for line_count in (0, 2):
        write_list(*lines[:line_count])
        with pytest.raises(GuardError, match=f"{flag[2:]} has {line_count} entries, but had 8"):
            run_cli(*arguments, flag, "list.txt", "--top-n", 3)
    write_list(*lines[:6])
    assert "Wrote" in run_cli(*arguments, flag, "list.txt")


@pytest.mark.parametrize("statement", ["DROP TABLE results", "DELETE FROM results"])
def test_guard_remembers_exclusions_of_lost_table(statement):
    write_shop(1)
    write_list("u001")
    run_cli(*RUN_ARGUMENTS, "--exclude-users", "list.txt")
    execute_sql(DATABASE_URL, statement)
    with pytest.raises(GuardError, match="exclude-users is not set"):
        run_cli(*RUN_ARGUMENTS)


def test_guard_remembers_excluded_users_after_rollback():
    write_shop(1)
    write_list("u001")
    run_cli(*RUN_ARGUMENTS)
    run_cli(*RUN_ARGUMENTS, "--exclude-users", "list.txt")
    run_cli("rollback")
    with pytest.raises(GuardError, match="exclude-users is not set"):
        run_cli(*RUN_ARGUMENTS)


def test_guard_accepts_pairs_of_newly_excluded_user():
    write_shop(1)
    write_list("u001,i001")
    Path("users.txt").write_text("u001\n")
    run_cli(*RUN_ARGUMENTS, "--exclude-pairs", "list.txt")
    assert "Wrote" in run_cli(*RUN_ARGUMENTS, "--exclude-pairs", "list.txt", "--exclude-users", "users.txt")


@pytest.mark.parametrize(
    ("flag", "lines", "id_format", "message"),
    [
        ("--exclude-items", ("1B", "2b"), "{}B", "'2b'.*'2B'"),
        ("--only-items", ("1", "002"), "{}", "'002'.*'2'"),
        ("--repeat-items", ("001", "2.0"), "{:03}", "'2'.*'002'"),
        ("--exclude-pairs", ("1B,1B", "2B,2b"), "{}B", "'2b'.*'2B'"),
        ("--exclude-pairs", ("1B,1B", "2b,2B"), "{}B", "'2b'.*'2B'"),
        ("--exclude-users", ("1B", "2b"), "{}B", "'2b'.*'2B'"),
        ("--exclude-users", ("001", "2"), "{:03}", "'2'.*'002'"),
    ],
)
def test_run_rejects_id_that_matches_only_in_another_format(flag, lines, id_format, message):
    write_shop(1, user=id_format, item=id_format)
    write_list(*lines)
    with pytest.raises(InputError, match=f"{flag[2:]} .*{message}"):
        run_cli("run", "log.csv", flag, "list.txt")


@pytest.mark.parametrize("flag", ["--exclude-users", "--exclude-items"])
def test_run_accepts_id_that_has_exact_match_and_counts_unmatched_ids(flag):
    write_shop(1, user="{}B", item="{}B")
    with open("log.csv", "a") as log:
        log.write("o1,1b,1b,2024-06-30 12:00:00\n")
    write_list("1b", "777B", "888B")
    assert f"Not in the log: 2 of the 3 ids in {flag[2:]}" in run_cli("run", "log.csv", flag, "list.txt")


def test_run_checks_excluded_users_of_query():
    rows = ", ".join(f"('{user}B', 'i{(user + item) % 9}')" for user in range(12) for item in range(3))
    execute_sql("sqlite:///shop.db", "CREATE TABLE sales (user_id, item_id)", f"INSERT INTO sales VALUES {rows}")
    arguments = ["run", "sqlite:///shop.db", "--query", "SELECT * FROM sales", "--exclude-users", "list.txt"]
    write_list("1B", "2b")
    with pytest.raises(InputError, match=r"exclude-users .*'2b'.*'2B'"):
        run_cli(*arguments)
    write_list("1B", "777B")
    assert "Not in the log: 1 of the 2 ids in exclude-users" in run_cli(*arguments)


def exclude_by_list():
    write_list("i007")
    return ["--exclude-items", "list.txt"]


def exclude_by_stock_list():
    write_list(*(f"i{index:03}" for index in range(40) if index != 7))
    return ["--only-items", "list.txt"]


def exclude_by_product_table():
    Path("products.csv").write_text(Path("products.csv").read_text().replace("i007,shelf 3\n", ""))
    return []


@pytest.mark.parametrize("exclude_item", [exclude_by_list, exclude_by_stock_list, exclude_by_product_table])
def test_excluded_item_in_sibling_table_needs_all_and_is_counted_by_rollback(exclude_item):
    write_shop(1)
    run_cli(*RUN_ARGUMENTS, "--all")
    published_tables = read_all_tables()
    arguments = [*RUN_ARGUMENTS, *exclude_item()]
    for flags in ((), ("--dry-run",)):
        with pytest.raises(GuardError, match=r"results_similar .*'i007'.*--all"):
            run_cli(*arguments, *flags)
    assert read_all_tables() == published_tables

    run_cli(*arguments, "--all")
    assert "Wrote" in run_cli(*arguments, "--top-n", 19)
    run_cli("rollback")
    output = run_cli("rollback", "--table", "results_similar")
    row_count = sum(row[1] == "i007" for row in published_tables["results_similar"])
    assert re.search(rf"results_similar.* {row_count} restored rows hold items that are now excluded", output)


def test_run_accepts_sibling_table_to_which_exclusion_does_not_apply():
    write_shop(1)
    run_cli(*RUN_ARGUMENTS, "--all")
    write_list("i007")
    get_config().read_string("[PersonalLists]\nexclude_items = list.txt\n")
    assert "Wrote" in run_cli(*RUN_ARGUMENTS)


def test_rollback_succeeds_if_list_is_unreadable():
    write_shop(1)
    run_cli(*RUN_ARGUMENTS)
    run_cli(*RUN_ARGUMENTS, *exclude_by_list())
    Path("list.txt").unlink()
    assert re.search(r"(?s)Restored.*not checked for excluded items", run_cli("rollback"))
