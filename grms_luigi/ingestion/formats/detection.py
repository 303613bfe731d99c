"""Format detection, from a file's leading bytes since extensions are unreliable, and dispatch to its reader."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace

from grms_luigi.errors import InputError
from grms_luigi.ingestion.discovery import is_ignored_name
from grms_luigi.ingestion.formats import compression, delimited, dialects, json, parquet, workbook
from grms_luigi.ingestion.formats.compression import HEAD_BYTES
from grms_luigi.ingestion.formats.segments import SNAPSHOT_NAME, FileFormat, FileLocation, FileSegment
from grms_luigi.ingestion.formats.tables import RawTable
from grms_luigi.ingestion.formats.text import MAX_LINE_BYTES, TextFile
from grms_luigi.ingestion.schema.column_matching import SchemaRequest
from grms_luigi.ingestion.schema.table_schema import TableSchema
from grms_luigi.storage import FileEntry

_READERS = {
    FileFormat.DELIMITED: delimited.read_delimited_tables,
    FileFormat.JSON_LINES: json.read_json_lines_tables,
    FileFormat.JSON_ARRAY: json.read_json_array_tables,
    FileFormat.PARQUET: parquet.read_parquet_tables,
    FileFormat.SHEET: workbook.read_sheet_tables,
}
_ZIP_MAGIC = b"PK\x03\x04"
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"
_UNSUPPORTED_FORMATS = {
    b"%PDF-": "a PDF",
    b"SQLite format 3\0": "a SQLite database; name it as sqlite:///FILE, with a query",
}
_JSON_PATTERN = re.compile(rb'\s*(?P<array>\[\s*)?\{\s*"')
_MARKUP_PATTERN = re.compile(rb"(?is)\s*<(\?xml|!doctype|!--|[a-z][\w:.-]*[\s>].*?(</|/>))")
_DOCUMENTATION_NAME_PATTERN = re.compile(r"(?i)(^|/)(readme|licen[cs]e)[^/]*$")
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "xl/workbook.xml", "mimetype"}


def read_tables(segment: FileSegment, batch_bytes: int) -> Iterator[RawTable]:
    """Yield the unparsed rows of `segment` in tables of about `batch_bytes`."""
    return _READERS[segment.format](segment, batch_bytes)


def inspect_file(file: FileEntry, request: SchemaRequest) -> list[FileSegment]:
    """Return a segment for each table in `file`. An empty file has none."""
    location = FileLocation.from_path(file.path)
    prefix = compression.read_prefix(location)
    members = _list_archive_members(file) if prefix.startswith(_ZIP_MAGIC) else None
    if members is None:
        return _inspect_content(location, prefix, compression.estimate_decompressed_size(file, prefix), request)
    segments = []
    for name, size in sorted(members.items()):
        location = FileLocation(file.path, label=f"{file.path}, {name}", member=name)
        segments += _inspect_content(location, compression.read_prefix(location), size, request)
    return segments


def _list_archive_members(file: FileEntry) -> dict[str, int] | None:
    """Return the size of each data file in a zip archive, or None for a workbook, which is also a zip archive."""
    try:
        members = compression.open_archive(file).infolist()
    except zipfile.BadZipFile:
        raise InputError(
            f"Cannot read {file.path} as a workbook or a zip archive: it is corrupt or truncated."
        ) from None
    if any(member.filename in _WORKBOOK_MEMBERS for member in members):
        return None
    return {
        member.filename: member.file_size
        for member in members
        if not member.is_dir()
        and not any(map(is_ignored_name, member.filename.split("/")))
        and not _DOCUMENTATION_NAME_PATTERN.search(member.filename)
    }


def _inspect_content(location: FileLocation, prefix: bytes, size: int, request: SchemaRequest) -> list[FileSegment]:
    if prefix.startswith(parquet.PARQUET_MAGIC):
        return [parquet.inspect_parquet(location, request)]
    if prefix.startswith((_ZIP_MAGIC, _XLS_MAGIC)):
        return workbook.inspect_workbook(location, request)
    for magic, description in _UNSUPPORTED_FORMATS.items():
        if prefix.startswith(magic):
            raise InputError(f"{location.label} is not a table in a file, but {description}.")

    schema: TableSchema | None
    if location.path.endswith(SNAPSHOT_NAME):
        file = TextFile(replace(location, label="the query's result"), "utf-8")
        head = file.read_head()
        file_format = FileFormat.DELIMITED
        schema = dialects.build_snapshot_schema(head, request, file.location.label)
    else:
        file = TextFile(location, _select_encoding(location, request))
        head = file.read_head()
        file_format, schema = _detect_text_format(file, head, request)
    if schema is None:
        return []
    is_utf16 = prefix.count(0) > len(prefix) // 4
    row_count = _estimate_row_count(head, size // 2 if is_utf16 else size, file_format, schema)
    return [FileSegment(file.location, file_format, schema, size, row_count, file.configured_encoding)]


def _select_encoding(location: FileLocation, request: SchemaRequest) -> str | None:
    """Return the `encoding` setting. It describes the log, so it applies to a side table only if neither is Unicode."""
    encoding_name = request.settings.encoding
    if request.is_interactions or not encoding_name:
        return encoding_name
    if "utf" in encoding_name or "utf" in TextFile(location, None).encoding.name:
        return None
    return encoding_name


def _detect_text_format(file: TextFile, head: bytes, request: SchemaRequest) -> tuple[FileFormat, TableSchema | None]:
    label = file.location.label
    if _MARKUP_PATTERN.match(head[:HEAD_BYTES]):
        raise InputError(f"{label} is XML or HTML, which GRMS does not read. Save it as CSV, or as an .xlsx workbook.")
    json_match = _JSON_PATTERN.match(head)
    if json_match and json_match["array"]:
        return FileFormat.JSON_ARRAY, json.detect_json_schema(json.parse_json_array(file), request, label)
    if len(head) > MAX_LINE_BYTES:
        next(file.read_chunks(HEAD_BYTES, None))  # raises the error that names the line that is too long
    if json_match:
        return FileFormat.JSON_LINES, json.detect_json_schema(json.parse_json_lines(head), request, label)
    return FileFormat.DELIMITED, dialects.detect_delimited_schema(head, request, label)


def _estimate_row_count(head: bytes, text_bytes: int, file_format: FileFormat, schema: TableSchema) -> int:
    if file_format is FileFormat.JSON_ARRAY:
        head_row_count = head.count(b"{")
    else:
        head_row_count = head.removesuffix(b"\n").count(b"\n") + 1
    is_whole_file = len(head) < HEAD_BYTES // 2
    row_count = head_row_count if is_whole_file else text_bytes * head_row_count // len(head)
    if schema.is_baskets and schema.dialect is not None:  # each item becomes a row
        row_count += row_count * head.count(schema.dialect.separator.encode()) // head_row_count
    return row_count
