"""Non-negative ridge regression of each item on its neighbours (fsSLIM without the L1 penalty).

    weights(j) minimize |bought j − Σ weight(i) × bought i|² + l2_penalty × Σ weight(i)², subject to weight(i) ≥ 0

Correlated items, such as seven colours of one bag, share one weight, where a plain measure counts each in full. The
Gram matrix is the weighted co-occurrence, which step 2 scales so that the average purchase has weight 1.
"""

from collections.abc import Callable, Mapping

import numpy as np

from grms_luigi.kernels.csr import Array, CsrMatrix
from grms_luigi.kernels.pair_counting import solve_ridge_regressions

SWEEP_COUNT = 4  # more sweeps approach the minimum, but do not improve the recommendations


def solve_ridge_regression(
    shared_weights: Mapping[str, float], get_gram_entry: Callable[[str, str], float], l2_penalty: float
) -> dict[str, float]:
    """Return one item's weights by coordinate descent, given its co-occurrence with each neighbour, nearest first."""
    weights = dict.fromkeys(shared_weights, 0.0)
    residuals = dict(shared_weights)
    for _ in range(SWEEP_COUNT):
        for item in weights:
            step = max(-weights[item], residuals[item] / (get_gram_entry(item, item) + l2_penalty))
            weights[item] += step
            for other_item in weights:
                penalty = l2_penalty if other_item == item else 0
                residuals[other_item] -= step * (get_gram_entry(item, other_item) + penalty)
    return weights


def solve_ridge_block(neighbours: CsrMatrix, gram_entries: CsrMatrix, penalized_diagonal: Array) -> Array:
    """Return the weight of each entry of `neighbours`, solving each row as `solve_ridge_regression` does."""
    max_neighbours = int(np.diff(neighbours.offsets).max(initial=0))
    position_by_item = np.zeros(len(penalized_diagonal), np.uint16)
    gram = np.empty(max_neighbours * max_neighbours, np.float32)
    residuals = np.empty(max_neighbours, np.float32)
    weights = np.empty(len(neighbours.values), np.float32)
    solve_ridge_regressions(
        neighbours, gram_entries, penalized_diagonal, SWEEP_COUNT, position_by_item, gram, residuals, weights
    )
    return weights
