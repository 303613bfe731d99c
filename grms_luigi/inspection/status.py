"""What is live, which run it came from, how old its data is, and how the last run ended."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from grms_luigi.errors import GrmsError, JobError
from grms_luigi.inspection.selection import match_destinations
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.publishing.file_destination import list_published_files
from grms_luigi.publishing.published_table import PublishedTable
from grms_luigi.publishing.table_destination import TableDestination
from grms_luigi.publishing.table_statistics import TableStatistics
from grms_luigi.runs.destination_id import DestinationId
from grms_luigi.runs.destinations import find_unresolved_runs, list_known_destinations
from grms_luigi.runs.recording import PublishingRun, list_publishing_runs
from grms_luigi.runs.summary import RunSelection, RunStatus, RunSummary, find_latest_summary, read_run_summaries
from grms_luigi.storage import get_storage
from grms_luigi.tasks.preflight import describe_max_age_violation
from grms_luigi.tasks.save import SaveAll


class DestinationState(StrEnum):
    LIVE = "live"
    ROLLED_BACK = "rolled back"
    CHANGED = "changed"
    MISSING = "missing"
    MOVED = "moved away"  # a file that its consumer has taken


class PublicationState(Enum):
    """What became of the lists of one run."""

    LIVE = auto()
    ROLLED_BACK = auto()
    REPLACED = auto()
    DRY_RUN = auto()
    NO_TABLE = auto()


DESTINATION_ALERTS = {
    DestinationState.ROLLED_BACK: "was rolled back, and no run has replaced it since.",
    DestinationState.CHANGED: "has been changed since it was published.",
    DestinationState.MISSING: "is gone.",
}
NOT_LIVE_MESSAGES = {
    PublicationState.ROLLED_BACK: "The latest run's lists were withdrawn by a rollback",
    PublicationState.REPLACED: "The latest run's lists are no longer in their table",
    PublicationState.DRY_RUN: "The latest run was a dry run",
}


@dataclass(frozen=True)
class DestinationStatus:
    id: DestinationId
    label: str  # the name, and the database unless it is the configured one
    state: DestinationState
    statistics: TableStatistics | None

    def to_json(self) -> dict[str, object]:
        record = {"name": self.id.name, "kind": self.id.kind, "db": self.id.database_url, "state": self.state.value}
        if self.statistics:
            return record | self.statistics.to_summary_json()
        return record | dict.fromkeys(TableStatistics(row_count=0, list_count=0).to_summary_json())


@dataclass(frozen=True)
class StatusReport:
    alerts: list[str]
    destinations: list[DestinationStatus]
    last_run: PublishingRun | None
    active_runs: list[PublishingRun]

    def to_json(self) -> dict[str, object]:
        return {
            "ok": not self.alerts,
            "attention": self.alerts,
            "live": [destination.to_json() for destination in self.destinations],
            "last_run": self.last_run.to_json() if self.last_run else None,
            "running": [run.to_json() for run in self.active_runs],
        }


def build_status_report(overrides: Mapping[str, object]) -> StatusReport:
    """Report on the configured tables and every known destination, or only on those of `table` in `overrides`."""
    task = SaveAll(**overrides)
    workdir = Workdir(task.workdir)
    summaries = list(read_run_summaries(workdir))
    runs = list_publishing_runs(workdir, summaries)
    known = list_known_destinations(workdir, summaries)
    configured = [member.get_destination_id() for member in task.get_members()]
    destination_ids = list(dict.fromkeys([*configured, *known]))
    if "table" in overrides:
        candidates = {*known, *(destination for run in runs for destination in run.destinations)}
        selection = RunSelection(task.workdir, match_destinations(candidates, overrides) or configured)
        destination_ids = [destination for destination in destination_ids if selection.includes([destination])]
        runs = [run for run in runs if selection.includes(run.destinations)]

    statuses, alerts = _read_table_statuses(destination_ids, configured)
    published_files = (file for run in runs for file in run.published_destinations if file.kind == "file")
    last_file = next(published_files, None)
    statuses += _read_file_statuses(task.workdir, destination_ids, last_file)
    if not statuses and not alerts and not last_file:
        alerts.append("Nothing has been published.")
    alerts += [_describe_unresolved_run(run, configured) for run in find_unresolved_runs(runs, known)]
    alerts += [
        f"{status.label} {DESTINATION_ALERTS[status.state]}"
        for status in statuses
        if status.state in DESTINATION_ALERTS
    ]
    max_age = task.get_members()[0].max_age
    for status in statuses:
        if max_age and (status.id.kind == "table" or status.id == last_file):  # earlier files may be dated archives
            newest_purchase = status.statistics.provenance.newest_purchase if status.statistics else None
            if violation := describe_max_age_violation(newest_purchase, max_age):
                alerts.append(f"{status.label}: {violation}")
    last_run = next((run for run in runs if run.status is not RunStatus.RUNNING), None)
    return StatusReport(alerts, statuses, last_run, [run for run in runs if run.status is RunStatus.RUNNING])


def _format_label(destination: DestinationId, configured: list[DestinationId]) -> str:
    is_in_configured_database = any(table.location == destination.location for table in configured)
    return destination.name if is_in_configured_database else str(destination)


def _describe_unresolved_run(run: PublishingRun, configured: list[DestinationId]) -> str:
    subject = "The last run"
    if run.pending_destinations and configured[0] not in run.pending_destinations:
        subject += " for " + ", ".join(_format_label(pending, configured) for pending in run.pending_destinations)
    if run.status is RunStatus.FAILED:
        return f"{subject} failed: {run.error}"
    return f"{subject} was killed or interrupted before it ended."


def _read_table_statuses(
    destination_ids: list[DestinationId], configured: list[DestinationId]
) -> tuple[list[DestinationStatus], list[str]]:
    """Return the published tables, and an error for each database that cannot be read."""
    statuses = []
    errors_by_url: dict[str, str] = {}
    for table_id in destination_ids:
        url = table_id.database_url
        if not url or url in errors_by_url:
            continue
        try:
            with TableDestination(url, table_id.name).open_table() as table:
                if table and table.marker.was_published:
                    statistics = table.marker.live.statistics if table.marker.live else None
                    label = _format_label(table_id, configured)
                    statuses.append(DestinationStatus(table_id, label, _read_table_state(table), statistics))
        except GrmsError as error:
            errors_by_url[url] = str(error)
            if table_id not in configured:
                errors_by_url[url] = f"{table_id}: {error} {table_id.format_unregister_hint()}"
    return statuses, list(errors_by_url.values())


def _read_table_state(table: PublishedTable) -> DestinationState:
    if not table.session.describe_table(table.names.live):
        return DestinationState.MISSING
    if table.marker.was_restored:
        return DestinationState.ROLLED_BACK
    return DestinationState.LIVE if table.read_live_version() else DestinationState.CHANGED


def _read_file_statuses(
    workdir: str, destination_ids: list[DestinationId], last_file: DestinationId | None
) -> Iterator[DestinationStatus]:
    """Omit a file that was moved away, unless it is `last_file`."""
    for metadata in list_published_files(workdir):
        file_id = DestinationId(metadata.path)
        if file_id not in destination_ids:
            continue
        if get_storage(metadata.path).exists(metadata.path):
            state = DestinationState.LIVE if metadata.matches_file() else DestinationState.CHANGED
            yield DestinationStatus(file_id, metadata.path, state, metadata.statistics)
        elif file_id == last_file:
            yield DestinationStatus(file_id, metadata.path, DestinationState.MOVED, metadata.statistics)


def get_publication_state(summary: RunSummary) -> PublicationState:
    """Query the database, because a rollback may have been run from another host or workdir."""
    outcome = summary.publication
    if not outcome or not outcome.database_url:
        return PublicationState.DRY_RUN if summary.is_publishing is False else PublicationState.NO_TABLE
    marker = TableDestination(outcome.database_url, outcome.destination_name).read_marker()
    if marker.live and marker.live.fingerprint == outcome.fingerprint:
        return PublicationState.LIVE
    if outcome.fingerprint in marker.rolled_back_fingerprints:
        return PublicationState.ROLLED_BACK
    return PublicationState.REPLACED


def find_live_summary(
    selection: RunSelection, step_class: type, *, preferred_step: type | None = None
) -> tuple[RunSummary, str | None]:
    """Return the latest summary with `step_class`, or the one whose lists are live instead, and any warning."""
    latest = find_latest_summary(selection, step_class, preferred_step=preferred_step)
    try:
        state = get_publication_state(latest)
        if state not in NOT_LIVE_MESSAGES:
            return latest, None
        live = next((summary for summary in read_run_summaries(latest.workdir) if _is_live_in(summary, latest)), None)
        if live and live.has_all_outputs():
            return live, f"{NOT_LIVE_MESSAGES[state]}, so these are the live ones, of the run at {live.ended_at}."
    except GrmsError as error:
        return latest, f"These are the latest run's lists, which may not be live. {error}"
    if state is PublicationState.ROLLED_BACK:
        raise JobError(
            f"{NOT_LIVE_MESSAGES[state]}, and {selection.workdir} does not hold the step outputs of the live ones."
        )
    return latest, f"{NOT_LIVE_MESSAGES[state]}, so these lists are not live."


def _is_live_in(summary: RunSummary, reference: RunSummary) -> bool:
    """Return whether the lists of `summary` are live in the table that `reference` is for."""
    if summary.status is not RunStatus.SUCCEEDED or summary.task_name != reference.task_name:
        return False
    is_same_table = summary.settings.get_values("db", "table") == reference.settings.get_values("db", "table")
    return is_same_table and get_publication_state(summary) is PublicationState.LIVE
