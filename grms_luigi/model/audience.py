"""How likely each user is to buy one of some target items. It reads step 1's buckets twice, one at a time.

    weight(user, item) = support(item) ^ -¼ / (1 + age / (2 periods))
    activity(user)     = the sum of the user's weights
    score(user)        = activity × (2 + lift by co-occurrence) / 3 × (1 + lift by content) / 2

The activity is relative to the average user's. A lift is the mean affinity of the user's items to the targets, relative
to that of all purchases, and is 1 if no item has any affinity. A typical user therefore scores about 1.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, expand_row_indices
from grms_luigi.model.baskets import Baskets
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.popularity_forecast import compute_period_seconds
from grms_luigi.model.similarity.content import build_token_matrix, tokenize_names
from grms_luigi.model.similarity.measures import BasketType
from grms_luigi.model.user_vectors import BROWSE_WEIGHT_RATIO, InteractionState, UserVectors

HALF_WEIGHT_PERIODS = 2
SUPPORT_EXPONENT = -0.25  # a rare item is stronger evidence than a best seller
CONTENT_EXPONENT = 4  # of the cosine, so that near matches dominate
COOCCURRENCE_OFFSET = 2
CONTENT_OFFSET = 1
WEIGHT_SCALE = 2**24  # weights add up as integers, so that no sum depends on the buckets


def compute_content_affinities(attributes: pl.DataFrame, targets: Array) -> Array:
    """Return each item's affinity to `targets`, from the TF-IDF cosine of its `name`, `category` and `brand`."""
    rows = attributes.with_row_index("item")
    labels = [rows.select("item", token=pl.lit(f"{name}:") + pl.col(name)) for name in ("category", "brand")]
    tokens = build_token_matrix(pl.concat([tokenize_names(attributes["name"]), *labels]), len(attributes))
    items = expand_row_indices(tokens.offsets)
    affinities = np.zeros(len(attributes))
    for target in targets:
        entries = slice(*tokens.offsets[target : target + 2])
        target_weights = np.zeros(int(tokens.columns.max(initial=0)) + 1)
        target_weights[tokens.columns[entries]] = tokens.values[entries]
        cosines = np.bincount(items, tokens.values * target_weights.take(tokens.columns), len(attributes))
        affinities += cosines**CONTENT_EXPONENT
    affinities[targets] = affinities[targets].clip(min=1)  # a target with no tokens may still have been browsed
    return affinities


def build_audience_vectors(baskets: Baskets, catalogue: Catalogue) -> UserVectors:
    """Return a bucket's users, with integer weights. A returned item or a fee has none."""
    weights = (baskets.counts > 0).astype(np.float64)
    if baskets.is_browsed is not None:
        weights[baskets.is_browsed] = BROWSE_WEIGHT_RATIO
    if baskets.min_age_seconds is not None:
        period_seconds = compute_period_seconds(catalogue, baskets.basket_type)
        weights /= 1 + baskets.min_age_seconds / (HALF_WEIGHT_PERIODS * period_seconds)
    vectors = UserVectors.from_baskets(baskets, catalogue, weights, strengths=None)
    item_weights = catalogue.get_support(baskets.basket_type).clip(min=1) ** SUPPORT_EXPONENT
    item_weights *= ~catalogue.items["is_fee"].to_numpy()
    return replace(vectors, weights=np.ceil(WEIGHT_SCALE * vectors.weights * item_weights.take(vectors.items)))


def _sum_by_user(vectors: UserVectors, values: Array) -> Array:
    return np.bincount(expand_row_indices(vectors.offsets), values, len(vectors))


def _find_owned_entries(vectors: UserVectors, is_target: Array) -> Array:
    return is_target.take(vectors.items) & ~vectors.has_state(InteractionState.BROWSED)


def score_audience(
    read_buckets: Callable[[], Iterable[UserVectors]], catalogue: Catalogue, attributes: pl.DataFrame, targets: Array
) -> Iterator[pl.DataFrame]:
    """Yield each bucket's `user` and `score`, without the users who bought or returned a target.

    `read_buckets` yields the results of `build_audience_vectors`. `attributes` has a row for each item of the
    catalogue, and then for each target that is not in it. `targets` are sorted indices of its rows.
    """
    item_count = len(catalogue)
    is_target = np.isin(np.arange(item_count), targets)
    shared_weights = np.zeros(item_count)
    item_weights = np.zeros(item_count)  # without the targets' own purchases
    user_count = 0
    for vectors in read_buckets():
        target_weights = _sum_by_user(vectors, vectors.weights * is_target.take(vectors.items))
        target_shares = target_weights / _sum_by_user(vectors, vectors.weights).clip(min=1)
        entry_weights = vectors.weights * ~_find_owned_entries(vectors, is_target)
        shared = np.ceil(entry_weights * np.repeat(target_shares, np.diff(vectors.offsets)))
        shared_weights += np.bincount(vectors.items, shared, item_count)
        item_weights += np.bincount(vectors.items, entry_weights, item_count)
        user_count += len(vectors)

    total_weight = max(1, item_weights.sum())
    affinities_with_offsets = (
        (shared_weights / catalogue.get_support(BasketType.USER).clip(min=1), COOCCURRENCE_OFFSET),
        (compute_content_affinities(attributes, targets)[:item_count], CONTENT_OFFSET),
    )
    item_factors = []
    for affinities, offset in affinities_with_offsets:
        if mean_affinity := (affinities * item_weights).sum() / total_weight:
            item_factors.append((offset + affinities / mean_affinity) / (offset + 1))
    for vectors in read_buckets():
        activities = _sum_by_user(vectors, vectors.weights)
        scores = activities * (user_count / total_weight)
        for factors in item_factors:
            scores *= _sum_by_user(vectors, vectors.weights * factors.take(vectors.items)) / activities.clip(min=1)
        is_owner = _sum_by_user(vectors, _find_owned_entries(vectors, is_target)) > 0
        yield vectors.user_ids.select(user="id", score=scores.astype(np.float32)).filter(~is_owner)
