"""Traces a classic job: calls its real mapper with one line at a time, and its real reducer with one key."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from grms_luigi.classics.batch_job import BatchJob, normalize_text
from grms_luigi.classics.row_job import RowJob
from grms_luigi.classics.tasks import ClassicTask
from grms_luigi.errors import ResourceLimitError
from grms_luigi.inspection.trace.tracer import MAX_INPUT_ROWS, MAX_RECORDS, Job, RecordLimitError, Trace, trace_jobs
from grms_luigi.mapreduce.streaming.job_spec import Phase, StreamingStep, list_streaming_steps
from grms_luigi.tasks.step import Records

MAX_INPUT_MEGABYTES = 1
MAX_INPUT_BYTES = MAX_INPUT_MEGABYTES << 20


@dataclass(frozen=True)
class _InputLine:
    text: str
    mapper_arguments: list[tuple[Any, Any]]  # the (key, value) batches that the job makes of this line

    def __str__(self) -> str:
        return self.text


def trace_classic_job(task: ClassicTask) -> list[Trace]:
    if task.get_input_bytes() > MAX_INPUT_BYTES:
        raise _build_size_error(f"The input has over {MAX_INPUT_MEGABYTES} MB")
    with tempfile.TemporaryDirectory(prefix="grms-trace-") as directory:
        staged_files = task.stage_files(directory)
        job_spec = task.build_job_spec()
        if sum(Path(path).stat().st_size for path in staged_files.input_paths) > MAX_INPUT_BYTES:
            raise _build_size_error(f"Decompressed, the input has over {MAX_INPUT_MEGABYTES} MB")
        working_directory = Path(directory, "task")
        working_directory.mkdir()
        for name, path in staged_files.cache_paths.items():
            shutil.copyfile(path, working_directory / name)
        with chdir(working_directory):
            job = job_spec.create_job(*staged_files.input_paths)
            lines = _read_input_lines(job, staged_files.input_paths)
            traced_jobs = [_build_job(job, task.task_family, step) for step in list_streaming_steps(job, {})]
            try:
                return list(trace_jobs(lines, traced_jobs))
            except RecordLimitError:
                raise _build_size_error(f"The job makes over {MAX_RECORDS:,} records of this input") from None


def _build_size_error(cause: str) -> ResourceLimitError:
    return ResourceLimitError(f"{cause}, which is too much to trace. Trace a subset: head -n 30 FILE > part.txt")


def _read_input_lines(job: BatchJob, staged_paths: list[str]) -> list[tuple[str, _InputLine]]:
    """Return each input line, keyed by its file's short name."""
    content_by_path = {}
    for staged_path in staged_paths:
        source_path = job.get_source_path(staged_path)
        content_by_path[source_path] = normalize_text(source_path, Path(staged_path).read_bytes())
    if sum(len(content.splitlines()) for content in content_by_path.values()) > MAX_INPUT_ROWS:
        raise _build_size_error(f"The input has over {MAX_INPUT_ROWS} lines")
    return [
        (job.get_short_name(path), line)
        for path, content in content_by_path.items()
        for line in _split_lines(job, path, content)
    ]


def _split_lines(job: BatchJob, path: str, content: bytes) -> Iterator[_InputLine]:
    if isinstance(job, RowJob):  # it needs the whole file to detect the separator and the header
        for _, rows in job.read_mapper_input([(path, io.BytesIO(content))]):
            for row in rows.iter_slices(1):
                yield _InputLine(",".join(row.row(0)), [(None, row)])
    else:
        for line in filter(bytes.strip, content.split(b"\n")):
            yield _InputLine(line.decode(), list(job.read_mapper_input([(path, io.BytesIO(line))])))


def _build_job(job: BatchJob, name: str, step: StreamingStep) -> Job:
    return Job(
        number=step.index + 1,
        name=name,
        description=job.STEP_DESCRIPTIONS[step.index],
        input_numbers=(step.index,),
        mapper=partial(_map_record, job, step.index),
        reducer=partial(_reduce_group, job, step.index) if step.has_phase(Phase.REDUCER) else None,
        format_line=_format_line,
    )


def _map_record(job: BatchJob, step_index: int, key: str, value: Any) -> Records:
    if step_index > 0:  # later steps have the identity mapper
        return iter([(key, value)])
    return _serialize_pairs(job, job.map_pairs(value.mapper_arguments), step_index, Phase.MAPPER)


def _reduce_group(job: BatchJob, step_index: int, key: str, values: list[Any]) -> Records:
    stream = io.BytesIO("".join(f"{_format_line(key, value)}\n" for value in values).encode())
    pairs = job.reduce_pairs(job.read_reducer_input(stream, step_index), step_index)
    return _serialize_pairs(job, pairs, step_index, Phase.REDUCER)


def _serialize_pairs(job: BatchJob, pairs: Records, step_index: int, phase: Phase) -> Records:
    """Write `pairs` as the job does, and yield each written line as a key and its field or fields."""
    job.sandbox().write_pairs(pairs, step_index, phase)
    for line in job.stdout.getvalue().decode().split("\n")[:-1]:
        key, *fields = line.split("\t")
        yield key, tuple(fields) if len(fields) > 1 else fields[0]


def _format_line(key: str, value: str | tuple[str, ...]) -> str:
    return "\t".join([key, *value] if isinstance(value, tuple) else [key, value])
