"""The auxiliary task that describes each item to the reranker."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, override

from grms_luigi import model
from grms_luigi.mapreduce.block_job import JobPlan, KeyedBlocks
from grms_luigi.model import reranking
from grms_luigi.model.similarity.measures import BasketType
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue, GoodsForecast
from grms_luigi.tasks.step import Requirements, Step
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList, is_user_baskets

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, kw_only=True)
class FeaturePlan(JobPlan):
    attributes: pl.DataFrame | None = None  # None if the job is skipped


class GoodsFeatures(Step[FeaturePlan]):
    """Each item's trends, age, price, tokens and embedding. Skipped for a log without timestamps or users."""

    title = "the items' features"
    map_input_names = ("baskets",)

    @override
    def mapper(self, block: object) -> KeyedBlocks:
        if is_user_baskets(block):
            for summary in reranking.summarize_baskets(block, self.catalogue):
                yield 0, summary

    @override
    def reducer(self, _key: int, blocks: Iterator[Any]) -> Iterator[Any]:
        forecast = model.PopularityForecast.read(self.plan.side_data["forecast"], self.catalogue, BasketType.USER)
        assert forecast is not None and self.plan.attributes is not None
        return reranking.build_item_features(blocks, self.catalogue, forecast, self.plan.attributes)

    @override
    def requires(self) -> Requirements:
        return {
            "baskets": self.get_step(UserBuyGoodsList),
            "catalogue": self.get_step(GoodsCatalogue),
            "forecast": self.get_step(GoodsForecast),
            **self.get_reference_requirement(),
        }

    @override
    def get_fingerprint_inputs(self) -> dict[str, object]:
        return {"attributes": self.read_table_digest("attributes") if self.products else None}

    @override
    def init_local(self) -> FeaturePlan:
        catalogue_step = self.get_step(GoodsCatalogue)
        metadata = catalogue_step.read_metadata()
        if metadata["no_users_reason"] or not metadata["has_timestamps"]:
            return FeaturePlan(is_skipped=True)
        inputs = self.input()
        return FeaturePlan(
            side_data={"catalogue": inputs["catalogue"], "forecast": inputs["forecast"]},
            attributes=model.build_item_attributes(catalogue_step.read_catalogue(), self.read_reference_tables()),
        )
