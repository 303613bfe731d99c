"""Prune old outputs from the workdir, and erase the users of `exclude-users` from what remains.

A run leases the outputs that it needs before it builds them. The lease protects them from a concurrent run that
prunes and, if the run dies, retains them for its retry.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from grms_luigi.mapreduce.inputs import compute_digest
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.run_context import get_run_context
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.runs.destination_id import DestinationId
from grms_luigi.runs.destinations import find_unresolved_runs, list_known_destinations
from grms_luigi.runs.recording import MAX_RUN_DURATION, list_publishing_runs, parse_process, parse_start_time
from grms_luigi.runs.summary import RUN_ID_PATTERN, RunStatus, RunSummary, read_run_summaries
from grms_luigi.storage import ProcessIdentity

RETAINED_RUN_COUNT = 3
RETAINED_SUMMARY_COUNT = 100
RETAINED_TABLE_VERSIONS = 2  # the live one, and the one that a rollback restores
# A task's class name is stored in its outputs' names. After a rename, list the released name here, or its outputs
# are never pruned and keep the data of excluded users.
RETIRED_TASK_NAMES = frozenset({"SnapshotShop"})
LEASE_NAME_PATTERN = re.compile(rf"\.(?P<run_id>{RUN_ID_PATTERN})\.claim")
SCRATCH_NAME_PATTERN = re.compile(r"grms-scratch-[0-9a-f]{32}")  # what a killed `grms evaluate` leaves on HDFS
WORD_BOUNDARY_PATTERN = re.compile(r"(?<!\w)|(?!\w)")
MASKED_SUMMARY_KEYS = ("error", "notes", "account", "comparison")  # those that may quote a row
MASK = "[excluded]"


class Lease(NamedTuple):
    path: str
    run_id: str
    output_names: set[str]
    is_active: bool


def acquire_lease(
    workdir: Workdir,
    output_names: set[str],
    *,
    task_name: str,
    format_versions: Mapping[str, int],
    excluded_users: list[str],
) -> None:
    """Add `output_names` to the current run's lease, prune the workdir, and erase `excluded_users` from it."""
    path = f"{workdir.runs_directory}/.{get_run_context().id}.claim"
    with workdir.lock(task_name):
        record = workdir.storage.read_json(path) or {}  # from the run's other workers
        leased_names = sorted(output_names.union(record.get("outputs", ())))
        workdir.storage.write_json(path, {"host": ProcessIdentity.get_current().host, "outputs": leased_names})
        prune_outputs(workdir, format_versions, excluded_users=excluded_users)
        if excluded_users:
            _erase_users(workdir, excluded_users)


def prune_outputs(
    workdir: Workdir,
    format_versions: Mapping[str, int],
    *,
    retained_run_count: int = RETAINED_RUN_COUNT,
    excluded_users: Sequence[str] = (),
) -> int:
    """Remove the outputs that no active or recent run needs, and return the bytes freed. Requires `workdir.lock`.

    `format_versions` maps the name of each prunable task to its current version. A recent run's output is removed too
    if its version is older, or if it may hold `excluded_users`.
    """
    leases = list(_read_leases(workdir))
    active_names = {name for lease in leases if lease.is_active for name in lease.output_names}
    retained_names = _prune_run_files(workdir, leases, retained_run_count)
    freed_bytes = 0
    for output in workdir.list_outputs():
        task_name, version, _ = output.name.split("-")
        is_retired = task_name in RETIRED_TASK_NAMES
        if output.name in active_names or not (is_retired or task_name in format_versions):
            continue
        is_outdated = is_retired or int(version.removeprefix("v")) < format_versions[task_name]
        if is_outdated or output.name not in retained_names or _may_hold_users(output.path, excluded_users):
            freed_bytes += sum(entry.size for entry in workdir.storage.list_entries(output.path))
            workdir.storage.remove(output.path)
    return freed_bytes


def _read_leases(workdir: Workdir) -> Iterator[Lease]:
    """Yield the newest lease first. Only the latest run of a process can be active."""
    seen_processes = set()
    for entry in reversed(workdir.storage.list_entries(workdir.runs_directory)):
        match = LEASE_NAME_PATTERN.fullmatch(entry.name)
        if match and (record := workdir.storage.read_json(entry.path)):
            run_id = match["run_id"]
            process = parse_process(run_id, record["host"])
            is_recent = datetime.now(UTC) - parse_start_time(run_id) < MAX_RUN_DURATION
            is_active = is_recent and process not in seen_processes and process.may_be_running()
            seen_processes.add(process)
            yield Lease(entry.path, run_id, set(record["outputs"]), is_active)


def _prune_run_files(workdir: Workdir, leases: list[Lease], retained_run_count: int) -> set[str]:
    """Remove old summaries and leases. Return the output names of the recent, last successful and published runs."""
    summaries = list(read_run_summaries(workdir))
    successful_run_ids = (summary.run_id for summary in summaries if summary.status is RunStatus.SUCCEEDED)
    last_successful_run_id = next(successful_run_ids, None) if retained_run_count else None
    names_by_run = defaultdict[str, set[str]](set, {lease.run_id: set(lease.output_names) for lease in leases})
    retained_names = set()
    for summary in _find_published_summaries(summaries, retained_run_count):
        retained_names |= _get_output_names(summary)
    runs = find_unresolved_runs(list_publishing_runs(workdir, summaries), list_known_destinations(workdir, summaries))
    retained_run_ids = {run.run_id for run in runs}
    retained_run_ids.update(summary.run_id for summary in _find_published_summaries(summaries, RETAINED_RUN_COUNT))
    for index, summary in enumerate(summaries):
        names_by_run[summary.run_id] |= _get_output_names(summary)
        if summary.run_id == last_successful_run_id and summary.status is RunStatus.SUCCEEDED:
            retained_names |= _get_output_names(summary)
        elif index >= RETAINED_SUMMARY_COUNT and summary.run_id not in retained_run_ids:
            workdir.storage.remove(summary.path)

    inactive_lease_paths = {lease.run_id: lease.path for lease in leases if not lease.is_active}
    retained_runs: list[set[str]] = []
    for run_id, names in sorted(names_by_run.items(), reverse=True):
        # A run whose outputs are all part of a newer run does not evict an older one.
        is_redundant = not names or any(names <= newer_names for newer_names in retained_runs)
        if not is_redundant and len(retained_runs) < retained_run_count:
            retained_runs.append(names)
        elif run_id in inactive_lease_paths:
            workdir.storage.remove(inactive_lease_paths[run_id])
    return retained_names.union(*retained_runs)


def _find_published_summaries(summaries: list[RunSummary], max_count: int) -> Iterator[RunSummary]:
    """Yield the summaries of each table's last versions, and of the last files, whose names may change every run."""
    versions_by_table = defaultdict[DestinationId, set[str | None]](set)
    files: set[DestinationId] = set()
    for summary in summaries:
        if not summary.publication:
            continue
        [destination] = summary.destinations
        if destination.kind == "file":
            if destination not in files and len(files) < max_count:
                files.add(destination)
                yield summary
            continue
        versions = versions_by_table[destination]
        if summary.publication.fingerprint not in versions and len(versions) < min(max_count, RETAINED_TABLE_VERSIONS):
            versions.add(summary.publication.fingerprint)
            yield summary


def _get_output_names(summary: RunSummary) -> set[str]:
    return {step.output_name for step in summary.steps.values()}


def _may_hold_users(output_path: str, user_ids: Sequence[str]) -> bool:
    """Return True unless `user_ids` is empty, or the output was built with exactly these users excluded."""
    if not user_ids:
        return False
    manifest = JobOutput(output_path).read_manifest()
    return manifest is None or manifest.metadata.get("without_users") != compute_digest(user_ids)


def _erase_users(workdir: Workdir, user_ids: list[str]) -> None:
    """Mask `user_ids` in the summaries, and remove the scratch directories."""
    normalized_ids = {user_id.lower().removesuffix(".0") for user_id in user_ids}
    max_id_length = max(map(len, normalized_ids))

    def mask_json(value: object) -> object:
        if isinstance(value, dict):
            kept_keys = (key for key in value if not (key.isdecimal() and key in normalized_ids))
            return {key: mask_json(value[key]) for key in kept_keys}
        if isinstance(value, list):
            return [mask_json(element) for element in value]
        return _mask_ids(value, normalized_ids, max_id_length) if isinstance(value, str) else value

    for summary in list(read_run_summaries(workdir)):
        record = workdir.storage.read_json(summary.path)  # the raw JSON, so that another release's keys survive
        masked_record = record | {key: mask_json(record[key]) for key in MASKED_SUMMARY_KEYS if key in record}
        if masked_record != record:
            workdir.storage.write_json(summary.path, masked_record)
    for entry in workdir.storage.list_entries(workdir.path):
        if SCRATCH_NAME_PATTERN.fullmatch(entry.name):
            workdir.storage.remove(entry.path)


def _mask_ids(text: str, ids: set[str], max_id_length: int) -> str:
    """Look up every substring between two word boundaries, because an id may contain spaces and punctuation."""
    boundaries = [match.start() for match in WORD_BOUNDARY_PATTERN.finditer(text)]
    for index, start in enumerate(boundaries):
        for end in reversed(boundaries[index + 1 : index + 1 + max_id_length]):
            if text[start:end].lower() in ids:
                return text[:start] + MASK + _mask_ids(text[end:], ids, max_id_length)
    return text
