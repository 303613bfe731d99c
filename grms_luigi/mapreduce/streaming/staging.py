"""Copies a job's files to where its tasks can read them: the local disk or HDFS."""

import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

from grms_luigi.errors import InputError
from grms_luigi.ingestion.discovery import InputNotFoundError
from grms_luigi.storage import FileEntry, get_storage, to_absolute_path

SOURCE_MAP_NAME = "grms-sources.json"  # in the distributed cache: maps the path that a task sees to the user's path
_COPY_BUFFER_BYTES = 1 << 18

type Copier = Callable[[str, BinaryIO], None]


@dataclass(frozen=True)
class StagedFiles:
    input_paths: list[str]
    cache_paths: dict[str, str]  # files and directories, by their names in a task's directory


@contextmanager
def translate_missing_input(path: str) -> Iterator[None]:
    """Replace the advice to check the setting `purchases`, which these jobs do not have."""
    try:
        yield
    except InputNotFoundError:
        raise InputError(f"No file was found at {path}.") from None


def strip_scheme(uri: str) -> str:
    """Return `/a` for each spelling that runners use: `/a`, `file:/a`, `file:///a` or `hdfs://host:port/a`."""
    return re.sub(r"^\w+:(//[^/]*)?", "", uri)


def copy_file(path: str, sink: BinaryIO) -> None:
    with get_storage(path).open_reader(path) as source:
        shutil.copyfileobj(source, sink, _COPY_BUFFER_BYTES)


def stage_job_files(
    inputs: Sequence[FileEntry],
    cache_paths: Mapping[str, str],
    directory: str,
    select_copier: Callable[[FileEntry], Copier],
) -> StagedFiles:
    """Copy into `directory` each file that is on another kind of storage or needs conversion."""
    storage = get_storage(directory)

    def stage_file(file: FileEntry, subdirectory: str) -> str:
        if file.is_directory:
            return file.path
        copier = select_copier(file)
        if copier is copy_file and type(get_storage(file.path)) is type(storage):
            return file.path
        # A converted copy must not keep a name such as `a.gz`, or it would be decompressed again.
        name = file.name if copier is copy_file else "text"
        staged_path = f"{directory}/{subdirectory}/{name}"
        with storage.open_writer(staged_path) as sink:
            copier(file.path, sink)
        return staged_path

    user_paths = {stage_file(file, f"input-{index}"): file.path for index, file in enumerate(inputs)}
    source_map = {strip_scheme(staged_path): path for staged_path, path in user_paths.items()}
    staged_cache_paths = {}
    for index, (name, path) in enumerate(cache_paths.items()):
        source_map[name] = absolute_path = to_absolute_path(path)
        entry = get_storage(path).stat(absolute_path) or FileEntry(absolute_path, 0, False, "")
        staged_cache_paths[name] = stage_file(entry, f"cache-{index}")
    staged_cache_paths[SOURCE_MAP_NAME] = f"{directory}/{SOURCE_MAP_NAME}"
    storage.write_json(staged_cache_paths[SOURCE_MAP_NAME], source_map)
    return StagedFiles(list(user_paths), staged_cache_paths)
