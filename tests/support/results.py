"""Build result sets from tuples, and publish them as the Save tasks do."""

import hashlib

import polars as pl
import pytest

from grms_luigi.publishing.destination import PublishRequest
from grms_luigi.publishing.table_destination import TableDestination
from grms_luigi.publishing.table_spec import ITEM, ITEM_KEY, RANK, SCORE, SIMILAR_ITEM, USER_KEY, ResultSet, TableSpec
from support.databases import list_tables, read_sorted_rows

LISTS_SPEC = TableSpec("", (USER_KEY, ITEM, SCORE, RANK))
EXPLAINED_SPEC = LISTS_SPEC.with_explanation()
SIMILAR_SPEC = TableSpec("_similar", (ITEM_KEY, SIMILAR_ITEM, SCORE, RANK))
POPULAR_SPEC = TableSpec("_popular", (ITEM, SCORE, RANK))
CREATE_CLASSIC_TABLE = "CREATE TABLE results (uid varchar(20), gid varchar(20), exp int)"


def build_rows(user_count, item_prefix="a"):
    """Return a list of two items for each user."""
    return [(f"u{user:06}", f"{item_prefix}{rank}", 10 - rank, rank) for user in range(user_count) for rank in (1, 2)]


ROWS_A = build_rows(4, "a")
ROWS_B = build_rows(4, "b")
ROWS_C = build_rows(4, "c")


def ignore_progress(status, fraction):
    pass


def build_result_set(rows, table_spec=LISTS_SPEC, frame_row_count=3):
    score_index = table_spec.columns.index(SCORE)
    has_integer_scores = not any(isinstance(row[score_index], float) for row in rows)
    numeric_types = {SCORE.name: pl.Int64 if has_integer_scores else pl.Float32, RANK.name: pl.Int32}
    schema = {name: numeric_types.get(name, pl.String) for name in table_spec.column_names}
    frame = pl.DataFrame(rows, schema, orient="row")
    item_ids = frame[table_spec.item_column].unique()
    return ResultSet(
        table_spec=table_spec,
        fingerprint=hashlib.sha256(repr(rows).encode()).hexdigest()[:32],
        has_integer_scores=has_integer_scores,
        row_count=len(rows),
        list_count=frame[table_spec.key_column].n_unique() if table_spec.key_column else 1,
        item_count=len(item_ids),
        max_id_lengths={name: frame[name].str.len_chars().max() or 0 for name in schema if name not in numeric_types},
        read_frames=lambda: frame.iter_slices(max(frame_row_count, len(rows) // 5)),
        read_list_keys=frame.to_series(0).unique,
        read_catalogue=lambda: item_ids.to_frame("id").with_columns(allowed=True),
    )


def build_destination(url, rows, table_spec=LISTS_SPEC, table_name="results"):
    return TableDestination(url, table_name, table_spec, build_result_set(rows, table_spec).fingerprint)


def publish_rows(
    url, rows, table_spec=LISTS_SPEC, table_name="results", *, force=False, report_progress=ignore_progress
):
    destination = build_destination(url, rows, table_spec, table_name)
    destination.check_writable()
    destination.publish_result(PublishRequest(build_result_set(rows, table_spec), force=force), report_progress)
    return destination


def assert_publish_rejected(url, rows, error_class, match, **options):
    """Assert that publishing raises the error, and changes neither the live rows nor the set of tables."""
    live_rows = read_sorted_rows(url)
    table_names = list_tables(url)
    with pytest.raises(error_class, match=match):
        publish_rows(url, rows, **options)
    assert read_sorted_rows(url) == live_rows
    assert list_tables(url) == table_names
