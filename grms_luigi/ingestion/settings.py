"""The settings that locate the interactions and control how they are parsed."""

import codecs
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any, NamedTuple

from grms_luigi.config.fields import (
    SettingComparison,
    SettingEffect,
    SettingGroup,
    SettingParser,
    build_choice_parser,
    build_number_parser,
    define_setting,
    parse_boolean,
)
from grms_luigi.databases.url import extract_password

FRAME_FILE_NAME = "grms-frame.parquet"
TRAINING_FILE_NAME = "grms-training-rows.parquet"
# These files are temporary, so messages give a label in place of the path.
TEMPORARY_FILE_LABELS = {FRAME_FILE_NAME: "the frame", TRAINING_FILE_NAME: "the training rows"}


class EventType(IntEnum):
    """The values of the `event_type` column."""

    PURCHASE = 0
    VIEW = 1
    CART = 2
    FAVOURITE = 3


class ValueMeaning(StrEnum):
    """What a value of a status or event column means. Settings and run summaries contain these strings."""

    PURCHASE = "purchase"
    VIEW = "view"
    CART = "cart"
    FAVOURITE = "favourite"
    RETURN = "return"
    IGNORE = "ignore"
    CODE = "code"  # unknown until the setting `events` or `statuses` maps it


class RequiredColumns(NamedTuple):
    """The optional columns that other settings make mandatory."""

    timestamps: bool = False
    orders: bool = False


def parse_value_mapping(text: str) -> dict[str, str]:
    """Parse text such as `4=purchase, 1=view` into a lower-case dict."""
    pairs = (pair.rpartition("=") for pair in text.casefold().split(",") if pair.strip())
    return {value.strip(): meaning.strip().replace("favorite", "favourite") for value, _, meaning in pairs}


def _parse_encoding(text: str) -> str:
    try:
        return codecs.lookup(text).name
    except LookupError:
        raise ValueError("an encoding's name, such as utf-8 or gbk") from None


def _build_mapping_parser(*allowed_meanings: ValueMeaning) -> SettingParser:
    def parse_mapping(text: str) -> str:
        mapping = parse_value_mapping(text)
        if not mapping or "" in mapping or not set(mapping.values()) <= set(allowed_meanings):
            meanings = ", ".join(allowed_meanings)
            raise ValueError(f"a list of VALUE=MEANING with commas between, the meanings being {meanings}")
        return text

    return parse_mapping


def _define(
    parser: SettingParser,
    description: str,
    comparison: SettingComparison = SettingComparison.VALUE,
    default: Any = None,
) -> Any:
    return define_setting(default, parser, description, effect=SettingEffect.READING, comparison=comparison)


def _define_column(contents: str, comparison: SettingComparison = SettingComparison.VALUE) -> Any:
    return _define(str, f"the column of {contents} (default: found from the file)", comparison)


_IGNORED = SettingComparison.IGNORED
_parse_statuses = _build_mapping_parser(ValueMeaning.PURCHASE, ValueMeaning.IGNORE)
_parse_events = _build_mapping_parser(*(meaning for meaning in ValueMeaning if meaning is not ValueMeaning.CODE))
_parse_layout = build_choice_parser("rows", "baskets")
_parse_date_order = build_choice_parser("day-first", "month-first")
_parse_row_count = build_number_parser(int, 0)


@dataclass(frozen=True)
class EncodingSettings(SettingGroup):
    encoding: str | None = _define(_parse_encoding, "the files' encoding (default: found from the file)", _IGNORED)


@dataclass(frozen=True)
class IngestionSettings(EncodingSettings):
    purchases: str | None = _define(
        extract_password, "file, directory or glob: local, hdfs:// or s3://; or a database URL", _IGNORED
    )
    query: str | None = _define(
        str, "a SELECT that returns the purchases, when they are in a database", SettingComparison.QUERY
    )
    user_column: str | None = _define_column("user ids")
    item_column: str | None = _define_column("item ids")
    count_column: str | None = _define_column("counts")
    time_column: str | None = _define_column("purchase times")
    order_column: str | None = _define_column("order ids")
    name_column: str | None = _define_column("item names", _IGNORED)
    price_column: str | None = _define_column("unit prices", _IGNORED)
    brand_column: str | None = _define_column("brands", _IGNORED)
    status_column: str | None = _define_column("order statuses, or several with commas between")
    cancelled_column: str | None = _define_column("cancellation flags or times, or several with commas between")
    event_column: str | None = _define_column("events, such as view and purchase")
    statuses: str | None = _define(_parse_statuses, "how to treat statuses, such as closed=purchase,6=ignore")
    events: str | None = _define(_parse_events, "what events mean, such as 4=purchase,1=view,3=cart")
    where: str | None = _define(
        str, "a SQL condition on the log's own columns; other rows are left out", SettingComparison.QUERY
    )
    guests: str | None = _define(
        str, "the user ids that stand for no user, with commas between, or none (default: found from the log)"
    )
    layout: str | None = _define(
        _parse_layout, "rows: an item a line; baskets: an order a line (default: found from the file)"
    )
    quoting: str | None = _define(
        build_choice_parser("rfc4180", "backslash", "none"),
        "how the log escapes quotes: rfc4180, backslash or none (default: rfc4180 wherever that is valid)",
        _IGNORED,
    )
    unlike_files: bool = _define(
        parse_boolean, "read a file even if it is unlike the log's other files", _IGNORED, default=False
    )
    date_order: str | None = _define(_parse_date_order, "day-first or month-first", _IGNORED)
    max_bad_rows: int = _define(
        _parse_row_count, "malformed rows to skip and list before the run stops", _IGNORED, default=0
    )

    @property
    def source_label(self) -> str:
        """The name of `purchases` in messages."""
        path = str(self.purchases or "the log")
        return TEMPORARY_FILE_LABELS.get(path.rpartition("/")[2], path)
