"""The product page under `auto`: name neighbours, the fallback to the category, and the reasons."""

import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import pytest

from grms_luigi import SaveSimilarItems, model
from grms_luigi.mapreduce.build import build_task
from grms_luigi.model.similarity.name_neighbours import MAX_CANDIDATES, MAX_NEIGHBOURS, NameIndex
from support.in_process import run_cli
from support.random_logs import START_TIME, assert_rows_close, generate_log, write_task_settings
from support.reference import Product, ReferenceRecommender, Row
from support.shop_rules import get_item_ids, read_tables

WORDS = ["Red", "blue", "GREEN", "mug", "bag", "tin", "lamp", "large", "small", "set", "spot", "rose"]
SHOP_PRODUCTS = """sku,name,category,parent,stock,boost
tent,Alpine tent,Camping,,1,1
old-tent,Alpine tent classic,Camping,,0,1
new-tent,Alpine tent deluxe,Camping,,1,1
pegs,Steel pegs,Tools,,1,1
stove,Gas stove,Camping,,1,2
compass,Brass compass,Camping,,1,1
mug,Enamel mug,Kitchen,,1,1
tea,Black tea,Kitchen,,1,1
"""
SHOP_ORDERS = [("tent", "pegs")] * 8 + [("old-tent",), ("stove",), ("compass",)] * 2 + [("mug", "tea")] * 30


def generate_products(seed, item_count):
    generator = random.Random(seed)
    skus = [f"i{number}" for number in range(item_count)] + ["new1", "new2", "new3"]
    return [
        Product(
            sku,
            name=" ".join(["Acme", *generator.sample(WORDS, generator.randint(0, 3))]) if sku != "i1" else None,
            category=generator.choice(["a", "b", "c", None]),
            price=generator.choice([1.5, 2, 10, None]),
        )
        for sku in skus
    ]


def build_pages(log, settings):
    with TemporaryDirectory() as directory:
        task_settings = write_task_settings(Path(directory), log, settings)
        build_task(SaveSimilarItems(db=f"sqlite:///{directory}/shop.db", **task_settings))
        pages = read_tables(f"{directory}/shop.db")["results_similar"]
    return [(sku, *row) for sku in sorted(pages) for row in pages[sku]]


def publish_shop(*flags):
    rows = [
        Row(f"u{order}", item, 1, START_TIME + 7200 * (order * 7 % len(SHOP_ORDERS)), f"o{order}")
        for order, items in enumerate(SHOP_ORDERS)
        for item in items
    ]
    pl.DataFrame(rows, Row._fields, orient="row").write_csv("log.csv")
    Path("products.csv").write_text(SHOP_PRODUCTS)
    run_cli("run", "log.csv", "--products", "products.csv", *flags)


def query_similar(*cart):
    output = run_cli("similar", *cart, "--json")
    return {item["id"]: item for item in json.loads(output[output.index("{") :])["items"]}


def build_name_index(names, items=None):
    items = pl.Series(items or range(len(names)), dtype=pl.UInt32)
    products = pl.DataFrame({"name": names, "item": items}).with_columns(price=pl.lit(None, pl.Float64))
    item_count = items.n_unique()
    return NameIndex(products, np.arange(item_count, 0, -1.0), np.zeros(item_count, np.uint32))


def find_neighbours(index, item):
    return sorted(index.find_neighbours(np.array([item], np.uint32)).columns.tolist())


@pytest.mark.parametrize(("seed", "top_n"), [(1, 5), (2, 30)])
def test_pages_match_reference_for_any_row_order_and_resources(seed, top_n):
    log = generate_log(seed, users=40, items=40, rows=200)
    products = generate_products(seed, item_count=40)
    overrides = {"similarity": "auto", "top_n": top_n, "exclude_items": ["i2", "i3"]}
    results = []
    for step, resources in [(1, {"threads": 1}), (-1, {"threads": 3, "memory": "256K"})]:
        pl.DataFrame(products[::step], Product._fields, orient="row").write_csv("products.csv")
        results.append(build_pages(log[::step], overrides | resources | {"products": "products.csv"}))
    reference = ReferenceRecommender(log, item_to_item=True, **overrides)
    assert_rows_close(results[0], reference.compute_product_pages(products))
    assert results[1] == results[0]


def test_pages_rank_evidence_then_category_then_shop():
    publish_shop("--all")
    pages = {sku: get_item_ids(rows) for sku, rows in read_tables("grms.db")["results_similar"].items()}
    assert pages["new-tent"] == ["tent", "pegs", "stove", "compass", "mug", "tea"]
    assert pages["compass"][:2] == ["tent", "stove"]


def test_explicit_measure_ignores_names():
    publish_shop("--all", "--similarity", "cosine", "--fill", "popular")
    pages = read_tables("grms.db")["results_similar"]
    assert get_item_ids(pages["new-tent"]) == ["tent", "stove", "compass"]
    assert "old-tent" not in pages


@pytest.mark.parametrize("flags", [["--all"], []], ids=["published", "computed"])
def test_similar_reasons_name_evidence_and_sum_to_score(flags):
    publish_shop(*flags)
    items = query_similar("new-tent")
    assert items["tent"]["reason"] == "having a similar name"
    assert items["pegs"]["reason"].startswith("bought with similarly named products, such as tent")
    assert items["stove"]["reason"] == "a best seller in its category"
    assert items["mug"]["reason"] == "selling well now"
    assert query_similar("tent")["pegs"]["reason"].startswith("shares 8 of its 8 ")
    for item in [*items.values(), *query_similar("old-tent", "mug").values()]:
        assert sum(reason["score"] for reason in item["reasons"]) == item["score"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("CAFÉ Straße, kid's ＸＬ", {"cafe", "strasse", "kids", "xl"}),
        ("苹果iPhone15手机壳 红", {"苹果", "iphone15", "手机", "机壳", "红"}),
        ("ｺｰﾋｰ豆", {"コー", "ーヒ", "ヒー", "ー豆"}),
        (" - ", set()),
        (None, set()),
    ],
)
def test_tokenize_names_normalizes_words(name, expected):
    assert set(model.tokenize_names(pl.Series([name]))["token"]) == expected


def test_name_index_finds_rare_word_among_common_words():
    names = ["cotton shirt"] * 4 * MAX_CANDIDATES + ["cotton shirt paisley", "cotton shirt paisley long", "hat"]
    index = build_name_index(names)
    assert len(names) - 2 in find_neighbours(index, len(names) - 3)
    assert find_neighbours(index, 3 * MAX_CANDIDATES) == list(range(MAX_NEIGHBOURS))


def test_name_index_ignores_words_of_single_variants():
    index = build_name_index(["Tee - Blue", "Tee - Red", "Blue mug", "Long tee"], items=[0, 0, 1, 2])
    assert find_neighbours(index, 0) == [2]
