"""The result of schema inference for one file or sheet."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, Self

SAMPLE_ROW_COUNT = 100
HIVE_SEPARATOR = "\x01"

type Row = list[str]


class ConditionType(StrEnum):
    """The type of a column in the setting `where`. Inference tries the types in this order."""

    NUMBER = "number"
    TEXT = "text"
    TIME = "time"
    BOOLEAN = "switch"


class ColumnDescription(NamedTuple):
    """One line of the output of `grms init`."""

    name: str
    samples: list[str]
    role: str | None
    reason: str


@dataclass(frozen=True)
class CsvDialect:
    separator: str
    has_double_colons: bool = False  # the file's separator is `::`, which the reader replaces with `separator`
    is_verbatim: bool = False  # GRMS wrote the file, so its quoting needs no repair
    quoting: str | None = None  # the setting `quoting`

    @property
    def quoted_separator(self) -> bytes | None:
        """The separator, or None if fields are never quoted: Hive writes quotes as ordinary characters."""
        return None if self.separator == HIVE_SEPARATOR or self.quoting == "none" else self.separator.encode()


@dataclass(frozen=True, kw_only=True)
class TableSchema:
    header: Row  # empty if the table has none
    columns: Mapping[str, int]  # column index by key: a role, or `role:suffix` if the role has several columns
    skip_row_count: int  # the rows above the data
    min_field_count: int
    max_field_count: int
    dialect: CsvDialect | None = None  # None unless the file is delimited text
    is_baskets: bool = False  # each line is an order, and each of its cells an item
    has_placeholder_item: bool = False  # item id 0 is no item
    condition_types: Mapping[str, ConditionType] = field(default_factory=dict)  # of the columns that `where` names
    sample_rows: list[Row] = field(default_factory=list, compare=False, repr=False)  # used only during inference

    @property
    def prefers_decimal_comma(self) -> bool:
        return self.dialect is not None and self.dialect.separator == ";"

    def get_column_name(self, key: str) -> str:
        """Return the header of the column `key`, or "" if the table has no header."""
        return self.header[self.columns[key]] if self.header else ""

    def is_used_in_condition(self, key: str) -> bool:
        """Return whether the setting `where` refers to the column `key`."""
        return any(self.columns[f"where:{name}"] == self.columns[key] for name in self.condition_types)

    def to_json(self) -> dict[str, object]:
        dialect = self.dialect
        return {
            "header": self.header,
            "columns": dict(self.columns),
            "counts": [self.skip_row_count, self.min_field_count, self.max_field_count],
            "dialect": list(vars(dialect).values()) if dialect else None,
            "is_baskets": self.is_baskets,
            "has_placeholder_item": self.has_placeholder_item,
            "condition_types": dict(self.condition_types),
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        skip_row_count, min_field_count, max_field_count = record["counts"]
        return cls(
            header=record["header"],
            columns=record["columns"],
            skip_row_count=skip_row_count,
            min_field_count=min_field_count,
            max_field_count=max_field_count,
            dialect=CsvDialect(*record["dialect"]) if record["dialect"] else None,
            is_baskets=record["is_baskets"],
            has_placeholder_item=record["has_placeholder_item"],
            condition_types={name: ConditionType(value) for name, value in record["condition_types"].items()},
        )
