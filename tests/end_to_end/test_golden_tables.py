"""The sample shop's five tables, compared with the rows in fixtures/golden."""

import sqlite3
from contextlib import closing

from support.commands import run_grms
from support.example import CHECKOUT

SHOP_DIRECTORY = CHECKOUT / "data" / "shop"
GOLDEN_DIRECTORY = CHECKOUT / "tests" / "fixtures" / "golden"
TABLE_NAMES = ("shop", "shop_similar", "shop_popular", "shop_again", "shop_category")


def format_table(table_name):
    """Return the table's header and rows as tab-separated lines, in the order of its key."""
    key = "pos" if table_name == "shop_popular" else "1, pos"
    with closing(sqlite3.connect("grms.db")) as connection:
        cursor = connection.execute(f"SELECT * FROM {table_name} ORDER BY {key}")
        rows = [[column[0] for column in cursor.description], *cursor]
    return ["\t".join("" if value is None else str(value) for value in row) for row in rows]


def test_sample_shop_matches_golden_tables():
    flags = ["--products", SHOP_DIRECTORY / "products.csv", "--all", "--explain", "--table", "shop", "--top-n", 4]
    run_grms("run", SHOP_DIRECTORY / "orders.csv", *flags, "--rerank", "off")
    for table_name in TABLE_NAMES:
        assert format_table(table_name) == (GOLDEN_DIRECTORY / f"{table_name}.tsv").read_text().splitlines()
