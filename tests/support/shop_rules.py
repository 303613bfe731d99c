"""A random shop with every kind of product and id list, and the invariants of its five tables."""

import random
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from grms_luigi import SaveAll
from grms_luigi.mapreduce.build import build_task

TABLE_COLUMNS = {
    "results": "uid, gid",
    "results_again": "uid, gid",
    "results_similar": "gid, other",
    "results_popular": "'', gid",
    "results_category": "category, gid",
}
USER_TABLES = ("results", "results_again")
FEE_ID = "POSTAGE"
UNLISTED_ID = "gone"
END_TIME = datetime(2024, 6, 30, 12)


def generate_products(generator, parent_count):
    """Return products, some with variants, no category, no stock or a boost. Those named "new…" never sell."""
    rows = []
    for number in range(parent_count):
        category = generator.choice(["tea", "cups", "pots", "tins", None])
        sizes = generator.choice(["", "", "SM", "SML"])
        variants = [(f"p{number}-{size}", f"p{number}") for size in sizes] or [(f"p{number}", None)]
        for sku, parent in variants:
            stock = generator.choice([0, 3, 3, 3])
            boost = generator.choice([1, 1, 1, 1, 0.5, 3])
            rows.append((sku, parent, category, stock, boost))
    rows += [("new", None, "tea", 1, 1), ("new-boosted", None, "cups", 1, 2), ("new-kind", None, "lamps", 1, 1)]
    return pl.DataFrame(rows, ["sku", "parent", "category", "stock", "boost"], orient="row")


def write_random_shop(seed, users=40, parents=24, orders=150):
    """Write the log, the products and three id lists to the current directory, and return the first two's settings."""
    generator = random.Random(seed)
    products = generate_products(generator, parents)
    sold_skus = [sku for sku in products["sku"] if not sku.startswith("new")] + [UNLISTED_ID]
    rows = []
    for order in range(orders):
        buyer = generator.randrange(users)
        time = END_TIME - timedelta(days=60 * generator.random())
        skus = [sold_skus[(3 * buyer + generator.randrange(12)) % len(sold_skus)] for _ in range(3)]
        if order % 2:
            skus.append(FEE_ID)
        user = f"user-{buyer:03}" if order % 10 else None
        rows += [(f"o{order}", user, sku, generator.choice([1] * 9 + [-1]), f"{time:%F %T}") for sku in skus]
    log = pl.DataFrame(rows, ["order_id", "user", "sku", "quantity", "time"], orient="row")
    log.write_csv("log.csv")
    products.write_csv("products.csv")
    user_ids = sorted(log["user"].drop_nulls().unique())
    Path("users.csv").write_text("\n".join(["user", *generator.sample(user_ids, 3), ""]))
    pairs = [(user, sku) for user in user_ids[::2] for sku in generator.sample([*sold_skus, "new-boosted", "p1"], 6)]
    pl.DataFrame(pairs, ["user", "sku"], orient="row").write_csv("pairs.csv")
    Path("items.csv").write_text("\n".join(["sku", *generator.sample(sold_skus, 8), "p2", ""]))
    return {"purchases": "log.csv", "products": "products.csv"}


def read_tables(path):
    """Return, for each table and list key, the rows of item, score and perhaps `because`, in order."""
    tables = {}
    with closing(sqlite3.connect(path)) as connection:
        for (name,) in connection.execute("select name from sqlite_master").fetchall():
            if name not in TABLE_COLUMNS:
                continue
            columns = f"pos, {TABLE_COLUMNS[name]}, exp"
            if any(row[1] == "because" for row in connection.execute(f"pragma table_info({name})")):
                columns += ", because"
            lists = defaultdict(list)
            for rank, key, *row in connection.execute(f"select {columns} from {name} order by pos"):
                lists[key].append(tuple(row))
                assert rank == len(lists[key])
            tables[name] = dict(lists)
    return tables


def publish_all_tables(**settings):
    with TemporaryDirectory() as directory:
        build_task(SaveAll(db=f"sqlite:///{directory}/shop.db", **settings))
        return read_tables(f"{directory}/shop.db")


def get_item_ids(rows):
    return [row[0] for row in rows]


class ShopFacts:
    """The contents of the files that `settings` names, read without GRMS."""

    def __init__(self, settings):
        self.settings = settings
        self.products = {row[0]: row for row in self._read_rows("products")}
        self.excluded_users = {row[0] for row in self._read_rows("exclude_users")}
        self.excluded_pairs = {(user, self.get_parent(sku)) for user, sku in self._read_rows("exclude_pairs")}
        in_stock = {sku for sku, *_, stock, _ in self.products.values() if stock}
        self.allowed = in_stock - self._match_products("exclude_items")
        self.allowed &= self._match_products("only_items") or self.allowed
        repeatable = self.products if settings.get("repeat_items") == "all" else self._match_products("repeat_items")
        self.repeatable = {self.get_parent(sku) for sku in repeatable}

        log = pl.read_csv(settings["purchases"]).drop_nulls("user").filter(~pl.col("user").is_in(self.excluded_users))
        self.traded_parents = defaultdict(set)
        self.purchased_skus = defaultdict(set)
        for user, sku, quantity in log.group_by("user", "sku").agg(pl.sum("quantity")).rows():
            self.traded_parents[user].add(self.get_parent(sku))
            if quantity > 0:
                self.purchased_skus[user].add(sku)
        self.sold_parents = {self.get_parent(sku) for skus in self.purchased_skus.values() for sku in skus}

    def _read_rows(self, setting_name):
        path = self.settings.get(setting_name, "all")
        return [] if path == "all" else pl.read_csv(path).rows()

    def _match_products(self, setting_name):
        listed_ids = set(get_item_ids(self._read_rows(setting_name)))
        return {sku for sku in self.products if {sku, self.get_parent(sku)} & listed_ids}

    def get_parent(self, sku):
        return self.products.get(sku, (sku, None))[1] or sku

    def get_category(self, sku):
        return self.products[sku][2]

    def truncate_list(self, rows, table_name="results"):
        """Return the first `top-n` rows that `per-category` admits. That limit does not apply to categories' lists."""
        per_category = None if table_name == "results_category" else self.settings.get("per_category")
        category_counts = Counter()
        admitted_rows = []
        for row in rows:
            category = self.get_category(row[0])
            category_counts[category] += 1
            if not (per_category and category) or category_counts[category] <= per_category:
                admitted_rows.append(row)
        return admitted_rows[: self.settings.get("top_n", 20) or None]


def check_rules(tables, settings):
    shop = ShopFacts(settings)
    assert tables.keys() == TABLE_COLUMNS.keys()
    assert all(tables.values())
    for name, lists in tables.items():
        for key, rows in lists.items():
            skus = get_item_ids(rows)
            scores = [row[1] for row in rows]
            assert set(skus) <= shop.allowed, (name, key)
            assert len({shop.get_parent(sku) for sku in skus}) == len(skus), (name, key)
            assert scores == sorted(scores, reverse=True), (name, key)
            assert shop.truncate_list(rows, name) == rows, (name, key)
    for name in USER_TABLES:
        for user, rows in tables[name].items():
            _check_user_list(shop, user, rows, is_repurchase_list=name == "results_again")
    for sku, rows in tables["results_similar"].items():
        assert shop.get_parent(sku) not in map(shop.get_parent, get_item_ids(rows)), sku
    assert {sku for sku in shop.products if sku.startswith("new")} <= tables["results_similar"].keys()
    _check_category_lists(shop, tables["results_category"])
    if settings.get("similarity", "auto") == "auto" or settings.get("fill") == "popular":
        _check_lists_are_full(shop, tables["results"])


def _check_user_list(shop, user, rows, *, is_repurchase_list):
    assert user not in shop.excluded_users
    for sku, _, *because in rows:
        parent = shop.get_parent(sku)
        assert (user, parent) not in shop.excluded_pairs
        if is_repurchase_list or parent in shop.traded_parents[user]:
            assert sku in shop.purchased_skus[user], (user, sku)
            assert is_repurchase_list or parent in shop.repeatable, (user, sku)
        assert set(because) <= {None} | (shop.purchased_skus[user] & shop.products.keys()), (user, sku)


def _check_category_lists(shop, lists):
    parents_by_category = defaultdict(set)
    for sku in filter(shop.get_category, shop.allowed):
        parents_by_category[shop.get_category(sku)].add(shop.get_parent(sku))
    assert lists.keys() == parents_by_category.keys()
    for category, rows in lists.items():
        assert {shop.get_category(sku) for sku in get_item_ids(rows)} == {category}
        assert len(rows) == min(len(parents_by_category[category]), shop.settings.get("top_n", 20))


def _check_lists_are_full(shop, lists):
    """Assert that no sold item that is a candidate for a user could be added to their list."""
    assert shop.purchased_skus
    for user in shop.purchased_skus:
        rows = lists.get(user, [])
        if len(rows) >= shop.settings.get("top_n", 20):
            continue
        remaining = shop.sold_parents - shop.traded_parents[user] - set(map(shop.get_parent, get_item_ids(rows)))
        for sku in shop.allowed:
            if shop.get_parent(sku) in remaining and (user, shop.get_parent(sku)) not in shop.excluded_pairs:
                assert shop.truncate_list([*rows, (sku, 0)]) == rows, (user, sku)
