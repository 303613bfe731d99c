"""Builds the `ScoringContext` that steps 5 and 7, the other tables and the look-ups read."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from grms_luigi import model
from grms_luigi.config.settings import Settings
from grms_luigi.mapreduce.block_job import JobPlan
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.run_context import cache_per_run
from grms_luigi.model.setting_groups import CandidateSettings, RankingSettings
from grms_luigi.model.similarity.measures import BasketType, ResolvedSimilarity
from grms_luigi.runs.summary import RunSummary
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue, GoodsForecast, get_forecast_requirement
from grms_luigi.tasks.recent_recommendations import get_recent_requirement
from grms_luigi.tasks.snapshots import SnapshotReferenceTables, get_reference_task
from grms_luigi.tasks.step import AnyStep, Requirements

if TYPE_CHECKING:
    from grms_luigi.model import ScoringContext

SCORING_GROUPS = (RankingSettings, CandidateSettings)


@dataclass(frozen=True, kw_only=True)
class ScoringPlan(JobPlan):
    similarity: ResolvedSimilarity
    context: ScoringContext
    not_applicable_reason: str | None = None

    def skip_if(self, not_applicable_reason: str | None) -> Self:
        """Return the plan, skipped if there is a reason why the log can have no such table."""
        return replace(self, is_skipped=bool(not_applicable_reason), not_applicable_reason=not_applicable_reason)

    def attach_recent_items(self) -> Self:
        """Return the plan with a context that also excludes them. Only a running job knows its side data's path."""
        candidates = replace(self.context.candidates, recent_items=model.RecentItems(self.side_data["recent_items"]))
        return replace(self, context=replace(self.context, candidates=candidates))


@dataclass(frozen=True, kw_only=True)
class _ContextRequest:
    """What determines a scoring context, besides the stored outputs. Steps with equal requests share one context."""

    candidates: CandidateSettings
    ranking: RankingSettings
    forecast_basket_type: BasketType  # which forecast the scores use, if they use one
    has_integer_scores: bool  # before boosts
    item_to_item: bool = False

    def build_context(
        self, catalogue: model.Catalogue, tables: model.ReferenceTables, forecast_output: JobOutput | None
    ) -> ScoringContext:
        forecast = None
        if forecast_output:
            forecast = model.PopularityForecast.read(forecast_output, catalogue, self.forecast_basket_type)
        # A step's `fixed_settings` may disable a list that the snapshot holds.
        if not self.candidates.repeat_items or self.candidates.repeats_all:
            tables = replace(tables, repeat_items=None)
        if not self.candidates.exclude_pairs:
            tables = replace(tables, exclude_pairs=None)
        return model.build_scoring_context(
            catalogue,
            tables,
            self.candidates,
            self.ranking,
            forecast,
            has_integer_scores=self.has_integer_scores,
            item_to_item=self.item_to_item,
        )


def get_scoring_requirements(step: AnyStep) -> Requirements:
    """Return the tasks whose outputs `plan_scoring` reads."""
    steps = {"catalogue": step.get_step(GoodsCatalogue), **get_forecast_requirement(step)}
    return {**steps, **get_recent_requirement(step), **step.get_reference_requirement()}


def plan_scoring(
    step: AnyStep,
    *,
    matrix: JobOutput | None = None,
    item_to_item: bool = False,
    force_integer_scores: bool = False,
) -> ScoringPlan:
    """Return a plan with the scoring context of `step`, and with the catalogue and any `matrix` as side data."""
    settings = step.settings
    catalogue_step = step.get_step(GoodsCatalogue)
    catalogue = catalogue_step.read_catalogue()
    similarity = catalogue_step.resolve_similarity(settings, item_to_item=item_to_item)
    forecast_step = step.get_step(GoodsForecast) if similarity.uses_forecast else None
    request = _ContextRequest(
        candidates=settings.extract_group(CandidateSettings),
        ranking=settings.extract_group(RankingSettings),
        forecast_basket_type=similarity.basket_type if item_to_item else catalogue.primary_basket_type,
        has_integer_scores=force_integer_scores or _are_scores_counts(settings, similarity, catalogue),
        item_to_item=item_to_item,
    )
    context = _build_shared_context(request, catalogue_step, forecast_step, get_reference_task(step))
    side_data = {"catalogue": catalogue_step.output()}
    side_data |= {name: task.output() for name, task in get_recent_requirement(step).items()}
    if matrix:
        side_data["matrix"] = matrix
    return ScoringPlan(side_data=side_data, similarity=similarity, context=context)


def _are_scores_counts(settings: Settings, similarity: ResolvedSimilarity, catalogue: model.Catalogue) -> bool:
    if similarity.name != "count" or settings.half_life:
        return False
    if settings.weight == "count":
        return not catalogue.totals["fractional_pairs"]
    return settings.weight == "binary"


@cache_per_run
def _build_shared_context(
    request: _ContextRequest,
    catalogue_step: GoodsCatalogue,
    forecast_step: GoodsForecast | None,
    reference_task: SnapshotReferenceTables | None,
) -> ScoringContext:
    tables = reference_task.read_tables() if reference_task else model.ReferenceTables()
    forecast_output = forecast_step.output() if forecast_step else None
    return request.build_context(catalogue_step.read_catalogue(), tables, forecast_output)


def build_scorer(step: AnyStep) -> model.Scorer:
    """Return the scorer of a running step whose plan has a matrix."""
    plan: ScoringPlan = step.plan
    matrix = model.SimilarityMatrix(plan.side_data["matrix"], step.budget)
    return model.Scorer.from_similarity(matrix, plan.context, step.catalogue, plan.similarity, step.budget)


def build_context_for_matrix(
    summary: RunSummary, catalogue: model.Catalogue, similarity: ResolvedSimilarity
) -> ScoringContext:
    """Return a context for a run that stopped at its matrix, with the reference tables as they are now."""
    settings = summary.settings
    reference_task = get_reference_task(GoodsCatalogue(**vars(settings)))
    tables = model.ReferenceTables(**reference_task.read_sources()) if reference_task else model.ReferenceTables()
    request = _ContextRequest(
        candidates=settings.extract_group(CandidateSettings),
        ranking=settings.extract_group(RankingSettings),
        forecast_basket_type=similarity.basket_type,
        has_integer_scores=similarity.name == "count",
    )
    forecast_output = summary.get_output(GoodsForecast) if similarity.uses_forecast else None
    return request.build_context(catalogue, tables, forecast_output)
