"""What each table should have listed for a split, and the training counts that the baselines need."""

import math
from dataclasses import dataclass
from typing import Self

import polars as pl

from grms_luigi import model
from grms_luigi.config.settings import Settings
from grms_luigi.evaluation.splitting import BUYER_ID, GUEST_PREFIX, IS_PURCHASE, TrainTestSplit, get_batch_row_count
from grms_luigi.ingestion.spill import PartitionedSpillStore
from grms_luigi.model.setting_groups import SECONDS_PER_DAY

PAIR = ["user", "item"]
TREND_WINDOWS_DAYS = (3, 7, 14, 30, 90, 365)
_HAS_NET_QUANTITY = pl.sum("count").round(9) > 0  # the steps also sum counts to nine decimals


@dataclass(frozen=True)
class CandidateRules:
    """The reference tables that affect a measurement. A list shows one variant, so items count as their parents."""

    parents: pl.DataFrame  # id, parent
    repeat_items: pl.Series | None  # None if every item may be recommended again
    excluded_pairs: pl.DataFrame

    @classmethod
    def from_tables(cls, tables: model.ReferenceTables, settings: Settings) -> Self:
        no_pairs = pl.DataFrame(schema=dict.fromkeys(PAIR, pl.String))
        repeat_items = no_pairs if tables.repeat_items is None else tables.repeat_items
        excluded_pairs = no_pairs if tables.exclude_pairs is None else tables.exclude_pairs
        return cls(
            parents=tables.get_parents(),
            repeat_items=None if settings.repeats_all else repeat_items["item"],
            excluded_pairs=excluded_pairs.select(PAIR),
        )

    def replace_variants(self, rows: pl.DataFrame, *columns: str) -> pl.DataFrame:
        """Replace each variant's id in `columns` with its parent's."""
        if self.parents.is_empty():
            return rows
        return rows.with_columns(pl.col(columns).replace(*self.parents))

    def get_parent_ids(self, item_ids: pl.Series) -> pl.Series:
        return self.replace_variants(item_ids.to_frame("item"), "item")["item"].unique()

    def deduplicate_variant_pages(self, similar_items: pl.DataFrame) -> pl.DataFrame:
        """Keep one list for each variant group, whose members all have the same list."""
        first_variants = self.parents.group_by("parent").agg(pl.min("id"))["id"]
        grouped_ids = pl.concat(self.parents.get_columns())
        list_key = pl.col("gid")
        return similar_items.filter(list_key.is_in(first_variants.implode()) | ~list_key.is_in(grouped_ids.implode()))

    @property
    def is_repeatable(self) -> pl.Expr:
        if self.repeat_items is None:
            return pl.lit(True)
        return pl.col("item").is_in(self.get_parent_ids(self.repeat_items).implode())


class GroundTruth:
    """A split, partitioned by buyer. The column `query` numbers the users, or the baskets, within one partition."""

    def __init__(self, split: TrainTestSplit, settings: Settings, rules: CandidateRules, directory: str) -> None:
        self.rules = rules
        self.directory = directory
        self.partition_count = max(1, math.ceil(split.row_count / get_batch_row_count(settings)))
        self.train_users = self.create_store()  # user
        self.excluded_items = self.create_store()  # user, item: what may not be on that user's list
        self.owned_items = self.create_store()  # user, item, purchase_count, last_time: bought and not returned
        self.first_purchases = self.create_store()  # user, item, query
        self.repurchases = self.create_store()  # user, item, query
        self.test_baskets = self.create_store()  # item, query: held-out orders of two or more items
        self.buyer_counts = pl.DataFrame()  # item, all_time, and a column for each of trend_windows_days

        excluded_pairs = self.create_store()
        excluded_pairs.partition_by_hash(
            rules.replace_variants(rules.excluded_pairs, "item").drop_nulls().unique(), "user"
        )
        train_rows = self.create_store()
        time_bounds: list[int] = []
        for rows in split.read_train_rows():
            rows = self._select_buyer_rows(rows, "time", "event_type")
            train_rows.partition_by_hash(rows, "user")
            times = rows["time"].drop_nulls().to_numpy()
            if len(times):
                time_bounds += [int(times.min()), int(times.max())]
        test_rows = self.create_store()
        for rows in split.read_test_rows():
            test_rows.partition_by_hash(self._select_buyer_rows(rows, "order"), "user")

        self._train_end_time = max(time_bounds, default=0)
        train_seconds = self._train_end_time - min(time_bounds, default=0)
        self.trend_windows_days = [days for days in TREND_WINDOWS_DAYS if days * SECONDS_PER_DAY < train_seconds]
        for index, partitions in enumerate(zip(train_rows, test_rows, excluded_pairs, strict=True)):
            self._add_partition(index, *partitions)

    def create_store(self) -> PartitionedSpillStore:
        return PartitionedSpillStore(self.directory, self.partition_count)

    def _select_buyer_rows(self, rows: pl.DataFrame, *extra_columns: str) -> pl.DataFrame:
        buyer_rows = rows.filter(BUYER_ID.is_not_null()).select("item", "count", *extra_columns, user=BUYER_ID)
        return self.rules.replace_variants(buyer_rows, "item")

    def _add_partition(
        self, index: int, train_rows: pl.DataFrame, test_rows: pl.DataFrame, excluded_pairs: pl.DataFrame
    ) -> None:
        purchase_time = pl.when(pl.col("count") > 0).then("time")
        train_pairs = (
            train_rows.filter(IS_PURCHASE)
            .with_columns(time=purchase_time)
            .group_by(PAIR)
            .agg(
                is_owned=_HAS_NET_QUANTITY,
                purchase_count=pl.col("time").drop_nulls().n_unique(),
                last_time=pl.max("time"),
            )
        )
        self._add_buyer_counts(train_rows["item"].unique(), train_pairs.filter("is_owned"))
        self.test_baskets.append_frame(_build_baskets(test_rows), index)

        is_user = ~pl.col("user").str.starts_with(GUEST_PREFIX)
        train_pairs = train_pairs.filter(is_user)
        train_users = train_rows.select("user").unique().filter(is_user)
        self.train_users.append_frame(train_users, index)

        unrepeatable_pairs = train_pairs.filter(~(pl.col("is_owned") & self.rules.is_repeatable)).select(PAIR)
        other_exclusions = excluded_pairs.join(train_users, "user", "semi").join(unrepeatable_pairs, PAIR, "anti")
        self.excluded_items.append_frame(pl.concat([unrepeatable_pairs, other_exclusions]), index)

        owned_pairs = train_pairs.filter("is_owned").join(excluded_pairs, PAIR, "anti")
        self.owned_items.append_frame(owned_pairs.drop("is_owned"), index)

        test_pairs = test_rows.filter(is_user).group_by(PAIR).having(_HAS_NET_QUANTITY).agg()
        test_pairs = test_pairs.join(excluded_pairs, PAIR, "anti")
        first_purchases = test_pairs.join(unrepeatable_pairs, PAIR, "anti")
        self.first_purchases.append_frame(_number_queries(first_purchases, "user"), index)
        self.repurchases.append_frame(_number_queries(test_pairs.join(owned_pairs, PAIR, "semi"), "user"), index)

    def _add_buyer_counts(self, item_ids: pl.Series, owned_pairs: pl.DataFrame) -> None:
        window_counts = {
            str(days): (pl.col("last_time") > self._train_end_time - days * SECONDS_PER_DAY).sum()
            for days in self.trend_windows_days
        }
        counts = owned_pairs.group_by("item").agg(all_time=pl.len(), **window_counts)
        counts = item_ids.to_frame().join(counts, "item", "left").fill_null(0)
        self.buyer_counts = pl.concat([self.buyer_counts, counts], how="diagonal").group_by("item").sum()


def _number_queries(rows: pl.DataFrame, key_column: str) -> pl.DataFrame:
    return rows.with_columns(query=pl.col(key_column).rank("dense").cast(pl.Int64) - 1)


def _build_baskets(test_rows: pl.DataFrame) -> pl.DataFrame:
    """Group the test rows by order. If the log has no orders, all of a user's test rows are one basket."""
    lines = test_rows.select("item", "count", basket=pl.col("user") + "\t" + pl.col("order").fill_null(""))
    lines = lines.group_by("basket", "item").having(_HAS_NET_QUANTITY).agg()
    lines = lines.filter(pl.len().over("basket") > 1)
    return _number_queries(lines, "basket").drop("basket")
