"""Fees, and the product table and id lists in the forms that shops have them."""

import sqlite3
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest

from grms_luigi import SaveAll, SaveToFile
from grms_luigi.errors import InputError
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.model.fees import detect_fees, detect_listed_fees
from grms_luigi.runs.summary import read_run_summaries
from support.shop_rules import (
    FEE_ID,
    TABLE_COLUMNS,
    UNLISTED_ID,
    get_item_ids,
    publish_all_tables,
    read_tables,
    write_random_shop,
)

FEE_NAMES = ["POSTAGE", "DOTCOM POSTAGE", "CARRIAGE", "Manual", "Discount", "Bank Charges", "Next Day Carriage"]
FEE_NAMES += ["运费", "Shipping & Handling", "Shipping (Express)", "Manual adjustment", "Discount (10%)", "P&P"]
FEE_NAMES += [" shipping_fee "]
PRODUCT_NAMES = [
    "Shipping box",
    "Postage stamp album",
    "Carriage clock",
    "Manual grinder",
    "Charger",
    "Cod tips",
    "运费险礼盒",
]


def collect_skus(tables):
    """Return every recommended item, and every `because`."""
    return {sku for lists in tables.values() for rows in lists.values() for row in rows for sku in row[::2]}


def read_notes():
    return " ".join(note for summary in read_run_summaries(Workdir("grms-work")) for note in summary.notes)


def test_detect_fees_matches_whole_names():
    items = pl.DataFrame({"name": FEE_NAMES + PRODUCT_NAMES}).with_columns(id=pl.lit("1"))
    assert items.filter(detect_fees(items))["name"].to_list() == FEE_NAMES


@pytest.mark.parametrize("similarity", ["auto", "count", "cosine"])
def test_fee_appears_in_no_list_or_explanation(similarity):
    settings = write_random_shop(1) | {"products": None, "similarity": similarity, "top_n": 5, "explain": True}
    tables = publish_all_tables(**settings)
    assert FEE_ID not in collect_skus(tables)
    assert f"fees and not products: {FEE_ID}." in read_notes()
    tables_with_fees = publish_all_tables(**settings | {"top_n": 6}, keep_fees=True)
    assert tables_with_fees.keys() == TABLE_COLUMNS.keys() - {"results_category"}
    for name, lists in tables_with_fees.items():
        assert FEE_ID in collect_skus({name: lists})
        for key, rows in lists.items():
            assert get_item_ids(tables[name].get(key, [])) == [sku for sku in get_item_ids(rows) if sku != FEE_ID][:5]


@pytest.mark.parametrize("keep_fees", [False, True])
def test_product_table_leaves_fee_filter_on(keep_fees):
    settings = write_random_shop(1) | {"explain": True, "keep_fees": keep_fees}
    with open("products.csv", "a") as file:
        file.write(f"{FEE_ID},,tea,5,3\n")
    assert (FEE_ID in collect_skus(publish_all_tables(**settings))) == keep_fees
    assert (f"fees and not products: {FEE_ID}." in read_notes()) != keep_fees


def test_detect_listed_fees_combines_names():
    rows = [
        ("1", "1", "Postage", None, True),
        ("2", "2", "Royal Mail 48", "POSTAGE", True),
        ("3", "3", None, "Manual", True),
        ("4", "4", "Manual", "Manual", True),
        ("ship", "ship", "Shipping", None, True),
        ("zone", "ship", "Zone 1", None, True),
        ("5", "5", "Baby carriage", "Carriage", False),
        ("tax", "tax", "Tax guide", None, False),
        ("grinder", "grinder", "Grinder", None, False),
        ("6", "grinder", "Manual", "Manual", False),
        ("7", "7", None, None, False),
    ]
    products = pl.DataFrame(rows, ["id", "parent", "name", "name_in_log", "expected"], orient="row")
    assert detect_listed_fees(products.with_columns(rows=1)).to_list() == products["expected"].to_list()


def test_reference_tables_accept_queries():
    settings = write_random_shop(2)
    Path("never.csv").write_text("sku\np0\np4\n")
    Path("only.csv").write_text("\n".join(["sku", *(f"p{number}" for number in range(20))]))
    table_names = {"exclude_users": "users", "exclude_pairs": "pairs", "repeat_items": "items"}
    table_names |= {"exclude_items": "never", "only_items": "only"}
    with closing(sqlite3.connect("shop.db")) as connection, connection:
        for name in ("products", *table_names.values()):
            rows = pl.read_csv(f"{name}.csv")
            connection.execute(f'create table "{name}" ({", ".join(rows.columns)})')
            connection.executemany(f'insert into "{name}" values ({", ".join("?" * rows.width)})', rows.rows())
    queries = {setting: f'SELECT * FROM "{name}"' for setting, name in table_names.items()}
    queries |= {"products": "sqlite:///shop.db", "products_query": "SELECT * FROM products", "workdir": "other"}
    expected = publish_all_tables(**settings, **{setting: f"{name}.csv" for setting, name in table_names.items()})
    assert publish_all_tables(**settings | queries) == expected


def test_exclude_users_erases_tables_backups_and_steps():
    settings = write_random_shop(3) | {"db": "sqlite:///shop.db", "exclude_pairs": "pairs.csv"}
    Path("users.csv").write_text("user\nuser-002\n")
    build_task(SaveAll(**settings))
    assert "user-002" in read_tables("shop.db")["results"]
    task = SaveAll(**settings, exclude_users="users.csv")
    build_task(task)
    files = [path for path in Path("grms-work").rglob("*") if path.is_file()]
    assert files
    assert [path for path in files if b"user-002" in path.read_bytes()] == []
    task.roll_back()
    with closing(sqlite3.connect("shop.db")) as connection:
        dump = "".join(connection.iterdump())
    assert "user-003" in dump
    assert "user-002" not in dump


@pytest.mark.parametrize(
    ("setting_name", "content", "message"),
    [
        ("products", "sku\n" + "".join(f"{number}\n" for number in range(900, 930)), "Only 0 of the log's 20 items"),
        ("products", "sku\n" + "".join(f"{number}\nA{number}\n" for number in range(10)), "formatted differently"),
        ("exclude_items", "Red mug\nBlue mug\n", "exclude-items matches nothing"),
        ("exclude_items", "7\n", "exclude-items matches nothing"),
        ("only_items", "a1\na2\n", "only-items matches nothing"),
        ("repeat_items", "Red mug\n", "repeat-items matches nothing"),
        ("exclude_pairs", "007,u1\n003,u2\n", "exclude-pairs matches nothing"),
        ("exclude_pairs", "user,item\nann@example.com,007\n", "exclude-pairs matches nothing"),
        ("exclude_users", "ann@example.com\n", "exclude-users matches nothing"),
    ],
)
def test_id_check_rejects_mismatched_table(setting_name, content, message):
    rows = "".join(f"u{index % 7},{index % 10:03}\nu{index % 3},A{index % 10}\n" for index in range(20))
    Path("log.csv").write_text("user,item\n" + rows)
    Path("table.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        build_task(SaveToFile(path="out.tsv", purchases="log.csv", **{setting_name: "table.csv"}))


def test_summary_notes_many_unlisted_items():
    settings = write_random_shop(4)
    pl.read_csv("products.csv").head(20).write_csv("products.csv")
    build_task(SaveToFile(path="out.tsv", **settings))
    assert "not in the product table" in read_notes()


def test_id_check_accepts_unmatched_ids_with_known_pattern():
    settings = write_random_shop(4)
    Path("items.csv").write_text("p999\n")
    Path("pairs.csv").write_text("user,sku\nuser-999,p1\n")
    build_task(SaveToFile(path="out.tsv", **settings, exclude_items="items.csv", exclude_pairs="pairs.csv"))
    assert Path("out.tsv").read_text()


SHOPIFY_EXPORTS = (
    """Name,Email,Financial Status,Created at,Lineitem quantity,Lineitem name,Lineitem sku
#1,ann@example.com,paid,2024-06-01 10:00:00 +0100,1,Tee - M,TEE-M
#1,ann@example.com,,2024-06-01 10:00:00 +0100,1,Cap,CAP
#1,ann@example.com,,2024-06-01 10:00:00 +0100,1,Scarf,SCARF
#2,bob@example.com,paid,2024-06-02 10:00:00 +0100,1,Cap,CAP
#3,cy@example.com,paid,2024-06-03 10:00:00 +0100,1,Tee - M,TEE-M
""",
    """Handle,Title,Type,Published,Option1 Value,Variant SKU,Variant Inventory Tracker,Variant Inventory Qty,\
Variant Inventory Policy,Image Src,Status
tee,Tee,Shirts,TRUE,S,TEE-S,shopify,4,deny,a.jpg,active
tee,,,,M,TEE-M,shopify,0,deny,b.jpg,
tee,,,,,,,,,c.jpg,
cap,Cap,Hats,TRUE,Default Title,CAP,shopify,4,deny,,active
scarf,Scarf,Hats,TRUE,Default Title,SCARF,shopify,4,deny,,draft
beret,Beret,Hats,TRUE,Default Title,BERET,shopify,4,deny,,active
""",
)
WOOCOMMERCE_EXPORTS = (
    """Order Number,Order Status,Order Date,Email (Billing),SKU,Item Name,Quantity
1,Completed,2024-06-01 10:00,ann@example.com,TEE-M,Tee - M,1
1,Completed,2024-06-01 10:00,ann@example.com,CAP,Cap,1
1,Completed,2024-06-01 10:00,ann@example.com,SCARF,Scarf,1
2,Completed,2024-06-02 10:00,bob@example.com,CAP,Cap,1
3,Processing,2024-06-03 10:00,cy@example.com,TEE-M,Tee - M,1
""",
    """\ufeffID,Type,SKU,Name,Published,"Visibility in catalog","In stock?",Stock,"Backorders allowed?",\
Categories,Parent
10,variable,TEE,Tee,1,visible,1,,0,"Shirts, Sale",
11,variation,TEE-S,Tee - S,1,visible,1,,0,,TEE
12,variation,TEE-M,Tee - M,1,visible,0,0,0,,TEE
20,simple,CAP,Cap,1,visible,1,,0,Hats,
30,simple,SCARF,Scarf,-1,visible,1,,0,Hats,
40,simple,BERET,Beret,1,visible,1,5,0,Hats,
""",
)


@pytest.mark.parametrize(("orders", "products"), [SHOPIFY_EXPORTS, WOOCOMMERCE_EXPORTS], ids=["Shopify", "WooCommerce"])
def test_platform_exports_produce_every_table(orders, products):
    Path("orders.csv").write_text(orders)
    Path("products.csv").write_text(products)
    tables = publish_all_tables(purchases="orders.csv", products="products.csv")
    skus = {name: {key: get_item_ids(rows) for key, rows in lists.items()} for name, lists in tables.items()}
    assert skus["results"] == {"bob@example.com": ["TEE-S"], "cy@example.com": ["CAP"]}
    assert skus["results_again"] == {"ann@example.com": ["CAP"], "bob@example.com": ["CAP"]}
    assert skus["results_category"] == {"Hats": ["CAP", "BERET"], "Shirts": ["TEE-S"]}
    assert skus["results_similar"]["BERET"] == ["CAP", "TEE-S"]
    assert skus["results_similar"]["TEE-M"] == ["CAP"]
    assert sorted(skus["results_popular"][""]) == ["CAP", "TEE-S"]


def test_variants_accept_log_with_parent_ids():
    Path("log.csv").write_text("user,item\n1,tee\n1,cap\n2,cap\n")
    Path("products.csv").write_text("sku,parent,stock\ntee-s,tee,0\ntee-m,tee,1\ncap-s,cap,1\n")
    tables = publish_all_tables(purchases="log.csv", products="products.csv", explain=True)
    assert tables["results"] == {"2": [("tee", 1, "cap")]}


def test_list_shows_browsed_variant():
    events = ["1,mug-red,purchase", "1,tea,purchase", "2,mug-blue,cart", "3,tea,purchase"]
    Path("log.csv").write_text("user,item,event,time\n" + "".join(f"{event},2024-06-01\n" for event in events))
    Path("products.csv").write_text("sku,parent\nmug-red,mug\nmug-blue,mug\ntea,\n")
    lists = publish_all_tables(purchases="log.csv", products="products.csv")["results"]
    assert get_item_ids(lists["2"]) == ["tea", "mug-blue"]
    assert get_item_ids(lists["3"]) == ["mug-red"]


@pytest.mark.parametrize("dropped_columns", [["user"], ["user", "time"]], ids=["timed", "untimed"])
def test_log_without_users_produces_item_tables(dropped_columns):
    settings = write_random_shop(5)
    pl.read_csv("log.csv").drop(dropped_columns).write_csv("log.csv")
    tables = publish_all_tables(**settings)
    assert tables.keys() == {"results_similar", "results_popular", "results_category"}
    assert tables["results_similar"]["new"]
    assert not collect_skus(tables) & {FEE_ID, UNLISTED_ID}
