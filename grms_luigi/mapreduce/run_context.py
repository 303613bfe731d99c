"""The state of one run. Luigi has no such concept, but GRMS must inspect its input exactly once in each run.

Once per process would be stale in a program that builds twice. Once per call would let a file that arrives during the
run change every step's output path. A run is therefore the lifetime of one Luigi worker.
"""

import os
import pickle
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import wraps
from multiprocessing.reduction import register
from typing import Any
from weakref import WeakKeyDictionary

import luigi
from luigi.worker import TaskStatusReporter, Worker

from grms_luigi.compat.luigi_internals import find_calling_worker, get_root_task_id, get_scheduled_tasks
from grms_luigi.databases.url import extracted_passwords


def _generate_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{os.getpid()}"


@dataclass
class RunContext:
    root_task_id: str | None = None  # of the requested task
    scheduled_tasks: dict[str, luigi.Task] = field(default_factory=dict)
    worker_count: int = 1  # how many tasks may run concurrently
    id: str = field(default_factory=_generate_run_id)
    # By task id, the checks that must pass before the task starts, so that a run that cannot publish does no work.
    preflight_dependencies: dict[str, list[luigi.Task]] = field(default_factory=dict)
    completed_task_ids: set[str] = field(default_factory=set)  # of tasks that have no output
    cached_results: dict[Hashable, Any] = field(default_factory=dict)  # only for `cache_per_run`


_contexts_by_worker: WeakKeyDictionary[Worker, RunContext] = WeakKeyDictionary()
_active_context: ContextVar[RunContext | None] = ContextVar("run_context", default=None)


def get_run_context() -> RunContext:
    """Return the enclosing run's context, else the calling worker's, else a new one."""
    if context := _active_context.get():
        return context
    worker = find_calling_worker()
    if worker is None:
        return RunContext()
    if worker not in _contexts_by_worker:
        worker_count = max(1, worker.worker_processes)
        _contexts_by_worker[worker] = RunContext(get_root_task_id(worker), get_scheduled_tasks(worker), worker_count)
    return _contexts_by_worker[worker]


@contextmanager
def _activate_context(context: RunContext) -> Iterator[RunContext]:
    token = _active_context.set(context)
    try:
        yield context
    finally:
        _active_context.reset(token)


def run_context() -> AbstractContextManager[RunContext]:
    """Make everything in the `with` block part of one run, even if no worker is calling."""
    return _activate_context(get_run_context())


def start_run(worker: Worker, root_task: luigi.Task) -> AbstractContextManager[RunContext]:
    """Start the run of `worker`. It continues an enclosing `run_context()` that has no worker yet."""
    context = _active_context.get()
    if context is None or context.root_task_id:
        context = RunContext()
    scheduled_tasks = get_scheduled_tasks(worker)
    return _activate_context(replace(context, root_task_id=root_task.task_id, scheduled_tasks=scheduled_tasks))


def _get_cache_key(argument: Any) -> Hashable:
    """Identify a task by its id, because it stores its hash, which differs in a spawned process."""
    return argument.task_id if isinstance(argument, luigi.Task) else argument


def cache_per_run[**P, ResultT](function: Callable[P, ResultT]) -> Callable[P, ResultT]:
    """Call `function` at most once per run for each combination of its hashable arguments. Errors are not cached."""
    function_name = f"{function.__module__}.{function.__qualname__}"

    @wraps(function)
    def call_once(*args: P.args, **kwargs: P.kwargs) -> ResultT:
        key = (function_name, tuple(kwargs), *map(_get_cache_key, (*args, *kwargs.values())))
        with run_context() as context:
            if key not in context.cached_results:
                context.cached_results[key] = function(*args, **kwargs)
            return context.cached_results[key]

    return call_once


def _filter_picklable[KeyT, ValueT](entries: dict[KeyT, ValueT]) -> dict[KeyT, ValueT]:
    """Drop the entries that cannot be pickled: a user's task that never runs need not be picklable."""
    picklable_entries = {}
    for key, value in entries.items():
        with suppress(pickle.PicklingError, TypeError, AttributeError):
            pickle.dumps((key, value))
            picklable_entries[key] = value
    return picklable_entries


def _unpickle_reporter(context: RunContext, passwords: dict[str, str]) -> TaskStatusReporter:
    _active_context.set(context)
    extracted_passwords.update(passwords)
    return TaskStatusReporter.__new__(TaskStatusReporter)


def _pickle_reporter(reporter: TaskStatusReporter) -> Any:
    """Attach the context to the reporter that Luigi sends to every task process: a spawned one inherits nothing."""
    context = get_run_context()
    if not context.cached_results:  # the run has no task of GRMS
        return reporter.__reduce_ex__(2)
    picklable_context = replace(
        context,
        scheduled_tasks=_filter_picklable(context.scheduled_tasks),
        preflight_dependencies=_filter_picklable(context.preflight_dependencies),
        cached_results=_filter_picklable(context.cached_results),
    )
    return _unpickle_reporter, (picklable_context, extracted_passwords), vars(reporter)


register(TaskStatusReporter, _pickle_reporter)
