import shutil
from pathlib import Path

import pytest

from grms_luigi import DuplicateDataForResult
from grms_luigi.report.quality import INPUT_CHANGED, evaluate_run
from grms_luigi.runs.summary import find_latest_summary
from support.databases import execute_sql
from support.in_process import dispatch_command
from support.learnable_logs import generate_rows, run_evaluate, write_rows

ROWS = generate_rows()
ITEM_IDS = sorted({row.item for row in ROWS})
FILE_SETTINGS = ("products", "only-items", "exclude-items", "repeat-items", "exclude-pairs", "pinned-items")
FILE_FLAGS = [argument for name in FILE_SETTINGS for argument in (f"--{name}", f"{name}.csv")]


def write_reference_tables(offset):
    stock_lines = [f"{item_id},{(index + offset) % 5}" for index, item_id in enumerate(ITEM_IDS)]
    Path("products.csv").write_text("\n".join(["sku,stock", *stock_lines]))
    Path("only-items.csv").write_text("\n".join(ITEM_IDS[5 * offset : -1]))
    Path("exclude-items.csv").write_text(f"all-{offset}")
    Path("pinned-items.csv").write_text(f"item,position,end_time\n1-{offset},1,\n2-1,2,2001-01-01")
    Path("repeat-items.csv").write_text(f"all-{offset + 2}")
    Path("exclude-pairs.csv").write_text("\n".join(f"u{index},all-{offset + 3}" for index in range(60)))


def evaluate_latest_run():
    quality = evaluate_run(find_latest_summary("grms-work", DuplicateDataForResult), {})
    return quality if isinstance(quality, str) else quality.to_json()


def test_quality_uses_reference_files_of_run(capsys):
    write_reference_tables(offset=0)
    dispatch_command("run", write_rows("log.csv", ROWS), *FILE_FLAGS)
    expected_figures = run_evaluate(capsys, "log.csv", *FILE_FLAGS)
    write_reference_tables(offset=1)
    Path("exclude-items.csv").unlink()
    assert evaluate_latest_run() == expected_figures


def test_quality_uses_query_results_of_run(sqlite):
    stock_rows = ", ".join(f"('{item_id}', {index % 5})" for index, item_id in enumerate(ITEM_IDS))
    execute_sql(sqlite, "CREATE TABLE stock (sku, stock)", f"INSERT INTO stock VALUES {stock_rows}")
    execute_sql(sqlite, "CREATE TABLE opt_out AS SELECT 'u1' AS uid")
    flags = [
        "--products",
        sqlite,
        "--products-query",
        "SELECT * FROM stock",
        "--exclude-users",
        "SELECT uid FROM opt_out",
    ]
    dispatch_command("run", write_rows("log.csv", ROWS), *flags, "--similarity", "cosine")
    expected_figures = evaluate_latest_run()
    assert expected_figures["recall"] > 0
    execute_sql(sqlite, "DROP TABLE stock")
    assert evaluate_latest_run() == expected_figures


@pytest.mark.parametrize("name", ["products", "exclude-users"])
def test_quality_needs_unchanged_source_without_snapshot(name):
    write_reference_tables(offset=0)
    Path("exclude-users.csv").write_text("u1")
    dispatch_command("run", write_rows("log.csv", ROWS), f"--{name}", f"{name}.csv", "--similarity", "cosine")
    for snapshot in Path("grms-work").glob("SnapshotReferenceTables-*"):
        shutil.rmtree(snapshot)
    assert evaluate_latest_run()["recall"] > 0
    write_reference_tables(offset=1)
    Path("exclude-users.csv").write_text("u2")
    assert evaluate_latest_run() == INPUT_CHANGED
