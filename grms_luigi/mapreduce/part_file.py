"""Part files: blocks in an uncompressed Hadoop SequenceFile, whichever runner wrote them.

Hadoop Streaming reads and writes this format itself, so a run can change its runner between any two steps.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from grms_luigi.mapreduce.block import ALIGNMENT, Block, decode_block, encode_block, release_mapped_pages
from grms_luigi.storage import get_storage

_WRITABLE_CLASS = b"\x22org.apache.hadoop.io.BytesWritable"
_FILE_HEADER = b"SEQ\x06" + 2 * _WRITABLE_CLASS + bytes(6)  # key and value classes, no compression, no metadata
_SYNC_MARKER = b"GRMS part file\r\n"  # Hadoop repeats a file's marker, to find a record boundary in a split
_SYNC_ESCAPE = -1  # the record length that precedes a repeated marker
_RECORD_HEADER = struct.Struct(">ii")  # the record's length and the key's
_LENGTH = struct.Struct(">i")  # precedes the content of a BytesWritable


class PartWriter:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self._size = file.write(_FILE_HEADER + _SYNC_MARKER)

    def write(self, block: Block) -> slice:
        """Append `block`, and return the range of its encoding in the file."""
        buffers = encode_block(block)
        block_bytes = sum(map(len, buffers))
        # The key is only padding, which aligns the block.
        padding_bytes = -(self._size + _RECORD_HEADER.size + 2 * _LENGTH.size) % ALIGNMENT
        key = _LENGTH.pack(padding_bytes) + bytes(padding_bytes)
        record_bytes = len(key) + _LENGTH.size + block_bytes
        prefix = _RECORD_HEADER.pack(record_bytes, len(key)) + key + _LENGTH.pack(block_bytes)
        for buffer in (prefix, *buffers):
            self.file.write(buffer)
        self._size += len(prefix) + block_bytes
        return slice(self._size - block_bytes, self._size)


def write_part(path: str, blocks: Iterable[Block]) -> None:
    with get_storage(path).open_writer(path) as file:
        writer = PartWriter(file)
        for block in blocks:
            writer.write(block)


def read_part(path: str) -> Iterator[Any]:
    data = get_storage(path).map_file(path)
    if data[: len(_FILE_HEADER)] != _FILE_HEADER:
        raise OSError(f"{path} is not a part file of GRMS")
    offset = len(_FILE_HEADER) + len(_SYNC_MARKER)
    while offset < len(data):
        record_bytes, key_bytes = _RECORD_HEADER.unpack_from(data, offset)
        if record_bytes == _SYNC_ESCAPE:
            offset += _LENGTH.size + len(_SYNC_MARKER)
            continue
        block_start = offset + _RECORD_HEADER.size + key_bytes + _LENGTH.size
        offset += _RECORD_HEADER.size + record_bytes
        if offset > len(data):
            raise OSError(f"{path} is truncated")
        block = decode_block(data[block_start:offset])
        yield block
        release_mapped_pages([block])


def read_parts(paths: Iterable[str]) -> Iterator[Any]:
    for path in paths:
        yield from read_part(path)
