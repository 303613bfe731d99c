"""Step 6: sum the partial scores."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, override

from grms_luigi import model
from grms_luigi.mapreduce.block_job import JobPlan, KeyedBlocks
from grms_luigi.tasks.step import Records, Requirements, Step, StepOutputs
from grms_luigi.tasks.steps.multiply_goods_matrix_and_user_vector import (
    MultiplyGoodsMatrixAndUserVector,
    read_score_entries,
)
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList

if TYPE_CHECKING:
    import polars as pl


class MakeSumForMultiplication(Step):
    """Step 6: one score for each user and item.

    10001,20001  7
    10001,20001  3   ->   10001,20001  10
    """

    @staticmethod
    def map_record(_side: model.SideData, user_and_item: tuple[str, str], partial_score: float) -> Records:
        yield user_and_item, partial_score

    @staticmethod
    def reduce_record(side: model.SideData, user_and_item: tuple[str, str], partial_scores: list[float]) -> Records:
        _user, item = user_and_item
        yield user_and_item, side.compute_score(item, sum(partial_scores))

    number = 6
    title = "summed scores"
    map_input_names = ("partial_scores",)
    description = "One score for each user and item."
    input_numbers = (5,)
    line_format = "{key},{id}\t{value}"
    index_steps = (UserBuyGoodsList,)

    # Vectorized form. The key is the user's bucket. Step 5's mappers act as combiners, so most sums have one term.

    @override
    def mapper(self, scores: model.ScoreBlock) -> KeyedBlocks:
        yield scores.bucket, scores

    @override
    def reducer(self, _bucket: int, partial_scores: Iterator[model.ScoreBlock]) -> Iterator[model.ScoreBlock]:
        return model.ScoreBlock.sum_blocks(partial_scores)

    # Planning

    @override
    def requires(self) -> Requirements:
        return {"partial_scores": self.get_step(MultiplyGoodsMatrixAndUserVector)}

    @override
    def init_local(self) -> JobPlan:
        return JobPlan(reducer_count=self.get_step(UserBuyGoodsList).read_metadata()["bucket_count"])

    # Output

    @classmethod
    @override
    def read_entries(cls, outputs: StepOutputs, key: str | None) -> Iterator[pl.DataFrame]:
        return read_score_entries(cls, outputs)
