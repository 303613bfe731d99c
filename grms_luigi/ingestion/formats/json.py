"""JSON Lines, and JSON arrays of objects. Numbers stay text, since an id may have 20 digits or be `1.10`."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from grms_luigi.errors import InputError
from grms_luigi.ingestion.cells import NESTED_CELL
from grms_luigi.ingestion.formats.compression import HEAD_BYTES
from grms_luigi.ingestion.formats.segments import FileSegment
from grms_luigi.ingestion.formats.tables import RawTable, Record, build_tables
from grms_luigi.ingestion.formats.text import MAX_LINE_BYTES, TextFile
from grms_luigi.ingestion.schema.column_matching import SchemaRequest
from grms_luigi.ingestion.schema.header_detection import build_named_schema
from grms_luigi.ingestion.schema.roles import ATTRIBUTE_PATTERNS
from grms_luigi.ingestion.schema.table_schema import SAMPLE_ROW_COUNT, TableSchema

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_ELEMENT_SEPARATOR_PATTERN = re.compile(r"[\s,\ufeff]*")
_KEY_SAMPLE_SIZE = 1000

type IndexedValues = Iterable[tuple[int, object]]  # each with its line index or array index


def parse_json_lines(data: bytes) -> IndexedValues:
    """Yield the value of each line that is not blank, or None if it is invalid."""
    for line_index, line in enumerate(data.decode(errors="replace").split("\n")):
        if line.strip():
            try:
                yield line_index, _DECODER.decode(line)
            except ValueError, RecursionError:
                yield line_index, None


def parse_json_array(file: TextFile) -> IndexedValues:
    """Yield one element at a time, so that the array may be larger than memory."""
    label = file.location.label
    with file.open_text() as stream:
        buffer = stream.read(HEAD_BYTES).partition("[")[2]
        offset = 0
        index = 0
        while True:
            offset = _ELEMENT_SEPARATOR_PATTERN.match(buffer, offset).end()  # type: ignore[union-attr]
            if buffer.startswith("]", offset):
                break
            try:
                value, offset = _DECODER.raw_decode(buffer, offset)
            except ValueError, RecursionError:
                if len(buffer) - offset > MAX_LINE_BYTES or not (more_text := stream.read(HEAD_BYTES)):
                    element = _locate_element(label, index)
                    raise InputError(f"{element} is not valid JSON, or the file is truncated.") from None
                buffer = buffer[offset:] + more_text
                offset = 0
                continue
            yield index, value
            index += 1
        if (buffer[offset + 1 :] + stream.read(HEAD_BYTES)).strip():
            raise InputError(f"{label} has data after its JSON array. Keep each array in its own file.")


def _locate_element(label: str, index: int) -> str:
    return f"{label}, object {index + 1}"


def detect_json_schema(values: IndexedValues, request: SchemaRequest, label: str) -> TableSchema:
    objects = [value for _, value in islice(values, _KEY_SAMPLE_SIZE) if isinstance(value, dict)]
    if not any(isinstance(cell, str) for fields in objects for cell in fields.values()):
        raise InputError(f"{label} looks like JSON, but GRMS reads only flat objects: one line per item, or an array.")
    keys = list(dict.fromkeys(key for fields in objects for key in fields))
    sample_rows = [
        ["" if cell is None else str(cell) for cell in map(fields.get, keys)] for fields in objects[:SAMPLE_ROW_COUNT]
    ]
    return build_named_schema(keys, sample_rows, request, label)


def read_json_lines_tables(segment: FileSegment, batch_bytes: int) -> Iterator[RawTable]:
    for chunk in TextFile.from_segment(segment).read_chunks(batch_bytes, None, segment.start, segment.end):
        records = _convert_to_records(parse_json_lines(chunk.data), segment.schema)
        for table in build_tables(records, segment.schema, chunk.locate_line, batch_bytes):
            yield replace(table, encoding=chunk.source_encoding)


def read_json_array_tables(segment: FileSegment, batch_bytes: int) -> Iterator[RawTable]:
    file = TextFile.from_segment(segment)
    records = _convert_to_records(parse_json_array(file), segment.schema)
    for table in build_tables(records, segment.schema, partial(_locate_element, segment.label), batch_bytes):
        yield replace(table, encoding=file.encoding)


def _convert_to_records(values: IndexedValues, schema: TableSchema) -> Iterator[Record]:
    keys = schema.header
    used_indices = {index for key, index in schema.columns.items() if not key.startswith(("any:", *ATTRIBUTE_PATTERNS))}
    is_scan = len(used_indices) < len(set(schema.columns.values()))
    for index, value in values:
        if not isinstance(value, dict):
            yield index, "is not a JSON object"
            continue
        cells = [str(cell).lower() if isinstance(cell, bool) else cell for cell in map(value.get, keys)]
        nested_keys = [keys[column] for column in used_indices if not isinstance(cells[column], str | None)]
        if nested_keys:
            yield index, f"{nested_keys[0]} is neither text nor a number; GRMS needs one line per item bought"
        elif is_scan:
            yield index, [cell if isinstance(cell, str | None) else NESTED_CELL for cell in cells]
        else:
            yield index, cells
