"""Step 3: turn the pair counts into the similarity matrix."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict, override

import luigi

from grms_luigi import model
from grms_luigi.mapreduce.block_job import JobPlan, KeyedBlocks
from grms_luigi.model.similarity.measures import ResolvedSimilarity
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue, get_forecast_requirement
from grms_luigi.tasks.step import Records, Requirements, Step, StepOutputs
from grms_luigi.tasks.steps.goods_cooccurrence_list import GoodsCooccurrenceList

if TYPE_CHECKING:
    import polars as pl

    from grms_luigi.kernels.csr import Array


@dataclass(frozen=True, kw_only=True)
class TilePlan(JobPlan):
    similarity: ResolvedSimilarity
    tile_edges: list[int]
    column_scale: Array | None  # each item's trend factor, if the scores use the forecast


class MatrixMetadata(TypedDict):
    similarity: dict[str, Any]  # `ResolvedSimilarity.to_json()`


class GoodsCooccurrenceMatrix(Step[TilePlan, MatrixMetadata]):
    """Step 3: each item's row of similarities.

    20003  20004  1
    20003  20006  1   ->   20003  20004:1,20006:1
    """

    @staticmethod
    def map_record(_side: model.SideData, pair: tuple[str, str], cooccurrence: float) -> Records:
        item, other_item = pair
        yield item, (other_item, cooccurrence)

    @staticmethod
    def reduce_record(side: model.SideData, item: str, cooccurrences: list[tuple[str, float]]) -> Records:
        if side.similarity.is_regression:
            # A regression gives the item's column, which is one entry in each of many rows.
            for source_item, weight in side.compute_regression_column(item, dict(cooccurrences)).items():
                yield source_item, {item: weight}
        else:
            yield item, side.compute_similarity_row(item, dict(cooccurrences))

    number: ClassVar[int | None] = 3
    title = "the similarity matrix"
    map_input_names = ("pairs",)
    description = "Each item's row of similarities."
    input_numbers = (2,)
    line_format = "{key}\t{id}:{value},..."
    has_cheap_reducer = True

    item_to_item = luigi.BoolParameter(positional=False, description="build the matrix of the similar items table")

    # Vectorized form. The key is a tile, which is a range of columns. The mapper solves the regressions.

    @override
    def init_hadoop(self) -> None:
        from grms_luigi.mapreduce.part_file import read_parts

        super().init_hadoop()
        plan = self.plan
        self.measure = model.build_kernel_measure(self.catalogue, plan.similarity)
        if plan.similarity.is_regression:
            blocks = read_parts(plan.side_data["pairs"].list_parts())
            self.regression = model.RidgeRegression(blocks, self.catalogue, plan.similarity, plan.column_scale)

    @override
    def mapper(self, block: Any) -> KeyedBlocks:
        if not self.plan.similarity.is_regression:
            yield self.plan.tile_edges.index(block.first_item), block
        elif isinstance(block, model.CooccurrenceBlock):
            yield from self.regression.compute_entries(block, self.plan.tile_edges)

    @override
    def reducer(self, tile_index: int, blocks: Iterator[Any]) -> Iterator[model.MatrixTile]:
        if self.plan.similarity.is_regression:
            first_item, end_item = self.plan.tile_edges[tile_index : tile_index + 2]
            yield model.MatrixTile.from_entries(blocks, first_item, end_item - first_item, len(self.catalogue))
        else:
            yield model.MatrixTile.from_cooccurrences(blocks, self.measure)

    # Planning

    def get_pair_step(self) -> GoodsCooccurrenceList:
        return self.get_step(GoodsCooccurrenceList, item_to_item=self.item_to_item)

    @override
    def requires(self) -> Requirements:
        catalogue_step = self.get_step(GoodsCatalogue)
        return {"pairs": self.get_pair_step(), "catalogue": catalogue_step, **get_forecast_requirement(self)}

    @override
    def get_fingerprint_inputs(self) -> dict[str, object]:
        return vars(self.get_pair_step().get_fingerprint_similarity())

    @override
    def init_local(self) -> TilePlan:
        inputs = self.input()
        similarity = self.get_pair_step().resolve_similarity()
        tile_edges = self.get_pair_step().read_metadata()["tile_edges"]
        side_data = {"catalogue": inputs["catalogue"]}
        if similarity.is_regression:
            side_data["pairs"] = inputs["pairs"]
        column_scale = None
        if similarity.uses_forecast:
            catalogue = model.Catalogue.read(inputs["catalogue"])
            forecast = model.PopularityForecast.read(inputs["forecast"], catalogue, catalogue.trend_basket_type)
            assert forecast is not None
            column_scale = model.compute_column_scale(catalogue, forecast)
        return TilePlan(
            reducer_count=len(tile_edges) - 1,
            side_data=side_data,
            similarity=similarity,
            tile_edges=tile_edges,
            column_scale=column_scale,
        )

    @override
    def is_parameter_shown(self, name: str) -> bool:
        return self.item_to_item if name == "item_to_item" else super().is_parameter_shown(name)

    # Output

    @override
    def collect_metadata(self) -> MatrixMetadata:
        return MatrixMetadata(similarity=self.plan.similarity.to_json())

    @classmethod
    def read_stored_similarity(cls, outputs: StepOutputs) -> ResolvedSimilarity:
        return ResolvedSimilarity.from_json(cls.read_stored_metadata(outputs)["similarity"])

    @classmethod
    @override
    def read_entries(cls, outputs: StepOutputs, key: str | None) -> Iterator[pl.DataFrame]:
        catalogue = GoodsCatalogue.read_stored_catalogue(outputs)
        similarity = cls.read_stored_similarity(outputs)
        matrix = model.SimilarityMatrix(outputs.get_output(cls))
        for source_items in catalogue.split_items(key, catalogue.get_pair_estimates(similarity.basket_type)):
            yield matrix.to_entries(source_items, catalogue, similarity)
