"""`grms similar`: print the similar items of one product, or of a cart."""

import argparse
import sys
from collections.abc import Mapping
from contextlib import suppress

from grms_luigi.cli.recommend import open_live_reader, print_json, print_list, serialize_item
from grms_luigi.errors import GrmsError
from grms_luigi.inspection.product_lookup import find_product_by_name
from grms_luigi.inspection.recommendations import RecommendationReader
from grms_luigi.inspection.selection import select_runs
from grms_luigi.inspection.similar_items import Suggestion, find_product, suggest_items
from grms_luigi.inspection.status import PublicationState, find_live_summary, get_publication_state
from grms_luigi.runs.summary import RunSelection, find_latest_summary
from grms_luigi.tasks.item_lists import SimilarGoodsList
from grms_luigi.tasks.steps.goods_cooccurrence_matrix import GoodsCooccurrenceMatrix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cart", nargs="+", metavar="ITEM", help="an id or name for its page, or several for a cart")
    parser.add_argument("--json", action="store_true", help="print the list as JSON")


def run_command(arguments: argparse.Namespace, overrides: Mapping[str, object]) -> None:
    reader = _open_reader(select_runs(overrides))
    cart = resolve_item_ids(reader, arguments.cart)
    suggestions = suggest_items(reader, cart)
    unknown_ids = [item_id for item_id in cart if find_product(reader, item_id) is None]
    if unknown_ids:
        print(f"Skipped, as unknown to the latest run: {', '.join(unknown_ids)}.", file=sys.stderr)
    known_id_list = ", ".join(item_id for item_id in cart if item_id not in unknown_ids)
    if suggestions:
        print(f"Most like {known_id_list}, by {reader.similarity.name}:", file=sys.stderr)
    else:
        print(f"Nothing that may be recommended was bought with {known_id_list}.", file=sys.stderr)

    if arguments.json:
        rows = [(suggestion.item, _serialize_suggestion(suggestion)) for suggestion in suggestions]
        print_json({"cart": cart, "unknown": unknown_ids}, rows)
    elif len(cart) == 1:
        print_list([(suggestion.item, suggestion.reason) for suggestion in suggestions])
    else:
        print_list([(item, f"for {source_id}: {reason}") for item, source_id, _, reason in suggestions])


def resolve_item_ids(reader: RecommendationReader, texts: list[str]) -> list[str]:
    """Return `texts` with each product's name replaced by its id, and print those replacements. An id wins."""
    item_ids = list(texts)
    for index, text in enumerate(texts):
        if find_product(reader, text) is None and (product := find_product_by_name(reader, text)):
            item_ids[index], name = product
            print(f"{text!r} is the product {item_ids[index]}, {name!r}.", file=sys.stderr)
    return item_ids


def _serialize_suggestion(suggestion: Suggestion) -> dict[str, object]:
    return {
        "beside": suggestion.source_item_id,
        "shared": suggestion.shared_count,
        "reason": suggestion.reason,
        "reasons": [serialize_item(contribution) for contribution in suggestion.item.contributions],
    }


def _open_reader(selection: RunSelection) -> RecommendationReader:
    """Prefer the run of the published similar items, which stay live through later runs that build none."""
    with suppress(GrmsError):
        latest = find_latest_summary(selection, GoodsCooccurrenceMatrix, preferred_step=SimilarGoodsList)
        if not latest.has_step(SimilarGoodsList):
            published, _ = find_live_summary(selection, SimilarGoodsList)
            if published.has_all_outputs() and get_publication_state(published) is PublicationState.LIVE:
                print(f"These are the published pages, of the run at {published.ended_at}.", file=sys.stderr)
                return RecommendationReader(published)
    return open_live_reader(selection, GoodsCooccurrenceMatrix, preferred_step=SimilarGoodsList)
