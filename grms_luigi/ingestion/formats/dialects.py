"""Detection and normalization of the separator and quoting of delimited text."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from statistics import mode

from grms_luigi.errors import InputError
from grms_luigi.ingestion.formats.compression import HEAD_BYTES
from grms_luigi.ingestion.formats.tables import Locator
from grms_luigi.ingestion.formats.text import MAX_LINE_BYTES
from grms_luigi.ingestion.schema.column_matching import SchemaRequest
from grms_luigi.ingestion.schema.header_detection import build_named_schema, detect_schema
from grms_luigi.ingestion.schema.table_schema import HIVE_SEPARATOR, SAMPLE_ROW_COUNT, CsvDialect, Row, TableSchema

_SEPARATORS = f"{HIVE_SEPARATOR}\t;|,"  # by preference; the comma is last, because it is also a decimal mark
_SPACE = " "
_OTHER_SPACES = "\t\u00a0\u2002\u2003\u2009\u202f\u3000"
_FIELD_PLACEHOLDER = "x"
_MAX_TITLE_LINES = 10
_DECIMAL_COMMA_PATTERN = re.compile(r"(\S\s+\S+ +-?\d+),\d+\s*$")  # as in `1 2 2,0`
_STRAY_QUOTE_FIELD = re.compile(rb'"(?<![^\t\n]")(?!(?:[^"\t\n]|"")*+" *(?:[\t\r\n]|\Z))[^\t\r\n]*')

csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))


def _mask_fields(line: str) -> str:
    """Replace each field with a placeholder, so that lines with the same separators are equal."""
    unquoted_line = re.sub('"[^"]*"', _FIELD_PLACEHOLDER, line)
    return re.sub(f"[^{_SEPARATORS}]+", _FIELD_PLACEHOLDER, unquoted_line)


@lru_cache(256)
def _sniff_separator(mask: str, default: str) -> str:
    if mask == _FIELD_PLACEHOLDER:
        return default
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    return sniffer.sniff(mask, _SEPARATORS).delimiter


def _detect_separator(lines: list[str], request: SchemaRequest) -> str:
    """Use the header, or else the most frequent form of line: titles and malformed rows would mislead."""
    is_id_list = len(request.id_roles) == 1  # its ids may contain spaces
    default = "," if is_id_list else _SPACE
    header = next((line for line in lines if request.is_header(re.split(f"[{_SEPARATORS}]", line))), None)
    if header:
        return _sniff_separator(_mask_fields(header), default)
    if is_id_list:
        return _sniff_separator(mode(map(_mask_fields, lines)), default)
    for line in lines[:_MAX_TITLE_LINES]:
        if request.is_header(line.split()) and _mask_fields(line) == _FIELD_PLACEHOLDER:
            return _SPACE
    masks = [_mask_fields(_DECIMAL_COMMA_PATTERN.sub(r"\1", line)) for line in lines]
    if 2 * masks.count(_FIELD_PLACEHOLDER) < len(masks):  # the most frequent basket size may be 1
        masks = [mask for mask in masks if mask != _FIELD_PLACEHOLDER]
    return _sniff_separator(mode(masks), default)


def _detect_dialect(lines: list[str], request: SchemaRequest) -> CsvDialect:
    double_colon_line_count = sum(
        line.count("::") > len(re.findall(f"[ {_SEPARATORS}]", line.strip())) for line in lines
    )
    if 2 * double_colon_line_count > len(lines):
        return CsvDialect(HIVE_SEPARATOR, has_double_colons=True)
    quoting = request.settings.quoting if request.is_interactions else None
    return CsvDialect(_detect_separator(lines, request), quoting=quoting)


def _collapse_spaces(data: bytes) -> bytes:
    for space in _OTHER_SPACES:
        data = data.replace(space.encode(), b" ")
    while b"  " in data:
        data = data.replace(b"  ", b" ")
    return data.replace(b" \r", b"\r").replace(b" \n", b"\n").replace(b"\n ", b"\n").strip(b" ")


def _is_valid_rfc4180(data: bytes, separator: str, *, is_truncated: bool = False) -> bool:
    lines = io.StringIO(data.decode(errors="replace"), newline="")
    try:
        deque(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), maxlen=0)
    except csv.Error as error:
        return is_truncated and "end of data" in str(error)
    return True


def _has_backslash_quotes(data: bytes, dialect: CsvDialect, *, is_truncated: bool) -> bool:
    """Return whether `data` escapes a quote with a backslash, as MySQL does."""
    if not dialect.quoted_separator or b"\\" not in data or b'\\"' not in data:  # the one-byte search is much faster
        return False
    if dialect.quoting:
        return dialect.quoting == "backslash"
    terminators = re.escape(dialect.quoted_separator) + rb"\r\n"
    is_inside_field = re.search(rb'(?<!\\)\\"(?:[^"%s]|"[%s])' % (terminators, terminators), data)
    return bool(is_inside_field) and not _is_valid_rfc4180(data, dialect.separator, is_truncated=is_truncated)


def normalize_dialect(data: bytes, dialect: CsvDialect, *, is_truncated: bool = False) -> bytes:
    """Return `data` with one character between fields, and with quotes inside quotes doubled."""
    if dialect.is_verbatim:
        return data
    if dialect.has_double_colons:
        return data.replace(b"::", HIVE_SEPARATOR.encode())
    if _has_backslash_quotes(data, dialect, is_truncated=is_truncated):
        data = re.sub(rb'\\[\\"]', lambda match: b'""' if match[0] == b'\\"' else match[0], data)
    return _collapse_spaces(data) if dialect.separator == _SPACE else data


def escape_literal_quotes(data: bytes, dialect: CsvDialect) -> bytes:
    """Quote the fields that only start with a quote, if `data` is tab-separated text that quotes nothing.

    Such text is invalid as RFC 4180, and has the same number of fields on every line.
    """
    if dialect.separator != "\t" or dialect.quoting or not _STRAY_QUOTE_FIELD.search(data):
        return data
    tab_counts = {line.count(b"\t") for line in data.splitlines() if line.strip()}
    if len(tab_counts) > 1 or _is_valid_rfc4180(data, dialect.separator):
        return data
    return _STRAY_QUOTE_FIELD.sub(lambda match: b'"%s"' % match[0].replace(b'"', b'""'), data)


def parse_rows(data: bytes, dialect: CsvDialect, locate_line: Locator | None = None) -> Iterator[tuple[int, Row]]:
    """Yield each row with the index of its first line. With `locate_line`, an unclosed quote raises `InputError`."""
    lines = io.StringIO(data.decode(errors="replace"), newline="").readlines()
    quote = '"' if dialect.quoted_separator else None
    reader = csv.reader(lines, delimiter=dialect.separator, quotechar=quote, skipinitialspace=True)
    line_index = 0
    for row in reader:
        is_multiline = reader.line_num > line_index + 1
        if locate_line and (is_multiline or reader.line_num == len(lines)):
            try:
                list(csv.reader(lines[line_index : reader.line_num], reader.dialect, strict=True))
            except csv.Error as error:
                if is_multiline or "end of data" in str(error):
                    raise InputError(
                        f"{locate_line(line_index)} opens a quote that is never properly closed. If the log quotes "
                        "nothing, set quoting=none."
                    ) from None
        yield line_index, row
        line_index = reader.line_num


def detect_delimited_schema(head: bytes, request: SchemaRequest, label: str) -> TableSchema | None:
    """Return the schema of a file that starts with `head`, or None if it has no rows."""
    head_lines = head.decode(errors="replace").split("\n", SAMPLE_ROW_COUNT)[:SAMPLE_ROW_COUNT]
    lines = [line for line in head_lines if line.strip()]
    if not lines:
        return None
    dialect = _detect_dialect(lines, request)
    data = normalize_dialect(head, dialect, is_truncated=len(head) >= HEAD_BYTES // 2)
    indexed_rows = list(islice(parse_rows(escape_literal_quotes(data, dialect), dialect), SAMPLE_ROW_COUNT))
    schema = detect_schema([row for _, row in indexed_rows], request, label)
    if schema is None:
        return None
    # The reader skips lines, and a quoted row above the data may span several.
    has_data_rows = schema.skip_row_count < len(indexed_rows)
    skip_line_count = indexed_rows[schema.skip_row_count][0] if has_data_rows else len(head.splitlines())
    return replace(schema, dialect=dialect, skip_row_count=skip_line_count)


def build_snapshot_schema(head: bytes, request: SchemaRequest, label: str) -> TableSchema:
    header, *sample_rows = (row for _, row in islice(parse_rows(head, CsvDialect(",")), SAMPLE_ROW_COUNT))
    if not request.is_interactions and len(header) == len(request.id_roles) and not request.is_header(header):
        header = list(request.id_roles)  # a query for ids need not name its columns
    schema = build_named_schema(header, sample_rows, request, label, skip_row_count=1)
    return replace(schema, dialect=CsvDialect(",", is_verbatim=True))
