"""Filters, variants, boosts and cold-start items, across all five tables."""

import random
from pathlib import Path

import polars as pl
import pytest

from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.runs.summary import read_run_summaries
from support.shop_rules import (
    TABLE_COLUMNS,
    USER_TABLES,
    ShopFacts,
    check_rules,
    get_item_ids,
    publish_all_tables,
    write_random_shop,
)
from support.steering import write_pins

MEASURES = ["auto", "count", "cosine"]
RESOURCES = [{"threads": 1}, {"threads": 3, "memory": "1K"}, {"threads": 2, "memory": "64K"}]
UNREACHED_TOP_N = 1000
for_each_measure = pytest.mark.parametrize("similarity", MEASURES)


def write_shop_for_measure(similarity, seed):
    """Write a shop that differs for each measure, and return its settings with one of the three resource limits."""
    index = MEASURES.index(similarity)
    return write_random_shop(10 * seed + index) | RESOURCES[(index + seed) % 3] | {"similarity": similarity}


def write_changed_copy(path, *columns, **named_columns):
    copy_path = f"changed-{path}"
    pl.read_csv(path).with_columns(*columns, **named_columns).write_csv(copy_path)
    return copy_path


def add_product_names():
    """Name the products after their ids' last characters and their categories, so that pages have name neighbours."""
    name = pl.concat_str(pl.coalesce("parent", "sku").str.tail(1), "category", separator=" ", ignore_nulls=True)
    products = pl.read_csv("products.csv").with_columns(name=name)
    products.select("sku", "parent", "category", "name", "stock", "boost").write_csv("products.csv")


def filter_tables(tables, predicate, table_names=TABLE_COLUMNS):
    """Return `tables` with only the rows of `table_names` for which `predicate(key, sku)` holds."""
    filtered_tables = dict(tables)
    for name in table_names:
        lists = {key: [row for row in rows if predicate(key, row[0])] for key, rows in tables[name].items()}
        filtered_tables[name] = {key: rows for key, rows in lists.items() if rows}
    return filtered_tables


def truncate_tables(tables, settings):
    shop = ShopFacts(settings)
    return {name: {key: shop.truncate_list(rows, name) for key, rows in tables[name].items()} for name in tables}


@for_each_measure
@pytest.mark.parametrize("seed", range(3))
def test_rules_hold_in_every_table(similarity, seed):
    choices = {
        "top_n": [3, 8, 20],
        "per_category": [None, 1, 2],
        "fill": [None, "popular"],
        "repeat_items": [None, "all", "items.csv"],
        "exclude_users": [None, "users.csv"],
        "exclude_pairs": [None, "pairs.csv"],
        "exclude_items" if seed % 2 else "only_items": [None, None, "items.csv"],
    }
    generator = random.Random(f"{similarity} {seed}")
    drawn_values = {name: generator.choice(values) for name, values in choices.items()}
    overrides = {name: value for name, value in drawn_values.items() if value}
    settings = write_shop_for_measure(similarity, seed) | overrides | {"explain": True}
    check_rules(publish_all_tables(**settings), settings)


@for_each_measure
def test_filters_apply_before_truncation(similarity):
    settings = write_shop_for_measure(similarity, 4) | {"repeat_items": "items.csv"}
    # Under `auto`, top-n 0 omits the items that have only a prior.
    full_tables = publish_all_tables(**settings, top_n=UNREACHED_TOP_N if similarity == "auto" else 0)
    for limits in ({"top_n": 4}, {"top_n": 6, "per_category": 1}):
        expected = truncate_tables(full_tables, settings | limits)
        for category, full_rows in full_tables["results_category"].items():  # a new product has a reserved row
            new_rows = [row for row in full_rows if row[0].startswith("new")]
            kept_rows = [*new_rows, *(row for row in full_rows if row not in new_rows)][: limits["top_n"]]
            expected["results_category"][category] = [row for row in full_rows if row in kept_rows]
        assert publish_all_tables(**settings | limits) == expected


@for_each_measure
def test_exclusions_keep_other_rows_and_reuse_early_steps(similarity):
    settings = write_shop_for_measure(similarity, 5) | {"top_n": UNREACHED_TOP_N}
    settings["products"] = write_changed_copy("products.csv", boost=1, stock=1)
    full_tables = publish_all_tables(**settings)
    shop = ShopFacts(settings | {"exclude_pairs": "pairs.csv"})
    sold_out = {"p0", "p3", "p4", "p7"}
    is_in_stock = ~pl.coalesce("parent", "sku").is_in(sold_out)
    write_changed_copy("products.csv", boost=1, stock=is_in_stock.cast(int))
    actual = publish_all_tables(**settings, exclude_pairs="pairs.csv")

    expected = filter_tables(full_tables, lambda _, sku: shop.get_parent(sku) not in sold_out)
    expected = filter_tables(
        expected, lambda user, sku: (user, shop.get_parent(sku)) not in shop.excluded_pairs, USER_TABLES
    )
    assert actual == expected
    assert actual != full_tables
    summaries = list(read_run_summaries(Workdir("grms-work")))[:5]
    [steps] = [summary.steps for summary in summaries if summary.task_name == "SaveToDB"]
    rebuilt_steps = [name for name, step in steps.items() if not step.is_reused]
    assert rebuilt_steps == ["MultiplyGoodsMatrixAndUserVector", "MakeSumForMultiplication", "DuplicateDataForResult"]
    for summary in summaries:
        early_steps = [step for name, step in summary.steps.items() if name.startswith(("Goods", "UserBuy"))]
        assert {step.is_reused for step in early_steps} == {True}


@for_each_measure
def test_variants_share_interactions_of_parent(similarity):
    settings = write_shop_for_measure(similarity, 6) | {"top_n": 8}
    pl.read_csv("log.csv").filter(pl.col("quantity") > 0).write_csv("log.csv")
    pl.read_csv("products.csv").with_columns(stock=1, boost=1).write_csv("products.csv")
    get_parent = ShopFacts(settings).get_parent
    parent_sku = pl.col("sku").map_elements(get_parent, pl.String)
    merged_inputs = {
        "purchases": write_changed_copy("log.csv", parent_sku),
        "products": write_changed_copy("products.csv", parent_sku, parent=None),
    }
    actual = publish_all_tables(**settings)
    expected = publish_all_tables(**settings | merged_inputs)
    for name in TABLE_COLUMNS:
        assert actual[name]
        assert set(map(get_parent, actual[name])) == expected[name].keys()
        for key, rows in actual[name].items():
            expected_rows = expected[name][get_parent(key)]
            assert [get_parent(sku) for sku in get_item_ids(rows)] == get_item_ids(expected_rows)
            assert [row[1] for row in rows] == pytest.approx([row[1] for row in expected_rows], rel=1e-4)


@for_each_measure
def test_boost_multiplies_scores(similarity):
    settings = write_shop_for_measure(similarity, 7) | {"top_n": UNREACHED_TOP_N}
    boosts = {"p1": 4.0, "p2": 0.25, "p3": 1.5, "p5": 0.0, "p8": 3.0}
    unboosted = publish_all_tables(**settings | {"products": write_changed_copy("products.csv", boost=1, stock=1)})
    boost = pl.coalesce("parent", "sku").replace_strict(boosts, default=1, return_dtype=pl.Float64)
    actual = publish_all_tables(**settings | {"products": write_changed_copy("products.csv", boost=boost, stock=1)})
    get_parent = ShopFacts(settings).get_parent
    for name, lists in filter_tables(unboosted, lambda _, sku: get_parent(sku) != "p5").items():
        assert lists
        rounding_error = 4 if similarity == "auto" or name == "results_again" else 0
        for key, rows in lists.items():
            expected = {sku: score * boosts.get(get_parent(sku), 1) for sku, score in rows}
            assert dict(actual[name][key]) == pytest.approx(expected, rel=1e-6, abs=rounding_error)


@for_each_measure
def test_cold_start_item_has_list_and_is_listed_if_boosted(similarity):
    settings = write_shop_for_measure(similarity, 8) | {"top_n": 12}
    products = pl.read_csv("products.csv")
    sibling = products.drop_nulls("parent").head(1)
    pl.concat([products, sibling.with_columns(sku=pl.lit("new-size"))]).write_csv("products.csv")
    tables = publish_all_tables(**settings)
    shop = ShopFacts(settings)

    similar_items = tables["results_similar"]
    teas = [sku for sku in get_item_ids(tables["results_category"]["tea"]) if sku != "new"]
    assert teas
    assert set(get_item_ids(similar_items["new"])[: len(teas)]) == set(teas)
    assert len(similar_items["new-kind"]) == 12
    assert similar_items["new-size"] == similar_items[sibling["sku"].item()]
    for name in ("results", "results_similar", "results_popular"):
        assert not {"new", "new-kind"} & {sku for rows in tables[name].values() for sku in get_item_ids(rows)}
        boosted_lists = [rows for rows in tables[name].values() if "new-boosted" in get_item_ids(rows)]
        assert boosted_lists
        for rows in boosted_lists:
            best_score = max(score for sku, score in rows if shop.get_category(sku) == "cups" and sku != "new-boosted")
            assert dict(rows)["new-boosted"] == pytest.approx(best_score, rel=1e-9, abs=0)


def test_launches_ignore_resources():
    settings = write_random_shop(2) | {"top_n": 5, "per_category": 2, "exclude_pairs": "pairs.csv"}
    with open("products.csv", "a") as products:
        for index in range(30):
            category = ["tea", "pots", "lamps"][index % 3]
            products.write(f"new-{index},,{category},1,{1 + index / 20}\n")
    expected = publish_all_tables(**settings)
    check_rules(expected, settings)
    assert publish_all_tables(**settings | RESOURCES[1], workdir="other") == expected


@for_each_measure
def test_exclude_users_equals_removing_their_rows(similarity):
    settings = write_shop_for_measure(similarity, 9)
    is_excluded = pl.col("user").is_in(Path("users.csv").read_text().split()[1:]).fill_null(False)
    log = pl.read_csv("log.csv")
    end_time = log.filter(~is_excluded)["time"].max()
    log = log.filter(~is_excluded | (pl.col("time") < end_time))  # both logs must end at the same time
    log.write_csv("log.csv")
    log.filter(~is_excluded).write_csv("without.csv")
    actual = publish_all_tables(**settings, exclude_users="users.csv")
    assert actual == publish_all_tables(**settings | {"purchases": "without.csv"})


def test_rules_hold_with_several_tiles():
    settings = write_random_shop(1, users=150, parents=700, orders=1200) | {"top_n": 5, "per_category": 1}
    settings |= {"exclude_pairs": "pairs.csv", "repeat_items": "all", "explain": True}
    add_product_names()
    tables = publish_all_tables(**settings, threads=3, memory="4M")
    check_rules(tables, settings)
    assert tables == publish_all_tables(**settings, threads=1, workdir="other")


def test_rules_hold_on_hadoop(cluster):
    settings = write_random_shop(3) | {"top_n": 6, "per_category": 2, "explain": True, "repeat_items": "items.csv"}
    settings |= {"exclude_users": "users.csv", "exclude_pairs": "pairs.csv"}
    settings |= write_pins([("new", 2), ("new-kind", 1, "new")])
    add_product_names()
    tables = publish_all_tables(**settings, runner="hadoop")
    check_rules(tables, settings)
    assert (tables["results_popular"][""][1][0], tables["results_similar"]["new"][0][0]) == ("new", "new-kind")
    assert tables == publish_all_tables(**settings, workdir="local")
    settings["control_fraction"] = 0.5
    control_tables = publish_all_tables(**settings, runner="hadoop")
    assert tables != control_tables == publish_all_tables(**settings, workdir="local")
