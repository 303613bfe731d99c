"""`grms audience`: print the customers who are most likely to buy a product."""

import argparse
import sys
from collections.abc import Mapping

import polars as pl

from grms_luigi.cli.recommend import open_live_reader
from grms_luigi.cli.similar import resolve_item_ids
from grms_luigi.config.settings import resolve_settings
from grms_luigi.errors import InputError, SettingError
from grms_luigi.inspection.audience import AudienceFinder
from grms_luigi.inspection.selection import select_runs
from grms_luigi.inspection.similar_items import find_product
from grms_luigi.publishing.file_destination import FileDestination
from grms_luigi.publishing.table_spec import USER_KEY, ColumnRole, ColumnSpec, ResultSet, TableSpec
from grms_luigi.tasks.preflight import check_output_is_not_input
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult

AUDIENCE_SPEC = TableSpec("", (USER_KEY, ColumnSpec("score", ColumnRole.SCORE)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("items", nargs="+", metavar="ITEM", help="a product's id or name; several share one audience")
    parser.add_argument("--user-count", type=int, required=True, metavar="N", help="how many customers to list")
    parser.add_argument("--output", metavar="FILE", help="write a .tsv, .csv or .parquet file")


def run_command(arguments: argparse.Namespace, overrides: Mapping[str, object]) -> None:
    if arguments.user_count < 1:
        raise SettingError(f"user-count={arguments.user_count} is invalid: it must be an integer of at least 1.")
    reader = open_live_reader(select_runs(overrides), DuplicateDataForResult)
    configured = resolve_settings(overrides)
    destination = None
    if arguments.output:
        for settings in (reader.settings, configured):
            check_output_is_not_input(arguments.output, settings)
        destination = FileDestination(arguments.output, AUDIENCE_SPEC, "", configured.workdir)
        destination.check_writable()

    product_indices = []
    for item_id in resolve_item_ids(reader, arguments.items):
        product_index = find_product(reader, item_id)
        if product_index is None:
            raise InputError(
                f"The latest run knows no item {item_id}. Add a new product to the product table, and run again."
            )
        product_indices.append(product_index)
    users = AudienceFinder(reader, configured).find_users(product_indices, arguments.user_count)
    if len(users) < arguments.user_count:
        print(f"Only {len(users):,} customers are neither owners nor excluded.", file=sys.stderr)
    if destination:
        destination.write_rows(_build_result_set(users))
        print(f"Wrote {len(users):,} rows to {destination.name}.", file=sys.stderr)
    else:
        sys.stdout.write(users.write_csv(separator="\t", include_header=False, quote_style="never"))


def _build_result_set(users: pl.DataFrame) -> ResultSet:
    rows = users.rename({"user": USER_KEY.name})
    return ResultSet(
        table_spec=AUDIENCE_SPEC,
        fingerprint="",
        has_integer_scores=False,
        row_count=len(rows),
        list_count=len(rows),
        item_count=0,
        max_id_lengths={},
        read_frames=rows.iter_slices,
        read_list_keys=rows.to_series,
        read_catalogue=pl.DataFrame,
    )
