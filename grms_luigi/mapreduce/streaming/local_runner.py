"""Runs an `MRJobTask` on this machine: split the input, map and sort on every core, merge and reduce on every core.

mrjob's own local runners pass every input line through Python to split it, and start an interpreter for each task,
which takes longer than the classic jobs themselves.
"""

import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import as_completed
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from grms_luigi.compat.contrib import hadoop
from grms_luigi.errors import GrmsError, JobError
from grms_luigi.mapreduce.resources import ResourceBudget
from grms_luigi.mapreduce.streaming.external_sort import (
    IO_BUFFER_BYTES,
    FileSplit,
    group_small_files,
    open_merged,
    partition_runs,
    sort_into_runs,
    split_files,
)
from grms_luigi.mapreduce.streaming.job_spec import (
    INSIDE_JOB_VARIABLE,
    MAX_BATCH_BYTES_JOBCONF,
    JobSpec,
    Phase,
    StreamingStep,
    list_streaming_steps,
)
from grms_luigi.mapreduce.streaming.staging import StagedFiles, copy_file
from grms_luigi.storage import get_storage

MIN_BATCH_BYTES = 1 << 16
MAX_SORT_BYTES = 32 << 20  # beyond this, merging from disk costs little
MEMORY_BYTES_PER_INPUT_BYTE = 10  # as Python objects or as a frame, short lines take several times their size


def _start_parent_watchdog(wait_for_parent: Callable[[], object]) -> None:
    """Exit when `wait_for_parent` returns, so that no process outlives a killed Luigi process."""

    def exit_after_parent() -> None:
        wait_for_parent()
        os._exit(1)

    threading.Thread(target=exit_after_parent, daemon=True).start()


def _initialize_worker(job_directory: Path, cache_paths: Mapping[str, str]) -> None:
    """Make this process a worker, in its own directory that holds the distributed cache."""
    _start_parent_watchdog(multiprocessing.parent_process().join)  # type: ignore[union-attr]
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_DFL)  # Luigi's process reports the interruption
    os.dup2(2, 1)  # a job's stray print must not mix with the results on stdout
    os.environ.update({"POLARS_MAX_THREADS": "1", INSIDE_JOB_VARIABLE: "1"})
    gc.freeze()  # otherwise the collector would traverse, and so copy, every object inherited by a fork
    gc.set_threshold(1_000_000)  # a mapper that combines retains its objects, so cycle detection finds nothing
    bytes(30 << 20)  # after freeing this, glibc reuses one batch's memory for the next, which saves page faults

    worker_directory = job_directory / f"worker-{os.getpid()}"
    worker_directory.mkdir()
    for name, path in cache_paths.items():
        try:
            (worker_directory / name).symlink_to(path, os.path.isdir(path))
        except OSError:  # on Windows a symlink needs a privilege
            copy_path = shutil.copytree if os.path.isdir(path) else shutil.copyfile
            copy_path(path, worker_directory / name)
    sys.path[:] = [*map(os.path.abspath, sys.path), str(worker_directory)]
    os.chdir(worker_directory)


def _call_with_picklable_errors[T](function: Callable[..., T], *arguments: object) -> T:
    """Convert any failure to a class of `grms_luigi.errors`. The job's own exception may not survive pickling."""
    try:
        return function(*arguments)
    except GrmsError as error:
        error_class = next(base for base in type(error).__mro__ if base.__module__ == GrmsError.__module__)
        raise error_class(str(error)) from None
    except OSError as error:
        raise JobError(str(error)) from None
    except BaseException:  # a polars panic is not an `Exception`
        raise JobError("The job failed:\n" + traceback.format_exc().rstrip()) from None


@contextmanager
def _export_jobconf(jobconf: Mapping[str, object]) -> Iterator[None]:
    """Set the environment variables that Hadoop Streaming sets, which `jobconf_from_env` reads."""
    from mrjob.compat import translate_jobconf_for_all_versions

    variables = {
        alias.replace(".", "_"): str(value)
        for name, value in jobconf.items()
        for alias in translate_jobconf_for_all_versions(name)
    }
    os.environ.update(variables)
    yield
    for name in variables:
        os.environ.pop(name, None)


@dataclass(frozen=True)
class LocalWorker:
    """The calls that run in a worker process. The `run_*` methods return the paths of the files that they wrote."""

    job_directory: Path
    job_spec: JobSpec
    sort_bytes: int  # the size of the lines to hold in memory at once

    def list_steps(self, jobconf: Mapping[str, str]) -> list[StreamingStep]:
        return list_streaming_steps(self.job_spec.create_job(), jobconf)

    def run_mapper(self, step: StreamingStep, task_index: int, splits: list[FileSplit]) -> list[str]:
        """Run a mapper and its combiner, and sort the output if a reducer follows."""
        first_split = splits[0]
        paths = []
        if step.has_raw_mapper:
            paths = [first_split.path, first_split.path]  # the arguments of `mapper_raw`: a path and a URI
        elif len(splits) > 1:
            paths = [split.path for split in splits]
        split_jobconf = {
            "mapreduce.map.input.file": f"file://{first_split.path}",
            "mapreduce.map.input.start": first_split.start,
            "mapreduce.map.input.length": first_split.length,
        }
        with _export_jobconf(split_jobconf):
            output_path = self._run_task(step, Phase.MAPPER, task_index, first_split.open(), *paths)
            if step.has_phase(Phase.COMBINER):
                runs = [FileSplit.from_file(path) for path in self.run_sort(output_path)]
                output_path = self._run_task(step, Phase.COMBINER, task_index, open_merged(runs, self.sort_bytes))
        return self.run_sort(output_path) if step.has_phase(Phase.REDUCER) else [output_path]

    def run_sort(self, path: str) -> list[str]:
        return sort_into_runs(path, self.sort_bytes)

    def run_reducer(self, step: StreamingStep, task_index: int, splits: list[FileSplit]) -> list[str]:
        return [self._run_task(step, Phase.REDUCER, task_index, open_merged(splits, self.sort_bytes // 4))]

    def _run_task(self, step: StreamingStep, phase: Phase, task_index: int, source: BinaryIO, *paths: str) -> str:
        output_path = f"{self.job_directory}/{step.index}-{phase}-{task_index}"
        is_map = str(phase == Phase.MAPPER).lower()
        with (
            _export_jobconf({**step.jobconf, "mapreduce.task.partition": task_index, "mapreduce.task.ismap": is_map}),
            source,
            open(output_path, "wb", IO_BUFFER_BYTES) as sink,
            open(f"{self.job_directory}/{os.getpid()}.log", "ab") as log,
        ):
            self.job_spec.run_phase(step, phase, source, sink, log, *paths)
        return output_path

    def collect_counters(self) -> dict[str, int]:
        """Sum the counters in every worker's log, and copy the other log lines to stderr."""
        from mrjob.parse import parse_mr_job_stderr

        counters = Counter[str]()
        for log_path in sorted(self.job_directory.glob("*.log")):
            log = parse_mr_job_stderr(log_path.read_bytes())
            sys.stderr.writelines(log["other"])
            for group in log["counters"].values():
                counters.update(group)
        sys.stderr.flush()
        return dict(counters)


class JobResult(NamedTuple):
    part_paths: list[str]
    counters: dict[str, int]


def _build_exit_error(exit_code: int) -> JobError:
    status = 128 - exit_code if exit_code < 0 else exit_code  # a signal, as a shell reports it
    return JobError(f"A process of the job exited with status {status}. If it ran out of memory, lower threads.")


@dataclass
class JobDriver:
    job_directory: Path
    job_spec: JobSpec
    files: StagedFiles
    jobconf: dict[str, str]
    budget: ResourceBudget
    start_method: str

    def run(self) -> JobResult:
        """Run every step in a pool of worker processes. The first failure kills them all."""
        unrelated_processes = set(multiprocessing.active_children())
        worker_processes = set()
        pool = ProcessPoolExecutor(
            self.budget.thread_count,
            multiprocessing.get_context(self.start_method),
            _initialize_worker,
            (self.job_directory, self.files.cache_paths),
        )

        def call_in_parallel(function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> list[Any]:
            futures = [pool.submit(_call_with_picklable_errors, function, *arguments) for arguments in calls]
            worker_processes.update(set(multiprocessing.active_children()) - unrelated_processes)
            for future in as_completed(futures):
                future.result()
            return [future.result() for future in futures]

        try:
            return self._run_steps(call_in_parallel)
        except BrokenProcessPool:
            pool.shutdown()
            # The pool sends SIGTERM to the workers that did not fail.
            exit_codes = {process.exitcode or 0 for process in worker_processes} - {0, -signal.SIGTERM}
            raise _build_exit_error(min(exit_codes, default=-signal.SIGTERM)) from None
        except BaseException:
            for process in worker_processes:
                process.kill()
            raise
        finally:
            pool.shutdown()

    def _run_steps(self, call_in_parallel: Callable[..., list[Any]]) -> JobResult:
        process_count = self.budget.thread_count
        batch_bytes = max(self.budget.call_bytes // MEMORY_BYTES_PER_INPUT_BYTE, MIN_BATCH_BYTES)
        worker = LocalWorker(self.job_directory, self.job_spec, min(batch_bytes, MAX_SORT_BYTES))
        jobconf = self.jobconf | {MAX_BATCH_BYTES_JOBCONF: str(batch_bytes)}
        # Every worker lists the steps, so that they all import the job at the same time.
        steps = call_in_parallel(worker.list_steps, [(jobconf,)] * process_count)[0]

        def run_tasks(function: Callable[..., list[str]], calls: Iterable[tuple[Any, ...]]) -> list[str]:
            return list(chain.from_iterable(call_in_parallel(function, calls)))

        paths = self.files.input_paths
        for step in steps:
            if step.has_phase(Phase.MAPPER):
                paths = run_tasks(partial(worker.run_mapper, step), enumerate(self._assign_splits(step, paths)))
            else:
                paths = run_tasks(worker.run_sort, [(path,) for path in paths])
            if step.has_phase(Phase.REDUCER):
                run_paths = paths
                partitions = partition_runs(run_paths, step.get_reducer_count(process_count))
                paths = run_tasks(partial(worker.run_reducer, step), enumerate(partitions))
                for path in run_paths:
                    os.remove(path)
        return JobResult(paths, call_in_parallel(worker.collect_counters, [()])[0])

    def _assign_splits(self, step: StreamingStep, paths: list[str]) -> list[list[FileSplit]]:
        """Return the input splits of each mapper."""
        if step.has_raw_mapper:
            return [[FileSplit.from_file(path)] for path in paths]
        splits = split_files(paths, self.budget.thread_count)
        if step.takes_many_files:
            return group_small_files(splits, self.budget.thread_count)
        return [[split] for split in splits]


def _select_start_method() -> str:
    """Fork on Linux, unless the program chose spawn. Python's default, forkserver, imports GRMS in every worker."""
    if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn":
        return "fork"
    return "spawn"


def _can_fork_workers(task: Any, start_method: str) -> bool:
    # A fork of a process that has used polars hangs, and a user's job may import any similar library.
    is_fork_safe = "polars" not in sys.modules and not task.find_source_paths()
    return start_method == "fork" and is_fork_safe and not multiprocessing.current_process().daemon


def _run_in_subprocess(driver: JobDriver) -> JobResult:
    """Run `driver` in a new process, where it is safe to fork or spawn. A spawn here would rerun the user's script."""
    (driver.job_directory / "driver.pickle").write_bytes(pickle.dumps(driver))
    command = [sys.executable, "-P", "-m", JobDriver.__module__, str(driver.job_directory)]
    variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), INSIDE_JOB_VARIABLE: "1"}
    # The subprocess exits when its stdin closes, so it cannot outlive this process.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, env=os.environ | variables) as process:
        if exit_code := process.wait():
            raise _build_exit_error(exit_code)
    result = pickle.loads((driver.job_directory / "result.pickle").read_bytes())
    if isinstance(result, GrmsError):
        raise result
    return result


def _run_pickled_driver(job_directory: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Luigi's process reports the interruption
    _start_parent_watchdog(partial(os.read, os.dup(0), 1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, a process that inherits a pipe being read does not start
    try:
        result = pickle.loads((job_directory / "driver.pickle").read_bytes()).run()
    except GrmsError as error:
        result = error
    (job_directory / "result.pickle").write_bytes(pickle.dumps(result))


class MRJobLocalRunner(hadoop.JobRunner):
    def run_job(self, task: Any) -> None:
        storage = get_storage(task.scratch_directory)
        parent_directory = task.scratch_directory if storage.is_local else None
        start_method = _select_start_method()
        with tempfile.TemporaryDirectory(prefix="grms-job-", dir=parent_directory) as job_directory:
            files = task.stage_files(job_directory)
            job_spec = task.build_job_spec()
            jobconf = task.build_jobconf(files)
            driver = JobDriver(Path(job_directory), job_spec, files, jobconf, task.budget, start_method)
            task.report_progress("running")
            result = driver.run() if _can_fork_workers(task, start_method) else _run_in_subprocess(driver)
            task.counters = result.counters

            storage.mkdir(task.temporary_output.path)
            for index, part_path in enumerate(result.part_paths):
                output_path = f"{task.temporary_output.path}/part-{index:05}"
                if storage.is_local:
                    os.rename(part_path, output_path)
                else:
                    with storage.open_writer(output_path) as sink:
                        copy_file(part_path, sink)


if __name__ == "__main__":
    _run_pickled_driver(Path(sys.argv[1]))
