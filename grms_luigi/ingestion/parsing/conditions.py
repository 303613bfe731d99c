"""Evaluate the setting `where`, a SQL condition on a file's own columns, with polars."""

import re
from dataclasses import replace
from datetime import datetime
from itertools import islice, product

import polars as pl

from grms_luigi.errors import SettingError
from grms_luigi.ingestion.cells import ParsedColumn, format_cell_error, strip_cells
from grms_luigi.ingestion.parsing.timestamps import DateOrder, parse_timestamps
from grms_luigi.ingestion.schema.column_matching import find_columns_by_name, format_column_names
from grms_luigi.ingestion.schema.table_schema import ConditionType, Row, TableSchema

_EXAMPLE_VALUES = {
    ConditionType.NUMBER: 1.0,
    ConditionType.TEXT: "2024-01-01",
    ConditionType.TIME: datetime(2024, 1, 1),
    ConditionType.BOOLEAN: True,
}
_BOOLEANS = {"true": True, "t": True, "yes": True, "1": True, "false": False, "f": False, "no": False, "0": False}
_QUOTED_TEXT_OR_USER = re.compile(r"""('[^']*'|"[^"]*")|\buser\b""", re.I)
_ISO_DATE_PATTERN = r"^\d{4}-\d\d-"
_MAX_TYPE_COMBINATIONS = 2000


def _build_condition_error(where: str, reason: object) -> SettingError:
    return SettingError(f"The setting where={where!r} cannot be used: {str(reason).splitlines()[0].rstrip('.')}.")


def _parse_condition(where: str) -> pl.Expr:
    # Unquoted, `user` is a SQL function and not a column.
    sql = _QUOTED_TEXT_OR_USER.sub(lambda match: match[1] or f'"{match[0]}"', where)
    try:
        pl.SQLContext(rows=pl.LazyFrame()).execute(f"SELECT 1 FROM rows WHERE ({sql}\n)")
    except pl.exceptions.SQLInterfaceError as error:  # `sql_expr` alone ignores text after a complete condition
        if "parser" in str(error):
            raise _build_condition_error(where, error) from None
    except pl.exceptions.PolarsError:
        pass  # the frame has no columns
    try:
        return pl.sql_expr(sql)
    except pl.exceptions.PolarsError as error:
        raise _build_condition_error(where, error) from None


def find_condition_columns(where: str, header: Row, label: str) -> dict[str, int]:
    """Return the index of each column that `where` names."""
    indices = {}
    for name in _parse_condition(where).meta.root_names():
        matches = find_columns_by_name(header, name)
        if not matches:
            hint = "Put 'text' in single quotes, and a name with spaces in double quotes"
            reason = f"{label} has no column {name!r}, only {format_column_names(header)}. {hint}"
            raise _build_condition_error(where, reason)
        indices[name] = matches[0]
    return indices


def add_condition_columns(schema: TableSchema, sample_rows: list[Row], where: str, label: str) -> TableSchema:
    """Return `schema` with the columns of `where`, and the first types for them that make it a boolean."""
    header = schema.header or [f"column_{index + 1}" for index in range(schema.max_field_count)]
    indices = find_condition_columns(where, header, label)
    possible_types = [_list_possible_types([row[index] for row in sample_rows]) for index in indices.values()]
    condition = _parse_condition(where)
    failures: list[str] = []
    for combination in islice(product(*possible_types), _MAX_TYPE_COMBINATIONS):
        types = dict(zip(indices, combination, strict=True))
        probe = pl.DataFrame({name: [_EXAMPLE_VALUES[column_type]] for name, column_type in types.items()})
        try:
            if probe.select(condition).dtypes == [pl.Boolean]:
                condition_columns = {f"where:{name}": index for name, index in indices.items()}
                return replace(schema, columns={**schema.columns, **condition_columns}, condition_types=types)
            failures.insert(0, "it is neither true nor false")
        except pl.exceptions.PolarsError as error:
            failures.append(str(error))
    raise _build_condition_error(where, failures[0])


def _list_possible_types(sample_cells: list[str]) -> list[ConditionType]:
    """Return the types as which at least half of the non-empty cells can be parsed."""
    cells = strip_cells(pl.Series(sample_cells, dtype=pl.String)).drop_nulls()
    return [
        column_type
        for column_type in ConditionType
        if any(2 * _convert_cells(cells, column_type, order).count() >= len(cells) for order in DateOrder)
    ]


def evaluate_condition(rows: pl.DataFrame, schema: TableSchema, where: str, order: DateOrder | None) -> ParsedColumn:
    """Return whether each raw row satisfies `where`, with an error for each cell that is not of its column's type."""
    columns = {}
    errors = []
    for name, column_type in schema.condition_types.items():
        cells = rows[f"where:{name}"]
        if column_type is ConditionType.TEXT and schema.columns[cells.name] == schema.columns.get("time"):
            columns[name] = _format_iso_times(cells, order)
        else:
            columns[name] = _convert_cells(cells, column_type, order)
        if column_type is not ConditionType.TEXT and columns[name].null_count() > cells.null_count():
            escaped_name = name.replace("{", "(").replace("}", ")")
            error = format_cell_error(escaped_name, pl.lit(strip_cells(cells)), f"is no {column_type} for where")
            errors.append(pl.when(columns[name].is_null()).then(error))
    try:
        # The first column keeps the frame's height, in case the condition is a constant.
        matches = rows.select(pl.first()).with_columns(**columns).with_columns(_parse_condition(where).alias(""))[""]
    except pl.exceptions.PolarsError as evaluation_error:
        raise _build_condition_error(where, evaluation_error) from None
    return ParsedColumn(matches.fill_null(False), pl.select(pl.coalesce(errors)).to_series() if errors else None)


def _convert_cells(cells: pl.Series, column_type: ConditionType, date_order: DateOrder | None) -> pl.Series:
    if column_type is ConditionType.TIME:
        return pl.from_epoch(parse_timestamps(cells, date_order).values)
    text = strip_cells(cells)
    if column_type is ConditionType.NUMBER:
        return text.str.replace(r"^(-?\d+),(\d\d?)$", "$1.$2").cast(pl.Float64, strict=False)
    if column_type is ConditionType.BOOLEAN:
        return text.str.to_lowercase().replace_strict(_BOOLEANS, default=None)
    return text


def _format_iso_times(cells: pl.Series, date_order: DateOrder | None) -> pl.Series:
    """Return times as ISO text, the only format whose text order is chronological."""
    text = strip_cells(cells)
    is_iso = text.str.contains(_ISO_DATE_PATTERN)
    if is_iso.all():
        return text
    times = _convert_cells(cells, ConditionType.TIME, date_order)
    iso_text = times.dt.to_string("%F %T").str.strip_suffix(" 00:00:00")
    return pl.select(pl.when(is_iso).then(text).otherwise(iso_text)).to_series()
