"""Render the report. The templates get only what they show: no URL, query, row of the log or unchosen customer."""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from grms_luigi.config.fields import format_setting_name
from grms_luigi.config.settings import Settings
from grms_luigi.errors import GrmsError
from grms_luigi.evaluation.comparison import BaselineComparison, Evaluation
from grms_luigi.evaluation.evaluators import EVALUATORS
from grms_luigi.evaluation.experiment.stored_result import describe_run_experiment
from grms_luigi.evaluation.metrics import Verdict
from grms_luigi.ingestion.statistics import IngestionStatistics
from grms_luigi.inspection.recommendations import RecommendationReader
from grms_luigi.inspection.status import NOT_LIVE_MESSAGES, get_publication_state
from grms_luigi.model.setting_groups import RankingSettings
from grms_luigi.model.stored_lists import BEST_SELLER_COUNT
from grms_luigi.report import samples, search
from grms_luigi.report.exposure import list_exposures
from grms_luigi.report.history import RunHistory
from grms_luigi.report.quality import find_table_summary, read_reranker_notes
from grms_luigi.runs.summary import RunSummary
from grms_luigi.tasks.graph import STEPS
from grms_luigi.tasks.save import SaveSimilarItems

# The text of any other setting may be a path, a URL or a query.
_PUBLIC_SETTINGS = {"similarity", "weight", "basket", "rerank", *RankingSettings.get_definitions()}
_DURATION_UNITS = (("year", 24 * 365.25, 2), ("month", 24 * 30.44, 3), ("day", 24, 2), ("hour", 1, 1))


class ComparisonText(NamedTuple):
    headline: str
    baseline: str
    certainty: str


def render_report(
    summary: RunSummary,
    quality: Evaluation | str,
    chosen_customers: Sequence[samples.CustomerSample],
    overrides: Mapping[str, Any],
) -> Iterator[str]:
    """Yield the page in chunks, because it holds every product's page."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("grms_luigi.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "integer": "{:,}".format,
        "percent": "{:.1%}".format,
        "per_100": format_per_100,
        "duration": format_duration,
        "date": lambda time: f"{time.day} {time:%B %Y}",
    }
    reader = RecommendationReader(summary)
    history = RunHistory.from_summary(summary)
    basket_sizes = samples.read_basket_sizes(summary)
    page_summary = find_table_summary(summary, SaveSimilarItems.__name__)
    page_reader = RecommendationReader(page_summary) if page_summary else reader
    page_reader.settings = replace(page_reader.settings, **overrides)  # so that pages are built within `--memory`
    exposures, omitted_exposure_count = list_exposures(reader)
    script = resources.files().joinpath("search.js").read_text("utf-8")
    return environment.get_template("page.html").generate(
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        product_chunks=search.serialize_products(page_reader),
        page_chunks=search.serialize_pages(page_reader),
        render_time=datetime.now(UTC),
        history=history,
        changed_settings=_describe_setting_changes(history),
        change_headline=_build_change_headline(history),
        changed_tables=[format_setting_name(name) for name in history.find_changed_inputs() if name != "purchases"],
        new_best_sellers=history.find_new_best_sellers(reader),
        not_live_warning=_build_not_live_warning(summary),
        quality=quality,
        experiment=describe_run_experiment(summary),
        reranker_notes=read_reranker_notes(summary),
        describe_comparison=describe_comparison,
        titles={name: evaluator.title for name, evaluator in EVALUATORS.items()},
        totals=summary.totals,
        lists=summary.list_statistics,
        best_seller_count=min(BEST_SELLER_COUNT, summary.totals["items"]),
        has_pages=page_summary is not None,
        products=samples.sample_products(page_reader),
        customers=[*chosen_customers, *samples.sample_customers(basket_sizes["id"], reader)],
        exposures=exposures,
        omitted_exposure_count=omitted_exposure_count,
        size_histogram=samples.build_size_histogram(basket_sizes["size"]),
        popularity_histogram=samples.build_popularity_histogram(reader),
        settings=_describe_settings(summary.settings),
        statistics=replace(IngestionStatistics.from_json(summary.ingestion_statistics), row_errors=[]),
        steps=[(step, summary.steps[name]) for name, step in STEPS.items() if summary.has_step(step)],
        publishing_seconds=summary.publication.seconds if summary.publication else None,
    )


def describe_comparison(comparison: BaselineComparison) -> ComparisonText:
    """Describe `comparison` for a reader with no knowledge of statistics."""
    name, window_days = comparison.baseline
    baseline = f"the {name} of the last {window_days} days" if window_days else f"the {name}"
    gain = comparison.primary_gain
    if gain.low is None or gain.high is None:
        certainty = f"With only {comparison.query_count} to try them on, that may well be chance."
        return ComparisonText("Too early to tell", baseline, certainty)
    if gain.verdict == Verdict.NOT_SIGNIFICANT:
        return ComparisonText(f"No clear lead over {name}", baseline, "The difference is small enough to be chance.")
    baseline_mean = comparison.baseline_means[comparison.evaluator_class.primary_metric]
    relative_gain = f"{abs(gain.difference) / baseline_mean:.0%} {gain.verdict}" if baseline_mean else "Better"
    low, high = map(format_per_100, sorted((abs(gain.low), abs(gain.high))))
    certainty = f"The gap is more than chance: very likely (95%) between {low} and {high} in 100."
    return ComparisonText(f"{relative_gain} than {name}", baseline, certainty)


def format_per_100(share: float) -> str:
    decimal_count = 1 if abs(share) >= 0.01 else 2
    return f"{100 * share:.{decimal_count}f}"


def format_duration(duration: timedelta) -> str:
    """Round `duration` down to the largest unit that it holds enough of."""
    for unit, unit_hours, min_count in _DURATION_UNITS:
        count = int(duration / timedelta(hours=1) / unit_hours)
        if count >= min_count:
            return f"1 {unit}" if count == 1 else f"{count} {unit}s"
    return "under an hour"


def _describe_settings(settings: Settings) -> dict[str, str]:
    model_names = settings.get_model_values().keys()
    values = settings.get_values("similarity", "top_n")
    values |= {name: value for name, value in settings.get_overrides().items() if name in model_names}
    return {
        format_setting_name(name): "set" if _is_private(name, value) else _format_value(value)
        for name, value in values.items()
    }


def _build_change_headline(history: RunHistory) -> str:
    """Describe the log by its content as well as its size, since a rolling export drops old rows as it gains new."""
    row_change = history.compute_count_changes().get("rows read", 0)
    noun = "row" if abs(row_change) == 1 else "rows"
    if row_change > 0:
        return f"{row_change:,} more {noun}"
    if history.newest_purchase_shift > timedelta():
        return f"Newer purchases, in {-row_change:,} fewer {noun}" if row_change else "Newer purchases"
    if row_change:
        return f"{-row_change:,} fewer {noun}"
    if history.newest_purchase_shift or history.has_other_purchases():
        return "The log changed"
    return "New settings" if history.find_changed_settings() else "No new rows"


def _describe_setting_changes(history: RunHistory) -> dict[str, str]:
    changes = {}
    for name, (previous, current) in history.find_changed_settings().items():
        change = f"went from {_format_value(previous)} to {_format_value(current)}"
        is_private = _is_private(name, previous) or _is_private(name, current)
        changes[format_setting_name(name)] = "changed" if is_private else change
    return changes


def _is_private(name: str, value: object) -> bool:
    return isinstance(value, str) and name not in _PUBLIC_SETTINGS and value != "all"


def _format_value(value: object) -> str:
    if value is None:
        return "unset"
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _build_not_live_warning(summary: RunSummary) -> str | None:
    try:
        reason = NOT_LIVE_MESSAGES.get(get_publication_state(summary))
    except GrmsError:
        return "The database could not be asked whether these lists are the live ones."
    return f"{reason}, so the website does not show what this page does." if reason else None
