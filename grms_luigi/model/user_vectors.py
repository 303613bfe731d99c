"""Step 4: each user's items by catalogue index, with their weights.

    weight = size(count) × ½ ^ (age / half-life)

Under `auto`, a power decay applies if no half-life is set, browsed items have a weight too, fees have none, and a
user's weights add up to SCORE_SCALE. The decay functions take numbers or arrays.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix, compute_offsets, expand_row_indices, filter_offsets, make_readonly
from grms_luigi.kernels.grouping import compute_range_by_key, sum_by_key
from grms_luigi.mapreduce.block import Block
from grms_luigi.model.baskets import Baskets
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.popularity_forecast import SCORE_SCALE, compute_period_seconds
from grms_luigi.model.setting_groups import SECONDS_PER_DAY, WeightingSettings
from grms_luigi.model.vocabulary import UNKNOWN_INDEX

POWER_DECAY_PERIODS = 0.5
POWER_DECAY_EXPONENT = -0.5  # `compute_decayed_count` is the closed form for this value
BROWSE_WEIGHT_RATIO = 0.3  # of a purchase's weight
BROWSE_STRENGTH_EXPONENT = 0.5  # the tenth view is weaker evidence than the first
# Scores are float32, which underflows near 2^-126. Only the order within a list matters, so ages are capped.
MAX_INACTIVE_HALF_LIVES = 50
MAX_AGE_HALF_LIVES = 100
_ENTRY_FIELDS = ("items", "states", "weights", "strengths", "min_ages", "max_ages", "event_counts", "variants")


def compute_power_decay(age_periods: Any) -> Any:
    return (1 + age_periods / POWER_DECAY_PERIODS) ** POWER_DECAY_EXPONENT


def compute_decayed_count(event_count: Any, max_age_periods: Any, min_age_periods: Any) -> Any:
    """Return the sum of the power decay over events that are spread evenly between the two ages."""
    return event_count * 2 / (1 / compute_power_decay(max_age_periods) + 1 / compute_power_decay(min_age_periods))


def compute_browse_strength(event_weight: Any, max_age_periods: Any, min_age_periods: Any) -> Any:
    return compute_decayed_count(event_weight, max_age_periods, min_age_periods) ** BROWSE_STRENGTH_EXPONENT


def compute_exponential_decay(age_seconds: Any, inactive_seconds: Any, half_life_days: float) -> Any:
    """Return ½ ^ (age / half-life). `inactive_seconds` is the age of the user's latest purchase."""
    half_life_seconds = half_life_days * SECONDS_PER_DAY
    inactive_half_lives = inactive_seconds / half_life_seconds
    skipped_half_lives = inactive_half_lives - np.minimum(inactive_half_lives, MAX_INACTIVE_HALF_LIVES)
    return 0.5 ** np.minimum(age_seconds / half_life_seconds - skipped_half_lives, MAX_AGE_HALF_LIVES)


class InteractionState(IntEnum):
    RETURNED = 0
    PURCHASED = 1
    BROWSED = 2


@dataclass(frozen=True, eq=False)
class UserVectors(Block):
    """One bucket's users in CSR form, in step 1's order. A returned item stays, at weight 0, to be excluded."""

    bucket: int
    user_ids: pl.DataFrame
    offsets: Array
    items: Array
    states: Array  # values of `InteractionState`
    weights: Array
    strengths: Array | None = None  # under `auto`: the decayed count of the entry's events, for its self score
    min_ages: Array | None = None  # under `auto`, for the reranker: as in `Baskets`, but in periods
    max_ages: Array | None = None
    event_counts: Array | None = None
    variant_ids: pl.DataFrame | None = None
    variants: Array | None = None

    @classmethod
    def from_baskets(cls, baskets: Baskets, catalogue: Catalogue, weights: Array, **entry_arrays: Any) -> Self:
        items = catalogue.encode_ids(baskets.item_ids).take(baskets.items)
        states = (baskets.counts > 0).view(np.uint8)  # PURCHASED or RETURNED
        if baskets.is_browsed is not None:
            states[baskets.is_browsed] = InteractionState.BROWSED
        vectors = cls(baskets.bucket, baskets.basket_ids, baskets.offsets, items, states, weights)
        vectors = replace(vectors, variant_ids=baskets.variant_ids, variants=baskets.variants, **entry_arrays)
        is_known = items != UNKNOWN_INDEX
        if is_known.all():
            return vectors
        return vectors._select_entries(vectors.user_ids, filter_offsets(vectors.offsets, is_known), is_known)

    @classmethod
    def from_single_items(cls, bucket: int, keys: pl.DataFrame, items: Array, weight: int) -> Self:
        """Build a synthetic user for each key, who purchased that item alone, or nothing for UNKNOWN_INDEX."""
        is_known = items != UNKNOWN_INDEX
        states = np.full(np.count_nonzero(is_known), InteractionState.PURCHASED, np.uint8)
        weights = np.full(len(states), weight, np.uint32)
        return cls(bucket, keys, compute_offsets(is_known), items[is_known], states, weights)

    @classmethod
    def build_empty(cls, keys: pl.DataFrame) -> Self:
        return cls.from_single_items(0, keys, np.full(len(keys), UNKNOWN_INDEX, np.uint32), weight=1)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def has_state(self, state: int) -> Array:
        return self.states == int(state)  # an IntEnum would promote the array to int64

    def slice_users(self, start: int, stop: int) -> Self:
        offsets = self.offsets[start : stop + 1]
        return self._select_entries(self.user_ids[start:stop], offsets - offsets[0], slice(offsets[0], offsets[-1]))

    def _select_entries(self, user_ids: pl.DataFrame, offsets: Array, entries: Array | slice) -> Self:
        arrays = {name: getattr(self, name)[entries] for name in _ENTRY_FIELDS if getattr(self, name) is not None}
        return replace(self, user_ids=user_ids, offsets=offsets, **arrays)

    def to_csr(self, weight_type: type = np.float64) -> CsrMatrix:
        return CsrMatrix(self.offsets, self.items, make_readonly(self.weights.astype(weight_type)))

    @classmethod
    def collect_entries(cls, buckets: Iterable[Self], catalogue: Catalogue, items: Array) -> pl.DataFrame:
        """Return the users and weights of `items` from all buckets, as `key`, `id` and `value`."""
        frames = []
        for vectors in buckets:
            is_selected = np.isin(vectors.items, items) & (vectors.weights > 0)
            item_ids = catalogue.ids.gather(vectors.items[is_selected])
            user_ids = vectors.user_ids["id"].gather(expand_row_indices(vectors.offsets)[is_selected])
            weights = vectors.weights[is_selected].astype(np.float64)
            frames.append(pl.DataFrame({"key": item_ids, "id": user_ids, "value": weights}))
        return pl.concat(frames)


def _compute_purchase_weights(baskets: Baskets, weighting: WeightingSettings) -> Array:
    is_purchased = baskets.counts > 0
    weights = baskets.counts
    if weighting.weight == "binary":
        weights = is_purchased.view(np.uint8)
    elif weighting.weight == "log":
        weights = np.log1p(baskets.counts.astype(np.float64))
    if not weighting.half_life:
        return weights

    assert baskets.min_age_seconds is not None, "ingestion requires timestamps when half-life is set"
    users = expand_row_indices(baskets.offsets)
    min_age_by_user, _ = compute_range_by_key(users, len(baskets.basket_ids), baskets.min_age_seconds, is_purchased)
    inactive_seconds = min_age_by_user.take(users)
    age_seconds = np.maximum(baskets.min_age_seconds, inactive_seconds)
    return weights * compute_exponential_decay(age_seconds, inactive_seconds, weighting.half_life)


def build_user_vectors(
    baskets: Baskets, catalogue: Catalogue, weighting: WeightingSettings, *, uses_forecast: bool
) -> UserVectors:
    weights = _compute_purchase_weights(baskets, weighting)
    if not uses_forecast:
        return UserVectors.from_baskets(baskets, catalogue, weights)

    assert baskets.min_age_seconds is not None and baskets.max_age_seconds is not None
    assert baskets.event_counts is not None
    period_seconds = np.float32(compute_period_seconds(catalogue, catalogue.primary_basket_type))
    min_ages = baskets.min_age_seconds.astype(np.float32) / period_seconds
    max_ages = baskets.max_age_seconds.astype(np.float32) / period_seconds
    if not weighting.half_life:
        weights = weights * compute_power_decay(min_ages).astype(np.float64)
    strengths = compute_decayed_count(baskets.event_counts.astype(np.float32), max_ages, min_ages)
    browsed = baskets.is_browsed
    if browsed is not None:
        event_weights = baskets.event_counts[browsed]
        strengths[browsed] = compute_browse_strength(event_weights, max_ages[browsed], min_ages[browsed])
        weights[browsed] = BROWSE_WEIGHT_RATIO * strengths[browsed]
    fee_ids = catalogue.items.filter("is_fee")["id"]
    if len(fee_ids):  # paying for postage is no evidence of a preference
        is_fee = baskets.item_ids["id"].is_in(fee_ids.implode()).to_numpy()
        weights[is_fee.take(baskets.items)] = 0

    users = expand_row_indices(baskets.offsets)
    totals = sum_by_key(users, len(baskets.basket_ids), weights)
    weights *= (SCORE_SCALE / np.where(totals > 0, totals, 1)).take(users)
    history = {"min_ages": min_ages, "max_ages": max_ages, "event_counts": baskets.event_counts}
    return UserVectors.from_baskets(baskets, catalogue, weights.astype(np.float32), strengths=strengths, **history)
