"""`grms recommend`: print one user's list, with the contributions to each score."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from grms_luigi import model
from grms_luigi.inspection.recommendations import RecommendationReader, ScoredItem
from grms_luigi.inspection.selection import select_runs
from grms_luigi.inspection.status import find_live_summary
from grms_luigi.runs.summary import RunSelection
from grms_luigi.tasks.assignment_table import VARIANT_NAMES
from grms_luigi.tasks.step import AnyStep
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult

MAX_SHOWN_CONTRIBUTIONS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("user", metavar="USER")
    parser.add_argument(
        "--all-reasons",
        action="store_true",
        help=f"name every contribution, not {MAX_SHOWN_CONTRIBUTIONS} and the rest",
    )
    parser.add_argument("--json", action="store_true", help="print the list as JSON, with every contribution")


def run_command(arguments: argparse.Namespace, overrides: Mapping[str, object]) -> None:
    user_id = arguments.user
    reader = open_live_reader(select_runs(overrides), DuplicateDataForResult)
    normalized_ids = pl.Series([reader.normalize_id("user", user_id) or user_id])
    is_control = model.is_in_control(normalized_ids, reader.settings.control_fraction).item()
    recommendations = None if is_control else reader.read_recommendations(user_id)
    if recommendations is None:
        reason = "is in the control group" if is_control else "has no purchases in the latest run"
        print(f"{user_id} {reason}, so these are the best sellers.", file=sys.stderr)
        rows = [(item, reader.describe_best_seller(item)) for item in reader.get_best_sellers()]
    else:
        max_count = sys.maxsize if arguments.all_reasons else MAX_SHOWN_CONTRIBUTIONS
        rows = [(item, _format_contributions(item, max_count)) for item in recommendations]
        if not rows:
            print(f"Nothing that may be recommended goes with what {user_id} bought. See --fill.", file=sys.stderr)
    if not arguments.json:
        print_list(rows)
        return
    json_rows = []
    for item, explanation in rows:
        contributions = item.contributions or [ScoredItem(None, explanation, item.value)]
        json_rows.append((item, {"reasons": [serialize_item(contribution) for contribution in contributions]}))
    header: dict[str, object] = {"user": user_id, "personal": recommendations is not None}
    if reader.settings.control_fraction:
        header["variant"] = VARIANT_NAMES[is_control]
    print_json(header, json_rows)


def open_live_reader(
    selection: RunSelection, step_class: type[AnyStep], *, preferred_step: type[AnyStep] | None = None
) -> RecommendationReader:
    """Return a reader of the run whose lists are published, and print any warning about that choice."""
    summary, warning = find_live_summary(selection, step_class, preferred_step=preferred_step)
    if warning:
        print(warning, file=sys.stderr)
    return RecommendationReader(summary)


def print_list(rows: Sequence[tuple[ScoredItem, str]]) -> None:
    for rank, (item, explanation) in enumerate(rows, 1):
        print(rank, _format_item(item), _format_score(item.value), explanation, sep="\t")


def print_json(header: Mapping[str, object], rows: Sequence[tuple[ScoredItem, Mapping[str, object]]]) -> None:
    items = [{"pos": rank, **serialize_item(item), **fields} for rank, (item, fields) in enumerate(rows, 1)]
    print(json.dumps({**header, "items": items}, indent=2))


def _format_score(value: float) -> str:
    return str(int(value)) if value == int(value) else str(np.float32(value))


def _format_item(item: ScoredItem) -> str:
    if item.id is None:
        return str(item.name)
    # The name comes from the log, so it may contain line breaks or terminal control codes.
    name = "".join(character if character.isprintable() else " " for character in item.name or "")
    return f"{item.id} ({name})" if name else item.id


def _format_contributions(item: ScoredItem, max_count: int) -> str:
    if not item.contributions:
        return "a best seller, filling the list"
    terms = [f"{_format_score(source.value)} from {_format_item(source)}" for source in item.contributions[:max_count]]
    if omitted := item.contributions[max_count:]:
        terms.append(f"{_format_score(sum(source.value for source in omitted))} from {len(omitted)} more")
    return "= " + " + ".join(terms)


def serialize_item(item: ScoredItem) -> dict[str, object]:
    return {"id": item.id, "name": item.name, "score": json.loads(_format_score(item.value))}
