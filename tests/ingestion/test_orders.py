"""An order is one thing: shared fields, its latest status, and each line and refund counted once."""

import random
from pathlib import Path

import polars as pl
import pytest

from grms_luigi import recommend
from grms_luigi.config.settings import Settings
from grms_luigi.evaluation.splitting import SpilledLog
from grms_luigi.ingestion import has_conflicts, read_split
from support.in_process import run_cli
from support.logs import load_in_splits, load_log, load_purchased_items, plan_splits, write_log

EXPORTS = Path(__file__).parent / "exports"
HEADER = "order_id,customer_id,sku,quantity,order_date,status"
HEAD_ONCE_ITEMS = {"c1": "BALL DRUM KITE ROPE YOYO", "c2": "BALL DRUM KITE ROPE", "c3": "BALL ROPE YOYO"}
EXPECTED_ITEMS = {
    "order-head-once.csv": HEAD_ONCE_ITEMS,
    "cancelled-later": {
        "c1": "BALL KITE ROPE",
        "c2": "BALL DRUM KITE",
        "c3": "BALL ROPE YOYO",
        "c4": "DRUM KITE YOYO",
        "c5": "KITE ROPE",
        "c7": "BALL KITE",
    },
    "woo-refund-twice.csv": {"1": "11 12", "2": "11 12", "3": "11 12", "4": "11"},
    "prestashop-refund-and-return.csv": {"1": "11", "2": "11 13", "3": "11"},
    "magento-bundle.csv": {"1": "BALL MAT STRAP", "2": "BALL MAT STRAP", "3": "MAT", "4": "BALL MAT"},
}
# Each case has its files, whose rows are separated by spaces, and the expected `user:item:net count` of each pair.
# A time is a day of March 2026, and `-` is a guest.
CASES = {
    "head_once": (["1,a,x,1,1,paid 1,,y,1,, 2,b,x,1,2,cancelled 2,,y,1,,"], "a:x:1 a:y:1"),
    "guest_order": (["1,a,x,1,1,paid 1,,y,1,, 2,,x,1,2,paid 2,,z,1,,"], "-:x:1 -:z:1 a:x:1 a:y:1"),
    "order_in_two_files": (["1,a,x,1,1,paid 2,b,x,1,2,void", "1,,y,1,, 2,,y,1,,"], "a:x:1 a:y:1"),
    "reused_order_id": (["1,a,x,1,1,paid 1,,y,1,2,paid", "1,a,x,1,3,paid"], "-:y:1 a:x:2"),
    "reused_order_id_cancelled": (["1,a,x,1,1,paid", "1,b,x,1,2,cancelled"], "a:x:1"),
    "overlap": (["1,a,x,1,1,paid 2,b,x,2,2,paid", "2,b,x,2,2,paid 3,b,x,1,3,paid"], "a:x:1 b:x:3"),
    "repeated_line": (["1,a,x,1,1,paid 1,a,x,1,1,paid"], "a:x:2"),
    "repeated_line_in_overlap": (["1,a,x,1,1,paid 1,a,x,1,1,paid", "1,a,x,1,1,sent 1,a,x,1,1,sent"], "a:x:2"),
    "edited_quantity": (["1,a,x,2,1,paid", "1,a,x,3,1,paid"], "a:x:3"),
    "float_order_id": (["1,a,x,1,1,paid", "1.0,a,x,1,1,paid"], "a:x:1"),
    "status_history": (["1,a,x,1,1,paid 1,a,x,1,2,sent 2,b,x,1,1,paid 2,b,x,1,2,cancelled"], "a:x:1"),
    "status_tie": (["1,a,x,1,1,failed 1,a,x,1,1,paid 2,b,x,1,1,paid 2,b,x,1,1,cancelled"], "a:x:1"),
    "one_line_restated": (["1,a,x,1,1,paid 1,a,y,1,1,paid 2,b,x,1,2,paid", "1,a,x,1,1,cancelled"], "b:x:1"),
    "status_only_row": (["1,a,x,1,1,paid 1,a,y,1,1,paid 2,b,x,1,2,paid 1,a,,,3,cancelled"], "b:x:1"),
    "reinstated": (["1,a,x,1,1,cancelled 1,a,y,1,1,cancelled", "1,a,x,1,1,paid"], "a:x:1 a:y:1"),
    "names_out_of_order": (["1,a,x,1,1,cancelled 2,b,x,1,2,paid", "1,a,x,1,1,paid"], "b:x:1"),
    "status_of_each_line": (["1,a,x,1,1,sent 1,a,y,1,1,cancelled"], "a:x:1"),
    "partial_refund": (["1,a,x,2,1,paid 1,a,y,1,1,paid 1,a,x,-1,2,refunded"], "a:x:1 a:y:1"),
    "refund_in_overlap": (["1,a,x,3,1,paid 1,a,x,-1,2,paid", "1,a,x,-1,2,paid 1,a,x,-1,3,paid"], "a:x:1"),
    "refund_of_refunded_order": (["1,a,x,1,1,paid 2,a,x,1,2,paid", "2,a,x,1,2,refunded 3,a,x,-1,3,paid"], "a:x:1"),
    "two_refunds": (["1,a,x,2,1,paid 2,a,x,1,2,refunded 3,a,x,-1,3,refunded 4,a,x,-1,4,refunded"], "a:x:1"),
    "return_beside_cancelled_order": (["1,a,x,2,1,paid 2,a,x,1,2,cancelled 3,a,x,-1,3,paid"], "a:x:1"),
}


def write_exports(contents, header=HEADER, step=1):
    for index, content in enumerate(contents):
        rows = [row.split(",") for row in content.split()[::step]]
        lines = [",".join([*row[:4], row[4] and f"2026-03-0{row[4]}", *row[5:]]) for row in rows]
        write_log("\n".join([header, *lines, ""]), f"log/day{index + 9}.csv")  # day10 follows day9
    return "log"


def format_counts(rows):
    counts = rows.group_by(pl.col("user").fill_null("-"), "item").agg(pl.sum("count")).sort("user", "item")
    return " ".join(f"{user}:{item}:{count:g}" for user, item, count in counts.rows())


@pytest.mark.parametrize("name", EXPECTED_ITEMS)
def test_export_loads_expected_items(name):
    assert load_purchased_items(EXPORTS / name) == EXPECTED_ITEMS[name]


@pytest.mark.parametrize("name", ["order-head-once.csv", "cancelled-later"])
def test_step_1_reconciles_orders(name):
    rows, _ = load_log(str(EXPORTS / name))
    pairs = rows.select("user", "item").unique()
    assert f"{pairs.height} bought pairs" in run_cli("run", EXPORTS / name, "--similarity", "count", "--threads", 3)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("step", "split_bytes"), [(1, 10_000), (-1, 90)], ids=["whole", "reversed_and_split"])
def test_reconciliation_gives_expected_counts(name, step, split_bytes):
    contents, expected_counts = CASES[name]
    path = write_exports(contents, step=step)
    rows, _, _ = load_in_splits(path, split_bytes, unlike_files=True)
    assert format_counts(rows) == expected_counts

    # Step 1 reconciles only if the signatures have a conflict.
    settings = Settings.parse(purchases=path, unlike_files=True)
    batches = [
        batch for split in plan_splits(path, split_bytes, unlike_files=True) for batch in read_split(split, settings)
    ]
    if not has_conflicts(pl.concat(batch.signatures for batch in batches)):
        assert format_counts(pl.concat(batch.rows for batch in batches)) == expected_counts


@pytest.mark.parametrize("split_bytes", [1, 60])
def test_continuation_lines_cross_splits(split_bytes):
    path = str(EXPORTS / "order-head-once.csv")
    rows, statistics, _ = load_in_splits(path, split_bytes, history=30)
    assert rows.equals(load_log(path)[0])
    assert statistics.cancelled_row_count == 2
    assert statistics.guest_row_count == 0


def test_blank_row_stays_guest_where_order_ids_repeat():
    rows, _ = load_log(write_log("order_id,customer_id,sku\n1,a,x\n1,a,y\n,,z\n2,b,x\n"))
    assert format_counts(rows) == "-:z:1 a:x:1 a:y:1 b:x:1"


def test_update_time_outranks_file_order():
    path = write_exports(["1,a,x,1,1,paid,2026-03-05", "1,a,x,1,1,cancelled,2026-03-04"], HEADER + ",updated_at")
    assert format_counts(load_log(path)[0]) == "a:x:1"


@pytest.mark.parametrize(("column", "value"), [("item_status", "cancelled"), ("is_returned", "1")])
def test_line_field_is_not_inherited(column, value):
    path = write_exports([f"1,a,x,1,1,paid,{value} 1,,y,1,,,"], f"{HEADER},{column}")
    assert format_counts(load_log(path)[0]) == "a:y:1"


def test_where_tests_latest_status():
    path = write_exports(["1,a,x,1,1,new 1,a,y,1,1,new 2,b,x,1,1,new", "1,a,x,1,1,sent"])
    assert format_counts(load_log(path, where="status = 'sent'")[0]) == "a:x:1 a:y:1"


def test_refund_column_and_negative_row_subtract_once():
    path = write_exports(["1,a,x,3,1,paid,1 1,a,x,-1,2,paid,0"], HEADER + ",qty_refunded")
    rows, statistics = load_log(path)
    assert format_counts(rows) == "a:x:2"
    assert statistics.format_summary()[1] == "Rows: 2 read, 1 usable, 1 already counted"


def test_configurable_product_counts_once():
    header = "item_id,order_id,parent_item_id,product_type,sku,qty_ordered,customer_id"
    content = (
        f"{header}\n1,1,,configurable,TEE-M,2,a\n2,1,1,simple,TEE-M,2,a\n3,1,,bundle,KIT-X,1,a\n4,1,3,simple,X,1,a\n"
    )
    assert format_counts(load_log(write_log(content))[0]) == "a:TEE-M:2 a:X:1"


def test_recommend_reconciles_typed_frame():
    frame = pl.read_csv(EXPORTS / "order-head-once.csv", try_parse_dates=True)
    filled_frame = frame.fill_null(strategy="forward")
    assert recommend(frame, similarity="count").equals(recommend(filled_frame, similarity="count"))


def test_evaluation_reads_reconciled_rows():
    path = str(EXPORTS / "cancelled-later")
    log = SpilledLog.read(Settings.parse(purchases=path), ".", pl.Series(dtype=pl.String))
    assert "c6" not in pl.concat(log.read_rows())["user"]


def test_overlapping_exports_equal_one_export():
    generator = random.Random(1)
    orders = []
    for order in range(3000):
        head = f"{order},u{generator.randrange(300)}"
        orders.append([f"{head},i{generator.randrange(9)},1,2026-03-01,paid\n" for _ in range(generator.randint(1, 4))])
    for name, start, end in [("whole.csv", 0, 3000), ("log/1.csv", 0, 2000), ("log/2.csv", 1000, 3000)]:
        lines = [line for order in orders[start:end] for line in order]
        write_log(f"{HEADER}\n" + "".join(generator.sample(lines, len(lines))), name)
    rows, _, _ = load_in_splits("log", 50_000)
    assert format_counts(rows) == format_counts(load_log("whole.csv")[0])
