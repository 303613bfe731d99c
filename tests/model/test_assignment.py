import hashlib

import polars as pl
import pytest

from grms_luigi import model
from grms_luigi.config.settings import Settings
from grms_luigi.errors import SettingError

USER_IDS = pl.Series([str(number) for number in range(10_000, 30_000)])


def test_is_in_control_matches_documented_hash():
    user_ids = ["17850", "0", "ann@example.com", "客户7", *USER_IDS.head(50)]
    expected = [hashlib.sha256(f"grms-control:{user_id}".encode()).hexdigest() < "8" for user_id in user_ids]
    assert model.is_in_control(pl.Series(user_ids), 0.5).to_list() == expected


@pytest.mark.parametrize("template", ["{}.0", "{},00", "000{}", "+{}", " {} "])
def test_is_in_control_ignores_number_format(template):
    formatted_ids = pl.Series(map(template.format, USER_IDS.head(100)))
    assert model.is_in_control(formatted_ids, 0.5).equals(model.is_in_control(USER_IDS.head(100), 0.5))


def test_is_in_control_ignores_case():
    user_ids = "Ab-" + USER_IDS.head(100)
    assert model.is_in_control(user_ids, 0.5).equals(model.is_in_control(user_ids.str.to_uppercase(), 0.5))


def test_is_in_control_only_adds_users_as_fraction_rises():
    previous_mask = model.is_in_control(USER_IDS, 0)
    for fraction in (0.01, 0.1, 0.5, 0.999):
        mask = model.is_in_control(USER_IDS, fraction)
        assert mask.filter(previous_mask).all()
        assert mask.mean() == pytest.approx(fraction, abs=0.01)
        previous_mask = mask


@pytest.mark.parametrize("text", ["1", "10", "10%", "-0.1", "nan"])
def test_control_fraction_rejects_invalid_value(text):
    with pytest.raises(SettingError, match=r"control-fraction=.* from 0 to below 1"):
        Settings.parse(control_fraction=text)
