"""Low-rank vectors of items and users, which relate items that share no buyer. Browsing counts too.

The basis spans the leading singular vectors of the normalized user-item matrix, and is found by subspace iteration on
a sample of users. A user's vector is the normalized sum of their items' vectors.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix, compute_offsets, expand_row_indices, locate_row_entries
from grms_luigi.kernels.reranking import multiply_rows, sum_weighted_rows
from grms_luigi.mapreduce.block import Block
from grms_luigi.model.baskets import Baskets
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.popularity_forecast import compute_period_seconds
from grms_luigi.model.vocabulary import hash_ids, sample_ids

DIMENSION_COUNT = 32
ITERATION_COUNT = 3
MAX_EMBEDDED_ITEMS = 50_000  # the most popular ones; the others have a vector of zeros
BROWSE_WEIGHT = 0.4  # of a purchase's weight
USER_SMOOTHING = 3
ITEM_SMOOTHING = 10
BUYER_HALF_LIFE_PERIODS = 1
PRIOR_BUYER_COUNT = 3  # an item's buyers are averaged with this many average users
VECTOR_SCALE = 4096  # a vector's length is at most 2, so its values fit int16 and its products int32
EPSILON = 1e-9


@dataclass(frozen=True, eq=False)
class UserSample(Block):
    """The purchased or browsed items of some users, in CSR form."""

    user_hashes: Array
    offsets: Array
    items: Array
    weights: Array
    age_periods: Array  # of the first purchase or browse event

    @classmethod
    def from_baskets(cls, baskets: Baskets, catalogue: Catalogue, entry_weights: Array, user_fraction: float) -> Self:
        assert baskets.max_age_seconds is not None
        users = np.flatnonzero(sample_ids(baskets.basket_ids, user_fraction))
        offsets, entries = locate_row_entries(baskets.offsets, users)
        items = catalogue.encode_ids(baskets.item_ids).take(baskets.items[entries])
        weights = (baskets.counts[entries] > 0).astype(np.float32)
        if baskets.is_browsed is not None:
            weights[baskets.is_browsed[entries]] = BROWSE_WEIGHT
        weights *= entry_weights[entries]
        ages = baskets.max_age_seconds[entries].astype(np.float32) / compute_period_seconds(catalogue, "user")
        is_kept = items < min(len(catalogue), MAX_EMBEDDED_ITEMS)
        rows = CsrMatrix(offsets, items, weights).filter_entries(is_kept)
        return cls(hash_ids(baskets.basket_ids)[users], *rows, ages[is_kept])

    @classmethod
    def merge_blocks(cls, blocks: Iterable[Self]) -> Self:
        """Return all the users, in an order that the buckets do not affect."""
        blocks = list(blocks)
        user_hashes = np.concatenate([block.user_hashes for block in blocks])
        order = np.argsort(user_hashes)
        lengths = np.concatenate([np.diff(block.offsets) for block in blocks])
        offsets, entries = locate_row_entries(compute_offsets(lengths), order)
        names = ("items", "weights", "age_periods")
        arrays = (np.concatenate([getattr(block, name) for block in blocks])[entries] for name in names)
        return cls(user_hashes[order], offsets, *arrays)


def _normalize_rows(vectors: Array) -> Array:
    return vectors / (np.sqrt(np.einsum("rd,rd->r", vectors, vectors))[:, None] + np.float32(EPSILON))


def _round_vectors(vectors: Array) -> Array:
    return np.rint(VECTOR_SCALE * vectors).astype(np.int16)


def _orthonormalize_columns(vectors: Array) -> Array:
    """Use the Cholesky factor of the Gram matrix. Unlike a QR decomposition, it makes no multithreaded call."""
    gram = np.einsum("ra,rb->ab", vectors, vectors, dtype=np.float64)
    gram += EPSILON * (np.trace(gram) + 1) * np.eye(len(gram))  # a small log has fewer items than dimensions
    inverse_factor = np.linalg.inv(np.linalg.cholesky(gram))
    return np.einsum("ra,ba->rb", vectors, inverse_factor).astype(np.float32)


def _create_random_vectors(item_ids: pl.DataFrame) -> Array:
    """Return signs that depend only on each item's id, so that the basis changes little from night to night."""
    bits = hash_ids(item_ids)[:, None] >> np.arange(DIMENSION_COUNT, dtype=np.uint64) & 1
    return 2 * bits.astype(np.float32) - 1


@dataclass(frozen=True, eq=False)
class ItemEmbeddings(Block):
    """Two flat matrices with a row for each embedded item, and a last row of zeros for all the others."""

    item_vectors: Array
    buyer_vectors: Array  # the mean of the item's recent buyers' vectors, less `mean_user_vector`
    mean_user_vector: Array

    @classmethod
    def fit(cls, sample: UserSample, catalogue: Catalogue) -> Self:
        users = expand_row_indices(sample.offsets)
        items = sample.items
        user_count = len(sample.user_hashes)
        basis = _create_random_vectors(catalogue.items.select("id").head(MAX_EMBEDDED_ITEMS))
        row_count = len(basis) + 1
        user_scales = (np.bincount(users, sample.weights, user_count) + USER_SMOOTHING) ** -0.5
        item_scales = (np.bincount(items, sample.weights, row_count) + ITEM_SMOOTHING) ** -0.5
        entries = sample.weights * user_scales[users] * item_scales[items]
        for _ in range(ITERATION_COUNT):
            projections = sum_weighted_rows(users, user_count, basis, items, entries)
            basis = _orthonormalize_columns(sum_weighted_rows(items, row_count, projections, users, entries))
        item_vectors = (basis * item_scales[:, None]).astype(np.float32)

        user_vectors = _normalize_rows(sum_weighted_rows(users, user_count, item_vectors, items, sample.weights))
        mean_user_vector = user_vectors.sum(axis=0) / np.float32(max(1, user_count))
        buyer_weights = sample.weights * 0.5 ** (sample.age_periods / BUYER_HALF_LIFE_PERIODS)
        buyer_weights = buyer_weights / (np.bincount(items, buyer_weights, row_count) + PRIOR_BUYER_COUNT)[items]
        buyer_vectors = sum_weighted_rows(items, row_count, user_vectors - mean_user_vector, users, buyer_weights)
        return cls(item_vectors.ravel(), buyer_vectors.ravel(), mean_user_vector)

    @cached_property
    def _item_directions(self) -> Array:
        return _round_vectors(_normalize_rows(self.item_vectors.reshape(-1, DIMENSION_COUNT)))

    @cached_property
    def _rounded_buyer_vectors(self) -> Array:
        return _round_vectors(self.buyer_vectors.reshape(-1, DIMENSION_COUNT))

    def compare_with_items(self, users: CsrMatrix, candidates: CsrMatrix) -> Array:
        """Return the cosine between each candidate and the weighted items of its user."""
        return self._multiply_vectors(self._embed_users(users), candidates, self._item_directions)

    def compare_with_buyers(self, users: CsrMatrix, candidates: CsrMatrix) -> Array:
        """Return how much each candidate's user resembles its recent buyers."""
        user_vectors = self._embed_users(users) - self.mean_user_vector
        return self._multiply_vectors(user_vectors, candidates, self._rounded_buyer_vectors)

    def _multiply_vectors(self, user_vectors: Array, candidates: CsrMatrix, rounded_item_vectors: Array) -> Array:
        items = self._locate_items(candidates.columns)
        products = multiply_rows(_round_vectors(user_vectors), candidates.offsets, rounded_item_vectors, items)
        return products / VECTOR_SCALE**2

    def _locate_items(self, items: Array) -> Array:
        """Return the row of each of `items`."""
        return np.minimum(items, len(self.item_vectors) // DIMENSION_COUNT - 1)

    def _embed_users(self, users: CsrMatrix) -> Array:
        """Return a unit vector for each row of weighted items."""
        item_vectors = self.item_vectors.reshape(-1, DIMENSION_COUNT)
        rows = expand_row_indices(users.offsets)
        items = self._locate_items(users.columns)
        return _normalize_rows(sum_weighted_rows(rows, len(users.offsets) - 1, item_vectors, items, users.values))
