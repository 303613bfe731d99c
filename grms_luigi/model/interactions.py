"""One bucket's rows, with indices in place of ids. Step 1 stores them, so that a past state needs no second parse."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from grms_luigi.ingestion.settings import EventType
from grms_luigi.ingestion.statistics import IngestionStatistics
from grms_luigi.kernels.csr import Array
from grms_luigi.mapreduce.block import Block
from grms_luigi.model.customers import factorize_orders
from grms_luigi.model.setting_groups import SECONDS_PER_DAY, InteractionFilter
from grms_luigi.model.similarity.measures import BasketType
from grms_luigi.model.vocabulary import factorize_ids

MAX_AGE_SECONDS = np.iinfo(np.uint32).max  # also the age of a row without a timestamp
EVENT_WEIGHTS = {EventType.PURCHASE: 0, EventType.VIEW: 1, EventType.CART: 3, EventType.FAVOURITE: 3}
_ROW_FIELDS = ("baskets", "items", "counts", "age_seconds", "browse_weights")


def select_interactions(
    rows: pl.DataFrame, statistics: IngestionStatistics, interaction_filter: InteractionFilter, end_time: int | None
) -> pl.DataFrame:
    """Return the rows that the model uses, with `age_seconds` and `browse_weight` where the log allows them."""
    if "event_type" in rows and not statistics.has_timestamps:  # only `auto` with timestamps uses other events
        rows = rows.filter(event_type=EventType.PURCHASE.value)
    elif "event_type" in rows:
        event_weights = pl.Series([EVENT_WEIGHTS[event_type] for event_type in EventType], dtype=pl.UInt8)
        event_types = rows["event_type"].fill_null(EventType.PURCHASE.value)
        rows = rows.with_columns(browse_weight=event_weights.gather(event_types))
    if statistics.has_timestamps:
        ages = (end_time - pl.col("time")).clip(0, MAX_AGE_SECONDS).fill_null(MAX_AGE_SECONDS)
        rows = rows.with_columns(age_seconds=ages.cast(pl.UInt32))
    if interaction_filter.history:
        rows = rows.filter(pl.col("age_seconds") <= interaction_filter.history * SECONDS_PER_DAY)
    return rows


@dataclass(frozen=True, eq=False)
class Interactions(Block):
    """Each array has one element for each row. The order of the rows affects no result."""

    basket_type: str
    bucket: int
    basket_ids: pl.DataFrame  # sorted
    item_ids: pl.DataFrame  # sorted
    baskets: Array  # indices into `basket_ids`
    items: Array  # indices into `item_ids`
    counts: Array  # negative for a return
    age_seconds: Array | None
    browse_weights: Array | None  # zero for a purchase or a return

    @classmethod
    def from_rows(cls, basket_type: str, bucket: int, rows: pl.DataFrame) -> Self:
        """Encode the output of `select_interactions`."""
        is_order = basket_type == BasketType.ORDER
        basket_ids, baskets = factorize_orders(rows) if is_order else factorize_ids(rows["user"])
        item_ids, items = factorize_ids(rows["item"])
        ages = rows["age_seconds"].to_numpy() if "age_seconds" in rows else None
        weights = rows["browse_weight"].to_numpy() if "browse_weight" in rows else None
        return cls(basket_type, bucket, basket_ids, item_ids, baskets, items, rows["count"].to_numpy(), ages, weights)

    def filter_rows(self, mask: Array) -> Self:
        arrays = {name: getattr(self, name)[mask] for name in _ROW_FIELDS if getattr(self, name) is not None}
        return replace(self, **arrays)

    def select_history(self, cutoff_age_seconds: int) -> Self:
        """Return the rows as they were `cutoff_age_seconds` before the end of the log."""
        assert self.age_seconds is not None
        shifted = replace(self, age_seconds=self.age_seconds - np.uint32(cutoff_age_seconds))
        return shifted.filter_rows(self.age_seconds >= cutoff_age_seconds)

    def select_period(self, min_age_seconds: int, cutoff_age_seconds: int) -> Self:
        """Return the rows that follow the history of `cutoff_age_seconds`, down to the age `min_age_seconds`."""
        assert self.age_seconds is not None
        return self.filter_rows((self.age_seconds >= min_age_seconds) & (self.age_seconds < cutoff_age_seconds))
