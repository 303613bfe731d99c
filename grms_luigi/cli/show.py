"""`grms show`: print a step's output from the latest run."""

import argparse
import sys
from collections.abc import Iterator, Mapping

from grms_luigi.inspection.selection import select_runs
from grms_luigi.runs.summary import RunSummary, find_latest_summary
from grms_luigi.tasks.graph import NUMBERED_STEPS
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult
from grms_luigi.tasks.steps.goods_cooccurrence_list import GoodsCooccurrenceList

STEPS_PRUNED_BY_SIMILARITY = (2, 3, 5, 6)
STEPS_PRUNED_BY_TOP_N = (5, 6)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", type=int, choices=NUMBERED_STEPS, metavar="N", help="the step, from 1 to 7")
    parser.add_argument("--key", metavar="ID", help="only the lines that start with this user or item")


def run_command(arguments: argparse.Namespace, overrides: Mapping[str, object]) -> None:
    step_class = NUMBERED_STEPS[arguments.step]
    key = None if arguments.key is None else arguments.key.strip()
    summary = find_latest_summary(select_runs(overrides), step_class, preferred_step=DuplicateDataForResult)
    for description in _describe_dropped_rows(arguments.step, summary):
        print(f"Rows were dropped early: {description}.", file=sys.stderr)
    byte_count = sum(map(sys.stdout.buffer.write, step_class.render_lines(summary, key)))
    if key is not None and not byte_count:
        print(f"Step {arguments.step} has no line for {key}.", file=sys.stderr)


def _describe_dropped_rows(step_number: int, summary: RunSummary) -> Iterator[str]:
    if step_number in STEPS_PRUNED_BY_SIMILARITY:
        similarity = GoodsCooccurrenceList.read_stored_similarity(summary)
        if similarity.max_neighbours:
            yield f"all but each item's {similarity.max_neighbours} nearest (--neighbours 0 keeps them)"
        if similarity.min_support > 1:
            yield f"pairs seen fewer than {similarity.min_support} times (--min-support 1 keeps them)"
    if step_number in STEPS_PRUNED_BY_TOP_N and summary.settings.top_n:
        yield "scores that could not reach a list (--top-n 0 keeps them)"
