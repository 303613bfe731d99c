"""Step 3: the similarity matrix, as tiles of columns that are used one at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Self

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix, expand_row_indices
from grms_luigi.kernels.grouping import group_by_key
from grms_luigi.kernels.similarities import MeasureParameters, compute_similarities
from grms_luigi.kernels.tiling import TileRows, assemble_tile
from grms_luigi.mapreduce.block import Block
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.part_file import read_part
from grms_luigi.mapreduce.resources import ResourceBudget
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.cooccurrence import CooccurrenceBlock, GramEntries, build_kernel_measure
from grms_luigi.model.similarity.measures import ResolvedSimilarity
from grms_luigi.model.similarity.ridge import solve_ridge_block
from grms_luigi.model.terms.formula import compute_matrix_entries
from grms_luigi.model.terms.score_term import NeighbourPairs


@dataclass(frozen=True, eq=False)
class CooEntries(Block):
    """Unordered entries of one tile. `columns` are relative to the tile."""

    source_items: Array
    columns: Array
    values: Array


class RidgeRegression:
    """Computes a regression's matrix entries, a block at a time. `blocks` is the whole output of step 2."""

    def __init__(
        self, blocks: Iterable[Block], catalogue: Catalogue, similarity: ResolvedSimilarity, column_scale: Array | None
    ) -> None:
        gram_diagonal, self._gram_entries = GramEntries.merge_blocks(blocks, len(catalogue))
        self._diagonal = gram_diagonal + np.float32(similarity.l2_penalty)
        self._walk = build_kernel_measure(catalogue, similarity)
        self._similarity = similarity
        self._column_scale = column_scale

    def compute_entries(self, block: CooccurrenceBlock, tile_edges: list[int]) -> Iterator[tuple[int, CooEntries]]:
        """Yield each tile's index and entries. A row of `block` becomes a column of the matrix."""
        assert block.similarities is not None
        sources = block.columns
        targets = block.source_items.take(expand_row_indices(block.offsets))
        neighbours = CsrMatrix(block.offsets, sources, block.similarities)
        pairs = NeighbourPairs(
            ridge_weights=solve_ridge_block(neighbours, self._gram_entries, self._diagonal),
            shared_weights=block.similarities,
            walk_denominators=self._walk.source_support.take(sources) * self._walk.target_support.take(targets),
        )
        values = compute_matrix_entries(pairs, self._similarity).astype(np.float32, copy=False)
        if self._column_scale is not None:
            values *= self._column_scale.take(targets)

        kept = np.flatnonzero(values > self._similarity.min_entry)
        sources, targets, values = (array.take(kept) for array in (sources, targets, values))
        # An empty tile is yielded too, because its items can still have self scores.
        for tile_index, (start, stop) in enumerate(pairwise(np.searchsorted(targets, tile_edges))):
            columns = targets[start:stop] - np.uint32(tile_edges[tile_index])
            yield tile_index, CooEntries(sources[start:stop], columns, values[start:stop])


@dataclass(frozen=True, eq=False)
class MatrixTile(Block):
    """Every item's similarities to the `width` items from `first_item` on. `TileRows` describes the arrays."""

    first_item: int
    width: int
    value_offsets: Array
    values: Array
    column_offsets: Array
    columns: Array
    row_maxima: Array

    @classmethod
    def from_cooccurrences(cls, blocks: Iterable[CooccurrenceBlock], measure: MeasureParameters) -> Self:
        fragments = []
        for block in blocks:
            counts = CsrMatrix(block.offsets, block.columns, block.counts)
            values = block.similarities
            if values is None:
                values = compute_similarities(measure, block.source_items, block.first_item, counts)
            fragments.append((block.source_items, counts._replace(values=values)))
        return cls(block.first_item, block.width, *assemble_tile(fragments, len(measure.source_support), block.width))

    @classmethod
    def from_entries(cls, blocks: Iterable[CooEntries], first_item: int, width: int, item_count: int) -> Self:
        blocks = list(blocks)
        source_items = np.concatenate([block.source_items for block in blocks])
        columns = np.concatenate([block.columns for block in blocks])
        value_bits = np.concatenate([block.values for block in blocks]).view(np.uint32)
        offsets, columns = group_by_key(source_items, item_count, columns)
        _, value_bits = group_by_key(source_items, item_count, value_bits)
        fragment = (np.arange(item_count, dtype=np.uint32), CsrMatrix(offsets, columns, value_bits.view(np.float32)))
        return cls(first_item, width, *assemble_tile([fragment], item_count, width))

    @property
    def rows(self) -> TileRows:
        return TileRows(self.value_offsets, self.values, self.column_offsets, self.columns, self.row_maxima)

    def get_row(self, source_item: int) -> tuple[Array, Array]:
        """Return the items with a non-zero similarity to `source_item`, and the similarities."""
        values = self.values[self.value_offsets[source_item] : self.value_offsets[source_item + 1]]
        columns = self.columns[self.column_offsets[source_item] : self.column_offsets[source_item + 1]]
        nonzero = np.flatnonzero(values)
        columns = columns[nonzero] if len(columns) else nonzero  # a dense row stores no columns
        return columns.astype(np.uint32) + self.first_item, values[nonzero]


class SimilarityMatrix:
    """Step 3's output. It stays memory-mapped if it fits `budget`; otherwise each pass maps one tile at a time."""

    def __init__(self, output: JobOutput, budget: ResourceBudget | None = None) -> None:
        self._tile_locations = sorted(
            (tile.first_item, path, index) for path in output.list_parts() for index, tile in enumerate(read_part(path))
        )
        self.is_resident = budget is None or output.get_size() <= budget.data_bytes // 2
        self._tiles = list(self._read_tiles()) if self.is_resident else []

    def _read_tiles(self) -> Iterator[MatrixTile]:
        return (next(islice(read_part(path), index, None)) for _, path, index in self._tile_locations)

    def iter_tiles(self) -> Iterator[MatrixTile]:
        """Yield the tiles from the most popular items to the least, which block-max pruning relies on."""
        return iter(self._tiles) if self.is_resident else self._read_tiles()

    def get_rows(self, source_items: Array, target_items: Array | None = None) -> pl.DataFrame:
        """Return the rows of `source_items`, optionally only in `target_items`, as `source`, `target` and `value`."""
        sources = [np.empty(0, np.uint32)]
        targets = [np.empty(0, np.uint32)]
        values = [np.empty(0)]
        for tile in self.iter_tiles():
            is_requested = np.full(tile.width, target_items is None)
            if target_items is not None:
                in_tile = (target_items >= tile.first_item) & (target_items < tile.first_item + tile.width)
                is_requested[target_items[in_tile] - tile.first_item] = True
            if not is_requested.any():
                continue
            for source_item in source_items[tile.row_maxima[source_items] > 0]:
                row_items, row_values = tile.get_row(source_item)
                is_kept = is_requested[row_items - tile.first_item]
                targets.append(row_items[is_kept])
                values.append(row_values[is_kept])
                sources.append(np.full(len(targets[-1]), source_item, np.uint32))
        return pl.DataFrame(
            {"source": np.concatenate(sources), "target": np.concatenate(targets), "value": np.concatenate(values)}
        )

    def to_entries(self, source_items: Array, catalogue: Catalogue, similarity: ResolvedSimilarity) -> pl.DataFrame:
        """Return these rows as `key`, `id` and `value`, with the diagonal if it follows from the support."""
        rows = self.get_rows(source_items)
        if not similarity.measure.weights_baskets:
            support = catalogue.get_support(similarity.basket_type)
            items = source_items[support[source_items] > 0].astype(np.uint32)
            counts = CsrMatrix(np.arange(len(items) + 1), items, support[items])
            diagonal = compute_similarities(build_kernel_measure(catalogue, similarity), items, 0, counts)
            rows.extend(pl.DataFrame({"source": items, "target": items, "value": diagonal.astype(np.float64)}))
        ids = catalogue.ids
        return pl.DataFrame(
            {"key": ids.gather(rows["source"]), "id": ids.gather(rows["target"]), "value": rows["value"]}
        )
