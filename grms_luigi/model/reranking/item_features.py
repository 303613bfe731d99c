"""What the reranker knows about each item. Ages are in the forecast's periods, and a buyer counts at most once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix, expand_row_indices
from grms_luigi.kernels.grouping import compute_range_by_key, sum_by_key
from grms_luigi.mapreduce.block import Block
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.part_file import read_parts
from grms_luigi.model.baskets import Baskets
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.popularity_forecast import PopularityForecast, compute_period_seconds, find_reduced_weights
from grms_luigi.model.reranking.embeddings import ItemEmbeddings, UserSample
from grms_luigi.model.similarity.content import build_token_matrix, tokenize_names

FIXED_POINT_SCALE = 2**16  # terms are rounded to integers, so that their sum is the same in any order
NEW_BUYER_HALF_LIVES = {"new_buyers_short": 0.2, "new_buyers_medium": 0.8, "new_buyers_long": 2}
BUYER_HALF_LIVES = {"buyers_short": 0.1, "buyers_medium": 0.5}
REPEAT_BUYER_HALF_LIVES = {"repeat_buyers_medium": 0.5}
VIEWER_HALF_LIVES = {"viewers_short": 0.3, "viewers_long": 3}
TREND_NAMES = (*NEW_BUYER_HALF_LIVES, *BUYER_HALF_LIVES, *REPEAT_BUYER_HALF_LIVES, *VIEWER_HALF_LIVES)
SHARE_SMOOTHING = 0.05  # of the average item's value
AGE_SMOOTHING = 0.05
MAX_AGE_PERIODS = 50
REPEAT_RATE_PRIOR_BUYERS = 10
MEAN_PRIOR_COUNT = 3  # a mean of few values shrinks to the overall mean
TOKEN_ATTRIBUTES = ("name", "category", "brand")
MAX_SAMPLED_PAIRS = 1_000_000  # for the embeddings
MIN_LAST_SALE_WEIGHT = 0.25  # a burst of one customer does not make every item a recent seller
MIN_TOKEN_RATE = 1e-5
PRICE_SMOOTHING = 0.05  # of the median price


def compute_log_age(age_periods: Array) -> Array:
    return np.log(np.minimum(age_periods, MAX_AGE_PERIODS) + AGE_SMOOTHING)


@dataclass(frozen=True, eq=False)
class ItemSums(Block):
    """One bucket's statistics of the purchased or browsed `items`, which are catalogue indices."""

    items: Array
    sums: pl.DataFrame
    min_age_seconds: Array  # of a purchase
    max_age_seconds: Array

    @classmethod
    def from_baskets(cls, baskets: Baskets, catalogue: Catalogue, weights: Array) -> Self:
        assert baskets.min_age_seconds is not None and baskets.max_age_seconds is not None
        assert baskets.event_counts is not None
        item_count = len(baskets.item_ids)

        def sum_terms(mask: Array, terms: Array) -> Array:
            scaled_terms = np.rint(FIXED_POINT_SCALE * weights[mask] * terms)
            return sum_by_key(baskets.items[mask], item_count, scaled_terms.astype(np.float64))

        def sum_decayed(mask: Array, age_seconds: Array, half_lives: dict[str, float]) -> dict[str, Array]:
            ages = age_seconds[mask].astype(np.float32) / compute_period_seconds(catalogue, baskets.basket_type)
            ages = ages.clip(max=MAX_AGE_PERIODS)
            return {name: sum_terms(mask, np.exp2(-ages / life)) for name, life in half_lives.items()}

        is_purchased = baskets.counts > 0
        is_repeated = is_purchased & (baskets.event_counts > 1)
        is_browsed = np.zeros_like(is_purchased) if baskets.is_browsed is None else baskets.is_browsed
        basket_sizes = np.diff(baskets.get_purchases()[0])
        sums = {
            **sum_decayed(is_purchased, baskets.max_age_seconds, NEW_BUYER_HALF_LIVES),
            **sum_decayed(is_purchased, baskets.min_age_seconds, BUYER_HALF_LIVES),
            **sum_decayed(is_repeated, baskets.min_age_seconds, REPEAT_BUYER_HALF_LIVES),
            **sum_decayed(is_browsed, baskets.min_age_seconds, VIEWER_HALF_LIVES),
            "buyers": sum_terms(is_purchased, np.ones(1, np.float32)),
            "repeat_buyers": sum_terms(is_purchased, is_repeated[is_purchased]),
            "buyer_log_sizes": sum_terms(is_purchased, np.log(basket_sizes.clip(1)).repeat(basket_sizes)),
        }
        is_last_sale = is_purchased & (weights >= MIN_LAST_SALE_WEIGHT)
        min_ages, _ = compute_range_by_key(baskets.items, item_count, baskets.min_age_seconds, is_last_sale)
        _, max_ages = compute_range_by_key(baskets.items, item_count, baskets.max_age_seconds, is_purchased)
        items = catalogue.encode_ids(baskets.item_ids)
        is_known = items < len(catalogue)
        return cls(items[is_known], pl.DataFrame(sums).filter(is_known), min_ages[is_known], max_ages[is_known])


class _ItemTotals:
    """Adds up `ItemSums`, by catalogue index."""

    def __init__(self, item_count: int) -> None:
        self.sums: dict[str, Array] = defaultdict(lambda: np.zeros(item_count))
        self.min_age_seconds = np.full(item_count, np.iinfo(np.uint32).max, np.uint32)
        self.max_age_seconds = np.zeros(item_count, np.uint32)

    def add_block(self, block: ItemSums) -> None:
        items = block.items
        for column in block.sums:
            self.sums[column.name][items] += column.to_numpy() / FIXED_POINT_SCALE
        self.min_age_seconds[items] = np.minimum(self.min_age_seconds[items], block.min_age_seconds)
        self.max_age_seconds[items] = np.maximum(self.max_age_seconds[items], block.max_age_seconds)


@dataclass(frozen=True, eq=False)
class ItemTokens(Block):
    """The TF-IDF vectors of one `attribute` of the items, in CSR form."""

    attribute: str
    offsets: Array
    tokens: Array
    weights: Array
    inverse_totals: Array  # 1 over the sum of each item's weights, or 0 if it has none
    token_rates: Array  # each token's weight in the average purchase

    @classmethod
    def from_tokens(cls, attribute: str, tokens: pl.DataFrame, item_support: Array) -> Self:
        offsets, columns, weights = build_token_matrix(tokens, len(item_support))
        items = expand_row_indices(offsets)
        totals = np.bincount(items, weights, len(item_support))
        inverse_totals = 1 / np.where(totals > 0, totals, np.inf)
        token_rates = np.bincount(columns, weights * item_support[items]) / item_support.sum() + MIN_TOKEN_RATE
        return cls(attribute, offsets, columns, weights, inverse_totals.astype(np.float32), token_rates)

    def compute_trends(self, recent_counts: Array, earlier_counts: Array) -> Array:
        """Return each item's mean, over its tokens, of the log growth of the token's share of the counts."""
        items = expand_row_indices(self.offsets)
        expected_counts = earlier_counts * recent_counts.sum() / (earlier_counts.sum() or 1)
        recent, expected = (
            np.bincount(self.tokens, self.weights * counts[items]) for counts in (recent_counts, expected_counts)
        )
        growth = np.log1p(recent) - np.log1p(expected)
        return np.bincount(items, self.weights * growth[self.tokens], len(self.inverse_totals)) * self.inverse_totals

    def to_csr(self) -> CsrMatrix:
        return CsrMatrix(self.offsets, self.tokens, self.weights)


@dataclass(frozen=True, eq=False)
class ItemColumns(Block):
    values: pl.DataFrame  # a float32 column for each feature, and a row for each item of the catalogue


@dataclass(frozen=True)
class ItemFeatures:
    columns: dict[str, Array]
    embeddings: ItemEmbeddings
    tokens: dict[str, ItemTokens]  # only for the attributes that some item has

    @classmethod
    def read(cls, output: JobOutput) -> Self:
        item_columns, embeddings, *item_tokens = read_parts(output.list_parts())
        columns = {column.name: column.to_numpy() for column in item_columns.values}
        return cls(columns, embeddings, {tokens.attribute: tokens for tokens in item_tokens})


def _compute_log_share(values: Array) -> Array:
    return np.log(values / (values.mean() or 1) + SHARE_SMOOTHING)


def _compute_log_prices(prices: pl.Series, item_support: Array) -> Array:
    """Return each price relative to that of the average purchase. An unknown price counts as that average."""
    is_known = (prices > 0).fill_null(False).to_numpy()
    if not item_support[is_known].any():
        return np.zeros(len(prices))
    known_prices = prices.to_numpy()[is_known]
    known_log_prices = np.log(known_prices + PRICE_SMOOTHING * np.median(known_prices))
    log_prices = np.zeros(len(prices))
    log_prices[is_known] = known_log_prices - np.average(known_log_prices, weights=item_support[is_known])
    return log_prices


def _tokenize_attribute(values: pl.Series) -> pl.DataFrame:
    """Return rows of `item` and `token`. A category or a brand is one token."""
    if values.name == "name":
        return tokenize_names(values)
    return values.to_frame("token").with_row_index("item").drop_nulls()


def summarize_baskets(baskets: Baskets, catalogue: Catalogue) -> tuple[ItemSums, UserSample]:
    """One customer's entries of a period have the same limited total weight as in the forecast."""
    assert baskets.min_age_seconds is not None
    periods = baskets.min_age_seconds // np.uint64(compute_period_seconds(catalogue, "user"))
    pair_count = catalogue.totals["user_pairs"] + catalogue.totals["looked_pairs"]
    reduced = find_reduced_weights(baskets.get_customers(), baskets.offsets, periods, pair_count)
    weights = np.ones(len(baskets.items), np.float32)
    weights[reduced["entry"].to_numpy()] = reduced["weight"].to_numpy()
    sample = UserSample.from_baskets(baskets, catalogue, weights, MAX_SAMPLED_PAIRS / pair_count)
    return ItemSums.from_baskets(baskets, catalogue, weights), sample


def build_item_features(
    blocks: Iterable[Block], catalogue: Catalogue, forecast: PopularityForecast, attributes: pl.DataFrame
) -> Iterator[Block]:
    """Yield the blocks that `ItemFeatures.read` expects. `attributes` is the result of `build_item_attributes`."""
    samples = []
    totals = _ItemTotals(len(catalogue))
    for block in blocks:
        if isinstance(block, UserSample):
            samples.append(block)
        elif isinstance(block, ItemSums):
            totals.add_block(block)
    sums = totals.sums
    buyers = sums["buyers"]
    period_seconds = compute_period_seconds(catalogue, "user")
    mean_log_size = sums["buyer_log_sizes"].sum() / buyers.sum()
    columns = {
        "forecast": _compute_log_share(forecast.forecast_share),
        "buyers": _compute_log_share(buyers),
        **{name: _compute_log_share(sums[name]) for name in TREND_NAMES},
        "item_age": compute_log_age(totals.max_age_seconds / period_seconds),
        "item_recency": compute_log_age(totals.min_age_seconds / period_seconds),
        "repeat_rate": np.log((sums["repeat_buyers"] + 1) / (buyers + REPEAT_RATE_PRIOR_BUYERS)),
        "buyer_size": (sums["buyer_log_sizes"] - buyers * mean_log_size) / (buyers + MEAN_PRIOR_COUNT),
        "price": _compute_log_prices(attributes["price"], buyers),
    }
    item_tokens = []
    for attribute in TOKEN_ATTRIBUTES:
        tokens = _tokenize_attribute(attributes[attribute])
        columns[f"{attribute}_trend"] = np.zeros(len(catalogue))
        if len(tokens):
            item_tokens.append(ItemTokens.from_tokens(attribute, tokens, buyers))
            trends = item_tokens[-1].compute_trends(sums["new_buyers_short"], sums["new_buyers_long"])
            columns[f"{attribute}_trend"] = trends
    yield ItemColumns(pl.DataFrame(columns).cast(pl.Float32))
    yield ItemEmbeddings.fit(UserSample.merge_blocks(samples), catalogue)
    yield from item_tokens
