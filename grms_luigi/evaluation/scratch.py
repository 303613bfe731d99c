"""Temporary storage for runs on rows that are not the user's log."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from grms_luigi.config.settings import Settings
from grms_luigi.mapreduce.workdir import Workdir


def create_private_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="grms-")


@contextmanager
def create_scratch_workdir(settings: Settings, local_directory: str) -> Iterator[str]:
    """Yield the path of a workdir that the runner can reach, and delete it afterwards."""
    parent = settings.workdir if settings.runner == "hadoop" else local_directory
    workdir = Workdir(f"{parent.rstrip('/')}/grms-scratch-{uuid.uuid4().hex}")
    try:
        yield workdir.path
    finally:
        workdir.storage.remove(workdir.path)
