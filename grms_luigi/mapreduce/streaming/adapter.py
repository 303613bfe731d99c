"""The adapter that makes an `MRJob` a Luigi task."""

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar

from luigi.task import flatten

from grms_luigi.config.parameters import FlagParameter
from grms_luigi.errors import JobError, SettingError
from grms_luigi.mapreduce.configured_task import get_output_path
from grms_luigi.mapreduce.inputs import InputSnapshot, snapshot_inputs
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.streaming.job_spec import INSIDE_JOB_VARIABLE, JobSpec, find_user_modules, get_module_name
from grms_luigi.mapreduce.streaming.staging import (
    Copier,
    StagedFiles,
    copy_file,
    stage_job_files,
    translate_missing_input,
)
from grms_luigi.mapreduce.task import InputPendingError, MapReduceTask
from grms_luigi.storage import FileEntry, get_storage


class PathsParameter(FlagParameter):
    """Files, directories and globs: one, several, or a JSON list."""

    def parse(self, value: str | list[str]) -> tuple[str, ...]:
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        return self.normalize(value)

    def normalize(self, value: Any) -> tuple[str, ...]:
        if isinstance(value, str) and value.startswith("["):
            with suppress(ValueError):  # a glob can also start with "["
                value = json.loads(value)
        paths = [value] if isinstance(value, str | os.PathLike) else value
        return tuple(str(path) for path in paths if path != "")

    def serialize(self, value: tuple[str, ...]) -> str:
        return json.dumps(value, ensure_ascii=False)

    def get_flag_options(self) -> dict[str, str]:
        return {"nargs": "+"}  # the shell expands an unquoted glob


def snapshot_path(path: str) -> InputSnapshot:
    with translate_missing_input(path):
        return snapshot_inputs(path)


class MRJobTask(MapReduceTask):
    """Runs the `MRJob` class `job` over the outputs of the tasks that it requires, or else over `paths`."""

    job: ClassVar[Any]
    paths = PathsParameter(default=(), description="input files, directories or globs, local, hdfs:// or s3://")

    def input_paths(self) -> list[str]:
        return [get_output_path(task) for task in flatten(self.requires())] or list(self.paths)

    def job_args(self) -> list[str]:
        """Return the job's own flags, as on its command line."""
        return []

    def build_job_spec(self) -> JobSpec:
        return JobSpec.from_job(self.job(self.job_args()))

    def find_source_paths(self) -> dict[str, str]:
        """Return the source files that determine the output, by module name."""
        return {module_name: str(path) for module_name, path in find_user_modules(self.job).items()}

    def select_copier(self, file: FileEntry) -> Copier:
        """Return the function that copies `file` for the job, converting it if necessary."""
        return copy_file

    def build_jobconf(self, files: StagedFiles) -> dict[str, str]:
        """Return what every mapper must know about the whole input."""
        return {}

    def _snapshot_text_inputs(self) -> list[InputSnapshot]:
        if not all(task.complete() for task in flatten(self.requires())):
            raise InputPendingError
        paths = self.input_paths()
        if not paths:
            raise SettingError(f"{self.task_family} has no input. Pass --paths.")
        binary_paths = [output.path for output in self._list_binary_inputs()]
        return [snapshot_path(path) for path in paths if path not in binary_paths]

    def _list_binary_inputs(self) -> list[JobOutput]:
        """Return the inputs that are outputs of recommender steps. The job reads their text form."""
        outputs = (task.output() for task in flatten(self.requires()) if isinstance(task, MapReduceTask))
        return [output for output in outputs if not output.is_text and output.path in self.input_paths()]

    def _snapshot_side_inputs(self) -> dict[str, InputSnapshot]:
        paths = self.build_job_spec().cache_paths | self.find_source_paths()
        return {name: snapshot_path(path) for name, path in paths.items()}

    def get_fingerprint_inputs(self) -> object:
        # A mapper can read its file's path, so the path counts as well as the content.
        snapshots = self._snapshot_text_inputs()
        inputs = [[snapshot.digest, *(file.path for file in snapshot.files)] for snapshot in snapshots]
        job_spec = self.build_job_spec()
        side_digests = {name: snapshot.digest for name, snapshot in self._snapshot_side_inputs().items()}
        binary_names = [output.name for output in self._list_binary_inputs()]
        return [job_spec.class_name, job_spec.arguments, inputs, binary_names, side_digests]

    def validate_output(self) -> None:
        for snapshot in (*self._snapshot_text_inputs(), *self._snapshot_side_inputs().values()):
            snapshot.check_unchanged()

    def get_input_bytes(self) -> int:
        return sum(file.size for snapshot in self._snapshot_text_inputs() for file in snapshot.files)

    def stage_files(self, directory: str) -> StagedFiles:
        """Return the job's files, with a copy in `directory` of each one that its tasks cannot read directly."""
        storage = get_storage(directory)
        files = {file.path: file for snapshot in self._snapshot_text_inputs() for file in snapshot.files}
        for output in self._list_binary_inputs():
            text_path = f"{directory}/{output.name}.txt"
            with storage.open_writer(text_path) as sink:
                sink.writelines(output.read_chunks())
            files[text_path] = storage.require_entry(text_path)
        return stage_job_files(list(files.values()), self.build_job_spec().cache_paths, directory, self.select_copier)

    def extra_modules(self) -> list[ModuleType]:
        modules = []
        for name in {module_name.partition(".")[0] for module_name in self.find_source_paths()}:
            is_job_module = name == get_module_name(self.job)  # it may be loaded as `__main__`
            modules.append(sys.modules[self.job.__module__] if is_job_module else import_module(name))
        return modules

    def run(self) -> None:
        if INSIDE_JOB_VARIABLE in os.environ:  # it would deadlock on the lock that its parent process holds
            raise JobError(
                'The job\'s file starts Luigi when it is imported. Put that under if __name__ == "__main__".'
            )
        super().run()

    def job_runner(self) -> Any:
        if self.runner == "hadoop":
            from grms_luigi.mapreduce.streaming.cluster_runner import MRJobHadoopRunner

            return MRJobHadoopRunner()
        from grms_luigi.mapreduce.streaming.local_runner import MRJobLocalRunner

        return MRJobLocalRunner()
