"""The stored form of the final lists."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NotRequired, Self, TypedDict

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, compute_offsets, expand_row_indices, locate_row_entries, split_by_size
from grms_luigi.kernels.grouping import count_by_key
from grms_luigi.mapreduce.block import Block, release_mapped_pages
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.part_file import read_parts
from grms_luigi.model.candidates.cold_start import COLD_START_LABEL
from grms_luigi.model.scoring_context import ScoringContext
from grms_luigi.model.vocabulary import UNKNOWN_INDEX
from grms_luigi.storage import get_storage

BEST_SELLER_COUNT = 50
MAX_BLOCK_ROWS = 500_000


class ScoreOrigin(IntEnum):
    MODEL = 0
    ADJUSTED = 1  # the model's score, changed to stay in order beside a pin or within 32 bits
    LAUNCH = 2
    PIN = 3


ORIGIN_LABELS = (None, "keeping the list in order", COLD_START_LABEL, "being pinned")


@dataclass(frozen=True, eq=False)
class RankedLists(Block):
    """A list for each of `keys`, which are sorted by id. A list may be empty.

    `products` and `because` are rows of the products in the `ScoringContext` that is stored with the lists.
    """

    keys: pl.DataFrame
    offsets: Array
    products: Array
    scores: Array
    because: Array | None
    origins: Array | None = None  # values of `ScoreOrigin`; None if all are MODEL

    @classmethod
    def read(cls, output: JobOutput) -> Iterator[Self]:
        return (block for block in read_parts(output.list_parts()) if isinstance(block, cls))

    @classmethod
    def concatenate(cls, blocks: list[RankedLists]) -> Self:
        because = [block.because for block in blocks if block.because is not None]
        has_origins = any(block.origins is not None for block in blocks)
        return cls(
            keys=pl.concat([block.keys for block in blocks], rechunk=True),
            offsets=compute_offsets(np.concatenate([np.diff(block.offsets) for block in blocks])),
            products=np.concatenate([block.products for block in blocks]),
            scores=np.concatenate([block.scores for block in blocks]),
            because=np.concatenate(because) if because else None,
            origins=np.concatenate([block.get_origins() for block in blocks]) if has_origins else None,
        )

    def get_origins(self) -> Array:
        return np.zeros(len(self.products), np.uint8) if self.origins is None else self.origins

    def get_labels(self) -> list[str | None]:
        """Return the reason for each row that a pin or a launch put on its list, and None for the others."""
        return [ORIGIN_LABELS[origin] if origin >= ScoreOrigin.LAUNCH else None for origin in self.get_origins()]

    def to_frame(self, product_ids: pl.Series) -> pl.DataFrame:
        list_indices = expand_row_indices(self.offsets)
        row_numbers = np.arange(1, len(list_indices) + 1, dtype=np.int32)
        columns = {
            "user_id": self.keys["id"].gather(list_indices),
            "item_id": product_ids.gather(self.products),
            "score": self.scores.astype(np.int64) if self.scores.dtype.kind == "u" else self.scores,
            "rank": row_numbers - self.offsets.astype(np.int32).take(list_indices),
        }
        if self.because is not None:
            columns["because"] = product_ids.gather(pl.Series(self.because).replace(UNKNOWN_INDEX, None))
        return pl.DataFrame(columns)

    def slice_lists(self, start: int, stop: int) -> RankedLists:
        offsets = self.offsets[start : stop + 1]
        return self._select_entries(self.keys[start:stop], offsets - offsets[0], slice(offsets[0], offsets[-1]))

    def take_lists(self, indices: Array) -> RankedLists:
        return self._select_entries(self.keys[indices], *locate_row_entries(self.offsets, indices))

    def _select_entries(self, keys: pl.DataFrame, offsets: Array, entries: Array | slice) -> RankedLists:
        because = None if self.because is None else self.because[entries]
        origins = None if self.origins is None else self.origins[entries]
        return RankedLists(keys, offsets, self.products[entries], self.scores[entries], because, origins)


def read_sorted_lists(output: JobOutput) -> Iterator[RankedLists]:
    """Yield all lists by key, in blocks of bounded size. Sorted rows do not depend on the buckets, and load faster.

    Remote lists are sorted only within a block, because all of them may not fit on this machine.
    """
    blocks = RankedLists.read(output)
    if get_storage(output.path).is_local:
        yield from _merge_by_key(list(blocks))
    else:
        for block in blocks:
            yield from _merge_by_key([block])


def _merge_by_key(blocks: list[RankedLists]) -> Iterator[RankedLists]:
    if not blocks:
        return
    order = pl.concat(block.keys for block in blocks)["id"].arg_sort().to_numpy()
    block_indices = np.repeat(np.arange(len(blocks)), [len(block.keys) for block in blocks])[order]
    lengths = np.concatenate([np.diff(block.offsets) for block in blocks])[order]
    cursors = np.zeros(len(blocks), np.int64)
    for start, stop in split_by_size(lengths, MAX_BLOCK_ROWS):
        list_counts = np.bincount(block_indices[start:stop], minlength=len(blocks))
        used_indices = np.flatnonzero(list_counts)
        ends = cursors + list_counts
        slices = [blocks[index].slice_lists(cursors[index], ends[index]) for index in used_indices]
        order_by_block = np.argsort(block_indices[start:stop], kind="stable")
        yield RankedLists.concatenate(slices).take_lists(np.argsort(order_by_block))
        cursors = ends
        release_mapped_pages(blocks[index] for index in used_indices)


class ListStatistics(TypedDict):
    """The keys are stored in manifests and run summaries."""

    rows: int
    lists: int
    items_listed: int
    best_seller_rows: int
    longest_owner: int
    longest_item: int
    whole: bool
    exposure: NotRequired[dict[str, int]]  # how many lists hold each boosted or pinned product


def _get_max_length(ids: pl.Series) -> int:
    return int(ids.str.len_chars().to_numpy().max(initial=0))


def _count_exposure(row_counts: Array, context: ScoringContext, pinned_products: Iterable[int]) -> dict[str, int]:
    """Count the lists that hold each boosted or pinned product, or another variant of it."""
    products = context.variants.products
    reported_products = sorted({*context.variants.representatives[context.boosts > 1].tolist(), *pinned_products})
    list_counts = np.bincount(products["item"], row_counts).astype(np.int64)
    return {
        product_id: int(list_counts[item]) for product_id, item in products[reported_products, ["id", "item"]].rows()
    }


def compute_list_statistics(
    blocks: Iterable[RankedLists], context: ScoringContext, pinned_products: Iterable[int] = ()
) -> ListStatistics:
    products = context.variants.products
    row_counts = np.zeros(len(products), np.int64)
    list_count = 0
    max_key_length = 0
    for block in blocks:
        row_counts += count_by_key(block.products, len(products))
        list_count += int(np.count_nonzero(np.diff(block.offsets)))
        max_key_length = max(max_key_length, _get_max_length(block.keys["id"]))
    statistics: ListStatistics = {
        "rows": int(row_counts.sum()),
        "lists": list_count,
        "items_listed": int(np.count_nonzero(row_counts)),
        "best_seller_rows": int(row_counts[products["item"].to_numpy() < BEST_SELLER_COUNT].sum()),
        "longest_owner": max_key_length,
        "longest_item": _get_max_length(products["id"]),
        "whole": context.has_integer_scores,
    }
    if exposure := _count_exposure(row_counts, context, pinned_products):
        statistics["exposure"] = exposure
    return statistics
