"""Group a source's rows by order on disk, and write a patch for each batch whose rows the rules of orders change."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from math import ceil

import polars as pl

from grms_luigi.ingestion.cells import strip_cells
from grms_luigi.ingestion.orders import (
    BUYER,
    CELL_PREFIX,
    FILE_COLUMN,
    IS_REVERSAL,
    REPEATED_COLUMN,
    OrderKeys,
    find_repeated_refunds,
    reconcile_lines,
)
from grms_luigi.ingestion.parsing.row_validation import RowValidator
from grms_luigi.ingestion.parsing.timestamps import parse_timestamps
from grms_luigi.ingestion.planning import InputSplit, hash_label, read_raw_batches
from grms_luigi.ingestion.settings import IngestionSettings
from grms_luigi.ingestion.spill import PartitionedSpillStore
from grms_luigi.ingestion.statistics import build_natural_sort_key

_MIN_PARTITION_BYTES = 1 << 16
_BATCH_STRIDE = 1 << 32  # a row's position is its batch's index times this, plus its index in the batch
_REVERSAL_COLUMNS = ("position", "order", "user", "item", "count", "time", "status", "is_cancelled", "refunded")


def reconcile_splits(splits: list[InputSplit], settings: IngestionSettings, directory: str) -> list[InputSplit]:
    """Return `splits` with their patches, which are files in `directory`."""
    partition_bytes = max(splits[0].batch_bytes // 2, _MIN_PARTITION_BYTES)
    partition_count = max(ceil(sum(split.estimated_bytes for split in splits) / partition_bytes), 1)
    with tempfile.TemporaryDirectory(dir=directory) as spill_directory:
        reconciler = _Reconciler(splits, settings, spill_directory, partition_count)
        patch_paths: list[dict[str, str]] = [{} for _ in splits]
        for index, patch in reconciler.compute_patches():
            split_index, batch_index = reconciler.batches[index]
            path = f"{directory}/patch-{index}.arrow"
            patch.write_ipc(path)
            patch_paths[split_index][str(batch_index)] = path
    return [replace(split, patch_paths=paths) for split, paths in zip(splits, patch_paths, strict=True)]


class _Reconciler:
    def __init__(
        self, splits: list[InputSplit], settings: IngestionSettings, directory: str, partition_count: int
    ) -> None:
        self.batches: list[tuple[int, int]] = []  # the index of each batch's split, and its index in that split
        self._splits = splits
        self._settings = settings
        self._orders = PartitionedSpillStore(directory, partition_count)
        self._reversals = PartitionedSpillStore(directory, partition_count)
        self._patches = PartitionedSpillStore(directory)  # a partition for each batch
        segments = [segment for split in splits for segment in split.schema.segments]
        labels = sorted({segment.label for segment in segments}, key=build_natural_sort_key)
        self._files = pl.Series(FILE_COLUMN, map(hash_label, labels), pl.UInt64).to_frame().with_row_index("file_rank")
        all_keys = [OrderKeys.from_schema(segment.schema) for segment in segments]
        self._keys = OrderKeys(*(sorted(set().union(*lists)) for lists in zip(*all_keys, strict=True)))
        self._cell_keys = list(self._keys.inherited)
        if any("line_id" in segment.schema.columns for segment in segments):
            self._cell_keys.append("part_of")

    def compute_patches(self) -> Iterator[tuple[int, pl.DataFrame]]:
        """Yield the index and the patch of each changed batch: a `row` index, and the new text of raw columns."""
        files = self._spill_lines()
        for lines in self._orders:
            if lines.height:
                self._reconcile_partition(lines.join(files, FILE_COLUMN))
        for reversals in self._reversals:
            if reversals.height:
                repeated = find_repeated_refunds(reversals)
                self._add_patches(repeated.select("position", pl.lit("true").alias(REPEATED_COLUMN)))
        for index in range(len(self.batches)):
            if parts := list(self._patches.read_frames(index)):
                yield index, pl.concat(parts, how="diagonal").group_by("row").max()

    def _read_lines(self) -> Iterator[pl.DataFrame]:
        for split_index, split in enumerate(self._splits):
            options = split.schema.options
            for batch_index, (table, schema, _) in enumerate(read_raw_batches(split)):
                first_position = len(self.batches) * _BATCH_STRIDE
                self.batches.append((split_index, batch_index))
                if table.rows.is_empty():
                    continue
                columns = RowValidator(table, schema, options, self._settings, "").describe_lines()
                lines = pl.DataFrame(columns).select(sorted(columns))  # their order depends on the file's columns
                no_cells = pl.Series(dtype=pl.String).clear(lines.height)
                own_keys = OrderKeys.from_schema(schema)
                readable_keys = {*own_keys.inherited, "part_of", "line_id", "line_type"}.intersection(schema.columns)
                cells = {key: strip_cells(table.rows[key]) for key in readable_keys}
                status = pl.concat_str(
                    *(cells[key].str.to_lowercase() for key in own_keys.status), no_cells, ignore_nulls=True
                )
                updated = no_cells.cast(pl.Int64)
                if "updated" in table.rows:
                    updated = parse_timestamps(table.rows["updated"], options.date_order).values
                yield lines.with_columns(
                    *(cells.get(key, no_cells).alias(CELL_PREFIX + key) for key in self._cell_keys),
                    *(cells.get(key, no_cells).alias(key) for key in ("line_id", "line_type")),
                    status=status.str.to_lowercase().replace("", None),
                    updated=updated,
                    position=pl.int_range(pl.len(), dtype=pl.Int64) + first_position,
                )

    def _spill_lines(self) -> pl.DataFrame:
        """Partition the lines by order, and return each file's rank, newest time and style."""
        order = pl.col("order")
        summaries = [pl.DataFrame(schema={FILE_COLUMN: pl.UInt64, "file_end": pl.Int64, "repeats_order": pl.Boolean})]
        previous_lines: list[pl.DataFrame] = []
        for lines in self._read_lines():
            # A continuation line without an order id belongs to the line above it, which may be in the last batch.
            row_count = lines.height
            lines = pl.concat([*previous_lines, lines])
            own_order = pl.when(~pl.col("is_continuation")).then(order)
            repeats_order = (own_order == own_order.shift()).any()
            summaries.append(lines.group_by(FILE_COLUMN).agg(file_end=pl.max("time"), repeats_order=repeats_order))
            if lines["is_continuation"].any():
                inherited_order = order.forward_fill().over(FILE_COLUMN)
                lines = lines.with_columns(order=pl.when("is_continuation").then(inherited_order).otherwise(order))
            previous_lines = [lines.filter(order.is_not_null()).tail(1)]
            lines = lines.tail(row_count)
            self._orders.partition_by_hash(lines.filter(order.is_not_null()), "order")
            self._add_reversals(lines.filter(order.is_null()))
        return pl.concat(summaries).group_by(FILE_COLUMN).max().join(self._files, FILE_COLUMN)

    def _reconcile_partition(self, lines: pl.DataFrame) -> None:
        # In a file that repeats an order's id on its lines, a line without one belongs to no order.
        lines = lines.filter(~(pl.col("is_continuation") & pl.col("repeats_order")))
        blanks = [pl.col(CELL_PREFIX + key).is_null() for key in self._cell_keys]
        state = pl.struct(FILE_COLUMN, "status", "is_continuation", *blanks).hash()
        has_conflict = lines.select(state.min().over("order") != state.max().over("order")).to_series()
        self._add_reversals(lines.filter(~has_conflict))
        if not has_conflict.any():
            return
        before = lines.filter(has_conflict).sort("position")
        after = reconcile_lines(before, self._keys).sort("position")
        is_repeated = pl.col(CELL_PREFIX + REPEATED_COLUMN)
        self._add_reversals(after.filter(is_repeated.is_null()))
        changes = {"order": pl.when("is_continuation").then("order"), REPEATED_COLUMN: is_repeated}
        for key in self._cell_keys:
            cell = pl.col(CELL_PREFIX + key)
            changes[key] = pl.when(cell.ne_missing(before[CELL_PREFIX + key])).then(cell)
        self._add_patches(after.select("position", **changes).filter(pl.any_horizontal(pl.col(*changes).is_not_null())))

    def _add_reversals(self, lines: pl.DataFrame) -> None:
        reversals = lines.select(_REVERSAL_COLUMNS).filter(IS_REVERSAL, BUYER.is_not_null())
        if reversals.height:
            self._reversals.partition_by_hash(reversals.with_columns(buyer=BUYER), "buyer")

    def _add_patches(self, patches: pl.DataFrame) -> None:
        position = pl.col("position")
        patches = patches.select(pl.exclude("position"), batch=position // _BATCH_STRIDE, row=position % _BATCH_STRIDE)
        self._patches.partition_by_index(patches, "batch")
