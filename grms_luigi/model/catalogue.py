"""The per-item statistics of the log. Every step after the first has the catalogue as side data."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, Self

import numpy as np
import polars as pl

from grms_luigi import ingestion
from grms_luigi.ingestion.settings import EventType
from grms_luigi.ingestion.statistics import IngestionStatistics
from grms_luigi.ingestion.time_buckets import TIME_BUCKET_SECONDS
from grms_luigi.kernels.csr import Array, make_readonly, split_by_size
from grms_luigi.kernels.grouping import count_by_key, sum_by_key
from grms_luigi.mapreduce.block import Block
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.part_file import read_parts
from grms_luigi.model.baskets import Baskets
from grms_luigi.model.customers import MAX_CUSTOMER_PERIOD_PAIRS, find_excess
from grms_luigi.model.fees import detect_fees
from grms_luigi.model.similarity.measures import BasketType
from grms_luigi.model.vocabulary import encode_ids

SECONDS_PER_HOUR = 3600
MERGE_BATCH_SIZE = 16  # blocks are never merged all at once, because each can be as long as the catalogue
MAX_DISPLAY_BATCH_ENTRIES = 4_000_000
MAX_USER_REPURCHASES = 10  # that one user adds to an item's count
_LOG_PRICE_SCALE = 10**9  # sums of integers do not depend on the order of the rows
_LABEL_COLUMNS = ("name", "brand")
_SUM_COLUMNS = ("rows", "log_price_sum", "price_count")
_SALES_SCHEMA = dict.fromkeys(("item", *_LABEL_COLUMNS), pl.String) | dict.fromkeys((*_SUM_COLUMNS, "time"), pl.Int64)
_COUNT_COLUMNS = ("user_support", "user_pairs", "order_support", "order_pairs", "repurchases", "browsing_users")
_COUNTS_SCHEMA = {"id": pl.String} | dict.fromkeys((*_COUNT_COLUMNS, "age_seconds"), pl.Int64)
_HISTOGRAM_SCHEMA = {"name": pl.String, "value": pl.Int64, "count": pl.Int64}


def _build_histogram(name: str, values: Array) -> pl.DataFrame:
    counts = count_by_key(values.astype(np.uint32), int(values.max(initial=0)) + 1)
    distinct_values = np.flatnonzero(counts)
    columns = {"name": [name] * len(distinct_values), "value": distinct_values, "count": counts[distinct_values]}
    return pl.DataFrame(columns, _HISTOGRAM_SCHEMA)


def _sum_frames(frames: Iterable[pl.DataFrame], *keys: str) -> pl.DataFrame:
    rows = pl.concat(frames)
    return rows.group_by(keys).sum() if len(rows) else rows


def _sum_sales(sales: pl.DataFrame) -> pl.DataFrame:
    """Sum by item, name, brand and time bucket. Only the whole log shows which time buckets are outliers."""
    no_sales = pl.DataFrame(schema=_SALES_SCHEMA)
    if not len(sales):
        return no_sales
    filled_names = [column.name for column in sales if column.count()]  # each further column slows the grouping
    keys = [pl.col("item"), *(pl.col(name) for name in _LABEL_COLUMNS if name in filled_names)]
    aggregates = [pl.sum(name) for name in _SUM_COLUMNS if name in filled_names]
    if "time" in filled_names:
        keys.append((pl.col("time") // TIME_BUCKET_SECONDS).alias("time_bucket"))
        aggregates.append(pl.max("time"))
    summed = sales.group_by(keys).agg(aggregates).drop("time_bucket", strict=False)
    return pl.concat([no_sales, summed], how="diagonal")


def _summarize_sales(sales: pl.DataFrame, id_column: str) -> pl.DataFrame:
    """Return each id's row count, time of last sale, geometric mean price, and most frequent name and brand."""
    price = (pl.sum("log_price_sum") / pl.sum("price_count") / _LOG_PRICE_SCALE).exp().round_sig_figs(7).fill_nan(None)
    summary = sales.group_by(id=id_column).agg(pl.sum("rows"), last_sold=pl.max("time"), price=price)
    for label in _LABEL_COLUMNS:
        counts = sales.drop_nulls(label).group_by(label, id=id_column).agg(pl.sum("rows"))
        most_frequent = counts.sort("rows", label, descending=[True, False]).unique("id", keep="first")
        summary = summary.join(most_frequent.drop("rows"), "id", "left")
    return summary


@dataclass(frozen=True, eq=False)
class ItemStatistics(Block):
    """Additive statistics of a part of the log. Their sum becomes the catalogue."""

    sales: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_SALES_SCHEMA))
    item_counts: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_COUNTS_SCHEMA))
    histograms: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_HISTOGRAM_SCHEMA))
    totals: dict[str, int] = field(default_factory=dict)  # the keys are stored in run summaries
    ingestion_json: Any = field(default_factory=lambda: IngestionStatistics().to_json())
    end_time: int | None = None  # set in one block only

    @property
    def ingestion_statistics(self) -> IngestionStatistics:
        return IngestionStatistics.from_json(self.ingestion_json)

    @classmethod
    def from_batch(
        cls, rows: pl.DataFrame, statistics: IngestionStatistics, *, count_sales: bool, track_last_sale: bool
    ) -> Self:
        """Collect the items' attributes and, if requested, their sales, including sales to guests."""
        labels = [name for name in _LABEL_COLUMNS if name in rows]
        if not (labels or "price" in rows or count_sales or track_last_sale):
            return cls(ingestion_json=statistics.to_json())
        is_sale = pl.col("count") > 0
        if "event_type" in rows:
            is_sale &= pl.col("event_type") == EventType.PURCHASE.value
        values = {"rows": is_sale}
        if track_last_sale:
            values["time"] = pl.when(is_sale).then("time")
        if "price" in rows:
            values["log_price_sum"] = (pl.col("price").log() * _LOG_PRICE_SCALE).round()
            values["price_count"] = pl.col("price").is_not_null()
        sales = rows.select("item", *labels, **{name: value.cast(pl.Int64) for name, value in values.items()})
        return cls(_sum_sales(sales), ingestion_json=statistics.to_json())

    @classmethod
    def from_excluded_users(cls, row_user_ids: pl.Series, excluded_ids: pl.Series, row_count: int) -> Self:
        """Record which of `excluded_ids` have rows. It stores their indices, because their ids must not be stored."""
        is_matched = ingestion.strip_float_suffix(excluded_ids).is_in(
            ingestion.strip_float_suffix(row_user_ids.drop_nulls().unique()).implode()
        )
        histogram = _build_histogram("excluded users", is_matched.arg_true().to_numpy())
        return cls(histograms=histogram, totals={"excluded_rows": row_count})

    @classmethod
    def from_baskets(cls, baskets: Baskets) -> Self:
        """Count the baskets that hold each item, and sum their sizes: the pairs that step 2 visits for that item."""
        offsets, items = baskets.get_purchases()
        sizes = np.diff(offsets)
        item_count = len(baskets.item_ids)
        basket_type = baskets.basket_type
        counts = dict.fromkeys(_COUNT_COLUMNS, np.zeros(item_count))
        counts[f"{basket_type}_support"] = count_by_key(items, item_count)
        counts[f"{basket_type}_pairs"] = sum_by_key(items, item_count, np.repeat(sizes.astype(float), sizes))
        histograms = [_build_histogram(f"{basket_type} sizes", sizes)]
        counts["age_seconds"] = np.zeros(item_count, np.uint32)
        if baskets.max_age_seconds is not None:
            ages = baskets.get_first_purchase_ages()
            np.maximum.at(counts["age_seconds"], items, ages)
            is_excess = find_excess(baskets.get_customers().repeat(sizes), ages, MAX_CUSTOMER_PERIOD_PAIRS)
            histograms.append(_build_histogram(f"{basket_type} hours", ages[~is_excess] // SECONDS_PER_HOUR))
        totals = {
            f"{basket_type}s": int(np.count_nonzero(sizes)),
            f"{basket_type}_pairs": len(items),
            f"{basket_type}s_left_out": baskets.oversized_basket_count,
        }
        if basket_type == BasketType.USER:
            browsed_items = baskets.items[:0] if baskets.is_browsed is None else baskets.items[baskets.is_browsed]
            counts["browsing_users"] = count_by_key(browsed_items, item_count)
            if baskets.event_counts is not None:
                repurchases = (baskets.event_counts - 1.0).clip(max=MAX_USER_REPURCHASES) * (baskets.counts > 0)
                counts["repurchases"] = sum_by_key(baskets.items, item_count, repurchases)
            has_integer_counts = baskets.counts.dtype.kind == "u"
            totals["fractional_pairs"] = 0 if has_integer_counts else int(np.count_nonzero(baskets.counts % 1))
            totals["looked_pairs"] = len(browsed_items)
            totals["returned_pairs"] = len(baskets.items) - len(items) - len(browsed_items)
        item_counts = baskets.item_ids.with_columns(**{name: array.astype(np.int64) for name, array in counts.items()})
        return cls(item_counts=item_counts, histograms=pl.concat(histograms), totals=totals)

    @classmethod
    def merge_blocks(cls, blocks: Iterable[Self]) -> Self:
        merged = cls()
        for batch in batched(blocks, MERGE_BATCH_SIZE, strict=False):
            parts = [*batch, merged]
            totals: Counter[str] = Counter()
            for part in parts:
                totals.update(part.totals)
            item_counts = pl.concat(part.item_counts for part in parts)
            merged = cls(
                sales=_sum_sales(pl.concat(part.sales for part in parts)),
                item_counts=item_counts.group_by("id").agg(pl.sum(*_COUNT_COLUMNS), pl.max("age_seconds")),
                histograms=_sum_frames((part.histograms for part in parts), "name", "value"),
                totals=dict(totals),
                ingestion_json=IngestionStatistics.merge(part.ingestion_statistics for part in parts).to_json(),
                end_time=max((part.end_time for part in parts if part.end_time is not None), default=None),
            )
        return merged


@dataclass(frozen=True, eq=False)
class Catalogue(Block):
    """Every purchased or browsed item. Its row is its index everywhere: by descending support, then by id.

    That is also the order in which ties between scores are broken.
    """

    items: pl.DataFrame  # id, name, brand, price, last_sold, is_fee, `_COUNT_COLUMNS`, first sale's age_seconds
    variants: pl.DataFrame  # if variants are merged: the log's ids, with parent, name and rows
    histograms: pl.DataFrame  # of the baskets' sizes, and of the hours since each first purchase
    totals: dict[str, int]
    ingestion_json: Any
    end_time: int | None  # ages count from this time

    @classmethod
    def from_statistics(cls, statistics: ItemStatistics, parents: pl.DataFrame) -> Self:
        """Build the catalogue from the whole log's statistics. `parents` has `id` and `parent`."""
        sales = ingestion.finalize_rows(statistics.sales, statistics.ingestion_statistics)
        sales = sales.join(parents.rename({"id": "item"}), "item", "left")
        sales = sales.with_columns(parent=pl.coalesce("parent", "item"))
        items = statistics.item_counts.filter(pl.sum_horizontal("user_support", "order_support", "browsing_users") > 0)
        items = items.join(_summarize_sales(sales, "parent").drop("rows"), "id", "left")
        support_column = "user_support" if statistics.totals.get("users") else "order_support"
        items = items.sort(support_column, "id", descending=[True, False]).rechunk()
        items = items.with_columns(is_fee=detect_fees(items))

        variant_sales = sales if len(parents) else sales.clear()
        variant_parents = variant_sales.select("parent", id="item").unique()
        variants = _summarize_sales(variant_sales, "item").join(variant_parents, "id").sort("id")
        histograms = statistics.histograms.sort("name", "value")
        return cls(items, variants, histograms, statistics.totals, statistics.ingestion_json, statistics.end_time)

    @classmethod
    def read(cls, output: JobOutput) -> Self:
        return next(read_parts(output.list_parts()))

    def __len__(self) -> int:
        return len(self.items)

    @property
    def ids(self) -> pl.Series:
        return self.items["id"]

    @property
    def ingestion_statistics(self) -> IngestionStatistics:
        return IngestionStatistics.from_json(self.ingestion_json)

    @property
    def primary_basket_type(self) -> BasketType:
        """The basket type that defines popularity."""
        return BasketType.USER if self.totals.get("users") else BasketType.ORDER

    @property
    def trend_basket_type(self) -> BasketType:
        """The basket type with more purchases. Orders also hold guests' purchases and repurchases."""
        if self.totals.get("order_pairs", 0) > self.totals.get("user_pairs", 0):
            return BasketType.ORDER
        return BasketType.USER

    def get_support(self, basket_type: str) -> Array:
        """Return the number of users, or orders, that hold each item."""
        return make_readonly(self.items[f"{basket_type}_support"].to_numpy())

    def get_pair_estimates(self, basket_type: str) -> Array:
        """Return the total size of the baskets that hold each item, which bounds the length of its row."""
        return self.items[f"{basket_type}_pairs"].to_numpy()

    def get_histogram(self, name: str) -> tuple[Array, Array]:
        """Return the distinct values in ascending order, and the count of each."""
        rows = self.histograms.filter(name=name)
        return rows["value"].to_numpy(), rows["count"].to_numpy()

    def encode_ids(self, ids: pl.DataFrame) -> Array:
        """Return the index of each `id`, or UNKNOWN_INDEX for an item that was only returned."""
        return encode_ids(self.items, ids)

    def match_items(self, item_id: str | None) -> Array:
        """Return a mask of the item with `item_id`, or of every item for None."""
        return np.ones(len(self), bool) if item_id is None else (self.ids == item_id).to_numpy()

    def split_items(self, item_id: str | None, sizes: Array) -> list[Array]:
        """Return the matching items in id order, in batches that are small enough to display."""
        order = self.ids.arg_sort().to_numpy()
        items = order[self.match_items(item_id)[order]]
        return [items[start:stop] for start, stop in split_by_size(sizes[items], MAX_DISPLAY_BATCH_ENTRIES)]

    def to_diagonal_entries(self, basket_type: str) -> pl.DataFrame:
        """Return each item's co-occurrence with itself, as `key`, `id` and `value`."""
        support = pl.col(f"{basket_type}_support")
        return self.items.filter(support > 0).select(key="id", id="id", value=support)
