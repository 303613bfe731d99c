"""The result of a test that has started, and the plan for one that has not."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from statistics import NormalDist

from grms_luigi import model
from grms_luigi.errors import InputError
from grms_luigi.evaluation.experiment.estimator import METRIC_NAMES, GroupComparison, Lift, compare_groups
from grms_luigi.evaluation.experiment.outcomes import UserLog
from grms_luigi.ingestion.spill import PartitionedSpillStore
from grms_luigi.model.setting_groups import SECONDS_PER_DAY

MIN_DAYS = 14  # two weekly cycles
MAX_DAYS = 182
BACKTEST_DAYS = (MIN_DAYS, 28, 56, 91, MAX_DAYS)
TARGET_LIFT = 0.05
PLANNED_LIFTS = (0.02, TARGET_LIFT, 0.1, 0.2)
SAMPLE_RATIO_SIGNIFICANCE_LEVEL = 0.001
JSON_DECIMALS = 6  # hides the last bits, which depend on the order of the sums


class ExperimentVerdict(StrEnum):
    SAMPLE_RATIO_MISMATCH = "sample ratio mismatch"
    TOO_FEW_BUYERS = "too few buyers"
    TOO_SHORT = "too short"
    HIGHER = "higher"
    LOWER = "lower"
    NOT_SIGNIFICANT = "no clear difference"


@dataclass(frozen=True, kw_only=True)
class ExperimentResult:
    control_fraction: float
    start_time: int
    end_time: int
    day_count: int
    groups: GroupComparison  # of the users who were known before the start
    log_user_count: int  # with the new users, like `log_control_count`
    log_control_count: int
    unpriced_row_count: int

    @property
    def primary_metric(self) -> str:
        """The first metric that has a lift, or else the first."""
        metrics = self.groups.metrics
        return min(metrics, key=lambda name: metrics[name].lift is None)

    @property
    def primary_lift(self) -> Lift | None:
        return self.groups.metrics[self.primary_metric].lift

    @property
    def sample_ratio_p_value(self) -> float:
        """Of a two-sided binomial test, by the normal approximation with a continuity correction."""
        expected_count = self.control_fraction * self.log_user_count
        excess_count = max(0, abs(self.log_control_count - expected_count) - 0.5)
        return 2 * NormalDist().cdf(-excess_count / math.sqrt(expected_count * (1 - self.control_fraction)))

    @property
    def verdict(self) -> ExperimentVerdict:
        lift = self.primary_lift
        if self.sample_ratio_p_value < SAMPLE_RATIO_SIGNIFICANCE_LEVEL:
            return ExperimentVerdict.SAMPLE_RATIO_MISMATCH
        if lift is None:
            return ExperimentVerdict.TOO_FEW_BUYERS
        if self.day_count < MIN_DAYS:
            return ExperimentVerdict.TOO_SHORT
        if round(lift.low, JSON_DECIMALS) > 0:
            return ExperimentVerdict.HIGHER
        if round(lift.high, JSON_DECIMALS) < 0:
            return ExperimentVerdict.LOWER
        return ExperimentVerdict.NOT_SIGNIFICANT

    def to_json(self) -> dict[str, object]:
        sizes = {"control": self.groups.control, "treatment": self.groups.treatment}
        metrics = {
            name: _round_values(control=metric.control_mean, treatment=metric.treatment_mean)
            | _serialize_lift(metric.lift)
            for name, metric in self.groups.metrics.items()
        }
        return {
            "verdict": self.verdict.value,
            "control_fraction": self.control_fraction,
            "start": datetime.fromtimestamp(self.start_time, UTC).isoformat(),
            "end": datetime.fromtimestamp(self.end_time, UTC).isoformat(),
            "days": self.day_count,
            "users": {name: size.user_count for name, size in sizes.items()},
            "buyers": {name: size.buyer_count for name, size in sizes.items()},
            "sample_ratio": {
                "ok": self.verdict is not ExperimentVerdict.SAMPLE_RATIO_MISMATCH,
                "users": self.log_user_count,
                "control": self.log_control_count,
                **_round_values(p_value=self.sample_ratio_p_value),
            },
            "metrics": dict.fromkeys(METRIC_NAMES) | metrics,
        }


@dataclass(frozen=True)
class ExperimentPlan:
    backtests: list[ExperimentResult]  # of the log's last days, the shortest first

    def estimate_required_days(self, target_lift: float) -> int | None:
        """Return the days, in whole weeks, that detect `target_lift` in the primary metric. None if no lift is known.

        The error is taken to fall as 1/√days beyond a backtest. That is optimistic, since the same users return.
        """
        required_days = None
        for backtest in self.backtests:
            if lift := backtest.primary_lift:
                error_ratio = math.log1p(lift.minimum_detectable_effect) / math.log1p(target_lift)
                if error_ratio <= 1:
                    required_days = min(required_days or math.inf, backtest.day_count)
                    break
                required_days = backtest.day_count * error_ratio**2
        return None if required_days is None else max(MIN_DAYS, 7 * math.ceil(required_days / 7))

    def to_json(self) -> dict[str, object]:
        return {
            "control_fraction": self.backtests[0].control_fraction,
            "metric": self.backtests[0].primary_metric,
            "required_days": [{"lift": lift, "days": self.estimate_required_days(lift)} for lift in PLANNED_LIFTS],
            "minimum_detectable_effects": [
                {"days": backtest.day_count}
                | {
                    name: _serialize_lift(metric.lift)["minimum_detectable_effect"]
                    for name, metric in backtest.groups.metrics.items()
                }
                for backtest in self.backtests
            ],
        }


def _round_values(**values: float) -> dict[str, float | None]:
    return {key: round(value, JSON_DECIMALS) for key, value in values.items()}


def _serialize_lift(lift: Lift | None) -> dict[str, float | None]:
    if lift is None:
        return dict.fromkeys(("lift", "low", "high", "minimum_detectable_effect"))
    effect = lift.minimum_detectable_effect
    return _round_values(lift=lift.estimate, low=lift.low, high=lift.high, minimum_detectable_effect=effect)


def analyze_experiment(log: UserLog, control_fraction: float, start_time: int) -> ExperimentResult:
    """Compare the users who were known before `start_time`: the test cannot have changed who those are."""
    if not log.first_time < start_time <= log.end_time:
        start, first, end = (_format_time(time) for time in (start_time, log.first_time, log.end_time))
        raise InputError(
            f"start-date={start} is outside the log, which runs from {first} to {end}. "
            "An experiment needs purchases both before and after its start."
        )
    known_users = PartitionedSpillStore(str(log.partitions.directory))
    user_count = 0
    control_count = 0
    for outcomes in log.compute_outcomes(start_time):
        is_control = model.is_in_control(outcomes["user"], control_fraction)
        known_users.append_frame(outcomes.with_columns(is_control=is_control).filter(is_new=False).drop("user"))
        user_count += len(is_control)
        control_count += int(is_control.sum())
    if not user_count:
        raise InputError("No user is left to compare: every row is a guest's, a fee, or of exclude-users.")
    metric_names = [name for name in METRIC_NAMES if name != "revenue" or log.priced_row_count]
    return ExperimentResult(
        control_fraction=control_fraction,
        start_time=start_time,
        end_time=log.end_time,
        day_count=log.count_days_from(start_time),
        groups=compare_groups(known_users.read_frames, metric_names),
        log_user_count=user_count,
        log_control_count=control_count,
        unpriced_row_count=log.purchase_row_count - log.priced_row_count,
    )


def plan_experiment(log: UserLog, control_fraction: float) -> ExperimentPlan:
    """Analyze the log's last days as if a test had run in them, for each length up to half of the log."""
    max_day_count = log.count_days_from(log.first_time) // 2
    if not max_day_count:
        raise InputError("The log covers only one day, which is too short to plan an experiment. Export a few months.")
    day_counts = [day_count for day_count in BACKTEST_DAYS if day_count <= max_day_count] or [max_day_count]
    start_times = (log.end_time + 1 - day_count * SECONDS_PER_DAY for day_count in day_counts)
    return ExperimentPlan([analyze_experiment(log, control_fraction, start_time) for start_time in start_times])


def _format_time(time: int) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M}"
