"""The rules that make the rows of an order agree: shared fields, one status, and each line and refund counted once.

A line frame has a row for each raw row, with the columns of `RowValidator.describe_lines`. A column `cell:KEY` holds
the text of the raw column KEY. The rules rewrite those cells, and the reader validates the rewritten rows.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from grms_luigi.ingestion.schema.column_names import normalize_column_name
from grms_luigi.ingestion.schema.roles import get_role_name
from grms_luigi.ingestion.schema.table_schema import TableSchema

FILE_COLUMN = "file"  # in a raw table, a hash of the label of each row's file
REPEATED_COLUMN = "repeated"  # in a raw table, not null if another row already accounts for the row
CELL_PREFIX = "cell:"
_LINE_LEVEL_NAME = re.compile("line|item|product|sku|refund|return|退款|退货|子订单")
_UNPAID_PATTERN = "(?i)fail|declin|reject|denied|expir|draft|abandon|incomplete|error|fehlgeschlagen|失败"
_REFUND_PATTERN = "(?i)refund|return|erstattet|rembours|reembols|rimbors|退款|退货"
# The later export has the later name, or the later newest purchase. If the two disagree, _PRECEDENCE decides.
_VERSION_ORDERS = (("updated", "time", "file_rank"), ("updated", "time", "file_end", "file_rank"))
# A failed payment precedes a purchase, which precedes its cancellation. The other keys only break ties.
_STAGE = pl.when(~pl.col("is_cancelled")).then(1).when(pl.col("status").str.contains(_UNPAID_PATTERN)).then(0)
_PRECEDENCE = (_STAGE.otherwise(2), "refunded", "file_rank", "time", "status", "count")
IS_RETURN = (pl.col("count") < 0).fill_null(False)
IS_REVERSAL = IS_RETURN | pl.col("is_cancelled") | (pl.col("refunded") > 0)
BUYER = pl.coalesce("user", "order")


class OrderKeys(NamedTuple):
    """The keys of the raw columns that describe a whole order."""

    status: list[str]
    head: list[str]  # a blank where the order has a value marks a continuation line
    inherited: list[str]  # copied to continuation lines

    @classmethod
    def from_schema(cls, schema: TableSchema) -> Self:
        columns = schema.columns
        names = {key: normalize_column_name(schema.get_column_name(key)) for key in columns}
        roles = {key: get_role_name(key) for key in columns if not _LINE_LEVEL_NAME.search(names[key])}
        status_indices = [columns[key] for key, role in roles.items() if role == "status"]
        status = [key for key in roles if columns[key] in status_indices]
        optional = [key for key, role in roles.items() if role in ("cancelled", "where") and key not in status]
        head = [key for key in ("user", "time") if key in columns] + status
        if "line" in names["item"]:  # the header marks the columns of lines, as `Lineitem sku` does
            return cls(status, head + optional, head + optional)
        return cls(status, head, head + optional)


def compute_signatures(lines: Mapping[str, pl.Series], shared_cells: list[pl.Series]) -> pl.DataFrame:
    """Return hashes `key` and `state`. A source needs reconciling only if some key has two states.

    An order's state covers `shared_cells`, its file, and whether its user or time is blank. Other keys pair a return
    with a reversed line. This runs on every batch of step 1, so it avoids frames, which would align their chunks.
    """
    if lines["is_continuation"].any():
        return pl.DataFrame({"key": np.zeros(2, np.uint64), "state": np.arange(2, dtype=np.uint64)})
    keys = lines["order"].hash().to_numpy()
    states = lines[FILE_COLUMN].to_numpy(writable=True)
    for seed, cells in enumerate(shared_cells):
        states ^= cells.hash(seed).to_numpy()
    for bit, name in enumerate(("user", "time")):
        if lines[name].has_nulls():
            states ^= lines[name].is_null().to_numpy().astype(np.uint64) << bit
    is_new = lines["order"].is_not_null().to_numpy(writable=True)
    is_new[1:] &= (keys[1:] != keys[:-1]) | (states[1:] != states[:-1])
    indices = np.flatnonzero(is_new)
    signatures = pl.DataFrame({"key": keys[indices], "state": states[indices]})
    reversal_indices = ((lines["count"] < 0) | lines["is_cancelled"] | (lines["refunded"] > 0)).arg_true()
    if reversal_indices.is_empty():
        return signatures
    reversals = pl.DataFrame(
        {name: lines[name].gather(reversal_indices) for name in ("user", "order", "item", "count")}
    )
    pair_hash = BUYER.hash(1) ^ pl.col("item").hash(2)
    pairs = reversals.filter(BUYER.is_not_null()).select(key=pair_hash, state=IS_RETURN.cast(pl.UInt64))
    return pl.concat([signatures, pairs])


def has_conflicts(signatures: pl.DataFrame) -> bool:
    keys, states = (column.to_numpy() for column in signatures)
    if (states == states[:1]).all():
        return False
    key_count, pair_count = (np.count_nonzero(np.diff(np.sort(hashes))) for hashes in (keys, keys ^ states))
    return bool(key_count != pair_count)


def reconcile_lines(lines: pl.DataFrame, keys: OrderKeys) -> pl.DataFrame:
    """Apply the rules for one order to `lines`, which hold all the rows of their orders."""
    if any(lines[CELL_PREFIX + key].has_nulls() for key in keys.head):
        lines = _inherit_fields(lines, keys)
    if f"{CELL_PREFIX}part_of" in lines:
        lines = _expand_bundles(lines)
    return _apply_latest_status(_mark_repeated_lines(lines), keys)


def _inherit_fields(lines: pl.DataFrame, keys: OrderKeys) -> pl.DataFrame:
    """Fill blanks from the lines of the same order and time, since a till may reuse an order id on another day."""
    time_columns = [name for name in ("time", f"{CELL_PREFIX}time") if name in lines]
    lines = lines.with_columns(lacks_time=pl.col("time").is_null())
    for window in (["order", FILE_COLUMN], ["order"]):
        lines = lines.with_columns(pl.col(time_columns).fill_null(pl.col(time_columns).min().over(window)))
    values = pl.col("user", "status", "updated", *(CELL_PREFIX + key for key in keys.inherited))
    for window in (["order", "time", FILE_COLUMN], ["order", "time"]):
        cells = {key: pl.col(CELL_PREFIX + key) for key in keys.head}
        blanks = {key: cell.is_null() & cell.is_not_null().any().over(window) for key, cell in cells.items()}
        if "user" in blanks and FILE_COLUMN not in window:  # a guest's complete line may be another shop's order
            blanks["user"] &= pl.col("lacks_time")
        inherited_time = pl.col("lacks_time") & pl.col("time").is_not_null()
        lines = lines.with_columns(inherits=pl.any_horizontal(inherited_time, *blanks.values()))
        is_unanimous = values.min().over(window) == values.max().over(window)
        lines = lines.with_columns(
            values.fill_null(pl.when(is_unanimous & pl.col("inherits")).then(values.min().over(window))),
            pl.col("is_cancelled") | (pl.col("inherits") & pl.col("is_cancelled").any().over(window)),
        )
    return lines


def _expand_bundles(lines: pl.DataFrame) -> pl.DataFrame:
    """Keep a bundle's parts in place of its own line. Any other parent line stands for its one child, a variant."""
    parent_id = pl.col(f"{CELL_PREFIX}part_of")
    line_key = pl.struct("order", id="line_id")
    parent_key = pl.struct("order", id=parent_id)
    has_siblings = parent_id.is_not_null() & (pl.col("line_id").n_unique().over("order", parent_id) > 1)
    bundles = pl.concat(
        [lines.filter(has_siblings).select(key=parent_key), lines.filter(line_type="bundle").select(key=line_key)]
    )["key"].implode()
    flag = pl.when(line_key.is_in(bundles)).then(pl.lit("true")).when(parent_key.is_in(bundles)).then(pl.lit("false"))
    return lines.with_columns(flag.otherwise(parent_id).alias(f"{CELL_PREFIX}part_of"))


def _select_latest(lines: pl.DataFrame, group: list[str]) -> pl.DataFrame:
    candidates = [lines.sort(*order, *_PRECEDENCE[:2], *_PRECEDENCE[4:]) for order in _VERSION_ORDERS]
    latest = pl.concat(rows.unique(group, keep="last") for rows in candidates)
    return latest.sort(*_PRECEDENCE).unique(group, keep="last")


def _mark_repeated_lines(lines: pl.DataFrame) -> pl.DataFrame:
    """Keep the latest copy of each line. Equal lines with one status in one file are distinct occurrences."""
    line = ["order", "user", "item", "line_id", "event_type", "is_return"]
    lines = lines.with_columns(is_return=IS_RETURN).sort("count", "refunded", "is_cancelled")
    status = pl.when(pl.col("status").is_not_null()).then(pl.col("status").hash())
    has_new_status = (status.min().over(line) != status.max().over(line)).fill_null(False) & ~IS_RETURN
    lines = lines.with_columns(has_new_status=has_new_status, line_time=pl.when(~has_new_status).then("time"))
    occurrence = pl.int_range(pl.len()).over(*line, "line_time", FILE_COLUMN, "status")
    lines = lines.with_columns(occurrence=occurrence)
    latest = _select_latest(lines, [*line, "line_time", "occurrence"])["position"]
    is_repeated = pl.col("item").is_not_null() & ~pl.col("position").is_in(latest.implode())
    return lines.with_columns(pl.when(is_repeated).then(pl.lit("true")).alias(CELL_PREFIX + REPEATED_COLUMN))


def _apply_latest_status(lines: pl.DataFrame, keys: OrderKeys) -> pl.DataFrame:
    """Give a restated order its latest status. Different items with different statuses have one status a line."""
    order = ["order", "user"]
    has_status = pl.col("status").is_not_null() & ~IS_RETURN
    is_restated = (pl.col("has_new_status") | (pl.col("item").is_null() & has_status)).any().over(order)
    columns = ["status", "is_cancelled", *(CELL_PREFIX + key for key in keys.status)]
    latest = _select_latest(lines.filter(is_restated, has_status), order).select(*order, *columns)
    lines = lines.join(latest, order, "left", nulls_equal=True, suffix=":latest")
    return lines.with_columns(pl.coalesce(f"{name}:latest", name).alias(name) for name in columns)


def find_repeated_refunds(reversals: pl.DataFrame) -> pl.DataFrame:
    """Return the negative rows whose quantity a status or a refund column has already subtracted.

    `reversals` hold all the reversed lines and returns of their buyer and item. A return belongs to a reversed line
    of its own order or status, or to a refunded one: WooCommerce gives a refund its own order id.
    """
    pair = (BUYER, "item")
    is_refund = pl.col("status").str.contains(_REFUND_PATTERN) & pl.col("is_cancelled")
    shares_order = pl.col("order").is_not_null() & IS_RETURN.any().over(*pair, "order")
    shares_status = pl.col("status").is_not_null() & pl.col("is_cancelled") & IS_RETURN.any().over(*pair, "status")
    quantity = pl.when("is_cancelled").then("count").otherwise(pl.min_horizontal("count", "refunded"))
    subtracted = pl.when(~IS_RETURN, is_refund | shares_order | shares_status).then(quantity).sum().over(pair)
    is_own_order = (~IS_RETURN).any().over(*pair, "order")
    returns = reversals.with_columns(subtracted=subtracted, is_own_order=is_own_order).filter(IS_RETURN)
    returns = returns.sort("is_own_order", "is_cancelled", "count", "time", "order", descending=True)
    return returns.filter(-pl.col("count").cum_sum().over(pair) <= pl.col("subtracted"))
