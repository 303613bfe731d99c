"""What GRMS needs from Luigi 3.6 to 3.8 that it does not make public. setup.cfg bounds its version."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import luigi
from luigi.cmdline_parser import CmdlineParser
from luigi.configuration import LuigiTomlParser, get_config
from luigi.parameter import MissingParameterException
from luigi.task_register import Register
from luigi.worker import TaskProcess, Worker

WORKER_CALLBACKS = tuple(TaskProcess.forward_reporter_attributes.values())  # what a worker sets on a running task


def get_task_classes() -> list[Any]:
    """Return every task class so far. The public list asks each class for its namespace, which calls this."""
    return Register._reg


def add_parameter(task_class: type, name: str, parameter: luigi.Parameter) -> None:
    """Add `parameter` to a class that already exists, as if its body had declared it."""
    setattr(task_class, name, parameter)
    if hasattr(parameter, "__set_name__"):  # in Luigi 3.6.0 a parameter is not a descriptor
        parameter.__set_name__(task_class, name)


def get_config_sections() -> Mapping[str, Mapping[str, object]]:
    """Return each section's own keys. The parser's public methods mix in those of [DEFAULT]."""
    config = get_config()
    return config.data if isinstance(config, LuigiTomlParser) else config._sections


def get_task_flag(task_family: str, name: str) -> object:
    """Return the value of `--Family-name` under the `luigi` command, or None."""
    command_line = CmdlineParser.get_instance()
    return getattr(command_line.known_args, f"{task_family}_{name}", None) if command_line else None


def resolve_parameter_values(
    task_family: str, params: list[tuple[str, Any]], args: Sequence[object], kwargs: dict[str, object]
) -> Any:
    """Call `Task.get_param_values` without its pass over the task's config section, whose errors print values."""
    positional_names = [name for name, parameter in params if parameter.positional]
    argument_names = {*kwargs, *positional_names[: len(args)]}
    default_values = {}
    for name, parameter in params:
        if name in argument_names:
            continue
        if not parameter.has_task_value(task_family, name):
            raise MissingParameterException(f"{task_family} requires the '{name}' parameter to be set")
        default_values[name] = parameter.task_value(task_family, name)
    return luigi.Task.get_param_values(params, args, default_values | kwargs)


def find_calling_worker() -> Worker | None:
    """Find the worker on the call stack, since the `luigi` command and `luigi.build` do not expose theirs."""
    frame: FrameType | None = sys._getframe()
    while frame:  # a forked task process still has its worker on the stack
        if frame.f_globals.get("__name__") == Worker.__module__ and isinstance(frame.f_locals.get("self"), Worker):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def get_root_task_id(worker: Worker) -> str | None:
    return worker._first_task


def get_scheduled_tasks(worker: Worker) -> dict[str, luigi.Task]:
    """Return the worker's own mapping from task ids to tasks, which grows while it schedules."""
    return worker._scheduled_tasks


@contextmanager
def disable_luigi_logging() -> Iterator[None]:
    logger = logging.getLogger("luigi-interface")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
