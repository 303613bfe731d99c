"""Block-max pruning must save work. The comparisons with the reference show that it is exact."""

from collections import Counter

from grms_luigi.model import scorer
from support.random_logs import generate_sparse_log, run_recommender


def test_scorer_skips_tiles_of_rare_items(monkeypatch):
    offered_counts = Counter()
    scored_counts = Counter()
    score_tile = scorer.score_tile

    def count_scored_users(weights, self_scores, excluded, tile, terms, *arguments):
        offered_counts[terms.first_item] += len(weights.offsets) - 1
        scored_counts[terms.first_item] += score_tile(weights, self_scores, excluded, tile, terms, *arguments)

    monkeypatch.setattr(scorer, "score_tile", count_scored_users)
    run_recommender(generate_sparse_log(1, users=2000, items=4000, rows=40_000), top_n=5, threads=1)
    first_tile, *_, last_tile = sorted(offered_counts)
    assert scored_counts[first_tile] > 0.9 * offered_counts[first_tile]
    assert scored_counts[last_tile] < 0.1 * offered_counts[last_tile]
