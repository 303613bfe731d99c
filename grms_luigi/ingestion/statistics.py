"""Counts of what happened to every input row. The statistics of batches can be added in any order."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, Self

from grms_luigi.errors import InputError
from grms_luigi.ingestion.settings import IngestionSettings, ValueMeaning
from grms_luigi.ingestion.time_buckets import (
    MIN_OUTLIER_GAP_SECONDS,
    TimeBucket,
    find_outlier_buckets,
    merge_time_buckets,
)

ID_ROLES = ("user", "item", "order")
MAX_LISTED_VALUES = 100
MAX_LOW_USER_ID = 20  # the row count of user 0 is compared with those of the users up to this id
_MAX_UNTIMED_SHARE = 0.1
_REPORTED_ROLES = ("user", "item", "count", "time", "order", "name", "price", "brand", "event", "status", "refunded")
_MEANING_LABELS = {"purchase": "counted", "return": "returns", "ignore": "left out", "code": "counted"}
# The format of run summaries and manifests: each stored key, in order, and its field.
_FIELDS_BY_STORED_KEY = {
    "rows": "row_count",
    "guests": "guest_row_count",
    "no_item": "no_item_row_count",
    "zero_count": "zero_quantity_row_count",
    "cancelled": "cancelled_row_count",
    "refunded": "refunded_row_count",
    "other_events": "other_event_row_count",
    "unwanted": "filtered_row_count",
    "returns": "return_row_count",
    "rejected": "malformed_row_count",
    "unfinished": "aborted_split_count",
    "ordered": "order_row_count",
    "untimed": "untimed_row_count",
    "rejections": "row_errors",
    "first_untimed": "untimed_row_errors",
    "columns": "column_names",
    "notes": "notes",
    "time_trouble": "time_column_errors",
    "encodings": "encodings",
    "meanings": "value_counts",
    "periods": "time_buckets",
    "dotted": "float_formatted_id_counts",
    "worded": "non_numeric_id_counts",
    "low_users": "low_user_row_counts",
    "zero_returns": "user_zero_return_count",
    "zero_emails": "user_zero_email_hashes",
    "future_periods": "future_buckets",
    "repeated": "repeated_row_count",
}
_OPTIONAL_STORED_KEYS = ("future_periods", "repeated")  # omitted when empty

type ValueCounts = dict[str, dict[str, dict[str, int]]]  # rows by role, meaning and value


def build_natural_sort_key(message: str) -> tuple[list[object], str]:
    parts = re.split(r"([0-9]+)", message)
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)], message


def _merge_errors(left: list[str], right: list[str], limit: int = MAX_LISTED_VALUES) -> list[str]:
    """Return the first `limit` messages, in order of file and line."""
    return sorted(left + right, key=build_natural_sort_key)[:limit]


def _merge_distinct(left: list[Any], right: list[Any], limit: int = MAX_LISTED_VALUES) -> list[Any]:
    return sorted({*left, *right})[:limit]


def _merge_by_key[T](merge_values: Callable[[T, T], T], left: dict[str, T], right: dict[str, T]) -> dict[str, T]:
    shared = {key: merge_values(left[key], right[key]) for key in left.keys() & right.keys()}
    return dict(sorted((left | right | shared).items())[:MAX_LISTED_VALUES])


def _define_collection(factory: type, merge: Callable[..., object]) -> Any:
    return field(default_factory=factory, metadata={"merge": merge})


_merge_counts = partial(_merge_by_key, operator.add)
_merge_value_counts = partial(_merge_by_key, partial(_merge_by_key, _merge_counts))


@dataclass(frozen=True, kw_only=True)
class IngestionStatistics:
    """Row counts and samples. The properties are valid only for the sum over a whole source."""

    row_count: int = 0
    guest_row_count: int = 0
    no_item_row_count: int = 0
    zero_quantity_row_count: int = 0
    cancelled_row_count: int = 0
    refunded_row_count: int = 0
    repeated_row_count: int = 0  # earlier copies of a line, and refunds that are already subtracted
    other_event_row_count: int = 0
    filtered_row_count: int = 0  # excluded by `where`
    return_row_count: int = 0  # among the usable rows
    malformed_row_count: int = 0
    aborted_split_count: int = 0  # splits with too many malformed rows to read to the end
    order_row_count: int = 0  # purchases with an order id
    untimed_row_count: int = 0  # purchases with no readable time, in a source with a time column
    row_errors: list[str] = _define_collection(list, _merge_errors)
    untimed_row_errors: list[str] = _define_collection(list, partial(_merge_errors, limit=1))
    column_names: dict[str, list[str]] = _define_collection(dict, partial(_merge_by_key, _merge_distinct))  # by role
    notes: list[str] = _define_collection(list, _merge_distinct)
    time_column_errors: list[str] = _define_collection(list, _merge_distinct)  # why a time column is not used
    encodings: list[str] = _define_collection(list, _merge_distinct)
    value_counts: ValueCounts = _define_collection(dict, _merge_value_counts)
    time_buckets: list[TimeBucket] = _define_collection(list, merge_time_buckets)
    future_buckets: list[TimeBucket] = _define_collection(list, merge_time_buckets)  # not among `time_buckets`
    float_formatted_id_counts: dict[str, int] = _define_collection(dict, _merge_counts)  # like `17850.0`, by role
    non_numeric_id_counts: dict[str, int] = _define_collection(dict, _merge_counts)
    low_user_row_counts: dict[str, int] = _define_collection(dict, _merge_counts)  # by id, up to MAX_LOW_USER_ID
    user_zero_return_count: int = 0
    user_zero_email_hashes: list[int] = _define_collection(list, partial(_merge_distinct, limit=2))

    def __add__(self, other: Self) -> Self:
        values = {}
        for definition in fields(self):
            merge = definition.metadata.get("merge", operator.add)
            values[definition.name] = merge(getattr(self, definition.name), getattr(other, definition.name))
        return type(self)(**values)

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        return sum(parts, cls())

    def to_json(self) -> dict[str, Any]:
        record = {key: getattr(self, name) for key, name in _FIELDS_BY_STORED_KEY.items()}
        record["periods"] = [list(bucket) for bucket in self.time_buckets]
        record["future_periods"] = [list(bucket) for bucket in self.future_buckets]
        record = {key: value for key, value in record.items() if value or key not in _OPTIONAL_STORED_KEYS}
        return record | {"last_time": self.last_time, "whole": self.has_integer_ids}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        values = {name: record[key] for key, name in _FIELDS_BY_STORED_KEY.items() if key in record}
        if "periods" in record:
            values["time_buckets"] = [TimeBucket(*bucket) for bucket in record["periods"]]
            values["future_buckets"] = [TimeBucket(*bucket) for bucket in record.get("future_periods", ())]
        else:  # release 0.1.0 stored only the derived values `last_time` and `whole`
            if (last_time := record.get("last_time")) is not None:
                values["time_buckets"] = [TimeBucket(last_time, last_time, record.get("rows", 0), "")]
            has_integer_ids = record.get("whole", {})
            values["non_numeric_id_counts"] = {role: int(not flag) for role, flag in has_integer_ids.items()}
        return cls(**values)

    @property
    def has_integer_ids(self) -> dict[str, bool]:
        """By role, whether `17850.0` means `17850`. The majority decides, so that one stray word changes no id."""
        return {
            role: self.non_numeric_id_counts.get(role, 0) < max(self.float_formatted_id_counts.get(role, 0), 1)
            for role in ID_ROLES
        }

    @cached_property
    def guest_user_ids(self) -> list[str]:
        """The forms of user id 0, if that id is a placeholder for guests."""
        numbers = {user_id: int(re.split("[.,]", user_id)[0]) for user_id in self.low_user_row_counts}
        row_counts = [0] * (MAX_LOW_USER_ID + 1)
        for user_id, row_count in self.low_user_row_counts.items():
            row_counts[numbers[user_id]] += row_count
        identified_row_count = self._purchase_row_count - self.guest_row_count
        is_only_user = row_counts[0] == identified_row_count
        is_dominant = row_counts[0] >= max(10, 4 * max(row_counts[1:]), identified_row_count / 100)
        starts_sequence = row_counts[1] > 0 or row_counts[2] > 0
        is_placeholder = len(self.user_zero_email_hashes) > 1 or is_dominant or not starts_sequence
        if is_only_user or not is_placeholder:
            return []
        return [user_id for user_id, number in numbers.items() if number == 0]

    @property
    def _discarded_row_counts(self) -> dict[str, int]:
        """The rows that parsing removes, by their label in the summary."""
        return {
            "with no item": self.no_item_row_count,
            "with count 0": self.zero_quantity_row_count,
            "of cancelled orders": self.cancelled_row_count,
            "refunded in full": self.refunded_row_count,
            "already counted": self.repeated_row_count,
            "of other events": self.other_event_row_count,
            "left out by where": self.filtered_row_count,
            "malformed": self.malformed_row_count,
        }

    @property
    def _purchase_row_count(self) -> int:
        return self.row_count - sum(self._discarded_row_counts.values())

    @property
    def _invalid_row_count(self) -> int:
        return self.malformed_row_count + self.outlier_row_count

    @property
    def _unusable_row_counts(self) -> dict[str, int]:
        guest_rows = self.guest_row_count + sum(self.low_user_row_counts[user_id] for user_id in self.guest_user_ids)
        return {"with no user": guest_rows} | self._discarded_row_counts | {"malformed": self._invalid_row_count}

    @property
    def usable_row_count(self) -> int:
        return max(self.row_count - sum(self._unusable_row_counts.values()), 0)

    @property
    def no_timestamps_reason(self) -> str | None:
        if self.time_column_errors:
            return self.time_column_errors[0]
        if "time" not in self.column_names:
            return "the log has no time column"
        if self.untimed_row_count > _MAX_UNTIMED_SHARE * self._purchase_row_count:
            proportion = f"{self.untimed_row_count:,} of {self._purchase_row_count:,}"
            return f"{proportion} rows have no readable time ({self.untimed_row_errors[0]})"
        return None

    @property
    def has_timestamps(self) -> bool:
        return self.no_timestamps_reason is None

    @cached_property
    def _outlier_buckets(self) -> list[TimeBucket]:
        return find_outlier_buckets(self.time_buckets + self.future_buckets) if self.has_timestamps else []

    @property
    def first_time(self) -> int | None:
        return self.time_buckets[0].first_time if self.time_buckets else None

    @property
    def last_time(self) -> int | None:
        """The time of the last purchase that is neither an outlier nor in the future."""
        buckets = [bucket for bucket in self.time_buckets if bucket not in self._outlier_buckets]
        return buckets[-1].last_time if buckets else None

    @property
    def _valid_future_buckets(self) -> list[TimeBucket]:
        return [bucket for bucket in self.future_buckets if bucket not in self._outlier_buckets]

    @property
    def max_valid_time(self) -> int | None:
        """The time after which a row is an outlier, if the times are used."""
        if not self.has_timestamps or self.last_time is None:
            return None
        future_times = [bucket.last_time for bucket in self._valid_future_buckets]
        return max([self.last_time, *future_times]) + MIN_OUTLIER_GAP_SECONDS

    @property
    def future_row_count(self) -> int:
        return sum(bucket.row_count for bucket in self._valid_future_buckets)

    @property
    def outlier_row_count(self) -> int:
        return sum(bucket.row_count for bucket in self._outlier_buckets)

    @property
    def no_users_reason(self) -> str | None:
        """Why only similar items can be computed, with the setting that would change it."""
        if self.usable_row_count:
            return None
        if "user" in self.column_names:
            column = self._format_column("user")
            return f"No row has a user in {column}. Set user-column if another column holds the users."
        if "order" not in self.column_names:
            return "The log has a basket on each line and no users, so it gives only the product page: run --all."
        return (
            "The log has orders but no user column that GRMS knows, so it gives only the product page. Set user-column "
            f"to the users' column, or to {self._format_column('order')} to treat each order as a user."
        )

    def validate(self, settings: IngestionSettings) -> None:
        """Raise InputError if the source has too many malformed rows, unmapped codes, or no purchases."""
        if self._invalid_row_count > settings.max_bad_rows:
            raise InputError(self._format_malformed_rows_error(settings.max_bad_rows))
        if self.has_timestamps and self.future_buckets and not self.time_buckets:
            raise InputError(
                f"Every time in {self._format_column('time')} is in the future, from "
                f"{_format_date(self.future_buckets[0].first_time)}. Set time-column to the purchase times, or to none."
            )
        self._check_codes("event", 0, "events, such as CODE=purchase, adding view, cart or favourite for the others")
        self._check_codes("status", 1, "statuses, such as CODE=ignore, for each that is no purchase")
        if self.usable_row_count or self.order_row_count:
            return
        lines = [f"There are no purchases in {settings.source_label}.", *self.format_summary()]
        hint = "If some are purchases, say so in {}, as VALUE=purchase, or set {}-column to none."
        if self.other_event_row_count and "event" in self.value_counts:
            lines.append(hint.format("events", "event"))
        if self.cancelled_row_count and "status" in self.value_counts:
            lines.append(hint.format("statuses", "status"))
        raise InputError("\n".join(lines))

    def _format_malformed_rows_error(self, max_bad_rows: int) -> str:
        subject = f"{self._invalid_row_count:,} rows are"
        if self._invalid_row_count == 1:
            subject = "A row is"
        elif self.aborted_split_count:
            subject = f"At least {subject}"
        hint = f"Fix the log, or raise the limit max-bad-rows={max_bad_rows} to skip such rows."
        if self._invalid_row_count > max(self.row_count / 2, 2):
            hint = f"That is most of the rows. Check the file and the inferred columns. {self._format_columns()}"
        return "\n".join([f"{subject} malformed:", *self._format_row_errors(5), hint.strip()])

    def _check_codes(self, role: str, max_code_count: int, hint: str) -> None:
        codes = self.value_counts.get(role, {}).get(ValueMeaning.CODE, {})
        if len(codes) > max_code_count:
            examples = ", ".join(f"{code} ({row_count:,} rows)" for code, row_count in list(codes.items())[:10])
            raise InputError(
                f"The {role} column {self._format_column(role)} holds codes that do not say which rows are purchases: "
                f"{examples}. Set {hint}; or set {role}-column to none if all the rows are purchases."
            )

    def format_summary(self) -> list[str]:
        """Return the lines that describe the input in a run's summary."""
        lines = [self._format_columns(), self._format_row_counts(), *self._format_row_errors(MAX_LISTED_VALUES)]
        lines += [self._format_value_counts("status", "Statuses"), self._format_value_counts("event", "Events")]
        if self.guest_user_ids:
            lines.append("User 0 stands for guests. If it is a customer, set guests to none.")
        if self.time_column_errors or (self.untimed_row_count and not self.has_timestamps):
            lines.append(f"Times are not used: {self.no_timestamps_reason}.")
        elif self.untimed_row_count:
            lines.append(f"Rows with no readable time: {self.untimed_row_count:,} ({self.untimed_row_errors[0]}).")
        if self.has_timestamps and self.future_row_count:
            location = self.future_buckets[0].location
            lines.append(f"Rows dated in the future: {self.future_row_count:,} ({location}), counted at the log's end.")
        if self.encodings:
            lines.append("Encoding: " + ", ".join(self.encodings))
        return [*filter(None, lines), *self.notes]

    def _format_column(self, role: str) -> str:
        return " or ".join(self.column_names[role])

    def _format_columns(self) -> str:
        parts = [f"{role} = {self._format_column(role)}" for role in _REPORTED_ROLES if role in self.column_names]
        if parts and "count" not in self.column_names:
            parts.append("no count column, so each row counts 1")
        return "Columns: " + ", ".join(parts) if parts else ""

    def _format_row_counts(self) -> str:
        return_count = self.return_row_count - (self.user_zero_return_count if self.guest_user_ids else 0)
        text = f"Rows: {self.row_count:,} read, {self.usable_row_count:,} usable"
        if return_count:
            text += f" ({return_count:,} of them returns)"
        return text + "".join(f", {count:,} {label}" for label, count in self._unusable_row_counts.items() if count)

    def _format_value_counts(self, role: str, title: str) -> str:
        parts = []
        for meaning, row_counts in self.value_counts.get(role, {}).items():
            label = _MEANING_LABELS.get(meaning, f"{meaning}, no purchase")
            parts += [f"{value or '(empty)'} {row_count:,} ({label})" for value, row_count in row_counts.items()]
        return f"{title}: " + ", ".join(parts) if parts else ""

    def _format_row_errors(self, limit: int) -> list[str]:
        end_date = _format_date(self.last_time or 0)
        outlier_errors = [
            f"{bucket.location}: the time {_format_date(bucket.first_time)} is far past the log's end, {end_date}"
            for bucket in self._outlier_buckets
        ]
        errors = _merge_errors(self.row_errors, outlier_errors, limit)
        if 0 < len(errors) < self._invalid_row_count:
            errors.append(f"and {self._invalid_row_count - len(errors):,} more")
        return [f"  {error}" for error in errors]


def _format_date(timestamp: int) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d}"
