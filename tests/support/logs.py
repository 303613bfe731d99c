"""Small interaction logs, and helpers that write and ingest them."""

import csv
import io
import json
from pathlib import Path

import polars as pl
import xlsxwriter

from grms_luigi import ingestion
from grms_luigi.config.settings import Settings

HEADER = ("user", "item", "count")
ROWS = [("10001", "007", 1), ("10001", "A-2", 2), ("10002", "007", 3), ("10003", "B9", -1)]


def format_csv(rows, separator=",", line_ending="\n"):
    output = io.StringIO()
    writer = csv.writer(output, delimiter=separator, lineterminator="")  # it rejects one with a separator or quote
    for row in rows:
        writer.writerow(row)
        output.write(line_ending)
    return output.getvalue()


def write_log(content, name="log.csv"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def write_workbook(name="log.xlsx", **sheets):
    with xlsxwriter.Workbook(name, {"default_date_format": "dd/mm/yyyy hh:mm"}) as workbook:
        for sheet_name, rows in sheets.items():
            sheet = workbook.add_worksheet(sheet_name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)
    return name


def load_log(path, **settings):
    """Return the finalized rows and the statistics of the log at `path`."""
    with ingestion.open_source(Settings.parse(purchases=path, **settings)) as source:
        return source.read_all()


def parse_rows(content, **settings):
    rows, _ = load_log(write_log(content), **settings)
    return rows.rows()


def plan_splits(path, split_bytes, **settings):
    with ingestion.open_source(Settings.parse(purchases=path, **settings)) as source:
        return source.plan_splits(split_bytes)


def round_trip_json(value):
    return type(value).from_json(json.loads(json.dumps(value.to_json())))


def load_in_splits(path, split_bytes, **settings):
    """Return the rows, statistics and splits of a log that is read as mappers read it, through JSON."""
    parsed_settings = Settings.parse(purchases=path, **settings)
    with ingestion.open_source(parsed_settings) as source:
        splits = [round_trip_json(split) for split in source.plan_splits(split_bytes, reconcile=True)]
        batches = [batch for split in splits for batch in ingestion.read_split(split, parsed_settings)]
    statistics = ingestion.IngestionStatistics.merge(round_trip_json(batch.statistics) for batch in batches)
    rows = pl.concat([batch.rows for batch in batches], how="diagonal")
    return ingestion.finalize_rows(rows, statistics), statistics, splits


def load_purchased_items(path, by="user", **settings):
    """Return the items of each user or order, net of returns, as `{"u": "x y"}`."""
    rows, _ = load_log(str(path), **settings)
    rows = rows.drop_nulls(by)
    if "event_type" in rows.columns:
        rows = rows.filter(event_type=ingestion.EventType.PURCHASE.value)
    purchases = rows.group_by(by, "item").having(pl.sum("count") > 0).agg()
    return dict(purchases.group_by(by).agg(pl.col("item").sort().str.join(" ")).rows())


def summarize_log(content, **settings):
    _, statistics = load_log(write_log(content), **settings)
    return "\n".join(statistics.format_summary())
