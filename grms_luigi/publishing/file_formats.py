"""Write a result set to an open file, one frame at a time, and read a published file back."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, BinaryIO

import polars as pl
from polars.io.plugins import register_io_source

from grms_luigi.errors import JobError
from grms_luigi.publishing.guards import ITEM_SAMPLE_ROW_COUNT, LiveResult
from grms_luigi.publishing.table_spec import ITEM, SCORE, USER_KEY, ColumnRole, ResultSet, TableSpec
from grms_luigi.publishing.table_statistics import TableStatistics

type FractionCallback = Callable[[float], None]

PROGRESS_INTERVAL_SECONDS = 0.2
FORMULA_PREFIX_PATTERN = r"[=+\-@]"


def _build_schema(result_set: ResultSet) -> pl.Schema:
    score_type = pl.Int64 if result_set.has_integer_scores else pl.Float32
    numeric_types = {ColumnRole.SCORE: score_type, ColumnRole.RANK: pl.Int32}
    columns = result_set.table_spec.columns
    return pl.Schema({column.name: numeric_types.get(column.role, pl.String) for column in columns})


def _read_frames(result_set: ResultSet, report_fraction: FractionCallback) -> Iterator[pl.DataFrame]:
    """Yield each frame while another thread prefetches the next one."""
    frames = result_set.read_frames()
    row_count = 0
    with ThreadPoolExecutor(1) as pool:
        next_frame = pool.submit(next, frames, None)
        while (frame := next_frame.result()) is not None:
            next_frame = pool.submit(next, frames, None)
            yield frame.select(result_set.table_spec.column_names)
            row_count += frame.height
            report_fraction(row_count / max(result_set.row_count, row_count, 1))
    if row_count != result_set.row_count:
        raise JobError(f"The last step yielded {row_count:,} rows of {result_set.row_count:,}. Nothing was published.")


def write_tsv(result_set: ResultSet, file: BinaryIO, report_fraction: FractionCallback) -> None:
    # Nothing is quoted, so a cell cannot hold a separator. A spreadsheet would unquote `"=1+1"` into a formula.
    cells = pl.col(result_set.table_spec.get_column_names(ColumnRole.PRODUCT)).str.replace_all(r"[\t\r\n]+", " ")
    escaped_cells = cells.str.replace(f'^({FORMULA_PREFIX_PATTERN}|")', "'$0")
    for frame in _read_frames(result_set, report_fraction):
        rows = frame.select(*result_set.table_spec.required_column_names, escaped_cells)
        rows.write_csv(file, separator="\t", include_header=False, quote_style="never")


def write_csv(result_set: ResultSet, file: BinaryIO, report_fraction: FractionCallback) -> None:
    pl.DataFrame(schema=_build_schema(result_set)).write_csv(file)
    # A spreadsheet would evaluate an id such as `=1+1` as a formula. After an apostrophe it is text.
    escaped_ids = pl.col(pl.String).str.replace(f"^{FORMULA_PREFIX_PATTERN}", "'$0")
    for frame in _read_frames(result_set, report_fraction):
        frame.with_columns(escaped_ids).write_csv(file, include_header=False)


def write_parquet(result_set: ResultSet, file: BinaryIO, report_fraction: FractionCallback) -> None:
    # polars pulls the frames on its own threads, so progress and errors are passed back to the calling thread.
    fractions = [0.0]
    errors: list[Exception] = []

    def yield_frames(*_: object) -> Iterator[pl.DataFrame]:
        try:
            yield from _read_frames(result_set, fractions.append)
        except Exception as error:
            errors.append(error)

    source = register_io_source(yield_frames, schema=_build_schema(result_set))
    with ThreadPoolExecutor(1) as pool:
        sink = pool.submit(source.sink_parquet, file)
        while wait([sink], timeout=PROGRESS_INTERVAL_SECONDS).not_done:
            report_fraction(fractions[-1])
    if errors:
        raise errors[0]
    try:
        sink.result()
    except pl.exceptions.ComputeError as error:  # polars reports a full disk this way
        raise OSError(error) from error
    report_fraction(1.0)


WRITERS = {".tsv": write_tsv, ".csv": write_csv, ".parquet": write_parquet}


def _scan_file(path: str, extension: str, table_spec: TableSpec) -> pl.LazyFrame:
    if extension == ".parquet":
        return pl.scan_parquet(path, glob=False)
    if extension == ".csv":
        unescaped_ids = pl.all().str.replace(f"^'({FORMULA_PREFIX_PATTERN})", "$1")
        return pl.scan_csv(path, glob=False, infer_schema=False).with_columns(unescaped_ids)
    rows = pl.scan_csv(path, glob=False, separator="\t", has_header=False, quote_char=None, infer_schema=False)
    return rows.rename(dict(zip(rows.collect_schema(), table_spec.required_column_names, strict=False)))


def read_live_file(
    path: str, extension: str, table_spec: TableSpec, statistics: TableStatistics | None, *, recount: bool
) -> LiveResult | None:
    """Return what the guards read from a local file, or None if it holds no lists.

    The rows and lists are counted in the file if `recount` is set or the stored `statistics` are lost.
    """
    key = pl.col(str(table_spec.key_column)).cast(pl.String)
    try:
        rows = _scan_file(path, extension, table_spec)
        items = rows.head(ITEM_SAMPLE_ROW_COUNT).select(pl.col(table_spec.item_column).cast(pl.String)).collect()
        if recount or not statistics:
            counts = rows.select(row_count=pl.len(), list_count=key.n_unique()).collect(engine="streaming")
            values = counts.row(0, named=True)
            statistics = replace(statistics, **values) if statistics else TableStatistics(**values)
    except pl.exceptions.PolarsError:
        return None
    if not statistics.row_count:
        return None

    def find_existing_keys(keys: list[str]) -> set[str]:
        return set(rows.select(key).filter(key.is_in(keys)).unique().collect(engine="streaming").to_series())

    return LiveResult(statistics, find_existing_keys, items.to_series().drop_nulls().to_list)


def copy_without_users(path: str, extension: str, user_ids: list[str], file: BinaryIO) -> dict[str, Any] | None:
    """Copy the rows of other users to `file`, and return their counts. Return None if `user_ids` have no rows."""
    user_id = pl.col(USER_KEY.name).cast(pl.String)
    if not os.path.getsize(path):
        return None
    try:
        if extension == ".csv":  # the rows keep their escapes
            rows = pl.scan_csv(path, glob=False, infer_schema=False, raise_if_empty=False)
            user_id = user_id.str.replace(f"^'({FORMULA_PREFIX_PATTERN})", "$1")
        else:
            rows = _scan_file(path, extension, TableSpec("", (USER_KEY, ITEM, SCORE)))
        is_excluded = user_id.is_in(user_ids).fill_null(value=False)
        if not rows.select(is_excluded.any()).collect(engine="streaming").item():
            return None
        rows = rows.filter(~is_excluded)
        if extension == ".parquet":
            rows.sink_parquet(file)
        elif extension == ".csv":
            rows.sink_csv(file)
        else:
            rows.sink_csv(file, separator="\t", include_header=False, quote_style="never")
        counts = rows.select(row_count=pl.len(), list_count=user_id.n_unique()).collect(engine="streaming")
    except pl.exceptions.PolarsError as error:  # its message may quote a row
        raise OSError(f"its rows could not be copied as {extension} ({type(error).__name__}).") from None
    return counts.row(0, named=True)
