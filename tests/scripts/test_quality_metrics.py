"""The metrics of `scripts/bench quality`, against values worked out from their definitions."""

import math
import runpy
import statistics
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from support.example import CHECKOUT

metrics = SimpleNamespace(**runpy.run_path(str(CHECKOUT / "scripts" / "benchmarks" / "quality_metrics.py")))


def build_lists(items_by_query):
    rows = [(query, item, rank) for query, items in items_by_query.items() for rank, item in enumerate(items, start=1)]
    return pl.DataFrame(rows, schema=["query", "item", "rank"], orient="row")


def test_select_new_pairs_keeps_first_purchases_of_known_users():
    train = pl.DataFrame({"user": ["ann", "ann"], "item": ["tea", "mug"], "event": ["purchase", "view"]})
    test = pl.DataFrame({"user": ["ann", "ann", "ann", "bob"], "item": ["tea", "mug", "mug", "tea"]})
    assert metrics.select_new_pairs(train, test).rows() == [("ann", "mug")]


def test_list_metrics_ignore_low_ranks_and_count_missing_lists():
    lists = build_lists({"ann": range(1, 22)})
    relevant_pairs = pl.DataFrame({"user": ["ann", "ann", "bob"], "item": [3, 21, 3]})
    result = metrics.compute_list_metrics(lists, relevant_pairs)
    assert result["recall"].to_list() == [0.5, 0]
    assert result["ndcg"].to_list() == pytest.approx([0.5 / (1 + 1 / math.log2(3)), 0])


@pytest.mark.parametrize("scored_items", [range(30), range(5)], ids=["all", "subset"])
def test_page_metrics_equal_mean_over_lines(scored_items):
    generator = np.random.default_rng(1)
    pages = {item: [other for other in generator.permutation(30).tolist() if other != item] for item in range(1, 30)}
    orders = [set(generator.choice(30, size, replace=False).tolist()) for size in range(2, 20)]
    rows = [(index % 4, index, item) for index, order in enumerate(orders) for item in order]
    lines = pl.DataFrame(rows, schema=["user", "order", "item"], orient="row")
    expected = statistics.fmean(
        len(order.intersection(pages.get(item, [])[:10])) / min(10, len(order) - 1)
        for order in orders
        for item in order.intersection(scored_items)
    )
    result = metrics.compute_page_metrics(build_lists(pages), lines, pl.Series(scored_items))
    assert metrics.compute_mean(result, "recall") == pytest.approx(expected)


def test_paired_difference_pairs_rows_by_user():
    first = pl.DataFrame({"user": [1, 2, 3], "weight": 1, "recall": [0.5, 0.25, 1.0]})
    second = pl.DataFrame({"user": [3, 2, 1], "weight": 1, "recall": [0.5, 0.25, 0.25]})
    expected = (0.25, statistics.stdev([0.25, 0, 0.5]) / math.sqrt(3))
    assert metrics.compute_paired_difference(first, second, "recall") == pytest.approx(expected)
