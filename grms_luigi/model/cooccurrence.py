"""Step 2: baskets go to the reducers that count their items' rows. A reducer's items are a stripe."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import (
    Array,
    CsrMatrix,
    compute_offsets,
    downcast_counts,
    expand_row_indices,
    locate_row_entries,
    split_by_size,
)
from grms_luigi.kernels.grouping import group_by_key, take_rows, transpose_columns
from grms_luigi.kernels.pair_counting import (
    NeighbourCriteria,
    RowAccumulator,
    count_all_pairs,
    count_neighbour_pairs,
    select_regression_inputs,
)
from grms_luigi.kernels.similarities import MeasureKind, MeasureParameters
from grms_luigi.kernels.tiling import split_into_tiles
from grms_luigi.mapreduce.block import Block
from grms_luigi.model.baskets import Baskets
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.similarity.measures import ResolvedSimilarity
from grms_luigi.model.sizing import MatrixPlan

# A regression treats two neighbours as uncorrelated unless their entry passes both limits.
MIN_GRAM_CORRELATION = 0.01
MAX_GRAM_ENTRIES_PER_ITEM = 500


def build_kernel_measure(catalogue: Catalogue, similarity: ResolvedSimilarity) -> MeasureParameters:
    """Return the measure as the kernels take it. A regression counts pairs as `walk` does."""
    name = "walk" if similarity.measure.weights_baskets else similarity.name
    item_support = catalogue.get_support(similarity.basket_type)
    basket_count = catalogue.totals[f"{similarity.basket_type}s"]
    return MeasureParameters.from_support(name, item_support, basket_count, similarity.alpha, similarity.beta)


def compute_weight_scale(catalogue: Catalogue, similarity: ResolvedSimilarity) -> float:
    """Return the factor that brings the average purchase's basket weight to 1."""
    sizes, basket_counts = catalogue.get_histogram(f"{similarity.basket_type} sizes")
    purchase_counts = sizes * basket_counts
    basket_weights = similarity.compute_basket_weight(sizes.clip(1).astype(float))
    return float(purchase_counts.sum() / (purchase_counts * basket_weights).sum())


@dataclass(frozen=True, eq=False)
class BasketBatch(Block):
    """The baskets that hold an item of one stripe, with items by catalogue index."""

    offsets: Array
    items: Array

    @classmethod
    def partition_baskets(
        cls, baskets: Baskets, catalogue: Catalogue, stripe_count: int, max_basket: int | None
    ) -> Iterator[tuple[int, Self]]:
        offsets, local_items = baskets.get_purchases()
        if not max_basket:
            baskets.check_size_limit(np.diff(offsets))
        items = catalogue.encode_ids(baskets.item_ids).take(local_items)
        stripes = items % np.uint32(stripe_count)
        stripe_offsets, basket_indices = group_by_key(stripes, stripe_count, expand_row_indices(offsets))
        for stripe in np.flatnonzero(np.diff(stripe_offsets)).tolist():
            sorted_indices = basket_indices[stripe_offsets[stripe] : stripe_offsets[stripe + 1]]
            is_first = np.r_[True, sorted_indices[1:] != sorted_indices[:-1]]
            yield stripe, cls(*take_rows(offsets, items, sorted_indices.compress(is_first)))


@dataclass(frozen=True, eq=False)
class CooccurrenceBlock(Block):
    """The rows of `source_items` within one tile. The diagonal is omitted: it is the catalogue's support."""

    first_item: int
    width: int
    source_items: Array
    offsets: Array
    columns: Array
    counts: Array
    similarities: Array | None  # only if counting computed them; under a regression, the weighted co-occurrence

    def to_entries(self, catalogue: Catalogue) -> pl.DataFrame:
        source_ids = catalogue.ids.gather(self.source_items[expand_row_indices(self.offsets)])
        target_ids = catalogue.ids.gather(self.columns + np.uint32(self.first_item))
        return pl.DataFrame({"key": source_ids, "id": target_ids, "value": self.counts})


@dataclass(frozen=True, eq=False)
class GramEntries(Block):
    """Rows of a regression's Gram matrix: the diagonal, and the entries with the highest correlation."""

    source_items: Array
    diagonal: Array
    offsets: Array
    columns: Array
    values: Array

    @classmethod
    def merge_blocks(cls, blocks: Iterable[Block], item_count: int) -> tuple[Array, CsrMatrix]:
        """Return the whole diagonal and every item's row. Blocks of other types are skipped."""
        parts = [block for block in blocks if isinstance(block, cls)]
        diagonal = np.zeros(item_count, np.float32)
        lengths = np.zeros(item_count, np.int64)
        for part in parts:
            diagonal[part.source_items] = part.diagonal
            lengths[part.source_items] = np.diff(part.offsets)
        offsets = compute_offsets(lengths)
        matrix = CsrMatrix(offsets, np.empty(offsets[-1], np.uint32), np.empty(offsets[-1], np.float32))
        for part in parts:
            _, entry_indices = locate_row_entries(offsets, part.source_items)
            matrix.columns[entry_indices] = part.columns
            matrix.values[entry_indices] = part.values
        return diagonal, matrix


class _StripeCounter:
    """Counts the rows of one reducer's items, from all the baskets that hold them."""

    def __init__(
        self,
        stripe_index: int,
        batches: list[BasketBatch],
        catalogue: Catalogue,
        similarity: ResolvedSimilarity,
        plan: MatrixPlan,
    ) -> None:
        self.catalogue = catalogue
        self.similarity = similarity
        self.plan = plan
        self.measure = build_kernel_measure(catalogue, similarity)
        self.pair_estimates = catalogue.get_pair_estimates(similarity.basket_type)
        sizes = np.concatenate([np.diff(batch.offsets) for batch in batches])
        basket_weights = sizes[:0]  # empty if pairs are only counted
        if similarity.measure.weights_baskets:
            max_size = catalogue.get_histogram(f"{similarity.basket_type} sizes")[0][-1]
            basket_weights = self.measure.compute_basket_weights(np.arange(max_size + 1), similarity.gamma).take(sizes)
        basket_items = np.concatenate([batch.items for batch in batches])
        self.baskets = CsrMatrix(compute_offsets(sizes), basket_items, basket_weights)
        self.items = np.arange(stripe_index, len(catalogue), plan.stripe_count, dtype=np.uint32)
        self.item_offsets, self.basket_indices = transpose_columns(self.baskets, self.items, len(catalogue))
        self.accumulator = RowAccumulator.allocate(len(catalogue))

    def count_pairs(self) -> Iterator[CooccurrenceBlock]:
        similarity = self.similarity
        max_length = min(similarity.max_neighbours or len(self.catalogue), len(self.catalogue))
        for items, item_baskets in self._split_items(max_length):
            counts = self._allocate_rows(items, max_length, np.uint32)
            arguments = (items, item_baskets, self.baskets, self.accumulator, similarity.min_support, counts)
            values = None
            if similarity.max_neighbours or similarity.measure.weights_baskets:
                values = np.empty(len(counts.values), np.float32)
                count_neighbour_pairs(*arguments, self.measure, max_length, values)
            else:
                count_all_pairs(*arguments)
            yield from self._split_by_tile(items, counts, None if self.measure.kind == MeasureKind.COUNT else values)

    def count_regression_inputs(self) -> Iterator[CooccurrenceBlock | GramEntries]:
        """Yield whole rows, nearest first, because a regression needs all of an item's neighbours at once."""
        similarity = self.similarity
        item_count = len(self.catalogue)
        scale = compute_weight_scale(self.catalogue, similarity) / self.measure.unit_weight
        support = self.catalogue.get_support(similarity.basket_type).clip(1).astype(float)
        inverse_norms = (support + similarity.l2_penalty) ** -0.5  # an entry times both items' is their correlation
        neighbour_scales = scale * similarity.compute_neighbour_scale(support)
        criteria = (
            NeighbourCriteria(neighbour_scales, similarity.max_neighbours, np.zeros(item_count)),
            NeighbourCriteria(scale * inverse_norms, MAX_GRAM_ENTRIES_PER_ITEM, MIN_GRAM_CORRELATION / inverse_norms),
        )
        for items, item_baskets in self._split_items(similarity.max_neighbours + MAX_GRAM_ENTRIES_PER_ITEM):
            neighbours = self._allocate_rows(items, similarity.max_neighbours, np.float32)
            gram = self._allocate_rows(items, MAX_GRAM_ENTRIES_PER_ITEM, np.float32)
            counts = np.empty(len(neighbours.values), np.uint32)
            diagonal = np.empty(len(items), np.float32)
            inputs = (items, item_baskets, self.baskets, self.accumulator, scale, similarity.min_support)
            select_regression_inputs(*inputs, *criteria, neighbours, counts, gram, diagonal)
            offsets, columns, weights = _trim_capacity(neighbours)
            counts = downcast_counts(counts[: len(columns)])
            yield CooccurrenceBlock(0, item_count, items, offsets, columns, counts, weights)
            yield GramEntries(items, diagonal, *_trim_capacity(gram))

    def _split_items(self, max_length: int) -> Iterator[tuple[Array, CsrMatrix]]:
        """Yield batches of items, with the baskets of each, whose rows of up to `max_length` pairs fit the plan."""
        lengths = np.minimum(self.pair_estimates[self.items], max_length)
        for start, stop in split_by_size(lengths, self.plan.max_batch_pairs):
            offsets = self.item_offsets[start : stop + 1]
            yield self.items[start:stop], CsrMatrix(offsets, self.basket_indices, self.basket_indices)

    def _allocate_rows(self, items: Array, max_length: int, value_type: type) -> CsrMatrix:
        size = int(np.minimum(self.pair_estimates[items], max_length).sum()) + 1
        return CsrMatrix(np.zeros(len(items) + 1, np.int64), np.empty(size, np.uint32), np.empty(size, value_type))

    def _split_by_tile(self, items: Array, counts: CsrMatrix, values: Array | None) -> Iterator[CooccurrenceBlock]:
        edges = np.array(self.plan.tile_edges)
        count_tiles = split_into_tiles(counts, edges)
        value_tiles = None if values is None else split_into_tiles(counts._replace(values=values), edges)
        for index, (start, stop) in enumerate(pairwise(self.plan.tile_edges)):
            tile = count_tiles[index]
            if len(tile.columns):
                similarities = value_tiles[index].values if value_tiles else None
                yield CooccurrenceBlock(
                    start, stop - start, items, tile.offsets, tile.columns, downcast_counts(tile.values), similarities
                )


def _trim_capacity(matrix: CsrMatrix) -> CsrMatrix:
    size = matrix.offsets[-1]
    return CsrMatrix(matrix.offsets, matrix.columns[:size], matrix.values[:size])


def count_cooccurrences(
    stripe_index: int,
    batches: Iterable[BasketBatch],
    catalogue: Catalogue,
    similarity: ResolvedSimilarity,
    plan: MatrixPlan,
) -> Iterator[CooccurrenceBlock | GramEntries]:
    counter = _StripeCounter(stripe_index, list(batches), catalogue, similarity, plan)
    return counter.count_regression_inputs() if similarity.is_regression else counter.count_pairs()
