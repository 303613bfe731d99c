"""What each destination has recommended to each user, for `exclude-recent-days`.

`workdir/grms-history` is the user's data, and no cache. Each publication is a directory with a `publication.json`,
and Parquet parts of `uid` and `gid`. Both are a stored format.
"""

import io
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from grms_luigi.errors import StorageError
from grms_luigi.mapreduce.inputs import compute_digest
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.publishing.file_destination import MAX_ERASURE_KEYS
from grms_luigi.publishing.table_spec import ITEM, USER_KEY, ResultSet
from grms_luigi.runs.destination_id import DestinationId
from grms_luigi.storage import get_storage

if TYPE_CHECKING:
    import polars as pl

HISTORY_DIRECTORY = "grms-history"
HISTORY_FORMAT = 1
RECORD_NAME = "publication.json"
ERASURE_KEYS_NAME = "erased.json"
START_TIME_TOLERANCE = timedelta(hours=3)  # a job that is scheduled near midnight may start on either side of it

_YEAR = r"20\d\d"
_MONTH = r"(0[1-9]|1[0-2]|(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]{0,6})"
_DAY = r"(0[1-9]|[12]\d|3[01])"
_SEPARATOR = r"[-_./ ]?"
_DATE_FORMS = (
    rf"{_YEAR}{_SEPARATOR}{_MONTH}{_SEPARATOR}{_DAY}([-_t ]?\d\d([-_:.h]?\d\d){{0,2}})?",
    rf"({_DAY}{_SEPARATOR}{_MONTH}|{_MONTH}{_SEPARATOR}{_DAY}){_SEPARATOR}{_YEAR}",
    rf"{_YEAR}({_SEPARATOR}{_MONTH}|[-_./ ][0-5]\d|{_SEPARATOR}(w|wk|week){_SEPARATOR}\d\d?)",
    rf"(?<![a-z])(wk|week){_SEPARATOR}\d\d?",
    r"\d\d[-_.]\d\d[-_.]\d\d",
    r"1\d{9}",  # Unix time
)
DATE_PATTERN = re.compile(rf"(?<!\d)({'|'.join(_DATE_FORMS)})(?!\d)", re.IGNORECASE)


def get_series_key(destination: DestinationId) -> str:
    """Return a key that is equal for destinations whose names differ only in a date or a week number."""
    return compute_digest([DATE_PATTERN.sub("*", destination.name), destination.location])


@dataclass(frozen=True, kw_only=True)
class Publication:
    name: str  # of its directory; it starts with the series key
    published_at: datetime
    retention_days: int  # the `exclude-recent-days` of its run
    fingerprint: str

    @property
    def local_date(self) -> date:
        return self.published_at.astimezone().date()

    def is_within(self, day_count: int, end_time: datetime) -> bool:
        """Return whether it is at most `day_count` days before `end_time`, by the calendar or by the clock."""
        if (end_time.astimezone().date() - self.local_date).days <= day_count:
            return True
        return end_time - self.published_at <= timedelta(days=day_count) + START_TIME_TOLERANCE

    def to_json(self) -> dict[str, object]:
        return {
            "format": HISTORY_FORMAT,
            "published": self.published_at.isoformat(),
            "days": self.retention_days,
            "fingerprint": self.fingerprint,
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any], name: str) -> Self:
        return cls(
            name=name,
            published_at=datetime.fromisoformat(record["published"]),
            retention_days=record["days"],
            fingerprint=record["fingerprint"],
        )


def _build_damage_error(path: str) -> StorageError:
    return StorageError(
        f"{path}, in the history of exclude-recent-days, is damaged or from a later release of GRMS. "
        "Restore it, or remove its directory, whose items may then be recommended again."
    )


def read_published_pairs(part_path: str) -> pl.DataFrame:
    """Return the `user` and `item` of each row of a part."""
    import polars as pl

    with get_storage(part_path).open_reader(part_path) as file:
        try:
            return pl.read_parquet(file.read()).select(user=USER_KEY.name, item=ITEM.name)
        except pl.exceptions.PolarsError:
            raise _build_damage_error(part_path) from None


def _write_published_pairs(part_path: str, pairs: pl.DataFrame) -> None:
    buffer = io.BytesIO()
    pairs.rename({"user": USER_KEY.name, "item": ITEM.name}).write_parquet(buffer)
    with get_storage(part_path).open_atomic_writer(part_path) as file:
        file.write(buffer.getbuffer())


class History:
    """The publications of every destination of a workdir. Days are those of the local time zone."""

    def __init__(self, workdir: Workdir) -> None:
        self.workdir = workdir
        self.storage = workdir.storage
        self.path = f"{workdir.path}/{HISTORY_DIRECTORY}"

    def _list_names(self, prefix: str = "") -> list[str]:
        with self.workdir.translate_errors("Reading the history"):
            entries = self.storage.list_entries(self.path)
        return [entry.name for entry in entries if entry.is_directory and entry.name.startswith(prefix)]

    def list_parts(self, name: str) -> list[str]:
        entries = self.storage.list_entries(f"{self.path}/{name}")
        return [entry.path for entry in entries if entry.name.startswith("part-")]

    def _read_publications(self, destination: DestinationId) -> Iterator[Publication]:
        """Yield the oldest publication first."""
        for name in self._list_names(get_series_key(destination)):
            path = f"{self.path}/{name}/{RECORD_NAME}"
            record = self.storage.read_json(path)
            if not isinstance(record, dict) or record.get("format") != HISTORY_FORMAT:
                raise _build_damage_error(path)
            yield Publication.from_json(record, name)

    def _read_same_day(self, destination: DestinationId, run_time: datetime) -> list[Publication]:
        run_date = run_time.astimezone().date()
        return [other for other in self._read_publications(destination) if other.local_date == run_date]

    def select_recent(self, destination: DestinationId, day_count: int, run_time: datetime) -> list[Publication]:
        """Return the publications of the `day_count` days before that of `run_time`, alike for every run of a day."""
        same_day = self._read_same_day(destination, run_time)
        end_time = same_day[0].published_at if same_day else run_time
        earlier = (publication for publication in self._read_publications(destination) if publication not in same_day)
        return [publication for publication in earlier if publication.is_within(day_count, end_time)]

    def has_publication(self, destination: DestinationId, fingerprint: str, run_time: datetime) -> bool:
        return any(other.fingerprint == fingerprint for other in self._read_same_day(destination, run_time))

    def add_publication(
        self, destination: DestinationId, result_set: ResultSet, day_count: int, run_time: datetime
    ) -> None:
        """Record `result_set` once a day, and remove what neither `day_count` nor its own run's setting needs."""
        publication = Publication(
            name=f"{get_series_key(destination)}-{run_time:%Y%m%dT%H%M%S}-{result_set.fingerprint}",
            published_at=run_time,
            retention_days=day_count,
            fingerprint=result_set.fingerprint,
        )
        with self.workdir.lock_output(self.path, "Recording the history") as scratch_directory:
            if self.has_publication(destination, result_set.fingerprint, run_time):
                return
            directory = f"{scratch_directory}/new"
            for index, frame in enumerate(result_set.read_frames()):
                pairs = frame.select(user=USER_KEY.name, item=ITEM.name)
                _write_published_pairs(f"{directory}/part-{index:05}.parquet", pairs)
            self.storage.write_json(f"{directory}/{RECORD_NAME}", publication.to_json())
            self.storage.make_private(self.path)
            self.storage.move(directory, f"{self.path}/{publication.name}")
            end_time = self._read_same_day(destination, run_time)[0].published_at
            for other in list(self._read_publications(destination)):
                if not other.is_within(max(day_count, other.retention_days), end_time):
                    self.storage.move(f"{self.path}/{other.name}", f"{scratch_directory}/{other.name}")  # atomically

    def remove_series(self, series_keys: Collection[str]) -> None:
        for series_key in series_keys:
            for name in self._list_names(series_key):
                self.storage.remove(f"{self.path}/{name}")

    def _compute_erasure_key(self, fingerprints: list[str]) -> str:
        return compute_digest([fingerprints, self._list_names()])

    def _read_erasure_keys(self) -> list[str]:
        return self.storage.read_json(f"{self.path}/{ERASURE_KEYS_NAME}") or []

    def needs_erasure(self, fingerprints: list[str]) -> bool:
        """Return whether a publication may hold the users that the results `fingerprints` exclude."""
        return bool(self._list_names()) and self._compute_erasure_key(fingerprints) not in self._read_erasure_keys()

    def erase_users(self, user_ids: list[str], fingerprints: list[str]) -> None:
        import polars as pl

        from grms_luigi import model

        excluded_ids = pl.Series(user_ids, dtype=pl.String)
        with self.workdir.lock_output(self.path, "Erasing users from the history"):
            directories = [f"{self.path}/{name}" for name in self._list_names()]
            for entry in chain.from_iterable(map(self.storage.list_entries, directories)):
                if ".grms-draft-" in entry.name:  # of a killed erasure
                    self.storage.remove(entry.path)
                elif entry.name.startswith("part-"):
                    pairs = read_published_pairs(entry.path)
                    remaining_pairs = model.remove_users(pairs, excluded_ids)
                    if len(remaining_pairs) < len(pairs):
                        _write_published_pairs(entry.path, remaining_pairs)
            erasure_keys = [*self._read_erasure_keys(), self._compute_erasure_key(fingerprints)]
            self.storage.write_json(f"{self.path}/{ERASURE_KEYS_NAME}", erasure_keys[-MAX_ERASURE_KEYS:])
