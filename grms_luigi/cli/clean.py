"""`grms clean`"""

import argparse
import sys
from collections.abc import Mapping

from grms_luigi.config.settings import resolve_settings
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.runs.retention import prune_outputs
from grms_luigi.tasks.leases import get_format_versions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="the latest run's outputs too, which `show` and others read")


def run_command(arguments: argparse.Namespace, overrides: Mapping[str, object]) -> None:
    workdir = Workdir(resolve_settings(overrides).workdir)
    freed_bytes = 0
    if workdir.storage.exists(workdir.runs_directory):
        with workdir.lock("Cleaning"):
            freed_bytes = prune_outputs(workdir, get_format_versions(), retained_run_count=0 if arguments.all else 1)
    print(f"Freed {freed_bytes / 2**20:,.1f} MB in {workdir.path}.", file=sys.stderr)
