"""The commands and their flags. Each command is the module of its name, with `add_arguments` and `run_command`."""

import argparse
from collections.abc import Collection
from importlib import import_module
from typing import NamedTuple

from grms_luigi.config.fields import SettingEffect, format_setting_name
from grms_luigi.config.settings import Settings
from grms_luigi.errors import SettingError

_DEFINITIONS = Settings.get_definitions()
_RESOURCE_SETTINGS = Settings.get_names(SettingEffect.RESOURCE)
_SWITCHES = {f"--{format_setting_name(name)}": name for name in _DEFINITIONS if _DEFINITIONS[name].default is False}
_RUN_SELECTORS = ("workdir", "db", "table")
_BOOLEAN_WORDS = ("true", "false", "on", "off", "yes", "no")


class Command(NamedTuple):
    description: str
    setting_names: Collection[str] = _RUN_SELECTORS  # a command that reads a run uses that run's settings


COMMANDS = {
    "run": Command("turn a purchase log into a table, or a file, of recommendations", _DEFINITIONS),
    "init": Command("show how each column is read, and save that to luigi.cfg", _DEFINITIONS.keys() - {"force"}),
    "show": Command("print a step of the latest run as text"),
    "trace": Command("watch a step, or a classic job, map, shuffle and reduce", (*_RUN_SELECTORS, "encoding")),
    "recommend": Command("one user's list from the latest run, with reasons"),
    "similar": Command("an item's page, or suggestions for a cart of several"),
    "audience": Command(
        "the customers who are most likely to buy a product", (*_RUN_SELECTORS, "exclude_users", "exclude_pairs")
    ),
    "evaluate": Command(
        "measure the lists' quality on held-out purchases",
        _DEFINITIONS.keys() - Settings.get_names(SettingEffect.PUBLISHING),
    ),
    "tune": Command("search for the settings that suit a log", _DEFINITIONS.keys() - {"force", "max_age"}),
    "experiment": Command(
        "measure what the personal lists earn, or plan how long a test must run",
        {*Settings.get_names(SettingEffect.READING, SettingEffect.RESOURCE), *_RUN_SELECTORS}
        | {"control_fraction", "exclude_users", "keep_fees"},
    ),
    "report": Command(
        "write an HTML page about the latest run", (*_RUN_SELECTORS, *_RESOURCE_SETTINGS, "date_order", "time_column")
    ),
    "status": Command(
        "say what is live, how old its data is, and how the last run ended", (*_RUN_SELECTORS, "max_age")
    ),
    "rollback": Command("restore the previous table, or all of them", ("db", "table", "workdir")),
    "clean": Command("remove old outputs from the workdir", ("workdir",)),
    "unregister": Command("stop monitoring and erasing a table or file that is no longer in use"),
    "doctor": Command("check the set-up, and say how to fix it", _DEFINITIONS),
    "classic": Command("run one of the five classic MapReduce jobs", (*_RESOURCE_SETTINGS, "encoding")),
}


def add_purchases_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", nargs="?", metavar="PURCHASES", help=_DEFINITIONS["purchases"].description)


def parse_arguments(argv: list[str]) -> tuple[argparse.Namespace, dict[str, object]]:
    """Return the command's own arguments, and the settings that were given as flags."""
    parser = argparse.ArgumentParser(prog="grms", description="Product recommendations from a purchase log.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        description = command.description.capitalize() + "."
        subparser = subparsers.add_parser(name, help=command.description, description=description, allow_abbrev=False)
        if name in argv[:1]:  # import only the requested command
            import_module(f"grms_luigi.cli.{name}").add_arguments(subparser)
            _add_setting_flags(subparser, command.setting_names)

    arguments, unknown_arguments = parser.parse_known_args(_merge_switch_values(argv))
    if unknown_arguments:
        _reject_inapplicable_settings(unknown_arguments, arguments.command)
        subparsers.choices[arguments.command].error(f"unrecognized arguments: {' '.join(unknown_arguments)}")
    if log := getattr(arguments, "log", None):
        if arguments.purchases not in (None, log):
            raise SettingError("The purchases are named twice. Name one file, directory or glob.")
        arguments.purchases = log
    values = {name: getattr(arguments, name, None) for name in COMMANDS[arguments.command].setting_names}
    return arguments, {name: Settings.parse_value(name, value) for name, value in values.items() if value is not None}


def _add_setting_flags(parser: argparse.ArgumentParser, setting_names: Collection[str]) -> None:
    group = parser.add_argument_group("settings, which are also keys under [grms] in luigi.cfg")
    for name, definition in _DEFINITIONS.items():
        if name not in setting_names:
            continue
        flag = f"--{format_setting_name(name)}"
        if flag in _SWITCHES:
            group.add_argument(flag, help=definition.description, action=argparse.BooleanOptionalAction)
        else:
            default_note = f" (default: {definition.default})" if definition.default else ""
            group.add_argument(flag, help=definition.description + default_note, metavar="X")


def _merge_switch_values(argv: list[str]) -> list[str]:
    """Accept `--explain false` as Luigi does, without letting `--explain FILE` consume the file."""
    merged: list[str] = []
    for argument in argv:
        if merged and merged[-1] in _SWITCHES and argument.lower() in _BOOLEAN_WORDS:
            argument = f"{merged.pop()}={argument}"
        flag, separator, value = argument.partition("=")
        if flag in _SWITCHES and separator:
            is_enabled = Settings.parse_value(_SWITCHES[flag], value)
            argument = flag if is_enabled else f"--no-{flag[2:]}"
        merged.append(argument)
    return merged


def _reject_inapplicable_settings(unknown_arguments: list[str], command_name: str) -> None:
    for argument in unknown_arguments:
        flag = argument.partition("=")[0]
        name = flag[2:].removeprefix("no-").replace("-", "_")
        if flag.startswith("--") and name in _DEFINITIONS and name not in COMMANDS[command_name].setting_names:
            raise SettingError(
                f"{flag} is a setting of `grms run`, and would change nothing here. "
                f"`grms {command_name} --help` lists the flags that apply."
            )
