"""Estimates the lift of each metric, with its confidence interval, in three passes over the users.

1. A user's weight is min(1, limit / their total before the start). It cannot depend on the group, so it biases nothing.
2. The few largest weighted outcomes are capped, for the buyer who was small before the start.
3. CUPED: with `a` the residual of the treatment indicator on the covariates, and `y` the outcome,
   1 + lift = Σ a·y over treatment / −Σ a·y over control. Every sum comes from the groups' Gram matrices.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array

type UserReader = Callable[[], Iterable[pl.DataFrame]]  # `UserLog.compute_outcomes`, with `is_control`

METRIC_NAMES = ("revenue", "orders", "conversion")
CONFIDENCE_Z = NormalDist().inv_cdf(0.975)  # two-sided, at 5%
POWER_Z = NormalDist().inv_cdf(0.8)
MIN_GROUP_BUYERS = 30  # below this, a mean is too far from normal for a confidence interval
DOWNWEIGHTED_SHARE = 0.02  # of those who bought before the start
CAPPED_BUYERS_PER_ROOT = 1 / 6  # times √buyers, so that the cap's bias vanishes as the interval narrows
_UNBOUNDED_METRICS = ("revenue", "orders")
_COVARIATE_COUNT = 6


@dataclass(frozen=True)
class Lift:
    log_ratio: float  # of treatment to control
    standard_error: float  # of `log_ratio`

    @property
    def estimate(self) -> float:
        return math.expm1(self.log_ratio)

    @property
    def low(self) -> float:
        return math.expm1(self.log_ratio - CONFIDENCE_Z * self.standard_error)

    @property
    def high(self) -> float:
        return math.expm1(self.log_ratio + CONFIDENCE_Z * self.standard_error)

    @property
    def minimum_detectable_effect(self) -> float:
        return math.expm1((CONFIDENCE_Z + POWER_Z) * self.standard_error)


class MetricComparison(NamedTuple):
    control_mean: float  # unweighted and unadjusted, like `treatment_mean`
    treatment_mean: float
    lift: Lift | None  # None if a group has too few buyers


class GroupSize(NamedTuple):
    user_count: int
    buyer_count: int


class GroupComparison(NamedTuple):
    control: GroupSize
    treatment: GroupSize
    metrics: dict[str, MetricComparison]


def compare_groups(read_users: UserReader, metric_names: Iterable[str] = METRIC_NAMES) -> GroupComparison:
    weights = _compute_weights(read_users)
    weighted_outcomes = {name: pl.col(name) * weight for name, weight in weights.items()}
    caps = _find_limits(read_users, weighted_outcomes, lambda count: CAPPED_BUYERS_PER_ROOT * math.sqrt(count))
    is_buyer = pl.col("orders") > 0
    columns = [pl.col("is_control").is_not_null(), pl.col("recent_orders") > 0]  # the first is the intercept
    columns += [pl.col(f"{period}_{name}") * weights[name] for name in weights for period in ("earlier", "recent")]
    columns += [*(outcome.clip(upper_bound=caps[name]) for name, outcome in weighted_outcomes.items()), is_buyer]
    columns += [*map(pl.col, _UNBOUNDED_METRICS), is_buyer]
    control_gram, treatment_gram = _sum_gram_matrices(read_users, columns)

    control, treatment = (GroupSize(round(gram[0, 0]), round(gram[0, -1])) for gram in (control_gram, treatment_gram))
    has_enough_buyers = min(control.buyer_count, treatment.buyer_count) >= MIN_GROUP_BUYERS
    metrics = {}
    for name in metric_names:
        outcome_index = _COVARIATE_COUNT + METRIC_NAMES.index(name)
        raw_index = outcome_index + len(METRIC_NAMES)
        metrics[name] = MetricComparison(
            control_mean=float(control_gram[0, raw_index]) / max(1, control.user_count),
            treatment_mean=float(treatment_gram[0, raw_index]) / max(1, treatment.user_count),
            lift=_estimate_lift(control_gram, treatment_gram, outcome_index) if has_enough_buyers else None,
        )
    return GroupComparison(control, treatment, metrics)


def _compute_weights(read_users: UserReader) -> dict[str, pl.Expr]:
    totals = {name: pl.col(f"earlier_{name}") for name in _UNBOUNDED_METRICS}
    limits = _find_limits(read_users, totals, lambda count: DOWNWEIGHTED_SHARE * count)
    return {
        name: pl.when(total > limits[name]).then(limits[name] / total).otherwise(1.0) for name, total in totals.items()
    }


def _find_limits(
    read_users: UserReader, columns: Mapping[str, pl.Expr], count_above: Callable[[int], float]
) -> dict[str, float]:
    """Return, for each column with n positive values, the one that follows the `count_above(n)` largest."""
    batches: dict[str, list[Array]] = {name: [np.zeros(0)] for name in columns}
    for users in read_users():
        for values in users.select(**columns).cast(pl.Float64):
            batches[values.name].append(values.filter(values > 0).to_numpy())
    limits = {}
    for name, column_batches in batches.items():
        positive_values = np.concatenate(column_batches)
        positive_values.sort()
        index = max(0, len(positive_values) - 1 - math.ceil(count_above(len(positive_values))))
        limits[name] = float(positive_values[index]) if len(positive_values) else math.inf
    return limits


def _sum_gram_matrices(read_users: UserReader, columns: list[pl.Expr]) -> Array:
    """Return the Gram matrix of `columns` for the control group, and then for the treatment group."""
    grams = np.zeros((2, len(columns), len(columns)))
    for users in read_users():
        matrix = users.select(column.cast(pl.Float64).alias(str(index)) for index, column in enumerate(columns))
        for gram, is_member in zip(grams, (users["is_control"], ~users["is_control"]), strict=True):
            values = matrix.filter(is_member).to_numpy()
            gram += values.T @ values
    return grams


def _estimate_lift(control_gram: Array, treatment_gram: Array, outcome_index: int) -> Lift | None:
    """Return None if the adjusted mean of a group is not positive."""
    covariates = slice(_COVARIATE_COUNT)
    covariate_gram = (control_gram + treatment_gram)[covariates, covariates]
    norms = np.sqrt(covariate_gram.diagonal())
    scales = np.outer(norms, norms) + (norms == 0) + (norms == 0)[:, None]  # a log with no prices has zero columns
    inverse = np.linalg.pinv(covariate_gram / scales, rcond=1e-10, hermitian=True) / scales
    indicator_fit = inverse @ treatment_gram[covariates, 0]
    treatment_sum = treatment_gram[0, outcome_index] - indicator_fit @ treatment_gram[covariates, outcome_index]
    control_sum = indicator_fit @ control_gram[covariates, outcome_index]
    if min(treatment_sum, control_sum) <= 0:
        return None
    ratio = treatment_sum / control_sum

    # Dividing the treatment's outcomes by `ratio` removes the effect, and leaves the noise.
    groups = ((control_gram, 1.0), (treatment_gram, 1 / ratio))
    outcome_fit = inverse @ sum(scale * gram[covariates, outcome_index] for gram, scale in groups)
    residual_squares = np.zeros(2)
    for group_index, (gram, scale) in enumerate(groups):
        coefficients = np.zeros(len(gram))
        coefficients[covariates] = -outcome_fit
        coefficients[outcome_index] = scale
        residual_squares[group_index] = max(0, coefficients @ gram @ coefficients)
    user_counts = np.array([control_gram[0, 0], treatment_gram[0, 0]])
    indicator_squares = treatment_gram[0, 0] - indicator_fit @ treatment_gram[covariates, 0]
    control_share = indicator_fit @ control_gram[covariates, covariates] @ indicator_fit / indicator_squares
    # A small group of skewed outcomes usually underestimates its own variance, so the pooled one is a lower bound.
    pooled_variance = residual_squares.sum() / (user_counts.sum() - _COVARIATE_COUNT - 1)
    welch_variance = np.array([control_share, 1 - control_share]) @ (residual_squares / user_counts)
    mean = sum(scale * gram[0, outcome_index] for gram, scale in groups) / user_counts.sum()
    return Lift(math.log(ratio), math.sqrt(max(pooled_variance, welch_variance) / indicator_squares) / float(mean))
