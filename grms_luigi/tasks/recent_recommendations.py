"""The auxiliary task behind `exclude-recent-days`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, override

from grms_luigi import model
from grms_luigi.mapreduce.block_job import JobPlan, KeyedBlocks
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.model.setting_groups import CandidateSettings
from grms_luigi.runs.history import History, read_published_pairs
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue
from grms_luigi.tasks.step import AnyStep, Requirements, Step
from grms_luigi.tasks.table_sources import read_excluded_users

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, kw_only=True)
class RecentPlan(JobPlan):
    products: pl.DataFrame  # `id` and `item`
    excluded_users: pl.Series  # the history holds them until a run has published


class RecentRecommendations(Step[RecentPlan]):
    """Groups the rows of `recent_publications` by step 1's buckets, so that no process needs them all."""

    title = "recent recommendations"
    fingerprint_groups = (CandidateSettings,)

    @override
    def mapper(self, block: model.InputSplitBlock) -> KeyedBlocks:
        plan = self.plan
        pairs = read_published_pairs(block.split)
        statistics = self.catalogue.ingestion_statistics
        for lists in model.RecentLists.partition_pairs(
            pairs, plan.products, plan.excluded_users, statistics, plan.reducer_count
        ):
            yield lists.bucket, lists

    @override
    def reducer(self, bucket: int, blocks: Iterator[model.RecentLists]) -> Iterator[model.RecentLists]:
        yield model.RecentLists.concatenate(bucket, blocks)

    @override
    def requires(self) -> Requirements:
        catalogue_step = self.get_step(GoodsCatalogue)
        steps = {"baskets": catalogue_step.requires()["baskets"], "catalogue": catalogue_step}
        return {**steps, **self.get_reference_requirement()}

    @override
    def get_index_dependencies(self) -> list[AnyStep]:
        return [self.requires()[name] for name in ("baskets", "catalogue")]

    @override
    def get_fingerprint_inputs(self) -> dict[str, object]:
        return super().get_fingerprint_inputs() | {"publications": self.recent_publications}

    @override
    def init_local(self) -> RecentPlan:
        import polars as pl

        catalogue = self.get_step(GoodsCatalogue).read_catalogue()
        tables = self.read_reference_tables().normalize_ids(catalogue.ingestion_statistics)
        return RecentPlan(
            reducer_count=self.requires()["baskets"].read_metadata()["bucket_count"],
            side_data={"catalogue": self.input()["catalogue"]},
            products=model.merge_products(catalogue, tables.products, keep_fees=True).select("id", "item"),
            excluded_users=pl.Series(read_excluded_users(self.settings), dtype=pl.String),
        )

    @override
    def get_map_inputs(self) -> list[model.InputSplitBlock]:
        history = History(Workdir(self.workdir))
        return [model.InputSplitBlock(path) for name in self.recent_publications for path in history.list_parts(name)]

    @override
    def collect_metadata(self) -> dict[str, object]:
        note = f"Earlier publications whose items exclude-recent-days leaves out: {len(self.recent_publications):,}."
        return {"part_names": model.RecentItems.locate_buckets(self.temporary_output), "notes": [note]}


def get_recent_requirement(step: AnyStep) -> dict[str, RecentRecommendations]:
    if not step.recent_publications:
        return {}
    return {"recent_items": step.get_step(RecentRecommendations, recent_publications=step.recent_publications)}
