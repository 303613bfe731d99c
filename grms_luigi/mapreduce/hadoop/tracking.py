"""Tracking of a submitted job through the output of Hadoop's client.

Luigi's tracker shows no progress, cannot stop a job early, and looks for errors on web pages that YARN does not have.
"""

import logging
import re
import signal
import subprocess
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from grms_luigi import errors
from grms_luigi.errors import GrmsError, JobError
from grms_luigi.mapreduce.hadoop.mrrunner import PYTHON_HINT
from grms_luigi.storage import get_storage
from grms_luigi.storage.hdfs.cluster_config import get_hadoop_command

logger = logging.getLogger("grms")

YARN_TIMEOUT_SECONDS = 120
ACTIVE_STATES = "NEW,NEW_SAVING,SUBMITTED,ACCEPTED,RUNNING"
MAX_REPORTED_LINES = 20
_ROUTINE_LINE = re.compile(
    r"^\s|^$| (INFO|WARN) (?!.*(failed|killed) with state)|^packageJobJar|^Streaming Command", re.IGNORECASE
)


class AttemptsExhaustedError(JobError):
    """A Hadoop task failed in all its attempts, for a reason that may be transient."""


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, which kills the job. Luigi would treat an exit as a failure, and run the next task."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _raise_if_permanent(report: Mapping[str, Any] | None) -> None:
    """Raise the error in a report of `mrrunner.build_error_report`, if another attempt would not help."""
    if report and report["is_permanent"]:
        error_class: type[GrmsError] = getattr(errors, report["class"])
        raise error_class(report["message"])


def _run_yarn_application(*arguments: str) -> str:
    """Return the output of `yarn application`. It has its own session, so that a second Ctrl-C does not reach it."""
    command = [str(Path(get_hadoop_command()[0]).with_name("yarn")), "application", *arguments]
    return subprocess.check_output(
        command, stderr=subprocess.DEVNULL, errors="replace", timeout=YARN_TIMEOUT_SECONDS, start_new_session=True
    )


class JobTracker:
    """`error_directory` is where `mrrunner.py` writes a report of each failed attempt, on HDFS."""

    def __init__(self, job: Any, error_directory: str) -> None:
        self._job = job
        self._error_directory = error_directory
        self._storage = get_storage(error_directory)
        # YARN finds the job by this tag. The client prints the job's id only if it logs at INFO.
        self.tag = f"grms-{uuid.uuid4().hex}"
        self._has_ended = False
        self._tracking_url = ""
        self._counters: dict[str, int] = {}
        self._error_lines: list[str] = []

    def run_client(self, command: list[str]) -> dict[str, int]:
        """Run Hadoop's client, and return the job's counters. However this method ends, the job has ended too."""
        try:
            client = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise JobError(f"Cannot run {command[0]} ({error.strerror}). Set command under [hadoop].") from error
        assert client.stdout
        with _interrupt_on_sigterm(), client:
            try:
                for line in client.stdout:
                    self._handle_line(line.rstrip())
                if client.wait() != 0:
                    self._raise_failure()
            except BaseException:
                client.terminate()
                client.stdout.read()  # until the client exits, it may still submit the job
                if not self._has_ended:
                    self._kill_application()
                raise
        return self._counters

    def _handle_line(self, line: str) -> None:
        logger.debug("%s", line)
        if re.search(r"Job job_\w+ (completed successfully|failed with state)", line):
            self._has_ended = True
        if match := re.search(r"map (\d+)% reduce (\d+)%", line):
            self._report_progress(map_percent=int(match[1]), reduce_percent=int(match[2]))
        elif match := re.search(r"url to track the job: (\S+)", line):
            self._tracking_url = match[1]
            self._job.report_progress("waiting for YARN")
            if getattr(self._job, "set_tracking_url", None):  # None outside a worker
                self._job.set_tracking_url(self._tracking_url)
        elif match := re.fullmatch(r"\t\t(.+)=(\d+)", line):
            self._counters[match[1]] = int(match[2])
        elif match := re.search(r"Task Id : (\w+), Status : FAILED", line):
            _raise_if_permanent(self._storage.read_json(f"{self._error_directory}/{match[1]}"))
        elif match := re.search(r'Cannot run program "(.*?)"', line):
            raise JobError(f"A node cannot run {match[1]}. {PYTHON_HINT}")
        elif not _ROUTINE_LINE.search(line) and line not in self._error_lines:
            self._error_lines.append(line)

    def _report_progress(self, map_percent: int, reduce_percent: int) -> None:
        if self._job.reducer is NotImplemented:
            self._job.report_progress(f"map {map_percent}%", map_percent / 100)
        else:
            fraction = (map_percent + reduce_percent) / 200
            self._job.report_progress(f"map {map_percent}%, reduce {reduce_percent}%", fraction)

    def _raise_failure(self) -> None:
        entries = self._storage.list_entries(self._error_directory)
        report_paths = [entry.path for entry in entries if entry.name[-1].isdecimal()]
        # The task that failed the job is the one with the highest attempt number.
        last_path = max(report_paths, key=lambda path: int(path.rpartition("_")[2]), default=None)
        report = self._storage.read_json(last_path) if last_path else None
        _raise_if_permanent(report)
        heading = f"{self._job.task_family} failed on Hadoop. {self._tracking_url}".rstrip()
        details = [report["message"]] if report else self._error_lines[-MAX_REPORTED_LINES:]
        message = "\n".join([heading, *details])
        if any("Task failed task_" in line for line in self._error_lines):
            raise AttemptsExhaustedError(message)
        raise JobError(message)

    def _kill_application(self) -> None:
        try:
            listing = _run_yarn_application("-list", "-appStates", ACTIVE_STATES, "-appTags", self.tag)
            for application_id in re.findall(r"^\s*(application_\w+)", listing, re.MULTILINE):
                _run_yarn_application("-kill", application_id)
        except OSError, subprocess.SubprocessError:
            logger.warning("The job may still be running. To find it: yarn application -list -appTags %s", self.tag)
