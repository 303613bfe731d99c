"""The measures that are not regressions, against the reference on random logs and settings."""

import numpy as np
import polars as pl
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from grms_luigi.errors import InputError
from grms_luigi.kernels.csr import CsrMatrix
from grms_luigi.kernels.similarities import MeasureParameters, compute_similarities
from grms_luigi.model.similarity.measures import MEASURES
from support.random_logs import (
    FILTER_SETTINGS,
    ITEM_LISTS,
    LOGS,
    MEASURE_NAMES,
    RESOURCES,
    SCORING_SETTINGS,
    assert_matches_reference,
    assert_rows_equal,
    generate_log,
    generate_sparse_log,
    query_published_tables,
    run_recommender,
)
from support.reference import REGRESSIONS, ReferenceRecommender, Row


def test_reference_covers_every_measure():
    assert list(MEASURES) == [*MEASURE_NAMES, *REGRESSIONS]


@settings(max_examples=80)
@given(LOGS, RESOURCES, st.fixed_dictionaries(SCORING_SETTINGS))
def test_scores_match_reference(log, resources, overrides):
    assert_matches_reference(log, resources, **overrides)


@settings(max_examples=80)
@given(LOGS, RESOURCES, st.fixed_dictionaries(SCORING_SETTINGS, optional=FILTER_SETTINGS))
def test_scores_match_reference_with_filters(log, resources, overrides):
    assume(ReferenceRecommender(log, **overrides).user_purchases)
    assert_matches_reference(log, resources, **overrides)


@pytest.mark.parametrize("neighbours", [0, 40])
@pytest.mark.parametrize("similarity", MEASURE_NAMES)
def test_scores_match_reference_with_pruned_tiles(similarity, neighbours):
    log = generate_sparse_log(1, users=500, items=2500, rows=5000)
    assert_matches_reference(log, {"memory": "4M"}, similarity=similarity, neighbours=neighbours, top_n=5)


@pytest.mark.parametrize(("item_count", "neighbours"), [(70_000, 0), (70_000, 3), (140_000, 3)])
def test_scores_match_reference_above_16_bit_item_indices(item_count, neighbours):
    log = [Row(f"u{index // 3}", f"i{index}", order="") for index in range(item_count)]
    log += [Row(f"u{index}", f"i{69_999 - index % 7}", order="") for index in range(50)]
    assert_matches_reference(log, similarity="cosine", neighbours=neighbours)


@pytest.mark.parametrize("top_n", [0, 4])
def test_scores_stay_exact_above_32_bits(top_n):
    log = generate_log(2, users=30, items=12, rows=200, counts=(3_000_000_001, 2**40 + 1, 1))
    actual = assert_matches_reference(log, weight="count", top_n=top_n)
    assert actual["exp"].max() > 2**40


def test_scorer_rejects_scores_above_exact_range():
    log = [Row("a", item, 2**52, order="") for item in "xy"]
    log += [Row(user, item, order="") for user in "bc" for item in "xyz"]
    with pytest.raises(InputError, match=r"2\^53"):
        run_recommender(log, weight="count")


def test_baskets_treat_cancelling_fractions_as_full_return():
    log = [Row("a", "x"), Row("a", "y"), Row("b", "x"), Row("c", "y")]
    log += [Row("b", "y", count) for count in (0.1, 0.2, -0.3)]
    assert run_recommender(log).select("uid", "gid").rows() == [("c", "x")]


def test_scores_match_reference_with_fractional_counts():
    assert_matches_reference(generate_log(3, users=30, items=12, rows=200, counts=(0.5, 1.25, -0.75)), weight="count")


def test_lists_ignore_row_order_and_resources():
    log = generate_log(4, users=300, items=200, rows=4000)
    overrides = {"similarity": "walk", "weight": "log", "neighbours": 30}
    expected = run_recommender(log, threads=1, **overrides)
    assert run_recommender(log[::-1], threads=3, memory="100K", **overrides).equals(expected)


def test_shorter_list_is_prefix_of_longer_list():
    log = generate_log(5, users=80, items=60, rows=300)
    longer_lists = run_recommender(log, top_n=30, fill="popular")
    assert longer_lists.filter(pl.col("pos") <= 4).equals(run_recommender(log, top_n=4, fill="popular"))


@settings(max_examples=15)
@given(
    LOGS,
    st.fixed_dictionaries(
        SCORING_SETTINGS | {"basket": st.sampled_from(["user", "order"])}, optional={"exclude_items": ITEM_LISTS}
    ),
)
def test_similar_items_and_best_sellers_match_reference(log, overrides):
    reference = ReferenceRecommender(log, item_to_item=True, **overrides)
    similar_items, best_sellers = query_published_tables(
        log,
        overrides,
        "select gid, other, exp from results_similar order by gid, pos",
        "select gid, exp from results_popular order by pos",
    )
    assert_rows_equal(similar_items, reference.compute_similar_items())
    assert best_sellers == reference.compute_best_sellers()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [((1, 0, 0, 1), 2.772589), ((5, 1995, 0, 100_000), 39.33052), ((1000, 1995, 1000, 100_000), 4730.737)],
)
def test_llr_matches_mahout_values(cells, expected):
    both, only_a, only_b, _ = cells
    measure = MeasureParameters.from_support("llr", np.array([both + only_a, both + only_b]), sum(cells), 0, 0)
    pair = CsrMatrix(np.array([0, 1]), np.array([1]), np.array([both]))
    assert compute_similarities(measure, np.array([0]), 0, pair)[0] == pytest.approx(expected, rel=1e-6)
