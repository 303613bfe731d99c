"""Everything but the matrix that decides a list. Steps 5 and 7, the other tables and the look-ups all read it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from grms_luigi.errors import InputError, SettingError
from grms_luigi.kernels.csr import Array, CsrMatrix, downcast_counts, make_readonly
from grms_luigi.mapreduce.block import Block
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.part_file import read_parts
from grms_luigi.model.baskets import MAX_EXACT_INTEGER
from grms_luigi.model.candidates.cold_start import ColdStartItems, compute_novelty
from grms_luigi.model.candidates.filters import CandidateFilter, find_allowed_products
from grms_luigi.model.candidates.pins import Pins
from grms_luigi.model.candidates.reference_tables import ReferenceTables
from grms_luigi.model.candidates.variants import VariantMap, merge_products, select_representatives
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.popularity_forecast import SCORE_SCALE, PopularityForecast
from grms_luigi.model.setting_groups import CandidateSettings, RankingSettings
from grms_luigi.model.terms.formula import build_term_arrays
from grms_luigi.model.terms.score_term import TermArrays
from grms_luigi.model.user_vectors import UserVectors

MAX_SELF_SCORE = 100 * SCORE_SCALE
MAX_BOOST = 1e6  # boosted scores then stay exact
MAX_PRIOR_BOOST = 5  # a prior is on every list, so a larger boost lifts an item only where it has a link


def downcast_scores(scores: Array, *, has_integer_scores: bool) -> Array:
    """Return `scores` in the type that stores them: float32, or the smallest unsigned integer."""
    if not has_integer_scores:
        return scores.astype(np.float32)
    if scores.max(initial=0) >= MAX_EXACT_INTEGER:
        raise InputError("A score exceeds 2^53, above which sums are not exact. Set weight to log or binary.")
    return downcast_counts(scores)


@dataclass(frozen=True, eq=False)
class ScoreScaling(Block):
    boosts: Array
    popularity: Array  # the forecast in millionths, or else the support; zero for an item that never sold
    novelty: Array  # from 1 for an item that never sold to 0 for an established one
    has_timestamps: bool
    has_integer_scores: bool

    def apply_boosts(self, scores: Array, items: Array) -> Array:
        """Return the final scores of `items`: boosted, and rounded up or to float32."""
        boosted = scores * self.boosts.take(items)
        return np.ceil(boosted) if self.has_integer_scores else boosted.astype(np.float32).astype(np.float64)


@dataclass(frozen=True, eq=False)
class ScoringContext:
    candidates: CandidateFilter
    variants: VariantMap
    scaling: ScoreScaling
    pins: Pins
    terms: tuple[TermArrays, ...]  # empty unless the scores use the forecast

    @classmethod
    def read(cls, output: JobOutput) -> Self:
        block_types = (CandidateFilter, VariantMap, ScoreScaling, Pins, TermArrays)
        candidates, variants, scaling, pins, *terms = (
            block for block in read_parts(output.list_parts()) if isinstance(block, block_types)
        )
        return cls(candidates, variants, scaling, pins, tuple(terms))  # type: ignore[arg-type]

    def to_blocks(self) -> list[Block]:
        """Return the blocks for `read`. The excluded pairs are omitted, because they hold users' ids."""
        candidates = replace(self.candidates, excluded_pairs=self.candidates.excluded_pairs.clear())
        return [candidates, self.variants, self.scaling, self.pins, *self.terms]

    def to_item_to_item(self) -> Self:
        """Return the context for lists of similar items, in which nothing is repeatable and priors are scaled."""
        terms = list(self.terms)
        for index, term in enumerate(terms):
            if term.item_prior is not None:
                terms[index] = replace(term, item_prior=term.item_prior * term.item_to_item_factor)
        candidates = replace(self.candidates, repeatable=np.zeros(self.item_count, bool))
        return replace(self, candidates=candidates, terms=tuple(terms))

    @property
    def item_count(self) -> int:
        return len(self.candidates.allowed)

    @property
    def max_list_length(self) -> int:
        return self.candidates.max_list_length

    @property
    def top_n(self) -> int:
        return self.candidates.top_n

    @property
    def per_category(self) -> int:
        return self.candidates.per_category

    @property
    def has_integer_scores(self) -> bool:
        return self.scaling.has_integer_scores

    @property
    def boosts(self) -> Array:
        return self.scaling.boosts

    @property
    def popularity(self) -> Array:
        return self.scaling.popularity

    @cached_property
    def item_prior(self) -> Array:
        """The sum of the terms' priors: what each item scores for every user."""
        priors = (term.item_prior for term in self.terms if term.item_prior is not None)
        return make_readonly(sum(priors, np.zeros(self.item_count)))

    @cached_property
    def cold_start_items(self) -> ColdStartItems:
        return ColdStartItems(self.candidates, self.scaling.novelty, self.boosts, self.item_ids)

    @cached_property
    def item_ids(self) -> pl.Series:
        """The id of each item's representative."""
        return self.variants.products["id"].gather(self.variants.representatives)

    def compute_self_scores(self, vectors: UserVectors, mask: Array | None = None) -> CsrMatrix:
        """Return what each entry in `mask` adds to the score of its own item. The default is every candidate entry."""
        if vectors.strengths is None:
            return CsrMatrix(np.zeros_like(vectors.offsets), vectors.items[:0], np.empty(0))
        if mask is None:
            mask = self.candidates.find_candidate_entries(vectors, self.variants)
        entries = CsrMatrix(vectors.offsets, vectors.items, vectors.strengths).filter_entries(mask)
        states = vectors.states[mask]
        weights = np.zeros(len(states))
        for term in self.terms:
            if term.self_weights is not None:
                weights += term.self_weights.take(entries.columns) * (states == int(term.self_state))
        return entries._replace(values=np.minimum(entries.values * weights, MAX_SELF_SCORE))

    def rank_sold_items(self, scores: Array) -> CsrMatrix:
        """Return one row of the allowed items that have sold, by descending boosted `scores`."""
        items = np.flatnonzero(self.candidates.allowed & (self.popularity > 0)).astype(np.uint32)
        boosted = self.scaling.apply_boosts(scores[items], items)
        order = np.argsort(-boosted, kind="stable")
        return CsrMatrix(np.array([0, len(items)]), items[order], boosted[order])


def _pad_array(values: Array, item_count: int) -> Array:
    """Extend a catalogue's array with zeros for the items that are only in the product table."""
    return np.pad(values.astype(np.float64), (0, item_count - len(values)))


def _pad_terms(terms: Iterable[TermArrays], boosts: Array) -> tuple[TermArrays, ...]:
    """Extend the terms to every item, and limit the priors' boosts to MAX_PRIOR_BOOST."""
    item_count = len(boosts)
    prior_factors = MAX_PRIOR_BOOST / boosts.clip(MAX_PRIOR_BOOST)
    padded_terms = []
    for term in terms:
        if term.item_prior is not None:
            term = replace(term, item_prior=_pad_array(term.item_prior, item_count) * prior_factors)
        if term.self_weights is not None:
            term = replace(term, self_weights=_pad_array(term.self_weights, item_count))
        padded_terms.append(term)
    return tuple(padded_terms)


def build_scoring_context(
    catalogue: Catalogue,
    tables: ReferenceTables,
    candidate_settings: CandidateSettings,
    ranking_settings: RankingSettings,
    forecast: PopularityForecast | None,
    *,
    has_integer_scores: bool,
    item_to_item: bool = False,
) -> ScoringContext:
    """Build the context. `forecast` is None unless the scores use it; `has_integer_scores` holds before boosts."""
    tables = tables.normalize_ids(catalogue.ingestion_statistics)
    has_product_table = tables.products is not None
    products = merge_products(catalogue, tables.products, keep_fees=candidate_settings.keep_fees)
    if ranking_settings.per_category and not products["category"].count():
        raise SettingError(
            f"per-category={ranking_settings.per_category} needs a product table with a category column. Set products."
        )
    is_allowed = find_allowed_products(products, catalogue, tables, candidate_settings.sold_within)
    products = products.with_columns(allowed=is_allowed)
    representatives = select_representatives(products, has_product_table=has_product_table)
    candidates = CandidateFilter.from_products(products, representatives, tables, candidate_settings, ranking_settings)
    stored_products = products.select("id", "name", "price", "item", "listed", "is_fee", "allowed").rechunk()
    variants = VariantMap(stored_products, representatives["index"].to_numpy(), has_product_table)

    item_count = len(representatives)
    boosts = representatives["boost"].to_numpy().clip(max=MAX_BOOST)
    if forecast is None:
        popularity = catalogue.get_support(catalogue.primary_basket_type)
        has_integer_scores = has_integer_scores and not (boosts % 1).any()
    else:
        popularity = forecast.compute_popularity()
        has_integer_scores = True
    scaling = ScoreScaling(
        boosts=boosts,
        popularity=_pad_array(popularity, item_count),
        novelty=compute_novelty(catalogue, item_count),
        has_timestamps=catalogue.ingestion_statistics.has_timestamps,
        has_integer_scores=has_integer_scores,
    )
    pins = Pins.from_table(tables.pinned_items, products, variants.representatives)
    if forecast is None:
        return ScoringContext(candidates, variants, scaling, pins, terms=())
    terms = _pad_terms(build_term_arrays(catalogue, forecast), boosts)
    context = ScoringContext(candidates, variants, scaling, pins, terms)
    return context.to_item_to_item() if item_to_item else context
