"""The JSON summary that each run leaves in `workdir/grms-runs`, one for each table or file.

The keys in `to_json` are a stored format, and users' monitors read them.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import takewhile
from typing import Any, Self

from grms_luigi.config.fields import format_setting_name
from grms_luigi.config.settings import Settings
from grms_luigi.errors import JobError
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.publishing.guards import Comparison
from grms_luigi.runs.destination_id import DestinationId

SUMMARY_FORMAT = 1
RUN_ID_PATTERN = r"\d{8}T\d{6}\.\d{6}Z-\d+"  # the start time and the process id
SUMMARY_NAME_PATTERN = re.compile(rf"{RUN_ID_PATTERN}-\w+\.json")


class RunStatus(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    KILLED = "killed"  # never stored, like RUNNING: such a run has only a start marker
    RUNNING = "running"


def serialize_settings(settings: Settings) -> dict[str, object]:
    """Return each setting's value under its documented name."""
    return {format_setting_name(name): getattr(settings, name) for name in Settings.get_definitions()}


def deserialize_settings(record: Mapping[str, Any]) -> Settings:
    """Return the stored settings, with defaults for missing keys. Keys of other releases are ignored."""
    stored_keys = {name: format_setting_name(name) for name in Settings.get_definitions()}
    return Settings(**{name: record[key] for name, key in stored_keys.items() if key in record})


@dataclass(frozen=True, kw_only=True)
class StepSummary:
    output_name: str
    is_reused: bool | None  # None if the step has no output
    seconds: float | None
    byte_count: int

    def to_json(self) -> dict[str, object]:
        return {"output": self.output_name, "reused": self.is_reused, "seconds": self.seconds, "bytes": self.byte_count}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            output_name=record["output"],
            is_reused=record.get("reused"),
            seconds=record.get("seconds"),
            byte_count=record.get("bytes", 0),
        )


@dataclass(frozen=True, kw_only=True)
class PublicationOutcome:
    destination_name: str
    database_url: str | None = None  # only for a table, like `fingerprint`
    fingerprint: str | None = None
    is_changed: bool = False
    row_count: int | None = None  # only if `is_changed`, like `seconds`
    seconds: float | None = None
    not_applicable_reason: str | None = None

    def to_json(self) -> dict[str, object]:
        record = {
            "to": self.destination_name,
            "db": self.database_url,
            "fingerprint": self.fingerprint,
            "changed": self.is_changed,
            "rows": self.row_count,
            "seconds": self.seconds,
            "absent": self.not_applicable_reason,
        }
        return {key: value for key, value in record.items() if value is not None}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            destination_name=record["to"],
            database_url=record.get("db"),
            fingerprint=record.get("fingerprint"),
            is_changed=record.get("changed", False),
            row_count=record.get("rows"),
            seconds=record.get("seconds"),
            not_applicable_reason=record.get("absent"),
        )


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    workdir: Workdir
    path: str
    run_id: str
    task_name: str
    status: RunStatus
    error: str | None
    ended_at: str
    stored_settings: Mapping[str, object]
    steps: Mapping[str, StepSummary] = field(default_factory=dict)  # by class name
    notes: list[str] = field(default_factory=list)
    newest_purchase: str | None = None
    working_directory: str | None = None  # the relative paths in `stored_settings` start here
    # The next five are JSON values copied from the steps' manifests, or empty if the step did not finish.
    inputs: list[Mapping[str, Any]] = field(default_factory=list)
    input_digests: Mapping[str, str | None] = field(default_factory=dict)  # by setting name
    ingestion_statistics: Mapping[str, Any] = field(default_factory=dict)
    totals: Mapping[str, int] = field(default_factory=dict)
    list_statistics: Mapping[str, int] = field(default_factory=dict)
    is_publishing: bool | None = None  # False for a dry run; None for a step, and in a summary of release 0.1
    publication: PublicationOutcome | None = None
    unpublished_destinations: list[DestinationId] = field(default_factory=list)  # of a failed Save task or a dry run
    comparison: Comparison | None = None
    is_forced: bool = False  # stored for a dry run only, like `max_age_violation`
    max_age_violation: str | None = None

    @property
    def settings(self) -> Settings:
        return deserialize_settings(self.stored_settings)

    @property
    def destinations(self) -> list[DestinationId]:
        if not self.publication:
            return self.unpublished_destinations
        name = self.publication.destination_name
        default_url = None if "/" in name else self.settings.db  # release 0.1 stored no URL with a table
        return [DestinationId(name, self.publication.database_url or default_url)]

    @property
    def input_paths(self) -> list[str]:
        return [file["path"] for file in self.inputs]

    def has_step(self, step_class: type) -> bool:
        return step_class.__name__ in self.steps

    def has_all_outputs(self) -> bool:
        return all(JobOutput(f"{self.workdir.path}/{step.output_name}").exists() for step in self.steps.values())

    def get_output(self, step_class: Any) -> JobOutput:
        step_name = step_class.__name__
        output_name = self.steps[step_name].output_name
        output = JobOutput(f"{self.workdir.path}/{output_name}")
        if f"-v{step_class.format_version}-" not in output_name or not output.exists():
            raise JobError(
                f"The output of {step_name} in the latest run is missing, corrupt or from another release. "
                f"Run `luigi --module grms_luigi {step_name}` with that run's settings."
            )
        return output

    def read_blocks(self, step_class: type) -> Iterator[Any]:
        from grms_luigi.mapreduce.part_file import read_parts  # it loads polars

        return read_parts(self.get_output(step_class).list_parts())

    def to_json(self) -> dict[str, object]:
        record: dict[str, object] = {
            "format": SUMMARY_FORMAT,
            "run": self.run_id,
            "task": self.task_name,
            "status": self.status.value,
            "error": self.error,
            "ended": self.ended_at,
            "published": self.publication.to_json() if self.publication else None,
            "steps": {name: step.to_json() for name, step in self.steps.items()},
        }
        if self.steps:
            record["notes"] = self.notes
        if self.working_directory:
            record["cwd"] = self.working_directory
        manifest_values = {
            "inputs": self.inputs,
            "digests": self.input_digests,
            "account": self.ingestion_statistics,
            "totals": self.totals,
            "lists": self.list_statistics,
        }
        record |= {key: value for key, value in manifest_values.items() if value}
        record["newest_purchase"] = self.newest_purchase
        if self.is_publishing is not None:
            record["publishes"] = self.is_publishing
        if self.unpublished_destinations:
            record["unpublished"] = [destination.to_json() for destination in self.unpublished_destinations]
        if self.publication or self.comparison:
            record["comparison"] = self.comparison.to_json() if self.comparison else None
        if self.is_publishing is False:
            record |= {"forced": self.is_forced, "too_old": self.max_age_violation}
        return record | {"settings": self.stored_settings}

    @classmethod
    def from_json(cls, record: Mapping[str, Any], workdir: Workdir, path: str) -> Self:
        return cls(
            workdir=workdir,
            path=path,
            run_id=record["run"],
            task_name=record["task"],
            status=RunStatus(record["status"]),
            error=record["error"],
            ended_at=record["ended"],
            stored_settings=record["settings"],
            steps={name: StepSummary.from_json(step) for name, step in record["steps"].items()},
            notes=record.get("notes", []),
            newest_purchase=record.get("newest_purchase"),
            working_directory=record.get("cwd"),
            inputs=record.get("inputs", []),
            input_digests=record.get("digests", {}),
            ingestion_statistics=record.get("account", {}),
            totals=record.get("totals", {}),
            list_statistics=record.get("lists", {}),
            is_publishing=record.get("publishes"),
            publication=PublicationOutcome.from_json(record["published"]) if record["published"] else None,
            unpublished_destinations=list(map(DestinationId.from_json, record.get("unpublished", ()))),
            comparison=Comparison.from_json(record["comparison"]) if record.get("comparison") else None,
            is_forced=record.get("forced", False),
            max_age_violation=record.get("too_old"),
        )


def read_run_summaries(workdir: Workdir) -> Iterator[RunSummary]:
    """Yield the newest summary first."""
    for entry in reversed(workdir.storage.list_entries(workdir.runs_directory)):
        record = workdir.storage.read_json(entry.path) if SUMMARY_NAME_PATTERN.fullmatch(entry.name) else None
        if record and record.get("format") == SUMMARY_FORMAT:
            yield RunSummary.from_json(record, workdir, entry.path)


def read_summaries_of_run(workdir: Workdir, run_id: str) -> list[RunSummary]:
    recent_summaries = takewhile(lambda summary: summary.run_id >= run_id, read_run_summaries(workdir))
    return [summary for summary in recent_summaries if summary.run_id == run_id]


@dataclass(frozen=True)
class RunSelection:
    """The runs in `workdir` that were for any of `destinations`, or all its runs if that is empty."""

    workdir: str
    destinations: Collection[DestinationId] = ()
    includes_steps: bool = True  # also the runs of a step alone, which have no destination

    def includes(self, destinations: Collection[DestinationId]) -> bool:
        if not destinations:
            return self.includes_steps
        return not self.destinations or any(destination in self.destinations for destination in destinations)


def find_latest_summary(
    selection: RunSelection | str, step_class: type, *, preferred_step: type | None = None
) -> RunSummary:
    """Return a summary of the last successful run of `step_class`: one that also has `preferred_step`, if any.

    A string as `selection` is a workdir, and selects all its runs.
    """
    if isinstance(selection, str):
        selection = RunSelection(selection)
    latest: RunSummary | None = None
    for summary in read_run_summaries(Workdir(selection.workdir)):
        if not selection.includes(summary.destinations):
            continue
        if latest and summary.run_id != latest.run_id:
            break
        is_preferred = preferred_step is not None and summary.has_step(preferred_step)
        if summary.status is RunStatus.SUCCEEDED and summary.has_step(step_class) and (is_preferred or not latest):
            latest = summary
    if not latest:
        raise JobError(
            f"No finished run in {selection.workdir} has {step_class.__name__}. "
            "Do `grms run` first, or name its workdir and table."
        )
    return latest
