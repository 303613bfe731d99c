"""The columns of a published table, and the rows that a finished step provides for it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import polars as pl


class ColumnRole(Enum):
    LIST_KEY = auto()  # the id of the list that a row belongs to
    ITEM = auto()
    SCORE = auto()
    RANK = auto()
    EXPLANATION = auto()
    PRODUCT = auto()  # text from the product table, only in files


@dataclass(frozen=True)
class ColumnSpec:
    name: str
    role: ColumnRole
    plural_noun: str = ""  # what messages call the values of a list key


USER_KEY = ColumnSpec("uid", ColumnRole.LIST_KEY, "users")
ITEM_KEY = ColumnSpec("gid", ColumnRole.LIST_KEY, "items")
CATEGORY_KEY = ColumnSpec("category", ColumnRole.LIST_KEY, "categories")
ITEM = ColumnSpec("gid", ColumnRole.ITEM)
SIMILAR_ITEM = ColumnSpec("other", ColumnRole.ITEM)
SCORE = ColumnSpec("exp", ColumnRole.SCORE)
RANK = ColumnSpec("pos", ColumnRole.RANK)
EXPLANATION = ColumnSpec("because", ColumnRole.EXPLANATION)
VARIANT = ColumnSpec("variant", ColumnRole.ITEM)  # the only entry of a user's list


@dataclass(frozen=True)
class TableSpec:
    """The only list of a table's columns. The step that builds the table declares it."""

    suffix: str  # appended to the setting `table`
    columns: tuple[ColumnSpec, ...]
    allows_empty: bool = False  # whether a valid log can leave the table without rows

    def get_column_names(self, *roles: ColumnRole) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns if column.role in roles)

    def with_explanation(self) -> Self:
        return replace(self, columns=(*self.columns, EXPLANATION))

    @property
    def column_names(self) -> tuple[str, ...]:
        return self.get_column_names(*ColumnRole)

    @property
    def required_column_names(self) -> tuple[str, ...]:
        """The columns that a user-made table must have, and the first ones in a TSV file."""
        return self.get_column_names(ColumnRole.LIST_KEY, ColumnRole.ITEM, ColumnRole.SCORE)

    @property
    def primary_key(self) -> tuple[str, ...]:
        return self.get_column_names(ColumnRole.LIST_KEY, ColumnRole.RANK)

    @property
    def key_column(self) -> str | None:
        """The name of the list key, or None if the table is a single list."""
        return next(iter(self.get_column_names(ColumnRole.LIST_KEY)), None)

    @property
    def key_noun(self) -> str | None:
        return next((column.plural_noun for column in self.columns if column.role is ColumnRole.LIST_KEY), None)

    @property
    def item_column(self) -> str:
        return self.get_column_names(ColumnRole.ITEM)[0]


ASSIGNMENT_SPEC = TableSpec("_assignment", (USER_KEY, VARIANT), allows_empty=True)


@dataclass(frozen=True, kw_only=True)
class ResultSet:
    """Ranked lists, in frames of bounded size. The rows of a list are adjacent and in rank order.

    Ids are strings, the rank is an Int32, and the score is an Int64 if `has_integer_scores`, else a Float32. The
    explanation is null in a fallback row. From a local workdir the frames are in the order of the primary key, by code
    point; from HDFS, only the rows within each frame are.
    """

    table_spec: TableSpec
    fingerprint: str
    has_integer_scores: bool
    row_count: int
    list_count: int
    item_count: int  # of distinct recommended items
    max_id_lengths: dict[str, int]  # in characters: an upper bound for each id column
    read_frames: Callable[[], Iterator[pl.DataFrame]]
    read_list_keys: Callable[[], pl.Series]
    read_catalogue: Callable[[], pl.DataFrame]  # every known item's `id`, and whether it is `allowed` in a list
    not_applicable_reason: str | None = None  # why this log can have no such table
    empty_reason: str | None = None
    excluded_users: tuple[str, ...] = ()
