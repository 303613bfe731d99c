"""A `JobTask` whose output path is a fingerprint of all its inputs, so that an existing output is up to date."""

import re
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

import luigi
from luigi.task import flatten

from grms_luigi.compat.contrib import hadoop
from grms_luigi.errors import SettingError
from grms_luigi.mapreduce.block_job import JobPlan, MapInput
from grms_luigi.mapreduce.configured_task import ConfiguredTask
from grms_luigi.mapreduce.inputs import compute_digest
from grms_luigi.mapreduce.manifest import JobOutput, Manifest
from grms_luigi.mapreduce.resources import ResourceBudget, RunnerSettings, get_min_memory_bytes
from grms_luigi.mapreduce.run_context import cache_per_run, get_run_context, run_context
from grms_luigi.mapreduce.workdir import Workdir

MAX_CONCURRENT_JOBS = 4  # few graphs have more jobs that are independent of each other
_CORRUPT_BLOCK_ERROR = re.compile(r"checksum|BlockMissing|could not obtain block", re.IGNORECASE)  # Hadoop's words


class InputPendingError(Exception):
    """An upstream task has yet to write the input, so the input has no fingerprint."""


class MapReduceTask[SettingsT: RunnerSettings = RunnerSettings, PlanT: JobPlan = JobPlan](
    ConfiguredTask[SettingsT], hadoop.JobTask
):
    """A job whose runner writes `part-*` files into `temporary_output`.

    A subclass either implements `BlockJob` or overrides `job_runner()`.
    """

    format_version: ClassVar[int] = 1  # raise it when the parts change their structure or meaning
    has_text_parts: ClassVar[bool] = True  # if not, `render_text()` gives the output's text form
    is_auxiliary = False
    has_cheap_reducer = False

    # These are set while the job runs.
    plan: PlanT
    budget: ResourceBudget
    temporary_output: JobOutput  # does not exist when the runner starts, as Hadoop requires
    scratch_directory: str  # in the workdir, for the runner's own files; removed after the job
    counters: dict[str, int] | None = None  # Hadoop's, for the manifest

    @abstractmethod
    def get_fingerprint_inputs(self) -> object:
        """Return, as JSON values, what determines the output besides the required jobs: settings and file digests."""

    def prepare_workdir(self) -> None:
        """Create the workdir, and remove what dead runs left in it."""
        with Workdir(self.workdir).lock(self.task_family):
            pass

    def init_local(self) -> PlanT:
        return cast(PlanT, JobPlan())

    def get_map_inputs(self) -> Sequence[MapInput]:
        """Return the input of each map task."""
        raise NotImplementedError

    def validate_output(self) -> None:
        """Check `temporary_output` after the runner has finished. An error discards it."""

    def build_metadata(self) -> Mapping[str, object]:
        """Return this task's own JSON values for the manifest of `temporary_output`."""
        return {}

    def get_index_version(self) -> str | None:
        """Identify how this job assigns the indices that other jobs' outputs store in place of ids."""
        return None

    def get_index_dependencies(self) -> Sequence[MapReduceTask[Any, Any]]:
        """Return the jobs that assign the indices in this job's output.

        If such a job's output is lost and rebuilt with another index version, this job's output becomes invalid.
        """
        return []

    def render_text(self) -> Iterator[bytes]:
        raise NotImplementedError

    @cache_per_run
    def compute_fingerprint(self) -> str:
        required_jobs = [task for task in flatten(self.requires()) if isinstance(task, MapReduceTask)]
        upstream = [job.compute_fingerprint() for job in required_jobs]
        return compute_digest([type(self).__name__, self.format_version, self.get_fingerprint_inputs(), upstream])

    def output(self) -> JobOutput:
        try:
            fingerprint = self.compute_fingerprint()
        except InputPendingError:
            fingerprint = "pending"
        path = Workdir(self.workdir).get_output_path(type(self).__name__, self.format_version, fingerprint)
        return JobOutput(path, render_text=None if self.has_text_parts else self.render_text)

    def complete(self) -> bool:
        with run_context(), Workdir(self.workdir).translate_errors(self.task_family):
            return self.output().exists()

    def job_runner(self) -> Any:
        if self.runner == "hadoop":
            from grms_luigi.mapreduce.hadoop.runner import HadoopRunner

            return HadoopRunner()
        from grms_luigi.mapreduce.embedded_runner import EmbeddedRunner

        return EmbeddedRunner()

    def run(self) -> None:
        with run_context():
            self.prepare_workdir()
            with Workdir(self.workdir).lock_output(self.output().path, self.task_family) as scratch_directory:
                self.scratch_directory = scratch_directory
                # Another run may have built it during the wait for the lock, or the input may have proved unchanged.
                if not self.complete():
                    self._build_output()

    def _compute_budget(self) -> ResourceBudget:
        """Divide this machine's memory among the jobs that Luigi's workers may run concurrently."""
        budget = ResourceBudget.from_settings(self.settings)
        if self.runner == "hadoop":
            return budget
        job_count = min(get_run_context().worker_count, MAX_CONCURRENT_JOBS)
        min_bytes = job_count * get_min_memory_bytes()
        if self.memory and budget.memory_bytes < min_bytes:
            raise SettingError(
                f"memory={self.memory} is too small for {job_count} concurrent tasks, which each load the libraries. "
                f"Set memory to at least {min_bytes >> 20}M, or lower --workers."
            )
        return replace(budget, memory_bytes=budget.memory_bytes // job_count)

    def _build_output(self) -> None:
        self.compute_fingerprint()  # raises if the input is pending, so that nothing is stored under "pending"
        start_time = time.perf_counter()
        output = self.output()
        self.budget = self._compute_budget()
        self.temporary_output = JobOutput(f"{self.scratch_directory}/output", is_temporary=True)
        self.report_progress("starting")

        self.plan = self.init_local() or cast(PlanT, JobPlan())  # a user's override may return None, as Luigi's does
        self.n_reduce_tasks = self.plan.reducer_count  # Luigi's `jobconfs()` reads it
        if not self.plan.is_skipped:
            self.job_runner().run_job(self)
        self.validate_output()

        output.fs.make_private(self.temporary_output.path)
        self.temporary_output.write_manifest(self._build_manifest(start_time))
        output.remove()  # it may exist and be corrupt
        output.fs.move(self.temporary_output.path, output.path)
        self.report_progress("done", 1)

    def _build_manifest(self, start_time: float) -> Manifest:
        metadata = self.build_metadata()
        index_outputs = [job.output() for job in self.get_index_dependencies()]
        return Manifest(
            run_id=get_run_context().id,
            seconds=round(time.perf_counter() - start_time, 3),
            index_version=self.get_index_version(),
            index_dependencies={output.name: output.read_index_version() for output in index_outputs},
            counters=self.counters or {},
            metadata=metadata,
        )


def get_upstream_tasks(task: luigi.Task) -> list[MapReduceTask[Any, Any]]:
    """Return the jobs that `task` requires, directly or through other jobs, in topological order."""
    jobs_by_id: dict[str, MapReduceTask[Any, Any]] = {}

    def visit_requirements(dependent_task: luigi.Task) -> None:
        for job in flatten(dependent_task.requires()):
            if isinstance(job, MapReduceTask) and job.task_id not in jobs_by_id:
                visit_requirements(job)
                jobs_by_id[job.task_id] = job

    visit_requirements(task)
    return list(jobs_by_id.values())


@ConfiguredTask.event_handler(luigi.Event.FAILURE)
def _discard_corrupt_outputs(task: luigi.Task, error: BaseException) -> None:
    """Remove unreadable upstream outputs, so that the next run rebuilds them. HDFS finds corruption only on a read."""
    if not _CORRUPT_BLOCK_ERROR.search(str(error)):
        return
    for job in get_upstream_tasks(task):
        output = job.output()
        if not output.fs.is_local and output.read_manifest():
            output.discard_if_unreadable()
