"""New products: the exposure of a boosted one, the category list of any, and the limits on a boost."""

import random
from datetime import timedelta
from itertools import pairwise

import polars as pl
import pytest

from support.reference import ReferenceRecommender, Row
from support.shop_rules import END_TIME, get_item_ids, publish_all_tables
from support.steering import borrow_scores, compute_novelty

CATEGORIES = ["tea", "cups", "pots", None]
USER_COUNT = 90
ITEM_COUNT = 60
TOP_N = 6
END_SECONDS = 200 * 86_400


def write_shop(new_products, seed=0):
    """Write a shop with `new_products`, each with a category, a boost and a number of recent buyers.

    Return the rows of the log, and each product's category and boost.
    """
    generator = random.Random(seed)
    products = {f"i{number:02}": (CATEGORIES[number % 4], 1.0) for number in range(ITEM_COUNT)}
    rows = [Row("u0", item) for item in products] + [Row("u1", "i00", time=END_SECONDS)]
    for user in range(1, USER_COUNT):
        items = {f"i{(user + 4 * generator.randrange(8) + step % 2) % ITEM_COUNT:02}" for step in range(12)}
        rows += [Row(f"u{user}", item, time=generator.randrange(END_SECONDS)) for item in sorted(items)]
    for item, (category, boost, buyer_count) in new_products.items():
        products[item] = (category, float(boost))
        rows += [Row(f"u{1 + user}", item, time=END_SECONDS - 3600 * user) for user in range(buyer_count)]
    log = [(row.user, row.item, END_TIME - timedelta(seconds=END_SECONDS - row.time)) for row in rows]
    pl.DataFrame(log, ["user", "sku", "time"], orient="row").write_csv("log.csv")
    product_rows = [(sku, *values) for sku, values in products.items()]
    pl.DataFrame(product_rows, ["sku", "category", "boost"], orient="row").write_csv("products.csv")
    return rows, products


def publish_shop(**overrides):
    settings = {"purchases": "log.csv", "products": "products.csv", "top_n": TOP_N, "rerank": "off", "threads": 1}
    return publish_all_tables(**settings | overrides)


def measure_exposure(lists, sku):
    return sum(sku in get_item_ids(rows) for rows in lists.values()) / len(lists)


@pytest.mark.parametrize(("seed", "similarity"), enumerate(["count", "cosine"]))
def test_launches_match_reference_in_every_table(seed, similarity):
    generator = random.Random(seed)
    new_products = {
        f"new{number}": (generator.choice([*CATEGORIES, "lamps"]), generator.choice([1, 2, 3]), number % 5)
        for number in range(12)
    }
    rows, products = write_shop(new_products, seed)
    tables = publish_shop(similarity=similarity)
    reference = ReferenceRecommender(rows, similarity=similarity, top_n=0)
    novelty = compute_novelty(reference)
    for name, scored_rows in (
        ("results", reference.compute_lists()),
        ("results_similar", reference.compute_similar_items()),
        ("results_popular", [("", *row) for row in reference.compute_best_sellers()]),
    ):
        launch_count = 0
        for key in {row[0] for row in scored_rows}:
            scores = {item: score * products[item][1] for row_key, item, score, *_ in scored_rows if row_key == key}
            ranked = reference.select_best(scores, TOP_N)
            is_integer = similarity == "count" or name == "results_popular"
            scores = dict(ranked)
            for item, score in borrow_scores(key, ranked, products, novelty, is_integer=is_integer).items():
                if item != key and item not in reference.user_baskets.get((key,), ()) and score > scores.get(item, 0):
                    scores[item] = score
                    launch_count += 1
            expected = dict(reference.select_best(scores, TOP_N))
            assert dict(tables[name][key]) == pytest.approx(expected, rel=1e-5), (name, key)
        assert launch_count, name


@pytest.mark.parametrize("category", ["cups", "lamps"])
def test_launch_exposure_fades_with_buyers(category):
    exposures = []
    for buyer_count in (0, 1, 4, 12):
        write_shop({"new": (category, 2, buyer_count)})
        lists = publish_shop()["results"]
        exposures.append(measure_exposure(lists, "new"))
    assert exposures[0] > 0.15
    assert exposures[1] > 0.75 * exposures[0]
    assert all(earlier >= later for earlier, later in pairwise(exposures[:3])), exposures


def test_boost_alone_keeps_product_off_many_lists_and_within_32_bits():
    new_products = {"a": ("lamps", 1.5, 0), "b": ("cups", 1e300, 0), "c": ("tins", 1000, 1), "d": (None, 50, 0)}
    write_shop(new_products)
    tables = publish_shop()
    for name in ("results", "results_similar"):
        for sku in ("a", "b", "d"):
            assert 0 < measure_exposure(tables[name], sku) < 0.65, (name, sku)
        assert measure_exposure(tables[name], "c") < 1
    for name, lists in tables.items():
        for rows in lists.values():
            scores = [row[1] for row in rows]
            assert scores == sorted(scores, reverse=True)
            assert scores[0] < 2**31, name


def test_boost_keeps_order_of_scores_at_32_bit_limit():
    write_shop({"a": ("cups", 800_000, 3), "b": ("cups", 900_000, 3)})
    tables = publish_shop()
    for rows in (tables["results_popular"][""], tables["results_category"]["cups"]):
        assert {rows[0][0], rows[1][0]} == {"a", "b"}
        assert (rows[0][1], rows[1][1]) == (2**31 - 1, 2**31 - 2)


def test_category_list_reserves_rows_for_new_products():
    write_shop({"new1": ("cups", 1, 0), "new2": ("cups", 1, 1)} | {f"tea{n}": ("tea", 1, 0) for n in range(9)})
    lists = publish_shop()["results_category"]
    best_sellers = publish_shop(top_n=100)["results_category"]
    assert get_item_ids(lists["cups"])[-1] == "new1"
    old_cups = [sku for sku in get_item_ids(best_sellers["cups"]) if not sku.startswith("new")]
    assert set(get_item_ids(lists["cups"])) == {*old_cups[:4], "new1", "new2"}
    assert get_item_ids(lists["tea"]) == [*get_item_ids(best_sellers["tea"][:3]), "tea6", "tea7", "tea8"]
    assert lists["pots"] == best_sellers["pots"][:TOP_N]
