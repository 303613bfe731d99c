"""Final lists: ranking scored items, and explaining each entry."""

import numpy as np

from grms_luigi.kernels.csr import Array, CsrMatrix
from grms_luigi.kernels.jit import compile_kernel
from grms_luigi.kernels.selection import CategoryQuota, reset_quota, sort_by_rank, try_consume_quota
from grms_luigi.kernels.tiling import TileRows


@compile_kernel
def _rank_items(
    scored: CsrMatrix,
    excluded: CsrMatrix,
    fallback: CsrMatrix,
    top_n: int,
    quota: CategoryQuota,
    eligibility: Array,
    buffers: tuple[Array, Array, Array],
    output: CsrMatrix,
) -> None:
    """Merge each user's sorted items with `fallback`. `eligibility` is 1 for a candidate between users, else 0."""
    stack, items, scores = buffers
    fallback_count = len(fallback.columns)
    end = 0
    for user in range(len(scored.offsets) - 1):
        excluded_items = excluded.columns[excluded.offsets[user] : excluded.offsets[user + 1]]
        for item in excluded_items:
            eligibility[item] -= 1
        count = 0
        for entry in range(scored.offsets[user], scored.offsets[user + 1]):
            items[count], scores[count] = scored.columns[entry], scored.values[entry]
            count += eligibility[scored.columns[entry]] > 0
        sort_by_rank(scores, items, count, stack)
        for item in items[:count]:  # an item with a personal score must not also enter as a fallback
            eligibility[item] -= 1

        start = end
        index = fallback_index = 0
        while end - start < top_n and (index < count or fallback_index < fallback_count):
            if fallback_index == fallback_count or (
                index < count
                and (
                    scores[index] > fallback.values[fallback_index]
                    or (
                        scores[index] == fallback.values[fallback_index]
                        and items[index] <= fallback.columns[fallback_index]
                    )
                )
            ):
                item, score = items[index], scores[index]
                is_eligible = True
                index += 1
            else:
                item, score = fallback.columns[fallback_index], fallback.values[fallback_index]
                is_eligible = eligibility[item] > 0
                fallback_index += 1
            if is_eligible and try_consume_quota(quota, item):
                output.columns[end], output.values[end] = item, score
                end += 1

        reset_quota(quota, output.columns[start:end])
        for item in items[:count]:
            eligibility[item] += 1
        for item in excluded_items:
            eligibility[item] += 1
        output.offsets[user + 1] = end


def rank_items(
    scores: CsrMatrix,
    excluded_items: CsrMatrix,
    is_candidate: Array,
    fallback_items: CsrMatrix,
    top_n: int,
    quota: CategoryQuota,
) -> CsrMatrix:
    """Return each user's `top_n` best candidates that are not in that user's `excluded_items`, best first.

    `fallback_items` is one row, best first, of the scores that apply where a user has no score for the item.
    """
    user_count = len(scores.offsets) - 1
    capacity = top_n * user_count
    if not len(fallback_items.columns):
        capacity = min(capacity, len(scores.columns))
    output = CsrMatrix(np.zeros(user_count + 1, np.int64), np.empty(capacity, np.uint32), np.empty(capacity))
    buffer_size = int(np.diff(scores.offsets).max(initial=0)) + 1
    buffers = (np.empty(buffer_size, np.int64), np.empty(buffer_size, np.uint32), np.empty(buffer_size))
    inputs = (scores.as_readonly(), excluded_items.as_readonly(), fallback_items.as_readonly())
    _rank_items(*inputs, top_n, quota, is_candidate.astype(np.int32), buffers, output)
    entry_count = output.offsets[-1]
    return CsrMatrix(output.offsets, output.columns[:entry_count], output.values[:entry_count])


@compile_kernel
def explain_tile(
    lists: CsrMatrix,
    user_vectors: CsrMatrix,
    tile: TileRows,
    first_item: int,
    list_entry_by_column: Array,
    contributions: Array,
    source_entries: Array,
) -> None:
    """Find, for each listed item in `tile`, the user's item that contributes most to its score.

    `contributions` receives that amount, and `source_entries` that item's entry index in `user_vectors`. The buffer
    `list_entry_by_column` is all zero between users, and otherwise holds a listed column's entry index plus one.
    """
    width = len(list_entry_by_column)
    for user in range(len(lists.offsets) - 1):
        start, stop = lists.offsets[user], lists.offsets[user + 1]
        has_item_in_tile = False
        for entry in range(start, stop):
            if 0 <= lists.columns[entry] - first_item < width and lists.values[entry] > 0:
                list_entry_by_column[lists.columns[entry] - first_item] = entry + 1
                has_item_in_tile = True
        if not has_item_in_tile:
            continue

        for source_entry in range(user_vectors.offsets[user], user_vectors.offsets[user + 1]):
            item, weight = user_vectors.columns[source_entry], user_vectors.values[source_entry]
            values = tile.values[tile.value_offsets[item] : tile.value_offsets[item + 1]]
            columns = tile.columns[tile.column_offsets[item] : tile.column_offsets[item + 1]]
            is_dense = len(values) > len(columns)
            for index in range(stop - start if is_dense else len(columns)):
                column = lists.columns[start + index] - first_item if is_dense else np.int64(columns[index])
                if 0 <= column < width and list_entry_by_column[column]:
                    entry = list_entry_by_column[column] - 1
                    contribution = weight * values[column if is_dense else index]
                    if contribution > contributions[entry] or (
                        0 < contribution == contributions[entry] and item < user_vectors.columns[source_entries[entry]]
                    ):
                        contributions[entry], source_entries[entry] = contribution, source_entry

        for entry in range(start, stop):
            if 0 <= lists.columns[entry] - first_item < width:
                list_entry_by_column[lists.columns[entry] - first_item] = 0
