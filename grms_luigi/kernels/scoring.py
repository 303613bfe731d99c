"""score(user, j) = boost(j) × (prior(j) + self_score(user, j) + Σ weight(user, i) × similarity(i, j)), tile by tile.

Each user's top k carries over from tile to tile. The early stop is block-max pruning: a tile is skipped for a user
when the weighted row maxima cannot exceed the last score on the user's list. It is exact, and since tiles are ordered
from popular items to rare ones, it skips most of the work.
"""

from typing import NamedTuple, Self

import numpy as np

from grms_luigi.compat.numba_internals import prefetch
from grms_luigi.kernels.csr import Array, CsrMatrix, compute_offsets
from grms_luigi.kernels.jit import compile_inline, compile_kernel
from grms_luigi.kernels.selection import MIN_POSITIVE_SCORE, CategoryQuota, select_top_k, select_top_k_within_quota
from grms_luigi.kernels.tiling import TileRows

STRIDE = 64  # the number of sums that are compared with the threshold at once
ROUNDING_MARGIN = 1 + 1e-6  # keeps an upper bound valid when it is rounded differently from the score
MAX_SCANNED_COLUMNS_PER_ADDITION = 8  # beyond this, revisiting the added entries is faster than scanning every column


class TopKBuffer(NamedTuple):
    """User u has the entries from `offsets[u]` to `offsets[u + 1]`, of which the first `counts[u]` are filled."""

    offsets: Array
    counts: Array
    items: Array
    scores: Array
    thresholds: Array  # per user, the score to reach: the lowest on a full list

    @classmethod
    def allocate(cls, capacities: Array) -> Self:
        offsets = compute_offsets(capacities)
        items, scores = np.empty(offsets[-1], np.uint32), np.empty(offsets[-1])
        return cls(offsets, np.zeros_like(capacities), items, scores, np.full(len(capacities), MIN_POSITIVE_SCORE))

    def to_csr(self) -> CsrMatrix:
        if self.counts.sum() == len(self.items):
            return CsrMatrix(self.offsets, self.items, self.scores)
        empty_counts = np.diff(self.offsets) - self.counts
        run_lengths = np.c_[self.counts, empty_counts].ravel()
        is_filled = np.repeat(np.tile([True, False], len(self.counts)), run_lengths)
        return CsrMatrix(compute_offsets(self.counts), self.items[is_filled], self.scores[is_filled])


class ScoringWorkspace(NamedTuple):
    """The buffers for scoring one user."""

    sums: Array  # per tile column; all zero between users
    scores: Array  # this and `items` are parallel arrays of candidates
    items: Array
    stack: Array
    has_integer_scores: bool

    @classmethod
    def allocate(cls, sum_type: type, width: int, max_list_length: int, *, has_integer_scores: bool) -> Self:
        sums: Array = np.zeros(width + STRIDE, sum_type)
        size = 3 * max_list_length + width + STRIDE + 1
        return cls(sums, np.empty(size), np.empty(size, np.uint32), np.empty(size, np.int64), has_integer_scores)


class TileTerms(NamedTuple):
    """The candidates, priors and boosts of one tile's columns, with the upper bounds that pruning needs."""

    first_item: int
    is_candidate: Array
    is_identity: bool  # no prior and no boost, so a sum is the score
    priors: Array
    boosts: Array
    max_priors: Array  # per stride; the last element is for the whole tile
    max_boosts: Array
    max_boosted_prior: float
    boosted_row_maxima: Array

    @classmethod
    def from_tile(cls, tile: TileRows, first_item: int, is_candidate: Array, priors: Array, boosts: Array) -> Self:
        row_maxima = tile.row_maxima.astype(np.float64)
        has_boosts = bool((boosts != 1).any())
        if has_boosts:
            _compute_boosted_row_maxima(tile, boosts, row_maxima)
        is_identity = not (has_boosts or priors.any())
        stride_starts = np.arange(0, len(is_candidate), STRIDE)
        max_priors = np.r_[np.maximum.reduceat(priors, stride_starts), priors.max()]
        max_boosts = np.r_[np.maximum.reduceat(boosts, stride_starts), boosts.max()]
        max_boosted_prior = float((priors * boosts)[is_candidate].max(initial=0))
        return cls(
            first_item, is_candidate, is_identity, priors, boosts, max_priors, max_boosts, max_boosted_prior, row_maxima
        )


@compile_kernel
def _compute_boosted_row_maxima(tile: TileRows, boosts: Array, row_maxima: Array) -> None:
    for item in range(len(row_maxima)):
        values = tile.values[tile.value_offsets[item] : tile.value_offsets[item + 1]]
        columns = tile.columns[tile.column_offsets[item] : tile.column_offsets[item + 1]]
        row_maximum = 0.0
        for index in range(len(values)):
            column = np.int64(columns[index]) if len(columns) else index
            row_maximum = max(row_maximum, values[index] * boosts[column])
        row_maxima[item] = row_maximum


@compile_inline
def _add_weighted_rows(user_vectors: CsrMatrix, start: int, stop: int, tile: TileRows, sums: Array) -> int:
    """Add to `sums` the tile row of each entry from `start` to `stop`, and return the number of additions."""
    addition_count = 0
    last_entry = len(user_vectors.columns) - 1
    for entry in range(start, stop):
        far_item = user_vectors.columns[min(entry + 12, last_entry)]
        near_item = user_vectors.columns[min(entry + 4, last_entry)]
        prefetch(tile.value_offsets, far_item, 1)
        prefetch(tile.column_offsets, far_item, 1)
        prefetch(tile.values, tile.value_offsets[near_item], 6)
        prefetch(tile.columns, tile.column_offsets[near_item], 3)

        item, weight = user_vectors.columns[entry], user_vectors.values[entry]
        values = tile.values[tile.value_offsets[item] : tile.value_offsets[item + 1]]
        columns = tile.columns[tile.column_offsets[item] : tile.column_offsets[item + 1]]
        if len(columns):
            for index in range(len(values)):
                sums[columns[index]] += weight * values[index]
        else:
            for index in range(len(values)):
                sums[index] += weight * values[index]
        addition_count += len(values)
    return addition_count


@compile_inline
def _append_candidate(workspace: ScoringWorkspace, count: int, column: int, threshold: float, terms: TileTerms) -> int:
    """Turn the column's sum into a score and clear it. Return `count`, plus one if the score reaches `threshold`."""
    total = np.float64(workspace.sums[column])
    workspace.sums[column] = 0
    if not terms.is_identity:
        total = (total + terms.priors[column]) * terms.boosts[column] * (total > 0)
    score = np.ceil(total) if workspace.has_integer_scores else np.float64(np.float32(total))
    workspace.scores[np.uint64(count)] = score
    workspace.items[np.uint64(count)] = terms.first_item + column
    return count + ((score >= threshold) & terms.is_candidate[column])


@compile_inline
def _compute_sum_threshold(threshold: float, terms: TileTerms, max_boost: float, max_prior: float) -> float:
    """Return the value that a sum must exceed for its score to reach `threshold`."""
    return threshold if terms.is_identity else max(0.0, threshold / (max_boost * ROUNDING_MARGIN) - max_prior)


@compile_inline
def _prune_candidates(
    workspace: ScoringWorkspace, count: int, k: int, threshold: float, quota: CategoryQuota
) -> tuple[int, float]:
    if quota.max_per_category:
        return select_top_k_within_quota(workspace.scores, workspace.items, count, k, threshold, quota, workspace.stack)
    return select_top_k(workspace.scores, workspace.items, count, k, threshold)


@compile_kernel
def score_tile(
    user_vectors: CsrMatrix,
    self_scores: CsrMatrix,
    excluded_items: CsrMatrix,
    tile: TileRows,
    terms: TileTerms,
    quota: CategoryQuota,
    workspace: ScoringWorkspace,
    top_k: TopKBuffer,
) -> int:
    """Merge the tile's items into each user's `top_k`, and return the number of users that were not skipped."""
    width = len(terms.is_candidate)
    first_item = terms.first_item
    sums = workspace.sums
    scored_user_count = 0
    for user in range(len(top_k.counts)):
        start, stop = user_vectors.offsets[user], user_vectors.offsets[user + 1]
        items, weights = user_vectors.columns[start:stop], user_vectors.values[start:stop]
        threshold = top_k.thresholds[user]
        self_entries = range(self_scores.offsets[user], self_scores.offsets[user + 1])

        # Skip the tile if no score in it can exceed the threshold.
        upper_bound = 0.0
        for index, item in enumerate(items):
            upper_bound += weights[index] * terms.boosted_row_maxima[item]
        for entry in self_entries:
            self_column = self_scores.columns[entry] - first_item
            if 0 <= self_column < width:
                upper_bound += self_scores.values[entry] * terms.boosts[self_column]
        if upper_bound and not terms.is_identity:
            upper_bound = (upper_bound + terms.max_boosted_prior) * ROUNDING_MARGIN
        if upper_bound <= threshold:  # a tie loses to the more popular item of an earlier tile
            continue

        # Accumulate a sum for each column.
        scored_user_count += 1
        addition_count = _add_weighted_rows(user_vectors, start, stop, tile, sums)
        for entry in self_entries:
            self_column = self_scores.columns[entry] - first_item
            if 0 <= self_column < width:
                sums[self_column] += self_scores.values[entry]
        for item in excluded_items.columns[excluded_items.offsets[user] : excluded_items.offsets[user + 1]]:
            if 0 <= item - first_item < width:
                sums[item - first_item] = 0

        # Collect the candidates, starting from the list so far, and clear the sums.
        list_start = top_k.offsets[user]
        count = top_k.counts[user]
        k = top_k.offsets[user + 1] - list_start
        for index in range(count):
            entry = list_start + index
            workspace.scores[index], workspace.items[index] = top_k.scores[entry], top_k.items[entry]
        if MAX_SCANNED_COLUMNS_PER_ADDITION * addition_count >= width:
            for stride, stride_start in enumerate(range(0, width, STRIDE)):
                stride_sums = sums[stride_start : stride_start + STRIDE]
                min_sum = _compute_sum_threshold(threshold, terms, terms.max_boosts[stride], terms.max_priors[stride])
                passing_count = 0
                for index in range(STRIDE):
                    passing_count += stride_sums[index] > min_sum
                if passing_count:
                    for column in range(np.uint64(stride_start), np.uint64(min(stride_start + STRIDE, width))):
                        count = _append_candidate(workspace, count, np.uint32(column), threshold, terms)
                    if count >= 2 * k:
                        count, threshold = _prune_candidates(workspace, count, k, threshold, quota)
                for index in range(STRIDE):
                    stride_sums[index] = 0
        else:  # with so few additions, none of the rows is dense
            min_sum = _compute_sum_threshold(threshold, terms, terms.max_boosts[-1], terms.max_priors[-1])
            for item in items:
                for column in tile.columns[tile.column_offsets[item] : tile.column_offsets[item + 1]]:
                    if sums[column] > min_sum:
                        count = _append_candidate(workspace, count, column, threshold, terms)
                    else:
                        sums[column] = 0
                if count >= 3 * k:
                    count, threshold = _prune_candidates(workspace, count, k, threshold, quota)
                    # These columns are not in order, so a later score that equals the threshold may win the tie.
                    lowered = max(0.0, threshold - 1) if workspace.has_integer_scores else threshold / ROUNDING_MARGIN
                    min_sum = _compute_sum_threshold(lowered, terms, terms.max_boosts[-1], terms.max_priors[-1])
            for entry in self_entries:
                self_column = self_scores.columns[entry] - first_item
                if 0 <= self_column < width:
                    count = _append_candidate(workspace, count, self_column, threshold, terms)

        count, threshold = _prune_candidates(workspace, count, k, threshold, quota)
        for index in range(count):
            entry = list_start + index
            top_k.scores[entry], top_k.items[entry] = workspace.scores[index], workspace.items[index]
        top_k.counts[user], top_k.thresholds[user] = count, threshold
    return scored_user_count
