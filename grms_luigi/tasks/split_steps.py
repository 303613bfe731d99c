"""The steps as they would have run at a past cutoff, which give the reranker its training lists.

How many splits a log needs is known only while they run, and their outputs serve one task. So that task runs them in
its scratch directory, on the configured runner, and Luigi does not schedule them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, override

import luigi

from grms_luigi import model
from grms_luigi.mapreduce.block_job import JobPlan, KeyedBlocks
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.model import reranking
from grms_luigi.model.setting_groups import CandidateSettings, WeightingSettings
from grms_luigi.model.similarity.measures import BasketType
from grms_luigi.storage import get_storage
from grms_luigi.tasks.goods_catalogue import CataloguePlan, GoodsCatalogue, GoodsForecast
from grms_luigi.tasks.goods_features import GoodsFeatures
from grms_luigi.tasks.scoring_plan import ScoringPlan, build_scorer
from grms_luigi.tasks.step import AnyStep, Requirements, Step, derive_step
from grms_luigi.tasks.steps.goods_cooccurrence_list import GoodsCooccurrenceList
from grms_luigi.tasks.steps.goods_cooccurrence_matrix import GoodsCooccurrenceMatrix
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList

if TYPE_CHECKING:
    import polars as pl

BUY_AGAIN_SETTINGS = {"similarity": "auto", "neighbours": 0, "repeat_items": "all"}


class SplitStep[PlanT: JobPlan = JobPlan](Step[PlanT, Any]):
    """A step on the history of one `TemporalSplit`. The steps that it asks for are those of the same split."""

    title = "a temporal split"

    split_directory = luigi.Parameter(positional=False)
    min_age_seconds = luigi.IntParameter(positional=False)
    cutoff_age_seconds = luigi.IntParameter(positional=False)

    @override
    def get_step[StepT: AnyStep](self, step_class: type[StepT], **overrides: object) -> StepT:
        split_class: Any = _SPLIT_CLASSES.get(step_class, step_class)
        for name in ("split_directory", "min_age_seconds", "cutoff_age_seconds"):
            overrides[name] = getattr(self, name)
        return super().get_step(split_class, **overrides)

    @override
    def output(self) -> JobOutput:
        return JobOutput(f"{self.split_directory}/{type(self).__name__}")

    def build_with_requirements(self) -> None:
        for step in self.requires().values():
            if isinstance(step, SplitStep) and not step.output().read_manifest():
                step.build_with_requirements()
        self.scratch_directory = f"{self.output().path}-scratch"
        get_storage(self.scratch_directory).make_private(self.scratch_directory)
        self._build_output()
        del self.plan  # Luigi keeps every task object


class SplitBaskets(SplitStep[CataloguePlan]):
    """Step 1 at the cutoff, from the rows that the real step 1 stored."""

    map_input_names = ("log",)

    @override
    def mapper(self, block: object) -> KeyedBlocks:
        if isinstance(block, model.Interactions):
            history = block.select_history(self.cutoff_age_seconds)
            yield block.bucket, model.build_baskets(history, self.plan.parents, self.max_basket)
        elif isinstance(block, model.ItemStatistics):
            yield 0, block

    @override
    def requires(self) -> Requirements:
        return {"log": derive_step(self, UserBuyGoodsList)}

    @override
    def init_local(self) -> CataloguePlan:
        return CataloguePlan(parents=_read_normalized_parents(self))


class SplitCatalogue(SplitStep[CataloguePlan], GoodsCatalogue):
    @override
    def describe_log(self, catalogue: model.Catalogue) -> list[str]:
        return []  # the real catalogue has described the whole log


class SplitForecast(SplitStep[Any], GoodsForecast):
    pass


class SplitFeatures(SplitStep[Any], GoodsFeatures):
    pass


class SplitPairs(SplitStep[Any], GoodsCooccurrenceList):
    number = None


class SplitMatrix(SplitStep[Any], GoodsCooccurrenceMatrix):
    number = None


_SPLIT_CLASSES: dict[type[AnyStep], type[SplitStep[Any]]] = {
    UserBuyGoodsList: SplitBaskets,
    GoodsCatalogue: SplitCatalogue,
    GoodsForecast: SplitForecast,
    GoodsFeatures: SplitFeatures,
    GoodsCooccurrenceList: SplitPairs,
    GoodsCooccurrenceMatrix: SplitMatrix,
}


def _read_normalized_parents(step: AnyStep) -> pl.DataFrame:
    statistics = derive_step(step, GoodsCatalogue).read_catalogue().ingestion_statistics
    return model.normalize_parents(step.read_parents(), statistics)


@dataclass(frozen=True, kw_only=True)
class TrainingListPlan(ScoringPlan):
    parents: pl.DataFrame
    user_count: int
    weighting: WeightingSettings


class SplitTrainingLists(SplitStep[TrainingListPlan]):
    """Steps 4 to 6 at the cutoff for a sample of users, and which candidates each of them bought next."""

    map_input_names = ("log",)
    owned_only: ClassVar[bool] = False  # the candidates are the user's own purchases

    @override
    def init_hadoop(self) -> None:
        super().init_hadoop()
        selector = reranking.CandidateSelector(self.plan.context, owned_only=self.owned_only)
        if self.owned_only:
            score_users = partial(model.score_repurchases, context=selector.context, budget=self.budget)
        else:
            score_users = partial(replace(build_scorer(self), context=selector.context).score_users)
        item_features = reranking.ItemFeatures.read(self.plan.side_data["features"])
        self.builder = reranking.TrainingListBuilder(self.catalogue, item_features, selector, score_users)

    @override
    def mapper(self, block: object) -> KeyedBlocks:
        if not isinstance(block, model.Interactions) or block.basket_type != BasketType.USER:
            return
        plan = self.plan
        split = reranking.TemporalSplit(self.min_age_seconds, self.cutoff_age_seconds)
        sample = reranking.sample_users(block, split, plan.user_count)
        history = model.build_baskets(sample.select_history(split.cutoff_age_seconds), plan.parents, self.max_basket)
        future = model.build_baskets(sample.select_period(*split), plan.parents, self.max_basket)
        vectors = model.build_user_vectors(history, self.catalogue, plan.weighting, uses_forecast=True)
        for lists in self.builder.build_lists(vectors, future):
            yield 0, lists

    @override
    def reducer(self, _key: int, blocks: Iterator[reranking.TrainingLists]) -> Iterator[reranking.TrainingLists]:
        return reranking.TrainingLists.merge_blocks(blocks)

    @override
    def requires(self) -> Requirements:
        requirements: Requirements = {
            "log": derive_step(self, UserBuyGoodsList),
            "catalogue": self.get_step(GoodsCatalogue),
            "forecast": self.get_step(GoodsForecast),
            "features": self.get_step(GoodsFeatures),
        }
        if not self.owned_only:
            requirements["matrix"] = self.get_step(GoodsCooccurrenceMatrix)
        return requirements

    @override
    def init_local(self) -> TrainingListPlan:
        inputs = self.input()
        settings = self.settings
        catalogue = model.Catalogue.read(inputs["catalogue"])
        forecast = model.PopularityForecast.read(inputs["forecast"], catalogue, BasketType.USER)
        candidates = settings.extract_group(CandidateSettings)
        return TrainingListPlan(
            side_data={name: output for name, output in inputs.items() if name not in ("log", "forecast")},
            similarity=self.get_step(GoodsCatalogue).resolve_similarity(settings),
            context=reranking.build_training_context(catalogue, forecast, candidates, self.read_reference_tables()),
            parents=_read_normalized_parents(self),
            user_count=catalogue.totals["users"],
            weighting=settings.extract_group(WeightingSettings),
        )

    def read_lists(self) -> Sequence[reranking.TrainingLists]:
        from grms_luigi.mapreduce.part_file import read_parts

        return list(read_parts(self.output().list_parts()))


class SplitRepurchaseLists(SplitTrainingLists):
    owned_only = True
    fixed_settings = BUY_AGAIN_SETTINGS
