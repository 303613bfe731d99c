"""`grms init`"""

import argparse
import os
from collections.abc import Iterable, Iterator

import polars as pl

from grms_luigi import ingestion
from grms_luigi.cli.arguments import add_purchases_argument
from grms_luigi.config.editor import ConfigFile, format_config_value
from grms_luigi.config.fields import format_setting_name
from grms_luigi.config.sections import SHARED_SECTION
from grms_luigi.config.settings import Settings, resolve_settings
from grms_luigi.ingestion.formats.detection import read_tables
from grms_luigi.ingestion.formats.segments import FileFormat, FileSegment
from grms_luigi.ingestion.formats.text import TextFile
from grms_luigi.ingestion.inference import SourceSchema
from grms_luigi.ingestion.schema.column_matching import NO_COLUMN
from grms_luigi.ingestion.schema.roles import INTERACTION_ROLES, filter_role_keys, get_role_name
from grms_luigi.ingestion.schema.table_schema import SAMPLE_ROW_COUNT, ColumnDescription, TableSchema
from grms_luigi.ingestion.schema.value_mapping import is_refund_status_name
from grms_luigi.ingestion.settings import ValueMeaning
from grms_luigi.tasks.preflight import check_output_is_not_input

_SAMPLE_BYTES = 1 << 16
_SAMPLE_VALUE_COUNT = 3
_MAX_SAMPLE_LENGTH = 20
_MAX_VALUE_LENGTH = 40  # the statistics truncate a status or an event to this length


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_purchases_argument(parser)


def run_command(arguments: argparse.Namespace, overrides: dict[str, object]) -> None:
    config_path = "luigi.toml" if os.environ.get("LUIGI_CONFIG_PARSER") == "toml" else "luigi.cfg"
    ConfigFile.read(config_path)  # to fail before a long scan
    settings = resolve_settings(overrides)
    check_output_is_not_input(config_path, settings)

    sold_items: set[str] = set()
    statistics = ingestion.IngestionStatistics()
    with ingestion.open_source(settings) as source:
        for segment in {tuple(segment.schema.header): segment for segment in source.schema.segments}.values():
            _print_columns(segment.label, _describe_columns(segment, settings))
        for batch in source.read_batches():
            statistics += batch.statistics
            sold_items.update(batch.rows["item"].unique())
        statistics.validate(settings)
        inferred_values = _collect_layout(source.schema) | _collect_columns(source.schema, statistics)
    print("\n".join(statistics.format_summary()), end="\n\n")
    inferred_values |= _collect_value_mappings(statistics)
    if settings.products:
        item_ids = ingestion.normalize_ids(pl.Series(list(sold_items), dtype=pl.String), "item", statistics)
        product_columns, product_values = ingestion.describe_product_columns(settings, item_ids)
        _print_columns(settings.products, product_columns)
        inferred_values |= product_values
    unset_values = {name: value for name, value in inferred_values.items() if getattr(settings, name) is None}
    _save_values(config_path, overrides | unset_values)


def _describe_columns(segment: FileSegment, settings: Settings) -> Iterator[ColumnDescription]:
    schema = segment.schema
    width = len(schema.header) or schema.min_field_count
    tables = read_tables(segment.with_columns({str(index): index for index in range(width)}), _SAMPLE_BYTES)
    table = next(tables, None)
    for index in range(width):
        samples = [str(cell) for cell in table.rows[str(index)].drop_nulls().head(SAMPLE_ROW_COUNT)] if table else []
        if schema.is_baskets:
            if index == schema.columns["item"]:
                yield ColumnDescription("every cell", samples, "item", "each line is a basket")
            continue
        name = schema.header[index] if schema.header else f"column {index + 1}"
        roles = [get_role_name(key) for key, column_index in schema.columns.items() if column_index == index]
        roles = [role for role in roles if role in INTERACTION_ROLES]
        reason = _explain_role(roles[0] if roles else None, name, schema, settings)
        yield ColumnDescription(name, samples, ", ".join(roles) or None, reason)


def _explain_role(role_name: str | None, column_name: str, schema: TableSchema, settings: Settings) -> str:
    if role_name is None:
        rival_roles = [name for name, role in INTERACTION_ROLES.items() if role.rank_name(column_name)]
        if rival_roles and rival_roles[0] in schema.columns:
            return f"{schema.get_column_name(rival_roles[0])} is the {rival_roles[0]}"
        return f"not used as the {rival_roles[0]}" if rival_roles else "suggests no open role"
    role = INTERACTION_ROLES[role_name]
    if role.setting_name and getattr(settings, role.setting_name):
        return f"set by {format_setting_name(role.setting_name)}"
    if not schema.header:
        return "its position and values"
    if role.rank_name(column_name):
        return "its name"
    if role.matches_words(column_name):
        return "words in its name"
    return "its name, in this header" if role_name in ("user", "item", "order") else "its values"


def _print_columns(label: str, columns: Iterable[ColumnDescription]) -> None:
    rows = [("Column", "Role", "Reason", "Sample values")]
    for name, samples, role, reason in columns:
        distinct = list(dict.fromkeys(filter(None, samples)))[:_SAMPLE_VALUE_COUNT]
        excerpts = (" ".join(sample.split())[:_MAX_SAMPLE_LENGTH] for sample in distinct)
        rows.append((name, role or "-", reason, " | ".join(excerpts)))
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    print(label)
    for row in rows:
        print("  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
    print()


def _collect_layout(schema: SourceSchema) -> dict[str, object]:
    """Return the date order, and the layout and the encoding if all the files share them."""
    text_formats = (FileFormat.DELIMITED, FileFormat.JSON_LINES, FileFormat.JSON_ARRAY)
    text_files = [
        TextFile.from_segment(segment)
        for segment in schema.segments
        if segment.format in text_formats and not segment.path.endswith(ingestion.SNAPSHOT_NAME)
    ]
    choices = {
        "layout": {"baskets" if segment.schema.is_baskets else "rows" for segment in schema.segments},
        "encoding": {file.encoding.name for file in text_files},
        "date_order": {str(schema.options.date_order)} if schema.options.date_order else set(),
    }
    return {name: values.pop() for name, values in choices.items() if len(values) == 1}


def _collect_columns(schema: SourceSchema, statistics: ingestion.IngestionStatistics) -> dict[str, object]:
    values: dict[str, object] = {}
    if any(segment.schema.is_baskets for segment in schema.segments):
        return values
    for name, role in INTERACTION_ROLES.items():
        if not role.setting_name or (name == "time" and statistics.time_column_errors):
            continue
        choices = {_format_columns(segment.schema, name) for segment in schema.segments}
        if len(choices) == 1:
            values[role.setting_name] = choices.pop()
        else:
            print(f"{format_setting_name(role.setting_name)} is not saved, because it differs between the files.")
    return values


def _format_columns(schema: TableSchema, role: str) -> str:
    """Return the value of the setting for `role`. A column is numbered if its name would be ambiguous."""
    keys = filter_role_keys(schema.columns, role)
    parts = []
    for key in keys:
        name = schema.get_column_name(key)
        is_usable = name and schema.header.count(name) == 1 and not (len(keys) > 1 and "," in name)
        parts.append(name if is_usable else str(schema.columns[key] + 1))
    return ", ".join(parts) or NO_COLUMN


def _collect_value_mappings(statistics: ingestion.IngestionStatistics) -> dict[str, object]:
    values: dict[str, object] = {}
    for role, setting_name in (("event", "events"), ("status", "statuses")):
        # `statuses` applies to every status column, and `closed` means the opposite in the status of a refund.
        if role == "status" and any(map(is_refund_status_name, statistics.column_names.get(role, ()))):
            continue
        pairs = [
            f"{value}={meaning}"
            for meaning, row_counts in statistics.value_counts.get(role, {}).items()
            for value in row_counts
            if meaning != ValueMeaning.CODE and 0 < len(value) < _MAX_VALUE_LENGTH and not {",", "\n"} & set(value)
        ]
        if pairs:
            values[setting_name] = ", ".join(pairs)
    return values


def _save_values(path: str, values: dict[str, object]) -> None:
    config = ConfigFile.read(path)
    saved_values = config.get_values(SHARED_SECTION)
    new_values = {}
    for name, value in values.items():
        text = format_config_value(name, value)
        if not saved_values.get(name):
            new_values[name] = text
        elif saved_values[name] != text:
            print(f"{path} keeps its own value of {format_setting_name(name)}. To change it, edit the file.")
    if not new_values:
        print(f"{path} already has these settings.")
        return
    config.replace_values(SHARED_SECTION, new_values).save()
    print(f"Added to [{SHARED_SECTION}] in {path}:")
    for name, text in new_values.items():
        print(f"  {format_setting_name(name)} = {text}")
