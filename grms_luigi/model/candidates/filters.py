"""Which items may be recommended, and to whom.

candidate(user, item) = the item is listed, in stock, no fee, and selected by the settings;
                        and it is new to the user, or repeatable
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix, expand_row_indices
from grms_luigi.kernels.grouping import group_by_key
from grms_luigi.kernels.selection import CategoryQuota
from grms_luigi.mapreduce.block import Block
from grms_luigi.model.candidates.recent_items import RecentItems
from grms_luigi.model.candidates.reference_tables import ReferenceTables, check_ids_match
from grms_luigi.model.candidates.variants import VariantMap
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.setting_groups import SECONDS_PER_DAY, CandidateSettings, RankingSettings
from grms_luigi.model.user_vectors import InteractionState, UserVectors
from grms_luigi.model.vocabulary import UNKNOWN_INDEX, encode_ids


def _match_products(products: pl.DataFrame, id_list: pl.DataFrame, setting_name: str) -> pl.Series:
    """Return a mask of the products that `id_list` names, by their own id or their parent's."""
    check_ids_match(setting_name, id_list["item"], pl.concat([products["id"], products["parent"]]))
    listed_ids = id_list["item"].implode()
    return products["id"].is_in(listed_ids) | products["parent"].is_in(listed_ids)


def find_allowed_products(
    products: pl.DataFrame, catalogue: Catalogue, tables: ReferenceTables, sold_within_days: float | None
) -> pl.Series:
    is_allowed = products["available"] & (products["boost"] > 0)
    if tables.only_items is not None:
        is_allowed &= _match_products(products, tables.only_items, "only-items")
    if tables.exclude_items is not None:
        is_allowed &= ~_match_products(products, tables.exclude_items, "exclude-items")
    if sold_within_days:
        min_time = (catalogue.end_time or 0) - sold_within_days * SECONDS_PER_DAY
        recent_items = (catalogue.items["last_sold"] >= min_time).arg_true()
        is_allowed &= products["item"].is_in(recent_items.implode())
    return is_allowed


def _encode_excluded_pairs(products: pl.DataFrame, pairs: pl.DataFrame | None) -> pl.DataFrame:
    if pairs is None:
        return pl.DataFrame(schema={"id": pl.String, "item": pl.UInt32})
    items = pl.concat([products.select("item", item_id="id"), products.select("item", item_id="parent")])
    check_ids_match("exclude-pairs", pairs["item"].unique(), items["item_id"])
    return pairs.select(id="user", item_id="item").join(items.unique(), "item_id").select("id", "item").unique()


@dataclass(frozen=True, eq=False)
class CandidateFilter(Block):
    """The constraints on every list. Each array has one value for each item."""

    allowed: Array
    repeatable: Array
    item_categories: Array
    categories: pl.DataFrame  # `id`, by category index; index 0 is no category
    excluded_pairs: pl.DataFrame  # a user's `id`, and an `item` that they must not be offered
    top_n: int
    per_category: int
    recent_items: RecentItems | None = None  # further excluded pairs; set only in a running mapper or reducer

    @classmethod
    def from_products(
        cls,
        products: pl.DataFrame,
        representatives: pl.DataFrame,
        tables: ReferenceTables,
        settings: CandidateSettings,
        ranking: RankingSettings,
    ) -> Self:
        repeatable = np.full(len(representatives), settings.repeats_all)
        if tables.repeat_items is not None:
            is_listed = _match_products(products, tables.repeat_items, "repeat-items")
            repeatable[products["item"].filter(is_listed).to_numpy()] = True
        category_ids = representatives["category"].drop_nulls().unique().sort()
        categories = pl.concat([pl.Series([None], dtype=pl.String), category_ids]).to_frame("id")
        category_indices = encode_ids(categories, representatives.select(id="category"))
        return cls(
            allowed=representatives["allowed"].to_numpy(),
            repeatable=repeatable,
            item_categories=np.where(category_indices == UNKNOWN_INDEX, np.uint32(0), category_indices),
            categories=categories,
            excluded_pairs=_encode_excluded_pairs(products, tables.exclude_pairs),
            top_n=ranking.top_n,
            per_category=ranking.per_category,
        )

    @cached_property
    def max_list_length(self) -> int:
        category_sizes = np.bincount(self.item_categories[self.allowed], minlength=1)
        capped_sizes = np.minimum(category_sizes[1:], self.per_category or len(self.allowed))
        candidate_count = category_sizes[0] + capped_sizes.sum()
        return int(min(self.top_n or candidate_count, candidate_count))

    def create_quota(self) -> CategoryQuota:
        return CategoryQuota(self.per_category, self.item_categories, np.zeros(len(self.categories), np.int64))

    def group_by_category(self, items: Array) -> tuple[Array, Array]:
        """Return each category's offset, and `items` stably sorted by category."""
        return group_by_key(self.item_categories.take(items), len(self.categories), items.astype(np.uint32))

    def find_repeatable_entries(self, vectors: UserVectors, variants: VariantMap) -> Array:
        """Return a mask of the entries that may be offered again: not returned, and available in the same variant."""
        if not self.repeatable.any():
            return np.zeros(len(vectors.items), bool)
        is_repeatable = vectors.has_state(InteractionState.PURCHASED) & self.repeatable.take(vectors.items)
        return is_repeatable & variants.get_chosen_values("allowed", vectors)

    def find_candidate_entries(self, vectors: UserVectors, variants: VariantMap) -> Array:
        """Return a mask of the entries that do not exclude their item: the browsed and the repeatable."""
        return vectors.has_state(InteractionState.BROWSED) | self.find_repeatable_entries(vectors, variants)

    def find_excluded_items(self, vectors: UserVectors, variants: VariantMap) -> CsrMatrix:
        """Return the items that each user must not be offered."""
        entries = CsrMatrix(vectors.offsets, vectors.items, vectors.items)
        excluded = entries.filter_entries(~self.find_candidate_entries(vectors, variants))
        pairs = self.excluded_pairs
        if self.recent_items:
            pairs = pl.concat([pairs, *self.recent_items.read_pairs(vectors.bucket, vectors.user_ids["id"])])
        if not len(pairs):
            return excluded
        pairs = vectors.user_ids.with_row_index().join(pairs, "id")
        users = np.concatenate([expand_row_indices(excluded.offsets), pairs["index"].to_numpy()])
        items = np.concatenate([excluded.columns, pairs["item"].to_numpy()])
        offsets, items = group_by_key(users, len(vectors), items)
        return CsrMatrix(offsets, items, items)
