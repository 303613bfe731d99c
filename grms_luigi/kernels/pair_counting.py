"""Co-occurrence counting, one matrix row at a time (Gustavson's method), and the ridge regression on its sums.

Row r of every output belongs to item `source_items[r]`, and row r of `item_baskets` lists that item's baskets.
`baskets.values` has one weight per basket, or is empty for a measure that does not weight baskets.
"""

from typing import NamedTuple, Self

import numpy as np

from grms_luigi.compat.numba_internals import prefetch
from grms_luigi.kernels.csr import Array, CsrMatrix
from grms_luigi.kernels.jit import compile_inline, compile_kernel
from grms_luigi.kernels.selection import MIN_POSITIVE_SCORE, select_top_k, sort_by_rank
from grms_luigi.kernels.similarities import MeasureParameters, convert_counts_to_similarities


class RowAccumulator(NamedTuple):
    """The buffers for one matrix row."""

    counts: Array  # per item; all zero between rows
    weights: Array  # per item; all zero between rows
    nonzero_items: Array
    scores: Array  # this and the next two are parallel arrays of neighbour candidates
    target_support: Array
    items: Array

    @classmethod
    def allocate(cls, item_count: int) -> Self:
        counts, nonzero_items, items = np.zeros((3, item_count + 1), np.uint32)
        weights = np.zeros(item_count, np.int64)
        return cls(counts, weights, nonzero_items, np.empty(item_count), np.empty(item_count), items)


@compile_inline
def _accumulate_row(row: int, item_baskets: CsrMatrix, baskets: CsrMatrix, accumulator: RowAccumulator) -> int:
    """Add the baskets of one source item to `accumulator`, and return the number of distinct items in them."""
    basket_indices = item_baskets.columns[item_baskets.offsets[row] : item_baskets.offsets[row + 1]]
    last = len(basket_indices) - 1
    counts = accumulator.counts
    nonzero_count = np.uint64(0)
    for index, basket in enumerate(basket_indices):
        prefetch(baskets.offsets, basket_indices[min(index + 16, last)], 1)
        prefetch(baskets.columns, baskets.offsets[basket_indices[min(index + 8, last)]], 4)
        items = baskets.columns[baskets.offsets[basket] : baskets.offsets[basket + 1]]
        for item in items:
            accumulator.nonzero_items[nonzero_count] = item
            nonzero_count += np.uint64(counts[item] == 0)
            counts[item] += 1
        if len(baskets.values):
            weight = baskets.values[basket]
            for item in items:
                accumulator.weights[item] += weight
    return np.int64(nonzero_count)  # type: ignore[return-value]


@compile_kernel
def count_all_pairs(
    source_items: Array,
    item_baskets: CsrMatrix,
    baskets: CsrMatrix,
    accumulator: RowAccumulator,
    min_support: int,
    output: CsrMatrix,
) -> None:
    """Write every item that shares at least `min_support` baskets with the source item, with that count."""
    counts = accumulator.counts
    end = np.uint64(0)
    for row in range(len(source_items)):
        target_count = _accumulate_row(row, item_baskets, baskets, accumulator)
        counts[source_items[row]] = 0
        for item in accumulator.nonzero_items[:target_count]:
            output.columns[end], output.values[end] = item, counts[item]
            end += np.uint64(counts[item] >= min_support)
            counts[item] = 0
        output.offsets[row + 1] = end


@compile_kernel
def count_neighbour_pairs(
    source_items: Array,
    item_baskets: CsrMatrix,
    baskets: CsrMatrix,
    accumulator: RowAccumulator,
    min_support: int,
    output: CsrMatrix,
    measure: MeasureParameters,
    max_neighbours: int,
    similarities: Array,
) -> None:
    """Write as `count_all_pairs` does, but only the `max_neighbours` most similar items, and their `similarities`."""
    counts, weights, nonzero_items, scores, target_support, items = accumulator
    is_weighted = len(baskets.values) > 0
    end = 0
    for row in range(len(source_items)):
        target_count = _accumulate_row(row, item_baskets, baskets, accumulator)
        target_items = nonzero_items[:target_count]
        source_item = source_items[row]
        counts[source_item] = 0
        for index in range(target_count):
            item = target_items[index]
            count = counts[item]
            score = (weights[item] if is_weighted else count) * (count >= min_support)
            scores[index], target_support[index], items[index] = score, measure.target_support[item], item
        source_support = measure.source_support[source_item]
        convert_counts_to_similarities(measure, source_support, target_support, scores[:target_count])

        neighbour_count, _ = select_top_k(scores, items, target_count, max_neighbours, MIN_POSITIVE_SCORE)
        for index in range(neighbour_count):
            item = items[index]
            output.columns[end], output.values[end], similarities[end] = item, counts[item], scores[index]
            end += 1
        output.offsets[row + 1] = end

        for item in target_items:
            counts[item] = 0
        if is_weighted:
            for item in target_items:
                weights[item] = 0


class NeighbourCriteria(NamedTuple):
    """Selects the `max_count` target items with the largest weight × scale that reaches the source's threshold."""

    item_scales: Array
    max_count: int
    thresholds: Array


@compile_inline
def _write_weights(accumulator: RowAccumulator, count: int, weight_scale: float, row: int, output: CsrMatrix) -> None:
    start = output.offsets[row]
    for index in range(count):
        item = accumulator.items[index]
        output.columns[start + index], output.values[start + index] = item, accumulator.weights[item] * weight_scale
    output.offsets[row + 1] = start + count


@compile_kernel
def select_regression_inputs(
    source_items: Array,
    item_baskets: CsrMatrix,
    baskets: CsrMatrix,
    accumulator: RowAccumulator,
    weight_scale: float,
    min_support: int,
    neighbour_criteria: NeighbourCriteria,
    gram_criteria: NeighbourCriteria,
    neighbours: CsrMatrix,
    neighbour_counts: Array,
    gram_entries: CsrMatrix,
    diagonal: Array,
) -> None:
    """Write each source item's `neighbours` (best first), its largest `gram_entries`, and its `diagonal` entry.

    Their values are sums of basket weights times `weight_scale`. `neighbour_counts` receives the unweighted counts.
    """
    counts, weights, nonzero_items, scores, unused_buffer, items = accumulator
    stack = unused_buffer.view(np.int64)
    for row, source_item in enumerate(source_items):
        target_count = _accumulate_row(row, item_baskets, baskets, accumulator)
        target_items = nonzero_items[:target_count]
        diagonal[row] = weights[source_item] * weight_scale
        weights[source_item] = 0

        threshold = max(gram_criteria.thresholds[source_item], MIN_POSITIVE_SCORE)
        count = np.uint64(0)
        for item in target_items:
            scores[count], items[count] = weights[item] * gram_criteria.item_scales[item], item
            count += np.uint64(scores[count] >= threshold)
        gram_count = select_top_k(scores, items, np.int64(count), gram_criteria.max_count, threshold)[0]
        _write_weights(accumulator, gram_count, weight_scale, row, gram_entries)

        for index, item in enumerate(target_items):
            score = np.float32(weights[item] * neighbour_criteria.item_scales[item])
            scores[index], items[index] = score * (counts[item] >= min_support), item
        threshold = max(neighbour_criteria.thresholds[source_item], MIN_POSITIVE_SCORE)
        neighbour_count = select_top_k(scores, items, target_count, neighbour_criteria.max_count, threshold)[0]
        sort_by_rank(scores, items, neighbour_count, stack)
        _write_weights(accumulator, neighbour_count, weight_scale, row, neighbours)
        for index in range(neighbour_count):
            neighbour_counts[neighbours.offsets[row] + index] = counts[items[index]]

        for item in target_items:
            counts[item] = weights[item] = 0


@compile_kernel
def solve_ridge_regressions(
    neighbours: CsrMatrix,
    gram_entries: CsrMatrix,
    diagonal: Array,
    sweep_count: int,
    position_by_item: Array,
    gram: Array,
    residuals: Array,
    weights: Array,
) -> None:
    """Write the non-negative regression `weights` of each row of `neighbours`, found by coordinate descent.

    `position_by_item` (all zero between rows), `gram` and `residuals` are buffers. `model/similarity/ridge.py` has
    the formula.
    """
    for row in range(len(neighbours.offsets) - 1):
        start, stop = neighbours.offsets[row], neighbours.offsets[row + 1]
        items, row_weights = neighbours.columns[start:stop], weights[start:stop]
        size = stop - start
        for i, item in enumerate(items):
            position_by_item[item] = i + 1
            residuals[i] = neighbours.values[start + i]
            row_weights[i] = 0
        for index in range(size * size):
            gram[index] = 0
        for i, item in enumerate(items):
            prefetch(gram_entries.columns, gram_entries.offsets[items[min(i + 2, size - 1)]], 3)
            first = gram_entries.offsets[item]
            for index, other_item in enumerate(gram_entries.columns[first : gram_entries.offsets[item + 1]]):
                if position_by_item[other_item]:
                    j = np.int64(position_by_item[other_item]) - 1
                    gram[i * size + j] = gram[j * size + i] = gram_entries.values[first + index]
            gram[i * size + i] = diagonal[item]
        for item in items:
            position_by_item[item] = 0

        for _ in range(sweep_count):
            for i in range(size):
                gram_row = gram[i * size : (i + 1) * size]
                change = max(-row_weights[i], residuals[i] / gram_row[i])
                if change != 0:
                    row_weights[i] += change
                    for index in range(size):
                        residuals[index] -= change * gram_row[index]
