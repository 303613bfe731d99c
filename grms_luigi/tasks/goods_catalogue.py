"""The auxiliary tasks that describe each item: its index and support, and its forecast popularity."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict, override

from grms_luigi import ingestion, model
from grms_luigi.config.settings import Settings
from grms_luigi.errors import InputError
from grms_luigi.mapreduce.block_job import JobPlan, KeyedBlocks
from grms_luigi.model.setting_groups import SimilaritySettings
from grms_luigi.model.similarity.measures import BasketType, ResolvedSimilarity
from grms_luigi.tasks.snapshots import read_snapshot_notes, snapshot_purchases
from grms_luigi.tasks.step import AnyStep, Requirements, Step, StepOutputs
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList, is_user_baskets
from grms_luigi.tasks.table_sources import read_excluded_users

if TYPE_CHECKING:
    import polars as pl

logger = logging.getLogger("luigi-interface")


@dataclass(frozen=True, kw_only=True)
class CataloguePlan(JobPlan):
    parents: pl.DataFrame


class CatalogueMetadata(TypedDict):
    totals: dict[str, int]  # of "users", "orders", "items", "user_pairs" and more
    account: Mapping[str, Any]  # `IngestionStatistics.to_json()`
    fee_names: list[str]
    has_timestamps: bool
    no_timestamps_reason: str | None
    no_users_reason: str | None
    notes: list[str]


class GoodsCatalogue(Step[CataloguePlan, CatalogueMetadata]):
    """Reduces all baskets, under one key, to every item with its buyer count. The most bought item has index 0.

    10002  20003,20004
    10006  20004         ->   20004 2, 20003 1
    """

    title = "the catalogue"
    map_input_names = ("baskets",)

    @override
    def mapper(self, block: object) -> KeyedBlocks:
        if isinstance(block, model.Baskets):
            yield 0, model.ItemStatistics.from_baskets(block)
        elif isinstance(block, model.ItemStatistics):
            yield 0, block

    @override
    def reducer(self, _key: int, blocks: Iterator[model.ItemStatistics]) -> Iterator[model.Catalogue]:
        item_statistics = model.ItemStatistics.merge_blocks(model.enforce_item_limit(blocks, self.budget))
        parents = model.normalize_parents(self.plan.parents, item_statistics.ingestion_statistics)
        yield model.Catalogue.from_statistics(item_statistics, parents)

    @override
    def requires(self) -> Requirements:
        requirements: Requirements = {"baskets": self.get_step(UserBuyGoodsList)}
        if self.products:
            requirements |= self.get_reference_requirement()
        return requirements

    @override
    def init_local(self) -> CataloguePlan:
        return CataloguePlan(parents=self.read_parents())

    @override
    def validate_output(self) -> None:
        catalogue = model.Catalogue.read(self.temporary_output)
        basket_total_name = "orders" if catalogue.ingestion_statistics.no_users_reason else "users"
        if not catalogue.totals.get(basket_total_name):
            raise InputError("No user has a purchase left, once returns, history and max-basket are applied.")

    def describe_log(self, catalogue: model.Catalogue) -> list[str]:
        """Log how the rows were read, and return the summary's notes."""
        for line in catalogue.ingestion_statistics.format_summary():
            logger.info("%s", line)
        return self._match_excluded_users(catalogue)

    def _match_excluded_users(self, catalogue: model.Catalogue) -> list[str]:
        """Raise `InputError` if `exclude-users` is misread. Return a note on its ids that are not in the log."""
        import polars as pl

        from grms_luigi.mapreduce.part_file import read_parts

        excluded_ids = ingestion.strip_float_suffix(pl.Series(read_excluded_users(self.settings), dtype=pl.String))
        matched_ids = excluded_ids.gather(catalogue.get_histogram("excluded users")[0])
        if len(matched_ids) == len(excluded_ids):
            return []
        first_file = snapshot_purchases(self).files[0]
        if first_file.name == ingestion.SNAPSHOT_NAME:  # `SnapshotPurchases` matched them when it removed their rows
            return read_snapshot_notes(first_file.path)
        buckets = filter(is_user_baskets, read_parts(self.input()["baskets"].list_parts()))
        user_ids = pl.concat([matched_ids, *(baskets.basket_ids["id"] for baskets in buckets)])
        model.check_ids_match("exclude-users", excluded_ids, user_ids)
        return model.describe_unmatched_ids("exclude-users", excluded_ids, matched_ids)

    @override
    def get_index_version(self) -> str:
        return "by buyers"

    @override
    def collect_metadata(self) -> CatalogueMetadata:
        catalogue = model.Catalogue.read(self.temporary_output)
        statistics = catalogue.ingestion_statistics
        fees = catalogue.items.filter("is_fee").select("id", "name")
        return CatalogueMetadata(
            totals=catalogue.totals | {"items": len(catalogue)},
            account=catalogue.ingestion_json,
            fee_names=[name or item_id for item_id, name in fees.rows()],
            has_timestamps=statistics.has_timestamps,
            no_timestamps_reason=statistics.no_timestamps_reason,
            no_users_reason=statistics.no_users_reason,
            notes=self.describe_log(catalogue),
        )

    def read_catalogue(self) -> model.Catalogue:
        return model.Catalogue.read(self.output())

    @classmethod
    def read_stored_catalogue(cls, outputs: StepOutputs) -> model.Catalogue:
        return model.Catalogue.read(outputs.get_output(cls))

    def resolve_similarity(self, settings: Settings, *, item_to_item: bool = False) -> ResolvedSimilarity:
        """Return the similarity of `settings`, with "auto" and every unset value resolved for this log."""
        metadata = self.read_metadata()
        return settings.extract_group(SimilaritySettings).resolve_similarity(
            has_timestamps=metadata["has_timestamps"],
            has_users=bool(metadata["totals"].get("users")),
            has_orders=bool(metadata["totals"].get("orders")),
            item_to_item=item_to_item,
        )


@dataclass(frozen=True, kw_only=True)
class ForecastPlan(JobPlan):
    basket_types: list[BasketType]  # those that the log has; a key is an index into it


class GoodsForecast(Step[ForecastPlan]):
    """Forecasts each item's share of the next purchases, for users and for orders. Skipped without timestamps."""

    title = "the forecast"
    map_input_names = ("baskets",)

    @override
    def mapper(self, block: object) -> KeyedBlocks:
        if isinstance(block, model.Baskets) and block.basket_type in self.plan.basket_types:
            key = self.plan.basket_types.index(BasketType(block.basket_type))
            for ages in model.PurchaseAges.partition_by_weight(block, self.catalogue):
                yield key, ages

    @override
    def reducer(self, key: int, blocks: Iterator[model.PurchaseAges]) -> Iterator[model.ForecastShares]:
        yield model.ForecastShares.fit(self.plan.basket_types[key], blocks, len(self.catalogue))

    @override
    def requires(self) -> Requirements:
        return {"baskets": self.get_step(UserBuyGoodsList), "catalogue": self.get_step(GoodsCatalogue)}

    @override
    def init_local(self) -> ForecastPlan:
        metadata = self.get_step(GoodsCatalogue).read_metadata()
        basket_types = [basket_type for basket_type in BasketType if metadata["totals"].get(f"{basket_type}s")]
        return ForecastPlan(
            reducer_count=len(basket_types),
            side_data={"catalogue": self.input()["catalogue"]},
            is_skipped=not metadata["has_timestamps"],
            basket_types=basket_types,
        )


def get_forecast_requirement(step: AnyStep) -> dict[str, GoodsForecast]:
    """Return the forecast task if `step` may read it, which only similarity=auto does."""
    return {"forecast": step.get_step(GoodsForecast)} if step.settings.similarity == "auto" else {}
