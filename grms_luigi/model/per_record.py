"""The side data of the steps' per-record forms, which define the steps and which `grms trace` runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix, expand_row_indices
from grms_luigi.mapreduce.block import Block
from grms_luigi.model.assignment import is_in_control
from grms_luigi.model.candidates.filters import CandidateFilter
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.cooccurrence import GramEntries, compute_weight_scale
from grms_luigi.model.customers import MAX_CUSTOMER_ITEM_ORDERS, MAX_CUSTOMER_ORDERS, select_excess_orders
from grms_luigi.model.popularity_forecast import SCORE_SCALE, PopularityForecast, compute_period_seconds
from grms_luigi.model.ranking import MAX_INTEGER_SCORE, TopNRanker
from grms_luigi.model.records import (
    Basket,
    DerivedNumber,
    InteractionRecord,
    OrderKey,
    UserItemAggregate,
    UserWeight,
    format_number,
    round_to_float32,
)
from grms_luigi.model.reranking.selection import ListReranker
from grms_luigi.model.scoring_context import MAX_SELF_SCORE, ScoringContext
from grms_luigi.model.setting_groups import SECONDS_PER_DAY, WeightingSettings
from grms_luigi.model.similarity.measures import BasketType, ResolvedSimilarity
from grms_luigi.model.similarity.ridge import solve_ridge_regression
from grms_luigi.model.stored_lists import ORIGIN_LABELS, ScoreOrigin
from grms_luigi.model.terms.formula import compute_column_scale, compute_matrix_entries
from grms_luigi.model.terms.score_term import NeighbourPairs
from grms_luigi.model.user_vectors import (
    BROWSE_WEIGHT_RATIO,
    InteractionState,
    UserVectors,
    compute_browse_strength,
    compute_decayed_count,
    compute_exponential_decay,
    compute_power_decay,
)

_STEP_6_SCORE = "score from step 6"
_UNLINKED = "not in the group, as no purchase links to it"


class UserList(NamedTuple):
    entries: list[tuple[str, float]]  # products and scores, best first
    omission_reasons: dict[str, str]  # by item


@dataclass
class SideData:
    """What every per-record mapper and reducer knows, by item id."""

    catalogue: Catalogue
    context: ScoringContext
    similarity: ResolvedSimilarity
    weighting: WeightingSettings
    max_basket: int | None
    fill: str
    shows_diagonal: bool
    parents: dict[str, str]
    item_indices: dict[str, int]
    excluded_pairs: set[tuple[str, str]] = field(default_factory=set)
    gram_entries: dict[tuple[str, str], float] = field(default_factory=dict)
    column_scale: Array | None = None
    control_fraction: float = 0
    reranker: ListReranker | None = None
    vectors_by_user: dict[str, UserVectors] = field(default_factory=dict)  # from step 4, for the reranker

    @classmethod
    def from_outputs(
        cls,
        catalogue: Catalogue,
        context: ScoringContext,
        similarity: ResolvedSimilarity,
        weighting: WeightingSettings,
        *,
        step_2_blocks: Iterable[Block],
        trend_forecast: PopularityForecast | None,
        max_basket: int | None,
        fill: str,
        shows_diagonal: bool,
        excluded_pairs: pl.DataFrame | None,
        control_fraction: float,
    ) -> Self:
        ids = [*catalogue.ids, *context.item_ids[len(catalogue) :]]
        item_indices = {item: index for index, item in enumerate(ids)}
        parents = dict(catalogue.variants.select("id", "parent").rows())
        side = cls(catalogue, context, similarity, weighting, max_basket, fill, shows_diagonal, parents, item_indices)
        side.control_fraction = control_fraction
        if excluded_pairs is not None:
            side.excluded_pairs = {(user, parents.get(item, item)) for user, item in excluded_pairs.rows()}
        if similarity.is_regression:
            diagonal, gram = GramEntries.merge_blocks(step_2_blocks, len(catalogue))
            for row, column, value in zip(expand_row_indices(gram.offsets), gram.columns, gram.values, strict=True):
                side.gram_entries[ids[row], ids[column]] = float(value)
            side.gram_entries |= {(item, item): float(value) for item, value in zip(ids, diagonal, strict=False)}
        if similarity.uses_forecast and trend_forecast is not None:
            side.column_scale = compute_column_scale(catalogue, trend_forecast)
        return side

    def add_reranker(self, reranker: ListReranker, buckets: Iterable[UserVectors]) -> None:
        self.reranker = reranker
        for vectors in buckets:
            for index, user in enumerate(vectors.user_ids["id"]):
                self.vectors_by_user[user] = vectors.slice_users(index, index + 1)

    def __post_init__(self) -> None:
        products = self.context.variants.products
        self._disallowed_products = set(products.filter(allowed=False)["id"])
        self._item_ids = list(self.item_indices)
        self._items_by_product = {
            product: self._item_ids[item]
            for product, item in products.select("id", "item").rows()
            if item in range(len(self._item_ids))
        }
        self._prior_label = " and ".join(term.label for term in self.context.terms if term.item_prior is not None)
        limits = {"top-n": self.context.top_n, "per-category": self.context.per_category}
        self._list_limits = " or ".join(f"{name}={limit}" for name, limit in limits.items() if limit)
        self._ranker = TopNRanker(self.context, self.fill)
        self._fees = set(self.catalogue.items.filter("is_fee")["id"])
        self._user_support = self.catalogue.get_support(BasketType.USER)
        self._support = self.catalogue.get_support(self.similarity.basket_type)
        self._weight_scale = compute_weight_scale(self.catalogue, self.similarity)
        self._period_seconds = compute_period_seconds(self.catalogue, self.catalogue.primary_basket_type)

    def _get_value(self, values: Array, item: str) -> Any:
        """Return the item's element of `values` as a Python value, or 0 if the array does not cover the item."""
        index = self.item_indices.get(item, len(values))
        return values[index].item() if index < len(values) else 0

    def _sort_scores(self, scores: dict[str, float], max_count: int = 0) -> dict[str, float]:
        """Sort by descending score, then by descending number of buyers, then by id."""

        def get_sort_key(item: str) -> tuple[float, int, str]:
            return -round_to_float32(scores[item]), -self._get_value(self._user_support, item), item

        return {item: scores[item] for item in sorted(scores, key=get_sort_key)[: max_count or None]}

    def is_order_line(self, record: InteractionRecord) -> bool:
        return record.order is not None and not record.browse_weight and self.similarity.basket_type == BasketType.ORDER

    def build_basket(self, records: list[InteractionRecord]) -> Basket:
        """Return the sum of `records` by item, or an empty basket if all are returned or it exceeds `max_basket`."""
        basket = {}
        for item in sorted({record.item for record in records}):
            basket[item] = UserItemAggregate.from_records([record for record in records if record.item == item])
        purchased_count = sum(entry.count > 0 for entry in basket.values())
        if self.max_basket and purchased_count > self.max_basket:
            return {}
        return basket if purchased_count or any(entry.browse_weight for entry in basket.values()) else {}

    def build_orders(self, records: list[InteractionRecord]) -> dict[OrderKey, Basket]:
        """Return one user's orders, less what exceeds the limits on one customer."""
        records_by_order = defaultdict(list)
        for record in filter(self.is_order_line, records):
            records_by_order[str(record.order)].append(record)
        orders = {order: self.build_basket(records_by_order[order]) for order in sorted(records_by_order)}
        ages = {
            order: {item: max(entry.age_seconds) for item, entry in basket.items() if entry.count}
            for order, basket in orders.items()
            if basket
        }
        if self.catalogue.ingestion_statistics.has_timestamps:
            order_ages = {order: max(item_ages.values()) for order, item_ages in ages.items()}
            for order in select_excess_orders(order_ages, MAX_CUSTOMER_ORDERS):
                del ages[order]
        for item in {record.item for record in records}:
            order_ages = {order: item_ages[item] for order, item_ages in ages.items() if item in item_ages}
            for order in select_excess_orders(order_ages, MAX_CUSTOMER_ITEM_ORDERS):
                del ages[order][item]
        return {OrderKey(order): {item: orders[order][item] for item in ages[order]} for order in ages if ages[order]}

    def compute_similarity_row(self, item: str, shared_weights: dict[str, float]) -> dict[str, float]:
        """Return the item's row of the matrix, under a measure that is not a regression."""
        basket_count = self.catalogue.totals[f"{self.similarity.basket_type}s"]
        support = self._get_value(self._support, item)
        row: dict[str, float] = {}
        for other, weight in shared_weights.items():
            other_support = self._get_value(self._support, other)
            value = self.similarity.compute_similarity(weight, support, other_support, basket_count)
            row[other] = round_to_float32(value)
            if self.similarity.name != "count":
                counts = f"c={format_number(weight)}, a={support}, b={other_support}, n={basket_count}"
                row[other] = DerivedNumber(row[other], f"{self.similarity.name} of {counts}")
        diagonal = {} if self.similarity.measure.weights_baskets else {item: row[item]}
        neighbours = {other: value for other, value in row.items() if value > 0 and other != item}
        return diagonal | self._sort_scores(neighbours, self.similarity.max_neighbours)

    def compute_regression_column(self, item: str, shared_weights: dict[str, float]) -> dict[str, float]:
        """Return the item's column of the matrix, under a regression."""
        similarity = self.similarity
        support = {other: self._get_value(self._support, other) for other in shared_weights}
        scaled = {other: weight * self._weight_scale for other, weight in shared_weights.items() if other != item}
        closeness = {other: scaled[other] * similarity.compute_neighbour_scale(support[other]) for other in scaled}
        neighbours = {other: scaled[other] for other in self._sort_scores(closeness, similarity.max_neighbours)}
        column_scale = 1 if self.column_scale is None else self._get_value(self.column_scale, item)
        column: dict[str, float] = {}
        for other, weight in solve_ridge_regression(neighbours, self._get_gram_entry, similarity.l2_penalty).items():
            walk_denominator = support[other] ** similarity.alpha * support[item] ** similarity.beta
            pair = NeighbourPairs(weight, scaled[other], walk_denominator)
            entry = compute_matrix_entries(pair, similarity)
            derivation = f"{format_number(weight)} (ridge weight)"
            if similarity.measure.walk_share:
                derivation += f" + {format_number(entry - weight)} (random walk)"
            if column_scale != 1:
                derivation = f"[{derivation}] × {format_number(column_scale)} (trend of {item})"
            derivation += f", from the co-occurrence {format_number(shared_weights[other])}"
            column[other] = DerivedNumber(entry * column_scale, derivation)
        return {other: value for other, value in column.items() if value > similarity.min_entry}

    def _get_gram_entry(self, item: str, other: str) -> float:
        return self.gram_entries.get((item, other)) or self.gram_entries.get((other, item), 0)

    def compute_weights(self, user: str, basket: Basket) -> dict[str, UserWeight]:
        inactive_seconds = min((min(entry.age_seconds) for entry in basket.values() if entry.count), default=0)
        factors = {item: self._list_weight_factors(item, entry, inactive_seconds) for item, entry in basket.items()}
        total = sum(math.prod(item_factors.values()) for item_factors in factors.values())
        weights = {}
        for item, item_factors in factors.items():
            if not math.prod(item_factors.values()):
                continue
            self_score: float = 0
            if self.similarity.uses_forecast:
                item_factors[f"{SCORE_SCALE} / {format_number(total)}, the user's total"] = SCORE_SCALE / total
                self_score = self._compute_self_score(item, basket[item])
            weights[item] = UserWeight(user, DerivedNumber.from_factors(item_factors), self_score)
        return weights

    def _list_weight_factors(self, item: str, entry: UserItemAggregate, inactive_seconds: int) -> dict[str, float]:
        uses_forecast = self.similarity.uses_forecast
        if uses_forecast and item in self._fees:
            return {"a fee": 0}
        if uses_forecast and entry.browse_weight:
            return {"browsing": BROWSE_WEIGHT_RATIO, "strength": self._compute_strength(entry)}
        sizes = {"binary": int(entry.count > 0), "count": entry.count, "log": math.log1p(entry.count)}
        factors = {f"weight={self.weighting.weight}": sizes[self.weighting.weight]}
        if entry.count and (self.weighting.half_life or uses_forecast):
            age = min(entry.age_seconds)
            if self.weighting.half_life:
                decay = float(compute_exponential_decay(age, inactive_seconds, self.weighting.half_life))
            else:
                decay = compute_power_decay(age / self._period_seconds)
            factors[f"decay after {age / SECONDS_PER_DAY:.1f} days"] = decay
        return factors

    def _compute_strength(self, entry: UserItemAggregate) -> float:
        """Return the number of the entry's events, decayed by their ages."""
        min_age = min(entry.age_seconds) / self._period_seconds
        max_age = max(entry.age_seconds) / self._period_seconds
        if entry.browse_weight:
            return compute_browse_strength(entry.browse_weight, max_age, min_age)
        return compute_decayed_count(len(entry.age_seconds), max_age, min_age)

    def _compute_self_score(self, item: str, entry: UserItemAggregate) -> float:
        if not entry.browse_weight and not self._is_repeatable(item, entry):
            return 0
        state = InteractionState.BROWSED if entry.browse_weight else InteractionState.PURCHASED
        terms = [term for term in self.context.terms if term.self_state == state and term.self_weights is not None]
        weight = sum(self._get_value(term.self_weights, item) for term in terms if term.self_weights is not None)
        weight_name = f"the item's weight for {' and '.join(term.label for term in terms)}"
        score = DerivedNumber.from_factors({"decayed events": self._compute_strength(entry), weight_name: weight})
        return score if score <= MAX_SELF_SCORE else DerivedNumber(MAX_SELF_SCORE, f"{score.derivation}, capped")

    def _is_repeatable(self, item: str, entry: UserItemAggregate) -> bool:
        is_available = entry.variant not in self._disallowed_products
        return bool(entry.count and is_available and self._get_value(self.context.candidates.repeatable, item))

    def compute_score(self, item: str, total: float) -> float:
        """Return the final score, given the `total` of the matrix's contributions and the self score."""
        prior = self._get_value(self.context.item_prior, item)
        boost = self._get_value(self.context.boosts, item)
        unrounded = (total + prior) * boost
        score = math.ceil(unrounded) if self.context.has_integer_scores else round_to_float32(unrounded)
        if not prior and boost == 1 and (score == total or not self.context.has_integer_scores):
            return score
        derivation = f"{format_number(total)} (sum of partial scores)"
        if prior:
            derivation += f" + {format_number(prior)} ({self._prior_label})"
        if boost != 1:
            derivation = f"[{derivation}] × {format_number(boost)} (boost)"
        return DerivedNumber(score, derivation + (", rounded up" if self.context.has_integer_scores else ""))

    def build_list(self, user: str, basket: Basket, scores: dict[str, float]) -> UserList:
        if is_in_control(pl.Series([user]), self.control_fraction).item():
            return UserList([], dict.fromkeys(scores, "the user is in the control group"))
        scores = self._fallback_scores | {item: DerivedNumber(score, _STEP_6_SCORE) for item, score in scores.items()}
        reasons = {item: reason for item in scores if (reason := self._find_exclusion_reason(user, item, basket))}
        scores = {item: score for item, score in scores.items() if item not in reasons}
        if self.reranker:
            candidates = self._rank_items(scores, self.reranker.selector.context.candidates)
            reasons |= dict.fromkeys(scores.keys() - candidates.keys(), "too low to be a candidate for the reranker")
            scores = self._rerank_scores(self.reranker, user, candidates)
        ranked = self._rank_items(scores, self.context.candidates)
        excluded_row = self._build_row({item: 0 for item in self.item_indices if self._is_excluded(user, item, basket)})
        # Launches and pins change a finished list, and are the same code for every form.
        lists = self._ranker.steer_lists(self._build_row(ranked), excluded_row, pl.Series([user]))
        items = [self._item_ids[index] for index in lists.ranked.columns]
        for item in scores.keys() - set(items):
            cause = "displaced by a launch or a pin" if item in ranked else f"cut by {self._list_limits}"
            reasons[item] = f"{cause}, at {format_number(scores[item])} = {_get_derivation(scores[item])}"
        entries: list[tuple[str, float]] = []
        rows = zip(items, lists.products.tolist(), lists.ranked.values.tolist(), lists.origins.tolist(), strict=True)
        for item, product_index, score, origin in rows:
            derivation = _get_derivation(ranked.get(item, 0))
            if origin >= ScoreOrigin.LAUNCH:
                is_pin = origin == ScoreOrigin.PIN
                source = "a score that keeps its position" if is_pin else self._describe_launch(item, score, ranked)
                derivation = f"{source}, for {ORIGIN_LABELS[origin]}"
                reasons[item] = f"its own score is replaced, for {ORIGIN_LABELS[origin]}"
            elif origin:
                derivation += f", then changed for {ORIGIN_LABELS[origin]}"
            entries.append((self._get_product(product_index, basket.get(item)), DerivedNumber(score, derivation)))
        return UserList(entries, reasons)

    def _describe_launch(self, item: str, score: float, ranked: dict[str, float]) -> str:
        """Return the arithmetic of a launched item's `score`, which is borrowed from an anchor row in `ranked`."""
        share = self._get_value(self.context.cold_start_items.unboosted_shares, item)
        boost = self._get_value(self.context.boosts, item)
        for anchor, anchor_score in ranked.items():
            factors = {f"score of {anchor}": anchor_score, "launch share, from its novelty": share, "boost": boost}
            borrowed = DerivedNumber.from_factors(factors)
            if math.isclose(borrowed, score, rel_tol=1e-6, abs_tol=int(self.context.has_integer_scores)):
                return borrowed.derivation
        return "the score of an anchor row × a launch share × its boost"  # in a new category, or beside a pin

    def _rerank_scores(self, reranker: ListReranker, user: str, scores: dict[str, float]) -> dict[str, float]:
        factors = reranker.compute_factors(self._build_row(scores), self.vectors_by_user[user]).tolist()
        reranked: dict[str, float] = {}
        for (item, score), factor in zip(scores.items(), factors, strict=True):
            source = _get_derivation(score)
            derivation = f"{format_number(score)} ({source}) × {factor:.7g} (the reranker's factor), rounded up"
            reranked[item] = DerivedNumber(min(math.ceil(score * factor), MAX_INTEGER_SCORE), derivation)
        return reranked

    def get_item(self, product: str) -> str:
        """Return the item that `product` is listed for: its parent, or itself."""
        return self._items_by_product.get(product, product)

    def _build_row(self, scores: dict[str, float]) -> CsrMatrix:
        items = np.array([self.item_indices[item] for item in scores], np.uint32)
        return CsrMatrix(np.array([0, len(items)]), items, np.array(list(scores.values()), np.float64))

    def _is_excluded(self, user: str, item: str, basket: Basket) -> bool:
        entry = basket.get(item)
        is_new = entry is None or entry.browse_weight or self._is_repeatable(item, entry)
        return not is_new or (user, item) in self.excluded_pairs

    def _find_exclusion_reason(self, user: str, item: str, basket: Basket) -> str | None:
        if (user, item) in self.excluded_pairs:
            return "excluded for this user, or recommended recently"
        if self._is_excluded(user, item, basket):
            return "already bought"
        return None if self._get_value(self.context.candidates.allowed, item) else "unavailable, excluded or a fee"

    def _rank_items(self, scores: dict[str, float], candidates: CandidateFilter) -> dict[str, float]:
        category_counts: Counter[int] = Counter()
        ranked = {}
        for item, score in self._sort_scores(scores).items():
            category = self._get_value(candidates.item_categories, item)
            category_counts[category] += 1
            if not category or category_counts[category] <= (candidates.per_category or math.inf):
                ranked[item] = score
        return dict(list(ranked.items())[: candidates.top_n or None])

    @cached_property
    def _fallback_scores(self) -> dict[str, float]:
        """The scores of the items that no purchase of a user links to."""
        if self.context.top_n and self.similarity.uses_forecast:
            items = [item for item in self.item_indices if self._get_value(self.context.item_prior, item)]
            scores = {item: self.compute_score(item, 0) for item in items}
            return {
                item: DerivedNumber(score, f"{_UNLINKED}: {_get_derivation(score)}") for item, score in scores.items()
            }
        if self.context.top_n and self.fill == "popular":
            score = DerivedNumber(0, f"{_UNLINKED}: a best seller, added by fill=popular")
            return {item: score for item in self.item_indices if self._get_value(self._user_support, item)}
        return {}

    def _get_product(self, product_index: int, entry: UserItemAggregate | None) -> str:
        """Return the user's own variant if it is allowed, or else the product at `product_index`."""
        if entry and entry.variant and entry.variant not in self._disallowed_products:
            return entry.variant
        return self.context.variants.products["id"][product_index]


def _get_derivation(number: float) -> str:
    return number.derivation if isinstance(number, DerivedNumber) else ""
