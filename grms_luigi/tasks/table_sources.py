"""The sources of the reference tables: the product table, the allow and deny lists, and the pins."""

from dataclasses import replace

from grms_luigi import ingestion
from grms_luigi.config.settings import Settings
from grms_luigi.databases.registry import is_database_url
from grms_luigi.mapreduce.configured_task import ConfiguredTask
from grms_luigi.mapreduce.run_context import cache_per_run

TABLE_SETTINGS = (
    "products",
    "only_items",
    "exclude_items",
    "repeat_items",
    "exclude_pairs",
    "exclude_users",
    "pinned_items",
)


def get_table_sources(settings: Settings) -> dict[str, str]:
    """Return the path, query or database URL of each reference table that is set, by setting name."""
    sources = settings.get_values(*TABLE_SETTINGS)
    if settings.repeats_all:
        del sources["repeat_items"]
    return {name: source for name, source in sources.items() if source}


def get_query_database(settings: Settings) -> str | None:
    """Return the URL of the database for the lists that are queries, or None if no list is a query."""
    if not any(ingestion.is_query(source) for source in get_table_sources(settings).values()):
        return None
    return next(url for url in (settings.products, settings.purchases, settings.db) if url and is_database_url(url))


def get_task_query_database(task: ConfiguredTask[Settings]) -> str | None:
    """Like `get_query_database`, with the lists that `task` overrides for itself: the tasks it requires read them."""
    sources = {name: source for name in TABLE_SETTINGS if isinstance(source := getattr(task, name), str)}
    return get_query_database(replace(task.settings, **sources))  # type: ignore[arg-type]


def read_excluded_users(settings: Settings) -> list[str]:
    """Return the sorted ids of `exclude-users`. Every run reads them from their source: they must not be stored."""
    if not settings.exclude_users:
        return []
    return _read_user_ids(settings.exclude_users, get_query_database(settings), settings.encoding)


@cache_per_run
def _read_user_ids(source: str, database_url: str | None, encoding: str | None) -> list[str]:
    return sorted(ingestion.read_ids(source, "user", database_url, encoding))
