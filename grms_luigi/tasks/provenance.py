"""Collect what the guards compare between two runs: the settings, the log's size, end and columns, and the lists."""

from datetime import UTC, datetime

from grms_luigi import ingestion
from grms_luigi.config.settings import Settings
from grms_luigi.databases.sql import compute_stable_hash
from grms_luigi.ingestion.statistics import IngestionStatistics
from grms_luigi.publishing.table_statistics import Provenance, ResolvedSchema, extract_comparable_settings
from grms_luigi.runs.summary import RunSummary
from grms_luigi.tasks.list_output import ListStep
from grms_luigi.tasks.table_sources import get_query_database, read_excluded_users

TRAILING_ROW_COUNT = 100  # the newest rows, enough for a large order that is later cancelled or redated


def build_provenance(settings: Settings, step: ListStep, summary: RunSummary) -> Provenance:
    """Return the provenance of the complete `step`, for the Save task with these `settings` and this `summary`."""
    statistics = IngestionStatistics.from_json(summary.ingestion_statistics)
    columns = statistics.column_names
    schema = ResolvedSchema(
        columns={role: names for role, names in columns.items() if role != "time" or statistics.has_timestamps},
        measure=step.read_metadata()["measure"],
        step_format=step.format_version,
        settings_hash=compute_stable_hash([settings.encoding, settings.name_column, settings.date_order]),
        no_timestamps_reason=statistics.no_timestamps_reason,
    )
    return Provenance(
        run_id=summary.run_id,
        # Pins take rows from other items, so a window that opens counts as a change of settings.
        settings=extract_comparable_settings(settings) | {"pinned_items": step.read_metadata()["pin_count"] or None},
        log_row_count=statistics.row_count,
        log_user_count=summary.totals["users"],
        newest_purchase=summary.newest_purchase,
        sales_end=_estimate_sales_end(statistics),
        schema=schema,
        exclusion_counts=_count_exclusions(step),
        recent_publication_count=len(step.recent_publications or ()) or None,
    )


def _estimate_sales_end(statistics: IngestionStatistics) -> str | None:
    """Return the ISO time before the trailing rows, taking the rows of a time bucket to be evenly spaced."""
    if statistics.last_time is None:
        return None
    buckets = [bucket for bucket in statistics.time_buckets if bucket.last_time <= statistics.last_time]
    remaining_count = min(TRAILING_ROW_COUNT, sum(bucket.row_count for bucket in buckets) // 10)
    while remaining_count >= buckets[-1].row_count:
        remaining_count -= buckets.pop().row_count
    bucket = buckets[-1]
    end_time = bucket.last_time - (bucket.last_time - bucket.first_time) * remaining_count // bucket.row_count
    return datetime.fromtimestamp(end_time, UTC).isoformat(timespec="seconds")


def _count_exclusions(step: ListStep) -> dict[str, int]:
    settings = step.settings
    tables = step.read_reference_tables()
    pairs = tables.exclude_pairs if settings.exclude_pairs else None
    if settings.exclude_pairs and settings.exclude_users:  # the stored copy lacks the pairs of those users
        pairs = ingestion.read_pairs(settings.exclude_pairs, get_query_database(settings), settings.encoding)
    return {
        "exclude_users": len(read_excluded_users(settings)),
        "exclude_items": 0 if tables.exclude_items is None else len(tables.exclude_items),
        "exclude_pairs": 0 if pairs is None else len(pairs),
    }
