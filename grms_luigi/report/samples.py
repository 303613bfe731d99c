"""The report's views of a run's lists: sampled customers and products, and histograms."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl

from grms_luigi import model
from grms_luigi.errors import InputError
from grms_luigi.inspection.recommendations import RecommendationReader, ScoredItem
from grms_luigi.inspection.similar_items import Suggestion, suggest_items
from grms_luigi.model.similarity.measures import BasketType
from grms_luigi.runs.summary import RunSummary
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList

CUSTOMER_QUANTILES = {"A light buyer": 0.2, "A typical buyer": 0.5, "A heavy buyer": 0.9}  # by basket size
PRODUCT_QUANTILES = {"A best seller": 0.0, "A steady seller": 0.1, "A slow seller": 0.5}  # by sales, descending
# The upper edge of each bin. The last bin holds everything above them.
BASKET_SIZE_EDGES = (1, 2, 5, 10, 20, 50, 100, 200)
POPULARITY_RANK_EDGES = (2, 10, 50, 200, 1000, 5000)


@dataclass(frozen=True)
class CustomerSample:
    title: str
    purchases: list[ScoredItem]
    recommendations: list[ScoredItem]
    is_chosen: bool = False  # by `--user`, so that both lists are shown whole
    is_in_control: bool = False


@dataclass(frozen=True)
class ProductSample:
    title: str
    item: ScoredItem
    suggestions: list[Suggestion]


@dataclass(frozen=True)
class Histogram:
    bin_labels: list[str]
    series: dict[str, list[float]]  # each series' share in each bin

    @classmethod
    def from_counts(cls, edges: tuple[int, ...], counts_by_series: dict[str, np.ndarray]) -> Self:
        """Bin each array, whose elements count the values 1, 2, 3 and so on."""
        max_value = max(map(len, counts_by_series.values()))
        bins = list(pairwise([0, *(edge for edge in edges if edge < max_value), max_value]))
        labels = [f"{end:,}" if end == start + 1 else f"{start + 1:,}–{end:,}" for start, end in bins]
        if max_value > edges[-1]:
            labels[-1] = f"{edges[-1] + 1:,}+"
        series = {
            name: [float(counts[start:end].sum() / max(1, counts.sum())) for start, end in bins]
            for name, counts in counts_by_series.items()
        }
        return cls(labels, series)

    @property
    def axis_limit(self) -> float:
        max_share = max(map(max, self.series.values()))
        return max(1, math.ceil(10 * max_share)) / 10


def read_basket_sizes(summary: RunSummary) -> pl.DataFrame:
    """Return each user's `id` and `size`, smallest first."""
    frames = []
    for baskets in UserBuyGoodsList.read_user_baskets(summary):
        offsets, _ = baskets.get_purchases()
        frames.append(baskets.basket_ids.with_columns(size=np.diff(offsets)))
    return pl.concat(frames).sort("size", "id")


def build_size_histogram(basket_sizes: pl.Series) -> Histogram:
    return Histogram.from_counts(BASKET_SIZE_EDGES, {"users": np.bincount(basket_sizes.to_numpy())[1:]})


def build_popularity_histogram(reader: RecommendationReader) -> Histogram:
    """Bin recommendations and purchases by item index, which is the item's popularity rank."""
    item_count = len(reader.catalogue)
    item_by_product = reader.context.variants.products["item"].to_numpy()
    recommendation_counts = np.zeros(item_count, np.int64)
    for lists in model.RankedLists.read(reader.summary.get_output(DuplicateDataForResult)):
        recommendation_counts += np.bincount(item_by_product[lists.products], minlength=item_count)[:item_count]
    counts = {"recommendations": recommendation_counts, "purchases": reader.catalogue.get_support(BasketType.USER)}
    return Histogram.from_counts(POPULARITY_RANK_EDGES, counts)


def sample_customers(user_ids: pl.Series, reader: RecommendationReader) -> list[CustomerSample]:
    user_ids = user_ids.filter(~model.is_in_control(user_ids, reader.settings.control_fraction))
    if user_ids.is_empty():
        return []
    titles = {user_ids[int(quantile * len(user_ids))]: title for title, quantile in CUSTOMER_QUANTILES.items()}
    return [
        CustomerSample(title, reader.read_purchases(user_id), reader.read_recommendations(user_id) or [])
        for user_id, title in titles.items()
    ]


def read_chosen_customer(user_id: str, reader: RecommendationReader) -> CustomerSample:
    purchases = reader.read_purchases(user_id)
    recommendations = reader.read_recommendations(user_id)
    if recommendations is None and not purchases:
        raise InputError(f"user={user_id} is not a customer in the run that ended at {reader.summary.ended_at}.")
    stored_ids = pl.Series([reader.normalize_id("user", user_id)])
    return CustomerSample(
        f"Customer {user_id}",
        purchases,
        recommendations or [],
        is_chosen=True,
        is_in_control=model.is_in_control(stored_ids, reader.settings.control_fraction).item(),
    )


def sample_products(reader: RecommendationReader) -> list[ProductSample]:
    context = reader.context
    ranked_items = context.rank_sold_items(context.popularity).columns
    ranked_products = context.variants.products[context.variants.representatives[ranked_items]]
    samples: dict[str, ProductSample] = {}
    for title, quantile in PRODUCT_QUANTILES.items():
        for item_id, name in ranked_products.slice(int(quantile * len(ranked_products)), 1).select("id", "name").rows():
            if item_id not in samples:
                samples[item_id] = ProductSample(title, ScoredItem(item_id, name, 0), suggest_items(reader, [item_id]))
    return list(samples.values())
