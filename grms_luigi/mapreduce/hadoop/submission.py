"""Packaging and submission of a Hadoop Streaming job, whose records are text or blocks."""

import copy
import glob
import json
import os
import pickle
import re
import sys
import tarfile
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

import luigi

from grms_luigi.compat.contrib import NODE_SCRIPT, hadoop
from grms_luigi.compat.luigi_internals import WORKER_CALLBACKS
from grms_luigi.config.parameters import get_output_path
from grms_luigi.errors import SettingError
from grms_luigi.mapreduce.hadoop import mrrunner
from grms_luigi.mapreduce.hadoop.tracking import JobTracker
from grms_luigi.storage import get_storage
from grms_luigi.storage.hdfs.cluster_config import get_hadoop_command, get_luigi_setting, qualify_url, split_url
from grms_luigi.storage.hdfs.command import escape_glob

ENVIRONMENT_DIRECTORY = "environment"  # where a packed environment is unpacked, in a task's directory
TAGS_PROPERTY = "mapreduce.job.tags"
PHASES_BY_METHOD = {"mapper": "map", "combiner": "combiner", "reducer": "reduce"}

# These are set on every job, whatever the cluster's defaults.
PINNED_PROPERTIES = {
    "mapreduce.map.failures.maxpercent": 0,
    "mapreduce.reduce.failures.maxpercent": 0,
    "mapreduce.map.skip.maxrecords": 0,
    "mapreduce.reduce.skip.maxgroups": 0,
    "stream.non.zero.exit.is.failure": "true",
}

# Properties that determine a job's result, and why the user may not set them. The patterns cover deprecated names too.
RESERVED_PROPERTIES = {
    r"mapreduce\.job\.reduces|mapred\.reduce\.tasks": "GRMS plans the reducers. Request more with the setting threads",
    r".*partitioner.*|.*comparator.*|mapred\.output\.value\.groupfn\.class": "it would send keys to other reducers",
    r".*\.failures\.(max)?percent|mapred(uce)?\.(\w+\.)?skip\..*|.*\.(line\.)?maxlength": "a job could then lose rows",
    r"mapred(uce\.job)?\.(map|reduce|combine|(map\.?)?(in|out)put)\w*(\.?format|\.key|\.value)?\.class"
    r"|mapred\.(map\.runner\.class|(mapper|reducer)\.new-api)": "GRMS chooses the job's classes",
    r"mapred\.(in|out)put\.dir|.*\.(in|out)putdir|.*\.pathFilter\.class|mapreduce\.output\.basename|tmpfiles": (
        "GRMS chooses the job's files"
    ),
    r"stream\.(?!stderr|tmpdir|addenvironment).*|textinputformat\..*|.*\.textoutputformat\.separator": (
        "GRMS chooses how records pass to Python"
    ),
}


class _JobPickler(pickle.Pickler):
    """Pickles a task that is the value of a setting as its output path. Its class and its secrets are the user's."""

    def __init__(self, file: BinaryIO, job: luigi.Task) -> None:
        super().__init__(file)
        self._arguments = job.param_kwargs.values()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, luigi.Task) and any(value is argument for argument in self._arguments):
            return str, (get_output_path(value),)
        return NotImplemented


def detach_from_worker[JobT](job: JobT) -> JobT:
    """Return a copy of `job` without the worker's callbacks, which cannot be pickled."""
    detached_job = copy.copy(job)
    for callback_name in WORKER_CALLBACKS:
        setattr(detached_job, callback_name, None)
    return detached_job


def _exclude_compiled_code(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if "__pycache__" in member.name else member


def _archive_packages(module_names: list[str], archive_path: Path) -> None:
    """Archive each module's top-level package. Luigi's archiver would include the driver's compiled kernels."""
    packages = {sys.modules[name.partition(".")[0]] for name in module_names}
    with tarfile.open(archive_path, "w", dereference=True) as archive:
        for package in packages:
            for source_path in getattr(package, "__path__", None) or [str(package.__file__)]:
                archive.add(source_path, Path(source_path).name, filter=_exclude_compiled_code)


def write_job_files(job: luigi.Task, program: object, directory: str) -> list[Path]:
    """Write the files that `mrrunner.py` expects. `program` has `JobTask`'s `run_mapper` and related methods."""
    archive_path = Path(directory, mrrunner.PACKAGES_FILE)
    extra_module_names = [module.__name__ for module in job.extra_modules()]
    _archive_packages([__name__, type(job).__module__, *extra_module_names], archive_path)
    pickle_path = Path(directory, mrrunner.JOB_FILE)
    with pickle_path.open("wb") as file:
        _JobPickler(file, job).dump(program)
    return [NODE_SCRIPT, archive_path, pickle_path]


def _parse_properties(lines: Iterable[str]) -> dict[str, object]:
    properties: dict[str, object] = {}
    for line in filter(str.strip, lines):
        name, separator, value = line.partition("=")
        if not separator:
            raise SettingError(f"Each line of jobconfs under [hadoop] must be NAME=VALUE, not {line!r}.")
        properties[name.strip()] = value.strip()
    return properties


def _read_user_properties() -> dict[str, object]:
    properties = _parse_properties(get_luigi_setting("hadoop", "jobconfs").splitlines())
    for name in properties:
        for pattern, reason in RESERVED_PROPERTIES.items():
            if re.fullmatch(pattern, name):
                raise SettingError(f"Remove {name} from jobconfs under [hadoop]: {reason}.")
    return properties


def find_streaming_jar() -> str:
    hadoop_home = glob.escape(os.environ.get("HADOOP_HOME", ""))
    bundled_pattern = f"{hadoop_home}/share/hadoop/tools/lib/hadoop-streaming-*.jar"
    jar_path = get_luigi_setting("hadoop", "streaming_jar") or min(glob.glob(bundled_pattern), default="")
    if not os.path.isfile(jar_path):
        cause = f"There is no streaming jar at {jar_path}" if jar_path else "Hadoop's streaming jar was not found"
        raise SettingError(f"{cause}. Set streaming_jar under [hadoop] to the path of hadoop-streaming-*.jar.")
    return jar_path


def _get_node_python() -> str:
    """Return the command that starts Python on a node. By default it is the driver's, at the same path."""
    if configured_command := get_luigi_setting("hadoop", "python_executable"):
        return configured_command
    if get_luigi_setting("hadoop", "environment"):
        return f"{ENVIRONMENT_DIRECTORY}/bin/python"
    return f'"{sys.executable}"'


def check_workdir(workdir: str) -> None:
    if not get_storage(workdir).is_on_cluster:
        raise SettingError(f"With runner=hadoop the nodes cannot reach workdir={workdir}, so set it to hdfs://....")


def _format_cache_entry(name: str, path: str) -> str:
    """Return the distributed cache's URI for `path`, which is linked as `name` in a task's directory."""
    if not get_storage(path).is_on_cluster:
        return f"file://{quote(os.path.abspath(path))}#{name}"
    authority, hdfs_path = split_url(path)
    return f"hdfs://{authority}{quote(hdfs_path)}#{name}"


def _escape_input_path(path: str) -> str:
    return escape_glob(path).replace(",", r"{\,}")  # `-input` is split at commas outside braces


class StreamingRunner(hadoop.HadoopJobRunner):
    """Luigi's runner and its options, with `submit` in place of `run_job`.

    `run_job` treats paths as globs, writes to `output()` instead of `temporary_output`, and reports no progress.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(find_streaming_jar(), **options)
        self.default_properties: dict[str, object] = {}  # unlike `jobconfs`, the user's properties override these
        self.user_properties = _read_user_properties()
        self.side_files: dict[str, str] = {}  # local or HDFS paths, by their names in a task's directory
        self.required_versions: dict[str, str] = {}  # of the libraries in which the nodes must match the driver

    def submit(self, job: Any, program: object, input_paths: Sequence[str]) -> None:
        """Run `program` over the HDFS files `input_paths`, and store Hadoop's counters in `job.counters`."""
        error_directory = f"{job.scratch_directory}/errors"
        get_storage(error_directory).mkdir(error_directory)
        variables = {"GRMS_ERRORS": escape_glob(error_directory), "GRMS_VERSIONS": json.dumps(self.required_versions)}
        with tempfile.TemporaryDirectory(prefix="grms-job-") as directory:
            job_files = {path.name: str(path) for path in write_job_files(job, program, directory)}
            properties = self._merge_properties(job) | self._build_cache_properties(job, job_files | self.side_files)
            tracker = JobTracker(job, error_directory)
            properties[TAGS_PROPERTY] = f"{tracker.tag},{properties.get(TAGS_PROPERTY, '')}".rstrip(",")
            options = [("-D", f"{name}={value}") for name, value in properties.items()]
            options += [("-cmdenv", f"{name}={quote(value)}") for name, value in variables.items()]
            options += [("-inputformat", self.input_format), ("-outputformat", self.output_format)]
            options += [("-input", _escape_input_path(path)) for path in input_paths]
            options += [("-output", qualify_url(job.temporary_output.path)), *job.extra_streaming_arguments()]
            for method, phase in PHASES_BY_METHOD.items():
                if getattr(job, method) is not NotImplemented:
                    options.append((f"-{method}", f"{_get_node_python()} {NODE_SCRIPT.name} {phase}"))
            arguments = [argument for option in options if option[1] for argument in option]
            command = [*get_hadoop_command(), "jar", self.streaming_jar, *arguments, *self.streaming_args]
            job.counters = tracker.run_client(command)

    def _merge_properties(self, job: Any) -> dict[str, object]:
        with warnings.catch_warnings(action="ignore"):  # Luigi warns of every key of [hadoop] except `pool`
            properties = _parse_properties(job.jobconfs())
        properties["mapred.job.name"] = f"GRMS {job.task_family}"  # the whole cluster sees it, so it has no settings
        # Under its default scheduler, Luigi sets only a queue property that YARN ignores.
        if queue := job.pool or get_luigi_setting("hadoop", "pool"):
            properties["mapreduce.job.queuename"] = queue
        for overrides in (self.default_properties, self.user_properties, PINNED_PROPERTIES, self.jobconfs):
            for name, value in overrides.items():
                # Move it to the end: a property may have a deprecated name too, and the last one given wins.
                properties.pop(name, None)
                properties[name] = value
        return properties

    def _build_cache_properties(self, job: Any, files: Mapping[str, str]) -> dict[str, object]:
        """List the distributed cache's contents as properties, because `-files` would undo the escapes."""
        archives = [*self.archives, *job.extra_archives()]
        if environment_path := get_luigi_setting("hadoop", "environment"):
            if not get_storage(environment_path).exists(environment_path):
                raise SettingError(
                    f"environment={environment_path} under [hadoop] does not exist. Create it with scripts/pack-env."
                )
            archives.append(_format_cache_entry(ENVIRONMENT_DIRECTORY, environment_path))
        file_entries = [_format_cache_entry(name, path) for name, path in files.items()]
        properties: dict[str, object] = {"tmpfiles": ",".join(file_entries)}
        if archives:
            properties["tmparchives"] = ",".join(archives)
        return properties
