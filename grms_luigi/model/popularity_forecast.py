"""Each item's expected share of the next new buyers, or of the next orders' lines.

The forecast mixes the item's past shares under eight half-lives, in the proportions that best predicted the last
period. A period is the time in which the newest tenth of the (basket, item) pairs were first purchased. Ages are
measured in periods, so a fast shop and a slow one share the same constants. One customer's pairs count as at most
MAX_CUSTOMER_SHARE of a period.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, locate_row_entries
from grms_luigi.kernels.grouping import add_table_rows
from grms_luigi.mapreduce.block import Block
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.part_file import read_parts
from grms_luigi.model.baskets import Baskets
from grms_luigi.model.catalogue import SECONDS_PER_HOUR, Catalogue

SCORE_SCALE = 1_000_000  # under `auto`, scores are in millionths
HALF_LIFE_PERIODS = np.array([0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 4, np.inf])
PERIOD_QUANTILE_COUNT = 10  # a period holds the newest 1/10 of the first purchases
TICKS_PER_PERIOD = 64
MAX_AGE_TICKS = 4095
FIXED_POINT_SCALE = 2**30  # decayed counts are integers, so that their sum is the same in any order
MIN_EVIDENCE_RATIO = 0.5  # of the decayed count that the last period's purchases would have at a steady rate
MAX_CUSTOMER_SHARE = 0.005  # of a period's pairs
MIN_CUSTOMER_PAIR_LIMIT = 50
WEIGHT_STEP_COUNT = 256  # weights are rounded up to a step, so that there are few distinct ones
EM_ITERATION_COUNT = 50
EM_EPSILON = 1e-15  # prevents a division by zero
MIN_POPULARITY = 1e-6  # keeps every sold item's popularity positive


def compute_period_seconds(catalogue: Catalogue, basket_type: str) -> int:
    """Return the length of a period, rounded up to whole hours."""
    hours, counts = catalogue.get_histogram(f"{basket_type} hours")
    if not len(hours):
        return SECONDS_PER_HOUR
    quantile_index = np.searchsorted(PERIOD_QUANTILE_COUNT * counts.cumsum(), counts.sum())
    return SECONDS_PER_HOUR * (int(hours[quantile_index]) + 1)


@dataclass(frozen=True, eq=False)
class PurchaseAges(Block):
    """For each (basket, item) pair of one `weight`: the item, and the age of its first purchase in ticks."""

    items: Array
    age_ticks: Array
    weight: float = 1.0

    @classmethod
    def partition_by_weight(cls, baskets: Baskets, catalogue: Catalogue) -> Iterator[Self]:
        period_seconds = compute_period_seconds(catalogue, baskets.basket_type)
        age_ticks = baskets.get_first_purchase_ages().astype(np.int64) * TICKS_PER_PERIOD // period_seconds
        age_ticks = age_ticks.clip(max=MAX_AGE_TICKS).astype(np.uint16)
        offsets, local_items = baskets.get_purchases()
        items = catalogue.encode_ids(baskets.item_ids).take(local_items)
        pair_count = catalogue.totals[f"{baskets.basket_type}_pairs"]
        reduced = find_reduced_weights(baskets.get_customers(), offsets, age_ticks // TICKS_PER_PERIOD, pair_count)
        for weight, entries in reduced.group_by("weight").agg("entry").iter_rows():
            yield cls(items[entries], age_ticks[entries], weight)
        if len(reduced):
            items = np.delete(items, reduced["entry"].to_numpy())
            age_ticks = np.delete(age_ticks, reduced["entry"].to_numpy())
        yield cls(items, age_ticks)


def find_reduced_weights(customers: Array, offsets: Array, periods: Array, log_pair_count: int) -> pl.DataFrame:
    """Return each `entry` with a `weight` below 1: a customer's entries of one period share a limited total."""
    max_pair_count = max(MIN_CUSTOMER_PAIR_LIMIT, MAX_CUSTOMER_SHARE * (log_pair_count / PERIOD_QUANTILE_COUNT))
    sizes = np.diff(offsets)
    may_exceed = (np.bincount(customers, sizes) > max_pair_count).take(customers)
    _, entries = locate_row_entries(offsets, np.flatnonzero(may_exceed))
    entry_customers = customers[may_exceed].repeat(sizes[may_exceed])
    pairs = pl.DataFrame({"entry": entries, "customer": entry_customers, "period": periods[entries]})
    weight_steps = (WEIGHT_STEP_COUNT * max_pair_count / pl.len().over("customer", "period")).ceil()
    return pairs.select("entry", weight=weight_steps / WEIGHT_STEP_COUNT).filter(pl.col("weight") < 1)


def _sum_decayed_counts(age_blocks: Iterable[PurchaseAges], item_count: int) -> list[Array]:
    """Return each item's decayed count under each half-life: now, and as it was one period ago."""
    ages = np.arange(MAX_AGE_TICKS + 1)[:, None] / TICKS_PER_PERIOD
    current_decay = 0.5 ** (ages / HALF_LIFE_PERIODS)
    previous_decay = 0.5 ** ((ages - 1).clip(0) / HALF_LIFE_PERIODS) * (ages >= 1)
    decay_table = np.rint(FIXED_POINT_SCALE * np.hstack([current_decay, previous_decay])).astype(np.int64)
    sums = np.zeros((item_count, decay_table.shape[1]), np.int64)
    for block in age_blocks:
        add_table_rows(block.items, block.age_ticks, (block.weight * decay_table).astype(np.int64), sums)
    return np.split(sums, 2, axis=1)


def _fit_mixture(current_counts: Array, previous_counts: Array) -> Array:
    """Return the half-lives' proportions that best predict the last period, by expectation-maximization."""
    # The last half-life is infinite, so its column holds plain counts. An item with no earlier sale is unpredictable.
    new_counts = (current_counts[:, -1] - previous_counts[:, -1]) * (previous_counts[:, -1] > 0)
    items = np.flatnonzero(new_counts)
    if not len(items):
        return np.isinf(HALF_LIFE_PERIODS).astype(float)
    predicted = previous_counts[items] / previous_counts.sum(axis=0).clip(1)
    observed = new_counts[items] / new_counts.sum()
    mixture = np.full(len(HALF_LIFE_PERIODS), 1 / len(HALF_LIFE_PERIODS))
    for _ in range(EM_ITERATION_COUNT):
        mixed_prediction = np.einsum("ih,h->i", predicted, mixture)
        mixture *= np.einsum("ih,i->h", predicted, observed / (mixed_prediction + EM_EPSILON))
    return mixture


def _compute_shares(current_counts: Array, previous_counts: Array) -> Array:
    """Return each item's share under each half-life. One with too little evidence shrinks to the next longer one's."""
    totals = current_counts.sum(axis=0)
    period_total = totals[-1] - previous_counts[:, -1].sum()
    shares = current_counts / totals.clip(1)
    for index, half_life in reversed(list(enumerate(HALF_LIFE_PERIODS[:-1]))):
        steady_total = period_total * half_life / np.log(2) * (1 - 0.5 ** (1 / half_life))
        evidence = totals[index] / max(1, MIN_EVIDENCE_RATIO * steady_total)
        if evidence < 1:
            shares[:, index] = evidence * shares[:, index] + (1 - evidence) * shares[:, index + 1]
    return shares


@dataclass(frozen=True, eq=False)
class ForecastShares(Block):
    """The stored forecast for one basket type. The shares add up to 1."""

    basket_type: str
    shares: Array

    @classmethod
    def fit(cls, basket_type: str, age_blocks: Iterable[PurchaseAges], item_count: int) -> Self:
        current_counts, previous_counts = _sum_decayed_counts(age_blocks, item_count)
        mixture = _fit_mixture(current_counts, previous_counts)
        shares = np.einsum("ih,h->i", _compute_shares(current_counts, previous_counts), mixture)
        return cls(basket_type, shares.astype(np.float32))


@dataclass(frozen=True, eq=False)
class PopularityForecast:
    """Each item's forecast and all-time share. Both are scaled so that the average sold item has 1."""

    forecast_share: Array
    historical_share: Array
    sold_item_count: int
    mean_support: float

    @classmethod
    def from_shares(cls, shares: Array, item_support: Array) -> Self:
        sold_item_count = max(1, int(np.count_nonzero(item_support)))
        mean_support = max(1, int(item_support.sum())) / sold_item_count
        forecast_share = shares.astype(np.float64) * sold_item_count
        return cls(forecast_share, item_support / mean_support, sold_item_count, mean_support)

    @classmethod
    def read(cls, output: JobOutput, catalogue: Catalogue, basket_type: str) -> Self | None:
        """Return the forecast for `basket_type`, or None for a log without timestamps."""
        for block in read_parts(output.list_parts()):
            if block.basket_type == basket_type:
                return cls.from_shares(block.shares, catalogue.get_support(basket_type))
        return None

    def compute_popularity(self) -> Array:
        """Return the forecast in millionths: positive for every sold item, and zero for the others."""
        scaled_shares = self.forecast_share * (SCORE_SCALE / self.sold_item_count)
        return np.maximum(scaled_shares, MIN_POPULARITY) * (self.historical_share > 0)
