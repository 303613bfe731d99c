"""Each part of the default score, against literal values. The comments show how each follows from the formula."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from grms_luigi import DuplicateDataForResult, SaveToFile
from grms_luigi.inspection.recommendations import RecommendationReader
from grms_luigi.kernels.csr import CsrMatrix
from grms_luigi.mapreduce.build import build_task
from grms_luigi.model.popularity_forecast import ForecastShares, PopularityForecast, PurchaseAges
from grms_luigi.model.setting_groups import SimilaritySettings
from grms_luigi.model.similarity.ridge import solve_ridge_block, solve_ridge_regression
from grms_luigi.model.terms.browse import BrowseTerm
from grms_luigi.model.terms.neighbours import NeighbourTerm
from grms_luigi.model.terms.popularity import PopularityTerm
from grms_luigi.model.terms.repurchase import RepurchaseTerm
from grms_luigi.model.terms.score_term import NeighbourPairs
from grms_luigi.model.terms.trend import TrendTerm
from grms_luigi.model.user_vectors import (
    InteractionState,
    compute_browse_strength,
    compute_decayed_count,
    compute_exponential_decay,
    compute_power_decay,
)
from grms_luigi.runs.summary import find_latest_summary
from support.random_logs import START_TIME, write_task_settings
from support.reference import SECONDS_PER_DAY, Event, ReferenceRecommender


def build_forecast(forecast_share, historical_share, sold_item_count=4, mean_support=10):
    return PopularityForecast(np.array(forecast_share), np.array(historical_share), sold_item_count, mean_support)


@pytest.mark.parametrize(
    ("forecast_share", "historical_share", "mean_support", "expected"),
    [
        (0.3, 0.5, 10, 0.952381),  # 0.3/0.315 × (1/1)^1.7
        (1.3, 0.5, 10, 3.211949),  # 1.3/1.315 × (2/1)^1.7
        (0.3, 1.5, 10, 0.293130),  # 0.3/0.315 × (1/2)^1.7
        (1.3, 0.5, 2, 3.689560),  # 1.3/1.315 × 2^1.9, since 1.2 + 5/2 exceeds the cap
        (0.0, 1.5, 10, 0.0),
    ],
)
def test_trend_term_scales_columns(forecast_share, historical_share, mean_support, expected):
    forecast = build_forecast([forecast_share], [historical_share], mean_support=mean_support)
    assert TrendTerm().compute_column_scale(None, forecast) == pytest.approx([expected], abs=1e-6)


# ridge 0.2, plus the measure's share of RP3beta, which is 6/3
@pytest.mark.parametrize(("name", "expected"), [("auto", 0.22), ("blend", 0.32), ("ridge", 0.2)])
def test_neighbour_term_adds_walk_share(name, expected):
    similarity = SimilaritySettings(name).resolve_similarity(has_timestamps=True, has_users=True, has_orders=False)
    pair = NeighbourPairs(ridge_weights=0.2, shared_weights=6, walk_denominators=3)
    assert NeighbourTerm().compute_matrix_entries(pair, similarity) == pytest.approx(expected)


# The weights are 0.25 + 6/2² and 0.25 + 6/10².
@pytest.mark.parametrize(("mean_support", "prior_weight"), [(2, 1.75), (10, 0.31)])
def test_popularity_term_weights_forecast(mean_support, prior_weight):
    forecast = build_forecast([3, 1, 0, 0], [1, 1, 1, 0], sold_item_count=4, mean_support=mean_support)
    arrays = PopularityTerm().build_arrays(None, forecast)
    assert arrays.item_prior / prior_weight == pytest.approx([750_000, 250_000, 1e-6, 0])
    assert arrays.item_to_item_factor == 0.12


def test_browse_term_weights_forecast():
    arrays = BrowseTerm().build_arrays(None, build_forecast([1.5, 0], [1, 0], sold_item_count=32))
    # 400,000 × (2/32)^¼, and 400,000 × (0.5/32)^¼
    assert arrays.self_weights == pytest.approx([200_000, 141_421.356])
    assert arrays.self_state == InteractionState.BROWSED


def test_repurchase_term_weights_forecast_and_rate():
    catalogue = SimpleNamespace(items=pl.DataFrame({"repurchases": [6, 0]}))
    arrays = RepurchaseTerm().build_arrays(catalogue, build_forecast([0.5, 1.5], [1.5, 0.5], mean_support=10))
    # 15 and 5 buyers. The mean rate is 7/21, so the rates are (6 + 10/3)/25 = 28/75 and (10/3)/15 = 2/9.
    # 40,000 × 1^0.7 × √(28/75 / 2), and 40,000 × 2^0.7 × √(2/9 / 1)
    assert arrays.self_weights == pytest.approx([17_281.98, 30_631.96])
    assert arrays.self_state == InteractionState.PURCHASED


@pytest.mark.parametrize(("age_periods", "expected"), [(0, 1), (1.5, 1 / 2), (4, 1 / 3), (12, 1 / 5)])
def test_power_decay_falls_with_age(age_periods, expected):
    assert compute_power_decay(age_periods) == pytest.approx(expected)


def test_decayed_count_averages_over_age_range():
    assert compute_decayed_count(3, max_age_periods=4, min_age_periods=0) == pytest.approx(1.5)  # 3 × 2/(3 + 1)


def test_browse_strength_is_root_of_decayed_count():
    assert compute_browse_strength(18, max_age_periods=4, min_age_periods=0) == pytest.approx(3)  # √(18 × 2/(3 + 1))


@pytest.mark.parametrize(
    ("age_weeks", "inactive_weeks", "expected"),
    [(0, 0, 1), (2, 0, 1 / 4), (3, 1, 1 / 8), (61, 60, 2**-51), (500, 0, 2**-100)],
)
def test_exponential_decay_halves_until_capped(age_weeks, inactive_weeks, expected):
    week = 7 * SECONDS_PER_DAY
    assert compute_exponential_decay(age_weeks * week, inactive_weeks * week, half_life_days=7) == expected


@pytest.mark.parametrize(
    ("shared_weights", "expected"),
    [
        # Each sweep sets a = (4 − 2b)/4, then b = (4 − 2a)/4: 1 and 1/2, 3/4 and 5/8, 11/16 and 21/32, and then:
        ([4, 4], [43 / 64, 85 / 128]),
        ([4, 1], [1, 0]),  # b would be (1 − 2)/4
    ],
)
def test_ridge_regression_shares_weight_between_correlated_items(shared_weights, expected):
    weights = solve_ridge_regression(dict(zip("ab", shared_weights, strict=True)), lambda *_: 2, l2_penalty=2)
    assert list(weights.values()) == expected
    neighbours = CsrMatrix(np.array([0, 2]), np.uint32([0, 1]), np.float32(shared_weights))
    gram_entries = CsrMatrix(np.array([0, 1, 2]), np.uint32([1, 0]), np.float32([2, 2]))
    assert solve_ridge_block(neighbours, gram_entries, penalized_diagonal=np.float32([4, 4])).tolist() == expected


@pytest.mark.parametrize(
    ("items", "age_periods", "expected"),
    [
        # No earlier item sold in the last period, so the forecast is the all-time share.
        ([0, 0, 0, 1], [1, 2, 3, 0], [0.75, 0.25]),
        # Every half-life h predicted ½ each, so each weighs ⅛. Item 1 has the mean of d/(1 + 2d), with d = ½^(1/h):
        # (0.000001 + 0.000975 + 0.029412 + 0.130602 + 0.228393 + 0.282311 + 0.313559 + 0.333333) / 8
        ([0, 1, 0], [1, 1, 0], [0.835177, 0.164823]),
        # The newest pair is ½ period old. Under h = 0.05 and 0.1, the totals are only 0.027129 and 0.460743 of half the
        # steady total h/ln 2 × (1 − d), so item 1's shares 0.000975 and 0.029412 shrink to the next longer one's:
        # (0.081727 + 0.083979 + 0.130602 + 0.228393 + 0.282310 + 0.308465 + 0.323571 + 0.333333) / 8
        ([0, 1, 0], [1, 1, 0.5], [0.778452, 0.221548]),
    ],
)
def test_forecast_mixes_half_lives(items, age_periods, expected):
    ages = PurchaseAges(np.uint32(items), np.uint16(64 * np.array(age_periods)))
    assert ForecastShares.fit("user", [ages], item_count=2).shares == pytest.approx(expected, abs=1e-6)


# The period is one hour. Tea has 2 buyers, and pot and cup 1 each. Forecast and history agree: 1.5, 0.75 and 0.75.
#
#   prior weight    0.25 + 6/(4/3)² = 3.625
#   trend           tea: 1.5/1.515 × (2.2/2)^1.9 = 1.186656;  pot and cup: 0.75/0.765 × (1.45/1.25)^1.9 = 1.299780
#   tea → pot, cup  (1/202 + 0.01/2^0.6) × 1.299780 = 0.01500990
#   pot, cup → tea  (1/201 + 0.01/2^0.3) × 1.186656 = 0.01554239
#   weights         ann: ½ and ½;  bob: tea decays to ½ and cup to 1, so ⅓ and ⅔;  cy: all on pot
#   repurchase      tea: 40,000 × 2^0.7 × √(5/12 / 2) = 29,659.26
#                   pot and cup: 40,000 × 1.25^0.7 × √(4/11 / 1.25) = 25,221.76
#   browse          pot: 400,000 × (1.25/3)^¼ = 321,371.37
WORKED_LOG = [
    Event(user, item, 1, START_TIME - int(3600 * age_hours), None, event)
    for user, item, age_hours, event in [
        ("ann", "tea", 4, "purchase"),
        ("ann", "pot", 4, "purchase"),
        ("bob", "tea", 4, "purchase"),
        ("bob", "tea", 1.5, "purchase"),
        ("bob", "cup", 0, "purchase"),
        ("cy", "pot", 1.5, "cart"),
    ]
]
WORKED_SETTINGS = {"similarity": "auto", "repeat_items": "all"}
POPULARITY = "selling well now"
REPURCHASE = "having bought it before"
WORKED_CONTRIBUTIONS = {
    ("ann", "tea"): {POPULARITY: 1_812_500, REPURCHASE: 9_886.4, "pot": 7_771.2},  # strength ⅓
    ("ann", "pot"): {POPULARITY: 906_250, REPURCHASE: 8_407.3, "tea": 7_505.0},
    ("ann", "cup"): {POPULARITY: 906_250, "tea": 7_505.0},
    ("bob", "tea"): {POPULARITY: 1_812_500, REPURCHASE: 23_727.4, "cup": 10_361.6},  # strength 2 × 2/(3 + 2)
    ("bob", "cup"): {POPULARITY: 906_250, REPURCHASE: 25_221.8, "tea": 5_003.3},  # strength 1
    ("bob", "pot"): {POPULARITY: 906_250, "tea": 5_003.3},
    ("cy", "tea"): {POPULARITY: 1_812_500, "pot": 15_542.4},
    ("cy", "pot"): {POPULARITY: 906_250, "having looked at it": 393_597.9},  # strength √(3 × ½)
    ("cy", "cup"): {POPULARITY: 906_250},
}
WORKED_ROWS = [(*pair, pytest.approx(sum(parts.values()), abs=1.1)) for pair, parts in WORKED_CONTRIBUTIONS.items()]


def test_reference_matches_worked_example():
    assert [row[:3] for row in ReferenceRecommender(WORKED_LOG, **WORKED_SETTINGS).compute_lists()] == WORKED_ROWS


def test_scores_and_explanations_match_worked_example():
    build_task(SaveToFile(path="out.parquet", **write_task_settings(Path.cwd(), WORKED_LOG, WORKED_SETTINGS)))
    assert pl.read_parquet("out.parquet").drop("pos").rows() == WORKED_ROWS

    reader = RecommendationReader(find_latest_summary("work", DuplicateDataForResult))
    items = {(user, item.id): item for user in ("ann", "bob", "cy") for item in reader.read_recommendations(user)}
    for pair, expected in WORKED_CONTRIBUTIONS.items():
        contributions = {part.id or part.name: part.value for part in items[pair].contributions}
        assert contributions == pytest.approx(expected, abs=1.1)
        assert sum(contributions.values()) == items[pair].value
