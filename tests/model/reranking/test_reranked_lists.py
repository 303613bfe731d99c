"""The reranker in whole runs."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest

from support.in_process import run_cli
from support.loyal_shop import build_products, count_hits, generate_log


def build_lists(log, *flags, products=None):
    """Return the lists and the summary."""
    log.write_csv("log.csv")
    (build_products() if products is None else products).write_csv("products.csv")
    summary = run_cli("run", "log.csv", "--products", "products.csv", "--output", "lists.parquet", "--force", *flags)
    return pl.read_parquet("lists.parquet"), summary


def test_auto_improves_lists_of_shop_with_brand_loyalty():
    log, future = generate_log()
    reranked, summary = build_lists(log)
    formula, formula_summary = build_lists(log, "--rerank", "off")
    assert count_hits(reranked, future) > 1.2 * count_hits(formula, future)
    assert re.search(r"Reranked the users' lists .* strength\. On held-out periods: Recall@20 \+\d", summary)
    assert "erank" not in formula_summary.replace(str(Path.cwd()), "")


@pytest.mark.parametrize(
    ("shop", "reason"),
    [
        ({"loyalty": 0}, "it showed no clear gain on held-out periods"),
        ({"user_count": 99}, "it needs 100 users"),
    ],
    ids=["no_pattern", "few_users"],
)
def test_auto_keeps_formula_without_evidence(shop, reason):
    log, _ = generate_log(**shop)
    lists, summary = build_lists(log)
    assert reason in summary
    assert lists.equals(build_lists(log, "--rerank", "off")[0])


def test_auto_keeps_formula_below_100_training_lists():
    log, _ = generate_log()
    log = log.filter((pl.col("time") == pl.col("time").min().over("user")) | pl.col("user").str.ends_with("00"))
    assert re.search(r"the log gives \d training lists, of 100 needed", build_lists(log)[1])


def test_on_notes_log_without_times():
    log, _ = generate_log()
    assert "rerank=on does not apply to the users' lists" in build_lists(log.drop("time"), "--rerank", "on")[1]


def test_reranked_rows_ignore_row_order_threads_and_memory():
    log, _ = generate_log()
    expected, _ = build_lists(log, "--threads", 1)
    shuffled_log = log.sample(fraction=1, shuffle=True, seed=1)
    assert build_lists(shuffled_log, "--threads", 3, "--memory", "2M", "--workdir", "other")[0].equals(expected)


def test_rules_apply_after_reranking_without_new_fit():
    log, _ = generate_log()
    all_lists, _ = build_lists(log, "--top-n", 0)
    products = build_products().with_columns(stock=pl.int_range(pl.len()) % 4)
    lists, summary = build_lists(log, "--per-category", 2, "--top-n", 8, products=products)
    assert re.search(r"PersonalReranker +reused", summary)

    rows = lists.join(products, left_on="gid", right_on="sku")
    assert rows["stock"].min() > 0
    assert rows.group_by("uid", "category").len()["len"].max() == 2
    assert set(rows.group_by("uid").len()["len"]) == {8}
    assert count_hits(lists, log) == 0
    scores = lists.join(all_lists, ["uid", "gid"])  # a score depends on no other candidate
    assert len(scores) > len(lists) / 2
    assert scores["exp"].equals(scores["exp_right"])


def test_reasons_add_up_to_reranked_scores():
    products = build_products().with_columns(boost=1 + pl.int_range(pl.len()) % 2 / 2)
    lists, _ = build_lists(generate_log()[0], products=products)
    for user in ("u1", "u2", "u3"):
        items = json.loads(run_cli("recommend", user, "--json"))["items"]
        assert [item["score"] for item in items] == lists.filter(uid=user)["exp"].to_list()
        assert all(sum(reason["score"] for reason in item["reasons"]) == item["score"] for item in items)


def test_buying_again_learns_restocking_cycle():
    log, future = generate_log(user_count=150, restocked_count=8)
    log.write_csv("log.csv")
    Path("repeat.txt").write_text("i1\n")
    hit_counts = {}
    for mode in ("auto", "off"):
        flags = ("--all", "--top-n", 3, "--half-life", 90, "--repeat-items", "repeat.txt", "--rerank", mode)
        run_cli("run", "log.csv", *flags, "--db", f"sqlite:///{mode}.db")
        with closing(sqlite3.connect(f"{mode}.db")) as connection:
            hit_counts[mode] = count_hits(pl.read_database("select * from results_again", connection), future)
    assert hit_counts["auto"] > 1.5 * hit_counts["off"]
