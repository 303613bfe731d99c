"""`grms init` describes the columns, and saves settings with which a later run reads the same rows."""

import re
from pathlib import Path

import polars as pl
import pytest

from grms_luigi.config.editor import ConfigFile
from grms_luigi.errors import InputError
from support.commands import run_grms
from support.in_process import run_cli
from support.logs import load_log, write_log

EXPORTS = Path(__file__).parents[1] / "ingestion" / "exports"
ORDERS = """\
Order #,Client,sku,product_id,booked,stage,country
1,a,MUG,11,25/01/2026,packed,FR
1,a,TEA,12,25/01/2026,packed,FR
2,b,MUG,11,26/01/2026,packed,DE
3,b,SAW,13,27/01/2026,cancelled,DE
"""


def read_saved_values():
    return ConfigFile.read("luigi.cfg").get_values("grms")


def test_init_prints_role_reason_and_samples():
    output = re.sub(" +", " ", run_cli("init", write_log(ORDERS), "--user-column", "Client"))
    assert "Client user set by user-column a | b" in output
    assert "sku item its name MUG | TEA | SAW" in output
    assert "product_id - sku is the item 11 | 12 | 13" in output
    assert "booked time its values 25/01/2026" in output


def test_init_saves_every_inferred_setting():
    run_cli("init", write_log(ORDERS))
    assert read_saved_values() == {
        "purchases": "log.csv",
        "layout": "rows",
        "encoding": "utf-8",
        "date_order": "day-first",
        "user_column": "Client",
        "item_column": "sku",
        "time_column": "booked",
        "order_column": '"Order #"',
        "status_column": "stage",
        "statuses": "cancelled=ignore, packed=purchase",
        **{f"{role}_column": "none" for role in ("count", "name", "price", "brand", "event", "cancelled")},
    }


def test_init_keeps_existing_config_and_run_uses_saved_columns():
    existing_text = "# nightly\n[grms]\nitem_column = product_id\n\n[core]\nlog_level = ERROR\n"
    write_log(existing_text, "luigi.cfg")
    run_grms("init", write_log(ORDERS))
    saved_text = Path("luigi.cfg").read_text()
    assert set(existing_text.splitlines()) < set(saved_text.splitlines())
    assert "item-column" not in saved_text
    write_log(ORDERS.replace("country", "customer_id"))
    result = run_grms("run", "--similarity", "count")
    assert "user = Client, item = product_id, time = booked, order = Order #" in result.stdout + result.stderr


@pytest.mark.parametrize(
    "name",
    [
        *("basket-padding.csv", "triples-as-baskets.csv", "prestashop-invoice-date.csv", "refund-status-inverted.csv"),
        *("event-unread.csv", "shopify-refunded.csv", "name-only-item.csv", "no-customer.csv", "one-csv.zip"),
    ],
)
def test_init_settings_read_same_rows(name):
    run_cli("init", EXPORTS / name)
    values = {name: text.strip('"') for name, text in read_saved_values().items()}
    path = values.pop("purchases")
    assert load_log(path, **values)[0].equals(load_log(path)[0])


def test_init_saves_product_columns():
    write_log("id,sku,title,stock,weight\n1,MUG,Mug,3,1\n2,TEA,Tea,0,2\n", "products.csv")
    output = re.sub(" +", " ", run_cli("init", write_log(ORDERS), "--products", "products.csv"))
    assert re.search(r"sku id .* MUG \| TEA", output)
    values = read_saved_values()
    assert values["products"] == "products.csv"
    assert values["product_id_column"] == "sku"
    assert "already has these settings" in run_cli("init", "log.csv", "--products", "products.csv")


def test_init_reads_typed_columns():
    pl.DataFrame({"user": [1, 2], "item": [3, 4], "tags": [["a"], []]}).write_parquet("log.parquet")
    run_cli("init", "log.parquet")
    assert "encoding" not in read_saved_values()


def test_init_omits_settings_that_are_undecided():
    write_log("user,sku,date\nu,x,01/02/2026\n", "log/a.csv")
    write_log("customer,sku,date\nv,x,01/02/2026\n", "log/b.csv")
    output = run_cli("init", "log")
    assert "Set date-order" in output
    assert "user-column is not saved" in output
    assert not {"user_column", "time_column", "date_order"} & read_saved_values().keys()


def test_init_writes_nothing_for_invalid_log():
    with pytest.raises(InputError, match="Set statuses"):
        run_cli("init", write_log("user,item,status\nu,x,1\nu,y,4\n"))
    assert not Path("luigi.cfg").exists()
