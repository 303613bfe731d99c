"""The fitted model.

    score = the formula's score × factor
    factor = exp(blend × (network(features) − (1 − FORMULA_EXPONENT) × log(the formula's score) − mean))

At a `blend` of 1 the order is the network's, and at 0 it is the formula's.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from grms_luigi.kernels.csr import Array, CsrMatrix
from grms_luigi.kernels.reranking import quantize_rows
from grms_luigi.mapreduce.block import Block
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.part_file import read_parts
from grms_luigi.model.reranking.features import split_candidates
from grms_luigi.model.reranking.item_features import ItemFeatures
from grms_luigi.model.reranking.network import INPUT_STEPS, MAX_INPUT, Network, QuantizedNetwork
from grms_luigi.model.user_vectors import UserVectors

FORMULA_EXPONENT = 0.7
MAX_LOG_FACTOR = 5
BATCH_CANDIDATE_COUNT = 2048  # keeps the hidden activations in the processor's cache


@dataclass(frozen=True, eq=False)
class Reranker(Block):
    """The first feature is the log of the formula's score. The arrays of `Network` are stored flat."""

    feature_names: list[str]  # only those that vary in the training lists
    minima: Array  # a feature is clipped to its range in the training lists, since the network extrapolates poorly
    maxima: Array
    means: Array
    deviations: Array
    linear_weights: Array
    hidden_weights: Array
    output_weights: Array
    mean_log_factor: float = 0.0
    min_log_factor: float = -MAX_LOG_FACTOR
    blend: float = 1.0

    @classmethod
    def read(cls, output: JobOutput) -> Self | None:
        """Return None if the run keeps the formula's lists."""
        return next(read_parts(output.list_parts()), None)

    @cached_property
    def network(self) -> QuantizedNetwork:
        hidden_weights = self.hidden_weights.reshape(len(self.output_weights), -1)
        return Network(self.linear_weights[None], hidden_weights, self.output_weights[None]).quantize()

    @cached_property
    def _input_parameters(self) -> Array:
        minima = np.maximum(self.minima, self.means - MAX_INPUT * self.deviations)
        maxima = np.minimum(self.maxima, self.means + MAX_INPUT * self.deviations)
        return np.column_stack([minima, maxima, self.means, INPUT_STEPS / self.deviations])

    def build_inputs(self, features: Array, columns: range) -> Array:
        """Return the network's inputs for `columns` of `features`: integers, and a last row that carries the biases."""
        return quantize_rows(features, columns, self._input_parameters, INPUT_STEPS)

    def compute_log_factors(self, features: Array) -> Array:
        """Return the log of the factor at a `blend` of 1, for each column of `features`."""
        log_factors = (FORMULA_EXPONENT - 1) * features[0] - np.float32(self.mean_log_factor)
        for start in range(0, len(log_factors), BATCH_CANDIDATE_COUNT):
            stop = min(start + BATCH_CANDIDATE_COUNT, len(log_factors))
            inputs = self.build_inputs(features, range(start, stop))
            log_factors[start:stop] += self.network.compute_layers(inputs)[1]
        return log_factors.clip(self.min_log_factor, MAX_LOG_FACTOR)

    def compute_factors(self, candidates: CsrMatrix, vectors: UserVectors, item_features: ItemFeatures) -> Array:
        """Return the factor for each entry of `candidates`, which has a row of unboosted scores for each user."""
        log_factors = [np.empty(0, np.float32)]
        for features in split_candidates(candidates, vectors, item_features):
            log_factors.append(self.compute_log_factors(features.compute_matrix(self.feature_names)))
        return np.exp(np.float32(self.blend) * np.concatenate(log_factors))
