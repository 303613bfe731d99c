"""Launches: a boosted new item borrows the score of a list's rows, less and less as it gains evidence of its own.

    novelty = (1 - buyers / mature buyers) × (1 - time since the first sale / launch duration)
    score   = max(its own score, novelty × boost × COLD_START_SHARE × the anchor's score)
    reach   = novelty × MAX_REACH × (1 - 1 / boost²), the fraction of the lists on which it may borrow

An anchor is a row of the item's category. Each anchors one launched item at most, the best row first. While the whole
category is new, any row may be the anchor, with the novelty of the category's least new item.
"""

import zlib

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix, compute_offsets
from grms_luigi.kernels.steering import LaunchGroups, add_launched_items
from grms_luigi.model.candidates.filters import CandidateFilter
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.setting_groups import SECONDS_PER_DAY

COLD_START_LABEL = "being new and boosted"
COLD_START_SHARE = 0.5
MAX_REACH = 0.5
MATURE_SUPPORT_RANGE = (10, 50)  # bounds the mean support, at which an item is no longer new
MAX_LAUNCH_SECONDS = 90 * SECONDS_PER_DAY
MAX_LAUNCH_LOG_SHARE = 0.5  # of the log's time span: in a short log, every item's first sale is recent


def compute_novelty(catalogue: Catalogue, item_count: int) -> Array:
    """Return a number for each item that falls from 1, with no sales, to 0."""
    support = catalogue.get_support(catalogue.primary_basket_type)
    mature_support = np.clip(support.sum() / max(1, np.count_nonzero(support)), *MATURE_SUPPORT_RANGE)
    ages = catalogue.items["age_seconds"].to_numpy()
    launch_seconds = np.clip(MAX_LAUNCH_LOG_SHARE * ages.max(initial=0), 1, MAX_LAUNCH_SECONDS)
    novelty = (1 - support / mature_support).clip(0) * (1 - ages / launch_seconds).clip(0)
    return np.pad(novelty, (0, item_count - len(novelty)), constant_values=1)


def _hash_ids(ids: pl.Series) -> Array:
    return np.fromiter((zlib.crc32(text.encode()) for text in ids), np.int64, len(ids))


class ColdStartItems:
    def __init__(self, candidates: CandidateFilter, novelty: Array, boosts: Array, item_ids: pl.Series) -> None:
        self.mask = candidates.allowed & (novelty > 0) & (boosts > 1)
        self.unboosted_shares = COLD_START_SHARE * novelty * self.mask
        categories = candidates.item_categories.astype(np.int64)
        self._anchor_groups = np.where(self.mask, -1, categories)
        category_novelty = np.ones(len(candidates.categories))
        np.minimum.at(category_novelty, categories[candidates.allowed], novelty[candidates.allowed])

        last_group = len(candidates.categories)
        columns = {"item": np.arange(len(boosts), dtype=np.uint32), "id": item_ids, "boost": boosts}
        items = pl.DataFrame(columns | {"group": categories, "novelty": novelty}).filter(self.mask)
        any_category = items.with_columns(
            group=pl.lit(last_group, pl.Int64), novelty=category_novelty.take(categories[self.mask])
        )
        entries = pl.concat([items, any_category]).filter(pl.col("novelty") > 0)
        entries = entries.with_columns(share=COLD_START_SHARE * pl.col("boost") * pl.col("novelty"))
        entries = entries.sort("group", -pl.col("share"), "id")
        self._groups = LaunchGroups(
            offsets=compute_offsets(np.bincount(entries["group"], minlength=last_group + 1)),
            items=np.array(entries["item"]),
            shares=np.array(entries["share"]),
            reaches=np.array(entries["novelty"] * MAX_REACH * (1 - entries["boost"] ** -2.0)),
            hashes=_hash_ids(entries["id"]),
        )

    def __len__(self) -> int:
        return len(self._groups.items)

    def add_to_lists(
        self, ranked: CsrMatrix, list_ids: pl.Series | None, *, has_integer_scores: bool
    ) -> tuple[CsrMatrix, Array]:
        """Return each list's unranked scores with the launched items', and a mask of the scores that are borrowed.

        `list_ids` decide which lists an item reaches. Without them it reaches all.
        """
        groups = self._groups
        if list_ids is None:
            groups = groups._replace(reaches=np.ones_like(groups.reaches))
        list_hashes = np.zeros(len(ranked.offsets) - 1, np.int64) if list_ids is None else _hash_ids(list_ids)
        lengths = np.diff(ranked.offsets)
        capacity = (lengths + lengths.clip(max=len(self))).sum()
        scores = CsrMatrix(np.zeros_like(ranked.offsets), np.empty(capacity, np.uint32), np.empty(capacity))
        is_raised = np.zeros(capacity, bool)
        buffers = (np.zeros(len(groups.offsets), np.int64), np.zeros(len(self.mask), np.int64))
        inputs = (ranked.as_readonly(), list_hashes, groups, self._anchor_groups)
        add_launched_items(*inputs, has_integer_scores, buffers, scores, is_raised)
        end = scores.offsets[-1]
        return CsrMatrix(scores.offsets, scores.columns[:end], scores.values[:end]), is_raised[:end]
