"""Ranking metrics, and a paired significance test of the difference between two sets of lists."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import NormalDist
from typing import Self

import numpy as np
import polars as pl

METRICS = {  # name: (title, definition)
    "recall": ("Recall", "the share of a user's held-out items that is listed"),
    "ndcg": ("NDCG", "as recall, but a hit near the top counts for more"),
    "precision": ("Precision", "the share of a list that is then bought"),
    "hit_rate": ("Hit rate", "the share of users with at least one hit"),
    "found_by_order": ("By order", "an order's other items that are on an item's page, over the most that could be"),
    "found": ("By line", "the same, but each line counts once, so the largest orders decide"),
    "coverage": ("Coverage", "the share of the catalogue that is in some list"),
}
MIN_QUERY_COUNT = 30  # below this, the mean is too far from normal for a confidence interval


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    NOT_SIGNIFICANT = "no clear difference"
    TOO_FEW_QUERIES = "too few to tell"


@dataclass(frozen=True)
class PairedDifference:
    """A difference of two means with its confidence interval, which is None below MIN_QUERY_COUNT."""

    difference: float
    low: float | None
    high: float | None

    @property
    def verdict(self) -> Verdict:
        if self.low is None or self.high is None:
            return Verdict.TOO_FEW_QUERIES
        if self.low > 0:
            return Verdict.BETTER
        if self.high < 0:
            return Verdict.WORSE
        return Verdict.NOT_SIGNIFICANT

    def to_json(self) -> dict[str, object]:
        return {"difference": self.difference, "low": self.low, "high": self.high, "verdict": self.verdict.value}

    def __str__(self) -> str:
        if self.low is None:
            return f"{self.difference:+.4f}"
        return f"{self.difference:+.4f} ({self.low:+.4f} to {self.high:+.4f})"


@dataclass(frozen=True, eq=False)
class MetricScores:
    """Each query's score on each metric. A query is a user or an order."""

    scores: dict[str, np.ndarray]
    weights: dict[str, np.ndarray] = field(default_factory=dict)  # for a score that is a sum: its number of terms
    coverage: float = 0.0

    @classmethod
    def from_hits(cls, hits: pl.DataFrame, relevant_counts: np.ndarray, top_n: int) -> Self:
        """Score the `query` and `rank` of each hit, given each query's number of held-out items."""
        queries, ranks = (column.to_numpy() for column in hits.sort("rank").select("query", "rank"))
        hit_counts = np.bincount(queries, minlength=len(relevant_counts))
        dcg = np.bincount(queries, weights=1 / np.log2(ranks + 1.0), minlength=len(relevant_counts))
        max_hit_counts = relevant_counts.clip(max=min(top_n, int(relevant_counts.max(initial=1))))
        discounts = 1 / np.log2(np.arange(max_hit_counts.max(initial=0)) + 2)
        ideal_dcg = np.cumsum(discounts)[max_hit_counts - 1]
        scores = {
            "recall": hit_counts / relevant_counts,
            "ndcg": dcg / ideal_dcg,
            "precision": hit_counts / top_n,
            "hit_rate": (hit_counts > 0).astype(float),
        }
        return cls(scores)

    @classmethod
    def concatenate(cls, partitions: list[Self], coverage: float) -> Self:
        scores = {name: np.concatenate([part.scores[name] for part in partitions]) for name in partitions[0].scores}
        weights = {name: np.concatenate([part.weights[name] for part in partitions]) for name in partitions[0].weights}
        return cls(scores, weights, coverage)

    def compute_mean(self, metric: str) -> float:
        return _sum_exactly(self.scores[metric]) / _sum_exactly(self._get_weights(metric))

    def compute_means(self) -> dict[str, float]:
        return {name: self.compute_mean(name) for name in self.scores} | {"coverage": self.coverage}

    def compare_with(self, other: Self, *metrics: str, confidence: float = 0.95) -> PairedDifference:
        """Return the gain over `other` in the sum of `metrics`. Both must be scored on the same queries."""
        differences = np.sum([self.scores[name] - other.scores[name] for name in metrics], axis=0)
        weights = self._get_weights(metrics[0])
        total_weight = _sum_exactly(weights)
        mean = _sum_exactly(differences) / total_weight
        query_count = len(differences)
        if query_count < MIN_QUERY_COUNT:
            return PairedDifference(mean, None, None)
        squared_residuals = _sum_exactly((differences - mean * weights) ** 2)
        standard_error = math.sqrt(squared_residuals * query_count / (query_count - 1)) / total_weight
        z_score = NormalDist().inv_cdf((1 + confidence) / 2)
        t_score = z_score + (z_score**3 + z_score) / (4 * (query_count - 1))  # Student's t, to the first order
        return PairedDifference(mean, mean - standard_error * t_score, mean + standard_error * t_score)

    def _get_weights(self, metric: str) -> np.ndarray:
        return self.weights.get(metric, np.ones(len(self.scores[metric])))


def _sum_exactly(values: np.ndarray) -> float:
    return math.fsum(values.data)  # so that the order of the queries cannot decide a comparison
