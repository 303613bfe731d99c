"""The script that Hadoop Streaming starts on a node: `python mrrunner.py map|combiner|reduce`.

It replaces the script that Luigi no longer ships, so it runs any `JobTask`. It uses only the standard library and the
syntax of any Python 3, so that it can still report to the driver what a node lacks.
"""

import gc
import gzip
import hashlib
import json
import os
import pickle
import socket
import stat
import subprocess
import sys
import tarfile
import traceback
from pathlib import Path
from urllib.parse import unquote

PACKAGES_FILE = "packages.tar"
JOB_FILE = "job-instance.pickle"
PHASE_METHODS = {"map": "run_mapper", "combiner": "run_combiner", "reduce": "run_reducer"}
PYTHON_HINT = "Under [hadoop], set python_executable to a Python like the driver's, or environment to a packed one."


class VersionMismatchError(Exception):
    pass


def share_compiled_code(code_directory: Path) -> None:
    """Link each `__pycache__` of the unpacked code to a shared directory, so that a node compiles it only once."""
    cache_root = Path("/tmp/grms-compiled-" + str(os.getuid()))  # $TMPDIR is removed with the task
    try:
        cache_root.mkdir(0o700, exist_ok=True)
        status = cache_root.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
            return  # code that other accounts can write must not be run
        for directory in {source.parent for source in code_directory.rglob("*.py")}:
            sources = [(file.name, file.stat().st_mtime, file.read_bytes()) for file in sorted(directory.glob("*.py"))]
            cache_key = repr([str(directory.relative_to(code_directory)), sources])
            cache_directory = cache_root / hashlib.sha256(cache_key.encode()).hexdigest()[:32]
            cache_directory.mkdir(exist_ok=True)
            (directory / "__pycache__").symlink_to(cache_directory)
    except OSError:
        traceback.print_exc()  # the task is only slower


def unpack_packages() -> None:
    code_directory = Path("packages").absolute()
    if not code_directory.exists():  # a combiner shares its mapper's directory
        with tarfile.open(PACKAGES_FILE) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(str(code_directory))
        if "GRMS_ERRORS" in os.environ:
            share_compiled_code(code_directory)
    sys.path[:0] = [str(code_directory), os.getcwd()]
    sys.modules.setdefault("luigi.contrib.mrrunner", sys.modules[__name__])


def check_versions() -> None:
    for name, expected_version in json.loads(unquote(os.environ.get("GRMS_VERSIONS", "{}"))).items():
        version = __import__(name).__version__
        if version != expected_version:
            raise VersionMismatchError("it has " + name + " " + version + ", and the driver has " + expected_version)


def is_transient(error: "BaseException | None") -> bool:  # noqa: UP037 (an older Python evaluates it)
    """Return whether a disk or network failure is in the chain of causes of `error`."""
    if isinstance(error, OSError) and not isinstance(error, (FileNotFoundError, PermissionError, gzip.BadGzipFile)):
        return True
    return error is not None and is_transient(error.__cause__ or error.__context__)


def build_error_report(error: BaseException) -> "dict[str, object]":  # noqa: UP037
    """Describe `error` for the driver. `is_permanent` means that another attempt would fail in the same way."""
    for error_class in type(error).__mro__:
        if error_class.__module__ == "grms_luigi.errors":
            return {"is_permanent": not is_transient(error), "class": error_class.__name__, "message": str(error)}
    host = socket.gethostname()
    if isinstance(error, (VersionMismatchError, ImportError, SyntaxError)):
        interpreter = " ".join(["Python", sys.version.split()[0], "at", sys.executable, "on", host])
        message = interpreter + " cannot run the job: " + str(error) + ". " + PYTHON_HINT
        return {"is_permanent": True, "class": "JobError", "message": message}
    message = "A task failed on " + host + ":\n" + traceback.format_exc().rstrip()
    return {"is_permanent": False, "class": "JobError", "message": message}


def send_error_report(error: BaseException) -> None:
    """Write the report to HDFS, since Hadoop passes on only the exit code. The container always has Java for that."""
    path = unquote(os.environ["GRMS_ERRORS"]) + "/" + os.environ["mapreduce_task_attempt_id"]  # noqa: SIM112
    command = [os.environ["JAVA_HOME"] + "/bin/java", "-Xmx128m", "org.apache.hadoop.fs.FsShell", "-put", "-", path]
    report = json.dumps(build_error_report(error)).encode()
    subprocess.run(command, input=report, stdout=sys.stderr, env=dict(os.environ, LC_ALL="C.UTF-8"))


def main(phase: str) -> None:
    gc.set_threshold(1000000)  # importing numba allocates many objects, and no garbage
    if "GRMS_ERRORS" in os.environ:  # the container may run as YARN's own user
        os.environ.setdefault("HADOOP_USER_NAME", os.environ["mapreduce_job_user_name"])  # noqa: SIM112
    try:
        unpack_packages()
        check_versions()
        with open(JOB_FILE, "rb") as file:
            job = pickle.load(file)
        job._setup_remote()
        getattr(job, PHASE_METHODS[phase])(sys.stdin, sys.stdout)
    except BaseException as error:  # a panic in polars is not an `Exception`
        if "GRMS_ERRORS" in os.environ:
            send_error_report(error)
        raise
    gc.freeze()  # skips the collection at exit


if __name__ == "__main__":
    main(sys.argv[1])
