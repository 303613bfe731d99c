"""Step 1: from the log's rows to the items of each user or order, net of returns.

An item is purchased if its counts add up to more than zero. It is browsed if it has only non-purchase events.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from grms_luigi import ingestion
from grms_luigi.errors import InputError, ResourceLimitError
from grms_luigi.ingestion.settings import EventType
from grms_luigi.ingestion.statistics import IngestionStatistics
from grms_luigi.kernels.csr import Array, compute_offsets, downcast_counts, expand_row_indices, filter_offsets
from grms_luigi.kernels.grouping import (
    compute_range_by_key,
    count_by_key,
    group_by_key,
    merge_duplicate_entries,
    sum_by_key,
)
from grms_luigi.mapreduce.block import Block
from grms_luigi.model.customers import (
    MAX_CUSTOMER_ITEM_ORDERS,
    MAX_CUSTOMER_ORDERS,
    find_excess,
    hash_customers,
    separate_guest_orders,
)
from grms_luigi.model.interactions import Interactions
from grms_luigi.model.similarity.measures import BasketType
from grms_luigi.model.vocabulary import factorize_ids

MAX_BASKET_SIZE = 20_000  # 400 million pairs
MAX_EXACT_INTEGER = 2**53  # in float64
FRACTION_SCALE = 1e9  # counts add up exactly to nine decimals, so that the order of the rows cannot matter
_ENTRY_FIELDS = ("items", "counts", "min_age_seconds", "max_age_seconds", "event_counts", "is_browsed", "variants")


@dataclass(frozen=True, eq=False)
class InputSplitBlock(Block):
    """A mapper's input: an `InputSplit` as JSON."""

    split: Any


def describe_bucket_hash(bucket_count: int) -> str:
    """Return a text that is equal for two runs only if they partition users alike. polars' hash varies by version."""
    return f"polars {pl.__version__} hash mod {bucket_count}"


@dataclass(frozen=True, eq=False)
class InteractionBlock(Block):
    """One batch's rows for one bucket of users or orders.

    Every bucket gets the whole batch's statistics, even with none of its rows, because the normalization of ids and
    the last timestamp depend on the whole log.
    """

    basket_type: str
    rows: pl.DataFrame
    ingestion_json: Any

    @classmethod
    def partition_rows(
        cls, rows: pl.DataFrame, statistics: IngestionStatistics, basket_type: str, bucket_count: int
    ) -> Iterator[Self]:
        """Yield one block for each bucket, in order. An order holds only purchases, and goes with its customer."""
        id_columns = ("user", "order") if basket_type == BasketType.ORDER else ("user",)
        rows = rows.select(name for name in (*id_columns, "item", "count", "time", "event_type") if name in rows)
        if basket_type == BasketType.ORDER and "event_type" in rows:
            rows = rows.filter(event_type=EventType.PURCHASE.value).drop("event_type")
        rows = _drop_null_ids(rows, basket_type)
        customers = hash_customers(rows, statistics)
        if basket_type == BasketType.ORDER:
            rows = rows.drop("user").with_columns(customers)
        buckets = (customers % bucket_count).cast(pl.UInt32).to_numpy()
        offsets, row_indices = group_by_key(buckets, bucket_count, np.arange(len(rows), dtype=np.uint32))
        rows = rows.rechunk()
        ingestion_json = statistics.to_json()
        for bucket in range(bucket_count):
            bucket_rows = rows[pl.Series(row_indices[offsets[bucket] : offsets[bucket + 1]])]
            yield cls(basket_type, bucket_rows, ingestion_json)

    @classmethod
    def merge_blocks(cls, blocks: Iterable[Self]) -> tuple[str, pl.DataFrame, IngestionStatistics]:
        """Return a bucket's basket type, its finalized rows, and the whole log's statistics."""
        blocks = list(blocks)
        basket_type = blocks[0].basket_type
        statistics = IngestionStatistics.merge(IngestionStatistics.from_json(block.ingestion_json) for block in blocks)
        rows = ingestion.finalize_rows(pl.concat([block.rows for block in blocks], how="diagonal"), statistics)
        if basket_type == BasketType.ORDER and statistics.guest_user_ids:
            rows = separate_guest_orders(rows, statistics.guest_user_ids)
        return basket_type, _drop_null_ids(rows, basket_type), statistics


@dataclass(frozen=True, eq=False)
class SignatureBlock(Block):
    """One batch's order signatures for one bucket. They show whether the rows of some order disagree."""

    signatures: pl.DataFrame

    @classmethod
    def partition_signatures(cls, signatures: pl.DataFrame, bucket_count: int) -> Iterator[tuple[int, Self]]:
        buckets = (signatures["key"] % bucket_count).cast(pl.UInt32).to_numpy()
        offsets, row_indices = group_by_key(buckets, bucket_count, np.arange(len(signatures), dtype=np.uint32))
        for bucket in np.flatnonzero(np.diff(offsets)):
            yield int(bucket), cls(signatures[pl.Series(row_indices[offsets[bucket] : offsets[bucket + 1]])])

    @classmethod
    def check_blocks(cls, blocks: list[Self]) -> None:
        if blocks and ingestion.has_conflicts(pl.concat(block.signatures for block in blocks)):
            raise InputError("The rows of an order disagree, so the log must be read again with reconcile=True.")


def _drop_null_ids(rows: pl.DataFrame, column: str) -> pl.DataFrame:
    return rows.drop_nulls(column) if rows[column].has_nulls() else rows


def remove_users(rows: pl.DataFrame, user_ids: pl.Series) -> pl.DataFrame:
    """Drop these users' rows. Ids are not normalized yet, so 7 and 7.0 match each other."""
    is_listed = ingestion.strip_float_suffix(rows["user"]).is_in(ingestion.strip_float_suffix(user_ids).implode())
    return rows.filter(~is_listed.fill_null(False))


def _sum_counts(entry_indices: Array, entry_count: int, counts: Array) -> Array:
    """Return each entry's total count, or zero if returns outweigh purchases."""
    rounded_counts = np.rint(counts)
    totals = sum_by_key(entry_indices, entry_count, rounded_counts)
    are_integers = np.array_equal(rounded_counts, counts)
    if not are_integers:
        scaled_fractions = np.rint((counts - rounded_counts) * FRACTION_SCALE)
        carries, remainders = np.divmod(sum_by_key(entry_indices, entry_count, scaled_fractions), FRACTION_SCALE)
        totals = totals + carries + remainders / FRACTION_SCALE
    totals.clip(0, out=totals)
    if totals.max(initial=0) >= MAX_EXACT_INTEGER:
        raise InputError(f"A count of {totals.max():.0f} is too large to add up exactly. Check count-column.")
    return downcast_counts(totals) if are_integers else totals


@dataclass(frozen=True, eq=False)
class Baskets(Block):
    """One bucket's baskets in CSR form, sorted by id. An entry is a purchased, returned or browsed item."""

    basket_type: str
    bucket: int
    basket_ids: pl.DataFrame
    item_ids: pl.DataFrame  # indexed for this bucket alone, because the catalogue does not exist yet
    offsets: Array
    items: Array
    counts: Array  # zero unless purchased and not returned
    min_age_seconds: Array | None = None  # from the latest purchase, or browse event, to the end of the log
    max_age_seconds: Array | None = None
    event_counts: Array | None = None  # the number of purchases, or the total weight of the browse events
    is_browsed: Array | None = None
    variant_ids: pl.DataFrame | None = None  # set once variants are merged into their parents
    variants: Array | None = None  # the variant that was chosen last
    oversized_basket_count: int = 0  # dropped by `max-basket`

    @classmethod
    def from_interactions(cls, rows: Interactions) -> Self:
        shape = (len(rows.basket_ids), len(rows.item_ids))
        offsets, items, entry_indices = merge_duplicate_entries(rows.baskets, rows.items, shape)
        counts = rows.counts
        is_counted = counts > 0
        is_browsed = None
        if rows.browse_weights is not None:
            is_trade = rows.browse_weights == 0  # a purchase or a return
            is_browsed = count_by_key(entry_indices[is_trade], len(items)) == 0
            counts = counts * is_trade
            is_counted = np.where(is_trade, is_counted, is_browsed[entry_indices])
        totals = _sum_counts(entry_indices, len(items), counts)
        baskets = cls(rows.basket_type, rows.bucket, rows.basket_ids, rows.item_ids, offsets, items, totals)
        if rows.age_seconds is None:
            return baskets

        min_ages, max_ages = compute_range_by_key(entry_indices, len(items), rows.age_seconds, is_counted)
        event_weights = is_counted.astype(float)
        if rows.browse_weights is not None:
            event_weights *= np.maximum(rows.browse_weights, 1.0)
        event_counts = downcast_counts(sum_by_key(entry_indices, len(items), event_weights))
        baskets = replace(baskets, min_age_seconds=min_ages, max_age_seconds=max_ages)
        return replace(baskets, event_counts=event_counts, is_browsed=is_browsed)

    def merge_variants(self, parents: pl.DataFrame) -> Self:
        """Return baskets with one entry for all the variants of a parent. `parents` has `id` and `parent`."""
        with_parents = self.item_ids.join(parents, "id", "left", maintain_order="left")
        item_ids, parent_indices = factorize_ids(with_parents.select(pl.coalesce("parent", "id")).to_series())
        shape = (len(self.basket_ids), len(item_ids))
        offsets, items, entry_indices = merge_duplicate_entries(
            expand_row_indices(self.offsets), parent_indices.take(self.items), shape
        )
        counts = _sum_counts(entry_indices, len(items), self.counts.astype(float))
        merged = replace(self, item_ids=item_ids, offsets=offsets, items=items, counts=counts)
        is_counted = self.counts > 0
        if self.is_browsed is None:
            is_counted |= (counts == 0)[entry_indices]
        else:
            is_browsed = count_by_key(entry_indices[~self.is_browsed], len(items)) == 0
            is_counted |= is_browsed[entry_indices]
            merged = replace(merged, is_browsed=is_browsed)
        if self.min_age_seconds is not None and self.max_age_seconds is not None and self.event_counts is not None:
            min_ages, _ = compute_range_by_key(entry_indices, len(items), self.min_age_seconds, is_counted)
            _, max_ages = compute_range_by_key(entry_indices, len(items), self.max_age_seconds, is_counted)
            event_weights = self.event_counts * is_counted.astype(float)
            event_counts = downcast_counts(sum_by_key(entry_indices, len(items), event_weights))
            merged = replace(merged, min_age_seconds=min_ages, max_age_seconds=max_ages, event_counts=event_counts)
            is_counted &= self.min_age_seconds == min_ages[entry_indices]
        _, variants = compute_range_by_key(entry_indices, len(items), self.items, is_counted)
        return replace(merged, variant_ids=self.item_ids, variants=variants)

    def filter_by_size(self, max_basket: int | None) -> Self:
        """Drop the baskets that are empty after returns, or have more than `max_basket` purchased items."""
        sizes = np.diff(self.get_purchases()[0])
        is_oversized = np.zeros(len(sizes), bool)
        if max_basket:
            is_oversized = sizes > max_basket
        elif self.basket_type == BasketType.USER:  # orders are checked in step 2, and only if it uses them
            self.check_size_limit(sizes)
        if self.is_browsed is not None:
            sizes = sizes + np.diff(filter_offsets(self.offsets, self.is_browsed))
        is_kept = (sizes > 0) & ~is_oversized
        if is_kept.all():
            return self
        lengths = np.diff(self.offsets)
        offsets = compute_offsets(lengths[is_kept])
        baskets = self._select_entries(self.basket_ids.filter(is_kept), offsets, np.repeat(is_kept, lengths))
        return replace(baskets, oversized_basket_count=int(is_oversized.sum()))

    def get_customers(self) -> Array:
        """Return the index of each basket's customer within this bucket."""
        if self.basket_type == BasketType.ORDER:
            return self.basket_ids["customer"].to_numpy()
        return np.arange(len(self.basket_ids), dtype=np.uint32)

    def limit_customer_orders(self) -> Self:
        """Return these orders, with counts of zero where a customer has too many orders, or too many of one item."""
        is_kept = self.counts > 0
        orders = expand_row_indices(self.offsets)
        customers = self.get_customers()
        ages = self.max_age_seconds
        if ages is None:
            ages = np.zeros_like(self.items)
        else:
            _, order_ages = compute_range_by_key(orders, len(customers), ages, is_kept)
            is_kept &= ~find_excess(customers, order_ages, MAX_CUSTOMER_ORDERS).take(orders)
        shape = (int(customers.max(initial=0)) + 1, len(self.item_ids))
        _, _, pairs = merge_duplicate_entries(customers.take(orders[is_kept]), self.items[is_kept], shape)
        is_kept[is_kept.copy()] = ~find_excess(pairs, ages[is_kept], MAX_CUSTOMER_ITEM_ORDERS)
        return replace(self, counts=self.counts * is_kept)

    def check_size_limit(self, sizes: Array) -> None:
        if sizes.max(initial=0) > MAX_BASKET_SIZE:
            basket_id = self.basket_ids["id"][int(sizes.argmax())]
            raise ResourceLimitError(
                f"The {self.basket_type} {basket_id} has {sizes.max():,} different items, and the limit is "
                f"{MAX_BASKET_SIZE:,}, since n items make n² pairs. Set max-basket to exclude such {self.basket_type}s."
            )

    def select_basket(self, index: int) -> Self:
        start, stop = self.offsets[index : index + 2]
        return self._select_entries(self.basket_ids[index], np.array([0, stop - start]), slice(start, stop))

    def _select_entries(self, basket_ids: pl.DataFrame, offsets: Array, entries: Array | slice) -> Self:
        arrays = {name: getattr(self, name)[entries] for name in _ENTRY_FIELDS if getattr(self, name) is not None}
        return replace(self, basket_ids=basket_ids, offsets=offsets, **arrays)

    def get_purchases(self) -> tuple[Array, Array]:
        """Return the offsets and items of the purchased entries."""
        if self.counts.all():
            return self.offsets, self.items
        is_purchased = self.counts > 0
        return filter_offsets(self.offsets, is_purchased), self.items[is_purchased]

    def get_first_purchase_ages(self) -> Array:
        """Return the age in seconds of each entry of `get_purchases`."""
        assert self.max_age_seconds is not None
        return self.max_age_seconds if self.counts.all() else self.max_age_seconds[self.counts > 0]

    def to_entries(self) -> pl.DataFrame:
        offsets, items = self.get_purchases()
        basket_ids = self.basket_ids["id"].gather(expand_row_indices(offsets))
        return pl.DataFrame({"key": basket_ids, "id": self.item_ids["id"].gather(items)})


def build_baskets(interactions: Interactions, parents: pl.DataFrame, max_basket: int | None) -> Baskets:
    baskets = Baskets.from_interactions(interactions)
    if len(parents):
        baskets = baskets.merge_variants(parents)
    baskets = baskets.filter_by_size(max_basket)
    return baskets.limit_customer_orders() if baskets.basket_type == BasketType.ORDER else baskets
