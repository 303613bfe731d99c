"""Step 5: multiply the users' vectors by the similarity matrix."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, override

from grms_luigi import model
from grms_luigi.config.settings import Settings
from grms_luigi.mapreduce.block_job import KeyedBlocks
from grms_luigi.model.similarity.measures import ResolvedSimilarity
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue
from grms_luigi.tasks.rerankers import (
    PersonalReranker,
    add_reranker_side_data,
    get_reranker_requirements,
    load_reranker,
)
from grms_luigi.tasks.scoring_plan import (
    SCORING_GROUPS,
    ScoringPlan,
    build_scorer,
    get_scoring_requirements,
    plan_scoring,
)
from grms_luigi.tasks.step import AnyStep, Records, Requirements, Step, StepOutputs
from grms_luigi.tasks.steps.goods_cooccurrence_matrix import GoodsCooccurrenceMatrix
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList
from grms_luigi.tasks.steps.user_buy_goods_vector import UserBuyGoodsVector

if TYPE_CHECKING:
    import polars as pl

type RowOrBuyers = dict[str, float] | list[model.UserWeight]  # a value of step 3, or of step 4


class MultiplyGoodsMatrixAndUserVector(Step[ScoringPlan]):
    """Step 5: each purchase's weight times each similarity of that item.

    20001  20002:2   and
    20001  10005:1   ->   10005,20002  2
    """

    @staticmethod
    def map_record(_side: model.SideData, item: str, value: RowOrBuyers) -> Records:
        yield item, value  # the shuffle joins the item's matrix row with its buyers

    @staticmethod
    def reduce_record(side: model.SideData, item: str, values: list[RowOrBuyers]) -> Records:
        row: dict[str, float] = {}
        buyers: list[model.UserWeight] = []
        for value in values:
            if isinstance(value, dict):
                row |= value
            else:
                buyers += value
        for buyer in buyers:
            for target_item, similarity in row.items():
                if target_item != item or side.shows_diagonal:
                    yield (buyer.user, target_item), buyer.weight * similarity
            if buyer.self_score:
                yield (buyer.user, item), buyer.self_score

    number = 5
    title = "partial scores"
    map_input_names = ("vectors",)
    description = "Each purchase's weight times each similarity of that item."
    input_numbers = (3, 4)
    line_format = "{key},{id}\t{value}"
    fingerprint_groups = SCORING_GROUPS
    index_steps = (UserBuyGoodsList,)

    # Vectorized form. It is map-only, with the matrix as side data. The mapper sums each user's partial scores, and
    # keeps only those that can reach the user's list. With top-n=0 it keeps all. To know which those are, it applies
    # the reranker already, and stores each reranked score beside the sum for step 7.

    @override
    def init_hadoop(self) -> None:
        super().init_hadoop()
        self.scorer = build_scorer(self)
        self.reranker = load_reranker(self.plan)
        if self.reranker:
            self.scorer.context = self.reranker.selector.context

    @override
    def mapper(self, vectors: model.UserVectors) -> KeyedBlocks:
        similarity = self.plan.similarity
        emits_diagonal = not self.top_n and is_diagonal_shown(self.settings, similarity)
        for scores in self.scorer.score_users(vectors):
            yield scores.bucket, self.reranker.rerank_block(scores, vectors) if self.reranker else scores
            if emits_diagonal:
                item_support = self.catalogue.get_support(similarity.basket_type)
                yield scores.bucket, scores.compute_diagonal_scores(vectors, item_support)

    # Planning

    @override
    def requires(self) -> Requirements:
        return {
            "vectors": self.get_step(UserBuyGoodsVector),
            "matrix": self.get_step(GoodsCooccurrenceMatrix),
            **get_scoring_requirements(self),
            **get_reranker_requirements(self, PersonalReranker),
        }

    @override
    def init_local(self) -> ScoringPlan:
        plan = plan_scoring(self, matrix=self.input()["matrix"])
        catalogue = self.get_step(GoodsCatalogue).read_catalogue()
        model.check_disk_for_scores(catalogue, plan.similarity, self.top_n, self.workdir)
        return add_reranker_side_data(self, plan)

    # Output

    @classmethod
    @override
    def read_entries(cls, outputs: StepOutputs, key: str | None) -> Iterator[pl.DataFrame]:
        return read_score_entries(cls, outputs)


def is_diagonal_shown(settings: Settings, similarity: ResolvedSimilarity) -> bool:
    """Return whether an item's similarity to itself is in the scores: for raw counts, if it cannot reach a list."""
    return similarity.name == "count" and not settings.repeat_items and not settings.products


def read_score_entries(step_class: type[AnyStep], outputs: StepOutputs) -> Iterator[pl.DataFrame]:
    """Yield the scores of step 5 or 6, with ids in place of the user and item indices."""
    catalogue = GoodsCatalogue.read_stored_catalogue(outputs)
    buckets = UserBuyGoodsList.read_user_baskets(outputs)
    user_ids_by_bucket = {baskets.bucket: baskets.basket_ids["id"] for baskets in buckets}
    for scores in step_class.read_blocks(outputs):
        yield scores.to_entries(user_ids_by_bucket[scores.bucket], catalogue)
