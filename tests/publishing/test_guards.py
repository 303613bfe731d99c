"""The guards refuse faulty input, and accept valid input and deliberate changes."""

import json
import re
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from grms_luigi.errors import GuardError
from support.databases import execute_sql
from support.example import EXAMPLE_PATH
from support.in_process import read_status, run_cli
from support.shop import END_TIME, read_all_tables, write_shop

SHOP_SIZE = {"users": 200, "items": 200, "orders": 800}
ALL_TABLES = ("--all", "--products", "products.csv")


def write_stock(item_count=200, item_format="i{:03}", path="stock.txt"):
    Path(path).write_text("".join(f"{item_format.format(index)}\n" for index in range(item_count)))


def write_valid_input():
    write_shop(1, **SHOP_SIZE)
    write_stock()


def truncate_log():
    lines = Path("log.csv").read_text().splitlines(keepends=True)
    Path("log.csv").write_text("".join(lines[:200]))


def reduce_user_count():
    write_shop(1, **SHOP_SIZE | {"users": 40})


def truncate_stock():
    write_stock(item_count=30)


def change_user_ids():
    write_shop(1, **SHOP_SIZE, user="C{}")


def change_item_ids():
    write_shop(1, **SHOP_SIZE, item="SKU-{}")
    write_stock(item_format="SKU-{}")


def edit_log(transform_line):
    header, *lines = Path("log.csv").read_text().splitlines(keepends=True)
    Path("log.csv").write_text(header + "".join(transform_line(index, line) for index, line in enumerate(lines)))


def corrupt_times():
    edit_log(lambda index, line: f"{line.rpartition(',')[0]},soon\n" if index % 8 == 7 else line)


def rename_column(name, new_name):
    Path("log.csv").write_text(Path("log.csv").read_text().replace(name, new_name, 1))


def edit_marker(transform_version):
    [(state,)] = execute_sql("sqlite:///grms.db", "SELECT state FROM results_grms_marker")
    record = json.loads(state)
    transform_version(record["live"])
    execute_sql("sqlite:///grms.db", f"UPDATE results_grms_marker SET state = '{json.dumps(record)}'")


FAULT_MESSAGES = {
    truncate_log: "The log has 199 rows, under half of the 2,400 for the live .*truncated",
    reduce_user_count: r"The log has 40 users, under half of the 19\d for the live ",
    truncate_stock: r"Only \d+ items may be recommended, under half of the \d+ .*item list may be truncated",
    change_user_ids: r"Of the 19\d users with a list in the result, 0 are among the 19\d .*changed their format",
    change_item_ids: r"Of \d+ items in the live .*, the log contains 0. .*changed their format",
}


def publish_valid_input(*flags):
    """Return the command's arguments."""
    write_valid_input()
    arguments = ["run", "log.csv", "--only-items", "stock.txt", *flags]
    run_cli(*arguments)
    return arguments


@pytest.mark.parametrize("inject_fault", FAULT_MESSAGES)
def test_guard_keeps_tables_unless_forced(inject_fault):
    arguments = publish_valid_input(*ALL_TABLES)
    published_tables = read_all_tables()
    inject_fault()
    message = FAULT_MESSAGES[inject_fault]
    with pytest.raises(GuardError, match=message + ".*Nothing was published.*--force"):
        run_cli(*arguments)
    with pytest.raises(GuardError, match=message):
        run_cli(*arguments, "--dry-run")
    with pytest.raises(GuardError, match=message):
        run_cli(*arguments, "--top-n", 3)  # a ranking setting explains none of these faults
    assert read_all_tables() == published_tables
    run_cli(*arguments, "--force")
    assert read_all_tables() != published_tables


@pytest.mark.parametrize("path", ["lists.tsv", "lists.csv", "lists[1].parquet"])
def test_guard_keeps_file_with_or_without_workdir(path):
    arguments = publish_valid_input("--output", path)
    published_bytes = Path(path).read_bytes()
    for inject_fault, message in FAULT_MESSAGES.items():
        write_valid_input()
        inject_fault()
        with pytest.raises(GuardError, match=message):
            run_cli(*arguments)

    shutil.rmtree("grms-work")  # the remaining checks read only the file
    with pytest.raises(GuardError, match="the log contains 0"):
        run_cli(*arguments)
    write_valid_input()
    reduce_user_count()
    with pytest.raises(GuardError, match=r"covers 40 users, under half of the 19\d"):
        run_cli(*arguments)
    assert Path(path).read_bytes() == published_bytes
    write_shop(2, **SHOP_SIZE)
    assert "Wrote" in run_cli(*arguments)


def test_guard_reads_file_in_object_store(bucket):
    arguments = publish_valid_input("--output", f"{bucket}/lists.parquet")
    change_user_ids()
    with pytest.raises(GuardError, match=FAULT_MESSAGES[change_user_ids]):
        run_cli(*arguments)
    write_shop(2, **SHOP_SIZE)
    assert "Wrote" in run_cli(*arguments)
    assert read_status()["ok"]


def test_guard_ignores_file_without_lists():
    for path in ("lists.tsv", "lists.csv", "lists.parquet"):
        Path(path).write_text("to be filled\n")
        assert "Wrote 22 rows" in run_cli("run", EXAMPLE_PATH, "--output", path)


def test_overlap_guard_unescapes_csv_ids():
    for seed in (1, 2):
        write_shop(seed, user="+44{}", item="-{}")
        assert "Wrote" in run_cli("run", "log.csv", "--output", "lists.csv")


def test_guard_rejects_truncated_stock_list_under_new_name():
    publish_valid_input()
    write_stock(item_count=30, path="tuesday.txt")
    with pytest.raises(GuardError, match="under half"):
        run_cli("run", "log.csv", "--only-items", "tuesday.txt")


@pytest.mark.parametrize(
    "changed_flags",
    [
        ("--top-n", 1),
        ("--history", 3),
        ("--sold-within", 0.3),
        ("--max-basket", 4),
        ("--only-items", "stock.txt"),
        ("--similarity", "count", "--min-support", 3),
        ("--user-column", "order_id"),
    ],
    ids=lambda flags: flags[-2],
)
def test_guard_accepts_setting_change_and_its_reversal(changed_flags):
    write_shop(1, **SHOP_SIZE)
    write_stock(item_count=30)
    for flags in ((), changed_flags, ()):
        assert "Wrote" in run_cli("run", "log.csv", *flags)


def test_guard_accepts_growth_from_example():
    run_cli("run", EXAMPLE_PATH, "--all")
    for user_count in (12, 3000):
        write_shop(1, users=user_count, orders=2 * user_count)
        assert "Wrote" in run_cli("run", "log.csv", *ALL_TABLES)


@pytest.mark.parametrize("flags", [(), ("--output", "lists.csv")])
def test_guard_rejects_earlier_end_or_other_columns(flags):
    arguments = publish_valid_input(*flags)
    write_shop(1, **SHOP_SIZE, end=END_TIME - timedelta(days=120))
    with pytest.raises(GuardError, match="ends on 2024-03-02, 120 days before"):
        run_cli(*arguments)
    write_valid_input()
    corrupt_times()
    with pytest.raises(GuardError, match=r"time column is none.* was time.*300 of 2,400 rows have no readable time"):
        run_cli(*arguments, "--top-n", 3)
    write_valid_input()
    rename_column("order_id", "zzz")
    with pytest.raises(GuardError, match=r"order column is none.* was order_id"):
        run_cli(*arguments)
    write_valid_input()
    rename_column("user_id", "email")
    with pytest.raises(GuardError, match=r"user column is email.* was user_id"):
        run_cli(*arguments)
    write_shop(2, **SHOP_SIZE, end=END_TIME - timedelta(days=2))
    rename_column("user_id", "User ID")
    assert "Wrote" in run_cli(*arguments)


def test_guard_rejects_other_resolved_measure():
    arguments = publish_valid_input("--basket", "auto")
    edit_marker(lambda version: version["schema"].update(measure="auto by user"))
    write_shop(2, **SHOP_SIZE)
    with pytest.raises(GuardError, match=r"measure is auto by order.* was auto by user"):
        run_cli(*arguments)


def test_guard_compares_with_file_that_was_moved_away():
    arguments = publish_valid_input("--output", "lists.csv")
    Path("lists.csv").rename("delivered.csv")
    truncate_log()
    with pytest.raises(GuardError, match=FAULT_MESSAGES[truncate_log]):
        run_cli(*arguments)
    write_valid_input()
    assert "Wrote" in run_cli(*arguments)


def test_guard_accepts_further_column_only_after_upgrade():
    arguments = publish_valid_input()
    edit_marker(lambda version: version["schema"]["columns"].pop("order"))
    write_shop(2, **SHOP_SIZE)
    with pytest.raises(GuardError, match=r"order column is order_id.* was none"):
        run_cli(*arguments)
    edit_marker(lambda version: version["schema"].update(format=2))
    assert "Wrote" in run_cli(*arguments)


def test_guard_accepts_corrected_date_of_last_order():
    write_valid_input()
    edit_log(lambda index, line: line.replace("2024-06", "2024-08") if index == 0 else line)
    run_cli("run", "log.csv")
    write_valid_input()
    assert "Wrote" in run_cli("run", "log.csv")


def test_guard_reads_end_from_earlier_marker_unless_future():
    def store_earlier_format(version):
        for key in ("schema", "exclusions", "sales_end", "checksum"):
            version.pop(key, None)

    arguments = publish_valid_input()
    edit_marker(store_earlier_format)
    write_shop(1, **SHOP_SIZE, end=END_TIME - timedelta(days=120))
    with pytest.raises(GuardError, match="120 days before"):
        run_cli(*arguments)
    next_month = datetime.now(UTC) + timedelta(days=30)
    edit_marker(lambda version: version.update(newest_purchase=next_month.isoformat(timespec="seconds")))
    write_shop(2, **SHOP_SIZE)
    assert "Wrote" in run_cli(*arguments)


@pytest.mark.parametrize("item_count", [24, 200])
def test_guard_rejects_loss_of_46_percent_of_stock(item_count):
    write_shop(1, **SHOP_SIZE | {"items": item_count})
    write_stock(item_count)
    arguments = ["run", "log.csv", "--only-items", "stock.txt"]
    run_cli(*arguments)
    write_stock(round(0.54 * item_count))
    with pytest.raises(GuardError, match=r"may be recommended, under \d+% of the .*max-drop=0.3"):
        run_cli(*arguments)
    assert "Wrote" in run_cli(*arguments, "--max-drop", 0.6)


def test_guard_accepts_small_shop_that_loses_a_third():
    write_shop(1, users=12, items=12, orders=40)
    write_stock(12)
    run_cli("run", "log.csv", "--only-items", "stock.txt")
    write_shop(1, users=8, items=12, orders=26)
    assert "Wrote" in run_cli("run", "log.csv", "--only-items", "stock.txt")


def test_dry_run_builds_and_compares_without_publishing():
    write_shop(1)
    run_cli("run", "log.csv", *ALL_TABLES, "--dry-run")
    assert not Path("grms.db").exists()
    output = run_cli("run", "log.csv", *ALL_TABLES)
    assert "Wrote" in output
    assert not re.search(r"List +\d", output)  # every step was reused

    published_tables = read_all_tables()
    recommendations = run_cli("recommend", "u001")
    write_shop(2, orders=300)
    output = run_cli("run", "log.csv", *ALL_TABLES, "--dry-run")
    assert re.search(r"rows in the log +720 +900\n", output)
    assert re.search(r"users in common +\d+%", output)
    assert read_all_tables() == published_tables
    assert read_status()["ok"]
    expected_output = f"The latest run was a dry run, .*\n{re.escape(recommendations)}"
    assert re.fullmatch(expected_output, run_cli("recommend", "u001"))


def test_max_age_fails_run_with_nothing_to_rebuild():
    write_shop(1, end=datetime.now(UTC) - timedelta(days=5))
    run_cli("run", "log.csv", *ALL_TABLES, "--max-age", 6)
    assert read_status("--max-age", 6)["ok"]
    assert "5.0 days old" in read_status("--max-age", 4)["attention"][0]
    for flags in (["--all"], ["--force"], ["--dry-run"], ["--output", "lists.tsv"]):
        with pytest.raises(GuardError, match=r"is 5\.0 days old, and max-age is 4"):
            run_cli("run", "log.csv", "--max-age", 4, *flags)
    assert read_status()["last_run"]["status"] == "failed"
    assert not Path("lists.tsv").exists()


def test_max_age_rejects_log_without_timestamps():
    with pytest.raises(GuardError, match="needs the purchases' times"):
        run_cli("run", EXAMPLE_PATH, "--max-age", 4)
