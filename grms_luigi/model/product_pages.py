"""The product page: the list of a synthetic user who purchased only that product.

Under `auto`, that user has also browsed the product's name neighbours, less so the more baskets hold the product:

    page(i, j) = matrix(i, j) + prior(j) + Σ PAGE_WEIGHT × share(i, k) × matrix(k, j) + NAME_WEIGHT × share(i, j)
    share(i, k) = fade(i) × demand(k) × affinity(i, k) / (Σ affinity(i, ·) + AFFINITY_SMOOTHING)

The weight of a neighbour's row is at most MAX_NEIGHBOUR_BASKETS over its support.
The best sellers of the product's category then fill the page, before those of the shop.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix, compute_offsets, expand_row_indices
from grms_luigi.kernels.grouping import merge_duplicate_entries, sum_by_key
from grms_luigi.model.explanation import Contribution, explain_scores
from grms_luigi.model.popularity_forecast import SCORE_SCALE
from grms_luigi.model.ranking import EMPTY_ROW, TopNRanker, rank_candidates
from grms_luigi.model.scorer import Scorer
from grms_luigi.model.scoring_context import ScoringContext
from grms_luigi.model.similarity.name_neighbours import NameIndex
from grms_luigi.model.stored_lists import RankedLists
from grms_luigi.model.terms.score_term import TermArrays
from grms_luigi.model.user_vectors import InteractionState, UserVectors
from grms_luigi.model.vocabulary import UNKNOWN_INDEX

NAME_LABEL = "having a similar name"
NAME_WEIGHT = 1.0
PAGE_WEIGHT = 14
AFFINITY_SMOOTHING = 15  # so that a few weak neighbours do not share the whole weight
HALF_FADE_SUPPORT = 50  # the number of baskets at which fade(i) is ½
MAX_NEIGHBOUR_BASKETS = 100  # caps a neighbour's weight, so that a best seller's page cannot dominate
DEMAND_EXPONENT = 0.25  # on the forecast over its mean
QUERY_BATCH_SIZE = 2000  # the name neighbours of a batch take about 25 MB


def build_item_queries(products: pl.DataFrame, bucket: int = 0) -> UserVectors:
    """Return a synthetic user for each of `products`, who purchased only that product."""
    return UserVectors.from_single_items(bucket, products.select("id"), products["item"].to_numpy(), weight=1)


def partition_item_queries(context: ScoringContext, bucket_count: int) -> Iterator[UserVectors]:
    products = context.variants.products.sort("id")
    for bucket, bucket_products in enumerate(products.iter_slices(math.ceil(len(products) / bucket_count))):
        yield build_item_queries(bucket_products, bucket)


class BestSellerFallback:
    """Scores the best sellers of an item's category, or of the shop if no allowed item of that category has sold."""

    def __init__(self, context: ScoringContext) -> None:
        candidates = context.candidates
        self._scores = context.item_prior if context.terms else context.popularity
        self._scaling = context.scaling
        self._max_length = context.max_list_length + 1  # the page's own item may be among them
        best_sellers = context.rank_sold_items(self._scores)
        shop_items = rank_candidates(best_sellers, EMPTY_ROW, replace(candidates, top_n=self._max_length)).columns
        category_offsets, category_items = candidates.group_by_category(best_sellers.columns)

        # The groups are the categories, then the whole shop.
        self._items = np.r_[category_items, shop_items]
        self._offsets = np.r_[category_offsets, len(self._items)]
        categories = candidates.item_categories
        has_sales = (categories > 0) & (np.diff(category_offsets).take(categories) > 0)
        self._item_groups = np.where(has_sales, categories, len(candidates.categories))

    def add_scores(self, scores: CsrMatrix, items: Array, mask: Array) -> CsrMatrix:
        """Return `scores`, which has a row for each of `items`, with the best sellers added to the rows in `mask`."""
        groups = self._item_groups.take(items)
        starts = self._offsets.take(groups)
        lengths = (self._offsets.take(groups + 1) - starts).clip(max=self._max_length) * mask
        offsets = compute_offsets(lengths)
        best_sellers = self._items.take(np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1]))
        best_seller_scores = self._scaling.apply_boosts(self._scores.take(best_sellers), best_sellers)

        rows = np.r_[expand_row_indices(offsets), expand_row_indices(scores.offsets)]
        shape = (len(items), len(self._scores))
        offsets, columns, indices = merge_duplicate_entries(rows, np.r_[best_sellers, scores.columns], shape)
        values = np.empty(len(columns))
        values[indices[: len(best_sellers)]] = best_seller_scores
        values[indices[len(best_sellers) :]] = scores.values  # these already include the prior
        return CsrMatrix(offsets, columns, values)


class PageBuilder:
    """Builds and explains pages. `item_support` is the catalogue's, for the baskets of the scorer's matrix."""

    def __init__(self, scorer: Scorer, item_support: Array) -> None:
        context = scorer.context
        self._support = item_support
        self._fallback = BestSellerFallback(context)
        self._ranker = TopNRanker(context, item_to_item=True)
        self._names = None
        if context.item_prior.any():
            if len(context.candidates.categories) > 1:  # the shop's best sellers score 0, below the category's
                shop_items = self._ranker.fallback_items
                self._ranker.fallback_items = shop_items._replace(values=np.zeros(len(shop_items.columns)))
            products = context.variants.products.filter(is_fee=False)
            self._names = NameIndex(products, context.popularity, context.candidates.item_categories)
            name_weights = np.full(context.item_count, NAME_WEIGHT * SCORE_SCALE)
            name_term = TermArrays(NAME_LABEL, self_weights=name_weights, self_state=InteractionState.BROWSED)
            terms = [replace(term, self_weights=None) for term in context.terms]
            context = replace(context, terms=(*terms, name_term))
            self._demand = (context.popularity / context.popularity[context.popularity > 0].mean()) ** DEMAND_EXPONENT
        self._scorer = replace(scorer, context=context)

    def build_pages(self, queries: UserVectors) -> Iterator[RankedLists]:
        context = self._scorer.context
        for start in range(0, len(queries), QUERY_BATCH_SIZE):
            batch = queries.slice_users(start, start + QUERY_BATCH_SIZE)
            for block in self._scorer.score_users(self._build_vectors(batch)):
                query_slice = batch.slice_users(block.first_user, block.first_user + len(block))
                scores = block.to_csr()
                # An item that only guests ordered has no popularity, but it has scores.
                is_unsold = (context.popularity.take(query_slice.items) == 0) & (np.diff(block.offsets) == 0)
                needs_fallback = is_unsold & context.variants.has_product_table
                needs_fallback |= bool(self._names and context.top_n)
                if needs_fallback.any():
                    scores = self._fallback.add_scores(scores, query_slice.items, needs_fallback)
                yield self._ranker.rank_scores(scores, query_slice)

    def explain_page(self, query: UserVectors, page: RankedLists) -> list[tuple[Contribution, ...]]:
        """Return the contributions to each row of one page, largest first."""
        return explain_scores(self._build_vectors(query), page, self._scorer.context, self._scorer.matrix)

    def _build_vectors(self, queries: UserVectors) -> UserVectors:
        """Return the weights on the matrix's rows: a query's own item, if it has a row, and its name neighbours."""
        has_row = queries.items < len(self._support)
        items = np.where(has_row, queries.items, UNKNOWN_INDEX).astype(np.uint32)
        own = UserVectors.from_single_items(queries.bucket, queries.user_ids, items, SCORE_SCALE if self._names else 1)
        if not self._names:
            return own

        offsets, neighbours, affinities = self._names.find_neighbours(queries.items)
        rows = expand_row_indices(offsets)
        support = self._support.take(queries.items, mode="clip") * has_row
        fades = (HALF_FADE_SUPPORT / (HALF_FADE_SUPPORT + support)).take(rows)
        totals = sum_by_key(rows, len(queries), affinities).take(rows)
        shares = self._demand.take(neighbours) * affinities / (totals + AFFINITY_SMOOTHING)
        page_weights = np.minimum(PAGE_WEIGHT * shares, MAX_NEIGHBOUR_BASKETS / self._support.take(neighbours).clip(1))

        starts = offsets[:-1][has_row]
        return replace(
            own,
            offsets=offsets + own.offsets,
            items=np.insert(neighbours, starts, own.items),
            states=np.insert(np.full(len(neighbours), InteractionState.BROWSED, np.uint8), starts, own.states),
            weights=np.insert(SCORE_SCALE * fades * page_weights, starts, own.weights),
            strengths=np.insert(fades * shares, starts, 0),
        )
