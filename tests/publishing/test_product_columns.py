"""The setting `product-columns`."""

import csv
import re
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest

from grms_luigi import SaveToFile
from grms_luigi.config.settings import Settings
from grms_luigi.errors import SettingError
from grms_luigi.ingestion import read_product_cells
from grms_luigi.mapreduce.build import build_task
from grms_luigi.tasks.item_lists import SimilarGoodsList
from support.in_process import run_cli

PRODUCTS = '''\
sku,Title,price,url,pos
007,=1+1,12.50,/mug,01
tea,"Tea,\tgreen
tin",£3,,02
pot,"""=2+2""",9,/pot,03
'''
RUN_ARGUMENTS = ("run", "log.csv", "--products", "products.csv", "--similarity", "count", "--threads", "1")


@pytest.fixture(autouse=True)
def write_shop():
    Path("log.csv").write_text("user,sku\na,007\na,tea\na,pot\nb,007\nc,tea\n")
    Path("products.csv").write_text(PRODUCTS, "utf-8")


def publish_file(path, *flags, columns="name,price,url,pos"):
    return run_cli(*RUN_ARGUMENTS, "--product-columns", columns, "--output", path, *flags)


def read_cells(path):
    """Return the last four cells of the rows, by item."""
    text = "" if path.endswith(".parquet") else Path(path).read_text("utf-8")
    if path.endswith(".tsv"):
        rows = [line.split("\t") for line in text.splitlines()]
    elif path.endswith(".csv"):
        rows = list(csv.reader(text.splitlines(keepends=True)))[1:]
    else:
        rows = pl.read_parquet(path).rows()
    return {row[1]: tuple(row[-4:]) for row in rows}


@pytest.mark.parametrize(
    ("path", "names", "missing_value"),
    [
        ("lists.parquet", ["=1+1", "Tea,\tgreen\ntin", '"=2+2"'], None),
        ("lists.csv", ["'=1+1", "Tea,\tgreen\ntin", '"=2+2"'], ""),
        ("lists.tsv", ["'=1+1", "Tea, green tin", '\'"=2+2"'], ""),
    ],
)
def test_product_columns_keep_text_through_erasure(path, names, missing_value):
    expected_cells = {
        "007": (names[0], "12.50", "/mug", "01"),
        "tea": (names[1], "£3", missing_value, "02"),
        "pot": (names[2], "9", "/pot", "03"),
    }
    publish_file(path)
    assert read_cells(path) == expected_cells
    Path("users.txt").write_text("c\n")
    run_cli(*RUN_ARGUMENTS, "--exclude-users", "users.txt")
    assert read_cells(path) == {sku: expected_cells[sku] for sku in ("tea", "pot")}


def test_product_columns_rewrite_file_without_rerunning_steps():
    publish_file("lists.csv")
    assert "Already up to date" in publish_file("lists.csv")
    Path("products.csv").write_text(PRODUCTS.replace("/pot", "/teapot"), "utf-8")
    assert re.search("DuplicateDataForResult +reused", publish_file("lists.csv"))
    assert read_cells("lists.csv")["pot"][2] == "/teapot"
    publish_file("lists.csv", columns="pos, url,url")
    assert Path("lists.csv").read_text().startswith("uid,gid,exp,pos,product_pos,url\n")


def test_product_columns_describe_recommended_item():
    class SavePagesToFile(SaveToFile):
        source_step = SimilarGoodsList

    build_task(SavePagesToFile(path="pages.csv", purchases="log.csv", products="products.csv", product_columns="price"))
    prices = pl.read_csv("pages.csv", infer_schema=False).select("other", "price").rows()
    assert set(prices) == {("007", "12.50"), ("tea", "£3"), ("pot", "9")}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--products", "products.csv", "--output", "lists.csv"], "names 'image'.*'sku', 'Title'"),
        (["--output", "lists.csv"], "Set products"),
        (["--products", "products.csv"], "needs --output"),
    ],
)
def test_product_columns_reject_bad_settings_before_steps(flags, message):
    with pytest.raises(SettingError, match=message):
        run_cli("run", "log.csv", "--product-columns", "image", *flags)
    assert not list(Path().glob("grms-work/UserBuyGoodsList*"))


@pytest.mark.parametrize("step", [1, -1])
def test_read_product_cells_fills_empty_cells(step):
    rows = [
        ("tee", None, "Tee", "/tee", None),
        ("tee-s", "tee", None, None, Decimal("10.00")),
        ("tee-m", "tee", "Tee M", None, None),
        ("tee-m", "tee", None, "/m", None),
        ("cap-s", "cap", "Cap", "/s", Decimal("2.50")),
        ("cap-m", "cap", None, None, None),
    ]
    names = ["name", "url", "sale_price"]
    pl.DataFrame(rows[::step], ["sku", "parent", *names], orient="row").write_parquet("products.parquet")
    assert read_product_cells(Settings.parse(products="products.parquet"), None, names).rows() == [
        ("cap", "Cap", "/s", "2.50"),
        ("cap-m", "Cap", None, None),
        ("cap-s", "Cap", "/s", "2.50"),
        ("tee", "Tee", "/tee", None),
        ("tee-m", "Tee M", "/m", None),
        ("tee-s", "Tee", "/tee", "10.00"),
    ]
