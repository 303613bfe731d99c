"""Run the steps on a split's training rows, and score their output."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import polars as pl

from grms_luigi import ingestion, model
from grms_luigi.config.fields import SettingEffect
from grms_luigi.config.settings import Settings, resolve_settings
from grms_luigi.databases.registry import is_database_url
from grms_luigi.evaluation.evaluators import EVALUATORS, Evaluator, TopNEvaluator
from grms_luigi.evaluation.ground_truth import CandidateRules, GroundTruth
from grms_luigi.evaluation.metrics import MetricScores
from grms_luigi.evaluation.scratch import create_private_directory, create_scratch_workdir
from grms_luigi.evaluation.splitting import TrainTestSplit
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.inputs import compute_digest
from grms_luigi.mapreduce.resources import ResourceBudget
from grms_luigi.mapreduce.run_context import run_context
from grms_luigi.tasks.list_output import ListStep, read_result_set
from grms_luigi.tasks.snapshots import get_reference_task
from grms_luigi.tasks.step import create_step
from grms_luigi.tasks.table_sources import get_query_database, get_table_sources


def resolve_table_settings(overrides: Mapping[str, object]) -> dict[str, Settings]:
    """Return the settings that each table of EVALUATORS would be published with."""
    return {name: resolve_settings(overrides, evaluator.save_task_name) for name, evaluator in EVALUATORS.items()}


def get_cutoff(settings: Settings) -> int:
    """Return the list length that is measured: top-n, or its default if the lists are unlimited."""
    return settings.top_n or Settings.top_n


def snapshot_table_queries(settings: Settings, directory: str) -> Settings:
    """Replace each reference table's query with a file in `directory`, so that every trial reads the same rows."""
    overrides: dict[str, Any] = {}
    for name, source in get_table_sources(settings).items():
        database_url = source if name == "products" else get_query_database(settings)
        query = settings.products_query if name == "products" else source
        if not (database_url and query and is_database_url(database_url) and ingestion.is_query(query)):
            continue
        path = f"{directory}/{compute_digest([database_url, query])}-{ingestion.SNAPSHOT_NAME}"
        if not os.path.exists(path):
            with open(path, "wb") as file:
                ingestion.write_snapshot(database_url, query, file)
        overrides[name] = path
    if "products" in overrides:
        overrides["products_query"] = None
    return replace(settings, **overrides)


class TrialRunner:
    """Trials share one workdir, so a trial reuses the steps that its settings do not change."""

    def __init__(self, split: TrainTestSplit, settings: Settings, directory: str, workdir: str) -> None:
        self.split = split
        self._directory = directory
        self._workdir = workdir
        self._train_source = ingestion.FrameSource.from_interactions(
            split.read_train_rows, split.log.columns, directory
        )
        self._scores: dict[tuple[type[Evaluator], Settings], MetricScores] = {}
        self.candidate_ids: dict[type[Evaluator], pl.Series] = {}  # what each table's last trial could recommend
        rules = CandidateRules.from_tables(self._read_reference_tables(settings), settings)
        self.truth = GroundTruth(split, settings, rules, directory)

    def find_unmeasurable_reason(self, evaluator: Evaluator) -> str | None:
        log = self.split.log
        if evaluator.requires_users and log.statistics.no_users_reason:
            return log.statistics.no_users_reason
        if evaluator.requires_timestamps and "time" not in log.columns:
            return "There is nothing to measure by: the log has no times."
        if evaluator.query_count > evaluator.cold_start_user_count:
            return None
        hint = self.split.hint if isinstance(evaluator, TopNEvaluator) else ""
        return f"There is nothing to measure by: in {self.split.description}, {evaluator.no_queries_reason}.{hint}"

    def run_trial(self, evaluator: Evaluator, settings: Settings) -> MetricScores:
        key = (type(evaluator), settings)
        if key not in self._scores:
            step = self._create_step(evaluator.step_class, replace(settings, top_n=evaluator.top_n))
            build_task(step)
            with run_context():
                result_set = read_result_set(step)
                self._scores[key] = evaluator.score_result(result_set)
                allowed_ids = result_set.read_catalogue().filter("allowed")["id"]
            self.candidate_ids[type(evaluator)] = self.truth.rules.get_parent_ids(allowed_ids)
        return self._scores[key]

    def _create_step(self, step_class: type[ListStep], settings: Settings) -> ListStep:
        # The training rows are already parsed and filtered, and hold no excluded user.
        encoding = settings.encoding  # of the reference tables
        # Today's pins say nothing about the quality of the scores.
        settings = snapshot_table_queries(replace(settings, exclude_users=None, pinned_items=None), self._directory)
        settings = replace(settings, **Settings().get_values(*Settings.get_names(SettingEffect.READING)), explain=False)
        return create_step(
            step_class,
            settings,
            purchases=self._train_source.path,
            guests="none",
            control_fraction=0,  # a control user's empty list is not a miss
            max_bad_rows=self.split.row_count,
            encoding=encoding,
            memory=_get_step_memory(settings),
            workdir=self._workdir,
        )

    def _read_reference_tables(self, settings: Settings) -> model.ReferenceTables:
        snapshot_task = get_reference_task(self._create_step(TopNEvaluator.step_class, settings))
        if not snapshot_task:
            return model.ReferenceTables()
        build_task(snapshot_task)
        with run_context():
            return snapshot_task.read_tables().normalize_ids(self.split.log.statistics)


@contextmanager
def open_trial_runner(split: TrainTestSplit, settings: Settings) -> Iterator[TrialRunner]:
    with create_private_directory() as directory, create_scratch_workdir(settings, directory) as workdir:
        yield TrialRunner(split, settings, directory, workdir)


def _get_step_memory(settings: Settings) -> str | None:
    """Return `memory` less what the evaluation holds. On Hadoop the steps run in other processes."""
    if settings.runner == "hadoop":
        return settings.memory
    budget = ResourceBudget.from_settings(settings)
    return f"{budget.memory_bytes - budget.data_bytes // 4}B"
