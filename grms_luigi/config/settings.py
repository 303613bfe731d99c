"""Every setting. Luigi's parameters, the flags of `grms` and the keys of `[grms]` derive from these definitions."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from grms_luigi.config.fields import (
    SettingEffect,
    SettingGroup,
    build_number_parser,
    build_optional_parser,
    define_setting,
    parse_boolean,
    parse_days,
)
from grms_luigi.config.sections import SHARED_SECTION
from grms_luigi.databases.registry import URL_FORMS, is_database_url
from grms_luigi.databases.url import extract_password
from grms_luigi.ingestion.settings import IngestionSettings, RequiredColumns
from grms_luigi.mapreduce.configured_task import get_grms_task_classes
from grms_luigi.mapreduce.resources import RunnerSettings
from grms_luigi.model.setting_groups import (
    CandidateSettings,
    InteractionFilter,
    OutputSettings,
    RankingSettings,
    SimilaritySettings,
    WeightingSettings,
)

# [PersonalLists] holds the settings that apply to users' lists and to no other table.
PERSONAL_SECTIONS = (SHARED_SECTION, "PersonalLists")


def _parse_database_url(text: str) -> str:
    url = extract_password(text)
    if not is_database_url(url):
        raise ValueError(URL_FORMS)
    return url


@dataclass(frozen=True)
class PublishingSettings(SettingGroup):
    db: str = define_setting(
        "sqlite:///grms.db", _parse_database_url, URL_FORMS, effect=SettingEffect.PUBLISHING, secret=True
    )
    table: str = define_setting("results", str, "the table to publish", effect=SettingEffect.PUBLISHING)
    product_columns: str | None = define_setting(
        None, str, "columns of the product table to add to an output file", effect=SettingEffect.PUBLISHING
    )
    force: bool = define_setting(
        False, parse_boolean, "reload, even where a guard would refuse", effect=SettingEffect.PUBLISHING
    )
    max_age: float | None = define_setting(
        None, parse_days, "fail if the newest purchase is older than this many days", effect=SettingEffect.PUBLISHING
    )
    exclude_recent_days: int | None = define_setting(
        None,
        build_optional_parser(build_number_parser(int, 0, 3650)),
        "leave out what this file or table recommended to the user in this many last days",
        effect=SettingEffect.PUBLISHING,
    )
    # In Online Retail, the largest fall of an export of the last 30 days is 21% in one night, over Christmas.
    max_drop: float = define_setting(
        0.3,
        build_number_parser(float, 0, 1),
        "refuse a result in which a count has fallen by more than this fraction of the live one",
        effect=SettingEffect.PUBLISHING,
    )


def _parse_control_fraction(text: str) -> float:
    with suppress(ValueError):
        fraction = 0.0 if text.lower() in ("off", "none") else float(text)
        if 0 <= fraction < 1:
            return fraction
    raise ValueError("a number from 0 to below 1, such as 0.1 for 10% of the users")


@dataclass(frozen=True)
class ControlSettings(SettingGroup):
    # Not a filter: the log's users and the candidates stay, so the guards must go on counting them.
    control_fraction: float = define_setting(
        0.0,
        _parse_control_fraction,
        "the share of users who get no personal rows, as an experiment's control group",
        effect=SettingEffect.RANKING,
    )


@dataclass(frozen=True)
class Settings(
    RunnerSettings,
    CandidateSettings,
    InteractionFilter,
    WeightingSettings,
    SimilaritySettings,
    OutputSettings,
    RankingSettings,
    ControlSettings,
    PublishingSettings,
    IngestionSettings,
):
    @property
    def required_columns(self) -> RequiredColumns:
        uses_timestamps = bool(self.history or self.half_life or self.sold_within)
        return RequiredColumns(timestamps=uses_timestamps, orders=self.basket == "order")

    def get_model_values(self) -> dict[str, object]:
        """Return the settings that determine the lists, given the log."""
        return self.get_values(*self.get_names(SettingEffect.FILTER, SettingEffect.RANKING))


def resolve_settings(overrides: Mapping[str, object], task_name: str = "SaveToDB") -> Settings:
    """Return the settings that the task `task_name` would run with, given `overrides` as its arguments."""
    task_class = get_grms_task_classes()[task_name]
    return task_class(**overrides).settings
