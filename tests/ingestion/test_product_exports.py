"""Product tables as real shops export them."""

from pathlib import Path

import pytest

from grms_luigi.config.settings import Settings
from grms_luigi.errors import InputError
from grms_luigi.ingestion import read_products
from support.databases import read_sorted_rows
from support.in_process import run_cli
from support.logs import load_log

EXPORTS = Path(__file__).parent / "exports"
TOYS = EXPORTS / "toys.csv"
MUG_TEE_TEA = EXPORTS / "log-mug-tee-tea.csv"
ALL_TOYS = "BALL DRUM KITE ROPE YOYO"
DATABASE_URL = "sqlite:///grms.db"


def read_export(name, log_path, **settings):
    rows, _ = load_log(str(log_path))
    return read_products(Settings.parse(products=EXPORTS / name, **settings), rows["item"].unique()).rows


@pytest.mark.parametrize(
    ("name", "log_path", "settings", "expected_ids"),
    [
        ("stock-unread.csv", TOYS, {}, "DRUM ROPE YOYO"),
        ("store-view-row.csv", TOYS, {}, "BALL DRUM ROPE YOYO"),
        ("variants-not-visible.csv", TOYS, {}, "BALL DRUM FLY KITE ROPE YOYO"),
        ("backslash-doubled.csv", TOYS, {}, ALL_TOYS),
        ("product-id-unnamed.csv", TOYS, {}, ALL_TOYS),
        ("one-bad-product.csv", TOYS, {"max_bad_rows": 1}, ALL_TOYS),
        ("shopify-inventory.csv", MUG_TEE_TEA, {}, "MUG TEA"),
        ("woo-variations-without-sku.csv", MUG_TEE_TEA, {}, "MUG TEA"),
        ("woo-pending-review.csv", MUG_TEE_TEA, {}, "MUG TEA"),
        ("magento-status-codes.csv", MUG_TEE_TEA, {"product_codes": "status:1=yes,status:2=no"}, "MUG TEA"),
    ],
)
def test_export_has_expected_available_products(name, log_path, settings, expected_ids):
    assert read_export(name, log_path, **settings).filter("available")["id"].to_list() == expected_ids.split()


@pytest.mark.parametrize(
    ("name", "log_path", "message"),
    [
        ("one-bad-product.csv", TOYS, r"line 7: the item '3e\+05'.*raise max-bad-rows"),
        ("magento-status-codes.csv", MUG_TEE_TEA, "of status is a code. Set product-codes"),
    ],
)
def test_export_stops_and_names_setting(name, log_path, message):
    with pytest.raises(InputError, match=message):
        read_export(name, log_path)


def test_translation_row_keeps_default_name():
    assert "Kite" in read_export("store-view-row.csv", TOYS)["name"]


def test_run_recommends_one_variant_that_is_not_visible_individually():
    run_cli("run", TOYS, "--products", EXPORTS / "variants-not-visible.csv", "--all")
    best_sellers = {item_id for (item_id,) in read_sorted_rows(DATABASE_URL, "results_popular", "gid")}
    assert len(best_sellers & {"KITE", "BALL", "FLY"}) == 1
    assert "FLY" not in best_sellers


def test_run_reports_product_columns_and_applies_their_settings():
    arguments = ("run", MUG_TEE_TEA, "--products", EXPORTS / "woo-pending-review.csv")
    summary = run_cli(*arguments)
    assert "Product columns: id = SKU, name = Name, parent = Parent, category = Categories, stock = Stock" in summary
    assert "3 products, 2 available." in summary
    assert read_sorted_rows(DATABASE_URL, columns="uid, gid") == [("u3", "TEA")]
    assert "3 products, 3 available." in run_cli(*arguments, "--product-status-column", "none")
    assert read_sorted_rows(DATABASE_URL, columns="uid, gid") == [("u3", "TEA"), ("u3", "TEE")]


def test_run_treats_square_custom_amount_as_fee():
    assert "as fees and not products: Custom Amount." in run_cli("run", EXPORTS / "square-custom-amount.csv")
    assert {item_id for (item_id,) in read_sorted_rows(DATABASE_URL, columns="gid")} == {"Scone"}
