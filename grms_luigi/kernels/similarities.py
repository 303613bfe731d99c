"""The similarity measures, computed from co-occurrence counts.

As in docs/algorithm.md: of n baskets, a contain the source item, b contain the target item, and c contain both.
"""

import math
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from grms_luigi.kernels.csr import Array, CsrMatrix
from grms_luigi.kernels.jit import compile_inline, compile_kernel

_MAX_K_LOG_K_TABLE_SIZE = 1 << 23
_WEIGHT_SUM_BITS = 62


class MeasureKind(IntEnum):
    COUNT = 0
    COSINE = 1
    JACCARD = 2
    CONFIDENCE = 3
    LIFT = 4
    EUCLIDEAN = 5
    LLR = 6
    WALK = 7


class MeasureParameters(NamedTuple):
    kind: int  # a `MeasureKind`
    source_support: Array  # a, per item; a^alpha for walk
    target_support: Array  # b, per item; b^beta for walk
    basket_count: float  # n
    k_log_k: Array  # for llr: a lookup table for small k
    unit_weight: float  # for walk: the fixed-point 1. Weights are integers, so that a sum is the same in any order.

    @classmethod
    def from_support(cls, name: str, item_support: Array, basket_count: int, alpha: float, beta: float) -> Self:
        kind = MeasureKind[name.upper()]
        source_support = target_support = item_support.astype(np.float64)
        if kind == MeasureKind.WALK:
            source_support, target_support = source_support**alpha, target_support**beta
        table_size = min(basket_count + 1, _MAX_K_LOG_K_TABLE_SIZE) if kind == MeasureKind.LLR else 0
        k = np.arange(table_size, dtype=np.float64)
        k_log_k = k * np.log(np.maximum(k, 1))
        unit_weight = 2.0 ** (_WEIGHT_SUM_BITS - int(item_support.max(initial=1)).bit_length())
        return cls(kind.value, source_support, target_support, float(basket_count), k_log_k, unit_weight)

    def compute_basket_weights(self, basket_sizes: Array, gamma: float) -> Array:
        """Return size^-gamma in fixed point, which a basket adds to each of its pairs."""
        return np.rint(self.unit_weight * np.maximum(basket_sizes, 1.0) ** -gamma).astype(np.int64)


@compile_inline
def _compute_k_log_k(k: float, table: Array) -> float:
    return table[np.uint32(k)] if k < len(table) else k * math.log(k)


@compile_inline
def _compute_llr(c: float, a: float, b: float, n: float, table: Array) -> float:
    """Return Dunning's log-likelihood ratio: twice the entropy of the margins minus that of the four cells."""
    if c * n <= a * b:
        return 0.0
    total = _compute_k_log_k(n, table)
    source_entropy = total - (_compute_k_log_k(a, table) + _compute_k_log_k(n - a, table))
    target_entropy = total - (_compute_k_log_k(b, table) + _compute_k_log_k(n - b, table))
    cells = _compute_k_log_k(c, table) + _compute_k_log_k(a - c, table) + _compute_k_log_k(b - c, table)
    cells += _compute_k_log_k(n - a - b + c, table)
    return max(0.0, 2 * (source_entropy + target_entropy - (total - cells)))


@compile_inline
def convert_counts_to_similarities(measure: MeasureParameters, a: float, b: Array, c: Array) -> None:
    """Replace each c of one source item by the similarity. Each measure has its own loop, so that it vectorizes.

    For walk, c is the sum of the basket weights. Fractions are rounded to float32, so that equal ones tie exactly.
    """
    kind = measure.kind
    n = measure.basket_count
    targets = range(len(c))
    if kind == MeasureKind.COUNT:
        return
    if kind == MeasureKind.COSINE:
        for j in targets:
            c[j] /= math.sqrt(a * b[j])
    elif kind == MeasureKind.JACCARD:
        for j in targets:
            c[j] /= a + b[j] - c[j]
    elif kind == MeasureKind.CONFIDENCE:
        for j in targets:
            c[j] /= a
    elif kind == MeasureKind.LIFT:
        for j in targets:
            c[j] = n * c[j] / (a * b[j])
    elif kind == MeasureKind.EUCLIDEAN:
        for j in targets:
            c[j] = (c[j] > 0) / (1 + math.sqrt(a + b[j] - 2 * c[j]))
    elif kind == MeasureKind.LLR:
        for j in targets:
            c[j] = _compute_llr(c[j], a, b[j], n, measure.k_log_k)
    else:
        for j in targets:
            c[j] /= measure.unit_weight * a * b[j]
    for j in targets:
        c[j] = np.float32(c[j])


@compile_kernel
def _compute_similarities(
    measure: MeasureParameters, items: Array, first_item: int, counts: CsrMatrix, b: Array, c: Array, output: Array
) -> None:
    for row, item in enumerate(items):
        start, stop = counts.offsets[row], counts.offsets[row + 1]
        columns, values = counts.columns[start:stop], counts.values[start:stop]
        output_row = output[start:stop]
        for j in range(len(columns)):
            b[j], c[j] = measure.target_support[np.uint32(first_item + columns[j])], values[j]
        convert_counts_to_similarities(measure, measure.source_support[item], b, c[: len(columns)])
        for j in range(len(columns)):
            output_row[j] = c[j]


def compute_similarities(measure: MeasureParameters, source_items: Array, first_item: int, counts: CsrMatrix) -> Array:
    """Return the similarity for each count. Row r is item `source_items[r]`, and column 0 is item `first_item`."""
    if measure.kind == MeasureKind.COUNT:
        return counts.values
    similarities = np.empty(len(counts.values), np.float32)
    b, c = np.empty((2, np.diff(counts.offsets).max(initial=0)))
    _compute_similarities(measure, source_items, first_item, counts, b, c, similarities)
    return similarities
