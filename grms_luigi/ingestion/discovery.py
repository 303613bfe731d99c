"""Expansion of a path, directory or glob into the list of input files."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from grms_luigi.databases.registry import get_database_file, is_database_url
from grms_luigi.errors import InputError, StorageError
from grms_luigi.storage import FileEntry, get_storage, resolve_real_path, to_absolute_path

_QUERY_PATTERN = re.compile(r"(?is)[\s(]*(select\s.*(\bfrom\b|['\d]\s*;?$)|with\s.*\bselect\b)")
_PARTITION_NAME_PATTERN = re.compile(r"data|.+=.*|\d+")
_TABLE_FORMAT_MARKERS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_DEFAULT_HINT = "Check the setting purchases, or the path on the command line."

type Patterns = list[str]  # one glob pattern for each remaining directory level


class InputNotFoundError(InputError):
    """A path, directory or glob yields no files."""


class _Match(NamedTuple):
    """A matching file, or a directory on the path to one."""

    entry: FileEntry
    patterns: Patterns


def is_query(value: str) -> bool:
    """Return whether a setting that accepts a file or a query holds a query. `select items.txt` is a file."""
    return _QUERY_PATTERN.match(value) is not None


def is_ignored_name(name: str) -> bool:
    """Return whether `name` is a Hadoop marker, a hidden file, or metadata of Office or Windows."""
    return name.startswith(("_", ".", "~$")) or name.lower() in ("thumbs.db", "desktop.ini")


def _split_glob(path_pattern: str) -> tuple[str, Patterns]:
    """Return the longest literal prefix of `path_pattern`, and the patterns for the levels below it."""
    root = to_absolute_path(path_pattern)
    patterns: Patterns = []
    while glob.has_magic(root) and not get_storage(root).exists(root):
        root, _, pattern = root.rpartition("/")
        patterns.insert(0, pattern)
    return root or "/", patterns


def _match_name(name: str, patterns: Patterns) -> list[Patterns]:
    """Return the patterns that remain for the children of `name`, once for each way in which it matches."""
    if not patterns:
        return [] if is_ignored_name(name) else [[]]
    pattern, *remaining_patterns = patterns
    if pattern == "**":
        recursive_matches = [] if is_ignored_name(name) else [patterns]
        return recursive_matches + _match_name(name, remaining_patterns)
    is_explicit = pattern[0] == name[0] and name != "_SUCCESS"
    if fnmatchcase(name, pattern) and (is_explicit or not is_ignored_name(name)):
        return [remaining_patterns]
    return []


def _walk_entry(entry: FileEntry | None, patterns: Patterns, ancestors: tuple[str, ...] = ()) -> Iterator[_Match]:
    if entry is None:
        return
    if not entry.is_directory:
        if not patterns:
            yield _Match(entry, patterns)
        return
    real_path = resolve_real_path(entry.path)
    if real_path in ancestors:  # a symbolic link forms a cycle
        return
    yield _Match(entry, patterns)
    for child in get_storage(entry.path).list_entries(entry.path):
        for child_patterns in _match_name(child.name, patterns):
            yield from _walk_entry(child, child_patterns, (*ancestors, real_path))


@contextmanager
def _translate_listing_errors(path_pattern: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot list {error.filename or path_pattern}: {error.strerror or error}.") from error


def _reject_dangling_links(directory: str, patterns: Patterns) -> None:
    """Reject a dangling link: its target may be on an unmounted disk, and the input would silently lack it."""
    if not get_storage(directory).is_local:
        return
    with os.scandir(directory) as children:
        links = sorted(child.path for child in children if child.is_symlink() and _match_name(child.name, patterns))
    for link in links:
        if not os.path.exists(link):
            raise InputError(f"{link} is a link to {os.readlink(link)}, which does not exist. Fix or remove it.")


def _reject_versioned_table(directory: str, *, check_parents: bool) -> None:
    """Reject a table whose files include deleted and replaced rows, which only its transaction log identifies."""
    storage = get_storage(directory)
    table_formats = [name for marker, name in _TABLE_FORMAT_MARKERS.items() if storage.exists(f"{directory}/{marker}")]
    metadata_directory = f"{directory}/metadata"
    metadata_paths = storage.listdir(metadata_directory) if storage.isdir(metadata_directory) else []
    if any(path.endswith(".metadata.json") for path in metadata_paths):
        table_formats.append("Iceberg")
    if table_formats:
        raise InputError(
            f"{directory} is a table of {table_formats[0]}, whose files still hold deleted rows. "
            "Export its current rows as Parquet or CSV, and use that export."
        )
    parent, _, name = directory.rpartition("/")
    if check_parents and parent and _PARTITION_NAME_PATTERN.fullmatch(name):
        _reject_versioned_table(parent, check_parents=True)


def _resolve_parent(path: str, resolve_directory: Callable[[str], str] = resolve_real_path) -> str:
    """Resolve the symbolic links in `path`, except for its last component."""
    if "://" in path:  # it has no links, and in a bucket `a//b` is not `a/b`
        return path
    directory, _, name = path.rpartition("/")
    return f"{resolve_directory(directory or '/').rstrip('/')}/{name}"


def discover_files(path_pattern: str, hint: str = _DEFAULT_HINT) -> list[FileEntry]:
    """Return the files of a path, directory or glob, sorted by path. A file with several links is listed once."""
    with _translate_listing_errors(path_pattern):
        root, patterns = _split_glob(path_pattern)
        root_entry = get_storage(root).stat(root)
        matches = list(_walk_entry(root_entry, patterns))
        for entry, child_patterns in matches:
            if entry.is_directory:
                _reject_dangling_links(entry.path, child_patterns)
                _reject_versioned_table(entry.path, check_parents=entry is root_entry)
    files = sorted(match.entry for match in matches if not match.entry.is_directory)
    if not files:
        cause = "holds no files" if root_entry else "does not exist"
        if patterns:
            cause = "matches no file"
        raise InputNotFoundError(f"The input {to_absolute_path(path_pattern)} {cause}. {hint}")

    resolve_directory = cache(resolve_real_path)
    files_by_real_path = {}
    for file in files:
        is_link = os.path.islink(file.path)
        real_path = resolve_real_path(file.path) if is_link else _resolve_parent(file.path, resolve_directory)
        files_by_real_path[real_path] = file
    return sorted(files_by_real_path.values())


def is_part_of_input(purchases: str, path: str) -> bool:
    """Return whether a file at `path`, or inside a directory at `path`, is or would become part of `purchases`."""
    if is_database_url(purchases):
        database_file = get_database_file(purchases)
        return database_file is not None and is_part_of_input(database_file, path)
    with _translate_listing_errors(purchases):
        root, patterns = _split_glob(purchases)
        matches = list(_walk_entry(get_storage(root).stat(root), patterns))
    roots = [(root, patterns), *((match.entry.path, match.patterns) for match in matches)]
    targets = {resolve_real_path(path), _resolve_parent(to_absolute_path(path))}  # a write follows or replaces a link
    return any(
        _matches_target(resolve_real_path(root), patterns, target) for root, patterns in roots for target in targets
    )


def _matches_target(root: str, patterns: Patterns, target: str) -> bool:
    prefix = root.rstrip("/") + "/"
    if not target.startswith(prefix):
        return not patterns and prefix.startswith(target + "/")
    alternatives = [patterns]
    for name in target.removeprefix(prefix).split("/"):
        alternatives = [remaining for alternative in alternatives for remaining in _match_name(name, alternative)]
    return [] in alternatives or ["**"] in alternatives
