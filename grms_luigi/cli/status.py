"""`grms status`"""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping
from datetime import datetime

from grms_luigi.inspection.status import StatusReport, build_status_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, for a monitor")
    parser.epilog = "It exits with 1 when something needs attention."


def run_command(arguments: argparse.Namespace, overrides: Mapping[str, object]) -> None:
    report = build_status_report(overrides)
    text = json.dumps(report.to_json(), indent=2) if arguments.json else "\n".join(_format_report(report))
    print(text, flush=True)
    if report.alerts:
        sys.exit(1)


def _format_report(report: StatusReport) -> Iterator[str]:
    for destination in report.destinations:
        details = [destination.state.value]
        if statistics := destination.statistics:
            details.append(f"{statistics.row_count:,} rows")
            if statistics.provenance.newest_purchase:
                details.append(f"purchases up to {_format_time(statistics.provenance.newest_purchase)}")
            if statistics.published_at:
                details.append(f"published {_format_time(statistics.published_at)} UTC")
        yield f"{destination.label}: {', '.join(details)}."
    if report.last_run:
        yield f"Last run: {report.last_run.status}, started {_format_time(report.last_run.started_at)} UTC."
    for run in report.active_runs:
        yield f"A run has been going since {_format_time(run.started_at)} UTC."
    for alert in report.alerts:
        yield f"Needs attention: {alert}"


def _format_time(iso_time: str) -> str:
    return f"{datetime.fromisoformat(iso_time):%Y-%m-%d %H:%M}"
