"""Copy a query's result to a CSV snapshot, whose bytes are the same whenever the rows are."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import closing
from itertools import chain, repeat
from operator import itemgetter
from typing import BinaryIO

from grms_luigi.databases.registry import create_backend
from grms_luigi.errors import InputError, SettingError
from grms_luigi.ingestion.settings import IngestionSettings

type Rows = Sequence[Sequence[object]]

_SELECT = re.compile(r"(?:\s|\(|(?:--|#)[^\n]*\n|/\*.*?\*/)*+(?:select|with)\b", re.I | re.S)


def write_snapshot(url: str, query: str | None, file: BinaryIO, settings: IngestionSettings | None = None) -> None:
    """Stream the rows of `query` into `file`, in a read-only transaction.

    Given the `settings` of a purchase log, leave empty the columns that GRMS will not use, such as addresses.
    """
    if not query or not _SELECT.match(query):
        raise SettingError("With purchases in a database, set query to a SELECT that returns user, item and count.")
    with closing(create_backend(url).stream_query(query)) as batches:
        first_batch = next(batches)
        header = _restore_function_arguments(first_batch.column_names, query)
        _write_rows([header], file)
        used_indices = _find_used_indices(header, first_batch.rows, settings)
        for batch in chain([first_batch], batches):
            _write_rows(_clear_unused_columns(batch.rows, used_indices, len(header)), file)


def _find_used_indices(header: list[str], rows: Rows, settings: IngestionSettings | None) -> set[int]:
    if settings is None:
        return set(range(len(header)))
    from grms_luigi.ingestion.inference import find_used_columns  # imports polars

    return find_used_columns(header, [list(map(_format_sample_cell, row)) for row in rows], settings)


def _format_sample_cell(cell: object) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return "" if cell is None else str(_normalize_cell(cell))


def _clear_unused_columns(rows: Rows, used_indices: set[int], column_count: int) -> Rows:
    if len(used_indices) == column_count:
        return rows
    columns = [
        map(itemgetter(index), rows) if index in used_indices else repeat("", len(rows))
        for index in range(column_count)
    ]
    return list(zip(*columns, strict=True))


def _write_rows(rows: Rows, file: BinaryIO) -> None:
    cell_types = map(type, chain.from_iterable(rows))
    if not {bytes, float}.isdisjoint(cell_types):
        rows = [[_normalize_cell(cell) for cell in row] for row in rows]
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    file.write(buffer.getvalue().encode())


def _restore_function_arguments(header: list[str], query: str) -> list[str]:
    """Rename a column "sum" to the query's SUM(qty). PostgreSQL omits the argument, which identifies the role."""
    for function in {"sum", "min", "max", "coalesce"}.intersection(header):
        is_alias = re.search(rf'\bas\s+"?{function}\b', query, re.I)
        is_called = re.search(rf"\b{function}\s*\(", query, re.I)
        if is_alias or not is_called:
            continue
        calls = re.findall(rf"\b{function}\s*\([^()]*\)(?=\s*(?:,|from\b))", query, re.I)
        if len(calls) != header.count(function):
            raise SettingError(f"The query's column {function} needs a name, as in SUM(...) AS quantity.")
        header = [calls.pop(0) if name == function else name for name in header]
    return header


def _normalize_cell(cell: object) -> object:
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    try:
        return cell.decode() if isinstance(cell, bytes) else cell
    except UnicodeDecodeError:
        raise InputError("The query returns binary values. Select them in hexadecimal, as HEX(column) does.") from None
