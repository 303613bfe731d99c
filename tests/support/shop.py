"""A small random shop to which every table applies, and a reader for all of its tables."""

import random
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

from support.databases import open_connection

ID_COLUMNS_BY_TABLE = {
    "results": "uid, gid",
    "results_similar": "gid, other",
    "results_popular": "gid AS list_key, gid",
    "results_again": "uid, gid",
    "results_category": "category, gid",
}
END_TIME = datetime(2024, 6, 30, 12)


def write_shop(seed, directory=".", users=60, items=40, orders=240, user="u{:03}", item="i{:03}", end=END_TIME):
    """Write log.csv and products.csv, and return the settings that name them. `user` and `item` format the ids."""
    generator = random.Random(seed)
    lines = ["order_id,user_id,item_id,time\n"]
    for order_index in range(orders):
        user_index = generator.randrange(users)
        order_time = end - timedelta(days=60 * order_index / orders)
        for _ in range(3):
            item_id = item.format((3 * user_index + generator.randrange(8)) % items)
            lines.append(f"o{order_index},{user.format(user_index)},{item_id},{order_time:%Y-%m-%d %H:%M:%S}\n")
    Path(directory, "log.csv").write_text("".join(lines))
    product_lines = [f"{item.format(item_index)},shelf {item_index % 4}\n" for item_index in range(items)]
    Path(directory, "products.csv").write_text("".join(["sku,category\n", *product_lines]))
    return {"purchases": "log.csv", "products": "products.csv", "top_n": 10}


def read_snapshot(connection):
    """Return the rows of all five tables from one statement, which sees one snapshot."""
    queries = [f"SELECT '{name}', {columns}, exp, pos FROM {name}" for name, columns in ID_COLUMNS_BY_TABLE.items()]
    cursor = connection.cursor()
    cursor.execute(" UNION ALL ".join(queries))
    return sorted(cursor.fetchall())


def read_all_tables(db="sqlite:///grms.db"):
    with closing(open_connection(db)) as connection:
        rows = read_snapshot(connection)
    return {name: [row[1:] for row in rows if row[0] == name] for name in ID_COLUMNS_BY_TABLE}
