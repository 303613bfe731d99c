"""Record how runs start and end.

A killed run writes no summary. So a run that will publish writes a start marker, and removes it when it ends.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from grms_luigi.config.settings import Settings
from grms_luigi.mapreduce.configured_task import ConfiguredTask
from grms_luigi.mapreduce.inputs import compute_digest
from grms_luigi.mapreduce.run_context import get_run_context, run_context
from grms_luigi.mapreduce.task import MapReduceTask
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.runs.destination_id import DestinationId
from grms_luigi.runs.summary import (
    RUN_ID_PATTERN,
    RunStatus,
    RunSummary,
    StepSummary,
    serialize_settings,
)
from grms_luigi.storage import ProcessIdentity

type Jobs = Iterable[MapReduceTask[Any, Any]]

MARKER_NAME_PATTERN = re.compile(rf"\.(?P<run_id>{RUN_ID_PATTERN})-\w+\.started")
MAX_RUN_DURATION = timedelta(days=2)  # the timeout for a run whose process cannot be checked
CLOCK_SLACK_SECONDS = 60


def build_run_summary(task: ConfiguredTask[Settings], jobs: Jobs, error: BaseException | None = None) -> RunSummary:
    """Summarize the current run of `task` from the manifests of `jobs`, which are ordered upstream first."""
    workdir = Workdir(task.settings.workdir)
    steps = {}
    notes: list[str] = []
    metadata: dict[str, Any] = {}
    with run_context() as context:
        for job in jobs:
            output = job.output()
            manifest = output.read_manifest()
            steps[type(job).__name__] = StepSummary(
                output_name=output.name,
                is_reused=manifest.run_id != context.id if manifest else None,
                seconds=manifest.seconds if manifest else None,
                byte_count=output.get_size(),
            )
            if manifest:
                metadata |= manifest.metadata
                notes += manifest.metadata.get("notes", [])
    last_time = metadata.get("account", {}).get("last_time")
    return RunSummary(
        workdir=workdir,
        path=f"{workdir.runs_directory}/{context.id}-{type(task).__name__}_{compute_digest(task.task_id)[:8]}.json",
        run_id=context.id,
        task_name=type(task).__name__,
        status=RunStatus.FAILED if error else RunStatus.SUCCEEDED,
        error=str(error) if error else None,
        ended_at=_format_time(datetime.now(UTC)),
        stored_settings=serialize_settings(task.settings),
        steps=steps,
        notes=list(dict.fromkeys(notes)),
        newest_purchase=None if last_time is None else _format_time(datetime.fromtimestamp(last_time, UTC)),
        working_directory=str(Path.cwd()),
        inputs=metadata.get("inputs", []),
        input_digests=metadata.get("digests", {}),
        ingestion_statistics=metadata.get("account", {}),
        totals=metadata.get("totals", {}),
        list_statistics=metadata.get("lists", {}),
    )


def write_run_summary(
    task: ConfiguredTask[Settings], jobs: Jobs, error: BaseException | None = None, **fields: Any
) -> None:
    """Write the result of `build_run_summary`, with further `fields` of `RunSummary`."""
    summary = replace(build_run_summary(task, jobs, error), **fields)
    summary.workdir.write_run_file(summary.path, summary.to_json())


def has_recorded_runs(workdir: Workdir) -> bool:
    """Return False before the first run, which must create no workdir until it has passed its preflight check."""
    return bool(workdir.storage.list_entries(workdir.runs_directory))


class StartMarker(NamedTuple):
    path: str
    run_id: str
    host: str
    destinations: list[DestinationId]


class RunMarker:
    """The start marker of one Save task in the current run."""

    def __init__(self, task: Any) -> None:
        self.task = task
        self.workdir = Workdir(task.workdir)
        self.run_id = get_run_context().id
        self.path = f"{self.workdir.runs_directory}/.{self.run_id}-{compute_digest(task.task_id)[:8]}.started"

    def mark_started(self) -> None:
        if has_recorded_runs(self.workdir):
            self.write(is_checked=False)

    def write(self, *, is_checked: bool) -> None:
        destinations = [destination.to_json() for destination in self.task.list_destination_ids()]
        record = {"host": ProcessIdentity.get_current().host, "checked": is_checked, "to": destinations}
        self.workdir.write_run_file(self.path, record)

    def is_checked(self) -> bool:
        record = self.workdir.storage.read_json(self.path) or {}
        return bool(record.get("checked"))

    def remove(self) -> None:
        """Remove this marker, and those that earlier runs left for the same destinations."""
        destinations = set(self.task.list_destination_ids())
        for marker in read_start_markers(self.workdir):
            is_superseded = marker.run_id < self.run_id and destinations.issuperset(marker.destinations)
            if marker.path == self.path or (is_superseded and not _is_running(marker.run_id, marker.host)):
                self.workdir.storage.remove(marker.path)


@dataclass(frozen=True, kw_only=True)
class PublishingRun:
    """A run of a Save task, other than a dry run."""

    run_id: str
    status: RunStatus
    ended_at: str | None
    error: str | None
    published_destinations: list[DestinationId]
    pending_destinations: list[DestinationId]

    @property
    def destinations(self) -> list[DestinationId]:
        return self.published_destinations + self.pending_destinations

    @property
    def started_at(self) -> str:
        return _format_time(parse_start_time(self.run_id))

    def to_json(self) -> Mapping[str, object]:
        return {
            "run": self.run_id,
            "status": self.status.value,
            "started": self.started_at,
            "ended": self.ended_at,
            "error": self.error,
            "to": [destination.name for destination in self.published_destinations],
        }


def list_publishing_runs(workdir: Workdir, all_summaries: Sequence[RunSummary]) -> list[PublishingRun]:
    """Return the newest run first."""
    markers = list(read_start_markers(workdir))
    unfinished_hosts = {marker.run_id: marker.host for marker in markers}
    run_ids = {*unfinished_hosts, *(summary.run_id for summary in all_summaries if _is_publishing(summary))}
    runs = []
    for run_id in sorted(run_ids, reverse=True):
        summaries = [summary for summary in all_summaries if summary.run_id == run_id]
        errors = [summary.error for summary in summaries if summary.status is RunStatus.FAILED]
        if errors or run_id not in unfinished_hosts:
            status = RunStatus.FAILED if errors else RunStatus.SUCCEEDED
            ended_at = max(summary.ended_at for summary in summaries)
        else:
            status = RunStatus.RUNNING if _is_running(run_id, unfinished_hosts[run_id]) else RunStatus.KILLED
            ended_at = None
        published = [
            destination for summary in summaries if summary.publication for destination in summary.destinations
        ]
        attempted = [destination for summary in summaries for destination in summary.unpublished_destinations]
        attempted += [
            destination for marker in markers if marker.run_id == run_id for destination in marker.destinations
        ]
        run = PublishingRun(
            run_id=run_id,
            status=status,
            ended_at=ended_at,
            error=errors[0] if errors else None,
            published_destinations=published,
            pending_destinations=[
                destination for destination in dict.fromkeys(attempted) if destination not in published
            ],
        )
        runs.append(run)
    return runs


def parse_start_time(run_id: str) -> datetime:
    return datetime.strptime(run_id.partition("-")[0], "%Y%m%dT%H%M%S.%fZ").replace(tzinfo=UTC)


def get_run_time() -> datetime:
    """Return the time at which the current run started."""
    return parse_start_time(get_run_context().id)


def parse_process(run_id: str, host: str) -> ProcessIdentity:
    return ProcessIdentity(host=host, pid=int(run_id.partition("-")[2]))


def _format_time(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds")


def read_start_markers(workdir: Workdir) -> Iterator[StartMarker]:
    for entry in workdir.storage.list_entries(workdir.runs_directory):
        match = MARKER_NAME_PATTERN.fullmatch(entry.name)
        if match and (record := workdir.storage.read_json(entry.path)):
            destinations = list(map(DestinationId.from_json, record.get("to", ())))
            yield StartMarker(entry.path, match["run_id"], record["host"], destinations)


def _is_running(run_id: str, host: str) -> bool:
    process = parse_process(run_id, host)
    started_at = parse_start_time(run_id)
    if not process.is_on_this_host:
        return datetime.now(UTC) - started_at < MAX_RUN_DURATION
    return process.may_be_running(started_before=started_at.timestamp() + CLOCK_SLACK_SECONDS)


def _is_publishing(summary: RunSummary) -> bool:
    if summary.is_publishing is None:  # release 0.1 did not store it
        return summary.task_name.startswith("Save")
    return summary.is_publishing
