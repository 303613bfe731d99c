"""Join a source's related tables into one log: order lines, orders, and perhaps customers and products."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from math import ceil
from typing import NamedTuple

import polars as pl
from polars.io.plugins import register_io_source

from grms_luigi.errors import InputError
from grms_luigi.ingestion.cells import ERROR_COLUMN, cast_to_text
from grms_luigi.ingestion.formats.detection import read_tables
from grms_luigi.ingestion.formats.parquet import inspect_parquet
from grms_luigi.ingestion.formats.segments import FileLocation, FileSegment
from grms_luigi.ingestion.parsing.ids import parse_ids, strip_float_suffix
from grms_luigi.ingestion.schema.column_matching import SchemaRequest, find_columns_by_name
from grms_luigi.ingestion.schema.column_names import normalize_column_name
from grms_luigi.ingestion.spill import PartitionedSpillStore

_PARTITION_BYTES = 1 << 23
_UNRELATED_FILE_NAME = re.compile("review|rating|payment|return|refund|shipment|address|histor|note|coupon|submission")
_KEY, _BATCH, _ROW = "\tkey", "\tbatch", "\trow"  # no header has a name with a leading tab


@dataclass(frozen=True)
class _Table:
    """The files that have the same column names."""

    segments: list[FileSegment]
    request: SchemaRequest

    @property
    def header(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.segments[0].schema.header)))

    @property
    def file_name(self) -> str:
        return normalize_column_name(re.split("/|, ", self.segments[0].label)[-1])

    @property
    def label(self) -> str:
        other_count = len(self.segments) - 1
        return self.segments[0].label + (f" and {other_count:,} more" if other_count else "")

    def list_columns(self, role: str) -> list[str]:
        """Return the names that suggest `role`: the configured one, and then the best."""
        rank_name = self.request.roles[role].rank_name
        ranks = {name: rank for name in self.header if (rank := rank_name(name))}
        configured = find_columns_by_name(self.header, self.request.get_configured_column(role) or "\t")
        return [self.header[index] for index in configured] + sorted(ranks, key=ranks.__getitem__)

    def read_frames(self, segment: FileSegment, names: Iterable[str]) -> Iterator[pl.DataFrame]:
        """Yield the columns `names` as text, with an error and a location for each malformed row."""
        columns = {name: find_columns_by_name(segment.schema.header, name)[0] for name in names}
        keys = {f"column:{index}": index for index in columns.values()}
        for table in read_tables(segment.with_columns(keys), _PARTITION_BYTES):
            rows = pl.DataFrame({name: cast_to_text(table.rows[f"column:{index}"]) for name, index in columns.items()})
            errors = table.rows.get_column(ERROR_COLUMN, default=pl.Series(dtype=pl.String).clear(rows.height))
            yield rows.with_columns(errors.alias(ERROR_COLUMN))


class _Link(NamedTuple):
    foreign_key: str
    table: _Table
    key: str
    columns: dict[str, str]  # the joined name of each column that is copied


def _select_table(tables: list[_Table], contents: str, name_pattern: str) -> _Table | None:
    tables = [table for table in tables if re.search(name_pattern, table.file_name)] or tables
    if len(tables) > 1:
        labels = " and ".join(table.label for table in tables)
        raise InputError(f"{labels} could each hold the {contents}. Set purchases to a glob that has only one of them.")
    return tables[0] if tables else None


def _find_keys(foreign_keys: list[str], table: _Table) -> tuple[str, str] | None:
    """Return a foreign key and its column in `table`: `order_id` refers to `order_id`, or to `id` in orders.csv."""
    for name in foreign_keys:
        stem = re.sub("^id|id$", "", normalize_column_name(name))
        for key in (name, "id", "entity_id") if stem in table.file_name else (name,):
            if indices := find_columns_by_name(table.header, key):
                return name, table.header[indices[0]]
    return None


class TableJoin:
    """The plan of a join. `links` is empty unless `segments` hold both order lines and their orders."""

    def __init__(self, segments: list[FileSegment], request: SchemaRequest) -> None:
        groups = defaultdict(list)
        for segment in segments:
            groups[frozenset(map(normalize_column_name, segment.schema.header))].append(segment)
        self._request = request
        self._tables = [_Table(group, request) for group in groups.values()]
        self._unmatched_row_count = 0
        self.links: list[_Link] = []
        related = [table for table in self._tables if not _UNRELATED_FILE_NAME.search(table.file_name)]
        # `items` or `products` in a table of orders is a count.
        with_items = [table for table in related if any(name[-1] not in "sS" for name in table.list_columns("item"))]
        line_tables = [table for table in with_items if table.list_columns("order")]
        order_tables = [
            table
            for table in related
            if table not in with_items and any(self._has_orders(table, lines) for lines in line_tables)
        ]
        if not order_tables:
            return
        lines = _select_table(line_tables, "order lines", "item|line|detail|product")
        assert lines is not None
        self._lines = lines
        self._header = lines.header
        with_users = [table for table in order_tables if table.list_columns("user")]
        orders = self._add_link("order", lines.list_columns("order"), with_users or order_tables, "order|sale")
        if orders:
            others = [table for table in related if table is not orders and not table.list_columns("order")]
            user_keys = [name for name in self._header if request.has_role("user", [name])]
            user_tables = [table for table in others if table not in with_items]
            self._add_link("user", user_keys, user_tables, "customer|user|client")
            self._add_link("item", lines.list_columns("item"), others, "product")

    @staticmethod
    def _has_orders(table: _Table, lines: _Table) -> bool:
        """Return whether `table` adds a role to `lines`. A day's file that has lost its item column adds none."""
        adds_role = any(
            table.list_columns(role) and not lines.list_columns(role) for role in ("user", "time", "status")
        )
        return adds_role and _find_keys(lines.list_columns("order"), table) is not None

    def _add_link(self, role: str, foreign_keys: list[str], tables: list[_Table], name_pattern: str) -> _Table | None:
        table = _select_table([table for table in tables if _find_keys(foreign_keys, table)], f"{role}s", name_pattern)
        if table is None or (keys := _find_keys(foreign_keys, table)) is None:
            return None
        # A customer's `created_at` or a product's `status` says nothing about a purchase, so few columns are copied.
        if role == "order":
            line_roles = ("item", "count", "name", "price", "brand")
            line_names = {name for line_role in line_roles for name in table.list_columns(line_role)}
            names = [name for name in table.header if name not in line_names]
        elif role == "user":
            names = table.list_columns("user")
        else:
            names = [name for item_role in ("name", "price", "brand") for name in table.list_columns(item_role)[:1]]
        settings = self._request.settings
        references = [getattr(settings, field.name) for field in fields(settings) if field.name.endswith("_column")]
        references += map("".join, re.findall(r'"([^"]+)"|(\w+)', settings.where or ""))
        referenced = {normalize_column_name(name) for name in references if name}
        names += [name for name in table.header if normalize_column_name(name) in referenced]
        columns = {}
        for name in dict.fromkeys(names):
            is_taken = find_columns_by_name(self._header, name) or normalize_column_name(name) == "name"
            joined_name = f"{role}_{name}" if is_taken else name
            if (
                name != keys[1]
                and joined_name not in self._header
                and not (is_taken and table.list_columns(role).count(name))
            ):
                columns[name] = joined_name
        self._header = [*self._header, *columns.values()]
        self.links.append(_Link(keys[0], table, keys[1], columns))
        return table

    def write_segments(self, directory: str, spill_directory: str) -> list[FileSegment]:
        """Write a Parquet file in `directory` for each file of lines, with its rows in their order."""
        batch_ranges: list[range] = []
        frames = self._read_lines(batch_ranges)
        for link in self.links:
            frames = self._join_frames(frames, link, spill_directory)
        batches = PartitionedSpillStore(spill_directory)
        for rows in frames:
            batches.partition_by_index(rows, _BATCH)
        segments: list[FileSegment] = []
        names = [*self._header, ERROR_COLUMN]
        for segment, indices in zip(self._lines.segments, batch_ranges, strict=True):
            parts = (list(batches.read_frames(index)) for index in indices)
            sorted_rows = (pl.concat(part).sort(_ROW).select(names) for part in parts if part)
            location = FileLocation(f"{directory}/joined-{len(segments)}.parquet", segment.label)
            rows_source = register_io_source(lambda *_, rows=sorted_rows: rows, schema=dict.fromkeys(names, pl.String))
            rows_source.sink_parquet(location.path, compression="lz4", statistics=False, row_group_size=1 << 16)
            joined = inspect_parquet(location, self._request)
            segments.append(replace(joined, schema=replace(joined.schema, dialect=segment.schema.dialect)))
        return segments

    def _read_lines(self, batch_ranges: list[range]) -> Iterator[pl.DataFrame]:
        """Yield numbered batches of lines, and append the range of each file's batch indices to `batch_ranges`."""
        index = 0
        for segment in self._lines.segments:
            start = index
            for rows in self._lines.read_frames(segment, self._lines.header):
                yield rows.with_row_index(_ROW).with_columns(pl.lit(index).alias(_BATCH))
                index += 1
            batch_ranges.append(range(start, index))

    def _join_frames(self, frames: Iterable[pl.DataFrame], link: _Link, directory: str) -> Iterator[pl.DataFrame]:
        """Left-join `link` by hash partitions, so that neither table has to fit in memory."""
        total_bytes = sum(segment.size for segment in self._lines.segments + link.table.segments)
        left_store = PartitionedSpillStore(directory, ceil(total_bytes / _PARTITION_BYTES))
        right_store = PartitionedSpillStore(directory, left_store.partition_count)
        for segment in link.table.segments:
            for rows in link.table.read_frames(segment, [link.key, *link.columns]):
                if rows[ERROR_COLUMN].count():
                    raise InputError(f"A row of {segment.label} {rows[ERROR_COLUMN].drop_nulls()[0]}. Fix the row.")
                keys = _normalize_keys(rows[link.key])
                copied = [pl.col(name).alias(joined_name) for name, joined_name in link.columns.items()]
                right_store.partition_by_hash(rows.select(keys, *copied).drop_nulls(_KEY), _KEY)
        for rows in frames:
            left_store.partition_by_hash(rows.with_columns(_normalize_keys(rows[link.foreign_key])), _KEY)
        for left, right in zip(left_store, right_store, strict=True):
            if (duplicates := right[_KEY].filter(right[_KEY].is_duplicated())).len():
                raise InputError(
                    f"Cannot join {link.table.label}: its key {link.key} is not unique ({duplicates.min()!r} is on "
                    "several rows). Keep one row for each key."
                )
            if link is self.links[0]:
                self._unmatched_row_count += left.join(right, _KEY, "anti").height
            yield left.join(right, _KEY, "left")

    def format_notes(self) -> list[str]:
        joins = ", ".join(f"{link.table.label} on {link.foreign_key}" for link in self.links)
        notes = [f"Joined {self._lines.label} with {joins}."]
        if self._unmatched_row_count:
            notes.append(f"Lines with no row in {self.links[0].table.label}: {self._unmatched_row_count:,}.")
        joined_tables = [self._lines, *(link.table for link in self.links)]
        if unused_labels := [table.label for table in self._tables if table not in joined_tables]:
            notes.append(f"Not joined, and not read: {', '.join(unused_labels)}.")
        return notes


def _normalize_keys(cells: pl.Series) -> pl.Series:
    return strip_float_suffix(parse_ids(cells, "order").values).alias(_KEY)
