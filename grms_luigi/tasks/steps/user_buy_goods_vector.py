"""Step 4: weight each user's purchases."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, override

from grms_luigi import model
from grms_luigi.mapreduce.block_job import JobPlan, KeyedBlocks
from grms_luigi.model.setting_groups import WeightingSettings
from grms_luigi.model.similarity.measures import BasketType
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue
from grms_luigi.tasks.step import Records, Requirements, Step, StepOutputs
from grms_luigi.tasks.steps.user_buy_goods_list import Basket, BasketKey, UserBuyGoodsList, is_user_baskets

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, kw_only=True)
class VectorPlan(JobPlan):
    weighting: WeightingSettings
    uses_forecast: bool


class UserBuyGoodsVector(Step[VectorPlan]):
    """Step 4: each item's buyers, with the weight of each purchase.

    10002  20004
    10006  20004   ->   20004  10002:1,10006:1
    """

    @staticmethod
    def map_record(side: model.SideData, key: BasketKey, basket: Basket) -> Records:
        if isinstance(key, model.OrderKey):
            return
        weights_by_item = side.compute_weights(key, basket)
        yield from weights_by_item.items()

    @staticmethod
    def reduce_record(_side: model.SideData, item: str, buyers: list[model.UserWeight]) -> Records:
        yield item, sorted(buyers)

    number = 4
    title = "purchase vectors"
    map_input_names = ("baskets",)
    description = "Each item's buyers, with the weight of each purchase."
    input_numbers = (1,)
    line_format = "{key}\t{id}:{value},..."
    fingerprint_groups = (WeightingSettings,)
    index_steps = (UserBuyGoodsList,)

    # Vectorized form. It is map-only: the weights stay grouped by user, as step 5 reads them, and are transposed only
    # for display.

    @override
    def mapper(self, block: object) -> KeyedBlocks:
        if is_user_baskets(block):
            plan = self.plan
            vectors = model.build_user_vectors(block, self.catalogue, plan.weighting, uses_forecast=plan.uses_forecast)
            yield block.bucket, vectors

    # Planning

    @override
    def requires(self) -> Requirements:
        return {"baskets": self.get_step(UserBuyGoodsList), "catalogue": self.get_step(GoodsCatalogue)}

    @override
    def get_fingerprint_inputs(self) -> dict[str, object]:
        return super().get_fingerprint_inputs() | {"may_use_forecast": self.similarity == "auto"}

    @override
    def init_local(self) -> VectorPlan:
        return VectorPlan(
            side_data={"catalogue": self.input()["catalogue"]},
            weighting=self.settings.extract_group(WeightingSettings),
            uses_forecast=self.get_step(GoodsCatalogue).resolve_similarity(self.settings).uses_forecast,
        )

    # Output

    @classmethod
    @override
    def read_entries(cls, outputs: StepOutputs, key: str | None) -> Iterator[pl.DataFrame]:
        catalogue = GoodsCatalogue.read_stored_catalogue(outputs)
        for items in catalogue.split_items(key, catalogue.get_support(BasketType.USER)):
            yield model.UserVectors.collect_entries(cls.read_blocks(outputs), catalogue, items)
