"""`grms doctor`: it takes the flags of `grms run`, and checks the task that they would run."""

import argparse
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from grms_luigi import ingestion
from grms_luigi.cli.run import add_destination_arguments, create_save_task
from grms_luigi.config.settings import Settings
from grms_luigi.errors import GrmsError, StorageError, describe_system_error
from grms_luigi.ingestion.settings import IngestionSettings, RequiredColumns
from grms_luigi.mapreduce.hadoop.submission import check_workdir, find_streaming_jar
from grms_luigi.mapreduce.run_context import cache_per_run, run_context
from grms_luigi.mapreduce.task import InputPendingError, get_upstream_tasks
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.storage import get_storage, get_workdir_storage, to_absolute_path
from grms_luigi.storage.hdfs.cluster_config import split_url
from grms_luigi.tasks.save import SaveToFile
from grms_luigi.tasks.save_task import PENDING_FINGERPRINT, SaveTask
from grms_luigi.tasks.snapshots import get_purchases_task

UNLIMITED_SPLIT_BYTES = 1 << 40

add_arguments = add_destination_arguments


class Checklist:
    """Runs checks and prints a line for each. A check returns its details, or raises an error."""

    def __init__(self) -> None:
        self.failed_names: set[str] = set()
        self._printed_lines: set[str] = set()

    def run_check(self, name: str, check: Callable[[], str], prerequisites: Sequence[str] = ()) -> None:
        failed_prerequisites = [other for other in prerequisites if other in self.failed_names]
        if failed_prerequisites:
            self._report_result(name, "skipped", f"requires the {failed_prerequisites[0]} check to pass")
            return
        try:
            details = check()
        except (GrmsError, OSError) as error:
            self._report_result(name, "FAILED", describe_system_error(error) or str(error))
        else:
            self._report_result(name, "ok", details)

    def _report_result(self, name: str, verdict: str, details: str) -> None:
        if verdict != "ok":
            self.failed_names.add(name)
        line = f"{verdict:8}{name:15}{details}"
        if line not in self._printed_lines:  # the tables mostly share their settings
            print(line, flush=True)
            self._printed_lines.add(line)


def run_command(arguments: argparse.Namespace, overrides: Mapping[str, object]) -> None:
    checklist = Checklist()
    with run_context():
        task = create_save_task(arguments, overrides)
        for member in task.get_members():
            settings = member.settings
            input_prerequisites = _list_storage_checks(settings.purchases or "")
            workdir_prerequisites = _list_storage_checks(settings.workdir)
            if input_prerequisites or workdir_prerequisites:
                checklist.run_check("NameNode", partial(_check_namenode, settings))
            checklist.run_check("input", partial(_check_input, member), input_prerequisites)
            checklist.run_check("workdir", partial(_check_workdir, settings), workdir_prerequisites)
        name = "output" if isinstance(task, SaveToFile) else "database"
        checklist.run_check(name, partial(_check_destinations, task, has_input="input" not in checklist.failed_names))
        if any(member.exclude_users for member in task.get_members()):
            checklist.run_check("erasure", partial(_check_erasure, task), ["workdir"])
        hadoop_settings = [member.settings for member in task.get_members() if member.runner == "hadoop"]
        if hadoop_settings:
            checklist.run_check("streaming jar", find_streaming_jar)
            checklist.run_check(
                "nodes' Python", partial(_check_nodes, hadoop_settings[0]), ["workdir", "streaming jar"]
            )
    if checklist.failed_names:
        sys.exit(1)


def _list_storage_checks(path: str) -> list[str]:
    return ["NameNode"] if get_storage(path).is_on_cluster else []


def _check_namenode(settings: Settings) -> str:
    paths = [path for path in (settings.workdir, settings.purchases) if path and get_storage(path).is_on_cluster]
    root_urls = sorted({f"hdfs://{split_url(path)[0]}/" for path in paths})
    try:
        for root_url in root_urls:
            get_storage(root_url).stat(root_url)
    except OSError as error:
        raise StorageError(f"{error} Start HDFS, or correct its address in the path or under [hdfs].") from error
    return ", ".join(root_urls)


def _check_input(task: SaveTask) -> str:
    get_purchases_task(task)  # raises if no input is configured
    for step in get_upstream_tasks(task):
        with suppress(InputPendingError):
            step.get_fingerprint_inputs()  # reads every file that the step depends on
    return _check_purchases(task.settings.extract_group(IngestionSettings), task.settings.required_columns)


@cache_per_run
def _check_purchases(settings: IngestionSettings, required_columns: RequiredColumns) -> str:
    path = str(settings.purchases)
    with ingestion.open_source(settings, required_columns) as source:
        if not settings.query and not get_storage(path).is_local:  # reading it all could take as long as a run
            row_count = sum(split.estimated_row_count for split in source.plan_splits(UNLIMITED_SPLIT_BYTES))
            return f"{path}, about {row_count:,} rows"
        statistics = ingestion.IngestionStatistics.merge(batch.statistics for batch in source.read_batches())
    statistics.validate(settings)
    return f"{path}, {statistics.row_count:,} rows"


@contextmanager
def _create_test_directory(settings: Settings) -> Iterator[str]:
    """Yield a directory in the workdir that no run uses, and then leave the workdir as it was."""
    workdir_path = to_absolute_path(settings.workdir)
    storage = get_workdir_storage(workdir_path)
    workdir_existed = storage.exists(workdir_path)
    directory = f"{workdir_path}/.grms-doctor-{uuid.uuid4().hex}"
    storage.make_private(directory)
    try:
        yield directory
    finally:
        storage.remove(directory)
        if not workdir_existed:
            with suppress(OSError):  # a run has started to use it
                storage.remove(workdir_path, recursive=False)


def _check_workdir(settings: Settings) -> str:
    if settings.runner == "hadoop":
        check_workdir(settings.workdir)
    workdir = Workdir(settings.workdir)
    try:
        workdir.storage.list_entries(workdir.runs_directory)  # fails if another account owns it
        with _create_test_directory(settings) as directory:
            workdir.storage.write_json(f"{directory}/test", True)
            workdir.storage.map_file(f"{directory}/test")
    except OSError as error:
        raise StorageError(
            f"Cannot use workdir={settings.workdir} ({error.strerror or error}). Set workdir to a writable directory."
        ) from error
    return workdir.path


def _check_destinations(task: SaveTask, *, has_input: bool) -> str:
    destinations = {member: member.build_destination(PENDING_FINGERPRINT) for member in task.get_members()}
    if has_input:
        task.check_destinations()
    else:
        for destination in destinations.values():
            destination.check_writable()
    if isinstance(task, SaveToFile):
        return to_absolute_path(task.path)
    return "; ".join(f"{member.db}, table {destination.name}" for member, destination in destinations.items())


def _check_erasure(task: SaveTask) -> str:
    task.check_erasure(only_privileges=False)
    return "rows can be deleted from every known table and file"


def _check_nodes(settings: Settings) -> str:
    from grms_luigi.mapreduce.node_probe import NodeProbe  # it loads polars

    with _create_test_directory(settings) as directory:
        return NodeProbe(workdir=directory, runner="hadoop", memory=settings.memory).describe_node()
