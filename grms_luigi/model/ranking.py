"""From scores to lists: the users' in step 7, and those of the other four tables.

A list has the `top-n` highest scores, with at most `per-category` of one category. The more popular item wins a tie.
Launched items then join the list, and then the pins.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix, expand_row_indices
from grms_luigi.kernels.ranked_lists import rank_items
from grms_luigi.mapreduce.resources import ResourceBudget
from grms_luigi.model.candidates.filters import CandidateFilter
from grms_luigi.model.candidates.pins import add_pins
from grms_luigi.model.explanation import find_top_contributors
from grms_luigi.model.matrix import SimilarityMatrix
from grms_luigi.model.scorer import ScoreBlock, split_users
from grms_luigi.model.scoring_context import ScoringContext, downcast_scores
from grms_luigi.model.stored_lists import RankedLists, ScoreOrigin
from grms_luigi.model.user_vectors import UserVectors

EMPTY_ROW = CsrMatrix(np.zeros(2, np.int64), np.empty(0, np.uint32), np.empty(0))
MAX_INTEGER_SCORE = 2**31 - 1  # `exp` may be a 32-bit column
MIN_RESERVED_NOVELTY = 0.75
MAX_RESERVED_SHARE = 0.5  # of a category's list


class SteeredLists(NamedTuple):
    ranked: CsrMatrix
    products: Array  # for each entry: the pinned variant, or else the item's representative
    origins: Array  # values of `ScoreOrigin`


def rank_candidates(
    scores: CsrMatrix, excluded: CsrMatrix, candidates: CandidateFilter, fallback_items: CsrMatrix = EMPTY_ROW
) -> CsrMatrix:
    quota = candidates.create_quota()
    return rank_items(scores, excluded, candidates.allowed, fallback_items, candidates.max_list_length, quota)


def _encode_pairs(offsets: Array, items: Array) -> Array:
    return expand_row_indices(offsets).astype(np.int64) << 32 | items


def _limit_scores(ranked: CsrMatrix, context: ScoringContext, origins: Array | None = None) -> SteeredLists:
    """Lower the scores that boosts took past 32 bits, and keep their order."""
    if origins is None:
        origins = np.zeros(len(ranked.columns), np.uint8)
    if context.has_integer_scores and ranked.values.max(initial=0) > MAX_INTEGER_SCORE and context.boosts.max() > 1:
        ranks = np.arange(len(ranked.columns)) - ranked.offsets.take(expand_row_indices(ranked.offsets))
        limits = MAX_INTEGER_SCORE - ranks
        origins = np.maximum(origins, ranked.values > limits)  # MODEL becomes ADJUSTED
        ranked = ranked._replace(values=np.minimum(ranked.values, limits))
    return SteeredLists(ranked, context.variants.representatives.take(ranked.columns), origins)


def _build_lists(
    lists: SteeredLists, vectors: UserVectors, context: ScoringContext, because: Array | None = None
) -> RankedLists:
    """Return the stored form. A user who purchased or browsed an item is shown the variant that they chose."""
    variants = context.variants
    ranked, products, origins = lists
    if vectors.variants is not None:
        is_candidate = context.candidates.find_candidate_entries(vectors, variants)
        if is_candidate.any():
            entries = np.flatnonzero(is_candidate & variants.get_chosen_values("allowed", vectors))
            chosen = pl.DataFrame({"pair": _encode_pairs(vectors.offsets, vectors.items)[entries], "entry": entries})
            listed = pl.DataFrame({"pair": _encode_pairs(ranked.offsets, ranked.columns)}).with_row_index()
            matches = listed.join(chosen, "pair")
            products[matches["index"].to_numpy()] = variants.get_chosen_products(vectors)[matches["entry"].to_numpy()]
    scores = downcast_scores(ranked.values, has_integer_scores=context.has_integer_scores)
    return RankedLists(vectors.user_ids, ranked.offsets, products, scores, because, origins if origins.any() else None)


class TopNRanker:
    """Filters, fills, cuts and steers lists. With `explanation_matrix`, it also finds each row's `because`."""

    def __init__(
        self,
        context: ScoringContext,
        fill: str = "none",
        explanation_matrix: SimilarityMatrix | None = None,
        *,
        item_to_item: bool = False,
    ) -> None:
        self.context = context
        self.item_to_item = item_to_item
        self.explanation_matrix = explanation_matrix
        self.fallback_items = EMPTY_ROW
        if context.top_n and context.item_prior.any():  # every sold item then has a score for every user
            self.fallback_items = context.rank_sold_items(context.item_prior)
        elif context.top_n and fill == "popular":
            best_sellers = context.rank_sold_items(context.popularity)
            self.fallback_items = best_sellers._replace(values=np.zeros(len(best_sellers.columns)))

    def rank_scores(self, scores: CsrMatrix, vectors: UserVectors, *, is_reranked: bool = False) -> RankedLists:
        """Reranked scores include the fallback items that reach a list, and the others have no comparable score."""
        context = self.context
        fallback_items = EMPTY_ROW if is_reranked else self.fallback_items
        excluded = context.candidates.find_excluded_items(vectors, context.variants)
        ranked = rank_candidates(scores, excluded, context.candidates, fallback_items)
        # The variants of one item share a page, so a launch reaches all of their pages or none.
        list_ids = context.item_ids.gather(vectors.items) if self.item_to_item else vectors.user_ids["id"]
        lists = self.steer_lists(ranked, excluded, list_ids, vectors.user_ids["id"] if self.item_to_item else None)
        because = None
        if self.explanation_matrix is not None:
            model_scores = lists.ranked._replace(values=lists.ranked.values * (lists.origins < ScoreOrigin.LAUNCH))
            because = find_top_contributors(model_scores, vectors, context, self.explanation_matrix)
        return _build_lists(lists, vectors, context, because)

    def steer_lists(
        self, ranked: CsrMatrix, excluded: CsrMatrix, list_ids: pl.Series | None, page_ids: pl.Series | None = None
    ) -> SteeredLists:
        """Add the launched items and the pins. `list_ids` is None for the one list that all visitors share."""
        context = self.context
        ranked, origins = self._add_launched_items(ranked, excluded, list_ids)
        pins = context.pins.find_ranges(ranked, page_ids)
        if not (pins.stops > pins.starts).any():
            return _limit_scores(ranked, context, origins)
        pinned, sources = add_pins(
            ranked, excluded, pins, context.candidates, has_integer_scores=context.has_integer_scores
        )
        is_kept = sources >= 0
        kept_entries = sources[is_kept]
        pinned_origins = np.full(len(sources), ScoreOrigin.PIN, np.uint8)
        is_adjusted = pinned.values[is_kept] != ranked.values[kept_entries]
        pinned_origins[is_kept] = np.maximum(origins[kept_entries], is_adjusted)  # MODEL becomes ADJUSTED
        lists = _limit_scores(pinned, context, pinned_origins)
        lists.products[~is_kept] = context.pins.allowed_rows["product"].to_numpy()[-1 - sources[~is_kept]]
        return lists

    def _add_launched_items(
        self, ranked: CsrMatrix, excluded: CsrMatrix, list_ids: pl.Series | None
    ) -> tuple[CsrMatrix, Array]:
        """Return the new lists, and the origin of each score."""
        context = self.context
        launches = context.cold_start_items
        if not (len(ranked.columns) and len(launches)):
            return ranked, np.zeros(len(ranked.columns), np.uint8)
        scores, is_raised = launches.add_to_lists(ranked, list_ids, has_integer_scores=context.has_integer_scores)
        zero_fill = EMPTY_ROW if self.fallback_items.values.any() else self.fallback_items  # `scores` has no row at 0
        ranked = rank_candidates(scores, excluded, context.candidates, zero_fill)
        raised_pairs = _encode_pairs(scores.offsets, scores.columns)[is_raised]
        is_launched = np.isin(_encode_pairs(ranked.offsets, ranked.columns), raised_pairs)
        return ranked, is_launched * np.uint8(ScoreOrigin.LAUNCH)


def build_best_seller_list(context: ScoringContext) -> RankedLists:
    ranker = TopNRanker(replace(context, terms=()))  # without a prior, it has no fallback items
    anonymous_user = UserVectors.build_empty(pl.DataFrame({"id": [""]}))
    ranked = rank_candidates(context.rank_sold_items(context.popularity), EMPTY_ROW, context.candidates)
    return _build_lists(ranker.steer_lists(ranked, EMPTY_ROW, list_ids=None), anonymous_user, context)


def build_category_lists(context: ScoringContext) -> RankedLists:
    """Return each category's best sellers, among which rows are reserved for its newest products."""
    candidates = context.candidates
    offsets, items = candidates.group_by_category(np.flatnonzero(candidates.allowed & (candidates.item_categories > 0)))
    categories = candidates.item_categories.take(items)
    popularity = context.popularity.take(items)
    best_scores = np.zeros(len(candidates.categories))
    np.maximum.at(best_scores, categories, popularity)
    # The boost is applied to the larger of the two.
    borrowed_scores = context.cold_start_items.unboosted_shares.take(items) * best_scores.take(categories)
    scores = CsrMatrix(offsets[1:], items, np.maximum(popularity, borrowed_scores))
    scores = ScoreBlock.from_unboosted(scores, context).to_csr()
    if context.top_n:
        scores = scores.filter_entries(_select_category_entries(scores, context))
    queries = UserVectors.build_empty(candidates.categories[1:])
    excluded = candidates.find_excluded_items(queries, context.variants)
    ranked = rank_candidates(scores, excluded, replace(candidates, per_category=0))
    return _build_lists(_limit_scores(ranked, context), queries, context)


def _select_category_entries(scores: CsrMatrix, context: ScoringContext) -> Array:
    """Return a mask of each category's `top-n` entries: its newest items, and then those with the best scores."""
    novelty = context.scaling.novelty.take(scores.columns)
    boosts = context.boosts.take(scores.columns)
    # Without times, few buyers do not show that an item is new.
    is_new = (novelty >= MIN_RESERVED_NOVELTY) & ((novelty == 1) | (boosts > 1) | context.scaling.has_timestamps)
    rows = expand_row_indices(scores.offsets)
    ranks = np.arange(len(rows)) - scores.offsets.take(rows)
    by_novelty = np.lexsort((-scores.columns.astype(np.int64), -novelty * boosts * is_new, rows))  # later ids first
    is_reserved = np.zeros(len(rows), bool)
    is_reserved[by_novelty[ranks < int(MAX_RESERVED_SHARE * context.top_n)]] = True
    by_score = np.lexsort((scores.columns, -scores.values, ~(is_reserved & is_new), rows))
    is_selected = np.zeros(len(rows), bool)
    is_selected[by_score[ranks < context.top_n]] = True
    return is_selected


def score_repurchases(vectors: UserVectors, context: ScoringContext, budget: ResourceBudget) -> Iterator[ScoreBlock]:
    """Yield the self scores of each user's own purchases."""
    for start, user_slice in split_users(vectors, np.diff(vectors.offsets), budget):
        is_repeatable = context.candidates.find_repeatable_entries(user_slice, context.variants)
        self_scores = context.compute_self_scores(user_slice, is_repeatable)
        yield ScoreBlock.from_unboosted(self_scores, context, vectors.bucket, start)


def build_repurchase_lists(scores: ScoreBlock, vectors: UserVectors, context: ScoringContext) -> RankedLists:
    user_slice = scores.select_vectors(vectors)
    excluded = context.candidates.find_excluded_items(user_slice, context.variants)
    ranked = rank_candidates(scores.to_csr(), excluded, context.candidates)
    return _build_lists(_limit_scores(ranked, context), user_slice, context)
