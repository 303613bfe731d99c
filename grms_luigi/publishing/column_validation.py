"""Check that a table can store a result exactly. Databases silently round, pad and convert some values."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from grms_luigi.databases.sql import UUID_PATTERN, ColumnInfo, TableInfo, widen_float32
from grms_luigi.errors import DatabaseError
from grms_luigi.publishing.table_spec import SIMILAR_ITEM, USER_KEY, TableSpec

if TYPE_CHECKING:
    import polars as pl

type Violations = Iterator[tuple[pl.Series, str]]  # a mask of the invalid values, and the reason

INTEGER_BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
MANTISSA_BITS = {"float": 24, "double": 53}
NUMERIC_TYPES = {*INTEGER_BITS, *MANTISSA_BITS, "decimal"}
TEXT_TYPE_PATTERN = re.compile(r"(var)?(char|binary)|(tiny|medium|long)?(text|blob)|uuid")
SUGGESTED_TYPES = {str: "a VARCHAR that is long enough", int: "BIGINT", float: "DOUBLE"}
MAX_INT128 = 2**127 - 1
MAX_INT128_DIGITS = 38


def _parse_column_type(column: ColumnInfo) -> tuple[str, list[int]]:
    """Return, for example, "decimal" and [8, 2] for `decimal(8,2)`."""
    type_name = re.split(r"\W", column.normalized_type)[0]
    return type_name, [int(size) for size in re.findall(r"\d+", column.normalized_type)]


def validate_columns(table: TableInfo, table_spec: TableSpec) -> None:
    """Raise `DatabaseError` for a mismatch that can be detected without the rows."""
    for name in table_spec.required_column_names:
        if name not in table.columns:
            raise DatabaseError(
                f"The table {table.name} has no column {name}, but needs "
                f"{', '.join(table_spec.required_column_names)}. Add it, or choose another --table."
            )
    for name, column in table.columns.items():
        type_name, _ = _parse_column_type(column)
        if name in table_spec.column_names:
            if type_name not in NUMERIC_TYPES and not TEXT_TYPE_PATTERN.fullmatch(type_name):
                raise DatabaseError(
                    f"The column {name} of {table.name} is {column.declared_type}. Make it text or a number."
                )
        elif column.is_required or (table.is_managed and name in (USER_KEY.name, SIMILAR_ITEM.name)):
            raise DatabaseError(
                f"GRMS has no value for the column {name} of {table.name}. "
                "Give it a default, or choose another --table."
            )


def validate_values(frame: pl.DataFrame, table: TableInfo, live_name: str) -> None:
    """Raise `DatabaseError` if `table` would change a value of `frame`. The message names the table `live_name`."""
    for values in frame.iter_columns():
        column = table.columns[values.name]
        for is_invalid, reason in _find_violations(values, column):
            if not is_invalid.any():
                continue
            value = widen_float32(values.filter(is_invalid))[0]
            hint = f"Make the column {SUGGESTED_TYPES[type(value)]}, or drop the table and let GRMS create it."
            if table.is_managed:
                hint = "Shorten it in the purchases."
            raise DatabaseError(
                f"The value {value!r} {reason} for the column {values.name} {column.declared_type} of {live_name}. "
                + hint
            )


def _find_violations(values: pl.Series, column: ColumnInfo) -> Violations:
    import polars as pl

    type_name, sizes = _parse_column_type(column)
    if type_name in NUMERIC_TYPES and values.dtype == pl.String:
        numbers = values.cast(pl.Int128, strict=False)
        yield numbers.cast(pl.String).ne_missing(values), "is not a canonical integer"
        yield from _find_numeric_violations(numbers, column)
    elif type_name in NUMERIC_TYPES:
        yield from _find_numeric_violations(values, column)
    elif type_name == "uuid":
        yield ~values.cast(pl.String).str.contains(UUID_PATTERN), "is not a UUID in lower case"
    elif sizes:
        text = values.cast(pl.String).str
        lengths = text.len_bytes() if "binary" in type_name else text.len_chars()
        yield lengths > sizes[0], "is too long"
        if type_name == "binary":
            yield lengths < sizes[0], "would be padded"


def _find_numeric_violations(numbers: pl.Series, column: ColumnInfo) -> Violations:
    import polars as pl

    type_name, sizes = _parse_column_type(column)
    is_signed = "unsigned" not in column.normalized_type
    scale = 0
    if type_name in INTEGER_BITS:
        sign_bit_count = 1 if is_signed else 0
        upper_bound = 2 ** (INTEGER_BITS[type_name] - sign_bit_count)
    elif len(sizes) == 2:  # DECIMAL(8,2), and also FLOAT(8,2)
        precision, scale = sizes
        upper_bound = 10 ** min(precision - scale, MAX_INT128_DIGITS)
    elif numbers.dtype.is_float():
        return
    else:
        upper_bound = MAX_INT128

    if numbers.dtype.is_float():
        numbers = widen_float32(numbers)
        yield numbers.round(scale) != numbers, "would be rounded"
        yield numbers >= float(upper_bound), "is too large"
    else:
        numbers = numbers.cast(pl.Int128)
        lower_bound = -upper_bound if is_signed else 0
        yield (numbers >= upper_bound) | (numbers < lower_bound), "is out of range"
        if type_name in MANTISSA_BITS:
            yield numbers.abs() > 2 ** MANTISSA_BITS[type_name], "would be rounded"
