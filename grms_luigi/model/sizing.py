"""Memory and disk estimates from the baskets' sizes, made before the matrix is built."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from grms_luigi.errors import ResourceLimitError
from grms_luigi.kernels.csr import Array, compute_offsets
from grms_luigi.kernels.tiling import MAX_NARROW_TILE_WIDTH
from grms_luigi.mapreduce.resources import LIBRARY_BYTES, ResourceBudget
from grms_luigi.model.catalogue import Catalogue, ItemStatistics
from grms_luigi.model.similarity.measures import BasketType, ResolvedSimilarity
from grms_luigi.storage import get_storage, to_absolute_path

MIN_FIRST_TILE_WIDTH = 512
MAX_PRUNED_TILE_BYTES = 96 << 20  # a full matrix is large, so it is split for all the cores to build
TILE_ROW_BYTES = 12  # what a tile stores for every row, even an empty one
TILE_BUILD_OVERHEAD = 4  # the peak memory of building a tile, over its size
MAX_STRIPE_PAIRS = 4e9
MAX_BATCH_BYTES = 64 << 20
BYTES_PER_PAIR = 32
STORED_SCORE_BYTES = 3 * 8  # steps 5, 6 and 7 each store an item and a score
MIN_ITEM_BUDGET_BYTES = 64 << 20


def _estimate_row_lengths(catalogue: Catalogue, similarity: ResolvedSimilarity) -> Array:
    """Assume that co-occurring items are drawn at random. Real baskets are correlated, so rows are about half this."""
    item_count = max(1, len(catalogue))
    lengths = item_count * -np.expm1(-catalogue.get_pair_estimates(similarity.basket_type) / item_count)
    return np.minimum(lengths, similarity.max_neighbours or item_count)


def _check_free_space(workdir: str, required_bytes: float, output_name: str, hint: str) -> None:
    if not get_storage(workdir).is_local:
        return
    free_bytes = shutil.disk_usage(to_absolute_path(workdir)).free
    if required_bytes > free_bytes:
        raise ResourceLimitError(
            f"The {output_name} would take about {required_bytes / 2**20:,.0f} MB in workdir={workdir}, which has "
            f"{free_bytes / 2**20:,.0f} MB free. {hint}, or choose a workdir with more free space."
        )


def check_disk_for_scores(catalogue: Catalogue, similarity: ResolvedSimilarity, top_n: int, workdir: str) -> None:
    lengths = _estimate_row_lengths(catalogue, similarity)
    # Not a matrix product, because that starts BLAS threads, which then busy-wait.
    reachable_count = float((lengths * catalogue.get_support(BasketType.USER)).sum()) / 2
    max_row_count = catalogue.totals.get("users", 0) * min(top_n or len(catalogue), len(catalogue))
    required_bytes = STORED_SCORE_BYTES * min(reachable_count, max_row_count)
    _check_free_space(workdir, required_bytes, "scores", "Set top-n to a small number, such as 20")


def _estimate_item_bytes(ids: pl.Series, thread_count: int) -> int:
    """Return a fit to the peak RSS per item: building the catalogue and the context, and each thread's counters."""
    mean_id_bytes = int(ids.str.len_bytes().sum()) // max(1, len(ids))
    return 700 + 6 * mean_id_bytes + 100 * thread_count


def _merge_hashes(*hashes: Array) -> Array:
    return pl.Series(np.concatenate(hashes)).unique().to_numpy()


def enforce_item_limit(blocks: Iterable[ItemStatistics], budget: ResourceBudget) -> Iterator[ItemStatistics]:
    """Yield `blocks`, and raise ResourceLimitError before merging their items would exceed the budget."""
    blocks = iter(blocks)
    hashes = [np.zeros(0, np.uint64)]
    for block in blocks:
        item_bytes = _estimate_item_bytes(block.item_counts["id"], budget.thread_count)
        max_item_count = max(budget.data_bytes, MIN_ITEM_BUDGET_BYTES) // item_bytes
        hashes.append(block.item_counts["id"].hash().to_numpy())
        if sum(map(len, hashes)) > max_item_count:
            hashes = [_merge_hashes(*hashes)]
        distinct_hashes = hashes[0]
        if len(distinct_hashes) > max_item_count:
            for remaining_block in blocks:
                distinct_hashes = _merge_hashes(distinct_hashes, remaining_block.item_counts["id"].hash().to_numpy())
            required_bytes = LIBRARY_BYTES + item_bytes * len(distinct_hashes) * 5 // 4
            gigabytes = required_bytes // 2**30 + 1
            raise ResourceLimitError(f"{len(distinct_hashes):,} items need more memory. Set memory to {gigabytes}G.")
        yield block


@dataclass(frozen=True)
class MatrixPlan:
    stripe_count: int  # reducer i mod stripe_count counts the row of item i
    tile_edges: list[int]  # tile t has the columns from tile_edges[t] to tile_edges[t + 1]
    max_batch_pairs: int


def plan_matrix(
    catalogue: Catalogue, similarity: ResolvedSimilarity, budget: ResourceBudget, workdir: str
) -> MatrixPlan:
    # The matrix is nearly symmetric, so the rows' lengths serve as the columns'.
    entry_bytes = 4 if similarity.name == "count" else 6
    column_bytes = _estimate_row_lengths(catalogue, similarity) * entry_bytes
    build_bytes = budget.get_partition_bytes(
        TILE_BUILD_OVERHEAD * column_bytes.sum(), TILE_BUILD_OVERHEAD * budget.max_block_bytes
    )
    has_long_rows = similarity.is_regression or not similarity.max_neighbours  # a regression limits only the columns
    cumulative_bytes = compute_offsets(column_bytes.astype(np.int64) + 1)
    edges = _plan_tile_edges(cumulative_bytes, build_bytes // TILE_BUILD_OVERHEAD, uses_pruning=has_long_rows)

    # Steps 2 and 3 each store every row once per tile, and a wide tile's column indices take twice the bits.
    has_wide_tile = np.diff(edges).max(initial=0) > MAX_NARROW_TILE_WIDTH
    row_bytes = 2 * TILE_ROW_BYTES * edges[-1] * (len(edges) - 1)
    stored_bytes = column_bytes.sum() * (2 if has_wide_tile else 1) + row_bytes
    hint = "Set fewer neighbours" if similarity.max_neighbours else "Set neighbours to 100"
    _check_free_space(workdir, stored_bytes, "matrix", f"{hint}, or max-basket")
    max_batch_pairs = budget.get_partition_bytes(MAX_BATCH_BYTES, MAX_BATCH_BYTES) // BYTES_PER_PAIR
    return MatrixPlan(_plan_stripe_count(catalogue, similarity.basket_type, budget), edges, max_batch_pairs)


def _plan_stripe_count(catalogue: Catalogue, basket_type: BasketType, budget: ResourceBudget) -> int:
    """Return the fewest stripes that fit the budget. Each holds a copy of every basket with one of its items."""
    entry_count = catalogue.totals[f"{basket_type}_pairs"]
    pair_count = int(catalogue.get_pair_estimates(basket_type).sum())
    max_stripe_bytes = budget.get_partition_bytes(BYTES_PER_PAIR * entry_count, np.inf)
    stripe_count = budget.min_partition_count
    while stripe_count < len(catalogue):
        basket_bytes = 8 * min(entry_count, pair_count / stripe_count)
        index_bytes = 24 * entry_count / stripe_count
        if basket_bytes + index_bytes <= max_stripe_bytes and pair_count / stripe_count < MAX_STRIPE_PAIRS:
            break
        stripe_count *= 2
    return stripe_count


def _plan_tile_edges(cumulative_bytes: Array, max_tile_bytes: int, *, uses_pruning: bool) -> list[int]:
    """Return the tiles' edges. Doubling widths let most users skip the later tiles; short rows are best left whole."""
    item_count = len(cumulative_bytes) - 1
    edges = [0]

    def find_stop(tile_bytes: float) -> int:
        return int(np.searchsorted(cumulative_bytes, cumulative_bytes[edges[-1]] + tile_bytes))

    while edges[-1] < item_count:
        start = edges[-1]
        stop = min(item_count, find_stop(max_tile_bytes))
        if uses_pruning:
            doubled_stop = max(2 * start, MIN_FIRST_TILE_WIDTH, find_stop(64 * item_count))
            stop = min(stop, doubled_stop, find_stop(MAX_PRUNED_TILE_BYTES))
        if uses_pruning or stop - start <= 2 * MAX_NARROW_TILE_WIDTH:
            stop = min(stop, start + MAX_NARROW_TILE_WIDTH)
        if item_count > MAX_NARROW_TILE_WIDTH:
            # A tile's entries must outweigh its per-row overhead, so that the matrix grows linearly with its entries.
            stop = max(stop, find_stop(TILE_ROW_BYTES * item_count))
        edges.append(min(item_count, max(stop, start + 1)))
    return edges
