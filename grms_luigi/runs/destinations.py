"""The tables and files that a workdir's runs have published to, and the failures that still affect them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from grms_luigi.mapreduce.inputs import compute_digest
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.publishing.file_destination import get_metadata_path, list_published_files
from grms_luigi.runs.destination_id import DestinationId
from grms_luigi.runs.history import History, get_series_key
from grms_luigi.runs.recording import PublishingRun, read_start_markers
from grms_luigi.runs.summary import RunStatus, RunSummary, read_run_summaries

TABLE_RECORD_SUFFIX = ".table"


def _get_table_record_path(workdir: Workdir, table: DestinationId) -> str:
    return f"{workdir.runs_directory}/.{compute_digest([table.name, table.location])}{TABLE_RECORD_SUFFIX}"


def register_table(workdir: Workdir, table: DestinationId) -> None:
    """Record `table` before it is loaded, since a run may be killed between the swap and its summary."""
    workdir.write_run_file(_get_table_record_path(workdir, table), table.to_json())


def list_known_destinations(workdir: Workdir, summaries: Iterable[RunSummary]) -> list[DestinationId]:
    """Return everything that may have been published. Earlier releases recorded a table only in `summaries`."""
    entries = workdir.storage.list_entries(workdir.runs_directory)
    records = (workdir.storage.read_json(entry.path) for entry in entries if entry.name.endswith(TABLE_RECORD_SUFFIX))
    destinations = [DestinationId.from_json(record) for record in records if record]
    destinations += [DestinationId(metadata.path) for metadata in list_published_files(workdir.path)]
    for summary in summaries:
        if summary.publication and not summary.publication.not_applicable_reason:
            destinations += summary.destinations
    return sorted(set(destinations), key=str)


def find_unresolved_runs(runs: Iterable[PublishingRun], known: Collection[DestinationId]) -> Iterator[PublishingRun]:
    """Yield each failed or killed run that is the last one for a destination, with only those as pending.

    A destination that is not `known` may be a mistyped one, so any later success of the same kind supersedes it.
    """
    later_destinations: set[DestinationId] = set()
    published_kinds: set[str] = set()
    for index, run in enumerate(run for run in runs if run.status is not RunStatus.RUNNING):
        pending = [
            destination
            for destination in run.pending_destinations
            if destination not in later_destinations
            and (destination in known or destination.kind not in published_kinds)
        ]
        if run.status is not RunStatus.SUCCEEDED and (pending or index == 0):
            yield replace(run, pending_destinations=pending)
        later_destinations.update(run.destinations)
        published_kinds.update(destination.kind for destination in run.published_destinations)


def unregister_destinations(workdir: Workdir, destinations: set[DestinationId]) -> None:
    """Remove the workdir's records of `destinations`, and leave the tables and files themselves."""
    paths = [summary.path for summary in read_run_summaries(workdir) if destinations & set(summary.destinations)]
    paths += [marker.path for marker in read_start_markers(workdir) if destinations & set(marker.destinations)]
    for destination in destinations:
        if destination.database_url:
            paths.append(_get_table_record_path(workdir, destination))
        else:
            paths.append(get_metadata_path(workdir.path, destination.name))
    for path in paths:
        workdir.storage.remove(path)
    remaining = list_known_destinations(workdir, read_run_summaries(workdir))
    History(workdir).remove_series(set(map(get_series_key, destinations)) - set(map(get_series_key, remaining)))
