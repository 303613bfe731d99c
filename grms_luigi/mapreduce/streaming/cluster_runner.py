"""Runs an `MRJobTask` on Hadoop, as one Streaming job for each step."""

import copy
import sys
from collections import Counter
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, TextIO

from grms_luigi.compat.contrib import hadoop
from grms_luigi.errors import SettingError
from grms_luigi.mapreduce.hadoop.submission import StreamingRunner, check_workdir
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.streaming.job_spec import JobSpec, Phase, StreamingStep, list_streaming_steps

DEFAULT_REDUCER_COUNT = 3
UNCOMPRESSED_OUTPUT_JOBCONF = {"mapreduce.output.fileoutputformat.compress": "false"}
SORT_VALUES_JOBCONF = {"stream.num.map.output.key.fields": 2, "mapreduce.partition.keypartitioner.options": "-k1,1"}
KEY_FIELD_PARTITIONER = "org.apache.hadoop.mapred.lib.KeyFieldBasedPartitioner"


@dataclass(frozen=True)
class StepProgram:
    """The object that `mrrunner.py` calls on a node."""

    job_spec: JobSpec
    step: StreamingStep

    def _setup_remote(self) -> None:
        pass

    def _run_phase(self, phase: Phase, stdin: TextIO, stdout: TextIO) -> None:
        self.job_spec.run_phase(self.step, phase, stdin.buffer, stdout.buffer, sys.stderr.buffer)

    run_mapper = partialmethod(_run_phase, Phase.MAPPER)
    run_combiner = partialmethod(_run_phase, Phase.COMBINER)
    run_reducer = partialmethod(_run_phase, Phase.REDUCER)


def _build_step_task(task: Any, step: StreamingStep, *, is_last: bool) -> Any:
    """Return a copy of `task` as `StreamingRunner` expects it: with the phases and directories of one step."""
    step_task = copy.copy(task)
    step_task.scratch_directory = f"{task.scratch_directory}/step-{step.index}"
    if not is_last:
        step_task.temporary_output = JobOutput(f"{step_task.scratch_directory}/output")
    step_task.n_reduce_tasks = step.get_reducer_count(task.settings.threads or DEFAULT_REDUCER_COUNT)
    for phase in Phase:
        setattr(step_task, phase.value, step.description.get(phase, NotImplemented))
    return step_task


def _build_step_runner(job: Any, step: StreamingStep, *, is_last: bool) -> StreamingRunner:
    jobconf: dict[str, object] = dict(UNCOMPRESSED_OUTPUT_JOBCONF)
    partitioner = job.partitioner()
    if job.sort_values() and step.has_phase(Phase.REDUCER):  # with no reducer, each output line would gain a tab
        jobconf.update(SORT_VALUES_JOBCONF)
        partitioner = partitioner or KEY_FIELD_PARTITIONER
    jobconf.update(step.jobconf)
    arguments = ["-partitioner", partitioner] if partitioner else []
    if not step.has_phase(Phase.MAPPER):
        arguments += ["-mapper", "cat"]
    return StreamingRunner(
        streaming_args=arguments,
        jobconfs=jobconf,
        input_format=job.hadoop_input_format() if step.index == 0 else None,
        output_format=job.hadoop_output_format() if is_last else None,
    )


class MRJobHadoopRunner(hadoop.JobRunner):
    def run_job(self, task: Any) -> None:
        check_workdir(task.workdir)
        job_spec = task.build_job_spec()
        job = task.job(task.job_args()) if isinstance(task.job, type) else job_spec.create_job()
        files = task.stage_files(f"{task.scratch_directory}/files")
        steps = list_streaming_steps(job, task.build_jobconf(files))
        if steps[0].has_raw_mapper or job.libjars():
            raise SettingError(
                f"{job_spec.class_name} has mapper_raw or LIBJARS, which runner=hadoop does not support. "
                "Use mrjob's own -r hadoop."
            )
        input_paths = files.input_paths
        counters = Counter[str]()
        for step in steps:
            step_task = _build_step_task(task, step, is_last=step is steps[-1])
            runner = _build_step_runner(job, step, is_last=step is steps[-1])
            runner.side_files = files.cache_paths
            runner.submit(step_task, StepProgram(job_spec, step), input_paths)
            input_paths = [step_task.temporary_output.path]
            counters.update(step_task.counters)
        task.counters = dict(counters)
