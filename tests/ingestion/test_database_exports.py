"""Queries on real shops' tables."""

import re
from pathlib import Path

import pytest

from grms_luigi.errors import InputError
from support.databases import execute_sql, read_sorted_rows
from support.in_process import run_cli
from support.logs import load_log, load_purchased_items, write_log

EXPORTS = Path(__file__).parent / "exports"
PRODUCTS_PAGE = Path(__file__).parents[2] / "docs" / "products.md"


def execute_script(url, name):
    execute_sql(url, *filter(str.strip, (EXPORTS / name).read_text().split(";")))


def test_query_reads_bit_column_as_boolean(mariadb):
    execute_script(mariadb, "bit-flag.sql")
    rows, statistics = load_log(mariadb, query="SELECT * FROM bit_lines")
    assert statistics.row_count == 16
    assert len(rows) == 14
    assert "c6" not in rows["user"]


def test_documented_woocommerce_query_returns_wordpress_users(mariadb):
    execute_script(mariadb, "woo-tables.sql")
    query = re.search(r"```sql\n(.*?wc_customer_lookup.*?)```", PRODUCTS_PAGE.read_text(), re.S)[1]
    assert load_purchased_items(mariadb, query=query) == {"2": "11 21", "7": "11"}
    assert load_purchased_items(mariadb, by="order", query=query)["104"] == "12"  # a guest's order


def test_query_rejects_woocommerce_lookup_customer_id(mariadb):
    execute_script(mariadb, "woo-tables.sql")
    with pytest.raises(InputError, match=r"not the WordPress user id.*user-column"):
        load_log(mariadb, query="SELECT * FROM wp_wc_order_product_lookup")


@pytest.mark.parametrize(
    ("flag", "query"),
    [("--exclude-pairs", "SELECT uid, gid FROM sent"), ("--repeat-items", "SELECT gid FROM sent")],
)
def test_auxiliary_tables_run_list_query_on_configured_db(flag, query):
    url = "sqlite:///shop.db"
    execute_sql(url, "CREATE TABLE sent (uid TEXT, gid TEXT)", "INSERT INTO sent VALUES ('c5', 'BALL')")
    excluded_path = write_log("YOYO\n", "excluded.txt")
    run_cli("run", EXPORTS / "toys.csv", "--all", "--db", url, flag, query, "--exclude-items", excluded_path)
    assert read_sorted_rows(url, "results_popular", "gid") == [("BALL",), ("DRUM",), ("KITE",), ("ROPE",)]
    assert not Path("grms.db").exists()
