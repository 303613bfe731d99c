"""Running a task graph in this process, with errors raised instead of logged."""

import luigi
from luigi.scheduler import Scheduler
from luigi.worker import Worker

from grms_luigi.compat.luigi_internals import disable_luigi_logging
from grms_luigi.errors import JobError
from grms_luigi.mapreduce.run_context import start_run


def _raise_scheduling_error(task: luigi.Task) -> None:
    """Repeat the scheduler's calls, because Luigi keeps only the text of an error in `complete()`."""
    if not task.complete():
        for dependency in task.deps():
            _raise_scheduling_error(dependency)


def build_task(task: luigi.Task) -> str:
    """Run `task` and its dependencies, and return the run id. Raise the first error that a task raised."""
    errors: list[BaseException] = []

    def record_failure(_: luigi.Task, error: BaseException) -> None:
        errors.append(error)

    luigi.Task.event_handler(luigi.Event.FAILURE)(record_failure)
    try:
        with disable_luigi_logging():
            scheduler = Scheduler(prune_on_get_work=True, record_task_history=False)
            worker = Worker(scheduler, no_install_shutdown_handler=True, keep_alive=False)
            with worker, start_run(worker, task) as context:
                if not worker.add(task):
                    _raise_scheduling_error(task)
                worker.run()
                if errors:
                    raise errors[0]
                if task.task_id not in scheduler.task_list("DONE", ""):
                    raise JobError(f"{task} did not run, because a dependency is missing.")
                return context.id
    finally:
        luigi.Task.remove_event_handler(luigi.Event.FAILURE, record_failure)
