"""What one order, or one customer, can change for everyone else."""

import random
from functools import cache

import polars as pl
import pytest

import grms_luigi
from support.random_logs import (
    START_TIME,
    assert_matches_reference,
    assert_rows_close,
    generate_irregular_log,
    query_published_tables,
    run_recommender,
)
from support.reference import SECONDS_PER_DAY, ReferenceRecommender, Row
from support.seasonal_log import DAY_COUNT, add_orders, generate_seasonal_log

CUSTOMER = 1000


@cache
def get_large_log():
    return generate_seasonal_log(seed=1)


def recommend_to_others(log):
    return grms_luigi.recommend(log, threads=1).filter(pl.col("uid") != CUSTOMER)


@cache
def get_baseline_lists():
    return recommend_to_others(get_large_log())


@pytest.mark.parametrize(
    ("order_count", "line_count", "item_count", "day_range"),
    [
        pytest.param(1, 20, 20, (-DAY_COUNT, 7), id="order"),
        pytest.param(1, 1, 1, (30, 85), id="late_line"),
        pytest.param(1, 200, 200, (7, 85), id="late_large_order"),
        pytest.param(4000, 3, 10, (-7, 0), id="burst_of_few_items"),
        pytest.param(300, 20, 3800, (-7, 0), id="burst_of_any_items"),
    ],
)
def test_added_orders_keep_lists_of_other_customers(order_count, line_count, item_count, day_range):
    generator = random.Random(line_count)
    items = generator.sample(range(3800), item_count)
    orders = [
        (CUSTOMER, generator.sample(items, line_count), generator.uniform(*day_range)) for _ in range(order_count)
    ]
    before = get_baseline_lists()
    after = recommend_to_others(add_orders(get_large_log(), orders))
    assert len(before.join(after, ["uid", "gid"])) / len(before) >= 0.95
    top_row_counts = [lists.filter(pl.col("gid").is_in(items), pos=1).height for lists in (before, after)]
    assert top_row_counts[1] - top_row_counts[0] <= 0.01 * before["uid"].n_unique()


def generate_small_log():
    """Return a log of 80 users, with one order every two hours for 20 days."""
    generator = random.Random(3)
    return [
        Row(f"u{order % 80}", f"i{item}", 1, START_TIME + 7200 * order, f"o{order}")
        for order in range(240)
        for item in generator.sample(range(30), 3)
    ]


SMALL_LOG = generate_small_log()
SMALL_LOG_END = SMALL_LOG[-1].time


@pytest.mark.parametrize("late_days", [7, 85])
@pytest.mark.parametrize("overrides", [{"history": 5}, {"sold_within": 1}, {"half_life": 3}], ids=str)
def test_time_settings_ignore_gap_before_late_order(overrides, late_days):
    late_row = Row("late", "unique", 1, SMALL_LOG_END + late_days * SECONDS_PER_DAY, "late")
    actual = assert_matches_reference([*SMALL_LOG, late_row], **overrides)
    assert actual.drop("because").equals(run_recommender(SMALL_LOG, **overrides))


def test_history_counts_from_last_order_once_sales_resume():
    resumed_rows = [row._replace(user=f"new {row.order}", time=row.time + 80 * SECONDS_PER_DAY) for row in SMALL_LOG]
    assert run_recommender(SMALL_LOG + resumed_rows, history=30)["uid"].str.starts_with("new").all()


def generate_burst(order_count, user="burst"):
    """Return orders of two items at the small log's end."""
    return [
        Row(user, item, 1, SMALL_LOG_END - min(order, 10), f"b{order}")
        for order in range(order_count)
        for item in ("slow", "i0")
    ]


def query_shared_tables(log, **overrides):
    return query_published_tables(
        log,
        {"similarity": "auto"} | overrides,
        "select gid, other, exp from results_similar order by gid, pos",
        "select uid, gid, exp from results_again where uid != 'burst' order by uid, pos",
        "select max(exp) from results_again",
    )


def test_long_burst_changes_shared_tables_no_more_than_short_burst():
    log = [*SMALL_LOG, Row("u1", "slow", 1, START_TIME, "first")]
    expected_pages, expected_repurchases, _ = query_shared_tables(log + generate_burst(11), threads=1)
    pages, repurchases, [(max_score,)] = query_shared_tables(log + generate_burst(8000), threads=3)
    assert pages == expected_pages
    assert repurchases == expected_repurchases
    assert max_score == 100_000_000


@pytest.mark.parametrize(("user", "expected"), [("burst", 5), (None, 40), ("0", 40)])
def test_order_counts_limit_users_but_not_guests(user, expected):
    log = [row._replace(user=f"1{row.user[1:]}00") for row in SMALL_LOG] + generate_burst(40, user)
    [rows] = query_published_tables(log, {}, "select other, exp from results_similar where gid = 'slow'")
    assert rows == [("i0", expected)]


def test_limits_match_reference_for_any_row_order_and_resources():
    log = generate_irregular_log()
    overrides = {"similarity": "auto", "basket": "order", "repeat_items": "all"}
    actual = run_recommender(log, threads=1, **overrides)
    assert_rows_close(actual.rows(), ReferenceRecommender(log, **overrides).compute_lists())
    assert run_recommender(log[::-1], threads=3, memory="1M", **overrides).equals(actual)
