"""References to input files and to ranges of their rows. They serialize to JSON for Hadoop's mappers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

from grms_luigi.ingestion.schema.table_schema import TableSchema

SNAPSHOT_NAME = "grms-query.csv"  # a file with this suffix is UTF-8 and has a header
ESTIMATED_ROW_BYTES = 32  # the size of a row in a format that is not text


class FileFormat(StrEnum):
    DELIMITED = "delimited"
    JSON_LINES = "json lines"
    JSON_ARRAY = "json array"
    PARQUET = "parquet"
    SHEET = "sheet"


@dataclass(frozen=True)
class FileLocation:
    """A stored file, or a member of a zip archive."""

    path: str
    label: str  # its name in messages
    member: str | None = None

    @classmethod
    def from_path(cls, path: str) -> Self:
        return cls(path, label=path)


@dataclass(frozen=True)
class FileSegment:
    """A file, a sheet, or a range of complete rows in a text or Parquet file."""

    location: FileLocation
    format: FileFormat
    schema: TableSchema
    size: int  # estimated, in bytes of decompressed text
    row_count: int  # estimated
    encoding: str | None = None  # None: detect it
    sheet_name: str | None = None
    start: int = 0  # a byte offset; for Parquet, a row index
    end: int | None = None  # None: the end of the file

    @property
    def path(self) -> str:
        return self.location.path

    @property
    def label(self) -> str:
        return self.location.label

    def with_columns(self, columns: Mapping[str, int]) -> Self:
        """Return a segment that reads other columns of the same rows."""
        return replace(self, schema=replace(self.schema, columns=columns))

    def relocate(self, new_paths: Mapping[str, str]) -> Self:
        """Return a segment that reads a copy of the file. Messages still name the original."""
        return replace(self, location=replace(self.location, path=new_paths.get(self.path, self.path)))

    def to_json(self) -> dict[str, object]:
        return {
            "path": self.path,
            "label": self.label,
            "member": self.location.member,
            "format": self.format.value,
            "layout": self.schema.to_json(),
            "size": self.size,
            "rows": self.row_count,
            "encoding": self.encoding,
            "sheet": self.sheet_name,
            "start": self.start,
            "end": self.end,
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            location=FileLocation(record["path"], record["label"], record["member"]),
            format=FileFormat(record["format"]),
            schema=TableSchema.from_json(record["layout"]),
            size=record["size"],
            row_count=record["rows"],
            encoding=record["encoding"],
            sheet_name=record["sheet"],
            start=record["start"],
            end=record["end"],
        )
