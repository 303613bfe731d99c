"""An experiment's result or plan as plain text, which the command prints and the report renders."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from grms_luigi.evaluation.experiment.analysis import (
    MAX_DAYS,
    MIN_DAYS,
    PLANNED_LIFTS,
    TARGET_LIFT,
    ExperimentPlan,
    ExperimentResult,
    ExperimentVerdict,
)
from grms_luigi.evaluation.experiment.estimator import MIN_GROUP_BUYERS, Lift

METRIC_TITLES = {"revenue": "Revenue per user", "orders": "Orders per user", "conversion": "Conversion"}
MEAN_FORMATS = {"revenue": ",.2f", "orders": ",.3f", "conversion": ".1%"}
NO_PRICES_NOTE = "The log has no prices, so revenue is not measured. Set price-column to the unit price or line total."


@dataclass(frozen=True)
class ExperimentText:
    verdict: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    notes: list[str]

    def to_json(self) -> dict[str, object]:
        return {"verdict": self.verdict, "header": self.header, "rows": self.rows, "notes": self.notes}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(record["verdict"], tuple(record["header"]), list(map(tuple, record["rows"])), record["notes"])


def describe_result(result: ExperimentResult) -> ExperimentText:
    rows: list[tuple[str, ...]] = []
    for name, (control_mean, treatment_mean, lift) in result.groups.metrics.items():
        means = (format(mean, MEAN_FORMATS[name]) for mean in (control_mean, treatment_mean))
        estimates = (f"{lift.estimate:+.1%}", _format_interval(lift)) if lift else ("-", "-")
        rows.append((METRIC_TITLES[name], *means, *estimates, _format_detectable_effect(lift)))
    header = ("", "Control", "Treatment", "Lift", "95% interval", "Minimum detectable effect")
    return ExperimentText(_describe_verdict(result), header, rows, list(_list_notes(result)))


def describe_plan(plan: ExperimentPlan) -> ExperimentText:
    shortest = plan.backtests[0]
    rows = [
        (f"{test.day_count} days", *(_format_detectable_effect(metric.lift) for metric in test.groups.metrics.values()))
        for test in plan.backtests
    ]
    notes = [_describe_duration(plan, lift) for lift in PLANNED_LIFTS if lift != TARGET_LIFT]
    if plan.estimate_required_days(TARGET_LIFT) is None:
        notes.clear()
    notes.append(
        "Each cell is the minimum detectable effect of a test in the log's last days, with "
        f"control-fraction={shortest.control_fraction:g}."
    )
    if "revenue" not in shortest.groups.metrics:
        notes.append(NO_PRICES_NOTE)
    header = ("Test length", *(METRIC_TITLES[name] for name in shortest.groups.metrics))
    return ExperimentText(_describe_duration(plan, TARGET_LIFT), header, rows, notes)


def _format_interval(lift: Lift) -> str:
    return f"{lift.low:+.1%} to {lift.high:+.1%}"


def _format_detectable_effect(lift: Lift | None) -> str:
    return f"{lift.minimum_detectable_effect:.1%}" if lift else "-"


def _describe_duration(plan: ExperimentPlan, target_lift: float) -> str:
    day_count = plan.estimate_required_days(target_lift)
    effect = f"a lift of {target_lift:.0%} in {METRIC_TITLES[plan.backtests[0].primary_metric].lower()}"
    if day_count is None:
        return f"The shop is too small for a test: each group needs {MIN_GROUP_BUYERS} customers who come back and buy."
    if day_count > MAX_DAYS:
        return f"The shop is too small to detect {effect}: a test would take at least {day_count // 7:,} weeks."
    return f"To detect {effect}, a test must run for at least {day_count // 7} weeks."


def _describe_verdict(result: ExperimentResult) -> str:
    verdict = result.verdict
    lift = result.primary_lift
    if verdict is ExperimentVerdict.SAMPLE_RATIO_MISMATCH:
        return (
            f"Do not trust these figures: the sample ratio is wrong for control-fraction={result.control_fraction:g}. "
            "The export may lack some of one group's rows."
        )
    if lift is None:
        return (
            f"The shop is too small, or the test too short: each group needs {MIN_GROUP_BUYERS} buyers, and control "
            f"has {result.groups.control.buyer_count:,} and treatment {result.groups.treatment.buyer_count:,}."
        )
    if verdict is ExperimentVerdict.TOO_SHORT:
        return f"The test is too short to judge: it has run for {result.day_count} of at least {MIN_DAYS} days."
    title = METRIC_TITLES[result.primary_metric]
    if verdict is not ExperimentVerdict.NOT_SIGNIFICANT:
        return f"{title} is {verdict} with the personal lists: {lift.estimate:+.1%} ({_format_interval(lift)})."
    text = f"No clear difference in {title.lower()}: {lift.estimate:+.1%} ({_format_interval(lift)})."
    if lift.minimum_detectable_effect <= TARGET_LIFT:
        return text
    plan = ExperimentPlan([result])
    can_finish = (plan.estimate_required_days(TARGET_LIFT) or 0) <= MAX_DAYS
    cause = "The test is too short, and" if can_finish else "The test"
    advice = _describe_duration(plan, TARGET_LIFT)
    return f"{text} {cause} could miss a lift under {_format_detectable_effect(lift)}. {advice}"


def _list_notes(result: ExperimentResult) -> Iterator[str]:
    control, treatment, _ = result.groups
    start, end = (datetime.fromtimestamp(time, UTC).date() for time in (result.start_time, result.end_time))
    new_count = result.log_user_count - control.user_count - treatment.user_count
    yield (
        f"From {start} to {end}: {control.user_count:,} control and {treatment.user_count:,} treatment users who were "
        f"known before the start. {new_count:,} newer users are left out."
    )
    yield (
        f"Sample ratio: {result.log_control_count / result.log_user_count:.1%} of the log's users are in control, for "
        f"control-fraction={result.control_fraction:g} (p = {result.sample_ratio_p_value:.3f})."
    )
    yield "The means are raw. The lift is adjusted for earlier spending, and limits the weight of the largest buyers."
    if "revenue" not in result.groups.metrics:
        yield NO_PRICES_NOTE
    elif result.unpriced_row_count:
        yield f"{result.unpriced_row_count:,} purchase rows have no price, and add no revenue."
