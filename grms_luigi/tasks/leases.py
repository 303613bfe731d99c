"""Leases the outputs that a run needs, so that pruning keeps them."""

from dataclasses import dataclass, field

import luigi
from luigi.task import flatten

from grms_luigi.compat.luigi_internals import get_task_classes
from grms_luigi.config.settings import Settings
from grms_luigi.mapreduce.configured_task import ConfiguredTask
from grms_luigi.mapreduce.run_context import cache_per_run, get_run_context, run_context
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.runs.retention import acquire_lease
from grms_luigi.tasks.table_sources import read_excluded_users


@dataclass(frozen=True)
class _LeaseRequest:
    """The tasks of a run that make equal requests share one lease."""

    workdir: str
    output_names: frozenset[str]
    excluded_users_source: str | None
    excluded_users: list[str] = field(compare=False)
    task_name: str = field(compare=False)


def is_intermediate(task: luigi.Task | type[luigi.Task]) -> bool:
    """Return whether the task's output is a cache that may be pruned. A classic job's output is not."""
    return getattr(task, "has_intermediate_output", False)


def get_format_versions() -> dict[str, int]:
    """Return the `format_version` of every intermediate task class, by class name."""
    task_classes = filter(is_intermediate, get_task_classes())
    return {task_class.__name__: task_class.format_version for task_class in task_classes}


def lease_outputs(task: ConfiguredTask[Settings]) -> None:
    """Lease every output that this run needs in the task's workdir, and prune the expired ones."""
    prefix = f"{Workdir(task.workdir).path}/"
    with run_context() as run:
        required_tasks = _find_intermediate_tasks(frozenset([task, *run.scheduled_tasks.values()]))
        paths = [required.output().path for required in required_tasks if required.workdir == task.workdir]
        request = _LeaseRequest(
            workdir=task.workdir,
            output_names=frozenset(path.removeprefix(prefix).partition("/")[0] for path in paths),
            excluded_users_source=task.exclude_users,
            excluded_users=read_excluded_users(task.settings),
            task_name=task.task_family,
        )
        _acquire_lease_once(request)


@cache_per_run
def _acquire_lease_once(request: _LeaseRequest) -> None:
    acquire_lease(
        Workdir(request.workdir),
        set(request.output_names),
        task_name=request.task_name,
        format_versions=get_format_versions(),
        excluded_users=request.excluded_users,
    )


@cache_per_run
def _find_intermediate_tasks(scheduled_tasks: frozenset[luigi.Task]) -> set[ConfiguredTask[Settings]]:
    """Return the intermediate tasks among `scheduled_tasks` and upstream of them.

    Luigi schedules nothing upstream of a complete step, but its fingerprint and indices depend on those outputs.
    """
    intermediate_tasks = set()
    pending_tasks = list(scheduled_tasks)
    while pending_tasks:
        task = pending_tasks.pop()
        if is_intermediate(task) and task not in intermediate_tasks:
            intermediate_tasks.add(task)
            pending_tasks += flatten(task.requires())
    return intermediate_tasks


@ConfiguredTask.event_handler(luigi.Event.DEPENDENCY_PRESENT)
def _erase_users_if_root_is_complete(task: ConfiguredTask[Settings]) -> None:
    """Erase the excluded users though nothing is built: a run without `exclude-users` may have stored them since."""
    if not issubclass(task.setting_group, Settings) or not task.exclude_users:
        return
    run = get_run_context()
    # Reading the list loads polars, whose threads do not survive the fork of a second worker.
    if task.task_id == run.root_task_id and run.worker_count == 1:
        lease_outputs(task)
