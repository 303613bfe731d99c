"""`grms unregister`"""

import argparse
import sys
from collections.abc import Mapping

from grms_luigi.config.settings import resolve_settings
from grms_luigi.errors import SettingError
from grms_luigi.inspection.selection import require_destinations
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.runs.destinations import list_known_destinations, unregister_destinations
from grms_luigi.runs.recording import list_publishing_runs
from grms_luigi.runs.summary import read_run_summaries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "--table also takes a file's path. The table or file itself is left as it is."


def run_command(arguments: argparse.Namespace, overrides: Mapping[str, object]) -> None:
    if "table" not in overrides:
        raise SettingError("Name the table or file to unregister with --table.")
    workdir = Workdir(resolve_settings(overrides).workdir)
    summaries = list(read_run_summaries(workdir))
    candidates = set(list_known_destinations(workdir, summaries))
    candidates.update(*(run.destinations for run in list_publishing_runs(workdir, summaries)))
    destinations = require_destinations(candidates, overrides)
    unregister_destinations(workdir, destinations)
    print(f"Unregistered {', '.join(sorted(map(str, destinations)))}.", file=sys.stderr)
