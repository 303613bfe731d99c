"""The tasks that copy the steps' inputs into the workdir: the rows of a query, and the reference tables."""

import io
import posixpath
from contextlib import suppress
from typing import TYPE_CHECKING, override

import luigi

from grms_luigi import ingestion, model
from grms_luigi.config.parameters import get_output_path
from grms_luigi.config.settings import Settings
from grms_luigi.databases.registry import is_database_url
from grms_luigi.errors import GrmsError, SettingError
from grms_luigi.ingestion.settings import IngestionSettings
from grms_luigi.mapreduce.configured_task import ConfiguredTask
from grms_luigi.mapreduce.inputs import InputSnapshot, compute_digest, snapshot_inputs
from grms_luigi.mapreduce.run_context import cache_per_run, get_run_context
from grms_luigi.mapreduce.task import InputPendingError
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.model.setting_groups import ProductColumnSettings
from grms_luigi.storage import StoredTarget, get_storage
from grms_luigi.tasks.leases import lease_outputs
from grms_luigi.tasks.pin_schedule import compute_active_digest, encode_schedule, select_active_pins
from grms_luigi.tasks.table_sources import (
    TABLE_SETTINGS,
    get_query_database,
    get_table_sources,
    get_task_query_database,
    read_excluded_users,
)

if TYPE_CHECKING:
    import polars as pl

    from grms_luigi.ingestion.products import ProductTable

DIGESTS_NAME = "digests.json"
PRODUCT_NOTES_NAME = "product-notes.json"
NOTES_NAME = "_notes.json"
PARSED_TABLE_SUFFIX = ".grms-table"  # of a source that is a Parquet copy of a stored table, and is read as it is
ITEM_SAMPLE_BYTES = 1 << 20


class SnapshotPurchases(ConfiguredTask[Settings]):
    """Runs `query` once per run. If it returns the same rows as before, every step is already complete."""

    setting_group = Settings
    has_intermediate_output = True
    format_version = 1
    title = "the query's rows"

    @override
    def output(self) -> StoredTarget:
        ingestion_values = vars(self.settings.extract_group(IngestionSettings))
        fingerprint = compute_digest([get_run_context().id, ingestion_values, self.settings.exclude_users])
        directory = Workdir(self.workdir).get_output_path(type(self).__name__, self.format_version, fingerprint)
        return StoredTarget(f"{directory}/{ingestion.SNAPSHOT_NAME}")

    @override
    def run(self) -> None:
        self.report_progress("querying")
        lease_outputs(self)
        workdir = Workdir(self.workdir)
        output_directory = posixpath.dirname(self.output().path)
        with workdir.lock_output(output_directory, self.task_family) as scratch_directory:
            path = f"{scratch_directory}/{ingestion.SNAPSHOT_NAME}"
            with workdir.storage.open_writer(path) as file:
                ingestion.write_snapshot(self.purchases, self.query, file, self.settings)
            self._remove_excluded_users(path)
            workdir.storage.move(scratch_directory, output_directory)

    def _remove_excluded_users(self, path: str) -> None:
        """Rewrite the snapshot without those users. The user column is known only once the rows are written."""
        excluded_users = read_excluded_users(self.settings)
        if not excluded_users:
            return
        import polars as pl

        source = ingestion.build_source(ingestion.discover_files(path), self.settings)
        user_column_index = source.schema.columns.get("user")
        if user_column_index is None:
            return
        storage = get_storage(path)
        excluded_ids = pl.Series(excluded_users)
        known_id_batches = [excluded_ids.clear()]
        with storage.open_atomic_writer(path) as file, storage.open_reader(path) as original:
            batches = pl.scan_csv(original, has_header=False, infer_schema=False).collect_batches()
            for batch_index, batch in enumerate(batches):
                user_cells = batch.to_series(user_column_index)
                user_ids = ingestion.normalize_ids(user_cells, "user", ingestion.IngestionStatistics())
                kept_rows = model.remove_users(batch.with_columns(user=user_ids), excluded_ids).drop("user")
                file.write(kept_rows.write_csv(include_header=False).encode())
                header_row_count = 1 if batch_index == 0 else 0
                known_id_batches.append(user_ids.slice(header_row_count).drop_nulls().unique())
        known_ids = ingestion.strip_float_suffix(pl.concat(known_id_batches))
        excluded_ids = ingestion.strip_float_suffix(excluded_ids)
        model.check_ids_match("exclude-users", excluded_ids, known_ids)
        notes = model.describe_unmatched_ids("exclude-users", excluded_ids, known_ids)
        storage.write_json(f"{posixpath.dirname(path)}/{NOTES_NAME}", notes)


def read_snapshot_notes(snapshot_path: str) -> list[str]:
    return get_storage(snapshot_path).read_json(f"{posixpath.dirname(snapshot_path)}/{NOTES_NAME}") or []


def get_purchases_task(task: ConfiguredTask[Settings]) -> luigi.Task | None:
    """Return the task that writes the purchases, or None if `purchases` names existing files."""
    if isinstance(task.purchases, luigi.Task):
        return task.purchases
    if not task.purchases:
        raise SettingError("purchases is not set. Name a file with --purchases, or under [grms] in luigi.cfg.")
    if is_database_url(task.purchases) != bool(task.query):
        raise SettingError("To read from a database, set both purchases, to its URL, and query, to a SELECT.")
    if not task.query:
        return None
    values = task.settings.get_values(*IngestionSettings.get_definitions(), "workdir", "exclude_users")
    if task.exclude_users:  # the list may be a query of the products' database
        values["products"] = task.settings.products
    return SnapshotPurchases(**values)


def snapshot_purchases(task: ConfiguredTask[Settings]) -> InputSnapshot:
    """Return the purchase files as this run first saw them. Raises `InputPendingError` until they are written."""
    purchases_task = get_purchases_task(task)
    if purchases_task is None:
        return snapshot_inputs(task.purchases)
    return _snapshot_task_output(purchases_task)


@cache_per_run
def _snapshot_task_output(task: luigi.Task) -> InputSnapshot:
    if not task.complete():  # the file at its path may be from an earlier run
        raise InputPendingError
    return snapshot_inputs(get_output_path(task))


class SnapshotReferenceTables(ConfiguredTask[Settings]):
    """Stores each reference table with a digest of its content, so that a change reruns only the steps that use it."""

    setting_group = Settings
    has_intermediate_output = True
    format_version = 2
    title = "the reference tables"

    @override
    def requires(self) -> dict[str, luigi.Task]:
        purchases_task = get_purchases_task(self) if self.products else None
        return {"purchases": purchases_task} if purchases_task else {}

    @override
    def output(self) -> StoredTarget:
        try:
            fingerprint = self._compute_fingerprint()
        except InputPendingError:
            fingerprint = "pending"
        directory = Workdir(self.workdir).get_output_path(type(self).__name__, self.format_version, fingerprint)
        return StoredTarget(f"{directory}/{DIGESTS_NAME}")

    def _compute_fingerprint(self) -> str:
        settings = self.settings
        inputs: list[object] = [settings.products_query, settings.encoding, settings.date_order]
        for name, source in get_table_sources(settings).items():
            if _is_file(source):
                inputs.append([name, snapshot_inputs(source).digest])
            else:  # a database is read again in every run
                inputs.append([name, source, get_query_database(settings), get_run_context().id])
        if settings.products:  # the log decides which column of the product table is the id
            inputs += [snapshot_purchases(self).digest, settings.extract_group(IngestionSettings).get_overrides()]
            inputs.append(settings.extract_group(ProductColumnSettings).get_overrides())
        return compute_digest(inputs)

    @override
    def complete(self) -> bool:
        with Workdir(self.workdir).translate_errors(self.task_family):
            return self._read_valid_digests() is not None

    @override
    def run(self) -> None:
        self.report_progress("reading")
        lease_outputs(self)
        workdir = Workdir(self.workdir)
        output_directory = posixpath.dirname(self.output().path)
        with workdir.lock_output(output_directory, self.task_family) as scratch_directory:
            if self.complete():
                return
            tables = self._read_whole_sources()
            for name, table in tables.items():
                buffer = io.BytesIO()
                table.write_parquet(buffer)
                with workdir.storage.open_writer(f"{scratch_directory}/{name}.parquet") as file:
                    file.write(buffer.getbuffer())
            notes = self._read_source_notes()
            workdir.storage.write_json(f"{scratch_directory}/{PRODUCT_NOTES_NAME}", notes)
            digests = self._compute_digests(tables, notes)
            workdir.storage.write_json(f"{scratch_directory}/{DIGESTS_NAME}", [digests, compute_digest(digests)])
            for path in filter(_is_file, get_table_sources(self.settings).values()):
                snapshot_inputs(path).check_unchanged()
            workdir.storage.remove(output_directory)  # a damaged output may be there
            workdir.storage.move(scratch_directory, output_directory)

    def read_sources(self) -> dict[str, pl.DataFrame]:
        """Read each table from its source, by setting name. `exclude-users` is omitted: it must not be stored."""
        return _drop_inactive_pins(self._read_whole_sources())

    def _read_whole_sources(self) -> dict[str, pl.DataFrame]:
        import polars as pl

        settings = self.settings
        database_url = get_query_database(settings)
        tables = {}
        for name, source in get_table_sources(settings).items():
            if source.endswith(PARSED_TABLE_SUFFIX):
                tables[name] = pl.read_parquet(source, glob=False)
            elif name == "products":
                tables[name] = self._read_products().rows
            elif name == "exclude_pairs":
                pairs = ingestion.read_pairs(source, database_url, settings.encoding).sort("user", "item")
                tables[name] = model.remove_users(pairs, pl.Series(read_excluded_users(settings), dtype=pl.String))
            elif name == "pinned_items":
                tables[name] = ingestion.read_pins(source, database_url, settings)
            elif name != "exclude_users":
                item_ids = ingestion.read_ids(source, "item", database_url, settings.encoding)
                tables[name] = item_ids.sort().to_frame("item")
        return tables

    @cache_per_run
    def _read_products(self) -> ProductTable:
        return ingestion.read_products(self.settings, self.sample_items())

    def _read_source_notes(self) -> list[str]:
        return self._read_products().notes if self.products and not self.products.endswith(PARSED_TABLE_SUFFIX) else []

    def read_product_notes(self) -> list[str]:
        """Return the summary's lines about the product table."""
        return _read_stored_notes(posixpath.dirname(self.output().path))

    def sample_items(self) -> pl.Series | None:
        """Return some item ids of the log, or None if it is unreadable, which step 1 reports."""
        with suppress(GrmsError):
            all_files = snapshot_purchases(self).files
            # One file is faster to inspect, but may be a table that has items only when joined with the others.
            for files in ([max(all_files, key=lambda file: file.size)], all_files):
                with suppress(GrmsError):
                    source = ingestion.build_source(files, self.settings)
                    first_split = source.plan_splits(ITEM_SAMPLE_BYTES)[0]
                    first_batch = next(ingestion.read_split(first_split, self.settings))
                    return ingestion.strip_float_suffix(first_batch.rows["item"].unique())
        return None

    def _compute_digests(self, tables: dict[str, pl.DataFrame], product_notes: list[str]) -> dict[str, str]:
        digests = {name: _compute_table_digest(name, table, product_notes) for name, table in tables.items()}
        parents = model.ReferenceTables(tables.get("products")).get_parents()
        if not parents.is_empty():
            digests["parents"] = compute_digest(parents.write_csv())
        if "products" in tables:
            attributes = tables["products"].select("id", "parent", "name", "category", "brand", "price")
            digests["attributes"] = compute_digest(attributes.write_csv())
            digests["product_cells"] = compute_digest(self._read_products().cell_hashes)
        if "pinned_items" in tables:
            digests["pin_schedule"] = encode_schedule(tables["pinned_items"])
        if excluded_users := read_excluded_users(self.settings):
            digests["exclude_users"] = compute_digest(excluded_users)
        return digests

    def _read_valid_digests(self) -> dict[str, str] | None:
        output = self.output()
        match output.fs.read_json(output.path):
            case [digests, checksum] if checksum == compute_digest(digests):
                return digests
        return None

    @cache_per_run
    def read_digests(self) -> dict[str, str]:
        """Return each table's digest by setting name, and the products' "parents", "attributes" and "product_cells"."""
        digests = self._read_valid_digests()
        if digests is None:
            raise InputPendingError
        if "pin_schedule" in digests:  # a window opens and closes with no change to any file
            digests["pinned_items"] = compute_active_digest(digests["pin_schedule"])
        return digests

    @cache_per_run
    def read_tables(self) -> model.ReferenceTables:
        names = get_table_sources(self.settings).keys() - {"exclude_users"}
        return model.ReferenceTables(**_drop_inactive_pins({name: self._read_table(name) for name in names}))

    def _read_table(self, name: str) -> pl.DataFrame:
        """Read the stored copy of a table, or its source if the copy is damaged."""
        digests = self._read_valid_digests()
        if digests is None:
            raise InputPendingError
        table = _read_stored_table(posixpath.dirname(self.output().path), name, digests[name])
        return self._read_whole_sources()[name] if table is None else table

    def find_table(self, name: str, digest: str | None) -> pl.DataFrame | None:
        """Return the version of a table that has `digest`: from any snapshot, or else from its source if unchanged."""
        prefix = f"{type(self).__name__}-v{self.format_version}-"
        for output in Workdir(self.workdir).list_outputs():
            if output.name.startswith(prefix) and (table := _read_stored_table(output.path, name, digest)) is not None:
                return table
        table = self.read_sources()[name]
        return table if _compute_table_digest(name, table, self._read_source_notes()) == digest else None


def _drop_inactive_pins(tables: dict[str, pl.DataFrame]) -> dict[str, pl.DataFrame]:
    return {name: select_active_pins(table) if name == "pinned_items" else table for name, table in tables.items()}


def _read_stored_notes(directory: str) -> list[str]:
    return get_storage(directory).read_json(f"{directory}/{PRODUCT_NOTES_NAME}") or []


def _read_stored_table(directory: str, name: str, digest: str | None) -> pl.DataFrame | None:
    """Return the table `name` of the snapshot in `directory`, unless it is missing or its digest is not `digest`."""
    import polars as pl

    path = f"{directory}/{name}.parquet"
    with suppress(OSError, pl.exceptions.PolarsError), get_storage(path).open_reader(path) as file:
        table = pl.read_parquet(file.read())
        if _compute_table_digest(name, table, _read_stored_notes(directory)) == digest:
            return table
    return None


def _compute_table_digest(name: str, table: pl.DataFrame, product_notes: list[str]) -> str:
    """Include the notes of the product table, because the lists store them for the summary."""
    return compute_digest([table.write_csv(), product_notes] if name == "products" else table.write_csv())


def _is_file(source: str) -> bool:
    return not (ingestion.is_query(source) or is_database_url(source))


def get_reference_task(task: ConfiguredTask[Settings]) -> SnapshotReferenceTables | None:
    """Return the task that stores the reference tables of `task`, or None if no table is set."""
    settings = task.settings
    if settings.products_query and not settings.products:
        raise SettingError("products-query needs products, set to the database's URL.")
    if not get_table_sources(settings):
        return None
    used_names = {"workdir", "products_query", *TABLE_SETTINGS, *IngestionSettings.get_definitions()}
    used_names.update(ProductColumnSettings.get_definitions())
    if get_task_query_database(task):
        used_names.add("db")
    # With every other setting at its default, all the steps share one task.
    definitions = Settings.get_definitions()
    defaults = {name: definition.default for name, definition in definitions.items() if name not in used_names}
    return task.clone_as(SnapshotReferenceTables, **defaults)
