"""Find excluded items in the tables that a run would leave as they are, or that a rollback has restored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from grms_luigi import model
from grms_luigi.config.settings import Settings
from grms_luigi.errors import GrmsError
from grms_luigi.mapreduce.configured_task import ConfiguredTask
from grms_luigi.mapreduce.task import InputPendingError
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.publishing.table_destination import TableDestination
from grms_luigi.runs.summary import read_run_summaries
from grms_luigi.tasks.goods_catalogue import GoodsCatalogue
from grms_luigi.tasks.snapshots import get_reference_task
from grms_luigi.tasks.step import create_step

ITEM_FILTER_SETTINGS = ("products", "only_items", "exclude_items")


class ExcludedRows(NamedTuple):
    item_ids: list[str]
    row_count: int


def _find_excluded_rows(destination: TableDestination, tables: model.ReferenceTables) -> ExcludedRows:
    column_name = destination.table_spec.item_column
    with destination.open_table() as table:
        if not (table and table.marker.was_published and table.session.describe_table(destination.name)):
            return ExcludedRows([], 0)
        item_ids = tables.find_excluded_items(table.session.read_distinct_ids(destination.name, column_name))
        return ExcludedRows(item_ids, table.session.count_rows_with_ids(destination.name, [column_name], item_ids))


def _is_setting_shared(name: str, task: ConfiguredTask[Settings], sibling: ConfiguredTask[Settings]) -> bool:
    """Return whether `--all` would give `sibling` the value that `task` has for the setting `name`."""
    value = getattr(task, name)
    is_flag = value != getattr(type(task)(), name)
    is_overridden = name in sibling.read_section_values(sibling.get_own_section())
    return bool(value) and (value == getattr(sibling, name) or (is_flag and not is_overridden))


def check_sibling_table(
    task: ConfiguredTask[Settings], sibling: ConfiguredTask[Settings], destination: TableDestination
) -> Iterator[str]:
    """Yield a violation if `destination`, the table of `sibling`, recommends an item that `task` excludes."""
    reference_task = get_reference_task(task)
    shared_names = [name for name in ITEM_FILTER_SETTINGS if _is_setting_shared(name, task, sibling)]
    if not reference_task or not shared_names:
        return
    tables = model.ReferenceTables(**{name: getattr(reference_task.read_tables(), name) for name in shared_names})
    item_ids, row_count = _find_excluded_rows(destination, tables)
    if item_ids:
        yield (
            f"The table {destination.name} has {row_count:,} rows with items that are now excluded, such as "
            f"{item_ids[0]!r}, and this run would leave them. Run with --all, or SaveAll, to publish every table."
        )


def _read_current_tables(configured: Settings) -> model.ReferenceTables | None:
    """Read the item filters of the last run for this table, since a rollback takes no such flag, and of the config."""
    stored = (summary.settings for summary in read_run_summaries(Workdir(configured.workdir)))
    settings = next(
        (other for other in stored if (other.db, other.table) == (configured.db, configured.table)), configured
    )
    names = (*ITEM_FILTER_SETTINGS, "products_query")
    values = {name: getattr(settings, name) or getattr(configured, name) for name in names}
    # Without `query`, reading the product table does not wait for a snapshot of the purchases.
    settings = replace(settings, **values, query=None, exclude_users=None, exclude_pairs=None, repeat_items=None)
    reference_task = get_reference_task(create_step(GoodsCatalogue, settings, db=settings.db))
    return model.ReferenceTables(**reference_task.read_sources()) if reference_task else None


def describe_restored_rows(settings: Settings, destinations: Sequence[TableDestination]) -> Iterator[str]:
    """Yield how many rows of each restored table hold excluded items. An unreadable list must not fail a rollback."""
    try:
        tables = _read_current_tables(settings)
        for destination in destinations:
            if tables and destination.read_marker().was_restored:
                item_ids, row_count = _find_excluded_rows(destination, tables)
                example = f", such as {item_ids[0]!r}" if item_ids else ""
                yield f"In {destination.name}, {row_count:,} restored rows hold items that are now excluded{example}."
    except (GrmsError, InputPendingError) as error:
        yield f"The restored rows were not checked for excluded items. {error}"
