"""What a Save task requires of the table or file that it publishes to."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Protocol

import luigi

from grms_luigi.config.settings import PublishingSettings
from grms_luigi.errors import StorageError
from grms_luigi.publishing.guards import Comparison
from grms_luigi.publishing.table_spec import ResultSet
from grms_luigi.publishing.table_statistics import Provenance

type ProgressCallback = Callable[[str, float], None]  # takes a status text and the completed fraction


@dataclass(frozen=True)
class PublishRequest:
    result_set: ResultSet
    provenance: Provenance = field(default_factory=Provenance)
    _: KW_ONLY
    force: bool = False
    max_drop: float = PublishingSettings.max_drop
    violations: tuple[str, ...] = ()  # found by the caller


class Destination(Protocol):
    """A table or file, with the fingerprint of the result that it should hold. Creating one does no I/O."""

    @property
    def name(self) -> str: ...

    def create_target(self) -> luigi.Target: ...

    def exists(self) -> bool:
        """Return whether the destination holds the fingerprint's rows now."""

    def check_writable(self) -> None:
        """Raise any error that can be detected before a step runs."""

    def compare_result(self, request: PublishRequest) -> Comparison:
        """Return what publishing would do, and change nothing."""

    def publish_result(self, request: PublishRequest, report_progress: ProgressCallback) -> Comparison:
        """Replace the live rows atomically, unless they are identical or a guard fails. `force` overrides both."""


def check_path_writable(path: str) -> None:
    """Raise `StorageError` unless a local file can be created or replaced at `path`."""
    if os.path.isdir(path):
        raise StorageError(f"Cannot write {path}: it is a directory.")
    ancestor = next(parent for parent in Path(path).parents if os.path.exists(parent))
    if not ancestor.is_dir():
        raise StorageError(f"Cannot write {path}: {ancestor} is not a directory.")
    for checked_path in (ancestor, path):
        if os.path.exists(checked_path) and not os.access(checked_path, os.W_OK):
            raise StorageError(f"Cannot write {path}: no permission to write to {checked_path}.")
