"""`grms experiment`"""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from grms_luigi.cli.arguments import add_purchases_argument
from grms_luigi.config.settings import Settings, resolve_settings
from grms_luigi.errors import SettingError, StorageError
from grms_luigi.evaluation.experiment.analysis import analyze_experiment, plan_experiment
from grms_luigi.evaluation.experiment.outcomes import UserLog
from grms_luigi.evaluation.experiment.presentation import ExperimentText, describe_plan, describe_result
from grms_luigi.evaluation.experiment.stored_result import store_result
from grms_luigi.evaluation.scratch import create_private_directory
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.runs.summary import read_run_summaries

PLANNED_CONTROL_FRACTION = 0.5  # gives the shortest test


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_purchases_argument(parser)
    parser.add_argument(
        "--start-date", metavar="DATE", help="when the control group lost its lists (default: plan a test's length)"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")


def run_command(arguments: argparse.Namespace, overrides: Mapping[str, object]) -> None:
    settings = resolve_settings(overrides)
    start_time = None if arguments.start_date is None else _parse_start_time(arguments.start_date)
    if start_time is not None:
        settings = replace(settings, control_fraction=_resolve_control_fraction(settings))
    with create_private_directory() as directory:
        log = UserLog.read(settings, directory)
        if start_time is None:
            plan = plan_experiment(log, settings.control_fraction or PLANNED_CONTROL_FRACTION)
            record = plan.to_json()
            text = describe_plan(plan)
        else:
            result = analyze_experiment(log, settings.control_fraction, start_time)
            record = result.to_json()
            text = describe_result(result)
            store_result(settings, text)
    if arguments.json:
        print(json.dumps(record | {"summary": text.verdict, "notes": text.notes}, indent=2))
    else:
        print(*_format_text(text), sep="\n")


def _parse_start_time(text: str) -> int:
    try:
        start = datetime.fromisoformat(text.strip())
    except ValueError:
        raise SettingError(f"start-date={text!r} is invalid: it must be like 2026-03-01 or 2026-03-01T06:00.") from None
    return int(start.replace(tzinfo=start.tzinfo or UTC).timestamp())


def _resolve_control_fraction(settings: Settings) -> float:
    """Return the setting, or else the last value that was published to `table`. A wrong one mixes the groups."""
    published = (summary.settings for summary in read_run_summaries(Workdir(settings.workdir)) if summary.publication)
    fractions = (other.control_fraction for other in published if other.table == settings.table)
    published_fraction = 0.0
    with suppress(StorageError, OSError):  # the workdir may be another account's
        published_fraction = next(filter(None, fractions), 0)
    fraction = settings.control_fraction or published_fraction
    if not fraction:
        raise SettingError("control-fraction is not set, so there is no control group. Give the value of the runs.")
    if published_fraction not in (0, fraction):
        print(f"control-fraction={fraction:g} differs from the {published_fraction:g} of the runs.", file=sys.stderr)
    return fraction


def _format_text(text: ExperimentText) -> Iterator[str]:
    yield text.verdict
    yield ""
    rows = [text.header, *text.rows]
    title_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for title, *cells in rows:
        yield "  ".join([title.ljust(title_width), *map(str.rjust, cells, widths, strict=True)])
    yield ""
    yield from text.notes
