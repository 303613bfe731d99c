"""Reads one user's list from a finished run, with the contributions to each score."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from grms_luigi import ingestion, model
from grms_luigi.model import reranking
from grms_luigi.model.setting_groups import WeightingSettings
from grms_luigi.model.similarity.measures import BasketType, ResolvedSimilarity
from grms_luigi.runs.summary import RunSummary
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue
from grms_luigi.tasks.item_lists import SimilarGoodsList
from grms_luigi.tasks.list_output import ListStep
from grms_luigi.tasks.rerankers import read_stored_reranker
from grms_luigi.tasks.scoring_plan import build_context_for_matrix
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult
from grms_luigi.tasks.steps.goods_cooccurrence_matrix import GoodsCooccurrenceMatrix
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList

SUPPORT_NOUNS = {BasketType.USER: "buyers", BasketType.ORDER: "orders"}


@dataclass(frozen=True)
class ScoredItem:
    id: str | None  # None for a contribution that does not come from a product
    name: str | None
    value: float  # a score, a weight or a contribution
    contributions: tuple[ScoredItem, ...] = ()  # they sum to `value`, largest first


class RecommendationReader:
    """Looks up users and products in the stored outputs of one run."""

    def __init__(self, summary: RunSummary) -> None:
        self.summary = summary
        self.settings = summary.settings
        self.catalogue = GoodsCatalogue.read_stored_catalogue(summary)

    @cached_property
    def similarity(self) -> ResolvedSimilarity:
        return GoodsCooccurrenceMatrix.read_stored_similarity(self.summary)

    @cached_property
    def matrix(self) -> model.SimilarityMatrix:
        return model.SimilarityMatrix(self.summary.get_output(GoodsCooccurrenceMatrix))

    @cached_property
    def context(self) -> model.ScoringContext:
        for step_class in (SimilarGoodsList, DuplicateDataForResult):
            if self.summary.has_step(step_class):
                return model.ScoringContext.read(self.summary.get_output(step_class))
        return build_context_for_matrix(self.summary, self.catalogue, self.similarity)

    @cached_property
    def reranker(self) -> reranking.ListReranker | None:
        return read_stored_reranker(self.summary, self.context)

    def normalize_id(self, role: str, text: str) -> str | None:
        """Return a typed user or item id as the run stores it."""
        return ingestion.normalize_ids(pl.Series([text.strip()]), role, self.catalogue.ingestion_statistics).item()

    def build_item(self, product_index: int, value: float, contributions: tuple[ScoredItem, ...] = ()) -> ScoredItem:
        products = self.context.variants.products
        return ScoredItem(
            products["id"][int(product_index)], products["name"][int(product_index)], value, contributions
        )

    def read_list(self, step_class: type[ListStep], key: str | None) -> model.RankedLists | None:
        """Return the one list that the step stores under the normalized id `key`."""
        for lists in model.RankedLists.read(self.summary.get_output(step_class)):
            list_index = lists.keys["id"].index_of(key)
            if list_index is not None:
                return lists.slice_lists(list_index, list_index + 1)
        return None

    def _read_user_vector(self, user_id: str | None) -> model.UserVectors | None:
        for baskets in UserBuyGoodsList.read_user_baskets(self.summary):
            basket_index = baskets.basket_ids["id"].index_of(user_id)
            if basket_index is None:
                continue
            basket = baskets.select_basket(basket_index)
            weighting = self.settings.extract_group(WeightingSettings)
            uses_forecast = self.similarity.uses_forecast
            vector = model.build_user_vectors(basket, self.catalogue, weighting, uses_forecast=uses_forecast)
            return vector if uses_forecast or vector.weights.any() else None
        return None

    def read_purchases(self, user_id: str) -> list[ScoredItem]:
        """Return the products that the user bought and kept, with their weights, the most popular first."""
        vector = self._read_user_vector(self.normalize_id("user", user_id))
        if vector is None:
            return []
        product_indices = self.context.variants.get_chosen_products(vector)
        return [
            self.build_item(product_indices[index], float(vector.weights[index]))
            for index in np.argsort(vector.items)
            if vector.states[index] == model.InteractionState.PURCHASED
        ]

    def read_recommendations(self, user_id: str) -> list[ScoredItem] | None:
        """Return the user's list, or None if the run has no interactions of that user."""
        normalized_id = self.normalize_id("user", user_id)
        vector = self._read_user_vector(normalized_id)
        if vector is None:
            return None
        ranked_list = self.read_list(DuplicateDataForResult, normalized_id)
        if ranked_list is None:
            return None
        rescore = self.reranker.rescore_candidates if self.reranker else None
        explanations = model.explain_scores(vector, ranked_list, self.context, self.matrix, rescore)
        rows = zip(ranked_list.products, ranked_list.scores.tolist(), explanations, strict=True)
        return [
            self.build_item(product_index, score, tuple(map(self.convert_contribution, contributions)))
            for product_index, score, contributions in rows
        ]

    def convert_contribution(self, contribution: model.Contribution) -> ScoredItem:
        if contribution.product is None:
            return ScoredItem(None, contribution.label, contribution.value)
        return self.build_item(contribution.product, contribution.value)

    def get_best_sellers(self) -> list[ScoredItem]:
        """Return the best sellers, each with its forecast in millionths, or else its support, times any boost."""
        best_sellers = model.build_best_seller_list(self.context)
        rows = zip(best_sellers.products, best_sellers.scores.tolist(), best_sellers.get_labels(), strict=True)
        return [
            self.build_item(product_index, score, (ScoredItem(None, label, score),) if label else ())
            for product_index, score, label in rows
        ]

    def describe_best_seller(self, best_seller: ScoredItem) -> str:
        """Return what the value of an item of `get_best_sellers` measures."""
        if best_seller.contributions:  # a pin or a launch
            return str(best_seller.contributions[0].name)
        item_index = self.context.variants.products.filter(id=best_seller.id)["item"].item()
        measure = f"number of {SUPPORT_NOUNS[self.catalogue.primary_basket_type]}"
        if self.similarity.uses_forecast:
            measure = "forecast"
        if self.context.boosts[item_index] != 1:
            measure += " and its boost"
        return f"a best seller, by its {measure}"
