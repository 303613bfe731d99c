"""Search for better settings for the personal lists, and keep a change only if its gain is significant."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from grms_luigi.config.settings import Settings
from grms_luigi.errors import InputError
from grms_luigi.evaluation.comparison import Evaluation, evaluate_tables
from grms_luigi.evaluation.evaluators import TopNEvaluator
from grms_luigi.evaluation.metrics import MetricScores
from grms_luigi.evaluation.splitting import TrainTestSplit
from grms_luigi.evaluation.trials import TrialRunner, get_cutoff, open_trial_runner
from grms_luigi.model.setting_groups import SimilaritySettings
from grms_luigi.model.similarity.measures import MEASURES, ResolvedSimilarity

MAX_TRIALS = 40
MAX_REGRESSION_TRIALS = 10  # they fit a regression for every item, and so take several times as long
MAX_SEARCH_ROWS = 2_500_000  # a longer log is searched on a sample of its users
OBJECTIVE_METRICS = ("recall", "ndcg")
SIGNIFICANCE_LEVEL = 0.05
# A random sample of a log favours other settings than its future does. So on a random split a measure keeps its
# defaults, unless other values gain at least this fraction.
RANDOM_SPLIT_MARGIN = 0.02

_EXPONENTS = (0.0, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0, 1.2, 1.5)
SEARCH_SPACE: dict[str, tuple[float, ...]] = {
    "alpha": _EXPONENTS,
    "beta": _EXPONENTS,
    "gamma": _EXPONENTS,
    "shrink": (10.0, 25.0, 70.0, 200.0, 600.0, 2000.0),
    "neighbours": (10, 20, 50, 100, 200, 500, 1000),
}
HALF_LIVES_DAYS = (None, 365.0, 180.0, 90.0, 30.0, 14.0, 7.0)
PARAMETERS_BY_MEASURE = {  # any other measure has only neighbours
    "auto": ("shrink", "gamma"),
    "ridge": ("shrink", "gamma", "neighbours"),
    "blend": ("shrink", "gamma", "beta"),
    "walk": ("gamma", "beta", "alpha", "neighbours"),
}
TUNED_SETTINGS = ("similarity", *SEARCH_SPACE, "half_life")

type Trial = Callable[[Settings], MetricScores]
type TrialCallback = Callable[[Settings, MetricScores], None]


def get_tuned_values(settings: Settings) -> dict[str, object]:
    """Return the measure, and those of TUNED_SETTINGS that differ from their defaults."""
    overrides = settings.get_overrides()
    return settings.get_values("similarity", *(name for name in TUNED_SETTINGS if name in overrides))


def compute_objective(scores: MetricScores) -> float:
    return sum(map(scores.compute_mean, OBJECTIVE_METRICS))


def is_significant_improvement(
    scores: MetricScores, previous_scores: MetricScores, *, trial_count: int = 1, margin: float = 0.0
) -> bool:
    """Test the gain in the objective, with a Bonferroni correction for `trial_count`. Neither metric may fall."""
    confidence = 1 - SIGNIFICANCE_LEVEL / trial_count
    gain = scores.compare_with(previous_scores, *OBJECTIVE_METRICS, confidence=confidence)
    if gain.low is None or gain.low <= margin * compute_objective(previous_scores):
        return False
    return all(scores.compute_mean(name) >= previous_scores.compute_mean(name) for name in OBJECTIVE_METRICS)


class CoordinateSearch:
    def __init__(self, trial: Trial, callback: TrialCallback, *, has_timestamps: bool) -> None:
        self.trial = trial
        self.callback = callback
        self.has_timestamps = has_timestamps
        self.scores: dict[Settings, MetricScores] = {}

    def find_best_settings(self, initial: Settings) -> Settings:
        """Try every measure and tune the best. Return `initial` unless the result is significantly better."""
        default = replace(initial, **Settings().get_values(*TUNED_SETTINGS))
        alternatives = [
            replace(default, similarity=name, neighbours=self._choose_initial_neighbours(name))
            for name in MEASURES
            if name != default.similarity
        ]
        best = max([initial, default, *alternatives], key=self._evaluate_settings)
        for parameter in PARAMETERS_BY_MEASURE.get(self._resolve_similarity(best).name, ("neighbours",)):
            best = self._tune_parameter(best, parameter)
        if self.has_timestamps:
            decayed = max((replace(best, half_life=days) for days in HALF_LIVES_DAYS), key=self._evaluate_settings)
            best = self._choose_if_significant(decayed, best)
        if is_significant_improvement(self.scores[best], self.scores[initial], trial_count=len(self.scores)):
            return best
        return initial

    def _resolve_similarity(self, settings: Settings) -> ResolvedSimilarity:
        return settings.resolve_similarity(has_timestamps=self.has_timestamps, has_users=True, has_orders=False)

    def _choose_initial_neighbours(self, measure_name: str) -> int:
        """Limit a measure that would keep every neighbour: it runs faster, and seldom scores worse."""
        if self._resolve_similarity(Settings(similarity=measure_name)).max_neighbours:
            return 0
        return 500 if measure_name == "walk" else 100

    def _evaluate_settings(self, settings: Settings) -> float:
        """Return the objective, or -1 if another trial would exceed the limits."""
        if settings not in self.scores:
            similarities = set(map(self._resolve_similarity, [*self.scores, settings]))
            regression_count = sum(similarity.is_regression for similarity in similarities)
            if len(self.scores) >= MAX_TRIALS or regression_count > MAX_REGRESSION_TRIALS:
                return -1
            self.scores[settings] = self.trial(settings)
            self.callback(settings, self.scores[settings])
        return compute_objective(self.scores[settings])

    def _choose_if_significant(self, candidate: Settings, best: Settings) -> Settings:
        margin = 0 if self.has_timestamps else RANDOM_SPLIT_MARGIN
        scores = self.scores.get(candidate)
        if scores and is_significant_improvement(scores, self.scores[best], margin=margin):
            return candidate
        return best

    def _tune_parameter(self, initial: Settings, parameter: str) -> Settings:
        """Raise `parameter`, or else lower it, while the objective improves."""
        current_value = getattr(SimilaritySettings.from_resolved(self._resolve_similarity(initial)), parameter) or 0
        if parameter == "neighbours" and not current_value:
            current_value = math.inf
        higher_values = [value for value in SEARCH_SPACE[parameter] if value > current_value]
        lower_values = [value for value in reversed(SEARCH_SPACE[parameter]) if value < current_value]
        for values in (higher_values, lower_values):
            candidates = (replace(initial, **{parameter: value}) for value in values)  # type: ignore[arg-type]
            best = self._climb_hill(initial, candidates)
            if best != initial:
                return self._choose_if_significant(best, initial)
        return initial

    def _climb_hill(self, best: Settings, candidates: Iterable[Settings]) -> Settings:
        for candidate in candidates:
            if self._evaluate_settings(candidate) <= self._evaluate_settings(best):
                break
            best = candidate
        return best


@dataclass(frozen=True)
class TuningResult:
    settings: Settings
    scores: MetricScores
    initial_scores: MetricScores
    evaluation: Evaluation  # of every table, with the chosen settings


def get_search_fraction(split: TrainTestSplit) -> float:
    return min(1, MAX_SEARCH_ROWS / split.row_count)


def tune_settings(split: TrainTestSplit, table_settings: dict[str, Settings], callback: TrialCallback) -> TuningResult:
    initial = table_settings["lists"]
    search_fraction = get_search_fraction(split)
    create_search = partial(CoordinateSearch, callback=callback, has_timestamps="time" in split.log.columns)
    if search_fraction < 1:
        with open_trial_runner(split.sample_buyers(search_fraction), initial) as runner:
            best = create_search(_create_trial(runner, initial)).find_best_settings(initial)
    with open_trial_runner(split, initial) as runner:
        trial = _create_trial(runner, initial)
        if search_fraction == 1:
            best = create_search(trial).find_best_settings(initial)
        elif not is_significant_improvement(trial(best), trial(initial)):  # it must also win on the whole log
            best = initial
        return TuningResult(
            best, trial(best), trial(initial), evaluate_tables(runner, table_settings | {"lists": best})
        )


def _create_trial(runner: TrialRunner, settings: Settings) -> Trial:
    evaluator = TopNEvaluator(runner.truth, get_cutoff(settings))
    if reason := runner.find_unmeasurable_reason(evaluator):
        raise InputError(reason)
    return partial(runner.run_trial, evaluator)
