"""Split a log into training rows and the held-out purchases that the tables should predict."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self

import numpy as np
import polars as pl

from grms_luigi import ingestion, model
from grms_luigi.config.fields import SettingEffect
from grms_luigi.config.settings import Settings
from grms_luigi.errors import InputError, SettingError
from grms_luigi.ingestion.settings import EventType
from grms_luigi.ingestion.spill import PartitionedSpillStore
from grms_luigi.ingestion.statistics import IngestionStatistics
from grms_luigi.mapreduce.resources import ResourceBudget
from grms_luigi.tasks.table_sources import read_excluded_users

TEST_FRACTION = 0.2
GUEST_PREFIX = "\t"  # no id contains a tab
BUYER_ID = pl.coalesce("user", GUEST_PREFIX + pl.col("order"))  # a guest is identified by the order
IS_PURCHASE = pl.col("event_type") == int(EventType.PURCHASE)

_BYTES_PER_ROW = 1500  # generous, because polars retains much of the memory that it frees
_COLUMN_TYPES = {
    "user": pl.String,
    "item": pl.String,
    "count": pl.Float64,
    "order": pl.String,
    "time": pl.Int64,
    "name": pl.String,
    "price": pl.Float64,
    "brand": pl.String,
    "event_type": pl.UInt8,
}
_TIME_BIN_SECONDS = 4096
_SPLIT_SEED = 1
_SAMPLE_SEED = 2
_BASIC_READING_SETTINGS = ("user_column", "item_column", "count_column", "encoding", "max_bad_rows")


def get_batch_row_count(settings: Settings) -> int:
    row_count = ResourceBudget.from_settings(settings).data_bytes // _BYTES_PER_ROW
    return min(max(row_count, 20_000), 1_000_000)


@dataclass(frozen=True)
class SpilledLog:
    """A log that is parsed once and kept on disk, so that it can be scanned repeatedly in little memory."""

    statistics: IngestionStatistics
    columns: frozenset[str]  # those that the log itself has
    _store: PartitionedSpillStore

    @classmethod
    def read(cls, settings: Settings, directory: str, excluded_users: pl.Series) -> Self:
        store = PartitionedSpillStore(directory)
        statistics = IngestionStatistics()
        columns: set[str] = set()
        batch_row_count = get_batch_row_count(settings)
        with ingestion.open_source(settings) as source:
            for batch in source.read_batches(split_bytes=16 * batch_row_count):
                for rows in batch.rows.iter_slices(batch_row_count):
                    store.append_frame(model.remove_users(rows, excluded_users) if len(excluded_users) else rows)
                statistics += batch.statistics
                columns.update(batch.rows.columns)
        statistics.validate(settings)
        if not statistics.has_timestamps:
            columns.discard("time")
        return cls(statistics, frozenset(columns), store)

    def read_rows(self) -> Iterator[pl.DataFrame]:
        """Yield finalized rows with every column of `_COLUMN_TYPES`, whichever the log has."""
        for batch in self._store.read_frames():
            rows = ingestion.finalize_rows(batch, self.statistics)
            columns = {name: pl.lit(None) for name in _COLUMN_TYPES} | {"event_type": pl.lit(int(EventType.PURCHASE))}
            columns |= {name: pl.col(name) for name in self.columns.intersection(rows.columns)}
            yield rows.select(columns[name].cast(dtype).alias(name) for name, dtype in _COLUMN_TYPES.items())

    def find_split_time(self, test_fraction: float) -> int | None:
        """Return the time at which the latest `test_fraction` of the purchases starts, or None if none is earlier.

        Finds the bin that holds that purchase and then its second, so that the times are never all in memory.
        """
        if "time" not in self.columns:
            return None
        histograms = [(times // _TIME_BIN_SECONDS).value_counts() for times in self._read_purchase_times()]
        bins, bin_counts = pl.concat(histograms).group_by("time").sum().sort("time").cast(pl.Int64)
        if bins.is_empty():
            return None
        train_count = int(int(bin_counts.sum()) * (1 - test_fraction))
        bin_index = int(bin_counts.cum_sum().search_sorted(train_count, "right"))
        bin_start = bins[bin_index] * _TIME_BIN_SECONDS

        second_counts = np.zeros(_TIME_BIN_SECONDS, np.int64)
        for times in self._read_purchase_times():
            offsets = times.filter(times // _TIME_BIN_SECONDS == bins[bin_index]).to_numpy() - bin_start
            second_counts += np.bincount(offsets, minlength=_TIME_BIN_SECONDS)
        train_count_in_bin = train_count - int(bin_counts[:bin_index].sum())
        offset = int(np.searchsorted(second_counts.cumsum(), train_count_in_bin, "right"))
        split_time = bin_start + offset
        if bin_index or second_counts[:offset].any():
            return split_time

        # The first second holds all the training purchases, so the test side starts with the next purchase.
        later_times = (times.filter(times > split_time) for times in self._read_purchase_times())
        return min((int(times.to_numpy().min()) for times in later_times if len(times)), default=None)

    def _read_purchase_times(self) -> Iterator[pl.Series]:
        for rows in self.read_rows():
            yield rows.filter(IS_PURCHASE, pl.col("count") > 0)["time"].drop_nulls()


@dataclass(frozen=True)
class TrainTestSplit:
    log: SpilledLog
    read_train_rows: Callable[[], Iterator[pl.DataFrame]]
    read_test_rows: Callable[[], Iterator[pl.DataFrame]]  # purchases only
    description: str  # of the test side
    row_count: int  # approximate, over both sides
    hint: str = ""  # advice for a test side with nothing to predict

    @classmethod
    def from_log(cls, settings: Settings, directory: str) -> Self:
        """Hold out the log's latest purchases, or a random sample if it has no times."""
        log = SpilledLog.read(settings, directory, _read_excluded_users(settings))
        # One split time for all users, so that nobody's later purchases inform another user's list.
        split_time = log.find_split_time(TEST_FRACTION)
        if split_time is not None:
            is_test = (pl.col("time") >= split_time).fill_null(False)
            description = f"the purchases from {datetime.fromtimestamp(split_time, UTC):%Y-%m-%d %H:%M} on"
            hint = " If customers seldom come back, set time-column to none to hold out a random share."
        else:
            pair_or_order = pl.coalesce(pl.col("user") + "\t" + pl.col("item"), "order")
            is_test = IS_PURCHASE & _sample_by_hash(pair_or_order, TEST_FRACTION, _SPLIT_SEED)
            unit = "pairs" if log.statistics.usable_row_count else "orders"
            description = f"a random {TEST_FRACTION:.0%} of the {unit}"
            hint = ""
        return cls(
            log=log,
            read_train_rows=lambda: (rows.filter(~is_test) for rows in log.read_rows()),
            read_test_rows=lambda: (rows.filter(is_test, IS_PURCHASE) for rows in log.read_rows()),
            description=description,
            row_count=log.statistics.row_count,
            hint=hint,
        )

    @classmethod
    def from_test_file(cls, test_path: str, settings: Settings, directory: str) -> Self:
        """Train on the whole log, and hold out the purchases in `test_path`."""
        test_files = ingestion.discover_files(test_path)
        if any(ingestion.is_part_of_input(str(settings.purchases), file.path) for file in test_files):
            raise InputError(f"The test file {test_path} is among the purchases to train on. Move it out of them.")
        excluded_users = _read_excluded_users(settings)
        train_log = SpilledLog.read(settings, directory, excluded_users)
        test_log = _read_test_log(test_path, settings, directory, excluded_users)
        # Parsing strips ".0" from the test ids, but keeps it on the training ids if any of those is not a number.
        suffixed_train_ids = {
            role: _find_float_formatted_ids(train_log, role)
            for role in ("user", "item")
            if test_log.statistics.float_formatted_id_counts.get(role)
        }

        def read_test_rows() -> Iterator[pl.DataFrame]:
            for rows in test_log.read_rows():
                rows = rows.filter(IS_PURCHASE)
                for role in ("user", "item"):
                    rows = rows.with_columns(ingestion.normalize_ids(rows[role], role, train_log.statistics))
                for role, train_ids in suffixed_train_ids.items():
                    suffixed_id = pl.col(role) + ".0"
                    is_train_id = suffixed_id.is_in(train_ids.implode())
                    rows = rows.with_columns(pl.when(is_train_id).then(suffixed_id).otherwise(role))
                yield rows

        row_count = train_log.statistics.row_count + test_log.statistics.row_count
        return cls(train_log, train_log.read_rows, read_test_rows, f"the purchases in {test_path}", row_count)

    def sample_buyers(self, fraction: float) -> Self:
        """Return the split of `fraction` of the buyers, each with all their rows."""
        is_sampled = _sample_by_hash(BUYER_ID, fraction, _SAMPLE_SEED) | BUYER_ID.is_null()
        return replace(
            self,
            read_train_rows=lambda: (rows.filter(is_sampled) for rows in self.read_train_rows()),
            read_test_rows=lambda: (rows.filter(is_sampled) for rows in self.read_test_rows()),
            row_count=round(self.row_count * fraction),
        )


def _read_excluded_users(settings: Settings) -> pl.Series:
    return pl.Series(read_excluded_users(settings), dtype=pl.String)


def _read_test_log(path: str, settings: Settings, directory: str, excluded_users: pl.Series) -> SpilledLog:
    def read_log(setting_names: tuple[str, ...]) -> SpilledLog:
        values = settings.get_values(*Settings.get_names(SettingEffect.RESOURCE), *setting_names)
        return SpilledLog.read(replace(Settings(**values), purchases=path, query=None), directory, excluded_users)

    try:
        return read_log(Settings.get_names(SettingEffect.READING))
    except InputError, SettingError:  # a test file need not have every column that the settings name
        return read_log(_BASIC_READING_SETTINGS)


def _sample_by_hash(key: pl.Expr, fraction: float, seed: int) -> pl.Expr:
    """Select about `fraction` of the non-null keys, whatever the row order."""
    threshold = pl.lit(int(fraction * (2**64 - 1)), pl.UInt64)
    return key.is_not_null() & (key.hash(seed) < threshold)


def _find_float_formatted_ids(log: SpilledLog, role: str) -> pl.Series:
    batches = [rows.filter(pl.col(role).str.ends_with(".0"))[role].unique() for rows in log.read_rows()]
    return pl.concat(batches).unique()
