"""The auxiliary tasks that fit a reranker, and how a scoring step uses one."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypedDict, override

from grms_luigi.mapreduce.block_job import JobPlan
from grms_luigi.model import reranking
from grms_luigi.model.setting_groups import SimilaritySettings, WeightingSettings
from grms_luigi.runs.summary import RunSummary
from grms_luigi.storage import get_storage
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue
from grms_luigi.tasks.goods_features import GoodsFeatures
from grms_luigi.tasks.scoring_plan import ScoringPlan
from grms_luigi.tasks.split_steps import BUY_AGAIN_SETTINGS, SplitRepurchaseLists, SplitTrainingLists
from grms_luigi.tasks.step import AnyStep, Requirements, Step

if TYPE_CHECKING:
    from grms_luigi.model import ScoringContext

type RerankerTask = PersonalReranker | BuyAgainReranker

MIN_LIST_COUNT = 100  # under rerank=auto; as many users are needed too
SUFFICIENT_LIST_COUNT = 3000  # under rerank=auto. It exceeds what one split gives, so that one can be held out


class RerankerMetadata(TypedDict):
    is_used: bool
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class RerankerRunner:
    """Runs a reranker's task. The output is the fitted `Reranker`, or empty if the formula's lists are to be kept."""

    split_step: type[SplitTrainingLists]
    list_name: str
    min_log_factor: float  # how far a score may fall

    def run_job(self, job: RerankerTask) -> None:
        from grms_luigi.mapreduce.part_file import write_part

        reranker, note = self._fit_reranker(job)
        write_part(f"{job.temporary_output.path}/part-00000", [reranker] if reranker else [])
        job.fit_metadata = RerankerMetadata(is_used=reranker is not None, notes=[note] if note else [])

    def _fit_reranker(self, job: AnyStep) -> tuple[reranking.Reranker | None, str | None]:
        """Return the reranker if it is to be used, and the summary's line about it."""
        is_forced = job.rerank == "on"
        metadata = job.get_step(GoodsCatalogue).read_metadata()
        if metadata["no_users_reason"] or not metadata["has_timestamps"]:
            note = f"rerank=on does not apply to {self.list_name}: the log needs users and times."
            return None, note if is_forced else None
        not_reranked = f"The reranker is not used for {self.list_name}:"
        if not is_forced and metadata["totals"]["users"] < MIN_LIST_COUNT:
            return None, f"{not_reranked} it needs {MIN_LIST_COUNT} users to learn from."

        splits = self._build_splits(job, reranking.MAX_SPLIT_LISTS if is_forced else SUFFICIENT_LIST_COUNT)
        list_count = sum(map(len, splits))
        if not splits or (not is_forced and list_count < MIN_LIST_COUNT):
            return None, f"{not_reranked} the log gives {list_count} training lists, of {MIN_LIST_COUNT} needed."
        job.report_progress("fitting", 0.8)
        reranker, held_out = reranking.fit_reranker(splits, self.min_log_factor)
        fitted = f"Reranked {self.list_name} with a model fitted on {list_count:,} past lists"
        if held_out is None:
            if is_forced:
                return reranker, f"{fitted} (rerank = on)."
            return None, f"{not_reranked} the log has no second period to test it on."
        blend = 1.0 if is_forced else held_out.choose_blend()
        gain = _format_gain(held_out.measure_gain(blend or 1.0))
        if not blend:
            return None, f"{not_reranked} it showed no clear gain on held-out periods ({gain})."
        return replace(reranker, blend=blend), f"{fitted}, at {blend:.0%} strength. On held-out periods: {gain}."

    def _build_splits(self, job: AnyStep, sufficient_list_count: int) -> list[reranking.TrainingLists]:
        """Return the training lists of each split that has any, newest first."""
        splits: list[reranking.TrainingLists] = []
        planned_splits = reranking.plan_splits(job.get_step(GoodsCatalogue).read_catalogue())
        for index, split in enumerate(planned_splits):
            if sum(map(len, splits)) >= sufficient_list_count:
                break
            job.report_progress(f"temporal split {index + 1}", 0.8 * index / len(planned_splits))
            directory = f"{job.scratch_directory}/split-{index}"
            step = job.get_step(self.split_step, split_directory=directory, **split._asdict())
            step.build_with_requirements()
            splits += step.read_lists()
            get_storage(directory).remove(directory)
        return splits


def _format_gain(gain: reranking.MeasuredGain) -> str:
    recall = f"Recall@20 {gain.recall:+.1%} ± {gain.recall_error:.1%}"
    return f"{recall}, NDCG@20 {gain.ndcg:+.1%} ± {gain.ndcg_error:.1%}"


def _get_fit_requirements(step: AnyStep) -> Requirements:
    features = step.get_step(GoodsFeatures)
    return {"features": features, **features.requires()}


def _get_fit_settings(step: AnyStep) -> dict[str, object]:
    """Stock, boosts and exclusions are not among them, so a change of those needs no new fit."""
    settings = step.settings
    repeat_items = settings.repeats_all or (settings.repeat_items and step.read_table_digest("repeat_items"))
    return settings.get_values("rerank", "keep_fees") | {"repeat": repeat_items}


class PersonalReranker(Step[JobPlan, RerankerMetadata]):
    """Fits the model that reorders the users' lists."""

    title = "the reranker"
    fingerprint_groups = (SimilaritySettings, WeightingSettings)
    fit_metadata: RerankerMetadata

    @override
    def requires(self) -> Requirements:
        return _get_fit_requirements(self)

    @override
    def get_fingerprint_inputs(self) -> dict[str, object]:
        return super().get_fingerprint_inputs() | _get_fit_settings(self)

    @override
    def job_runner(self) -> RerankerRunner:
        # A lower min_log_factor gains almost no recall, and drops a fifth of the recommended items.
        return RerankerRunner(split_step=SplitTrainingLists, list_name="the users' lists", min_log_factor=-0.25)

    @override
    def collect_metadata(self) -> RerankerMetadata:
        return self.fit_metadata


class BuyAgainReranker(Step[JobPlan, RerankerMetadata]):
    """Fits the model that reorders each user's own purchases."""

    title = "the reranker for buying again"
    fixed_settings = BUY_AGAIN_SETTINGS
    fit_metadata: RerankerMetadata

    @override
    def requires(self) -> Requirements:
        return _get_fit_requirements(self)

    @override
    def get_fingerprint_inputs(self) -> dict[str, object]:
        return super().get_fingerprint_inputs() | _get_fit_settings(self)

    @override
    def job_runner(self) -> RerankerRunner:
        return RerankerRunner(split_step=SplitRepurchaseLists, list_name="buying again", min_log_factor=-5)

    @override
    def collect_metadata(self) -> RerankerMetadata:
        return self.fit_metadata


def get_reranker_requirements(step: AnyStep, task_class: type[AnyStep]) -> Requirements:
    if step.settings.rerank == "off" or step.settings.similarity != "auto":
        return {}
    return {"reranker": step.get_step(task_class), "features": step.get_step(GoodsFeatures)}


def add_reranker_side_data(step: AnyStep, plan: ScoringPlan) -> ScoringPlan:
    """Return `plan` with the outputs of `get_reranker_requirements` as side data, if the reranker is used."""
    tasks = step.requires()
    if "reranker" not in tasks or not tasks["reranker"].read_metadata()["is_used"]:
        return plan
    outputs = {name: tasks[name].output() for name in ("reranker", "features")}
    return replace(plan, side_data={**plan.side_data, **outputs})


def load_reranker(plan: ScoringPlan, *, owned_only: bool = False) -> reranking.ListReranker | None:
    """Return the reranker in the side data of a running step."""
    if "reranker" not in plan.side_data:
        return None
    outputs = (plan.side_data["reranker"], plan.side_data["features"])
    return reranking.ListReranker.read(*outputs, plan.context, owned_only=owned_only)


def read_stored_reranker(summary: RunSummary, context: ScoringContext) -> reranking.ListReranker | None:
    """Return the reranker of a finished run's personal lists, if it used one."""
    if not summary.has_step(PersonalReranker):
        return None
    return reranking.ListReranker.read(summary.get_output(PersonalReranker), summary.get_output(GoodsFeatures), context)
