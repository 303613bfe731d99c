"""Create and fill a staging table, and verify that it holds the result exactly."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

import polars as pl

from grms_luigi.databases.publish_session import InsertBatch, PublishSession, RowsRejectedError
from grms_luigi.databases.sql import ColumnDefinition, ColumnType, TableDefinition, TableInfo
from grms_luigi.errors import DatabaseError
from grms_luigi.publishing.column_validation import validate_values
from grms_luigi.publishing.destination import ProgressCallback
from grms_luigi.publishing.marker import TableNames
from grms_luigi.publishing.table_spec import ColumnRole, ResultSet

type Chunk = list[InsertBatch]

ROWS_PER_CHUNK = 100_000  # a long key range for each writer, so that writers seldom contend for a page


def load_staging_table(
    session: PublishSession, names: TableNames, result_set: ResultSet, report_progress: ProgressCallback
) -> TableInfo:
    staging_table = _create_staging_table(session, names, result_set)
    chunks = _encode_chunks(session, result_set, staging_table, names.live)
    primary_key = result_set.table_spec.primary_key
    is_large = result_set.row_count > ROWS_PER_CHUNK
    loaded_row_count = 0
    try:
        with session.open_writers(staging_table, names.live, primary_key, is_large=is_large) as writers:
            for row_count in _insert_chunks(chunks, writers, staging_table):
                loaded_row_count += row_count
                report_progress(f"Loading {names.live}", loaded_row_count / max(result_set.row_count, loaded_row_count))
    except RowsRejectedError as error:
        row_description = f"the row {error.row}" if error.row else "a row"
        raise DatabaseError(
            f"The table {names.live} rejects {row_description}: {str(error).replace(staging_table.name, names.live)}. "
            f"Its keys and constraints must allow every row. {session.exact_ids_hint}"
        ) from None
    _verify_staging_table(session, result_set, staging_table, names.live)
    return staging_table


def _create_staging_table(session: PublishSession, names: TableNames, result_set: ResultSet) -> TableInfo:
    live_table = session.describe_table(names.live)
    if live_table and not live_table.is_managed:
        session.copy_table_definition(live_table.name, names.staging)
    else:
        session.create_managed_table(names.staging, _build_table_definition(result_set), live_table)
    staging_table = session.describe_table(names.staging)
    assert staging_table
    return staging_table


def _build_table_definition(result_set: ResultSet) -> TableDefinition:
    score_type = ColumnType.BIGINT if result_set.has_integer_scores else ColumnType.DOUBLE
    numeric_types = {ColumnRole.SCORE: score_type, ColumnRole.RANK: ColumnType.INTEGER}
    columns = tuple(
        ColumnDefinition(
            column.name,
            numeric_types.get(column.role, ColumnType.TEXT),
            is_nullable=column.role is ColumnRole.EXPLANATION,
            max_length=result_set.max_id_lengths.get(column.name, 0),
        )
        for column in result_set.table_spec.columns
    )
    return TableDefinition(columns, result_set.table_spec.primary_key)


def _encode_chunks(session: PublishSession, result_set: ResultSet, table: TableInfo, live_name: str) -> Iterator[Chunk]:
    column_names = [name for name in result_set.table_spec.column_names if name in table.columns]
    for frame in result_set.read_frames():
        for rows in frame.select(column_names).iter_slices(ROWS_PER_CHUNK):
            validate_values(rows, table, live_name)
            yield list(session.encode_batches(rows, table))


def _insert_chunks(chunks: Iterator[Chunk], writers: list[PublishSession], table: TableInfo) -> Iterator[int]:
    """Send each chunk to the next idle writer while this thread encodes another. Yield each chunk's row count."""
    idle_writers = SimpleQueue[PublishSession]()
    for writer in writers:
        idle_writers.put(writer)

    def insert_chunk(chunk: Chunk) -> int:
        writer = idle_writers.get()
        try:
            return sum(_insert_batch(writer, table, batch) for batch in chunk)
        finally:
            idle_writers.put(writer)

    pending = deque[Future[int]]()
    with ThreadPoolExecutor(len(writers)) as pool:
        try:
            for chunk in chunks:
                pending.append(pool.submit(insert_chunk, chunk))
                if len(pending) > len(writers):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def _insert_batch(session: PublishSession, table: TableInfo, batch: InsertBatch) -> int:
    try:
        session.insert_batch(table, batch)
    except RowsRejectedError as error:
        if not session.reports_rejected_row:
            error.row = _find_rejected_row(session, table, batch.rows)
        raise
    return batch.rows.height


def _find_rejected_row(session: PublishSession, table: TableInfo, rows: pl.DataFrame) -> dict[str, object]:
    """Bisect `rows` to find the first one that the database rejects."""
    while rows.height > 1:
        middle = rows.height // 2
        try:
            for batch in session.encode_batches(rows[:middle], table):
                session.insert_batch(table, batch)
            rows = rows[middle:]
        except RowsRejectedError:
            rows = rows[:middle]
    return rows.select(pl.all().cast(pl.String)).row(0, named=True)


def _verify_staging_table(session: PublishSession, result_set: ResultSet, table: TableInfo, live_name: str) -> None:
    row_count = session.count_rows(table.name)
    if row_count != result_set.row_count:
        raise DatabaseError(
            f"{row_count:,} rows of {result_set.row_count:,} reached the database, so {live_name} is unchanged."
        )
    key_column = result_set.table_spec.key_column
    if not key_column or table.is_managed:
        return
    if colliding_ids := session.find_colliding_ids(table.name, key_column):
        raise DatabaseError(
            f"The table {live_name} treats the {key_column} {colliding_ids[0]!r} and {colliding_ids[1]!r} "
            f"as equal. {session.exact_ids_hint}"
        )
