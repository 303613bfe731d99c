"""Selecting each role's column by its name and values."""

import pytest

from grms_luigi.errors import InputError
from grms_luigi.ingestion import IngestionSettings, find_used_columns
from grms_luigi.ingestion.schema.roles import INTERACTION_ROLES
from support.logs import HEADER, format_csv, load_log, load_purchased_items, parse_rows, summarize_log, write_log


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        *((name, ["user"]) for name in ("id_customer", "CUSTOMERID", "household_key", "客户编号", "Cust. No.")),
        ("Email (Billing)", ["user", "email"]),
        *((name, ["item"]) for name in ("id_product", "seller-sku", "ArticleNumber", "Variant SKU")),
        *((name, ["count"]) for name in ("product_qty", "QtyOrdered", "SUM(o.quantity)")),
        *((name, ["time"]) for name in ("transaction_timestamp", "date_created_gmt", "Date of Purchase")),
        *((name, []) for name in ("order_item_id", "marital status", "birth date", "updated_at", "Refunded Amount")),
    ],
)
def test_roles_match_name_by_tokens(name, roles):
    assert [role_name for role_name, role in INTERACTION_ROLES.items() if role.rank_name(name)] == roles


def test_selector_skips_mostly_empty_column():
    content = "customer_id,email,sku\n7,a@x,A\n,b@x,A\n,c@x,B\n"
    assert "customer_id is mostly empty, so it is not the user" in summarize_log(content)
    assert load_purchased_items("log.csv") == {"a@x": "A", "b@x": "A", "c@x": "B"}
    assert load_purchased_items("log.csv", user_column="customer_id") == {"7": "A"}


@pytest.mark.parametrize("first_user_id", ["", "7"])
def test_selector_scans_sorted_log_before_rejecting_column(first_user_id):
    rows = [(first_user_id if index < 150 else index, f"{index}@x", index % 9) for index in range(400)]
    _, statistics = load_log(write_log(format_csv([("customer_id", "email", "sku"), *rows])))
    assert statistics.column_names["user"] == ["customer_id"]


def test_selector_uses_same_column_for_same_header():
    write_log("user,sku,product_id\nu,A,1\nv,B,2\nw,B,2\n", "log/1.csv")
    write_log("user,sku,product_id\nu,,3\n", "log/2.csv")
    assert load_purchased_items("log") == {"u": "A", "v": "B", "w": "B"}


@pytest.mark.parametrize(
    ("item_ids", "reason"), [(["NA"] * 3, "empty"), ([5] * 3, "constant"), ([1, 2, 3], "a line number")]
)
def test_selector_rejects_only_item_candidate_when_disqualified(item_ids, reason):
    rows = [(index // 3, index // 6, item_ids[index % 3], index % 7) for index in range(60)]
    content = format_csv([("order_id", "user", "item_no", "plat"), *rows])
    with pytest.raises(InputError, match=f"item_no is {reason}, so it cannot be the item. Set item-column"):
        parse_rows(content)
    assert len(parse_rows(content, item_column="plat")) == 60


def test_selector_rejects_names_beside_unknown_id_column():
    with pytest.raises(InputError, match="Set item-column"):
        parse_rows("user,plat_id,description\nu,1,Soup\nu,2,Rice\n")


def test_selector_drops_empty_order_column():
    rows, statistics = load_log(write_log("user,item,order_id\nu,x,\nu,y,\n"))
    assert "order" not in rows.columns
    assert statistics.order_row_count == 0


def test_selector_keeps_sparse_order_column_in_event_log():
    _, statistics = load_log(write_log("user,item,event,order_id\nu,x,view,\nu,y,view,\nu,x,purchase,7\n"))
    assert statistics.order_row_count == 1


def test_inference_drops_optional_columns_that_one_file_lacks():
    write_log("user,item,time,order\nu,x,2024-01-01,5.0\nu,y,2024-01-01,\n", "log/a.csv")
    rows, _ = load_log("log", basket="auto")
    assert rows.select("time", "order").rows() == [(1704067200, "5"), (1704067200, None)]
    write_log("user,item\nu,x\n", "log/b.csv")
    rows, _ = load_log("log", basket="auto")
    assert rows.columns == list(HEADER)


@pytest.mark.parametrize("cell", ["MUG,TEA", "MUG|TEA", "MUG; TEA", '["MUG", "TEA"]', "2x Mug, 1x Tea"])
def test_selector_rejects_several_items_in_cell(cell):
    with pytest.raises(InputError, match="several items in one cell"):
        parse_rows(format_csv([("user", "item"), (1, cell), (2, "TEA")]))


def test_selector_accepts_comma_in_item_name():
    items = ["Mug, blue", "Mug, red", "Cup, blue", "Mug"]
    rows = parse_rows(format_csv([("user", "item"), *enumerate(items, 1)]))
    assert [row[1] for row in rows] == items


@pytest.mark.parametrize(
    ("content", "settings", "baskets"),
    [
        ("jam,tea,\ntea,,\noats,jam,tea\n", {}, ["jam tea", "tea", "jam oats tea"]),
        ("Item 1,Item 2,Item 3\njam,tea,\nham,,\n", {}, ["jam tea", "ham"]),
        ("1 2 3 4 5\n1 2\n2\n2 3 4\n", {}, ["1 2 3 4 5", "1 2", "2", "2 3 4"]),
        ("a b\nc\nc,a b\nc,d,e\nd,c,e,f\n", {}, ["a b", "c", "a b c", "c d e", "c d e f"]),
        ("1,2\n3,4\n", {"layout": "baskets"}, ["1 2", "3 4"]),
    ],
)
def test_header_detection_recognizes_baskets(content, settings, baskets):
    assert sorted(load_purchased_items(write_log(content), "order", **settings).values()) == sorted(baskets)


def test_find_used_columns_omits_unread_columns():
    header = ["customer_id", "email", "phone", "sku", "qty", "channel", "stage", "order_date"]
    rows = [[user, "a@x", "555", user, "1", "web", "shipped", "2024-01-01"] for user in "78"]
    assert find_used_columns(header, rows, IngestionSettings()) == {0, 3, 4, 6, 7}
    settings = IngestionSettings(where="channel = 'web'", time_column="none")
    assert find_used_columns(header, rows, settings) == {0, 3, 4, 5, 6}
    guest_rows = [["", *row[1:]] for row in rows]
    assert 1 in find_used_columns(header, guest_rows, IngestionSettings())
