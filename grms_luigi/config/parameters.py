"""The Luigi parameters of GRMS's tasks."""

from collections.abc import Mapping
from typing import Any

import luigi
from luigi.contrib.hdfs import HdfsTarget
from luigi.local_target import LocalFileSystem

from grms_luigi.config.fields import SettingGroup
from grms_luigi.config.luigi_command import set_failure_return_codes
from grms_luigi.errors import SettingError
from grms_luigi.storage import StoredTarget


def get_output_path(task: luigi.Task) -> str:
    """Return the path or URL of the task's output, in the form that `get_storage` takes."""
    target = task.output()
    if not hasattr(target, "path"):
        raise SettingError(f"An input must be one file or directory, but {task.task_family} has another output.")
    path = str(target.path)
    if not isinstance(target, HdfsTarget) or isinstance(target, StoredTarget) or isinstance(target.fs, LocalFileSystem):
        return path
    if "://" in path:
        return path.removeprefix("file://")
    if path.startswith("/"):
        return f"hdfs://{path}"
    from grms_luigi.storage.hdfs.cluster_config import get_hadoop_user

    return f"hdfs:///user/{get_hadoop_user()}/{path}"


class FlagParameter(luigi.Parameter):
    """A parameter that defines how its flag is parsed. If the requested task has one, a failure exits non-zero."""

    def get_flag_options(self) -> Mapping[str, object]:
        """Return keyword arguments for argparse's `add_argument`."""
        return {}

    def _parser_kwargs(self, param_name: str, task_name: str | None = None) -> dict[str, object]:
        # Luigi has no public hook for a flag's options. Only the requested task's flags have no `task_name`.
        if task_name is None:
            set_failure_return_codes()
        return {**super()._parser_kwargs(param_name, task_name), **self.get_flag_options()}


class SettingParameter(FlagParameter):
    """One setting of a group. If the setting is a path, its value may be the task that writes that path."""

    def __init__(self, group: type[SettingGroup], name: str) -> None:
        definition = group.get_definitions()[name]
        self.group = group
        self.name = name
        self.default = definition.default
        super().__init__(default=self.default, description=definition.description, positional=False)

    def normalize(self, value: Any) -> Any:
        if isinstance(value, luigi.Task) or (value is None and self.default is None):
            return value
        return self.group.parse_value(self.name, value)

    def serialize(self, value: Any) -> str:
        if isinstance(value, luigi.Task):
            return get_output_path(value)
        return "" if value is None else str(value)

    def get_flag_options(self) -> Mapping[str, object]:
        return {"nargs": "?", "const": "true"} if isinstance(self.default, bool) else {}
