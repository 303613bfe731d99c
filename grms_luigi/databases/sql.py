"""Describe tables and columns, and convert names and values to and from SQL."""

import hashlib
import json
import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

type Rename = tuple[str, str]  # a table's current name and its next one

# GRMS adds, retypes or drops these in a table that it manages. The order is an input of stored checksums.
STANDARD_COLUMNS = ("uid", "gid", "other", "exp", "pos", "because")
MANAGED_TABLE_COMMENT = "Made by GRMS, format 1"
UUID_PATTERN = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"  # as a server prints one


@dataclass(frozen=True)
class ColumnInfo:
    """A column of an existing table."""

    declared_type: str  # such as "character varying(20)"
    normalized_type: str  # the same in MySQL's spelling: "varchar(20)"
    is_required: bool  # NOT NULL, with no default
    collation: str | None = None  # set only if the character set may lack some characters

    @property
    def is_numeric(self) -> bool:
        return bool(re.match(r"(tiny|small|medium|big)?int|float|double|decimal", self.normalized_type))


@dataclass(frozen=True)
class TableInfo:
    name: str
    columns: dict[str, ColumnInfo]  # keyed by lower-case name
    is_managed: bool  # GRMS created the table, and may redefine its columns


class ColumnType(Enum):
    TEXT = auto()  # compared byte for byte
    INTEGER = auto()
    BIGINT = auto()
    DOUBLE = auto()


@dataclass(frozen=True)
class ColumnDefinition:
    """A column to create."""

    name: str
    type: ColumnType
    is_nullable: bool = False
    max_length: int = 0  # of a TEXT value, in characters

    def format_sql(self, type_sql: str) -> str:
        constraint = "" if self.is_nullable else " NOT NULL"
        return f"{quote_identifiers(self.name)} {type_sql}{constraint}"


@dataclass(frozen=True)
class TableDefinition:
    columns: tuple[ColumnDefinition, ...]
    primary_key: tuple[str, ...]

    def list_obsolete_columns(self, live_table: TableInfo) -> list[str]:
        """Return the standard columns that `live_table` has and this definition lacks."""
        defined_names = {column.name for column in self.columns}
        return [name for name in STANDARD_COLUMNS if name in live_table.columns and name not in defined_names]


def quote_identifiers(*names: str) -> str:
    return ", ".join('"' + name.replace('"', '""') + '"' for name in names)


def quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def decode_id(value: bytes | str | float) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else str(int(value))


def strip_zero_fraction(decimal: str) -> str:
    """Return "17850" for "17850.000", which is how a DECIMAL column prints that id."""
    integer_part, _, fraction = decimal.partition(".")
    return decimal if fraction.strip("0") else integer_part


def widen_float32(values: pl.Series) -> pl.Series:
    """Convert Float32 0.1 to the double 0.1, as the files show it. A direct cast would give 0.10000000149."""
    import polars as pl

    return values.cast(pl.String).cast(pl.Float64) if values.dtype == pl.Float32 else values


def compute_stable_hash(value: object) -> str:
    """Hash the JSON of `value`. Users' databases store the results, so the algorithm is part of the format."""
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]
