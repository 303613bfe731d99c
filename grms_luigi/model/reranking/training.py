"""Fits the reranker, and measures how far to trust it.

Each network of the ensemble leaves one split out, and is scored on that split's labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from grms_luigi.kernels.csr import Array, expand_row_indices
from grms_luigi.model.reranking.network import Network, TrainingBatch, fit_network
from grms_luigi.model.reranking.reranker import FORMULA_EXPONENT, Reranker
from grms_luigi.model.reranking.training_lists import TrainingLists

MIN_NETWORK_COUNT = 3
SPLIT_DECAY = 0.6  # the weight of a split, relative to the next newer one
BATCH_COUNT = 32  # a user is always in the same batch, so a small change of the log is a small change of the fit
MIN_FEATURE_DEVIATION = 1e-3
METRIC_CUTOFF = 20
BLEND_GRID = np.linspace(0, 1, 5)
# In standard errors of the gain: below the first the blend is 0, and from the second it is not reduced.
MIN_SIGNIFICANCE = 1
FULL_SIGNIFICANCE = 3


class MeasuredGain(NamedTuple):
    """The relative change in Recall@20 and in NDCG@20 on held-out splits, each with its standard error."""

    recall: float
    recall_error: float
    ndcg: float
    ndcg_error: float


def _set_network(reranker: Reranker, network: Network) -> Reranker:
    linear, hidden, output = (weights.astype(np.float32).ravel() for weights in network)
    return replace(reranker, linear_weights=linear, hidden_weights=hidden, output_weights=output)


def _create_reranker(splits: Sequence[TrainingLists]) -> Reranker:
    """Return a reranker that standardizes the features of `splits`, and has no network yet."""
    statistics: dict[str, tuple[np.float32, ...]] = {}
    for index, name in enumerate(splits[0].feature_names):
        values = np.concatenate([split.get_features()[index] for split in splits]).astype(np.float32)
        if values.std() > MIN_FEATURE_DEVIATION or not statistics:  # the first is the formula's score
            statistics[name] = (values.min(), values.max(), values.mean(), values.std() + MIN_FEATURE_DEVIATION)
    minima, maxima, means, deviations = np.array(list(statistics.values()), np.float32).T.copy()
    return Reranker(list(statistics), minima, maxima, means, deviations, *np.empty((3, 0), np.float32))


def _select_features(lists: TrainingLists, reranker: Reranker) -> Array:
    rows = [lists.feature_names.index(name) for name in reranker.feature_names]
    return lists.get_features()[rows].astype(np.float32, order="C")


def _build_batches(splits: list[TrainingLists], reranker: Reranker, seed: int) -> list[TrainingBatch]:
    def assign_batches(lists: TrainingLists) -> Array:
        return lists.user_hashes // BATCH_COUNT**seed % BATCH_COUNT

    lists = TrainingLists.concatenate([split.select_scores() for split in splits])
    hit_counts = np.bincount(expand_row_indices(lists.offsets), lists.is_relevant)
    mean_weight = (hit_counts * lists.weights).mean()
    batches = []
    for batch_index in np.unique(assign_batches(lists)):
        parts = [split.take_lists(np.flatnonzero(assign_batches(split) == batch_index)) for split in splits]
        batch = TrainingLists.concatenate(parts)
        features = _select_features(batch, reranker)
        targets = batch.is_relevant * (batch.weights / mean_weight).repeat(np.diff(batch.offsets))
        inputs = reranker.build_inputs(features, range(len(targets))).astype(np.int16)
        batches.append(TrainingBatch(batch.offsets, inputs, FORMULA_EXPONENT * features[0], targets))
    return batches


def _fit_member(splits: list[TrainingLists], reranker: Reranker, seed: int) -> Network:
    """A feature starts from the same weights whichever other features vary."""
    all_names = splits[0].feature_names
    initial = Network.create_random(len(all_names) + 1, seed)
    inputs = [*map(all_names.index, reranker.feature_names), -1]
    initial = Network(initial.linear_weights[:, inputs], initial.hidden_weights[:, inputs], initial.output_weights)
    return fit_network(initial, _build_batches(splits, reranker, seed))


def _compute_metrics(lists: TrainingLists, log_scores: Array) -> Array:
    """Return a row of each list's recall, and a row of its NDCG."""
    list_indices = expand_row_indices(lists.offsets)
    sort_keys = list_indices * (np.ptp(log_scores) + np.float64(1)) - log_scores
    is_relevant = lists.is_relevant[np.argsort(sort_keys, kind="stable")]
    ranks = np.arange(len(list_indices)) - lists.offsets[list_indices]
    is_hit = is_relevant & (ranks < METRIC_CUTOFF)
    discounts = 1 / np.log2(np.arange(METRIC_CUTOFF) + 2)
    ideal_gains = discounts.cumsum()[lists.relevant_counts.clip(max=METRIC_CUTOFF) - 1]
    hit_counts = np.bincount(list_indices[is_hit], minlength=len(lists))
    gains = np.bincount(list_indices[is_hit], discounts[ranks[is_hit]], len(lists))
    return np.array([hit_counts / lists.relevant_counts, gains / ideal_gains])


@dataclass(frozen=True)
class HeldOutScores:
    lists: TrainingLists
    log_scores: Array  # the formula's
    log_factors: Array  # from the networks that were not fitted on the list's split

    @cached_property
    def _formula_metrics(self) -> Array:
        return _compute_metrics(self.lists, self.log_scores)

    def compute_gains(self, blend: float) -> Array:
        """Return each list's change in recall and in NDCG, relative to the formula's mean."""
        metrics = _compute_metrics(self.lists, self.log_scores + blend * self.log_factors)
        means = self._formula_metrics.mean(axis=1, keepdims=True)
        return (metrics - self._formula_metrics) / np.where(means > 0, means, 1)

    def measure_gain(self, blend: float) -> MeasuredGain:
        recall, ndcg = self.compute_gains(blend)
        return MeasuredGain(*_estimate_mean(recall), *_estimate_mean(ndcg))

    def choose_blend(self) -> float:
        """Return the mean of BLEND_GRID, weighted by the evidence for each value, times the confidence in any gain.

        Both vary continuously with the gains, so the lists cannot jump between the formula and the network.
        """
        gains, errors = np.array([_estimate_mean(self.compute_gains(blend).mean(axis=0)) for blend in BLEND_GRID]).T
        if not errors[-1]:
            return 0.0
        weights = np.exp(FULL_SIGNIFICANCE * (gains - gains.max()) / errors[-1])
        significance = np.average(gains, weights=weights) / max(np.average(errors, weights=weights), errors[1])
        confidence = np.interp(significance, [MIN_SIGNIFICANCE, FULL_SIGNIFICANCE], [0, 1])
        return float(confidence * np.average(BLEND_GRID, weights=weights))


def _estimate_mean(values: Array) -> tuple[float, float]:
    """Return the mean and its standard error."""
    return float(values.mean()), float(values.std() / np.sqrt(len(values)))


def fit_reranker(splits: Sequence[TrainingLists], min_log_factor: float) -> tuple[Reranker, HeldOutScores | None]:
    """Return the reranker at a `blend` of 1. `splits` are newest first. With one, there are no held-out scores."""
    splits = [replace(split, weights=split.weights * SPLIT_DECAY**index) for index, split in enumerate(splits)]
    reranker = _create_reranker(splits)
    member_count = -(-MIN_NETWORK_COUNT // len(splits))  # for each split
    networks: list[Network] = []
    held_out_factors = []
    for split in splits:
        other_splits = [other for other in splits if other is not split] or [split]
        members = [_fit_member(other_splits, reranker, len(networks) + index) for index in range(member_count)]
        networks += members
        split_reranker = _set_network(reranker, Network.average(members))
        held_out_factors.append(split_reranker.compute_log_factors(_select_features(split, reranker)))

    # The loss ignores a shift of a whole list, so the mean is set to zero here.
    mean_log_factor = float(np.concatenate(held_out_factors).mean())
    log_factors = np.concatenate([factors - factors.mean() for factors in held_out_factors]).clip(min_log_factor)
    reranker = _set_network(reranker, Network.average(networks))
    reranker = replace(reranker, mean_log_factor=mean_log_factor, min_log_factor=min_log_factor)
    if len(splits) == 1:
        return reranker, None
    lists = TrainingLists.concatenate([split.select_scores() for split in splits])
    return reranker, HeldOutScores(lists, lists.features.astype(np.float32), log_factors)
