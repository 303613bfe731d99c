"""From the formula's scores to reranked lists: choose the candidates, multiply their scores, and keep the best."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from grms_luigi.kernels.csr import Array, CsrMatrix
from grms_luigi.kernels.reranking import match_entries
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.model.ranking import EMPTY_ROW, MAX_INTEGER_SCORE, TopNRanker, rank_candidates
from grms_luigi.model.reranking.item_features import ItemFeatures
from grms_luigi.model.reranking.reranker import Reranker
from grms_luigi.model.scorer import ScoreBlock
from grms_luigi.model.scoring_context import ScoringContext, downcast_scores
from grms_luigi.model.user_vectors import UserVectors

CANDIDATE_COUNT = 150


class CandidateSelector:
    """Takes each user's CANDIDATE_COUNT best allowed items under the formula, or `top-n` of them if that is more.

    `per-category` grows in the same ratio as the list, so the candidates can fill any list that the formula fills.
    """

    def __init__(self, context: ScoringContext, *, owned_only: bool) -> None:
        ratio = max(1, CANDIDATE_COUNT / context.top_n) if context.top_n else 1
        candidates = replace(
            context.candidates,
            top_n=round(ratio * context.top_n),
            per_category=math.floor(ratio * context.per_category),
        )
        self.context = replace(context, candidates=candidates)  # for the scorer
        self._fallback_items = EMPTY_ROW if owned_only else TopNRanker(self.context).fallback_items

    def select_candidates(self, scores: CsrMatrix, excluded: CsrMatrix) -> CsrMatrix:
        return rank_candidates(scores, excluded, self.context.candidates, self._fallback_items)


@dataclass(frozen=True)
class ListReranker:
    context: ScoringContext
    reranker: Reranker
    item_features: ItemFeatures
    owned_only: bool = False

    @classmethod
    def read(
        cls, output: JobOutput, features_output: JobOutput, context: ScoringContext, *, owned_only: bool = False
    ) -> Self | None:
        """Return None if `output` is empty, as it is when the formula's lists are kept."""
        reranker = Reranker.read(output)
        return cls(context, reranker, ItemFeatures.read(features_output), owned_only) if reranker else None

    @cached_property
    def selector(self) -> CandidateSelector:
        return CandidateSelector(self.context, owned_only=self.owned_only)

    def compute_factors(self, scores: CsrMatrix, vectors: UserVectors) -> Array:
        """Return the factor for each of the formula's boosted `scores`. A boost does not change it."""
        unboosted = scores._replace(values=scores.values / self.context.boosts.take(scores.columns))
        return self.reranker.compute_factors(unboosted, vectors, self.item_features)

    def rescore_candidates(self, scores: CsrMatrix, vectors: UserVectors) -> Array:
        return np.ceil(scores.values * self.compute_factors(scores, vectors)).clip(max=MAX_INTEGER_SCORE)

    def rerank_block(self, block: ScoreBlock, vectors: UserVectors) -> ScoreBlock:
        """Return the scores that reach each user's list once reranked. `block` is scored with `selector.context`."""
        context = self.context
        vectors = block.select_vectors(vectors)
        excluded = context.candidates.find_excluded_items(vectors, context.variants)
        candidates = self.selector.select_candidates(block.to_csr(), excluded)
        reranked = candidates._replace(values=self.rescore_candidates(candidates, vectors))
        ranked = rank_candidates(reranked, excluded, context.candidates)
        formula_scores = candidates.values.take(match_entries(candidates, ranked, context.item_count) - 1)
        return replace(
            block,
            offsets=ranked.offsets,
            items=ranked.columns,
            scores=downcast_scores(formula_scores, has_integer_scores=True),
            reranked_scores=downcast_scores(ranked.values, has_integer_scores=True),
        )
