"""Reads what a finished run suggests beside one product, or beside a cart of several."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from grms_luigi import model
from grms_luigi.errors import InputError
from grms_luigi.inspection.recommendations import SUPPORT_NOUNS, RecommendationReader, ScoredItem
from grms_luigi.kernels.csr import Array, locate_row_entries
from grms_luigi.mapreduce.resources import ResourceBudget
from grms_luigi.tasks.item_lists import SimilarGoodsList
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList

NEIGHBOUR_REASON = "bought with similarly named products, such as {}"
MIN_REASON_SHARE = 0.2  # of the parts other than popularity


class Suggestion(NamedTuple):
    item: ScoredItem
    source_item_id: str  # the product of the cart whose similar items it is among
    shared_count: int  # of baskets that hold both
    reason: str


class _Candidate(NamedTuple):
    product_index: int
    score: float
    contributions: tuple[model.Contribution, ...]
    source_product_index: int


def find_product(reader: RecommendationReader, item_id: str) -> int | None:
    """Return the product index of `item_id`. A parent with no product row maps to its representative variant."""
    normalized_id = reader.normalize_id("item", item_id)
    variants = reader.context.variants
    product_index = variants.products["id"].index_of(normalized_id)
    if product_index is not None:
        return product_index
    item_index = reader.catalogue.ids.index_of(normalized_id)
    return None if item_index is None else int(variants.representatives[item_index])


def suggest_items(reader: RecommendationReader, cart: list[str]) -> list[Suggestion]:
    """Merge the similar items of the cart's products in round-robin order. Unknown ids are skipped."""
    context = reader.context
    products = context.variants.products
    product_indices = {find_product(reader, item_id) for item_id in cart}
    known_indices = sorted(index for index in product_indices if index is not None)
    if not known_indices:
        raise InputError(f"The latest run knows no item {' or '.join(cart)}.")
    product_index_by_item = {products["item"][index]: index for index in known_indices}
    shared_counts = _count_shared_baskets(reader, list(product_index_by_item))
    suggestions = []
    for candidate in _merge_candidates(reader, product_index_by_item):
        source_item = products["item"][candidate.source_product_index]
        target_item = products["item"][candidate.product_index]
        shared_count = int(shared_counts[source_item][target_item])
        reason = _describe_suggestion(reader, candidate, shared_count)
        contributions = tuple(map(reader.convert_contribution, candidate.contributions))
        if not contributions:  # a best seller that fills the page
            contributions = (ScoredItem(None, reason, candidate.score),)
        suggestion = Suggestion(
            item=reader.build_item(candidate.product_index, candidate.score, contributions),
            source_item_id=products["id"][candidate.source_product_index],
            shared_count=shared_count,
            reason=reason,
        )
        suggestions.append(suggestion)
    return suggestions


def _merge_candidates(reader: RecommendationReader, product_index_by_item: dict[int, int]) -> list[_Candidate]:
    """Take, in each round, the best remaining candidate of every product, and sort the round by score."""
    context = reader.context
    item_by_product = context.variants.products["item"]
    item_categories = context.candidates.item_categories
    taken_items = set(product_index_by_item)
    category_counts = Counter[int]()

    def take_candidate(candidates: Iterator[_Candidate]) -> _Candidate | None:
        for candidate in candidates:
            item_index = item_by_product[candidate.product_index]
            category = item_categories[item_index]
            is_category_full = category and 0 < context.per_category <= category_counts[category]
            if item_index not in taken_items and not is_category_full:
                taken_items.add(item_index)
                category_counts[category] += 1
                return candidate
        return None

    queues = [_read_candidates(reader, product_index) for product_index in product_index_by_item.values()]
    merged: list[_Candidate] = []
    while len(merged) < context.max_list_length:
        round_candidates = list(filter(None, map(take_candidate, queues)))
        if not round_candidates:
            break
        merged += sorted(round_candidates, key=lambda candidate: -candidate.score)
    return merged[: context.max_list_length]


@lru_cache(maxsize=1)
def create_page_builder(reader: RecommendationReader) -> model.PageBuilder:
    """Return the builder of the stored pages or, if none are stored, one that uses the matrix of the users' lists."""
    context = reader.context if reader.summary.has_step(SimilarGoodsList) else reader.context.to_item_to_item()
    scorer = model.Scorer(reader.matrix, context, ResourceBudget.from_settings(reader.settings))
    return model.PageBuilder(scorer, reader.catalogue.get_support(reader.similarity.basket_type))


def _read_candidates(reader: RecommendationReader, product_index: int) -> Iterator[_Candidate]:
    """Return the product's stored similar items, or compute them if none are stored."""
    product = reader.context.variants.products[product_index]
    builder = create_page_builder(reader)
    query = model.build_item_queries(product)
    if reader.summary.has_step(SimilarGoodsList):
        page = reader.read_list(SimilarGoodsList, product["id"].item())
        assert page is not None, "every product has a list, which may be empty"
    else:
        [page] = builder.build_pages(query)
    rows = zip(page.products.tolist(), page.scores.tolist(), builder.explain_page(query, page), strict=True)
    return (_Candidate(*row, product_index) for row in rows)


def _count_shared_baskets(reader: RecommendationReader, source_items: list[int]) -> dict[int, Array]:
    """Return, for each source item, how many baskets it shares with every item. Step 2 may have dropped some pairs."""
    catalogue = reader.catalogue
    counts = {item: np.zeros(reader.context.item_count, np.int64) for item in source_items}
    sold_items = [item for item in source_items if item < len(catalogue)]
    for block in UserBuyGoodsList.read_blocks(reader.summary):
        if not isinstance(block, model.Baskets) or block.basket_type != reader.similarity.basket_type:
            continue
        offsets, local_items = block.get_purchases()
        for item in sold_items:
            local_index = block.item_ids["id"].index_of(catalogue.ids[item])
            if local_index is None:
                continue
            basket_indices = np.searchsorted(offsets, np.flatnonzero(local_items == local_index), "right") - 1
            _, entry_indices = locate_row_entries(offsets, basket_indices)
            neighbours, neighbour_counts = np.unique(local_items[entry_indices], return_counts=True)
            counts[item][catalogue.encode_ids(block.item_ids[neighbours])] += neighbour_counts
    return counts


def _describe_suggestion(reader: RecommendationReader, candidate: _Candidate, shared_count: int) -> str:
    """Name each large part of the score, the largest first. Popularity is named only if there is no other part."""
    products = reader.context.variants.products
    source_item = products["item"][candidate.source_product_index]
    totals: dict[str, float] = defaultdict(float)
    neighbour_reason = None
    for product_index, label, value in candidate.contributions:
        if product_index is None:
            totals[str(label)] += value
        elif products["item"][product_index] == source_item:
            basket_type = reader.similarity.basket_type
            support = reader.catalogue.get_support(basket_type)[source_item]
            totals[f"shares {shared_count} of its {support} {SUPPORT_NOUNS[basket_type]}"] += value
        else:
            neighbour_reason = neighbour_reason or NEIGHBOUR_REASON.format(products["id"][product_index])
            totals[neighbour_reason] += value
    totals.pop(model.POPULARITY_LABEL, None)
    min_value = MIN_REASON_SHARE * sum(totals.values())
    reasons = sorted((reason for reason in totals if totals[reason] >= min_value), key=lambda reason: -totals[reason])
    if reasons:
        return "; ".join(reasons)
    item_categories = reader.context.candidates.item_categories
    if 0 < item_categories[source_item] == item_categories[products["item"][candidate.product_index]]:
        return "a best seller in its category"
    return model.POPULARITY_LABEL if reader.similarity.uses_forecast else "a best seller"
