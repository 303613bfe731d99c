"""A directory or zip of related tables is joined into one log."""

import shutil
from pathlib import Path

import pytest

from grms_luigi.errors import InputError
from grms_luigi.ingestion import joins
from support.in_process import run_cli
from support.logs import load_log, load_purchased_items, write_log

TWO_TABLES = Path(__file__).parent / "exports" / "two-tables"
TOY_ITEMS = {
    "c1": "BALL KITE ROPE",
    "c2": "BALL DRUM KITE",
    "c3": "BALL ROPE YOYO",
    "c4": "DRUM KITE YOYO",
    "c5": "KITE ROPE",
    "c6": "BALL DRUM",
}
# The rows of a table are separated by spaces.
OLIST = {
    "olist_order_items_dataset": "order_id,order_item_id,product_id,seller_id,shipping_limit_date,price "
    "o1,1,x,s,2018-01-09,2.5 o1,2,x,s,2018-01-09,2.5 o2,1,y,s,2018-01-09,1.5 o3,1,y,s,2018-01-09,1.5 "
    "o4,1,z,s,2018-01-09,1.5",
    "olist_orders_dataset": "order_id,customer_id,order_status,order_purchase_timestamp,order_approved_at "
    "o1,k1,delivered,2018-01-01,2018-01-02 o2,k2,delivered,2018-01-02,2018-01-03 o3,k3,canceled,2018-01-03, "
    "o4,k4,shipped,2018-01-04,2018-01-05",
    "olist_customers_dataset": "customer_id,customer_unique_id,customer_state k1,a,SP k2,a,SP k3,b,RJ k4,b,RJ",
    "olist_order_payments_dataset": "order_id,payment_sequential,payment_type o1,1,voucher o1,2,boleto",
    "olist_order_reviews_dataset": "review_id,order_id,review_score,review_creation_date r1,o1,5,2018-02-01 "
    "r2,o1,4,2018-02-02",
    "olist_products_dataset": "product_id,product_category_name,product_name_lenght x,toys,9 y,toys,8 z,art,7",
    "olist_sellers_dataset": "seller_id,seller_city s,rio",
    "olist_geolocation_dataset": "geolocation_zip_code_prefix,geolocation_lat 1037,-23.5 1037,-23.6",
}
INSTACART = {
    "order_products__prior": "order_id,product_id,add_to_cart_order,reordered 51,11,1,0 51,12,2,0 53,11,1,0",
    "order_products__train": "order_id,product_id,add_to_cart_order,reordered 52,13,1,0",
    "orders": "order_id,user_id,eval_set,order_number,order_dow,order_hour_of_day,days_since_prior_order "
    "51,1,prior,1,2,08, 52,1,train,2,3,07,15.0 53,2,prior,1,2,10, 54,2,test,2,1,11,4.0",
    "products": "product_id,product_name,aisle_id,department_id 11,Mug,1,1 12,Tea,1,1 13,Jam,2,1",
    "aisles": "aisle_id,aisle 1,cups 2,jars",
    "departments": "department_id,department 1,pantry",
    "sample_submission": "order_id,products 54,11",
}
SHOP = {
    "line_items": "id,order_id,product_id,quantity 1,7,11,1 2,7,12,2 3,8,11,1",
    "orders": "id,customer_id,created_at,quantity 7,1,2026-03-01,3 8,2,2026-03-02,1",
    "customers": "id,email,status,created_at,country 1,a@example.com,closed,2020-01-01,DE 2,b@example.com,,,FR",
    "products": "id,name,status 11,Mug,draft 12,Tea,active",
}


def write_tables(tables):
    for name, content in tables.items():
        write_log(content.replace(" ", "\n") + "\n", f"shop/{name}.csv")
    return "shop"


def test_join_loads_two_tables():
    assert load_purchased_items(TWO_TABLES) == TOY_ITEMS


def test_run_reports_join_of_zip():
    path = shutil.make_archive("shop", "zip", TWO_TABLES)
    write_log("sku,name\nKITE,Kite\nBALL,Ball\nROPE,Rope\nDRUM,Drum\nYOYO,Yoyo\n", "products.csv")
    output = run_cli("run", path, "--products", "products.csv")
    assert f"Joined {path}, order_items.csv with {path}, orders.csv on order_id." in output


@pytest.mark.parametrize("partition_bytes", [50, 1 << 20])
def test_join_reads_olist(partition_bytes, monkeypatch):
    monkeypatch.setattr(joins, "_PARTITION_BYTES", partition_bytes)
    rows, statistics = load_log(write_tables(OLIST))
    assert rows.select("user", "item", "order").rows() == [
        ("a", "x", "o1"),
        ("a", "x", "o1"),
        ("a", "y", "o2"),
        ("b", "z", "o4"),
    ]
    assert statistics.column_names["time"] == ["order_purchase_timestamp"]
    assert any("not read" in note and "payments" in note and "reviews" in note for note in statistics.notes)


def test_join_reads_instacart():
    rows, _ = load_log(write_tables(INSTACART))
    assert rows.select("user", "name").rows() == [("1", "Mug"), ("1", "Tea"), ("2", "Mug"), ("1", "Jam")]


def test_join_follows_id_columns():
    rows, _ = load_log(write_tables(SHOP))
    assert rows.drop("time").rows() == [
        ("1", "11", 1, "7", "Mug"),
        ("1", "12", 2, "7", "Tea"),
        ("2", "11", 1, "8", "Mug"),
    ]


def test_join_copies_columns_that_settings_name():
    items = load_purchased_items(write_tables(SHOP), user_column="email", where="country = 'DE'")
    assert items == {"a@example.com": "11 12"}


@pytest.mark.parametrize(
    ("name", "row"), [("orders", "7,2,2026-03-05,1"), ("customers", "1,c@example.com,,,FR"), ("products", "11,Cup,")]
)
def test_join_rejects_duplicate_key(name, row):
    with pytest.raises(InputError, match=f"{name}.csv: its key id is not unique"):
        load_log(write_tables(SHOP | {name: f"{SHOP[name]} {row}"}))


def test_join_counts_lines_without_order():
    _, statistics = load_log(write_tables(SHOP | {"line_items": SHOP["line_items"] + " 4,9,11,1"}))
    assert statistics.guest_row_count == 1
    assert any(note.startswith("Lines with no row in") and note.endswith(": 1.") for note in statistics.notes)


def test_join_reports_malformed_line():
    with pytest.raises(InputError, match=r"line_items.csv, row 4: has 2 field"):
        load_log(write_tables(SHOP | {"line_items": SHOP["line_items"] + " 4,9"}))


def test_daily_file_without_items_is_not_joined():
    tables = {"1": "order_id,customer_id,sku 1,a,x 2,b,y", "2": "order_id,customer_id,quantity 3,a,1 4,b,1"}
    with pytest.raises(InputError, match=r"2\.csv has no item column"):
        load_log(write_tables(tables))
