"""What each setting declares about itself. The publishing guards and stored markers depend on it."""

import pytest

from grms_luigi import UserBuyGoodsList
from grms_luigi.config.fields import SettingComparison, SettingEffect
from grms_luigi.config.settings import Settings
from grms_luigi.errors import SettingError
from grms_luigi.ingestion.settings import IngestionSettings
from grms_luigi.mapreduce.run_context import run_context
from grms_luigi.model.setting_groups import ProductColumnSettings
from support.example import EXAMPLE_PATH

PRODUCT_COLUMN_NAMES = " ".join(ProductColumnSettings.get_definitions())
NAMES_BY_EFFECT = {
    SettingEffect.READING: " ".join(IngestionSettings.get_definitions()),
    SettingEffect.FILTER: "basket max_basket history exclude_users products products_query keep_fees sold_within "
    f"{PRODUCT_COLUMN_NAMES} only_items exclude_items repeat_items exclude_pairs",
    SettingEffect.RANKING: "top_n per_category fill explain weight half_life similarity alpha beta gamma shrink "
    "neighbours min_support control_fraction rerank pinned_items",
    SettingEffect.RESOURCE: "workdir runner memory threads",
    SettingEffect.PUBLISHING: "db table product_columns force max_age max_drop exclude_recent_days",
}
NAMES_BY_COMPARISON = {
    SettingComparison.IGNORED: f"{PRODUCT_COLUMN_NAMES} quoting "
    "purchases encoding date_order max_bad_rows name_column price_column brand_column unlike_files explain rerank",
    SettingComparison.PRESENCE: "only_items exclude_items repeat_items exclude_users exclude_pairs products "
    "pinned_items",
    SettingComparison.QUERY: "query where products_query",
}


@pytest.mark.parametrize("effect", SettingEffect)
def test_get_names_returns_settings_with_effect(effect):
    assert set(Settings.get_names(effect)) == set(NAMES_BY_EFFECT[effect].split())


@pytest.mark.parametrize("comparison", NAMES_BY_COMPARISON)
def test_definitions_declare_comparison(comparison):
    names = {name for name, definition in Settings.get_definitions().items() if definition.comparison is comparison}
    assert names == set(NAMES_BY_COMPARISON[comparison].split())


def test_parse_value_names_setting_and_invalid_value():
    with pytest.raises(SettingError, match="top-n='many' is invalid: it must be an integer of at least 0"):
        Settings.parse_value("top_n", "many")


def test_parse_value_omits_secret_value():
    with pytest.raises(SettingError, match="The setting db is invalid") as raised:
        Settings.parse_value("db", "s3cret")
    assert "s3cret" not in str(raised.value)


def test_memory_setting_rejects_size_below_libraries(monkeypatch):
    monkeypatch.delenv("GRMS_TEST_SMALL_MEMORY")
    assert Settings.parse(memory="350M").memory_bytes == 350 << 20
    with pytest.raises(SettingError, match="memory='100M' is invalid: it must be at least 350M"):
        Settings.parse(memory="100M")


def test_memory_setting_rejects_worker_share_below_libraries(monkeypatch):
    monkeypatch.delenv("GRMS_TEST_SMALL_MEMORY")
    with run_context() as context, pytest.raises(SettingError, match=r"memory=400M .* at least 700M"):
        context.worker_count = 2
        UserBuyGoodsList(purchases=str(EXAMPLE_PATH), memory="400M").run()
