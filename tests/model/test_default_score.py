"""The regressions and the forecast: against the reference, and in scenarios."""

import polars as pl
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.commands import run_grms
from support.databases import read_table_rows
from support.example import EXAMPLE_PATH, EXAMPLE_ROWS
from support.random_logs import (
    ITEM_LISTS,
    LOGS,
    REGRESSION_SETTINGS,
    RESOURCES,
    START_TIME,
    add_browse_events,
    assert_rows_close,
    generate_log,
    generate_sparse_log,
    query_published_tables,
    run_recommender,
)
from support.reference import SECONDS_PER_DAY, Event, ReferenceRecommender, Row


def build_purchase(user, item, day=0):
    return Row(user, item, 1, START_TIME + day * SECONDS_PER_DAY)


@settings(max_examples=50)
@given(LOGS, st.booleans(), RESOURCES, REGRESSION_SETTINGS)
def test_regression_scores_match_reference(log, has_browse_events, resources, overrides):
    if has_browse_events:
        log = add_browse_events(log)
    reference = ReferenceRecommender(log, **overrides)
    assume(reference.user_purchases and reference.basket_purchases)
    expected = reference.compute_lists()
    assume(expected)
    assert_rows_close(run_recommender(log, **overrides, **resources).rows(), expected)


def test_default_score_matches_reference_with_every_term():
    log = add_browse_events(generate_log(6, users=60, items=50, rows=400))
    overrides = {"similarity": "auto", "repeat_items": "all"}
    assert_rows_close(run_recommender(log, **overrides).rows(), ReferenceRecommender(log, **overrides).compute_lists())


def test_default_score_matches_reference_with_several_tiles():
    log = generate_sparse_log(1, users=300, items=1500, rows=3000)
    overrides = {"similarity": "auto", "neighbours": 8, "top_n": 5}
    expected = ReferenceRecommender(log, **overrides).compute_lists()
    assert_rows_close(run_recommender(log, memory="1M", rerank="off", **overrides).rows(), expected)


@settings(max_examples=8)
@given(LOGS, st.fixed_dictionaries({"top_n": st.sampled_from([3, 20])}, optional={"exclude_items": ITEM_LISTS}))
def test_other_tables_match_reference(log, overrides):
    overrides |= {"similarity": "auto"}
    reference = ReferenceRecommender(log, **overrides)
    assume(reference.compute_lists())
    similar_items, best_sellers, repurchases = query_published_tables(
        log,
        overrides,
        "select gid, other, exp from results_similar order by gid, pos",
        "select '', gid, exp from results_popular order by pos",
        "select uid, gid, exp from results_again order by uid, pos",
    )
    assert_rows_close(similar_items, ReferenceRecommender(log, item_to_item=True, **overrides).compute_similar_items())
    assert_rows_close(best_sellers, [("", *row) for row in reference.compute_best_sellers()])
    assert_rows_close(repurchases, reference.compute_repurchase_lists())


@pytest.mark.parametrize("similarity", ["auto", "blend"])
def test_regression_lists_ignore_row_order_and_resources(similarity):
    log = add_browse_events(generate_log(4, users=300, items=200, rows=4000))
    expected = run_recommender(log, similarity=similarity, threads=1)
    assert run_recommender(log[::-1], similarity=similarity, threads=3, memory="100K").equals(expected)
    assert expected["exp"].dtype.is_integer() == (similarity == "auto")


def test_default_score_recommends_browsed_item_to_visitor():
    log = [Event(*row, "purchase") for row in generate_log(5, users=60, items=50, rows=400)]
    log.append(Event("visitor", "never sold", 1, START_TIME + 14 * SECONDS_PER_DAY, None, "cart"))
    items = run_recommender(log, similarity="auto").filter(uid="visitor")["gid"]
    assert items[0] == "never sold"
    assert len(items) == 20


def test_default_score_prefers_recent_sales_to_larger_old_sales():
    log = [build_purchase(f"u{day}", "old", day) for day in range(100)]
    log += [build_purchase(f"v{day}", "new", 100 + day) for day in range(30)]
    log.append(build_purchase("customer", "odd"))
    assert run_recommender(log, similarity="auto").filter(uid="customer")["gid"].to_list() == ["new", "old"]


@pytest.mark.parametrize("date", [None, "soon"])
def test_auto_uses_raw_counts_without_timestamps(date):
    cells = [line.split() for line in EXAMPLE_PATH.read_text().splitlines()]
    rows = pl.DataFrame(cells, ["user", "item", "count"], orient="row")
    if date:
        rows = rows.with_columns(date=pl.lit(date))
    rows.write_csv("log.csv")
    process = run_grms("run", "log.csv")
    assert read_table_rows() == EXAMPLE_ROWS
    assert "raw counts, since" in process.stdout + process.stderr
    assert "blend" in process.stdout + process.stderr


def test_short_half_life_keeps_list_of_inactive_user():
    log = [build_purchase(user, item) for user, item in ["ax", "ay", "az", "bx", "bz"]]
    log.append(build_purchase("inactive", "x", day=-9000))
    assert run_recommender(log, half_life=7).filter(uid="inactive")["gid"].to_list() == ["z", "y"]


def test_default_score_gives_fees_no_weight():
    log = [build_purchase(f"u{day}", item, day) for day in range(20) for item in ("Postage", "beans")]
    log += [build_purchase(f"v{day}", item, day) for day in range(20) for item in ("spade", "seeds")]
    log += [build_purchase(*pair) for pair in [("a", "spade"), ("a", "Postage"), ("b", "spade"), ("c", "Postage")]]
    lists = run_recommender(log, similarity="auto")
    assert lists.filter(uid="a").drop("uid").equals(lists.filter(uid="b").drop("uid"))
    assert len(lists.filter(uid="c")) == 3
