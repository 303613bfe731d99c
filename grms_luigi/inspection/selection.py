"""Selects the destinations that `--table` and `--db` name, among those of a workdir."""

from collections.abc import Collection, Mapping

from grms_luigi.config.settings import resolve_settings
from grms_luigi.errors import JobError
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.runs.destination_id import DestinationId
from grms_luigi.runs.summary import RunSelection, RunStatus, read_run_summaries
from grms_luigi.storage import resolve_real_path
from grms_luigi.tasks.save import TABLE_TASKS, SaveToDB


def match_destinations(candidates: Collection[DestinationId], overrides: Mapping[str, object]) -> set[DestinationId]:
    """Return the candidates among the tables of the settings `db` and `table`.

    If there are none and `db` is not among `overrides`, match the names in any database, or `table` as a file's path.
    """
    tables = {task_class(**overrides).get_destination_id() for task_class in TABLE_TASKS}
    tables.add(SaveToDB(**overrides).get_assignment_id())
    matches = {candidate for candidate in candidates if candidate in tables}
    if matches or "db" in overrides:
        return matches
    names = {table.name for table in tables}
    if "table" in overrides:
        names.add(resolve_real_path(str(overrides["table"])))
    return {candidate for candidate in candidates if candidate.name in names}


def require_destinations(candidates: Collection[DestinationId], overrides: Mapping[str, object]) -> set[DestinationId]:
    if matches := match_destinations(candidates, overrides):
        return matches
    settings = resolve_settings(overrides)
    names = ", ".join(sorted(map(str, candidates))) or "none"
    raise JobError(f"No run in {settings.workdir} was for table={settings.table}. Its destinations: {names}.")


def select_runs(overrides: Mapping[str, object]) -> RunSelection:
    """Return the runs for `--table` and `--db`; by default those for the configured table, or all if it has none."""
    workdir = resolve_settings(overrides).workdir
    summaries = (summary for summary in read_run_summaries(Workdir(workdir)) if summary.status is RunStatus.SUCCEEDED)
    candidates = {destination for summary in summaries for destination in summary.destinations}
    if overrides.keys() & {"db", "table"}:
        return RunSelection(workdir, require_destinations(candidates, overrides), includes_steps=False)
    return RunSelection(workdir, match_destinations(candidates, overrides))
