"""Step 7: rank each user's scores."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, override

from grms_luigi import model
from grms_luigi.config.settings import ControlSettings
from grms_luigi.mapreduce.block_job import KeyedBlocks
from grms_luigi.model.setting_groups import OutputSettings, WeightingSettings
from grms_luigi.publishing.table_spec import ITEM, RANK, SCORE, USER_KEY, TableSpec
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue
from grms_luigi.tasks.list_output import ListMetadata, describe_missing_candidates, finalize_lists
from grms_luigi.tasks.scoring_plan import SCORING_GROUPS, ScoringPlan, get_scoring_requirements, plan_scoring
from grms_luigi.tasks.step import Records, Requirements, Step, StepOutputs
from grms_luigi.tasks.steps.goods_cooccurrence_matrix import GoodsCooccurrenceMatrix
from grms_luigi.tasks.steps.make_sum_for_multiplication import MakeSumForMultiplication
from grms_luigi.tasks.steps.user_buy_goods_list import Basket, BasketKey, UserBuyGoodsList, is_user_baskets

if TYPE_CHECKING:
    import polars as pl


class DuplicateDataForResult(Step[ScoringPlan, ListMetadata]):
    """Step 7: each user's best scores, without the items that they already bought.

    10001  20001   and   10001,20001  10
                         10001,20004  2    ->   10001  20004  2
    """

    @staticmethod
    def map_record(_side: model.SideData, key: BasketKey | tuple[str, str], value: Basket | float) -> Records:
        match key:
            case model.OrderKey():  # an order's basket, from step 1
                return
            case (user, item):  # a score, from step 6
                yield user, (item, value)
            case user:  # a user's basket, from step 1
                yield user, value

    @staticmethod
    def reduce_record(side: model.SideData, user: str, values: list[Basket | tuple[str, float]]) -> Records:
        basket = next(value for value in values if isinstance(value, dict))
        scores = dict(value for value in values if isinstance(value, tuple))
        for product, score in side.build_list(user, basket, scores).entries:
            yield user, (product, score)

    number = 7
    title = "the final lists"
    map_input_names = ("baskets", "scores")
    description = "Each user's best scores, without what they already own."
    input_numbers = (1, 6)
    line_format = "{key}\t{id}\t{value}"
    fingerprint_groups = (*SCORING_GROUPS, OutputSettings, ControlSettings)
    index_steps = (GoodsCatalogue,)
    table_spec = TableSpec("", (USER_KEY, ITEM, SCORE, RANK))

    # Vectorized form. The key is the user's bucket, which joins the bucket's baskets with its scores.

    @override
    def init_hadoop(self) -> None:
        super().init_hadoop()
        matrix = model.SimilarityMatrix(self.plan.side_data["matrix"], self.budget) if self.explain else None
        self.ranker = model.TopNRanker(self.plan.context, self.fill, matrix)

    @override
    def mapper(self, block: object) -> KeyedBlocks:
        if is_user_baskets(block) or isinstance(block, model.ScoreBlock):
            yield block.bucket, block

    @override
    def reducer(self, _bucket: int, blocks: Iterator[model.Baskets | model.ScoreBlock]) -> Iterator[model.RankedLists]:
        from grms_luigi.mapreduce.block import release_mapped_pages

        bucket_blocks = list(blocks)
        vectors = self._build_vectors(next(filter(is_user_baskets, bucket_blocks)))
        score_blocks = [block for block in bucket_blocks if isinstance(block, model.ScoreBlock)]
        for scores in sorted(score_blocks, key=lambda block: block.first_user):
            is_reranked = scores.reranked_scores is not None
            lists = self.ranker.rank_scores(scores.to_csr(), scores.select_vectors(vectors), is_reranked=is_reranked)
            yield model.clear_control_lists(lists, self.control_fraction)
            release_mapped_pages([scores])

    def _build_vectors(self, baskets: model.Baskets) -> model.UserVectors:
        if not self.explain:  # only the explanations read the weights
            return model.build_user_vectors(baskets, self.catalogue, WeightingSettings(), uses_forecast=False)
        weighting = self.settings.extract_group(WeightingSettings)
        uses_forecast = self.plan.similarity.uses_forecast
        return model.build_user_vectors(baskets, self.catalogue, weighting, uses_forecast=uses_forecast)

    # Planning

    @override
    def requires(self) -> Requirements:
        requirements: Requirements = {
            "baskets": self.get_step(UserBuyGoodsList),
            "scores": self.get_step(MakeSumForMultiplication),
        }
        if self.explain:
            requirements["matrix"] = self.get_step(GoodsCooccurrenceMatrix)
        return requirements | get_scoring_requirements(self)

    @override
    def init_local(self) -> ScoringPlan:
        plan = plan_scoring(self, matrix=self.input().get("matrix"))
        bucket_count = self.get_step(UserBuyGoodsList).read_metadata()["bucket_count"]
        no_users_reason = self.get_step(GoodsCatalogue).read_metadata()["no_users_reason"]
        return replace(plan, reducer_count=bucket_count).skip_if(no_users_reason)

    # Output

    @override
    def collect_metadata(self) -> ListMetadata:
        return finalize_lists(self, notes=self._describe_auto_similarity(), empty_reason=self._diagnose_empty_lists())

    def _describe_auto_similarity(self) -> list[str]:
        if self.similarity != "auto":
            return []
        if self.plan.similarity.uses_forecast:
            return ["Scores follow tastes and the trend, in millionths (similarity = auto)."]
        no_timestamps_reason = self.get_step(GoodsCatalogue).read_metadata()["no_timestamps_reason"]
        return [
            f"Scores are raw counts, since {no_timestamps_reason}. With times they would follow the trend. "
            "Without, similarity = blend or `grms tune` does better."
        ]

    def _diagnose_empty_lists(self) -> str | None:
        """Return the most likely cause, should every list be empty."""
        if self.plan.is_skipped:
            return None
        totals = self.get_step(GoodsCatalogue).read_metadata()["totals"]
        if totals["items"] == 1:
            return "The log has only one item. Check that item-column is the right one."
        if totals["users"] == 1:
            return "The log has only one user. Check that user-column is the right one."
        if totals["user_pairs"] == totals["users"]:
            return "No user bought two items, so nothing links one to another. Check that user-column is the right one."
        return describe_missing_candidates(self.plan.context) or (
            "Every item that is linked to a user's purchases is one that they already have, or that a setting such as "
            "min-support rules out."
        )

    @classmethod
    @override
    def read_entries(cls, outputs: StepOutputs, key: str | None) -> Iterator[pl.DataFrame]:
        output = outputs.get_output(cls)
        product_ids = model.ScoringContext.read(output).variants.products["id"]
        for lists in model.read_sorted_lists(output):
            if key is None or key in lists.keys["id"]:
                yield lists.to_frame(product_ids).select(key="user_id", id="item_id", value="score")
