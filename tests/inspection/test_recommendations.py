"""`grms recommend` and `grms similar`, compared with the published tables."""

import json
from collections import Counter
from importlib import import_module
from pathlib import Path

import polars as pl
import pytest

from grms_luigi import GoodsCooccurrenceMatrix, SaveAll, SaveToDB
from grms_luigi.cli.arguments import parse_arguments
from grms_luigi.errors import InputError
from grms_luigi.mapreduce.build import build_task
from support.shop_rules import ShopFacts, get_item_ids, read_tables, write_random_shop

FORECAST_LABELS = {"selling well now", "having looked at it", "having bought it before"}


@pytest.fixture
def query_items(capsys):
    """Run a command with --json, and return its items."""

    def run_query(*arguments):
        namespace, overrides = parse_arguments([*arguments, "--json"])
        import_module(f"grms_luigi.cli.{namespace.command}").run_command(namespace, overrides)
        return json.loads(capsys.readouterr().out)["items"]

    return run_query


def assert_items_match_rows(items, rows):
    assert rows
    assert [item["id"] for item in items] == get_item_ids(rows)
    assert [item["score"] for item in items] == pytest.approx([row[1] for row in rows], rel=1e-6)


def add_views_to_log():
    """Add view events to log.csv, and return the first users who have some."""
    purchases = pl.read_csv("log.csv").with_columns(event=pl.lit("purchase"))
    views = purchases.head(60).with_columns(
        pl.col("sku").shuffle(1), event=pl.lit("view"), quantity=pl.lit(1, pl.Int64)
    )
    unsold_views = views.head(4).with_columns(sku=pl.lit("new"))
    pl.concat([purchases, views, unsold_views]).write_csv("log.csv")
    return set(views["user"].drop_nulls().head(30))


@pytest.mark.parametrize("similarity", ["auto", "count", "cosine"])
def test_recommend_contributions_sum_to_published_scores(query_items, similarity):
    settings = write_random_shop(1) | {"similarity": similarity, "repeat_items": "items.csv", "fill": "popular"}
    browsing_users = add_views_to_log()
    build_task(SaveAll(**settings))
    tables = read_tables("grms.db")
    user_ids = browsing_users & tables["results"].keys()
    assert len(user_ids) >= 5
    all_labels = set()
    for user_id in user_ids:
        items = query_items("recommend", user_id)
        assert_items_match_rows(items, tables["results"][user_id])
        for item in items:
            expected_total = item["score"] if similarity == "auto" else pytest.approx(item["score"], rel=1e-5)
            assert sum(reason["score"] for reason in item["reasons"]) == expected_total
            labels = {reason["name"] for reason in item["reasons"] if reason["id"] is None}
            assert ("being new and boosted" in labels) == (item["id"] == "new-boosted")
            all_labels |= labels
    assert all_labels.issuperset(FORECAST_LABELS) == (similarity == "auto")

    best_sellers = query_items("recommend", "nobody")
    assert_items_match_rows(best_sellers, tables["results_popular"][""])
    expected_measure = "forecast" if similarity == "auto" else "number of buyers"
    assert expected_measure in best_sellers[0]["reasons"][0]["name"]


def test_similar_shows_published_items_after_run_without_them(query_items):
    settings = write_random_shop(2) | {"per_category": 3}
    build_task(SaveAll(**settings))
    similar_items = read_tables("grms.db")["results_similar"]
    build_task(SaveToDB(**settings, similarity="count", force=True))
    shop = ShopFacts(settings)
    net_quantities = pl.read_csv("log.csv").group_by("order_id", "sku").agg(pl.sum("quantity"))
    skus_by_order = net_quantities.filter(pl.col("quantity") > 0).group_by("order_id").agg("sku")["sku"]
    orders = [set(map(shop.get_parent, skus)) for skus in skus_by_order]
    assert len(similar_items) >= 12
    for product_id in sorted(similar_items)[:12]:
        items = query_items("similar", product_id)
        assert_items_match_rows(items, similar_items[product_id])
        product_orders = [order for order in orders if shop.get_parent(product_id) in order]
        for item in items:
            shared_count = sum(shop.get_parent(item["id"]) in order for order in product_orders)
            expected_reason = f"shares {shared_count} of its {len(product_orders)} orders"
            assert (item["reason"] == expected_reason) == (shared_count > 0)
            assert "shares 0" not in item["reason"]


@pytest.mark.parametrize("similarity", ["auto", "count"])
def test_similar_works_after_matrix_or_user_lists_alone(query_items, similarity):
    settings = write_random_shop(3) | {"similarity": similarity}
    build_task(GoodsCooccurrenceMatrix(**settings))
    item_lists = [query_items("similar", product_id) for product_id in ("p1", "new")]
    assert all(item_lists)
    assert {item["id"] for items in item_lists for item in items} <= ShopFacts(settings).allowed
    build_task(SaveToDB(**settings, repeat_items="all"))
    assert [query_items("similar", product_id) for product_id in ("p1", "new")] == item_lists


def test_similar_merges_lists_of_every_cart_item(query_items):
    settings = write_random_shop(4) | {"top_n": 6, "per_category": 2}
    build_task(SaveAll(**settings))
    similar_items = read_tables("grms.db")["results_similar"]
    shop = ShopFacts(settings)
    cart = [min(sku for sku in shop.products if shop.get_parent(sku) == parent) for parent in ("p1", "p9", "p17")]
    items = query_items("similar", *cart)
    assert Counter(item["beside"] for item in items[:3]) == Counter(cart)
    assert all((item["id"], item["score"]) in similar_items[item["beside"]] for item in items)
    rows = [(item["id"], item["score"]) for item in items]
    assert shop.truncate_list(rows) == rows
    assert len({shop.get_parent(sku) for sku in cart + get_item_ids(rows)}) == 9
    assert query_items("similar", "unknown", *cart[::-1], cart[0]) == items
    with pytest.raises(InputError, match="knows no item unknown"):
        query_items("similar", "unknown")


def test_commands_count_orders_if_log_has_no_users(query_items):
    Path("log.csv").write_text("order,item\n1,tea\n1,cup\n2,tea\n")
    build_task(SaveAll(purchases="log.csv"))
    assert [item["reason"] for item in query_items("similar", "tea")] == ["shares 1 of its 2 orders"]
    assert query_items("recommend", "nobody")[0]["reasons"][0]["name"] == "a best seller, by its number of orders"
