"""The base of every task of GRMS: a Luigi task whose parameters are a group of settings."""

import argparse
import hashlib
import multiprocessing
import os
from collections.abc import Container
from functools import lru_cache
from typing import Any, ClassVar, cast

import luigi
from luigi.parameter import ParameterVisibility
from luigi.worker import TaskProcess

from grms_luigi.compat.luigi_internals import add_parameter, get_task_classes, get_task_flag, resolve_parameter_values
from grms_luigi.config import sections
from grms_luigi.config.fields import SettingGroup, format_setting_name
from grms_luigi.config.files import check_config_files
from grms_luigi.config.parameters import SettingParameter, get_output_path
from grms_luigi.config.sections import SHARED_SECTION
from grms_luigi.errors import describe_failure
from grms_luigi.mapreduce.resources import RunnerSettings
from grms_luigi.mapreduce.run_context import cache_per_run, get_run_context

__all__ = ["ConfiguredTask", "TaskGroup", "get_grms_task_classes", "get_output_path"]

type ParameterList = list[tuple[str, luigi.Parameter]]

_parameters_by_class: dict[type, ParameterList] = {}


def _is_grms_class(task_class: type) -> bool:
    return task_class.__module__.partition(".")[0] == "grms_luigi"


def _compute_process_token() -> str:
    """Return a token for task ids, which is the same in a worker's process and its task processes, and in no other.

    luigid gives a task id to one worker at a time, even a dead one. But equal parameters may name other files in
    another directory or on another host. Runs that do share an output wait for its lock, which ends with its holder.
    """
    process = multiprocessing.current_process()
    parent = multiprocessing.parent_process()
    worker_pid = parent.pid if parent and isinstance(process, TaskProcess) else os.getpid()
    # The random `authkey` is inherited by child processes, and distinguishes hosts and reused pids.
    return hashlib.sha256(process.authkey + str(worker_pid).encode()).hexdigest()[:8]


@lru_cache(maxsize=1)
def _collect_user_task_names(class_count: int) -> set[str]:
    return {task_class.__name__ for task_class in get_task_classes()[:class_count] if not _is_grms_class(task_class)}


def _get_user_task_names() -> set[str]:
    """Return the names of the task classes outside GRMS. It is cached, since Luigi asks hundreds of times in a run."""
    return _collect_user_task_names(len(get_task_classes()))


def get_grms_task_classes() -> dict[str, type[ConfiguredTask[Any]]]:
    return {
        task_class.__name__: task_class
        for task_class in get_task_classes()
        if _is_grms_class(task_class) and issubclass(task_class, ConfiguredTask)
    }


@cache_per_run
def _check_config() -> None:
    """Validate the config files and the shared sections, where a key is an error only if no task defines it."""
    check_config_files()
    grms_classes = get_grms_task_classes()
    shared_sections = {section for task_class in grms_classes.values() for section in task_class.shared_sections}
    groups = {task_class.setting_group for task_class in get_task_classes() if issubclass(task_class, ConfiguredTask)}
    setting_names = {name for group in groups for name in group.get_definitions()}
    sections.check_sections([*grms_classes, *shared_sections], _get_user_task_names(), setting_names)
    for section in shared_sections:
        sections.check_section_keys(section, setting_names)


class ConfiguredTask[SettingsT: SettingGroup = RunnerSettings](luigi.Task):
    """Each setting of `setting_group` is a parameter.

    An argument or flag overrides the task's own config section, which overrides `shared_sections`, last to first.
    """

    setting_group: ClassVar[type[SettingGroup]] = RunnerSettings
    shared_sections: ClassVar[tuple[str, ...]] = (SHARED_SECTION,)
    task_id: str
    _cached_settings: SettingsT | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in cls.setting_group.get_definitions():
            if not hasattr(cls, name):
                add_parameter(cls, name, SettingParameter(cls.setting_group, name))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Luigi would put the values of the first three parameters between the name and the hash.
        parameter_hash = self.task_id.rpartition("_")[2]
        self.task_id = f"{self.task_family}_{parameter_hash}_{_compute_process_token()}"

    @classmethod
    def get_task_namespace(cls) -> str:
        """Namespace a task of GRMS as `grms.NAME` only if a user's task has the same name."""
        if not _is_grms_class(cls):
            return super().get_task_namespace()
        return SHARED_SECTION if cls.__name__ in _get_user_task_names() else ""

    @classmethod
    def get_params(cls) -> ParameterList:
        """Cache Luigi's search of the class, except for a user's class, to which a decorator may add parameters."""
        if not _is_grms_class(cls) or cls not in _parameters_by_class:
            _parameters_by_class[cls] = super().get_params()
        return _parameters_by_class[cls]

    @classmethod
    def get_own_section(cls) -> str:
        """Prefer [grms.NAME]: the `grms` command does not import the user's task that caused the namespace."""
        namespaced_section = f"{SHARED_SECTION}.{cls.__name__}"
        if _is_grms_class(cls) and sections.has_section(namespaced_section):
            return namespaced_section
        return cls.get_task_family()

    @classmethod
    def get_param_values(cls, params: ParameterList, args: Any, kwargs: dict[str, object]) -> Any:
        # Luigi's `config_path` would warn of deprecation, ignore unknown keys and print an invalid value.
        _check_config()
        own_section = cls.get_own_section()
        sections.check_section_keys(own_section, {*dict(params), *getattr(cls, "ignore_unconsumed", ())})
        section_names = [own_section, *reversed(cls.shared_sections)]
        if any(map(sections.has_section, section_names)):
            section_names.append("DEFAULT")
        values = cls.get_flag_values() | kwargs
        for section in section_names:
            values |= cls.read_section_values(section, overridden_names=values)
        defaults = {name: parameter.default for name, parameter in params if isinstance(parameter, SettingParameter)}
        return resolve_parameter_values(cls.get_task_family(), params, args, defaults | values)

    @classmethod
    def get_flag_values(cls) -> dict[str, object]:
        """Return the settings that were given to `luigi` as `--Task-setting`."""
        task_family = cls.get_task_family()
        values = {name: get_task_flag(task_family, name) for name in cls.setting_group.get_definitions()}
        return {name: value for name, value in values.items() if value}

    @classmethod
    def read_section_values(cls, section: str, overridden_names: Container[str] = ()) -> dict[str, object]:
        """Return this task's settings in a section of Luigi's config, validated."""
        return {
            name: cls.setting_group.parse_value(name, sections.read_value(section, key))
            for name, key in sections.get_section_keys(section).items()
            if name in cls.setting_group.get_definitions() and name not in overridden_names
        }

    def _get_setting_arguments(self) -> dict[str, object]:
        values = {name: getattr(self, name) for name in self.setting_group.get_definitions()}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def settings(self) -> SettingsT:
        """The parameters' values, with each task among them replaced by its output path."""
        if self._cached_settings is not None:
            return self._cached_settings
        values = self._get_setting_arguments()
        paths = {name: get_output_path(value) for name, value in values.items() if isinstance(value, luigi.Task)}
        settings = cast(SettingsT, self.setting_group(**values | paths))
        if not paths:  # another task's output path may change between runs
            self._cached_settings = settings
        return settings

    @cache_per_run
    def clone_as[TaskT: luigi.Task](self, task_class: type[TaskT], **overrides: object) -> TaskT:
        """Return a `task_class` with this task's settings. It is cached, since Luigi's instance lookup is slow."""
        defaults = vars(self.setting_group())
        return task_class(**defaults | self._get_setting_arguments() | overrides)

    def deps(self) -> list[luigi.Task]:
        return super().deps() + get_run_context().preflight_dependencies.get(self.task_id, [])

    def on_failure(self, exception: BaseException) -> str:
        return describe_failure(exception)

    def report_progress(self, status: str, fraction: float = 0.0) -> None:
        """Send the status and the completed fraction of the task to luigid and to any progress bar."""
        if getattr(self, "set_status_message", None):  # None outside a worker
            self.set_status_message(status)
            self.set_progress_percentage(round(100 * fraction))
        self.trigger_event(luigi.Event.PROGRESS, self, status, fraction)

    def is_parameter_shown(self, name: str) -> bool:
        value = self.param_kwargs[name]
        definition = self.setting_group.get_definitions().get(name)
        return value is not None and (definition is None or value != definition.default)

    def _get_param_visibilities(self) -> dict[str, int]:
        # luigid would label the task with all of its several dozen parameters. Luigi has no public hook for this.
        hidden_names = [name for name in self.param_kwargs if not self.is_parameter_shown(name)]
        return super()._get_param_visibilities() | dict.fromkeys(hidden_names, ParameterVisibility.HIDDEN.serialize())

    def __repr__(self) -> str:
        arguments = [
            f"{format_setting_name(name)}={text}"
            for name, text in self.to_str_params().items()
            if self.is_parameter_shown(name)
        ]
        return f"{self.get_task_family()}({', '.join(arguments)})"


class TaskGroup[SettingsT: SettingGroup](ConfiguredTask[SettingsT]):
    """Represents several tasks. It passes on only the settings that it was given, so each member keeps its defaults."""

    given = luigi.ListParameter(default=(), positional=False, description=argparse.SUPPRESS)  # those settings' names

    @classmethod
    def get_param_values(cls, params: ParameterList, args: Any, kwargs: dict[str, object]) -> Any:
        names = {*kwargs, *cls.get_flag_values(), *sections.get_section_keys(cls.get_own_section())}
        setting_names = names.intersection(cls.setting_group.get_definitions())
        return super().get_param_values(params, args, {"given": sorted(setting_names), **kwargs})

    def clone(self, cls: Any = None, **kwargs: Any) -> Any:
        if cls is None:
            setting_names = kwargs.keys() & self.setting_group.get_definitions().keys()
            kwargs.setdefault("given", sorted(setting_names.union(self.given)))
        return super().clone(cls, **kwargs)

    def build_member[TaskT: ConfiguredTask[Any]](self, task_class: type[TaskT]) -> TaskT:
        """Build one member. Its own section overrides even the group's flags, since a flag cannot name one member."""
        group_values = {name: getattr(self, name) for name in self.given}
        section_values = task_class.read_section_values(task_class.get_own_section())
        return task_class(**group_values | section_values | task_class.get_flag_values())

    def is_parameter_shown(self, name: str) -> bool:
        return name != "given" and super().is_parameter_shown(name)
