"""Format rows for the INSERT statements of MySQL and MariaDB."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from grms_luigi.databases.publish_session import InsertBatch

if TYPE_CHECKING:
    import polars as pl

type Payload = str | bytes  # the VALUES of an INSERT, or a file for LOAD DATA


def encode_insert_values(frame: pl.DataFrame, max_bytes: int) -> Iterator[InsertBatch[Payload]]:
    """Yield slices of `frame`, each with the text between the outer parentheses of its VALUES."""
    import polars as pl

    def format_literal(name: str) -> pl.Expr:
        if frame.schema[name] != pl.String:
            return pl.col(name).cast(pl.String)
        return pl.format("'{}'", pl.col(name).str.replace_all("'", "''", literal=True)).fill_null("NULL")

    row_separator = "),("
    row_texts = frame.select(pl.concat_str(map(format_literal, frame.columns), separator=",")).to_series()
    max_row_bytes = row_texts.str.len_bytes().top_k(1).item() + len(row_separator)
    row_count = max(1, max_bytes // max_row_bytes)
    for start in range(0, frame.height, row_count):
        values = row_texts.slice(start, row_count).str.join(row_separator).item()
        yield InsertBatch(frame.slice(start, row_count), values)
