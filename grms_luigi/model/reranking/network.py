"""A network with one hidden layer, and its fit with a softmax loss within each list.

    output = linear_weights · x + output_weights · relu(hidden_weights × x)

`x` holds a candidate's standardized features, and a constant 1. The operands of each matrix product are rounded to
small integers, so its float32 sums are exact, whatever order BLAS adds them in for a batch size or thread count.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from grms_luigi.kernels.csr import Array, expand_row_indices
from grms_luigi.kernels.grouping import sum_by_key
from grms_luigi.kernels.reranking import sum_rectified_rows

HIDDEN_UNIT_COUNT = 32
MAX_INPUT = 8  # standard deviations
INPUT_STEPS = 32  # in one standard deviation
MAX_EXACT_SUM = 2**23  # float32 is exact to 2^24, which leaves room for the rounding
MIN_SCALE = 1e-30  # for a row of zeros
STEP_COUNT = 160
LEARNING_RATE = 0.015
MOMENTUM_DECAY = 0.9  # Adam's two decay rates
VARIANCE_DECAY = 0.99
ADAM_EPSILON = 1e-8
INITIAL_HIDDEN_DEVIATION = 0.1
INITIAL_OUTPUT_DEVIATION = 0.05
# These do not grow with the number of lists, so with few lists the output stays near zero.
LINEAR_L2_PENALTY = 10
HIDDEN_L2_PENALTY = 3


class TrainingBatch(NamedTuple):
    """Lists of candidates. `inputs` has a column for each, and the other arrays an element."""

    offsets: Array
    inputs: Array
    base_logits: Array  # what the network's output is added to
    targets: Array  # positive for a candidate that the user then purchased


def _round_rows(matrix: Array, max_operand: int) -> tuple[Array, Array]:
    """Return integer rows whose product with integers up to `max_operand` is exact, and the scale of each row."""
    scales = np.abs(matrix).sum(axis=1) * (max_operand / MAX_EXACT_SUM) + MIN_SCALE
    return np.rint(matrix / scales[:, None]).astype(np.float32, copy=False), scales


class QuantizedNetwork(NamedTuple):
    first_layer: Array  # integers: a row for each hidden unit, and a last row for the linear term
    output_weights: Array
    linear_scale: float

    def compute_layers(self, inputs: Array) -> tuple[Array, Array]:
        """Return each hidden unit's input, up to a positive scale, and the output, for each column of `inputs`."""
        products = self.first_layer @ inputs
        outputs = sum_rectified_rows(self.output_weights, products[:-1])
        return products[:-1], outputs + np.float32(self.linear_scale) * products[-1]


class Network(NamedTuple):
    linear_weights: Array  # 1 × inputs
    hidden_weights: Array  # units × inputs
    output_weights: Array  # 1 × units

    @classmethod
    def create_random(cls, input_count: int, seed: int) -> Self:
        generator = np.random.default_rng(seed)
        output_weights = generator.normal(0, INITIAL_OUTPUT_DEVIATION, (1, HIDDEN_UNIT_COUNT))
        hidden_weights = generator.normal(0, INITIAL_HIDDEN_DEVIATION, (input_count, HIDDEN_UNIT_COUNT)).T
        return cls(np.zeros((1, input_count)), hidden_weights, output_weights)

    @classmethod
    def average(cls, networks: Sequence[Self]) -> Self:
        """Return one wider network, whose output is the mean of the outputs of `networks`."""
        linear_weights, hidden_weights, output_weights = zip(*networks, strict=True)
        mean_output_weights = np.hstack(output_weights) / len(networks)
        return cls(np.mean(linear_weights, axis=0), np.vstack(hidden_weights), mean_output_weights)

    def quantize(self) -> QuantizedNetwork:
        first_layer = np.vstack([self.hidden_weights, self.linear_weights]) / INPUT_STEPS
        first_layer, scales = _round_rows(first_layer, MAX_INPUT * INPUT_STEPS)
        return QuantizedNetwork(first_layer, self.output_weights[0] * scales[:-1], scales[-1])

    def compute_gradient(self, batch: TrainingBatch) -> Network:
        """Return the gradient of the cross-entropy between each list's targets and the softmax of its logits."""
        inputs = batch.inputs.astype(np.float32)
        unit_inputs, outputs = self.quantize().compute_layers(inputs)
        lists = expand_row_indices(batch.offsets)
        list_count = len(batch.offsets) - 1
        odds = np.exp(batch.base_logits + outputs, dtype=np.float64)
        list_scales = sum_by_key(lists, list_count, batch.targets) / sum_by_key(lists, list_count, odds)
        errors = odds * list_scales.take(lists) - batch.targets
        weighted_inputs, scales = _round_rows(inputs * (errors / INPUT_STEPS).astype(np.float32), 1)
        unit_gradients = (unit_inputs > 0).astype(np.float32) @ weighted_inputs.T * scales
        return Network(
            linear_weights=(weighted_inputs.sum(axis=1) * scales)[None],
            hidden_weights=unit_gradients * self.output_weights.T,
            output_weights=(unit_gradients * self.hidden_weights).sum(axis=1)[None],
        )


def fit_network(network: Network, batches: Sequence[TrainingBatch]) -> Network:
    """Return `network` after STEP_COUNT steps of Adam, which cycle through `batches`."""
    network = Network(*map(np.copy, network))
    penalties = (LINEAR_L2_PENALTY, HIDDEN_L2_PENALTY, HIDDEN_L2_PENALTY)
    momenta = [np.zeros_like(weights) for weights in network]
    variances = [np.zeros_like(weights) for weights in network]
    for step in range(1, STEP_COUNT + 1):
        gradients = network.compute_gradient(batches[step % len(batches)])
        learning_rate = LEARNING_RATE * (1 - step / STEP_COUNT)
        layers = zip(network, gradients, penalties, momenta, variances, strict=True)
        for weights, batch_gradient, penalty, momentum, variance in layers:
            gradient = len(batches) * batch_gradient + penalty * weights
            momentum += (1 - MOMENTUM_DECAY) * (gradient - momentum)
            variance += (1 - VARIANCE_DECAY) * (gradient**2 - variance)
            deviation = np.sqrt(variance / (1 - VARIANCE_DECAY**step)) + ADAM_EPSILON
            weights -= learning_rate * momentum / (1 - MOMENTUM_DECAY**step) / deviation
    return network
