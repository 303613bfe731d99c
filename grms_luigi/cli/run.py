"""`grms run`, and the summary that it prints when it ends."""

import argparse
import sys
from collections.abc import Iterator, Mapping

from grms_luigi.cli.arguments import add_purchases_argument
from grms_luigi.cli.progress import show_progress_bars
from grms_luigi.errors import GuardError, SettingError
from grms_luigi.ingestion.statistics import IngestionStatistics
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.run_context import run_context
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.publishing.guards import Comparison
from grms_luigi.runs.recording import RunMarker
from grms_luigi.runs.summary import PublicationOutcome, RunSummary, read_summaries_of_run
from grms_luigi.tasks.graph import STEPS
from grms_luigi.tasks.save import SaveAll, SaveToDB, SaveToFile
from grms_luigi.tasks.save_task import DryRun, SaveTask

BEST_SELLER_COUNT = 50
HIGH_BEST_SELLER_SHARE = 0.5
SMALL_CATALOGUE_SIZE = 200  # up to this size, the best sellers are too large a part of it for their share to matter
STATISTIC_LABELS = {  # by key of `TableStatistics.to_json`
    "log_rows": "rows in the log",
    "log_users": "users in the log",
    "allowed": "items allowed",
    "lists": "{noun} with a list",
    "items": "items recommended",
    "rows": "rows",
    "newest_purchase": "newest purchase",
}
OVERLAP_LABELS = {"lists": "{noun} in common", "items": "live items still known"}


def add_destination_arguments(parser: argparse.ArgumentParser) -> None:
    add_purchases_argument(parser)
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--output", metavar="FILE", help="write a .tsv, .csv or .parquet file in place of the table")
    group.add_argument("--all", action="store_true", help="publish every table that applies to the log, together")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_destination_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="build, compare with what is live, and publish nothing")


def create_save_task(arguments: argparse.Namespace, overrides: Mapping[str, object]) -> SaveTask:
    if arguments.output:
        return SaveToFile(path=arguments.output, **overrides)
    if overrides.get("product_columns"):
        raise SettingError("--product-columns needs --output. In a database, join your product table to the lists.")
    return SaveAll(**overrides) if arguments.all else SaveToDB(**overrides)


def run_command(arguments: argparse.Namespace, overrides: Mapping[str, object]) -> None:
    task = create_save_task(arguments, overrides)
    with run_context(), show_progress_bars():
        if arguments.dry_run:
            task.check_destinations()
            run_id = build_task(DryRun(publisher=task))
        else:
            RunMarker(task).mark_started()  # Luigi takes a while to schedule a large input, and may be killed meanwhile
            run_id = build_task(task)
    workdirs = dict.fromkeys(member.workdir for member in task.get_members())
    summaries = [summary for workdir in workdirs for summary in read_summaries_of_run(Workdir(workdir), run_id)]
    print(*format_summaries(summaries), sep="\n", file=sys.stderr)
    if arguments.dry_run:
        if violations := _list_violations(summaries):
            raise GuardError("\n  ".join(["Nothing was published, and a real run would be refused:", *violations]))
        print("Nothing was published. A real run would pass the guards.", file=sys.stderr)


def _list_violations(summaries: list[RunSummary]) -> list[str]:
    """Return why a real run would fail, from the summaries of a dry run."""
    max_age_violations = {summary.max_age_violation for summary in summaries if summary.max_age_violation}
    comparisons = _list_comparisons([summary for summary in summaries if not summary.is_forced])
    return [*max_age_violations, *(violation for comparison in comparisons for violation in comparison.violations)]


def _list_comparisons(summaries: list[RunSummary]) -> list[Comparison]:
    comparisons = (summary.comparison for summary in summaries if summary.comparison)
    return sorted(comparisons, key=lambda comparison: comparison.destination_name)


def format_summaries(summaries: list[RunSummary]) -> Iterator[str]:
    if not summaries:
        return
    summaries = sorted(summaries, key=lambda summary: not summary.has_step(SaveToDB.source_step))
    main_summary = summaries[0]  # that of the personal lists, if the run built them
    if main_summary.totals:
        yield from _format_input(main_summary)
    yield from dict.fromkeys(note for summary in summaries for note in summary.notes)
    for name, step_class in STEPS.items():
        steps = [summary.steps[name] for summary in summaries if name in summary.steps]
        for step in {step.output_name: step for step in steps}.values():
            duration = f"{step.seconds:.2f} s" if step.is_reused is False else "reused"
            yield f"  {step_class.number or ' '} {name:<33}{duration:>9}"
    if main_summary.has_step(SaveToDB.source_step) and main_summary.list_statistics["lists"]:
        yield from _format_coverage(main_summary)
    yield from _format_outcomes([summary.publication for summary in summaries if summary.publication])
    for comparison in _list_comparisons([summary for summary in summaries if not summary.publication]):
        yield from _format_comparison(comparison)


def _format_input(summary: RunSummary) -> Iterator[str]:
    totals = summary.totals
    yield from IngestionStatistics.from_json(summary.ingestion_statistics).format_summary()
    returns = f", and {totals['returned_pairs']:,} fully returned" if totals["returned_pairs"] else ""
    yield f"{totals['users']:,} users, {totals['items']:,} items, {totals['user_pairs']:,} bought pairs{returns}."
    if "orders" in totals:
        yield f"{totals['orders']:,} orders, guests' too."
    for basket_noun in ("users", "orders"):
        if skipped_count := totals.get(f"{basket_noun}_left_out"):
            yield f"Left out by max-basket: {skipped_count:,} {basket_noun}."


def _format_coverage(summary: RunSummary) -> Iterator[str]:
    statistics = summary.list_statistics
    item_count = summary.totals["items"]
    coverage = statistics["items_listed"] / item_count
    best_seller_share = statistics["best_seller_rows"] / max(1, statistics["rows"])
    yield (
        f"{statistics['lists']:,} users have a list. {coverage:.1%} of the catalogue is recommended, "
        f"and {best_seller_share:.0%} of the rows are the {min(BEST_SELLER_COUNT, item_count)} best sellers."
    )
    if best_seller_share > HIGH_BEST_SELLER_SHARE and item_count > SMALL_CATALOGUE_SIZE:
        yield "That is high: `grms tune` looks for settings that give more personal lists."


def _format_outcomes(outcomes: list[PublicationOutcome]) -> Iterator[str]:
    changed_outcomes = [outcome for outcome in outcomes if outcome.is_changed]
    for outcome in sorted(outcomes, key=lambda outcome: outcome.destination_name):
        if outcome.not_applicable_reason:
            yield f"Nothing for {outcome.destination_name}. {outcome.not_applicable_reason}"
        elif outcome.is_changed:
            duration = f" in {outcome.seconds:.2f} s" if len(changed_outcomes) == 1 else ""
            yield f"Wrote {outcome.row_count:,} rows to {outcome.destination_name}{duration}."
        else:
            yield f"Already up to date: {outcome.destination_name}."
    if len(changed_outcomes) > 1:
        yield f"Published {len(changed_outcomes)} tables together in {changed_outcomes[0].seconds:.2f} s."


def _format_comparison(comparison: Comparison) -> Iterator[str]:
    remark = "  (already up to date)" if comparison.is_live else ""
    yield f"{comparison.destination_name:<28}{'live':>12} {'new':>12}{remark}"
    live = comparison.live.to_json() if comparison.live else {}
    new = comparison.new.to_json()
    for key, template in STATISTIC_LABELS.items():
        is_known = live.get(key) is not None or new[key] is not None
        if is_known and (comparison.key_noun or key != "lists"):
            label = template.format(noun=comparison.key_noun)
            yield f"  {label:<26}{_format_cell(live.get(key)):>12} {_format_cell(new[key]):>12}"
    for key, ratio in comparison.overlaps.items():
        yield f"  {OVERLAP_LABELS[key].format(noun=comparison.key_noun):<26}{ratio:>25.0%}"
    if comparison.changed_settings:
        yield f"  Settings that have changed: {', '.join(comparison.changed_settings)}."


def _format_cell(value: object) -> str:
    """Format a count, or the date of an ISO time."""
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else str(value).partition("T")[0]
