"""The checks that precede publishing, and the task that runs them before any step."""

from datetime import UTC, datetime, timedelta
from typing import Any

import luigi
from luigi.task import flatten

from grms_luigi.config.fields import SettingComparison
from grms_luigi.config.settings import Settings
from grms_luigi.databases.registry import get_database_file, is_database_url
from grms_luigi.errors import SettingError, describe_failure
from grms_luigi.ingestion.discovery import is_part_of_input, is_query
from grms_luigi.mapreduce.run_context import cache_per_run, get_run_context, run_context
from grms_luigi.runs.recording import RunMarker
from grms_luigi.tasks.leases import is_intermediate


class TaskInstanceParameter(luigi.Parameter):
    def normalize(self, task: luigi.Task) -> luigi.Task:
        return task

    def serialize(self, task: luigi.Task) -> str:
        return task.task_id


class CheckBeforePublishing(luigi.Task):
    """Checks that a Save task could publish. `run_id` makes it a new task in each run, since the result can change."""

    task_namespace = "grms"
    priority = 100

    publisher: Any = TaskInstanceParameter()
    run_id = luigi.Parameter()

    def __repr__(self) -> str:
        return f"{self.task_family}({self.publisher.task_family})"

    def complete(self) -> bool:
        return RunMarker(self.publisher).is_checked()

    def run(self) -> None:
        with run_context():
            marker = RunMarker(self.publisher)
            marker.mark_started()  # first, because the check may wait a long time for another run's lock
            self.publisher.check_destinations()
            marker.write(is_checked=True)

    def on_failure(self, exception: BaseException) -> str:
        return describe_failure(exception)


@CheckBeforePublishing.event_handler(luigi.Event.FAILURE)
def _record_check_failure(check: CheckBeforePublishing, error: BaseException) -> None:
    check.publisher.record_early_failure(error)


@cache_per_run
def schedule_preflight_check(save_task: luigi.Task) -> CheckBeforePublishing:
    """Return the check of `save_task`, and make its first incomplete steps depend on that check."""
    context = get_run_context()
    check = CheckBeforePublishing(publisher=save_task, run_id=context.id)
    for step in _find_first_steps(save_task):
        # A step that two Save tasks share is needed if either can publish, so it waits for neither check.
        is_shared = context.preflight_dependencies.get(step.task_id, [check]) != [check]
        context.preflight_dependencies[step.task_id] = [] if is_shared else [check]
    return check


def _find_first_steps(save_task: luigi.Task) -> set[luigi.Task]:
    """Return the incomplete steps that require no other incomplete step."""
    first_steps = set()
    visited = set()
    pending = [save_task]
    while pending:
        task = pending.pop()
        if task in visited:
            continue
        visited.add(task)
        incomplete_steps = [step for step in flatten(task.requires()) if is_intermediate(step) and not step.complete()]
        pending += incomplete_steps
        if not incomplete_steps:
            first_steps.add(task)
    return first_steps - {save_task}


def check_output_is_not_input(output_path: str, settings: Settings) -> None:
    is_publishing_database = output_path == get_database_file(settings.db)  # it may also hold the input tables
    for name, definition in Settings.get_definitions().items():
        input_path = getattr(settings, name)
        names_an_input = name == "purchases" or definition.comparison is SettingComparison.PRESENCE
        if not (names_an_input and input_path) or is_query(input_path):
            continue
        if not (is_publishing_database and is_database_url(input_path)) and is_part_of_input(input_path, output_path):
            raise SettingError(
                f"The output {output_path} is, or would be read as part of, the input {input_path}. "
                "Choose another output path."
            )


def describe_max_age_violation(newest_purchase: str | None, max_age_days: float) -> str | None:
    """Return why a log that ends at the ISO time `newest_purchase` violates `max-age`, or None if it does not."""
    if not newest_purchase:
        return "The setting max-age needs the purchases' times, but the log has none that GRMS can use."
    newest_time = datetime.fromisoformat(newest_purchase)
    age_days = (datetime.now(UTC) - newest_time) / timedelta(days=1)
    if age_days <= max_age_days:
        return None
    return (
        f"The newest purchase, of {newest_time:%Y-%m-%d %H:%M}, is {age_days:,.1f} days old, "
        f"and max-age is {max_age_days:g}. The export of the log may have stopped."
    )
