"""Prices and brands, from the log and the product table."""

import json
import random
from pathlib import Path

import polars as pl
import pytest

from grms_luigi import model
from grms_luigi.ingestion.parsing.attributes import parse_prices
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.run_context import run_context
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue
from support.in_process import run_cli

LOG = """\
user,sku,name,UnitPrice,Total Price,Brand
a,mug,Mug,£2.00,90,Acme
b,mug,Mug,"8,00",90,Acme
c,mug,Mug,free,90,Other
a,tee-s,Tee S,5,90,
b,tea,Tea,,90,N/A
"""
PRODUCTS = """\
sku,name,parent,category,Vendor,Variant Price,stock
mug,,,,,,1
tee-s,Tee,tee,Tops,Weave,10 USD,1
tee-m,Tee,tee,,,20 USD,1
tea,Green tea,,,,ask us,1
"""


def read_attributes(purchases="log.csv", **settings):
    """Return each item's attributes by id, and the digest of the product table's."""
    step = GoodsCatalogue(purchases=purchases, threads=1, **settings)
    with run_context():
        build_task(step)
        catalogue = step.read_catalogue()
        attributes = model.build_item_attributes(catalogue, step.read_reference_tables())
        return dict(zip(catalogue.ids, attributes.rows(), strict=True)), step.read_table_digest("attributes")


def test_parse_prices_reads_shop_formats():
    expected_prices = {
        "12,50": 12.5, "£1,299.00": 1299, "9.99 USD": 9.99, "1.299,00 €": 1299, "1 299,5": 1299.5, "¥1,299": 1299,
        "Rs. 1,29,999": 129999, "CHF 1'299.-": 1299, "$.99": 0.99, "0,125": 0.125, "1.299": 1.299, "1.299.000": 1299000,
    } | dict.fromkeys(["", "free", "0", "-5", "$-5", "(5)", "5 - 10", "2 for 5", "inf", "9" * 400])  # fmt: skip
    assert parse_prices(pl.Series(list(expected_prices))).to_list() == list(expected_prices.values())


def test_attributes_summarize_log():
    Path("log.csv").write_text(LOG, "utf-8")
    assert read_attributes()[0] == {
        "mug": ("Mug", None, "Acme", 4),
        "tea": ("Tea", None, None, None),
        "tee-s": ("Tee S", None, None, 5),
    }


@pytest.mark.parametrize(
    ("column", "settings", "expected_price"),
    [("line_total", {}, 2.5), ("Total", {}, None), ("Total", {"price_column": "Total"}, 2.5)],
)
def test_attributes_divide_line_total_by_count(column, settings, expected_price):
    Path("log.csv").write_text(f"user,sku,qty,{column}\na,mug,4,10.00\nb,mug,1,2.50\na,mug,-2,-5.00\nc,mug,1,-9\n")
    assert read_attributes(**settings)[0] == {"mug": (None, None, None, expected_price)}


def test_attributes_prefer_product_table():
    Path("log.csv").write_text(LOG, "utf-8")
    Path("products.csv").write_text(PRODUCTS)
    assert read_attributes(products="products.csv")[0] == {
        "mug": ("Mug", None, "Acme", 4),
        "tea": ("Green tea", None, None, None),
        "tee": ("Tee", "Tops", "Weave", 15),
    }


@pytest.mark.parametrize(("old", "new", "is_changed"), [("us,1", "us,0", False), ("20 USD", "21 USD", True)])
def test_attributes_digest_ignores_stock(old, new, is_changed):
    Path("log.csv").write_text(LOG, "utf-8")
    Path("old.csv").write_text(PRODUCTS)
    Path("new.csv").write_text(PRODUCTS.replace(old, new))
    assert (read_attributes(products="old.csv")[1] != read_attributes(products="new.csv")[1]) == is_changed


@pytest.mark.parametrize("path", ["log.jsonl", "log.parquet"])
def test_attributes_ignore_nested_cells(path):
    rows = [{"user": "a", "sku": "mug", "price": {"amount": 5}, "brand": ["Acme"]}]
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pl.DataFrame(rows).write_parquet("log.parquet")
    assert read_attributes(path)[0] == {"mug": (None, None, None, None)}


def test_attributes_ignore_row_order_and_files():
    generator = random.Random(1)
    lines = [f"u{i % 9},g{i % 5},{generator.uniform(0.1, 99):.2f},{generator.choice('AB')}\n" for i in range(200)]
    Path("log.csv").write_text("user,sku,price,brand\n" + "".join(lines))
    generator.shuffle(lines)
    Path("parts").mkdir()
    Path("parts/1.csv").write_text("user,sku,price,brand\n" + "".join(lines[:70]))
    Path("parts/2.csv").write_text("user,sku,Price,Brand\n" + "".join(lines[70:]))
    assert read_attributes("parts") == read_attributes("log.csv")


def test_init_saves_price_and_brand_columns():
    Path("log.csv").write_text(LOG, "utf-8")
    Path("products.csv").write_text(PRODUCTS)
    output = run_cli("init", "log.csv", "--products", "products.csv")
    for line in ("price-column = UnitPrice", "brand-column = Brand", "product-brand-column = Vendor"):
        assert f"  {line}\n" in output
