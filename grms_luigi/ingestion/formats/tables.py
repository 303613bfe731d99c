"""The output of every format reader: the selected columns, unparsed, with the location of each row."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, batched

import polars as pl
import xxhash

from grms_luigi.ingestion.cells import ERROR_COLUMN
from grms_luigi.ingestion.formats.encoding import UTF8, TextEncoding, UncertainEncodingError, is_misdecoded_utf8
from grms_luigi.ingestion.formats.segments import ESTIMATED_ROW_BYTES
from grms_luigi.ingestion.schema.column_names import tokenize_column_name
from grms_luigi.ingestion.schema.table_schema import Row, TableSchema

_MAX_RECORDS_PER_TABLE = 20_000  # bounds the memory of the Python strings
_MAX_TABLES_WITHOUT_RECHUNK = 8
_ENCODING_SENSITIVE_ROLES = ("user", "item", "status", "event")

type Locator = Callable[[int], str]  # from an index to its file and line, for messages
type Record = tuple[int, Sequence[str | None] | str]  # a line index, and its cells or an error message


@dataclass(frozen=True)
class RawTable:
    rows: pl.DataFrame  # a column for each role, and optionally ERROR_COLUMN
    locate_row: Locator
    size: int  # estimated, in bytes of text
    encoding: TextEncoding = UTF8


def build_table(records: Iterable[Record], schema: TableSchema, locate_line: Locator) -> RawTable:
    line_indices = []
    rows = []
    errors = []
    null_row = [None] * schema.max_field_count
    for line_index, cells in records:
        line_indices.append(line_index)
        errors.append(cells if isinstance(cells, str) else None)
        rows.append(null_row if isinstance(cells, str) else [*cells, *null_row[len(cells) :]])
    columns = {role: [row[index] for row in rows] for role, index in schema.columns.items()}
    columns[ERROR_COLUMN] = errors
    frame = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
    return RawTable(frame, lambda row_index: locate_line(line_indices[row_index]), int(frame.estimated_size()))


def build_tables(
    records: Iterable[Record], schema: TableSchema, locate_line: Locator, batch_bytes: int
) -> Iterator[RawTable]:
    batch_size = min(batch_bytes // ESTIMATED_ROW_BYTES + 1, _MAX_RECORDS_PER_TABLE)
    for batch in batched(records, batch_size, strict=False):
        yield build_table(batch, schema, locate_line)


def expand_baskets(rows: Iterable[tuple[int, Row]], unique_label: str) -> Iterator[Record]:
    """Yield an order id and an item for each cell. `unique_label` keeps the ids distinct from those of other chunks."""
    prefix = xxhash.xxh3_64_hexdigest(unique_label.encode(errors="replace"))
    for line_index, row in rows:
        order_id = f"{prefix}-{line_index}"
        yield from ((line_index, (order_id, item)) for item in row if item.strip() not in ("", "NA"))  # R pads with NA


def concatenate_tables(tables: Sequence[RawTable]) -> RawTable:
    row_offsets = [0, *accumulate(table.rows.height for table in tables)]

    def locate_row(row_index: int) -> str:
        table_index = bisect_right(row_offsets, row_index) - 1
        return tables[table_index].locate_row(row_index - row_offsets[table_index])

    rechunk = len(tables) > _MAX_TABLES_WITHOUT_RECHUNK
    rows = pl.concat([table.rows for table in tables], how="diagonal_relaxed", rechunk=rechunk)
    return RawTable(rows, locate_row, sum(table.size for table in tables))


def validate_encoding(table: RawTable, schema: TableSchema) -> RawTable:
    """Mark the rows that are UTF-8 in a file of another encoding as malformed.

    Raises:
        UncertainEncodingError: An id depends on an uncertain guess, which no recognized column name confirms.
    """
    encoding_name = table.encoding.name
    if encoding_name.startswith("utf"):
        return table
    is_confirmed = any(not name.isascii() and tokenize_column_name(name) for name in schema.header)
    errors = [pl.col(ERROR_COLUMN)] if ERROR_COLUMN in table.rows else []
    for role in _ENCODING_SENSITIVE_ROLES:
        if role not in table.rows:
            continue
        values = table.rows[role].unique(maintain_order=True)
        non_ascii_values = values.filter(values.str.contains(r"[^\x00-\x7f]")).to_list()
        if non_ascii_values and table.encoding.is_uncertain and not is_confirmed:
            row_index = (table.rows[role] == non_ascii_values[0]).arg_true()[0]
            raise UncertainEncodingError(table.locate_row(row_index), encoding_name, f"the {role}", non_ascii_values[0])
        utf8_values = [value for value in non_ascii_values if is_misdecoded_utf8(value, encoding_name)]
        if utf8_values:
            message = (
                f"the {role} is in UTF-8, but the rest of the file is in {encoding_name}; save it all in one encoding"
            )
            errors.append(pl.when(pl.col(role).is_in(utf8_values)).then(pl.lit(message)))
    if not errors:
        return table
    return replace(table, rows=table.rows.with_columns(pl.coalesce(errors).alias(ERROR_COLUMN)))
