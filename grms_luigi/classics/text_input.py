"""The text that the five jobs read: UTF-8 with any line endings. Their tasks give them a converted copy of the rest."""

import io
import re
from codecs import BOM_UTF8
from functools import partial
from typing import BinaryIO

from grms_luigi.errors import InputError
from grms_luigi.ingestion.formats.compression import HEAD_BYTES, is_compressed, open_decompressed
from grms_luigi.ingestion.formats.encoding import UncertainEncodingError, is_utf8
from grms_luigi.ingestion.formats.segments import FileLocation
from grms_luigi.ingestion.formats.text import TextFile
from grms_luigi.mapreduce.streaming.staging import Copier, copy_file
from grms_luigi.storage import FileEntry, get_storage

MAX_QUOTED_LENGTH = 200  # of a line in an error message
_TRANSCODE_CHUNK_LENGTH = 1 << 20


def build_line_error(path: str, line: str | bytes, expected_format: str) -> InputError:
    return InputError(f"{path} has a line that is not {expected_format}: {line[:MAX_QUOTED_LENGTH]!r}")


def normalize_text(path: str, data: bytes) -> bytes:
    """Validate `data` as UTF-8, convert line endings to LF, and remove every BOM: concatenated files have one each."""
    if not data.isascii():
        try:
            data.decode()
        except UnicodeDecodeError as error:
            line_start = data.rfind(b"\n", 0, error.start) + 1
            excerpt = data[max(line_start, error.start - MAX_QUOTED_LENGTH // 2) :].partition(b"\n")[0]
            raise build_line_error(path, excerpt, "UTF-8 text") from None
        if BOM_UTF8[0] in data:
            data = data.replace(BOM_UTF8, b"")
    if 0 in data:
        raise InputError(f"{path} is not UTF-8 text: it contains NUL bytes.")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def _copy_as_utf8(encoding: str, path: str, sink: BinaryIO) -> None:
    with open_decompressed(FileLocation.from_path(path)) as stream:
        text_stream = io.TextIOWrapper(stream, encoding)
        try:
            while text := text_stream.read(_TRANSCODE_CHUNK_LENGTH):
                sink.write(text.encode())
        except UnicodeError:
            raise InputError(f"{path} is not text in {encoding}. If it is text, set encoding.") from None


def _is_small_utf8_file(file: FileEntry) -> bool:
    """Decide with one read, which matters for an input of thousands of files."""
    if file.size > HEAD_BYTES or not get_storage(file.path).is_local:
        return False
    with open(file.path, "rb", buffering=0) as stream:
        data = stream.read(HEAD_BYTES)
    return 0 not in data and (data.isascii() or is_utf8(data))


def select_utf8_copier(file: FileEntry, encoding: str | None) -> Copier:
    """Return a function that copies `file` as uncompressed UTF-8. With no `encoding`, it is detected."""
    if not encoding and _is_small_utf8_file(file):
        return copy_file
    location = FileLocation.from_path(file.path)
    text_file = TextFile(location, encoding)
    if text_file.encoding.is_uncertain:
        with text_file.open_text() as lines:
            words = (word for line in lines for word in re.split(r"[\s,;:]", line))
            example = next((word for word in words if not word.isascii()), "")
        raise UncertainEncodingError(file.path, text_file.encoding.name, "one word", example)
    if text_file.encoding.name == "utf-8" and not is_compressed(location):
        return copy_file
    return partial(_copy_as_utf8, text_file.encoding.name)
