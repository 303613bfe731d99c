"""speed_agreement.py CHECK LOG FIRST SECOND: exit with an error unless two results agree.

The check `equal` needs the same rows. `exact` and `knn` allow for the tie-breaking of the jobs of those names.
"""

import sys

import numpy as np
import polars as pl
import scipy.sparse as sp
from speed_peers import LIST_LENGTH, NEIGHBOUR_COUNT, build_purchase_matrix, read_triples

SAMPLE_USER_COUNT = 200
RELATIVE_TOLERANCE = 1e-3  # The peers sum thousands of terms in float32.


class CosineScoreBounds:
    """Bounds on the scores of the job `knn`, where a tie decides which neighbour is kept."""

    def __init__(self, purchases: sp.csr_matrix) -> None:
        self.purchases = purchases.astype(np.float64)
        self.buyers_by_item = self.purchases.T.tocsr()
        self.item_support = np.diff(self.buyers_by_item.indptr).astype(np.float64)

    def compute_bounds(self, user_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the user's score for every item with none of the tied neighbours, and with all of them."""
        purchased_items = self.purchases[user_index].indices
        lower_bounds, upper_bounds = np.zeros((2, len(self.item_support)))
        for item in purchased_items:
            counts = self.buyers_by_item[item] @ self.purchases
            cosines = counts.data / np.sqrt(self.item_support[item] * self.item_support[counts.indices])
            cosines[counts.indices == item] = 0
            sorted_cosines = np.sort(np.concatenate([cosines, np.zeros(NEIGHBOUR_COUNT)]))
            is_always_kept = cosines > sorted_cosines[-NEIGHBOUR_COUNT - 1] * (1 + RELATIVE_TOLERANCE)
            may_be_kept = cosines >= sorted_cosines[-NEIGHBOUR_COUNT] * (1 - RELATIVE_TOLERANCE)
            lower_bounds[counts.indices] += cosines * is_always_kept * (1 - RELATIVE_TOLERANCE)
            upper_bounds[counts.indices] += cosines * may_be_kept * (1 + RELATIVE_TOLERANCE)
        lower_bounds[purchased_items] = 0
        upper_bounds[purchased_items] = 0
        return lower_bounds, upper_bounds


def has_valid_knn_scores(log: pl.DataFrame, results: list[pl.DataFrame]) -> bool:
    """Return whether, for a sample of users, each result's scores are within bounds and it omits no better item."""
    user_ids = log["user"].unique().sort()
    item_ids = log["item"].unique().sort()
    score_bounds = CosineScoreBounds(build_purchase_matrix(log, user_ids, item_ids))
    sampled_ids = user_ids.sample(min(SAMPLE_USER_COUNT, len(user_ids)), seed=1)
    sampled_results = [result.filter(pl.col("user").is_in(sampled_ids.implode())) for result in results]
    for user_id in sampled_ids:
        lower_bounds, upper_bounds = score_bounds.compute_bounds(user_ids.search_sorted(user_id))
        for result in sampled_results:
            rows = result.filter(user=user_id)
            items = item_ids.search_sorted(rows["item"]).to_numpy()
            scores = rows["value"].to_numpy()
            score_threshold = scores.min() if len(scores) == LIST_LENGTH else 0
            is_out_of_bounds = (scores < lower_bounds[items]) | (scores > upper_bounds[items])
            if is_out_of_bounds.any() or (np.delete(lower_bounds, items) > score_threshold).any():
                return False
    return True


def main(check_name: str, log_path: str, first_path: str, second_path: str) -> None:
    first = read_triples(first_path, pl.Float64)
    second = read_triples(second_path, pl.Float64)
    if check_name == "equal":
        is_agreeing = first.equals(second)
    elif check_name == "exact":  # A tie changes which item is listed, but never a user's scores.
        is_agreeing = first.drop("item").sort("user", "value").equals(second.drop("item").sort("user", "value"))
    else:
        has_similar_length = abs(len(first) - len(second)) <= len(first) / 1000
        is_agreeing = has_similar_length and has_valid_knn_scores(read_triples(log_path, pl.Float64), [first, second])
    if not is_agreeing:
        sys.exit(f"{first_path} and {second_path} disagree by check={check_name}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
