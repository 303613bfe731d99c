"""Limits on what a few customers can change: the time that ages count from, and the counts over orders.

A customer is a user, or one order of a guest, and is identified by a 64-bit hash.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from grms_luigi import ingestion
from grms_luigi.ingestion.settings import EventType
from grms_luigi.ingestion.statistics import IngestionStatistics
from grms_luigi.kernels.csr import Array, expand_row_indices
from grms_luigi.kernels.grouping import count_by_key, factorize_hashes, merge_duplicate_entries
from grms_luigi.mapreduce.block import Block
from grms_luigi.model.setting_groups import SECONDS_PER_DAY
from grms_luigi.model.vocabulary import factorize_ids

MAX_LATE_CUSTOMERS = 100
MIN_GAP_SECONDS = SECONDS_PER_DAY
GAP_BASELINE_CUSTOMERS = 12  # at a steady rate, one gap exceeds the sum of the n before it with probability 2^-n
LATEST_CUSTOMER_COUNT = 200  # also covers the customers with a time past `last_time`, who are dropped after merging
LATEST_ROW_FACTOR = 32  # the growth of the number of rows that are searched for those customers
MAX_CUSTOMER_ORDERS = 30  # in one window
MAX_CUSTOMER_ITEM_ORDERS = 5  # of one item, in one window
MAX_CUSTOMER_PERIOD_PAIRS = 200  # in one window, that count towards the length of the forecast's period
ORDER_WINDOW_SECONDS = 30 * SECONDS_PER_DAY
_USER_SEED, _GUEST_SEED, _PLACEHOLDER_SEED = range(3)


def hash_customers(rows: pl.DataFrame, statistics: IngestionStatistics) -> pl.Series:
    """Return the customer of each row of a batch. Ids are not normalized yet, so 7 and 7.0 get one hash."""

    def hash_ids(role: str, seed: int) -> pl.Series:
        has_float_ids = statistics.float_formatted_id_counts.get(role)
        return (ingestion.strip_float_suffix(rows[role]) if has_float_ids else rows[role]).hash(seed)

    customers = hash_ids("user", _USER_SEED)
    if rows["user"].has_nulls():
        guests = hash_ids("order", _GUEST_SEED) if "order" in rows else rows["time"].hash(_GUEST_SEED)
        customers = customers.zip_with(rows["user"].is_not_null(), guests)
    return customers.alias("customer")


def separate_guest_orders(rows: pl.DataFrame, guest_user_ids: list[str]) -> pl.DataFrame:
    """Make each order of the guests' placeholder id a customer of its own."""
    placeholders = ingestion.strip_float_suffix(pl.Series(guest_user_ids)).hash(_USER_SEED)
    is_guest = pl.col("customer").is_in(placeholders.implode())
    return rows.with_columns(
        customer=pl.when(is_guest).then(pl.col("order").hash(_PLACEHOLDER_SEED)).otherwise("customer")
    )


@dataclass(frozen=True, eq=False)
class LatestCustomers(Block):
    """The LATEST_CUSTOMER_COUNT customers of one batch who purchased last, as `customer` and `time`."""

    rows: pl.DataFrame

    @classmethod
    def from_batch(cls, rows: pl.DataFrame, statistics: IngestionStatistics) -> Self:
        rows = rows.select(name for name in ("user", "order", "time", "event_type") if name in rows)
        if "event_type" in rows:
            rows = rows.filter(pl.col("event_type").fill_null(EventType.PURCHASE.value) == EventType.PURCHASE.value)
        row_count = LATEST_CUSTOMER_COUNT
        while True:  # grouping every row by customer would cost as much as the rest of the mapper
            row_count *= LATEST_ROW_FACTOR
            latest_rows = rows.filter(pl.col("time") >= pl.col("time").top_k(row_count).min())
            customers = _select_latest(latest_rows.select(hash_customers(latest_rows, statistics), "time"))
            if len(customers) == LATEST_CUSTOMER_COUNT or row_count >= len(rows):
                return cls(customers)


def _select_latest(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.group_by("customer").max().sort("time", descending=True).head(LATEST_CUSTOMER_COUNT)


def compute_end_time(blocks: Iterable[LatestCustomers], statistics: IngestionStatistics) -> int | None:
    """Return the time that ages count from: that of the last purchase, unless a few customers follow a long gap.

    A gap is long if, for each customer after it, GAP_BASELINE_CUSTOMERS would have purchased at the rate before it.
    """
    last_time = statistics.last_time
    if last_time is None or not statistics.has_timestamps:
        return last_time
    times = _select_latest(pl.concat(block.rows for block in blocks))["time"]
    times = times.filter(times <= last_time)
    for late_count in range(min(MAX_LATE_CUSTOMERS, len(times) - GAP_BASELINE_CUSTOMERS - 1), 0, -1):
        gap_seconds = times[late_count - 1] - times[late_count]
        baseline_seconds = times[late_count] - times[late_count + GAP_BASELINE_CUSTOMERS]
        if gap_seconds > max(MIN_GAP_SECONDS, late_count * baseline_seconds):
            return int(times[late_count])
    return last_time


def factorize_orders(rows: pl.DataFrame) -> tuple[pl.DataFrame, Array]:
    """Return the distinct orders as `id` and the index of their `customer`, and each row's index in that frame."""
    order_ids, order_indices = factorize_ids(rows["order"])
    customer_indices, first_rows = factorize_hashes(rows["customer"].to_numpy())
    shape = (len(order_ids), len(first_rows))
    offsets, customers, row_indices = merge_duplicate_entries(order_indices, customer_indices, shape)
    return pl.DataFrame({"id": order_ids["id"].gather(expand_row_indices(offsets)), "customer": customers}), row_indices


def select_excess_orders(ages_by_order: dict[str, int], max_count: int) -> list[str]:
    """Return the orders past the newest `max_count` of each window. This is `find_excess` for one group."""
    orders_by_window = defaultdict(list)
    for order in sorted(ages_by_order, key=lambda order: (ages_by_order[order], order)):
        orders_by_window[ages_by_order[order] // ORDER_WINDOW_SECONDS].append(order)
    return [order for orders in orders_by_window.values() for order in orders[max_count:]]


def find_excess(groups: Array, age_seconds: Array, max_count: int) -> Array:
    """Return a mask of the elements past the newest `max_count` of their group and window. Ties keep the first."""
    is_large = count_by_key(groups, int(groups.max(initial=0)) + 1) > max_count
    indices = np.flatnonzero(is_large.take(groups))
    rows = pl.DataFrame({"index": indices, "group": groups[indices], "age": age_seconds[indices]})
    rows = rows.with_columns(window=pl.col("age") // ORDER_WINDOW_SECONDS).sort("group", "age", "index")
    keys = pl.col("group", "window")
    excess_rows = rows.filter(pl.all_horizontal(keys == keys.shift(max_count)))
    is_excess = np.zeros(len(groups), bool)
    is_excess[excess_rows["index"].to_numpy()] = True
    return is_excess
