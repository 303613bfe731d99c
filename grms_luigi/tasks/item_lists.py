"""The auxiliary tasks behind the tables other than the users' lists. Each is map-only."""

from dataclasses import replace
from typing import ClassVar, override

from grms_luigi import model
from grms_luigi.config.settings import ControlSettings
from grms_luigi.mapreduce.block_job import KeyedBlocks, MapInput
from grms_luigi.model.setting_groups import PinSettings, WeightingSettings
from grms_luigi.publishing.table_spec import (
    CATEGORY_KEY,
    ITEM,
    ITEM_KEY,
    RANK,
    SCORE,
    SIMILAR_ITEM,
    USER_KEY,
    TableSpec,
)
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue
from grms_luigi.tasks.list_output import ListMetadata, finalize_lists
from grms_luigi.tasks.rerankers import (
    BuyAgainReranker,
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
from grms_luigi.tasks.split_steps import BUY_AGAIN_SETTINGS
from grms_luigi.tasks.step import Requirements, Step
from grms_luigi.tasks.steps.goods_cooccurrence_matrix import GoodsCooccurrenceMatrix
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList, is_user_baskets

NON_PERSONAL_SETTINGS = {"repeat_items": None, "exclude_pairs": None}


class SimilarGoodsList(Step[ScoringPlan, ListMetadata]):
    """Each product's similar items: the list of a user who bought only that product.

        20003  20004:0.71,20006:0.58   ->   20003  20004  0.71

    A product with few sales also draws on similarly named products, and then on its category's best sellers.
    """

    title = "similar items"
    table_spec = TableSpec("_similar", (ITEM_KEY, SIMILAR_ITEM, SCORE, RANK))
    fixed_settings: ClassVar = NON_PERSONAL_SETTINGS | {"weight": "binary", "half_life": None}
    fingerprint_groups = (*SCORING_GROUPS, PinSettings)
    index_steps = (GoodsCatalogue,)

    @override
    def requires(self) -> Requirements:
        return {"matrix": self.get_step(GoodsCooccurrenceMatrix, item_to_item=True), **get_scoring_requirements(self)}

    @override
    def init_local(self) -> ScoringPlan:
        matrix_step = self.requires()["matrix"]
        plan = plan_scoring(self, matrix=matrix_step.output(), item_to_item=True)
        # Step 2 may have truncated the rows to fewer neighbours than the settings allow.
        return replace(plan, similarity=matrix_step.get_pair_step().resolve_similarity())

    @override
    def get_map_inputs(self) -> list[model.UserVectors]:
        return list(model.partition_item_queries(self.plan.context, self.budget.min_partition_count))

    @override
    def init_hadoop(self) -> None:
        super().init_hadoop()
        item_support = self.catalogue.get_support(self.plan.similarity.basket_type)
        self.page_builder = model.PageBuilder(build_scorer(self), item_support)

    @override
    def mapper(self, queries: model.UserVectors) -> KeyedBlocks:
        for lists in self.page_builder.build_pages(queries):
            yield queries.bucket, lists

    @override
    def collect_metadata(self) -> ListMetadata:
        return finalize_lists(self)


class BestSellerList(Step[ScoringPlan, ListMetadata]):
    """One list for all users, ranked by the forecast, or by buyer count if there is none."""

    title = "best sellers"
    table_spec = TableSpec("_popular", (ITEM, SCORE, RANK))
    fixed_settings = NON_PERSONAL_SETTINGS
    fingerprint_groups = (*SCORING_GROUPS, PinSettings)
    index_steps = (GoodsCatalogue,)

    @override
    def requires(self) -> Requirements:
        return get_scoring_requirements(self)

    @override
    def init_local(self) -> ScoringPlan:
        return plan_scoring(self, force_integer_scores=True)

    @override
    def get_map_inputs(self) -> list[MapInput]:
        return [self.plan.context.scaling]  # any block starts the one map task, which reads only the plan

    @override
    def mapper(self, _block: object) -> KeyedBlocks:
        yield 0, model.build_best_seller_list(self.plan.context)

    @override
    def collect_metadata(self) -> ListMetadata:
        return finalize_lists(self)


class BuyAgainList(Step[ScoringPlan, ListMetadata]):
    """The items that each user is most likely to repurchase."""

    title = "buying again"
    map_input_names = ("baskets",)
    table_spec = TableSpec("_again", (USER_KEY, ITEM, SCORE, RANK), allows_empty=True)
    fixed_settings = BUY_AGAIN_SETTINGS
    fingerprint_groups = (*SCORING_GROUPS, ControlSettings)
    index_steps = (GoodsCatalogue,)

    @override
    def requires(self) -> Requirements:
        reranker = get_reranker_requirements(self, BuyAgainReranker)
        return {"baskets": self.get_step(UserBuyGoodsList), **get_scoring_requirements(self), **reranker}

    @override
    def init_local(self) -> ScoringPlan:
        metadata = self.get_step(GoodsCatalogue).read_metadata()
        reason = metadata["no_users_reason"]
        if not reason and metadata["no_timestamps_reason"]:
            reason = f"Buying again needs times, and {metadata['no_timestamps_reason']}."
        return add_reranker_side_data(self, plan_scoring(self)).skip_if(reason)

    @override
    def init_hadoop(self) -> None:
        super().init_hadoop()
        self.reranker = load_reranker(self.plan, owned_only=True)

    @override
    def mapper(self, block: object) -> KeyedBlocks:
        if not is_user_baskets(block):
            return
        vectors = model.build_user_vectors(block, self.catalogue, WeightingSettings(), uses_forecast=True)
        for scores in model.score_repurchases(vectors, self.plan.context, self.budget):
            if self.reranker:
                scores = self.reranker.rerank_block(scores, vectors)
            lists = model.build_repurchase_lists(scores, vectors, self.plan.context)
            yield block.bucket, model.clear_control_lists(lists, self.control_fraction)

    @override
    def collect_metadata(self) -> ListMetadata:
        return finalize_lists(self)


class CategoryList(Step[ScoringPlan, ListMetadata]):
    """The best sellers of each category."""

    title = "categories' best sellers"
    table_spec = TableSpec("_category", (CATEGORY_KEY, ITEM, SCORE, RANK), allows_empty=True)
    fixed_settings = NON_PERSONAL_SETTINGS
    fingerprint_groups = SCORING_GROUPS
    index_steps = (GoodsCatalogue,)

    @override
    def requires(self) -> Requirements:
        return get_scoring_requirements(self)

    @override
    def init_local(self) -> ScoringPlan:
        plan = plan_scoring(self, force_integer_scores=True)
        has_categories = len(plan.context.candidates.categories) > 1  # index 0 means no category
        return plan if has_categories else plan.skip_if("There is no product table with a category column.")

    @override
    def get_map_inputs(self) -> list[MapInput]:
        return [self.plan.context.scaling]  # any block starts the one map task, which reads only the plan

    @override
    def mapper(self, _block: object) -> KeyedBlocks:
        yield 0, model.build_category_lists(self.plan.context)

    @override
    def collect_metadata(self) -> ListMetadata:
        return finalize_lists(self)


ITEM_LIST_STEPS = (SimilarGoodsList, BestSellerList, BuyAgainList, CategoryList)
