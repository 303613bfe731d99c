"""The similarity of an item to the user's items. An explanation labels it with the name of each such item.

neighbours(i, j) = ridge(i, j) + walk_share × RP3beta(i, j)
"""

from typing import Any, override

from grms_luigi.model.similarity.measures import ResolvedSimilarity
from grms_luigi.model.terms.score_term import NeighbourPairs, ScoreTerm


class NeighbourTerm(ScoreTerm):
    @override
    def compute_matrix_entries(self, pairs: NeighbourPairs, similarity: ResolvedSimilarity) -> Any:
        walk_share = similarity.measure.walk_share
        if not walk_share:
            return pairs.ridge_weights
        return pairs.ridge_weights + walk_share * pairs.shared_weights / pairs.walk_denominators
