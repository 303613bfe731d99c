"""Every query of docs/website.md, on every database, returns the expected items without a full scan."""

import re
from contextlib import closing

import pymysql
import pytest

from grms_luigi import SaveCategories
from support.databases import execute_sql, get_backend_name, is_mysql, open_connection
from support.example import CHECKOUT
from support.results import LISTS_SPEC, POPULAR_SPEC, SIMILAR_SPEC, publish_rows

PAGE = (CHECKOUT / "docs" / "website.md").read_text()
QUERIES = dict(re.findall(r"^## ([^\n]*)\n.*?```sql\n(.*?);\n```", PAGE, re.M | re.S))
JOINS = re.findall(r"^\| `(.*)` \| (.*) \| `(.*)` \|$", PAGE, re.M)  # the sku's type, the databases, the condition
DEFAULT_JOIN = "p.sku = r.gid"
PRODUCT_NAMES = {"mysql": "MySQL", "postgresql": "PostgreSQL", "sqlite": "SQLite"}
EXPLAIN_PREFIXES = {"mysql": "EXPLAIN FORMAT=TRADITIONAL ", "postgresql": "EXPLAIN ", "sqlite": "EXPLAIN QUERY PLAN "}
FULL_SCAN_PATTERN = r"SCAN .*|.*AUTOMATIC.*|Seq Scan.*|Index (?:Only )?Scan.*\n(?!\s*Index Cond)"
PARAMETERS = {
    "customer": "7",
    "customer_id": 7,
    "product": "7",
    "second_product": "9",
    "third_product": "20",
    "category": "3",
    "last_night": "2026-01-02",
}
EXPECTED_ITEMS = {
    "A customer's list": range(8, 18),
    "The product page": range(8, 18),
    "The cart": [10, 8, 11, 12, 13, 14, 15, 16, 17, 18],
    "A visitor who is browsing now": [10, 11, 12, 13, 14, 15, 8, 16, 17, 18],
    "Buy again": range(108, 118),
    "A category": range(4, 14),
    "With your own products": range(8, 18),
    "Without what was bought or sold out since last night": [8, *range(11, 20)],
}


def build_list_rows(item_offset=0):
    """Return 300 lists. With no offset, the list of key 7 is the items 8 to 19."""
    return [(str(key), str(item_offset + key + rank), 99 - rank, rank) for key in range(300) for rank in range(1, 13)]


def create_shop_tables(url, sku_type):
    products = ", ".join(f"('{item}', 'Item {item}', {int(item != 9)})" for item in range(9000))
    old_orders = ", ".join(f"({line // 3}, '{line % 3 + 7}', '2026-01-01')" for line in range(9000))
    execute_sql(
        url,
        "DROP TABLE IF EXISTS products",
        "DROP TABLE IF EXISTS order_lines",
        f"CREATE TABLE products (sku {sku_type} PRIMARY KEY, name text, stock int)",
        f"CREATE TABLE order_lines (customer_id bigint, sku {sku_type}, ordered_at date)",
        "CREATE INDEX by_customer ON order_lines (customer_id)",
        f"INSERT INTO products VALUES {products}",
        f"INSERT INTO order_lines VALUES {old_orders}, (7, '10', '2026-01-03'), (8, '11', '2026-01-03')",
        "ANALYZE TABLE products, order_lines" if is_mysql(url) else "ANALYZE",
    )


def run_query(url, query, **parameters):
    """Return the first column as integers, and the steps of the query plan that scan a whole table or index."""
    backend_name = get_backend_name(url)
    statement = query if backend_name == "sqlite" else re.sub(r":(\w+)", r"%(\1)s", query)
    with closing(open_connection(url)) as connection:
        cursor = connection.cursor()
        cursor.execute(statement, PARAMETERS | parameters)
        items = [int(row[0]) for row in cursor.fetchall()]
        cursor.execute(EXPLAIN_PREFIXES[backend_name] + statement, PARAMETERS | parameters)
        column_names = [column[0] for column in cursor.description]
        plan_rows = cursor.fetchall()
    if backend_name == "mysql":
        steps = [dict(zip(column_names, row, strict=True)) for row in plan_rows]
        return items, [step for step in steps if step["type"] in ("ALL", "index") and not step["table"].startswith("<")]
    return items, re.findall(FULL_SCAN_PATTERN, "".join(f"{row[-1]}\n" for row in plan_rows))


def test_queries_return_expected_items_without_full_scan(database):
    publish_rows(database, build_list_rows())
    publish_rows(database, build_list_rows(item_offset=100), LISTS_SPEC, "results_again")
    publish_rows(database, build_list_rows(), SIMILAR_SPEC, "results_similar")
    for rows in (build_list_rows(item_offset=1), build_list_rows()):
        publish_rows(database, rows, SaveCategories.source_step.table_spec, "results_category")
    publish_rows(database, [(str(500 + rank), 1, rank) for rank in range(1, 2000)], POPULAR_SPEC, "results_popular")
    sku_type, _, condition = JOINS[0] if is_mysql(database) else ("text", "", DEFAULT_JOIN)
    create_shop_tables(database, sku_type)
    results = {title: run_query(database, query.replace(DEFAULT_JOIN, condition)) for title, query in QUERIES.items()}
    assert results == {title: (list(items), []) for title, items in EXPECTED_ITEMS.items()}
    assert run_query(database, QUERIES["A customer's list"], customer="007") == (list(range(501, 511)), [])
    browsing_query = QUERIES["A visitor who is browsing now"]
    assert run_query(database, browsing_query, second_product="7", third_product="7") == (list(range(8, 18)), [])


def test_joins_return_expected_items_without_full_scan(database):
    publish_rows(database, build_list_rows())
    product_name = PRODUCT_NAMES[get_backend_name(database)]
    joins = [(sku_type, condition) for sku_type, product_names, condition in JOINS if product_name in product_names]
    assert joins
    for sku_type, condition in joins:
        create_shop_tables(database, sku_type)
        for title in list(EXPECTED_ITEMS)[-2:]:
            query = QUERIES[title].replace(DEFAULT_JOIN, condition)
            assert run_query(database, query) == (list(EXPECTED_ITEMS[title]), [])


def test_mysql_reproduces_documented_pitfalls(server):
    url = server.create_database()
    publish_rows(url, [("007", "1", 1, 1), *build_list_rows()[:120]])
    items, full_scans = run_query(url, "SELECT gid FROM results WHERE uid = :customer", customer=7)
    assert len(items) == 13
    assert full_scans
    create_shop_tables(url, "varchar(40) COLLATE utf8mb4_bin")
    with pytest.raises(pymysql.OperationalError, match="1267"):
        run_query(url, QUERIES["With your own products"])
