"""Read the small tables that accompany the interactions: lists of ids and lists of pairs."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import polars as pl

from grms_luigi.databases.registry import is_database_url
from grms_luigi.errors import InputError, SettingError
from grms_luigi.ingestion.cells import ERROR_COLUMN, strip_cells
from grms_luigi.ingestion.discovery import discover_files, is_query
from grms_luigi.ingestion.drift import SCAN_BYTES
from grms_luigi.ingestion.formats.detection import inspect_file, read_tables
from grms_luigi.ingestion.formats.segments import SNAPSHOT_NAME, FileSegment
from grms_luigi.ingestion.formats.tables import RawTable, concatenate_tables, validate_encoding
from grms_luigi.ingestion.formats.workbook import close_workbook
from grms_luigi.ingestion.inference import select_columns
from grms_luigi.ingestion.parsing.ids import parse_ids
from grms_luigi.ingestion.query import write_snapshot
from grms_luigi.ingestion.schema.column_matching import SchemaRequest
from grms_luigi.ingestion.schema.roles import ID_LIST_ROLES, PAIR_ROLES, Role, filter_role_keys
from grms_luigi.ingestion.schema.table_schema import TableSchema
from grms_luigi.ingestion.settings import IngestionSettings


@contextmanager
def open_segments(source: str, query: str | None, request: SchemaRequest) -> Iterator[list[FileSegment]]:
    """Yield a segment for each file or sheet of `source`, or for the result of `query` if it is a database URL."""
    with ExitStack() as stack:
        stack.callback(close_workbook)
        path = source
        if is_database_url(source):
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="grms-"))
            path = f"{directory}/{SNAPSHOT_NAME}"
            with open(path, "wb") as snapshot:
                write_snapshot(source, query, snapshot)
        files = discover_files(path, "Check the setting that names it.")
        yield [segment for file in files for segment in inspect_file(file, request)]


def _read_tables(
    source: str, query: str | None, roles: Mapping[str, Role], encoding: str | None
) -> list[tuple[RawTable, TableSchema]]:
    request = SchemaRequest(IngestionSettings(encoding=encoding), roles=roles)
    results = []
    with open_segments(source, query, request) as segments:
        for segment in select_columns(segments, request)[0]:
            parts = [validate_encoding(part, segment.schema) for part in read_tables(segment, SCAN_BYTES)]
            if not parts:
                continue
            table = concatenate_tables(parts)
            errors = table.rows.get_column(ERROR_COLUMN, default=None)
            raise_first_error(errors, table, " Put quotes around a value that holds a comma.")
            for key in filter_role_keys(table.rows.columns, "blank"):
                raise_first_error("has a second value, " + strip_cells(table.rows[key]), table)
            results.append((table, segment.schema))
    return results


def raise_first_error(errors: pl.Series | None, table: RawTable, hint: str = "") -> None:
    """Raise InputError if `errors` has any value: skipping a row of a side table would silently drop a rule."""
    if errors is not None and errors.count():
        index = errors.is_not_null().arg_true()[0]
        raise InputError(f"{table.locate_row(index)}: {errors[index]}.{hint}")


def read_side_tables(
    value: str, roles: Mapping[str, Role], database_url: str | None, encoding: str | None
) -> list[tuple[RawTable, TableSchema]]:
    """Return the columns of `roles` in each table of `value`, which is a path or a SELECT on `database_url`."""
    if not is_query(value):
        return _read_tables(value, None, roles, encoding)
    if not (database_url and is_database_url(database_url)):
        raise SettingError(f"The list {value[:60]!r} is a query, but there is no database to run it on.")
    return _read_tables(database_url, value, roles, encoding)


def _read_id_table(
    value: str, roles: Mapping[str, Role], database_url: str | None, encoding: str | None
) -> pl.DataFrame:
    frames = [pl.DataFrame(schema=dict.fromkeys(roles, pl.String))]
    for table, schema in read_side_tables(value, roles, database_url, encoding):
        columns = {role: parse_ids(table.rows[role], role) for role in roles}
        for column in columns.values():
            raise_first_error(column.errors, table)
        ids = pl.DataFrame({role: column.values for role, column in columns.items()})
        empty_roles = [role for role in roles if not ids[role].count()]
        if 0 < len(empty_roles) < len(roles):
            raise InputError(f"{table.locate_row(0)}: has no {empty_roles[0]}, and nor has any other row.")
        is_repeated_header = pl.all_horizontal(pl.all().is_in(schema.header))
        frames.append(ids.filter(~is_repeated_header))
    return pl.concat(frames).drop_nulls().unique(maintain_order=True)


def read_ids(value: str, role: str, database_url: str | None = None, encoding: str | None = None) -> pl.Series:
    """Return the distinct user or item ids of `value`, which is a path or a SELECT on `database_url`."""
    return _read_id_table(value, {role: ID_LIST_ROLES[role]}, database_url, encoding)[role]


def read_pairs(value: str, database_url: str | None = None, encoding: str | None = None) -> pl.DataFrame:
    """Return the distinct (user, item) pairs of `value`, which is a path or a SELECT on `database_url`."""
    return _read_id_table(value, PAIR_ROLES, database_url, encoding)
