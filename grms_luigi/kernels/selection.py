"""Top-k selection and sorting of the parallel arrays `scores` and `items`: by descending score, then by item index.

Quickselect and quicksort share one branch-free partition, since a processor cannot predict which of two scores is
larger. That makes them several times as fast as a heap.
"""

from typing import NamedTuple

import numpy as np

from grms_luigi.kernels.csr import Array
from grms_luigi.kernels.jit import compile_inline

MIN_POSITIVE_SCORE = 1e-300  # the initial threshold, which excludes only scores of zero or less
_MAX_BISECTIONS = 12


@compile_inline
def _partition_entries(scores: Array, items: Array, start: int, stop: int) -> int:
    """Move the entries that outrank the middle entry before it and the others after it, and return its index."""
    middle = np.uint64((start + stop) >> 1)
    last = np.uint64(stop - 1)
    pivot_score, pivot_item = scores[middle], items[middle]
    scores[middle], items[middle] = scores[last], items[last]
    boundary = np.uint64(start)
    for index in range(boundary, last):
        score, item = scores[index], items[index]
        scores[index], items[index] = scores[boundary], items[boundary]
        scores[boundary], items[boundary] = score, item
        boundary += np.uint64((score > pivot_score) | ((score == pivot_score) & (item < pivot_item)))
    scores[last], items[last] = scores[boundary], items[boundary]
    scores[boundary], items[boundary] = pivot_score, pivot_item
    return np.int64(boundary)  # type: ignore[return-value]


@compile_inline
def _raise_threshold(scores: Array, count: int, k: int, threshold: float) -> float:
    """Find by bisection a threshold that slightly more than `k` scores reach. The counting loop is vectorized."""
    score_bits = scores.view(np.int64)  # non-negative floats have the same order as their bit patterns
    max_bits = 0
    for index in range(count):
        max_bits = max(max_bits, score_bits[index])
    upper_bound = max(np.int64(max_bits).view(np.float64), threshold)
    for _ in range(_MAX_BISECTIONS):
        midpoint = (threshold + upper_bound) / 2
        passing_count = 0
        for index in range(count):
            passing_count += scores[index] >= midpoint
        if passing_count >= k:
            threshold = midpoint
        else:
            upper_bound = midpoint
        if 8 * k <= 8 * passing_count <= 9 * k:
            break
    return threshold


@compile_inline
def select_top_k(scores: Array, items: Array, count: int, k: int, threshold: float) -> tuple[int, float]:
    """Move the best `k` of the first `count` entries that reach `threshold` to the front, unsorted.

    Return their number, and the threshold for later candidates: their lowest score, if there are `k` of them.
    """
    if count >= 2 * k:
        threshold = _raise_threshold(scores, count, k, threshold)
    kept_count = np.uint64(0)
    for index in range(count):
        score = scores[index]
        scores[kept_count], items[kept_count] = score, items[index]
        kept_count += np.uint64(score >= threshold)
    start, stop = 0, np.int64(kept_count)
    if stop < k:
        return stop, threshold  # type: ignore[return-value]
    while stop - start > 1:
        pivot_index = _partition_entries(scores, items, start, stop)
        start = pivot_index + 1 if pivot_index < k else start
        stop = pivot_index if pivot_index >= k - 1 else stop
    return k, scores[k - 1]


@compile_inline
def sort_by_rank(scores: Array, items: Array, count: int, stack: Array) -> None:
    """Sort the first `count` entries, best first. `stack` is a buffer of `count` integers."""
    start, stop = 0, count
    depth = 0
    while start < count:
        if stop - start > 1:
            stack[depth] = stop
            depth += 1
            stop = _partition_entries(scores, items, start, stop)
        elif depth:
            depth -= 1
            start, stop = stop + 1, stack[depth]
        else:
            return


class CategoryQuota(NamedTuple):
    """A limit on the items of one category in a list."""

    max_per_category: int  # 0 for no limit
    item_categories: Array  # 0 for an item with no category, which has no limit
    selected_counts: Array  # per category; all zero between lists


@compile_inline
def try_consume_quota(quota: CategoryQuota, item: int) -> bool:
    if not quota.max_per_category:
        return True
    category = quota.item_categories[item]
    if category and quota.selected_counts[category] == quota.max_per_category:
        return False
    quota.selected_counts[category] += 1
    return True


@compile_inline
def reset_quota(quota: CategoryQuota, items: Array) -> None:
    if quota.max_per_category:
        for item in items:
            quota.selected_counts[quota.item_categories[item]] = 0


@compile_inline
def select_top_k_within_quota(
    scores: Array, items: Array, count: int, k: int, threshold: float, quota: CategoryQuota, stack: Array
) -> tuple[int, float]:
    """Select as `select_top_k` does, within `quota`, by an incremental quicksort that stops after `k` entries.

    A dropped entry could never re-enter the list, since later candidates only lower its rank.
    """
    kept_count = depth = 0
    start, stop = 0, count
    while start < count and kept_count < k:
        while stop - start > 1:
            stack[depth] = stop
            depth += 1
            stop = _partition_entries(scores, items, start, stop)
        for index in range(start, min(stop + 1, count)):
            if kept_count < k and scores[index] >= threshold and try_consume_quota(quota, items[index]):
                scores[kept_count], items[kept_count] = scores[index], items[index]
                kept_count += 1
        depth = max(0, depth - 1)
        start, stop = stop + 1, stack[depth]
    reset_quota(quota, items[:kept_count])
    return kept_count, scores[kept_count - 1] if kept_count == k else threshold
