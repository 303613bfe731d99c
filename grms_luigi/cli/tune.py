"""`grms tune`"""

import argparse
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from luigi.configuration import get_config
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from grms_luigi.cli.arguments import add_purchases_argument
from grms_luigi.cli.evaluate import format_evaluation
from grms_luigi.config.editor import ConfigFile, format_config_value
from grms_luigi.config.fields import format_setting_name
from grms_luigi.config.sections import get_section_keys
from grms_luigi.config.settings import PERSONAL_SECTIONS, Settings, resolve_settings
from grms_luigi.databases.url import extract_password
from grms_luigi.evaluation import tuning
from grms_luigi.evaluation.evaluators import EVALUATORS, TopNEvaluator
from grms_luigi.evaluation.metrics import MetricScores
from grms_luigi.evaluation.scratch import create_private_directory
from grms_luigi.evaluation.splitting import TrainTestSplit
from grms_luigi.evaluation.trials import get_cutoff, resolve_table_settings
from grms_luigi.model.setting_groups import SimilaritySettings, WeightingSettings
from grms_luigi.tasks.preflight import check_output_is_not_input

SHARED_SECTION, PERSONAL_SECTION = PERSONAL_SECTIONS
TASK_SECTION = TopNEvaluator.save_task_name  # a key here overrides both of those
# In the shared section these would change the other tables too.
_PERSONAL_SETTINGS = {*SimilaritySettings.get_definitions(), *WeightingSettings.get_definitions()}

type SectionValues = dict[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_purchases_argument(parser)
    parser.add_argument(
        "--save", metavar="FILE", required=True, help="the Luigi config to write, or to start from and update"
    )


def run_command(arguments: argparse.Namespace, overrides: dict[str, object]) -> None:
    target = ConfigFile.read(arguments.save)
    get_config("cfg").read_string(target.text)  # the trials must have the settings of a run with this file
    initial = resolve_settings(overrides)
    shared_overrides = {name: value for name, value in overrides.items() if name not in _PERSONAL_SETTINGS}
    table_settings = resolve_table_settings(shared_overrides) | {"lists": initial}
    check_output_is_not_input(target.path, initial)
    inherited_sections = _read_replaced_config(target)
    flag_values = _format_flags(overrides)

    with create_private_directory() as directory:
        split = TrainTestSplit.from_log(initial, directory)
        _print_message(f"Trying settings for the personal lists on {split.description}.")
        fraction = tuning.get_search_fraction(split)
        if fraction < 1:
            _print_message(
                f"The log is long, so the search uses {fraction:.1%} of the users. Its choice is then checked on all."
            )
        with _report_trials() as callback:
            result = tuning.tune_settings(split, table_settings, callback)
    _print_result(result, initial)

    changed_names = [name for name in tuning.TUNED_SETTINGS if getattr(result.settings, name) != getattr(initial, name)]
    tuned_values = _format_values(tuning.get_tuned_values(result.settings) | result.settings.get_values(*changed_names))
    print(f"[{PERSONAL_SECTION}]")
    for name, text in tuned_values.items():
        print(f"{format_setting_name(name)} = {text}".rstrip())
    _save_config(target.path, inherited_sections, flag_values | tuned_values)

    shared_keys = get_section_keys(SHARED_SECTION)
    if shared_names := ", ".join(format_setting_name(name) for name in tuning.TUNED_SETTINGS if name in shared_keys):
        _print_message(
            f"The product page still follows {shared_names} under [{SHARED_SECTION}]. Without that, it picks its own."
        )
    _print_message(f"Saved. To use them: LUIGI_CONFIG_PATH={shlex.quote(target.path)} grms run")


def _read_replaced_config(target: ConfigFile) -> dict[str, SectionValues]:
    """Return what `target` lacks of the config in LUIGI_CONFIG_PATH, which `target` will replace there."""
    path = os.environ.get("LUIGI_CONFIG_PATH", "")
    if not os.path.isfile(path) or path.endswith(".toml") or os.path.realpath(path) == os.path.realpath(target.path):
        return {}
    replaced = ConfigFile.read(path)
    copied_sections = {*PERSONAL_SECTIONS, *(evaluator.save_task_name for evaluator in EVALUATORS.values())}
    inherited: dict[str, SectionValues] = {}
    omissions = []
    for section in replaced.sections:
        if section not in copied_sections:
            if section not in target.sections:
                omissions.append(f"[{section}]")
            continue
        for name, text in replaced.get_values(section).items():
            if name in target.get_values(section):
                continue
            if extract_password(text) == text:
                inherited.setdefault(section, {})[name] = text
            else:
                omissions.append(f"{name} (it holds a password)")
    if omissions:
        _print_message(f"Not copied from {path}: {', '.join(omissions)}. To keep them, save to that file itself.")
    return inherited


def _format_flags(overrides: Mapping[str, object]) -> SectionValues:
    """Format the flags to save. A configured log stays: tuning on an extract must not make runs publish from it."""
    is_log_configured = any("purchases" in get_section_keys(section) for section in (*PERSONAL_SECTIONS, TASK_SECTION))
    unsaved_names = ("purchases", "query") if is_log_configured else ()
    return _format_values({name: value for name, value in overrides.items() if name not in unsaved_names})


def _save_config(path: str, inherited_sections: dict[str, SectionValues], values: SectionValues) -> None:
    """Write each value to its section, and over any key in a later section that would override it."""
    config = ConfigFile.read(path)  # again, to keep an edit made during the search
    for section, inherited_values in inherited_sections.items():
        config = config.replace_values(section, inherited_values)
    names_by_section = {
        SHARED_SECTION: values.keys() - _PERSONAL_SETTINGS,
        PERSONAL_SECTION: {*_PERSONAL_SETTINGS, *get_section_keys(PERSONAL_SECTION)},
        TASK_SECTION: set(get_section_keys(TASK_SECTION)),
    }
    for section, names in names_by_section.items():
        config = config.replace_values(section, {name: text for name, text in values.items() if name in names})
    config.save()


@contextmanager
def _report_trials() -> Iterator[tuning.TrialCallback]:
    """Yield a callback that prints a line for each trial and, on a terminal, advances a bar."""
    columns = TextColumn("trial {task.completed} of at most {task.total}"), BarColumn(), TimeElapsedColumn()
    display = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar = display.add_task("", total=tuning.MAX_TRIALS)

    def report_trial(settings: Settings, scores: MetricScores) -> None:
        values = _format_values(tuning.get_tuned_values(settings))
        description = ", ".join(f"{format_setting_name(name)} {text}" for name, text in values.items())
        _print_message(f"  {_format_scores(scores, settings)}  {description}")
        display.advance(bar)

    with display if sys.stderr.isatty() else nullcontext():
        yield report_trial


def _print_result(result: tuning.TuningResult, initial: Settings) -> None:
    _print_message("\n".join(["", *format_evaluation(result.evaluation), ""]))
    _print_message(f"Starting settings: {_format_scores(result.initial_scores, initial)}")
    if result.settings == initial:
        _print_message("Nothing did better by more than chance, so they stay.")
    else:
        gain = result.scores.compare_with(result.initial_scores, "recall")
        _print_message(f"Chosen settings:   {_format_scores(result.scores, initial)}, a gain in recall of {gain}")


def _format_values(values: Mapping[str, object]) -> SectionValues:
    return {name: format_config_value(name, value) for name, value in values.items()}


def _format_scores(scores: MetricScores, settings: Settings) -> str:
    return f"Recall@{get_cutoff(settings)} {scores.compute_mean('recall'):.4f}  NDCG {scores.compute_mean('ndcg'):.4f}"


def _print_message(message: str) -> None:
    print(message, file=sys.stderr)
