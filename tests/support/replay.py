"""Replay a directory of daily CSV files as nightly runs of `--all`, and inject faults into the input.

No valid input may be refused. Each fault must be refused or be harmless, and leave everything that is live unchanged.
"""

import argparse
import os
import shutil
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl

from grms_luigi import GrmsError, SaveAll, SaveToDB, SaveToFile
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.runs.summary import read_summaries_of_run

TRUNCATED_STOCK_SIZE = 150
OUTPUT_PATH = "lists.tsv"
STOCK_PATH = Path("stock.txt")
EXCLUDED_USERS_PATH = Path("excluded-users.txt")
EXCLUDED_ITEMS_PATH = Path("excluded-items.txt")
EXCLUDED_ID_COUNT = 10
STALE_FILE_COUNT = 15
RATIO_KEYS = ("log_rows", "log_users", "lists", "items", "rows", "allowed")
LIST_SETTINGS = {
    "only_items": str(STOCK_PATH),
    "exclude_users": str(EXCLUDED_USERS_PATH),
    "exclude_items": str(EXCLUDED_ITEMS_PATH),
    "sold_within": 90,
}


def read_csv(path):
    return pl.read_csv(path, infer_schema=False)


def rewrite_csv(path, transform):
    """Replace the symbolic link at `path`, so that the original file stays unchanged."""
    rows = transform(read_csv(path))
    path.unlink()
    rows.write_csv(path)


def write_ids(path, ids):
    path.write_text("".join(f"{value}\n" for value in ids))


def read_ids(path):
    return path.read_text().splitlines()


class FaultInjector:
    """Each public method corrupts the delivered files, and may return further arguments of `try_publish`."""

    def __init__(self, columns, paths):
        self.columns = columns
        self.paths = paths

    def truncate_log(self):
        for path in self.paths[max(1, len(self.paths) // 10) :]:
            path.unlink()

    def truncate_log_for_file_output(self):
        self.truncate_log()
        return {"task_class": SaveToFile, "path": OUTPUT_PATH}

    def deliver_stale_export(self):
        for path in self.paths[1:][-STALE_FILE_COUNT:]:
            path.unlink()

    def corrupt_times(self):
        is_corrupt = pl.int_range(pl.len()) % 25 >= 22  # 12% of the rows
        times = pl.when(is_corrupt).then(pl.lit("########")).otherwise(self.columns.time).alias(self.columns.time)
        for path in self.paths:
            rewrite_csv(path, lambda rows: rows.with_columns(times))

    def change_user_id_format(self):
        for path in self.paths:
            rewrite_csv(path, lambda rows: rows.with_columns(("C" + pl.col(self.columns.user)).name.keep()))
        write_ids(EXCLUDED_USERS_PATH, [f"C{user_id}" for user_id in read_ids(EXCLUDED_USERS_PATH)])

    def change_item_id_format(self):
        for path in self.paths:
            rewrite_csv(path, lambda rows: rows.with_columns(("SKU-" + pl.col(self.columns.item)).name.keep()))
        for path in (STOCK_PATH, EXCLUDED_ITEMS_PATH):
            write_ids(path, [f"SKU-{item_id}" for item_id in read_ids(path)])

    def swap_item_and_name(self):
        item_as_name = pl.col(self.columns.item).alias(self.columns.name)
        name_as_item = pl.col(self.columns.name).alias(self.columns.item)
        rewrite_csv(self.paths[-1], lambda rows: rows.with_columns(item_as_name, name_as_item))

    def add_future_row(self):
        timestamp = pl.col(self.columns.time).str.to_datetime()
        future_timestamp = timestamp.dt.offset_by("10y").dt.to_string("%Y-%m-%d %H:%M:%S")

        def append_row(rows):
            return pl.concat([rows, rows.drop_nulls().head(1).with_columns(future_timestamp)])

        rewrite_csv(self.paths[-1], append_row)

    def drop_time_column(self):
        rewrite_csv(self.paths[-1], lambda rows: rows.drop(self.columns.time))

    def clear_user_column(self):
        rewrite_csv(self.paths[-1], lambda rows: rows.with_columns(pl.lit(None, pl.String).alias(self.columns.user)))

    def stop_export(self):
        return {"max_age": 2}

    def stop_export_with_row_dated_next_month(self):
        next_month = pl.lit(f"{datetime.now() + timedelta(days=30):%Y-%m-%d %H:%M:%S}").alias(self.columns.time)
        rewrite_csv(self.paths[-1], lambda rows: pl.concat([rows, rows.drop_nulls().head(1).with_columns(next_month)]))
        return {"max_age": 2, "max_bad_rows": 1}

    def duplicate_file(self):
        shutil.copy(self.paths[-1], self.paths[-1].with_stem("copy"))


class ListFaultInjector(FaultInjector):
    """The faults that need `LIST_SETTINGS`."""

    def truncate_stock_list(self):
        write_ids(STOCK_PATH, read_ids(STOCK_PATH)[:TRUNCATED_STOCK_SIZE])

    def lose_46_percent_of_stock(self):
        write_ids(STOCK_PATH, [item_id for index, item_id in enumerate(read_ids(STOCK_PATH)) if index % 50 >= 23])

    def empty_excluded_users(self):
        write_ids(EXCLUDED_USERS_PATH, [])

    def drop_exclude_users_flag(self):
        return {"exclude_users": "none"}

    def pad_excluded_item(self):
        first_id, *other_ids = read_ids(EXCLUDED_ITEMS_PATH)
        write_ids(EXCLUDED_ITEMS_PATH, [f"0{first_id}", *other_ids])

    def exclude_item_without_all(self):
        with closing(sqlite3.connect("grms.db")) as connection:
            [item_id] = connection.execute("SELECT gid FROM results_popular WHERE pos = 1").fetchone()
        write_ids(EXCLUDED_ITEMS_PATH, [*read_ids(EXCLUDED_ITEMS_PATH), item_id])
        return {"task_class": SaveToDB}


FAULT_NAMES = [name for name in vars(FaultInjector) if not name.startswith("_")]
LIST_FAULT_NAMES = [name for name in vars(ListFaultInjector) if not name.startswith("_")]
HARMLESS_FAULT_NAMES = {"duplicate_file"}


def read_live_state():
    with closing(sqlite3.connect("grms.db")) as connection:
        names = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        live_names = [name for name in names if "_grms_" not in name]
        tables = {name: connection.execute(f"SELECT * FROM {name}").fetchall() for name in live_names}
    return tables, Path(OUTPUT_PATH).read_bytes()


class Replay:
    def __init__(self, paths, columns, settings, fault_names):
        self.paths = paths
        self.columns = columns
        self.settings = {"purchases": "log"} | settings
        self.fault_names = fault_names
        self.first_sales = read_csv(paths[0]).drop_nulls([columns.user, columns.item])
        self.item_ids_by_file = [read_csv(path)[columns.item].unique() for path in paths]
        self.counts = Counter()
        self.min_ratios = {}
        self.last_run_id = None

    def deliver_files(self, file_count):
        """Link the first files as the log, and write the lists. The stock list has every item in them."""
        shutil.rmtree("log", ignore_errors=True)
        os.mkdir("log")
        for path in self.paths[:file_count]:
            Path("log", path.name).symlink_to(path)
        item_ids = pl.concat(self.item_ids_by_file[:file_count]).drop_nulls().unique().sort()
        write_ids(STOCK_PATH, item_ids)
        for path, column in ((EXCLUDED_USERS_PATH, self.columns.user), (EXCLUDED_ITEMS_PATH, self.columns.item)):
            write_ids(path, self.first_sales[column].unique(maintain_order=True).head(EXCLUDED_ID_COUNT))
        return sorted(Path("log").iterdir())

    def try_publish(self, task_class=SaveAll, **settings):
        """Return the error message if the run fails, else None."""
        try:
            self.last_run_id = build_task(task_class(**self.settings | settings))
        except GrmsError as error:
            return " ".join(str(error).split())
        return None

    def publish_valid_input(self, file_count):
        self.deliver_files(file_count)
        if error_message := self.try_publish():
            print(f"{self.paths[file_count - 1].name}: FALSE ALARM: {error_message}", flush=True)
            self.counts["false alarms"] += 1
            return
        self.counts["good nights published"] += 1
        for summary in read_summaries_of_run(Workdir("grms-work"), self.last_run_id):
            if summary.comparison and summary.comparison.live:
                self.update_min_ratios(summary.comparison)

    def update_min_ratios(self, comparison):
        new = comparison.new.to_json()
        live = comparison.live.to_json()
        ratios = {key: new[key] / live[key] for key in RATIO_KEYS if live[key]}
        ratios |= {f"overlap of {key}": ratio for key, ratio in comparison.overlaps.items()}
        for name, ratio in ratios.items():
            self.min_ratios[name] = min(ratio, self.min_ratios.get(name, 1))

    def inject_faults(self, file_count):
        """Apply each fault after the valid run of `file_count` files. A harmful one comes with the next file."""
        assert not self.try_publish(SaveToFile, path=OUTPUT_PATH)
        expected_state = read_live_state()
        for fault_name in self.fault_names:
            is_harmless = fault_name in HARMLESS_FAULT_NAMES
            paths = self.deliver_files(file_count if is_harmless else file_count + 1)
            settings = getattr(ListFaultInjector(self.columns, paths), fault_name)() or {}
            error_message = self.try_publish(**settings)
            line = f"{paths[-1].name}, {fault_name}: {error_message or 'published'}"
            if read_live_state() == expected_state and bool(error_message) != is_harmless:
                self.counts["bad nights stopped" if error_message else "bad nights harmless"] += 1
                print(line, flush=True)
                continue
            self.counts["BAD NIGHTS MISSED"] += 1
            print(f"{line} MISSED", flush=True)
            self.deliver_files(file_count)
            self.try_publish(force=True)
            self.try_publish(SaveToFile, path=OUTPUT_PATH, force=True)

    def run(self, first_file_count, step, fault_date_count):
        file_counts = range(first_file_count, len(self.paths) + 1, step)
        half_count = 2 * fault_date_count  # the faults are at the midpoints of equal intervals
        fault_indices = {(len(file_counts) - 1) * half // half_count for half in range(1, half_count, 2)}
        for index, file_count in enumerate(file_counts):
            self.publish_valid_input(file_count)
            if index in fault_indices:
                self.inject_faults(file_count)
        return self.counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="daily files whose names sort by date, ending over 2 days ago")
    parser.add_argument("settings", nargs="*", metavar="SETTING=VALUE")
    parser.add_argument("--bare", action="store_true", help="use no stock list, exclusion list or sold-within")
    parser.add_argument("--first", type=int, default=30, help="how many files the first run has")
    parser.add_argument("--last", type=int, help="how many files the last run may have; default: all")
    parser.add_argument("--every", "--step", type=int, default=1, metavar="N", help="how many files each run adds")
    parser.add_argument(
        "--faults", nargs="+", choices=FAULT_NAMES + LIST_FAULT_NAMES, metavar="NAME", help="default: all"
    )
    parser.add_argument("--dates", type=int, default=3, help="on how many dates each fault is injected")
    online_retail_columns = {"user": "CustomerID", "item": "StockCode", "name": "Description", "time": "InvoiceDate"}
    for role, column in online_retail_columns.items():
        parser.add_argument(f"--{role}", default=column, metavar="COLUMN", help=f"default: {column}")
    arguments = parser.parse_args()
    paths = sorted(arguments.directory.resolve().glob("*.csv"))[: arguments.last]
    settings = dict(setting.split("=", 1) for setting in arguments.settings)
    if arguments.bare:
        replay = Replay(paths, arguments, settings, arguments.faults or FAULT_NAMES)
    else:
        replay = Replay(paths, arguments, LIST_SETTINGS | settings, arguments.faults or FAULT_NAMES + LIST_FAULT_NAMES)
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        counts = replay.run(arguments.first, arguments.every, arguments.dates)
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())
    print(f"{outcomes} ({time.process_time():.0f} CPU seconds)")
    ratios = ", ".join(f"{name} {ratio:.0%}" for name, ratio in replay.min_ratios.items())
    print(f"Lowest ratio to the previous run: {ratios}")
    sys.exit(bool(counts.keys() & {"false alarms", "BAD NIGHTS MISSED"}))


if __name__ == "__main__":
    main()
