"""A picklable description of an `MRJob`: its class, arguments, steps, cached files and source files."""

import ast
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, BinaryIO, Self

from grms_luigi.compat.mrjob_internals import get_task_arguments
from grms_luigi.errors import JobError, SettingError

INSIDE_JOB_VARIABLE = "GRMS_INSIDE_A_JOB"  # set in the environment of the local runner's processes
MAX_BATCH_BYTES_JOBCONF = "grms.largest.batch.bytes"


class Phase(StrEnum):
    MAPPER = "mapper"
    COMBINER = "combiner"
    REDUCER = "reducer"


@dataclass(frozen=True)
class StreamingStep:
    """One step of an `MRJob`: a map, a shuffle and a reduce."""

    index: int
    description: Mapping[str, Any]  # mrjob's own format, with a key for each phase that the step has
    jobconf: Mapping[str, Any]
    takes_many_files: bool  # one mapper may receive several files as arguments

    def has_phase(self, phase: Phase) -> bool:
        return phase in self.description

    @property
    def has_raw_mapper(self) -> bool:
        return bool(self.description.get("input_manifest"))

    def get_reducer_count(self, default: int) -> int:
        return int(self.jobconf.get("mapreduce.job.reduces") or self.jobconf.get("mapred.reduce.tasks") or default)


def list_streaming_steps(job: Any, jobconf: Mapping[str, str]) -> list[StreamingStep]:
    descriptions = [step.description(index) for index, step in enumerate(job.steps())]
    if {description["type"] for description in descriptions} != {"streaming"}:
        raise JobError(f"{type(job).__name__} must have mapper or reducer steps, and no jar or Spark step.")
    steps = []
    for index, description in enumerate(descriptions):
        step_jobconf = job.jobconf() | jobconf | description.get("jobconf", {})
        opens_input_files = index == 0 and description.get(Phase.MAPPER) == {"type": "script"}  # no shell filter
        takes_many_files = opens_input_files and getattr(job, "TAKES_MANY_FILES", False)
        steps.append(StreamingStep(index, description, step_jobconf, takes_many_files))
    return steps


@contextmanager
def _pipe_through_command(command: str, source: BinaryIO) -> Iterator[Any]:
    with tempfile.TemporaryFile(dir=".") as stdin, tempfile.TemporaryFile(dir=".") as stdout:
        shutil.copyfileobj(source, stdin)
        stdin.seek(0)
        status = subprocess.run(command, shell=True, stdin=stdin, stdout=stdout).returncode
        grep_matched_nothing = status == 1 and "grep" in command
        if status and not grep_matched_nothing:
            raise JobError(f"The command {command!r} failed with status {status}.")
        stdout.seek(0)
        yield stdout


@dataclass(frozen=True)
class JobSpec:
    module_name: str
    class_name: str
    arguments: list[str]  # a file argument is its name in the distributed cache
    cache_paths: dict[str, str]  # the files and directories of the distributed cache, by their names there

    @classmethod
    def from_job(cls, job: Any) -> Self:
        if job.archives():
            raise SettingError(f"{type(job).__name__} has ARCHIVES. Extract them, and list the directories in DIRS.")
        if any(getattr(job.options, name) for name in ("args", "jobconf", "cmdenv", "upload_files", "upload_dirs")):
            raise SettingError(
                "job_args() may return only the job's own flags. Use input_paths(), JOBCONF, FILES or DIRS otherwise."
            )
        cache_paths: dict[str, str] = {}

        def add_cache_path(path: str, name: str | None) -> str:
            name = name or Path(path).name
            if cache_paths.setdefault(name, path) != path:
                raise SettingError(
                    f"{cache_paths[name]} and {path} would both be {name} in a task's directory. Add #NAME to one."
                )
            return name

        for upload in (*job.files(), *job.dirs()):
            path, _, name = upload.partition("#")
            add_cache_path(path, name)
        arguments = [
            argument if isinstance(argument, str) else add_cache_path(argument["path"], argument["name"])
            for argument in get_task_arguments(job)
        ]
        return cls(get_module_name(type(job)), type(job).__name__, arguments, cache_paths)

    def create_job(self, *extra_arguments: str) -> Any:
        job_class = getattr(import_module(self.module_name), self.class_name)
        return job_class([*self.arguments, *extra_arguments])

    def run_phase(
        self, step: StreamingStep, phase: Phase, source: BinaryIO, sink: BinaryIO, log: BinaryIO, *paths: str
    ) -> None:
        """Run one mapper, combiner or reducer task. It reads `paths` if there are any, and otherwise `source`."""

        def run_script(stdin: BinaryIO) -> None:
            self.create_job(f"--step-num={step.index}", f"--{phase}", *paths).sandbox(stdin, sink, log).execute()

        description = step.description[phase]
        if description.get("command"):
            with _pipe_through_command(description["command"], source) as output:
                shutil.copyfileobj(output, sink)
        elif description.get("pre_filter"):
            with _pipe_through_command(description["pre_filter"], source) as output:
                run_script(output)
        else:
            run_script(source)
        sink.flush()


def get_module_name(job_class: type) -> str:
    """Return the module name under which another process can import `job_class`."""
    module = sys.modules[job_class.__module__]
    if not getattr(module, "__file__", None) or getattr(module, job_class.__name__, None) is not job_class:
        raise JobError(f"Define {job_class.__name__} at the top level of a file, so that its tasks can import it.")
    return module.__spec__.name if module.__spec__ else Path(str(module.__file__)).stem


def _list_imported_names(module_name: str, path: Path) -> Iterator[str]:
    package = module_name if path.name == "__init__.py" else module_name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                base_name = resolve_name("." * node.level + (node.module or ""), package)
                yield base_name
                yield from (f"{base_name}.{alias.name}" for alias in node.names)


def _find_module_path(module_name: str, roots: Sequence[Path]) -> Path | None:
    stem = module_name.replace(".", "/")
    paths = (root / (stem + suffix) for root in roots for suffix in (".py", "/__init__.py"))
    return next(filter(Path.is_file, paths), None)


def find_user_modules(job_class: type) -> dict[str, Path]:
    """Return the source path of the job's module and of each user module that it imports, but not of libraries."""
    job_module = get_module_name(job_class)
    job_path = Path(str(sys.modules[job_class.__module__].__file__)).absolute()
    job_root = job_path.parents[job_module.count(".") + (job_path.name == "__init__.py")]
    library_roots = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    user_roots = [Path(root) for root in sys.path if not root.startswith(library_roots) and "site-packages" not in root]
    roots_by_package = {"grms_luigi": [], job_module.partition(".")[0]: [job_root]}

    module_paths = {job_module: job_path}
    queue = [job_module]
    for module_name in queue:
        for imported_name in _list_imported_names(module_name, module_paths[module_name]):
            roots = roots_by_package.get(imported_name.partition(".")[0], user_roots)
            if imported_name not in module_paths and (path := _find_module_path(imported_name, roots)):
                module_paths[imported_name] = path
                queue.append(imported_name)
    return module_paths
