"""`grms report`"""

import argparse
import sys

from grms_luigi.cli.progress import show_progress_bars
from grms_luigi.errors import SettingError, StorageError
from grms_luigi.inspection.recommendations import RecommendationReader
from grms_luigi.inspection.selection import select_runs
from grms_luigi.report.page import render_report
from grms_luigi.report.quality import evaluate_run
from grms_luigi.report.samples import read_chosen_customer
from grms_luigi.runs.summary import find_latest_summary
from grms_luigi.storage import get_storage, to_absolute_path
from grms_luigi.tasks.preflight import check_output_is_not_input
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", metavar="FILE", required=True, help="the .html page to write, local, hdfs:// or s3://"
    )
    parser.add_argument(
        "--user", metavar="ID", action="append", default=[], help="add this customer's whole list; may be repeated"
    )


def run_command(arguments: argparse.Namespace, overrides: dict[str, object]) -> None:
    path = to_absolute_path(arguments.output)
    if not path.lower().endswith((".html", ".htm")):  # so that a typo cannot replace a log, a config or a database
        raise SettingError(f"The report is a web page, so its name must end in .html, unlike {arguments.output}.")
    summary = find_latest_summary(select_runs(overrides), DuplicateDataForResult)
    check_output_is_not_input(path, summary.settings)
    # Read first, so that a mistyped id fails before the evaluation.
    customers = [
        read_chosen_customer(user_id, RecommendationReader(summary)) for user_id in dict.fromkeys(arguments.user)
    ]
    with show_progress_bars():
        chunks = render_report(summary, evaluate_run(summary, overrides), customers, overrides)
    try:
        with get_storage(path).open_atomic_writer(path) as file:
            for chunk in chunks:
                file.write(chunk.encode())
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error}") from None
    print(f"Wrote {path}.", file=sys.stderr)
