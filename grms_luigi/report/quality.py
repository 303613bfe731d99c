"""A run's quality, measured only on the exact log and reference tables that the run read."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from grms_luigi.config.sections import get_section_keys
from grms_luigi.config.settings import PERSONAL_SECTIONS, Settings
from grms_luigi.errors import GrmsError
from grms_luigi.evaluation.comparison import Evaluation, evaluate_split
from grms_luigi.evaluation.evaluators import EVALUATORS, TopNEvaluator
from grms_luigi.evaluation.scratch import create_private_directory
from grms_luigi.evaluation.splitting import TrainTestSplit
from grms_luigi.evaluation.trials import resolve_table_settings
from grms_luigi.inspection.run_inputs import find_log_path, find_reference_table, is_same_log
from grms_luigi.runs.summary import RunStatus, RunSummary, read_summaries_of_run
from grms_luigi.tasks.rerankers import BuyAgainReranker, PersonalReranker
from grms_luigi.tasks.save import SaveBuyAgain
from grms_luigi.tasks.snapshots import PARSED_TABLE_SUFFIX
from grms_luigi.tasks.steps.user_buy_goods_list import UserBuyGoodsList
from grms_luigi.tasks.table_sources import get_table_sources

INPUT_CHANGED = "The run's input has changed or gone since, so its quality cannot be measured. Run again, then report."
EVALUATION_FAILED = "Quality could not be measured on this log. The command grms evaluate says why."

logger = logging.getLogger("grms")


def evaluate_run(summary: RunSummary, overrides: Mapping[str, object]) -> Evaluation | str:
    """Return the evaluation, or the reason why there is none."""
    log_path = find_log_path(summary)
    if not log_path:
        return INPUT_CHANGED
    with create_private_directory() as directory:
        try:
            table_settings = _restore_tables(_get_table_settings(summary, overrides), summary, directory)
            if not table_settings:
                return INPUT_CHANGED
            split = TrainTestSplit.from_log(replace(table_settings["lists"], purchases=log_path, query=None), directory)
            if not is_same_log(log_path, summary):
                return INPUT_CHANGED
            return evaluate_split(split, table_settings)
        except GrmsError as error:  # its message may quote a row or a customer, so it stays out of the page
            logger.warning("Quality could not be measured: %s", error)
            return EVALUATION_FAILED


def find_table_summary(summary: RunSummary, task_name: str) -> RunSummary | None:
    """Return the same run's summary for the table of another Save task, if the run built it."""
    candidates = [
        other
        for other in read_summaries_of_run(summary.workdir, summary.run_id)
        if other.status == RunStatus.SUCCEEDED and other.has_step(UserBuyGoodsList) and other.task_name == task_name
    ]
    # One Luigi run may publish several storefronts.
    destination = summary.settings.get_values("db", "table")
    return max(candidates, key=lambda other: other.settings.get_values("db", "table") == destination, default=None)


def read_reranker_notes(summary: RunSummary) -> list[str]:
    """Return what each reranker of the run measured. The summary's other notes may quote a row."""
    summaries = {PersonalReranker: summary, BuyAgainReranker: find_table_summary(summary, SaveBuyAgain.__name__)}
    return [
        note
        for task_class, table_summary in summaries.items()
        if table_summary and table_summary.has_step(task_class)
        for note in task_class.read_stored_metadata(table_summary)["notes"]
    ]


def _restore_tables(
    table_settings: dict[str, Settings], summary: RunSummary, directory: str
) -> dict[str, Settings] | None:
    """Return the settings with a copy in `directory` for each reference table, as the run read it, or None if lost."""
    paths = {}  # by setting name and source
    table_summaries = (find_table_summary(summary, evaluator.save_task_name) for evaluator in EVALUATORS.values())
    for run_summary in filter(None, (summary, *table_summaries)):
        unpinned_settings = replace(run_summary.settings, pinned_items=None)  # the evaluation reads no pins
        for name, source in get_table_sources(unpinned_settings).items():
            if name in run_summary.input_digests and (name, source) not in paths:
                paths[name, source] = _copy_table(run_summary, name, directory)
    if "" in paths.values():
        return None
    restored_settings = {}
    for table_name, settings in table_settings.items():
        sources = get_table_sources(settings).items()
        values: dict[str, Any] = {name: paths[name, source] for name, source in sources if (name, source) in paths}
        if "products" in values:
            values["products_query"] = None
        restored_settings[table_name] = replace(settings, **values)
    return restored_settings


def _copy_table(summary: RunSummary, name: str, directory: str) -> str:
    """Return the path of a copy of the table that the run read for the setting `name`, or "" if it is lost."""
    table = find_reference_table(summary, name)
    if table is None:
        return ""
    suffix = ".parquet" if name == "exclude_users" else PARSED_TABLE_SUFFIX
    path = f"{directory}/{summary.input_digests[name]}{suffix}"
    table.write_parquet(path)
    return path


def _get_table_settings(summary: RunSummary, overrides: Mapping[str, object]) -> dict[str, Settings]:
    """Return each table's settings. One that the run did not build gets the run's, less the personal lists' own."""
    personal_sections = (PERSONAL_SECTIONS[-1], TopNEvaluator.save_task_name)
    personal_keys = {name for section in personal_sections for name in get_section_keys(section)}
    personal_names = personal_keys & summary.settings.get_model_values().keys()
    table_settings = {}
    for name, configured in resolve_table_settings(overrides).items():
        table_summary = summary if name == "lists" else find_table_summary(summary, EVALUATORS[name].save_task_name)
        if table_summary:
            settings = table_summary.settings
        else:
            settings = replace(summary.settings, **configured.get_values(*personal_names))
        table_settings[name] = replace(settings, **configured.get_values("workdir", *overrides))
    return table_settings
