"""Traces the seven steps: runs their per-record forms on the log and side data of a finished run."""

import posixpath
from collections.abc import Callable
from functools import partial
from typing import Any

import polars as pl

from grms_luigi import ingestion, model
from grms_luigi.config.fields import format_setting_name
from grms_luigi.errors import InputError, ResourceLimitError
from grms_luigi.inspection.run_inputs import find_log_path, find_reference_table
from grms_luigi.inspection.trace.step_lineage import LINEAGE_CLASSES
from grms_luigi.inspection.trace.tracer import (
    MAX_INPUT_ROWS,
    MAX_RECORDS,
    Job,
    RecordLimitError,
    Trace,
    select_required_jobs,
    trace_jobs,
)
from grms_luigi.model.setting_groups import InteractionFilter, WeightingSettings
from grms_luigi.runs.summary import RunSummary
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue, GoodsForecast
from grms_luigi.tasks.graph import NUMBERED_STEPS
from grms_luigi.tasks.recent_recommendations import RecentRecommendations
from grms_luigi.tasks.rerankers import read_stored_reranker
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult
from grms_luigi.tasks.steps.goods_cooccurrence_list import GoodsCooccurrenceList
from grms_luigi.tasks.steps.goods_cooccurrence_matrix import GoodsCooccurrenceMatrix
from grms_luigi.tasks.steps.multiply_goods_matrix_and_user_vector import is_diagonal_shown
from grms_luigi.tasks.steps.user_buy_goods_list import Basket, BasketKey
from grms_luigi.tasks.steps.user_buy_goods_vector import UserBuyGoodsVector

# A trace of one key shows few of its records, so it may hold more.
MAX_KEYED_INPUT_ROWS = 5000
MAX_KEYED_RECORDS = 2_000_000
SUBSET_COMMANDS = """\
  head -n 30 purchases.csv > part.csv
  grms run part.csv --workdir part-work --output part-lists.csv
  grms trace 1 --workdir part-work"""


def trace_steps(summary: RunSummary, last_number: int | None, *, is_keyed: bool) -> list[Trace]:
    """Trace step `last_number` and the steps that it depends on, or all seven if it is None."""
    max_records = MAX_KEYED_RECORDS if is_keyed else MAX_RECORDS
    catalogue = GoodsCatalogue.read_stored_catalogue(summary)
    row_count = catalogue.ingestion_statistics.row_count
    if row_count > (MAX_KEYED_INPUT_ROWS if is_keyed else MAX_INPUT_ROWS):
        raise _build_size_error(f"The latest run read {row_count:,} rows")
    records = _read_log_records(summary, catalogue.end_time)
    jobs = build_step_jobs(_read_side_data(summary, catalogue))
    if last_number is not None:
        jobs = select_required_jobs(last_number, jobs)
    try:
        return list(trace_jobs(records, jobs, max_records))
    except RecordLimitError:
        raise _build_size_error(f"The steps make over {max_records:,} records of this log") from None


def choose_page_key(traces: list[Trace]) -> str | None:
    """Return None if one page can hold all the records, or else the first id in the keys of the last step."""
    if sum(len(phase) for trace in traces for phase in trace.phases[1:]) <= MAX_RECORDS:
        return None
    key = next(records[0].key for trace in reversed(traces) for records in (trace.outputs, trace.pairs) if records)
    return str(key[0] if isinstance(key, tuple) else key)


def resolve_variant(traces: list[Trace], key_id: str) -> str:
    """Return the parent of `key_id` if that is a variant in the log, and no user: the steps' keys hold parents."""
    rows = [pair.value for pair in traces[0].pairs]
    if any(row.user == key_id for row in rows):
        return key_id
    return next((row.item for row in rows if row.variant == key_id), key_id)


def _build_size_error(cause: str) -> ResourceLimitError:
    return ResourceLimitError(
        f"{cause}, which is too many to trace. Run a subset in its own workdir:\n{SUBSET_COMMANDS}"
    )


def _read_log_records(summary: RunSummary, end_time: int | None) -> list[tuple[str, model.InteractionRecord]]:
    """Read the run's log again, and return the rows that step 1 keeps, each with its file and line."""
    settings = summary.settings
    log_path = find_log_path(summary)
    if log_path is None:
        raise _build_change_error("The log")
    files = ingestion.discover_files(log_path)
    rows, statistics = ingestion.build_source(files, settings, settings.required_columns).read_all(with_locations=True)
    rows = model.remove_users(rows, _read_reference_table(summary, "exclude_users")["user"])
    rows = model.select_interactions(rows, statistics, settings.extract_group(InteractionFilter), end_time)
    common_directory = posixpath.commonprefix([file.path for file in files]).rpartition("/")[0]
    locations = rows["location"].str.strip_prefix(f"{common_directory}/")
    rows = rows.select(name for name in model.InteractionRecord._fields if name in rows)
    if (rows["count"] % 1 == 0).all():
        rows = rows.cast({"count": pl.Int64})
    return list(zip(locations, (model.InteractionRecord(**row) for row in rows.iter_rows(named=True)), strict=True))


def _read_reference_table(summary: RunSummary, name: str) -> pl.DataFrame:
    table = find_reference_table(summary, name)
    if table is None:
        raise _build_change_error(format_setting_name(name))
    return table


def _build_change_error(input_name: str) -> InputError:
    return InputError(f"{input_name} has changed or is missing since the latest run. Do `grms run` first.")


def _read_side_data(summary: RunSummary, catalogue: model.Catalogue) -> model.SideData:
    settings = summary.settings
    similarity = GoodsCooccurrenceMatrix.read_stored_similarity(summary)
    trend_forecast = None
    if similarity.uses_forecast:
        forecast_output = summary.get_output(GoodsForecast)
        trend_forecast = model.PopularityForecast.read(forecast_output, catalogue, catalogue.trend_basket_type)
    context = model.ScoringContext.read(summary.get_output(DuplicateDataForResult))
    excluded_pairs = None
    if settings.exclude_pairs:
        tables = model.ReferenceTables(exclude_pairs=_read_reference_table(summary, "exclude_pairs"))
        excluded_pairs = tables.normalize_ids(catalogue.ingestion_statistics).exclude_pairs
    if summary.has_step(RecentRecommendations):
        for recent in RecentRecommendations.read_blocks(summary):
            pairs = recent.to_pairs(context.variants)
            excluded_pairs = pairs if excluded_pairs is None else excluded_pairs.vstack(pairs)
    side_data = model.SideData.from_outputs(
        catalogue,
        context,
        similarity,
        settings.extract_group(WeightingSettings),
        step_2_blocks=GoodsCooccurrenceList.read_blocks(summary) if similarity.is_regression else (),
        trend_forecast=trend_forecast,
        max_basket=settings.max_basket,
        fill=settings.fill,
        control_fraction=settings.control_fraction,
        shows_diagonal=is_diagonal_shown(settings, similarity),
        excluded_pairs=excluded_pairs,
    )
    if reranker := read_stored_reranker(summary, context):
        side_data.add_reranker(reranker, UserBuyGoodsVector.read_blocks(summary))
    return side_data


def build_step_jobs(side_data: model.SideData) -> list[Job]:
    """Return the per-record forms of the seven steps, bound to `side_data`."""
    lineages = {number: lineage_class(side_data) for number, lineage_class in LINEAGE_CLASSES.items()}
    return [
        Job(
            number=number,
            name=step_class.__name__,
            description=f"{step_class.description} {lineages[number].describe_values()}".strip(),
            input_numbers=step_class.input_numbers,
            mapper=partial(step_class.map_record, side_data),
            reducer=partial(step_class.reduce_record, side_data),
            format_line=_LINE_FORMATTERS[number],
            lineage=lineages[number],
        )
        for number, step_class in NUMBERED_STEPS.items()
    ]


def _format_number(value: float) -> str:
    return str(int(value)) if value == int(value) else f"{model.round_to_float32(value):.7g}"


def _format_basket(key: BasketKey, basket: Basket) -> str:
    basket_id = key.id if isinstance(key, model.OrderKey) else key
    return f"{basket_id}\t" + ",".join(item for item, aggregate in basket.items() if aggregate.count)


def _format_matrix_row(item: str, row: dict[str, float]) -> str:
    return f"{item}\t" + ",".join(f"{target_item}:{_format_number(row[target_item])}" for target_item in sorted(row))


def _format_buyers(item: str, buyers: list[model.UserWeight]) -> str:
    return f"{item}\t" + ",".join(f"{buyer.user}:{_format_number(buyer.weight)}" for buyer in buyers)


def _format_score(user_and_item: tuple[str, str], score: float) -> str:
    return f"{','.join(user_and_item)}\t{_format_number(score)}"


_LINE_FORMATTERS: dict[int, Callable[[Any, Any], str]] = {
    1: _format_basket,
    2: lambda pair, cooccurrence: f"{pair[0]}\t{pair[1]}\t{_format_number(cooccurrence)}",
    3: _format_matrix_row,
    4: _format_buyers,
    5: _format_score,
    6: _format_score,
    7: lambda user, entry: f"{user}\t{entry[0]}\t{_format_number(entry[1])}",
}
