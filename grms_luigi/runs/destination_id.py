"""The identity of a table or file that runs publish to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from grms_luigi.databases.registry import get_database_file
from grms_luigi.databases.url import parse_server_url

LOCATION_OPTIONS = ("host", "hostaddr", "port", "socket", "service", "schema", "currentSchema", "options")


def _parse_location(url: str) -> object:
    """Return the parts of `url` that select a database. Another account or TLS mode still names the same one."""
    if file_path := get_database_file(url):
        return file_path
    parts = parse_server_url(url, "SCHEME://USER@HOST/DATABASE")
    return parts.host, parts.port, parts.database, *map(parts.options.get, LOCATION_OPTIONS)


@dataclass(frozen=True)
class DestinationId:
    name: str  # a table's name, or a file's real path
    database_url: str | None = field(default=None, compare=False)  # it has no password
    location: object = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "location", self.database_url and _parse_location(self.database_url))

    def __str__(self) -> str:
        return f"{self.name} in {self.database_url}" if self.database_url else self.name

    @property
    def kind(self) -> Literal["table", "file"]:
        return "table" if self.database_url else "file"

    def format_unregister_hint(self) -> str:
        flags = f"--db '{self.database_url}' " if self.database_url else ""
        return f"If it is no longer in use: grms unregister {flags}--table '{self.name}'"

    def to_json(self) -> dict[str, object]:
        return {"to": self.name, "db": self.database_url}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(record["to"], record["db"])
