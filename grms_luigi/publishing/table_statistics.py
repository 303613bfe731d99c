"""What is stored about a published result, so that the next one can be compared with it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Self

from grms_luigi.config.fields import SettingComparison, SettingEffect
from grms_luigi.config.settings import Settings
from grms_luigi.databases.sql import compute_stable_hash


def format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def _normalize_setting(name: str, value: object) -> object:
    """Return the stored form of a setting. Another file name, or another date in a query, is the same setting."""
    comparison = Settings.get_definitions()[name].comparison
    if value and comparison is SettingComparison.PRESENCE:
        return "all" if value == "all" else True
    if value and comparison is SettingComparison.QUERY:
        return compute_stable_hash(re.sub(r"\d+", "", str(value)))
    return json.loads(json.dumps(value))


def extract_comparable_settings(settings: Settings) -> dict[str, object]:
    """Return the stored form of each setting that can change how much is published."""
    names = Settings.get_names(SettingEffect.READING, SettingEffect.FILTER, SettingEffect.RANKING)
    return {
        name: _normalize_setting(name, value)
        for name, value in settings.get_values(*names).items()
        if Settings.get_definitions()[name].comparison is not SettingComparison.IGNORED
    }


def omit_missing_values(**values: object) -> dict[str, object]:
    """Return the values that are not None, so that a record of an earlier release is stored as it was read."""
    return {key: value for key, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class ResolvedSchema:
    """What a run derived from the log rather than from its settings."""

    columns: Mapping[str, list[str]]  # by role; it has no time column unless the times are used
    measure: str
    step_format: int  # differs between releases that may infer other columns
    settings_hash: str  # of the reading settings that can change `columns`, but that `Provenance.settings` omits
    no_timestamps_reason: str | None = field(default=None, compare=False)  # not stored, because it quotes the log

    def to_json(self) -> dict[str, object]:
        return {
            "columns": self.columns,
            "measure": self.measure,
            "format": self.step_format,
            "settings": self.settings_hash,
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            columns=record["columns"],
            measure=record["measure"],
            step_format=record["format"],
            settings_hash=record["settings"],
        )


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The run that built a result. Every field is None for a table that a user or release 0.1 filled."""

    run_id: str | None = None
    settings: Mapping[str, object] | None = None  # from `extract_comparable_settings`
    log_row_count: int | None = None
    log_user_count: int | None = None
    newest_purchase: str | None = None
    # The next four are not in the records of earlier releases.
    sales_end: str | None = None  # `newest_purchase` without the last few rows, which may be mistyped or cancelled
    schema: ResolvedSchema | None = None
    exclusion_counts: Mapping[str, int] | None = None  # the entries of each exclusion list, by setting name
    recent_publication_count: int | None = None  # of those that `exclude-recent-days` left out, if any

    def list_changed_settings(self, earlier: Provenance) -> list[str]:
        if self.settings is None or earlier.settings is None:
            return []
        defaults = extract_comparable_settings(Settings())  # for settings that the earlier release lacked
        earlier_settings = {**defaults, **earlier.settings}
        return [name for name, value in self.settings.items() if value != earlier_settings[name]]

    def to_json(self) -> dict[str, object]:
        return {
            "run": self.run_id,
            "settings": self.settings,
            "log_rows": self.log_row_count,
            "log_users": self.log_user_count,
            "newest_purchase": self.newest_purchase,
        } | omit_missing_values(
            sales_end=self.sales_end,
            schema=self.schema.to_json() if self.schema else None,
            exclusions=self.exclusion_counts,
            recent_publications=self.recent_publication_count,
        )

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            run_id=record.get("run"),
            settings=record.get("settings"),
            log_row_count=record.get("log_rows"),
            log_user_count=record.get("log_users"),
            newest_purchase=record.get("newest_purchase"),
            sales_end=record.get("sales_end"),
            schema=ResolvedSchema.from_json(record["schema"]) if "schema" in record else None,
            exclusion_counts=record.get("exclusions"),
            recent_publication_count=record.get("recent_publications"),
        )


@dataclass(frozen=True, kw_only=True)
class TableStatistics:
    row_count: int
    list_count: int
    item_count: int | None = None  # of distinct recommended items
    candidate_count: int | None = None  # of items that may be recommended
    published_at: str | None = None  # identical for tables that were swapped in together
    provenance: Provenance = Provenance()

    def with_excluded_users(self, user_count: int) -> Self:
        """Record that a list of `user_count` users was erased from the result, so that no run restores them."""
        exclusion_counts = {**(self.provenance.exclusion_counts or {}), "exclude_users": user_count}
        return replace(self, provenance=replace(self.provenance, exclusion_counts=exclusion_counts))

    def to_json(self) -> dict[str, object]:
        return self.provenance.to_json() | {
            "rows": self.row_count,
            "lists": self.list_count,
            "items": self.item_count,
            "allowed": self.candidate_count,
            "published": self.published_at,
        }

    def to_summary_json(self) -> dict[str, object]:
        """Return the form for a run summary or `grms status`, which omits the settings."""
        return {key: value for key, value in self.to_json().items() if key != "settings"}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            row_count=record["rows"],
            list_count=record["lists"],
            item_count=record.get("items"),
            candidate_count=record.get("allowed"),
            published_at=record.get("published"),
            provenance=Provenance.from_json(record),
        )
