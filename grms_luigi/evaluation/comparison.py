"""Compare each table with its strongest baseline."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import polars as pl

from grms_luigi.config.settings import Settings
from grms_luigi.errors import InputError
from grms_luigi.evaluation.evaluators import EVALUATORS, Baseline, Evaluator, TopNEvaluator
from grms_luigi.evaluation.metrics import METRICS, MetricScores, PairedDifference, Verdict
from grms_luigi.evaluation.splitting import TrainTestSplit
from grms_luigi.evaluation.trials import TrialRunner, get_cutoff, open_trial_runner

_VERDICT_FORMATS = {
    Verdict.BETTER: "Better than {}, by more than chance.",
    Verdict.WORSE: "Worse than {}, by more than chance.",
    Verdict.NOT_SIGNIFICANT: "Not clearly better or worse than {}.",
    Verdict.TOO_FEW_QUERIES: "There are too few to tell the difference from {} apart from chance.",
}


class MetricRow(NamedTuple):
    title: str
    definition: str
    value: float
    baseline_value: float
    gain: PairedDifference | None


@dataclass(frozen=True)
class BaselineComparison:
    evaluator_class: type[Evaluator]
    top_n: int
    query_count: int
    relevant_count: int
    cold_start_user_count: int
    means: dict[str, float]
    baseline: Baseline
    baseline_means: dict[str, float]
    gains: dict[str, PairedDifference]

    @classmethod
    def from_scores(cls, evaluator: Evaluator, scores: MetricScores, candidate_ids: pl.Series) -> Self:
        baselines = evaluator.score_baselines(candidate_ids)
        baseline, baseline_scores = max(baselines, key=lambda pair: pair[1].compute_mean(evaluator.primary_metric))
        return cls(
            evaluator_class=type(evaluator),
            top_n=evaluator.top_n,
            query_count=evaluator.query_count,
            relevant_count=sum(int(counts.sum()) for counts in evaluator.relevant_counts),
            cold_start_user_count=evaluator.cold_start_user_count,
            means=scores.compute_means(),
            baseline=baseline,
            baseline_means=baseline_scores.compute_means(),
            gains={metric: scores.compare_with(baseline_scores, metric) for metric in scores.scores},
        )

    @property
    def primary_gain(self) -> PairedDifference:
        return self.gains[self.evaluator_class.primary_metric]

    def describe_queries(self) -> str:
        text = self.evaluator_class.description_format.format(
            relevant_count=self.relevant_count, query_count=self.query_count
        )
        if self.cold_start_user_count:
            text += (
                f" Users with no earlier rows ({self.cold_start_user_count:,}) count as misses, for the baseline too."
            )
        return text

    def describe_verdict(self) -> str:
        return _VERDICT_FORMATS[self.primary_gain.verdict].format(str(self.baseline))

    def list_metrics(self) -> list[MetricRow]:
        return [
            MetricRow(
                f"{title}@{self.top_n}", definition, self.means[name], self.baseline_means[name], self.gains.get(name)
            )
            for name, (title, definition) in METRICS.items()
            if name in self.means
        ]

    def to_json(self) -> dict[str, object]:
        record: dict[str, object] = {
            **self.means,
            "top_n": self.top_n,
            self.evaluator_class.query_count_key: self.query_count,
            self.evaluator_class.relevant_count_key: self.relevant_count,
        }
        if self.evaluator_class is TopNEvaluator:
            record["new_users"] = self.cold_start_user_count
        gains = {name: gain.to_json() for name, gain in self.gains.items()}
        return record | {"baseline": self.baseline_means, "baseline_name": str(self.baseline), "gain": gains}


@dataclass(frozen=True)
class Evaluation:
    test_description: str
    tables: dict[str, BaselineComparison | str]  # by the keys of EVALUATORS; a string says why there are no figures

    def to_json(self) -> dict[str, object]:
        """Return the output of `grms evaluate --json`, which has the personal lists' figures at the top level."""
        tables = {name: None if isinstance(table, str) else table.to_json() for name, table in self.tables.items()}
        personal_lists = tables.pop("lists") or {}
        return {**personal_lists, "held_out": self.test_description, **tables}


def evaluate_split(split: TrainTestSplit, table_settings: dict[str, Settings]) -> Evaluation:
    with open_trial_runner(split, table_settings["lists"]) as runner:
        return evaluate_tables(runner, table_settings)


def evaluate_tables(runner: TrialRunner, table_settings: dict[str, Settings]) -> Evaluation:
    tables: dict[str, BaselineComparison | str] = {}
    for name, evaluator_class in EVALUATORS.items():
        evaluator = evaluator_class(runner.truth, get_cutoff(table_settings[name]))
        if reason := runner.find_unmeasurable_reason(evaluator):
            tables[name] = reason
        else:
            scores = runner.run_trial(evaluator, table_settings[name])
            tables[name] = BaselineComparison.from_scores(evaluator, scores, runner.candidate_ids[evaluator_class])
    if all(isinstance(table, str) for table in tables.values()):
        raise InputError(str(tables["lists"]))
    return Evaluation(runner.split.description, tables)
