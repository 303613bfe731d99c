"""The reranker's features, network and splits, against values computed by hand or in float64."""

import math

import numpy as np
import polars as pl
import pytest

from grms_luigi import model
from grms_luigi.kernels.csr import CsrMatrix
from grms_luigi.model.reranking.embeddings import DIMENSION_COUNT, ItemEmbeddings
from grms_luigi.model.reranking.features import CandidateFeatures
from grms_luigi.model.reranking.item_features import ItemFeatures, ItemTokens
from grms_luigi.model.reranking.network import INPUT_STEPS, Network, TrainingBatch

GENERATOR_SEED = 1


def create_network(input_count):
    network = Network.create_random(input_count, seed=1)
    return network._replace(linear_weights=np.linspace(-0.3, 0.3, input_count)[None])


def quantize_inputs(values):
    return np.rint(INPUT_STEPS * np.vstack([values.clip(-8, 8), np.ones(values.shape[1])])).astype(np.float32)


def compute_outputs(network, inputs):
    values = inputs.astype(float) / INPUT_STEPS
    return (network.linear_weights @ values + network.output_weights @ (network.hidden_weights @ values).clip(0))[0]


def test_network_output_is_equal_in_any_batch():
    inputs = quantize_inputs(np.random.default_rng(GENERATOR_SEED).normal(0, 3, (30, 999)).astype(np.float32))
    network = create_network(31)
    outputs = network.quantize().compute_layers(inputs)[1]
    assert outputs == pytest.approx(compute_outputs(network, inputs), abs=0.01)
    for start, stop in [(0, 1), (5, 12), (300, 777)]:
        assert np.array_equal(network.quantize().compute_layers(inputs[:, start:stop].copy())[1], outputs[start:stop])


def test_gradient_matches_finite_differences():
    generator = np.random.default_rng(GENERATOR_SEED)
    inputs = quantize_inputs(generator.normal(size=(3, 7)).astype(np.float32))
    batch = TrainingBatch(np.array([0, 3, 7]), inputs, generator.normal(size=7), np.array([0, 2, 0, 1, 0, 0, 0.5]))
    network = create_network(4)

    def compute_loss():
        logits = batch.base_logits + compute_outputs(network, inputs)
        lists = (slice(0, 3), slice(3, 7))
        return -sum(batch.targets[rows] @ (logits[rows] - np.log(np.exp(logits[rows]).sum())) for rows in lists)

    for weights, gradient in zip(network, network.compute_gradient(batch), strict=True):
        for index in np.ndindex(weights.shape):
            loss = compute_loss()
            weights[index] += 1e-7
            assert gradient[index] == pytest.approx((compute_loss() - loss) / 1e-7, abs=1e-3)


def compute_features(*names):
    """One user bought item 0 three times, from 7 periods ago to 1, and item 1 once, 3 periods ago. They viewed 2."""
    vectors = model.UserVectors(
        bucket=0,
        user_ids=pl.DataFrame({"id": ["u"]}),
        offsets=np.array([0, 3]),
        items=np.arange(3, dtype=np.uint32),
        states=np.array([1, 1, 2], np.uint8),
        weights=np.ones(3, np.float32),
        min_ages=np.array([1, 3, 0], np.float32),
        max_ages=np.array([7, 3, 0], np.float32),
        event_counts=np.array([3, 1, 4]),
    )
    brands = pl.DataFrame({"item": range(4), "token": ["a", "a", "b", "a"]})
    columns = {"buyers": np.zeros(4, np.float32), "price": np.array([1, 4, 0, -1], np.float32)}
    embeddings = ItemEmbeddings(*np.zeros((3, DIMENSION_COUNT), np.float32))
    tokens = {"brand": ItemTokens.from_tokens("brand", brands, np.array([1, 1, 6, 0]))}
    candidates = CsrMatrix(np.array([0, 4]), np.arange(4, dtype=np.uint32), np.full(4, 250_000.0))
    return CandidateFeatures(candidates, vectors, ItemFeatures(columns, embeddings, tokens)).compute_matrix(names)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("score", [0, 0, 0, 0]),  # a quarter of a million is an even share of four items
        ("user_recency", 4 * [math.log(1.05)]),
        ("price_distance", [0, 3, 1, 2]),  # the user's price is (1 + 4) / (2 + 3)
        ("purchase_due", [math.log(1.05 / (8 / 3 + 0.05)), math.log(3.05 / 2.05), 0, 0]),
        ("later_visits", [0, math.log(2), 0, 0]),
        ("purchase_rate", [math.log(4 / 5), math.log(2 / 4), 0, 0]),
        ("browse_count", [0, 0, math.log(5), 0]),
        # Brand a has a quarter of the shop's purchases, so 5 of the prior's 20, and both of the user's.
        ("brand_affinity", [math.log(7 / 22 * 4), math.log(7 / 22 * 4), math.log(20 / 22), math.log(7 / 22 * 4)]),
    ],
)
def test_feature_has_computed_value(name, expected):
    assert compute_features(name)[0] == pytest.approx(expected, abs=1e-4)


def test_split_history_holds_nothing_from_after_cutoff():
    rows = pl.DataFrame(
        [
            ("u", "rebought", 1.0, 90, 0),
            ("u", "rebought", 1.0, 10, 0),
            ("u", "returned later", 1.0, 80, 0),
            ("u", "returned later", -1.0, 20, 0),
            ("u", "viewed first", 1.0, 50, 1),
            ("u", "viewed first", 1.0, 49, 0),
            ("later user", "rebought", 1.0, 5, 0),
        ],
        {"user": str, "item": str, "count": float, "age_seconds": pl.UInt32, "browse_weight": pl.UInt8},
        orient="row",
    )
    history = model.Interactions.from_rows("user", 0, rows).select_history(cutoff_age_seconds=50)
    baskets = model.build_baskets(history, parents=pl.DataFrame(), max_basket=None)
    assert baskets.basket_ids["id"].to_list() == ["u"]
    assert baskets.counts.tolist() == [1, 1, 0]
    assert baskets.min_age_seconds.tolist() == [40, 30, 0]
    assert baskets.event_counts.tolist() == [1, 1, 1]
