"""Reduces the log to each user's revenue and orders, before and during a test."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import polars as pl

from grms_luigi import model
from grms_luigi.config.settings import Settings
from grms_luigi.errors import InputError
from grms_luigi.evaluation.splitting import IS_PURCHASE, SpilledLog, get_batch_row_count
from grms_luigi.ingestion.spill import PartitionedSpillStore
from grms_luigi.model.fees import detect_fees
from grms_luigi.model.setting_groups import SECONDS_PER_DAY
from grms_luigi.tasks.table_sources import read_excluded_users


@dataclass(frozen=True)
class UserLog:
    """The rows that have a user and a time and are not fees, on disk, partitioned by user."""

    first_time: int
    end_time: int
    purchase_row_count: int
    priced_row_count: int
    partitions: PartitionedSpillStore

    @classmethod
    def read(cls, settings: Settings, directory: str) -> Self:
        log = SpilledLog.read(settings, directory, pl.Series(read_excluded_users(settings), dtype=pl.String))
        statistics = log.statistics
        if not statistics.usable_row_count:
            raise InputError("An experiment compares users, and no purchase has one. Set user-column.")
        if statistics.no_timestamps_reason or statistics.first_time is None:
            raise InputError(f"An experiment needs times, and {statistics.no_timestamps_reason}. Set time-column.")
        partitions = PartitionedSpillStore(directory, math.ceil(statistics.row_count / get_batch_row_count(settings)))
        latest_customers = []
        purchase_row_count = 0
        priced_row_count = 0
        for batch in log.read_rows():
            latest_customers.append(model.LatestCustomers.from_batch(batch, statistics))
            rows = _select_user_rows(batch, keep_fees=settings.keep_fees)
            partitions.partition_by_hash(rows, "user")
            prices = rows.filter(pl.col("count") > 0)["price"]
            purchase_row_count += len(prices)
            priced_row_count += prices.count()
        end_time = model.compute_end_time(latest_customers, statistics) or statistics.first_time
        return cls(statistics.first_time, end_time, purchase_row_count, priced_row_count, partitions)

    def count_days_from(self, start_time: int) -> int:
        return (self.end_time - start_time) // SECONDS_PER_DAY + 1

    def compute_outcomes(self, start_time: int) -> Iterator[pl.DataFrame]:
        """Yield a row for each `user`, with `is_new` if their first row is not before `start_time`.

        `revenue` and `orders` are from `start_time` on. `earlier_*` are before it, and `recent_*` cover as many days
        before it as the test has.
        """
        is_in_test = pl.col("time") >= start_time
        recent_start_time = start_time - self.count_days_from(start_time) * SECONDS_PER_DAY
        is_recent = ~is_in_test & (pl.col("time") >= recent_start_time)
        # A return offsets only purchases of its item on its own side of the start, at the price that was paid.
        window = ("user", "item", is_in_test)
        bought_count = pl.col("count").clip(lower_bound=0)
        kept_share = pl.col("count").sum().over(window) / bought_count.sum().over(window)
        kept_count = pl.when(pl.col("count") > 0).then(bought_count * kept_share.clip(lower_bound=0)).otherwise(0)
        aggregates = {"is_new": is_in_test.all()}
        for prefix, is_in_period in (("", is_in_test), ("earlier_", ~is_in_test), ("recent_", is_recent)):
            aggregates[f"{prefix}revenue"] = (pl.col("count") * pl.col("price")).filter(is_in_period).sum()
            aggregates[f"{prefix}orders"] = pl.col("order").filter(is_in_period, pl.col("count") > 0).n_unique()
        for rows in self.partitions:
            yield rows.with_columns(count=kept_count).group_by("user").agg(**aggregates)


def _select_user_rows(rows: pl.DataFrame, *, keep_fees: bool) -> pl.DataFrame:
    """Give any other event than a purchase a count of 0. Without an order id, a user's day is one order."""
    rows = rows.drop_nulls(["user", "time"])
    if not keep_fees:
        items = rows.select(id="item", name="name").unique()
        fees = items.filter(detect_fees(items))
        rows = rows.join(fees, left_on=["item", "name"], right_on=["id", "name"], how="anti", nulls_equal=True)
    day = (pl.col("time") // SECONDS_PER_DAY).cast(pl.String)
    count = pl.when(IS_PURCHASE).then("count").otherwise(0)
    return rows.select("user", "item", "time", "price", count=count, order=pl.coalesce("order", "\t" + day))
