"""Step 2: count the pairs of items."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict, override

import luigi

from grms_luigi import model
from grms_luigi.mapreduce.block_job import JobPlan, KeyedBlocks
from grms_luigi.model.setting_groups import SimilaritySettings
from grms_luigi.model.similarity.measures import BasketType, ResolvedSimilarity
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue
from grms_luigi.tasks.step import Records, Requirements, Step, StepOutputs
from grms_luigi.tasks.steps.user_buy_goods_list import Basket, BasketKey, UserBuyGoodsList

if TYPE_CHECKING:
    import polars as pl

    from grms_luigi.model import MatrixPlan


@dataclass(frozen=True, kw_only=True)
class CooccurrencePlan(JobPlan):
    similarity: ResolvedSimilarity
    matrix: MatrixPlan


class CooccurrenceMetadata(TypedDict):
    similarity: dict[str, Any]  # `ResolvedSimilarity.to_json()`
    stripe_count: int
    tile_edges: list[int]


class GoodsCooccurrenceList(Step[CooccurrencePlan, CooccurrenceMetadata]):
    """Step 2: for each pair of items, how many baskets hold both.

    10001  20001,20002
    10004  20001,20002   ->   20001  20002  2
    """

    @staticmethod
    def map_record(side: model.SideData, key: BasketKey, basket: Basket) -> Records:
        basket_type = BasketType.ORDER if isinstance(key, model.OrderKey) else BasketType.USER
        if basket_type != side.similarity.basket_type:
            return
        items = [item for item, aggregate in basket.items() if aggregate.count]
        for pair in product(items, items):
            yield pair, side.similarity.compute_basket_weight(len(items))

    @staticmethod
    def reduce_record(side: model.SideData, pair: tuple[str, str], basket_weights: list[float]) -> Records:
        item, other_item = pair
        if len(basket_weights) >= side.similarity.min_support or item == other_item:
            yield pair, sum(basket_weights)

    number: ClassVar[int | None] = 2
    title = "pairs bought together"
    map_input_names = ("baskets",)
    description = "For each pair of items, how many baskets hold both."
    input_numbers = (1,)
    line_format = "{key}\t{id}\t{value}"

    item_to_item = luigi.BoolParameter(positional=False, description="count for the similar items table")

    # Vectorized form. The key is a stripe of items. The mapper sends a whole basket to each stripe that it has an item
    # in, so a reducer sees an item's entire row, and can truncate it to `neighbours` before anything is stored.

    @override
    def mapper(self, block: object) -> KeyedBlocks:
        if isinstance(block, model.Baskets) and block.basket_type == self.plan.similarity.basket_type:
            stripe_count = self.plan.matrix.stripe_count
            yield from model.BasketBatch.partition_baskets(block, self.catalogue, stripe_count, self.max_basket)

    @override
    def reducer(self, stripe_index: int, batches: Iterator[model.BasketBatch]) -> Iterator[Any]:
        return model.count_cooccurrences(stripe_index, batches, self.catalogue, self.plan.similarity, self.plan.matrix)

    # Planning

    @override
    def requires(self) -> Requirements:
        return {"baskets": self.get_step(UserBuyGoodsList), "catalogue": self.get_step(GoodsCatalogue)}

    def resolve_similarity(self) -> ResolvedSimilarity:
        settings = self.settings
        catalogue_step = self.get_step(GoodsCatalogue)
        similarity = catalogue_step.resolve_similarity(settings, item_to_item=self.item_to_item)
        if not self.item_to_item or not settings.top_n or similarity.max_neighbours or settings.restricts_candidates:
            return similarity
        # An item's list is then its nearest neighbours other than fees, so the rest of its row need not be stored.
        fee_count = len(catalogue_step.read_metadata()["fee_names"])
        return replace(similarity, max_neighbours=settings.top_n + fee_count)

    def get_fingerprint_similarity(self) -> SimilaritySettings:
        """Return the settings that identify the matrix. The item-to-item one is the users' if they resolve alike."""
        if self.item_to_item:
            similarity = self.resolve_similarity()
            if similarity != self.get_step(GoodsCatalogue).resolve_similarity(self.settings):
                return SimilaritySettings.from_resolved(similarity)
        return self.settings.extract_group(SimilaritySettings)

    @override
    def get_fingerprint_inputs(self) -> dict[str, object]:
        return vars(self.get_fingerprint_similarity().reduce_to_counting())

    @override
    def init_local(self) -> CooccurrencePlan:
        similarity = self.resolve_similarity()
        catalogue = self.get_step(GoodsCatalogue).read_catalogue()
        matrix_plan = model.plan_matrix(catalogue, similarity, self.budget, self.workdir)
        if not self.item_to_item:  # step 5 checks this too, but only after the matrix is built
            model.check_disk_for_scores(catalogue, similarity, self.top_n, self.workdir)
        return CooccurrencePlan(
            reducer_count=matrix_plan.stripe_count,
            side_data={"catalogue": self.input()["catalogue"]},
            similarity=similarity,
            matrix=matrix_plan,
        )

    @override
    def is_parameter_shown(self, name: str) -> bool:
        return self.item_to_item if name == "item_to_item" else super().is_parameter_shown(name)

    # Output

    @override
    def collect_metadata(self) -> CooccurrenceMetadata:
        return CooccurrenceMetadata(
            similarity=self.plan.similarity.to_json(),
            stripe_count=self.plan.matrix.stripe_count,
            tile_edges=self.plan.matrix.tile_edges,
        )

    @classmethod
    def read_stored_similarity(cls, outputs: StepOutputs) -> ResolvedSimilarity:
        return ResolvedSimilarity.from_json(cls.read_stored_metadata(outputs)["similarity"])

    @classmethod
    @override
    def read_entries(cls, outputs: StepOutputs, key: str | None) -> Iterator[pl.DataFrame]:
        catalogue = GoodsCatalogue.read_stored_catalogue(outputs)
        yield catalogue.to_diagonal_entries(cls.read_stored_similarity(outputs).basket_type)
        is_requested = catalogue.match_items(key)
        for block in cls.read_blocks(outputs):
            if isinstance(block, model.CooccurrenceBlock) and is_requested[block.source_items].any():
                yield block.to_entries(catalogue)
